"""Reads Avro orders, charges each to its customer in Postgres exactly once, and announces the charge.

Needs the `avro`, `postgres` and `metrics` extras. README.md in this folder shows how to run it.
"""

import os
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated

import msgspec
import prometheus_client
from psycopg import AsyncConnection

from eventproc import (
    CloseReason,
    EventData,
    EventProcessorBuilder,
    FailurePolicy,
    PartitionProcessor,
    SchemaRegistry,
    SerdeError,
    Serdes,
)

ORDER = """{"type": "record", "name": "shop.Order", "fields": [
    {"name": "id", "type": "long"},
    {"name": "customer", "type": "long"},
    {"name": "cents", "type": "long"}]}"""
TABLES = """
    SELECT pg_advisory_xact_lock(hashtext('order tables'));  -- workers may start together
    CREATE TABLE IF NOT EXISTS customers (id bigint PRIMARY KEY, owes bigint NOT NULL DEFAULT 0);
    CREATE TABLE IF NOT EXISTS charges (order_id bigint, customer bigint, cents bigint)"""
CHARGED = prometheus_client.Counter("shop_charged_cents", "Cents that this worker has seen committed")


class Order(msgspec.Struct):
    id: int
    customer: int
    cents: Annotated[int, msgspec.Meta(gt=0, le=100_000_000)]


class UnknownCustomerError(Exception):
    """Another service adds the customers, and an order can overtake it."""


@asynccontextmanager
async def database() -> AsyncIterator[Callable[[], Awaitable[AsyncConnection]]]:
    # The rows must be in the same database as the checkpoints.
    connect = partial(AsyncConnection.connect, os.environ["EVENTPROC_STORE"], autocommit=True)
    async with await connect() as db, db.transaction():
        await db.execute(TABLES)
    yield connect


class Orders(PartitionProcessor):
    async def initialize(self) -> None:
        self.db = await self.context.state()

    async def process_events(self, events: list[EventData[Order | None]]) -> None:
        # 1. Refuse what must be refused before anything is sent. eventproc finds the event at fault.
        orders = [event.value for event in events if event.value is not None]  # a tombstone is no order
        totals = Counter[int]()
        for order in orders:
            totals[order.customer] += order.cents
        known = await self.db.execute("SELECT id FROM customers WHERE id = ANY(%s)", [list(totals)])
        if unknown := totals.keys() - {customer for (customer,) in await known.fetchall()}:
            raise UnknownCustomerError(f"there is no customer {min(unknown)}")

        # 2. Send before the commit: after it, a crash would lose the announcement. This way a failure
        # can repeat it, so its readers must drop duplicates by key. It can also arrive before its rows.
        await self.send([EventData.of(order, key=str(order.id)) for order in orders], topic="charged-orders")

        # 3. checkpoint_in waits for the sends. For deferred events, it stores the retry topic's position.
        async with self.db.transaction(), self.db.cursor() as cursor:
            await self.checkpoint_in(self.db, events[-1])
            await cursor.executemany(
                "INSERT INTO charges VALUES (%s, %s, %s)", [msgspec.structs.astuple(each) for each in orders]
            )
            await cursor.executemany(  # in one order, so that partitions cannot deadlock
                "UPDATE customers SET owes = owes + %s WHERE id = %s",
                [(cents, customer) for customer, cents in sorted(totals.items())],
            )
        CHARGED.inc(totals.total())

    async def close(self, reason: CloseReason) -> None:
        await self.db.close()


def pipeline(delays: tuple[float, ...] = (10, 60, 600)) -> EventProcessorBuilder:
    registry = SchemaRegistry(os.environ["EVENTPROC_REGISTRY"])
    return (
        EventProcessorBuilder.from_env()
        .partition_processor_factory(Orders)
        .value_serde(Serdes.avro(registry, ORDER, type=Order))
        .lifespan(database)
        .on_failure(
            FailurePolicy(on=SerdeError, retries=0, then="dead_letter", dead_letter_topic="bad-orders"),
            FailurePolicy(
                on=UnknownCustomerError,
                retries=0,
                then="defer",
                delays=delays,
                dead_letter_topic="bad-orders",
            ),
            FailurePolicy(),  # An outage is no order's fault: retry, and then park until it is over.
        )
    )
