"""Decodes the record batches of a fetch reply, as a read_committed consumer must.

`decode_batches` checks and decompresses each batch, skips aborted transactions, and buffers the rest as
chunks. `BatchDecoder` turns a batch's records into events only when the reader takes them.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, dropwhile, islice
from typing import Any, NamedTuple

from aiokafka import codec
from aiokafka.record.default_records import DefaultRecordBatch
from aiokafka.record.legacy_records import LegacyRecordBatch
from aiokafka.record.util import calc_crc32c, decode_varint

from eventproc.logs.buffers import CHUNK_OVERHEAD, Chunk, PartitionReader
from eventproc.model.errors import LogError
from eventproc.model.events import EventData, Origin, RawHeaders, make_event, make_lean_event

try:  # uses the CPU's CRC instruction. Without this extension, aiokafka's lookup table is faster
    from google_crc32c.cext import value as _crc32c
except ImportError:
    _crc32c = calc_crc32c

# Offsets in a batch: https://kafka.apache.org/documentation/#recordbatch
_FRAME = struct.Struct(">qi")  # base offset, and the length of the rest
#: Base offset, leader epoch, CRC, attributes, last delta, first and highest timestamp, and producer.
_HEADER = struct.Struct(">q4xixIhiqqq")
_MAGIC_AT = 16
_CHECKED_FROM = 21
_CODEC_AT = 22  # the low byte of the attributes
COUNT_AT = 57
RECORDS_AT = 61
_CODEC_BITS, _APPEND_TIME, _TRANSACTIONAL, _CONTROL = 0x07, 0x08, 0x10, 0x20
_ABORT_KEY = b"\x00\x00"  # follows the version in a control record's key

#: Compressing a smaller batch would save too little.
_MIN_COMPRESSIBLE = 4096
_PIECE_BYTES = 64 << 10
#: A lean event decodes its timestamp and headers on demand, so it keeps its whole batch alive. Once users
#: hold this many bytes that way, events are built in full.
MAX_PINNED = 16 << 20
#: Lean events would save too little in a smaller batch, or with larger events.
_LEAN_FROM, _MAX_LEAN = 2048, 4096
#: The memory that each lean event of a batch takes once any one's timestamp or headers are read.
_DETAILS_BYTES = 250
_DECOMPRESS: dict[int, Callable[[Any], Any]] = {
    1: codec.gzip_decode,
    2: codec.snappy_decode,
    3: codec.lz4_decode,
    4: codec.zstd_decode,
}


def decode_batches(
    reader: PartitionReader, data: bytes | memoryview, aborted: Iterable[tuple[int, int]]
) -> None:
    """Put the whole batches of `data` into `reader` while it has room. The rest is fetched again later.

    `aborted` lists the (producer id, first offset) of the aborted transactions that touch `data`.
    """
    upcoming = sorted(aborted, key=lambda transaction: transaction[1], reverse=True)
    aborting: set[int] = set()
    held, at = reader.held, 0
    while at + _FRAME.size <= len(data) and reader.room:
        base_offset, length = _FRAME.unpack_from(data, at)
        end = at + _FRAME.size + length
        if end > len(data):  # the broker cuts the last batch off at the size asked for
            break
        raw = bytes(data[at : max(at, end)])
        try:
            if raw[_MAGIC_AT] < 2:
                chunk = _decode_message_set(reader, raw)
            else:
                while upcoming and upcoming[-1][1] <= base_offset:
                    aborting.add(upcoming.pop()[0])
                chunk = _decode_batch(reader, raw, aborting)
        except Exception as error:  # each codec has errors of its own
            raise _corrupt(reader.origin, base_offset, error) from error
        if chunk.next_offset > reader.fetch_offset:
            reader.put(chunk)
        reader.batch_bytes, at = end - at, end
    if at:
        reader.inflation = max(1.0, (reader.held - held) / at)


def _decode_batch(reader: PartitionReader, raw: bytes, aborting: set[int]) -> Chunk:
    base, epoch, crc, attributes, last_delta, first_time, max_time, producer = _HEADER.unpack_from(raw)
    if _crc32c(raw[_CHECKED_FROM:]) != crc:
        raise ValueError("its CRC does not match")
    next_offset, epoch = base + last_delta + 1, epoch if epoch >= 0 else None
    count = int.from_bytes(raw[COUNT_AT:RECORDS_AT])
    if base > reader.fetch_offset or count <= last_delta:
        reader.note_gap(next_offset)
    if attributes & _CONTROL:
        # Compaction can leave a control batch with no record in it.
        if any(record.key[2:4] == _ABORT_KEY for record in DefaultRecordBatch(raw)):
            aborting.discard(producer)
        return Chunk(lambda _: [], next_offset, CHUNK_OVERHEAD, 0, epoch)
    if attributes & _TRANSACTIONAL and producer in aborting:
        return Chunk(lambda _: [], next_offset, CHUNK_OVERHEAD, 0, epoch)
    if attributes & _CODEC_BITS:
        # Decompressed here and not by aiokafka, so that the budget counts the real size.
        header = bytearray(raw[:RECORDS_AT])
        header[_CODEC_AT] &= ~_CODEC_BITS
        raw = b"".join((header, _DECOMPRESS[attributes & _CODEC_BITS](raw[RECORDS_AT:])))
    decoder = BatchDecoder(reader, base, raw, reader.fetch_offset)
    event_bytes = len(raw) // max(1, count)
    compress = decoder.compress if len(raw) >= _MIN_COMPRESSIBLE else None
    timestamp = max_time if attributes & _APPEND_TIME else first_time
    return Chunk(
        decoder.take, next_offset, len(raw) + CHUNK_OVERHEAD, event_bytes, epoch, compress, timestamp
    )


def _decode_message_set(reader: PartitionReader, raw: bytes) -> Chunk:
    """A message set from before Kafka 0.11. Old segments still hold them."""
    batch = LegacyRecordBatch(raw, raw[_MAGIC_AT])
    if not batch.validate_crc():
        raise ValueError("its CRC does not match")
    events = [make_event(r.value, r.key, r.offset, r.timestamp, (), reader.origin) for r in batch]
    size = sum(CHUNK_OVERHEAD + len(event.body or b"") + len(event.key or b"") for event in events)
    remaining = iter([event for event in events if event.offset >= reader.fetch_offset])
    return Chunk(lambda n: list(islice(remaining, n)), events[-1].offset + 1, size, size // len(events))


class BatchDecoder:
    """Builds events only as they are taken, since they are much larger than their bytes."""

    __slots__ = ("_details", "_records", "base", "from_offset", "raw", "reader")

    def __init__(self, reader: PartitionReader, base_offset: int, raw: bytes, from_offset: int) -> None:
        """`raw` is checked and decompressed. Records before `from_offset` are skipped."""
        self.reader = reader
        self.from_offset = from_offset
        self.base = base_offset
        self.raw = raw
        self._records: Iterator[Any] | None = None
        self._details: _Details | None = None

    def take(self, n: int) -> list[EventData]:
        try:
            try:
                return self._build(self._records or self._open(), n)
            except UnicodeDecodeError:
                # aiokafka gives up on a header name that is not UTF-8, which would block the partition.
                return self._build(self._read_from(_parse_leniently(self.raw)), n)
        except Exception as error:
            raise _corrupt(self.reader.origin, self.base, error) from error

    def compress(self, whole: Chunk) -> list[Chunk]:
        return compress_in_pieces(whole, self)

    def _open(self) -> Iterator[Any]:
        reader, raw = self.reader, self.raw
        count = int.from_bytes(raw[COUNT_AT:RECORDS_AT])
        size = len(raw) + _DETAILS_BYTES * count
        if (
            not reader.wants_details
            and _LEAN_FROM <= len(raw) <= count * _MAX_LEAN
            and reader.buffers.pinned + size <= MAX_PINNED
        ):
            self._details = _Details(reader, raw, size)
        return self._read_from(DefaultRecordBatch(self.raw))

    def _read_from(self, records: Iterable[Any]) -> Iterator[Any]:
        from_offset = self.from_offset
        # Either wrapper calls iter() just once, as aiokafka's batches demand.
        self._records = (
            dropwhile(lambda r: r.offset < from_offset, records)
            if self.base < from_offset
            else chain(records)
        )
        return self._records

    def _build(self, records: Iterator[Any], n: int) -> list[EventData]:
        origin, details = self.reader.origin, self._details
        if details:
            events = [make_lean_event(r.value, r.key, r.offset, origin, details) for r in islice(records, n)]
        else:
            # The garbage collector stops tracking a tuple of headers, but would scan a list again and again.
            events = [
                make_event(
                    r.value, r.key, r.offset, r.timestamp, tuple(r.headers) if r.headers else (), origin
                )
                for r in islice(records, n)
            ]
        if events:
            self.from_offset = events[-1].offset + 1
        return events


class _Details:
    """Decodes a batch again on demand, for its lean events' timestamps and headers. Any thread may use it."""

    __slots__ = ("_found", "_raw", "_reader", "_size")

    def __init__(self, reader: PartitionReader, raw: bytes, size: int) -> None:
        self._reader, self._raw, self._size = reader, raw, size
        self._found: dict[int, tuple[int, RawHeaders]] | None = None
        reader.buffers.pinned += size

    def __del__(self) -> None:
        self._reader.buffers.pinned -= self._size

    def of(self, offset: int) -> tuple[int, RawHeaders]:
        if self._found is None:
            self._reader.wants_details = True  # so later batches are read once, in full
            try:
                self._found = {r.offset: (r.timestamp, r.headers) for r in DefaultRecordBatch(self._raw)}
            except UnicodeDecodeError:
                self._found = {r.offset: (r.timestamp, r.headers) for r in _parse_leniently(self._raw)}
        return self._found[offset]

    def peek_timestamp(self, offset: int) -> int:
        try:
            return int(next(r.timestamp for r in DefaultRecordBatch(self._raw) if r.offset == offset))
        except UnicodeDecodeError:
            return self.of(offset)[0]


