"""The Processor API: a class with `process`, which forwards records, keeps state and sets timers."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, Generic, Literal, final

from eventproc.model.errors import ConfigurationError
from eventproc.model.events import EventData
from eventproc.model.serde import Serde, SerdeLike
from eventproc.model.serde_forms import (
    PLAIN_DATA,
    encoder,
    for_state,
    for_stored_keys,
    layout_of,
    optional_serde,
    state_decoder,
)
from eventproc.model.timing import Duration, seconds
from eventproc.streams.engine.dated_ahead import DatedAhead
from eventproc.streams.engine.step import Step
from eventproc.streams.engine.timers import Timers
from eventproc.streams.planning.graph import (
    Node,
    Operator,
    StoreSpec,
    check_arguments,
    check_functions,
    check_name,
)
from eventproc.streams.records import END, MAX_AHEAD_MS, NEVER, Forward, K, V, as_timestamp
from eventproc.streams.state.store import Store
from eventproc.streams.state.views import KeyValueView

Clock = Literal["event", "wall"]


class Processor:
    """The base class for a custom step. Override `process`, and `on_timer` if you set timers.

    Run it with `KStream.transform` or `Topology.add_processor`. Each task has its own instance, and makes a
    new one whenever it rolls back to its last commit, so keep anything that must last in a store.

    Attributes:
        context: The `ProcessorContext`, for forwarding records, stores and timers.
    """

    def __init__(self, context: "ProcessorContext") -> None:
        self.context = context

    def process(self, key: Any, value: Any) -> None:
        """Handle one record, whose key or value may be `None`.

        Emit results with `self.context.forward`. Returning a value is an error.
        """
        raise NotImplementedError

    def on_timer(self, key: Any, timestamp: int) -> None:
        """Handle a due timer. `key` and `timestamp` (epoch milliseconds) are those given to `set_timer`."""


Supplier = Callable[["ProcessorContext"], Processor]


@dataclass(frozen=True)
class UserStore:
    """A store that was declared with `add_state_store`."""

    spec: StoreSpec
    key_serde: Serde[Any]
    value_serde: Serde[Any]


@final
class KeyValueStore(Generic[K, V]):
    """One task's partition of a state store. Get it from `ProcessorContext.store`.

    Changes are committed together with the task's input positions and output.
    """

    def __init__(self, step: Step, declared: UserStore) -> None:
        self._store, keys = step.store(declared.spec), step.key_serde(declared.key_serde)
        self._encode_key = encoder(keys, f"a key of store {declared.spec.name!r}")
        self._encode_value = encoder(declared.value_serde, f"a value of store {declared.spec.name!r}")
        self._decode_key = state_decoder(declared.key_serde)
        self._decode_value = state_decoder(declared.value_serde)

    def get(self, key: K) -> V | None:
        """Return a copy of the key's value, or `None`. If you change the copy, `put` it again."""
        found = self._store.get(self._encode_key(key))
        return None if found is None else self._decode_value(found)

    def put(self, key: K, value: V | None) -> None:
        """Set the key's value. A value of `None` deletes the key."""
        if value is None:
            self._store.delete(self._encode_key(key))
        else:
            self._store.put(self._encode_key(key), self._encode_value(value))

    def delete(self, key: K) -> None:
        """Delete the key, if it is present."""
        self.put(key, None)

    def items(self, start: K | None = None, end: K | None = None) -> Iterator[tuple[K, V]]:
        """Yield `(key, value)` from `start` (inclusive) to `end` (exclusive), in serialized key order."""
        low = b"" if start is None else self._encode_key(start)
        high = None if end is None else self._encode_key(end)
        for key, value in self._store.scan(low, high):
            yield self._decode_key(key), self._decode_value(value)


