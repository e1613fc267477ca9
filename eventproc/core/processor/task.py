"""The life of one claimed partition: create the instance, feed it events, close it, release the claim."""

import asyncio
import math
from bisect import bisect_left
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from operator import attrgetter

from eventproc.coordination.claim import Claim
from eventproc.coordination.messages import Checkpoints, Offsets
from eventproc.coordination.positions import later_of
from eventproc.coordination.records import Checkpoint, Span
from eventproc.core.processor.at_least_once import DirectOutbox
from eventproc.core.processor.delivery import Delivery
from eventproc.core.processor.dispatch import Dispatcher, HookCaller, Outcome
from eventproc.core.processor.exactly_once import TransactionalOutbox
from eventproc.core.processor.in_database import DatabaseOutbox
from eventproc.core.processor.instances import Instances, PositionChanged
from eventproc.core.processor.key_concurrency import KeyConcurrency
from eventproc.core.processor.marks import KeyedMarks, Marks, Send
from eventproc.core.processor.outbox import Outbox
from eventproc.core.processor.pacing import CpuUse
from eventproc.core.processor.partition_processor import PartitionProcessor, overrides
from eventproc.core.processor.position_store import PositionStore
from eventproc.core.processor.read_position import ReadPosition
from eventproc.core.processor.retry_reading import RetryReading
from eventproc.core.processor.run_context import ProcessorRunContext
from eventproc.core.processor.schema_wait import Deliver, SchemaWait
from eventproc.core.processor.send_failures import SendFailures
from eventproc.core.processor.status import PartitionMonitor
from eventproc.core.worker.lag import LagClock
from eventproc.core.worker.lease_guard import Gate, HaltedError, LeaseGuard
from eventproc.logs.buffers import PartitionReader
from eventproc.model import forks
from eventproc.model.errors import EventProcError, PositionError, StallError, summary
from eventproc.model.events import EventData
from eventproc.model.positions import CloseReason, EventPosition

#: How many events are decoded at a time for `process_event`. More bytes would not stay in the CPU's cache.
_CHUNK, _CHUNK_BYTES = 1000, 600_000
_OFFSET = attrgetter("offset")


