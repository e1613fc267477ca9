"""The life of one claimed partition: make the instance, feed it, close it."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from eventproc.coordination.claim import Claim
from eventproc.coordination.coordinator import STALL_LEASES
from eventproc.coordination.messages import Checkpoints, Offsets
from eventproc.coordination.records import Checkpoint
from eventproc.core.attempts import Attempts, HaltedError
from eventproc.core.delivery import Delivery
from eventproc.core.dispatch import Dispatcher, Gate, Outcome
from eventproc.core.feed import Feed
from eventproc.core.marks import Marks
from eventproc.core.partition_processor import (
    PartitionProcessor,
    check_class,
    has_plain_handler,
    has_plain_hook,
)
from eventproc.core.status import PartitionStatus, State
from eventproc.core.surroundings import Surroundings
from eventproc.logs.buffers import PartitionReader, out_of_range, wait_for_event
from eventproc.model.errors import EventProcError, PositionError, StallError, summary
from eventproc.model.positions import CloseReason, EventPosition, check_position
from eventproc.model.timing import clock


class PartitionTask:
    def __init__(self, shared: Surroundings, claim: Claim, identity: str | None, stop_at: int | None) -> None:
        settings = self._settings = shared.settings
        self._shared = shared
        self._topic = settings.connection.topic
        self._identity = identity
        self._stop_at = math.inf if stop_at is None else stop_at
        self._marks = Marks(claim, self._topic, durable=shared.durable, auto=settings.auto_checkpoint)
        self.claim = claim
        self.context = shared.context(claim.task, claim.epoch, self._marks)
        self._logger = shared.logger.bind(partition=self.context.partition_id, epoch=claim.epoch)
        name = f"eventproc-partition-{claim.task}"
        self._dispatcher = Dispatcher(claim.lease, self._marks, settings.scheduler, name)
        self._wake = asyncio.Event()
        self._attempts = Attempts(self._dispatcher, self._wake, shared.reporter, self.context)
        self._state: State = "starting"
        self._reason: CloseReason | None = None
        self._error: Exception | None = None
        self.stall: StallError | None = None
        self.reader: PartitionReader | None = None
        self._running: asyncio.Task[None] | None = None
        self._cut_off: asyncio.TimerHandle | None = None

    # The coordinator calls these five from its thread.

    def marks(self) -> dict[str, int]:
        return self._marks.offsets()

    def checkpoints(self, offsets: Offsets) -> Checkpoints:
        return {self._topic: Checkpoint(offsets[self._topic], self._identity)}

    def parked(self) -> str | None:
        error = self._error or (self._attempts.failing if self._attempts.parked else None)
        return None if error is None else summary(error)

    def revoke(self, reason: CloseReason) -> None:
        self._reason = self._reason or reason
        self._dispatcher.halted = True
        self._shared.on_loop(self._wake.set)

    def seal(self, patience: float) -> None:
        self._dispatcher.sealed = True
        self.revoke(CloseReason.OWNERSHIP_LOST)
        self._marks.seal()
        self._shared.on_loop(partial(self._cancel_after, patience))

    def status(self) -> PartitionStatus:
        position, reader = self._marks.handled + 1, self.reader
        state = self._state
        if self._dispatcher.halted and state != "finished":
            state = "closing"
        elif self._attempts.failing is not None:
            state = "parked" if self._attempts.parked else "retrying"
        return PartitionStatus(
            state=state,
            position=position,
            checkpoint=self.claim.stored[self._topic] if self._shared.durable else None,
            lag=max(0, reader.end - position) if reader and reader.end is not None else None,
            error=self.stall or self._error or self._attempts.failing or (reader.trouble if reader else None),
        )

    def check_progress(self) -> None:
        since, limit = self._dispatcher.busy_since, STALL_LEASES * self._settings.lease_duration
        if since is None or clock() - since <= limit:
            self.stall = None
        elif self.stall is None:
            self.stall = StallError(
                f"a hook of partition {self.claim.task} has been running for over {limit:g} s, at offset "
                f"{self._marks.handled + 1}; give the calls in it a time-out"
            )
            self._shared.reporter.report(self.stall, self.context, "partition stalled")

    async def run(self, former: asyncio.Task[None] | None) -> None:
        """`former` ran this partition before in this process, and may still be in a hook."""
        try:
            if former:
                await self._outwait(former)
            self._running = asyncio.current_task()
            await self._work_and_close()
            self._release()
            await self._dispatcher.wait_for_thread()  # if `close` was cut off, the next task waits too
        except asyncio.CancelledError:
            raise
        except BaseException:  # the run is about to fail, and should not wait for this partition
            self._release()
            raise
        finally:
            if self._cut_off:
                self._cut_off.cancel()
            self._running = self._attempts.processor = None
            self._dispatcher.close()

    async def _work_and_close(self) -> None:
        reached = False
        with self._surviving_cancel():
            try:
                await self._work()
                reached = True
            except HaltedError:  # with no reason given, it saw the lease end before the coordinator did
                self._reason = self._reason or CloseReason.OWNERSHIP_LOST
        if self.reader:
            self.reader.close()
        closed = None
        with self._surviving_cancel():
            closed = await self._close()
        with self._surviving_cancel(), suppress(HaltedError):
            if closed and reached:
                self._state = "finished"
            elif self._reason is None:
                # Nobody asked for this, so it will be claimed again and repeat what was not marked.
                await asyncio.sleep(0)  # if the whole loop is ending, the run says so now
                self._attempts.check_halt()
                if not reached or closed is None:
                    stray = EventProcError("a hook was cancelled from outside, so the partition starts again")
                    self._shared.reporter.report(stray, self.context, "partition interrupted")
                await self._attempts.sleep(self._settings.interval)

    def _release(self) -> None:
        self._marks.seal()
        finish = {self._topic: self._marks.handled + 1} if self._state == "finished" else None
        self.claim.close(self.marks(), finish)

    @contextmanager
    def _surviving_cancel(self) -> Iterator[None]:
        """A cancellation ends only the hook in hand, so that the partition still closes and is released."""
        try:
            yield
        except asyncio.CancelledError:
            if self._shared.out_of_time.is_set() or self._running is None:
                raise
            self._running.uncancel()

    def _cancel_after(self, patience: float) -> None:
        if self._running and self._cut_off is None:
            self._cut_off = asyncio.get_running_loop().call_later(patience, self._running.cancel)

    async def _outwait(self, former: asyncio.Task[None]) -> None:
        # Waits even if halted: a third task would otherwise wait only for this one, and overlap the first.
        former.add_done_callback(lambda _: self._wake.set())
        self._dispatcher.busy_since = clock()
        while not former.done():
            await wait_for_event(self._wake, None)
            if self._dispatcher.halted:
                self.claim.close(self.marks(), None)
        self._dispatcher.busy_since = None

    async def _work(self) -> None:
        """Return at the stop position, or raise HaltedError."""
        processor = await self._attempts.until_done("factory", self._make_instance)
        if has_plain_hook(type(processor)):
            self._dispatcher.prepare_thread()
        position = await self._attempts.until_done(
            "initialize", partial(self._attempts.call_hook, processor, "initialize")
        )
        self._attempts.processor = processor
        try:
            start = await self._start_offset(position)
            self.reader = self._shared.log.read(self._topic, self.claim.task, start, self._wake)
            self._marks.start_at(start, self.reader.origin)
            self._state = "running"
            self._logger.info("partition started", offset=start)
            parts = self._marks, self._dispatcher, self._attempts
            feed = Feed(
                self._settings, *parts, Delivery(self._shared, processor, *parts), self._wake, self._stop_at
            )
            await feed.run(processor, self.reader)
        except EventProcError as error:
            # Trying again could only skip events, so the partition keeps its place and says why it stands.
            if self.reader:
                self.reader.close()
            self._state, self._error = "parked", error
            await self._attempts.report(error, "partition parked")
            await self._attempts.sleep(math.inf)

    async def _start_offset(self, chosen: EventPosition | None) -> int:
        checkpoint = self.claim.checkpoints[self._topic]
        if checkpoint.identity != self._identity:
            raise PositionError(
                f"the checkpoint of partition {self.claim.task} is from another topic named "
                f"{self._topic!r}, on another cluster or since recreated, so resuming could skip events; "
                "use a new consumer group, or the store that belongs to this log"
            )
        start = checkpoint.offset
        if chosen is not None:
            check_position("what initialize() returns, if anything,", chosen)
            start = await self._resolve(chosen)
        # A fetch would notice an offset past the end, but a job that starts past its stop makes none.
        if start > self._stop_at and start > (end := await self._resolve(EventPosition.latest())):
            first = await self._resolve(EventPosition.earliest())
            raise out_of_range(self._topic, self.claim.task, start, first, end)
        return start

    async def _close(self) -> bool:
        """Return whether the instance closed under its lease and without an error."""
        reason, outcome = self._reason or CloseReason.SHUTDOWN, Outcome(called=False)
        if reason is not CloseReason.OWNERSHIP_LOST:
            outcome = await self._attempts.call_hook(
                self._attempts.processor, "close", reason, gate=Gate.CLOSE
            )
        if not outcome.called:
            reason = CloseReason.OWNERSHIP_LOST
            self._marks.seal()
            outcome = await self._attempts.call_hook(
                self._attempts.processor, "close", reason, gate=Gate.NONE
            )
        if outcome.error is not None:
            self._shared.reporter.report(outcome.error, self.context, "close failed")
        self._logger.info("partition closed", reason=reason.value, offset=self._marks.handled + 1)
        return reason is not CloseReason.OWNERSHIP_LOST and outcome.error is None

    async def _make_instance(self) -> Outcome:
        def make() -> PartitionProcessor:
            processor = self._settings.factory(self.context)
            check_class(type(processor))
            PartitionProcessor.__init__(processor, self.context)  # in case the subclass did not
            return processor

        return await self._dispatcher.call(make, on_loop=not has_plain_handler(self._settings.factory))

    async def _resolve(self, position: EventPosition) -> int:
        async def attempt() -> Outcome:
            try:
                offsets = await self._shared.log.resolve(self._topic, [self.claim.task], position)
            except EventProcError as error:
                return Outcome(error=error)
            return Outcome(value=offsets[self.claim.task])

        return int(await self._attempts.until_done("reading", attempt))
