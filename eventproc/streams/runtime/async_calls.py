"""Makes the calls of one task's `map_values_async` steps, on the event loop."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from functools import partial

from eventproc.core.worker.lease_guard import Gate, LeaseGuard
from eventproc.streams.engine.call_queue import AsyncStep, Call

#: In seconds: how long a call that is cancelled may take to end.
_CANCEL_WAIT = 1.0


class AsyncCalls:
    def __init__(self, steps: Sequence[AsyncStep], guard: LeaseGuard) -> None:
        self._steps, self._guard = steps, guard
        #: With each one's step and start, oldest first.
        self._running: dict[asyncio.Task[None], tuple[AsyncStep, float]] = {}
        self._counts: Counter[AsyncStep] = Counter()
        #: The steps with a failed call. Their later records will be rolled back, so they start no more.
        self._failed: set[AsyncStep] = set()
        self._closed = False

    def start(self) -> None:
        """Start the calls for which there is room."""
        for step in self._steps:
            while step.unstarted and self._counts[step] < step.concurrency and step not in self._failed:
                if self._closed or not self._guard.allows(Gate.CLOSE):
                    return
                call = step.unstarted.popleft()
                task = asyncio.create_task(call.make(), name="eventproc")
                self._running[task] = step, self._guard.now()
                self._counts[step] += 1
                task.add_done_callback(partial(self._ended, call))

    def oldest(self) -> tuple[str, float] | None:
        """The step and the start of the call that has run longest. Any thread may ask."""
        return next(((step.name, since) for step, since in self._running.copy().values()), None)

    async def cancel(self) -> None:
        self._closed = True
        for task in self._running:
            task.cancel()
        if self._running:
            await asyncio.wait(list(self._running), timeout=_CANCEL_WAIT)

    def _ended(self, call: Call, task: asyncio.Task[None]) -> None:
        step, _ = self._running.pop(task)
        self._counts[step] -= 1
        if task.cancelled():
            call.error, call.done = RuntimeError(f"a call of step {step.name!r} was cancelled"), True
        if call.error:
            self._failed.add(step)
        self.start()
        self._guard.wake.set()
