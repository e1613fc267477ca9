"""ProcessorHarness: a PartitionProcessor under the real delivery code, with no broker and no waiting."""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Self, Unpack

from eventproc.coordination.claim import Claim
from eventproc.coordination.messages import Lease, Start
from eventproc.coordination.positions import Position, later_of
from eventproc.coordination.records import Checkpoint, TaskId, decode
from eventproc.core.processor.builder import EventProcessorBuilder
from eventproc.core.processor.event_processor import EventProcessor
from eventproc.core.processor.lifespan import Lifespan
from eventproc.core.processor.partition_processor import PartitionProcessor
from eventproc.core.processor.retry_names import RetryTopic, task_named
from eventproc.core.processor.run_context import ProcessorRunContext
from eventproc.core.processor.settings import Factory, ProcessorOptions, ProcessorSettings
from eventproc.core.processor.status import PartitionStatus
from eventproc.core.processor.subscription import TopicChoice
from eventproc.core.processor.task import PartitionTask
from eventproc.core.worker.deferred import restored
from eventproc.core.worker.error_reporting import ErrorReporter
from eventproc.core.worker.lease_overruns import LeaseOverruns
from eventproc.core.worker.partition_context import PartitionContext
from eventproc.core.worker.producer import Producer
from eventproc.core.worker.start_positions import StartPositions
from eventproc.core.worker.user_code import HookExit
from eventproc.logs.errors import no_such_partition
from eventproc.logs.partitioner import Partitioner
from eventproc.model.checks import kind, whole_number
from eventproc.model.endpoints import check_topic
from eventproc.model.errors import ConfigurationError
from eventproc.model.event_serdes import snapshot
from eventproc.model.events import EventData, event_list
from eventproc.model.logger import Logger
from eventproc.model.positions import CloseReason
from eventproc.model.registry.fetches import forget_failures
from eventproc.model.threads import has_running_loop
from eventproc.model.timing import Duration, seconds
from eventproc.testing.fakes import (
    CallingThread,
    InstantClaim,
    ListLog,
    ManualRuntime,
    MemoryPosition,
    Refusal,
)
from eventproc.testing.settings import harness_settings

_Events = EventData | Iterable[EventData]
_MAX_PARTITIONS = 1000
#: So that ten steps of 0.1 s reach a timer at 1 s.
_ROUNDING = 1e-9


class _HarnessRun:
    """The partitions' tasks, from the start of their instances to a close or a crash."""

    def __init__(
        self,
        settings: ProcessorSettings,
        log: ListLog,
        errors: list[Exception],
        now: Callable[[], float],
        thread: CallingThread | None,
        positions: dict[TaskId, bytes],
        state: object,
        retry_topics: dict[str, RetryTopic],
    ) -> None:
        if thread:
            # With one thread, a flush could otherwise wait for a call that is queued behind it.
            settings = replace(settings, scheduler=thread, key_concurrency=settings.key_concurrency and 1)
        logger = Logger({"topic": settings.connection.topic, "group": settings.consumer_group})
        self.runtime = ManualRuntime(now, thread)
        self.tasks: list[PartitionTask] = []
        self.claims: list[InstantClaim] = []
        self._topics: set[str] = set()
        recorder = _ErrorRecorder(errors, logger)
        overruns = LeaseOverruns(recorder, logger, lambda: None)
        self._context = ProcessorRunContext(
            settings,
            log,
            logger,
            recorder,
            self.runtime,
            overruns,
            lambda call: call(),
            state=state,
            durable=True,
            producer=Producer(log, self.runtime.loop),
            still_owned=_still_owned,
            spawn=self.runtime.spawn,
            commit_interval=0.0,
            retry_topics=retry_topics,
            now_ms=log.now_ms,
            position_store=partial(MemoryPosition, positions, settings.consumer_group),
        )
        self._running: list[asyncio.Task[None]] = []

    async def prepare(self, checkpoints: dict[str, list[int | None]], epoch: int) -> None:
        """Start the partitions of the topics that are new to this run."""
        for topic in [topic for topic in checkpoints if topic not in self._topics]:
            context, ends = self._context.for_topic(topic), dict.fromkeys(range(len(checkpoints[topic])), 0)
            starts = StartPositions(context.log, topic, context.settings.initial_position, False, ends)
            claims = []
            for partition, offset in enumerate(checkpoints[topic]):
                if offset is None:
                    offset = await starts.offset(context.partition_context(partition, epoch), added=False)
                at = {topic: Checkpoint(offset, None)}
                start = Start(TaskId(topic, partition), epoch, at, Lease(math.inf))
                claims.append(InstantClaim(start, lambda _: None))
            self._topics.add(topic)
            self.claims += claims
            self.tasks += [PartitionTask(context, claim, None, None) for claim in claims]
        self._running += [self.runtime.spawn(task.run(None)) for task in self.tasks[len(self._running) :]]

    async def run_until_idle(self) -> None:
        while True:
            await self.runtime.run_until_idle(lambda: sum(task.waiting_flushes for task in self.tasks))
            if not any(task.outbox.busy for task in self.tasks):
                break
            await asyncio.sleep(0)
        for running, task in zip(self._running, self.tasks, strict=True):
            task.monitor.check()
            if running.done():
                with _unwrapping_exit():  # a BaseException, such as pytest's failure, goes to the test
                    running.result()

    async def close(self, reason: CloseReason) -> None:
        for claim, task in zip(self.claims, self.tasks, strict=True):
            if reason is CloseReason.OWNERSHIP_LOST:
                claim.lose()
                task.seal(patience=self._context.settings.handoff_timeout)
            else:
                task.revoke(reason)
        with _unwrapping_exit():
            await asyncio.gather(*(running for running in self._running if not running.done()))
        await self.runtime.cancel()
        await self._context.producer.close()

    async def crash(self) -> None:
        for claim in self.claims:
            claim.lose()
        self._context.deadline_passed.set()
        await self.runtime.cancel()
        await self._context.producer.close()
        for task in self.tasks:
            task.reading.close()


