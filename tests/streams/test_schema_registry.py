"""Registry serdes in topologies. Confluent's serializers write the inputs, and read the outputs."""

import json
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from datetime import time
from decimal import Decimal

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.serialization import SerializationContext
from google.protobuf.compiler.plugin_pb2 import Version

from eventproc import ConfigurationError, EventData, FailurePolicy, RegistryError, SchemaRegistry, SerdeError
from eventproc.logs.partitioner import Partitioner
from eventproc.model.keys import CANONICAL
from eventproc.model.serde import waiting_for_schemas
from eventproc.model.serde_forms import for_keys, for_state, for_stored_keys, layout_of
from eventproc.streams import JoinWindow, Serdes, StreamsBuilder, Windows
from eventproc.streams.engine.table_heads import TableHeads
from eventproc.streams.runtime import restorer, run_context
from eventproc.streams.topology import source_node
from eventproc.testing import TopologyTestDriver
from tests.conftest import on_logs
from tests.support.helpers import until
from tests.support.streams import at_rest

SKIP = FailurePolicy(retries=0, backoff=0.02, then="skip")


def record(name, /, *more, **fields):
    listed = [{"name": field, "type": kind} for field, kind in fields.items()]
    return {"type": "record", "name": name, "fields": [*listed, *more]}


KEY = record("Key", id="long")
#: The same keys under another id.
KEY_AGAIN = KEY | {"doc": "A customer"}
ORDER, CUSTOMER, BILL = (
    record("Order", cents="long"),
    record("Customer", name="string"),
    record("Bill", text="string"),
)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    """So that every first use of a schema takes the way of a slow registry."""
    monkeypatch.setattr(run_context, "_SCHEMA_PATIENCE", 0)
    monkeypatch.setattr(restorer, "_FIRST_RETRY", 0.02)
    monkeypatch.setattr("eventproc.model.registry.fetches.FAILURE_KEPT", 0.01)


class Avro:
    def __init__(self, registry):
        self.ours, self._theirs = (
            SchemaRegistry(registry.url, timeout=600),
            SchemaRegistryClient({"url": registry.url}),
        )

    def __call__(self, schema=None, **options):
        return Serdes.avro(self.ours, schema, **options)

    def write(self, schema, value):
        serializer = AvroSerializer(self._theirs, json.dumps(schema))
        return serializer(value, SerializationContext("given", "value"))

    def read(self, data):
        return AvroDeserializer(self._theirs)(data, SerializationContext("given", "value"))


@pytest.fixture
def avro(registry):
    return Avro(registry)


def bills(bench, avro, table="table"):
    builder = StreamsBuilder()
    customers = getattr(builder, table)(
        bench.other, name="customers", key_serde=avro(KEY), value_serde=avro()
    )
    orders = builder.stream(bench.source, key_serde=avro(), value_serde=avro())
    joined = orders.left_join(
        customers, lambda order, row: {"text": f"{row and row['name']} {order['cents']}"}
    )
    joined.to(bench.sink, key_serde=avro(KEY), value_serde=avro(BILL))
    return builder


async def send_customers_and_orders(bench, avro, count):
    for n in range(count):
        key = avro.write(KEY, {"id": n})
        await bench.send(avro.write(CUSTOMER, {"name": f"c{n}"}), key=key, topic=bench.other)
    for n in range(count):
        await bench.send(avro.write(ORDER, {"cents": n}), key=avro.write(KEY_AGAIN, {"id": n}))


async def billed(bench, avro, count):
    return sorted((avro.read(it.key)["id"], avro.read(it.body)["text"]) for it in await bench.output(count))


def states(app):
    return [task.state for task in app.status().tasks.values()]


@pytest.mark.parametrize("table", ["table", "global_table"])
async def test_keys_with_different_ids_join(bench, manager, registry, avro, errors, table):
    await bench.create(3)
    await send_customers_and_orders(bench, avro, 8)
    place = Partitioner().partition
    assert any(
        place(avro.write(KEY, {"id": n}), 3) != place(avro.write(KEY_AGAIN, {"id": n}), 3) for n in range(8)
    )
    async with bench.app(bills(bench, avro, table)).running(manager, errors) as app:
        assert await billed(bench, avro, 8) == [(n, f"c{n} {n}") for n in range(8)]
        await until(lambda: len(list(app.store("customers").items())) == 8)
        assert app.store("customers").get({"id": 5}) == {"name": "c5"}
    assert not errors
    assert set(registry.subjects) == {"given-value", f"{bench.sink}-key", f"{bench.sink}-value"}


