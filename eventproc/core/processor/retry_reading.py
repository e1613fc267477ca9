"""How deferring changes what a partition takes from its reader."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import closing

from eventproc.coordination.claim import Claim
from eventproc.core.processor.marks import Marks
from eventproc.core.processor.run_context import ProcessorRunContext
from eventproc.core.worker.deferred import Deferral, deferral_of
from eventproc.core.worker.lease_guard import LeaseGuard
from eventproc.logs.base import Log
from eventproc.logs.buffers import PartitionReader
from eventproc.model.errors import ConfigurationError, TopicNotFoundError
from eventproc.model.events import EventData
from eventproc.model.positions import EventPosition

#: The least time between the ends of two waits, since each is followed by a fetch.
_MIN_WAIT = 0.1
#: The steps by which a search goes back through a retry partition, until it has found all that it needs.
_LOOK_BACK = 100, 1_900, 48_000


class RetryReading:
    """For a partition that defers events, or is one of a retry topic. It lasts as long as the claim."""

    def __init__(self, run: ProcessorRunContext, claim: Claim, guard: LeaseGuard) -> None:
        #: Until when the next event waits. Any thread may read it.
        self.until = -math.inf
        self._run = run
        self._claim = claim
        self._guard = guard
        #: The offsets and timestamps of the records that a former owner deferred after its last checkpoint.
        self._deferred: set[tuple[int, int]] | None = None
        #: Every copy before this offset was in the log at this time.
        self._seen = 0, 0.0
        self._woke_at = -math.inf
        self._unreadable: ConfigurationError | None = None

    @property
    def waiting(self) -> bool:
        return self._guard.now() < self.until

    def take(self, reader: PartitionReader, limit: int, *, same_batch: bool = False) -> list[EventData]:
        """Like `reader.take`, without the events that are not due or have been deferred."""
        if self._unreadable and not same_batch:
            raise self._unreadable
        if self.waiting or self._unreadable:
            if not same_batch:
                reader.handled()
            return []
        events = reader.take(limit, same_batch=same_batch)
        retry = self._run.retry
        if retry and (due := self._count_due(reader, events, retry.delay_ms)) < len(events):
            reader.rewind(events[due].offset)
            del events[due:]
        if self._deferred and events:
            taken = len(events)
            events = [event for event in events if (event.offset, event.timestamp) not in self._deferred]
            if len(events) < taken:
                self._guard.wake.set()  # there may be more, though the caller gets fewer than it asked for
        return events

    def time_left(self) -> float:
        """How long the caller may sleep. It must `take` afterwards."""
        return self.until - self._guard.now() if self.until > -math.inf else math.inf

    async def await_first(self, reader: PartitionReader, marks: Marks) -> None:
        """Return once the partition needs an instance. Most never do, and each may hold a connection."""
        while not reader.failure:
            await self._guard.sleep()
            if events := self.take(reader, 1):
                reader.rewind(events[0].offset)
                return
            marks.skip_to(reader.position)
            await self._guard.wait(self.time_left())

    async def find_deferred(self, start: int) -> None:
        """After a crash between a copy and the checkpoint, the event would be handled in two places."""
        run, (topic, _) = self._run, self._claim.id
        unknown = self._deferred is None or run.counters[self._claim.task].last_deferred >= start
        if unknown and not run.settings.exactly_once:
            found: set[tuple[int, int]] = set()
            for name, retry in list(run.retry_topics.items()):
                if retry.source == (run.retry.source if run.retry else topic):
                    found |= await with_copies(run.log, self._claim, self._guard, name, start)
            self._deferred = found

    def _count_due(self, reader: PartitionReader, copies: list[EventData], delay_ms: int) -> int:
        now, wall = self._guard.now(), self._run.now_ms()
        self.until = -math.inf
        for index, copy in enumerate(copies):
            try:
                due = deferral_of(copy).due
            except ConfigurationError as error:
                self._unreadable = error
                return index
            if due <= wall:
                continue
            # Its writer's clock may be ahead, so the delay also counts from when this worker knew of it.
            if copy.offset >= self._seen[0]:
                self._seen = max(reader.end or 0, copies[-1].offset + 1), now
            if (until := min(now + (due - wall) / 1000, self._seen[1] + delay_ms / 1000)) > now:
                self.until = self._woke_at = max(until, self._woke_at + _MIN_WAIT)
                return index
        return len(copies)


async def with_copies(
    log: Log, claim: Claim, guard: LeaseGuard, topic: str, start: int
) -> set[tuple[int, int]]:
    """The offset and timestamp of each of the claim's records from `start` on that has a copy in `topic`."""
    number, source = claim.task, (claim.id.topic, claim.generation)
    try:
        if number >= (await log.describe(topic)).partition_count:
            return set()
        end = (await log.resolve(topic, [number], EventPosition.latest()))[number]
    except TopicNotFoundError:
        return set()
    found: set[tuple[int, int]] = set()
    wake = asyncio.Event()
    for size in _LOOK_BACK:
        first = max(end - size, (await log.resolve(topic, [number], EventPosition.earliest()))[number])
        if first >= end:
            break
        with closing(log.read(topic, number, first, wake)) as reader:
            while reader.position < end:
                guard.check()
                if copies := reader.take(500):
                    found.update(each.record for each in _readable(copies) if each.source == source)
                elif error := reader.failure or reader.transient_error:
                    raise error
                elif reader.position < end:
                    await guard.wait_for(wake)
        if any(offset < start for offset, _ in found):
            break
        end = first
    return {record for record in found if record[0] >= start}


def _readable(copies: list[EventData]) -> Iterator[Deferral]:
    for copy in copies:
        try:
            yield deferral_of(copy)
        except ConfigurationError:  # the retry partition's owner reports it
            continue
