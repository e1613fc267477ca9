"""The `local://` and `memory://` logs. Both are SQLite, so tests on memory run the code of the real thing."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TypeVar
from weakref import WeakKeyDictionary

from eventproc.logs.base import (
    COMPACTED,
    TABLE_HISTORY,
    Descriptions,
    Log,
    Part,
    Places,
    Retention,
    SendCallback,
    Sieve,
    TopicMetadata,
    check_identity,
)
from eventproc.logs.buffers import PartitionReader
from eventproc.logs.chain import ChainLink
from eventproc.logs.embedded.changes import Snapshot
from eventproc.logs.embedded.compaction import Compactor
from eventproc.logs.embedded.database import Database, FetchResult, SendResult, Submission, TxnCommit
from eventproc.logs.embedded.packing import BatchRow, decode_row
from eventproc.logs.embedded.retention import Cleaner
from eventproc.logs.embedded.send_queue import SendQueue
from eventproc.logs.errors import no_such_partition, out_of_range, topic_not_found
from eventproc.logs.writer import LogWriter, Positions, TopicPartition, Writes
from eventproc.model.connection import ConnectionSettings
from eventproc.model.errors import EventProcError
from eventproc.model.events import EventData
from eventproc.model.threads import DaemonThreads
from eventproc.model.timing import clock, seconds

_T = TypeVar("_T")

# SQLite cannot announce another process's write, so a quiet log is polled, ever more slowly.
_MIN_POLL = 0.002
_MAX_POLL = 0.05
#: The most to read at once for one partition, and for all.
_READ_BYTES, _FETCH_BYTES = 1 << 20, 4 << 20

_memory_logs: dict[str, Database] = {}


class EmbeddedLog(Log):
    def __init__(self, settings: ConnectionSettings, max_buffered_bytes: int) -> None:
        super().__init__(settings, max_buffered_bytes)
        name = self._name = f"{settings.scheme}://{settings.namespace}"
        if settings.scheme == "memory":
            shared = _memory_logs.setdefault(name, Database(name, None, settings.retries.timeout))
            self._reads = self._writes = shared
        else:
            # Two connections on two threads, so that a write waiting for its lock holds up no read.
            self._reads = Database(name, settings.namespace, settings.retries.timeout)
            self._writes = Database(name, settings.namespace, settings.retries.timeout)
        self._read_thread = DaemonThreads("eventproc-log-read", inline_at_exit=True)
        self._write_thread = DaemonThreads("eventproc-log-write", inline_at_exit=True)
        self._compactor = Compactor(self._writes)
        self._cleaner = Cleaner(name, self._reads, self._read, self._writes, self._write)
        self._sends = SendQueue(self._store_each, settings.linger, settings.retries.timeout)
        self._closing: asyncio.Task[None] | None = None
        self._snapshot: Snapshot | None = None
        self._sieves = WeakKeyDictionary[PartitionReader, Sieve]()

    async def describe(self, topic: str) -> TopicMetadata:
        return await self._read(self._reads.describe, topic)

    async def describe_each(self, topics: Collection[str]) -> Descriptions:
        found = await self.describe_matching(frozenset(topics).__contains__)
        return {topic: found.get(topic) or topic_not_found(topic, self._name) for topic in topics}

    async def describe_matching(self, matches: Callable[[str], bool]) -> Descriptions:
        return await self._read(self._reads.describe_matching, matches)

    async def topics(self) -> dict[str, int]:
        return await self._read(self._reads.topics)

    async def ensure_exists(self) -> None:
        await self._write(self._writes.ensure_exists)

    async def create_topic(
        self,
        topic: str,
        partitions: int,
        retention: Retention = "default",
        *,
        max_age: float | None = None,
        replication: int | None = None,
    ) -> None:
        """There is one copy of the log, whatever the `replication`."""
        policy = retention in COMPACTED, _age_limit(max_age), TABLE_HISTORY * (retention == "table")
        await self._write(self._writes.create_topic, topic, partitions, *policy)

    async def add_partitions(self, topic: str, total: int) -> None:
        await self._write(self._writes.add_partitions, topic, total)

    async def set_max_age(self, topic: str, max_age: float | None) -> None:
        await self._write(self._writes.set_max_age, topic, _age_limit(max_age))
        await self._cleaner.clean(spare=0)

    async def max_age(self, topic: str) -> float:
        return (await self._read(self._reads.cleanup_policy, topic))[1]

    async def retains(self, topic: str, retention: Retention) -> bool:
        compacted, max_age = await self._read(self._reads.cleanup_policy, topic)
        if retention == "default":
            return True
        return max_age == math.inf and (retention in COMPACTED or not compacted)

    async def delete_topic(self, topic: str) -> None:
        if await self._write(self._writes.delete_topic, topic):
            self.buffers.changed()
            await self._cleaner.clean(topic_deleted=True)

    async def trim(self, topic: str, offsets: Mapping[int, int]) -> None:
        await self._write(self._writes.trim, topic, offsets)

    async def expire(self, topic: str, offsets: Mapping[int, int]) -> None:
        await self._write(self._writes.trim, topic, offsets, True)

    def writer(self, transactional_id: str | None = None, group: str | None = None) -> LogWriter:
        return _EmbeddedWriter(self, transactional_id, group)

    async def positions(self, group: str, places: Collection[TopicPartition]) -> Positions:
        return await self._read(self._reads.positions, group, places)

    async def delete_positions(self, group: str) -> None:
        await self._write(self._writes.delete_positions, group)

    def submit(
        self,
        topic: str,
        partition: int,
        events: Sequence[EventData],
        done: SendCallback,
        link: ChainLink | None = None,
    ) -> None:
        self._sends.submit((Submission(topic, partition, events, None, link), done))

    def submit_together(self, topic: str, parts: Sequence[Part], link: ChainLink | None = None) -> None:
        together = object()
        self._sends.submit(
            *((Submission(topic, n, events, together, link), done) for n, events, done in parts)
        )

    def hurry(self) -> None:
        self._sends.hurry()

    async def _store_each(self, submissions: Sequence[Submission], deadline: float) -> list[SendResult]:
        outcomes, to_compact = await self._write(self._writes.write_each, submissions, deadline)
        self._compactor.schedule(to_compact)
        self.buffers.changed()
        return outcomes

    async def bump_epoch(self, transactional_id: str) -> int:
        return await self._write(self._writes.bump_epoch, transactional_id)

    async def store(self, writes: Writes, commit: TxnCommit | None) -> dict[TopicPartition, int]:
        written = await self._write(self._writes.write, writes, commit)
        self._compactor.schedule(written.to_compact)
        self.buffers.changed()
        return written.ends

    async def _write(self, call: Callable[..., _T], *args: object) -> _T:
        self._cleaner.start()
        return await asyncio.wrap_future(self._write_thread.submit(call, *args))

    async def ends(self, places: Places) -> dict[str, dict[int, int]]:
        return await self._read(self._reads.ends, places)

    async def _offsets_at(self, topic: str, partitions: Collection[int], timestamp: int) -> dict[int, int]:
        await self._cleaner.first_pass()
        return await self._read(self._reads.offsets_at, topic, partitions, timestamp)

    async def _read(self, call: Callable[..., _T], *args: object) -> _T:
        self._cleaner.start()
        return await asyncio.wrap_future(self._read_thread.submit(call, *args))

    def narrow(self, reader: PartitionReader, sieve: Sieve) -> None:
        self._sieves[reader] = sieve

    async def _fill_buffers(self) -> None:
        await self._cleaner.first_pass()
        pause = _MIN_POLL
        while True:
            if await self._fill_once():
                pause = _MIN_POLL
            else:
                await self.buffers.wait_for_demand(pause)
                pause = min(2 * pause, _MAX_POLL)

    async def _fill_once(self) -> bool:
        sent_at, filled = clock(), False
        self.buffers.activate_partitions(await self._changed_partitions())
        self.buffers.unchanged_at = sent_at
        by_topic: defaultdict[str, list[PartitionReader]] = defaultdict(list)
        for reader in _within_one_fetch(self.buffers.readers_to_fetch()):
            by_topic[reader.topic].append(reader)
        if not by_topic:
            return False
        wanted = {
            topic: [(each.partition, each.fetch_offset, min(each.room, _READ_BYTES)) for each in readers]
            for topic, readers in by_topic.items()
        }
        results: Mapping[str, FetchResult | EventProcError]
        try:
            results = await self._read(self._reads.fetch, wanted, min(self.buffers.free, _FETCH_BYTES))
        except EventProcError as error:
            results = dict.fromkeys(wanted, error)
        for topic, result in results.items():
            readers = by_topic[topic]
            if isinstance(result, EventProcError):
                for reader in readers:
                    reader.report_transient(result)
                continue
            for reader, (_, offset, _), rows in zip(readers, wanted[topic], result.rows, strict=True):
                if reader.fetch_offset == offset and check_identity(reader, result.identity):
                    filled |= self._fill(reader, result, rows, sent_at)
        return filled

    async def _changed_partitions(self) -> list[TopicPartition] | None:
        """So that neither a write nor a quiet log costs more when more partitions are read."""
        try:
            self._snapshot, changed = await self._read(self._reads.changes, self._snapshot)
        except EventProcError:
            return None  # the fetch that follows reports the error
        return changed

    def _fill(
        self, reader: PartitionReader, result: FetchResult, rows: list[BatchRow], sent_at: float
    ) -> bool:
        offset = reader.fetch_offset
        if reader.partition not in result.bounds:
            reader.report_transient(no_such_partition(reader.topic, reader.partition, result.partition_count))
            return False
        first, end = result.bounds[reader.partition]
        if not first <= offset <= end:
            reader.fail(out_of_range(reader.topic, reader.partition, offset, first, end))
            return False
        sieve = self._sieves.get(reader)
        # A chunk for each row, so that a slow reader frees its bytes bit by bit.
        for row in rows:
            if reader.room:  # it has none if it was closed while the thread read
                reader.put(decode_row(row, reader, sieve))
        reader.note_end(end, sent_at)
        if reader.fetch_offset == end:
            self.buffers.set_idle(reader)
        return reader.fetch_offset > offset

    async def _disconnect(self) -> None:
        self._closing = self._closing or asyncio.create_task(self._finish(), name="eventproc-log-close")
        await asyncio.shield(self._closing)

    async def _finish(self) -> None:
        try:
            await self._sends.close()
            await self._cleaner.stop()
        finally:
            await self._close_threads()

    async def _close_threads(self) -> None:
        # A memory log lasts as long as the process. Its threads get an empty job, to wait for them.
        self._compactor.stop_soon()
        threads = {
            self._read_thread: self._reads,
            self._write_thread: self._writes,
            self._compactor.thread: self._writes,  # it would open the connection again
        }
        on_disk = self.settings.scheme == "local"
        closing = [
            asyncio.wrap_future(thread.submit(database.close if on_disk else lambda: None))
            for thread, database in threads.items()
            if thread.started
        ]
        try:
            await asyncio.shield(asyncio.gather(*closing))
        finally:
            for thread in threads:
                thread.shutdown()


def _within_one_fetch(readers: list[PartitionReader]) -> Iterator[PartitionReader]:
    """Leave out the readers with a backlog that would get nothing, because those before them take it all."""
    left = _FETCH_BYTES
    for reader in readers:
        if reader.end is None or reader.fetch_offset >= reader.end or reader.transient_error:
            yield reader  # it may well take nothing, so it must not keep others out
        elif left > 0:
            left -= min(reader.room, _READ_BYTES)
            yield reader


def _age_limit(max_age: float | None) -> float:
    """By default, events are kept for ever."""
    return math.inf if max_age in (None, math.inf) else seconds("retention", max_age)


class _EmbeddedWriter(LogWriter):
    def __init__(self, log: EmbeddedLog, transactional_id: str | None, group: str | None) -> None:
        super().__init__(transactional_id, group)
        self._log = log
        self._epoch = 0

    async def _start(self) -> None:
        if self._id is not None:
            self._epoch = await self._log.bump_epoch(self._id)

    async def _resume(self) -> None:
        # A failed write leaves nothing open, so this only checks the epoch.
        await self._write({}, {})

    async def _write(self, writes: Writes, positions: Positions) -> dict[TopicPartition, int]:
        commit = None if self._id is None else TxnCommit(self._id, self._epoch, self._group, positions)
        return await self._log.store(writes, commit)
