"""How the embedded log packs many events into each row, since SQLite is slow by the row."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, count, islice, repeat
from typing import NamedTuple

import msgspec

from eventproc.model.errors import LogError
from eventproc.model.events import EventData, Origin, RawHeaders, make_event

#: A row ends with the event that takes it to this size.
ROW_BYTES = 32 << 10
#: The Python objects of one row, in bytes.
ROW_OVERHEAD = 700
_EVENT_BYTES = 16  # besides its body, key and headers


class _Columns(msgspec.Struct, array_like=True, gc=False):
    bodies: list[bytes | None]
    keys: list[bytes | None]
    timestamps: list[int]
    #: None if no event has any.
    headers: list[RawHeaders] | None


_decode = msgspec.msgpack.Decoder(_Columns).decode


class Row(NamedTuple):
    first_offset: int
    next_offset: int
    max_timestamp: int
    data: bytes


def pack(events: Sequence[EventData], first_offset: int, now: int) -> Iterator[Row]:
    start = size = 0
    for end, event in enumerate(events, 1):
        size += _EVENT_BYTES + len(event.body or b"") + len(event.key or b"")
        if event._headers:
            size += sum(len(name) + len(value or b"") for name, value in event._headers)
        if size >= ROW_BYTES or end == len(events):
            part = events[start:end]
            headers = [each._headers for each in part]
            timestamps = [now if each.timestamp is None else each.timestamp for each in part]
            columns = _Columns(
                [each.body for each in part],
                [each.key for each in part],
                timestamps,
                headers if any(headers) else None,
            )
            yield Row(
                first_offset + start, first_offset + end, max(timestamps), msgspec.msgpack.encode(columns)
            )
            start, size = end, 0


def first_at(row: Row, timestamp: int) -> int:
    """The offset of the row's first event that is stamped at or after `timestamp`. It has to have one."""
    return next(n for n, at in enumerate(_decode(row.data).timestamps, row.first_offset) if at >= timestamp)


def taker(row: Row, origin: Origin, offset: int) -> Callable[[int], list[EventData]]:
    """Builds the row's events from `offset` on, only as they are taken."""
    events = islice(
        chain.from_iterable(map(_events, [row], [origin])), max(0, offset - row.first_offset), None
    )
    return lambda n: list(islice(events, n))


def _events(row: Row, origin: Origin) -> Iterator[EventData]:
    try:
        found, size = _decode(row.data), row.next_offset - row.first_offset
        bodies, headers = found.bodies, found.headers or [()] * size
        if not size == len(bodies) == len(found.keys) == len(found.timestamps) == len(headers):
            raise ValueError("it has the wrong number of events")
    except (ValueError, msgspec.DecodeError) as error:
        raise LogError(
            f"the log's events from offset {row.first_offset} of topic {origin.topic!r} partition "
            f"{origin.partition_id} are damaged ({error}); restore it from a backup"
        ) from error
    return map(
        make_event, bodies, found.keys, count(row.first_offset), found.timestamps, headers, repeat(origin)
    )
