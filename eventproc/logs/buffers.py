"""The events of many partitions, within one byte budget.

Half of the budget is for prefetching, and half for the events that have been taken and are being handled.
Each reader gets an equal share of either half. A log fills a reader only while it has room and the
whole is under its half, so the total stays within the budget plus one batch.

Among many readers a share is so small that the cost of each turn outweighs that of its events. So while
handlers keep the first half nearly empty, a reader is filled beyond its share. And a little of the second
half is kept for loans: a handler that never waits returns its loan before the next one runs.

A single batch can exceed a share. When such batches keep other readers from fetching, they are compressed.
If that is not enough, a slow reader's excess is dropped, to be fetched again later. So a slow or stuck
partition never starves the others.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import NamedTuple

from eventproc.model.events import EventData, Origin
from eventproc.model.timing import clock

#: The memory that the Python objects of one chunk, one event and one header take, in bytes.
CHUNK_OVERHEAD, _EVENT_OVERHEAD, HEADER_OVERHEAD = 700, 150, 100
#: While others wait, a reader that is over its share is compressed this many seconds after its last fetch.
_COMPRESS_AFTER = 0.5
#: Its excess is dropped `_DROP_AFTER` seconds after that fetch, or once nothing is taken for `_STUCK_AFTER`.
_DROP_AFTER, _STUCK_AFTER = 5.0, 1.0
#: Compressing blocks the event loop, so after this long the other readers wait for the next pass.
_MAX_COMPRESS_TIME = 0.05
#: One part in this many of the half for taken events is for loans.
_LOAN_PARTS = 32
#: A fill beyond the share is at most this many bytes, and so small that every reader could have one within
#: `_ROUND` seconds. The rate that this takes is measured over `_RATE_WINDOW` seconds.
_MAX_FILL, _ROUND, _RATE_WINDOW = 256 << 10, 2.0, 0.1
#: The limits of `events_per_trip`, and the event size that it assumes.
_MIN_TRIP, _MAX_TRIP, _EVENT_BYTES = 500, 4000, 500


class Chunk(NamedTuple):
    #: Returns the next n events, and fewer than n once it is used up.
    take: Callable[[int], list[EventData]]
    #: The offset to fetch next. Offsets have gaps, so this can lie well past the last event.
    next_offset: int
    size: int
    #: The average size of its events.
    event_bytes: int
    leader_epoch: int | None = None
    #: Given this chunk, returns smaller ones with the events that are left.
    compress: "Callable[[Chunk], list[Chunk]] | None" = None
    #: That of one of its events, as far as the log knows it without decoding. -1 if there is none.
    timestamp: int = -1
    #: For a chunk that can span a long time: the same for the events from an offset on.
    timestamp_at: Callable[[int], int] | None = None


class PartitionReader:
    """The buffer and position of one partition. Fetching pauses while nobody takes from it."""

    def __init__(self, buffers: "Buffers", topic: str, partition: int, offset: int, wake: asyncio.Event):
        self.origin = Origin(topic, str(partition))
        self.topic = topic
        self.partition = partition
        #: Every event before this offset has been taken.
        self.position = offset
        #: The end of the committed events, as of the last fetch.
        self.end: int | None = None
        #: A transient error. The log keeps retrying, and clears it on success.
        self.transient_error: Exception | None = None
        #: A permanent error. What is buffered can still be taken.
        self.failure: Exception | None = None
        #: Which topic of this name the offsets belong to. Given None, the log fills it in.
        self.identity: str | None = None
        #: Whether anyone has read an event's timestamp or headers.
        self.wants_details = False
        #: The latest offset before which it has found that compaction has removed events.
        self.gap_before = 0
        self.fetch_offset = offset
        #: The `timestamp` of the last chunk that was used up.
        self.last_timestamp = -1
        #: The bytes of its chunks.
        self.held = 0
        #: Bytes held for each byte fetched, so that a log asks for no more than will fit.
        self.inflation = 1.0
        #: The bytes fetched for its latest batch, so that a log can ask for whole ones.
        self.batch_bytes = 0
        self.filled_at = self.taken_at = clock()
        self.buffers = buffers
        self._wake = wake
        self._end_seen_at = -math.inf
        self._chunks: deque[Chunk] = deque()
        #: The estimated bytes of the events that its caller is handling, and how many of those are a loan.
        self._taken_bytes = self._borrowed = 0
        self._suspended = False
        #: Each change of leader epoch, with its first offset. Replaced whole, since other threads read it.
        self._epochs: list[tuple[int, int | None]] = []

    def expect(self, identity: str | None, leader_epoch: int | None) -> None:
        """Make the reader fail unless this is still the topic's identity, and the last event's epoch."""
        self.identity = identity
        self._epochs = [(-1, leader_epoch)]

    @property
    def known_at(self) -> float:
        """The latest time at which `end` was known to be the end of the log."""
        if self in self.buffers.active:
            return self._end_seen_at
        return max(self._end_seen_at, self.buffers.unchanged_at)

    @property
    def next_timestamp(self) -> int:
        """About the timestamp of the next event that is buffered, or -1. Any thread may read it."""
        position = self.position
        left = (
            chunk.timestamp_at(position) if chunk.timestamp_at else chunk.timestamp
            for chunk in self._chunks.copy()
            if chunk.next_offset > position
        )
        return next((timestamp for timestamp in left if timestamp >= 0), -1)

    def epoch_before(self, offset: int) -> int | None:
        for first, epoch in reversed(self._epochs):
            if first < offset:
                return epoch
        return None

    def resume_from(self, offset: int) -> None:
        """Resume after a failure, at or past the position."""
        if offset > self.position:
            self._note_epoch(self.position, None)
        self.position, self.failure, self.transient_error = offset, None, None
        self.drop(keep=0)

    def rewind(self, offset: int) -> None:
        """Give back the events from `offset` on. Nothing is held or fetched until the next `take`."""
        self.position = offset
        self.drop(keep=0)

    @property
    def batch_full(self) -> bool:
        """Whether the events that were taken last fill this reader's share, and what it can borrow."""
        return self._taken_bytes >= self._allowance

    @property
    def _allowance(self) -> int:
        return self.buffers.taken_share + self._borrowed + self.buffers.lendable

    def events_in(self, size: int) -> int:
        """About how many of the next events take this many bytes. At least one."""
        return size // (_EVENT_OVERHEAD + (self._chunks[0].event_bytes if self._chunks else 0)) + 1

    def handled(self) -> None:
        """The caller is done with the events that it has taken."""
        self.buffers.lendable += self._borrowed
        self._taken_bytes = self._borrowed = 0

    def take(self, limit: int, *, same_batch: bool = False) -> list[EventData]:
        """Return up to `limit` events without waiting, and no more than make the batch full.

        The caller is done with those of earlier calls, unless it is adding to the `same_batch`.
        """
        if not same_batch:
            self.handled()
        self.taken_at = clock()
        if self._suspended and self in self.buffers.readers:
            self._suspended = False
            self.buffers.changed()
        events: list[EventData] = []
        if not self._chunks:
            return events
        consumed, allowance = 0, self._allowance
        while self._chunks and len(events) < limit:
            if (space := allowance - self._taken_bytes) <= 0:
                self._wake.set()  # there is more, though the caller gets fewer than it asked for
                break
            chunk = self._chunks[0]
            each = chunk.event_bytes + _EVENT_OVERHEAD
            wanted = min(limit - len(events), space // each + 1)
            try:
                taken = chunk.take(wanted)
            except Exception as error:
                self._chunks.clear()
                consumed = self.held
                self.fail(error)
                break
            events += taken
            self._taken_bytes += len(taken) * each
            if len(taken) == wanted:
                self.position = taken[-1].offset + 1
            else:
                consumed += self._chunks.popleft().size
                self.position = chunk.next_offset
                if chunk.timestamp >= 0:
                    self.last_timestamp = chunk.timestamp
        if (loan := min(self._taken_bytes, allowance) - self.buffers.taken_share - self._borrowed) > 0:
            self._borrowed += loan
            self.buffers.lendable -= loan
        self.buffers.consumed += consumed
        self._release(consumed)
        return events

    def close(self) -> None:
        self.handled()
        self.buffers.remove(self)
        self.drop(keep=0)

    # The rest is for logs.

    @property
    def room(self) -> int:
        """How many more bytes to put in. One batch may go over."""
        if self._suspended or self.failure:
            return 0
        room, free = self.buffers.fill_to - self.held, self.buffers.free
        room = room if room < free else free  # min() and max() would cost more than all the rest
        return room if room > 0 else 0

    @property
    def wants_fetch(self) -> bool:
        """Whether the buffer is empty enough for a fetch to be worth its cost."""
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

    def note_gap(self, before: int) -> None:
        self.gap_before = max(self.gap_before, before)

    def note_end(self, end: int | None, at: float = -math.inf) -> None:
        """Record the end offset from a successful fetch, if known. `at` is no later than the reply."""
        self._end_seen_at = at
        if self.end is None or self.transient_error:  # a join may be waiting to learn the end offset
            self._wake.set()
        self.end = end
        self.transient_error = None

    def report_transient(self, error: Exception) -> None:
        if self.transient_error is None:
            self.transient_error = error
            self._wake.set()

    def fail(self, error: Exception) -> None:
        self.failure = error
        self._wake.set()

    def compress(self) -> None:
        if any(chunk.compress for chunk in self._chunks):
            self._chunks = deque(
                piece
                for chunk in self._chunks
                for piece in (chunk.compress(chunk._replace(compress=None)) if chunk.compress else [chunk])
            )
            self._release(self.held - sum(chunk.size for chunk in self._chunks))

    def drop(self, keep: int) -> None:
        """Drop all but the first `keep` bytes of chunks, and fetch nothing until the next `take`."""
        self.buffers.activate(self)
        left = self.held
        while self._chunks and (left > keep or not keep):
            left -= self._chunks.pop().size
        self.fetch_offset = self._chunks[-1].next_offset if self._chunks else self.position
        self._suspended = True
        self._release(self.held - left)
        self._wake.set()

    def _note_epoch(self, first: int, epoch: int | None) -> None:
        self._epochs = [*(change for change in self._epochs if change[0] < first), (first, epoch)]

    def _release(self, size: int) -> None:
        if size:
            self.held -= size
            self.buffers.free += size
            if self.buffers.free <= size or self.wants_fetch:
                self.buffers.changed()


class Buffers:
    def __init__(self, budget: int) -> None:
        self.budget = budget
        #: The half that is for prefetching.
        self.limit = budget // 2
        self.free = self.share = self.limit
        #: How far a log fills each reader. It is the share, or more.
        self.fill_to = self.share
        #: The bytes that readers have used up since `_measured_at`, and the bytes per second before that.
        self.consumed, self._measured_at, self._rate = 0, clock(), 0.0
        #: Of the other half: what is left to lend, and what each reader may take without a loan.
        self.lendable = self.limit // _LOAN_PARTS
        self.taken_share = self.limit - self.lendable
        #: Bytes of batches that events keep alive, outside the budget.
        self.pinned = 0
        #: When the idle readers' partitions were last seen unchanged.
        self.unchanged_at = -math.inf
        self.readers: set[PartitionReader] = set()
        #: All but the idle readers, which have fetched to the end and cost nothing until there is more.
        #: Only the embedded log can tell when that is, so on Kafka every reader is active.
        self.active: set[PartitionReader] = set()
        self._idle: dict[tuple[str, int], set[PartitionReader]] = {}
        #: Set when a reader may want a fetch.
        self.fetch_wanted = asyncio.Event()
        self.changed: Callable[[], None] = self.fetch_wanted.set

    @property
    def events_per_trip(self) -> int:
        """How many events to take at once if each take is handed to another thread."""
        return max(_MIN_TRIP, min(_MAX_TRIP, self.share // _EVENT_BYTES))

    def open(self, topic: str, partition: int, offset: int, wake: asyncio.Event) -> PartitionReader:
        reader = PartitionReader(self, topic, partition, offset, wake)
        self.readers.add(reader)
        self.active.add(reader)
        self._rebalance_shares()
        return reader

    def remove(self, reader: PartitionReader) -> None:
        self.activate(reader)
        self.readers.discard(reader)
        self.active.discard(reader)
        self._rebalance_shares()

    def set_idle(self, reader: PartitionReader) -> None:
        if reader in self.active:
            self.active.remove(reader)
            self._idle.setdefault((reader.topic, reader.partition), set()).add(reader)

    def activate(self, reader: PartitionReader) -> None:
        if reader in (idle := self._idle.get(place := (reader.topic, reader.partition), set())):
            reader._end_seen_at = reader.known_at  # noqa: SLF001
            self.active.add(reader)
            idle.remove(reader)
            if not idle:
                del self._idle[place]

    def activate_partitions(self, places: Iterable[tuple[str, int]] | None) -> None:
        """Activate the readers of these partitions, or with None all readers."""
        for place in list(self._idle) if places is None else places:
            for reader in list(self._idle.get(place, ())):
                self.activate(reader)

    def _rebalance_shares(self) -> None:
        self.share = self.fill_to = max(1, self.limit // max(1, len(self.readers)))
        self.taken_share = self.share - self.share // _LOAN_PARTS
        self.changed()

    def readers_to_fetch(self) -> list[PartitionReader]:
        """The readers to fetch for, those that have waited longest first."""
        if self.free <= 0 and any(reader.held == 0 for reader in self.readers):
            self._make_room()
        self._size_fills()
        return sorted([reader for reader in self.active if reader.wants_fetch], key=attrgetter("filled_at"))

    def _size_fills(self) -> None:
        if (elapsed := clock() - self._measured_at) >= _RATE_WINDOW:
            self._rate, self.consumed = self.consumed / elapsed, 0
            self._measured_at += elapsed
        self.fill_to = self.share
        if self.readers and self.free >= self.limit * 3 // 4:
            in_a_round = int(self._rate * _ROUND / len(self.readers))
            self.fill_to = max(self.share, min(in_a_round, _MAX_FILL, self.limit // 8))

    def _make_room(self) -> None:
        now = clock()
        for reader in self.readers:
            if reader.held > self.share and now > reader.filled_at + _COMPRESS_AFTER:
                reader.compress()
                slow = now > reader.taken_at + _STUCK_AFTER or now > reader.filled_at + _DROP_AFTER
                if reader.held > self.share and slow:
                    reader.drop(keep=self.share)
                if clock() > now + _MAX_COMPRESS_TIME:
                    return

    async def wait_for_demand(self, timeout: float) -> None:
        await wait_for_event(
            self.fetch_wanted, min(timeout, _COMPRESS_AFTER / 4) if self.free <= 0 else timeout
        )


async def wait_for_event(event: asyncio.Event, timeout: float | None) -> None:
    """Wait until `event` is set or the time is up, and clear it. Callers then look at what has changed."""
    timer = None if timeout is None else asyncio.get_running_loop().call_later(timeout, event.set)
    try:
        await event.wait()
    finally:
        if timer:
            timer.cancel()
    event.clear()
