"""The records that a group keeps in the store, and their keys. Field names are part of the format."""

import hashlib
import re
from collections.abc import Collection
from typing import Annotated, ClassVar, NamedTuple, TypeVar, cast

import msgspec

from eventproc.model.errors import DamagedRecordError

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Seconds = Annotated[float, msgspec.Meta(gt=0)]
_Share = Annotated[float, msgspec.Meta(ge=0)]
#: A subject, the reason if it counts skipped records, and how many.
Count = tuple[str, str | None, _Count]


class TaskId(NamedTuple):
    topic: str
    partition: int

    def __str__(self) -> str:
        return f"{self.partition} of {self.topic!r}"


class Record(msgspec.Struct, frozen=True, kw_only=True):
    LATEST_FORMAT: ClassVar[int] = 1

    format: int = 1
    #: Unique to each write, so that a writer can recognize its own.
    token: str = ""


class AssignmentEntry(msgspec.Struct, frozen=True):
    lease_duration: _Seconds
    #: It takes no share of the tasks.
    leaving: bool
    #: Partitions of its topic that it holds briefly, to reset them. Their owners get them back afterwards.
    borrows: list[_Count] = []
    #: What it subscribes to. A release that knows only format 1 leaves this out.
    topics: list[str] | None = None
    #: Stands for its list or pattern. Members with the same one will soon have the same topics.
    choice: str | None = None


class TopicAssignment(msgspec.Struct, frozen=True):
    #: The task count when the group was created.
    first_count: _Count
    #: The wanted owner of each task. Its length is the current count.
    owners: list[str | None]


class Swap(msgspec.Struct, frozen=True):
    """Moves that were made together, to balance load."""

    tasks: list[TaskId]
    #: The members whose demand should clearly fall, each with the demand of the tasks that it gets.
    relieved: dict[str, _Share]
    why: str


class Assignment(Record, frozen=True, kw_only=True):
    """A fleet's plan. Under format 2 the members' heartbeats carry marks. Format 1 has exactly one topic."""

    LATEST_FORMAT: ClassVar[int] = 2

    group: str
    members: dict[str, AssignmentEntry]
    topics: dict[str, TopicAssignment]
    #: Members that were taken out as dead, and whose marks may not be in the tasks' records yet.
    closed: list[str] = []
    #: In a topic's own plan: the group's shared fleet serves the topic, once these members have left.
    shared: bool = False
    #: The last change of owners, if it was for load.
    swap: Swap | None = None

    @property
    def has_format_1_members(self) -> bool:
        return any(entry.topics is None for entry in self.members.values())

    def without(self, dead: Collection[str]) -> "Assignment":
        members = {member: entry for member, entry in self.members.items() if member not in dead}
        closed = [member for member in self.members if member in dead and self.format >= 2]
        return msgspec.structs.replace(self, members=members, closed=self.closed + closed)

    def topics_of(self, entry: AssignmentEntry) -> Collection[str]:
        return self.topics.keys() if entry.topics is None else entry.topics

    def changing_topics(self) -> set[str]:
        """Those that are coming or going: only some of the members with the same choice have them."""
        lists: dict[str, list[set[str]]] = {}
        for entry in self.members.values():
            if entry.choice and not entry.leaving:
                lists.setdefault(entry.choice, []).append(set(self.topics_of(entry)))
        return {topic for each in lists.values() for topic in set.union(*each) - set.intersection(*each)}

    def wanted(self) -> dict[TaskId, str | None]:
        """Who should hold each task now. If two members want to borrow one, the earlier joiner wins."""
        owners = {
            TaskId(topic, partition): owner
            for topic, each in self.topics.items()
            for partition, owner in enumerate(each.owners)
        }
        return owners | {
            TaskId(topic, partition): member
            for member, entry in reversed(self.members.items())
            for partition in entry.borrows
            for topic in self.topics_of(entry)
        }


class _Assignment1(Record, frozen=True, kw_only=True):
    """How a plan of format 1 is stored."""

    topic: str
    group: str
    members: dict[str, AssignmentEntry]
    first_count: _Count
    owners: list[str | None]

    @staticmethod
    def of(plan: Assignment) -> "_Assignment1":
        ((topic, each),) = plan.topics.items()
        return _Assignment1(
            topic=topic, group=plan.group, members=plan.members, **msgspec.structs.asdict(each)
        )

    def plan(self) -> Assignment:
        topics = {self.topic: TopicAssignment(self.first_count, self.owners)}
        return Assignment(token=self.token, group=self.group, members=self.members, topics=topics)


