"""One run of a worker, from `start()` to its end: it joins the group, and runs a task for each claim."""

import asyncio
import contextvars
import math
import secrets
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Coroutine, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from eventproc.coordination import messages as m
from eventproc.coordination.claim import Claim, Task
from eventproc.coordination.coordinator import Coordinator, Stall, own_address
from eventproc.coordination.load_meter import LoadMeter, Usage
from eventproc.coordination.memory import InMemoryPartitionManager
from eventproc.coordination.records import TaskId, WorkerLoad
from eventproc.coordination.store import PartitionManager
from eventproc.core.worker.cpu_demand import CpuDemand, Slowdown
from eventproc.core.worker.error_reporting import ErrorHandler, ErrorReporter
from eventproc.core.worker.lease_guard import Runtime
from eventproc.core.worker.lease_overruns import LeaseOverruns
from eventproc.core.worker.partition_context import PartitionContext
from eventproc.core.worker.settings import WorkerSettings
from eventproc.core.worker.user_code import HookExit
from eventproc.logs import open_log
from eventproc.logs.base import Log
from eventproc.logs.borrowed import borrow
from eventproc.model.errors import (
    ConfigurationError,
    DamagedRecordError,
    EventProcError,
    StallError,
    StoreError,
    summary,
)
from eventproc.model.logger import Logger
from eventproc.model.positions import CloseReason
from eventproc.model.timing import clock

DEFAULT_STOP_TIMEOUT = 20.0
#: The stop time-out after a second signal: enough for the last checkpoint.
FORCED_STOP_TIMEOUT = 2.0
#: The share of a stop's time-out that is reserved for the last checkpoint, and its cap in seconds.
_RESERVE, _MAX_RESERVE = 0.25, 5.0
#: The same for closing the connections, which comes last.
_CLEAN_UP, _MAX_CLEAN_UP = 0.05, 0.5
#: Without a partition manager there is no other worker, so an expired lease would only restart partitions.
_ENDLESS_LEASE = 1e9

#: The run whose hook or error handler is executing. Such code must not wait for that run to end.
current_run: contextvars.ContextVar["Run[Any] | None"] = contextvars.ContextVar("eventproc_run", default=None)


@dataclass
class RunContext:
    """What all the tasks of a run share. Each kind of worker adds to it."""

    settings: WorkerSettings
    log: Log
    logger: Logger
    reporter: ErrorReporter
    runtime: Runtime
    overruns: LeaseOverruns
    #: Runs a function on the event loop, from any thread.
    on_loop: Callable[[Callable[[], object]], object]
    #: What a lifespan has yielded.
    state: Any = field(default=None, kw_only=True)

    def partition_context(
        self, task: int, epoch: int, topic: str | None = None, marks: object = None
    ) -> PartitionContext:
        return PartitionContext(
            partition_id=str(task),
            topic=topic or self.settings.connection.topic,
            namespace=self.settings.connection.namespace,
            consumer_group=self.settings.consumer_group,
            epoch=epoch,
            state=self.state,
            _marks=marks,
        )


class HealthMonitor(Protocol):
    #: Whether the last check found nothing wrong.
    healthy: bool

    def stall(self) -> StallError | None: ...

    def check(self) -> StallError | None:
        """Called on the loop each interval. Returns a stall, unless it has been reported."""

    def usage(self, slowdown: float) -> Usage:
        """Called on the loop, after `check`, with the loop's `Slowdown` since the last call."""

    @property
    def thread(self) -> int | None:
        """The system's id of the thread that last ran its handler, if `usage` leaves out waits for a CPU."""


class HostedTask(Task, Protocol):
    claim: Claim
    context: PartitionContext

    @property
    def monitor(self) -> HealthMonitor: ...

    async def run(self, former: asyncio.Task[None] | None) -> None:
        """`former` ran the same task in this process, and has not ended yet."""


_T = TypeVar("_T", bound=HostedTask)


