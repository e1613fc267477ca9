"""Reads the state of groups from a store, for tools and the dashboard. Nothing here writes."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, NamedTuple, TypeVar
from urllib.parse import unquote

from eventproc.coordination.hosts import HostRecord, host_key, hosted, with_beat
from eventproc.coordination.positions import Position, TransactionalManager, position_prefix, with_position
from eventproc.coordination.records import (
    Assignment,
    Checkpoint,
    Keys,
    MemberRecord,
    PartitionRecord,
    R,
    TaskId,
    decode,
    with_mark,
)
from eventproc.coordination.store import PartitionManager, with_retries
from eventproc.model.errors import DamagedRecordError, StoreError
from eventproc.model.threads import DaemonThreads
from eventproc.model.timing import clock

_A = TypeVar("_A")
_T = TypeVar("_T")

#: A dead worker's records look like a live one's, and hold no time. Only watching them tells the two apart.
Liveness = Literal["alive", "dead", "unknown"]

#: Starts the member id of a command that is deleting the group.
DELETER = "delete-"
_MAX_PARALLEL_READS = 32


class GroupEntry(NamedTuple):
    topic: str
    group: str
    #: None without a readable plan.
    partition_count: int | None
    damage: str | None


@dataclass(frozen=True)
class MemberView:
    #: "alive" once its heartbeat is seen to change, and "dead" once it has not for a whole lease.
    state: Liveness
    leaving: bool
    lease_duration: float | None
    record: MemberRecord | None
    damage: str | None


@dataclass(frozen=True)
class PartitionView:
    #: With its owner's mark. None if either is damaged, or if it has never been claimed.
    record: PartitionRecord | None = None
    damage: str | None = None
    checkpoint: Checkpoint | None = None
    owner_state: Liveness | None = None


@dataclass(frozen=True)
class GroupView:
    """A group on one topic."""

    topic: str
    group: str
    #: Its fleet's. A shared plan has other topics too, and lacks one that every worker has dropped.
    plan: Assignment | None
    #: What is wrong with the plan.
    damage: str | None
    #: Those that subscribe to the topic, or still hold some of it.
    members: dict[str, MemberView]
    partitions: dict[int, PartitionView]
    #: Whether the plan and the members are those of the group's shared fleet.
    shared: bool = False
    exists: bool = True

    @property
    def fleet(self) -> Keys:
        return Keys(None if self.shared else self.topic, self.group)

    def check_partitions(self) -> None:
        """Raise if some checkpoint cannot be read, which must not be taken for having none."""
        for damage in filter(None, (each.damage for each in self.partitions.values())):
            raise DamagedRecordError(damage)

    @property
    def unsettled(self) -> bool:
        """Whether some member is not yet known to be alive or dead."""
        return any(member.state == "unknown" for member in self.members.values())


@dataclass(frozen=True)
class _Found(Generic[R]):
    record: R | None = None
    version: str | None = None
    damage: str | None = None
    asked: float = 0.0
    answered: float = 0.0
    damaged_version: str | None = None

    @property
    def missing(self) -> bool:
        return self.record is None and self.damage is None


@dataclass
class Round:
    """One look at several groups. It reads each plan and heartbeat once, however many topics share it."""

    manager: PartitionManager
    now: Callable[[], float] = clock
    _found: dict[str, _Found[Any]] = field(default_factory=dict)

    def read(self, kind: type[R], key: str) -> _Found[R]:
        if key not in self._found:
            asked, found = self.now(), _read(self.manager, kind, key)
            self._found.setdefault(key, replace(found, asked=asked, answered=self.now()))
        return self._found[key]

    def heartbeat(self, key: str) -> _Found[MemberRecord]:
        """A member's record, with a version that also changes when its host renews it."""
        found = self.read(MemberRecord, key)
        if not (found.version and (named := hosted(key))):
            return found
        host = self.read(HostRecord, host_key(named["host"]))
        version = with_beat(found.version, named["member"], host.record or host.damaged_version)
        asked, answered = min(found.asked, host.asked), max(found.answered, host.answered)
        return replace(found, version=version, asked=asked, answered=answered)


class _Fleet(NamedTuple):
    """The fleet that serves a topic."""

    plan: Assignment | None
    damage: str | None
    shared: bool
    #: Whether the topic has a place in its own plan or the shared one, or a damaged plan of its own.
    knows_topic: bool
    #: None unless `plan` has the topic.
    partition_count: int | None


