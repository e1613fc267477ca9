"""EventProcessor: a worker that feeds partitions to handlers."""

from collections.abc import Callable, Mapping
from typing import Any, Unpack

from eventproc.coordination.records import TaskId
from eventproc.coordination.store import PartitionManager
from eventproc.core.processor.retry_names import task_named
from eventproc.core.processor.run import ProcessorRun
from eventproc.core.processor.settings import Factory, ProcessorOptions, ProcessorSettings, processor_settings
from eventproc.core.processor.status import ProcessorStatus
from eventproc.core.processor.subscription import TopicChoice
from eventproc.core.worker.error_reporting import ErrorHandler
from eventproc.core.worker.service import Service, check_manager
from eventproc.model.endpoints import Endpoint
from eventproc.model.errors import ConfigurationError


class BaseClient:
    """The part of an EventHubClient that a processor made from it inherits."""

    _endpoint: Endpoint
    _topic: str
    _options: Mapping[str, object]


class EventProcessor(Service[ProcessorRun]):
    """A worker that claims its share of its topics' partitions, and feeds each to a `PartitionProcessor`.

    ```python
    EventProcessor("kafka://localhost:9092/orders", "billing", Billing).run(manager)
    ```

    Args:
        connection_string_or_client: An `EventHubClient` supplies its log, its topic and its options.
        group: Workers with the same topic, group and store share the partitions and the checkpoints.
        factory: Your `PartitionProcessor` subclass, or a function from a `PartitionContext` to an instance.
        topic: A name, a list of names, or a compiled regular expression that whole names must match.
            Needed unless the connection string or the client names one.
        **options: Named like the methods of `EventProcessorBuilder`. One with several arguments takes a dict.
    """

    _settings: ProcessorSettings
    #: The arguments of `processor_settings`, from which a harness makes its own.
    _given: tuple[Any, Any, Any, Any, Mapping[str, Any]]
    #: Opens the store that `from_env` found, for a start that names none.
    _open_store: Callable[[], PartitionManager] | None = None

    def __init__(
        self,
        connection_string_or_client: str | BaseClient,
        group: str,
        factory: Factory,
        topic: TopicChoice | None = None,
        **options: Unpack[ProcessorOptions],
    ) -> None:
        if isinstance(client := connection_string_or_client, BaseClient):
            topic = client._topic if topic is None else topic  # noqa: SLF001
            endpoint, merged = client._endpoint, {**client._options, **options}  # noqa: SLF001
            self._given = endpoint, topic, group, factory, merged
        else:
            self._given = connection_string_or_client, topic, group, factory, options
        self._settings = processor_settings(*self._given)
        self._default_manager: PartitionManager | None = None
        self._paused: set[TaskId] = set()

    def __repr__(self) -> str:
        settings = self._settings
        return f"<EventProcessor topic={settings.connection.topic!r} group={settings.consumer_group!r}>"

    def status(self) -> ProcessorStatus:
        """Return this worker's health, and the state of its partitions. No I/O; any thread may call it."""
        return self._run.status() if self._run else ProcessorStatus(alive=False, healthy=False, partitions={})

    def pause(self, partition_id: str | int, *, topic: str | None = None) -> None:
        """Stop delivering a partition's events after the current call. No I/O; any thread may call it.

        The lease is kept and marks are still stored. The pause holds whenever this processor owns it.
        With several topics, give `topic` too, or a key of `status().partitions`, such as "orders/0".
        """
        self._paused.add(task := self._task(partition_id, topic))
        if self._run:
            self._run.apply_pause(task)

    def resume(self, partition_id: str | int, *, topic: str | None = None) -> None:
        """Deliver a paused partition's events again. No I/O; any thread may call it."""
        self._paused.discard(task := self._task(partition_id, topic))
        if self._run:
            self._run.apply_pause(task)

    def _task(self, partition_id: object, topic: object) -> TaskId:
        return task_named(self._settings.subscription, self._settings.consumer_group, partition_id, topic)

    def _new_run(
        self, manager: PartitionManager | None, error_handler: ErrorHandler | None, stop_timeout: float
    ) -> ProcessorRun:
        if manager is None and (manager := self._default_manager) is not None:
            check_manager(manager)
        if manager is None and self._open_store:
            manager = self._open_store()
        for option in "auto_checkpoint", "exactly_once":
            if manager is None and getattr(self._settings, option):
                raise ConfigurationError(
                    f"{option} has nowhere to store checkpoints: pass a partition manager"
                )
        if manager is None and self._settings.on_failure.delays_ms:
            raise ConfigurationError(
                "then='defer' has nowhere to store which retries are done: pass a partition manager"
            )
        return ProcessorRun(self._settings, manager, error_handler, stop_timeout, self._paused)
