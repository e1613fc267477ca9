"""Runs the persistent queries. Every server runs each, as one worker of an exactly-once app."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Literal

import msgspec

from eventproc.coordination.groups import GroupReader
from eventproc.coordination.store import PartitionManager
from eventproc.core.worker.host import WorkerHost
from eventproc.core.worker.partition_context import PartitionContext
from eventproc.core.worker.service import run_of, run_on
from eventproc.logs.buffers import wait_for_event
from eventproc.model.errors import ConfigurationError, EventProcError, OwnershipLostError, summary
from eventproc.model.positions import EventPosition
from eventproc.model.timing import clock, doubling_pause
from eventproc.query import QueryApp
from eventproc.query.catalog.relations import Relation
from eventproc.query.common.errors import located
from eventproc.query.common.status import EVENTS_IN, ROWS_OUT
from eventproc.query.epl.runtime.topology import OrderedOutput
from eventproc.query.sql import syntax
from eventproc.query.sql.analyser import analyse
from eventproc.query.sql.parser import parse
from eventproc.query.sql.plan import SelectPlan
from eventproc.query.sql.sinks import into_topic
from eventproc.query.sql.steps import Causes
from eventproc.server.engine.backend import Backend
from eventproc.server.engine.command_log import CatalogState, CommandLog, StoredQuery
from eventproc.server.engine.query_host import hosting
from eventproc.streams import StreamsApp
from eventproc.streams.errors import START_AGAIN, PlacementError
from eventproc.streams.planning.describe import as_text
from eventproc.streams.runtime.run import StreamsRun
from eventproc.streams.runtime.settings import GROUP_TOPIC
from eventproc.streams.topology import Topology, nodes_of

_POLL_INTERVAL, _MAX_BACKOFF, _STOP_TIMEOUT = 0.5, 5.0, 10.0
#: In seconds, how long a script's queries wait for its next command, since the script may have failed.
_SCRIPT_TIMEOUT = 5.0


class Skipped(msgspec.Struct, frozen=True):
    subject: str
    reason: str
    count: int
    cause: str | None = None


class QueryReport(msgspec.Struct, frozen=True, kw_only=True):
    """One server's status for a query. Only `skipped` and `delayed` go on from earlier runs."""

    state: Literal["RUNNING", "PAUSED", "ERROR", "UNRESPONSIVE"] = "RUNNING"
    error: str | None = None
    tasks: int = 0
    lag: int = 0
    events_in: int = 0
    rows_out: int = 0
    #: As in an EPL app's status.
    delayed: int = 0
    events_per_second: float = 0.0
    rows_per_second: float = 0.0
    skipped: list[Skipped] = []
    #: The queries that its records have to wait for, each as an id and the partition that is behind.
    waiting_for: list[tuple[str, int]] = []


class ClusterReport(dict[str, QueryReport]):
    """Each server's report on one query, by server id."""

    @property
    def state(self) -> str:
        states = {each.state for each in self.values()}
        return "PAUSED" if "PAUSED" in states else "ERROR" if "ERROR" in states else "RUNNING"

    @property
    def errors(self) -> list[str]:
        return [each.error for each in self.values() if each.error]

    @property
    def first_error(self) -> str | None:
        return next(iter(self.errors), None)

    @property
    def waiting_for(self) -> list[tuple[str, int]]:
        return sorted({slower for each in self.values() for slower in each.waiting_for})

    def total(self, field: str) -> Any:
        return sum(getattr(each, field) for each in self.values())


def app_options(backend: Backend) -> dict[str, Any]:
    settings, lease = backend.settings, backend.settings.lease_duration
    return {
        **settings.options,
        "exactly_once": True,
        "state_dir": settings.state_dir,
        "load_balancing": {"interval": lease / 4, "lease_duration": lease},
        "checkpoint_interval": min(2.0, lease / 4),
    }


async def wait_until_stopped(backend: Backend, query: StoredQuery) -> None:
    """A worker that joins after this has returned finds the query terminated, and does no work."""
    reader = GroupReader(backend.settings.manager, GROUP_TOPIC, query.application_id)
    while any(it.state != "dead" for it in (await backend.blocking(reader.read)).members.values()):
        await asyncio.sleep(0.1)


