"""The records of a query's repartition topic."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

import msgspec
from msgspec import msgpack

from eventproc.logs.writer import TopicPartition
from eventproc.model.serde import built_in
from eventproc.query.common.encoding import pack

#: The time by which it is ordered, its target and its values. Its arrival time follows, if that is another.
Event = Sequence[Any]

#: Well within Kafka's default limit for a record.
_MAX_BYTES = 400_000
_TIME = itemgetter(0)


class Batch(msgspec.Struct, array_like=True, tag=2):
    """Events from one partition for one shard. It is stored as an array, which starts with its version."""

    topic: str
    partition: int
    count: int
    #: The times of its first and last events, and the earliest arrival time of any.
    first: int
    last: int
    arrival: int
    #: MessagePack: the events, sorted by time.
    events: bytes


class Batch1(msgspec.Struct, array_like=True):
    """Version 1, which is only read."""

    topic: str
    partition: int
    #: No later event of that partition has an earlier time.
    watermark: int
    count: int
    clock_watermark: int
    idle: bool
    events: bytes


def batches_of(tp: TopicPartition, events: list[Event], horizon: int, by_view: bool) -> Iterator[Batch]:
    """Sort the events and pack them. Those after `horizon` go apart, since they may wait for very long."""
    events.sort(key=_TIME)
    present = bisect_right(events, horizon, key=_TIME)
    for part in filter(None, (events[:present], events[present:])):
        for some, data in _packed(part):
            arrival = min(map(itemgetter(3), some)) if by_view else some[0][0]
            yield Batch(*tp, len(some), some[0][0], some[-1][0], arrival, data)


def _packed(events: list[Event]) -> Iterator[tuple[list[Event], bytes]]:
    if len(data := pack(events)) <= _MAX_BYTES or len(events) == 1:
        yield events, data
        return
    step = max(1, len(events) * _MAX_BYTES // (2 * len(data)))
    for start in range(0, len(events), step):
        yield from _packed(events[start : start + step])


_decode_2, _decode_1 = msgpack.Decoder(Batch).decode, msgpack.Decoder(Batch1).decode


def _decode(data: bytes) -> Batch | Batch1:
    return _decode_2(data) if data[1:2] == b"\2" else _decode_1(data)


#: The name is stored in manifests, so it cannot change. Each record has its own version.
BATCHES = built_in("parcels 1", msgpack.Encoder().encode, _decode)
