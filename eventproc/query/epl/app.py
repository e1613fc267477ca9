"""QueryApp: a worker that runs one query over a log."""

import asyncio
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Unpack, final

from eventproc.coordination.memory import InMemoryPartitionManager
from eventproc.coordination.store import PartitionManager
from eventproc.core.worker.error_reporting import ErrorHandler
from eventproc.model.checks import nearest, whole_number
from eventproc.model.endpoints import check_topic
from eventproc.model.errors import ConfigurationError
from eventproc.model.logger import Logger
from eventproc.model.timing import Duration, seconds
from eventproc.query.catalog.catalog import Catalog
from eventproc.query.catalog.fields import declared_fields
from eventproc.query.catalog.targets import check_target
from eventproc.query.common.budget import MAX_STATE_BYTES
from eventproc.query.common.errors import QueryLimitError, located
from eventproc.query.common.status import EVENTS_IN, ROWS_OUT
from eventproc.query.epl.analyser import analyse
from eventproc.query.epl.explain import explain
from eventproc.query.epl.machine.machine import Machine
from eventproc.query.epl.resolver import BUILT_IN
from eventproc.query.epl.running import DEFAULT_STATE
from eventproc.query.epl.runtime.deployment import DELAYED, Deployment
from eventproc.query.epl.runtime.timing import timing_of
from eventproc.query.epl.runtime.topology import topology_of
from eventproc.query.epl.status import QueryAppStatus, QueryCounters
from eventproc.query.epl.user_functions import Registered, checked_functions
from eventproc.streams.app import StreamsApp
from eventproc.streams.planning.ordering import watermark_topic
from eventproc.streams.runtime.run import StreamsRun
from eventproc.streams.runtime.settings import AppOptions
from eventproc.streams.runtime.topics import internal_topics


class QueryAppOptions(AppOptions, total=False):
    """The `**options` of QueryApp."""

    state_dir: str | os.PathLike[str] | None
    """The directory for local state, as for `StreamsApp`."""


@final
class QueryApp(StreamsApp):
    """A worker that runs one EPL query over topics of JSON objects, and writes each row as one.

    It starts and stops as a `StreamsApp` does, and workers with the same `application_id` share the work.

    ```python
    app = QueryApp("SELECT path FROM hits WHERE status >= 500", "local://data/log", "errors", "error-paths")
    app.run(FilePartitionManager("data/store"))
    ```

    Args:
        text: The query.
        connection_string: The log that has the input and output topics.
        application_id: Names the app's checkpoints, state and internal topics.
        output_topic: Where the rows go. It cannot be one of the input topics.
        topics: Maps each target in FROM to its topic. By default a target reads the topic of its own name.
        fields: Maps each target to its declared fields, as `QueryEngine.open_target` takes them.
        functions: Maps names to your own functions and `Aggregate`s. They are called again when state is
            restored, so they must give the same result each time.
        max_state: How many events, groups, values and partial matches each shard may hold.
        max_state_bytes: How many bytes these may take in each shard.
        grace: How far out of order a partition's events may be, and still run in order of time. It is in
            seconds or a timedelta. The default is 2 minutes for a query with `win:time_batch` or an
            `ext_timed` view, and otherwise 0.
        max_delay: How long after its time an event may reach the log. Live, no event waits longer for the
            grace or for a quiet partition. The default is 1 s without a grace. With one, it is the period of
            `win:time_batch`, from 3 s up to the grace, or the whole grace for an `ext_timed` view.
        idle_timeout: Once no partition has had an event for this long, timers follow the wall clock, less
            `max_delay`. With None, only events advance time.
        exactly_once: Only a query that keeps no state can turn this off.
        **options: The other options of `StreamsApp`, except `on_failure`: a query skips and counts the
            events that it cannot use.

    Raises:
        QueryError: The text is wrong, or does not suit the declared fields.
    """

    def __init__(
        self,
        text: str,
        connection_string: str,
        application_id: str,
        output_topic: str,
        *,
        topics: Mapping[str, str] | None = None,
        fields: Mapping[str, Mapping[str, str]] | None = None,
        functions: Mapping[str, Registered] | None = None,
        max_state: int = DEFAULT_STATE,
        max_state_bytes: int = MAX_STATE_BYTES,
        grace: Duration | None = None,
        max_delay: Duration | None = None,
        idle_timeout: Duration | None = 1,
        exactly_once: bool = True,
        **options: Unpack[QueryAppOptions],
    ) -> None:
        with located(text):
            plan = analyse(text, checked_functions({} if functions is None else functions, BUILT_IN))
            Machine(plan, QueryCounters(), 1)  # so that a query which cannot be compiled is rejected here
        named = _by_target("topics", topics, plan.scans)
        declared = _by_target("fields", fields, plan.scans)
        self._deployment = Deployment(
            logger=Logger({"query": application_id}),
            plan=plan,
            text=text,
            topics={check_target(name): check_topic(named.get(name, name)) for name in plan.scans},
            fields={name: declared_fields(each) for name, each in declared.items()},
            max_state=whole_number("max_state", max_state, 1),
            max_state_bytes=whole_number("max_state_bytes", max_state_bytes, 1),
            timing=timing_of(
                plan,
                grace=_ms("grace", grace, allow_zero=True),
                max_delay=_ms("max_delay", max_delay, allow_zero=True),
                idle_timeout=_ms("idle_timeout", idle_timeout),
            ),
        )
        # A dry run on a scratch catalog, because a declaration in the real one is permanent.
        self._deployment.open(Catalog(InMemoryPartitionManager()))
        #: Holds the catalog for a run that has no partition manager.
        self._catalog_manager: PartitionManager | None = None
        if output_topic in self._deployment.topics.values():
            raise ConfigurationError(
                "output_topic is a topic being read, so it would never end; name another"
            )
        if "on_failure" in options:
            raise ConfigurationError(
                "a query has no on_failure: it skips and counts the events that it cannot use"
            )
        topology = topology_of(self._deployment, application_id, output_topic)
        super().__init__(topology, connection_string, application_id, exactly_once=exactly_once, **options)
        self._settings = replace(self._settings, refusal_causes=self._deployment.causes)
        if self._plan.local_stores and not exactly_once:
            raise ConfigurationError(
                "this query keeps state, which a crash would spoil without exactly_once; leave that "
                "setting out"
            )

    def __repr__(self) -> str:
        return f"<QueryApp {self._settings.consumer_group!r}>"

    def explain(self) -> str:
        """Describe what the query reads and keeps, and whether it spreads over the workers or runs on one."""
        return explain(self._deployment.plan)

    def status(self) -> QueryAppStatus:
        """Return a `StreamsApp`'s status, with the query's counters.

        For this run it adds `events_in`, `rows_out` and `causes` (what was wrong the first time, for each
        key of `skipped` and each warning). `delayed` counts the events that came after the query's time had
        passed theirs, and like `skipped` it outlasts a restart.
        """
        counted = self._run.context.counted if self._run else Counter()
        kept = self._run.counts() if self._run else []
        return QueryAppStatus(
            **vars(super().status()),
            events_in=counted[EVENTS_IN],
            rows_out=counted[ROWS_OUT],
            delayed=sum(count for name, reason, count in kept if (name, reason) == (DELAYED, None)),
            causes=dict(self._deployment.causes),
        )

    def _new_run(
        self, manager: PartitionManager | None, error_handler: ErrorHandler | None, stop_timeout: float
    ) -> StreamsRun:
        is_job = bool(manager and self._settings.stop_at)
        self._deployment.timing = replace(self._deployment.timing, is_job=is_job)
        settings = self._settings if manager else replace(self._settings, exactly_once=False)
        plan = self._plan_for(settings, manager)
        catalog = manager or self._catalog_manager
        return _QueryRun(self._deployment, catalog, settings, plan, manager, error_handler, stop_timeout)