def build_app(backend: Backend, query: StoredQuery, causes: Causes) -> StreamsApp:
    """Compile the query into an app. Blocks."""

    def start(context: PartitionContext) -> EventPosition:
        offsets, number = query.starts.get(context.topic, []), int(context.partition_id)
        if number < len(offsets):
            return EventPosition.from_offset(offsets[number])
        return EventPosition.earliest()

    options, log = app_options(backend), backend.settings.log
    options["initial_position"] = start
    state = backend.commands.state
    if query.dialect == "SQL":
        return StreamsApp(_sql_topology(backend, state, query, causes), log, query.application_id, **options)
    options |= {"max_delay": query.max_delay, "max_state_bytes": backend.settings.max_state_bytes}
    upstream = state.upstream(query.reads.values())
    writers = (
        _sql_topology(backend, state, each, {}) for each in state.sql_queries if each.topic in upstream
    )
    if any(node.holds_back for topology in writers for node in nodes_of(topology)):
        options["idle_timeout"] = None  # rows of the past may still come, so the clock must close no batch
    output: Any = OrderedOutput(query.topic, upstream)
    return QueryApp(query.text, log, query.application_id, output, topics=query.reads, **options)


def _sql_topology(backend: Backend, state: CatalogState, query: StoredQuery, causes: Causes) -> Topology:
    with located(query.text):
        return into_topic(*select_plan(backend, state, query), causes)


def select_plan(backend: Backend, state: CatalogState, query: StoredQuery) -> tuple[SelectPlan, Relation]:
    """Return a SQL query's plan, and its sink. Blocks."""
    find = backend.finder(state.as_seen_by(query))
    with located(query.text):
        statement = parse(query.text)
        assert isinstance(statement, syntax.Create | syntax.InsertSelect) and statement.select
        plan = analyse(statement.select, find, query.version)
        if query.version == 1:
            plan.set_final_grace(0)
        plan.set_upstream(state.upstream(plan.topics))
        plan.start_streams_at(query.starts)
        plan.inputs[0].may_have_grown = bool(query.revision)
        return plan, find(statement.name)


def _for_a_query(error: Exception) -> Exception:
    """An app's advice is of no use to someone who has written a query."""
    if isinstance(error, PlacementError):
        anew = "To start again from nothing, DROP the query's result with DELETE TOPIC, and CREATE it again"
        return ConfigurationError(str(error).replace(START_AGAIN, anew))
    if isinstance(error, EventProcError) and error.setting == "exactly_once":
        return ConfigurationError(f"persistent queries need the broker's transactions, but {error.__cause__}")
    return error


class _TerminationGuard(PartitionManager):
    """Keeps a server that has not yet seen a TERMINATE from running the query again from the start.

    Nor may it run the query unaware of a new writer upstream. An app reads its manifest before it creates
    topics and before each task, so that read is made to fail.
    """

    def __init__(self, manager: PartitionManager, commands: CommandLog, query: StoredQuery) -> None:
        self._manager, self._commands, self._query = manager, commands, query
        self._upstream = commands.state.upstream(query.reads.values())

    def objection(self, state: CatalogState) -> str | None:
        """Why the query must not go on as it was started."""
        if self._query.id not in state.queries:
            return f"the query {self._query.id} has been terminated"
        if self._query.id in state.paused:
            return f"the query {self._query.id} has been paused"
        if state.queries[self._query.id].revision != self._query.revision:
            return f"the query {self._query.id} has been replaced"
        if state.upstream(self._query.reads.values()) != self._upstream:
            return f"the queries that lead to {self._query.id} have changed, so it is started again"
        return None

    def read(self, key: str) -> tuple[bytes, str] | None:
        found = self._manager.read(key)
        if key.endswith("/manifest") and (objection := self.objection(self._commands.catch_up())):
            raise ConfigurationError(objection)
        return found

    def list(self, prefix: str) -> dict[str, str]:
        return self._manager.list(prefix)

    def write(self, key: str, data: bytes, version: str | None) -> str | None:
        return self._manager.write(key, data, version)

    def delete(self, key: str) -> None:
        self._manager.delete(key)


