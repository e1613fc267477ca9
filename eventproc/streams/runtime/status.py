"""What `StreamsApp.status()` returns, and the monitor that works it out and detects stalls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from eventproc.coordination.load_meter import Usage, UsageState
from eventproc.coordination.records import Span
from eventproc.core.worker.lag import LagClock
from eventproc.core.worker.lease_guard import LeaseGuard
from eventproc.model.errors import ConfigurationError, PositionError, StallError
from eventproc.model.timing import wall_ms
from eventproc.streams.runtime.committer import Committer
from eventproc.streams.runtime.counts import skipped_in
from eventproc.streams.runtime.restorer import Restorer, TaskState
from eventproc.streams.runtime.retries import TaskRetries
from eventproc.streams.runtime.run_context import StreamsRunContext
from eventproc.streams.runtime.task_loop import TaskLoop

TaskPhase = Literal["starting", "restoring", "running", "retrying", "parked", "closing"]


@dataclass(frozen=True, kw_only=True)
class TaskStatus:
    state: TaskPhase
    positions: Mapping[tuple[str, str], int]
    """By topic and partition id, the offset up to which output and state are committed."""
    lag: int | None
    """Offsets from there to the ends of its inputs. None until the log has answered."""
    to_restore: int
    """Offsets of its changelogs and the global tables that it must read to start. `restored` are done."""
    restored: int
    error: Exception | None
    """What keeps this task from making progress."""
    waiting_for: tuple[tuple[str, str], ...] = ()
    """The slower tasks that its records have to wait for, each as an application id and a partition id."""
    skipped: Mapping[tuple[str, str], int] = field(default_factory=dict)
    """The records that it has skipped on any worker since the app began, by step or topic, and reason."""
    load: float = 0.0
    """Its share of the work thread's time in the last six intervals."""
    lag_seconds: float | None = None
    """The age of its inputs' oldest next record, and at least the time that it has stood. 0 if caught up."""


@dataclass(frozen=True, kw_only=True)
class StreamsStatus:
    alive: bool
    """False when the app is not running, or is stuck in a way that a restart would fix."""
    healthy: bool
    tasks: Mapping[str, TaskStatus]
    """The tasks that this worker owns, by partition id."""
    skipped: Mapping[tuple[str, str], int]
    """The sum of its tasks' `skipped`. After a stop, of the tasks that it had then."""
    errors: tuple[Exception, ...] = ()
    """What is wrong with the store or the log right now."""
    throttled_seconds: float = 0.0
    """For how long brokers have throttled the worker in this run."""
    load: float = 0.0
    """The sum of its tasks' `load`."""


