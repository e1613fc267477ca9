"""One run of an EventProcessor: a task for each partition of its topics."""

import asyncio
import threading
from contextlib import suppress
from functools import partial

from eventproc.coordination import messages as m
from eventproc.coordination.claim import Claim
from eventproc.coordination.coordinator import Coordinator
from eventproc.coordination.positions import TransactionalManager
from eventproc.coordination.records import Checkpoint, TaskId
from eventproc.coordination.store import PartitionManager
from eventproc.core.processor.lifespan import Lifespan, LifespanCancelledError
from eventproc.core.processor.offset_mirror import OffsetMirror
from eventproc.core.processor.pacing import LoopPacer
from eventproc.core.processor.position_store import DatabasePosition
from eventproc.core.processor.retry_topics import RetryTopics
from eventproc.core.processor.run_context import ProcessorRunContext
from eventproc.core.processor.settings import ProcessorSettings
from eventproc.core.processor.status import ProcessorStatus
from eventproc.core.processor.task import PartitionTask
from eventproc.core.processor.topic_watch import TopicWatch
from eventproc.core.worker.error_reporting import ErrorHandler
from eventproc.core.worker.group_records import GroupRecords
from eventproc.core.worker.log_positions import from_log, processor_group
from eventproc.core.worker.producer import Producer
from eventproc.core.worker.run import Run
from eventproc.core.worker.start_positions import StartPositions, needs_ends
from eventproc.logs.base import TopicMetadata, same_topic
from eventproc.logs.buffers import PartitionReader
from eventproc.model.errors import EventProcError, PositionError
from eventproc.model.positions import EventPosition


