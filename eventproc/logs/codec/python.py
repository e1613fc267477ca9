"""The reference codec. It leaves single records to aiokafka, where that is faster."""

# `_headers` avoids the copy that `raw_headers` makes for each event.
# ruff: noqa: SLF001
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.util import calc_crc32c

from eventproc.logs.codec import layout
from eventproc.logs.codec.records import Records, most_headers, parse_records
from eventproc.model.events import EventData

try:  # uses the CPU's CRC instruction. Without this extension, aiokafka's lookup table is faster
    from google_crc32c.cext import value as _crc32c
except ImportError:
    _crc32c = calc_crc32c

__all__ = ["Records", "by_partition", "encode_batch", "murmur2", "partitions", "read_run", "size_of"]

_EVENT_BYTES = 64
_ABORT_KEY = b"\x00\x00"  # follows the version in a control record's key
#: A header takes two bytes or more, so only a large batch can have a record with this many.
_MANY_HEADERS, _LARGE_BATCH = 1 << 19, 1 << 20
#: Hashing in Python costs more than all the rest of a send, so this many short keys are remembered.
_MAX_KEYS, _MAX_KEY = 1 << 16, 64
_SEED, _MIX, _32_BITS = 0x9747B28C, 0x5BD1E995, 0xFFFFFFFF


def read_run(
    data: bytes | memoryview,
    at: int,
    from_offset: int,
    max_bytes: int,
    aborted: list[tuple[int, int]],
    aborting: set[int],
    decompress: Callable[[int, bytes], bytes | memoryview],
) -> tuple[bytes, int, int, int, int, int, int, int, int]:
    """Check the batches that begin at `at`, and join those that a read_committed consumer gets into a *run*.

    The run ends once it has `max_bytes`, and before a batch that is cut off, has another leader epoch or an
    older format, repeats offsets or is damaged. Only the first batch's damage raises an error, so that the
    events before a damaged batch are read. For the same reason, it ends before a batch that has a record with
    over half a million headers, which the caller may refuse.

    `aborted` has the producer id and first offset of each aborted transaction, the earliest last. Producers
    move from there to `aborting` as their transactions begin, and leave it at their abort markers.

    Returns:
        - The run: its batches, decompressed.
        - Where the last batch that was read begins and ends in `data`, or `at` twice if there is none.
        - The offset to fetch next, and the leader epoch.
        - The run's number of records, and the most headers in one. To save time, this codec looks only at
          the run's first record, and at the records of batches over 1 MiB.
        - The timestamp of the run's last batch, or -1.
        - The offset after the last batch that shows a gap in the offsets, or 0.
    """
    kept: list[bytes] = []
    last = at
    size = records = headers = gap_before = 0
    run_epoch = timestamp = -1
    while at + layout.FRAME.size <= len(data) and (at == last or size < max_bytes):
        end = at + layout.FRAME.size + layout.FRAME.unpack_from(data, at)[1]
        if end > len(data):  # the broker cuts the last batch off at the size asked for
            break
        try:
            if end - at < layout.RECORDS_AT or (batch := bytes(data[at:end]))[layout.MAGIC_AT] != 2:
                raise ValueError("its header is not that of a record batch")
            base, epoch, crc, flags, last_delta, first_time, max_time, producer, count = (
                layout.HEADER.unpack_from(batch)
            )
            if at > last and (epoch != run_epoch or base < from_offset):
                break
            if _crc32c(batch[layout.ATTRIBUTES_AT :]) != crc:
                raise ValueError("its CRC does not match")
            if not (0 <= base < 1 << 62 and last_delta >= 0 and count >= 0):
                raise ValueError("its offsets are out of range")
            while aborted and aborted[-1][1] <= base:
                aborting.add(aborted.pop()[0])
            next_offset = base + last_delta + 1
            if not count:  # compaction can leave a batch with no record in it
                pass
            elif flags & layout.CONTROL:
                markers = parse_records(_decompressed(batch, flags, decompress))
                if [each for each in markers if (each.key or b"")[2:4] == _ABORT_KEY]:
                    aborting.discard(producer)
            elif next_offset > from_offset and not (flags & layout.TRANSACTIONAL and producer in aborting):
                if flags & layout.COMPRESSION:
                    batch = _decompressed(batch, flags, decompress)
                if len(batch) > _LARGE_BATCH or not kept:
                    most = most_headers(batch, count if len(batch) > _LARGE_BATCH else 1)
                    if most > _MANY_HEADERS and kept:
                        break
                    headers = max(headers, most)
                kept.append(batch)
                size, records = size + len(batch), records + count
                timestamp = layout.timestamp_of(flags, first_time, max_time)
        except Exception:
            if at == last:
                raise
            break
        if base > from_offset or count <= last_delta:
            gap_before = next_offset
        if next_offset > from_offset:
            from_offset = next_offset
        last, at, run_epoch = at, end, epoch
    return b"".join(kept), last, at, from_offset, run_epoch, records, headers, timestamp, gap_before