def _fleet_of(reads: Round, topic: str, group: str) -> _Fleet:
    own = found = reads.read(Assignment, Keys(topic, group).plan)
    # A topic has moved once its own workers have left. If its plan is lost, the shared plan shows the move.
    moved = own.record and own.record.shared and all(each.startswith(DELETER) for each in own.record.members)
    if moved or own.record is None:
        shared = reads.read(Assignment, Keys(None, group).plan)
        if moved or (shared.record and topic in shared.record.topics):
            found = shared
    place = found.record.topics.get(topic) if found.record else None
    known = bool(place or own.damage or (own.record and own.record.topics))
    count = len(place.owners) if place else None
    return _Fleet(found.record, own.damage or found.damage, found is not own, known, count)


def list_groups(manager: PartitionManager, reads: Round | None = None) -> list[GroupEntry]:
    def entry(root: str) -> GroupEntry | None:
        own = plans.read(Assignment, f"{root}/fleet/plan")
        topic, group = map(name_in, root.split("/")[1:])
        if own.record is None:
            return GroupEntry(topic, group, None, own.damage)
        topic, group = next(iter(own.record.topics), topic), own.record.group
        fleet = _fleet_of(plans, topic, group)
        if not (fleet.knows_topic or stored[root]):
            return None  # deleted, and its plan only points to the shared fleet
        count = stored[root] if fleet.partition_count is None else fleet.partition_count
        return GroupEntry(topic, group, None if fleet.damage else count, fleet.damage)

    plans, stored = reads or Round(manager), Counter[str]()
    for parts in (key.split("/") for key in with_retries(manager.list, "groups/")):
        if len(parts) > 3:
            stored["/".join(parts[:3])] += parts[3] == "partitions"
    return sorted(filter(None, _map_parallel(entry, stored)), key=lambda entry: (entry.topic, entry.group))


def name_in(segment: str) -> str:
    """The topic's or group's name in a part of a key. Only a plan has the whole of a shortened one."""
    return unquote(segment.partition("-")[2].replace("~", "%"))


