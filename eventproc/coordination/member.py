"""One membership of a group: renews the lease and maintains the plan, until it leaves or the lease lapses."""

from msgspec import UNSET

from eventproc.coordination.closed_members import ClosedMembers
from eventproc.coordination.failure_detector import FailureDetector
from eventproc.coordination.load_balancer import LoadBalancer
from eventproc.coordination.messages import Joined
from eventproc.coordination.ownership import Ownerships
from eventproc.coordination.planner import Planner, with_swaps
from eventproc.coordination.records import HOSTED_FORMAT, Assignment, Mark, MemberRecord
from eventproc.coordination.routines import FOREVER, Steps
from eventproc.coordination.state import USABLE_FRACTION, MemberState, WorkerState
from eventproc.coordination.subscriptions import Subscriptions
from eventproc.model.errors import ConfigurationError, DamagedRecordError


class Member(MemberState):
    def __init__(self, worker: WorkerState, member_id: str, now: float) -> None:
        super().__init__(worker, member_id, now)
        self._closed = ClosedMembers(self)
        self.ownerships = Ownerships(self, self._closed)
        self.subscriptions = Subscriptions(self, self._closed)
        self._failure_detector = FailureDetector(self, self._closed)
        self._planner = Planner(self)
        self._balancer = LoadBalancer(self)
        #: The last one sent.
        self.heartbeat = self._new_heartbeat()
        self._heartbeats = self.routines.spawn(self._renew_lease())

    @property
    def departing(self) -> bool:
        return (self.worker.stopping or self.moving) and not self.ownerships

    def beat(self, *, hosted: bool) -> None:
        self.hosted |= hosted and self.carries_marks  # under format 1, others delete what they cannot read
        self.routines.wake(self._failure_detector.polling)
        if self.registered:
            self.send_heartbeat()

    def _renew_lease(self) -> Steps[None]:
        """Write a heartbeat every interval. Once stored, it extends the lease and checkpoints all tasks."""
        key, version = self.keys.member(self.id), None
        while not self.departing:
            sent, self._heartbeat_wanted = self.now, False
            heartbeat = self.heartbeat = self._new_heartbeat()
            if self.worker.store_checked:
                version = yield from self.store.write(key, heartbeat, version)
            else:
                try:
                    version = yield from self.store.check(self.keys, self.id, heartbeat)
                except (ConfigurationError, DamagedRecordError) as error:
                    return self.store.report(key, error, None)
                self.worker.store_checked = True
            if self.departing:
                return
            if version is None:
                self.worker.refused_heartbeat = key, heartbeat
                return self.end("another worker found its heartbeat overdue")
            # Counted from the first attempt, because any attempt may be the one that was stored.
            self.lease.until = sent + self.config.lease_duration * USABLE_FRACTION
            if not self.registered:
                self.registered = True
                self.subscriptions.update()
                self._planning = self.routines.spawn(self._maintain_plan())
            for task, ownership in self.ownerships.items():
                ownership.confirm_mark(heartbeat.mark(task))
            while self.now < sent + self.config.interval and not self._heartbeat_wanted:
                yield sent + self.config.interval

    def _new_heartbeat(self) -> MemberRecord:
        marks: dict[str, dict[int, Mark]] = {}
        for (topic, partition), mark in self.marks.items():
            marks.setdefault(topic, {})[partition] = mark
        return MemberRecord(
            format=HOSTED_FORMAT if self.hosted else 2 if marks else 1,
            lease_duration=self.config.lease_duration,
            closed=False,
            address=self.config.address,
            advertised=self.config.advertised or UNSET,
            healthy=self.worker.healthy,
            marks=marks,
            load=self._balancer.load(),
        )

    def _maintain_plan(self) -> Steps[None]:
        """The member's only reader and writer of the plan, so that `plan` never goes back in time."""
        conflicts = 0
        if self.worker.refused_heartbeat:
            # If its record was deleted, this puts the marks back before anyone looks for them.
            yield from self._closed.close(*self.worker.refused_heartbeat, version=None)
            self.worker.refused_heartbeat = None
        yield from self.subscriptions.first_attempts()
        while not self.ended:
            if self._plan_wanted:
                try:
                    yield from self._read_plan()
                except DamagedRecordError:
                    if self.departing:
                        break
                    self._plan_wanted = True
                    yield self.now + self.config.interval
            elif self.departing and not self.lists(self.id):
                break
            elif (revised := self._revised_plan()) != self.plan:
                version = yield from self.store.write(self.keys.plan, revised, self.plan_version)
                if version is None:
                    conflicts += 1
                    self._plan_wanted = True
                    yield from self.store.back_off(conflicts)
                else:
                    conflicts = 0
                    self._adopt(revised, version)
            else:
                conflicts = 0  # the member that won the conflict made the same change
                yield self._planner.upgrade_at if self._planner.upgrade_at > self.now else FOREVER
        if not self.ended:
            yield from self.store.delete(self.keys.member(self.id))
            self.end("it left")

    def _read_plan(self) -> Steps[None]:
        self._plan_wanted = False
        self._reads_begun += 1
        plan, version = yield from self.store.read(Assignment, self.keys.plan)
        self.store.clear_problem(self.keys.plan)
        self._reads_done = self._reads_begun
        self.routines.wake_all(self._plan_waiters)
        if version != self.plan_version:
            self._adopt(plan, version)

    def _revised_plan(self) -> Assignment:
        asked_for, self._asked_for = self._asked_for, None
        revised = self._planner.revise(self.subscriptions.first_counts(), asked_for)
        proposed, self._proposed = self._proposed, None
        if (
            proposed
            and proposed[1] == self.plan_version
            and revised == self.plan
            and not revised.changing_topics()
        ):
            return with_swaps(revised, proposed[0])
        return revised

    def _adopt(self, plan: Assignment | None, version: str | None) -> None:
        self._balancer.note(self.plan, plan)
        self.plan, self.plan_version = plan, version
        self.assigned = {task for task, owner in plan.wanted().items() if owner == self.id} if plan else set()
        self._closed.forget()
        self.retired.intersection_update(plan.closed if plan else ())
        if plan and plan.shared:
            self.worker.shared = True
        if plan and self.id in plan.members:
            self.subscribed = set(plan.topics_of(plan.members[self.id]))
            if not self.joined:
                self.joined = True
                self.emit(Joined(self.id))
                self._failure_detector.start()
                self._balancer.start()
            self.ownerships.stop_positions.note(plan)
            self._failure_detector.note(plan)
            self.ownerships.reconsider()
        elif self.joined and not self.departing:
            self.end("the group's plan no longer lists it")
