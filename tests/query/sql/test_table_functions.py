"""Table functions, lambdas and `->*`."""

import pytest

from eventproc.query.common import expressions
from eventproc.query.common.errors import QueryError, QueryLimitError
from tests.support.sql import Desk

SCRIPT = """
CREATE STREAM carts (who STRING KEY, n INT, sizes ARRAY<INT>, stock MAP<STRING, INT>,
    lines ARRAY<STRUCT<item STRING, price DECIMAL(4, 2)>>, place STRUCT<city STRING, `zip` INT>);
CREATE TABLE shelves (id INT PRIMARY KEY, sizes ARRAY<INT>);
"""
LINES = [{"item": "pen", "price": "99.50"}, {"item": "ink", "price": "20.25"}]
FAILED = "cannot be worked out"


@pytest.fixture
def desk():
    desk = Desk(SCRIPT)
    place = {"city": "Oslo", "zip": 150}
    desk.add("CARTS", who="ann", n=2, sizes=[4, 5, 6], stock={"a": 1, "b": 0}, lines=LINES, place=place)
    desk.add("CARTS", who="bo", n=0, sizes=[], stock={})
    return desk


def test_arrays_are_zipped_and_padded_and_an_empty_one_gives_no_row(desk):
    rows = desk.run("SELECT who, EXPLODE(sizes) * n + EXPLODE(sizes), UCASE(EXPLODE(lines)->item) FROM carts")
    assert rows == [["ann", 12, "PEN"], ["ann", 15, "INK"], ["ann", 18, None]]
    assert desk.skipped == {}


def test_a_cube_has_each_combination_once(desk):
    rows = desk.run("SELECT CUBE_EXPLODE(ARRAY[who, NULL, place->city]) FROM carts WHERE n > 0")
    cube = [None, None, None], [None, None, "Oslo"], ["ann", None, None], ["ann", None, "Oslo"]
    assert rows == [[each] for each in cube]


def test_a_joined_row_is_exploded(desk):
    desk.records.clear()
    desk.add("SHELVES", id=2, sizes=[7, 8])
    desk.add("CARTS", 1, who="ann", n=2)
    rows = desk.run("SELECT who, EXPLODE(s.sizes) FROM carts c JOIN shelves s ON c.n = s.id")
    assert rows == [["ann", 7], ["ann", 8]]


def test_each_row_has_its_own_uuid(desk):
    assert len({row[0] for row in desk.run("SELECT UUID(), EXPLODE(sizes) FROM carts")}) == 3


def test_failures_beside_and_in_a_table_function_are_counted(desk):
    rows = desk.run("SELECT 1 / (EXPLODE(ARRAY[4 / n, 3]) - 2) AS x FROM carts")
    assert (rows, desk.skipped) == ([[None], [1]], {("X", FAILED): 2})


def test_a_record_that_explodes_past_its_budget_stops_the_query_and_loses_no_row(desk):
    with pytest.raises(QueryLimitError, match="select fewer or smaller columns"):
        desk.run("SELECT LPAD(who, 900000, '-'), EXPLODE(GENERATE_SERIES(1, 200)) FROM carts")


def test_a_column_of_the_whole_array_is_worked_out_once(desk):
    rows = desk.run("SELECT LEN(LPAD(who, 900000, '-')), EXPLODE(GENERATE_SERIES(1, 100)) FROM carts")
    assert rows == [[900_000, n] for n in range(1, 101)] * 2


def test_a_star_gives_a_column_for_each_field(desk):
    query = "SELECT place->*, EXPLODE(lines)->* FROM carts"
    assert [name for name, _ in desk.plan(query).columns] == ["CITY", "zip", "ITEM", "PRICE"]
    assert [row[:3] for row in desk.run(query)] == [["Oslo", 150, "pen"], ["Oslo", 150, "ink"]]
    assert desk.run("SELECT place->* FROM carts") == [["Oslo", 150], [None, None]]


def test_a_struct_can_be_empty_and_an_alias_can_start_with_a_digit(desk):
    desk.create("CREATE STREAM empty AS SELECT who, STRUCT() AS 1st FROM carts")
    desk.add("EMPTY", who="ann", **{"1st": {}})
    assert desk.run("SELECT `1ST`, STRUCT(), CAST(STRUCT(a := 1) AS STRUCT<>) FROM empty") == [[{}, {}, {}]]


@pytest.mark.parametrize(
    ("text", "results"),
    [
        ("TRANSFORM(sizes, x => x * n)", "[[8, 10, 12], []]"),
        ("TRANSFORM(sizes, (n) => n + carts.n)", "[[6, 7, 8], []]"),
        ("TRANSFORM(sizes, x => FILTER(sizes, y => y < x))", "[[[], [4], [4, 5]], []]"),
        ("TRANSFORM(stock, (k, v) => UCASE(k), (k, v) => v > 0)", "[{'A': True, 'B': False}, {}]"),
        ("FILTER(stock, (k, v) => v = 0 OR k = who)", "[{'b': 0}, {}]"),
        ("FILTER(TRANSFORM(lines, x => x->item), x => x LIKE 'p%')", "[['pen'], None]"),
        ("REDUCE(lines, 0.00, (s, x) => s + x->price)", "[Decimal('119.75'), Decimal('0.00')]"),
        ("REDUCE(stock, '', (s, k, v) => s || k)", "['ab', '']"),
        ("REDUCE(sizes, 0e0, (s, x) => x)", "[6.0, 0.0]"),
        ("REDUCE(sizes, NULLIF(n, 2), (s, x) => x)", "[None, 0]"),
        ("REDUCE(sizes, 0, (s, x) => s + REDUCE(sizes, 0, (t, y) => t + x * y))", "[225, 0]"),
    ],
)
def test_lambdas(desk, text, results):
    assert repr([value for (value,) in desk.run(f"SELECT {text} FROM carts")]) == results


