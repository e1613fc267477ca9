"""Event time for a windowed step: its watermark, and the timers that fire as the watermark advances."""

import math
import struct
from collections.abc import Callable
from typing import NamedTuple

from eventproc.streams.engine.step import Step
from eventproc.streams.records import END, NEVER
from eventproc.streams.state.store import Store
from eventproc.streams.state.timer_groups import GROUP, TimerGroups, members
from eventproc.streams.state.timer_queue import TimerQueue
from eventproc.streams.windows import MAX_WINDOWS_PER_RECORD, WindowTimeouts

#: Takes a timer's time and its item, which is usually a row's key.
TimerAction = Callable[[int, bytes], None]

_TIMES = struct.Struct(">qq")
#: The most timers of a queue that one record or tick fires. No record adds more, so a backlog never grows.
_MAX_AT_ONCE = MAX_WINDOWS_PER_RECORD
#: A row may be deleted late by this share of the time for which it has to be kept.
_EXPIRY_SLACK = 1 / 16


class Hold(NamedTuple):
    """How far in the past a step's results can be dated."""

    #: A result is dated at most this many milliseconds before the closing time of its window.
    span: int
    #: Windows start at multiples of this.
    hop: int = 1
    #: Whether a closing window emits anything.
    emits_on_close: bool = True

    def earliest(self, watermark: int) -> int:
        """The earliest timestamp in a window that is still open."""
        if abs(watermark) >= END // 2:
            return END if watermark > 0 else NEVER
        return (watermark - self.span) // self.hop * self.hop + self.hop