class ProcessorRun(Run[PartitionTask]):
    context: ProcessorRunContext
    # `_open` sets these three before it joins the group.
    _first_topics: dict[str, TopicMetadata]
    #: Each partition's end as the run began, by topic, if `initial_position` needs that.
    _ends: dict[str, dict[int, int]]
    #: With `stop_at`, the offset at which each partition ends.
    _stops: dict[TaskId, int] | None

    def __init__(
        self,
        settings: ProcessorSettings,
        manager: PartitionManager | None,
        error_handler: ErrorHandler | None,
        stop_timeout: float,
        paused: set[TaskId],
    ) -> None:
        super().__init__(settings, settings.subscription.single, manager, error_handler, stop_timeout)
        self._subscription = settings.subscription
        #: What the tasks of each topic share.
        self.topic_contexts: dict[str, ProcessorRunContext] = {}
        self._paused = paused
        self._pausing = threading.Lock()
        self._mirror: OffsetMirror | None = None
        self._lifespan: Lifespan | None = None
        self._records = None if manager is None else GroupRecords(manager, self._topic, settings)
        self.context = ProcessorRunContext(
            settings,
            *self._context_fields,
            durable=manager is not None,
            producer=Producer(self._log, self.loop),
            still_owned=self._still_owned,
            spawn=self._spawn,
            loop_pacer=LoopPacer(self.loop),
            deadline_passed=self._deadline_passed,
        )
        if self._records and isinstance(manager, TransactionalManager):
            store = partial(DatabasePosition, manager, self._records, self._still_owned, settings)
            self.context.position_store = store
        self._watched = TopicWatch(self.context)
        self._retries = RetryTopics(self.context)

    def status(self) -> ProcessorStatus:
        if self.outcome.done():
            return ProcessorStatus(alive=False, healthy=False, partitions={})
        tasks = self._owned()
        every = {self._subscription.key(task.context): task.monitor.status() for task in tasks}
        keys = (
            self._subscription.key(it.context)
            for it in tasks
            if it.claim.id.topic in self.context.retry_topics
        )
        health = self._health(tasks, [each.error for each in every.values()])
        retries = {key: every.pop(key) for key in keys}
        waiting = sum(each.waiting or 0 for each in retries.values())
        return ProcessorStatus(
            partitions=every, retries=retries, deferred=self._deferred(), waiting=waiting, **health
        )

    def apply_pause(self, task: TaskId) -> None:
        """Any thread calls this after it has changed the set of paused partitions."""
        with self._pausing:
            retries = self.context.retry_topics.copy().items()  # which pause with their source
            for each in task, *(task._replace(topic=name) for name, it in retries if it.source == task.topic):
                if found := self._tasks.get(each):
                    found[0].pause(each in self._paused or self._retries.source_of(each) in self._paused)

    def _deferred(self) -> int:
        contexts = self.topic_contexts.copy().values()
        return sum(each.deferred for context in contexts for each in context.counters.copy().values())

    def _described(self, topic: str) -> TopicMetadata | None:
        return self._watched.topics.get(topic) or self._retries.topics.get(topic)

    def _errors(self) -> tuple[Exception, ...]:
        return *super()._errors(), *self._watched.errors.values()

    async def _open(self) -> None:
        settings, log, watched = self.context.settings, self._log, self._watched
        if settings.lifespan:
            self._patience = 0.5  # so that a hook which hangs leaves it some time
            self._lifespan = Lifespan(settings.lifespan, self.request_stop)
            if not await self._lifespan.entered():
                self.request_stop()
                return
            self.context.state = self._lifespan.state
        for topic, error in (await watched.open()).items():
            # One that the group has read is no typo, and must not keep the others from running.
            if settings.stop_at or not (
                watched.topics and self._records and await self._records.has_read(topic)
            ):
                raise error
            watched.give_up(topic, error)
        for topic in self._subscription.own:
            await log.describe(topic)  # so that a mistyped name fails the start
        self._first_topics = watched.topics
        # This lists the log's topics, which is slow on a large cluster.
        if self._records and (settings.on_failure.delays_ms or await self._records.may_have_deferred()):
            await self._retries.open(watched.counts)
        if self._retries.topics:  # as with several topics, the worker is in the group's shared fleet
            self._topic = None
        places = {topic: range(count) for topic, count in watched.counts.items()}
        self._ends = await log.ends(places) if places and needs_ends(settings.initial_position) else {}
        self._stops = stops = None
        if settings.stop_at:
            self._stops = {
                TaskId(topic, number): offset
                for topic, numbers in places.items()
                for number, offset in (await log.resolve(topic, numbers, settings.stop_at)).items()
            }
            retries = {topic: range(count) for topic, count in self._retries.counts.items()}
            for topic, ends in (await log.ends(retries) if retries else {}).items():
                self._stops |= {TaskId(topic, number): offset for number, offset in ends.items()}
            stops = {task: {task.topic: offset} for task, offset in self._stops.items()}
        first = None
        if (pattern := self._subscription.pattern) and self._records:
            first = await self._records.first_matches(pattern.pattern, watched.topics)
        if self._stopping.is_set():
            return
        if self._manager is None:
            self._logger.warning("no partition manager: reading every partition, and storing no checkpoints")
        if settings.mirror_offsets and log.has_groups and self._manager is not None:
            self._mirror = OffsetMirror(self.context, watched.current)
            self._spawn(self._mirror.run())
        # A job's topics never change, and nor does a single one.
        choice = None if settings.stop_at or self._topic else self._subscription.digest
        if choice and settings.on_failure.delays_ms:
            choice += "".join(f"+{delay}" for delay in settings.on_failure.delays_ms)
        self._spawn(
            self._watch(self._join(None, watched.counts | self._retries.counts, stops, first, choice))
        )

    async def _watch(self, coordinator: Coordinator) -> None:
        """Each interval, look for topics and partitions that came or went, and refresh the end offsets."""
        watched = self._watched
        while True:
            await asyncio.sleep(self._settings.interval)
            try:
                await watched.refresh()
                counts = watched.counts
                if self._stops is not None:
                    if lost := [topic for topic in self._first_topics if not self._is_original(topic)]:
                        break
                    counts = {topic: counts[topic] for topic in self._first_topics}  # a job takes no new ones
                else:
                    await self._retries.refresh(counts, [task.claim for task in self._owned()])
                coordinator.set_topics(counts | self._retries.counts)
                self._forget_dropped_topics()
                readers = [task.reading.reader for task in self._owned() if task.reading.reader]
                await self._log.refresh_ends([each for each in readers if self._needs_end(each)])
            except EventProcError as error:
                if self._unreachable is None:
                    self._reporter.report(error, None, "cannot reach the topic")
                self._unreachable = error
            else:
                self._unreachable = None
        fate = "has been replaced by another of that name" if lost[0] in counts else "is gone"
        raise PositionError(
            f"topic {lost[0]!r} {fate}, so this job's stop_at no longer means anything; run it again"
        )

    def _is_original(self, topic: str) -> bool:
        """Whether it is still the topic that had this name as the run began."""
        first, now = self._first_topics.get(topic), self._watched.topics.get(topic)
        return first is not None and now is not None and same_topic(first.identity, now.identity)

    def _needs_end(self, reader: PartitionReader) -> bool:
        info = self._watched.current(reader.topic) or self._retries.topics.get(reader.topic)
        return not reader.wants_fetch and info is not None and reader.partition < info.partition_count

    def _forget_dropped_topics(self) -> None:
        """Or a pattern over short-lived topics would collect their tasks and metrics for ever."""
        for topic in (
            self.topic_contexts.copy().keys() - self._watched.topics.keys() - self._retries.topics.keys()
        ):
            tasks = {key: each for key, each in self._tasks.items() if key.topic == topic}
            if all(running.done() and task.claim.ended for task, running in tasks.values()):
                del self.topic_contexts[topic]
                for key in tasks:
                    del self._tasks[key]

    def _new_task(self, claim: Claim) -> PartitionTask:
        topic = claim.id.topic
        context = self.topic_contexts[topic] = self.topic_contexts.get(topic) or self.context.for_topic(topic)
        info = self._described(topic)  # it may just have been dropped
        stop_at = None if self._stops is None else self._stops.get(claim.id, 0)
        return PartitionTask(context, claim, info.identity if info else None, stop_at)

    def _launch(self, task: PartitionTask) -> None:
        if self._mirror and task.claim.id.topic not in self.context.retry_topics:  # waiting is no lag
            self._mirror.follow(task.claim)
        super()._launch(task)
        self.apply_pause(task.claim.id)

    async def _first_checkpoints(self, need: m.NeedStart) -> m.Checkpoints:
        settings, log, (topic, partition) = self.context.settings, self._log, need.task
        # Read first, so that an old offset never gets a new topic's identity.
        ends = self._ends.get(topic, {}) if self._is_original(topic) else {}
        identity = (self._described(topic) or await log.describe(topic)).identity
        if settings.exactly_once:  # the store may be newer than the group
            group = processor_group(settings.consumer_group, topic)
            for logged in (await from_log(log, group, [need.task])).values():
                if same_topic(logged.checkpoint.identity, identity):
                    return {topic: logged.checkpoint}
        if topic in self.context.retry_topics:
            first = await log.resolve(topic, [partition], EventPosition.earliest())
            return {topic: Checkpoint(first[partition], identity)}
        starts = StartPositions(log, topic, settings.initial_position, self._mirror is not None, ends)
        context = self.context.partition_context(partition, need.epoch, topic)
        return {topic: Checkpoint(await starts.offset(context, added=need.added), identity)}

    async def _still_owned(self, claim: Claim) -> bool:
        return self._records is None or await self._records.still_owned(claim)

    async def _end_job(self) -> None:
        tasks = [task for task, _ in self._tasks.values()]
        if self._deferred() or any(task.monitor.status().waiting for task in tasks):
            self._logger.warning("deferred events wait for the job's next run")
        with suppress(TimeoutError):
            async with asyncio.timeout(self._time_left() / 4):
                await self._retries.trim(task.claim for task in tasks)

    async def _shut_down(self) -> None:
        try:
            await super()._shut_down()
        finally:
            if self._lifespan:
                await self._leave(self._lifespan)

    async def _leave(self, lifespan: Lifespan) -> None:
        if stall := await lifespan.leave(self._time_left() * 0.9):
            self._reporter.report(stall, None, "deadline missed")
        error = lifespan.error
        if error and not (isinstance(error, LifespanCancelledError) and self.main.cancelling()):
            # `_fail` leaves it to start() to raise the error, but that may be cancelled or have another.
            if lifespan.opened and isinstance(error, Exception) and not self.started_blocking.is_set():
                self._reporter.report(error, None, "the lifespan failed")
            self._fail(error)
        await self._reporter.drain(self._time_left() * 0.9)

    async def _finish(self) -> None:
        await self.context.producer.close()
        if self._records and not self._joined:
            self._records.join(min(1.0, self._time_left() / 4))
        if self._retries.topics and self.context.settings.stop_at:
            await self._end_job()
        if self._mirror and not self._log_error:
            await self._mirror.finish(self._time_left() / 2)
