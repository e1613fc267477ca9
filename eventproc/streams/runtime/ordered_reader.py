"""Feeds an ordered input: merges the records of a partition's senders by order time."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from eventproc.core.worker.failure_policy import RetryState
from eventproc.logs.buffers import PartitionReader
from eventproc.model.timing import wall_ms
from eventproc.streams.engine.inputs import StageInput
from eventproc.streams.engine.reorder_buffer import EVENT, OFFSET, ORDER, SENDER, ReorderBuffer, unstamp
from eventproc.streams.engine.stamps import TASK_BITS, Frontier, writer_number
from eventproc.streams.engine.watermarks import Handled, Top
from eventproc.streams.planning.graph import Writers
from eventproc.streams.records import END, MAX_AHEAD_MS, NEVER
from eventproc.streams.runtime.input_reader import OFFSET_OF, InputReader, take_before
from eventproc.streams.runtime.watermarks import Confirmed, Watermarks


class _Reached(NamedTuple):
    offset: int
    hold: int
    complete_at: float


class _Lane:
    """Reads the records of one app. Each has its own reader, as their frontiers can be far apart."""

    def __init__(self, reader: PartitionReader) -> None:
        self.reader = reader
        self.bound = NEVER, 0
        self.complete_at = -math.inf
        #: Answers of the log whose offsets it has yet to read to: the oldest, and the latest.
        self.awaited: list[Confirmed] = []
        #: A hold is lifted only once the records before its offset are processed, as it may protect them.
        self._reached: deque[_Reached] = deque()
        self._hold = END

    @property
    def hold(self) -> int:
        return min([self._hold, *(each.hold for each in self._reached)])

    def reach(self, offset: int, frontier: Frontier, complete_at: float = -math.inf) -> None:
        hold = self._reached[-1].hold if self._reached else self._hold
        if frontier[:2] > self.bound:
            self.bound, hold = frontier[:2], frontier.hold
        elif frontier[:2] == self.bound:
            hold = max(hold, frontier.hold)
        # While the input waits, rounds go on, and must not add up.
        if len(self._reached) > 1 and self._reached[-1].hold == self._reached[-2].hold == hold:
            complete_at = max(complete_at, self._reached.pop().complete_at)
        self._reached.append(_Reached(offset, hold, complete_at))

    def processed_to(self, position: int) -> None:
        while self._reached and self._reached[0].offset <= position:
            _, self._hold, complete_at = self._reached.popleft()
            self.complete_at = max(self.complete_at, complete_at)


class OrderedReader(InputReader):
    def __init__(
        self,
        source: StageInput,
        readers: Sequence[PartitionReader],
        retries: dict[int, RetryState],
        stop_at: float,
        writers: Writers,
        watermarks: Watermarks,
        handled: Sequence[Handled],
    ) -> None:
        """There is a reader for each of the `writers`, and at least one. The first also reads any others."""
        super().__init__(source, readers, retries, stop_at)
        self._lanes = [_Lane(reader) for reader in readers]
        numbers = sorted(map(writer_number, (*writers.running, *writers.ended)), key=bool)
        self._lane_of = dict(zip(numbers, self._lanes, strict=False))
        #: Whether the first lane is for the records without a stamp, so that a backlog of them is merged too.
        self._is_shared = 0 in self._lane_of
        self._running = {*map(writer_number, writers.running), *[0] * self._is_shared}
        self._watermarks = watermarks
        self._buffer = ReorderBuffer(handled)
        self._confirmed: Confirmed | None = None
        self._bound, self._hold = NEVER, END
        #: The lowest offset of the released events that are left, and how many were left then.
        self._lowest = END, 0

    @property
    def position(self) -> int:
        if self._lowest[1] != (left := self._left):
            self._lowest = min(map(OFFSET_OF, self.input.events + self._backlog), default=END), left
        return min(self._lowest[0], self._buffer.first_offset, *map(self._read_to, self._lanes))

    @property
    def complete_at(self) -> float:
        """By the monotonic clock, a time of which all the senders' input has been processed here."""
        return min(lane.complete_at for lane in self._lanes)

    @property
    def is_waiting(self) -> bool:
        """Whether it has records that must wait for a sender."""
        unread = len(self._lanes) > 1 and any(it.position < (it.end or 0) for it in self.readers)
        return (unread or self._buffer.first_offset < END) and not self._left

    def handled(self) -> list[Handled]:
        return self._buffer.handled(self._left, self.position)

    def put_back(self) -> None:
        super().put_back()
        self.input.bound = NEVER

    def wait_for_input_of(self, time: float) -> None:
        """Have the stage's other inputs wait until this one has all that was written before `time`."""
        waits = self.complete_at < time and not self.input.ended
        self.input.expects_more = waits or bool(self._backlog)
        if waits:
            self._watermarks.confirm_since(time)

    @property
    def _left(self) -> int:
        return len(self.input.events) + len(self._backlog)

    def _describe(self, now: float) -> None:
        source, bound = self.input, NEVER if self._backlog else self._bound
        if (bound, self._hold) != (source.bound, source.hold):
            source.bound, source.hold, source.advances = bound, self._hold, True
            if not source.events:
                self.written_at = now
        source.ended = self.position >= self.stop_at
        source.idle_until = wall_ms() - (now - self.complete_at) * 1000

    def _take(self) -> bool:
        if self.input.advances:  # so that other inputs have one bound to wait for, and not ever newer ones
            return False
        while True:
            self._apply_confirmed()
            slowest = min(self._lanes, key=lambda lane: (lane.bound, lane.reader.position))
            if self._buffer.has_any(slowest.bound) or not self._read(slowest):
                break
        bound, position = slowest.bound, self.position
        for lane in self._lanes:
            lane.processed_to(position)
        self._hold = min(lane.hold for lane in self._lanes)
        if len(self._lanes) > max(1, len(self._running)):
            self._close_ended_lanes()
        if bound[0] < END:
            self._bound = bound[0]
        if self._buffer.has_any(bound):
            entries = self._buffer.release(
                bound, position, lambda writer: self._read_to(self._lane_for(writer))
            )
            self.input.orders = dict(zip(map(OFFSET, entries), map(ORDER, entries), strict=True))
            self._backlog, self._lowest = list(map(EVENT, entries)), (END, 0)
        return bool(self._backlog)

    def _apply_confirmed(self) -> None:
        partition, latest = self.input.partition, self._watermarks.confirmed.get(self.input.topic)
        for lane in self._lanes:
            if latest and latest is not self._confirmed and partition in latest.ends:
                lane.awaited[1:] = [latest]
            while lane.awaited and (end := lane.awaited[0].ends[partition]) <= self._read_to(lane):
                frontier, complete_at, _ = lane.awaited.pop(0)
                lane.reach(end, frontier, complete_at)
            if lane.reader.position >= self.stop_at:
                lane.bound = END, END
        self._confirmed = latest

    def _read(self, lane: _Lane) -> bool:
        """Return whether the lane has moved."""
        before = lane.reader.position
        entries, promises = unstamp(take_before(lane.reader, self.stop_at))
        if before < (first := self._watermarks.stamps_from.get(self.topic_partition, 0)):
            entries = [(NEVER, 0, *entry[2:]) if OFFSET(entry) < first else entry for entry in entries]
            promises = [each for each in promises if each.offset > first]
        if lane is self._lanes[0]:
            has_time = self._is_shared or self.input.order > NEVER
            self._note_other_writer(
                self._buffer.add_unstamped(entries, wall_ms() + MAX_AHEAD_MS, has_time), 0
            )
            if self._is_shared and entries:
                lane.reach(lane.reader.position, Frontier(*self._buffer.highest, END))
        entries = list(filter(SENDER, entries))
        if len(self._lanes) > 1:
            entries = [entry for entry in entries if self._lane_for(entry[1] >> TASK_BITS) is lane]
        for offset, frontier, writer in promises:
            if self._lane_of.get(writer) is lane or not self._lane_of:
                lane.reach(offset, frontier)
                if self._lane_of and writer not in self._running:
                    # The lane is read on only once the others have come as far, which idle ones never would.
                    self._note_other_writer(frontier.order, frontier.sender)
        if self._buffer.add(entries) - self._running:
            self._note_other_writer(*max(it[:2] for it in entries if it[1] >> TASK_BITS not in self._running))
        return lane.reader.position > before

    def _close_ended_lanes(self) -> None:
        """Once all that a former writer wrote is processed, the partition need not be fetched for it too."""
        first = self._lanes[0]
        for writer in self._lane_of.keys() - self._running:
            lane = self._lane_of[writer]
            is_done = lane.complete_at > -math.inf and lane.reader.position == first.reader.position
            if is_done and lane is not first:
                lane.reader.close()
                del self._lane_of[writer]
                self._lanes = [each for each in self._lanes if each is not lane]
                self.readers = [each.reader for each in self._lanes]

    def _note_other_writer(self, order: int, sender: int) -> None:
        self._watermarks.note_other_writer(self.input.topic, Top(order, sender, order))

    def _lane_for(self, writer: int) -> _Lane:
        return self._lane_of.get(writer, self._lanes[0])

    def _read_to(self, lane: _Lane) -> int:
        return int(min(lane.reader.position, self.stop_at))
