"""Prefetched events of many partitions, within one byte budget.

Each reader gets an equal share. A log fills a reader only while it is under its share and the whole is under
the budget, so the total stays within the budget plus one batch. A single batch can exceed a share. When such
batches use up the budget, those of readers that have stopped taking are dropped, to be fetched again later:
a stuck partition never starves the others.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from eventproc.model.events import EventData, Origin
from eventproc.model.timing import clock

#: How long a reader may sit on more than its share while others wait.
EVICT_AFTER = 1.0
#: The fewest and most events for one trip to a thread, and the bytes that an event is taken to need.
_SMALLEST_TRIP, _LARGEST_TRIP, _EVENT_BYTES = 500, 4000, 1000


class Chunk(NamedTuple):
    #: Returns the next n events, and fewer than n once it is used up.
    take: Callable[[int], list[EventData]]
    #: Where the log goes on. Offsets have gaps, so this can lie well past the last event.
    next_offset: int
    size: int
    leader_epoch: int | None = None


class PartitionReader:
    """One partition's place in the log. Not taking from it pauses it."""

    def __init__(self, buffers: "Buffers", topic: str, partition: int, offset: int, wake: asyncio.Event):
        self.origin = Origin(topic, str(partition))
        self.topic = topic
        self.partition = partition
        #: Every event before this offset has been taken.
        self.position = offset
        #: The end of the committed events, as last heard.
        self.end: int | None = None
        #: Why reading is held up for now. The log keeps trying, and clears this.
        self.trouble: Exception | None = None
        #: Why reading has ended for good. What is buffered can still be taken.
        self.failure: Exception | None = None
        #: Which topic of this name the offsets belong to. Given None, the log fills it in.
        self.identity: str | None = None
        #: Whether anyone has read an event's timestamp or headers.
        self.wants_details = False
        self.fetch_offset = offset
        self.held = 0
        #: Bytes held for each byte fetched, so that a log asks for no more than will fit.
        self.inflation = 1.0
        self.filled_at = self.taken_at = clock()
        self.buffers = buffers
        self._wake = wake
        self._heard_at = -math.inf
        self._chunks: deque[Chunk] = deque()
        self._lent = 0
        self._suspended = False
        #: Each change of leader epoch, with its first offset. Replaced whole, since other threads read it.
        self._epochs: list[tuple[int, int | None]] = []

    def expect(self, identity: str | None, leader_epoch: int | None) -> None:
        """Fail, and not read on, unless this is the log in which the event before the first was read."""
        self.identity = identity
        self._epochs = [(-1, leader_epoch)]

    @property
    def known_at(self) -> float:
        """A time at which the log still ended at `end`."""
        return max(self._heard_at, self.buffers.unchanged_at)

    def epoch_before(self, offset: int) -> int | None:
        for first, epoch in reversed(self._epochs):
            if first < offset:
                return epoch
        return None

    def go_on_from(self, offset: int) -> None:
        """Resume after a failure, at or past the position."""
        if offset > self.position:
            self._note_epoch(self.position, None)
        self.position, self.failure, self.trouble = offset, None, None
        self.evict()

    def take(self, limit: int) -> list[EventData]:
        """Return up to `limit` events without waiting."""
        # The events of the last call counted against the budget until now.
        self._release(self._lent)
        self.taken_at = clock()
        if self._suspended and self in self.buffers.readers:
            self._suspended = False
            self.buffers.changed()
        events: list[EventData] = []
        while self._chunks and len(events) < limit:
            chunk = self._chunks[0]
            try:
                events += chunk.take(limit - len(events))
            except Exception as error:
                self._chunks.clear()
                self.fail(error)
                break
            if len(events) == limit:
                self.position = events[-1].offset + 1
            else:
                self._chunks.popleft()
                self._lent += chunk.size
                self.position = chunk.next_offset
        if not events:
            self._release(self._lent)
        return events

    def close(self) -> None:
        self.buffers.remove(self)
        self.evict()

    # The rest is for logs.

    @property
    def room(self) -> int:
        """How many more bytes to put in. One batch may go over."""
        if self._suspended or self.failure:
            return 0
        return max(0, min(self.buffers.share - self.held, self.buffers.free))

    @property
    def hungry(self) -> bool:
        """Whether a fetch is worth its cost."""
        return (
            self.held <= self.buffers.share // 2
            and self.buffers.free > 0
            and not (self._suspended or self.failure)
        )

    @property
    def behind(self) -> bool:
        return self.end is None or self.fetch_offset < self.end

    def put(self, chunk: Chunk) -> None:
        if chunk.leader_epoch != self.epoch_before(chunk.next_offset):
            self._note_epoch(self.fetch_offset, chunk.leader_epoch)
        self._chunks.append(chunk)
        self.fetch_offset = chunk.next_offset
        self.held += chunk.size
        self.buffers.free -= chunk.size
        self.filled_at = clock()
        self._wake.set()

    def heard(self, end: int | None, at: float = -math.inf) -> None:
        """The log answered, and ended at `end` if that is known. `at` is no later than its answer."""
        self._heard_at = at
        if self.end is None or self.trouble:  # a join may be waiting to hear that nothing is to come
            self._wake.set()
        self.end = end
        self.trouble = None

    def hold_up(self, error: Exception) -> None:
        if self.trouble is None:
            self.trouble = error
            self._wake.set()

    def fail(self, error: Exception) -> None:
        self.failure = error
        self._wake.set()

    def evict(self) -> None:
        """Drop what is buffered, and fetch nothing until the next `take`."""
        self._chunks.clear()
        self.fetch_offset = self.position
        self._suspended = True
        self._release(self.held)
        self._wake.set()

    def _note_epoch(self, first: int, epoch: int | None) -> None:
        self._epochs = [*(change for change in self._epochs if change[0] < first), (first, epoch)]

    def _release(self, size: int) -> None:
        if size:
            self._lent = 0
            self.held -= size
            self.buffers.free += size
            if self.buffers.free <= size or self.hungry:
                self.buffers.changed()


