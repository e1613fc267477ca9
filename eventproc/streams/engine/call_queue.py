"""Keeps order around the calls of `map_values_async`. It does no I/O: the engine's caller makes the calls.

All that crosses from the steps before a call to those after it waits in one queue: records with or without a
call, ticks and flushes. Each leaves with the event and the times that it came with. So the later steps see
what they would have seen if every call had returned at once. Nothing may be committed while a queue has any.
"""

import asyncio
import inspect
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from eventproc.core.worker.user_code import being_cancelled, resolve
from eventproc.model.copies import copy_of
from eventproc.model.errors import ConfigurationError
from eventproc.model.events import EventData
from eventproc.streams.engine.inputs import Deadline, Failure, StageInput
from eventproc.streams.engine.step import StepContext, Tick
from eventproc.streams.engine.stream_time import TimeSource
from eventproc.streams.planning.async_levels import AsyncMap
from eventproc.streams.records import Forward

#: A step holds this many records for each call that may run, so that one slow call leaves the others busy.
_ROOM_PER_CALL = 2
#: The most that may wait behind the calls without having one.
_MAX_FOLLOWERS = 10_000

#: For each of a queue's time sources: its order time, its time, and what tells its hold.
_Times = list[tuple[int, int, Callable[[], int]]]


@dataclass(eq=False, slots=True)
class Call:
    function: Callable[[Any], Any]
    #: The argument, and once it is done, the result.
    value: Any
    done: bool = False
    error: BaseException | None = None
    #: Whether it failed as it would for any record.
    misused: bool = False

    async def make(self) -> None:
        """Raises only if it is cancelled."""
        try:
            if not inspect.isawaitable(result := self.function(self.value)):
                self.misused = True
                raise ConfigurationError(
                    f"the function of map_values_async returned a {type(result).__name__}, which cannot be "
                    "awaited: write async def, or for a blocking one, lambda value: asyncio.to_thread(...)"
                )
            self.value = await resolve(result)
        except asyncio.CancelledError as error:
            if being_cancelled():
                raise
            self.error = RuntimeError("the function of map_values_async awaited something that was cancelled")
            self.error.__cause__ = error
        except GeneratorExit:
            raise
        except BaseException as error:
            self.error = error
        self.done = True


@dataclass(eq=False)
class AsyncStep:
    name: str
    concurrency: int
    #: The engine adds calls, and its caller takes them.
    unstarted: deque[Call] = field(default_factory=deque)
    queued: int = 0


class _Moment(NamedTuple):
    event: EventData | None
    limit: int
    complete_until: float
    firing: bool
    on_output: Callable[[EventData], None] | None
    times: _Times


class _Entry(NamedTuple):
    action: Callable[[], object]
    moment: _Moment
    call: Call | None
    step: AsyncStep | None


class CallQueue:
    def __init__(self, context: StepContext, times: list[TimeSource], *, one_at_a_time: bool) -> None:
        """`times` are those of the steps before it, which run ahead."""
        self.steps: list[AsyncStep] = []
        self.entries: deque[_Entry] = deque()
        self._context, self._times, self._one_at_a_time = context, times, one_at_a_time

    @property
    def full(self) -> bool:
        if self._one_at_a_time:
            return bool(self.entries)
        followers = len(self.entries) - sum(step.queued for step in self.steps)
        return followers >= _MAX_FOLLOWERS or any(
            step.queued >= _ROOM_PER_CALL * step.concurrency for step in self.steps
        )

    @property
    def has_result(self) -> bool:
        return bool(self.entries) and ((call := self.entries[0].call) is None or call.done)

    def calling(self, node: AsyncMap, name: str, forward: Forward) -> Forward:
        """Return the per-record function of an async step."""
        self.steps.append(step := AsyncStep(name, node.concurrency))

        def process(key: Any, value: Any, timestamp: int) -> None:
            # Copies, since the steps before it go on, and may change what they have passed on.
            call, key = Call(node.function, copy_of(value)), copy_of(key)
            self._add(lambda: forward(key, call.value, timestamp), call, step)
            step.queued += 1
            step.unstarted.append(call)

        return process

    def in_turn(self, forward: Forward) -> Forward:
        """For records that reach a later step by another way than a call."""

        def process(key: Any, value: Any, timestamp: int) -> None:
            if self.entries:
                self._add(partial(forward, copy_of(key), copy_of(value), timestamp))
            else:
                forward(key, value, timestamp)

        return process

    def tick_in_turn(self, tick: Tick) -> Tick:
        return lambda now, idle: self._add(partial(tick, now, idle)) if self.entries else tick(now, idle)

    def flush_in_turn(self, flush: Callable[[], None]) -> Callable[[], None]:
        return lambda: self._add(flush) if self.entries else flush()

    def release(self, deadline: Deadline) -> Failure | None:
        """Pass on what is next and ready. A failure is that of the event which led to the entry."""
        context = self._context
        live = self._moment([(each.order, each.time, each.pending) for each in self._times])
        try:
            while self.has_result and deadline.now() < deadline.until:
                action, moment, call, step = self.entries.popleft()
                if step:
                    step.queued -= 1
                self._enter(moment)
                try:
                    if call and call.error:
                        raise call.error
                    action()
                except Exception as error:
                    blameless = moment.event is None or self._firing or bool(call and call.misused)
                    return Failure(error, self._input_of(moment.event), moment.event, blameless=blameless)
        finally:
            self._enter(live._replace(event=context.event))
        return None

    @property
    def _firing(self) -> bool:
        return self._context.firing or any(store.firing for store in self._context.stores.values())

    def _add(
        self, action: Callable[[], object], call: Call | None = None, step: AsyncStep | None = None
    ) -> None:
        times: _Times = [(each.order, each.time, partial(int, each.pending())) for each in self._times]
        self.entries.append(_Entry(action, self._moment(times), call, step))

    def _moment(self, times: _Times) -> _Moment:
        it = self._context
        return _Moment(it.event, it.limit, it.complete_until, self._firing, it.on_output, times)

    def _enter(self, moment: _Moment) -> None:
        it = self._context
        it.event, it.limit, it.complete_until, it.firing, it.on_output, times = moment
        for source, (order, time, pending) in zip(self._times, times, strict=True):
            source.order, source.time, source.pending = order, time, pending

    def _input_of(self, event: EventData | None) -> StageInput | None:
        place = event and (event.topic, int(event.partition_id))
        return next((each for each in self._context.inputs if (each.topic, each.partition) == place), None)


class WhileRoom:
    """A deadline that also passes once one of the queues is full."""

    def __init__(self, deadline: Deadline, queues: list[CallQueue]) -> None:
        self._deadline, self._queues = deadline, queues
        self.until, self.now = deadline.until, self._now

    def _now(self) -> float:
        now = self._deadline.now()
        self.until = self._deadline.until  # a halt moves it
        return math.inf if any(queue.full for queue in self._queues) else now
