"""The ways to start and stop a worker, which an EventProcessor and a StreamsApp share."""

import asyncio
import atexit
import contextvars
import inspect
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Generic, Self, TypeVar

from eventproc.coordination.store import PartitionManager
from eventproc.core.worker.error_reporting import ErrorHandler
from eventproc.core.worker.foreground import Foreground
from eventproc.core.worker.host import WorkerHost
from eventproc.core.worker.run import DEFAULT_STOP_TIMEOUT, Run, current_run
from eventproc.core.worker.settings import WorkerSettings
from eventproc.model import forks
from eventproc.model.errors import ConfigurationError
from eventproc.model.logger import Logger
from eventproc.model.threads import has_running_loop
from eventproc.model.timing import Duration, seconds

_R = TypeVar("_R", bound=Run[Any])


class ProcessorThread:
    """A worker on its own thread. If it still runs when the program exits, it is stopped then."""

    def __init__(self, begin: Callable[[], Run[Any]]) -> None:
        begun: Future[Run[Any]] = Future()

        async def main() -> None:
            try:
                run = begin()
            except Exception as error:
                begun.set_exception(error)
                return
            begun.set_result(run)
            await asyncio.wait([run.main])

        def serve() -> None:
            try:
                asyncio.run(main())
            except SystemExit as error:  # from a task that a hook started; a thread would end in silence
                Logger({}).error("sys.exit() has ended the processor's thread", exc_info=error)

        in_context = contextvars.copy_context().run
        self._thread = threading.Thread(target=in_context, args=[serve], name="eventproc", daemon=True)
        self._pid = os.getpid()
        self._thread.start()
        self._run = begun.result()
        try:
            self._run.started_blocking.wait()
        except BaseException:  # such as Ctrl-C, after which nobody would have a handle to stop it with
            self.stop()
            raise
        if self._run.ending:
            self.stop()
        else:
            atexit.register(self.stop)
            self._run.outcome.add_done_callback(lambda _: atexit.unregister(self.stop))

    def stop(self, timeout: Duration | None = None) -> None:
        """Stop the worker and wait for it. `timeout` defaults to the `stop_timeout` given at the start.

        In a forked child it does nothing, because the worker belongs to the parent.
        """
        if os.getpid() != self._pid:
            return
        run = self._run
        run.request_stop(None if timeout is None else seconds("timeout", timeout, allow_zero=True))
        if current_run.get() is not run:
            run.block_until_ended()
            self._thread.join(1)  # not for ever: asyncio waits there for tasks that hooks have left behind
            run.outcome.result()


class Service(ABC, Generic[_R]):
    _settings: WorkerSettings
    _run: _R | None = None
    #: The store that it was built with, for a start that names none.
    _default_manager: PartitionManager | None = None

    async def start(
        self, partition_manager: PartitionManager | None = None, error_handler: ErrorHandler | None = None
    ) -> None:
        """Join the group, and return once running. Raises if the log or the store cannot be used.

        Args:
            partition_manager: The store for leases and checkpoints. Without one, this worker reads every
                partition and stores nothing.
            error_handler: Called on the event loop as `(error, context)` for every error. It may be async.
        """
        await _started(self._begin(partition_manager, error_handler, DEFAULT_STOP_TIMEOUT))

    async def stop(self, timeout: Duration = DEFAULT_STOP_TIMEOUT) -> None:
        """Close every partition, store the last checkpoints and leave the group, within `timeout` seconds.

        Raises `CheckpointError` if they cannot be stored. Called from one of this worker's hooks or its
        error handler, it begins the stop and returns at once.
        """
        timeout = seconds("timeout", timeout, allow_zero=True)
        if (run := self._run) and not run.outcome.done():
            run.request_stop(timeout)
            if current_run.get() is not run:
                await _ended(run)

    async def wait(self) -> None:
        """Wait until the run ends, by `stop`, `stop_at` or a failure. Raises what `stop` would."""
        if self._run is None:
            raise ConfigurationError("this processor has not been started; await start() first")
        await _ended(self._run)

    @asynccontextmanager
    async def running(
        self,
        partition_manager: PartitionManager | None = None,
        error_handler: ErrorHandler | None = None,
        stop_timeout: Duration = DEFAULT_STOP_TIMEOUT,
    ) -> AsyncIterator[Self]:
        """Start as `start` does, and stop when the `async with` block ends, such as a service's lifespan."""
        run = self._begin(partition_manager, error_handler, stop_timeout)
        await _started(run)
        try:
            yield self
        finally:
            run.request_stop()
            await _ended(run)

    def run(
        self,
        partition_manager: PartitionManager | None = None,
        error_handler: ErrorHandler | None = None,
        stop_timeout: Duration = DEFAULT_STOP_TIMEOUT,
    ) -> None:
        """Start, and block until the run ends. SIGTERM or Ctrl-C stops it; a second one leaves it 2 s."""
        _refuse_running_loop("run()")
        Foreground([(repr(self), partial(self._begin, partition_manager, error_handler, stop_timeout))]).run()

    def start_in_thread(
        self,
        partition_manager: PartitionManager | None = None,
        error_handler: ErrorHandler | None = None,
        stop_timeout: Duration = DEFAULT_STOP_TIMEOUT,
    ) -> ProcessorThread:
        """Start on a new thread, for code without asyncio. The result has `stop()`, also called at exit."""
        return ProcessorThread(lambda: self._begin(partition_manager, error_handler, stop_timeout))

    @abstractmethod
    def _new_run(
        self, manager: PartitionManager | None, error_handler: ErrorHandler | None, stop_timeout: float
    ) -> _R: ...

    def _begin(
        self, manager: PartitionManager | None, error_handler: ErrorHandler | None, stop_timeout: Duration
    ) -> _R:
        timeout = _checked_start(manager, error_handler, stop_timeout)
        if self._run and not self._run.outcome.done():
            raise ConfigurationError("this processor is already running; await stop() first, or make another")
        _refuse_eager_tasks()
        if self._run is None:
            forks.in_child(self._after_fork)
        self._run = self._new_run(manager, error_handler, timeout)
        return self._run

    def _after_fork(self) -> None:
        """The run and its leases stay with the parent. The child may start a run of its own."""
        self._run = None


