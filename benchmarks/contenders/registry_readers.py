"""Both sides of the `registry` suite. They run in one virtualenv, so on the same fastavro and protobuf.

Each decodes every order, and reads its id. Neither gives Avro a reader's schema, which slows both.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from benchmarks.contenders.common import Orders, Source
from benchmarks.framed_orders import Order
from benchmarks.meter import Figures


def _handler(orders: Orders, format: str) -> Callable[[Any], None]:
    note = orders.note
    return (lambda order: note(order["id"])) if format == "avro" else (lambda order: note(order.id))


async def with_eventproc(source: dict[str, Any], registry: str, format: str) -> Figures:
    from benchmarks.contenders.with_eventproc import running
    from eventproc import EventData, PartitionProcessor, SchemaRegistry, Serdes

    topic, done, client = Source(**source), asyncio.Event(), SchemaRegistry(registry)
    handle = _handler(orders := Orders(topic, topic.events, done.set), format)
    serde = Serdes.avro(client) if format == "avro" else Serdes.protobuf(client, Order)

    class One(PartitionProcessor):
        async def process_event(self, event: EventData) -> None:
            handle(event.value)
            self.update_checkpoint(event)

    async with running(topic.address, topic.topic, One, value_serde=serde):
        await done.wait()
    return orders.figures()


def with_confluent(
    source: dict[str, Any], registry: str, format: str, at_once: int, settings: dict[str, Any]
) -> Figures:
    from confluent_kafka.schema_registry import SchemaRegistryClient
    from confluent_kafka.schema_registry.avro import AvroDeserializer
    from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer

    from benchmarks.contenders.with_confluent import bare_consumer

    topic, client = Source(**source), SchemaRegistryClient({"url": registry})
    handle = _handler(orders := Orders(topic, topic.events, lambda: None), format)
    # Given a registry, the Protobuf deserializer does more for each body. It needs none for a known class.
    decode = AvroDeserializer(client) if format == "avro" else ProtobufDeserializer(Order)
    left = topic.events
    consumer, partitions = bare_consumer(topic, settings)
    consumer.assign(partitions)
    while left:
        messages = consumer.consume(min(at_once, left), 1)
        for message in messages:
            handle(decode(message.value()))  # with a context, it works out a subject for each body
        left -= len(messages)
    return orders.figures()