class Checkpoint(msgspec.Struct, frozen=True):
    #: The next offset to read.
    offset: _Count
    #: Which incarnation of the input that offset belongs to.
    identity: str | None
    #: Kafka's leader epoch of the event before `offset`, which shows whether the log was rewritten since.
    leader_epoch: int | None = None


class Move(msgspec.Struct, frozen=True):
    epoch: int
    to: str
    why: str
    #: The claimer's wall clock, in epoch seconds. For people to read, never for the protocol.
    at: float


class Finish(msgspec.Struct, frozen=True):
    """A member has handled a task up to these offsets, and has stopped there on purpose."""

    by: str
    offsets: dict[str, _Count]


class Span(msgspec.Struct, frozen=True):
    """One event, or the events of one batch. `last` is included."""

    topic: str
    partition: _Count
    first: _Count
    last: _Count


class Skip(msgspec.Struct, frozen=True):
    """An operator's request: pass this event if it parks, or split this batch to find the failing event."""

    task: _Count
    #: A reset cancels the request, since the offsets may then be those of other events.
    generation: _Count
    span: Span


class Skips(Record, frozen=True, kw_only=True):
    requests: list[Skip]


class Patterns(Record, frozen=True, kw_only=True):
    #: By a pattern's text: the topics that it matched when the group first ran with it.
    first_matches: dict[str, list[str]] = msgspec.field(default_factory=dict)


