"""Opens one claim's reader at the right offset, and recovers when the log has lost that offset."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from eventproc.coordination.claim import Claim
from eventproc.coordination.records import Checkpoint
from eventproc.core.processor.dispatch import HookCaller, Outcome
from eventproc.core.processor.run_context import ProcessorRunContext
from eventproc.core.worker.data_loss import DataLoss
from eventproc.logs.base import same_topic
from eventproc.logs.buffers import PartitionReader
from eventproc.logs.errors import out_of_range, recreated
from eventproc.model.errors import EventProcError, PositionError
from eventproc.model.positions import EventPosition, check_position

_T = TypeVar("_T")


class ReadPosition:
    def __init__(self, run: ProcessorRunContext, claim: Claim, start: Checkpoint, caller: HookCaller) -> None:
        self.reader: PartitionReader | None = None
        self.start = start
        self._run = run
        self._topic = run.settings.connection.topic
        self._partition = claim.task
        self._caller = caller
        self._own_offsets = False
        self._restart: tuple[DataLoss, Checkpoint] | None = None

    async def open(self, chosen: EventPosition | None, at_most: int | None) -> PartitionReader:
        """Start at the checkpoint, or at what `initialize` has chosen, as far as `at_most` allows."""
        start = self.start.offset
        if chosen is not None:
            start, self._own_offsets = await self.offset_of(chosen), chosen._kind == "offset"  # noqa: SLF001
            start = start if at_most is None else min(start, at_most)
        wake = self._caller.guard.wake
        reader = self.reader = self._run.log.read(self._topic, self._partition, start, wake)
        reader.origin = self._run.settings.serdes.bind(reader.origin)
        reader.expect(self.start.identity, self.start.leader_epoch if start == self.start.offset else None)
        return reader

    async def offset_of(self, chosen: EventPosition) -> int:
        check_position("what initialize() returns, if anything,", chosen)
        return await self._resolve(chosen)

    async def check_start(self, identity: str | None, stop_at: float) -> None:
        """A fetch would notice a lost offset, but a job that starts at its stop position never fetches."""
        assert self.reader is not None
        if (start := self.reader.position) >= stop_at and not same_topic(self.start.identity, identity):
            raise recreated(self._topic, self._partition, start)
        if start > stop_at and start > (end := await self._resolve(EventPosition.latest())):
            first = await self._resolve(EventPosition.earliest())
            raise out_of_range(self._topic, self._partition, start, first, end)

    def close(self) -> None:
        if self.reader:
            self.reader.close()

    def checkpoint(self, offset: int) -> Checkpoint:
        """The checkpoint to store for `offset`. Any thread may call this."""
        if self.reader is None:
            return self.start if offset == self.start.offset else Checkpoint(offset, self.start.identity)
        return Checkpoint(offset, self.reader.identity, self.reader.epoch_before(offset))

    async def recover(self, error: PositionError) -> bool:
        """Apply on_data_loss. Return True to read on, or False to `restart` the claim. Raises to park."""
        reader, log = self.reader, self._run.log
        assert reader is not None
        info = await self.with_retries(lambda: log.describe(self._topic))
        if not same_topic(reader.identity, info.identity):
            error = recreated(self._topic, self._partition, reader.position)
        loss = DataLoss(error, reader.identity, info)
        if loss.spurious:
            reader.resume_from(reader.position)
            return True

        loss.check_policy_applies(self._run.settings, self._partition)
        advice = f"Use `eventproc checkpoints reset`, or choose with on_data_loss({loss.kind}=...)"
        target = loss.resume_at(self._run.settings, advice)
        if self._own_offsets and loss.kind != "deleted":
            raise PositionError(
                f"{error}. initialize() keeps the offsets, so correct those, and then reset the checkpoint"
            )

        offset = target if isinstance(target, int) else await self._resolve(target)
        await self._caller.report(error, "going on by the on_data_loss policy", offset=offset)
        if loss.kind == "deleted":
            reader.resume_from(max(offset, reader.position))
            return True
        self._restart = loss, Checkpoint(offset, info.identity)
        return False

    def restart(self, checkpoint: int) -> tuple[Checkpoint, str] | None:
        """Where the next claim starts and why, if `recover` asked for one. `checkpoint` is the marked one."""
        if self._restart is None:
            return None
        loss, target = self._restart
        if loss.cut_at is not None and checkpoint < loss.cut_at:
            target = Checkpoint(checkpoint, target.identity)  # redo the unmarked events before the cut
        return target, loss.reason

    async def _resolve(self, position: EventPosition) -> int:
        offsets = await self.with_retries(
            lambda: self._run.log.resolve(self._topic, [self._partition], position)
        )
        return offsets[self._partition]

    async def with_retries(self, request: Callable[[], Awaitable[_T]], what: str = "reading") -> _T:
        async def attempt() -> Outcome:
            self._caller.guard.check()
            try:
                return Outcome(value=await request())
            except EventProcError as error:
                return Outcome(error=error)

        result: _T = await self._caller.until_done(what, attempt)
        return result