class PartitionTask:
    def __init__(
        self, run: ProcessorRunContext, claim: Claim, identity: str | None, stop_at: int | None
    ) -> None:
        settings = self._settings = run.settings
        self._run = run
        self._topic = settings.connection.topic
        self._identity = identity
        #: The first offset not to deliver.
        self._stop_at = math.inf if stop_at is None else stop_at
        self.claim = claim
        self._logger = run.logger.bind(partition=str(claim.task), epoch=claim.epoch)
        self._guard = LeaseGuard(claim.lease, run.runtime)
        self._cpu_use = CpuUse(self._guard, run.first_calls)
        self._send_failures = SendFailures(run, claim, self._guard)
        #: After a failed send, the first event that has to come again, whatever `initialize` returns.
        self._repeat_from: int | None = None
        #: The first event that no earlier instance has been given.
        self._new_from = 0
        #: After a failure, the sends that no event will make again.
        self._to_send_again: list[Send] = []
        self._reason: CloseReason | None = None
        self._running: asyncio.Task[None] | None = None
        self._cancel_timer: asyncio.TimerHandle | None = None
        self._position_store = run.position_store(claim) if run.position_store else None
        self._retries = RetryReading(run, claim, self._guard) if run.retry_topics else None
        self._lag_clock = LagClock(self._guard.now, run.now_ms)
        self._start_from(claim.checkpoints[self._topic])
        forks.in_child(self._after_fork)

    def _start_from(self, start: Checkpoint) -> None:
        """Make all the parts that a failed send discards."""
        run, claim, settings = self._run, self.claim, self._settings
        kind: Callable[..., Marks] = Marks
        if count := settings.key_concurrency:
            shares_threads = settings.scheduler is not None and count > 1
            kind = partial(KeyedMarks, shares_threads=shares_threads, own_only=settings.exactly_once)
        marks = kind(claim, self._topic, start.offset, durable=run.durable, auto=settings.auto_checkpoint)
        self._marks = marks
        self.context = run.partition_context(claim.task, claim.epoch, marks=marks)
        #: The first is the partition's own. Under key_concurrency, each slot adds one.
        self._callers: list[HookCaller] = []
        self._caller = self._new_caller()
        self._concurrency: KeyConcurrency | None = None
        self.reading = ReadPosition(run, claim, start, self._caller)
        self.outbox = self._new_outbox()
        self._instances = Instances(run, marks, self._callers, self.reading)
        self.monitor = PartitionMonitor(
            run,
            claim,
            marks,
            self._callers,
            self.reading,
            self.outbox,
            self._send_failures,
            self._lag_clock,
            self._retries,
        )

    def _new_outbox(self) -> Outbox:
        shared, checkpoint = (self._run, self.claim, self._marks, self._guard), self.reading.checkpoint
        if self._settings.exactly_once:
            return TransactionalOutbox(*shared, checkpoint)
        if self._position_store and not self._settings.key_concurrency:
            return DatabaseOutbox(*shared, self._new_from, checkpoint, self._position_store)
        return DirectOutbox(*shared, self._new_from)

    # The coordinator calls these seven from its thread.

    def marks(self) -> dict[str, int]:
        return self._marks.offsets()

    def checkpoints(self, offsets: Offsets) -> Checkpoints:
        return {self._topic: self.reading.checkpoint(offsets[self._topic])}

    def parked(self) -> str | None:
        error = self.monitor.parked()
        return None if error is None else summary(error)

    def parked_on(self) -> Span | None:
        return self.monitor.parked_on()

    def wake(self) -> None:
        self._run.on_loop(self._guard.wake_all)

    def revoke(self, reason: CloseReason) -> None:
        self._reason = self._reason or reason
        self._guard.halt()
        self._run.on_loop(self._guard.wake_all)

    def seal(self, patience: float) -> None:
        self._reason = self._reason or CloseReason.OWNERSHIP_LOST
        self._guard.seal()
        self._marks.seal()
        self.outbox.abandon()
        self._run.on_loop(self._guard.wake_all)
        self._run.on_loop(partial(self._cancel_after, patience))

    @property
    def instance(self) -> PartitionProcessor | None:
        return self._caller.processor

    @property
    def waiting_flushes(self) -> int:
        return self._marks.waiting_flushes

    def pause(self, paused: bool) -> None:
        """Any thread may call this."""
        self._guard.pause(paused)
        self._run.on_loop(self._guard.wake_all)

    async def run(self, former: asyncio.Task[None] | None) -> None:
        """`former` ran this partition earlier in this process, and may still be in a hook."""
        try:
            if former:
                await self._wait_for_former(former)
            self._running = asyncio.current_task()
            self._run.counters[self.claim.task].claims += 1
            while await self._work_and_close():
                self._go_back()
            self.outbox.report_unmarked(finished=self.monitor.state == "finished")
            self.outbox.close()
            self._release()
            await self._wait_for_calls()  # if `close` was cancelled, the next task waits too
        except asyncio.CancelledError:
            raise
        except BaseException:  # the run is about to fail, and should not wait for this partition
            self._run.on_loop(self._release)  # after the stop begins, or it would be claimed again
            raise
        finally:
            if self._cancel_timer:
                self._cancel_timer.cancel()
            self._running = None
            self._discard()

    def _discard(self) -> None:
        self.outbox.close()
        for caller in self._callers:
            caller.processor = None
            caller.dispatcher.close()
        self._concurrency, self.monitor.in_hand = None, list

    def _go_back(self) -> None:
        """After a failed send, prepare to start again from the last checkpoint that it cannot affect."""
        marks = self._marks
        if self.reading.reader:  # or else this instance got no events
            self._repeat_from = marks.first_unsent(marks.position)
            self._new_from = max(self._new_from, self.reading.reader.position)
        self._to_send_again = self.outbox.unrepeatable()
        self._discard()
        # A send that follows a flush holds a checkpoint beyond its own event.
        self._start_from(self.reading.checkpoint(marks.first_unsent(marks.safe_offset())))
        self._guard.resume()
        # Read afterwards, since another thread may have revoked the task meanwhile, or sealed the old marks.
        if self._reason:
            self._guard.halt()
        if self._guard.sealed:
            self._marks.seal()

    async def _work_and_close(self) -> bool:
        """Run one instance. Return whether a send has failed, so that another has to follow."""
        reached = False
        with self._surviving_cancel():
            try:
                reached = await self._work()
                if not reached:
                    self.revoke(CloseReason.REBALANCE)
            except HaltedError:  # with no reason yet, it saw the lease end before the coordinator did
                if not (self.outbox.failures and self._guard.allows(Gate.CLOSE)):
                    self._reason = self._reason or CloseReason.OWNERSHIP_LOST
        self.reading.close()
        closed = None
        with self._surviving_cancel():
            closed = await self._close()
        self._marks.seal()
        sent = False
        with self._surviving_cancel():
            sent = await self._finish_sends()
        if sent and self.outbox.failures and closed is not None and self._reason is None:
            return True
        self._send_failures.report_unplaced(self._caller)
        with self._surviving_cancel(), suppress(HaltedError):
            if closed and reached and sent and not self.outbox.failures:
                self.monitor.state = "finished"
            elif self._reason is None:
                # No close was requested, so it will be claimed again and repeat what was not marked.
                await asyncio.sleep(0)  # if the whole loop is ending, the run halts this task now
                self._guard.check()
                if not reached or closed is None:
                    stray = EventProcError("a hook was cancelled from outside, so the partition starts again")
                    self._run.reporter.report(stray, self.context, "partition interrupted")
                await self._guard.sleep(self._settings.interval)
        return False

    async def _finish_sends(self) -> bool:
        """Return whether the log has answered for every send, and the lease still holds."""
        await self.outbox.drain()
        await self._send_failures.count(self.outbox, self._caller, closed=True)
        return self._guard.allows(Gate.CLOSE) and not self.outbox.busy

    def _release(self) -> None:
        self._marks.seal()
        if restart := self.reading.restart(self._marks.safe_offset()):
            self.claim.start_over({self._topic: restart[0]}, restart[1])
            return
        # A job leaves the deferred events that are not due.
        end = max(self._marks.position, self._stop_at) if self._run.retry else self._marks.position
        finish = {self._topic: int(end)} if self.monitor.state == "finished" else None
        self.claim.close(self.marks(), finish)

    @contextmanager
    def _surviving_cancel(self) -> Iterator[None]:
        """A cancellation ends only the running hook, so that the partition still closes and is released."""
        try:
            yield
        except asyncio.CancelledError:
            if self._run.deadline_passed.is_set() or self._running is None:
                raise
            self._running.uncancel()

    def _cancel_after(self, patience: float) -> None:
        if self._running and self._cancel_timer is None:
            self._cancel_timer = asyncio.get_running_loop().call_later(patience, self._cancel, patience)

    def _cancel(self, patience: float) -> None:
        assert self._running is not None
        # Zero patience means the deadline of a move or a stop, which the coordinator reports itself.
        if patience and any(caller.dispatcher.busy_since is not None for caller in self._callers):
            late = StallError(
                f"a hook of partition {self.claim.task} is still running {patience:g} s after the partition "
                f"was lost, at offset {self._marks.position}; it is cancelled if it is async"
            )
            self._run.reporter.report(late, self.context, "hook cut off")
        self._running.cancel()

    def _after_fork(self) -> None:
        """In a forked child. If a hook has forked, the child ends as it leaves that hook."""
        self._guard.forked = True
        self._guard.seal()
        self._marks.after_fork()

    async def _wait_for_former(self, former: asyncio.Task[None]) -> None:
        # Waits even if halted: a third task would otherwise wait only for this one, and overlap the first.
        former.add_done_callback(lambda _: self._guard.wake.set())
        self._caller.dispatcher.busy_since = self._guard.now()
        while not former.done():
            await self._guard.wait()
            if self._guard.halted:
                self.claim.close(self.marks(), None)
        self._caller.dispatcher.busy_since = None

    async def _take_over(self, store: PositionStore) -> None:
        """Also if this processor never calls `checkpoint_in`, as the former owner may have."""
        position = await self.reading.with_retries(partial(store.take_over, self._guard), "taking over")
        if position is None:
            self._guard.seal()
            raise HaltedError
        start = self.reading.start = later_of(self.reading.start, self.claim.generation, position)
        self._marks.resume_at(start.offset)
        self._send_failures.forget_before(store.start)
        if self._repeat_from is not None:
            self._repeat_from = max(self._repeat_from, store.start)

    async def _work(self) -> bool:
        """Return True at the stop position, and False to start over. Raises HaltedError."""
        if self._position_store:
            await self._take_over(self._position_store)
        await self._send_failures.back_off()
        if start := await self.reading.with_retries(self.outbox.start, "starting transactions"):
            self.reading.start = start
            self._marks.resume_at(start.offset)
        if sends := self._to_send_again:
            self._to_send_again = []
            self.outbox.send_again(sends)
            await self.outbox.drain()
            self._guard.check()
        if self._retries:
            await self.reading.with_retries(partial(self._retries.find_deferred, self._marks.position))
        position = None if self._run.retry else await self._instances.start()
        try:
            reader = await self._read_from(position)
            if self._retries and self._run.retry:
                if self._stop_at == math.inf:
                    await self._retries.await_first(reader, self._marks)
                await self._instances.start()
            delivery = self._delivery()
            while True:
                try:
                    await self.reading.check_start(self._identity, self._stop_at)
                    await self._feed(reader, delivery)
                    return True
                except PositionChanged as change:
                    self._caller.failing, self._caller.parked, self._caller.parked_on = None, False, None
                    self.reading.close()
                    reader = await self._read_from(change.position)
                except PositionError as error:
                    if not await self.reading.recover(error):
                        return False
        except HaltedError:
            if self._concurrency:
                await self._concurrency.drain()
            raise
        except EventProcError as error:
            # Trying again could only skip events, so the partition parks at its position.
            self.reading.close()
            self.monitor.error = error
            await self._caller.report(error, "partition parked")
            await self._guard.sleep(math.inf)
            raise
        finally:
            if self._concurrency:
                self._concurrency.cancel()

    async def _feed(self, reader: PartitionReader, delivery: Delivery | KeyConcurrency) -> None:
        """Batch and deliver events up to the stop position. Raises HaltedError, or the reader's failure."""
        reported = None
        settings, guard, caller, stop_at = self._settings, self._guard, self._caller, self._stop_at
        assert self.instance is not None
        size, max_wait = (settings.max_size, settings.max_wait) if delivery.batched else (_CHUNK, 0.0)
        by_thread = isinstance(delivery, Delivery) and not (delivery.batched or delivery.on_loop)
        idle_timeout = settings.idle_timeout if overrides(type(self.instance), "process_idle") else math.inf
        events: list[EventData] = []
        self.monitor.in_hand = lambda: events + delivery.waiting()
        # When to deliver `events` or, if there are none, to call the idle hook.
        due = guard.now() + idle_timeout
        outbox, deliver, retries = self.outbox, self._deliverer(delivery), self._retries
        take = partial(retries.take, reader) if retries else reader.take
        while True:
            await guard.sleep()
            if outbox.full and (outbox.busy or delivery.busy()):
                await outbox.wait()
                continue
            if by_thread:
                size = reader.buffers.events_per_trip
            elif not delivery.batched:
                size = min(_CHUNK, reader.events_in(_CHUNK_BYTES))
            ended = reader.position >= stop_at
            taken = [] if ended else take(size - len(events), same_batch=bool(events))
            if retries and retries.waiting and stop_at < math.inf:
                stop_at = min(stop_at, reader.position)
            if reader.position >= stop_at:
                ended = True
                del taken[bisect_left(taken, stop_at, key=_OFFSET) :]
            if taken and not events:
                due = guard.now() + max_wait
            events += taken
            del taken  # so that the events are freed once they are delivered

            full = len(events) == size or reader.batch_full
            if events and (ended or reader.failure or full or guard.now() >= due):
                self._instances.keep_timings()
                await deliver(events)
                events, due = [], guard.now() + idle_timeout
                continue
            if not events:
                self._marks.skip_to(int(min(reader.position, stop_at)))
                if delivery.busy():
                    await guard.wait(retries.time_left() if retries and not ended else math.inf)
                    due = guard.now() + idle_timeout
                    continue
                if ended or reader.failure:
                    await outbox.drain()  # a send may yet fail, and bring its event back
                    guard.check()
                if ended:
                    return
                if reader.failure:
                    raise reader.failure
                if guard.now() >= due:
                    if error := (await caller.call_hook(self.instance, "process_idle")).error:
                        await caller.report(error, "process_idle failed")
                    due = guard.now() + idle_timeout
            if reader.transient_error is not reported:
                reported = reader.transient_error
                if reader.transient_error:
                    await caller.report(reader.transient_error, "cannot read the partition")
            await guard.wait(min(due - guard.now(), retries.time_left() if retries else math.inf))

    def _deliverer(self, delivery: Delivery | KeyConcurrency) -> Deliver:
        failed, serdes = self._send_failures, self._settings.serdes

        def deliver(events: list[EventData]) -> Awaitable[None]:
            if failed.calls:
                return failed.deliver(events, delivery, self._marks, self.outbox)
            return delivery.deliver(events)

        if not serdes.uses_registry:
            return deliver
        return partial(SchemaWait(serdes, self.claim, self._caller, delivery).deliver, deliver)

    async def _read_from(self, position: EventPosition | None) -> PartitionReader:
        reader = await self.reading.open(position, self._repeat_from)
        self._repeat_from = None
        self._marks.start_at(reader.position, reader.origin)
        self.monitor.state = "running"
        self._logger.info("partition started", offset=reader.position)
        return reader

    def _delivery(self) -> Delivery | KeyConcurrency:
        if not isinstance(self._marks, KeyedMarks):
            parts = self._instances, self._marks, self.outbox, self._caller
            return Delivery(self._run, self.claim, *parts, on_freed=self._return_loan)

        def new_slot() -> Delivery:
            caller = self._new_caller()
            caller.processor = self.instance
            return Delivery(self._run, self.claim, self._instances, self._marks, self.outbox, caller)

        count = self._settings.key_concurrency or 1
        self._concurrency = KeyConcurrency(count, new_slot, self._marks, self._caller)
        self._instances.in_flight = self._concurrency.in_flight
        return self._concurrency

    def _return_loan(self) -> None:
        # After a failed send, what was taken is delivered in parts.
        if self.reading.reader and not self._send_failures.calls:
            self.reading.reader.handled()

    def _new_caller(self) -> HookCaller:
        name = f"eventproc-partition-{self.claim.task}"
        dispatcher = Dispatcher(self._run, self._guard, self._marks, self._cpu_use, name)
        self._callers.append(HookCaller(dispatcher, self._run.reporter, self.context))
        return self._callers[-1]

    async def _wait_for_calls(self) -> None:
        """A hook can outlive the task that awaited it."""
        if self._concurrency:
            await self._concurrency.wait_for_calls()
        for caller in self._callers:
            await caller.dispatcher.wait_for_thread()

    async def _close(self) -> bool:
        """Return whether the instance closed under its lease and without an error."""
        await self._wait_for_calls()
        reason, outcome = self._reason or CloseReason.SHUTDOWN, Outcome(called=False)
        if self.outbox.failures:
            await self._send_failures.count(self.outbox, self._caller)
            await self.outbox.drain()
            await self._send_failures.count(self.outbox, self._caller)
            reason = CloseReason.OWNERSHIP_LOST  # its events come again, so it must not write what it holds
        if reason is not CloseReason.OWNERSHIP_LOST:
            outcome = await self._caller.call_hook(self.instance, "close", reason, gate=Gate.CLOSE)
        if not outcome.called:
            reason = CloseReason.OWNERSHIP_LOST
            self._marks.seal()
            outcome = await self._caller.call_hook(self.instance, "close", reason, gate=Gate.NONE)
        if outcome.error is not None and not self._caller.sent_too_late(outcome.error):
            self._run.reporter.report(outcome.error, self.context, "close failed")
        self._logger.info("partition closed", reason=reason.value, offset=self._marks.position)
        return reason is not CloseReason.OWNERSHIP_LOST and outcome.error is None
