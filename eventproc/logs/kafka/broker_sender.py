"""Sends the batches of the partitions that one broker leads, with up to five requests in flight.

A partition offers itself when it has something to send. Its batch is made only when a request can leave, so
whatever is submitted meanwhile joins that batch. A request holds one batch of each partition, and the
partitions take turns. Requests are written in the order in which they were made, and never retried here.
"""

import asyncio
import math
from collections.abc import Callable, Coroutine
from typing import Protocol

from eventproc.logs.kafka import produce
from eventproc.logs.kafka.cluster import Cluster
from eventproc.logs.kafka.connection import Address, BrokerConnection
from eventproc.logs.kafka.encoding import Batch, max_event_bytes
from eventproc.logs.kafka.errors import POLICY_VIOLATION
from eventproc.logs.kafka.partition_queue import PartitionQueue
from eventproc.logs.kafka.produce import Produce
from eventproc.logs.writer import TopicPartition

_MAX_IN_FLIGHT = 5
#: So many submissions are spread over several requests. In one, their callers would all be woken together,
#: and the process would alternate between working for all of them and waiting for all of them.
_MANY_SUBMISSIONS, _SPREAD_OVER = 64, 4
_REQUEST_BYTES = 1_000_000
#: In a request, the most that a batch needs besides its topic's name.
_BATCH_FRAME = 14
#: More than a batch adds to its one event.
_BATCH_HEADER = 96
#: Compressing more than this could hold the loop for over a millisecond, so a thread does it.
_INLINE_BYTES = 16 << 10

Spawn = Callable[[Coroutine[None, None, None]], asyncio.Task[None]]


class Source(Protocol):
    """A partition, as its broker's sender sees it."""

    place: TopicPartition
    queue: PartitionQueue

    def next_batch(self) -> Batch | None: ...
    def on_sent(self, batch: Batch) -> None: ...
    def on_answer(self, batch: Batch, outcome: int | Exception, offset: int = -1) -> None: ...
    def on_error(self, error: Exception) -> None: ...


class BrokerSender:
    def __init__(
        self, cluster: Cluster, address: Address, slot: str, transactional_id: str | None, spawn: Spawn
    ) -> None:
        self.address = address
        self._cluster = cluster
        self._slot = slot
        self._id = transactional_id
        self._spawn = spawn
        self._max_bytes = max_event_bytes(cluster.settings, transactional_id)
        #: In the order of their turns.
        self.offers: dict[Source, None] = {}
        self._in_flight = 0
        #: Whether a request is being made. Only one is at a time, which keeps them in order.
        self._preparing = False

    def offer(self, source: Source) -> None:
        self.offers[source] = None
        self._wake()

    def _wake(self) -> None:
        if self.offers and not self._preparing and self._in_flight < _MAX_IN_FLIGHT:
            self._preparing = True
            self._spawn(self._send_request())

    async def _send_request(self) -> None:
        try:
            prepared = await self._prepare() if self.offers else None
        finally:
            self._preparing = False
        if prepared:
            self._in_flight += 1
            self._wake()  # the next task begins once this one has written its request
            await self._request(*prepared)
        self._wake()

    async def _prepare(self) -> tuple[BrokerConnection, dict[Source, Batch]] | None:
        try:
            connection = await self._cluster.pool.connect(self.address, Produce.API_KEY, self._slot)
        except Exception as error:
            offers, self.offers = self.offers, {}
            for source in offers:
                source.on_error(error)
            return None
        batches = self._take()
        try:
            if uncompressed := [batch for batch in batches.values() if batch.data is None]:
                await _compress(uncompressed)
        except Exception as error:
            for source, batch in batches.items():
                source.on_answer(batch, error)
            return None
        # A broker would answer these two by closing the connection, or with an error that names no cause.
        has_zstd = connection.newest(Produce.API_KEY) >= produce.FIRST_WITH_ZSTD
        for source, batch in list(batches.items()):
            if batch.codec == "zstd" and not has_zstd:
                source.on_answer(batches.pop(source), produce.UNSUPPORTED_COMPRESSION)
            elif len(batch.data or b"") > self._max_bytes + _BATCH_HEADER:
                source.on_answer(batches.pop(source), produce.MESSAGE_TOO_LARGE)
        return (connection, batches) if batches else None

    def _take(self) -> dict[Source, Batch]:
        """A batch that is larger than a request goes alone."""
        batches: dict[Source, Batch] = {}
        room = _REQUEST_BYTES
        sources = list(self.offers)
        if sum(len(source.queue.waiting) for source in sources) >= _MANY_SUBMISSIONS:
            del sources[math.ceil(len(sources) / max(1, _SPREAD_OVER - self._in_flight)) :]
        for source in sources:
            if batch := source.next_batch():
                room -= len(batch.data or batch.plain) + len(source.place[0]) + _BATCH_FRAME
                if batches and room < 0:
                    break
                batches[source] = batch
            self.offers.pop(source, None)
            if batch:
                source.on_sent(batch)
        return batches

    async def _request(self, connection: BrokerConnection, batches: dict[Source, Batch]) -> None:
        cluster, settings = self._cluster, self._cluster.settings
        data = {source.place: batch.data or batch.plain for source, batch in batches.items()}
        try:
            request = Produce(self._id, data, cluster.broker_wait_ms)
            answers = (await cluster.pool.request(connection, request, self._slot)).answers
        except Exception as error:
            answers = dict.fromkeys(data, (error, -1))
        if settings.event_hubs and any(code == POLICY_VIOLATION for code, _ in answers.values()):
            cluster.pool.throttles.hold(
                self.address, Produce.API_KEY, self._slot, settings.retries.max_backoff
            )
        self._in_flight -= 1
        for source, batch in batches.items():
            source.on_answer(batch, *answers[source.place])


async def _compress(batches: list[Batch]) -> None:
    def compress_all() -> None:
        for batch in batches:
            batch.compress()

    if sum(len(batch.plain) for batch in batches) > _INLINE_BYTES:
        await asyncio.to_thread(compress_all)
    else:
        compress_all()