@final
class ProcessorContext:
    """A processor's access to its task: forwarding, stores, timers and the current record.

    Timers and schedules run on one of two clocks. `"event"` is stream time, which a record that is dated
    ahead does not advance. `"wall"` is the system clock, checked about ten times a second.

    Attributes:
        timestamp: The time of the current record or timer, in epoch milliseconds.
    """

    def __init__(
        self,
        step: Step,
        forward: Forward,
        stores: Mapping[str, UserStore],
        timers: Store | None,
        keeps_keys: bool,
    ) -> None:
        self.timestamp = 0
        self._step = step
        self._forward = forward
        self._stores: dict[str, KeyValueStore[Any, Any]] = {
            name: KeyValueStore(step, each) for name, each in stores.items()
        }
        self._timers = Timers(step, timers, self._call)
        self._keeps_keys = keeps_keys
        self._key: Any = None
        self._in_callback = False
        #: The stream time of what it has forwarded.
        self._sent_until, self._ahead = NEVER, DatedAhead()
        self._followed = step.stream_time(None).origins.followed

    @property
    def partition_id(self) -> str:
        """The id of the partition that this task processes."""
        return str(self._step.context.partition)

    @property
    def event(self) -> EventData | None:
        """The input event behind this call, with its topic, offset and headers. `None` on the wall clock."""
        return self._step.context.event

    def now(self) -> int:
        """Return the wall-clock time in epoch milliseconds. In a `TopologyTestDriver`, the test sets it."""
        return self._step.context.now_ms()

    def store(self, name: str) -> KeyValueStore[Any, Any]:
        """Return this task's partition of a store. Raises `ConfigurationError` unless the step lists it."""
        if name not in self._stores:
            raise ConfigurationError(
                f"step {self._step.name!r} has no store {name!r}: declare it with add_state_store, and "
                "list it in this step's stores"
            )
        return self._stores[name]

    def forward(
        self, key: Any, value: Any, *, timestamp: int | datetime | None = None, to: str | None = None
    ) -> None:
        """Pass a record to all child steps, or only to the child named `to`.

        It has the current record's or timer's timestamp, unless you pass epoch milliseconds or a datetime.
        Works only inside `process`, `on_timer` and scheduled functions.
        """
        if not self._in_callback:
            raise ConfigurationError("forward works only in process, on_timer and scheduled functions")
        if self._keeps_keys and key != self._key:
            raise ConfigurationError("transform_values must forward the key that it was given; use transform")
        if to is not None and to not in self._step.children:
            known = ", ".join(self._step.children) or "none"
            raise ConfigurationError(f"step {self._step.name!r} has no child {to!r}; it has {known}")
        forward = self._forward if to is None else self._step.children[to]
        time, context = self.timestamp if timestamp is None else as_timestamp(timestamp), self._step.context
        limit = context.limit
        if time != self.timestamp or (context.event is None and time > limit):
            # The processor or the wall clock chose this time. The wall clock is ahead of a backlog.
            reached = END if context.event else context.complete_until + MAX_AHEAD_MS
            latest = int(min(context.horizon, max(limit, reached)))
            context.limit = self._sent_until = self._ahead.advance(self._sent_until, time, latest)
        else:
            if time > limit:  # a hold keeps the limit back, and later steps have to catch up when it ends
                context.limit = max([limit, *(min(time, each.order) for each in self._followed)])
            if self._sent_until < time <= context.limit:
                self._sent_until = time
        forward(key, value, time)
        context.limit = limit  # a chosen time counts downstream, but not in other branches

    def set_timer(self, key: Any, at: int | datetime, clock: Clock = "event") -> None:
        """Have `on_timer(key, at)` called when `clock` reaches `at`, in epoch milliseconds or a datetime.

        It replaces the key's earlier timer on that clock. `key` must be of a built-in data type. Timers are
        stored, so they survive crashes and rebalances. For that, the class must override `on_timer`, and the
        step must be given the class itself or a `functools.partial` of it.
        Example: `self.context.set_timer(key, self.context.now() + 60_000, clock="wall")`
        """
        self._timers.set(key, as_timestamp(at), _check_clock(clock))

    def cancel_timer(self, key: Any, clock: Clock = "event") -> None:
        """Cancel the key's timer on `clock`, if it has one."""
        self._timers.set(key, None, _check_clock(clock))

    def schedule(self, interval: Duration, function: Callable[[int], None], clock: Clock = "wall") -> None:
        """Call `function(timestamp)` every `interval` (seconds or a timedelta) on `clock`.

        If several intervals have passed, it is called once. Schedules are not stored, so call this in the
        processor's `__init__`.
        """
        check_functions("schedule", function)
        interval_ms = max(1, round(seconds("interval", interval) * 1000))
        self._timers.schedule(interval_ms, function, _check_clock(clock))

    def _call(self, function: Callable[[], object], key: Any, timestamp: int) -> None:
        self._key, self.timestamp, self._in_callback = key, timestamp, True
        function()
        self._in_callback = False

    def _start(self, supplier: Supplier) -> Forward:
        """Create the processor, and return the step's per-record function."""
        processor, timers = supplier(self), self._timers
        _check_class(type(processor))
        processor.context = self  # in case its __init__ did not keep it
        handle: Callable[[Any, Any], object] = processor.process
        timers.on_timer = processor.on_timer

        def process(key: Any, value: Any, timestamp: int) -> None:
            timers.advance(timestamp)
            self._key, self.timestamp, self._in_callback = key, timestamp, True
            if handle(key, value) is not None:
                raise ConfigurationError(
                    f"what {type(processor).__name__}.process returns goes nowhere: pass records on with "
                    "self.context.forward(key, value)"
                )
            self._in_callback = False
            timers.advance(timestamp)  # in case it has set a timer in the past

        return process