class _QueryRun(StreamsRun):
    def __init__(self, deployment: Deployment, catalog: PartitionManager | None, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._deployment = deployment
        self._catalog = Catalog(catalog or InMemoryPartitionManager())
        if self.context.plan.local_stores:
            self._without_transactions = "A query that keeps state cannot run without them"

    async def _open(self) -> None:
        run = self.context
        manifest = (await run.records.manifest())[0] if run.records else None
        layouts = {topic: layout for topic, (_, layout) in internal_topics(run.plan).items()}
        stored = {topic: known.layout for topic, known in manifest.topics.items()} if manifest else {}
        stored.pop(watermark_topic(run.plan.application_id), None)
        if manifest and layouts != stored:
            raise ConfigurationError(
                f"the application {run.settings.consumer_group!r} holds the state of another query, or "
                "of a newer release. Run this one under a new application id, or call `await "
                "app.delete(manager)` first"
            )
        await run.topics.refresh()  # so that a mistyped topic does not get into the catalog
        pins = run.records.keys.root if run.records else None
        await run.thread.run(self._deployment.open, self._catalog, pins)
        await super()._open()
        if run.plan.transient:
            self._spawn(self._end_at_a_limit())

    async def _end_at_a_limit(self) -> None:
        """A transient run has no state to keep for a restart with a higher limit, so it ends."""
        while True:
            await asyncio.sleep(0.1)
            for task in self.status().tasks.values():
                if isinstance(task.error, QueryLimitError):
                    raise task.error


def _ms(setting: str, duration: Duration | None, allow_zero: bool = False) -> int | None:
    return None if duration is None else round(seconds(setting, duration, allow_zero=allow_zero) * 1000)


def _by_target(setting: str, given: object, targets: Mapping[str, object]) -> Mapping[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise ConfigurationError(f"{setting} must be a mapping, with the query's targets as its keys")
    for name in given.keys() - targets.keys():
        raise ConfigurationError(
            f"{setting} names {name!r}, which is not a target of the query; {nearest(str(name), targets)}"
        )
    return given
