"""Runs a push or a pull query for one client. It reads more only once the client has taken the last rows."""

import asyncio
import math
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Any

from eventproc.coordination.records import Checkpoint
from eventproc.core.worker.failure_policy import caused_by
from eventproc.logs.buffers import wait_for_event
from eventproc.logs.writer import TopicPartition
from eventproc.model.errors import (
    LogError,
    RegistryError,
    SchemaPendingError,
    TopicNotFoundError,
    UnknownSchemaError,
    summary,
)
from eventproc.model.registry.fetches import FAILURE_KEPT
from eventproc.model.timing import clock, wall_ms
from eventproc.query.common.errors import QueryLimitError
from eventproc.query.sql.plan import SelectPlan
from eventproc.query.sql.sinks import into_list
from eventproc.server.engine.backend import Backend
from eventproc.server.engine.command_log import CatalogState
from eventproc.server.engine.open_queries import OpenQuery
from eventproc.server.engine.schema_waits import impatiently
from eventproc.server.engine.turns import Share
from eventproc.streams.engine.engine import Engine
from eventproc.streams.engine.watermarks import Handled
from eventproc.streams.planning.ordering import Ordering
from eventproc.streams.planning.plan import Plan
from eventproc.streams.runtime.schema_waits import fetch_failure
from eventproc.streams.runtime.task_inputs import TaskInputs
from eventproc.streams.runtime.watermarks import Watermarks
from eventproc.streams.state.file import StateFile
from eventproc.streams.state.store import Store
from eventproc.streams.topology import nodes_of

Batches = AsyncGenerator[list[Any], None]

#: In seconds: how long one query may hold its turn, and how often it checks for new partitions.
_TIME_SLICE, _PARTITION_CHECK_INTERVAL = 0.02, 5.0
#: In seconds, how often a query that merges other queries' output checks whether one has been terminated.
_WRITER_CHECK_INTERVAL = 0.5
#: One entry of a push query's state, such as a group's aggregates.
MAX_ENTRY_BYTES = 16 << 20


class Pipeline:
    """A query's steps, with their state in a temporary file."""

    # With `until`, this is the time slice that the engine is given.
    now = staticmethod(clock)

    def __init__(self, backend: Backend, select: SelectPlan, share: Share, *, deletions: bool) -> None:
        self.until, self.share = 0.0, share
        #: Applied to each slice's rows in the same turn, so that they never wait in memory for another.
        self.finish: Callable[[list[Any]], list[Any]] = list
        self._backend, self._select, self._deletions = backend, select, deletions
        self._rows: list[Any] = []
        #: Why the next record could not be decoded in the last slice. It is still in its input.
        self._lacks_schema: RegistryError | None = None
        self._file: StateFile | None = None
        self._stores: dict[Any, Store] = {}
        self.compile()

    def compile(self) -> None:
        """Blocks. Call it again, and then `assign`, if the query's upstream changes. Its state is kept."""
        stores = {self._plan.store_names[spec]: store for spec, store in self._stores.items()}
        topology = into_list(self._select, self._rows, {}, deletions=self._deletions)
        self._plan: Plan = Plan(nodes_of(topology), None, transient=True)
        self.ordering = Ordering(self._plan)
        if stores:
            self._stores = {spec: stores[name] for spec, name in self._plan.store_names.items()}

    async def assign(self, partitions: Mapping[str, list[int]]) -> None:
        """Set the partitions to read, by topic. Call it again if partitions are added."""
        await self.share.run(self._assign, partitions)

    @property
    def ready(self) -> bool:
        return self.engine.ready or self.engine.context.behind

    async def process(self) -> list[Any]:
        """Process the input for one time slice, and return the new rows."""
        lacking, self._lacks_schema = self._lacks_schema, None
        pending = caused_by(lacking, SchemaPendingError) if lacking else None
        if error := await fetch_failure(pending) if pending else lacking:
            raise error
        return await self.share.run(impatiently, self._process)

    async def close(self) -> None:
        await self.share.run(self._close)

    def _assign(self, partitions: Mapping[str, list[int]]) -> None:
        budget = self._backend.budget
        if self._plan.local_stores and not self._file:
            self._file = file = StateFile(spills=True)
            for spec, name in self._plan.store_names.items():
                self._stores[spec] = Store(file.table(name), budget)
            budget.stores += len(self._stores)
        self.engine = Engine(self._plan, 0, partitions, self._stores, wall_ms, {}, self.ordering)

    def _process(self) -> list[Any]:
        engine, self.until = self.engine, clock() + _TIME_SLICE
        if failure := (engine.has_ticks and engine.tick(self)) or engine.run(self):
            if not (failure.undecodable and isinstance(failure.error, RegistryError)):
                raise failure.error
            self._lacks_schema = failure.error
        for spec, changes in engine.seal().changes.items():
            if max(map(len, filter(None, changes.values())), default=0) > MAX_ENTRY_BYTES:
                raise QueryLimitError(
                    f"a group or row of the query has grown past {MAX_ENTRY_BYTES >> 20} MiB; collect fewer "
                    "values, or add a WINDOW"
                )
            self._stores[spec].committed({})
        if self._file and self._file.size > (limit := self._backend.settings.max_state_bytes):
            raise QueryLimitError(
                f"the query's state has grown past {limit:,} bytes; narrow its windows, or make it a "
                "persistent query"
            )
        try:
            return self.finish(self._rows) if self._rows else []
        finally:
            self._rows.clear()

    def _close(self) -> None:
        if self._file:
            self._backend.budget.stores -= len(self._stores)
            self._file.close()


