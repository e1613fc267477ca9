"""Makes and fills topics, on Kafka and in the embedded log."""

import asyncio
import itertools
import random
import re
import sys
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.partitioner import DefaultPartitioner

from benchmarks import framed_orders, workload
from eventproc import EventData, EventHubClient, EventPosition, TopicExistsError

PREFIX = "eventproc-bench"
#: The default of Java's producer and of aiokafka's. Larger batches flatter a reader written in Python.
BATCH_BYTES = 16_384

_BATCH_HEADER = 61
_FRAMING = 10
_TOPIC_EXISTS = 36
_WRITERS = 8
_COMMITS_PER_ABORT = 10

_Batch = tuple[int, list[tuple[bytes, bytes]]]


@dataclass(frozen=True)
class Content:
    partitions: int
    per_partition: int
    batch_bytes: int
    body_bytes: int = workload.BODY_BYTES
    compression: str | None = None
    #: No key comes twice. These are not placed by their hashes, which would take minutes.
    unique_keys: bool = False
    #: "avro" or "protobuf", for orders in a registry's format. Then `body_bytes` is their longest.
    format: str | None = None
    #: Bodies are filled with items, and not with spaces.
    itemized: bool = False
    headers: bool = False
    #: Each transaction writes one batch to each partition. Aborted ones come on top of `per_partition`.
    transactions: bool = False
    #: How many keys there are to choose from, unless they are unique.
    keys: int = workload.KEYS
    #: Ends the name, for a second topic with the same events.
    suffix: str = ""

    @property
    def name(self) -> str:
        shape = f"{self.partitions}x{self.per_partition}x{self.body_bytes}"
        return (
            f"{PREFIX}-{shape}-{self.batch_bytes}-{self.compression or 'plain'}"
            + "-unique" * self.unique_keys
            + "-itemized" * self.itemized
            + "-headers" * self.headers
            + "-transactions" * self.transactions
            + (f"-{self.format}" if self.format else "")
            + f"-{self.keys}-keys" * (self.keys != workload.KEYS)
            + self.suffix
        )

    @property
    def events(self) -> int:
        return self.partitions * self.per_partition

    @property
    def per_batch(self) -> int:
        key = workload.unique_key(0) if self.unique_keys else workload.key(self.keys - 1)
        headers = sum(len(name) + len(value) + 2 for name, value in self.headers_of(0))
        size = self.body_bytes + len(key) + headers + _FRAMING
        return max(1, (self.batch_bytes - _BATCH_HEADER) // size)

    @property
    def transacted(self) -> int:
        """How many of a partition's batches are in committed transactions.

        The last is in none, since readers differ on whether they go past a final marker.
        """
        return (self.per_partition - 1) // self.per_batch * self.transactions

    @property
    def end(self) -> int:
        """Each partition's end offset. Markers and aborted events have offsets too."""
        aborted = self.transacted // _COMMITS_PER_ABORT
        return self.per_partition + self.transacted + aborted * (self.per_batch + 1)

    def headers_of(self, number: int) -> list[tuple[str, bytes]]:
        return workload.headers(number) if self.headers else []

    def __str__(self) -> str:
        full = f"in batches of {round(self.batch_bytes / 1024, 1):,g} KiB ({self.per_batch:,} events)"
        batches = full if self.per_batch > 1 else "one in each batch"
        return (
            f"{self.events:,} keyed events of {'up to ' * bool(self.format)}{self.body_bytes:,} bytes in "
            f"{self.partitions:,} partitions, "
            f"{batches}, {self.compression or 'uncompressed'}"
            + ", with five headers each"
            * self.headers
            + f". {_WRITERS} producers wrote a batch to each partition in each transaction, and aborted one "
            f"for every {_COMMITS_PER_ABORT} that they committed" * self.transactions
        )

    def batches(self) -> Iterator[_Batch]:
        """Full batches, as a busy producer writes them. Left to a timer, their size would follow the load."""
        keys, rng, first = _keys_by_partition(self.partitions, self.keys), random.Random(0), 0
        for offset in range(0, self.per_partition, self.per_batch):
            count = min(self.per_batch, self.per_partition - offset)
            for partition in range(self.partitions):
                numbers = range(first, first + count)
                if self.format:
                    bodies = [framed_orders.body(self.format, n) for n in numbers]
                elif self.itemized:
                    bodies = [workload.itemized(n, self.body_bytes) for n in numbers]
                else:
                    bodies = [workload.body(n).ljust(self.body_bytes) for n in numbers]
                if self.unique_keys:
                    chosen = [workload.unique_key(n) for n in numbers]
                else:
                    chosen = rng.choices(keys[partition], k=count)
                yield partition, list(zip(chosen, bodies, strict=True))
                first += count


def _keys_by_partition(partitions: int, at_least: int) -> list[list[bytes]]:
    """Keys that Java's partitioner puts in each partition."""
    keys: list[list[bytes]] = [[] for _ in range(partitions)]
    numbers, place = list(range(partitions)), DefaultPartitioner()
    for number in itertools.count():
        if number >= at_least and all(keys):
            break
        keys[place(workload.key(number), numbers, numbers)].append(workload.key(number))
    return keys


@asynccontextmanager
async def _admin(address: str) -> AsyncIterator[AIOKafkaAdminClient]:
    admin = AIOKafkaAdminClient(bootstrap_servers=address, request_timeout_ms=120_000)
    try:
        await admin.start()
        yield admin
    finally:
        await admin.close()


async def relay_ports(address: str) -> tuple[int, int]:
    """The port that the broker's listener for proxies advertises, and the one that it is bound to."""
    async with _admin(address) as admin:
        node = (await admin.describe_cluster())["brokers"][0]["node_id"]
        (reply,) = await admin.describe_configs([ConfigResource(ConfigResourceType.BROKER, str(node))])
    settings = {name: value or "" for name, value, *_ in reply.resources[0][-1]}
    advertised, bound = (
        re.search(r"PROXIED://127\.0\.0\.1:(\d+)", settings.get(name, ""))
        for name in ("advertised.listeners", "listeners")
    )
    if not (advertised and bound):
        raise RuntimeError(f"{address} has no listener for a relay: use python -m benchmarks.serve")
    return int(advertised[1]), int(bound[1])


async def create(address: str, name: str, partitions: int) -> bool:
    """Return whether the topic is new."""
    async with _admin(address) as admin:
        reply = await admin.create_topics([NewTopic(name, partitions, 1)])
    _, code, *details = reply.topic_errors[0]
    if code not in (0, _TOPIC_EXISTS):
        raise RuntimeError(f"cannot create topic {name}: error {code} {details}")
    return not code


async def delete(address: str, *names: str) -> None:
    async with _admin(address) as admin:
        await admin.delete_topics(list(names))


async def containing(address: str, text: str) -> list[str]:
    """The topics that have `text` in their names."""
    async with _admin(address) as admin:
        return [name for name in await admin.list_topics() if text in name]


async def count(address: str, name: str, partitions: int) -> int:
    """How many events the topic holds. This waits until every partition has a leader."""
    everything = [TopicPartition(name, number) for number in range(partitions)]
    async with AIOKafkaConsumer(bootstrap_servers=address, request_timeout_ms=120_000) as consumer:
        ends, firsts = await consumer.end_offsets(everything), await consumer.beginning_offsets(everything)
    return sum(ends.values()) - sum(firsts.values())


async def committed(address: str, name: str, partitions: int) -> list[tuple[bytes, bytes]]:
    """The keys and bodies that a read_committed consumer gets."""
    everything, found = [TopicPartition(name, number) for number in range(partitions)], []
    # The true ends, since the markers of a transaction are written after its commit has returned.
    async with AIOKafkaConsumer(bootstrap_servers=address) as consumer:
        ends = await consumer.end_offsets(everything)
    async with AIOKafkaConsumer(
        bootstrap_servers=address, isolation_level="read_committed", auto_offset_reset="earliest"
    ) as consumer:
        consumer.assign(everything)
        deadline = time.monotonic() + 120
        for partition, end in ends.items():
            while await consumer.position(partition) < end:
                if time.monotonic() > deadline:
                    raise RuntimeError(f"cannot read {name} to its end: was a transaction left open?")
                for records in (await consumer.getmany(timeout_ms=50)).values():
                    found += [(record.key, record.value) for record in records]
    return found


def digest(events: Iterable[tuple[bytes, bytes]]) -> tuple[int, int]:
    """A count, and a checksum that ignores order."""
    hashes = list(map(hash, events))
    return len(hashes), sum(hashes)


async def fill_kafka(address: str, content: Content) -> None:
    """Written by aiokafka, so that no change to eventproc's producer can change what the readers get."""
    await create(address, content.name, content.partitions)
    held = await count(address, content.name, content.partitions)
    if held == content.end * content.partitions:
        return
    if held:  # an earlier fill was cut short
        await delete(address, content.name)
        while not await create(address, content.name, content.partitions):
            await asyncio.sleep(0.5)
        await count(address, content.name, content.partitions)
    print(f"filling Kafka with {content}", file=sys.stderr)
    batches, numbers, turns = content.batches(), itertools.count(), iter(range(1, content.transacted + 1))
    new_producer = partial(
        AIOKafkaProducer,
        bootstrap_servers=address,
        enable_idempotence=True,
        max_batch_size=content.batch_bytes,
        compression_type=content.compression,
    )

    async def write(producer: AIOKafkaProducer, some: Iterable[_Batch]) -> None:
        sent = []
        for partition, records in some:
            batch = producer.create_batch()
            for key, body in records:
                headers = content.headers_of(next(numbers))
                if batch.append(key=key, value=body, timestamp=None, headers=headers) is None:
                    raise RuntimeError(f"{content.per_batch} events do not fit in a batch")
            sent.append(await producer.send_batch(batch, content.name, partition=partition))
        await asyncio.gather(*sent)

    async def transact(writer: int) -> None:
        async with new_producer(transactional_id=f"{content.name}-{writer}") as producer:
            for turn in turns:
                some = list(itertools.islice(batches, content.partitions))
                if turn % _COMMITS_PER_ABORT == 0:
                    await producer.begin_transaction()
                    # Shorter bodies, so that a reader's total shows any that it was given.
                    await write(producer, [(at, [(key, body[1:]) for key, body in r]) for at, r in some])
                    await producer.abort_transaction()
                async with producer.transaction():
                    await write(producer, some)

    if content.transacted:
        await asyncio.gather(*map(transact, range(_WRITERS)))
        rest = content.per_partition - content.transacted * content.per_batch
        async with asyncio.timeout(60):  # markers are written after their commit has returned
            while await count(address, content.name, content.partitions) < (
                (content.end - rest) * content.partitions
            ):
                await asyncio.sleep(0.1)
    async with new_producer() as producer:
        await write(producer, batches)


async def create_embedded(url: str, name: str, partitions: int) -> None:
    async with EventHubClient(url, name) as client:
        await client.create_topic(partitions)


async def read_embedded(url: str, name: str) -> list[tuple[bytes, bytes]]:
    found = []
    async with EventHubClient(url, name) as client:
        for partition in await client.get_partition_ids():
            if end := (await client.get_partition_properties(partition)).end_offset:
                async with client.create_consumer("check", partition, EventPosition.earliest()) as consumer:
                    found += [(each.key, each.body) for each in await consumer.receive_batch(end, 30)]
    return found


async def fill_embedded(url: str, content: Content) -> None:
    """With the same batches as on Kafka, several to a send."""
    async with EventHubClient(url, content.name) as client:
        with suppress(TopicExistsError):
            await client.create_topic(content.partitions)
        last = await client.get_partition_properties(content.partitions - 1)
        if last.end_offset == content.per_partition:
            return
        if (await client.get_partition_properties(0)).end_offset:
            raise RuntimeError(f"an earlier fill of {url} was cut short: remove that directory")
        print(f"filling the embedded log with {content}", file=sys.stderr)
        batches = content.batches()
        while several := list(itertools.islice(batches, workload.PARTITIONS)):
            await client.send(EventData(body, key) for _, records in several for key, body in records)
