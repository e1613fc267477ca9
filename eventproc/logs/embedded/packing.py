"""Encodes and decodes the embedded log's batches. Each row holds many events, as SQLite is slow per row."""

# `_headers` avoids the copy that `raw_headers` makes for each event.
# ruff: noqa: SLF001
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence, Sized
from itertools import islice, repeat
from typing import NamedTuple

import msgspec

from eventproc.logs.base import Sieve
from eventproc.logs.buffers import CHUNK_OVERHEAD, Chunk, PartitionReader
from eventproc.model.errors import LogError
from eventproc.model.events import EventData, Origin, RawHeaders, make_event

#: A row ends with the event that takes it to this size.
ROW_BYTES = 32 << 10
_EVENT_BYTES = 16  # besides its body, key and headers


class _Columns(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    bodies: list[bytes | None]
    keys: list[bytes | None]
    timestamps: list[int]
    #: None if no event has any.
    headers: list[RawHeaders] | None
    #: None unless the row has been compacted.
    offsets: list[int] | None = None
    #: On a compacted topic, when each tombstone was written. Its own timestamp may be of any age.
    deleted_at: list[int] | None = None


class _Outline(msgspec.Struct, array_like=True, gc=False):
    """The same, without the objects of bodies and headers, which take most of the time."""

    bodies: msgspec.Raw
    keys: list[bytes | None]
    timestamps: list[int]
    headers: msgspec.Raw
    offsets: list[int] | None = None


_encode, _decode = msgspec.msgpack.encode, msgspec.msgpack.Decoder(_Columns).decode
_decode_outline = msgspec.msgpack.Decoder(_Outline).decode
_decode_bodies = msgspec.msgpack.Decoder(list[bytes | None]).decode
_split_headers = msgspec.msgpack.Decoder(list[msgspec.Raw] | None).decode
_decode_headers = msgspec.msgpack.Decoder(RawHeaders).decode


class BatchRow(NamedTuple):
    """A partition's rows adjoin even after compaction, so a reader always reaches the end."""

    first_offset: int
    next_offset: int
    max_timestamp: int
    data: bytes


class StoredEvent(msgspec.Struct, gc=False):
    """An event of a compacted topic."""

    body: bytes | None
    key: bytes | None
    offset: int
    timestamp: int
    headers: RawHeaders
    deleted_at: int | None


def size_of(row: BatchRow) -> int:
    return len(row.data) + CHUNK_OVERHEAD


def event_size(event: EventData) -> int:
    size = _EVENT_BYTES + len(event.body or b"") + len(event.key or b"")
    if event._headers:
        size += sum(len(name) + len(value or b"") for name, value in event._headers)
    return size


def pack(
    events: Sequence[EventData], first_offset: int, now: int, compacted: bool = False
) -> Iterator[BatchRow]:
    start = size = 0
    for end, event in enumerate(events, 1):
        if event._headers:
            size += event_size(event)
        else:  # the same, without the cost of a call
            size += _EVENT_BYTES + len(event.body or b"") + len(event.key or b"")
        if size >= ROW_BYTES or end == len(events):
            part = events[start:end]
            headers = [each._headers for each in part]
            timestamps = [now if each.timestamp is None else each.timestamp for each in part]
            batch = _Columns(
                [each.body for each in part],
                [each.key for each in part],
                timestamps,
                headers if any(headers) else None,
            )
            if compacted:
                batch.deleted_at = [now] * batch.bodies.count(None)
            yield BatchRow(first_offset + start, first_offset + end, max(timestamps), _encode(batch))
            start, size = end, 0


def merge(rows: Sequence[BatchRow], topic: str, partition: int) -> list[BatchRow]:
    """Pack the events of adjoining rows, which have no gaps, into full rows."""
    origin = Origin(topic, str(partition))
    events = [event for row in rows for event in _events(row, origin, row.first_offset, lambda _: None)]
    return list(pack(events, rows[0].first_offset, now=0))  # they all have timestamps


def unpack(row: BatchRow, topic: str, partition: int) -> Iterator[StoredEvent]:
    batch, offsets, headers = _read(row, Origin(topic, str(partition)))
    times = iter(batch.deleted_at or ())
    deleted_at = [next(times, None) if body is None else None for body in batch.bodies]
    return map(StoredEvent, batch.bodies, batch.keys, offsets, batch.timestamps, headers, deleted_at)


def repack(events: Sequence[StoredEvent], first_offset: int, next_offset: int) -> list[BatchRow]:
    """Rows that cover these offsets, even with no events."""
    rows, start, size = [], 0, 0
    for end, event in enumerate(events):
        if size >= ROW_BYTES:
            rows.append(_gapped_row(events[start:end], first_offset, event.offset))
            first_offset, start, size = event.offset, end, 0
        size += _EVENT_BYTES + len(event.body or b"") + len(event.key or b"")
        if event.headers:
            size += sum(len(name) + len(value or b"") for name, value in event.headers)
    return [*rows, _gapped_row(events[start:], first_offset, next_offset)]


def _gapped_row(events: Sequence[StoredEvent], first_offset: int, next_offset: int) -> BatchRow:
    headers = [each.headers for each in events]
    batch = _Columns(
        [each.body for each in events],
        [each.key for each in events],
        [each.timestamp for each in events],
        headers if any(headers) else None,
        [each.offset for each in events],
        [each.deleted_at for each in events if each.deleted_at is not None],
    )
    return BatchRow(first_offset, next_offset, max(batch.timestamps, default=-1), _encode(batch))


def first_at(row: BatchRow, timestamp: int, offset: int) -> int | None:
    """The offset of the row's first event from `offset` on that is stamped at or after `timestamp`."""
    batch = _decode(row.data)
    stamps = zip(_offsets(row, batch), batch.timestamps, strict=False)
    return next((n for n, at in stamps if at >= timestamp and n >= offset), None)


def end_of_older(row: BatchRow, timestamp: float, offset: int) -> int:
    """The offset after the row's unbroken run of events, from `offset` on, stamped before `timestamp`."""
    batch = _decode(row.data)
    for number, at in zip(_offsets(row, batch), batch.timestamps, strict=False):
        if number >= offset:
            if at >= timestamp:
                break
            offset = number + 1
    return offset


def decode_row(row: BatchRow, reader: PartitionReader, sieve: Sieve | None) -> Chunk:
    """The row's events from the reader's fetch offset on. They are decoded when they are first taken."""
    event_bytes = len(row.data) // (row.next_offset - row.first_offset)
    return Chunk(
        _RowDecoder(row, reader, sieve).take,
        row.next_offset,
        size_of(row),
        event_bytes,
        None,
        None,
        row.max_timestamp,
    )


class _RowDecoder:
    """A single object, because the garbage collector scans all that a buffered row keeps."""

    __slots__ = ("_events", "_offset", "_reader", "_row", "_sieve")

    def __init__(self, row: BatchRow, reader: PartitionReader, sieve: Sieve | None) -> None:
        self._row, self._reader, self._offset, self._sieve = row, reader, reader.fetch_offset, sieve
        self._events: Iterator[EventData] | None = None

    def take(self, n: int) -> list[EventData]:
        if self._events is None and self._sieve:
            self._events = iter(_sifted(self._row, self._reader.origin, self._offset, self._sieve))
        elif self._events is None:
            self._events = _events(self._row, self._reader.origin, self._offset, self._reader.note_gap)
        return list(islice(self._events, n))


def _events(
    row: BatchRow, origin: Origin, offset: int, note_gap: Callable[[int], None]
) -> Iterator[EventData]:
    """If compaction has removed any events from `offset` on, `note_gap` gets the row's end."""
    batch, offsets, headers = _read(row, origin)
    if len(offsets) - bisect_left(offsets, offset) < row.next_offset - max(offset, row.first_offset):
        note_gap(row.next_offset)
    events = map(make_event, batch.bodies, batch.keys, offsets, batch.timestamps, headers, repeat(origin))
    return islice(events, bisect_left(offsets, offset), None) if offset > row.first_offset else events


def _sifted(row: BatchRow, origin: Origin, offset: int, sieve: Sieve) -> list[EventData]:
    try:
        batch = _decode_outline(row.data)
        keys, times, offsets = batch.keys, batch.timestamps, _offsets(row, batch)
        _check_sizes(offsets, keys, times)
        if not (found := [n for n in sieve(keys, times) if offsets[n] >= offset]):
            return []
        bodies, headers = _decode_bodies(batch.bodies), _split_headers(batch.headers)
        _check_sizes(offsets, bodies, headers or offsets)
        return [
            make_event(
                bodies[n],
                keys[n],
                offsets[n],
                times[n],
                _decode_headers(headers[n]) if headers else (),
                origin,
            )
            for n in found
        ]
    except (ValueError, msgspec.DecodeError) as error:
        raise _damaged(row, origin, error) from error


def _offsets(row: BatchRow, batch: _Columns | _Outline) -> Sequence[int]:
    return range(row.first_offset, row.next_offset) if batch.offsets is None else batch.offsets


def _read(row: BatchRow, origin: Origin) -> tuple[_Columns, Sequence[int], list[RawHeaders]]:
    try:
        batch = _decode(row.data)
        offsets = _offsets(row, batch)
        headers = batch.headers or [()] * len(offsets)
        _check_sizes(offsets, batch.bodies, batch.keys)
        _check_sizes(offsets, batch.timestamps, headers)
    except (ValueError, msgspec.DecodeError) as error:
        raise _damaged(row, origin, error) from error
    return batch, offsets, headers


def _check_sizes(offsets: Sized, one: Sized, other: Sized) -> None:
    if not len(offsets) == len(one) == len(other):
        raise ValueError("it has the wrong number of events")


def _damaged(row: BatchRow, origin: Origin, error: Exception) -> LogError:
    return LogError(
        f"the log's events from offset {row.first_offset} of topic {origin.topic!r} partition "
        f"{origin.partition_id} are damaged ({error}); restore it from a backup"
    )
