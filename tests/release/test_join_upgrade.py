"""Joins and sliding windows go on from the state that the release has stored."""

import json
import random
import shutil
import sqlite3
import time
from contextlib import closing

import pytest

from eventproc.ksql import BlockingClient, ClientOptions
from tests.release.test_upgrade import Python
from tests.streams.test_recent_rows import GRACE, joined, slid
from tests.support.sql import eventually

pytestmark = pytest.mark.slow

START = int(time.time() * 1000) - 3_600_000
#: Sends the records that it is given, waits for so many results in all, and prints them.
APP = """
import asyncio, json, sys
from checkpoint_stores import FilePartitionManager
from eventproc import EventData, EventHubClient
from eventproc.streams import Serdes, StreamsApp, StreamsBuilder

LOG, TEXT = "local://log", {"key_serde": Serdes.text, "value_serde": Serdes.text}
builder = StreamsBuilder()
orders = builder.stream("orders", **TEXT)
sold = orders.group_by(lambda key, _: key, key_serde=Serdes.text).count(name="sold")
priced = orders.join(builder.table("prices", **TEXT), lambda order, price: f"{order}:{price}")
counted = priced.left_join(sold, lambda line, count: f"{line}:{count}")
counted.group_by_key().reduce(lambda lines, line: f"{lines} {line}", name="lines")

async def main(records, wanted):
    for topic, sent in records.items():
        async with EventHubClient(LOG, topic) as client:
            if sent[0][0] in ("a", "first"):
                await client.create_topic(2)
            await client.send([EventData(value, "tea", timestamp=at) for value, at in sent])
    app = StreamsApp(builder.build(), LOG, "app", exactly_once=True)
    async with asyncio.timeout(60), app.running(FilePartitionManager("store")):
        while True:
            await asyncio.sleep(0.05)
            tasks = app.status().tasks.values()
            if len(tasks) == 2 and all(task.state == "running" and task.lag == 0 for task in tasks):
                lines, count = (app.store("lines").get("tea") or "").split(), app.store("sold").get("tea")
                if len(lines) == count == wanted:
                    break
        reasons = [reason for _, reason in app.status().skipped]
    print(json.dumps([lines, reasons]))

asyncio.run(main(*json.loads(sys.argv[1])))
"""


def test_an_app_keeps_its_rows_and_counts_the_records_whose_version_it_never_kept(release, tmp_path):
    def run(python, wanted, **topics):
        records = {topic: [(value, START + at) for value, at in sent] for topic, sent in topics.items()}
        return json.loads(python.run("-c", APP, json.dumps([records, wanted])).splitlines()[-1])

    run(Python(tmp_path, release / "packages"), 1, prices=[("a", 10), ("b", 30)], orders=[("first", 31)])
    orders = [("then", 40), ("old", 20), ("last", 60)]
    lines, reasons = run(Python(tmp_path), 4, prices=[("c", 50)], orders=orders)
    assert lines[0].startswith("first:b") and (lines[1], lines[3]) == ("then:b:3", "last:c:4")
    assert lines[2].startswith("old:b:") and "joined a newer row" in reasons


def test_a_query_keeps_the_versions_that_it_had(release, tmp_path):
    def add(client, name, *rows):
        for at, value in rows:
            client.execute_statement(
                f"INSERT INTO {name} (ROWTIME, k, v) VALUES ({START + at}, 'k', {value});"
            )

    def found(client):
        return sorted(row.values for row in client.execute_query("SELECT v, price FROM priced;"))

    with (
        Python(tmp_path, release / "packages").server() as port,
        BlockingClient(ClientOptions(port=port)) as client,
    ):
        client.execute_statement(
            "CREATE TABLE prices (k STRING PRIMARY KEY, v INT) WITH (KAFKA_TOPIC='prices', PARTITIONS=2);"
            "CREATE STREAM orders (k STRING KEY, v INT) WITH (KAFKA_TOPIC='orders', PARTITIONS=2);"
            "CREATE STREAM priced AS SELECT o.k k, o.v v, p.v price "
            "FROM orders o LEFT JOIN prices p ON o.k = p.k;"
        )
        add(client, "prices", (10, 100), (30, 300))
        add(client, "orders", (35, 1))
        eventually(lambda: found(client), [[1, 300]])
    with Python(tmp_path).server() as port, BlockingClient(ClientOptions(port=port)) as client:
        add(client, "prices", (50, 500))
        add(client, "orders", (20, 2), (40, 3), (60, 4), (5, 5))
        eventually(lambda: found(client), [[1, 300], [2, 100], [3, 300], [4, 500], [5, 100]])


