"""EventHubProducer and its transactions."""

import asyncio
import threading
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, Self

from eventproc.core.client.encoding import SendEncoder
from eventproc.core.client.failures import Failures
from eventproc.core.client.io_thread import IOThread
from eventproc.core.worker.pending_send import WithdrawnError
from eventproc.logs.base import Log
from eventproc.logs.codec import size_of
from eventproc.logs.partitioner import by_partition
from eventproc.logs.writer import LogWriter, TopicPartition, Writes
from eventproc.model import forks
from eventproc.model.endpoints import check_topic
from eventproc.model.errors import ConfigurationError, EventProcError, SchemaPendingError
from eventproc.model.event_serdes import EventSerdes, snapshot
from eventproc.model.events import EventData, SomeUnencoded, event_list
from eventproc.model.receipts import Receipts, SendReceipt

#: A transaction is held in memory, and has to reach Kafka before it times out.
MAX_TRANSACTION_BYTES = 32 << 20


class TransactionCommitter:
    """Commits transactions one at a time under one transactional id, and recovers after a failure."""

    def __init__(self, transactional_id: str | None = None) -> None:
        #: Whether the user chose the id, in which case another producer may use it too.
        self.named = transactional_id is not None
        self._id = transactional_id
        self._reset()
        forks.in_child(self._reset)

    def _reset(self) -> None:
        self._lock = asyncio.Lock()
        self._writer: LogWriter | None = None
        self._ready = False

    async def prepare(self, log: Log) -> None:
        async with self._lock:
            await self._prepare(log)

    async def commit(self, log: Log, writes: Writes) -> dict[TopicPartition, Sequence[int | None]]:
        """Return the offsets of each partition's events."""
        async with self._lock:
            writer = await self._prepare(log)
            self._ready = False
            ends = await writer.write(writes, {})
            self._ready = True
            return {
                (topic, partition): writer.offsets.get((topic, partition))
                or range(end - len(writes[topic][partition]), end)
                for (topic, partition), end in ends.items()
            }

    async def _prepare(self, log: Log) -> LogWriter:
        self._writer = self._writer or log.writer(self._id or f"eventproc-{uuid.uuid4().hex}")
        if not self._ready:
            # A second start would take the id back from a successor.
            await (self._writer.resume() if self.named else self._writer.start())
            self._ready = True
        return self._writer


@dataclass(slots=True)
class _Send:
    topic: str
    events: list[EventData]

    @property
    def late(self) -> bool:
        """Whether it still waits for a schema."""
        return type(self.events) is SomeUnencoded


