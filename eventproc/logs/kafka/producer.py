"""The producer: idempotent writes with acks=all, for `Log.submit`, plain writers and transactions.

    Producer.submit      hands the events to their partition, and later reports the outcome
    PartitionQueue       keeps a partition's order and sequence numbers (partition_queue.py)
    PartitionSender      decides when it sends, and how it recovers (partition_sender.py)
    BrokerSender         combines the partitions' batches into requests (broker_sender.py)

All of it runs on the log's loop. Partitions share only the producer id and the connections, and each recovers
by itself. A task exists only while there is work for it, and `Producer.close` awaits them all.
"""

import asyncio
import itertools
from collections.abc import Coroutine, Mapping, Sequence

from aiokafka.protocol.transaction import InitProducerIdRequest

from eventproc.logs.base import IN_DOUBT, NOT_STORED, Outcome, Part, SendCallback, amended
from eventproc.logs.chain import ChainLink
from eventproc.logs.kafka.broker_sender import BrokerSender
from eventproc.logs.kafka.cluster import Cluster, SharedLookup
from eventproc.logs.kafka.connection import Address
from eventproc.logs.kafka.encoding import ProducerId, Submission, check_sizes
from eventproc.logs.kafka.errors import check
from eventproc.logs.kafka.partition_sender import PartitionSender
from eventproc.logs.writer import LogWriter, Positions, TopicPartition, Writes
from eventproc.model.errors import EventProcError, FencedError, LogError
from eventproc.model.events import EventData


class Producer:
    """A transaction's producer gets its identity from the coordinator, and is closed after any failure."""

    def __init__(
        self,
        cluster: Cluster,
        linger: float = 0.0,
        transactional_id: str | None = None,
        identity: ProducerId | None = None,
    ) -> None:
        self.cluster = cluster
        self.transactional_id = transactional_id
        #: What a partition starts with.
        self.identity = identity
        self.closed = self.finds_invalid_event = False
        #: How many events of each partition the last `write` has stored, also if it failed.
        self.stored: dict[TopicPartition, int] = {}
        self._linger = linger
        self._slot = "produce"
        self._partitions: dict[TopicPartition, PartitionSender] = {}
        self._senders: dict[tuple[Address, str], BrokerSender] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._outcomes: list[tuple[SendCallback, Sequence[int | None], EventProcError | None]] = []
        self._spent_ids: set[int | None] = set()
        self._renew_identity = SharedLookup(self._unspent_identity)

    def submit(
        self,
        topic: str,
        partition: int,
        events: Sequence[EventData],
        done: SendCallback,
        link: ChainLink | None = None,
    ) -> None:
        self.submit_together(topic, ((partition, events, done),), link)

    def submit_together(self, topic: str, parts: Sequence[Part], link: ChainLink | None = None) -> None:
        if self.cluster.settings.max_request_bytes:
            try:
                every_event = itertools.chain.from_iterable(events for _, events, _ in parts)
                check_sizes(self.cluster.settings, topic, every_event, self.transactional_id)
            except LogError as error:
                if link:
                    link.fail()
                for _, _, done in parts:
                    self._call_later(done, (), error)
                return
        for partition, events, done in parts:
            if self.closed or not events:
                self.report(Submission(events, done, link), _closed() if events else None, False)
                continue
            if not (sender := self._partitions.get(place := (topic, partition))):
                sender = self._partitions[place] = PartitionSender(self, place, self._linger)
            sender.submit(Submission(events, done, link))

    def hurry(self) -> None:
        if self._linger:
            for sender in self._partitions.values():
                sender.hurry()

    async def write(self, writes: Writes, slot: str) -> dict[TopicPartition, Sequence[int | None]]:
        """For a writer. Return the offsets of each partition's events.

        A failure or a cancellation closes the producer, so that nothing more of the write is sent.
        """
        self._slot, self.finds_invalid_event, self.stored = slot, True, {}
        places = {(topic, partition): Outcome() for topic, events in writes.items() for partition in events}
        try:
            for (topic, partition), outcome in places.items():
                self.submit(topic, partition, writes[topic][partition], outcome)
            outcomes = [await outcome.future for outcome in places.values()]
            self.stored = {place: len(offsets) for place, (offsets, _) in zip(places, outcomes, strict=True)}
            if errors := [error for _, error in outcomes if error]:
                raise min(errors, key=lambda error: not isinstance(error, FencedError))
        except BaseException:
            await self.close()
            raise
        return {place: offsets for place, (offsets, _) in zip(places, outcomes, strict=True)}

    async def close(self) -> None:
        self.closed = True
        for sender in self._partitions.values():
            sender.close(_closed())
        for task in self._tasks:
            task.cancel()
        self._call_back()
        if self._tasks:
            await asyncio.wait(self._tasks)

    # What the partitions call.

    async def identity_other_than(self, spent_id: int | None) -> ProducerId:
        self._spent_ids.add(spent_id)
        return await self._renew_identity()

    def sender(self, address: Address, *, slow: bool) -> BrokerSender:
        """A broker serves a connection's requests one by one, so slow partitions get their own connection."""
        key = address, f"{self._slot}-slow" if slow else self._slot
        if key not in self._senders:
            self._senders[key] = BrokerSender(self.cluster, *key, self.transactional_id, self.spawn)
        return self._senders[key]

    def spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        """Not by the loop's task factory: an eager task would write its request ahead of its maker's."""
        self._tasks.add(task := asyncio.Task(work, name="eventproc-produce"))
        task.add_done_callback(self._tasks.discard)
        return task

    def report(self, submission: Submission, error: EventProcError | None, in_doubt: bool) -> None:
        """Only a submission's first report counts."""
        done, submission.done = submission.done, None
        if done:
            if error and submission.link:
                submission.link.fail()
            if error and not self.transactional_id:
                error = _with_outcome(error, len(submission.offsets), in_doubt)
            self._call_later(done, submission.offsets, error)

    async def _unspent_identity(self) -> ProducerId:
        if not self.identity or self.identity[0] in self._spent_ids:
            reply = await self.cluster.brokers.send_to_any(InitProducerIdRequest(None, 0))
            check(reply.error_code, "start an idempotent producer")
            self.identity = reply.producer_id, reply.producer_epoch
        return self.identity

    def _call_later(
        self, done: SendCallback, offsets: Sequence[int | None], error: EventProcError | None
    ) -> None:
        """A callback may submit more, so none runs while a partition's state is changing."""
        if not self._outcomes:
            asyncio.get_running_loop().call_soon(self._call_back)
        self._outcomes.append((done, offsets, error))

    def _call_back(self) -> None:
        outcomes, self._outcomes = self._outcomes, []
        for done, offsets, error in outcomes:
            try:
                done(offsets, error)
            except Exception as bug:  # the others still get their outcomes
                context = {"message": "a send's callback raised", "exception": bug}
                asyncio.get_running_loop().call_exception_handler(context)


