"""EventHubClient: one topic's administration, producers, consumers and processors."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self, Unpack

from eventproc.coordination.store import PartitionManager
from eventproc.core.client.consumer import EventHubConsumer
from eventproc.core.client.encoding import SendEncoder
from eventproc.core.client.failures import Failures
from eventproc.core.client.io_thread import IOThread
from eventproc.core.client.producer import EventHubProducer, TransactionCommitter, interrupts
from eventproc.core.processor.event_processor import BaseClient, EventProcessor
from eventproc.core.processor.settings import Factory, ProcessorOptions
from eventproc.core.processor.subscription import TopicChoice
from eventproc.core.worker.error_reporting import ErrorHandler
from eventproc.core.worker.settings import WorkerSettings, checked_options
from eventproc.core.worker.start_positions import offset_ranges
from eventproc.logs import open_log
from eventproc.logs.base import MAX_PARTITIONS, Log, Retention
from eventproc.model.checks import ErrorCollector, check_group, kind, partition_number, whole_number
from eventproc.model.connection import parse_connection
from eventproc.model.errors import TopicExistsError
from eventproc.model.event_serdes import EventSerdes
from eventproc.model.events import EventData
from eventproc.model.positions import EventPosition, check_position
from eventproc.model.receipts import SendReceipt
from eventproc.model.timing import Duration, seconds

_MAX_REPLICATION = 2**15 - 1  # what Kafka's protocol can hold
_flag = kind("True or False", lambda value: isinstance(value, bool))


@dataclass(frozen=True, kw_only=True)
class TopicProperties:
    name: str
    partition_ids: list[str]


@dataclass(frozen=True, kw_only=True)
class PartitionProperties:
    topic: str
    partition_id: str
    first_offset: int
    """The oldest offset that the log still holds."""
    end_offset: int
    """The offset after the last committed event."""


class ClientProcessorOptions(ProcessorOptions, total=False):
    topic: TopicChoice | None
    """What to read in place of the client's topic: a name, a list, or a compiled regular expression."""


