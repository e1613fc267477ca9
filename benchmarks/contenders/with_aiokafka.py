"""Plain aiokafka. Its readers join no group and commit nothing."""

import asyncio
import time
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition

from benchmarks import workload
from benchmarks.contenders.callers import Callers
from benchmarks.contenders.common import Outbox, Source
from benchmarks.contenders.latency import Delays
from benchmarks.meter import Figures, Meter

_SAFE = {"check_crcs": True, "isolation_level": "read_committed", "auto_offset_reset": "earliest"}
_DURABLE = {"acks": "all", "enable_idempotence": True}


async def read(source: dict[str, Any], settings: dict[str, Any]) -> Figures:
    topic, meter, total = Source(**source), Meter(), 0
    partitions = [TopicPartition(topic.topic, number) for number in range(topic.partitions)]
    async with AIOKafkaConsumer(bootstrap_servers=topic.address, **_SAFE, **settings) as consumer:
        await consumer.topics()
        meter.start()
        consumer.assign(partitions)
        while total < topic.size:
            for records in (await consumer.getmany(timeout_ms=1000)).values():
                for record in records:
                    total += len(record.value)
        meter.stop()
        topic.verify(total, [await consumer.position(partition) for partition in partitions])
    return meter.rates(topic.events)


async def send(address: str, topic: str, outbox: dict[str, int]) -> Figures:
    """It waits only at the end. Its CPU goes to each call: lingering and larger batches did no better."""
    pending, meter = Outbox(**outbox), Meter()
    async with AIOKafkaProducer(bootstrap_servers=address, **_DURABLE) as producer:
        await producer.send_and_wait(topic, b"connect")
        meter.start()
        for pairs in pending.lists():
            for key, body in pairs:
                await producer.send(topic, body, key)
        await producer.flush()
        meter.stop()
    return meter.rates(outbox["events"])


async def call(address: str, topic: str, load: dict[str, int], settings: dict[str, Any]) -> Figures:
    async with AIOKafkaProducer(bootstrap_servers=address, **_DURABLE, **settings) as producer:
        return await Callers(**load).on_tasks(lambda key, body: producer.send_and_wait(topic, body, key))


async def delay(address: str, topic: str, batched: bool, **traffic: Any) -> Figures:
    delays = Delays(address, topic, **traffic)

    async def receive() -> None:
        while batched:
            for records in (await consumer.getmany(timeout_ms=1000)).values():
                for record in records:
                    delays.note(record.value)
        async for record in consumer:
            delays.note(record.value)

    async with AIOKafkaConsumer(bootstrap_servers=address, **_SAFE) as consumer, asyncio.TaskGroup() as tasks:
        consumer.assign([TopicPartition(topic, number) for number in range(workload.PARTITIONS)])
        receiving = tasks.create_task(receive())
        figures = await delays.measure()
        receiving.cancel()
    return figures


async def send_steadily(address: str, topic: str, events: int, rate: int) -> Figures:
    """Each body has its number and the time of sending. A slow reply does not hold up the next send."""
    async with AIOKafkaProducer(bootstrap_servers=address, linger_ms=0, **_DURABLE) as producer:
        await producer.partitions_for(topic)
        began = time.monotonic()
        for number in range(events):
            await asyncio.sleep(began + number / rate - time.monotonic())
            body = (b"%d %d" % (number, time.monotonic_ns())).ljust(workload.BODY_BYTES)
            await producer.send(topic, body, workload.key(number % workload.KEYS))
    return {}
