"""Serdes on processors, clients and the harness, with and without a schema registry."""

import asyncio
from dataclasses import dataclass

import pytest
from opentelemetry.sdk.trace import TracerProvider

from eventproc import (
    CloseReason,
    ConfigurationError,
    EventData,
    EventHubClient,
    EventPosition,
    EventProcessor,
    EventProcessorBuilder,
    FailurePolicy,
    PartitionProcessor,
    RegistryError,
    SchemaRegistry,
    SerdeError,
    Serdes,
)
from eventproc.model.registry import fetches
from eventproc.testing import ProcessorHarness
from tests.conftest import on_logs
from tests.support import cli as support
from tests.support.helpers import QUICK, checkpoint, run_to_end, stored_record, until

cli = support.cli
SCHEMA = {"type": "record", "name": "Order", "fields": [{"name": "id", "type": "long"}]}
DISCARD = FailurePolicy(retries=0, then="dead_letter", dead_letter_topic="dead")
either_guarantee = pytest.mark.parametrize("exactly_once", [False, True])


@dataclass
class Order:
    id: int


@dataclass
class Invoice:
    number: str


TYPED = {"value_serde": Serdes.of(Order), "key_serde": Serdes.long}


@pytest.fixture
def avro(registry, monkeypatch):
    monkeypatch.setattr(fetches, "FAILURE_KEPT", 0)
    return Serdes.avro(SchemaRegistry(registry.url), SCHEMA)


def framed(schema_id, number):
    return EventData(schema_id.to_bytes(5) + bytes([number * 2]))


def reader(kind="async"):
    class Reader(PartitionProcessor):
        def take(self, event):
            self.calls.append(event.offset)
            self.values.append(event.value)
            self.update_checkpoint(event)

        async def close(self, reason):
            self.closes.append(reason)

    class Async(Reader):
        async def process_event(self, event):
            self.take(event)

    class Batched(Reader):
        def process_events(self, events):
            for event in events:
                self.take(event)

    Reader.calls, Reader.values, Reader.closes = [], [], []
    return Batched if kind == "batched" else Async


def handler(handle):
    class Handler(PartitionProcessor):
        async def process_event(self, event):
            await handle(self, event)
            self.update_checkpoint(event)

    return Handler


async def read(client, count, partition=0):
    async with client.create_consumer("g", partition, EventPosition.earliest()) as consumer:
        events = await consumer.receive_batch(count, max_wait=30)
    assert (len(events), (await client.get_partition_properties(partition)).end_offset >= count) == (
        count,
        True,
    )
    return events


async def ids(client, count):
    return [event.value["id"] for event in await read(client, count)]


@on_logs()
async def test_a_processor_reads_and_sends_with_the_serdes_of_its_client(url, topic, manager):
    async def double(self, event):
        await self.send(EventData.of(Order(event.value.id * 2), event.decoded_key + 1), topic=f"{topic}-out")

    async with (
        EventHubClient(url, topic, **TYPED) as client,
        EventHubClient(url, f"{topic}-out", **TYPED) as out,
    ):
        await asyncio.gather(client.create_topic(), out.create_topic())
        await client.send(EventData.of(Order(n), key=n) for n in (1, 2))
        await run_to_end(client, handler(double), manager)
        assert [(it.decoded_key, it.value) for it in await read(out, 2)] == [(2, Order(2)), (3, Order(4))]


async def test_the_builder_takes_serdes_and_refuses_what_is_none(client, url, topic, manager):
    await client.create_topic()
    await client.send(EventData('{"id": 1}', (7).to_bytes(8)))
    seen = []

    async def note(self, event):
        seen.append((event.decoded_key, event.value))

    builder = EventProcessorBuilder().connection_string(url, topic).consumer_group("g")
    builder.partition_processor_factory(handler(note)).stop_at(EventPosition.latest())
    async with (
        builder.value_serde(Serdes.of(Order)).key_serde(Serdes.long).build().running(manager) as running
    ):
        await running.wait()
    assert seen == [(7, Order(1))]
    with pytest.raises(ConfigurationError, match=r"value_serde must be one of Serdes"):
        builder.value_serde(Order).build()


async def in_transaction(client, event, **to):
    async with client.create_producer().transaction() as transaction:
        await transaction.send(event, **to)


async def in_blocking_transaction(client, event, **to):
    with client.create_producer().transaction() as transaction:
        transaction.send_blocking(event, **to)