class EventHubClient(BaseClient):
    """A client for one topic: it sends events, reads partitions and creates processors.

    It connects on first use, and any event loop, thread or forked child may use it. Close it with
    `async with`, `with` or `close`.

    Args:
        connection_string_or_namespace: `kafka://host:port[/topic]`, `kafkas://...`, `local://DIR`,
            `memory://NAME`, an Event Hubs connection string, or a namespace's host with `credential`.
        topic: Needed unless the connection string names one.
        **options: The connection's options, and defaults for the processors that this client creates.
            `max_buffered_bytes` and `tracing` also apply to its sends, and `value_serde` and `key_serde` to
            its sends and consumers.
    """

    def __init__(
        self,
        connection_string_or_namespace: str,
        topic: str | None = None,
        **options: Unpack[ProcessorOptions],
    ) -> None:
        faults = ErrorCollector()
        values = checked_options(options, ProcessorOptions, faults)
        with faults.noted():
            self._connection = parse_connection(connection_string_or_namespace, topic, options)
        faults.raise_any()
        budget = values.get("max_buffered_bytes", WorkerSettings.max_buffered_bytes)
        # Parsed once, so that a later chdir does not move a local path. Processors may read another topic.
        self._endpoint = replace(self._connection.endpoint, topic=None)
        self._topic = self._connection.topic
        self._options = options
        self._io = IOThread(partial(open_log, self._connection, budget), values.get("tracing", False))
        self._failures = Failures()
        self._encoder = SendEncoder(EventSerdes(values.get("key_serde"), values.get("value_serde")))
        self._producer = EventHubProducer(self._io, self._topic, None, None, self._failures, self._encoder)
        # One for all unnamed producers, because the log keeps state for every transactional id.
        self._committer = TransactionCommitter()

    def __repr__(self) -> str:
        return f"<EventHubClient {self._connection.namespace} topic={self._topic!r}>"

    async def create_topic(
        self,
        partitions: int = 1,
        replication: int | None = None,
        retention: Duration | None = None,
        compact: bool = False,
        exist_ok: bool = False,
    ) -> None:
        """Create the topic, and return once it can be written.

        Args:
            partitions: Up to 10,000.
            replication: The number of replicas. Defaults to the broker's. The embedded log keeps one copy.
            retention: Delete events older than this. `math.inf` keeps them. Defaults to the log's setting.
            compact: Keep only the last event of each key.
            exist_ok: Leave an existing topic and its settings as they are, and raise no `TopicExistsError`.
        """
        whole_number("partitions", partitions, 1, MAX_PARTITIONS)
        if replication is not None:
            whole_number("replication", replication, 1, _MAX_REPLICATION)
        max_age = None
        if retention is not None:
            max_age = math.inf if retention == math.inf else seconds("retention", retention)
        policy: Retention = "compacted" if _flag("compact", compact) else "default"
        _flag("exist_ok", exist_ok)
        try:
            await self._change_topic(
                lambda log: log.create_topic(
                    self._topic, partitions, policy, max_age=max_age, replication=replication
                )
            )
        except TopicExistsError:
            if not exist_ok:
                raise

    async def delete_topic(self) -> None:
        """Delete the topic and its events, if it exists. Checkpoints in a store are left as they are."""
        await self._change_topic(lambda log: log.delete_topic(self._topic))

    async def add_partitions(self, total: int) -> None:
        """Grow the topic to `total` partitions, which this client uses at once. Most keys then move."""
        whole_number("total", total, 1, MAX_PARTITIONS)
        await self._change_topic(lambda log: log.add_partitions(self._topic, total))

    async def list_topics(self) -> list[str]:
        """Return the sorted names of all the log's topics, apart from the broker's own."""
        return sorted(await self._io.call(lambda log: log.topics()))

    async def _change_topic(self, change: Callable[[Log], Awaitable[None]]) -> None:
        async def call(log: Log) -> None:
            try:
                await change(log)
            finally:  # a call that failed may have made the change too
                self._io.producer.forget(self._topic)

        await self._io.call(call)

    async def send(
        self, events: EventData | Iterable[EventData], *, topic: str | None = None
    ) -> Sequence[SendReceipt]:
        """Send events to the client's topic or to `topic`, and wait until all are acknowledged.

        Returns a `SendReceipt` for each event, in the order given. Concurrent sends share batches, and each
        partition gets its events in order.

        Raises `SendError`, which lists the events that were not acknowledged. The others are stored. A call
        that is cancelled may store any of its events, each at most once.
        """
        return await self._producer.send(events, topic=topic)

    def send_blocking(
        self, events: EventData | Iterable[EventData], *, topic: str | None = None
    ) -> Sequence[SendReceipt]:
        """Like `send`, for code without asyncio. Any thread may call it."""
        return self._producer.send_blocking(events, topic=topic)

    async def enqueue(self, events: EventData | Iterable[EventData], *, topic: str | None = None) -> None:
        """Buffer events to be sent in the background. It waits only while the buffer is full.

        A failure is logged at once, and raised by the next `flush` or `close`.
        """
        await self._producer.enqueue(events, topic=topic)

    def enqueue_blocking(self, events: EventData | Iterable[EventData], *, topic: str | None = None) -> None:
        """Like `enqueue`, for code without asyncio. Any thread may call it."""
        self._producer.enqueue_blocking(events, topic=topic)

    async def flush(self) -> None:
        """Wait for all that this client and its producers have enqueued so far.

        Raises `SendError` for the events that were not acknowledged, unless an earlier flush has raised them.
        """
        await self._producer.flush()

    def flush_blocking(self) -> None:
        """Like `flush`, for code without asyncio. Any thread may call it."""
        self._producer.flush_blocking()

    def create_producer(
        self, partition_id: str | int | None = None, *, transactional_id: str | None = None
    ) -> EventHubProducer:
        """Return a producer, which has the client's methods for sending, and `transaction`.

        Args:
            partition_id: Send every event for this topic to this partition, whatever its key.
            transactional_id: Make every send a transaction, and fence earlier producers with this id.
        """
        partition = None if partition_id is None else partition_number(partition_id)
        committer = self._committer
        if transactional_id is not None:
            committer = TransactionCommitter(check_group(transactional_id, "transactional_id"))
        failures = Failures(self._failures)
        return EventHubProducer(self._io, self._topic, partition, committer, failures, self._encoder)

    def create_consumer(
        self, group: str, partition_id: str | int, position: EventPosition
    ) -> EventHubConsumer:
        """Return a reader of one partition. It takes no lease and stores nothing: `group` is a label."""
        check_group(group)
        check_position("position", position)
        partition = partition_number(partition_id)
        return EventHubConsumer(self._io, self._topic, partition, position, self._encoder.serdes)

    async def get_properties(self) -> TopicProperties:
        """Return the topic's `name` and `partition_ids`."""
        return TopicProperties(name=self._topic, partition_ids=await self.get_partition_ids())

    async def get_partition_ids(self) -> list[str]:
        """Return the partition ids as strings, such as `["0", "1"]`."""
        info = await self._io.call(lambda log: log.describe(self._topic))
        return [str(number) for number in range(info.partition_count)]

    async def get_partition_properties(self, partition_id: str | int) -> PartitionProperties:
        """Return a partition's `topic`, `partition_id`, `first_offset` and `end_offset` (exclusive)."""
        topic, number = self._topic, partition_number(partition_id)
        held = (await self._io.call(lambda log: offset_ranges(log, topic, [number])))[number]
        return PartitionProperties(
            topic=topic, partition_id=str(number), first_offset=held.start, end_offset=held.stop
        )

    def create_event_processor(
        self,
        group: str,
        factory: Factory,
        partition_manager: PartitionManager | None = None,
        **options: Unpack[ClientProcessorOptions],
    ) -> EventProcessor:
        """Return an `EventProcessor` that is not yet started. `options` override the client's.

        It uses `partition_manager` unless you pass another to one of its methods. It has its own
        connections, so it keeps running after the client closes.
        """
        processor = EventProcessor(self, group, factory, **options)
        processor._default_manager = partition_manager  # noqa: SLF001
        return processor

    async def receive(
        self,
        group: str,
        factory: Factory,
        partition_manager: PartitionManager | None = None,
        *,
        error_handler: ErrorHandler | None = None,
        **options: Unpack[ClientProcessorOptions],
    ) -> EventProcessor:
        """Create a processor as `create_event_processor` does, start it, and return it."""
        processor = self.create_event_processor(group, factory, partition_manager, **options)
        await processor.start(error_handler=error_handler)
        return processor

    async def close(self) -> None:
        """Flush and disconnect, raising what `flush` would. Later calls raise `ConfigurationError`."""
        await self.__aexit__(None, None, None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, failure: BaseException | None, __: object) -> None:
        unraised = self._failures.current
        await asyncio.wrap_future(self._io.close())
        self._io.join()
        if not interrupts(failure):
            self._failures.raise_since(unraised)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, failure: BaseException | None, __: object) -> None:
        unraised = self._failures.current
        self._io.close()
        self._io.join()
        if not interrupts(failure):
            self._failures.raise_since(unraised)
