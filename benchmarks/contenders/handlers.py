"""eventproc's handlers for the suites that read. Each sums the sizes of the bodies and checkpoints."""

import asyncio
from collections.abc import Awaitable, Callable

from eventproc import EventData, PartitionContext, PartitionProcessor

WAIT = 0.01
_STALL = 2
_BYTES_BETWEEN_PAUSES, _PAUSE = 100_000, 0.005


class Summing(PartitionProcessor):
    def __init__(self, context: PartitionContext, arrive: Callable[["Summing"], Awaitable[None]]) -> None:
        super().__init__(context)
        self.total = 0
        self._arrive = arrive

    async def initialize(self) -> None:
        await self._arrive(self)


class Each(Summing):
    async def process_event(self, event: EventData) -> None:
        self.total += len(event.body)
        self.update_checkpoint(event)


class Dated(Summing):
    """Reads a field that the others leave unbuilt."""

    async def process_event(self, event: EventData) -> None:
        self.total += len(event.body)
        self.latest = event.timestamp
        self.update_checkpoint(event)


class Headers(Summing):
    async def process_event(self, event: EventData) -> None:
        size = len(event.body)
        for value in event.headers.values():
            size += len(value.decode())
        self.total += size
        self.update_checkpoint(event)


class Plain(Summing):
    def process_event(self, event: EventData) -> None:
        self.total += len(event.body)
        self.update_checkpoint(event)


class Batches(Summing):
    async def process_events(self, events: list[EventData]) -> None:
        total = 0
        for event in events:
            total += len(event.body)
        self.total += total
        self.update_checkpoint(events[-1])


class Flushing(Batches):
    async def process_events(self, events: list[EventData]) -> None:
        await super().process_events(events)
        await self.flush_checkpoint()


class Waiting(Summing):
    async def process_event(self, event: EventData) -> None:
        await asyncio.sleep(WAIT)
        self.total += len(event.body)
        self.update_checkpoint(event)


class Slow(Summing):
    """Stalls until the buffers are full, and then lags behind the fetches through the whole backlog."""

    async def process_event(self, event: EventData) -> None:
        if self.total % _BYTES_BETWEEN_PAUSES == 0:
            await asyncio.sleep(_PAUSE if self.total else _STALL)
        self.total += len(event.body)
        self.update_checkpoint(event)


class Copying(Summing):
    output: str

    async def process_event(self, event: EventData) -> None:
        await self.send(EventData(event.body, event.key), topic=self.output)
        self.total += len(event.body)
        self.update_checkpoint(event)


HANDLERS = {
    "each": Each,
    "dated": Dated,
    "headers": Headers,
    "plain": Plain,
    "batches": Batches,
    "flushing": Flushing,
    "waiting": Waiting,
    "slow": Slow,
    "copying": Copying,
}