class WindowClock:
    """Tracks stream time and the watermark (stream time less the grace).

    The watermark is stored, so that raising the grace reopens no window. Due timers may be put off, so only
    the watermark tells whether a window is closed, and never the presence of its row.
    """

    __slots__ = (
        "_after",
        "_context",
        "_grace",
        "_groups",
        "_hold",
        "_idle_timeout",
        "_input",
        "_is_plain",
        "_key",
        "_last_time",
        "_next_due",
        "_output",
        "_queues",
        "_saved",
        "_store",
        "stored_time",
        "stored_until",
        "stream_time",
        "watermark",
    )

    def __init__(
        self,
        step: Step,
        store: Store,
        timeouts: WindowTimeouts,
        key: bytes = b"\0",
        *,
        hold: Hold | None = None,
        parent: int | None = None,
        after: "WindowClock | None" = None,
    ) -> None:
        """With a `hold`, the first queue closes the windows. With a `parent`, only its records count.

        No timer fires while the clock `after` has put off closing a window.
        """
        found = store.get(key)
        self._saved: tuple[int, int] = (NEVER, NEVER) if found is None else _TIMES.unpack(found)
        self.stored_time, self.watermark = self._saved
        if step.context.is_far_ahead(self.watermark):
            # It would make every record late. The next records set the time anew.
            self._last_time = self.watermark = NEVER
        elif step.context.is_far_ahead(self.stored_time):
            self._last_time = self.watermark
        else:
            self._last_time = self.stored_time
        #: Few stored rows are dated after this.
        self.stored_until = self._last_time
        self._input = step.stream_time(parent)
        self._is_plain = not (self._input.origins.followed or self._input.origins.holds)
        if self._is_plain:
            self._input.restore(NEVER, self._last_time)
        elif self._input.origins.observes:  # the stored time may be one that a hold has kept from counting
            self._input.restore(NEVER, min(self._last_time, self.watermark + timeouts.grace))
        self.stream_time = self._input.time
        self._grace, self._idle_timeout = timeouts.grace, timeouts.idle_timeout
        self._context, self._store, self._key, self._after = step.context, store, key, after
        self._queues: list[tuple[TimerQueue, int, TimerAction]] = []
        self._groups: list[TimerGroups] = []
        #: No timer is due before the watermark reaches this.
        self._next_due = -math.inf
        self._hold, self._output = hold, step.output_time
        if hold:
            self._output.pending = self._pending
        step.context.before_commit.append(self._save)
        step.ticks.append(self._tick)

    def new_queue(self, prefix: bytes, action: TimerAction, delay: int = 0) -> TimerAction:
        """Add a timer queue, and return its `add`. A timer fires when the watermark is `delay` past it."""
        queue = TimerQueue(self._store, prefix)
        self._queues.append((queue, delay, action))

        def add(time: int, item: bytes) -> None:
            queue.add(time, item)
            if time + delay < self._next_due:
                self._next_due = time + delay

        return add

    def new_expiry_queue(self, prefix: bytes, delete: TimerAction, delay: int) -> TimerAction:
        """Like `new_queue`, but cheaper, for deleting rows on which no result depends by then.

        A timer may fire a little late, and `delete` is then given that later time.
        """
        add = self.new_queue(prefix, delete, delay)
        if self._idle_timeout is not None:  # then a timer's time decides which records are late
            return add
        groups = TimerGroups(self._store, prefix, add, int((delay + self._grace) * _EXPIRY_SLACK))
        self._groups.append(groups)
        return groups.add

    @property
    def next_close(self) -> float:
        """All of the first queue's timers before this time have fired."""
        return self._queues[0][0].next_due

    def advance(self, timestamp: int) -> int:
        """Advance for a record, fire the timers that are due, and return the watermark."""
        watermark = self.watermark
        if timestamp > self.stream_time or not self._is_plain:
            self.stream_time = time = self._input.advance(timestamp)
            if time - self._grace > watermark:
                self.watermark = watermark = time - self._grace
        if watermark >= self._next_due:
            self._fire(watermark)
        if self._hold:
            self._advance_output(self._hold)
        return watermark

    def _tick(self, now: int, idle: int) -> float:
        self._store_groups()  # some may be due, and no other tick need follow
        before = self.watermark
        self.stream_time = self._input.advance()
        until = self.watermark = max(self.watermark, self.stream_time - self._grace)
        if self._idle_timeout is not None:
            if idle >= self._idle_timeout:
                last = max(self.stream_time, self._last_time)
                # With no stream time, every record so far was dated ahead, or had no timestamp.
                reached = now if last == NEVER else last + idle
                until = max(until, min(reached, self._input.pending()) - self._grace)
            self._context.awaits_idle |= self._next_due < math.inf
        if until >= self._next_due:
            self._fire(until)
        if self._hold:
            self._advance_output(self._hold)
            if self._input.stalled:
                self._output.advance(self._hold.earliest(self._input.order - self._grace), NEVER)
        # Otherwise only input moves it, and that brings the next tick.
        follows_clock = self._idle_timeout is not None and self._next_due < math.inf
        return now if follows_clock or self.watermark != before or self._next_due <= until else math.inf

    def _fire(self, until: int) -> None:
        if self._after and self._after.next_close <= self._after.watermark:
            return
        for number, (queue, delay, action) in enumerate(self._queues):
            if queue.next_due + delay > until:
                continue
            done = 0
            for time, item in queue.peek_due(until - delay):
                # Idleness moves the watermark only as far as a timer needs. So most ticks leave nothing to
                # commit, and the fewest records become late.
                if time + delay > self.watermark:
                    self.watermark = time + delay
                if self._hold and not number:  # so that results are ordered by their windows
                    self._advance_output(self._hold)
                if item.startswith(GROUP):
                    for member in members(self._store, queue.prefix, time, item):
                        action(time, member)
                        done += 1
                else:
                    action(time, item)
                    done += 1
                queue.remove(time, item)
                if done >= _MAX_AT_ONCE:
                    self._context.behind, self._store.firing = True, False
                    break
        next_due = math.inf
        for queue, delay, _ in self._queues:
            if queue.next_due + delay < next_due:
                next_due = queue.next_due + delay
        self._next_due = next_due

    def _advance_output(self, hold: Hold) -> None:
        is_due = self._queues[0][0].next_due <= self.watermark
        time = hold.earliest(self._before_next_close() if is_due else self.watermark)
        self._output.advance(time, time)

    def _pending(self) -> int:
        assert self._hold
        own = self._before_next_close() if self._hold.emits_on_close else END
        return self._hold.earliest(min(own, self._input.pending() - self._grace))

    def _before_next_close(self) -> int:
        return int(max(NEVER, min(self._queues[0][0].next_due - 1, END)))

    def _store_groups(self) -> None:
        for groups in self._groups:
            groups.store_new()

    def _save(self) -> None:
        self._store_groups()
        if (times := (max(self.stream_time, self._last_time), self.watermark)) != self._saved:
            self._saved = times
            self._store.put(self._key, _TIMES.pack(*times))
