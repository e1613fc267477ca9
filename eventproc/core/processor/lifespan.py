"""Holds the user's lifespan open for one run."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any

from eventproc.core.worker.context_managers import LifespanFactory, add_note, name_of, no_manager
from eventproc.model.errors import EventProcError, StallError
from eventproc.model.threads import DaemonThreads

#: How long a cancelled lifespan has to unwind, even after the deadline.
_UNWIND = 0.01


class Lifespan:
    """It has a task of its own, as task groups and cancel scopes must be left by the task that entered them.

    It is left as after a success whatever has happened to the run, so that code after a bare `yield` runs.
    """

    def __init__(
        self,
        factory: LifespanFactory,
        on_cancel: Callable[[], object] = lambda: None,
        thread: Executor | None = None,
    ) -> None:
        """`on_cancel` must lead to `leave`. A plain context manager runs on `thread`, or on a new one."""
        self.state: Any = None
        #: What it raised on entry or exit.
        self.error: BaseException | None = None
        self.opened = False
        self._factory = factory
        self._name = name_of(factory)
        self._on_cancel = on_cancel
        self._thread = thread
        self._cut_off = self._crashed = self._cancelled = False
        self._settled = asyncio.Event()
        self._leaving = asyncio.Event()
        self._task = asyncio.create_task(self._hold(), name="eventproc-lifespan")
        self._task.add_done_callback(lambda _: self._settled.set())

    async def entered(self) -> bool:
        """Wait for the entry, and return whether it has succeeded."""
        await self._settled.wait()
        return self.opened

    async def leave(self, timeout: float | None = None) -> StallError | None:
        """Leave it, or cancel an entry that is under way. Return an error if that takes too long."""
        self._leaving.set()
        if not self.opened:
            self._cut_off = True
            self._task.cancel()
        await asyncio.wait([self._task], timeout=timeout if timeout is None else max(timeout, _UNWIND))
        if self._task.done():
            return None
        self._cut_off = True
        self._task.cancel()
        await asyncio.wait([self._task], timeout=_UNWIND)
        return StallError(
            f"lifespan {self._name} had not ended at the stop's deadline, so it is cancelled if it is async; "
            "give the stop a longer time-out"
        )

    async def crash(self) -> None:
        """Cancel it at its `yield`, so that only `finally` and `with` blocks run."""
        self._crashed = self._cut_off = True
        await self.leave()

    async def _hold(self) -> None:
        try:
            manager = self._manager()
            self.state = await manager.__aenter__()
            self.opened = True
            self._settled.set()
            await self._wait_to_leave()
            if self._crashed:
                await manager.__aexit__(asyncio.CancelledError, asyncio.CancelledError(), None)
            else:
                await manager.__aexit__(None, None, None)
        except asyncio.CancelledError:
            self._cancelled |= not self._cut_off
        except BaseException as error:  # kept as a value, since a task's SystemExit would end the loop
            add_note(error, f"raised on {'leaving' if self.opened else 'entering'} lifespan {self._name}")
            self.error = error
        if self._cancelled and self.error is None:
            self.error = LifespanCancelledError(
                f"lifespan {self._name} was cancelled, by a time-out or a task that it awaited"
            )

    async def _wait_to_leave(self) -> None:
        while not self._leaving.is_set():
            try:
                await self._leaving.wait()
            except asyncio.CancelledError:
                # A task of its task group has failed, or the loop is ending. The hooks still close first.
                if not self._cancelled:
                    self._cancelled = True
                    self._on_cancel()

    def _manager(self) -> AbstractAsyncContextManager[object]:
        manager = self._factory()
        if isinstance(manager, AbstractAsyncContextManager):
            return manager
        if isinstance(manager, AbstractContextManager):
            return _OnThread(manager, self._thread)
        raise no_manager("lifespan", self._factory, manager)


class LifespanCancelledError(EventProcError):
    """Something other than its run has cancelled a lifespan."""


class _OnThread:
    """Enters and leaves a plain context manager on one thread, so that it cannot block the event loop."""

    def __init__(self, manager: AbstractContextManager[object], thread: Executor | None) -> None:
        self._manager = manager
        self._own_thread = DaemonThreads("eventproc-lifespan")
        self._thread = thread or self._own_thread
        self._variables = contextvars.copy_context()
        self._open = False

    async def __aenter__(self) -> object:
        try:
            return await self._call(self._enter)
        except BaseException:  # after a cancellation the entry goes on, so the exit is queued behind it
            await self.__aexit__(None, None, None)
            raise

    async def __aexit__(self, *details: Any) -> None:
        try:
            await self._call(self._exit, *details)
        finally:
            self._own_thread.shutdown()

    def _enter(self) -> object:
        state = self._manager.__enter__()
        self._open = True
        return state

    def _exit(self, *details: Any) -> None:
        if self._open:
            self._manager.__exit__(*details)

    async def _call(self, function: Callable[..., object], *args: object) -> object:
        result: Future[object] = Future()
        result.set_running_or_notify_cancel()

        def call() -> None:
            try:
                result.set_result(self._variables.run(function, *args))
            except StopIteration as error:  # which asyncio's futures cannot carry
                result.set_exception(RuntimeError(f"the lifespan raised {error!r}"))
            except BaseException as error:
                result.set_exception(error)

        self._thread.submit(call)
        return await asyncio.wrap_future(result)
