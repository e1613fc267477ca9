"""EventProcessor: starting, stopping and watching a worker."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, Self

from eventproc.coordination.store import PartitionManager
from eventproc.core.blocking import ProcessorThread, run_until_signal
from eventproc.core.reporting import ErrorHandler
from eventproc.core.run import DEFAULT_STOP_TIMEOUT, Run, current_run
from eventproc.core.settings import Factory, processor_settings
from eventproc.core.status import ProcessorStatus
from eventproc.model.checks import partition_number
from eventproc.model.errors import ConfigurationError
from eventproc.model.timing import Duration, seconds

if TYPE_CHECKING:
    from eventproc.core.client import EventHubClient


class EventProcessor:
    """Feeds its share of a topic's partitions to PartitionProcessors.

    `options` are named as the builder's methods. `batch` and `load_balancing` take a mapping of theirs.
    """

    def __init__(
        self,
        connection_string_or_client: "str | EventHubClient",
        group: str,
        factory: Factory,
        topic: str | None = None,
        **options: Any,
    ) -> None:
        from eventproc.core.client import EventHubClient  # which imports this module

        if isinstance(client := connection_string_or_client, EventHubClient):
            topic = client._topic if topic is None else topic
            self._settings = processor_settings(
                client._endpoint, topic, group, factory, client._options | options
            )
        else:
            self._settings = processor_settings(connection_string_or_client, topic, group, factory, options)
        self._default_manager: PartitionManager | None = None
        self._run: Run | None = None
        self._paused: set[int] = set()

    def __repr__(self) -> str:
        settings = self._settings
        return f"<EventProcessor topic={settings.connection.topic!r} group={settings.consumer_group!r}>"

    async def start(
        self, partition_manager: PartitionManager | None = None, error_handler: ErrorHandler | None = None
    ) -> None:
        """Join the group, and return once running. Raises if the log or the store is misconfigured."""
        await _started(self._begin(partition_manager, error_handler, DEFAULT_STOP_TIMEOUT))

    async def stop(self, timeout: Duration = DEFAULT_STOP_TIMEOUT) -> None:
        """Close every partition, write the last checkpoints and leave the group, all within `timeout`.

        Raises CheckpointError if they cannot be written. Called from one of this processor's hooks or its
        error handler, it begins the stop and returns at once.
        """
        timeout = seconds("timeout", timeout, allow_zero=True)
        if (run := self._run) and not run.outcome.done():
            run.request_stop(timeout)
            if current_run.get() is not run:
                await _ended(run)

    async def wait(self) -> None:
        """Return when the run ends, by `stop` or `stop_at`. Raises what `stop` would."""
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
        """Run for the length of an `async with` block, such as a web service's lifespan."""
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
        """Block until the run ends. SIGTERM or Ctrl-C stops it cleanly, and a second one hurries that."""
        run_until_signal(lambda: self._begin(partition_manager, error_handler, stop_timeout))

    def start_in_thread(
        self,
        partition_manager: PartitionManager | None = None,
        error_handler: ErrorHandler | None = None,
        stop_timeout: Duration = DEFAULT_STOP_TIMEOUT,
    ) -> ProcessorThread:
        """Run on a thread of its own, for programs without asyncio. Returns once running."""
        return ProcessorThread(lambda: self._begin(partition_manager, error_handler, stop_timeout))

    def status(self) -> ProcessorStatus:
        """A snapshot of this worker. It does no I/O, and any thread may call it."""
        return self._run.status() if self._run else ProcessorStatus(alive=False, healthy=False, partitions={})

    def pause(self, partition_id: str | int) -> None:
        """Hand this partition no more events, whenever this processor owns it. Any thread may call this.

        The call in hand finishes. The lease is kept, and marks are still written.
        """
        self._paused.add(number := partition_number(partition_id))
        if self._run:
            self._run.apply_pause(number)

    def resume(self, partition_id: str | int) -> None:
        """Undo `pause`."""
        self._paused.discard(number := partition_number(partition_id))
        if self._run:
            self._run.apply_pause(number)

    def _begin(
        self, manager: PartitionManager | None, error_handler: ErrorHandler | None, stop_timeout: Duration
    ) -> Run:
        if manager is None:
            manager = self._default_manager
        if manager is not None and not isinstance(manager, PartitionManager):
            raise ConfigurationError(
                f"partition_manager must be a PartitionManager, not {type(manager).__name__}: use "
                "FilePartitionManager(directory), and pass an error handler as error_handler="
            )
        if error_handler is not None and not callable(error_handler):
            raise ConfigurationError("error_handler must be a function that takes (error, context)")
        if manager is None and self._settings.auto_checkpoint:
            raise ConfigurationError(
                "auto_checkpoint has nowhere to store checkpoints: pass a partition manager"
            )
        if self._run and not self._run.outcome.done():
            raise ConfigurationError("this processor is already running; await stop() first, or make another")
        timeout = seconds("stop_timeout", stop_timeout, allow_zero=True)
        self._run = Run(self._settings, manager, error_handler, timeout, self._paused)
        return self._run


async def _started(run: Run) -> None:
    try:
        await run.started.wait()
    except asyncio.CancelledError:
        run.request_stop()
        await asyncio.wait([run.main])
        raise
    if run.ending:
        await _ended(run)


async def _ended(run: Run) -> None:
    """Also works from another loop than the run's. Being cancelled leaves the run alone."""
    await asyncio.wrap_future(run.outcome)