#: Sends the records that it is given, processes them, and prints their results.
WINDOWED = """
import asyncio, json, sys
from checkpoint_stores import FilePartitionManager
from eventproc import EventData, EventHubClient
from eventproc.streams import JoinWindow, Serdes, StreamsApp, StreamsBuilder, Windows

LOG, TEXT = "local://log", {"key_serde": Serdes.text, "value_serde": Serdes.text}
grace, records, total = json.loads(sys.argv[1])
builder, results = StreamsBuilder(), {"join": [], "sliding": []}
a, b = builder.stream("a", **TEXT), builder.stream("b", **TEXT)
pairs = a.outer_join(b, lambda a, b: f"{a or ''}|{b or ''}", window=JoinWindow(0.03, grace=grace))
pairs.foreach(lambda key, pair: results["join"].append([key, pair]))
totals = a.group_by_key().windowed_by(Windows.sliding(0.04, grace=grace)).reduce(str.__add__)
totals.to_stream().foreach(lambda at, total: results["sliding"].append([f"{at.key}@{at.start}", total]))

async def main():
    for topic in "ab":
        async with EventHubClient(LOG, topic) as client:
            if len(records) == total:
                await client.create_topic(1)
            await client.send([EventData(v, k, timestamp=at) for to, k, v, at in records if to == topic])
    app = StreamsApp(builder.build(), LOG, "app", exactly_once=True, state_dir="state")
    async with asyncio.timeout(60), app.running(FilePartitionManager("store")):
        while not any(sum(task.positions.values()) == total for task in app.status().tasks.values()):
            await asyncio.sleep(0.02)
    print(json.dumps(results))

asyncio.run(main())
"""


@pytest.mark.parametrize("local_copy", [True, False])
def test_a_join_of_streams_and_a_sliding_window_go_on_and_expire_the_old_rows(release, tmp_path, local_copy):
    def run(python, first, end):
        given = json.dumps([GRACE / 1000, records[first:end], end])
        return json.loads(python.run("-c", WINDOWED, given).splitlines()[-1])

    rng = random.Random(1)
    records = [(rng.choice("ab"), f"k{rng.randrange(30):02}", f"{n},", START + n) for n in range(600)]
    records += [(topic, "--", "end", START + at) for at in (10_000, 20_000) for topic in "ab"]
    earlier = run(Python(tmp_path, release / "packages"), 0, 300)
    if not local_copy:
        shutil.rmtree(tmp_path / "state")
    later = run(Python(tmp_path), 300, 602)
    wanted = [[key, pair] for each in joined("outer_join", 30, 30, records[:602]) for key, pair, _ in each]
    assert earlier["join"] + later["join"] == wanted
    updates = slid(40, False, [each for each in records[:602] if each[0] == "a"])
    wanted = [[key, total.decode()] for each in updates for key, total, _ in each]
    assert earlier["sliding"] + later["sliding"] == wanted
    run(Python(tmp_path), 602, 604)  # a stop may have come before the deletions
    (path,) = (tmp_path / "state").rglob("*.sqlite3")
    with closing(sqlite3.connect(path)) as db:
        tables = [number for (number,) in db.execute("SELECT id FROM stores").fetchall()]
        left = [key for n in tables for (key,) in db.execute(f"SELECT key FROM s{n}") if len(key) > 1]
    assert left and all(b"--" in key for key in left)