class GroupReader:
    """Reuse one for repeated reads: it learns who is alive, and rereads only partitions that changed.

    It reads the heartbeats before the partitions. A mark leaves a heartbeat only once it is in its
    partition's record, so in this order none is missed.
    """

    def __init__(
        self, manager: PartitionManager, topic: str, group: str, now: Callable[[], float] = clock
    ) -> None:
        self._manager = manager
        self._topic, self._group = topic, group
        self._keys = Keys(topic, group)
        self._now = now
        #: With the marks seen so far, so that a listing that lags cannot take a checkpoint back.
        self._records: dict[int, _Found[PartitionRecord]] = {}
        self._positions: dict[int, _Found[Position]] = {}
        #: Each member's version, when that was first seen, and whether it has been seen to change.
        self._heartbeats: dict[str, tuple[str | None, float, bool]] = {}

    def read(self, reads: Round | None = None) -> GroupView:
        """`reads` must have begun after this reader's last read."""
        known = self._owners()
        view = self._read(reads or Round(self._manager, self._now), known)
        if (owners := self._owners()) - known - view.members.keys():
            # Again, for their marks, and because only a plan read after its record shows an owner to be gone.
            view = self._read(Round(self._manager, self._now), owners)
        return view

    def read_or_error(self, reads: Round | None = None) -> GroupView:
        """Like `read`, but returns a StoreError as `damage`, so that one group cannot fail a listing."""
        try:
            return self.read(reads)
        except StoreError as error:
            return GroupView(self._topic, self._group, None, str(error), {}, {})

    def _read(self, reads: Round, owners: set[str]) -> GroupView:
        fleet = _fleet_of(reads, self._topic, self._group)
        names = self._member_names(fleet, owners)
        heartbeats = self._read_heartbeats(reads, fleet, {*names, *owners})
        members = self._watch({name: heartbeats[name] for name in names}, fleet.plan)
        self._read_partitions(fleet, heartbeats)
        if isinstance(self._manager, TransactionalManager):
            self._read_positions()
        partitions = {}
        for number, found in self._records.items():
            record, damage, state = found.record, found.damage, None
            if record and (owner := record.owner):
                state = members[owner].state if owner in members else "dead" if owner in owners else "unknown"
                if fleet.plan is None or fleet.plan.format >= 2:  # or its heartbeat has no marks to lose
                    damage = heartbeats.get(owner, _Found()).damage
            position = self._positions.get(number, _Found())
            damage = damage or position.damage
            if record and not damage:
                record = with_position(record, self._topic, position.record)
                partitions[number] = PartitionView(record, None, record.checkpoints.get(self._topic), state)
            else:
                partitions[number] = PartitionView(None, damage)
        exists = fleet.knows_topic or bool(partitions)
        return GroupView(
            self._topic, self._group, fleet.plan, fleet.damage, members, partitions, fleet.shared, exists
        )

    def _owners(self) -> set[str]:
        return {each.record.owner for each in self._records.values() if each.record and each.record.owner}

    def _member_names(self, fleet: _Fleet, owners: set[str]) -> list[str]:
        if plan := fleet.plan:
            entries = plan.members.items()
            return [name for name, each in entries if self._topic in plan.topics_of(each) or name in owners]
        if fleet.shared:
            return [name for name in self._list(Keys(None, self._group).members) if name in owners]
        return list(self._list(self._keys.members))

    def _read_heartbeats(
        self, reads: Round, fleet: _Fleet, names: set[str]
    ) -> dict[str, _Found[MemberRecord]]:
        def read(name: str) -> _Found[MemberRecord]:
            if fleet.shared:
                found = reads.read(MemberRecord, Keys(None, self._group).member(name))
                if not found.missing or (fleet.plan and name in fleet.plan.members):
                    return found
            # Also for the shared fleet, as an owner may have died before the topic moved there.
            return reads.heartbeat(self._keys.member(name))

        return dict(zip(names, _map_parallel(read, names), strict=True))

    def _read_partitions(self, fleet: _Fleet, heartbeats: Mapping[str, _Found[MemberRecord]]) -> None:
        def is_current(number: int) -> bool:
            known = self._records.get(number, _Found())
            if known.record is None or known.version != listed.get(str(number)):
                return False
            # An owner's heartbeat is deleted after its marks have gone into the records.
            return known.record.owner is None or not heartbeats.get(known.record.owner, _Found()).missing

        def read(number: int) -> _Found[PartitionRecord]:
            return _read(self._manager, PartitionRecord, self._keys.partition(number))

        def marked(number: int, found: _Found[PartitionRecord]) -> _Found[PartitionRecord]:
            if found.record and (heartbeat := heartbeats.get(found.record.owner or "", _Found()).record):
                mark = heartbeat.mark(TaskId(self._topic, number))
                return replace(found, record=with_mark(found.record, mark))
            return found

        listed = self._list(self._keys.partition(0).removesuffix("0"))
        # The plan has the count: a listing may lag, and keeps the records of partitions that are gone.
        numbers: Sequence[int] = sorted(map(int, filter(str.isdecimal, listed)))
        if fleet.partition_count is not None:
            numbers = range(fleet.partition_count)
        changed = [number for number in numbers if not is_current(number)]
        records = self._records | dict(zip(changed, _map_parallel(read, changed), strict=True))
        self._records = {number: marked(number, records[number]) for number in numbers}

    def _read_positions(self) -> None:
        def read(number: int) -> _Found[Position]:
            known = self._positions.get(number, _Found())
            if known.record and known.version == listed[str(number)]:
                return known
            return _read(self._manager, Position, f"{prefix}{number}")

        listed = self._list(prefix := position_prefix(self._keys))
        numbers = [number for number in self._records if str(number) in listed]
        self._positions = dict(zip(numbers, _map_parallel(read, numbers), strict=True))

    def _watch(
        self, heartbeats: Mapping[str, _Found[MemberRecord]], plan: Assignment | None
    ) -> dict[str, MemberView]:
        """Tell who is alive, by comparing each heartbeat with the last one seen."""
        members, seen = {}, {}
        for name, found in heartbeats.items():
            record, entry = found.record, plan.members.get(name) if plan else None
            former, since, changed = self._heartbeats.get(name, (found.version, found.answered, False))
            if found.version != former:
                since, changed = found.answered, record is not None
            seen[name] = found.version, since, changed
            lease = entry.lease_duration if entry else record.lease_duration if record else None
            state: Liveness = "alive" if changed else "unknown"
            if (record and record.closed) or (lease and found.asked >= since + lease):
                state = "dead"
            members[name] = MemberView(state, bool(entry and entry.leaving), lease, record, found.damage)
        self._heartbeats = seen
        return members

    def _list(self, prefix: str) -> Mapping[str, str]:
        versions = with_retries(self._manager.list, prefix)
        return {key.removeprefix(prefix): version for key, version in versions.items()}


def _read(manager: PartitionManager, kind: type[R], key: str) -> _Found[R]:
    found = None
    try:
        found = with_retries(manager.read, key)
        return _Found(decode(kind, key, found[0]), found[1]) if found else _Found()
    except DamagedRecordError as error:
        return _Found(damage=str(error), damaged_version=found[1] if found else None)


def _map_parallel(call: Callable[[_A], _T], items: Iterable[_A]) -> list[_T]:
    return list(DaemonThreads("eventproc-groups", _MAX_PARALLEL_READS, keep_idle=False).map(call, items))
