"""Runs a topology in the calling thread, with no broker and no sleeping."""

import math
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, NamedTuple, final

from eventproc.logs.partitioner import Partitioner
from eventproc.model.checks import partition_number, whole_number
from eventproc.model.errors import ConfigurationError
from eventproc.model.events import EventData, Origin, make_event
from eventproc.model.keys import CANONICAL
from eventproc.model.serde import Serde, SerdeLike, for_topic, waiting_for_schemas
from eventproc.model.serde_forms import READABLE, encoder, optional_serde, respeller
from eventproc.model.timing import Duration, seconds, wall_ms
from eventproc.streams.engine.engine import Engine
from eventproc.streams.engine.inputs import Failure
from eventproc.streams.engine.reorder_buffer import Entry, unstamp
from eventproc.streams.engine.stamps import Frontier, sender_number
from eventproc.streams.engine.table_heads import TableHeads
from eventproc.streams.engine.watermarks import Times, Top, frontier_of, sender_frontier, top_of
from eventproc.streams.planning.graph import Sink, Source, StoreSpec
from eventproc.streams.planning.ordering import Ordering
from eventproc.streams.planning.partitioning import partition_counts
from eventproc.streams.planning.plan import Plan
from eventproc.streams.records import MAX_AHEAD_MS, as_timestamp
from eventproc.streams.state.file import StateFile, Table
from eventproc.streams.state.store import CacheBudget, Store
from eventproc.streams.state.views import CommittedStores
from eventproc.streams.topology import Topology, nodes_of
from eventproc.testing.async_calls import BlockingCalls
from eventproc.testing.clock import ManualClock

#: If one call leads to this many events, the topology is assumed to feed itself in an endless loop.
_MAX_EVENTS = 1_000_000


class OutputRecord(NamedTuple):
    """A record that the topology wrote, deserialized. `timestamp` is in epoch milliseconds."""

    key: Any
    value: Any
    timestamp: int
    partition_id: str


class _NoDeadline:
    until = math.inf

    def __init__(self) -> None:
        self.now: Callable[[], float] = lambda: 0.0