async def blocking(call, event, **to):
    call(event, **to)


SENDS = {
    "send": lambda client, event, **to: client.send(event, **to),
    "enqueue": lambda client, event, **to: client.enqueue([event], **to),
    "send_blocking": lambda client, event, **to: blocking(client.send_blocking, event, **to),
    "enqueue_blocking": lambda client, event, **to: blocking(client.enqueue_blocking, event, **to),
    "named": lambda client, event, **to: client.create_producer(transactional_id="p").send(event, **to),
    "transaction": in_transaction,
    "blocking transaction": in_blocking_transaction,
}


@pytest.mark.parametrize("send", SENDS.values(), ids=SENDS)
async def test_every_send_of_a_client_encodes_at_the_call_for_its_topic(send, url, registry, avro):
    async with (
        EventHubClient(url, "a", value_serde=avro) as one,
        EventHubClient(url, "b", value_serde=avro) as b,
    ):
        await b.create_topic()
        with registry.away(503), pytest.raises(RegistryError):
            await send(one, EventData.of({"id": 0}), topic="b")
        with pytest.raises(SerdeError, match="topic 'b'"):
            await send(one, EventData.of({"id": "x"}), topic="b")
        await send(one, EventData.of(value := {"id": 1}), topic="b")
        value["id"] = 2
        await one.flush()
        assert (await ids(b, 1), list(registry.subjects)) == ([1], ["b-value"])


async def test_a_key_picks_its_partition_once_it_is_encoded(url):
    async with EventHubClient(url, "t", **TYPED) as client:
        await client.create_topic(partitions=16)
        typed = await client.send(EventData.of(Order(0), key=n) for n in range(20))
        raw = await client.send(EventData("{}", n.to_bytes(8)) for n in range(20))
    assert [it.partition_id for it in typed] == [it.partition_id for it in raw]


async def test_sends_that_wait_for_a_schema_keep_their_order_and_their_values(url, registry, avro):
    async with EventHubClient(url, "t", value_serde=avro) as client:
        await client.create_topic()
        with registry.slow():
            events = EventData.of(value := {"id": 1}), EventData.of({"id": 9}), framed(1, 2)
            first, cancelled, raw = (asyncio.create_task(client.send(event)) for event in events)
            await until(lambda: registry.requests)
            value["id"] = 8
            cancelled.cancel()
        await asyncio.gather(first, raw, client.send(EventData.of({"id": 3})))
        assert await ids(client, 3) == [1, 2, 3]


async def test_a_transaction_keeps_a_send_that_waits_for_a_schema_and_is_not_awaited(url, registry, avro):
    async with EventHubClient(url, "t", value_serde=avro) as client:
        await client.create_topic()
        with registry.away(503), pytest.raises(RegistryError):
            async with client.create_producer().transaction() as transaction:
                transaction.send(EventData.of({"id": 8})).close()
                await transaction.send(framed(1, 9))
        async with client.create_producer().transaction() as transaction:
            transaction.send(EventData.of(value := {"id": 1})).close()
            value["id"] = 7
            await transaction.send(framed(1, 2))
        assert await ids(client, 2) == [1, 2]


async def test_a_consumer_hands_over_only_events_whose_schemas_it_has(url, registry, avro):
    known = registry.register("t-value", SCHEMA)
    async with EventHubClient(url, "t", value_serde=avro) as client:
        await client.create_topic()
        await client.send([framed(known, 1), framed(known + 1, 2)])
        async with client.create_consumer("g", 0, EventPosition.earliest()) as consumer:
            assert [it.value for it in await consumer.receive_batch(2, max_wait=30)] == [{"id": 1}]
            with pytest.raises(RegistryError, match=r"t/0 offset 1: .*no schema with id"):
                await consumer.receive_batch(2)
            registry.register("t-value", SCHEMA | {"doc": "newer"})
            assert [it.value for it in await consumer.receive_batch(2)] == [{"id": 2}]


@pytest.mark.parametrize("batched", [False, True])
async def test_a_retry_gets_a_value_that_the_failed_call_has_not_changed(batched):
    totals = []

    def add_tax(event):
        event.value["total"] *= 2
        totals.append(event.value["total"])
        if len(totals) < 3:
            raise TimeoutError

    class Single(PartitionProcessor):
        async def process_event(self, event):
            add_tax(event)

    class Batched(PartitionProcessor):
        async def process_events(self, events):
            add_tax(events[0])

    async with ProcessorHarness(Batched if batched else Single) as harness:
        await harness.send(EventData.of({"total": 5}))
        await harness.advance(10)
    assert totals == [10, 10, 10]


