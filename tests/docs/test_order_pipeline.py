"""The order pipeline sample: its logic in the harness, and the whole of it on Postgres."""

from contextlib import asynccontextmanager, nullcontext

import psycopg
import pytest
from prometheus_client import REGISTRY

from eventproc import EventData, EventHubClient, EventPosition, SchemaRegistry, Serdes
from eventproc.testing import ProcessorHarness
from samples.order_pipeline import ORDER, Order, pipeline
from samples.order_pipeline import database as tables
from tests import ROOT
from tests.support.helpers import until


class Database:
    """Stands for a connection, its cursor and its results."""

    def __init__(self):
        self.customers, self.charges, self.fail_commits = {1}, [], 0

    async def connect(self):
        return self

    @asynccontextmanager
    async def transaction(self):
        self.pending = []
        yield
        if self.fail_commits:
            self.fail_commits -= 1
            raise psycopg.OperationalError("the connection is lost")
        self.charges += self.pending

    def cursor(self):
        return nullcontext(self)

    async def execute(self, statement, values):
        return self

    async def fetchall(self):
        return [(customer,) for customer in self.customers]

    async def executemany(self, statement, rows):
        if "charges" in statement:
            self.pending += [row[0] for row in rows]

    async def close(self):
        pass


@pytest.fixture
def avro(registry, monkeypatch):
    """The shop's serde, which does not validate amounts."""
    monkeypatch.setenv("EVENTPROC_REGISTRY", registry.url)
    monkeypatch.setenv("EVENTPROC_TOPIC", "orders")
    return Serdes.avro(SchemaRegistry(registry.url), ORDER)


@pytest.fixture
def order(avro):
    return lambda id, customer=1, cents=100: EventData.of(
        {"id": id, "customer": customer, "cents": cents}, key=str(id), value_serde=avro
    )


@pytest.fixture
def db():
    return Database()


@pytest.fixture
async def harness(avro, db):
    async with ProcessorHarness(pipeline(), lifespan=lambda: nullcontext(db.connect)) as harness:
        yield harness


def announced(harness):
    """As a reader sees them that drops duplicates."""
    return list(dict.fromkeys(event.value.id for event in harness.sent("charged-orders")))


def test_it_is_short():
    assert len((ROOT / "samples/order_pipeline.py").read_text().splitlines()) < 120


async def test_bad_orders_are_dead_lettered_and_not_announced(harness, db, order):
    before = REGISTRY.get_sample_value("shop_charged_cents_total")
    await harness.send([order(1), order(2, cents=-5), EventData("{}"), EventData.of(None, "1"), order(3)])
    assert db.charges == announced(harness) == [1, 3]
    assert harness.sent("charged-orders")[0].value == Order(1, 1, 100)
    assert [letter.key for letter in harness.dead_letters] == [b"2", None]
    assert b"cents" in harness.dead_letters[0].headers["eventproc.dead_letter.error"]
    assert REGISTRY.get_sample_value("shop_charged_cents_total") - before == 200


async def test_an_order_waits_for_its_customer_and_is_charged_once_through_crashes(harness, db, order):
    await harness.send([order(1, customer=2), order(2), order(3, customer=3)])
    await harness.crash()
    assert db.charges == [2]
    db.customers.add(2)
    await harness.advance(10)
    await harness.crash()
    await harness.advance(700)
    assert db.charges == announced(harness) == [2, 1]
    assert [letter.key for letter in harness.dead_letters] == [b"3"]


async def test_a_failed_commit_repeats_the_announcement_and_not_the_charge(harness, db, order):
    db.fail_commits = 1
    await harness.send(order(1))
    await harness.advance(5)
    assert (db.charges, len(harness.sent("charged-orders")), harness.dead_letters) == ([1], 2, [])


async def test_no_order_is_charged_without_its_announcement(harness, db, order):
    harness.fail_sends("charged-orders", times=1)
    await harness.send(order(1))
    assert db.charges == []
    await harness.advance(5)
    assert db.charges == announced(harness) == [1]


@pytest.mark.slow
async def test_on_postgres(database, order, tmp_path, monkeypatch):
    log = f"local://{tmp_path}/log"
    for name, value in {"LOG": log, "GROUP": "billing", "STORE": database}.items():
        monkeypatch.setenv(f"EVENTPROC_{name}", value)
    for topic in "charged-orders", "bad-orders":
        async with EventHubClient(log, topic) as client:
            await client.create_topic()
    async with EventHubClient(log, "orders") as client, tables():
        await client.create_topic(partitions=2)
        await client.send([*(order(n, customer=1 + n % 2) for n in range(20)), order(20, cents=0)])

    async def keys(topic):
        async with (
            EventHubClient(log, topic) as client,
            client.create_consumer("look", 0, EventPosition.earliest()) as consumer,
        ):
            return sorted({int(event.key) for event in await consumer.receive_batch(100)})

    with psycopg.connect(database, autocommit=True) as db:

        def charged():
            return [id for (id,) in db.execute("SELECT order_id FROM charges ORDER BY 1")]

        # The second run finds the orders of customer 2 in the retry topic.
        for customer in 1, 2:
            db.execute("INSERT INTO customers VALUES (%s)", [customer])
            async with pipeline(delays=(1,) * 100).build().running():
                await until(lambda: len(charged()) >= 10 * customer, pause=0.05)  # noqa: B023
        assert charged() == await keys("charged-orders") == list(range(20))
        assert db.execute("SELECT owes FROM customers").fetchall() == [(1000,), (1000,)]
    assert await keys("bad-orders") == [20]
