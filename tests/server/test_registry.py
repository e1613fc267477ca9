"""A server with --registry: persistent, push and pull queries, a registry that is away, and a replay."""

import asyncio
import json

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.serialization import SerializationContext

from eventproc import EventData, EventHubClient, EventPosition
from tests.support.query_server import running_server
from tests.support.registry import running_registry
from tests.support.sql import Wire, eventually

pytestmark = pytest.mark.slow
LATEST = {"auto.offset.reset": "latest"}


def sale(*more):
    fields = [{"name": name, "type": "long", "default": 0} for name in ("cents", *more)]
    return {"type": "record", "name": "Sale", "fields": fields}


class Shop:
    def __init__(self, home, registry):
        self.log, self.client = f"local://{home}/log", SchemaRegistryClient({"url": registry.url})

    def sales(self, key_schema, schema, keys):
        key, value = (AvroSerializer(self.client, json.dumps(it)) for it in (key_schema, schema))
        body = value({"cents": 5}, SerializationContext("sales", "value"))
        return [EventData(body, key=key(it, SerializationContext("sales", "key"))) for it in keys]

    def send(self, events, *, create=False):
        async def send():
            async with EventHubClient(self.log, "sales") as client:
                if create:
                    await client.create_topic(partitions=3)
                await client.send(events)

        asyncio.run(send())


def test_keys_of_two_schemas_and_an_outage(tmp_path):
    with running_registry() as registry:
        shop, keys = Shop(tmp_path, registry), range(6)
        shop.send(shop.sales("int", sale(), keys) + shop.sales("long", sale(), keys), create=True)
        with (
            running_server(tmp_path, "--registry", registry.url, log=shop.log) as server,
            Wire(server) as wire,
        ):
            wire.ksql(
                """CREATE STREAM sales WITH (KAFKA_TOPIC = 'sales', FORMAT = 'AVRO');
                CREATE TABLE totals AS SELECT ROWKEY AS id, SUM(cents) AS cents FROM sales
                    GROUP BY ROWKEY;""",
            )

            def totals():
                return sorted(wire.rows("SELECT * FROM totals;"))

            eventually(totals, [[key, 10] for key in keys])
            assert wire.rows("SELECT cents FROM totals WHERE id = 4;") == [[10]]
            assert {"TOTALS-key", "TOTALS-value"} <= registry.subjects.keys()
            newer = shop.sales(["null", "long"], sale("tip"), keys)
            with wire.pushed("SELECT cents FROM sales EMIT CHANGES LIMIT 6;", **LATEST) as (_, rows):
                with registry.away():
                    shop.send(newer)
                    eventually(lambda: "a query waits for a schema" in server.output(), True)
                    assert totals() == [[key, 10] for key in keys]
                    assert "schema registry" in wire.refused(
                        "CREATE STREAM x (a INT) WITH (PARTITIONS = 1, FORMAT = 'AVRO');", 50000
                    )
                assert list(rows) == [[5]] * 6
            eventually(totals, [[key, 15] for key in keys])


