"""The inputs of the lease state machine, and the actions that it emits."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from eventproc.coordination.records import Checkpoint, Skip, TaskId, TaskReport
from eventproc.model.positions import CloseReason

#: An offset for each input of a task.
Offsets = Mapping[str, int]
Checkpoints = Mapping[str, Checkpoint]


@dataclass(frozen=True, kw_only=True)
class WorkerConfig:
    #: The topic whose fleet it joins. With None it joins the group's shared fleet, and may have many topics.
    topic: str | None
    group: str
    #: The names under which each task keeps its checkpoints. With None, the name of the task's topic.
    inputs: tuple[str, ...] | None
    #: Unique to this run, and usable in a key.
    worker_id: str
    address: str
    #: Where the user's clients reach it. The protocol only stores that.
    advertised: str | None = None
    interval: float
    lease_duration: float
    handoff_timeout: float
    #: Equal among workers that will find and lose the same topics, each at its own next look.
    choice: str | None = None
    #: The topics in which a new group starts at its initial position. With None, those that it begins with.
    first_topics: Collection[str] | None = None
    #: Whether it takes part in swaps.
    by_load: bool = True
    #: For a run with `stop_at`: the offsets at which each task stops.
    stop_offsets: Mapping[TaskId, Offsets] | None = None
    #: For a run that only gives these partitions of `topic` new checkpoints. It ends with Completed.
    reset: Mapping[int, Checkpoints] | None = None
    #: For an import: the epoch that each of those tasks must exceed, as it had in another store.
    epoch_floors: Mapping[int, int] = field(default_factory=dict)


@dataclass
class Lease:
    """Until when, on the worker's own clock, its tasks may run. Any thread may read this."""

    until: float = -math.inf


@dataclass(frozen=True)
class StoreCall:
    """Call the PartitionManager's method of this name, and pass the result or exception to `reply`."""

    method: str
    args: tuple[object, ...]


@dataclass(frozen=True)
class Joined:
    member_id: str


@dataclass(frozen=True)
class Settled:
    """Every task assigned to this member has been claimed, or is waiting for something. Sent once."""


@dataclass(frozen=True)
class AwaitingTopic:
    """Workers that serve only this topic must leave it, or move to the shared fleet, before this one can."""

    topic: str


@dataclass(frozen=True)
class NeedStart:
    """The task lacks a checkpoint. Answer with `set_start`."""

    task: TaskId
    epoch: int
    #: Whether the partition was added after the group was created, so that all its events are new.
    added: bool
    #: The inputs that already have a checkpoint.
    stored: frozenset[str]


@dataclass(frozen=True)
class Start:
    task: TaskId
    epoch: int
    checkpoints: Checkpoints
    lease: Lease
    #: Raised by each reset.
    generation: int = 0
    #: What the last owner left.
    report: TaskReport = field(default_factory=TaskReport)


@dataclass(frozen=True)
class Revoke:
    """Finish the running hook, close, and answer with `closed`."""

    task: TaskId
    reason: CloseReason


@dataclass(frozen=True)
class Abandon:
    """The handoff has timed out. Stop hook calls and marks, and answer with `closed` at once."""

    task: TaskId


@dataclass(frozen=True)
class CheckpointStored:
    task: TaskId
    offsets: Offsets


@dataclass(frozen=True)
class Ended:
    """The claim is over, released or lost. Nothing more will be written for it."""

    task: TaskId


@dataclass(frozen=True)
class SkipsChanged:
    """All the requests that operators have stored for the group."""

    requests: list[Skip]


@dataclass(frozen=True)
class Problem:
    error: Exception
    task: TaskId | None = None


@dataclass(frozen=True)
class Completed:
    """Every task of the group has reached its stop position, or every reset is stored."""


@dataclass(frozen=True)
class Left:
    """The worker has left the group. This is its last action."""


#: The actions that the coordinator passes on to its host.
Notification = Joined | Settled | AwaitingTopic | NeedStart | Problem | Completed
Action = Notification | Start | Revoke | Abandon | CheckpointStored | Ended | SkipsChanged | Left