class Run(ABC, Generic[_T]):
    context: RunContext
    #: The share of a stop's remaining time that goes to waiting for hooks, and then for the error handler.
    _patience = 0.9

    def __init__(
        self,
        settings: WorkerSettings,
        topic: str | None,
        manager: PartitionManager | None,
        error_handler: ErrorHandler | None,
        stop_timeout: float,
    ) -> None:
        """The group's records in the store are kept under `topic`, or with None under each task's own."""
        self._settings = settings
        self._manager = manager
        self._stop_timeout = stop_timeout
        self._topic = topic
        host, own_id = settings.host, secrets.token_hex(6)
        self._worker_id = host.worker_id(own_id) if host else own_id
        label = topic or settings.connection.topic
        self._logger = Logger({"topic": label, "group": settings.consumer_group, "worker": self._worker_id})
        self._log = borrow(host.log) if host else open_log(settings.connection, settings.max_buffered_bytes)
        self._reporter = ErrorReporter(error_handler, self._logger, several_topics=topic is None)
        self.loop = asyncio.get_running_loop()
        overruns = LeaseOverruns(self._reporter, self._logger, self._last_standstill)
        #: The fields of a RunContext that follow `settings`.
        self._context_fields = (
            self._log,
            self._logger,
            self._reporter,
            Runtime(self.loop),
            overruns,
            self._on_loop,
        )
        #: Set when the stop's deadline has come, so that the next cancellation is final.
        self._deadline_passed = asyncio.Event()
        self._variables = contextvars.copy_context()
        self._variables.run(current_run.set, self)

        self._coordinator: Coordinator | None = None
        self._tasks: dict[TaskId, tuple[_T, asyncio.Task[None]]] = {}
        self._children: set[asyncio.Task[None]] = set()
        self._joined = False
        self._store_error: Exception | None = None
        self._unreachable: Exception | None = None
        self._failure: BaseException | None = None
        self._failures_seen: set[str] = set()
        self._deadline = math.inf
        self._revoked = False
        self._stopping = asyncio.Event()
        #: Set once the run has started, or has ended.
        self.started = asyncio.Event()
        #: The same for other threads. It is set even while a hook blocks the loop.
        self.started_blocking = threading.Event()
        #: Ends when the run has, with the error that `stop()` raises. Any thread or loop can wait for it.
        self.outcome: Future[None] = Future()
        self.outcome.set_running_or_notify_cancel()
        #: Called on the loop with the first failure, without waiting for the stop that follows it.
        self.on_failure: Callable[[BaseException], object] = lambda _: None
        self.main = self.loop.create_task(self._main(), name="eventproc", context=self._variables.copy())
        self.main.add_done_callback(self._set_outcome)

    @abstractmethod
    async def _open(self) -> None:
        """Read the topics' metadata, and call `_join` unless the run is stopping by then."""

    @abstractmethod
    def _new_task(self, claim: Claim) -> _T:
        """Called on the coordinator's thread."""

    @abstractmethod
    async def _first_checkpoints(self, need: m.NeedStart) -> m.Checkpoints: ...

    @abstractmethod
    async def _finish(self) -> None:
        """Called after the tasks have ended, and before the log is closed."""

    @property
    def _log_error(self) -> Exception | None:
        """Why the log cannot be read right now."""
        return self._unreachable

    @property
    def ending(self) -> bool:
        return self._deadline < math.inf or self.outcome.done()

    @property
    def joined(self) -> bool:
        return self._joined

    def block_until_ended(self) -> None:
        """For other threads, after `request_stop`."""
        if not wait([self.outcome], self._time_left() + 1).done:
            raise StallError("the processor did not stop in time, because a hook is blocking its event loop")

    def request_stop(self, timeout: float | None = None) -> None:
        """Safe from any thread and from a signal handler. A later request can only shorten the time."""
        timeout = self._stop_timeout if timeout is None else timeout
        end = clock() + timeout
        self._deadline = min(self._deadline, end)
        if self._coordinator:
            self._coordinator.stop(
                seal_at=end - min(timeout * _RESERVE, _MAX_RESERVE),
                give_up_at=end - min(timeout * _CLEAN_UP, _MAX_CLEAN_UP),
            )
        # Directly, so that a handler which stops the processor gets no further event.
        if not self._revoked:  # only once, since every partition may ask for the stop
            for task, _ in list(self._tasks.values()):
                task.revoke(CloseReason.SHUTDOWN)
            self._revoked = True
        self._on_loop(self._stopping.set)

    @property
    def _serving(self) -> bool:
        return self.started_blocking.is_set() and not self.ending

    def _errors(self) -> tuple[Exception, ...]:
        problems = self._coordinator.problems() if self._coordinator else []
        return *problems, *filter(None, [self._log_error])

    def _health(self, tasks: list[_T], task_errors: list[Exception | None]) -> dict[str, Any]:
        """The fields that every kind of status has."""
        stuck, errors = self._coordinator and self._coordinator.stuck, self._errors()
        return {
            "alive": not stuck and not any(task.monitor.stall() for task in tasks),
            "healthy": self._serving and not errors and all(error is None for error in task_errors),
            "errors": errors,
            "load": sum(task.claim.load for task in tasks),
            "throttled_seconds": self._log.throttled_seconds,
        }

    def _last_standstill(self) -> Stall | None:
        return self._coordinator.last_stall() if self._coordinator else None

    # The coordinator calls these two from its thread.

    def start_task(self, claim: Claim) -> _T:
        task = self._new_task(claim)
        self._on_loop(partial(self._launch, task))
        return task

    def notify(self, message: m.Notification) -> None:
        if isinstance(message, m.Settled):
            self.started_blocking.set()
        self._on_loop(partial(self._handle_message, message))

    def _on_loop(self, call: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # the loop is closed, so the call no longer matters
            self.loop.call_soon_threadsafe(call, context=self._variables.copy())

    async def _main(self) -> None:
        delivery = asyncio.create_task(self._reporter.deliver(), name="eventproc-errors")
        watcher = self._spawn(self._start_and_watch())
        try:
            try:
                await self._stopping.wait()
            except asyncio.CancelledError:  # the loop is shutting down, and takes the hooks with it
                self.request_stop(min(self._stop_timeout, _MAX_RESERVE))
                raise
            finally:
                watcher.cancel()
                await self._shut_down()
        finally:
            delivery.cancel()
        await asyncio.wait([delivery], timeout=self._time_left())
        if isinstance(self._failure, SystemExit):
            raise self._failure  # which ends the loop, as the hook had asked

    def _set_outcome(self, main: asyncio.Task[None]) -> None:
        self.started.set()
        raised = None if main.cancelled() else main.exception()
        if failure := self._failure or raised:
            self.outcome.set_exception(failure)
        else:
            self.outcome.set_result(None)
        self.started_blocking.set()

    async def _start_and_watch(self) -> None:
        await self._open()
        meter, cpu, slowdown = LoadMeter(self._settings.interval), CpuDemand(), Slowdown()
        # A host's loop runs no handlers.
        slowdown.read(thread := None if self._settings.host else threading.get_native_id())
        while coordinator := self._coordinator:
            await asyncio.sleep(self._settings.interval)
            for task, running in self._tasks.values():
                if not (running.done() and task.claim.ended) and (stall := task.monitor.check()):
                    self._reporter.report(stall, task.context, "partition stalled")
            healthy = all(task.monitor.healthy or task.claim.ended for task, _ in self._tasks.values())
            load = self._measure_load(meter, cpu, slowdown.read(thread))
            coordinator.report_alive(load, healthy=healthy and self._serving and not self._errors())

    def _measure_load(self, meter: LoadMeter, cpu: CpuDemand, slowdown: float) -> WorkerLoad:
        tasks = self._owned()
        busiest = max(tasks, key=lambda task: task.claim.load, default=None)
        occupied = cpu.read(busiest.monitor.thread if busiest else None)
        load = meter.read(clock(), {task.claim.id: task.monitor.usage(slowdown) for task in tasks}, occupied)
        for task in tasks:
            task.claim.load = load.tasks[task.claim.id.topic][task.claim.task].share
        return load

    def _join(
        self,
        inputs: tuple[str, ...] | None,
        topics: Mapping[str, int],
        stop_offsets: Mapping[TaskId, m.Offsets] | None = None,
        first_topics: Collection[str] | None = None,
        choice: str | None = None,
        advertised: str | None = None,
    ) -> Coordinator:
        settings = self._settings
        config = m.WorkerConfig(
            topic=self._topic,
            group=settings.consumer_group,
            inputs=inputs,
            worker_id=self._worker_id,
            address=own_address(),
            advertised=advertised,
            interval=settings.interval,
            lease_duration=_ENDLESS_LEASE if self._manager is None else settings.lease_duration,
            handoff_timeout=settings.handoff_timeout,
            choice=choice,
            first_topics=first_topics,
            by_load=settings.by == "load",
            stop_offsets=stop_offsets,
        )
        manager = InMemoryPartitionManager() if self._manager is None else self._manager
        thread = settings.host.leases if settings.host else None
        coordinator = Coordinator(manager, config, topics, settings.checkpoint_interval, self, thread)
        self._coordinator = coordinator
        coordinator.done.add_done_callback(lambda _: self._on_loop(self.request_stop))
        coordinator.start()
        self._spawn(self._time_out_start())
        return coordinator

    async def _time_out_start(self) -> None:
        limit = self._settings.lease_duration
        await asyncio.sleep(limit)
        if not self._joined:
            raise StoreError(f"could not join the group in {limit:g} s: {self._store_error or 'no answer'}")
        self.started.set()
        self.started_blocking.set()

    def _owned(self) -> list[_T]:
        return [task for _, (task, _) in sorted(self._tasks.copy().items()) if not task.claim.ended]

    def _launch(self, task: _T) -> None:
        _, former = self._tasks.get(task.claim.id, (None, None))
        if self.ending:
            task.revoke(CloseReason.SHUTDOWN)
        running = self._spawn(task.run(former if former and not former.done() else None))
        self._tasks[task.claim.id] = (task, running)

    def _handle_message(self, message: m.Notification) -> None:
        match message:
            case m.Joined(member_id):
                self._joined = True
                self._logger.info("joined the group", member=member_id)
            case m.Settled():
                self.started.set()
            case m.AwaitingTopic(topic):
                self._logger.info("waiting for workers that serve only this topic", topic=topic)
            case m.NeedStart() if not self._stopping.is_set():
                self._spawn(self._find_start(message))
            case m.Completed():
                self._logger.info("the group has reached its stop position")
                self.request_stop()
            case m.Problem(error, _) if not self._joined:
                self._store_error = error
                if isinstance(error, ConfigurationError | DamagedRecordError):
                    self._fail(error)
                else:
                    self._reporter.report(error, None, "cannot join the group")
            case m.Problem(error, None):
                self._reporter.report(error, None, "coordination failed")
            case m.Problem(error, TaskId() as failed):
                task, _ = self._tasks.get(failed, (None, None))
                context = (
                    task.context
                    if task
                    else self.context.partition_context(failed.partition, 0, self._input_topic(failed))
                )
                what = "deadline missed" if isinstance(error, StallError) else "coordination failed"
                self._reporter.report(error, context, what)

    def _input_topic(self, task: TaskId) -> str | None:
        """None stands for the connection's topic."""
        return None if task.topic == self._topic else task.topic

    async def _find_start(self, need: m.NeedStart) -> None:
        assert self._coordinator is not None
        try:
            start: m.Checkpoints | Exception = await self._first_checkpoints(need)
        except Exception as error:
            start = error
        self._coordinator.set_start(need.task, start)

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        """Start a task that `_shut_down` awaits, and whose failure ends the run."""
        child = asyncio.create_task(work, name="eventproc")
        self._children.add(child)
        child.add_done_callback(self._child_ended)
        return child

    def _child_ended(self, child: asyncio.Task[None]) -> None:
        self._children.discard(child)
        if not child.cancelled() and (error := child.exception()):
            self._fail(error, child)

    def _fail(self, error: BaseException, child: asyncio.Task[None] | None = None) -> None:
        if isinstance(error, HookExit):
            error = error.request
        if self._failure is None:
            self._failure = error
            self.on_failure(error)
        self.request_stop()
        if (cause := summary(error)) in self._failures_seen:  # one cause can fail every partition
            return
        self._failures_seen.add(cause)
        context = next((task.context for task, running in self._tasks.values() if running is child), None)
        if not isinstance(error, Exception):
            fatal = EventProcError(f"a hook raised {cause}, which stops the processor")
            fatal.__cause__ = error
            self._reporter.report(fatal, context, "the processor failed", exc_info=error)
        elif self.started_blocking.is_set():  # before that, start() raises it
            self._reporter.report(error, context, "the processor failed")

    async def _shut_down(self) -> None:
        if coordinator := self._coordinator:
            self.request_stop(self._time_left())  # the request may have come before the coordinator did
            try:
                await asyncio.wrap_future(coordinator.done)
            except Exception as error:
                self._fail(error)
            coordinator.join()
        await asyncio.sleep(0)  # run the coordinator's last callbacks
        # Cancelled hooks may still be closing. They get what time is left.
        if closing := [running for _, running in self._tasks.values() if not running.done()]:
            await asyncio.wait(closing, timeout=self._time_left() * self._patience)
        if stuck := [task for task, (_, running) in self._tasks.items() if not running.done()]:
            names = [task.partition if self._topic else f"{task.topic}/{task.partition}" for task in stuck]
            self._logger.warning("hooks are still running at the deadline", partitions=names)
        self._deadline_passed.set()
        if children := list(self._children):
            for child in children:
                child.cancel()
            await asyncio.wait(children, timeout=max(self._time_left() / 2, 0.01))
        await self._finish()
        with suppress(TimeoutError):
            async with asyncio.timeout(max(self._time_left() / 2, 0.01)):
                await self._log.close()
        await self._reporter.drain(self._time_left() * self._patience)
        if self._joined:
            self._logger.info("stopped")

    def _time_left(self) -> float:
        return max(0.0, self._deadline - clock())