def totals(bench, avro, key=KEY, order=ORDER):
    builder = StreamsBuilder()
    orders = builder.stream(bench.source, key_serde=avro(key), value_serde=avro(order))
    orders.group_by_key().reduce(
        lambda total, it: total | {"cents": total["cents"] + it["cents"]}, name="totals"
    )
    return builder


async def test_state_needs_no_registry_and_follows_the_readers_schema(bench, manager, registry, avro):
    await bench.create(3)
    for schema in KEY, KEY_AGAIN:
        for n in range(4):
            await bench.send(avro.write(ORDER, {"cents": 10}), key=avro.write(schema, {"id": n}))
    async with bench.app(totals(bench, avro)).running(manager) as app:
        await until(lambda: [it for _, it in app.store("totals").items()] == [{"cents": 20}] * 4)

    newer = record("Order", {"name": "currency", "type": "string", "default": "EUR"}, cents="long")
    registry.requests.clear()
    with registry.away():
        async with bench.app(totals(bench, Avro(registry), order=newer)).running(manager) as app:
            await at_rest(app, tasks=3)
            assert app.store("totals").get({"id": 3}) == {"cents": 20, "currency": "EUR"}
    assert registry.requests == []

    wider = record("Key", {"name": "zone", "type": "string", "default": ""}, id="long")
    with pytest.raises(ConfigurationError, match="zone"):  # or every total would start again from nothing
        await bench.app(totals(bench, avro, key=wider)).start(manager)


@pytest.mark.parametrize("table", ["table", "global_table"])
async def test_a_registry_that_is_away_drops_nothing(bench, manager, registry, avro, errors, table):
    await bench.create(1)
    await send_customers_and_orders(bench, avro, 3)
    app = bench.app(
        bills(bench, avro, table), on_failure=FailurePolicy(retries=50, backoff=0.01, then="skip")
    )
    with registry.away(503):
        await app.start(manager, errors)
        await until(lambda: len(errors) >= 2 and not app.status().healthy)
    try:
        assert await billed(bench, avro, 3) == [(n, f"c{n} {n}") for n in range(3)]
        assert not app.status().skipped and all("503" in str(error) for error, _ in errors)
        await until(lambda: app.status().healthy)
    finally:
        await app.stop()


async def test_a_tables_start_is_not_lost_while_the_registry_is_away(registry, avro):
    data = avro.write(ORDER, {"cents": 5000})
    source = source_node(None, "t", Serdes.text, avro(), lambda key, row: row["cents"], is_table=True)
    heads = TableHeads(source)
    heads.add(0, [EventData(data, "a"), EventData(b"\0\0\0\0\x63", "unknown id"), EventData("x", "garbage")])
    with waiting_for_schemas():
        with registry.away(503), pytest.raises(RegistryError):
            heads.earliest()

        def earliest():
            with suppress(RegistryError):
                return heads.earliest()

        assert await until(earliest) == 5000


@on_logs("memory", "kafka")
async def test_a_sink_that_waits_for_its_schema_repeats_no_state(bench, manager, avro, errors):
    await bench.create(2)
    for schema in KEY, KEY_AGAIN:
        for n in range(5):
            await bench.send(b"", key=avro.write(schema, {"id": n}))
    builder = StreamsBuilder()
    counts = builder.stream(bench.source, key_serde=avro(KEY)).group_by_key().count()
    counts.to_stream().to(bench.sink, value_serde=avro("long"))
    async with bench.app(builder).running(manager, errors) as app:
        await bench.output(10)
        await at_rest(app)
    found = sorted((avro.read(each.key)["id"], avro.read(each.body)) for each in await bench.events())
    assert found == [(n, count) for n in range(5) for count in (1, 2)] and not errors