class _QueryRunner:
    """Runs one query's app, and restarts it after a failure."""

    def __init__(
        self,
        backend: Backend,
        host: WorkerHost,
        query: StoredQuery,
        wait_for_readers: Callable[[StoredQuery], Awaitable[None]],
    ) -> None:
        self._host = host
        self._backend, self._query, self._wait_for_readers = backend, query, wait_for_readers
        self._guard = _TerminationGuard(backend.settings.manager, backend.commands, query)
        self._checked = backend.commands.state, False
        self.app: StreamsApp | None = None
        self._error: Exception | None = None
        self._causes: Causes = {}
        self.stopping = False
        #: What would have shown any work, until when to trust that, and the report.
        self._idle: tuple[object, float, QueryReport] | None = None
        self._sample, self._rates = (clock(), 0, 0), (0.0, 0.0)
        self.task = asyncio.create_task(self._keep_running(), name="eventproc-query")

    @property
    def is_outdated(self) -> bool:
        if (state := self._backend.commands.state) is not self._checked[0]:
            self._checked = state, self._guard.objection(state) is not None
        return self._checked[1]

    def stop(self) -> None:
        if not self.stopping:
            self.stopping = True
            self.task.cancel()

    def recent_report(self) -> QueryReport:
        """For heartbeats. While the query is idle, its last report is good for a lease."""
        if self._error or not (self.app and isinstance(run := run_of(self.app), StreamsRun)):
            return self.report()
        ends = {reader: reader.end for reader in run.context.log.readers}
        signs = ends, run.context.counted.total(), run.context.reporter.counts.total()
        if self._idle and self._idle[0] == signs and clock() < self._idle[1]:
            return self._idle[2]
        report = self.report()
        moving = report.lag or report.events_per_second or report.rows_per_second or report.waiting_for
        until = clock() + self._backend.settings.lease_duration
        self._idle = None if moving or report.error else (signs, until, report)
        return report

    def report(self) -> QueryReport:
        if self.is_outdated:
            return QueryReport()
        if self._error:
            return QueryReport(state="ERROR", error=summary(self._error))
        if not (self.app and isinstance(run := run_of(self.app), StreamsRun)):
            return QueryReport()
        status, counted = self.app.status(), run.context.counted
        errors = [*status.errors, *(each.error for each in status.tasks.values() if each.error)]
        errors = [each for each in errors if not isinstance(each, OwnershipLostError)]  # it is just joining
        causes = getattr(status, "causes", self._causes)  # an EPL app keeps its own
        now = clock(), counted[EVENTS_IN], counted[ROWS_OUT]
        if (span := now[0] - self._sample[0]) >= 1:
            events, rows = (max(0, now[n] - self._sample[n]) / span for n in (1, 2))
            self._sample, self._rates = now, (events, rows)
        slower = {each for task in status.tasks.values() for each in task.waiting_for}
        others = (
            {it.application_id: it.id for it in self._backend.commands.state.sql_queries} if slower else {}
        )
        others.pop(self._query.application_id, None)
        return QueryReport(
            waiting_for=sorted((others[app], int(number)) for app, number in slower if app in others),
            state="ERROR" if errors else "RUNNING",
            error=summary(errors[0]) if errors else None,
            tasks=len(status.tasks),
            lag=sum(each.lag or 0 for each in status.tasks.values()),
            events_in=now[1],
            rows_out=now[2],
            delayed=getattr(status, "delayed", 0),
            events_per_second=self._rates[0],
            rows_per_second=self._rates[1],
            skipped=[Skipped(*what, count, causes.get(what)) for what, count in status.skipped.items()],
        )

    async def _keep_running(self) -> None:
        backend, query, failures = self._backend, self._query, 0
        while not self.stopping:
            try:
                await self._wait_for_readers(query)
                share = backend.turns.share(is_brief=False)  # after a restart, all are planned at once
                self.app = await backend.compute(build_app, backend, query, self._causes, share=share)
                run_on(self.app, self._host)
                async with self.app.running(self._guard, stop_timeout=_STOP_TIMEOUT):
                    self._error, failures = None, 0
                    await self.app.wait()
            except Exception as raised:
                error = _for_a_query(raised)
                if str(error) != str(self._error) and not self.is_outdated:
                    backend.logger.error("a query cannot run", query=query.id, error=summary(error))
                self._error, failures = error, failures + 1
            if not self.stopping:
                await asyncio.sleep(doubling_pause(0.5, max(1, failures), _MAX_BACKOFF))


