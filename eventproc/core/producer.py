"""Sends events."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Self

from eventproc.core.io_thread import IOThread
from eventproc.logs.base import Log, no_such_partition
from eventproc.logs.partitioner import Partitioner
from eventproc.model.errors import ConfigurationError, LogError
from eventproc.model.events import EventData
from eventproc.model.timing import clock


class EventHubProducer:
    """Made by `EventHubClient.create_producer`. It shares the client's connections, and buffers nothing."""

    def __init__(self, io: IOThread, topic: str, partition: int | None) -> None:
        self._io = io
        self._topic = topic
        self._partition = partition
        self._partitioner = Partitioner()
        self._counting = asyncio.Lock()
        self._count = 0
        self._counted_at = -math.inf
        self._count_failure: LogError | None = None

    async def send(self, events: EventData | Iterable[EventData]) -> None:
        """Return once every event is acknowledged. Each partition keeps their order."""
        await self._io.call(self._sending(events))

    def send_blocking(self, events: EventData | Iterable[EventData]) -> None:
        """`send` for plain code, on any thread."""
        self._io.submit(self._sending(events)).result()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        return None

    def _sending(self, events: EventData | Iterable[EventData]) -> Callable[[Log], Awaitable[None]]:
        batch = event_list(events)
        return lambda log: self._send(log, batch)

    async def _send(self, log: Log, events: list[EventData]) -> None:
        await self._count_partitions(log)
        if self._partition is None:
            placed = self._partitioner.place(events, self._count)
        elif self._partition < self._count:
            placed = {self._partition: events}
        else:
            raise no_such_partition(self._topic, self._partition, self._count)
        if events:
            await log.append(self._topic, placed)

    async def _count_partitions(self, log: Log) -> None:
        earlier_failure = self._count_failure
        # Under a lock, so that a later send does not overtake the one that is asking.
        async with self._counting:
            if self._count_failure is not earlier_failure:  # those that waited share one time-out
                raise LogError(str(self._count_failure))
            if (
                clock() > self._counted_at + log.settings.metadata_max_age
                or (self._partition or 0) >= self._count
            ):
                try:
                    self._count = (await log.describe(self._topic)).partition_count
                except LogError as error:
                    self._count_failure = error
                    raise
                self._counted_at = clock()


def event_list(events: EventData | Iterable[EventData]) -> list[EventData]:
    batch: list[Any] = [events]
    if isinstance(events, Iterable) and not isinstance(batch[0], str | bytes | dict):
        batch = list(events)
    for kind in set(map(type, batch)):
        if not issubclass(kind, EventData):
            raise ConfigurationError(
                f"send takes EventData, not {kind.__name__}: wrap each body in EventData(body)"
            )
    return batch
