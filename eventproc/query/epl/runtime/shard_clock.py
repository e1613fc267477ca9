"""Works out how far a shard may run, from its senders' times and from the wall clock. No I/O.

Events are safe up to the slowest partition's stream time, less the grace. A quiet partition would stop that
time for ever, so they also run once the log has confirmed that `max_delay` has passed with nothing earlier.
"""

import math
from collections import deque
from typing import NamedTuple

from eventproc.query.epl.runtime.timing import Timing
from eventproc.streams.records import END, NEVER

#: In milliseconds, how long old events wait for others, as when a topic is loaded partition by partition.
_MAX_SETTLE = 3000
_MAX_SAMPLES = 100


class Bounds(NamedTuple):
    """The times up to which events may run and timers may fire."""

    events: int
    timers: int


class ShardClock:
    def __init__(self, timing: Timing, now: int) -> None:
        #: The stream time of the furthest partition, as far as the engine has merged their batches.
        self.order = NEVER
        self._timing = timing
        self._settle = min(timing.max_delay, _MAX_SETTLE)
        #: When anything last came, by the wall clock.
        self._active_at = now
        #: By the wall clock, when each latest time was first seen. `_settled` is the last that has settled.
        self._samples: deque[tuple[int, int]] = deque()
        self._latest = self._settled = NEVER

    def note_batch(self, now: int) -> None:
        self._active_at = now

    def note_times(self, now: int, order: int, latest_event: int) -> None:
        if order > self.order:
            self.order, self._active_at = order, now
        # Where a late event would be lost, the whole grace applies for as long as events keep coming.
        if not self._timing.skips_late and (latest := max(order, latest_event)) > self._latest:
            if len(self._samples) == _MAX_SAMPLES:
                self._samples.pop()
            self._samples.append((now, latest))
            self._latest = latest

    def bounds(self, slowest: int, complete_until: float, alone: bool) -> Bounds:
        """All partitions have reached the stream time `slowest`. `alone` is whether there is only one."""
        if complete_until == math.inf:
            return Bounds(END, END)
        timing, confirmed = self._timing, int(max(NEVER, complete_until))
        if timing.is_job:  # once the senders are idle, at their stops, the furthest partition sets the time
            stopped = confirmed > NEVER
            reached = max(NEVER, (self.order if stopped else slowest) - timing.grace)
            return Bounds(reached if alone or stopped else reached - 1, reached)
        while self._samples and self._samples[0][0] + self._settle <= confirmed:
            self._settled = self._samples.popleft()[1]
        idle = confirmed - self._active_at
        by_clock = min(END if idle >= self._settle else self._settled, confirmed - timing.max_delay)
        follows_clock = timing.idle_timeout is not None and idle >= timing.idle_timeout
        reached = slowest - timing.grace
        # Another partition may have more events of that very time, and those may come first.
        events = max(by_clock, reached if alone else reached - 1)
        # While events from the past keep coming, timers follow those, and not the wall clock.
        return Bounds(events, max(NEVER, reached, by_clock if follows_clock else min(by_clock, self.order)))

    def next_due(self, first_event: int, first_timer: float) -> float:
        """The earliest wall-clock time at which either can be due, if nothing else comes."""
        timing = self._timing
        due = first_event + timing.max_delay if first_event < END else math.inf
        if first_timer <= self.order:
            return min(due, first_timer + timing.max_delay)
        if timing.idle_timeout is None:
            return due
        return min(due, max(first_timer + timing.max_delay, self._active_at + timing.idle_timeout))