class _Record(NamedTuple):
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: RawHeaders


def _parse_leniently(raw: bytes) -> Iterator[_Record]:
    """Parse a decompressed batch in Python. Bad bytes in header names become U+FFFD, as in Java."""
    batch, buffer, at = DefaultRecordBatch(raw), bytearray(raw), RECORDS_AT

    def number() -> int:
        nonlocal at
        value, at = decode_varint(buffer, at)
        return int(value)

    def blob() -> bytes | None:
        nonlocal at
        if (size := number()) < 0:
            return None
        at += size
        return raw[at - size : at]

    for _ in range(int.from_bytes(raw[COUNT_AT:RECORDS_AT])):
        number()  # the record's length
        at += 1  # its attributes
        created = batch.first_timestamp + number()
        offset = batch.base_offset + number()
        key, value = blob(), blob()
        headers = [((blob() or b"").decode(errors="replace"), blob()) for _ in range(number())]
        yield _Record(offset, batch.max_timestamp if batch.timestamp_type else created, key, value, headers)


def _corrupt(origin: Origin, offset: int, cause: Exception) -> LogError:
    return LogError(
        f"the batch at offset {offset} of topic {origin.topic!r} partition {origin.partition_id} "
        f"is corrupt ({cause}); check the broker's disk and the network"
    )