def user_store(name: str, key_serde: SerdeLike[Any] | None, value_serde: SerdeLike[Any] | None) -> UserStore:
    keys = for_stored_keys(optional_serde("key_serde", key_serde) or PLAIN_DATA)
    values = for_state(optional_serde("value_serde", value_serde) or PLAIN_DATA)
    spec = StoreSpec(
        kind="store",
        name=check_name("a store's name", name),
        layout=layout_of("store", keys, values),
        partitioned_by=keys,
        view=lambda state: KeyValueView(state, keys, values.deserialize),
    )
    return UserStore(spec, keys, values)


def processor_node(
    kind: str,
    name: str | None,
    supplier: Supplier,
    parents: tuple[Node, ...],
    stores: Mapping[str, UserStore],
) -> Operator:
    check_arguments(f"{kind}, which takes a Processor subclass itself,", supplier, "context")
    factory = supplier.func if isinstance(supplier, partial) else supplier
    timers = None
    if isinstance(factory, type):
        _check_class(factory)
        if getattr(factory, "on_timer", None) is not Processor.on_timer:
            timers = StoreSpec(
                kind="timers", name=name and f"{name}-timers", layout="timers", partitioned_by=PLAIN_DATA
            )

    def make(step: Step, forward: Forward) -> Forward:
        timer_store = step.store(timers) if timers else None
        context = ProcessorContext(step, forward, stores, timer_store, kind == "transform_values")
        return context._start(supplier)  # noqa: SLF001

    specs = (*(each.spec for each in stores.values()), *filter(None, [timers]))
    return Operator(
        kind=kind,
        name=name,
        parents=parents,
        stores=specs,
        functions=(supplier,),
        make=make,
        sets_timestamps=True,
        shares="record",
    )


def _check_class(kind: type) -> None:
    if not issubclass(kind, Processor) or kind.process is Processor.process:
        raise ConfigurationError(f"{kind.__name__} must be a subclass of Processor that overrides process")
    check_functions(f"{kind.__name__}, as a Processor,", kind.process, kind.on_timer)


def _check_clock(clock: Clock) -> Clock:
    if clock not in ("event", "wall"):
        raise ConfigurationError(f"clock must be 'event' or 'wall', not {clock!r}")
    return clock
