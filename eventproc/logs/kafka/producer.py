"""Idempotent writes with acks=all."""

import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from aiokafka.protocol.transaction import InitProducerIdRequest
from aiokafka.record.default_records import DefaultRecordBatchBuilder

from eventproc.logs.kafka.cluster import Cluster
from eventproc.logs.kafka.connection import Address
from eventproc.logs.kafka.errors import TransientError, check
from eventproc.logs.kafka.protocol import Produce
from eventproc.model.errors import LogError
from eventproc.model.events import EventData

_DUPLICATE_SEQUENCE = 46
_LOST_SEQUENCE = {45, 59}  # the broker has forgotten this producer
_TOO_LARGE = {10, 18}
_BATCH_BYTES = 256 << 10
_REQUEST_BYTES = 1_000_000
#: In a request: each batch's partition and length; and at most, all but the event and the client's id.
_BATCH_FRAME, _REQUEST_FRAME = 8, 512
#: Sequence numbers are 31 bits. A new producer id well before that avoids wrapping them.
_RENEW_AT = 1 << 30


class Producer:
    """Sends one batch per partition at a time, and resends the very same bytes until it is settled."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._turn = asyncio.Lock()
        self._identity: tuple[int, int] | None = None
        self._sequences: defaultdict[tuple[str, int], int] = defaultdict(int)
        self._outage: LogError | None = None

    async def append(self, topic: str, events: Mapping[int, Sequence[EventData]]) -> None:
        self._check_sizes(events)
        earlier_outage = self._outage
        async with self._turn:
            # Otherwise each waiting send would sit out a time-out of its own, one after the other.
            if self._outage is not earlier_outage:
                raise LogError(f"nothing was sent, because the send before it failed: {self._outage}")
            try:
                await self._append(topic, events)
            except BaseException as error:
                # A batch may or may not be stored. Reusing its sequence would drop the next as a duplicate.
                self._identity = None
                if not isinstance(error, LogError):
                    raise
                if not isinstance(error, _RefusedError):
                    self._outage = error
                raise LogError(f"{error}. Some of the events may have been stored") from error

    def _check_sizes(self, events: Mapping[int, Sequence[EventData]]) -> None:
        """Event Hubs answers too large a request by closing the connection, which looks like an outage."""
        settings = self._cluster.settings
        if settings.max_request_bytes:
            limit = settings.max_request_bytes - _REQUEST_FRAME - len(settings.client_id.encode())
            for event in itertools.chain.from_iterable(events.values()):
                size = DefaultRecordBatchBuilder.size_of(event.key, event.body, list(event._headers))
                if size > limit:
                    raise LogError(
                        f"nothing was sent: an event has {size:,} bytes with its key and headers, and Event "
                        f"Hubs takes {limit:,}; send less, or a reference to the data"
                    )

    async def _append(self, topic: str, events: Mapping[int, Sequence[EventData]]) -> None:
        if self._identity is None or max(self._sequences.values(), default=0) > _RENEW_AT:
            self._identity = await self._cluster.retrying(self._new_identity)
            self._sequences.clear()
        for pending in self._requests(topic, events, self._identity):
            await self._cluster.retrying(partial(self._send, topic, pending))

    def _requests(
        self, topic: str, events: Mapping[int, Sequence[EventData]], identity: tuple[int, int]
    ) -> Iterator[dict[int, bytearray]]:
        """Yield each request's batches by partition. One that is larger than a request goes alone."""
        batches = {partition: _batches(queue) for partition, queue in events.items()}
        while batches:
            pending: dict[int, bytearray] = {}
            size = 0
            for partition in list(batches):
                builder, count = next(batches[partition], (None, 0))
                if builder is None:
                    del batches[partition]
                    continue
                builder.set_producer_state(*identity, self._sequences[topic, partition])
                self._sequences[topic, partition] += count
                data = builder.build()
                if pending and size + len(data) > _REQUEST_BYTES:
                    yield pending
                    pending, size = {}, 0
                pending[partition] = data
                size += len(data) + _BATCH_FRAME
            if pending:
                yield pending

    async def _new_identity(self) -> tuple[int, int]:
        reply = await self._cluster.send_to_any(InitProducerIdRequest(None, 0))
        check(reply.error_code, "start an idempotent producer")
        return reply.producer_id, reply.producer_epoch

    async def _send(self, topic: str, pending: dict[int, bytearray]) -> None:
        """Send `pending` once, and remove from it what the brokers acknowledge."""
        by_leader: defaultdict[Address, list[tuple[int, bytearray]]] = defaultdict(list)
        for partition, data in pending.items():
            by_leader[await self._cluster.leader(topic, partition)].append((partition, data))
        outcomes = await asyncio.gather(
            *(self._send_to(leader, topic, batches, pending) for leader, batches in by_leader.items()),
            return_exceptions=True,
        )
        if failures := [outcome for outcome in outcomes if outcome]:
            self._cluster.forget(topic)
            raise min(failures, key=lambda failure: isinstance(failure, TransientError))

    async def _send_to(
        self, leader: Address, topic: str, batches: list[tuple[int, bytearray]], pending: dict[int, bytearray]
    ) -> None:
        request = Produce(topic, batches, self._cluster.broker_wait_ms)
        reply = await self._cluster.send(leader, request, "produce")
        codes = {partition: code for partition, code, *_ in reply.topics[0][1]}
        for partition, _ in batches:
            if codes[partition] in (0, _DUPLICATE_SEQUENCE):
                del pending[partition]
        for partition, data in batches:
            action = f"write {len(data)} bytes to topic {topic!r} partition {partition}"
            if codes[partition] in _TOO_LARGE:
                raise _RefusedError(f"Kafka refused to {action}: send less, or raise its max.message.bytes")
            if codes[partition] in _LOST_SEQUENCE:
                raise _RefusedError(f"Kafka refused to {action}, as it has lost track of this client: resend")
            if partition in pending:
                check(codes[partition], action)


class _RefusedError(LogError):
    """The broker works, and turned this send down."""


def _batches(events: Sequence[EventData]) -> Iterator[tuple[Any, int]]:
    """Yield (builder, number of events). An event larger than a batch gets one to itself."""
    now = time.time_ns() // 1_000_000
    builder, count = _builder(), 0
    no_headers: list[object] = []
    for event in events:
        timestamp = now if event.timestamp is None else event.timestamp
        headers = list(event._headers) if event._headers else no_headers
        while builder.append(count, timestamp, event.key, event.body, headers) is None:
            yield builder, count
            builder, count = _builder(), 0
        count += 1
    if count:
        yield builder, count


def _builder() -> Any:
    return DefaultRecordBatchBuilder(
        magic=2,
        compression_type=0,
        is_transactional=0,
        producer_id=-1,
        producer_epoch=-1,
        base_sequence=-1,
        batch_size=_BATCH_BYTES,
    )
