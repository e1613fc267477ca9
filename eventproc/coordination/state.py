"""The state that the protocol's routines share. They run one at a time, so it needs no locks."""

import itertools
import random
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping

from eventproc.coordination.messages import Action, Checkpoints, Lease, WorkerConfig
from eventproc.coordination.records import (
    Assignment,
    Keys,
    Mark,
    MemberRecord,
    PartitionRecord,
    TaskId,
    WorkerLoad,
)
from eventproc.coordination.retrying_store import RetryingStore
from eventproc.coordination.routines import FOREVER, Routine, Routines, Steps
from eventproc.coordination.swaps import Round

#: The fraction of a lease that its holder uses. The rest allows for clocks that run at different rates.
USABLE_FRACTION = 0.9
#: After this many lease durations, a blocked event loop or a call that has not returned counts as stalled.
STALL_LEASES = 25


class WorkerState:
    """What a worker keeps from one membership to the next."""

    def __init__(
        self,
        config: WorkerConfig,
        topics: Mapping[str, int],
        rng: random.Random,
        wall_time: Callable[[], float],
    ) -> None:
        self.config = config
        #: The task count of each topic.
        self.topics = dict(topics)
        self._first_topics = frozenset(topics if config.first_topics is None else config.first_topics)
        #: Whether it joins the group's shared fleet, and not its topic's own.
        self.shared = config.topic is None
        self.rng = rng
        self.wall_time = wall_time
        self.actions: deque[Action] = deque()
        self.call_ids = itertools.count()
        #: Shown to others in the heartbeat.
        self.healthy = True
        self.load: WorkerLoad | None = None
        self.stopping = self.stalled = self.store_checked = False
        #: What is left of `config.reset`.
        self.to_reset = dict(config.reset or {})
        #: The last write sent for each reset, which may land after its member has ended.
        self.resets_sent: dict[int, PartitionRecord] = {}
        #: The checkpoints that each reset replaced.
        self.replaced: dict[int, Checkpoints] = {}
        self.skips_version: str | None = None
        #: The last heartbeat that each of its latest members sent.
        self.former_heartbeats: dict[str, MemberRecord] = {}
        #: The key and the heartbeat whose refusal ended its last member.
        self.refused_heartbeat: tuple[str, MemberRecord] | None = None

    def first_count(self, topic: str) -> int:
        """For a group that is new on this topic. All events are new in a topic that was created later."""
        return self.topics[topic] if topic in self._first_topics else 0


class MemberState(ABC):
    """One membership's lease and its view of the plan."""

    def __init__(self, worker: WorkerState, member_id: str, now: float) -> None:
        self.worker = worker
        self.config = config = worker.config
        self.emit = worker.actions.append
        self.id = member_id
        self.shared = worker.shared
        self.keys = Keys(None if self.shared else config.topic, config.group)
        self.routines = Routines(now, config.lease_duration / 3, worker.call_ids)
        self.store = RetryingStore(self.routines, self.emit, worker.rng, config.interval)
        # Nothing is owned before the first heartbeat, so until then this only limits how long that may take.
        self.lease = Lease(now + config.lease_duration * USABLE_FRACTION)
        #: Why this membership is over, if it is.
        self.ended: str | None = None
        #: Whether its first heartbeat is stored, and whether the plan has listed it.
        self.registered = self.joined = False
        #: Whether its host may renew its heartbeats. Once set it stays, so a former release cannot close it.
        self.hosted = False
        self.plan: Assignment | None = None
        self.plan_version: str | None = None
        #: The tasks that the plan gives this member.
        self.assigned: set[TaskId] = set()
        #: Its topics, as the plan lists them.
        self.subscribed: set[str] = set()
        #: What the next heartbeat carries.
        self.marks: dict[TaskId, Mark] = {}
        #: Members whose lease is certainly over, and that the plan may still list.
        self.dead = set(worker.former_heartbeats)
        #: Those of the plan's closed members whose records it has seen deleted.
        self.retired: set[str] = set()
        self._asked_for: TaskId | None = None
        self._proposed: tuple[Round, str | None] | None = None
        self._heartbeat_wanted = False
        self._heartbeats: Routine | None = None
        self._plan_wanted = True
        self._reads_begun = self._reads_done = 0
        self._plan_waiters: list[Routine] = []
        self._planning: Routine | None = None

    @property
    def now(self) -> float:
        return self.routines.now

    @property
    def moving(self) -> bool:
        """Whether it has to leave its topic's own fleet, so that its worker can join the shared one."""
        return self.worker.shared != self.shared

    @property
    def leaving(self) -> bool:
        return self.worker.stopping or self.worker.stalled or self.moving

    @property
    @abstractmethod
    def departing(self) -> bool:
        """Whether it has released all its tasks for good, and is removing itself from the group."""

    @property
    def carries_marks(self) -> bool:
        return self.plan is not None and self.plan.format >= 2

    def wants(self, task: TaskId) -> bool:
        done = self.config.reset is not None and task.partition not in self.worker.to_reset
        return task in self.assigned and task.topic in self.worker.topics and not self.leaving and not done

    def partition_key(self, task: TaskId) -> str:
        return Keys(task.topic, self.config.group).partition(task.partition)

    def send_heartbeat(self) -> None:
        """Write `marks` now, or as soon as the heartbeat in flight is answered."""
        self._heartbeat_wanted = True
        self.routines.wake(self._heartbeats)

    def lists(self, member_id: str) -> bool:
        return self.plan is not None and member_id in self.plan.members

    def refresh_plan(self) -> None:
        self._plan_wanted = True
        self.wake_planner()

    def ask_for(self, task: TaskId) -> None:
        """Make one attempt to have the plan assign this task to this member."""
        self._asked_for = task
        self.wake_planner()

    def propose(self, swaps: Round, version: str | None) -> None:
        """Make one attempt to put these swaps into that version of the plan."""
        self._proposed = swaps, version
        self.wake_planner()

    def fresh_plan(self) -> Steps[None]:
        """Wait until `plan` comes from a read that began after this call, or the worker is stopping."""
        begun = self._reads_begun
        self.refresh_plan()
        while self._reads_done <= begun and not self.worker.stopping:
            yield from self.routines.wait_in(self._plan_waiters)

    def end(self, why: str) -> None:
        self.ended = why
        self.lease.until = -FOREVER
        self.routines.stop()

    def wake_planner(self) -> None:
        self.routines.wake(self._planning)
