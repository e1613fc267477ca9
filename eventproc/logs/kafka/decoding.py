"""Buffers the record batches of a fetch reply, as a read_committed consumer must.

The codec checks and decompresses the batches, skips aborted transactions, and joins the rest into *runs*.
Each run is one chunk, so that many small batches cost no more than a large one. Its records become events
only when the reader takes them.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from operator import itemgetter

import cramjam
from aiokafka.record.legacy_records import LegacyRecordBatch
from aiokafka.record.util import decode_varint

from eventproc.logs.buffers import CHUNK_OVERHEAD, HEADER_OVERHEAD, Chunk, PartitionReader
from eventproc.logs.codec import codec, layout
from eventproc.logs.kafka.decompression import MIN_LIMIT, TooLargeError, decompress
from eventproc.model.errors import LogError
from eventproc.model.events import EventData, Origin, make_event

#: A run ends with the batch that takes it to this size. So does a piece, with such a record.
_RUN_BYTES = 128 << 10
#: Compressing a smaller run would save too little.
_MIN_COMPRESSIBLE = 4096
#: In a message from before Kafka 0.11: where its attributes are, and where its key begins in each version.
_OLD_ATTRIBUTES_AT, _OLD_KEY_AT = 17, (18, 26)


def decode_batches(
    reader: PartitionReader, data: bytes | memoryview, aborted: Iterable[tuple[int, int]]
) -> None:
    """Put the whole batches of `data` into `reader` while it has room. The rest is fetched again later.

    `aborted` lists the (producer id, first offset) of the aborted transactions that touch `data`.
    """
    upcoming = sorted(aborted, key=itemgetter(1), reverse=True)
    aborting: set[int] = set()
    limit = max(reader.buffers.budget, MIN_LIMIT)
    held, at = reader.held, 0
    while at + layout.FRAME.size <= len(data) and reader.room:
        base_offset, length = layout.FRAME.unpack_from(data, at)
        last, end = at, at + layout.FRAME.size + length
        if end > len(data):  # the broker cuts the last batch off at the size asked for
            break
        try:
            if end > at + layout.MAGIC_AT and data[at + layout.MAGIC_AT] < 2:
                chunk = _old_chunk(reader, bytes(data[at:end]), limit)
            else:
                chunk, last, end = _next_chunk(reader, data, at, upcoming, aborting, limit)
        except TooLargeError:
            reader.fail(_too_large(reader.origin, data[at:end], limit))
            break
        except (MemoryError, OSError) as error:  # mmap raises the second
            raise LogError(
                f"there is no memory left to read the batch at {_place(reader.origin, base_offset)}"
            ) from error
        except Exception as error:
            raise _corrupt(f"the batch at {_place(reader.origin, base_offset)}", error) from error
        if chunk.next_offset > reader.fetch_offset:
            reader.put(chunk)
        reader.batch_bytes, at = end - last, end
    if at:
        reader.inflation = max(1.0, (reader.held - held) / at)


def _next_chunk(
    reader: PartitionReader,
    data: bytes | memoryview,
    at: int,
    upcoming: list[tuple[int, int]],
    aborting: set[int],
    limit: int,
) -> tuple[Chunk, int, int]:
    """Also returns where its last batch begins and ends."""
    from_offset, max_bytes = reader.fetch_offset, min(reader.room, _RUN_BYTES)
    batches, last, end, next_offset, epoch, count, headers, timestamp, gap_before = codec.read_run(
        data, at, from_offset, max_bytes, upcoming, aborting, partial(decompress, limit)
    )
    if headers * HEADER_OVERHEAD > limit:
        raise TooLargeError
    reader.note_gap(gap_before)
    run = _Run(reader, batches, count, from_offset)
    chunk = Chunk(
        run.take,
        next_offset,
        len(batches) + CHUNK_OVERHEAD,
        len(batches) // max(1, count) + headers * HEADER_OVERHEAD,
        epoch if epoch >= 0 else None,
        run.compress if len(batches) >= _MIN_COMPRESSIBLE else None,
        timestamp,
        run.timestamp_at,
    )
    return chunk, last, end


class _Run:
    __slots__ = ("_batches", "_from_offset", "_reader", "_records")

    def __init__(self, reader: PartitionReader, batches: bytes, count: int, from_offset: int) -> None:
        self._reader, self._batches, self._from_offset = reader, batches, from_offset
        self._records = codec.Records(batches, count, from_offset, reader)

    def take(self, n: int) -> list[EventData]:
        try:
            events = self._records.take(n)
            # Or the position would go back, and the same events could come for ever.
            if events and events[-1].offset < self._from_offset + len(events) - 1:
                raise ValueError("its offsets do not rise")
        except ValueError as error:
            place = _place(self._reader.origin, self._from_offset)
            raise _corrupt(f"a batch at or after {place}", error) from error
        if events:
            self._from_offset = events[-1].offset + 1
        return events

    def timestamp_at(self, offset: int) -> int:
        return _timestamp_at(self._batches, offset)

    def compress(self, whole: Chunk) -> list[Chunk]:
        """Recompress what is left, when its slow reader keeps others from fetching.

        A producer's batch can be many times a reader's share. Dropping it would mean fetching and
        decompressing all of it again for every few events, whereas each piece can be decompressed by itself.
        """
        pieces = []
        try:
            for batches, count, next_offset in _pieces(self._batches, whole.next_offset):
                if next_offset > self._from_offset:
                    piece = _Piece(self._reader, batches, count, self._from_offset)
                    pieces.append(
                        whole._replace(
                            take=piece.take,
                            next_offset=next_offset,
                            size=len(piece.data) + CHUNK_OVERHEAD,
                            event_bytes=max(whole.event_bytes, len(batches) // count),
                            timestamp_at=piece.timestamp_at,
                        )
                    )
        except (ValueError, IndexError):
            pieces = []  # `take` reports a corrupt batch, when its turn comes
        return pieces or [whole]


class _Piece:
    """Decompresses its run at each use, so that only the compressed bytes are kept."""

    def __init__(self, reader: PartitionReader, batches: bytes, count: int, from_offset: int) -> None:
        self.data = bytes(cramjam.zstd.compress(batches, level=1))
        self._reader, self._count, self._from_offset = reader, count, from_offset

    def take(self, n: int) -> list[EventData]:
        if events := _Run(self._reader, self._batches(), self._count, self._from_offset).take(n):
            self._from_offset = events[-1].offset + 1
        return events

    def timestamp_at(self, offset: int) -> int:
        return _timestamp_at(self._batches(), offset)

    def _batches(self) -> bytes:
        return bytes(cramjam.zstd.decompress(self.data))


def _pieces(run: bytes, next_offset: int) -> Iterator[tuple[bytes, int, int]]:
    """Cut a run into smaller runs, each with its number of records and its next offset.

    Only its last batch can be large, so the others go with the first part of that one.
    """
    *earlier, batch = layout.batches_in(run)
    before, count_before = b"".join(earlier), sum(map(_count_of, earlier))
    start = at = layout.RECORDS_AT
    count, left = 0, _count_of(batch)
    while at < len(batch):
        length, record = decode_varint(batch, at)
        at, count = record + length, count + 1
        if not record < at <= len(batch):
            raise ValueError("a record's length is wrong")
        if at - start >= _RUN_BYTES or at == len(batch):
            part = layout.with_records(batch[: layout.COUNT_AT] + count.to_bytes(4), batch[start:at])
            offset_delta, _ = decode_varint(batch, decode_varint(batch, record + 1)[1])
            end = next_offset if at == len(batch) else layout.FRAME.unpack_from(batch)[0] + offset_delta + 1
            yield before + part, count_before + count, end
            before, count_before, start, count, left = b"", 0, at, 0, left - count
    if left:
        raise ValueError("the number of records is wrong")


def _count_of(batch: bytes) -> int:
    return int.from_bytes(batch[layout.COUNT_AT : layout.RECORDS_AT])


def _timestamp_at(run: bytes, offset: int) -> int:
    """That of the first batch that reaches `offset`, or -1."""
    for batch in layout.batches_in(run):
        base, _, _, flags, last_delta, first_time, max_time, _, _ = layout.HEADER.unpack_from(batch)
        if base + last_delta >= offset:
            return layout.timestamp_of(flags, first_time, max_time)
    return -1


def _old_chunk(reader: PartitionReader, message: bytes, limit: int) -> Chunk:
    """A message set from before Kafka 0.11. Old segments still hold them."""
    batch = LegacyRecordBatch(message, magic := message[layout.MAGIC_AT])
    if not batch.validate_crc():
        raise ValueError("its CRC does not match")
    if compression := message[_OLD_ATTRIBUTES_AT] & layout.COMPRESSION:
        # Only to find its size, as aiokafka decompresses without a limit.
        key_at = _OLD_KEY_AT[magic]
        value_at = key_at + 8 + max(0, int.from_bytes(message[key_at : key_at + 4], signed=True))
        decompress(limit, compression, message[value_at:])
    events = [make_event(r.value, r.key, r.offset, r.timestamp, (), reader.origin) for r in batch]
    size = sum(CHUNK_OVERHEAD + len(event.body or b"") + len(event.key or b"") for event in events)
    remaining = iter([event for event in events if event.offset >= reader.fetch_offset])
    return Chunk(lambda n: list(islice(remaining, n)), events[-1].offset + 1, size, size // len(events))


def _place(origin: Origin, offset: int) -> str:
    return f"offset {offset} of topic {origin.topic!r} partition {origin.partition_id}"


def _corrupt(batch: str, cause: Exception) -> LogError:
    return LogError(f"{batch} is corrupt ({cause}); check the broker's disk and the network")


def _too_large(origin: Origin, batch: bytes | memoryview, limit: int) -> LogError:
    offset = layout.FRAME.unpack_from(batch)[0]
    # An old message set has the offset of its last message.
    last_delta = layout.HEADER.unpack_from(batch)[4] if batch[layout.MAGIC_AT] == 2 else 0
    return LogError(
        f"the batch at {_place(origin, offset)} takes more than {limit / 2**20:,.0f} MiB in memory. To read "
        "it, raise max_buffered_bytes, which for the eventproc command and a query server is the variable "
        f"EVENTPROC_MAX_BUFFERED_BYTES. To skip its events, start at offset {offset + last_delta + 1}"
    )
