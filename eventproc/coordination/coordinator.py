"""Drives the lease state machine against a real store, on threads that never run a user's hooks."""

import math
import os
import queue
import random
import socket
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple, Protocol

from eventproc.coordination import messages as m
from eventproc.coordination.claim import Claim, Task
from eventproc.coordination.hosts import Heartbeats
from eventproc.coordination.lease_thread import LeaseThread
from eventproc.coordination.records import Assignment, Skip, TaskId, WorkerLoad
from eventproc.coordination.shared_heartbeat import Reply
from eventproc.coordination.state import STALL_LEASES
from eventproc.coordination.store import PartitionManager
from eventproc.coordination.worker import Worker
from eventproc.model.errors import CheckpointError, OwnershipLostError, StallError, StoreError
from eventproc.model.threads import DaemonThreads
from eventproc.model.timing import clock

_MAX_STORE_THREADS = 128
#: How long a stop waits for store calls whose answers no longer matter.
_LAST_CALLS_WAIT = 0.5


def own_address() -> str:
    """The host and process id, which tell an operator where a member runs."""
    return f"{socket.gethostname()} pid {os.getpid()}"


class Stall(NamedTuple):
    """A period in which the coordinator's thread could not run, long enough to endanger the lease."""

    start: float
    end: float


class Host(Protocol):
    """Runs the tasks. The coordinator's thread calls these methods, so they must not block."""

    def start_task(self, claim: Claim) -> Task: ...

    def notify(self, notification: m.Notification) -> None: ...