def compress_in_pieces(whole: Chunk, decoder: BatchDecoder) -> list[Chunk]:
    """Recompress what is left of a buffered batch, when its slow reader keeps others from fetching.

    A producer's batch can be many times a reader's share. Dropping it would mean fetching and decompressing
    all of it again for every few events, whereas each piece can be decompressed by itself.
    """
    raw, pieces = decoder.raw, []
    try:
        for start, end, count, last_delta in _piece_bounds(raw):
            next_offset = whole.next_offset if end == len(raw) else decoder.base + last_delta + 1
            if next_offset > decoder.from_offset:
                batch = raw[:COUNT_AT] + count.to_bytes(4) + raw[start:end]
                piece = _Piece(decoder.reader, decoder.base, batch, decoder.from_offset)
                size, event_bytes = len(piece.data) + CHUNK_OVERHEAD, len(batch) // count
                pieces.append(
                    Chunk(
                        piece.take, next_offset, size, event_bytes, whole.leader_epoch, None, whole.timestamp
                    )
                )
    except (ValueError, IndexError):
        pieces = []  # the decoder reports a corrupt batch, when its turn comes
    return pieces or [whole]


def _piece_bounds(raw: bytes) -> Iterator[tuple[int, int, int, int]]:
    """For each piece: its start and end in `raw`, its number of records, and its last offset delta."""
    start = at = RECORDS_AT
    count, left = 0, int.from_bytes(raw[COUNT_AT:RECORDS_AT])
    while at < len(raw):
        length, record = decode_varint(raw, at)
        at, count = record + length, count + 1
        if not record < at <= len(raw):
            raise ValueError("a record's length is wrong")
        if at - start >= _PIECE_BYTES or at == len(raw):
            _, after_timestamp = decode_varint(raw, record + 1)
            yield start, at, count, decode_varint(raw, after_timestamp)[0]
            start, count, left = at, 0, left - count
    if left:
        raise ValueError("the number of records is wrong")


class _Piece:
    def __init__(self, reader: PartitionReader, base_offset: int, batch: bytes, from_offset: int) -> None:
        self.data = bytes(codec.zstd_encode(batch, level=1))
        self._reader = reader
        self._base = base_offset
        self._from_offset = from_offset

    def take(self, n: int) -> list[EventData]:
        """Decompresses the piece each time, so that only the compressed bytes are kept."""
        raw = bytes(codec.zstd_decode(self.data))
        decoder = BatchDecoder(self._reader, self._base, raw, self._from_offset)
        events = decoder.take(n)
        self._from_offset = decoder.from_offset
        return events
