"""Aggregates keep all their values, and one odd value does not spoil a result."""

import math
import random
from collections import Counter
from statistics import correlation, variance

import pytest

from eventproc.query.common.encoding import pack, unpack
from eventproc.query.common.errors import QueryError
from eventproc.query.sql.analyser import analyse
from eventproc.query.sql.functions.aggregates import Collected
from eventproc.query.sql.parser import parse
from tests.query.sql.constants import evaluate
from tests.support.sql import Desk

GATHERED = "COLLECT_LIST(page), COLLECT_SET(page), HISTOGRAM(page)"


@pytest.mark.parametrize("window", ["TUMBLING (SIZE 1 DAY", "SESSION (1 SECOND"])
def test_collections_keep_every_value(window):
    desk, rng = Desk("CREATE STREAM s (who STRING KEY, page STRING);"), random.Random(1)
    pages = [str(rng.randrange(4000)) for _ in range(1300)]
    # Two sessions, which the last page joins.
    for page, at in zip(pages, [0] * 650 + [2000] * 649 + [1000], strict=True):
        desk.add("S", at, who="ann", page=page)
    query = f"SELECT {GATHERED} FROM s WINDOW {window}, GRACE PERIOD 1 HOUR) GROUP BY who"
    assert len(set(pages)) > 1000
    assert desk.run(query)[-1] == [pages, list(dict.fromkeys(pages)), Counter(pages)]


def test_a_tables_changed_rows_leave_a_collection():
    desk = Desk("CREATE TABLE t (id INT PRIMARY KEY, page STRING, x DOUBLE);")
    for n in range(20):
        desk.add("T", id=n, page=str(n % 2), x=math.nan)
    for n in range(19):
        desk.delete("T", n)
    assert repr(desk.run("SELECT HISTOGRAM(page), COLLECT_LIST(x) FROM t")[-1]) == "[{'1': 1}, [nan]]"


def test_a_set_has_each_value_once():
    desk = Desk("CREATE STREAM s (x DOUBLE, n INT, m MAP<STRING, INT>);")
    desk.add("S", x=math.nan, n=257, m={"a": 1, "b": 2})
    desk.add("S", x=math.nan, n=1, m={"b": 2, "a": 1})
    desk.add("S", n=1)
    rows = desk.run("SELECT COLLECT_SET(x), COLLECT_SET(n), COLLECT_SET(m) FROM s")
    assert repr(rows[-1]) == "[[nan, None], [257, 1], [{'a': 1, 'b': 2}, None]]"


@pytest.mark.parametrize("count", [0, 15, 16, 1000, 70_000])
def test_a_collection_goes_on_from_its_first_stored_form(count):
    first, second = Collected(False), Collected(False)
    first.load(unpack(pack([[n] for n in range(count)])))
    first.add([None], 0)
    second.load(unpack(pack(first.dump())))
    assert second.result() == [*range(count), None]


def test_split_to_map_keeps_a_value_that_holds_the_delimiter():
    assert evaluate("SPLIT_TO_MAP('token=YQ==;n=1', ';', '=')") == {"token": "YQ==", "n": "1"}


def test_a_word_is_not_cast_to_false_unless_it_says_so():
    desk = Desk("CREATE STREAM s (word STRING);")
    for word in " Yes", "1", "FALSE", "n", "maybe":
        desk.add("S", word=word)
    assert desk.run("SELECT CAST(word AS BOOLEAN) AS b FROM s") == [[True], [True], [False], [False], [None]]
    assert desk.skipped == {("B", "cannot be worked out"): 1}


def test_a_nan_is_left_out_of_a_total_and_counted():
    desk = Desk("CREATE STREAM s (x DOUBLE); CREATE TABLE t (id INT PRIMARY KEY, x DOUBLE);")
    for n, x in enumerate((1.0, math.nan, 2.0, 3.0)):
        desk.add("S", x=x)
        desk.add("T", id=n, x=x)
    rows = desk.run("SELECT SUM(x), AVG(x), STDDEV_SAMPLE(x), MAX(x), TOPK(x, 1), COUNT(*) FROM s")
    assert rows[-1] == [6.0, 2.0, 1.0, 3.0, [3.0], 4]
    assert desk.skipped == {(it, "not a number"): 1 for it in ("SUM", "AVG", "STDDEV_SAMPLE", "MAX", "TOPK")}
    desk.add("T", id=1, x=6.0)
    assert desk.run("SELECT SUM(x), AVG(x) FROM t")[-1] == [12.0, 3.0]


