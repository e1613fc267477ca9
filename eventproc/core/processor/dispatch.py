"""Calls one partition's hooks: on the right thread, one at a time, and only under its lease."""

import asyncio
import contextvars
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from types import CoroutineType
from typing import Any, NamedTuple, TypeVar

from eventproc.coordination.records import Span
from eventproc.core.processor.marks import Marks
from eventproc.core.processor.pacing import HEAVY_ON_LOOP, CpuUse, PacedCall, cpu_timed, pacer
from eventproc.core.processor.partition_processor import PartitionProcessor, overrides
from eventproc.core.processor.run_context import ProcessorRunContext
from eventproc.core.worker.error_reporting import ErrorReporter
from eventproc.core.worker.failure_policy import MAX_PAUSE, includes
from eventproc.core.worker.lease_guard import Condition, Gate, HaltedError, LeaseGuard, TooLateError
from eventproc.core.worker.partition_context import PartitionContext
from eventproc.core.worker.user_code import HookExit, being_cancelled, end_child, refuse_lazy, resolve
from eventproc.model.events import EventData
from eventproc.model.threads import DaemonThreads
from eventproc.model.timing import doubling_pause

Hook = Callable[..., Any]
_T = TypeVar("_T")

# How long one partition keeps the loop, or a thread, before others get a turn.
_LOOP_SLICE = 0.005
_THREAD_SLICE = 0.05
_FIRST_RETRY = 0.25


class Outcome(NamedTuple):
    """A hook's result. Its error is passed as a value, because a future cannot carry StopIteration."""

    called: bool = True
    value: Any = None
    error: Exception | None = None