async def test_a_received_event_is_sent_on_as_its_bytes():
    async def forward(self, event):
        event.value.id = 9
        await self.send([event, EventData.of(event.value)], topic="out")

    async with ProcessorHarness(handler(forward), **TYPED) as harness:
        await harness.send(EventData('{"id": 1, "more": 2}'))
        assert [it.body for it in harness.sent()] == [b'{"id": 1, "more": 2}', b'{"id":9}']


def test_a_bad_body_is_dead_lettered_and_a_plain_handler_sends_another_type():
    class Billing(PartitionProcessor):
        def process_event(self, event):
            invoice = Invoice(f"no. {event.value.id}")
            self.send_blocking(EventData.of(invoice, value_serde=Serdes.of(Invoice)), topic="invoices")

    policy = FailurePolicy(retries=0, then="dead_letter", dead_letter_topic="dead", on=SerdeError)
    with ProcessorHarness(Billing, on_failure=policy, **TYPED) as harness:
        harness.send_blocking([EventData('{"id": "x"}'), EventData.of(Order(1))])
        assert [it.value for it in harness.sent()] == [Invoice("no. 1")]
        (letter,) = harness.dead_letters
    assert b"$.id" in letter.headers["eventproc.dead_letter.error"]


@pytest.mark.parametrize("kind", ["async", "batched", "concurrent"])
async def test_a_registry_that_is_away_parks_before_the_handler_sees_the_event(kind, registry, avro):
    old, new = (registry.register("events-value", SCHEMA | {"doc": doc}) for doc in "ab")
    options = {
        "value_serde": avro,
        "on_failure": DISCARD,
        "key_concurrency": 4 if kind == "concurrent" else None,
    }
    async with ProcessorHarness(seen := reader(kind), **options) as harness:
        await harness.send(framed(old, 0))
        with registry.away(503):
            await harness.send([framed(old, 1), framed(new, 2), framed(old, 3)])
            await harness.advance(100)
            status = harness.status()
            assert (status.state, status.position, type(status.error)) == ("parked", 2, RegistryError)
            assert seen.calls == [0, 1]
        await harness.advance(30)
        assert (harness.status().state, harness.status().error, harness.dead_letters) == ("running", None, [])
    assert (seen.calls, seen.values) == ([0, 1, 2, 3], [{"id": n} for n in range(4)])


async def test_a_partition_that_comes_to_a_fetch_which_has_just_failed_parks_too(registry, avro, monkeypatch):
    monkeypatch.setattr(fetches, "FAILURE_KEPT", 1000)
    async with ProcessorHarness(seen := reader(), partitions=2, key_serde=avro) as harness:
        for partition in 0, 1:
            await harness.send(EventData("1", framed(1, 0).body), partition)
            assert harness.status(partition).state == "parked"
    assert (seen.calls, len(registry.requests)) == ([], 1)


async def test_a_stop_does_not_wait_for_a_registry_that_hangs(client, topic, manager, registry, errors):
    await client.create_topic()
    await client.send(framed(registry.register("s", SCHEMA), 1))
    serde = Serdes.avro(SchemaRegistry(registry.url, timeout=1000))
    processor = EventProcessor(client, "g", seen := reader(), value_serde=serde, **QUICK)
    with registry.slow():
        async with processor.running(manager, errors):
            await until(lambda: registry.requests)
    assert (seen.calls, errors, checkpoint(manager, topic)) == ([], [], 0)
    assert seen.closes == [CloseReason.SHUTDOWN]


@pytest.mark.parametrize("key_concurrency", [None, 4])
async def test_an_operator_can_skip_an_event_with_an_unknown_schema(
    key_concurrency, cli, url, registry, avro, topic
):
    known = registry.register("s", SCHEMA)
    async with EventHubClient(url, topic, value_serde=avro, key_concurrency=key_concurrency) as client:
        await client.create_topic()
        await client.send([framed(known, 0), framed(99, 1), framed(known, 2)])
        async with EventProcessor(client, "g", seen := reader(), **QUICK).running(cli.store):
            await until(lambda: (stored_record(cli.store, topic) or {}).get("parked_on"))
            await cli("checkpoints", "skip", "--group=g", "--yes", "--offset=1")
            await until(lambda: checkpoint(cli.store, topic) == 3)
    assert seen.calls == [0, 2]