class LogQuery:
    """Feeds a pipeline from the log. A `bounded` query stops at the end offsets that it finds in `open`."""

    def __init__(self, backend: Backend, select: SelectPlan, query: OpenQuery) -> None:
        self._backend, self._select, self._query = backend, select, query
        self._starts: dict[TopicPartition, Checkpoint] = {}
        self._stops: dict[TopicPartition, int] | None = None
        self._handled: dict[TopicPartition, list[Handled]] = {}
        #: The catalog in which the writers of its topics were last looked up.
        self._catalog: CatalogState | None = None
        self._following: asyncio.Task[None] | None = None
        #: The last failure of the registry that was logged.
        self._waits_for = ""

    async def open(self, *, latest: bool, bounded: bool) -> None:
        backend, select = self._backend, self._select
        # A table that is joined or grouped is right only with all its rows.
        needs_all = {it.relation.topic for it in select.inputs if it.relation.kind == "TABLE"}
        for topic in {each.relation.topic for each in select.inputs}:
            from_end = latest and not (topic in needs_all and (select.joins or select.grouping))
            identity = (await backend.log.describe(topic)).identity
            starts = await backend.offsets(topic, latest=from_end)
            self._starts |= {(topic, number): Checkpoint(at, identity) for number, at in enumerate(starts)}
            if latest and not from_end:
                select.start_streams_at({topic: await backend.offsets(topic, latest=True)})
            if bounded:
                ends = await backend.offsets(topic, latest=True)
                self._stops = {(topic, number): at for number, at in enumerate(ends)}

    async def batches(self, pipeline: Pipeline) -> Batches:
        query, check_at = self._query, clock() + _PARTITION_CHECK_INTERVAL
        await self._open_readers(pipeline)
        try:
            while not query.ended:
                if self._notice_writers():
                    await pipeline.share.run(pipeline.compile)
                    await self._reopen_readers(pipeline, {})
                    continue
                now = clock()
                for each in self._readers:
                    each.fill(now)
                if await self._readers.confirm_idleness():
                    continue
                if now >= check_at:
                    check_at = now + _PARTITION_CHECK_INTERVAL
                    await self._add_partitions(pipeline)
                elif pipeline.ready:
                    if rows := await self._process(pipeline):
                        yield rows
                elif self._is_finished():
                    return
                else:
                    limit = _WRITER_CHECK_INTERVAL if self._following else math.inf
                    await wait_for_event(query.wake, min(check_at - now, limit))
        finally:
            await self._close_readers()

    async def _process(self, pipeline: Pipeline) -> list[Any]:
        """Only a push query waits for a registry that is away."""
        try:
            return await pipeline.process()
        except RegistryError as error:
            is_final = isinstance(error, UnknownSchemaError) or not self._backend.settings.registry
            if is_final or self._stops is not None:
                raise
            if str(error) != self._waits_for:
                self._waits_for = str(error)
                self._backend.logger.warning(
                    "a query waits for a schema", query=self._query.id, error=summary(error)
                )
            await asyncio.sleep(FAILURE_KEPT)
            return []

    def _notice_writers(self) -> bool:
        """Return whether a query that leads to a push query's topics has been started or terminated."""
        select, catalog = self._select, self._backend.commands.state
        if catalog is self._catalog or self._stops is not None:
            return False
        self._catalog, upstream = catalog, catalog.upstream(select.topics)
        if changed := upstream != select.inputs[0].upstream:
            select.set_upstream(upstream)
        return changed

    def _is_finished(self) -> bool:
        """Raise a reader's error. Only a push query waits for a broker that is unreachable."""
        if self._following and self._following.done():
            self._following.result()
        for each in self._readers:
            if error := each.failure or (self._stops is not None and each.transient_error):
                raise error
        return all(each.position >= each.stop_at for each in self._readers)

    async def _open_readers(self, pipeline: Pipeline) -> None:
        partitions = defaultdict(list)
        for topic, number in sorted(self._starts):
            partitions[topic].append(number)
        await pipeline.assign(partitions)
        watermarks = Watermarks(self._backend.log, pipeline.ordering, "")
        self._readers = TaskInputs(self._backend.log, pipeline.ordering, watermarks, self._query.wake)
        self._readers.open(pipeline.engine, self._starts, self._handled, defaultdict(dict), self._stops)
        if pipeline.ordering.inputs:
            self._following = asyncio.create_task(watermarks.run(self._report), name="eventproc-query")

    async def _close_readers(self) -> None:
        self._readers.close()
        if following := self._following:
            self._following = None
            following.cancel()
            await asyncio.gather(following, return_exceptions=True)

    async def _reopen_readers(self, pipeline: Pipeline, added: Mapping[TopicPartition, Checkpoint]) -> None:
        self._starts = {**{each.topic_partition: each.checkpoint for each in self._readers}, **added}
        self._handled = {each.topic_partition: each.handled() for each in self._readers}
        await self._close_readers()
        await self._open_readers(pipeline)

    def _report(self, error: Exception) -> None:
        what = "cannot tell how far the upstream queries have come"
        self._backend.logger.warning(what, query=self._query.id, error=summary(error))

    async def _add_partitions(self, pipeline: Pipeline) -> None:
        added: dict[TopicPartition, Checkpoint] = {}
        for topic in {topic for topic, _ in self._starts} if self._stops is None else ():
            try:
                async with asyncio.timeout(1):
                    count, identity = await self._backend.log.describe(topic)
            except TopicNotFoundError:
                raise TopicNotFoundError(f"topic {topic!r} has been deleted, so the query ends") from None
            except (LogError, TimeoutError):
                continue
            added |= {
                (topic, n): Checkpoint(0, identity) for n in range(count) if (topic, n) not in self._starts
            }
        if added:
            await self._reopen_readers(pipeline, added)
