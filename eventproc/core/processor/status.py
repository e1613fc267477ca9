"""What `EventProcessor.status()` returns, and the monitor that works it out and detects stalls."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from eventproc.coordination.claim import Claim
from eventproc.coordination.load_meter import Usage, UsageState
from eventproc.coordination.records import Span
from eventproc.core.processor.dispatch import HookCaller
from eventproc.core.processor.marks import Marks
from eventproc.core.processor.outbox import Outbox
from eventproc.core.processor.read_position import ReadPosition
from eventproc.core.processor.retry_reading import RetryReading
from eventproc.core.processor.run_context import ProcessorRunContext
from eventproc.core.processor.send_failures import SendFailures
from eventproc.core.worker.lag import LagClock
from eventproc.model.errors import StallError
from eventproc.model.events import EventData

State = Literal["starting", "running", "retrying", "parked", "paused", "closing", "finished"]


@dataclass(frozen=True, kw_only=True)
class PartitionStatus:
    state: State
    position: int
    """The next offset to handle."""
    checkpoint: int | None
    """The offset that is stored, where a new owner would start. None without a partition manager."""
    lag: int | None
    """Offsets from `position` to the end of the log. None until the log has answered."""
    error: Exception | None
    """What keeps this partition from making progress."""
    standstill: float
    """Seconds for which it has had events waiting and made no progress, to within an interval."""
    load: float = 0.0
    """The share of the last six intervals in which its handler computed, or blocked the event loop."""
    lag_seconds: float | None = None
    """The age of the next event to handle, and at least the time that it has waited here. 0 if caught up."""
    deferred: int = 0
    """How many times this worker has deferred one of its events, in this run."""
    waiting: int | None = None
    """For a retry partition, the offsets still to handle. Its `lag` is 0 while none of them is due."""


@dataclass(frozen=True, kw_only=True)
class ProcessorStatus:
    alive: bool
    """False when the processor is not running, or is stuck in a way that a restart would fix."""
    healthy: bool
    partitions: Mapping[str, PartitionStatus]
    """The partitions that this worker owns, by id. With several topics, a key is such as "orders/0"."""
    errors: tuple[Exception, ...] = ()
    """What is wrong with the store or the log right now."""
    throttled_seconds: float = 0.0
    """For how long brokers have throttled the worker in this run."""
    load: float = 0.0
    """The sum of its partitions' `load`."""
    retries: Mapping[str, PartitionStatus] = field(default_factory=dict)
    """The retry partitions that this worker owns. A key is such as "0-retry-60s" or "orders/0-retry-60s"."""
    deferred: int = 0
    """How many times this worker has deferred an event, in this run."""
    waiting: int = 0
    """The sum of its retry partitions' `waiting`."""


