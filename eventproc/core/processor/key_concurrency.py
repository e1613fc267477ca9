"""Keeps many events of one partition in flight, in order for each key."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from eventproc.core.processor.delivery import Delivery
from eventproc.core.processor.dispatch import HookCaller
from eventproc.core.processor.marks import KeyedMarks
from eventproc.core.worker.failure_policy import RetryState
from eventproc.core.worker.lease_guard import Gate, HaltedError
from eventproc.model.errors import ConfigurationError
from eventproc.model.events import EventData

#: The most events queued for one key. A planned move has to wait for this many calls in a row.
MAX_PER_KEY = 16
#: The most events that may be handled and not marked, since each has to be remembered.
MAX_UNMARKED = 100_000
#: Marks are polled for, because one from the user's own task sends no signal.
_MARK_POLL = 0.1

#: An event without a key uses its offset as its key.
_Key = bytes | int


class KeyConcurrency:
    """Runs up to `count` slots. A slot serves one key at a time, with its own thread and its own retries."""

    batched = False

    def __init__(
        self, count: int, new_slot: Callable[[], Delivery], marks: KeyedMarks, caller: HookCaller
    ) -> None:
        self._count = count
        self._new_slot = new_slot
        self._guard = caller.guard
        self._marks = marks
        self._caller = caller
        self._free: list[Delivery] = []
        self._backlog: deque[EventData] = deque()
        #: For each key that has a slot, its events, starting with the one in flight.
        self._queues: dict[_Key, list[EventData]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._failing: set[Delivery] = set()
        self._highest_started = -1
        self._latest: Delivery | None = None
        #: Whether calls take the slow path, which times and paces them. The first of each batch do.
        self._measuring = True
        self._admit_lock = threading.Lock()
        self._failure: BaseException | None = None

    async def deliver(self, events: list[EventData]) -> None:
        """Return once the slots are about to run out of events. Raises HaltedError."""
        if len(self._marks.unmarked) >= MAX_UNMARKED:
            await self._await_marks()
        self._marks.track(events)
        self._backlog += events
        self._measuring = True
        while self.busy() and len(self._backlog) > self._count:
            await self._guard.wait()
            self._guard.check()
        await asyncio.sleep(0)

    def busy(self) -> bool:
        """Start the slots that can start, and return whether events are left. Raises a slot's failure."""
        if self._failure:
            raise self._failure
        while len(self._queues) < self._count and (key := self._next_key()) is not None:
            slot = self._free.pop() if self._free else self._new_slot()
            self._tasks.add(task := self._guard.runtime.spawn(self._serve(slot, key)))
            task.add_done_callback(self._ended)
        return bool(self._queues or self._backlog)

    async def give_up(self, event: EventData, state: RetryState) -> None:
        """Dead-letter or skip the next event, without a call."""
        self._marks.track([event])
        slot = self._free.pop() if self._free else self._new_slot()
        await slot.give_up(event, state)
        self._free.append(slot)

    def waiting(self) -> list[EventData]:
        """The first event of each queue. Any thread may call it, so it works on copies."""
        heads = [event for queue in self._queues.copy().values() for event in queue[:1]]
        with suppress(IndexError):
            heads.append(self._backlog[0])
        return heads

    def in_flight(self) -> int:
        return len(self._queues)

    async def drain(self) -> None:
        """After a halt, finish all up to `_highest_started`, so that the next owner repeats no event."""
        self._backlog.clear()
        self._guard.wake_all()  # the slots may not have noticed that the lease has ended
        while self.busy():
            await self._guard.wait()

    def cancel(self) -> None:
        self._backlog.clear()
        self._marks.abandon(-1)
        for task in self._tasks:
            task.cancel()

    async def wait_for_calls(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks)

    def _next_key(self) -> _Key | None:
        """Move the backlog into the keys' queues, in order, up to an event whose key has none yet."""
        backlog, queues = self._backlog, self._queues
        if self._guard.halted or (self._failing and any(slot.caller.parked for slot in self._failing)):
            return None
        key: _Key | None
        while backlog:
            if (key := backlog[0].key) is None:
                key = backlog[0].offset
            if (queue := queues.get(key)) is not None and len(queue) >= MAX_PER_KEY:
                break
            if len(backlog) == self._count + 1:
                self._guard.wake.set()
            if queue is None:
                queues[key] = [backlog.popleft()]
                return key
            queue.append(backlog.popleft())
        return None

    async def _serve(self, slot: Delivery, key: _Key | None) -> None:
        """Run one slot. It moves from key to key, because a task per key would cost more than the rest."""
        guard, queues = self._guard, self._queues
        while key is not None:
            queue = queues[key]
            try:
                while queue:
                    event = queue[0]
                    if slot.on_loop and not self._measuring and guard.may_work():
                        if event.offset > self._highest_started:
                            self._highest_started = event.offset
                        self._latest = slot
                        error = await slot.call_fast(event)
                        if self._latest is slot:  # a handler that never awaits would starve the loop
                            await asyncio.sleep(0)
                    else:
                        self._measuring = slot.needs_measuring
                        if slot.overruns:  # so it may park before the call
                            self._failing.add(slot)
                        error = await self._call(slot, event)
                        self._failing.discard(slot)
                        if slot.on_loop:
                            self._measuring |= slot.needs_measuring
                            await asyncio.sleep(0)
                    if error is not None:
                        self._failing.add(slot)
                        await slot.handle_error([event], error)
                        self._failing.remove(slot)
                    del queue[0]
                    if len(queues) < self._count and self._backlog:  # this may have blocked the backlog
                        guard.wake.set()
            except HaltedError:
                self._marks.abandon(event.offset)
                del queues[key]
                break
            del queues[key]
            key = self._next_key()
        self._free.append(slot)
        guard.wake.set()

    async def _call(self, slot: Delivery, event: EventData) -> Exception | None:
        while True:
            # `_highest_started` can rise during a pause, so only a refusal after the halt is final.
            final = not self._guard.allows(Gate.WORK)
            try:
                return await slot.call_if(partial(self._admit, event.offset), [event])
            except HaltedError:
                if final:
                    raise
            with suppress(HaltedError):
                await self._guard.sleep()

    def _admit(self, offset: int) -> bool:
        """Runs on the call's thread. A halt or a pause blocks only offsets above `_highest_started`."""
        with self._admit_lock:
            if not (self._guard.halted or self._guard.paused):
                self._highest_started = max(self._highest_started, offset)
            return offset <= self._highest_started

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if failure := asyncio.CancelledError() if task.cancelled() else task.exception():
            self._failure = self._failure or failure
            self._guard.wake.set()

    async def _await_marks(self) -> None:
        error = ConfigurationError(
            f"{MAX_UNMARKED:,} events have been handled and not marked, from offset "
            f"{self._marks.oldest_unmarked()}. Under key_concurrency a mark covers its own event alone: "
            "mark every event, or use auto_checkpoint"
        )
        self._caller.failing, self._caller.parked = error, True
        await self._caller.report(error, "partition parked")
        while len(self._marks.unmarked) >= MAX_UNMARKED:
            self.busy()
            await self._guard.sleep(_MARK_POLL)
        self._caller.failing, self._caller.parked = None, False
