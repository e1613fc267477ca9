"""The fakes behind ProcessorHarness: a log, a claim, a clock and an executor, with no I/O or threads."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Collection, Coroutine, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from operator import attrgetter
from typing import Any, ParamSpec, TypeVar

from eventproc.coordination.claim import Claim
from eventproc.coordination.messages import Offsets
from eventproc.coordination.positions import Change, Position, Replacement
from eventproc.coordination.records import TaskId, decode
from eventproc.core.processor.position_store import PositionStore
from eventproc.core.processor.settings import ProcessorSettings
from eventproc.core.worker.lease_guard import LeaseGuard, Runtime
from eventproc.logs.base import EARLIEST, LATEST, Log, Retention, SendCallback, TopicMetadata
from eventproc.logs.buffers import Chunk, PartitionReader, wait_for_event
from eventproc.logs.chain import ChainLink, dropped
from eventproc.logs.errors import out_of_range
from eventproc.logs.writer import CommittedPosition, LogWriter, Positions, TopicPartition, Writes
from eventproc.model.errors import RefusedError
from eventproc.model.event_serdes import ended
from eventproc.model.events import EventData, Origin, make_event

_P = ParamSpec("_P")
_T = TypeVar("_T")

#: Idleness is polled for, because a hook that starts to wait for a flush sends no signal.
_POLL = 0.01


@dataclass
class Refusal:
    matches: Callable[[EventData], object]
    times: float


class ListLog(Log):
    """A topic is created when it is first named, with as many partitions as those that are read."""

    def __init__(self, settings: ProcessorSettings, partitions: int, now_ms: Callable[[], int]) -> None:
        super().__init__(settings.connection, settings.max_buffered_bytes)
        self.events: dict[str, list[list[EventData]]] = {}
        #: What the processor has written, in order.
        self.sent: list[EventData] = []
        self.refusing: dict[str, Refusal] = {}
        self.committed_at: dict[TopicPartition, CommittedPosition] = {}
        self._partitions = partitions
        self.now_ms = now_ms
        self.buffers.changed = self._refill
        self._serdes = settings.serdes
        self._fetched = 0

    async def describe(self, topic: str) -> TopicMetadata:
        if topic not in self.events:
            await self.create_topic(topic, self._partitions)
        return TopicMetadata(len(self.events[topic]), None)

    async def topics(self) -> dict[str, int]:
        return {topic: len(partitions) for topic, partitions in self.events.items()}

    async def create_topic(
        self,
        topic: str,
        partitions: int,
        retention: Retention = "default",
        *,
        max_age: float | None = None,
        replication: int | None = None,
    ) -> None:
        self.events[topic] = [[] for _ in range(partitions)]

    def submit(
        self,
        topic: str,
        partition: int,
        events: Sequence[EventData],
        done: SendCallback,
        link: ChainLink | None = None,
    ) -> None:
        error = dropped() if link and link.dropped else self.refusal(topic, events)
        if error and link:
            link.fail()
        offsets = () if error else self.keep_sent(topic, partition, events)
        asyncio.get_running_loop().call_soon(done, offsets, error)

    def writer(self, transactional_id: str | None = None, group: str | None = None) -> LogWriter:
        return _ListWriter(self, transactional_id, group)

    async def positions(self, group: str, places: Collection[TopicPartition]) -> Positions:
        return {place: self.committed_at[place] for place in places if place in self.committed_at}

    def refusal(self, topic: str, events: Sequence[EventData]) -> RefusedError | None:
        if rule := self.refusing.get(topic):
            for event in filter(rule.matches, events if rule.times else ()):
                rule.times -= 1
                message = f"the harness refused to write an event to topic {topic!r}, as the test has asked"
                return RefusedError(message, topic=topic, event=event)
        return None

    def keep_sent(self, topic: str, partition: int, events: Sequence[EventData]) -> range:
        offsets = self.store(topic, partition, events)
        self.sent += self.events[topic][partition][offsets.start :]
        return offsets

    async def fetch_schemas(self) -> None:
        """Let a test on the event loop read the values of what was sent."""
        fresh, self._fetched = self.sent[self._fetched :], len(self.sent)
        for topic, events in groupby(fresh, attrgetter("topic")):
            if (serdes := self._serdes.for_output(topic)).uses_registry:
                for event in events:  # one by one, so that a dead letter does not hold up the rest
                    await serdes.readable([event], ended)

    def store(self, topic: str, partition: int, events: Sequence[EventData]) -> range:
        stored = self.events[topic][partition]
        origin = self._serdes.for_output(topic).bind(Origin(topic, str(partition)))
        for each in events:
            timestamp = self.now_ms() if each.timestamp is None else each.timestamp
            stored.append(make_event(each.body, each.key, len(stored), timestamp, each.raw_headers, origin))
        for reader in self.buffers.readers:
            if (reader.topic, reader.partition) == (topic, partition):
                self._fill(reader)
        return range(len(stored) - len(events), len(stored))

    def read(self, topic: str, partition: int, offset: int, wake: asyncio.Event) -> PartitionReader:
        self._fill(reader := self.buffers.open(topic, partition, offset, wake))
        return reader

    async def _offsets_at(self, topic: str, partitions: Collection[int], timestamp: int) -> dict[int, int]:
        def find(events: list[EventData]) -> int:
            if timestamp in (EARLIEST, LATEST):
                return 0 if timestamp == EARLIEST else len(events)
            return next((event.offset for event in events if event.timestamp >= timestamp), len(events))

        return {partition: find(self.events[topic][partition]) for partition in partitions}

    async def _fill_buffers(self) -> None:
        for reader in self.buffers.readers:
            self._fill(reader)

    def _refill(self) -> None:
        for reader in self.buffers.readers:
            if reader.end is not None and reader.behind and reader.room:  # it has been rewound
                self._fill(reader)

    def _fill(self, reader: PartitionReader) -> None:
        stored, offset = self.events[reader.topic][reader.partition], reader.fetch_offset
        if offset > len(stored):
            reader.fail(out_of_range(reader.topic, reader.partition, offset, 0, len(stored)))
        elif offset < len(stored):
            fresh = (
                make_event(each.body, each.key, each.offset, each.timestamp, each.raw_headers, reader.origin)
                for each in stored[offset:]
            )
            reader.put(
                Chunk(lambda n: list(islice(fresh, n)), len(stored), 0, 0, timestamp=stored[offset].timestamp)
            )
        reader.note_end(len(stored))

    async def _disconnect(self) -> None:
        """There is nothing to close."""


class _ListWriter(LogWriter):
    def __init__(self, log: ListLog, transactional_id: str | None, group: str | None) -> None:
        super().__init__(transactional_id, group)
        self._log = log

    async def _start(self) -> None:
        """A harness runs one owner at a time, so there is nobody to fence."""

    async def _write(self, writes: Writes, positions: Positions) -> dict[TopicPartition, int]:
        parts = [(topic, n, events) for topic, placed in writes.items() for n, events in placed.items()]
        for topic, _, events in parts:
            if error := self._log.refusal(topic, events):
                raise error
        self._log.committed_at.update(positions)
        return {(topic, n): self._log.keep_sent(topic, n, events).stop for topic, n, events in parts}


class InstantClaim(Claim):
    def store(self, offsets: Offsets) -> None:
        if not self.ended and not self.covers(offsets):
            self.settle(offsets)

    def flush(self, offsets: Offsets) -> Future[None]:
        self.store(offsets)
        return super().flush(offsets)

    def close(self, offsets: Offsets, reached: Offsets | None) -> None:
        self.store(offsets)

    def lose(self) -> None:
        self.settle(self.stored, ended=True)


class MemoryPosition(PositionStore):
    """Leaves the connection alone. A write commits once its hook returns, or the next one builds on it."""

    def __init__(self, committed: dict[TaskId, bytes], group: str, claim: Claim) -> None:
        super().__init__(claim, group)
        self._committed = committed
        self._pending: bytes | None = None

    async def take_over(self, guard: LeaseGuard) -> Position | None:
        data = await self.read()
        position = self._succeed(None if data is None else decode(Position, self.key, data))
        self._committed[self._claim.id], self._pending = self.first, None
        return position

    async def read(self) -> bytes | None:
        return self._committed.get(self._claim.id)

    async def replace_in(self, connection: object, change: Change) -> bool:
        return self.replace_in_blocking(connection, change)

    def replace_in_blocking(self, connection: object, change: Change) -> bool:
        if isinstance(change, Replacement):
            self.returned(change.expected)
            self._pending = change.data
        return isinstance(change, Replacement)

    def returned(self, data: bytes) -> None:
        if data == self._pending:
            self._committed[self._claim.id] = data


class CallingThread(Executor):
    """Runs a loop on the caller's thread, and stops it for each plain hook, as ORMs demand."""

    def __init__(self) -> None:
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self.loop = self._runner.get_loop()
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._in_job = False

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        future: Future[_T] = Future()
        self._jobs.append((future, partial(fn, *args, **kwargs)))
        self.loop.stop()
        return future

    def run(self, work: Coroutine[None, None, _T]) -> _T:
        task = self.loop.create_task(work)
        task.add_done_callback(lambda _: self.loop.stop())
        while not task.done():
            self.loop.run_forever()
            while self._jobs and not self._in_job:
                self._do(*self._jobs.popleft())
        self.loop.stop()
        self.loop.run_forever()  # consumes any pending stop, which would cut a later run short
        return task.result()

    def close(self) -> None:
        self._runner.close()

    def _do(self, future: Future[Any], job: Callable[[], Any]) -> None:
        if future.set_running_or_notify_cancel():
            self._in_job = True
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)
            self._in_job = False