class Coordinator:
    def __init__(
        self,
        manager: PartitionManager,
        config: m.WorkerConfig,
        topics: Mapping[str, int],
        checkpoint_interval: float,
        host: Host,
        shared_thread: LeaseThread | None = None,
    ) -> None:
        #: Completes when it has ended. Fails with CheckpointError if marks were left unwritten.
        self.done: Future[None] = Future()
        self.done.set_running_or_notify_cancel()
        self.stall: StallError | None = None
        self._manager = manager
        self._config = config
        self._checkpoint_interval = checkpoint_interval
        self._host = host
        self._worker = Worker(config, topics, clock(), random.Random(), time.time)
        self._inbox: queue.SimpleQueue[Callable[[Worker], None]] = queue.SimpleQueue()
        self._alone = shared_thread is None
        self._store_threads = DaemonThreads("eventproc-store", _MAX_STORE_THREADS, keep_idle=self._alone)
        self._thread = shared_thread or LeaseThread(config.interval)
        self._claims: dict[TaskId, Claim] = {}
        self._skips: list[Skip] = []
        self._unsaved: set[TaskId] = set()
        self._last_problem: Exception | None = None
        self._left = False
        self._host_alive_at = self._last_run_at = clock()
        self._last_stall: Stall | None = None
        self._checkpoint_at = clock() + checkpoint_interval
        self._seal_at = self._give_up_at = math.inf

    @property
    def worker(self) -> Worker:
        return self._worker

    def start(self) -> None:
        self._thread.add(self)

    def post(self, call: Callable[[Worker], None]) -> None:
        self._inbox.put(call)
        self._thread.wake(self)

    def report_alive(self, load: WorkerLoad | None = None, *, healthy: bool) -> None:
        """The host calls this regularly, to show that its event loop is not blocked."""
        self._host_alive_at = clock()
        self._worker.load, self._worker.healthy = load, healthy

    def set_start(self, task: TaskId, start: m.Checkpoints | Exception) -> None:
        self.post(lambda worker: worker.set_start(task, start))

    def set_topics(self, topics: Mapping[str, int]) -> None:
        counts = dict(topics)
        self.post(lambda worker: worker.set_topics(counts))

    def stop(self, seal_at: float, give_up_at: float) -> None:
        """Leave the group. Tasks still open at `seal_at` are cut off, and it ends by `give_up_at`."""

        def stop(worker: Worker) -> None:
            self._seal_at = min(self._seal_at, seal_at)
            self._give_up_at = min(self._give_up_at, give_up_at)
            worker.stop()

        self.post(stop)

    def join(self) -> None:
        if self._alone:
            self._thread.join()

    @property
    def stuck(self) -> bool:
        return self.stall is not None or self._store_threads.exhausted

    @property
    def not_yet_reset(self) -> list[int]:
        return sorted(self._worker.to_reset.copy())

    @property
    def replaced(self) -> dict[int, m.Checkpoints]:
        """The checkpoints that the resets replaced."""
        return self._worker.replaced

    def assignment(self) -> tuple[str, Assignment | None]:
        """What this worker's member ids start with, and the plan as it last saw it."""
        return f"{self._config.worker_id}-", self._worker.member.plan

    def last_stall(self) -> Stall | None:
        """The latest stall, including one that the coordinator's thread has not yet woken from."""
        last_run_at, now = self._last_run_at, clock()
        if now - last_run_at > self._config.lease_duration / 2:  # it runs at least once an interval
            return Stall(last_run_at, now)
        return self._last_stall

    def problems(self) -> list[Exception]:
        """The errors that currently keep this worker from its share of the work."""
        member = self._worker.member
        problems = [*member.store.problems.values(), *filter(None, [self.stall])]
        if not problems and not (member.joined and clock() < member.lease.until):
            problems.append(OwnershipLostError("this worker holds no lease, and is joining its group"))
        return problems

    def turn(self) -> float | None:
        """For its `LeaseThread`."""
        failure: BaseException | None = None
        try:
            # Drain the inbox, or after a pause a call would time out with its reply still queued.
            for _ in range(self._inbox.qsize()):
                self._inbox.get()(self._worker)
            if clock() < self._give_up_at:
                self._step()
                if not self._left:
                    timers = self._checkpoint_at, self._seal_at, self._give_up_at
                    return min(self._worker.deadline, *timers, clock() + self._config.interval)
        except BaseException as error:
            failure = error
        try:
            self._finish(failure)
        except BaseException as error:  # the thread may have other workers' leases to renew
            self.done.set_exception(error)
        return None

    def _finish(self, failure: BaseException | None) -> None:
        self._worker.member.end("it stopped")
        for task in list(self._claims):
            self._end(task)
        self._store_threads.shutdown()
        if self._alone:
            self._store_threads.join(min(self._give_up_at - clock(), _LAST_CALLS_WAIT))
        if self._unsaved and not failure:
            cause = self._worker.member.store.last_failure or self._last_problem or "the time ran out"
            names = ", ".join(map(self._name, sorted(self._unsaved)))
            failure = CheckpointError(
                f"the last checkpoint of partitions [{names}] could not be written, so their "
                f"latest events may be delivered again: {cause}"
            )
        if failure:
            self.done.set_exception(failure)
        else:
            self.done.set_result(None)

    def _step(self) -> None:
        worker, heartbeat = self._worker, self._thread.heartbeat
        self._check_timers(clock())
        while True:
            for call_id, call in worker.step(clock()):
                if heartbeat:
                    heartbeat.send(worker, call, partial(self._reply, call_id), self._send)
                else:
                    self._send(call, partial(self._reply, call_id))
            if not worker.actions:
                break
            while worker.actions:
                self._act(worker.actions.popleft())

    def _send(self, call: m.StoreCall, reply: Reply) -> None:
        try:
            if self._store_threads.exhausted:
                hung = f"{_MAX_STORE_THREADS} calls to the store have not returned; restart this worker"
                raise StoreError(hung)
            self._store_threads.submit(self._call, call, reply)
        except (StoreError, RuntimeError) as error:  # or it has ended, or no thread can be started
            reply(error)

    def _call(self, call: m.StoreCall, reply: Reply) -> None:
        try:
            result = Heartbeats(self._manager).call(call, self._config.worker_id)
        except Exception as error:
            result = error
        self._thread.post(partial(reply, result))

    def _reply(self, call_id: int, result: object) -> None:
        self.post(lambda worker: worker.reply(call_id, result))

    def _checkpoint_period(self) -> float:
        """Rounded down to whole intervals, the marks go with heartbeats that are due anyway."""
        period, interval = self._checkpoint_interval, self._config.interval
        if self._worker.member.carries_marks and period > interval:
            return math.floor(round(period / interval, 6)) * interval
        return period

    def _check_timers(self, now: float) -> None:
        if now >= self._checkpoint_at:
            period = self._checkpoint_period()
            # On a shared thread all at the same moment, so that it wakes less often.
            self._checkpoint_at = now + period - (0 if self._alone else now % period)
            for claim in self._claims.values():
                claim.report_to(self._worker, claim.work.marks())
        if now >= self._seal_at:
            self._seal_at = math.inf
            for task, claim in self._claims.items():
                ownership = self._worker.member.ownerships.get(task)
                if ownership and ownership.holds(claim.epoch):
                    late = StallError(
                        f"partition {self._name(task)} did not close within the stop's time-out, so the "
                        "work in hand is cancelled or left behind, and its next owner repeats it; give "
                        "stop() more time"
                    )
                    self._host.notify(m.Problem(late, task))
                self._abandon(task)

        if now - self._last_run_at > self._config.lease_duration and not self.stall:
            self._host_alive_at = now  # the whole process was frozen, which is no fault of the host's
        self._last_stall = self.last_stall()
        self._last_run_at = now
        limit = STALL_LEASES * self._config.lease_duration
        if (stalled := now - self._host_alive_at > limit) != bool(self.stall):
            self.stall = None
            if stalled:
                self.stall = StallError(
                    f"the event loop has been blocked for over {limit:g} s, so this worker gives up its "
                    "partitions until it runs again; move blocking work into plain def hooks"
                )
                self._host.notify(m.Problem(self.stall))
            self._worker.set_stalled(stalled)

    def _act(self, action: m.Action) -> None:
        match action:
            case m.Start():
                claim = Claim(action, self.post)
                claim.work = self._host.start_task(claim)
                claim.set_skips(self._skips)
                self._claims[action.task] = claim
            case m.SkipsChanged(requests):
                self._skips = requests
                for claim in self._claims.values():
                    claim.set_skips(requests)
            case m.Revoke(task, reason):
                self._claims[task].work.revoke(reason)
            case m.Abandon(task):
                self._abandon(task)
                late = StallError(
                    f"partition {self._name(task)} did not close within handoff_timeout "
                    f"({self._config.handoff_timeout:g} s), and was released; "
                    "its next owner repeats the event in hand"
                )
                self._host.notify(m.Problem(late, task))
            case m.CheckpointStored(task, offsets):
                if task in self._claims:
                    self._claims[task].settle(offsets)
            case m.Ended(task):
                if task in self._claims:
                    self._end(task)
            case m.Left():
                self._left = True
            case _:
                if isinstance(action, m.Joined):
                    self._unsaved.clear()
                elif isinstance(action, m.Problem):
                    self._last_problem = action.error
                self._host.notify(action)

    def _name(self, task: TaskId) -> str:
        return str(task if self._config.topic is None else task.partition)

    def _abandon(self, task: TaskId) -> None:
        claim = self._claims[task]
        claim.work.seal(patience=0)
        claim.close_in(self._worker, claim.work.marks())

    def _end(self, task: TaskId) -> None:
        claim = self._claims.pop(task)
        claim.work.seal(patience=self._config.handoff_timeout)
        claim.settle(claim.stored, ended=True)
        # stop() raises only for marks lost at the end. Earlier losses were reported when they happened.
        unsaved = not claim.starting_over and not claim.covers(claim.work.marks())
        if unsaved and (self._worker.stopping or claim.lease.until == -math.inf):
            self._unsaved.add(task)