class PersistentQueries:
    def __init__(self, backend: Backend, peers_have_applied: Callable[[int], bool]) -> None:
        """`peers_have_applied` blocks, and tells whether the other servers' `applied` is past a command."""
        #: The queries that run here know of all the writers that this many commands have started.
        self.applied = 0
        #: Set when `applied` rises.
        self.advanced = asyncio.Event()
        self._peers_have_applied = peers_have_applied
        #: The number of commands, and when that was first seen.
        self._seen = 0, clock()
        #: Why the command log cannot be read just now.
        self.catalog_error: Exception | None = None
        self._backend = backend
        self._runners: dict[str, _QueryRunner] = {}
        self._changed = asyncio.Event()

    def wake(self) -> None:
        self._changed.set()

    async def wait_for_readers(self, query: StoredQuery) -> None:
        """Wait until all that read the query's topic, on every server, merge by the query's watermarks."""
        if query.revision:  # nor may its former text still run, and read the rows that it repartitions
            await self.wait_until_applied(query.revision)
        elif self._backend.commands.state.may_have_older_readers(query):
            await self.wait_until_applied(query.number)

    async def wait_until_applied(self, command: int) -> None:
        """Wait until every server has stopped the queries that the command outdates."""
        while self.applied <= command:
            await asyncio.sleep(0.02)
        while not await self._backend.blocking(self._peers_have_applied, command):
            await asyncio.sleep(0.1)

    def topology(self, query: StoredQuery) -> str:
        """Describe the query's steps. Blocks, unless the query is running here."""
        running = runner.app if (runner := self._runners.get(query.id)) else None
        return as_text((running or build_app(self._backend, query, {}))._plan)  # noqa: SLF001

    def reports(self, *, for_heartbeat: bool = False) -> dict[str, QueryReport]:
        runners, queries = self._runners, self._backend.commands.state.queries
        report = _QueryRunner.recent_report if for_heartbeat else _QueryRunner.report
        return {name: report(runners[name]) if name in runners else QueryReport() for name in queries}

    async def run(self) -> None:
        async with hosting(self._backend, app_options(self._backend)["load_balancing"]["interval"]) as host:
            await self._run_on(host)

    async def _run_on(self, host: WorkerHost) -> None:
        try:
            while True:
                try:
                    await self._backend.state()
                    self.catalog_error = None
                except EventProcError as error:
                    if self.catalog_error is None:
                        self._backend.logger.error("cannot read the catalog", error=summary(error))
                    self.catalog_error = error
                self._reconcile(host)
                await wait_for_event(self._changed, _POLL_INTERVAL)
        finally:
            for runner in self._runners.values():
                runner.stop()
            with suppress(ValueError):  # there are none
                await asyncio.wait([each.task for each in self._runners.values()])

    def _reconcile(self, host: WorkerHost) -> None:
        state, runners = self._backend.commands.state, self._runners
        for name, runner in list(runners.items()):
            if runner.is_outdated:
                runner.stop()
            if runner.stopping and runner.task.done():
                del runners[name]
        if state.next > self.applied and not any(each.stopping for each in runners.values()):
            self.applied = state.next
            self.advanced.set()
        if state.next != self._seen[0]:
            self._seen = state.next, clock()
        in_script = clock() < self._seen[1] + _SCRIPT_TIMEOUT
        for name in state.queries.keys() - runners.keys() - state.paused:
            query = state.queries[name]
            if not (in_script and query.dialect == "SQL" and query.number > state.settled):
                runners[name] = _QueryRunner(self._backend, host, query, self.wait_for_readers)
                runners[name].task.add_done_callback(lambda _: self.wake())