def test_lambdas_in_and_around_aggregates_and_as_a_key(desk):
    key = "FILTER(sizes, x => x > 4)"
    shares = "TRANSFORM(COLLECT_LIST(n), x => x * COUNT(*) + SUM(REDUCE(sizes, 0, (s, y) => s + y)))"
    rows = desk.run(f"SELECT FILTER(sizes, other => other > 4), {shares} FROM carts GROUP BY {key}")
    assert rows == [[[5, 6], [17]], [[], [0]]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("TRANSFORM(ARRAY[n, NULL], x => x + 1)", "calculates with a null"),
        ("TRANSFORM(stock, (k, v) => who, (k, v) => v)", "one key twice"),
        ("TRANSFORM(stock, (k, v) => NULLIF(k, 'a'), (k, v) => v)", "a null key"),
        ("TRANSFORM(GENERATE_SERIES(1, 1000), x => LPAD(who, 900000, '-'))", "units of work"),
        (
            "FILTER(GENERATE_SERIES(1, 9999), x => FILTER(GENERATE_SERIES(1, 9999), y => FALSE) IS NULL)",
            "units",
        ),
    ],
)
def test_a_call_that_fails_is_null_and_counted(desk, text, cause):
    del desk.records[1:]
    assert desk.run(f"SELECT {text} AS x FROM carts") == [[None]]
    assert cause in desk.causes["X", FAILED]


def test_a_parameters_name_is_not_in_the_generated_code(desk, monkeypatch):
    sources, define = [], expressions.Code.define
    monkeypatch.setattr(expressions.Code, "define", lambda *it: sources.append(str(it[2])) or define(*it))
    rows = desk.run("SELECT REDUCE(sizes, n, (`row`, `odd): name`) => `row` + `odd): name` + n) FROM carts")
    assert rows == [[23], [0]]
    assert "lambda" in "".join(sources)
    assert "odd" not in "".join(sources)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("EXPLODE(sizes) FROM shelves", "is for a stream"),
        ("EXPLODE(stock) FROM carts", r"EXPLODE takes \(ARRAY\)"),
        ("EXPLODE(CUBE_EXPLODE(sizes)) FROM carts", "CUBE_EXPLODE cannot stand in EXPLODE"),
        ("CASE WHEN n > 0 THEN EXPLODE(sizes) END FROM carts", "cannot stand in CASE"),
        ("TRANSFORM(sizes, x => EXPLODE(sizes)) FROM carts", "cannot stand in a lambda"),
        ("SUM(EXPLODE(sizes)) FROM carts", "cannot be used with an aggregate"),
        ("n FROM carts WHERE EXPLODE(sizes) > 1", "cannot stand in WHERE"),
        ("n FROM carts PARTITION BY EXPLODE(sizes)", "cannot stand in PARTITION BY"),
        ("sizes->* FROM carts", "needs a STRUCT"),
        ("place->*, 1 AS city FROM carts", "CITY is there twice"),
        ("LEN(place->*) FROM carts", "stands alone in SELECT"),
        ("TRANSFORM(sizes, (x, y) => x) FROM carts", r"write TRANSFORM\(array, x =>"),
        ("TRANSFORM(stock, (k, v) => v) FROM carts", r"write TRANSFORM\(array, x =>"),
        ("FILTER(n, x => TRUE) FROM carts", "this is on INTEGER"),
        ("FILTER() FROM carts", "write FILTER"),
        ("FILTER(sizes, x => x) FROM carts", "gives INTEGER, and has to give BOOLEAN"),
        ("TRANSFORM(stock, (k, v) => v, (k, v) => v) FROM carts", "has to give STRING"),
        ("REDUCE(lines, 0, (s, x) => s + x->price) FROM carts", "or the initial state"),
        ("REDUCE(sizes, 0, (x, x) => x) FROM carts", "X is there twice"),
        ("TRANSFORM(sizes, x => FILTER(sizes, x => x > 1)) FROM carts", "rename it"),
        ("TRANSFORM(sizes, 1 => 2) FROM carts", "parameters are names"),
        ("TRANSFORM(COLLECT_LIST(n), x => SUM(x)) FROM carts", "cannot take a lambda's parameter"),
        ("TRANSFORM(sizes, x => x), x FROM carts", "no column X"),
        ("ABS(x => x) FROM carts", "a lambda is an argument of"),
        ("n FROM carts WHERE n => 1", "write >= to compare"),
    ],
)
def test_refused(desk, text, message):
    with pytest.raises(QueryError, match=message):
        desk.plan(f"SELECT {text}")