@pytest.mark.extra
def test_joins_windows_inserts_and_a_replay_without_the_registry(tmp_path):
    with running_registry() as registry:
        shop, keys = Shop(tmp_path, registry), range(6)
        flags = "--registry", registry.url
        shop.send([], create=True)
        events = shop.sales("int", sale(), keys) + shop.sales("long", sale(), keys)
        out = registry.register("elsewhere", sale("id2"))
        with running_server(tmp_path, *flags, log=shop.log) as server, Wire(server) as wire:
            wire.ksql(
                f"""CREATE STREAM sales WITH (KAFKA_TOPIC = 'sales', FORMAT = 'AVRO');
                CREATE TABLE shops (id BIGINT PRIMARY KEY, town STRING)
                    WITH (PARTITIONS = 3, FORMAT = 'PROTOBUF');
                CREATE TABLE sizes (id BIGINT PRIMARY KEY, n INT) WITH (PARTITIONS = 3, FORMAT = 'JSON_SR');
                CREATE TABLE joined AS SELECT shops.id, town, n FROM shops JOIN sizes ON shops.id = sizes.id;
                CREATE TABLE far AS SELECT sizes.id, town FROM sizes JOIN shops ON 5 - sizes.n = shops.id;
                CREATE STREAM placed AS SELECT s.ROWKEY, town FROM sales s JOIN shops ON s.ROWKEY = shops.id;
                CREATE TABLE days WITH (FORMAT = 'JSON_SR') AS SELECT ROWKEY, cents, COUNT(*) AS n FROM sales
                    WINDOW SESSION (1 DAY) GROUP BY ROWKEY, cents;
                CREATE STREAM fixed WITH (VALUE_SCHEMA_ID = {out}) AS SELECT * FROM sales;"""
            )
            wire.insert("shops", [{"id": key, "town": f"t{key}"} for key in keys])
            wire.ksql("".join(f"INSERT INTO sizes VALUES ({key}, {key});" for key in keys))
            eventually(lambda: sorted(wire.rows("SELECT * FROM joined;")), [[k, f"t{k}", k] for k in keys])
            eventually(lambda: sorted(wire.rows("SELECT * FROM far;")), [[k, f"t{5 - k}"] for k in keys])
            shop.send(events)
            eventually(
                lambda: sorted(wire.rows("SELECT * FROM placed;")), [[k, f"t{k}"] for k in keys for _ in "ab"]
            )
            eventually(lambda: wire.rows("SELECT n FROM days WHERE ROWKEY = 2 AND cents = 5;"), [[2]])
            eventually(lambda: len(wire.rows("SELECT * FROM fixed;")), 12)
            assert registry.subjects["FIXED-value"] == [out]
            ((partition,),) = wire.rows("SELECT ROWPARTITION AS p FROM fixed LIMIT 1;")
            assert first_value(shop, "FIXED", partition) == {"cents": 5, "id2": 0}
            misfit = (
                f"CREATE STREAM bad WITH (VALUE_SCHEMA_ID = {out}) AS SELECT ROWKEY, 'x' AS cents FROM sales;"
            )
            assert "has BIGINT for CENTS, which is STRING" in wire.refused(misfit)
            registry.incompatible.add("BAD-value")
            assert "incompatible" in wire.refused("CREATE STREAM bad AS SELECT * FROM sales;", 50000)
            registry.register("sales-value", sale("tip"))
            wire.ksql("CREATE STREAM again WITH (KAFKA_TOPIC = 'sales', FORMAT = 'AVRO');")
            registry.register("sales-value", sale("tip", "tax"))
            wire.ksql("CREATE OR REPLACE STREAM again WITH (KAFKA_TOPIC = 'sales', FORMAT = 'AVRO');")
            assert wire.rows("SELECT tax FROM again LIMIT 1;") == [[None]]
            unread = shop.sales("long", sale("slow"), [1])
            with registry.slow():
                asked = len(registry.requests)
                shop.send(unread)
                eventually(lambda: len(registry.requests) > asked, True)
                wire.ksql("INSERT INTO sizes VALUES (1, 99);")
                eventually(lambda: wire.rows("SELECT n FROM joined WHERE shops_id = 1;"), [[99]])
            eventually(lambda: len(wire.rows("SELECT * FROM fixed;")), 13)
            before = wire.ksql("DESCRIBE sales;")[0]["sourceDescription"]["fields"]
        with running_server(tmp_path, log=shop.log) as server, Wire(server) as wire:
            assert wire.ksql("DESCRIBE sales;")[0]["sourceDescription"]["fields"] == before
            assert "--registry URL" in wire.post("/query-stream", json={"sql": "SELECT * FROM sales;"}).text


def first_value(shop, topic, partition):
    async def read():
        async with (
            EventHubClient(shop.log, topic) as client,
            client.create_consumer("test", partition, EventPosition.earliest()) as consumer,
        ):
            return (await consumer.receive_batch(1))[0].body

    return AvroDeserializer(shop.client)(asyncio.run(read()), SerializationContext(topic, "value"))