@either_guarantee
@pytest.mark.parametrize("style", ["awaited", "gathered", "forgotten", "on a thread"])
async def test_a_handlers_first_send_waits_for_its_schema_in_its_place(style, exactly_once, avro):
    calls = []

    async def send(self, event):
        calls.append(event.offset)
        value = {"id": event.offset * 2}
        events = EventData.of(value), framed(1, event.offset * 2 + 1)
        if style == "on a thread":
            await asyncio.to_thread(self.send_blocking, events, topic="out")
            return
        sends = [self.send(each, topic="out") for each in events]
        value["id"] = 50
        if style == "gathered":
            await asyncio.gather(*sends)
        for each in sends * (style != "gathered"):
            await each if style == "awaited" else each.close()

    async with ProcessorHarness(handler(send), value_serde=avro, exactly_once=exactly_once) as harness:
        await harness.send([EventData(None)] * 2)
        assert [it.value["id"] for it in harness.sent()] == [0, 1, 2, 3]
    assert (calls, harness.errors, harness.checkpoint()) == ([0, 1], [], 2)


@either_guarantee
@pytest.mark.parametrize("style", ["awaited", "in a task", "forgotten"])
async def test_a_send_loses_nothing_while_the_registry_is_away(style, exactly_once, registry, avro):
    tasks = []

    async def send(self, event):
        sending = self.send(EventData.of({"id": event.offset}), topic="out")
        if style == "in a task":
            tasks.append(asyncio.create_task(sending))
        else:
            await sending if style == "awaited" else sending.close()

    options = {"value_serde": avro, "exactly_once": exactly_once, "on_failure": DISCARD}
    async with ProcessorHarness(handler(send), **options) as harness:
        with registry.away(503):
            await harness.send([EventData(None)] * 2)
            await harness.advance(100)
            assert (harness.status().state, harness.checkpoint(), harness.sent()) == ("parked", 0, [])
        await harness.advance(30)
        assert [it.value["id"] for it in harness.sent()] == [0, 1]
    assert (harness.checkpoint(), harness.dead_letters) == (2, [])
    assert {type(error) for error in harness.errors} == {RegistryError}


@either_guarantee
@pytest.mark.parametrize("style", ["caught", "awaited", "forgotten"])
async def test_a_bad_value_in_the_first_send_fails_its_own_event(style, exactly_once, avro):
    caught = []

    async def send(self, event):
        sending = self.send(EventData.of({"id": event.offset or "x"}), topic="out")
        try:
            sending.close() if style == "forgotten" else await sending
        except SerdeError as error:
            if style != "caught":
                raise
            caught.append(error)

    options = {"value_serde": avro, "exactly_once": exactly_once, "on_failure": DISCARD}
    async with ProcessorHarness(handler(send), **options) as harness:
        await harness.send([EventData(None)] * 2)
        await harness.advance(100)
        assert [it.value["id"] for it in harness.sent()] == [1]
    assert (len(caught), len(harness.dead_letters)) == ((1, 0) if style == "caught" else (0, 1))
    assert harness.checkpoint() == 2


@either_guarantee
async def test_a_send_that_no_event_would_repeat_outlasts_the_registrys_outage(exactly_once, registry, avro):
    values = [{"id": 1}]

    class Idle(reader()):
        async def process_idle(self):
            if values:
                self.send(EventData.of(values.pop()), topic="out").close()

    async with ProcessorHarness(Idle, value_serde=avro, exactly_once=exactly_once) as harness:
        with registry.away(503):
            await harness.advance(20)
        assert (values, harness.sent()) == ([], [])
        await harness.advance(60)
        assert [it.value for it in harness.sent()] == [{"id": 1}]


