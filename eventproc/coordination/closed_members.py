"""The records of members whose lease is over. They hold the last marks, so they outlast their members."""

from msgspec.structs import replace

from eventproc.coordination.records import (
    HOSTED_FORMAT,
    Keys,
    MemberRecord,
    PartitionRecord,
    TaskId,
    with_mark,
)
from eventproc.coordination.routines import Routine, Steps
from eventproc.coordination.state import MemberState
from eventproc.model.errors import DamagedRecordError


class ClosedMembers:
    def __init__(self, member: MemberState) -> None:
        self._member = member
        # A member's tasks are taken over together, and they share one read of its record.
        self._final: dict[str, MemberRecord | None] = {}
        self._waiters: dict[str, list[Routine]] = {}

    def close(self, key: str, record: MemberRecord, version: str | None) -> Steps[bool]:
        """Mark the record closed. The write is conditional: either it or the next heartbeat fails."""
        return (yield from self._member.store.write(key, replace(record, closed=True), version)) is not None

    def last_heartbeat(self, owner: str, task: TaskId) -> Steps[MemberRecord | None]:
        """The final record of an owner that is out of the plan. Raises DamagedRecordError."""
        member = self._member
        record = yield from self._read_once(member.keys, owner)
        if record is None and member.shared:  # it may have died before the topic moved to the shared fleet
            record = yield from self._read_once(Keys(task.topic, member.config.group), owner)
        return record

    def forget(self) -> None:
        self._final.clear()

    def retire(self, keys: Keys, other: str) -> Steps[None]:
        """Delete the record of a member that is out of the plan, once its marks are in the tasks' records."""
        member = self._member
        left: list[TaskId] | None = None
        while True:
            try:
                record = yield from self._read_final(keys, other)
            except DamagedRecordError:
                pass  # the tasks that need it report it
            else:
                if record is None:
                    break
                # The first pass only waits, since most of the tasks are about to be claimed.
                left = record.tasks() if left is None else (yield from self._release(other, record, left))
                if not left:
                    break
            yield from member.routines.pause(member.config.interval)
        yield from member.store.delete(keys.member(other))

    def _release(self, owner: str, heartbeat: MemberRecord, tasks: list[TaskId]) -> Steps[list[TaskId]]:
        """Release on the owner's behalf those tasks that it still has. Return the ones to try again."""
        member, left = self._member, []
        for task in tasks:
            key = member.partition_key(task)
            try:
                record, version = yield from member.store.read_quietly(PartitionRecord, key)
            except DamagedRecordError:
                left.append(task)
                continue
            if record and record.owner == owner:
                record = with_mark(record, heartbeat.mark(task))
                release = replace(record, owner=None, released_for=record.why_free)
                if (yield from member.store.write(key, release, version)) is None:
                    left.append(task)
        return left

    def _read_once(self, keys: Keys, other: str) -> Steps[MemberRecord | None]:
        routines, key = self._member.routines, keys.member(other)
        while key in self._waiters:
            yield from routines.wait_in(self._waiters[key])
        if key not in self._final:
            self._waiters[key] = []
            try:
                self._final[key] = yield from self._read_final(keys, other)
            finally:
                routines.wake_all(self._waiters.pop(key))
        return self._final[key]

    def _read_final(self, keys: Keys, other: str) -> Steps[MemberRecord | None]:
        """Closes the record if it is open, or a late heartbeat could add marks after we have read them."""
        member, key = self._member, keys.member(other)
        seen, since = None, member.now
        while True:
            asked = member.now
            try:
                record, version = yield from member.store.read_quietly(MemberRecord, key)
            except DamagedRecordError:
                if (own := member.worker.former_heartbeats.get(other)) is None:
                    raise
                # Mended for the others' sake. If the store cannot, they wait until we release its tasks.
                yield from self.close(key, own, (yield from member.store.list(key)).get(key))
                return own
            if record is None or record.closed:
                return record
            if version != seen:
                seen, since = version, member.now
            # A release that cannot read the record may have taken a live member out of the plan.
            may_live = record.format == HOSTED_FORMAT and other not in member.worker.former_heartbeats
            if may_live and asked < since + record.lease_duration:
                yield from member.routines.pause(member.config.interval / 4)
            elif (yield from self.close(key, record, version)):
                return record