class ManualRuntime(Runtime):
    def __init__(self, now: Callable[[], float], thread: CallingThread | None) -> None:
        super().__init__(asyncio.get_running_loop())
        self.now = now
        self._thread = thread
        self.shares_thread = thread is not None
        self._tasks: set[asyncio.Task[None]] = set()
        self._waits: dict[asyncio.Event, float] = {}
        self._changed = asyncio.Event()

    async def wait(self, event: asyncio.Event, timeout: float | None) -> None:
        self._waits[event] = math.inf if timeout is None else self.now() + timeout
        self.wake_due()
        self._changed.set()
        try:
            await event.wait()
        finally:
            del self._waits[event]
        event.clear()

    def spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        self._tasks.add(task := super().spawn(work))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: self._changed.set())
        return task

    def block_on(self, work: Coroutine[None, None, Any]) -> Any:
        return self._thread.run(work) if self._thread else super().block_on(work)

    @property
    def next_due(self) -> float:
        return min(self._waits.values(), default=math.inf)

    def wake_due(self) -> None:
        for event, due in self._waits.items():
            if due <= self.now():
                event.set()

    async def run_until_idle(self, others_waiting: Callable[[], int]) -> None:
        """Return once nothing can happen until there are more events, or time passes."""
        while sum(not event.is_set() for event in self._waits) + others_waiting() < len(self._tasks):
            await wait_for_event(self._changed, _POLL)

    async def cancel(self) -> None:
        if tasks := list(self._tasks):
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
