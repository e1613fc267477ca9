"""The `local://` and `memory://` logs. Both are SQLite, so tests on memory run the code of the real thing."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import islice
from typing import TypeVar

from eventproc.logs.base import Log, TopicInfo, check_identity, no_such_partition
from eventproc.logs.buffers import Chunk, PartitionReader
from eventproc.logs.database import Database
from eventproc.logs.losses import out_of_range
from eventproc.model.connection import ConnectionSettings
from eventproc.model.errors import EventProcError
from eventproc.model.events import EventData
from eventproc.model.threads import DaemonThreads

_T = TypeVar("_T")

# SQLite cannot announce another process's write, so a quiet log is polled, ever more slowly.
_SHORTEST_POLL = 0.002
_LONGEST_POLL = 0.05
_READ_BYTES = 1 << 20

_memory_logs: dict[str, Database] = {}


class EmbeddedLog(Log):
    def __init__(self, settings: ConnectionSettings, max_buffered_bytes: int) -> None:
        super().__init__(settings, max_buffered_bytes)
        name = f"{settings.scheme}://{settings.namespace}"
        if settings.scheme == "memory":
            shared = _memory_logs.setdefault(name, Database(name, None, settings.retries.timeout))
            self._reads = self._writes = shared
        else:
            # Two connections on two threads, so that a write waiting for its lock holds up no read.
            self._reads = Database(name, settings.namespace, settings.retries.timeout)
            self._writes = Database(name, settings.namespace, settings.retries.timeout)
        self._read_thread = DaemonThreads("eventproc-log-read")
        self._write_thread = DaemonThreads("eventproc-log-write")

    async def describe(self, topic: str) -> TopicInfo:
        return await self._read(self._reads.describe, topic)

    async def topics(self) -> dict[str, int]:
        return await self._read(self._reads.topics)

    async def create_topic(self, topic: str, partitions: int) -> None:
        await asyncio.wrap_future(self._write_thread.submit(self._writes.create_topic, topic, partitions))

    async def append(self, topic: str, events: Mapping[int, Sequence[EventData]]) -> None:
        await asyncio.wrap_future(self._write_thread.submit(self._writes.append, topic, events))
        self.buffers.changed()

    async def _offsets_at(self, topic: str, partitions: Collection[int], timestamp: int) -> dict[int, int]:
        return await self._read(self._reads.offsets_at, topic, partitions, timestamp)

    async def _read(self, call: Callable[..., _T], *args: object) -> _T:
        return await asyncio.wrap_future(self._read_thread.submit(call, *args))

    async def _fill_buffers(self) -> None:
        pause = _SHORTEST_POLL
        while True:
            if await self._fill_once():
                pause = _SHORTEST_POLL
            else:
                await self.buffers.wait_for_demand(pause)
                pause = min(2 * pause, _LONGEST_POLL)

    async def _fill_once(self) -> bool:
        filled = False
        bounds: dict[str, tuple[str, dict[int, tuple[int, int]]]] = {}
        for reader in self.buffers.hungry():
            offset = reader.fetch_offset
            try:
                if reader.topic not in bounds:
                    bounds[reader.topic] = await self._read(self._reads.all_bounds, reader.topic)
                identity, partitions = bounds[reader.topic]
                if not check_identity(reader, identity):
                    continue
                if reader.partition not in partitions:
                    raise no_such_partition(reader.topic, reader.partition, len(partitions))
                first, end = partitions[reader.partition]
                if not first <= offset <= end:
                    reader.fail(out_of_range(reader.topic, reader.partition, offset, first, end))
                    continue
                if offset < end:
                    filled |= await self._fill(reader, offset)
                reader.heard(end)
            except EventProcError as error:
                reader.hold_up(error)
        return filled

    async def _fill(self, reader: PartitionReader, offset: int) -> bool:
        if not reader.room:
            return False
        events, size = await self._read(
            self._reads.read, reader.origin, reader.identity, offset, min(reader.room, _READ_BYTES)
        )
        # The reader may have been closed while the thread read.
        if not events or not reader.room or reader.fetch_offset != offset:
            return False
        rest = iter(events)
        reader.put(Chunk(lambda n: list(islice(rest, n)), events[-1].offset + 1, size))
        return True

    async def _disconnect(self) -> None:
        # A memory log lasts as long as the process. Its threads still get a last job, to be waited for.
        closing = [
            asyncio.wrap_future(
                thread.submit(database.close if self.settings.scheme == "local" else _nothing)
            )
            for thread, database in [(self._read_thread, self._reads), (self._write_thread, self._writes)]
            if thread.started
        ]
        try:
            await asyncio.shield(asyncio.gather(*closing))
        finally:
            self._read_thread.shutdown()
            self._write_thread.shutdown()


def _nothing() -> None:
    pass