class Buffers:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.free = self.share = limit
        #: Bytes of batches that events keep alive, outside the budget.
        self.pinned = 0
        #: When the log last had no news for any reader, if it can tell so without asking for each.
        self.unchanged_at = -math.inf
        self.readers: set[PartitionReader] = set()
        #: Set when a reader may have become hungry.
        self.demand = asyncio.Event()
        self.changed: Callable[[], None] = self.demand.set

    @property
    def events_per_trip(self) -> int:
        """How many to take at once where each take costs a trip to another thread."""
        return max(_SMALLEST_TRIP, min(_LARGEST_TRIP, self.share // _EVENT_BYTES))

    def open(self, topic: str, partition: int, offset: int, wake: asyncio.Event) -> PartitionReader:
        reader = PartitionReader(self, topic, partition, offset, wake)
        self.readers.add(reader)
        self._share_out()
        return reader

    def remove(self, reader: PartitionReader) -> None:
        self.readers.discard(reader)
        self._share_out()

    def _share_out(self) -> None:
        self.share = max(1, self.limit // max(1, len(self.readers)))
        self.changed()

    def hungry(self) -> list[PartitionReader]:
        """The readers to fetch for, those that have waited longest first."""
        if self.free <= 0 and any(reader.held == 0 for reader in self.readers):
            stale = clock() - EVICT_AFTER
            for reader in self.readers:
                if reader.held > self.share and reader.taken_at < stale:
                    reader.evict()
        return sorted([reader for reader in self.readers if reader.hungry], key=attrgetter("filled_at"))

    async def wait_for_demand(self, timeout: float = EVICT_AFTER) -> None:
        await wait_for_event(self.demand, timeout)


async def wait_for_event(event: asyncio.Event, timeout: float | None) -> None:
    """Wait until `event` is set or the time is up, and clear it. Callers then look at what has changed."""
    timer = None if timeout is None else asyncio.get_running_loop().call_later(timeout, event.set)
    try:
        await event.wait()
    finally:
        if timer:
            timer.cancel()
    event.clear()