def _closed() -> LogError:
    return LogError("the connection to the log was closed before the send had finished")


def _with_outcome(error: EventProcError, stored: int, in_doubt: bool) -> EventProcError:
    if in_doubt:
        return amended(error, IN_DOUBT)
    return amended(error, NOT_STORED) if stored or isinstance(error, LogError) else error


def ends_of(offsets: Mapping[TopicPartition, Sequence[int | None]]) -> dict[TopicPartition, int]:
    """The offset after each partition's last event, where the broker reported it."""
    return {place: last + 1 for place, each in offsets.items() if (last := each[-1]) is not None}


def check_writes(cluster: Cluster, writes: Writes, transactional_id: str | None = None) -> None:
    for topic, events in writes.items():
        check_sizes(cluster.settings, topic, itertools.chain(*events.values()), transactional_id)


class PlainWriter(LogWriter):
    """Has a producer of its own, so that it waits for no other writer, and stops sending when cancelled."""

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(None, None)
        self._cluster, self._producer = cluster, Producer(cluster)

    async def _start(self) -> None:
        if self._producer.closed:
            self._producer = Producer(self._cluster)

    async def _write(self, writes: Writes, positions: Positions) -> dict[TopicPartition, int]:
        check_writes(self._cluster, writes)
        ends: dict[TopicPartition, int] = {}
        with self._cluster.pool.write_slot() as slot:
            for topic, events in writes.items():
                try:
                    ends |= ends_of(await self._producer.write({topic: events}, slot))
                finally:
                    self.stored = {**self.stored, **self._producer.stored}
        return ends
