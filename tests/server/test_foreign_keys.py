"""A foreign-key join on a real server, with queries on its result."""

import random
from collections import Counter

import pytest

from tests.support.query_server import running_server
from tests.support.sql import Wire, eventually

SCRIPT = """
CREATE TABLE orders (id INT PRIMARY KEY, who STRING) WITH (PARTITIONS = 3);
CREATE TABLE people (name STRING PRIMARY KEY, town STRING) WITH (PARTITIONS = 2, KEY_FORMAT = 'JSON');
CREATE TABLE parcels AS SELECT id, town FROM orders JOIN people ON LCASE(who) = name;
CREATE TABLE loads AS SELECT town, COUNT(*) AS n FROM parcels GROUP BY town HAVING COUNT(*) > 0;
"""


@pytest.mark.slow
def test_the_result_and_its_aggregate_follow_both_tables_across_a_restart(tmp_path):
    rng, orders, people = random.Random(0), {}, {}

    def change_and_check(wire):
        new = [{"id": rng.randrange(20), "who": rng.choice([*"ABCDE", None])} for _ in range(60)]
        moved = [{"name": rng.choice("abcd"), "town": rng.choice("xyz")} for _ in range(6)]
        wire.insert("orders", new)
        wire.insert("people", moved)
        orders.update((row["id"], (row["who"] or "").lower()) for row in new)
        people.update((row["name"], row["town"]) for row in moved)
        wanted = {key: people[who] for key, who in orders.items() if who in people}
        eventually(lambda: dict(wire.rows("SELECT id, town FROM parcels;")), wanted)
        eventually(lambda: dict(wire.rows("SELECT town, n FROM loads;")), Counter(wanted.values()))

    with running_server(tmp_path) as server, Wire(server) as wire:
        wire.ksql(SCRIPT)
        change_and_check(wire)
    with running_server(tmp_path) as server, Wire(server) as wire:
        change_and_check(wire)
        wire.insert("people", [{"name": "new", "town": "w"}])
        wire.insert("orders", [{"id": 99, "who": "new"}])
        pushed = "SELECT id, town FROM orders JOIN people ON who = name EMIT CHANGES LIMIT 1;"
        assert wire.rows(pushed) == [[99, "w"]]