class Transaction:
    """Collects events in one `with` block. It commits when the block ends, unless the block raises."""

    def __init__(
        self,
        io: IOThread,
        topic: str,
        prepare: Callable[[Log], Awaitable[None]] | None,
        commit: Callable[[Mapping[str, list[EventData]], Log], Awaitable[object]],
        serdes: EventSerdes,
    ) -> None:
        self._serdes = serdes
        self._io = io
        self._topic = topic
        self._prepare = prepare
        self._commit = commit
        self._lock = threading.Lock()
        self._state: Literal["new", "open", "ended"] = "new"
        self._sends: list[_Send] = []
        self._size = 0
        forks.in_child(self._after_fork)

    def send(
        self, events: EventData | Iterable[EventData], *, topic: str | None = None
    ) -> Coroutine[Any, Any, None]:
        """Add events for the producer's topic, or for another. Nothing is written until the block ends."""
        batch, topic = event_list(events), self._topic if topic is None else check_topic(topic)
        # Added at the call, so that a missing `await` loses nothing.
        try:
            self._add(topic, self._serdes.encode(batch, topic) if type(batch) is SomeUnencoded else batch)
        except SchemaPendingError:
            return self._encode_late(self._add(topic, SomeUnencoded(snapshot(batch))), asyncio.current_task())
        return _added()

    def send_blocking(self, events: EventData | Iterable[EventData], *, topic: str | None = None) -> None:
        """Like `send`, for code without asyncio. Any thread may call it."""
        batch, topic = event_list(events), self._topic if topic is None else check_topic(topic)
        if type(batch) is SomeUnencoded:
            batch = self._serdes.encode_blocking(batch, topic)
        self._add(topic, batch)

    def _add(self, topic: str, events: list[EventData]) -> _Send:
        send = _Send(topic, events)
        with self._lock:
            if self._state != "open":
                raise ConfigurationError(
                    "a transaction takes events only inside its `with` block, in the process that entered it"
                )
            if not send.late:
                self._fill(send, events)
            self._sends.append(send)
        return send

    def _fill(self, send: _Send, events: list[EventData]) -> None:
        events = self._io.producer.traced(events)
        self._size = check_size(self._size + size_of(events))
        send.events = events

    async def _encode_late(self, send: _Send, sender: object) -> None:
        try:
            events = await self._serdes.encode_async(send.events, send.topic)
            with self._lock:
                if send.late:  # the block's end waits for it too
                    self._fill(send, events)
        except Exception:
            # Another task's error may never be looked at, so then the commit has to fail too.
            if asyncio.current_task() is sender:
                send.events = []
            raise

    async def __aenter__(self) -> Self:
        if self._prepare:
            await self._io.call(self._prepare)
        self._open()
        return self

    async def __aexit__(self, failure: object, *_: object) -> None:
        sends = self._end()
        if not failure:
            for send in (send for send in sends if send.late):
                await self._encode_late(send, None)
            if events := _by_topic(sends):
                await self._io.call(partial(self._commit, events))

    def __enter__(self) -> Self:
        if self._prepare:
            self._io.submit(self._prepare).result()
        self._open()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        sends = self._end()
        if not failure:
            for send in (send for send in sends if send.late):
                self._fill(send, self._serdes.encode_blocking(send.events, send.topic))
            if events := _by_topic(sends):
                self._io.submit(partial(self._commit, events)).result()

    def _after_fork(self) -> None:
        """The parent commits an open transaction. If the child did too, its events would be stored twice."""
        self._lock = threading.Lock()
        if self._state == "open":
            self._end()

    def _open(self) -> None:
        with self._lock:
            if self._state != "new":
                raise ConfigurationError("a transaction serves one block: call producer.transaction() again")
            self._state = "open"

    def _end(self) -> list[_Send]:
        with self._lock:
            sends, self._sends, self._state = self._sends, [], "ended"
        return sends


def _by_topic(sends: list[_Send]) -> dict[str, list[EventData]]:
    events: dict[str, list[EventData]] = {}
    for send in sends:
        if send.events:
            events.setdefault(send.topic, []).extend(send.events)
    return events


