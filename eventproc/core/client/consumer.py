"""Reads one partition directly, with no leases and no checkpoints."""

import asyncio
import math
from typing import Self

from eventproc.core.client.io_thread import IOThread
from eventproc.logs.base import Log
from eventproc.logs.buffers import PartitionReader, wait_for_event
from eventproc.logs.errors import no_such_partition
from eventproc.model import forks
from eventproc.model.checks import whole_number
from eventproc.model.errors import ConfigurationError, RegistryError
from eventproc.model.event_serdes import EventSerdes, ended
from eventproc.model.events import EventData
from eventproc.model.positions import EventPosition
from eventproc.model.timing import Duration, clock, seconds

#: How soon a waiting call notices that the client has been closed.
_CLOSE_CHECK = 0.1


class EventHubConsumer:
    """Reads one partition. The start position is resolved by `async with`, or else by the first read."""

    def __init__(
        self, io: IOThread, topic: str, partition: int, position: EventPosition, serdes: EventSerdes
    ) -> None:
        self._serdes = serdes
        self._io = io
        self._topic = topic
        self._partition = partition
        self._position = position
        #: The caller's next offset, once the position is resolved. A forked child continues there.
        self._next_offset: int | None = None
        self._closed = False
        self._reset()
        forks.in_child(self._reset)

    def _reset(self) -> None:
        self._reader: PartitionReader | None = None
        self._wake = asyncio.Event()
        self._lock = asyncio.Lock()
        # Events wait here until the caller has them, so that a cancelled call loses none.
        self._ready: list[EventData] = []

    async def receive_batch(self, n: int, max_wait: Duration | None = None) -> list[EventData]:
        """Return up to `n` events, once there is at least one. A cancelled call loses no event.

        With `max_wait`, wait that many seconds for all `n`, and return what has arrived, which may be
        nothing. Raises `LogError` while the log cannot be read, and `RegistryError` while the next event's
        schema cannot be fetched; you may call it again.
        """
        whole_number("n", n, 1)
        wait = math.inf if max_wait is None else seconds("max_wait", max_wait, allow_zero=True)
        while True:
            await self._io.call(lambda log: self._fill(log, n, wait))
            events = self._ready[:n]
            if events and self._serdes.uses_registry:
                events = await self._with_schemas(events)
                if not (self._ready and self._ready[0] is events[0]):  # another call has taken them
                    continue
            del self._ready[: len(events)]
            if events:
                self._next_offset = events[-1].offset + 1
            if events or max_wait is not None:
                return events

    async def close(self) -> None:
        """Stop reading, and free the buffer."""
        self._closed = True
        self._io.call_soon(self._drop_reader)

    async def __aenter__(self) -> Self:
        await self._io.call(lambda log: self._fill(log, 0, 0))
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _with_schemas(self, events: list[EventData]) -> list[EventData]:
        count, error = await self._serdes.readable(events, ended)
        if count:
            return events[:count]
        place = f"{self._topic}/{self._partition} offset {events[0].offset}"
        kind = ConfigurationError if isinstance(error, ConfigurationError) else RegistryError
        raise kind(f"cannot fetch the schema of the event at {place}: {error}") from error

    async def _fill(self, log: Log, n: int, wait: float) -> None:
        async with self._lock:
            until = clock() + wait
            self._check_open()
            reader = self._reader = self._reader or await self._open(log)
            while len(self._ready) < n:
                self._check_open()
                self._ready += reader.take(n - len(self._ready))
                error = reader.failure or reader.transient_error
                if error and not self._ready:
                    reader.transient_error = None  # so that the next call waits for the log's next attempt
                    raise error
                if error or len(self._ready) >= (1 if wait == math.inf else n) or clock() >= until:
                    return
                await wait_for_event(self._wake, min(until - clock(), _CLOSE_CHECK))

    async def _open(self, log: Log) -> PartitionReader:
        count = (await log.describe(self._topic)).partition_count
        if self._partition >= count:
            raise no_such_partition(self._topic, self._partition, count)
        if self._next_offset is None:
            offsets = await log.resolve(self._topic, [self._partition], self._position)
            self._next_offset = offsets[self._partition]
        self._check_open()
        reader = log.read(self._topic, self._partition, self._next_offset, self._wake)
        reader.origin = self._serdes.bind(reader.origin)
        return reader

    def _check_open(self) -> None:
        if self._closed or self._io.closed:
            raise ConfigurationError("this consumer or its client is closed; make a new one")

    def _drop_reader(self) -> None:
        if self._reader:
            self._reader.close()