class _ErrorRecorder(ErrorReporter):
    def __init__(self, errors: list[Exception], logger: Logger) -> None:
        super().__init__(None, logger)
        self._errors = errors

    def report(
        self, error: Exception, context: PartitionContext | None, what: str, **details: object
    ) -> None:
        self._errors.append(error)


async def _still_owned(claim: Claim) -> bool:
    return not claim.ended


@contextmanager
def _unwrapping_exit() -> Iterator[None]:
    try:
        yield
    except HookExit as carrier:
        raise carrier.request from None


class ProcessorHarness:
    """Tests your `PartitionProcessor` under the real delivery code, with no broker and a manual clock.

    Each action returns once the hooks have nothing left to do. Use `async with` and the coroutines, or `with`
    and the `_blocking` methods, which run every hook on the calling thread. `options` are those of
    `EventProcessor`, except `stop_at`. An exception in a hook is not raised: look for it in `errors`.

    With a list or a pattern as `topic`, each topic has `partitions`, and methods take `topic=` too.

    In place of the class, pass the `EventProcessorBuilder` or `EventProcessor` that you deploy. Its log,
    store and `stop_at` are left out, and arguments here override its others. With no topic or group from
    either, they are "events" and "test".
    """

    def __init__(
        self,
        factory: Factory | EventProcessorBuilder | EventProcessor,
        *,
        partitions: int = 1,
        topic: TopicChoice | None = None,
        group: str | None = None,
        **options: Unpack[ProcessorOptions],
    ) -> None:
        whole_number("partitions", partitions, 1, _MAX_PARTITIONS)
        self._settings = harness_settings(factory, topic, group, options)
        if self._settings.stop_at:
            raise ConfigurationError(
                "a harness has no use for stop_at: call close() when the test has sent all"
            )
        self.errors: list[Exception] = []
        """Every error that an error handler would have been given."""
        self._subscription = self._settings.subscription
        self._partitions = partitions
        self._now = 0.0
        began = int(time.time())
        self._log = ListLog(self._settings, partitions, lambda: round((began + self._now) * 1000))
        for name in self._settings.on_failure.dead_letter_topics:
            self._log.events[name] = [[]]
        self._partitioner = Partitioner(self._settings.connection.partitioner, first_turn=0)
        self._checkpoints: dict[str, list[int | None]] = {}
        self._retry_topics: dict[str, RetryTopic] = {}
        for name in self._subscription.names:
            self._add_topic(name)
        #: What `checkpoint_in` has committed.
        self._positions: dict[TaskId, bytes] = {}
        self._instances: dict[TaskId, PartitionProcessor] = {}
        self._epoch = 0
        self._current: _HarnessRun | None = None
        self._thread: CallingThread | None = None
        self._lifespan: Lifespan | None = None

    async def send(
        self, events: _Events, partition_id: str | int | None = None, *, topic: str | None = None
    ) -> None:
        """Add events to the log, and deliver them. Without `partition_id`, their keys place them."""
        name = self._subscription.topic(topic) if partition_id is None else self._task(partition_id, topic)[0]
        batch = await self._settings.serdes.encode_async(snapshot(event_list(events)), name)
        if partition_id is None:
            topic, placed = self._subscription.topic(topic), self._partitioner.place(batch, self._partitions)
        else:
            topic, number = self._task(partition_id, topic)
            placed = {number: batch}
        if topic not in self._checkpoints:  # a pattern's
            self._add_topic(topic)
        for partition, some in placed.items():
            self._log.store(topic, partition, some)
        await self._run_until_idle()

    async def advance(self, duration: Duration) -> None:
        """Move the clock on, running the retries, batch waits, idle calls and checkpoints that fall due."""
        end = self._now + seconds("duration", duration, allow_zero=True)
        run = await self._run_until_idle()
        while (due := run.runtime.next_due) <= end + _ROUNDING:
            self._move_to(due, run)
            run.runtime.wake_due()
            await self._run_until_idle()
        self._move_to(end, run)
        await self._run_until_idle()

    async def crash(self) -> None:
        """Act like `kill -9` and a restart: no `close`, and new instances start at the stored checkpoints."""
        if self._current:
            await self._end(self._current.crash())
        if lifespan := self._lifespan:
            self._lifespan = None
            await lifespan.crash()
        await self._run_until_idle()

    async def close(self, reason: CloseReason = CloseReason.SHUTDOWN) -> None:
        """Close the instances, and store their marks unless ownership is lost. Any action starts new ones.

        `SHUTDOWN` also leaves the lifespan, and raises what that raises.
        """
        kind("a CloseReason", lambda value: isinstance(value, CloseReason))("reason", reason)
        try:
            if self._current:
                await self._end(self._current.close(reason))
        finally:
            if reason is CloseReason.SHUTDOWN:
                await self._leave_lifespan()

    def send_blocking(
        self, events: _Events, partition_id: str | int | None = None, *, topic: str | None = None
    ) -> None:
        """Like `send`, for tests without asyncio."""
        self._block(lambda: self.send(events, partition_id, topic=topic))

    def advance_blocking(self, duration: Duration) -> None:
        """Like `advance`, for tests without asyncio."""
        self._block(lambda: self.advance(duration))

    def crash_blocking(self) -> None:
        """Like `crash`, for tests without asyncio."""
        self._block(self.crash)

    def close_blocking(self, reason: CloseReason = CloseReason.SHUTDOWN) -> None:
        """Like `close`, for tests without asyncio."""
        self._block(lambda: self.close(reason))

    def checkpoint(self, partition_id: str | int = 0, *, topic: str | None = None) -> int | None:
        """Return the stored offset, where a new instance would start. It is None before the first action."""
        topic, number = self._task(partition_id, topic)
        return self._checkpoints[topic][number] if topic in self._checkpoints else None

    @property
    def dead_letters(self) -> list[EventData]:
        """The events that have been written to any dead-letter topic. `sent(topic)` gives those of one."""
        return [each for each in self._log.sent if each.topic in self._settings.on_failure.dead_letter_topics]

    @property
    def deferred(self) -> list[EventData]:
        """An event for each time that one has been deferred, as the handler gets it back after the delay."""
        return [restored(each) for each in self._log.sent if each.topic in self._retry_topics]

    def sent(self, topic: str | None = None) -> list[EventData]:
        """Return what hooks have sent to `topic`, or to any, in the order in which it was stored.

        Every topic exists, with as many partitions as the harness. Sends that failed are left out, as are
        those that `exactly_once` has not committed. Dead letters are left out unless `topic` is theirs.
        """
        letters = {*self._settings.on_failure.dead_letter_topics, *self._retry_topics}
        return [
            each
            for each in self._log.sent
            if topic == each.topic or (topic is None and each.topic not in letters)
        ]

    def fail_sends(
        self, topic: str, when: Callable[[EventData], object] | None = None, times: int | None = None
    ) -> None:
        """Make `topic` refuse events, as a broker refuses one that is too large. A later call replaces this.

        Args:
            when: Gets each event, and says whether to refuse it. By default all are refused.
            times: How many sends fail. By default there is no end, and 0 ends it now.
        """
        kind("a function of an event", lambda value: value is None or callable(value))("when", when)
        limit = math.inf if times is None else whole_number("times", times, 0)
        self._log.refusing[check_topic(topic)] = Refusal(when or (lambda _: True), limit)

    def instance(self, partition_id: str | int = 0, *, topic: str | None = None) -> Any:
        """Return the partition's latest instance whose `initialize` has returned."""
        if (found := self._instances.get(self._task(partition_id, topic))) is None:
            raise ConfigurationError(
                "no instance has started: send an event or advance, and look at `errors`"
            )
        return found

    def status(self, partition_id: str | int = 0, *, topic: str | None = None) -> PartitionStatus:
        """Return the partition's state, position, lag and error, as `EventProcessor.status` does."""
        wanted = self._task(partition_id, topic)
        for task in self._current.tasks if self._current else ():
            if task.claim.id == wanted:
                return task.monitor.status()
        raise ConfigurationError("nothing is running: send an event or advance first")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._current or self._lifespan:
            self.close_blocking()

    async def _run_until_idle(self) -> _HarnessRun:
        if self._current is None:
            state = await self._enter_lifespan()
            self._epoch += 1
            run = _HarnessRun(
                self._settings,
                self._log,
                self.errors,
                lambda: self._now,
                self._thread,
                self._positions,
                state,
                self._retry_topics,
            )
            await run.prepare(self._checkpoints, self._epoch)
            self._current = run
        elif self._current.runtime.loop is not asyncio.get_running_loop():
            raise ConfigurationError("this harness runs on another loop: keep to one form until close()")
        else:
            await self._current.prepare(self._checkpoints, self._epoch)
        try:
            await self._current.run_until_idle()
            await self._log.fetch_schemas()
        finally:
            self._record_results(self._current)
        return self._current

    async def _enter_lifespan(self) -> object:
        if self._lifespan is None and (factory := self._settings.lifespan):
            self._lifespan = Lifespan(factory, thread=self._thread)
            if not await self._lifespan.entered():
                await self._leave_lifespan()
        return self._lifespan.state if self._lifespan else None

    async def _leave_lifespan(self) -> None:
        if lifespan := self._lifespan:
            self._lifespan = None
            await lifespan.leave()
            if lifespan.error:
                raise lifespan.error

    async def _end(self, ending: Coroutine[None, None, None]) -> None:
        run, self._current = self._current, None
        assert run is not None
        try:
            await ending
            await self._log.fetch_schemas()
        finally:
            self._record_results(run)

    def _record_results(self, run: _HarnessRun) -> None:
        for task in run.tasks:
            topic, number = task.claim.id
            data = self._positions.get(task.claim.id)
            position = None if data is None else decode(Position, "", data)
            stored = Checkpoint(task.claim.stored[topic], None)
            self._checkpoints[topic][number] = later_of(stored, task.claim.generation, position).offset
            if task.instance is not None:
                self._instances[task.claim.id] = task.instance

    def _move_to(self, moment: float, run: _HarnessRun) -> None:
        interval = self._settings.checkpoint_interval
        if (moment + _ROUNDING) // interval > (self._now + _ROUNDING) // interval:
            for claim, task in zip(run.claims, run.tasks, strict=True):
                claim.store(task.marks())
        if moment > self._now:
            self._now = moment
            forget_failures()

    def _add_topic(self, topic: str) -> None:
        self._log.events[topic] = [[] for _ in range(self._partitions)]
        self._checkpoints[topic] = [None] * self._partitions
        for delay in self._settings.on_failure.delays_ms:
            retry = RetryTopic(topic, self._settings.consumer_group, delay)
            self._retry_topics[retry.name] = retry
            self._log.events[retry.name] = [[] for _ in range(self._partitions)]
            self._checkpoints[retry.name] = [0] * self._partitions

    def _task(self, partition_id: str | int, topic: str | None) -> TaskId:
        task = task_named(self._subscription, self._settings.consumer_group, partition_id, topic)
        if task.partition >= self._partitions:
            raise no_such_partition(*task, self._partitions)
        return task

    def _block(self, action: Callable[[], Coroutine[None, None, None]]) -> None:
        if has_running_loop():
            raise ConfigurationError(
                "the blocking form would block this event loop: use `async with` and await"
            )
        self._thread = self._thread or CallingThread()
        try:
            self._thread.run(action())
        finally:
            if self._current is None and self._lifespan is None:
                self._thread.close()
                self._thread = None
