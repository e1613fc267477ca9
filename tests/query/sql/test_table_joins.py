"""Joins of tables by foreign keys and across key formats, and the key of a join's result."""

import contextlib
import random
import sqlite3

import pytest

from eventproc.query import QueryError
from eventproc.streams.engine import stage
from tests.support.sql import Desk, Gone

SCHEMA = """
CREATE TABLE a (k INT PRIMARY KEY, f INT);
CREATE TABLE b (k BIGINT PRIMARY KEY, f INT) WITH (KEY_FORMAT = 'JSON', PARTITIONS = 3);
CREATE TABLE c (k INT PRIMARY KEY, f INT) WITH (KEY_FORMAT = 'DELIMITED');
CREATE TABLE pairs (x INT PRIMARY KEY, y INT PRIMARY KEY, f INT);
CREATE STREAM s (k INT KEY, f INT) WITH (KEY_FORMAT = 'JSON');
"""
#: The first column of each is its key.
QUERIES = [
    "SELECT a.k, a.f, b.k, b.f FROM a JOIN b ON a.f = b.k",
    "SELECT a.k, a.f, b.k, b.f FROM a LEFT JOIN b ON b.k = a.f",
    "SELECT a.k, b.f FROM a JOIN b ON (a.k + a.f) % 5 = b.k WHERE b.f > 1",
    "SELECT a.k, b.f FROM a LEFT JOIN b ON a.k = b.k",
    "SELECT x.k, y.k, y.f FROM a x LEFT JOIN a y ON x.f = y.k",
    "SELECT a.k, b.f, c.f FROM a JOIN b ON a.f = b.k LEFT JOIN c ON a.k = c.k",
    "SELECT b.k, COUNT(*), SUM(a.k) FROM a JOIN b ON a.f = b.k GROUP BY b.k HAVING COUNT(*) > 0",
    "SELECT c.k, a.f, c.f FROM c JOIN a ON c.k = a.k",
    "SELECT a.k, a.f, c.f FROM a LEFT JOIN c ON c.k = a.k",
]


@pytest.mark.parametrize("seed", range(3))
def test_random_changes_end_as_in_sqlite(seed):
    rng, desk = random.Random(seed), Desk(SCHEMA)
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.executescript("".join(f"CREATE TABLE {name} (k INT PRIMARY KEY, f INT);" for name in "abc"))
        for at in range(120):
            name, key, value = rng.choice("ABC"), rng.randrange(6), rng.choice([*range(7), None])
            if rng.random() < 0.2:
                desk.delete(name, key, at=at)
                db.execute(f"DELETE FROM {name} WHERE k = ?", (key,))
            else:
                desk.add(name, at, k=key, f=value)
                db.execute(f"REPLACE INTO {name} VALUES (?, ?)", (key, value))
        for query in QUERIES:
            last = {row[0]: row for row in desk.run(query)}
            found = {tuple(row) for row in last.values() if type(row) is not Gone}
            assert found == set(db.execute(query)), query


def test_a_part_of_the_primary_key_can_be_the_foreign_key():
    desk = Desk(SCHEMA)
    desk.add("PAIRS", x=1, y=2, f=3)
    desk.add("A", k=2, f=4)
    desk.delete("A", 2)
    assert desk.run("SELECT x, y, a.f FROM pairs JOIN a ON y = k") == [[1, 2, 4], Gone([1, 2, None])]


def test_a_foreign_key_that_fails_matches_nothing_and_is_counted():
    desk = Desk(SCHEMA)
    desk.add("C", k=1, f=9)
    desk.add("A", k=1, f=1)
    desk.add("A", k=1, f=0)
    assert desk.run("SELECT a.k, c.f FROM a LEFT JOIN c ON 1 / a.f = c.k") == [[1, 9], [1, None]]
    assert desk.skipped == {("ON", "cannot be worked out"): 1}


def test_a_push_query_stops_within_a_right_row_when_its_time_is_up(monkeypatch):
    """The rest follows before the next record."""
    desk, slices = Desk(SCHEMA), []
    for key in range(250):
        desk.add("A", k=key, f=1)
    for value in 7, 8:
        desk.add("C", k=1, f=value)
    run, finish = stage.RunningStage.run, stage.RunningStage._finish

    def finish_late(self, deadline):
        slices.append(finish(self, type("Past", (), {"until": 0, "now": lambda: 1})))
        return slices[-1]

    def run_to_end(self, deadline):
        while not (failure := run(self, deadline)) and self.held:
            assert self.ready
        return failure

    monkeypatch.setattr(stage.RunningStage, "_finish", finish_late)
    monkeypatch.setattr(stage.RunningStage, "run", run_to_end)
    found = desk.run("SELECT a.k, c.f FROM a JOIN c ON a.f = c.k")
    assert found == [[key, value] for value in (7, 8) for key in range(250)]
    assert slices == [False, False, True] * 2


@pytest.mark.parametrize(
    ("query", "key", "key_format"),
    [
        ("TABLE r AS SELECT b.k, a.k FROM a JOIN b ON a.f = b.k", "A_K", "KAFKA"),
        ("TABLE r AS SELECT a.*, c.* FROM c JOIN a ON a.k = c.k", "C_K", "DELIMITED"),
        ("TABLE r AS SELECT * FROM a RIGHT JOIN c ON a.k = c.k", "A_K", "KAFKA"),
        ("STREAM r AS SELECT a.k, s.k, s.f FROM s JOIN a ON s.k = a.k", "S_K", "JSON"),
        ("STREAM r AS SELECT a.k, s.f FROM s JOIN a ON s.k = a.k", "A_K", "JSON"),
    ],
)
def test_the_result_takes_its_key_from_the_first_source(query, key, key_format):
    result = Desk(SCHEMA).create(f"CREATE {query}")
    assert ([each.name for each in result.keys], result.key_format) == ([key], key_format)


@pytest.mark.parametrize(
    ("select", "message"),
    [
        ("a.k, b.f FROM a FULL JOIN b ON a.f = b.k", "a FULL JOIN on a foreign key is not supported"),
        ("a.k, b.f FROM a RIGHT JOIN b ON a.f = b.k", "a RIGHT JOIN on a foreign key is not supported"),
        ("a.k, b.f FROM a JOIN c ON a.k = c.k JOIN b ON a.f = b.k", "only a query's first join"),
        ("a.k, b.f FROM a JOIN b ON a.f = b.f", "a table is joined on its primary key"),
        ("b.k, b.f FROM a JOIN b ON a.f = b.k", "add A.K to SELECT"),
        ("x, a.f FROM pairs JOIN a ON y = k", "add PAIRS.Y to SELECT"),
        ("a.k, a.k AS again FROM a JOIN b ON a.f = b.k", "AS_VALUE"),
        ("a.k, b.f FROM a JOIN b ON CAST(a.f AS STRING) = b.k", "STRING cannot be joined with BIGINT"),
    ],
)
def test_what_cannot_be_joined_is_refused(select, message):
    with pytest.raises(QueryError, match=message):
        Desk(SCHEMA).create(f"CREATE TABLE r AS SELECT {select}")