async def test_a_step_that_wraps_the_wait_for_a_schema_has_not_failed(bench, manager, registry, avro, errors):
    serde, waits = avro(), []

    def decode(body):
        try:
            return str(serde.deserialize(body)["cents"])
        except RegistryError as error:
            waits.append(error)
        raise ExceptionGroup("all parts", waits[-1:])

    await bench.create(1)
    await bench.send(avro.write(ORDER, {"cents": 7}))
    builder = StreamsBuilder()
    builder.stream(bench.source, value_serde=Serdes.bytes).map_values(decode).to(
        bench.sink, value_serde=Serdes.text
    )
    async with AsyncExitStack() as stack:
        with registry.slow():
            await stack.enter_async_context(bench.app(builder).running(manager, errors))
            await until(lambda: waits)
        assert [each.body for each in await bench.output(1)] == [b"7"]
    assert not errors


def copying(bench, avro, schema=ORDER, **options):
    builder = StreamsBuilder()
    builder.stream(bench.source, value_serde=avro()).to(bench.sink, value_serde=avro(schema, **options))
    return builder


@pytest.mark.parametrize("fault", ["away", "unknown id", "not registered", "no subject", "another format"])
async def test_a_skip_policy_parks_for_the_registrys_faults(bench, manager, registry, avro, fault):
    await bench.create(1)
    await bench.send(b"\0\0\0\0\x63\2" if fault == "unknown id" else avro.write(ORDER, {"cents": 1}))
    if fault == "away":
        registry.require(token="another")
    if fault == "another format":
        registry.register(f"{bench.sink}-value", {"type": "object"}, "JSON")
    builder = copying(bench, avro, ORDER if fault == "not registered" else None, auto_register=False)
    async with bench.app(builder, on_failure=SKIP).running(manager) as app:
        await until(lambda: states(app) == ["parked"] or app.status().skipped)
        (task,) = app.status().tasks.values()
        assert isinstance(task.error, ConfigurationError if fault == "another format" else RegistryError)
        assert task.positions == {(bench.source, "0"): 0} and not task.skipped


async def test_a_body_that_cannot_be_read_is_the_records_fault(bench, manager, avro, errors):
    await bench.create(1)
    good = avro.write(ORDER, {"cents": 1 << 40})
    await bench.send(good[:-1], b"{}", good)
    async with bench.app(copying(bench, avro), on_failure=SKIP).running(manager, errors):
        assert [each.body for each in await bench.output(1)] == [good]
    assert len(errors.of(SerdeError)) == len(errors) == 2


@pytest.mark.parametrize("needed_by", ["source", "sink", "global table"])
async def test_a_slow_registry_holds_up_no_other_task_and_no_stop(bench, manager, registry, avro, needed_by):
    await bench.create(2)
    data, builder = avro.write(ORDER, {"cents": 1}), StreamsBuilder()
    stream = builder.stream(bench.source, value_serde=avro() if needed_by == "source" else Serdes.bytes)
    stream.map_values(lambda it: it and {"cents": 1}).to(bench.sink, value_serde=avro(ORDER))
    if needed_by == "global table":
        builder.global_table(bench.other, key_serde=avro())
    registry.requests.clear()
    with registry.slow():
        async with bench.app(builder).running(manager) as app:
            await at_rest(app)
            topic = bench.other if needed_by == "global table" else bench.source
            await bench.send(data, key=data, topic=topic, partition=0)
            await until(lambda: registry.requests)
            await bench.send(None, key="passes", partition=1)
            assert [each.key for each in await bench.output(1)] == [b"passes"]
    assert len(registry.requests) == 1


@dataclass(frozen=True)
class Point:
    major: int


def formats(client):
    """For each: a serde, and a function from a number to a value."""
    return {
        "avro": (Serdes.avro(client, record("V", major="int")), lambda n: {"major": n}),
        "avro class": (Serdes.avro(client, record("V", major="int"), type=Point), Point),
        "avro string": (Serdes.avro(client, '"string"'), str),
        "protobuf": (Serdes.protobuf(client, Version), lambda n: Version(major=n)),
        "json": (Serdes.json_schema(client, Point), Point),
    }


