"""Plain confluent-kafka. Its reader joins no group and commits nothing."""

import threading
from queue import SimpleQueue
from typing import Any

from confluent_kafka import Consumer, Producer, TopicPartition

from benchmarks import workload
from benchmarks.contenders.callers import Callers
from benchmarks.contenders.common import Outbox, Source
from benchmarks.contenders.latency import Delays
from benchmarks.meter import Figures, Meter, verify

_SAFE = {"check.crcs": True, "isolation.level": "read_committed"}
_BARE = {"group.id": "unused", "enable.auto.commit": False, "enable.auto.offset.store": False}
_DURABLE = {"acks": "all", "enable.idempotence": True}


def bare_consumer(topic: Source, settings: dict[str, Any]) -> tuple[Consumer, list[TopicPartition]]:
    """A connected consumer, and the partitions to assign to it."""
    consumer = Consumer({"bootstrap.servers": topic.address} | _SAFE | _BARE | settings)
    consumer.list_topics(topic.topic, timeout=30)
    return consumer, [TopicPartition(topic.topic, number, 0) for number in range(topic.partitions)]


def read(source: dict[str, Any], at_once: int, settings: dict[str, Any], handler: str = "each") -> Figures:
    topic, meter, total = Source(**source), Meter(), 0
    consumer, partitions = bare_consumer(topic, settings)
    meter.start()
    consumer.assign(partitions)
    while (left := topic.size - total) > 0:
        # Asking for more than is left would sit out the time-out. An error would fail the verification.
        messages = consumer.consume(min(at_once, -(-left // topic.body_bytes)), 1)
        if handler == "headers":
            for message in messages:
                total += len(message.value())
                for _, value in message.headers():
                    total += len(value.decode())
        else:
            for message in messages:
                total += len(message.value())
        del messages  # or they would live through the next call
    meter.stop()
    topic.verify(total, [partition.offset for partition in consumer.position(partitions)])
    return meter.rates(topic.events)


def send(
    address: str,
    topic: str,
    outbox: dict[str, int],
    batched: bool,
    settings: dict[str, Any],
    waits: bool = False,
) -> Figures:
    """Unless it `waits` for each list, it waits only at the end.

    It has no delivery callback: the topic's checksum shows what arrived.
    """
    pending, meter = Outbox(**outbox), Meter()
    room = {"queue.buffering.max.messages": 0}  # no limit, so produce() never has to be tried again
    producer = Producer({"bootstrap.servers": address} | _DURABLE | room | settings)
    producer.produce(topic, b"connect")
    producer.flush()
    produce = producer.produce
    meter.start()
    for pairs in pending.lists():
        if batched:
            producer.produce_batch(topic, [{"key": key, "value": body} for key, body in pairs])
        else:
            for key, body in pairs:
                produce(topic, body, key)
        if waits:
            producer.flush()
        else:
            producer.poll(0)
    unsent = producer.flush()
    meter.stop()
    verify("events left unsent", unsent, 0)
    return meter.rates(outbox["events"])


def call(address: str, topic: str, load: dict[str, int], settings: dict[str, Any]) -> Figures:
    """One thread polls, and each caller waits for its own report. `flush()` would wait for everyone's."""
    producer = Producer({"bootstrap.servers": address} | _DURABLE | settings)

    def poll() -> None:
        while True:
            producer.poll(1)

    def send(key: bytes, body: bytes) -> None:
        report: SimpleQueue[object] = SimpleQueue()
        producer.produce(topic, body, key, on_delivery=lambda error, _: report.put(error))
        verify("a delivery's error", report.get(), None)

    threading.Thread(target=poll, daemon=True).start()
    return Callers(**load).on_threads(send)


async def delay(address: str, topic: str, settings: dict[str, Any], **traffic: Any) -> Figures:
    """It polls for one message at a time, since `consume` waits until it has as many as it asked for."""
    delays = Delays(address, topic, **traffic)
    consumer = Consumer({"bootstrap.servers": address} | _SAFE | _BARE | settings)
    consumer.assign([TopicPartition(topic, number, 0) for number in range(workload.PARTITIONS)])

    def receive() -> None:
        while True:
            if (message := consumer.poll(1)) is not None:
                delays.note(message.value())

    threading.Thread(target=receive, daemon=True).start()
    return await delays.measure()