class TaskMonitor:
    """`check` and `usage` run on the loop each interval. Any thread may call the rest."""

    #: The work thread's time is counted whole, so it already includes waiting for a CPU.
    thread = None

    def __init__(
        self,
        run: StreamsRunContext,
        guard: LeaseGuard,
        state: TaskState,
        committer: Committer,
        retries: TaskRetries,
    ) -> None:
        self.task_loop: TaskLoop | None = None
        self.restoring = False
        self.healthy = True
        self._run = run
        self._guard = guard
        self._state = state
        self._committer = committer
        self._retries = retries
        #: Why it last rolled back, and how many commits it had made by then.
        self._rollback: tuple[Exception, int] | None = None
        self._stalled = False
        self._lag_clock = LagClock(guard.now, wall_ms)
        #: The tasks that it was waiting for at the last check.
        self._awaited: set[tuple[str, int]] = set()

    def note_rollback(self, error: Exception) -> None:
        self._rollback = error, self._committer.commits

    def status(self, global_restorers: Sequence[Restorer]) -> TaskStatus:
        task_loop, (error, parked) = self.task_loop, self.current_error()
        positions = task_loop.applied if task_loop else self._committer.positions
        state: TaskPhase = "running" if task_loop else "restoring" if self.restoring else "starting"
        if error:
            state = "parked" if parked else "retrying"
        restorers = [*self._state.restorers, *global_restorers]
        return TaskStatus(
            state="closing" if self._guard.halted else state,
            positions={(topic, str(number)): at.offset for (topic, number), at in positions.items()},
            lag=self._lag(),
            to_restore=sum(restorer.total for restorer in restorers),
            restored=sum(restorer.total - restorer.left for restorer in restorers),
            error=self.stall() or error,
            waiting_for=tuple(
                (app, str(task)) for app, task in sorted(task_loop.waiting_for() if task_loop else ())
            ),
            skipped=skipped_in(self._committer.claim.report.counts),
            load=self._committer.claim.load,
            lag_seconds=self._lag_seconds(failing=bool(self.stall() or error)),
        )

    def usage(self, slowdown: float) -> Usage:
        task_loop, stores = self.task_loop, self._state
        state: UsageState = "held" if not self.healthy else "running" if task_loop else "starting"
        position = sum(at.offset for at in task_loop.applied.values()) if task_loop else 0
        as_of = min((each.reader.known_at for each in task_loop.inputs), default=None) if task_loop else None
        epoch, restore = self._committer.claim.epoch, stores.restore_seconds()
        seconds, blocked = stores.work_seconds, stores.blocked_seconds
        return Usage(epoch, state, seconds, position, self._lag(), restore, blocked, as_of)

    def parked_on(self) -> Span | None:
        """The event whose error `current_error` returns, if the task is parked and the event is to blame."""
        error, _ = self.current_error()
        for tp, failed in list(self._retries.items()):
            for offset, retry in list(failed.items()):
                if retry.error is error and retry.parked and not (retry.blameless or retry.given_up):
                    return Span(*tp, offset, offset)
        return None

    def current_error(self) -> tuple[Exception | None, bool]:
        """The error that blocks the task, and whether the task is parked."""
        task_loop, rollback = self.task_loop, self._rollback
        # A rollback's error is cleared once a commit has worked, or there is nothing left to commit.
        if rollback and rollback[1] == self._committer.commits and self._lag() != 0:
            return rollback[0], isinstance(rollback[0], ConfigurationError | PositionError)
        self._rollback = None if self._rollback is rollback else self._rollback
        positions = self._committer.positions
        failing = [
            retry
            for tp, failed in list(self._retries.items())
            for offset, retry in list(failed.items())
            if offset >= positions[tp].offset and not retry.given_up
        ]
        if failing := [*failing, *filter(None, [self._retries.ticks, self._retries.held])]:
            worst = max(failing, key=lambda retry: retry.parked)
            return worst.error, worst.parked
        read_errors = (
            [each.transient_error for each in task_loop.inputs]
            if task_loop
            else [each.read_error for each in self._state.restorers if each.left]
        )
        return next(filter(None, read_errors), None), False

    def stall(self) -> StallError | None:
        limit, since = self._run.settings.stall_limit, self._run.thread.busy_since
        if since is None or self._guard.now() - since <= limit:
            call = task_loop.calls.oldest() if (task_loop := self.task_loop) else None
            if call is None or self._guard.now() - call[1] <= limit:
                return None
            return StallError(
                f"a call of step {call[0]!r} has been running for over {limit:g} s, and holds up its task; "
                "give it a time-out, as with asyncio.timeout"
            )
        return StallError(
            f"a function of the topology has been running for over {limit:g} s, and holds up all of this "
            "worker's tasks; give the calls in it a time-out"
        )

    def check(self) -> StallError | None:
        stall, reported = self.stall(), self._stalled
        self._stalled = stall is not None
        self.healthy = stall is None and self.current_error()[0] is None
        # Only a wait that lasts is stored, as tasks overtake each other all the time.
        before, self._awaited = self._awaited, self.task_loop.waiting_for() if self.task_loop else set()
        claim = self._committer.claim
        claim.report = replace(claim.report, waiting_for=sorted(before & self._awaited))
        self._lag_seconds(failing=not self.healthy)  # so that its clock runs while nobody asks
        return None if reported else stall

    def _lag_seconds(self, *, failing: bool) -> float | None:
        task_loop, lag, clock = self.task_loop, self._lag(), self._lag_clock
        if lag is None and not failing:
            return None
        positions = task_loop.applied if task_loop else self._committer.positions
        waited = clock.note(sum(at.offset for at in positions.values()), behind=bool(lag) or failing)
        ages = [
            clock.age(each.reader, each.upcoming())
            for each in (task_loop.inputs if task_loop and lag else ())
            if (each.reader.end or 0) > positions[each.topic_partition].offset
        ]
        return max([waited, *ages])

    def _lag(self) -> int | None:
        if (task_loop := self.task_loop) is None:
            return None
        positions = task_loop.applied
        ends = {each.topic_partition: each.reader.end for each in task_loop.inputs}
        known = [max(0, end - positions[tp].offset) for tp, end in ends.items() if end is not None]
        return sum(known) if len(known) == len(positions) else None
