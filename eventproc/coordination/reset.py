"""Gives a task new checkpoints, which may lie behind its old ones."""

from msgspec.structs import replace

from eventproc.coordination.messages import Checkpoints, GoalReached
from eventproc.coordination.records import PartitionRecord
from eventproc.coordination.routines import Steps
from eventproc.coordination.tenure import Tenure

_WHY = "reset"


class Reset(Tenure):
    """Waits for a borrowed task as any claimer does. One write then claims, resets and releases it."""

    def _start_for(self, record: PartitionRecord) -> Steps[Checkpoints]:
        yield from ()
        return self._member.worker.to_reset[self._task]

    def _claim_of(self, record: PartitionRecord, start: Checkpoints) -> PartitionRecord:
        # A write of ours can land unseen and be built on. A second reset would undo the work done since.
        if any(move.to.startswith(f"{self._member.config.worker_id}-") for move in record.moves):
            return record
        claim = super()._claim_of(record, start)
        return replace(
            claim,
            owner=None,
            generation=record.generation + 1,
            checkpoints={**record.checkpoints, **start},
            released_for=_WHY,
            finish=None,
            moves=[*claim.moves[:-1], replace(claim.moves[-1], why=f"borrowed for a {_WHY}")],
        )

    def _hold(self) -> Steps[None]:
        yield from ()
        del self._member.worker.to_reset[self._task]
        if not self._member.worker.to_reset:
            self._member.emit(GoalReached())