class Dispatcher:
    def __init__(
        self, run: ProcessorRunContext, guard: LeaseGuard, marks: Marks, use: CpuUse, name: str
    ) -> None:
        #: When the current call began, to within a time slice.
        self.busy_since: float | None = None
        self.guard = guard
        #: The CPU time of the handler's last call, or slice of calls, and how much longer it held the loop.
        self.cpu_seconds = self.blocked_seconds = 0.0
        #: The thread that made it.
        self.thread: threading.Thread | None = None
        self._cpu_use = use
        self._loop_pacer = run.loop_pacer
        self._marks = marks
        self._own_thread = DaemonThreads(name)
        self._scheduler = run.settings.scheduler
        self._thread_call: Future[Any] | None = None
        # Carries context variables from start() to plain hooks, and from each of those to the next.
        self._variables: contextvars.Context | None = None

    async def call(
        self,
        hook: Hook,
        *args: object,
        gate: Condition = Gate.WORK,
        last: int | None = None,
        on_loop: bool = False,
    ) -> Outcome:
        """Call a hook once. `last` is the offset of the last event that the call delivers."""
        await self.wait_for_thread()
        if on_loop or inspect.iscoroutinefunction(hook):
            if last is None:
                return await self._call_on_loop(hook, args, gate, last)
            if self.cpu_heavy:
                return await self._paced_on_loop(self._call_on_loop, hook, args, gate, last)
            return await cpu_timed(self._call_on_loop(hook, args, gate, last), self._record_cpu)
        call = PacedCall(None if last is None else self._cpu_use)
        outcome: Outcome = await self._in_thread(call, self._call_on_thread, hook, args, gate, last)
        return outcome

    async def call_each(self, hook: Hook, events: list[EventData], *, on_loop: bool) -> Exception | None:
        """Pass events to `hook` for one time slice, or until it raises. `Marks.handled` says how far."""
        if on_loop:
            if self.cpu_heavy:
                return await self._paced_on_loop(self._each_on_loop, hook, events)
            return await cpu_timed(self._each_on_loop(hook, events), self._record_cpu)
        call = PacedCall(self._cpu_use)
        result: Exception | None = await self._in_thread(call, self._each_on_thread, hook, events, call)
        return result

    @property
    def cpu_heavy(self) -> bool:
        """Whether the handler needs so much CPU that its calls on the loop must wait their turn."""
        return self._cpu_use.expected >= HEAVY_ON_LOOP

    async def wait_for_thread(self) -> None:
        """A plain hook cannot be cancelled, so it may outlive the task that awaited it."""
        if self._thread_call and not self._thread_call.done():
            await asyncio.wrap_future(self._thread_call)

    def prepare_thread(self) -> None:
        """Start the thread now, since Python 3.12 starts none at exit, when `close` may first need it."""
        if not self._scheduler:
            self._submit(lambda: None)

    def close(self) -> None:
        self._own_thread.shutdown()
        pacer.join_if_idle()

    # The next two are the per-event path, kept flat. They differ only in how they wait.

    async def _each_on_loop(self, hook: Hook, events: list[EventData]) -> Exception | None:
        marks, guard, now = self._marks, self.guard, self.guard.now
        self.begin(events[-1].offset)
        guard.allow_for(_LOOP_SLICE)
        try:
            for event in events:
                if now() >= guard.until:
                    break
                if (result := await hook(event)) is not None:
                    await resolve(result)
                marks.settled = marks.last
                marks.handled = event.offset
        except BaseException as error:
            return self.end(error)
        return self.end(None)

    def _each_on_thread(self, hook: Hook, events: list[EventData], call: PacedCall) -> Exception | None:
        marks, guard, now = self._marks, self.guard, self.guard.now
        slice_end = self.begin(events[-1].offset) + _THREAD_SLICE
        self._extend(call, slice_end)
        try:
            for event in events:
                if now() >= guard.until and not self._extend(call, slice_end):
                    break
                if (result := hook(event)) is not None:
                    self.await_from_thread(result, Gate.CLOSE)
                marks.settled = marks.last
                marks.handled = event.offset
        except BaseException as error:
            return self.end(error)
        return self.end(None)

    def _extend(self, call: PacedCall, slice_end: float) -> bool:
        """A light slice continues only while the GIL is uncontended, as its handler may have turned heavy."""
        guard = self.guard
        left = slice_end - guard.now()
        guard.allow_for(left if call.admitted else min(left, pacer.light_window()))
        return guard.now() < guard.until

    async def _call_on_loop(
        self, hook: Hook, args: tuple[object, ...], gate: Condition, last: int | None
    ) -> Outcome:
        if not self.guard.allows(gate):
            return Outcome(called=False)
        self.begin(last)
        try:
            value = hook(*args)
            if type(value) is CoroutineType:  # the usual case, kept short
                value = await value
            if value is not None:
                value = await resolve(value)
        except BaseException as error:
            return Outcome(error=self.end(error))
        self.end(None, last)
        return Outcome(value=value)

    def _call_on_thread(
        self, hook: Hook, args: tuple[object, ...], gate: Condition, last: int | None
    ) -> Outcome:
        if not self.guard.allows(gate):
            return Outcome(called=False)
        self.begin(last)
        try:
            value = self.await_from_thread(hook(*args), gate if gate is Gate.NONE else Gate.CLOSE)
        except BaseException as error:
            failure = self.end(error)
            return Outcome(called=failure is not None, error=failure)
        self.end(None, last)
        return Outcome(value=value)

    def await_from_thread(self, result: object, gate: Condition) -> object:
        """A plain decorator makes an async hook look plain. Ignoring its coroutine would lose the event."""
        if result is None:
            return None
        if self.guard.forked or not inspect.isawaitable(result):
            return refuse_lazy(result)

        async def finish(awaitable: Awaitable[object]) -> object:
            if not self.guard.allows(gate):
                if isinstance(awaitable, Coroutine):
                    awaitable.close()
                raise _LeaseEndedError
            try:
                return await resolve(awaitable)
            except SystemExit as request:
                raise HookExit(request) from None

        return self.guard.runtime.block_on(finish(result))

    def begin(self, last: int | None) -> float:
        self._marks.begin(last)
        self.busy_since = now = self.guard.now()
        return now

    def end(self, error: BaseException | None, handled: int | None = None) -> Exception | None:
        """Update the marks. Return the hook's failure, or raise what is not one, such as a cancellation."""
        if self.guard.forked:
            end_child(error)
        self._marks.end(failed=error is not None, handled=handled)
        self.busy_since = None
        if error is None or isinstance(error, _LeaseEndedError):
            return None
        if isinstance(error, Exception):
            return error
        if isinstance(error, asyncio.CancelledError) and not being_cancelled():
            failure = RuntimeError("the hook let a CancelledError escape from something that it awaited")
            failure.__cause__ = error
            return failure
        if isinstance(error, SystemExit):
            raise HookExit(error)
        raise error

    async def _in_thread(self, call: PacedCall, function: Hook, *args: object) -> Any:
        if self._variables is None:
            self._variables = contextvars.copy_context()
        self._thread_call = self._submit(self._variables.run, self._paced_on_thread, call, function, *args)
        return await asyncio.wrap_future(self._thread_call)

    def _paced_on_thread(self, call: PacedCall, function: Hook, *args: object) -> Any:
        self.cpu_seconds = 0.0
        pacer.enter(call)
        began = time.thread_time()
        try:
            return function(*args)
        finally:
            pacer.leave(call)
            if call.use:
                self._record_cpu(time.thread_time() - began)

    async def _paced_on_loop(self, work: Callable[..., Coroutine[Any, Any, _T]], *args: object) -> _T:
        if self._loop_pacer is None:
            return await cpu_timed(work(*args), self._record_cpu)
        turn = asyncio.Event()
        try:
            await self._loop_pacer.enter(turn, self._cpu_use, self.guard)
            return await cpu_timed(work(*args), self._record_cpu)
        finally:
            self._loop_pacer.leave(turn)

    def _record_cpu(self, seconds: float, blocked: float = 0.0) -> None:
        self.cpu_seconds, self.blocked_seconds, self.thread = seconds, blocked, threading.current_thread()
        self._cpu_use.record(seconds)

    def _submit(self, function: Hook, *args: object) -> Future[Any]:
        if self._scheduler:
            try:
                return self._scheduler.submit(function, *args)
            except RuntimeError as error:
                # Only if it is shut down, as at exit. After other errors the call may be queued there.
                if "shutdown" not in str(error):
                    raise
        try:
            return self._own_thread.submit(function, *args)
        except RuntimeError as error:
            raise RuntimeError(
                f"cannot start a thread for a plain hook ({error}). Each partition needs one, and so does "
                "each call under key_concurrency: set a scheduler with fewer threads, or raise the "
                "process's limit on threads"
            ) from error