class TaskReport(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a streams task tells its next owners and its operators. The protocol does not use it."""

    #: Since the app began.
    counts: list[Count] = []
    #: The application ids and tasks that have kept it from moving for a while.
    waiting_for: list[tuple[str, _Count]] = []


class PartitionRecord(Record, frozen=True, kw_only=True):
    owner: str | None
    epoch: _Count
    generation: _Count
    checkpoints: dict[str, Checkpoint]
    released_for: str | None = None
    #: The error that its last owner could not get past.
    parked: str | None = None
    #: The events that failed with that error, if it is their own.
    parked_on: Span | None = None
    finish: Finish | None = None
    moves: list[Move] = []
    report: TaskReport = TaskReport()

    @property
    def why_free(self) -> str:
        """For a task that may be claimed: why it left its last owner."""
        return f"the lease of {self.owner} ended" if self.owner else self.released_for or "first claim"


class Mark(msgspec.Struct, frozen=True, omit_defaults=True):
    """A task's progress, as its owner's heartbeat carries it."""

    epoch: _Count
    generation: _Count
    checkpoints: dict[str, Checkpoint]
    report: TaskReport | None = None

    def counts_for(self, record: PartitionRecord) -> bool:
        return record.owner is not None and (self.epoch, self.generation) == (record.epoch, record.generation)


class TaskLoad(msgspec.Struct, frozen=True, array_like=True):
    """`load_meter.py` explains the two figures, in which 1 is all of one worker's time."""

    share: _Share
    demand: _Share
    #: The seconds that another worker would need to restore its state.
    restore: _Share
    movable: bool


class WorkerLoad(msgspec.Struct, frozen=True, kw_only=True):
    #: By topic and partition.
    tasks: dict[str, dict[int, TaskLoad]]
    #: Whether it takes part in swaps, which it does once it has measured all its tasks.
    ready: bool
    busy: bool
    #: Its least demand of late, if it was busy all that time, or else 0.
    sustained: _Share
    #: Its greatest demand of late.
    peak: _Share
    #: Whether its events take far longer than usual, and mostly wait.
    slowed: bool = False

    @property
    def share(self) -> float:
        return sum(each.share for loads in self.tasks.values() for each in loads.values())

    @property
    def demand(self) -> float:
        return sum(each.demand for loads in self.tasks.values() for each in loads.values())

    def by_task(self) -> dict[TaskId, TaskLoad]:
        return {TaskId(topic, n): each for topic, loads in self.tasks.items() for n, each in loads.items()}


#: The format of a heartbeat that its host may renew without rewriting it.
HOSTED_FORMAT = 3


class MemberRecord(Record, frozen=True, kw_only=True):
    """A heartbeat. It has format 2 if it carries marks. Once closed, it never changes."""

    LATEST_FORMAT: ClassVar[int] = HOSTED_FORMAT

    lease_duration: _Seconds
    closed: bool
    address: str = ""
    #: A streams app's `advertised_address`.
    advertised: str | msgspec.UnsetType = msgspec.UNSET
    healthy: bool = False
    #: One for each of its claims, by topic and partition.
    marks: dict[str, dict[int, Mark]] = {}
    load: WorkerLoad | None = None

    def mark(self, task: TaskId) -> Mark | None:
        return self.marks.get(task.topic, {}).get(task.partition)

    def tasks(self) -> list[TaskId]:
        return [TaskId(topic, partition) for topic, marks in self.marks.items() for partition in marks]


def with_mark(record: PartitionRecord, mark: Mark | None) -> PartitionRecord:
    """A task's true state: each checkpoint is the later of its record's and that of its owner's mark."""
    if mark is None or not mark.counts_for(record):
        return record
    stored = record.checkpoints
    later = {
        name: at
        for name, at in mark.checkpoints.items()
        if name in stored and at.offset >= stored[name].offset
    }
    outdated = len(later) < len(stored.keys() & mark.checkpoints.keys())
    report = record.report if outdated else mark.report or TaskReport()
    return msgspec.structs.replace(record, checkpoints=stored | later, report=report)


R = TypeVar("R", bound=Record)


class NewerRecordError(DamagedRecordError):
    """A newer release wrote the record. It is probably intact, so nothing may replace it."""


class _FormatHeader(msgspec.Struct):
    format: int


def encode(record: Record, token: str) -> bytes:
    if isinstance(record, Assignment) and record.format == 1:
        record = _Assignment1.of(record)
    data = msgspec.json.encode(msgspec.structs.replace(record, token=token))
    # Indented for people to read, except a heartbeat, which is written often and may be large.
    return (data if isinstance(record, MemberRecord) else msgspec.json.format(data)) + b"\n"


def decode(kind: type[R], key: str, data: bytes) -> R:
    try:
        version = msgspec.json.decode(data, type=_FormatHeader).format
        if kind is Assignment and version == 1:
            return cast(R, msgspec.json.decode(data, type=_Assignment1).plan())
        if 1 <= version <= kind.LATEST_FORMAT:
            return msgspec.json.decode(data, type=kind)
    except (ValueError, RecursionError) as error:
        fix = "stop the group's workers, then mend it or restore it from a backup"
        if kind is MemberRecord:
            fix = "mend it, or delete it, in which case its worker's partitions resume from older checkpoints"
        raise DamagedRecordError(f"the store's record {key!r} is damaged ({error}); {fix}") from error
    raise (NewerRecordError if version > kind.LATEST_FORMAT else DamagedRecordError)(
        f"the store's record {key!r} has format {version}, and this release reads format "
        f"{kind.LATEST_FORMAT}; upgrade eventproc"
    )


class Keys:
    """The keys of a group on one topic, or with no topic, those of the group's shared fleet."""

    def __init__(self, topic: str | None, group: str) -> None:
        folder = "shared" if topic is None else f"groups/{segment('topic', topic)}"
        self.root = f"{folder}/{segment('group', group)}/"
        #: One listing of this prefix covers the plan, the members and the skips, and no partitions.
        self.fleet = f"{self.root}fleet/"
        self.plan = f"{self.fleet}plan"
        self.members = f"{self.fleet}member-"
        self.skips = f"{self.fleet}skips"
        self.patterns = f"{self.root}patterns"

    @staticmethod
    def fleet_of(key: str) -> str | None:
        """The `fleet` prefix that a key has, if any."""
        root, found, _ = key.partition("/fleet/")
        return root + found if found else None

    def member(self, member_id: str) -> str:
        return self.members + member_id

    def partition(self, task: int) -> str:
        return f"{self.root}partitions/{task}"


def segment(kind: str, name: str) -> str:
    """Escape a name so that no two collide, even on a file system that ignores case or a final dot."""
    raw = name.encode(errors="surrogatepass")
    safe = re.sub(rb"[^a-z0-9._-]|\.\Z", lambda found: b"~%02x" % found[0][0], raw).decode()
    if len(safe) > 120:
        safe = f"{safe[:54]}~~{hashlib.sha256(raw).hexdigest()}"
    return f"{kind}-{safe}"
