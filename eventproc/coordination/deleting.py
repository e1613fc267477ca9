"""Deletes a group on one topic, and keeps workers away meanwhile.

The deleter joins the plan and borrows every task, as a reset does. So a worker that starts meanwhile waits,
and joins a new group once the plan is deleted. For that, the plan has to be deleted after the checkpoints.

If the topic is in the shared fleet, the deleter joins both plans. Its entry in the topic's own plan keeps
workers from subscribing, and that in the shared plan stops one that was just about to. The topic's own plan
is then emptied and not deleted, because the shared fleet's members rely on its `shared` mark.
"""

import secrets
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from msgspec.structs import replace

from eventproc.coordination.coordinator import own_address
from eventproc.coordination.editing import edit, write
from eventproc.coordination.groups import DELETER, GroupView, MemberView, Round
from eventproc.coordination.patterns import restart_at_initial_position
from eventproc.coordination.records import (
    Assignment,
    AssignmentEntry,
    Keys,
    MemberRecord,
    PartitionRecord,
    TopicAssignment,
)
from eventproc.coordination.skipping import forget_shared_skips
from eventproc.coordination.store import PartitionManager, with_retries
from eventproc.model.errors import ConfigurationError, DamagedRecordError, EventProcError

_INTERVAL, _LEASE = 1.0, 30.0


def workers_of(view: GroupView) -> dict[str, MemberView]:
    """The members apart from deleters, so that a deletion can be repeated at once."""
    return {name: member for name, member in view.members.items() if not name.startswith(DELETER)}


def in_deletion_order(keys: Keys, found: Iterable[str]) -> list[str]:
    """The heartbeats and the plan come last, as they are what keeps workers away."""
    return sorted(found, key=lambda key: (key.startswith(keys.fleet), key == keys.plan, key))


