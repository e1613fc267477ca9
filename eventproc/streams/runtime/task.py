"""The life of one claimed task: fence the former owner, restore the state, process, and close.

A task is the same-numbered partition of every input of a topology, repartition topics included.
"""

import asyncio
import math
import time
from contextlib import suppress

from eventproc.coordination.claim import Claim
from eventproc.coordination.messages import Checkpoints, Offsets
from eventproc.coordination.records import Checkpoint, Span
from eventproc.core.worker.data_loss import DataLoss
from eventproc.core.worker.failure_policy import MAX_PAUSE
from eventproc.core.worker.lease_guard import Gate, HaltedError, LeaseGuard
from eventproc.model import forks
from eventproc.model.errors import PositionError, summary
from eventproc.model.positions import CloseReason
from eventproc.model.timing import doubling_pause
from eventproc.streams.errors import LocalStateError, PlacementError
from eventproc.streams.runtime.committer import Committer
from eventproc.streams.runtime.restorer import TaskState
from eventproc.streams.runtime.retries import TaskRetries
from eventproc.streams.runtime.run_context import StreamsRunContext
from eventproc.streams.runtime.status import TaskMonitor
from eventproc.streams.runtime.task_loop import TaskLoop

_FIRST_RETRY = 0.1


class StreamTask:
    def __init__(self, run: StreamsRunContext, claim: Claim) -> None:
        self.claim = claim
        self.context = run.partition_context(claim.task, claim.epoch)
        self.state = TaskState(run, claim.task)
        #: Whether the worker's stop has ended it.
        self.stopped = False
        self._run = run
        self._logger = run.logger.bind(partition=self.context.partition_id, epoch=claim.epoch)
        self._guard = LeaseGuard(claim.lease, run.runtime)
        forks.in_child(self._guard.seal)  # the lease stays the parent's
        self._committer = Committer(run, claim)
        self._retries = TaskRetries()
        self.monitor = TaskMonitor(run, self._guard, self.state, self._committer, self._retries)
        self._serving: asyncio.Task[None] | None = None
        self._restart: tuple[Checkpoints, str] | None = None

    # The coordinator calls these seven from its thread.

    def marks(self) -> Offsets:
        return {topic: at.offset for topic, at in self._committed().items()}

    def checkpoints(self, offsets: Offsets) -> Checkpoints:
        return self._committed()

    def parked(self) -> str | None:
        error, parked = self.monitor.current_error()
        return summary(error) if error and parked else None

    def parked_on(self) -> Span | None:
        return self.monitor.parked_on()

    def wake(self) -> None:
        self._run.on_loop(self._guard.wake_all)

    def revoke(self, reason: CloseReason) -> None:
        self.stopped |= reason is CloseReason.SHUTDOWN and not self.claim.ended
        self._guard.halt()
        self._run.on_loop(self._interrupt)

    def seal(self, patience: float) -> None:
        self._guard.seal()
        self._run.on_loop(self._interrupt)

    @property
    def readable(self) -> bool:
        """Whether its stores are up to date, which after its lease they may not be."""
        return self.state.ready and self._guard.allows(Gate.CLOSE)

    def notice_new_partitions(self) -> None:
        if self.monitor.task_loop and self._has_new_partitions():
            self.monitor.task_loop.end()

    def notice_goal(self, *, stops_changed: bool) -> None:
        if self.monitor.task_loop and stops_changed:
            self.monitor.task_loop.end()
        self._guard.wake.set()

    async def run(self, former: asyncio.Task[None] | None) -> None:
        self._serving = asyncio.create_task(self._serve(former), name="eventproc")
        try:
            await asyncio.wait([self._serving])
            if not self._serving.cancelled():
                self._serving.result()
        finally:
            self._serving.cancel()
            try:
                # First, so that the next owner finds the file free.
                now = time.time()
                await self.state.close(now if self.readable else 0.0)
            except LocalStateError as error:
                self._run.report(self.claim, error, "cannot save the local state")
            finally:
                self._logger.info("task closed")
                if self._restart:
                    self.claim.start_over(*self._restart)
                else:
                    self.claim.close(self.marks(), None)

    def _has_new_partitions(self) -> bool:
        return not self._committer.positions.keys() >= set(self._run.input_partitions(self.claim.task))

    def _committed(self) -> Checkpoints:
        if self._run.plan.transient:
            return {}
        # The positions first, since the ends may be newer than they are, and must not be older.
        inputs = {topic: at for (topic, _), at in self._committer.positions.items()}
        return inputs | self._committer.ends.checkpoints()

    def _interrupt(self) -> None:
        """A running task loop commits before it ends, if it still may. Anything else is cancelled."""
        self._guard.wake_all()
        if self._serving and (self._guard.sealed or self.monitor.task_loop is None):
            self._serving.cancel()

    async def _serve(self, former: asyncio.Task[None] | None) -> None:
        if former and not self._guard.halted:
            await asyncio.wait([former])
        failures, monitor = 0, self.monitor
        with suppress(HaltedError):
            while True:
                before = self._committer.commits
                try:
                    return await self._take_over_and_work()
                except (HaltedError, PlacementError):
                    raise
                except Exception as error:
                    failures = 1 if self._committer.commits > before else failures + 1
                    monitor.note_rollback(error)
                    self._run.report(self.claim, error, "the task failed, and goes back to its last commit")
                    if self._run.plan.transient:  # with no changelog, it cannot know what it has written
                        raise
                    if isinstance(error, LocalStateError):
                        with suppress(LocalStateError):
                            await self.state.close()
                    self.state.ready = False
                    await self._guard.sleep(doubling_pause(_FIRST_RETRY, failures, MAX_PAUSE))

    async def _take_over_and_work(self) -> None:
        run, monitor = self._run, self.monitor
        self._guard.check()
        await self._committer.start()
        monitor.restoring = True
        await self.state.restore(self._committer.ends)
        await run.globals_ready.wait()
        monitor.restoring = False
        self._logger.info("task started", restored=sum(restorer.total for restorer in self.state.restorers))
        while True:
            self._guard.check()
            task_loop = monitor.task_loop = TaskLoop(
                run, self._guard, self.state, self._committer, self._retries
            )
            try:
                if await task_loop.run():
                    break
                if self._has_new_partitions():
                    monitor.task_loop = None
                    await self._committer.start()
            except PositionError as error:
                if await self._recover_position(task_loop, error):
                    return
            finally:
                monitor.task_loop = None
        if self._guard.allows(Gate.WORK):
            run.stop_run()  # it has reached its stop position
            await self._guard.sleep(math.inf)

    async def _recover_position(self, task_loop: TaskLoop, error: PositionError) -> bool:
        """Apply on_data_loss. Return whether the claim has to start over, in a new generation."""
        tp = next(each.topic_partition for each in task_loop.inputs if each.read_failure is error)
        run, positions, (topic, number) = self._run, self._committer.positions, tp
        info = await run.log.describe(topic)
        loss = DataLoss(error, positions[tp].identity, info)
        if loss.spurious:
            return False
        loss.check_policy_applies(run.settings, number)
        at = loss.resume_at(run.settings, f"To go on, choose with on_data_loss={{{loss.kind!r}: ...}}")
        offset = at if isinstance(at, int) else (await run.log.resolve(topic, [number], at))[number]
        moved = Checkpoint(offset, info.identity)
        self._run.report(self.claim, error, "going on by the on_data_loss policy", topic)
        self._retries.pop(tp, None)
        if self._run.plan.transient:
            self._committer.positions = positions | {tp: moved}
            return False
        self._restart = {**self._committed(), topic: moved}, loss.reason
        return True