def _decompressed(batch: bytes, flags: int, decompress: Callable[[int, bytes], bytes | memoryview]) -> bytes:
    if compression := flags & layout.COMPRESSION:
        return layout.with_records(batch, decompress(compression, batch[layout.RECORDS_AT :]))
    return batch


def encode_batch(
    parts: Iterable[tuple[Sequence[EventData], int, int]],
    max_bytes: int,
    producer: int,
    epoch: int,
    sequence: int,
    transactional: bool,
) -> tuple[bytes | bytearray, int]:
    """Return an uncompressed batch of as many events as fit `max_bytes`, at least one, and their number.

    Each part has events, the index of the first to take, and the timestamp for those that have none.
    """
    builder: Any = DefaultRecordBatchBuilder(2, 0, int(transactional), producer, epoch, sequence, max_bytes)
    append, count = builder.append, 0
    no_headers: list[object] = []
    for events, first, now in parts:
        for index in range(first, len(events)):
            event = events[index]
            timestamp = now if event.timestamp is None else event.timestamp
            headers = list(event._headers) if event._headers else no_headers
            if append(count, timestamp, event.key, event.body, headers) is None:
                return builder.build(), count
            count += 1
    return builder.build(), count


def size_of(events: Sequence[EventData]) -> int:
    """What the events count for in a budget: their bodies, keys and headers, and 64 bytes each."""
    size = _EVENT_BYTES * len(events)
    for event in events:
        size += len(event.body or b"") + len(event.key or b"")
        if headers := event._headers:
            size += sum(len(name) + len(value or b"") for name, value in headers)
    return size


def partitions(
    events: Iterable[EventData],
    count: int,
    hash_of: Callable[[bytes], int],
    without_key: Callable[[bytes | None], int],
) -> list[int]:
    """Each event's partition. `without_key` stands in for the hash of a key that is None or empty."""
    return [(hash_of(key) if (key := event.key) else without_key(key)) % count for event in events]


def by_partition(events: Iterable[EventData], numbers: Iterable[int]) -> dict[int, list[EventData]]:
    placed: defaultdict[int, list[EventData]] = defaultdict(list)
    for event, partition in zip(events, numbers, strict=True):
        placed[partition].append(event)
    return dict(placed)


class _Hashes(dict[bytes, int]):
    def __missing__(self, key: bytes) -> int:
        """It reads whole words, which is several times faster than aiokafka's."""
        words, rest = divmod(len(key), 4)
        state = _SEED ^ len(key)
        for word in struct.unpack_from(f"<{words}I", key):
            word = word * _MIX & _32_BITS
            state = (state * _MIX ^ (word ^ word >> 24) * _MIX) & _32_BITS
        if rest:
            state = (state ^ int.from_bytes(key[-rest:], "little")) * _MIX & _32_BITS
        state = (state ^ state >> 13) * _MIX & _32_BITS
        number: int = (state ^ state >> 15) & 0x7FFFFFFF
        if len(key) <= _MAX_KEY:
            if len(self) >= _MAX_KEYS:
                self.clear()
            self[key] = number
        return number


#: The hash by which Java's producer partitions a key, without its sign bit.
murmur2: Callable[[bytes], int] = _Hashes().__getitem__