class Deletion:
    def __init__(self, manager: PartitionManager, stopped: GroupView) -> None:
        """`stopped` shows only dead workers."""
        self._manager, self._view = manager, stopped
        self._own, self._shared = Keys(stopped.topic, stopped.group), Keys(None, stopped.group)
        self._name = DELETER + secrets.token_hex(6)
        self._heartbeat = _Heartbeat(manager)
        self._is_shared = stopped.shared
        self._earlier: set[str] = set()

    @contextmanager
    def workers_kept_away(self) -> Iterator[None]:
        """Raises ConfigurationError if a worker has joined since the view was read."""
        self._heartbeat.start()
        try:
            self._join()
            yield
        except BaseException:
            self._heartbeat.stop()
            self._heartbeat.write(closed=True)  # or workers would wait for the lease to end
            raise
        self._heartbeat.stop()
        for key in self._heartbeat.keys:
            with_retries(self._manager.delete, key)

    def delete_records(self, keep: str | None = None) -> None:
        manager, view, own = self._manager, self._view, self._own
        # A listing may lag behind the records that the plan names.
        named = {*map(own.partition, view.partitions), *map(own.member, view.members), own.skips, own.plan}
        for key in in_deletion_order(own, named | with_retries(manager.list, own.root).keys()):
            if key == own.plan and self._is_shared:
                self._leave_shared_fleet()
            elif key != keep:
                with_retries(manager.delete, key)

    def _join(self) -> None:
        view = self._view
        if view.shared and view.damage:
            # Its other topics need the shared plan, so only the topic's own may be replaced.
            if damage := Round(self._manager).read(Assignment, self._shared.plan).damage:
                raise DamagedRecordError(damage)
            version = with_retries(self._manager.list, self._own.plan).get(self._own.plan)
            write(self._manager, self._own.plan, self._pointer({}), version)
        elif view.damage:
            return  # no worker can join by a damaged plan
        edit(self._manager, Assignment, self._own.plan, partial(self._joined, self._own))
        if self._is_shared:
            edit(self._manager, Assignment, self._shared.plan, partial(self._joined, self._shared))

    def _joined(self, fleet: Keys, plan: Assignment | None) -> Assignment | None:
        view = self._view
        if plan is None and not self._is_shared:
            return None
        plan = plan or replace(self._pointer({}), shared=fleet is self._own)
        self._is_shared |= plan.shared
        # An earlier deletion's place is taken over, but not that of one for another topic.
        ours = {name for name, entry in plan.members.items() if view.topic in (entry.topics or [view.topic])}
        self._earlier |= {name for name in ours if name.startswith(DELETER)}
        members = {name: entry for name, entry in plan.members.items() if name not in self._earlier}
        subscribers = {name for name, entry in members.items() if view.topic in (entry.topics or ())}
        if (members.keys() if fleet is self._own else subscribers) - view.members.keys():
            raise ConfigurationError(
                f"group {view.group!r} has just changed, so nothing was deleted: stop any worker that has "
                "started, and repeat this"
            )
        # Without `topics` it looks like an earlier release, so nobody marks a plan that is about to go.
        topics = None if fleet is self._own else [view.topic]
        members[self._name] = AssignmentEntry(_LEASE, True, borrows=list(view.partitions), topics=topics)
        self._heartbeat.keys |= {fleet.member(self._name)}
        return replace(plan, members=members)

    def _leave_shared_fleet(self) -> None:
        manager, view, topics = self._manager, self._view, dict[str, TopicAssignment]()
        spent = {self._name, *self._earlier}

        def without_topic(plan: Assignment | None) -> Assignment | None:
            if plan is None:
                return None
            members = {name: self._unsubscribed(name, entry) for name, entry in plan.members.items()}
            idle = [name for name, entry in members.items() if name in view.members and not entry.topics]
            spent.update(name for name in (*idle, *plan.closed) if self._is_spent(name, plan))
            members = {name: entry for name, entry in members.items() if name not in spent}
            others = {topic: each for topic, each in plan.topics.items() if topic != view.topic}
            topics.clear()
            # A worker that subscribed in spite of us begins the new group, with the partitions it sees now.
            if (old := plan.topics.get(view.topic)) and any(
                view.topic in plan.topics_of(entry) for entry in members.values()
            ):
                topics[view.topic] = replace(old, first_count=len(old.owners))
            closed = [name for name in plan.closed if name not in spent]
            return replace(plan, members=members, topics=others | topics, closed=closed)

        with suppress(DamagedRecordError):  # then no worker can follow them
            forget_shared_skips(manager, view.topic, view.group)
        edit(manager, Assignment, self._shared.plan, without_topic)
        for name in spent:
            with_retries(manager.delete, self._shared.member(name))
        left = Round(manager).read(Assignment, self._shared.plan).record
        if left and (left.topics or left.members):
            with suppress(DamagedRecordError):  # then no worker with a pattern can start
                restart_at_initial_position(manager, view.group, view.topic)
        else:
            with_retries(manager.delete, self._shared.patterns)
        edit(manager, Assignment, self._own.plan, lambda _: self._pointer(topics))

    def _unsubscribed(self, name: str, entry: AssignmentEntry) -> AssignmentEntry:
        if name not in self._view.members:
            return entry
        return replace(entry, topics=[topic for topic in entry.topics or () if topic != self._view.topic])

    def _is_spent(self, name: str, plan: Assignment) -> bool:
        """Whether no other topic needs a dead member's marks. Those of this topic are harmless: a mark counts
        only for a record that names its member as the owner."""
        reads, view = Round(self._manager), self._view
        heartbeat = reads.read(MemberRecord, self._shared.member(name))
        if heartbeat.damage:
            return plan.topics.keys() <= {view.topic}
        for topic, partition in heartbeat.record.tasks() if heartbeat.record else ():
            if topic != view.topic:
                found = reads.read(PartitionRecord, Keys(topic, view.group).partition(partition))
                if found.damage or (found.record and found.record.owner == name):
                    return False
        return True

    def _pointer(self, topics: dict[str, TopicAssignment]) -> Assignment:
        return Assignment(format=2, group=self._view.group, members={}, topics=topics, shared=True)


class _Heartbeat(threading.Thread):
    def __init__(self, manager: PartitionManager) -> None:
        super().__init__(name="eventproc-delete", daemon=True)
        #: One for each fleet that it has joined.
        self.keys = frozenset[str]()
        self._manager = manager
        self._stopping = threading.Event()

    def run(self) -> None:
        while not self._stopping.wait(_INTERVAL):
            self.write(closed=False)

    def stop(self) -> None:
        self._stopping.set()
        self.join()

    def write(self, *, closed: bool) -> None:
        """Never raises: the lease allows for failures, and the deletion reports a store that is down."""
        record = MemberRecord(lease_duration=_LEASE, closed=closed, address=own_address(), healthy=True)
        for key in self.keys:
            with suppress(EventProcError):
                _, version = with_retries(self._manager.read, key) or (None, None)
                write(self._manager, key, record, version)
