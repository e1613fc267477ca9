"""Turns the bytes of a fetch reply into a reader's chunks, as a read_committed consumer must."""

import struct
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, dropwhile, islice
from typing import Any, NamedTuple

from aiokafka import codec
from aiokafka.record.default_records import DefaultRecordBatch
from aiokafka.record.legacy_records import LegacyRecordBatch
from aiokafka.record.util import decode_varint

from eventproc.logs.buffers import Chunk, PartitionReader
from eventproc.model.errors import LogError
from eventproc.model.events import EventData, Origin, RawHeaders, make_event

# Offsets in a batch: https://kafka.apache.org/documentation/#recordbatch
_FRAME = struct.Struct(">qi")  # base offset, and the length of the rest
_EPOCH = struct.Struct(">12xi")  # the partition's leader epoch, or -1
_MAGIC_AT = 16
_CODEC_AT = 22  # the low byte of the attributes
_COUNT_AT = 57
_RECORDS_AT = 61
_CODEC_BITS = 0x07
_ABORT_KEY = b"\x00\x00"  # follows the version in a control record's key

_CHUNK_OVERHEAD = 700  # the Python objects of one chunk, in bytes
_INFLATE: dict[int, Callable[[Any], Any]] = {
    1: codec.gzip_decode,
    2: codec.snappy_decode,
    3: codec.lz4_decode,
    4: codec.zstd_decode,
}


def unpack(reader: PartitionReader, data: bytes, aborted: Iterable[tuple[int, int]]) -> None:
    """Put the whole batches of `data` into `reader` while it has room. The rest is fetched again later.

    `aborted` lists the (producer id, first offset) of the aborted transactions that touch `data`.
    """
    upcoming = sorted(aborted, key=lambda transaction: transaction[1], reverse=True)
    aborting: set[int] = set()
    held, at = reader.held, 0
    while reader.room and at + _FRAME.size <= len(data):
        base_offset, length = _FRAME.unpack_from(data, at)
        end = at + _FRAME.size + length
        if end > len(data):  # the broker cuts the last batch off at the size asked for
            break
        raw = data[at : max(at, end)]
        try:
            if raw[_MAGIC_AT] < 2:
                chunk = _legacy_chunk(reader, raw)
            else:
                while upcoming and upcoming[-1][1] <= base_offset:
                    aborting.add(upcoming.pop()[0])
                chunk = _chunk(reader, raw, aborting)
        except Exception as error:  # each codec has errors of its own
            raise _corrupt(reader.origin, base_offset, error) from error
        if chunk.next_offset > reader.fetch_offset:
            reader.put(chunk)
        at = end
    if at:
        reader.inflation = max(1.0, (reader.held - held) / at)


def _chunk(reader: PartitionReader, raw: bytes, aborting: set[int]) -> Chunk:
    batch = DefaultRecordBatch(raw)
    if not batch.validate_crc():
        raise ValueError("its CRC does not match")
    epoch = stamp if (stamp := _EPOCH.unpack_from(raw)[0]) >= 0 else None
    if batch.is_control_batch:
        # Compaction can leave a control batch with no record in it.
        if any(record.key[2:4] == _ABORT_KEY for record in batch):
            aborting.discard(batch.producer_id)
        return Chunk(_nothing, batch.next_offset, _CHUNK_OVERHEAD, epoch)
    if batch.is_transactional and batch.producer_id in aborting:
        return Chunk(_nothing, batch.next_offset, _CHUNK_OVERHEAD, epoch)
    if batch.compression_type:
        # Inflated here and not by aiokafka, so that the budget counts the real size.
        header = bytearray(raw[:_RECORDS_AT])
        header[_CODEC_AT] &= ~_CODEC_BITS
        raw = b"".join((header, _INFLATE[batch.compression_type](raw[_RECORDS_AT:])))
        batch = DefaultRecordBatch(raw)
    decoder = _Decoder(reader.origin, reader.fetch_offset, batch, raw)
    return Chunk(decoder.take, batch.next_offset, len(raw) + _CHUNK_OVERHEAD, epoch)


def _legacy_chunk(reader: PartitionReader, raw: bytes) -> Chunk:
    """A message set from before Kafka 0.11. Old segments still hold them."""
    batch = LegacyRecordBatch(raw, raw[_MAGIC_AT])
    if not batch.validate_crc():
        raise ValueError("its CRC does not match")
    events = [make_event(r.value, r.key, r.offset, r.timestamp, (), reader.origin) for r in batch]
    size = sum(_CHUNK_OVERHEAD + len(event.body or b"") + len(event.key or b"") for event in events)
    wanted = iter([event for event in events if event.offset >= reader.fetch_offset])
    return Chunk(lambda n: list(islice(wanted, n)), events[-1].offset + 1, size)


def _nothing(_: int) -> list[EventData]:
    return []


class _Decoder:
    """Builds one batch's events only as they are taken, since events are much larger than their bytes."""

    __slots__ = ("_batch", "_origin", "_raw", "_records", "_wanted")

    def __init__(self, origin: Origin, wanted: int, batch: Any, raw: bytes) -> None:
        self._origin = origin
        self._wanted = wanted
        self._batch = batch
        self._raw = raw
        self._read_from(batch)

    def take(self, n: int) -> list[EventData]:
        try:
            try:
                return self._build(n)
            except UnicodeDecodeError:
                # aiokafka gives up on a header name that is not UTF-8, which would block the partition.
                self._read_from(_parse_leniently(self._batch, self._raw))
                return self._build(n)
        except Exception as error:
            raise _corrupt(self._origin, self._batch.base_offset, error) from error

    def _read_from(self, records: Iterable[Any]) -> None:
        wanted = self._wanted
        # Either wrapper calls iter() just once, as aiokafka's batches demand.
        self._records: Iterator[Any] = (
            dropwhile(lambda record: record.offset < wanted, records)
            if self._batch.base_offset < wanted
            else chain(records)
        )

    def _build(self, n: int) -> list[EventData]:
        origin = self._origin
        events = [
            make_event(r.value, r.key, r.offset, r.timestamp, r.headers or (), origin)
            for r in islice(self._records, n)
        ]
        if events:
            self._wanted = events[-1].offset + 1
        return events


class _Record(NamedTuple):
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: RawHeaders


def _parse_leniently(batch: Any, raw: bytes) -> Iterator[_Record]:
    """The slow way through an inflated batch. Bad bytes in header names become U+FFFD, as in Java."""
    buffer, at = bytearray(raw), _RECORDS_AT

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

    for _ in range(int.from_bytes(raw[_COUNT_AT:_RECORDS_AT])):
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
