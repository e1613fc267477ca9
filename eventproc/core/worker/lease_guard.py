"""Decides whether a task may call user code, and ends the task's waits once it may not."""

import asyncio
import math
from collections.abc import Callable, Coroutine
from enum import Enum, auto
from typing import Any

from eventproc.coordination.messages import Lease
from eventproc.logs.buffers import wait_for_event
from eventproc.model.errors import OwnershipLostError
from eventproc.model.timing import clock


class HaltedError(Exception):
    """Unwinds a task that has been revoked or has lost its lease."""


class TooLateError(OwnershipLostError):
    """A hook has sent after its lease ended or its instance was closed. That is not its failure."""


class Gate(Enum):
    """What must hold for a call to be made."""

    WORK = auto()  # the lease, and no request to close
    CLOSE = auto()  # the lease
    NONE = auto()


#: A function is evaluated on the thread that makes the call, once the lease has been checked.
Condition = Gate | Callable[[], bool]


class Runtime:
    """The clock, the waits and the task creation that a partition uses. ProcessorHarness replaces them."""

    #: Whether plain hooks run on the loop's own thread, so that they can wait only through `block_on`.
    shares_thread = False

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.now = clock

    async def wait(self, event: asyncio.Event, timeout: float | None) -> None:
        await wait_for_event(event, timeout)

    def spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        return asyncio.create_task(work, name="eventproc")

    def block_on(self, work: Coroutine[None, None, Any]) -> Any:
        """Run `work` on the loop, from a plain hook's thread."""
        return asyncio.run_coroutine_threadsafe(work, self.loop).result()


class LeaseGuard:
    """Any thread may halt, seal or pause it, and must then schedule `wake_all` on the loop."""

    def __init__(self, lease: Lease, runtime: Runtime) -> None:
        #: After `halted` no work starts, and after `sealed` not even a clean close.
        self.halted = self.sealed = self.paused = False
        #: Whether this is a forked child's copy, which must not continue the parent's work.
        self.forked = False
        #: The end of the current time slice. It is all that the per-event loops check.
        self.until = -math.inf
        #: Wakes the task's main loop, for a change here, new events, or anything else.
        self.wake = asyncio.Event()
        self.runtime = runtime
        self.now = runtime.now
        self.lease = lease
        self._sleepers: set[asyncio.Event] = set()

    def halt(self) -> None:
        self.halted = True
        self.until = -math.inf

    def resume(self) -> None:
        """Undo a halt. The caller then repeats any that another thread may have asked for meanwhile."""
        self.halted = False

    def seal(self) -> None:
        self.sealed = True
        self.halt()

    def pause(self, paused: bool) -> None:
        self.paused = paused
        self.until = -math.inf

    def wake_all(self) -> None:
        for event in self.wake, *self._sleepers:
            event.set()

    def allows(self, gate: Condition) -> bool:
        if callable(gate):
            return self.allows(Gate.CLOSE) and gate()
        if gate is Gate.NONE:
            return True
        return not (self.sealed or (self.halted and gate is Gate.WORK)) and self.now() < self.lease.until

    @property
    def leased(self) -> bool:
        return self.now() < self.lease.until

    def may_work(self) -> bool:
        """`allows(Gate.WORK)`, and not paused."""
        return not (self.halted or self.paused) and self.now() < self.lease.until

    def check(self) -> None:
        if not self.allows(Gate.WORK):
            raise HaltedError

    def allow_for(self, duration: float) -> None:
        """Set `until`. That is safe because a lease is only ever extended, or ends along with `halted`."""
        self.until = min(self.lease.until, self.now() + duration)
        if self.halted or self.paused:  # read afterwards, so that a halt from another thread is never undone
            self.until = -math.inf

    async def wait(self, timeout: float = math.inf) -> None:
        """Wait for `wake` or the time-out. Only for the task's main loop."""
        await self.runtime.wait(self.wake, None if timeout == math.inf else timeout)

    async def sleep(self, duration: float = 0.0, unless: Callable[[], bool] | None = None) -> None:
        """Return once that long has passed and the partition is not paused. Raises HaltedError.

        `unless` cuts the duration short. It is checked at each `wake_all`.
        """
        until = self.now() + duration
        self.check()
        while self.paused or (self.now() < until and not (unless and unless())):
            await self.wait_for(
                asyncio.Event(), None if self.paused or until == math.inf else until - self.now()
            )
            self.check()

    async def wait_for_io(self, event: asyncio.Event) -> None:
        """Wait for `event` or `wake_all`. A harness does not take this for idleness, as it ends by itself."""
        self._sleepers.add(event)
        try:
            await wait_for_event(event, None)
        finally:
            self._sleepers.remove(event)

    async def wait_for(self, event: asyncio.Event, timeout: float | None = None) -> None:
        """Wait for `event`, the time-out, or `wake_all`."""
        self._sleepers.add(event)
        try:
            await self.runtime.wait(event, timeout)
        finally:
            self._sleepers.remove(event)
