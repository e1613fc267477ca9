"""eventproc with its default settings. Leases and checkpoints are in the file store unless a suite says."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import checkpoint_stores
from benchmarks.contenders.callers import Callers
from benchmarks.contenders.common import Orders, Outbox, Source
from benchmarks.contenders.handlers import HANDLERS, Copying, Each, Summing
from benchmarks.contenders.latency import Delays
from benchmarks.meter import Figures, Meter, verify
from eventproc import (
    EventData,
    EventHubClient,
    EventPosition,
    EventProcessor,
    PartitionManager,
    PartitionProcessor,
)

_POLL = 0.01


def open_store(store: dict[str, Any] | None) -> PartitionManager:
    match store:
        case {"kind": "memory"}:
            return checkpoint_stores.InMemoryPartitionManager()
        case {"kind": "blob", "connection": connection, "name": name}:
            from azure.storage.blob import ContainerClient

            client = ContainerClient.from_connection_string(connection, name)
            return checkpoint_stores.BlobPartitionManager(client)
        case {"kind": "s3", "url": url}:
            return checkpoint_stores.S3PartitionManager(url)
    return checkpoint_stores.FilePartitionManager("checkpoints")


@asynccontextmanager
async def running(
    address: str, topic: str, factory: Callable[..., Any], store: dict[str, Any] | None = None, **options: Any
) -> AsyncIterator[EventProcessor]:
    errors: list[Exception] = []
    metrics = options.pop("metrics", False)
    processor = EventProcessor(address, f"bench-{uuid.uuid4().hex}", factory, topic, **options)
    if metrics:
        from eventproc.monitoring import PrometheusCollector

        PrometheusCollector(processor)
    async with processor.running(open_store(store), lambda error, _: errors.append(error), stop_timeout=120):
        yield processor
    verify("errors", errors, [])


class _StartBarrier:
    """Holds each partition in `initialize`, before it fetches, until all have been claimed."""

    def __init__(self, partitions: int, on_start: Callable[[], object] = lambda: None) -> None:
        self.handlers: list[Summing] = []
        self.started = asyncio.Event()
        self._partitions, self._on_start = partitions, on_start

    async def arrive(self, handler: Summing) -> None:
        self.handlers.append(handler)
        if len(self.handlers) == self._partitions:
            self._on_start()
            self.started.set()
        await self.started.wait()


async def read(
    source: dict[str, Any], handler: str = "each", store: dict[str, Any] | None = None, **options: Any
) -> Figures:
    """Timing runs from before the first fetch until the last event's checkpoint is stored.

    Without that last write, a run shorter than the checkpoint interval would pay for no checkpoint at all.
    """
    topic, meter = Source(**source), Meter()
    barrier = _StartBarrier(topic.partitions, meter.start)
    factory = partial(HANDLERS[handler], arrive=barrier.arrive)
    async with running(topic.address, topic.topic, factory, store, **options) as processor:
        await barrier.started.wait()
        # Polled, so that the handlers do no more for each event than the peers' loops.
        for each in barrier.handlers:
            while each.total < topic.size // topic.partitions:
                await asyncio.sleep(_POLL)
        while any(each.position < topic.end for each in processor.status().partitions.values()):
            await asyncio.sleep(_POLL)
        await asyncio.gather(*(each.flush_checkpoint() for each in barrier.handlers))
        meter.stop()
        stored = [each.checkpoint for each in processor.status().partitions.values()]
    topic.verify(sum(each.total for each in barrier.handlers), stored)
    return meter.rates(topic.events)


async def copy(source: dict[str, Any], output: str, exactly_once: bool, **_: str) -> Figures:
    """Timed as `read` is. The last checkpoint is stored only once the last send is acknowledged."""
    Copying.output = output
    return await read(source, "copying", exactly_once=exactly_once)


async def idle(source: dict[str, Any], seconds: float) -> Figures:
    topic, meter = Source(**source), Meter()
    barrier = _StartBarrier(topic.partitions)
    factory = partial(Each, arrive=barrier.arrive)
    async with running(
        topic.address, topic.topic, factory, initial_position=EventPosition.latest()
    ) as worker:

        def caught_up() -> int:
            return sum(
                each.state == "running" and each.lag == 0 for each in worker.status().partitions.values()
            )

        while caught_up() < topic.partitions:
            await asyncio.sleep(0.2)
        await asyncio.sleep(seconds / 5)  # for what follows the claims to die down
        meter.start()
        await asyncio.sleep(seconds)
        meter.stop()
        verify("partitions that are running and caught up", caught_up(), topic.partitions)
    verify("claims", len(barrier.handlers), topic.partitions)
    return {"core_percent": 100 * meter.cpu / meter.wall, "peak_mb": meter.peak_mb}


async def decode(source: dict[str, Any], wanted: int, batched: bool) -> Figures:
    topic, done = Source(**source), asyncio.Event()
    orders = Orders(topic, wanted, done.set)

    class One(PartitionProcessor):
        async def process_event(self, event: EventData) -> None:
            orders.handle(event.json())
            self.update_checkpoint(event)

    class Many(PartitionProcessor):
        async def process_events(self, events: list[EventData]) -> None:
            for event in events:
                orders.handle(event.json())
            self.update_checkpoint(events[-1])

    async with running(topic.address, topic.topic, Many if batched else One):
        await done.wait()
    return orders.figures()


async def send(address: str, topic: str, outbox: dict[str, int], linger: float | None = None) -> Figures:
    """Building the events counts, since the peers take bare keys and bodies.

    With a `linger` it enqueues, and so waits only at the end, as the peers do.
    """
    pending, meter = Outbox(**outbox), Meter()
    async with EventHubClient(address, topic, linger=linger or 0) as client:
        await client.send(EventData(b"connect"))
        submit = client.enqueue if linger else client.send
        meter.start()
        for pairs in pending.lists():
            await submit([EventData(body, key) for key, body in pairs])
        await client.flush()
        meter.stop()
    return meter.rates(outbox["events"])


async def call(address: str, topic: str, load: dict[str, int]) -> Figures:
    async with EventHubClient(address, topic) as client:
        return await Callers(**load).on_tasks(lambda key, body: client.send(EventData(body, key)))


def call_blocking(address: str, topic: str, load: dict[str, int]) -> Figures:
    with EventHubClient(address, topic) as client:
        return Callers(**load).on_threads(lambda key, body: client.send_blocking(EventData(body, key)))


async def delay(address: str, topic: str, **traffic: Any) -> Figures:
    delays = Delays(address, topic, **traffic)

    class Noting(PartitionProcessor):
        async def process_event(self, event: EventData) -> None:
            delays.note(event.body)
            self.update_checkpoint(event)

    async with running(address, topic, Noting):
        return await delays.measure()