@pytest.mark.parametrize("style", ["awaited", "in a group", "on a thread", "by a client", "behind another"])
async def test_a_time_out_while_a_send_waits_for_its_schema_is_not_the_events_fault(
    style, url, manager, registry, avro, errors
):
    async def send(self, _):
        if style == "in a group":
            async with asyncio.TaskGroup() as group:
                group.create_task(self.send(event, topic="out"))
        elif style == "on a thread":
            await asyncio.to_thread(self.send_blocking, event, topic="out")
        else:
            await (self if style == "awaited" else client).send(event, topic="out")

    event, policy = EventData.of({"id": 1}), FailurePolicy(retries=0, then="skip", timeout=0.5)
    async with EventHubClient(url, "t", value_serde=avro) as client, EventHubClient(url, "out") as out:
        await asyncio.gather(client.create_topic(), out.create_topic())
        await client.send(EventData(None))
        processor = EventProcessor(client, "g", handler(send), **QUICK | {"on_failure": policy})
        with registry.slow():
            ahead = [
                asyncio.create_task(client.send(event, topic="out")) for _ in range(style == "behind another")
            ]
            await processor.start(manager, errors)
            await until(lambda: errors.of(TimeoutError))
            status = processor.status().partitions["0"]
        await asyncio.gather(processor.stop(), *ahead)
    assert (status.state, checkpoint(manager, "t")) == ("parked", 0)


@either_guarantee
async def test_a_partition_that_is_given_up_while_a_send_waits_for_its_schema_loses_nothing(
    exactly_once, url, manager, registry, avro
):
    async def send(self, event):
        self.send(EventData.of({"id": event.offset}), topic="out").close()

    options = {
        "exactly_once": exactly_once,
        "load_balancing": QUICK["load_balancing"] | {"handoff_timeout": 0.1},
    }
    async with (
        EventHubClient(url, "t", value_serde=avro) as client,
        EventHubClient(url, "out", value_serde=avro) as out,
    ):
        await asyncio.gather(client.create_topic(), out.create_topic())
        await client.send([EventData(None)] * 2)
        with registry.slow():
            await (first := EventProcessor(client, "g", handler(send), **QUICK | options)).start(manager)
            await until(lambda: registry.requests)
            await first.stop(timeout=0.2)
            assert checkpoint(manager, "t") == 0
        await run_to_end(client, handler(send), manager, exactly_once=exactly_once)
        assert await ids(out, 2) == [0, 1]


async def test_checkpoint_in_waits_for_a_send_that_waits_for_its_schema(registry, avro):
    class Billing(PartitionProcessor):
        async def process_event(self, event):
            self.send(EventData.of({"id": event.offset}), topic="out").close()
            await self.checkpoint_in(None, event)

    async with ProcessorHarness(Billing, value_serde=avro, on_failure=DISCARD) as harness:
        with registry.away(503):
            await harness.send([EventData(None)] * 2)
            await harness.advance(100)
            assert (harness.checkpoint(), harness.sent()) == (0, [])
        await harness.advance(30)
        assert [it.value["id"] for it in harness.sent()] == [0, 1]
    assert (harness.checkpoint(), harness.dead_letters) == (2, [])


async def test_a_harness_asks_the_registry_again_once_its_own_clock_has_moved(registry, avro, monkeypatch):
    monkeypatch.setattr(fetches, "FAILURE_KEPT", 1000)
    async with ProcessorHarness(seen := reader(), value_serde=avro) as harness:
        with registry.away(503):
            await harness.send(framed(registry.register("s", SCHEMA), 1))
        await harness.advance(1)
    assert seen.values == [{"id": 1}]


@pytest.mark.parametrize("kind", ["json", "of", "json_schema"])
async def test_the_bytes_of_a_json_key_are_not_encoded_again(kind, registry):
    serde = {
        "json": Serdes.json,
        "of": Serdes.of(str),
        "json_schema": Serdes.json_schema(SchemaRegistry(registry.url), str),
    }[kind]
    async with ProcessorHarness(reader(), key_serde=serde) as harness:
        with pytest.raises(SerdeError, match=r"pass event\.decoded_key"):
            await harness.send(EventData.of(1, key=b'"ann"'))


@either_guarantee
@on_logs("local")
async def test_a_send_that_waits_for_its_schema_carries_the_trace(exactly_once, url, manager, avro):
    async def send(self, event):
        await self.send(EventData.of(event.value, headers={"h": "1"}), topic="out")

    async with (
        EventHubClient(url, "t", value_serde=avro) as client,
        EventHubClient(url, "out", value_serde=avro) as out,
    ):
        await asyncio.gather(client.create_topic(), out.create_topic())
        await client.send(EventData.of({"id": n}) for n in range(2))
        await run_to_end(client, handler(send), manager, exactly_once=exactly_once, tracing=TracerProvider())
        assert [(it.value["id"], [*it.headers]) for it in await read(out, 2)] == [
            (n, ["h", "traceparent"]) for n in range(2)
        ]