@pytest.mark.parametrize("name", ["avro", "avro class", "avro string", "protobuf", "json"])
async def test_every_kind_of_store_in_the_driver(registry, name):
    """It is async because the driver has to wait for schemas on a loop too."""
    serde, make = formats(SchemaRegistry(registry.url))[name]
    both, builder = {"key_serde": serde, "value_serde": serde}, StreamsBuilder()
    stream, other, table = (
        builder.stream("in", **both),
        builder.stream("other", **both),
        builder.table("rows", **both),
    )
    stream.group_by_key().reduce(lambda total, value: value, name="last").to_stream().to("last")
    stream.group_by_key().windowed_by(Windows.tumbling(10)).count().to_stream().to("windows")
    stream.select_key(lambda key, value: value).group_by_key(key_serde=serde).count(name="counts")
    stream.join(other, lambda left, right: right, window=JoinWindow(10)).to("pairs", value_serde=serde)
    stream.join(table, lambda value, row: row).to("found", value_serde=serde)
    stream.join(builder.global_table("all", **both), lambda value, row: row).to("global", value_serde=serde)
    table.group_by(lambda key, row: (row, key), **both).count(name="rows")

    driver = TopologyTestDriver(builder.build(), partitions=3)
    for topic, value in ("rows", 2), ("all", 3), ("other", 4), ("in", 5), ("in", 5):
        driver.send(topic, make(value), make(1), timestamp=1000)
    for topic, value in {"found": 2, "global": 3, "pairs": 4, "last": 5}.items():
        assert [each[:2] for each in driver.read(topic)] == [(make(1), make(value))] * 2, topic
    assert driver.read("windows")[-1][:2] == ((make(1), 0, 10_000), 2)
    assert list(driver.store("last").items()) == [(make(1), make(5))]
    assert (driver.store("counts").get(make(5)), driver.store("rows").get(make(2))) == (2, 1)
    topics = "in", "other", "rows", "all", "last", "pairs", "found", "global"
    assert set(registry.subjects) == {"windows-key"} | {f"{t}-{p}" for t in topics for p in ("key", "value")}


def test_avro_values_come_back_from_state_as_they_were(avro):
    price = {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}
    schema = record("Shop", price=price, opens={"type": "int", "logicalType": "time-millis"}, logo="bytes")
    builder = StreamsBuilder()
    builder.table("shops", name="shops", key_serde=Serdes.text, value_serde=avro(schema))
    driver, shop = (
        TopologyTestDriver(builder.build()),
        {"price": Decimal("1.50"), "opens": time(9), "logo": b"\xff"},
    )
    driver.send("shops", shop, "a")
    assert driver.store("shops").get("a") == shop


STORED = {
    "avro": (
        "store of plain data (major: number) to avro data 1",
        b"\xff\x81\xa5major\x01",
        b"\x07\x1e\xb1\xdf\x01\xff\x81\xa5major\x01",
    ),
    "avro class": (
        "store of plain data (major: number) to avro data 1",
        b"\xff\x81\xa5major\x01",
        b"\x07\x1e\xb1\xdf\x01\xff\x81\xa5major\x01",
    ),
    "avro string": ("store of plain data to avro data 1", b"1", b"\xeb\xebn\xab\x011"),
    "protobuf": (
        "store of protobuf data 1 (google.protobuf.compiler.Version) to protobuf data 1",
        b"Z$\xe1\xb5\x08\x01",
        b"Z$\xe1\xb5\x08\x01",
    ),
    "json": ("store of json (major) to json", b'{"major":1}', b'{"major":1}'),
}


def test_the_stored_formats(registry):
    """They are in users' changelogs, so they must not change."""
    found = {}
    for name, (serde, make) in formats(SchemaRegistry(registry.url)).items():
        keys, values = for_keys(for_stored_keys(serde), CANONICAL), for_state(serde)
        found[name] = layout_of("store", keys, values), keys.serialize(make(1)), values.serialize(make(1))
        assert keys.deserialize(STORED[name][1]) == values.deserialize(STORED[name][2]) == make(1)
    assert found == STORED


def test_a_text_key_joins_an_avro_string(avro):
    builder = StreamsBuilder()
    names = builder.table("names", key_serde=Serdes.text, value_serde=Serdes.text)
    builder.stream("in", key_serde=avro('"string"')).join(names, lambda _, name: name).to("out")
    driver = TopologyTestDriver(builder.build(), partitions=5)
    for key in "abcdef":
        driver.send("names", key.upper(), key)
        driver.send("in", b"", key)
    assert [each.value for each in driver.read("out")] == [b"A", b"B", b"C", b"D", b"E", b"F"]