@pytest.mark.parametrize("group", ["who", "LCASE(who)"], ids=["in place", "repartitioned"])
@pytest.mark.parametrize("window", ["", "WINDOW visit SESSION (1 SECOND)"])
def test_the_first_and_last_values_are_in_the_order_of_arrival(group, window):
    desk = Desk("CREATE STREAM s (who STRING KEY, n INT);")
    # Two sessions that take turns, the later one first, and then a row that joins them.
    for n, at in (1, 2000), (2, 0), (None, 2000), (4, 2000), (5, 0), (None, 1000):
        desk.add("S", at, who="ann", n=n)
    calls = (f"{end}_BY_OFFSET(n, {more})" for end in ("EARLIEST", "LATEST") for more in ("3", "3, FALSE"))
    rows = desk.run(f"SELECT {', '.join(calls)} FROM s {window} GROUP BY {group}")
    assert rows[-1] == [[1, 2, 4], [1, 2, None], [2, 4, 5], [4, 5, None]]
    query = f"SELECT EARLIEST_BY_OFFSET(n), LATEST_BY_OFFSET(n) FROM s {window} GROUP BY {group}"
    assert desk.run(query)[-1] == [1, 5]


def test_a_query_of_an_earlier_version_keeps_its_results():
    desk = Desk("CREATE STREAM s (who STRING KEY, n INT);")
    desk.plan = lambda text: analyse(parse(text), desk.state.relation, 2)
    for n, at in (10, 2000), (1000, 0), (None, 1000):
        desk.add("S", at, who="ann", n=n)
    query = "SELECT EARLIEST_BY_OFFSET(n), MAX(LOG(n)) FROM s WINDOW SESSION (1 SECOND) GROUP BY who"
    assert desk.run(query)[-1] == [1000, 3.0]


def test_topk_takes_other_columns_along():
    desk = Desk("CREATE STREAM s (x DOUBLE, who STRING);")
    for x, who in (1, "a"), (3, "z"), (None, "c"), (math.nan, "d"), (3, None), (2, "e"):
        desk.add("S", x=x, who=who)
    top = desk.run("SELECT TOPK(x, who, ROWOFFSET, 2) FROM s")[-1][0]
    assert top == [{"sort_col": 3, "col0": "z", "col1": 1}, {"sort_col": 3, "col0": None, "col1": 4}]
    assert desk.skipped == {("TOPK", "not a number"): 1}


def test_statistics_of_a_table_are_those_of_its_present_rows():
    desk, rng, rows = Desk("CREATE TABLE t (id INT PRIMARY KEY, x DOUBLE, y INT);"), random.Random(2), {}
    for _ in range(60):
        rows[n := rng.randrange(12)] = x, y = 1e9 + rng.random(), rng.randrange(-50, 50)
        desk.add("T", id=n, x=x, y=y)
    xs, ys = zip(*rows.values(), strict=True)
    results = desk.run(
        "SELECT CORRELATION(x, y), CORRELATION(y, -y), STDDEV_SAMP(x), SUM_LIST(ARRAY[y, 1]) FROM t"
    )
    assert results[-1] == pytest.approx([correlation(xs, ys), -1, variance(xs), sum(ys) + len(ys)])
    assert repr(results[0][:3]) == "[nan, nan, 0.0]"


def test_statistics_of_sessions_that_merge():
    desk = Desk("CREATE STREAM s (who STRING KEY, x INT, y DOUBLE);")
    for x, y, at in (1, 2, 0), (9, None, 0), (2, 1, 2000), (7, math.nan, 2000), (3, 6, 1000):
        desk.add("S", at, who="ann", x=x, y=y)
    calls = "CORRELATION(x, y), STDDEV_SAMP(x), ATTR(who), ATTR(x), MAX(*)"
    last = desk.run(f"SELECT {calls} FROM s WINDOW SESSION (1 SECOND) GROUP BY who")[-1]
    assert last == [pytest.approx(correlation([1, 2, 3], [2, 1, 6])), 11.8, "ann", None, 2000]


@pytest.mark.parametrize("call", ["SUM(*)", "SUM()", "AVG()", "COUNT_DISTINCT(*)", "LATEST_BY_OFFSET(*)"])
def test_an_aggregate_without_a_column_is_not_taken_for_one_of_the_times(call):
    with pytest.raises(QueryError, match=r"name a column|has \(\)"):
        Desk("CREATE STREAM s (n INT);").plan(f"SELECT {call} FROM s")


def test_attr_is_null_while_a_tables_rows_differ():
    desk = Desk("CREATE TABLE t (id INT PRIMARY KEY, tags ARRAY<STRING>);")
    for n, tags in (1, ["a"]), (2, ["a"]), (3, None):
        desk.add("T", id=n, tags=tags)
    desk.delete("T", 3)
    assert desk.run("SELECT ATTR(tags) FROM t") == [[["a"]], [["a"]], [None], [["a"]]]


@pytest.mark.parametrize(
    "call",
    [
        *("LATEST_BY_OFFSET(n, 0)", "LATEST_BY_OFFSET(n, n)", "EARLIEST_BY_OFFSET(n, TRUE, 2)"),
        *("TOPK(n, n)", "TOPK(3)", "TOPKDISTINCT(n, n, 2)", "CORRELATION(n)", "SUM_LIST(n)"),
    ],
)
def test_wrong_arguments_are_refused(call):
    with pytest.raises(QueryError, match=f"{call.partition('(')[0]} takes"):
        Desk("CREATE STREAM s (n INT);").plan(f"SELECT {call} FROM s")
