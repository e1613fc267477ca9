"""The first step: gives each event the time by which it is ordered, and sends its fields to its shard."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable
from decimal import Decimal
from functools import partial
from typing import Any

from eventproc.logs.writer import TopicPartition
from eventproc.model.text import encode_text
from eventproc.query.common import values
from eventproc.query.common.budget import begin_record
from eventproc.query.common.expressions import Code, in_tuple
from eventproc.query.epl.machine.field_reader import FieldReader
from eventproc.query.epl.plan import Row
from eventproc.query.epl.runtime.batches import Event, batches_of
from eventproc.query.epl.runtime.deployment import Deployment
from eventproc.query.epl.sharding import sharding_of
from eventproc.query.epl.status import STAMPED_AHEAD, QueryCounters
from eventproc.streams.engine.step import Step
from eventproc.streams.records import END, MAX_TIMESTAMP, Forward


class Router:
    """Its order time is the highest stream time of its partitions, and it holds the shards at the lowest."""

    def __init__(
        self, deployment: Deployment, shards: Callable[[], int], step: Step, forward: Forward
    ) -> None:
        self._deployment, self._context, self._forward = deployment, step.context, forward
        self._grace, self._by_view = deployment.timing.grace, bool(deployment.timing.view_times)
        self._count_shards, self._shards = shards, 0
        self._buffers: defaultdict[tuple[str, str], defaultdict[int, list[Event]]]
        self._buffers = defaultdict(lambda: defaultdict(list))
        #: Of the current record: its partition's buffer, its time, and its arrival time if that is another.
        self._by_shard: defaultdict[int, list[Event]] = defaultdict(list)
        self._time = 0
        self._arrival: int | None = None
        self._keys, self._code = sharding_of(deployment.plan).keys, Code(begin_record)
        self._read = deployment.reader(deployment.counters(step), self._loop_of)
        self._hashable = values.key_for(step.context.keys)
        self._output = step.output_time
        self._output.pending = self._slowest
        step.flushes.append(self._flush)

    def __call__(self, _: Any, body: bytes | None, timestamp: int) -> None:
        context = self._context
        event = context.event
        assert event is not None
        self._by_shard = self._buffers[topic := event.topic, event.partition_id]
        self._time, self._arrival = timestamp, None
        if timestamp > context.horizon:
            self._note_future(topic)
        elif timestamp < (earliest := context.limit - self._grace):
            # Not to the stream time, or events that follow it in time as well could overtake it.
            self._time, self._arrival = earliest, timestamp if self._grace else None
        if self._by_view:
            self._arrival = event.timestamp if 0 <= event.timestamp <= context.horizon else 0
        self._shards = self._shards or (self._count_shards() if self._keys else 1)
        self._read(topic, body)

    def _note_future(self, topic: str) -> None:
        if self._deployment.timing.awaits_future:
            cause = "an event's time is over a minute in the future, so it waits; check its producer"
        else:
            cause = "an event's timestamp is over a minute in the future, and was ignored; check its producer"
            self._time = max(self._context.limit, 0)
        self._deployment.causes.setdefault((topic, STAMPED_AHEAD), cause)

    def _loop_of(self, reader: FieldReader) -> Callable[[Any], Any]:
        target, plan = reader.scan.target, self._deployment.plan
        key_of: Callable[[Row], Any] | None = None
        if terms := self._keys.get(target):
            source = next(each for each in plan.sources if each.scan is reader.scan)
            compiler = self._code.over(values=source.events)
            key_of = compiler.function(in_tuple(map(compiler.value, terms)))
        route = self._code.bind(partial(self._route, target, key_of))
        return reader.loop(self._code, lambda names, _: [f"{route}({in_tuple(names)})"])

    def _route(self, target: str, key_of: Callable[[Row], Any] | None, found: Row) -> None:
        shard = 0
        if self._shards > 1:
            try:
                shard = _key_hash(key_of(found), self._hashable) if key_of else self._context.partition
            except Exception:  # it fails again in the machine, which counts it
                shard = 0
            shard %= self._shards
        if self._arrival is None:
            self._by_shard[shard].append((self._time, target, found))
        else:
            self._by_shard[shard].append((self._time, target, found, self._arrival))

    def _flush(self) -> None:
        """The batches get the order time from before their events, so that a shard has them all in time."""
        context, now = self._context, self._context.now_ms()
        for (topic, partition), by_shard in self._buffers.items():
            tp: TopicPartition = topic, int(partition)
            for shard, events in by_shard.items():
                for batch in batches_of(tp, events, context.horizon, self._by_view):
                    self._forward(shard, batch, now)
        self._buffers.clear()
        order = max(self._stream_times())
        self._output.advance(order, min(order, self._slowest()))

    def _slowest(self) -> int:
        return min(self._stream_times(unfinished=True), default=END)

    def _stream_times(self, unfinished: bool = False) -> list[int]:
        topics = self._deployment.topics.values()
        inputs = (each for each in self._context.inputs if each.topic in topics)
        return [each.stream_time for each in inputs if not unfinished or each.events or not each.ended]


class ViewTime:
    """The timestamp function of a topic whose events are ordered by their view's time."""

    def __init__(self, deployment: Deployment, topic: str) -> None:
        self._deployment, self._topic = deployment, topic
        self._target = next(name for name, each in deployment.topics.items() if each == topic)
        self._opened: object = None
        self._time = 0

    def __call__(self, _: Any, body: bytes | None) -> int:
        if (target := self._deployment.targets[self._target]) is not self._opened:  # each run opens its own
            # The router reads the event too, and counts what is wrong with it.
            self._opened, self._read = target, self._deployment.reader(QueryCounters(), self._loop_of)
        self._time = 0
        self._read(self._topic, body)
        return min(self._time, MAX_TIMESTAMP)

    def _loop_of(self, reader: FieldReader) -> Callable[[Any], Any]:
        code, time_of = Code(), self._deployment.timing.time_reader(reader.scan.target)

        def note(found: Row) -> None:
            self._time = self._time or time_of(found)

        return reader.loop(code, lambda names, _: [f"{code.bind(note)}({in_tuple(names)})"])


def _key_hash(key: Row, hashable: Callable[[Any], Any] = values.key) -> int:
    """Decides where a key's state is, so it must be the same in every process and release."""
    number = 0
    for value in map(hashable, key):
        if type(value) is not str:
            is_number = isinstance(value, int | float | Decimal) and abs(value) != math.inf
            value = "{:x}/{:x}".format(*value.as_integer_ratio()) if is_number else str(value)
        number = zlib.crc32(encode_text(value), number)
    return number