class _LeaseEndedError(Exception):
    """The lease ended between a plain hook's return and the start of its coroutine."""


class HookCaller:
    """Calls hooks by name through a Dispatcher, reports their errors, and retries until a halt."""

    def __init__(self, dispatcher: Dispatcher, reporter: ErrorReporter, context: PartitionContext) -> None:
        #: The instance, from when its `initialize` has returned.
        self.processor: PartitionProcessor | None = None
        #: The last error of the call that is being retried.
        self.failing: Exception | None = None
        #: Whether that call has used up its retries, and is now tried only slowly.
        self.parked = False
        #: The events of that call, if an operator may skip them.
        self.parked_on: Span | None = None
        self.dispatcher = dispatcher
        self.guard = dispatcher.guard
        self._reporter = reporter
        self.context = context

    async def call_hook(
        self, processor: PartitionProcessor | None, name: str, *args: object, gate: Gate = Gate.WORK
    ) -> Outcome:
        if processor is None or not overrides(type(processor), name):
            await self.dispatcher.wait_for_thread()
            return Outcome(called=self.guard.allows(gate))
        return await self.dispatcher.call(getattr(processor, name), *args, gate=gate)

    async def until_done(
        self, what: str, attempt: Callable[[], Awaitable[Outcome]], about: PartitionContext | None = None
    ) -> Any:
        failures, before = 0, self.failing
        while True:
            outcome = await attempt()
            if not outcome.called:
                raise HaltedError
            if outcome.error is None:
                self.failing = before
                return outcome.value
            failures += 1
            self.failing = outcome.error
            await self.report(outcome.error, f"{what} failed", about, attempt=failures)
            await self.guard.sleep(doubling_pause(_FIRST_RETRY, failures, MAX_PAUSE))

    def sent_too_late(self, error: Exception) -> bool:
        return includes(error, TooLateError) and not self.guard.allows(Gate.CLOSE)

    async def report(
        self, error: Exception, what: str, about: PartitionContext | None = None, /, **details: object
    ) -> None:
        """`about` is the context that names the failed event, if there is one."""
        if self.sent_too_late(error):
            return
        self._reporter.report(error, about or self.context, what, **details)
        if failure := (await self.call_hook(self.processor, "process_error", error, gate=Gate.CLOSE)).error:
            self._reporter.report(failure, self.context, "process_error failed")
