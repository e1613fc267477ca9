"""One run of a StreamsApp."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from eventproc.coordination import messages as m
from eventproc.coordination.claim import Claim
from eventproc.coordination.coordinator import Coordinator
from eventproc.coordination.records import Checkpoint, Count
from eventproc.coordination.store import PartitionManager
from eventproc.core.worker.error_reporting import ErrorHandler
from eventproc.core.worker.run import Run
from eventproc.core.worker.start_positions import StartPositions
from eventproc.logs.base import same_topic
from eventproc.logs.errors import MissingApiError
from eventproc.model.errors import EventProcError
from eventproc.model.positions import EventPosition
from eventproc.streams.errors import LocalStateError, PartitionCountError
from eventproc.streams.planning.graph import Source, StoreSpec
from eventproc.streams.planning.input_levels import input_levels
from eventproc.streams.planning.plan import Plan
from eventproc.streams.runtime.committer import logged_positions
from eventproc.streams.runtime.counts import skipped_in
from eventproc.streams.runtime.guarantee import needs_exactly_once, require_transactions, transactions_refused
from eventproc.streams.runtime.job import Job
from eventproc.streams.runtime.owners import Owners
from eventproc.streams.runtime.placement import groups_of
from eventproc.streams.runtime.placement_check import PlacementCheck
from eventproc.streams.runtime.records import AppRecords
from eventproc.streams.runtime.restart import Restart, Start
from eventproc.streams.runtime.restorer import GlobalTables, free_expired_copies
from eventproc.streams.runtime.run_context import StreamsRunContext, WorkThread
from eventproc.streams.runtime.settings import END_PREFIX, GROUP_TOPIC, StreamsSettings
from eventproc.streams.runtime.sink_retention import check_sink_retention
from eventproc.streams.runtime.status import StreamsStatus
from eventproc.streams.runtime.task import StreamTask
from eventproc.streams.runtime.topics import Topics
from eventproc.streams.runtime.watermarks import Watermarks
from eventproc.streams.state.file import Table, check_directory
from eventproc.streams.state.store import CacheBudget
from eventproc.streams.state.views import Owner

#: Repartition topics are trimmed after this many intervals.
_TRIM_EVERY = 10


class StreamsRun(Run[StreamTask]):
    context: StreamsRunContext
    #: What the user can do if the log has no transactions.
    _without_transactions = (
        "To run without them, pass exactly_once=False. A crash can then count records twice"
    )

    def __init__(
        self,
        settings: StreamsSettings,
        plan: Plan,
        manager: PartitionManager | None,
        error_handler: ErrorHandler | None,
        stop_timeout: float,
    ) -> None:
        if settings.exactly_once is None:
            settings = replace(settings, exactly_once=needs_exactly_once(plan))
        super().__init__(settings, GROUP_TOPIC, manager, error_handler, stop_timeout)
        self.context = StreamsRunContext(
            settings,
            *self._context_fields,
            plan=plan,
            stop_run=self.request_stop,
            topics=Topics(self._log, plan, settings),
            budget=CacheBudget(settings.cache_bytes, 0),
            thread=settings.host.work_thread() if settings.host else WorkThread(),
            records=None if manager is None else AppRecords(manager, settings),
        )
        self._globals = GlobalTables(self.context)
        self._watermarks: Watermarks | None = None
        self._starts: dict[str, StartPositions] = {}
        self._trimmed: dict[str, dict[int, int]] = {}
        self._can_trim = True
        self._restart: Restart | None = None
        self._owners: Owners | None = None

    def status(self) -> StreamsStatus:
        skipped = skipped_in(self.counts())
        if self.outcome.done():
            return StreamsStatus(alive=False, healthy=False, tasks={}, skipped=skipped)
        owned = self._owned()
        tasks = {task.context.partition_id: task.monitor.status(self._globals.restorers) for task in owned}
        health = self._health(owned, [each.error for each in tasks.values()])
        return StreamsStatus(tasks=tasks, skipped=skipped, **health)

    def counts(self) -> list[Count]:
        """Those of its tasks. A task that has moved is counted by its new owner."""
        tasks = (task for task, _ in self._tasks.copy().values() if task.stopped or not task.claim.ended)
        return [each for task in tasks for each in task.claim.report.counts]

    def tables(self, spec: StoreSpec) -> tuple[int, Mapping[int, Table]]:
        """A store's partition count, and those of its partitions that can be read now."""
        run = self.context
        if spec.global_topic:
            ready = run.globals_ready.is_set() and not self.outcome.done()
            return 1, {0: run.global_stores[spec].table} if ready else {}
        found = {
            task.claim.task: store.table
            for task in self._owned()
            if task.readable and (store := task.state.stores.get(spec))
        }
        return run.topics.counts.get(run.plan.changelogs.get(spec, ""), 1), found

    def owner_of(self, task: int) -> Owner | None:
        return self._owners.of(task) if self._owners and not self.outcome.done() else None

    async def _open(self) -> None:
        run, plan = self.context, self.context.plan
        if run.records:
            if directory := run.settings.state_dir:
                await run.thread.run(check_directory, directory)
                self._spawn(free_expired_copies(run, directory))
            await self._prepare(run.records)
        else:
            await run.topics.refresh()
        tables = {node.topic for node in plan.nodes if isinstance(node, Source) and node.is_table}
        for topic in run.inputs:
            streamed = topic in plan.sources and topic not in tables
            initial = run.settings.initial_position if streamed else EventPosition.earliest()
            if (start := self._start_after_reset(topic)) and not streamed:
                run.watermarks.stamps_from |= {(topic, n): end for n, end in enumerate(start.ends)}
            elif start:
                # What the app has itself written to a stream is left out, since it will write that again.
                is_own = topic not in input_levels(run.plan, run.topics.ordering)[0]
                run.starts |= {(topic, n): at for n, at in enumerate(start.ends if is_own else start.offsets)}
                initial = EventPosition.earliest()  # for partitions that have been added since
            partitions = range(run.topics.counts[topic])
            self._starts[topic] = await StartPositions.load(
                self._log, topic, partitions, initial, mirroring=False
            )
        if plan.transient:
            await self._resolve_starts_and_stops()
        await check_sink_retention(run, self._first_offset)
        await self._globals.open()
        if self._stopping.is_set():
            return
        if plan.transient:
            self._logger.warning("no partition manager: reading every partition, and storing no state")
        self._spawn(self._globals.keep_current())
        if run.placement:
            self._spawn(run.placement.follow(self._settings.interval, self._settings.host))
        self._watermarks = run.watermarks
        what = "cannot tell how far the other tasks have come"
        self._spawn(run.watermarks.run(lambda error: self._reporter.report(error, None, what)))
        checkpoints = () if plan.transient else tuple(self._zero_checkpoints())
        if run.records and run.settings.stop_at:
            run.job = Job(self._log, run.records, run.topics, run.watermarks, run.settings)
            await run.job.begin(self._worker_id)
            if self._stopping.is_set():
                return
            self._spawn(self._stop_after(run.job))
        coordinator = self._join(checkpoints, self._task_counts(), advertised=run.settings.advertised_address)
        self._spawn(self._watch(coordinator))
        if run.records and any(store.view for store in plan.local_stores):
            self._owners = Owners(coordinator, run.records, self._on_loop)
            self._spawn(self._owners.follow(self._settings.interval))

    async def _stop_after(self, job: Job) -> None:
        def tell_tasks(stops_changed: bool) -> None:
            for task in self._owned():
                task.notice_goal(stops_changed=stops_changed)

        what = "cannot tell whether the app has reached its stop position"
        await job.finish(tell_tasks, lambda error: self._reporter.report(error, None, what))
        self._logger.info("the app has reached its stop position")
        self.request_stop()

    def _start_after_reset(self, topic: str) -> Start | None:
        start = self._restart.starts.get(topic) if self._restart else None
        return (
            start if start and same_topic(start.identity, self.context.topics.info[topic].identity) else None
        )

    async def _prepare(self, records: AppRecords) -> None:
        run = self.context
        if run.settings.exactly_once:  # before anything is stored, so that a refused start leaves nothing
            await self._log.describe(run.plan.sources[0])  # a wrong address or password has its own error
            await require_transactions(self._log, run.settings, self._without_transactions)
        await records.restart()
        run.manifest = await run.topics.prepare(records)
        self._restart = await records.restart()  # again, since a reset may have begun meanwhile
        run.plan, own = run.topics.plan, run.settings.connection.partitioner
        groups = groups_of(run.plan, run.topics.counts, run.topics.keys)
        run.placement = PlacementCheck(self._log, records, run.manifest, groups, own)
        if run.topics.keys.splits_keys:
            self._logger.warning(
                "the app's state has keys with the same fields in several orders, which stay separate keys; "
                "to merge them, start again under a new application id"
            )
        switched = run.manifest.transactional and not run.settings.exactly_once
        if switched and (refusal := await transactions_refused(self._log, run.settings)):
            run.has_transactions = False
            self._logger.warning("going on from the checkpoints, not the transactions", cause=str(refusal))

    async def _first_offset(self, topic: str, number: int) -> int:
        if (known := self.context.starts.get((topic, number))) is not None:
            return known
        return await self._starts[topic].offset(self.context.partition_context(number, 0, topic), added=False)

    async def _resolve_starts_and_stops(self) -> None:
        run = self.context
        for topic, number in run.input_partitions(0):
            run.starts[topic, number] = await self._first_offset(topic, number)
        if stop_at := run.settings.stop_at:
            run.stops = {}
            for topic in run.inputs:
                ends = await self._log.resolve(topic, range(run.topics.counts[topic]), stop_at)
                run.stops |= {(topic, n): max(end, run.starts[topic, n]) for n, end in ends.items()}

    def _task_counts(self) -> dict[str, int]:
        run = self.context
        return {
            GROUP_TOPIC: 1 if run.plan.transient else max(run.topics.counts[topic] for topic in run.inputs)
        }

    async def _watch(self, coordinator: Coordinator) -> None:
        counts = None
        for turn in itertools.count(1):
            await asyncio.sleep(self._settings.interval)
            try:
                await self.context.topics.watch()
                if counts != (counts := self._task_counts()):
                    coordinator.set_topics(counts)
                for task in self._owned():
                    task.notice_new_partitions()
                readers = self._log.readers
                await self._log.refresh_ends(
                    [each for each in readers if not (each.wants_fetch or each.failure)]
                )
                if self._can_trim and turn % _TRIM_EVERY == 0:
                    await self._trim()
            except PartitionCountError:
                raise
            except EventProcError as error:
                if self._unreachable is None:
                    self._reporter.report(error, None, "cannot reach the topics")
                self._unreachable = error
            else:
                self._unreachable = None

    async def _trim(self) -> None:
        """Delete repartition records up to the stored checkpoints, before which no owner will read."""
        offsets: defaultdict[str, dict[int, int]] = defaultdict(dict)
        for task in self._owned():
            for topic in self.context.plan.repartitions.values():
                if at := task.claim.stored[topic]:
                    offsets[topic][task.claim.task] = at
        for topic, trimmed in offsets.items():
            if trimmed != self._trimmed.get(topic):
                try:
                    await self._log.trim(topic, trimmed)
                except MissingApiError as error:  # which costs space, and changes no result
                    self._logger.warning("repartition topics are not trimmed, so they grow", cause=str(error))
                    self._can_trim = False
                    return
                self._trimmed[topic] = trimmed

    def _new_task(self, claim: Claim) -> StreamTask:
        return StreamTask(self.context, claim)

    def _zero_checkpoints(self) -> dict[str, Checkpoint]:
        """A task has one for each input, and one for the end of each changelog."""
        run = self.context
        topics = {topic: topic for topic in run.inputs}
        topics |= {END_PREFIX + topic: topic for topic in run.plan.changelogs.values()}
        return {name: Checkpoint(0, run.topics.info[topic].identity) for name, topic in topics.items()}

    async def _first_checkpoints(self, need: m.NeedStart) -> m.Checkpoints:
        run = self.context
        # A partition that does not exist yet is read from its first event, if it ever does.
        first = {name: at for name, at in self._zero_checkpoints().items() if name not in need.stored}
        tps, logged = [tp for tp in run.input_partitions(need.task.partition) if tp[0] in first], {}
        # The manager may be newer than the app.
        if run.manifest and run.manifest.transactional and run.has_transactions:
            logged = await logged_positions(run, tps)
        for topic, number in tps:
            if (topic, number) in logged:
                first[topic] = logged[topic, number].checkpoint
            elif (topic, number) in run.starts:
                first[topic] = Checkpoint(run.starts[topic, number], first[topic].identity)
            else:
                offset = await self._starts[topic].offset(
                    run.partition_context(number, need.epoch, topic), added=need.added
                )
                first[topic] = Checkpoint(offset, first[topic].identity)
        return first

    async def _finish(self) -> None:
        with suppress(TimeoutError, LocalStateError):  # it is only a copy
            async with asyncio.timeout(max(self._time_left() / 2, 0.01)):
                await self._globals.close()
        self.context.thread.close()

    @property
    def _log_error(self) -> Exception | None:
        errors = [each.read_error for each in self._globals.restorers]
        errors.append(self._watermarks.error if self._watermarks else None)
        return self._unreachable or next(filter(None, errors), None)