class PartitionMonitor:
    """`check` and `usage` run on the loop. Any thread may call the rest, even if the loop is blocked."""

    def __init__(
        self,
        run: ProcessorRunContext,
        claim: Claim,
        marks: Marks,
        callers: list[HookCaller],
        reading: ReadPosition,
        outbox: Outbox,
        send_failures: SendFailures,
        lag_clock: LagClock,
        retries: RetryReading | None,
    ) -> None:
        settings = run.settings
        self.state: State = "starting"
        #: What has stopped the partition for the rest of this claim.
        self.error: Exception | None = None
        #: Returns the events that have been taken from the reader. Some may have been handled.
        self.in_hand: Callable[[], list[EventData]] = list
        self._lag_clock = lag_clock
        self._run = run
        self._claim = claim
        self._marks = marks
        self._callers = callers
        self._reading = reading
        self._outbox = outbox
        self._send_failures = send_failures
        self._retries = retries
        self._guard = callers[0].guard
        self._limit = settings.stall_limit
        #: Extra time without progress that is normal: between two checks, or for a batch to fill.
        self._slack = 2 * settings.interval + settings.max_wait
        self._position: int | None = None
        self._checked_at = self._moved_at = self._error_seen_at = self._flush_blocked_at = self._guard.now()
        self._reported = False
        self.healthy = True

    def status(self) -> PartitionStatus:
        state, now = self.state, self._guard.now()
        if self._guard.halted and state != "finished" and not self._outbox.failures:
            state = "closing"
        elif self.parked() is not None:
            state = "parked"
        elif self._failing() is not None:
            state = "retrying"
        elif self._guard.paused and state == "running":
            state = "paused"
        still = self._checked_at > self._moved_at or now > self._checked_at + self._slack
        error = self.stall() or self._known_error()
        return PartitionStatus(
            state=state,
            position=self._marks.position,
            checkpoint=self._claim.stored[self._run.settings.connection.topic] if self._run.durable else None,
            lag=self._lag(),
            error=error,
            standstill=now - self._moved_at if still else 0.0,
            load=self._claim.load,
            lag_seconds=self._lag_seconds(failing=error is not None),
            deferred=counters.deferred if (counters := self._run.counters.get(self._claim.task)) else 0,
            waiting=self._left() if self._run.retry else None,
        )

    def usage(self, slowdown: float) -> Usage:
        state: UsageState = "running" if self.state == "running" else "starting"
        if self.state == "finished":
            state = "finished"
        elif not self.healthy or self._guard.paused:
            state = "held"
        counters, reader = self._run.counters[self._claim.task], self._reading.reader
        counters.estimate_work(slowdown)
        return Usage(
            self._claim.epoch,
            state,
            counters.work_seconds,
            self._marks.position,
            self._lag(),
            blocked=counters.work_blocked,
            lag_as_of=reader.known_at if reader else None,
        )

    @property
    def thread(self) -> int | None:
        thread = self._callers[-1].dispatcher.thread
        return thread.native_id if thread else None

    def parked(self) -> Exception | None:
        failing = (caller.failing for caller in self._parked_callers())
        return _first(self.error, *failing, self._send_failures.parked)

    def parked_on(self) -> Span | None:
        """The events whose error `parked` returns."""
        spans = (caller.parked_on for caller in self._parked_callers())
        return None if self.error else next(spans, self._send_failures.parked_on)

    def _parked_callers(self) -> list[HookCaller]:
        parked = (caller for caller in self._callers if caller.parked)
        return sorted(parked, key=lambda caller: span.first if (span := caller.parked_on) else math.inf)

    def stall(self) -> StallError | None:
        now, limit = self._guard.now(), self._limit
        began = [since for caller in self._callers if (since := caller.dispatcher.busy_since) is not None]
        if now - max(min(began, default=now), self._flush_blocked_at) > limit:
            return StallError(
                f"a hook of partition {self._claim.task} has been running for over {limit:g} s, at offset "
                f"{self._marks.position}; give the calls in it a time-out"
            )
        if self._guard.halted or now - max(self._moved_at, self._error_seen_at) <= limit + self._slack:
            return None
        cause = (
            "its calls are not being run, or its events do not arrive; check the scheduler and the broker, "
            "and whether the handlers need more CPU than one process has"
        )
        if now > self._checked_at + self._slack:
            cause = "the event loop is blocked; move blocking work into plain def hooks"
        return StallError(
            f"partition {self._claim.task} has stood at offset {self._marks.position} for over "
            f"{limit:g} s: {cause}"
        )

    def check(self) -> StallError | None:
        """Return a stall, unless it has been reported."""
        now = self._checked_at = self._guard.now()
        position = self._marks.position
        idle = self._lag() == 0 or self._guard.paused or self.state == "finished"
        limited = (limiter := self._run.rate_limiter) and limiter.holds_up(self._guard)
        if position != self._position or idle or limited:
            self._position, self._moved_at = position, now
        has_error = self._known_error() is not None
        if has_error:  # it has been reported, and a restart would not fix it, so it is no stall
            self._error_seen_at = now
            if self._marks.waiting_flushes:  # those hooks are waiting for the failing event
                self._flush_blocked_at = now
        stall, reported = self.stall(), self._reported
        self._reported = stall is not None
        self.healthy = not has_error and stall is None
        if self._lag() is not None or not self.healthy:
            self._lag_clock.note(position, behind=self._has_backlog() or not self.healthy)
        self._run.timings.fold()  # retries add to them between batches
        return None if reported else stall

    def _has_backlog(self) -> bool:
        return bool(self._lag()) and self.state != "finished"

    def _lag_seconds(self, *, failing: bool) -> float | None:
        """A failing partition may not know the log's end, so it never counts as caught up."""
        if self._lag() is None and not failing:
            return None
        position, reader, backlog = self._marks.position, self._reading.reader, self._has_backlog()
        waited = self._lag_clock.note(position, behind=backlog or failing)
        if not (backlog and reader):
            return waited
        in_hand = (event for event in self.in_hand() + self._marks.in_hand if event.offset >= position)
        delay = retry.delay_ms / 1000 if (retry := self._run.retry) else 0  # a copy is late only after that
        return max(waited, self._lag_clock.age(reader, in_hand) - delay)

    def _lag(self) -> int | None:
        reader, retries = self._reading.reader, self._retries
        if reader and retries and retries.waiting:
            return max(0, reader.position - self._marks.position)
        return self._left()

    def _left(self) -> int | None:
        reader = self._reading.reader
        return max(0, reader.end - self._marks.position) if reader and reader.end is not None else None

    def _failing(self) -> Exception | None:
        failing = (caller.failing for caller in self._callers)
        return _first(*failing, self._send_failures.failing, self._outbox.error)

    def _known_error(self) -> Exception | None:
        reader = self._reading.reader
        return _first(self.parked(), self._failing(), reader.transient_error if reader else None)


def _first(*errors: Exception | None) -> Exception | None:
    return next((error for error in errors if error is not None), None)
