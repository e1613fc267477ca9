"""A processor's timers and schedules, in stream time and by the wall clock."""

from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from eventproc.model import plain_data
from eventproc.model.errors import ConfigurationError
from eventproc.model.serde_forms import PLAIN_DATA
from eventproc.streams.engine.step import Step
from eventproc.streams.records import END, NEVER
from eventproc.streams.state.store import Store
from eventproc.streams.state.timer_queue import TimerQueue, time_at, time_bytes

#: For each clock, the store's key prefixes: of its timer queue, and of the index from keys to due times.
_PREFIXES = {"event": (b"a", b"e"), "wall": (b"b", b"w")}
_STREAM_TIME_KEY = b"\0"

#: The most wall-clock timers that fire in one tick, to keep each commit small.
_MAX_AT_ONCE = 1000


class _Schedule(NamedTuple):
    #: Its key in `StepContext.schedules`, where its next due time outlasts a rollback.
    key: object
    interval: int
    function: Callable[[int], None]


class Timers:
    def __init__(
        self, step: Step, store: Store | None, call: Callable[[Callable[[], object], Any, int], None]
    ):
        """`call` runs a function with the given key and timestamp as the processor's current ones."""
        self.on_timer: Callable[[Any, int], None] = lambda key, timestamp: None
        self._step = step
        self._store = store
        self._call = call
        self._encode_key = step.key_serde(PLAIN_DATA).serialize
        self._queues = {clock: TimerQueue(store, at) for clock, (at, _) in _PREFIXES.items()} if store else {}
        found = store.get(_STREAM_TIME_KEY) if store else None
        self._stream_time = self._saved_time = -1 if found is None else time_at(found)
        if step.context.is_far_ahead(self._stream_time):  # every timer would fire as soon as it is set
            self._stream_time = -1
        self._schedules: dict[str, list[_Schedule]] = {clock: [] for clock in _PREFIXES}
        self._input = step.stream_time(None)
        if store:
            step.output_time.pending = lambda: int(max(NEVER, min(self._queues["event"].next_due, END)))
        step.ticks.append(self._tick)
        step.context.before_commit.append(self._save)

    def set(self, key: Any, at: int | None, clock: str) -> None:
        """Replace the key's timer on `clock`, or cancel it if `at` is None."""
        if self._store is None:
            raise ConfigurationError(
                f"step {self._step.name!r} has nowhere to keep timers: override on_timer, and pass the class "
                "itself or a functools.partial of it"
            )
        item, queue = self._encode_key(key), self._queues[clock]
        if (previous := self._store.get(entry := _PREFIXES[clock][1] + item)) is not None:
            queue.remove(time_at(previous), item)
            self._store.delete(entry)
        if at is not None:
            queue.add(at, item)
            self._store.put(entry, time_bytes(at))

    def schedule(self, interval: int, function: Callable[[int], None], clock: str) -> None:
        context, key = self._step.context, (self._step.name, clock, len(self._schedules[clock]))
        if clock == "wall":
            context.schedules.maps[-1].setdefault(key, context.now_ms() + interval)
        self._schedules[clock].append(_Schedule(key, interval, function))

    def advance(self, timestamp: int) -> None:
        """Advance stream time for a record, and fire what is due."""
        if self._store or self._schedules["event"]:
            self._stream_time = max(self._stream_time, self._input.advance(timestamp))
            self._fire_timers("event", self._stream_time)
            if self._stream_time >= 0:
                self._fire_schedules("event", self._stream_time)

    def _tick(self, now: int, _: int) -> None:
        if self._store:
            # Stream time can advance without a record. Schedules wait for one, or timing would decide how
            # often they run.
            self._stream_time = max(self._stream_time, self._input.advance())
            self._fire_timers("event", self._stream_time)
        self._fire_timers("wall", now)
        self._fire_schedules("wall", now)

    def _save(self) -> None:
        if self._store and self._stream_time != self._saved_time:
            self._saved_time = self._stream_time
            self._store.put(_STREAM_TIME_KEY, time_bytes(self._stream_time))

    def _fire_timers(self, clock: str, now: int) -> None:
        context = self._step.context
        if self._store and now >= self._queues[clock].next_due:
            limit = _MAX_AT_ONCE if clock == "wall" else None
            for due, item in islice(self._queues[clock].pop_due(now), limit):
                self._store.delete(_PREFIXES[clock][1] + item)
                key = plain_data.decode(item)
                self._call(partial(self.on_timer, key, due), key, due)
            self._store.firing = False
            context.behind |= now >= self._queues[clock].next_due

    def _fire_schedules(self, clock: str, now: int) -> None:
        context = self._step.context
        for key, interval, function in self._schedules[clock]:
            if key not in context.schedules:  # this is the step's first record
                context.schedules[key] = now - now % interval + interval
            elif now >= (due := context.schedules[key]):  # once, however many intervals have passed
                context.schedules[key] = now - (now - due) % interval + interval
                context.firing = True
                self._call(partial(function, now), None, now)
                context.firing = False
