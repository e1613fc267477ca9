"""StreamsApp: a worker that runs a topology."""

import os
from typing import Any, Unpack

from eventproc.coordination.store import PartitionManager
from eventproc.core.worker.error_reporting import ErrorHandler
from eventproc.core.worker.service import Service, check_manager
from eventproc.model.connection import PartitionerChoice
from eventproc.model.errors import ConfigurationError
from eventproc.model.keys import CANONICAL
from eventproc.streams.planning.ordering import watermark_topic
from eventproc.streams.planning.plan import Plan
from eventproc.streams.runtime.cleanup import delete_app, delete_unused
from eventproc.streams.runtime.run import StreamsRun
from eventproc.streams.runtime.settings import StreamsOptions, StreamsSettings, streams_settings
from eventproc.streams.runtime.status import StreamsStatus
from eventproc.streams.runtime.topics import internal_topics
from eventproc.streams.state.views import CommittedStores
from eventproc.streams.topology import Topology, nodes_of


class StreamsApp(Service[StreamsRun]):
    """A worker that runs a topology. It starts and stops as an `EventProcessor` does.

    Without a partition manager the run is transient: this process reads every partition, keeps its state in
    memory, and uses no leases or internal topics.

    Args:
        connection_string: The log. The topology names the topics.
        application_id: Up to 100 letters, digits and `._-`. Workers with the same id share the work.
        exactly_once: Commit output, state and input positions in one transaction. By default, a topology does
            so if it has state or a repartition, or reads a topic that it writes.
        state_dir: Where to keep the local copy of the state. By default it is in memory.
    """

    _settings: StreamsSettings

    def __init__(
        self,
        topology: Topology,
        connection_string: str,
        application_id: str,
        *,
        exactly_once: bool | None = None,
        state_dir: str | os.PathLike[str] | None = None,
        **options: Unpack[StreamsOptions],
    ) -> None:
        self._plan = Plan(nodes_of(topology), str(application_id))
        given = {**options, "exactly_once": exactly_once, "state_dir": state_dir}
        self._settings = streams_settings(self._plan, connection_string, application_id, given)
        user_topics = {*self._plan.sources, *self._plan.sinks, *self._plan.globals.values()}
        if both := user_topics & {*internal_topics(self._plan), watermark_topic(str(application_id))}:
            raise ConfigurationError(f"{min(both)!r} is one of this app's internal topics; use another name")

    def __repr__(self) -> str:
        return f"<StreamsApp {self._settings.consumer_group!r}>"

    def status(self) -> StreamsStatus:
        """Return this worker's health, and the state of its tasks. No I/O; any thread may call it."""
        if self._run is None:
            return StreamsStatus(alive=False, healthy=False, tasks={}, skipped={})
        return self._run.status()

    def store(self, name: str) -> Any:
        """Return a read-only view of the state that this worker's tasks have committed, for any thread.

        It has `items()`, and `get(key)` or, for windows, `fetch(key, start, end)`. Reading a key raises
        `StateUnavailableError` while its partition is on another worker or is being restored. The error
        names that worker, with its `advertised_address`.
        """
        spec = self._plan.store_named(name)
        assert spec.view is not None

        def partitioner() -> PartitionerChoice | None:
            placement = self._run and self._run.context.placement
            return placement.of_store(spec) if placement else self._settings.connection.partitioner

        return spec.view(
            CommittedStores(
                name,
                spec.partitioned_by,
                lambda: self._run.tables(spec) if self._run else (1, {}),
                partitioner,
                lambda: self._run.context.topics.keys if self._run else CANONICAL,
                lambda task: self._run.owner_of(task) if self._run and not spec.global_topic else None,
            )
        )

    async def delete(self, partition_manager: PartitionManager) -> None:
        """Delete the app's internal topics, positions, records and local state. Stop its workers first."""
        check_manager(partition_manager)
        await delete_app(self._settings, self._plan, partition_manager)

    async def delete_unused(
        self, partition_manager: PartitionManager, *, discard_unread: bool = False
    ) -> None:
        """Delete the internal topics of steps that this topology no longer has. Stop all its workers first.

        Raises `ConfigurationError` if one still holds unprocessed records, unless `discard_unread` is set.
        """
        check_manager(partition_manager)
        await delete_unused(self._settings, self._plan, partition_manager, discard_unread=discard_unread)

    def _new_run(
        self, manager: PartitionManager | None, error_handler: ErrorHandler | None, stop_timeout: float
    ) -> StreamsRun:
        plan = self._plan_for(self._settings, manager)
        return StreamsRun(self._settings, plan, manager, error_handler, stop_timeout)

    def _plan_for(self, settings: StreamsSettings, manager: PartitionManager | None) -> Plan:
        if manager is None:
            if settings.exactly_once or settings.state_dir:
                raise ConfigurationError(
                    "without a partition manager the run is transient, and stores nothing: pass one, as in "
                    "run(FilePartitionManager('checkpoints')), or leave out exactly_once and state_dir"
                )
            return Plan(self._plan.nodes, settings.consumer_group, transient=True)
        return self._plan