class EventHubProducer:
    """Sends events over its client's connections. Get one from `EventHubClient.create_producer`.

    Its `partition_id` applies only to the client's topic. Leaving `async with` or `with` flushes it.
    """

    def __init__(
        self,
        io: IOThread,
        topic: str,
        partition: int | None,
        committer: TransactionCommitter | None = None,
        failures: Failures | None = None,
        encoder: SendEncoder | None = None,
    ) -> None:
        self._encoder = encoder or SendEncoder(EventSerdes())
        self._io = io
        self._topic = topic
        self._partition = partition
        self._committer = committer or TransactionCommitter()
        self._failures = failures or Failures()
        self._has_enqueued = False

    async def send(
        self, events: EventData | Iterable[EventData], *, topic: str | None = None
    ) -> Sequence[SendReceipt]:
        """Send events, and return their receipts once all are acknowledged. See `EventHubClient.send`."""
        batch, (topic, partition) = event_list(events), self._destination(topic)
        if type(batch) is SomeUnencoded or self._encoder.waiting:
            batch = await self._encoder.encode(batch, topic)
        if self._committer.named:  # outside a transaction, a fenced producer could still write
            return (await self._io.call(self._commit_call(topic, batch)))[topic]
        return await self._io.writing()[0].send(topic, batch, partition=partition)

    def send_blocking(
        self, events: EventData | Iterable[EventData], *, topic: str | None = None
    ) -> Sequence[SendReceipt]:
        """Like `send`, for code without asyncio. Any thread may call it."""
        batch, (topic, partition) = event_list(events), self._destination(topic)
        if type(batch) is SomeUnencoded:
            batch = self._encoder.serdes.encode_blocking(batch, topic)
        if self._committer.named:
            return self._io.submit(self._commit_call(topic, batch)).result()[topic]
        return self._io.writing()[0].send_blocking(topic, batch, partition=partition)

    async def enqueue(self, events: EventData | Iterable[EventData], *, topic: str | None = None) -> None:
        """Return once the events are buffered. A producer with a `transactional_id` refuses this."""
        batch, (topic, partition) = self._to_enqueue(events), self._destination(topic)
        if type(batch) is SomeUnencoded or self._encoder.waiting:
            batch = await self._encoder.encode(batch, topic)
        producer, at_exit = self._io.writing()
        try:
            await producer.buffer(topic, batch, self._note_failures, partition=partition)
        finally:
            too_late = at_exit.after_enqueue()
        if too_late:
            await producer.flush()
            self._io.failure_log.write_repeats()

    def enqueue_blocking(self, events: EventData | Iterable[EventData], *, topic: str | None = None) -> None:
        """Like `enqueue`, for code without asyncio. Any thread may call it."""
        batch, (topic, partition) = self._to_enqueue(events), self._destination(topic)
        if type(batch) is SomeUnencoded:
            batch = self._encoder.serdes.encode_blocking(batch, topic)
        producer, at_exit = self._io.writing()
        try:
            producer.buffer_blocking(topic, batch, self._note_failures, partition=partition)
        finally:
            too_late = at_exit.after_enqueue()
        if too_late:
            producer.flush_blocking()
            self._io.failure_log.write_repeats()

    async def flush(self) -> None:
        """Wait for all that the client has buffered. Raises `SendError` for this producer's failures."""
        unraised = self._failures.current
        await self._io.writing()[0].flush()
        self._failures.raise_since(unraised)

    def flush_blocking(self) -> None:
        """Like `flush`, for code without asyncio. Any thread may call it."""
        unraised = self._failures.current
        self._io.writing()[0].flush_blocking()
        self._failures.raise_since(unraised)

    def transaction(self) -> Transaction:
        """Return a transaction of up to 32 MiB, to use with `async with` or `with`."""
        prepare = self._committer.prepare if self._committer.named else None
        return Transaction(self._io, self._topic, prepare, self._commit, self._encoder.serdes)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, failure: BaseException | None, __: object) -> None:
        if self._has_enqueued and not self._io.closed and not interrupts(failure):
            await self.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        if self._has_enqueued and not self._io.closed and not interrupts(failure):
            self.flush_blocking()

    def _destination(self, topic: str | None) -> tuple[str, int | None]:
        if topic is None or topic == self._topic:
            return self._topic, self._partition
        return check_topic(topic), None

    def _to_enqueue(self, events: EventData | Iterable[EventData]) -> list[EventData]:
        if self._committer.named:
            raise ConfigurationError(
                "a producer with a transactional_id has to learn whether it is fenced, so it cannot enqueue: "
                "call send, or collect the events in a transaction()"
            )
        self._has_enqueued = True
        return event_list(events)

    def _note_failures(self, receipts: Receipts, error: EventProcError | None) -> None:
        if not error:
            return
        # A cancelled call has told its caller already.
        if failures := [each for each in receipts.failures if not isinstance(each.error, WithdrawnError)]:
            self._failures.add(failures)
            self._io.failure_log.add(failures)

    def _commit_call(
        self, topic: str, events: list[EventData]
    ) -> Callable[[Log], Awaitable[dict[str, Receipts]]]:
        events = self._io.producer.traced(events)
        check_size(size_of(events))
        return partial(self._commit, {topic: events})

    async def _commit(self, events: Mapping[str, list[EventData]], log: Log) -> dict[str, Receipts]:
        writes, receipts = {}, {}
        for topic, batch in events.items():
            partitions = await self._io.producer.partitions(topic, batch, self._destination(topic)[1])
            receipts[topic], writes[topic] = Receipts(topic, partitions, {}), by_partition(batch, partitions)
        for (topic, partition), offsets in (await self._committer.commit(log, writes)).items():
            receipts[topic].offsets[partition] = offsets
        return receipts


async def _added() -> None:
    """What `Transaction.send` returns: there is nothing left to wait for."""


def interrupts(failure: BaseException | None) -> bool:
    """Whether a block ends by cancellation, Ctrl-C or the like, which no other error may replace."""
    exits_cleanly = isinstance(failure, SystemExit) and not failure.code
    return failure is not None and not isinstance(failure, Exception) and not exits_cleanly


def check_size(size: int) -> int:
    if size > MAX_TRANSACTION_BYTES:
        raise ConfigurationError(
            f"these events would take the transaction to {size:,} bytes, and the limit is "
            f"{MAX_TRANSACTION_BYTES:,}: split the work into several"
        )
    return size