def run_all(
    *workers: Service[Any],
    partition_manager: PartitionManager | None = None,
    error_handler: ErrorHandler | None = None,
    stop_timeout: Duration = DEFAULT_STOP_TIMEOUT,
) -> None:
    """Run several processors and apps in this process, and block until all have ended.

    ```python
    run_all(billing, shipping, totals_app, partition_manager=FilePartitionManager("data/checkpoints"))
    ```

    SIGTERM or Ctrl-C stops them all, and a second one leaves them 2 s. If one fails, at the start or later,
    the others are stopped and its error is raised, with any later errors as its notes. One that reaches its
    `stop_at`, or whose `stop()` is called, ends alone.

    Args:
        *workers: Each is an `EventProcessor`, a `StreamsApp` or a `QueryApp`. They share one event loop.
        partition_manager: The store of every worker that was not built with its own.
        error_handler: Called as `(error, context)` for the errors of all the workers. It may be async.
        stop_timeout: How long a stop may take. The workers stop side by side, so it covers them all.
    """
    _check_workers(workers)
    _checked_start(partition_manager, error_handler, stop_timeout)
    _refuse_running_loop("run_all()")

    def begin(worker: Service[_R]) -> _R:
        own = worker._default_manager  # noqa: SLF001
        manager = partition_manager if own is None else own  # another store would have other checkpoints
        return worker._begin(manager, error_handler, stop_timeout)  # noqa: SLF001

    Foreground((repr(worker), partial(begin, worker)) for worker in workers).run()


def _check_workers(workers: tuple[object, ...]) -> None:
    if not workers:
        raise ConfigurationError("run_all() needs at least one processor or app, as in run_all(one, another)")
    for place, worker in enumerate(workers):
        if not isinstance(worker, Service):
            found = f"the class {worker.__name__}" if isinstance(worker, type) else type(worker).__name__
            raise ConfigurationError(
                f"argument {place + 1} of run_all() must be an EventProcessor, a StreamsApp or a QueryApp, "
                f"not {found}: {_advice_for(worker)}"
            )
        if worker in workers[:place]:
            raise ConfigurationError(f"run_all() was given {worker!r} twice: leave one out, or make another")


def _advice_for(mistake: object) -> str:
    if isinstance(mistake, PartitionManager):
        return "pass it as partition_manager="
    if isinstance(mistake, Iterable) and not isinstance(mistake, str | bytes | type):
        return "unpack the workers, as in run_all(*workers)"
    if hasattr(mistake, "build"):
        return "call its build(), and for a topology make a StreamsApp(topology, log, application_id)"
    if inspect.isroutine(mistake):
        return "call it if it makes a worker, or pass an error handler as error_handler="
    return "make an EventProcessor(log, group, handler_class), or a StreamsApp(topology, log, application_id)"


def _checked_start(manager: object, error_handler: object, stop_timeout: Duration) -> float:
    """Check what every way to start takes, and return the time-out in seconds."""
    if manager is not None:
        check_manager(manager)
    if error_handler is not None and not callable(error_handler):
        raise ConfigurationError("error_handler must be a function that takes (error, context)")
    return seconds("stop_timeout", stop_timeout, allow_zero=True)


def _refuse_running_loop(call: str) -> None:
    if has_running_loop():
        raise ConfigurationError(
            f"{call} would block this event loop; use `async with processor.running(...)`"
        )


def settings_of(service: Service[Any]) -> WorkerSettings:
    """This and `run_of` are functions, so that the public subclasses gain no public names."""
    return service._settings  # noqa: SLF001


def _refuse_eager_tasks() -> None:
    """A worker relies on each task beginning only after the code that made it has yielded."""

    async def nothing() -> None:
        pass

    loop = asyncio.get_running_loop()
    if loop.get_task_factory() and loop.create_task(nothing()).done():
        raise ConfigurationError(
            "a worker cannot run on an event loop that starts tasks eagerly: remove its eager_task_factory, "
            "or use start_in_thread(), which makes a loop of its own"
        )


def run_on(service: Service[Any], host: WorkerHost) -> None:
    """Call it before the start."""
    service._settings = replace(service._settings, host=host)  # noqa: SLF001


def run_of(service: Service[Any]) -> Run[Any] | None:
    return service._run  # noqa: SLF001


def check_manager(manager: object) -> None:
    if not isinstance(manager, PartitionManager):
        raise ConfigurationError(
            f"partition_manager must be a PartitionManager, not {type(manager).__name__}: use "
            "FilePartitionManager(directory) or PartitionManager.from_url(url), and pass an error handler as "
            "error_handler="
        )


async def _started(run: Run[Any]) -> None:
    try:
        await run.started.wait()
    except asyncio.CancelledError:
        run.request_stop()
        await asyncio.wait([run.main])
        raise
    if run.ending:
        await _ended(run)


async def _ended(run: Run[Any]) -> None:
    """Also works from another loop than the run's. Being cancelled leaves the run alone."""
    await asyncio.wrap_future(run.outcome)
