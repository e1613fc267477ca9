"""The budgets of a row, a record and a query. Most tests lower the row's, so that they stay cheap."""

import pytest

from eventproc.query import QueryError, QueryLimitError
from eventproc.query.common import budget
from eventproc.query.common.errors import located
from eventproc.query.sql.inserting import Inserter
from eventproc.query.sql.parser import parse
from tests.support.queries import rows_of, started
from tests.support.sql import Desk

WORDS = "CREATE STREAM words (k STRING KEY, word STRING, n INT, few ARRAY<INT>) WITH (PARTITIONS = 1);"


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setattr(budget, "ROW_BUDGET", 1_000_000)
    monkeypatch.setattr(budget, "RECORD_BUDGET", 5_000_000)


def desk_with(*sizes):
    desk = Desk(WORDS)
    for size in sizes:
        desk.add("WORDS", k="a", word="x" * size, n=size, few=[1] * (size // 50))
    return desk


def repeated(term, count, between=", "):
    return between.join([term] * count)


def test_a_row_cannot_build_many_strings_that_are_each_within_the_limit():
    strings = repeated("LPAD(word, n * 100, 'y')", 100)
    desk = desk_with(10_000, 1)
    assert desk.run(f"SELECT ARRAY_LENGTH(ARRAY[{strings}]) AS x, n FROM words;") == [
        [None, 10_000],
        [100, 1],
    ]
    assert desk.skipped == {("X", "cannot be worked out"): 1}
    assert "limit of 128,000,000 units" in desk.causes["X", "cannot be worked out"]


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize(
    ("expression", "of_small_row"),
    [
        (f"ARRAY_LENGTH(ARRAY[{repeated('word', 30)}])", 30),
        (repeated("LEN(UCASE(word))", 10, " + "), 500),
        (repeated("ARRAY_MAX(few)", 30, " + "), 30),
        (repeated("few = few", 30, " AND "), True),
        ("LEN(REGEXP_REPLACE(word, '(x)', '$1'))", 50),
        ("ARRAY_LENGTH(TRANSFORM(few, x => word))", 1),
        ("ARRAY_LENGTH(FILTER(few, x => ARRAY_LENGTH(FILTER(few, y => x = y)) > 0))", 1),
    ],
    ids=lambda it: str(it)[:30],
)
def test_a_costly_row_fails_alone_whatever_came_before_it(expression, of_small_row):
    rows = desk_with(50, 50_000, 50, 50_000, 50).run(f"SELECT {expression} FROM words;")
    assert rows == [[of_small_row], [None], [of_small_row], [None], [of_small_row]]


@pytest.mark.usefixtures("small")
def test_reaching_into_a_large_value_is_free():
    expression = repeated("few[1] + ARRAY_LENGTH(few) + LEN(word)", 15, " + ")
    assert desk_with(50_000).run(f"SELECT {expression} FROM words;") == [[15 * 51_001]]


@pytest.mark.usefixtures("small")
def test_a_wide_row_pays_for_each_repeat_of_a_value():
    (row,) = desk_with(50_000).run(f"SELECT {', '.join(f'word AS c{n}' for n in range(30))} FROM words;")
    assert row == ["x" * 50_000] * 20 + [None] * 10


@pytest.mark.usefixtures("small")
def test_the_partners_of_one_record_share_a_budget():
    text = "SELECT LEN(UCASE(a.word)) FROM words a JOIN others b WITHIN 1 HOUR ON a.k = b.k EMIT CHANGES;"
    desk = Desk(WORDS + WORDS.replace("words", "others"))
    for _ in range(40):
        desk.add("OTHERS", k="a", n=1)
    desk.add("WORDS", k="a", word="x" * 10_000)
    assert desk.run(text) == [[10_000]] * 40
    desk.add("WORDS", k="a", word="x" * 100_000)
    with pytest.raises(QueryLimitError, match="rows that one record leads to"):
        desk.run(text)


@pytest.mark.usefixtures("small")
def test_folded_constants_share_a_budget():
    term = "LEN(LPAD('a', 100000, 'b'))"
    assert desk_with(1).run(f"SELECT {repeated(term, 3, ' + ')} FROM words;") == [[300_000]]
    with pytest.raises(QueryError, match="units of work and memory"):
        desk_with().plan(f"SELECT {repeated(term, 4, ' + ')} FROM words;")
    with pytest.raises(QueryError, match="units of work and memory"):
        started(
            "SELECT "
            + repeated(f"String.format('%1000s', '').replace(' ', '{'a' * 100}').length()", 4, " + ")
            + " FROM A"
        )


def test_a_query_keeps_only_so_many_constants():
    text = "SELECT " + repeated("LPAD('a', 1000000, 'b')", 5) + " FROM words;"
    with pytest.raises(QueryError, match="constants have over 4,000,000"), located(text):
        desk_with().run(text)


def test_the_values_of_an_insert_share_a_budget():
    text = "INSERT INTO words (word) VALUES " + repeated("(LPAD('a', 1000000, 'b'))", 70) + ";"
    with pytest.raises(QueryError, match="insert fewer"), located(text):
        Inserter(desk_with().state.relations["WORDS"]).from_values(parse(text))


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize("view", ["", ".win:length(5)"])
def test_epl_skips_a_costly_event_alone(view):
    events = [{"w": "x" * size} for size in (100, 50_000, 20_000, 20_000, 20_000)]
    rows = rows_of(f"SELECT {repeated('w.toUpperCase().length()', 10, ' + ')} AS n FROM A{view}", *events)
    assert [row["n"] for row in rows] == [1000, 200_000, 200_000, 200_000]


@pytest.mark.usefixtures("small")
def test_epl_stops_when_one_batch_would_build_too_much():
    with pytest.raises(QueryLimitError, match="rows that one record leads to"):
        rows_of("SELECT w.toUpperCase() AS u FROM A.win:length_batch(30)", *[{"w": "x" * 100_000}] * 30)


@pytest.mark.usefixtures("small")
def test_epl_charges_for_a_product_of_huge_integers():
    rows = rows_of(f"SELECT {repeated('n', 50, ' * ')} > 0 AS x FROM A", {"n": 10**1000}, {"n": 2})
    assert rows == [{"x": True}]


@pytest.mark.usefixtures("small")
def test_work_that_was_refused_does_not_stop_an_epl_query():
    events = {"a": 2**200_000}, {"a": 2}, {"a": 3}
    rows = rows_of(f"SELECT {repeated('a', 10, ' * ')} AS x FROM A.win:length(5)", *events)
    assert rows == [{"x": 2**10}, {"x": 3**10}]


@pytest.mark.usefixtures("small")
def test_work_that_was_refused_does_not_stop_a_join():
    desk = Desk(WORDS + WORDS.replace("words", "others"))
    for size in 1, 600_000, 1, 1:
        desk.add("OTHERS", k="a", word="x" * size)
    desk.add("WORDS", k="a")
    many = f"ARRAY_LENGTH(ARRAY_DISTINCT(ARRAY[{repeated('b.word', 2)}]))"
    columns = ", ".join(f"{many} AS c{n}" for n in range(12))
    rows = desk.run(f"SELECT {columns} FROM words a JOIN others b WITHIN 1 HOUR ON a.k = b.k EMIT CHANGES;")
    assert rows == [[1] * 12, [None] * 12, [1] * 12, [1] * 12]


@pytest.mark.usefixtures("small")
def test_an_epl_event_does_not_pay_for_the_one_before(monkeypatch):
    monkeypatch.setattr(budget, "RECORD_BUDGET", 500_000)
    rows = rows_of("SELECT w.toUpperCase().length() AS n FROM A.win:length(5)", *[{"w": "x" * 200_000}] * 2)
    assert rows == [{"n": 200_000}] * 2
