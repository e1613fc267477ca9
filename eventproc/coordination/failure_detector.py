"""Detects members whose heartbeat has stopped, closes their records, and removes them from the group."""

from dataclasses import dataclass

from eventproc.coordination.closed_members import ClosedMembers
from eventproc.coordination.messages import SkipsChanged
from eventproc.coordination.records import Assignment, MemberRecord, Skips
from eventproc.coordination.routines import Routine, Steps
from eventproc.coordination.state import MemberState
from eventproc.model.errors import DamagedRecordError


@dataclass
class _LastSeen:
    #: None while no record has been seen.
    version: str | None
    #: When a reply first showed this version. The heartbeat was sent before then.
    since: float
    routine: Routine | None = None


class FailureDetector:
    def __init__(self, member: MemberState, closed: ClosedMembers) -> None:
        self._member = member
        self._closed = closed
        self._seen: dict[str, _LastSeen] = {}
        #: Wake it to list the fleet early.
        self.polling: Routine | None = None

    def start(self) -> None:
        self.polling = self._member.routines.spawn(self._poll_members())

    def note(self, plan: Assignment) -> None:
        """Watch every member of the plan, even one that listings miss, and wake all the watchers."""
        for other in *plan.members, *plan.closed:
            if other not in self._seen and other not in self._member.retired:
                self._note_heartbeat(other, None)
        for seen in self._seen.values():
            self._member.routines.wake(seen.routine)

    def _poll_members(self) -> Steps[None]:
        member = self._member
        while True:
            began = member.now
            versions = yield from member.store.list(member.keys.fleet)
            for key, version in versions.items():
                if key.startswith(member.keys.members):
                    self._note_heartbeat(key.removeprefix(member.keys.members), version)
            if versions.get(member.keys.plan) != member.plan_version:
                member.refresh_plan()
            if versions.get(member.keys.skips) != member.worker.skips_version and member.config.reset is None:
                yield from self._read_skips()
            if member.now < began + member.config.interval:
                yield began + member.config.interval

    def _read_skips(self) -> Steps[None]:
        """Here, because the same listing shows that they have changed."""
        member = self._member
        try:
            skips, member.worker.skips_version = yield from member.store.read(Skips, member.keys.skips)
        except DamagedRecordError:
            member.worker.skips_version = "damaged"  # so that it is read again, also once it is deleted
            return
        member.store.clear_problem(member.keys.skips)
        member.emit(SkipsChanged(skips.requests if skips else []))

    def _note_heartbeat(self, other: str, version: str | None) -> None:
        member = self._member
        if other == member.id:
            return
        if other not in self._seen:
            seen = self._seen[other] = _LastSeen(version, member.now)
            seen.routine = member.routines.spawn(self._watch(other, seen))
        elif (seen := self._seen[other]).version != version:
            seen.version, seen.since = version, member.now

    def _watch(self, other: str, seen: _LastSeen) -> Steps[None]:
        member = self._member
        key = member.keys.member(other)
        while other not in member.dead and not self._is_closed(other):
            # A record that the plan lacks belongs to a worker that is joining, or died while it was.
            entry = member.plan.members.get(other) if member.plan else None
            duration = entry.lease_duration if entry else member.config.lease_duration
            if member.now < seen.since + duration:
                yield seen.since + duration
                continue
            # Not the time of the reply: a host may renew the lease meanwhile, and the close would not fail.
            asked = member.now
            try:
                record, version = yield from member.store.read(MemberRecord, key)
            except DamagedRecordError:
                if (yield from self._outwait_damaged_record(other, seen, duration if entry else None)):
                    break
                continue
            if record is None and not member.lists(other) and not self._is_closed(other):
                del self._seen[other]
                return
            if record and record.closed:
                break
            if version != seen.version or (record is None and entry is None):
                self._note_heartbeat(other, version)
                member.refresh_plan()
            elif record and asked < seen.since + record.lease_duration:
                yield seen.since + record.lease_duration
            else:
                record = record or MemberRecord(lease_duration=duration, closed=True)
                if (yield from self._closed.close(key, record, version)):
                    break

        member.dead.add(other)
        retired = False
        # One that died as it joined can appear in the plan while its record is being deleted.
        while member.lists(other) or not retired:
            if member.lists(other):
                member.refresh_plan()
                yield member.now + member.config.interval
            else:
                yield from self._closed.retire(member.keys, other)
                retired = True
        member.dead.discard(other)
        member.retired.add(other)
        member.wake_planner()
        del self._seen[other]

    def _is_closed(self, other: str) -> bool:
        return self._member.plan is not None and other in self._member.plan.closed

    def _outwait_damaged_record(self, other: str, seen: _LastSeen, lease: float | None) -> Steps[bool]:
        """Return whether its member is certainly dead. `lease` is None for one that the plan lacks."""
        member, damaged = self._member, seen.version
        key = member.keys.member(other)
        if lease is None:  # it blocks nobody
            yield from member.routines.pause(member.config.interval)
            member.store.clear_problem(key)
            while seen.version == damaged and not member.lists(other):
                yield from member.routines.pause(member.config.interval)
            return False
        # It cannot be closed, so allow one more lease for a heartbeat in flight, and see that none landed.
        yield from member.routines.pause(lease)
        member.store.clear_problem(key)
        try:
            yield from member.store.read_quietly(MemberRecord, key)
        except DamagedRecordError:
            if seen.version != damaged:
                return False
            if not member.carries_marks:  # so there is nothing in it to lose
                yield from member.store.delete(key)
            return True
        return False