@final
class TopologyTestDriver:
    """Runs a topology in the calling thread, with no broker and no sleeping.

    Each call returns once its effects have passed through every stage and are committed. Records are
    processed in the order in which you send them, whereas an app orders a backlog by timestamp. An error from
    a serde or a function is raised to the caller, and that stage's changes for the record are rolled back.

    Args:
        topology: From `StreamsBuilder.build()`, or built by hand.
        partitions: The partition count of every topic, or a mapping by topic in which the default is 1. Use
            several to expose a missing repartition.
        clock: The wall clock. By default, a new `ManualClock` at 0.

    Attributes:
        clock: The `ManualClock` in use.
        skipped: A `Counter` of the records that steps have skipped, by `(step, reason)`.
    """

    __test__ = False  # its name would have pytest collect it

    def __init__(
        self, topology: Topology, partitions: int | Mapping[str, int] = 1, clock: ManualClock | None = None
    ) -> None:
        plan = self._plan = Plan(nodes_of(topology), None)
        topics = [*plan.sources, *plan.sinks, *plan.globals.values()]
        given = partitions if isinstance(partitions, Mapping) else dict.fromkeys(topics, partitions)
        if unknown := given.keys() - topics:
            raise ConfigurationError(f"partitions names {min(unknown)!r}, which this topology does not use")
        self._counts = partition_counts(
            plan, {topic: whole_number("partitions", given.get(topic, 1), 1, 1000) for topic in topics}
        )
        self.clock = clock or ManualClock()
        self.skipped: Counter[tuple[str, str]] = Counter()
        self._partitioner = Partitioner(first_turn=0)
        self._offsets: Counter[tuple[str, int]] = Counter()
        self._queue: deque[EventData] = deque()
        self._ordering = Ordering(plan)
        self._heads = {source: TableHeads(source) for source in self._ordering.loaded_tables}
        #: The records of ordered topics, which are merged once all their senders have run.
        self._unmerged: defaultdict[tuple[str, int], list[Entry]] = defaultdict(list)
        #: An app learns these again before a restarted task goes on.
        self._holds: dict[tuple[str, int], int] = {}
        self._output: defaultdict[str, list[EventData]] = defaultdict(list)
        self._calls = BlockingCalls()
        self._file = StateFile()
        # `__del__` could run after their own finalizers, which warn that they were left open.
        for resource in self._calls, self._file:
            weakref.finalize(self, resource.close)
        self._globals = {spec: self._new_store(spec, 0) for spec in plan.globals}
        self._stores = [
            {
                spec: self._new_store(spec, n)
                for spec, topic in plan.changelogs.items()
                if n < self._counts[topic]
            }
            for n in range(max(self._counts[topic] for stage in plan.stages for topic in stage.inputs))
        ]
        self._times = [Times() for _ in self._stores]
        self.restart()
        self.clock._listeners.append(self._tick)  # noqa: SLF001

    @waiting_for_schemas()
    def send(
        self,
        topic: str,
        value: Any,
        key: Any = None,
        *,
        timestamp: int | datetime | None = None,
        partition_id: str | int | None = None,
        headers: Mapping[str, bytes | str | None] | None = None,
    ) -> None:
        """Process one record from `topic`. Example: `driver.send("sales", 100, key="shop")`

        The source's serdes serialize the key and value, but `bytes` and `None` are sent as they are.
        `timestamp` is epoch milliseconds or a datetime, and defaults to the clock's time. -1 stands for a
        record that has none. Without `partition_id`, the key chooses the partition.
        """
        keys, values = self._serdes_to_send(topic)
        stamp = (
            self.clock.now_ms() if timestamp is None else -1 if timestamp == -1 else as_timestamp(timestamp)
        )
        keys, values = for_topic(keys, topic, key=True), for_topic(values, topic, key=False)
        event = EventData(_serialized(values, value, "the value"), _serialized(keys, key, "the key"), headers)
        event = make_event(event.body, event.key, None, stamp, event.raw_headers, None)
        partition = None if partition_id is None else partition_number(partition_id)
        if partition is not None and partition >= self._counts[topic]:
            raise ConfigurationError(f"topic {topic!r} has no partition {partition}; raise partitions=")
        if partition is None and event.key is not None:  # an app moves a key's spellings to one partition
            respelled = EventData(None, _respelled(keys, event.key))
            (partition,) = self._partitioner.place([respelled], self._counts[topic])
        for engine in self._engines:
            engine.context.has_log_time = timestamp is not None
        self._append(topic, event, partition)
        self._drain()

    @waiting_for_schemas()
    def read(
        self,
        topic: str,
        *,
        key_serde: SerdeLike[Any] | None = None,
        value_serde: SerdeLike[Any] | None = None,
    ) -> list[OutputRecord]:
        """Return the records written to `topic` since it was last read.

        Each has a `key`, `value`, `timestamp` and `partition_id`. They are deserialized with the given
        serdes, or else with the sink's. If the sink has none, you get bytes.
        """
        sinks = [node for node in self._plan.nodes if isinstance(node, Sink) and node.topic == topic]
        if not sinks:
            raise ConfigurationError(f"nothing writes {topic!r}; the sinks are {', '.join(self._plan.sinks)}")
        keys = optional_serde("key_serde", key_serde) or sinks[0].key_serde
        values = optional_serde("value_serde", value_serde) or sinks[0].value_serde
        return [
            OutputRecord(
                _deserialized(keys, each.key),
                _deserialized(values, each.body),
                each.timestamp,
                each.partition_id,
            )
            for each in self._output.pop(topic, [])
        ]

    def advance(self, duration: Duration) -> None:
        """Advance the wall clock by `duration` (seconds or a timedelta), and run whatever becomes due.

        It moves in steps of 0.1 s, or in 1,000 longer ones. To advance stream time, send a record.
        """
        span, start = round(seconds("duration", duration, allow_zero=True) * 1000), self.clock.now_ms()
        step = max(100, math.ceil(span / 1000))
        for passed in *range(step, span, step), span:
            self.clock.advance_to(start + passed)

    def store(self, name: str) -> Any:
        """Return a read-only view of the named store, like `StreamsApp.store` but over all partitions."""
        spec = self._plan.store_named(name)
        assert spec.view is not None
        # Through `self`, so that the view keeps the driver alive, and so its state open.
        return spec.view(CommittedStores(name, spec.partitioned_by, lambda: self._tables_of(spec)))

    @waiting_for_schemas()
    def restart(self) -> None:
        """Recreate every step, as after a rebalance. Only the contents of the stores are kept."""
        self._schedules: list[dict[object, int]] = [{} for _ in self._stores]
        self._engines = [self._new_engine(number) for number in range(len(self._stores))]

    def _tables_of(self, spec: StoreSpec) -> tuple[int, dict[int, Table]]:
        owners = [self._globals] if spec in self._globals else self._stores
        tables = {n: stores[spec].table for n, stores in enumerate(owners) if spec in stores}
        return len(tables), tables

    def _new_store(self, spec: StoreSpec, partition: int) -> Store:
        return Store(self._file.table(f"{self._plan.store_names[spec]}/{partition}"), CacheBudget())

    def _new_engine(self, number: int) -> Engine:
        for store in self._stores[number].values():
            store.roll_back()
        partitions = {topic: [number] * (number < count) for topic, count in self._counts.items()}
        stores = self._globals | self._stores[number]
        saved = self._schedules[number], self._ordering, self._times[number]
        engine = Engine(self._plan, number, partitions, stores, self.clock.now_ms, *saved, self._present_ms)
        for each in engine.inputs:
            each.hold = self._holds.get((each.topic, number), each.hold)
        engine.context.table_heads = self._heads
        return engine

    def _present_ms(self) -> int:
        """A test's clock starts in 1970, and its records may have any past time."""
        return max(self.clock.now_ms(), wall_ms())

    def _serdes_to_send(self, topic: str) -> tuple[Serde[Any], Serde[Any]]:
        for node in self._plan.nodes:
            if isinstance(node, Source) and node.topic == topic:
                return node.key_serde, node.value_serde
        for spec, global_topic in self._plan.globals.items():
            if global_topic == topic:
                return spec.global_keys or READABLE, spec.global_values or READABLE
        known = ", ".join([*self._plan.sources, *self._plan.globals.values()])
        raise ConfigurationError(f"nothing reads {topic!r}; the sources are {known}")

    def _append(self, topic: str, event: EventData, partition: int | None = None) -> None:
        if partition is None:
            (partition,) = self._partitioner.place([event], self._counts[topic])
        offset, origin = self._offsets[topic, partition], Origin(topic, str(partition))
        self._offsets[topic, partition] += 1
        headers = event.raw_headers
        self._queue.append(make_event(event.body, event.key, offset, event.timestamp, headers, origin))

    @waiting_for_schemas()
    def _tick(self) -> None:
        for engine in self._engines:
            self._run_to_idle(engine, engine.tick(_NoDeadline()))
        self._drain()

    def _drain(self) -> None:
        for _ in range(_MAX_EVENTS):
            if not self._queue:
                if self._merge():
                    continue
                return
            event = self._queue.popleft()
            for spec, store in self._globals.items():
                if spec.global_keys and spec.global_topic == event.topic and event.key is not None:
                    store.apply_restored({_respelled(spec.global_keys, event.key): event.body}, {})
            for source, heads in self._heads.items():
                if source.topic == event.topic:
                    heads.add(int(event.partition_id), [event])
            if event.topic in self._ordering.inputs:
                self._unmerged[event.topic, int(event.partition_id)] += self._entries(event)
                continue
            for engine in self._engines[(number := int(event.partition_id)) : number + 1]:
                for each in engine.inputs:
                    if each.topic == event.topic:
                        each.events.append(event)
                        self._run_to_idle(engine, self._run(engine))
        self._queue.clear()
        raise ConfigurationError(f"one call led to {_MAX_EVENTS:,} records; does the topology feed itself?")

    def _entries(self, event: EventData) -> list[Entry]:
        """A record that the test has sent to an ordered topic takes its timestamp as its order time."""
        ((order, sender, offset, bare),), _ = unstamp([event])
        if not sender and bare.timestamp <= self._present_ms() + MAX_AHEAD_MS:
            order = bare.timestamp
        return [(order, sender, offset, bare)]

    def _merge(self) -> bool:
        """Run the first stage that has something to merge, and return whether there was one."""
        for stage in self._ordering.stages_upstream_first:
            frontiers = {
                topic: self._frontier(topic) for topic in stage.inputs if topic in self._ordering.inputs
            }
            ran = False
            for engine in self._engines if frontiers else ():
                if self._release(engine, frontiers):
                    self._run_to_idle(engine, self._run(engine) or engine.tick(_NoDeadline()))
                    ran = True
            if ran:
                return True
        return False

    def _frontier(self, topic: str) -> Frontier:
        """Every sender is idle."""
        flows = enumerate(engine.times().flows.values() for engine in self._engines)
        senders = [
            (sender_number("", n), flow) for n, of_task in flows for flow in of_task if flow.topic == topic
        ]
        top = top_of(senders, Top())
        return frontier_of(sender_frontier(*sender, top) for sender in senders)

    def _release(self, engine: Engine, frontiers: Mapping[str, Frontier]) -> bool:
        for each in engine.inputs:
            if frontier := frontiers.get(each.topic):
                entries = sorted(self._unmerged.pop((each.topic, each.partition), []))
                if entries:
                    each.events = [event for *_, event in entries]
                    each.orders = {offset: order for order, _, offset, _ in entries}
                # As in an app, a hold is lifted only once the records that it may protect are processed.
                hold = min(frontier.hold, each.hold) if entries else frontier.hold
                each.advances |= frontier.order > each.order or hold != each.hold
                each.bound, each.hold = frontier.order, hold
                self._holds[each.topic, each.partition] = hold
        return any(each.has_work for each in engine.inputs)

    def _run(self, engine: Engine) -> Failure | None:
        """An engine leaves records in its inputs while too many wait for calls."""
        while not (failure := engine.run(_NoDeadline())) and engine.in_flight:
            if failure := self._land(engine):
                break
        return failure

    def _land(self, engine: Engine) -> Failure | None:
        while engine.in_flight:
            self._calls.make(engine.async_steps)
            if failure := engine.release(_NoDeadline()):
                return failure
        return None

    def _run_to_idle(self, engine: Engine, failure: Failure | None) -> None:
        """Commit, and then tick until the engine has no due work left."""
        self._commit(engine, failure)
        while any(stage.held for stage in engine.stages):
            self._commit(engine, engine.run(_NoDeadline()))
        while engine.context.behind:
            self._commit(engine, engine.tick(_NoDeadline()))

    def _commit(self, engine: Engine, failure: Failure | None) -> None:
        if failure := failure or self._land(engine):
            self._engines[engine.context.partition] = self._new_engine(engine.context.partition)
            raise failure.error
        commit = engine.seal()
        self.skipped += commit.skipped
        self._times[engine.context.partition] = commit.times
        self._schedules[engine.context.partition].update(commit.schedules)
        for spec in commit.changes:
            engine.context.stores[spec].committed({})
        for topic, events in commit.output.items():
            for event in events:
                (partition,) = self._partitioner.place([event], self._counts[topic], engine.context.partition)
                self._append(topic, event, partition)
                if topic in self._plan.sinks:
                    self._output[topic].append(self._queue[-1])


def _serialized(serde: Serde[Any], value: Any, what: str) -> bytes | None:
    return value if value is None or type(value) is bytes else encoder(serde, what)(value)


def _respelled(serde: Serde[Any], key: bytes) -> bytes:
    return respell(key) if (respell := respeller(serde, CANONICAL)) else key


def _deserialized(serde: Serde[Any], data: bytes | None) -> Any:
    return None if data is None else serde.deserialize(data)
