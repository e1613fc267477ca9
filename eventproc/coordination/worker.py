"""The lease protocol's state machine. It does no I/O and reads no clock."""

import itertools
import random
from collections.abc import Callable, Mapping

from eventproc.coordination import messages as m
from eventproc.coordination.member import Member
from eventproc.coordination.messages import Checkpoints, Offsets
from eventproc.coordination.ownership import Ownership, OwnershipState
from eventproc.coordination.records import Span, TaskId, TaskReport
from eventproc.coordination.routines import FOREVER
from eventproc.coordination.state import WorkerState
from eventproc.model.errors import OwnershipLostError

_MAX_FORMER_MEMBERS = 8


class Worker(WorkerState):
    """One worker of a group. Each time its lease lapses, it starts a new `Member`.

    A driver calls any of the input methods, and then `step(now)` with a time read after those inputs arrived.
    It makes the store calls that `step` returns, drains `actions`, and steps again by `deadline`.
    """

    def __init__(
        self,
        config: m.WorkerConfig,
        topics: Mapping[str, int],
        now: float,
        rng: random.Random,
        wall_time: Callable[[], float],
    ) -> None:
        super().__init__(config, topics, rng, wall_time)
        self._numbers = itertools.count(1)
        self.member = self._new_member(now)

    @property
    def deadline(self) -> float:
        member = self.member
        return FOREVER if member.ended else min(member.routines.deadline, member.lease.until)

    def step(self, now: float) -> list[tuple[int, m.StoreCall]]:
        member = self.member
        if member.ended:
            return []
        # Checked before any reply is handled: a lapse is final, even if a heartbeat turns out to be stored.
        if now >= member.lease.until:
            member.end("no heartbeat was stored in time")
        member.routines.now = now
        member.routines.run()
        if member.ended:
            self._drop(member, now)
            return self.step(now)
        calls, member.routines.calls = member.routines.calls, []
        return calls

    def reply(self, call_id: int, result: object) -> None:
        self.member.routines.resume(call_id, result)

    def set_start(self, task: TaskId, start: Checkpoints | Exception) -> None:
        """Answer NeedStart. After an exception, NeedStart is sent again an interval later."""
        if ownership := self.member.ownerships.get(task):
            ownership.set_start(start)

    def mark(self, task: TaskId, epoch: int, marks: Checkpoints) -> None:
        """Write these checkpoints, if they are ahead of the stored ones."""
        if ownership := self._ownership(task, epoch):
            ownership.mark(marks)

    def note_parked(self, task: TaskId, epoch: int, error: str | None, span: Span | None = None) -> None:
        """Store the error on which the task is parked, for operators to see. None clears it."""
        if ownership := self._ownership(task, epoch):
            ownership.note_parked(error, span)

    def note_report(self, task: TaskId, epoch: int, report: TaskReport) -> None:
        if ownership := self._ownership(task, epoch):
            ownership.note_report(report)

    def closed(self, task: TaskId, epoch: int, marks: Checkpoints, reached: Offsets | None = None) -> None:
        """The task has closed, with these final marks. `reached` is set if it is at its stop position."""
        if ownership := self._ownership(task, epoch):
            ownership.mark(marks)
            ownership.closed(reached)

    def start_over(self, task: TaskId, epoch: int, checkpoints: Checkpoints, why: str) -> None:
        """Like `closed`, but the release resets the task to these checkpoints."""
        if ownership := self._ownership(task, epoch):
            ownership.start_over(checkpoints, why)

    def set_topics(self, topics: Mapping[str, int]) -> None:
        """Serve these topics, with these task counts. A lower count never shrinks the plan."""
        changed, self.topics = topics.keys() != self.topics.keys(), dict(topics)
        if changed and self.member.registered:
            self.member.subscriptions.update()
            self.member.ownerships.reconsider()
        self.member.wake_planner()

    def set_stalled(self, stalled: bool) -> None:
        """A stalled worker keeps its lease and gives up its tasks."""
        self.stalled = stalled
        self.member.ownerships.reconsider()

    def beat(self, *, hosted: bool) -> None:
        """Send the heartbeat and list the fleet now, together with the host's other workers."""
        self.member.beat(hosted=hosted)

    def stop(self) -> None:
        self.stopping = True
        if self.member.registered:
            self.member.ownerships.reconsider()
        else:
            self.member.end("it stopped")
            self.actions.append(m.Left())

    def _ownership(self, task: TaskId, epoch: int) -> Ownership | None:
        ownership = self.member.ownerships.get(task)
        return ownership if ownership and ownership.holds(epoch) else None

    def _new_member(self, now: float) -> Member:
        return Member(self, f"{self.config.worker_id}-{next(self._numbers)}", now)

    def _drop(self, member: Member, now: float) -> None:
        self.actions.extend(
            m.Ended(task)
            for task, ownership in member.ownerships.items()
            if ownership.state is not OwnershipState.CLAIMING
        )
        if member.joined and not member.departing:
            causes = "".join(f" ({error})" for error in itertools.islice(member.store.problems.values(), 1))
            lapse = OwnershipLostError(
                f"this worker's lease has ended because {member.ended}{causes}, so it has dropped its "
                "partitions. If the process was paused or the store is slow, raise lease_duration"
            )
            self.actions.append(m.Problem(lapse))
        if self.stopping:
            self.actions.append(m.Left())
            return
        # The next member takes this one out of the plan as it joins, so nobody waits for the lease to expire.
        if member.registered:
            latest = [*self.former_heartbeats.items(), (member.id, member.heartbeat)]
            self.former_heartbeats = dict(latest[-_MAX_FORMER_MEMBERS:])
        self.member = self._new_member(now)
