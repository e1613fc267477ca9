"""Feeds one of an engine's inputs from the log, and stops at an event that is waiting for a retry."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from operator import attrgetter

from eventproc.coordination.records import Checkpoint
from eventproc.core.worker.failure_policy import RetryState
from eventproc.logs.buffers import PartitionReader
from eventproc.model.events import EventData
from eventproc.model.timing import wall_ms
from eventproc.streams.engine.inputs import StageInput
from eventproc.streams.engine.watermarks import Handled
from eventproc.streams.planning.ordering import AHEAD
from eventproc.streams.records import NEVER

OFFSET_OF = attrgetter("offset")
#: A slice costs as much as some hundred simple records, and its time is limited anyway. So the engine gets
#: this many times a handler's events at once, within the reader's share of memory.
_TRIPS = 4


def take_before(reader: PartitionReader, stop_at: float, trips: int = 1) -> list[EventData]:
    events = reader.take(trips * reader.buffers.events_per_trip) if reader.position < stop_at else []
    if reader.position > stop_at:
        del events[bisect_left(events, stop_at, key=OFFSET_OF) :]
    return events


class InputReader:
    def __init__(
        self,
        source: StageInput,
        readers: Sequence[PartitionReader],
        retries: dict[int, RetryState],
        stop_at: float,
    ) -> None:
        """`retries` has the events that have failed, by offset. `stop_at` is the first offset to leave."""
        self.input, self.retries, self.stop_at = source, retries, stop_at
        self.reader, self.readers = readers[0], readers
        #: Whether a later run goes on from `stop_at`, which is then neither the input's end nor idleness.
        self.resumes = False
        self.topic_partition = source.topic, source.partition
        for reader in readers:
            reader.wants_details = True
        #: By the monotonic clock, a time at which the events that the engine has were already in the log.
        self.written_at = -math.inf
        #: When the log was last asked for this partition's end, and its answer.
        self.asked_at, self.known_end = -math.inf, 0
        #: The partition's end at `written_at`.
        self._written_to = 0
        #: Taken from the reader, and not yet given to the engine.
        self._backlog: list[EventData] = []
        #: The offsets in `retries` that have left the backlog.
        self._retried: set[int] = set()
        self._drained = False
        self._gap_before, self._lead = 0, source.lead
        source.opened_at = self.reader.position

    @property
    def position(self) -> int:
        """Every event before this offset is processed."""
        waiting = self.input.events or self._backlog
        return waiting[0].offset if waiting else int(min(self.reader.position, self.stop_at))

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(position := self.position, self.reader.identity, self.reader.epoch_before(position))

    @property
    def blocked_by(self) -> RetryState | None:
        """The failure of the next event, if the engine has none before it."""
        return self.retries.get(self._backlog[0].offset) if self._backlog and not self.input.events else None

    @property
    def transient_error(self) -> Exception | None:
        return next(filter(None, (reader.transient_error for reader in self.readers)), None)

    @property
    def read_failure(self) -> Exception | None:
        return next(filter(None, (reader.failure for reader in self.readers)), None)

    @property
    def failure(self) -> Exception | None:
        """Why the log cannot be read further, once everything before that point has been processed."""
        return self.read_failure if self._drained and self.position < self.stop_at else None

    def upcoming(self) -> list[EventData]:
        """The next event that has been taken from the reader, if any. Any thread may call it."""
        return self.input.events[:1] or self._backlog[:1]

    def handled(self) -> list[Handled]:
        """Which events past `position` are processed."""
        return []

    def settled_retries(self) -> list[int]:
        """The offsets in `retries` of the events that are processed or given up."""
        if not self.retries:
            return []
        position, passed = self.position, self._retried.difference(map(OFFSET_OF, self.input.events))
        return [offset for offset in self.retries if offset < position or offset in passed]

    def fill(self, now: float) -> list[tuple[EventData, RetryState]]:
        """Refill the engine's input if it is empty. Return the events that the failure policy gave up."""
        source, retries, given_up = self.input, self.retries, []
        while not source.events and (self._backlog or self._take_at(now)):
            if retry := self.blocked_by:
                if now < retry.retry_at and not retry.given_up:
                    break
                self._retried.add(self._backlog[0].offset)
                if retry.given_up:
                    given_up.append((self._backlog.pop(0), retry))
                    continue
                count = 1
            elif retries:
                failed = (n for n, event in enumerate(self._backlog) if event.offset in retries)
                count = next(failed, len(self._backlog))
            else:
                source.events, self._backlog = self._backlog, []
                break
            source.events, self._backlog = self._backlog[:count], self._backlog[count:]
        self._drained = not (source.events or self._backlog)
        self._describe(now)
        if source.is_table:
            self._describe_gaps()
        return given_up

    def put_back(self) -> None:
        """Return the input's events to the backlog, because the first could not be decoded."""
        self._retried.discard(self.input.events[0].offset)
        self._backlog[:0], self.input.events = self.input.events, []

    def close(self) -> None:
        for reader in self.readers:
            reader.close()

    def _describe(self, now: float) -> None:
        """Tell the engine what follows its events."""
        source, reader = self.input, self.reader
        behind = reader.end is None or reader.position < max(reader.end, self.known_end)
        unread = behind or reader.transient_error or reader.failure
        source.expects_more = bool(self._backlog or (unread and reader.position < self.stop_at))
        source.ended = reader.position >= self.stop_at and not self._backlog
        source.idle_until = wall_ms() - (now - reader.known_at) * 1000
        if source.ended and self.resumes:
            source.ended, source.idle_until = False, NEVER

    def _describe_gaps(self) -> None:
        source, gap_before = self.input, max(reader.gap_before for reader in self.readers)
        source.end = max(self.reader.end or 0, self.reader.position)
        if gap_before > self._gap_before:
            self._gap_before, source.compacted_before = gap_before, max(source.end, gap_before)
        if self._gap_before and 0 < self._lead < AHEAD:
            # A key's oldest version that is left can be far ahead of the stream.
            source.lead = self._lead + AHEAD * (self.position < source.compacted_before)

    def _take_at(self, now: float) -> bool:
        taken = self._take()
        if taken and (position := max(reader.position for reader in self.readers)) > self._written_to:
            self.written_at, self._written_to = now, max(position, self.reader.end or 0)
        return taken

    def _take(self) -> bool:
        # Each failure costs time for all the events that were taken with it.
        self._backlog = take_before(self.reader, self.stop_at, 1 if self.retries else _TRIPS)
        return bool(self._backlog)
