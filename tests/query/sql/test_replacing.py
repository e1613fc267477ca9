"""Which changes CREATE OR REPLACE takes."""

import pytest

from eventproc.query.catalog.types import TypeMismatchError
from eventproc.query.common.encoding import pack
from eventproc.query.sql.parser import parse
from eventproc.query.sql.replacing import check_state, padded_rows, successor
from tests.support.sql import Desk

SCRIPT = """CREATE STREAM s (k STRING KEY, a INT, b INT); CREATE STREAM other (k STRING KEY, a INT, b INT);
CREATE TABLE t (k STRING PRIMARY KEY, c INT);"""
SUMS = "SELECT k, SUM(a) AS x FROM s GROUP BY k"
WINDOWS = "SELECT k, SUM(a) FROM s WINDOW TUMBLING (SIZE 1 HOUR) GROUP BY k"
JOIN = "SELECT s.k, c FROM s JOIN t ON s.k = t.k"


def check(old, new, script=SCRIPT):
    check_state(parse(old), Desk(SCRIPT).plan(old), parse(new), Desk(script).plan(new))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("SELECT k, a FROM s", "SELECT k, a + 1, b FROM s WHERE b > 0"),
        (SUMS, "SELECT z.k, SUM(z.a) AS x, SUM(a) * 2 FROM s z WHERE b > 0 GROUP BY z.k HAVING SUM(a) > 1"),
        (WINDOWS, WINDOWS.replace("HOUR", "HOUR, RETENTION 2 DAYS")),
        (JOIN, "SELECT x.k, c, a FROM s x JOIN t y ON x.k = y.k WHERE c > b"),
    ],
)
def test_the_state_stays_valid(old, new):
    check(old, new)
    check(new, old)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("SELECT * FROM s", "SELECT * FROM other", "in FROM"),
        ("SELECT * FROM s PARTITION BY a", "SELECT * FROM s PARTITION BY a + 1", "PARTITION BY"),
        (SUMS, SUMS.replace("(a)", "(b)"), "aggregates"),
        (SUMS, f"{SUMS} HAVING COUNT(*) > 1", "aggregates"),
        ("SELECT SUM(a), SUM(b) FROM s GROUP BY k", "SELECT SUM(b), SUM(a) FROM s GROUP BY k", "their order"),
        ("SELECT TOPK(a, 2) FROM s GROUP BY k", "SELECT TOPK(a, 3) FROM s GROUP BY k", "aggregates"),
        (SUMS, SUMS.replace("k", "UCASE(k)"), "GROUP BY"),
        (WINDOWS, WINDOWS.replace("HOUR", "HOUR, GRACE PERIOD 9 DAYS"), "WINDOW"),
        (WINDOWS, f"{WINDOWS} EMIT FINAL", "EMIT FINAL"),
        (JOIN, JOIN.replace("JOIN", "LEFT JOIN"), "the joins"),
        (JOIN, f"{JOIN} WHERE t.ROWOFFSET > 0", "without ROWPARTITION"),
    ],
)
def test_the_state_would_be_wrong(old, new, reason):
    with pytest.raises(TypeMismatchError, match=reason):
        check(old, new)


def test_a_join_cannot_take_up_new_columns():
    with pytest.raises(TypeMismatchError, match="table T, which has new columns"):
        check(JOIN, JOIN, SCRIPT.replace("c INT", "c INT, d INT"))


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("(a INT, b INT)", "(a INT)", "column B INTEGER"),
        ("(a INT, b INT)", "(a INT, c INT, b INT)", "column B INTEGER"),
        ("(a INT)", "(a BIGINT)", "column A INTEGER"),
        ("(a INT)", "(a INT, k INT KEY)", "key's columns"),
        ("(a INT)", "(a INT) WITH (KAFKA_TOPIC = 'y')", "KAFKA_TOPIC"),
        ("(a BIGINT)", "(a BIGINT) WITH (TIMESTAMP = 'a')", "TIMESTAMP"),
        ("(a INT)", "(a INT) WITH (VALUE_FORMAT = 'DELIMITED')", "value's format"),
        (
            "(a INT) WITH (FORMAT = 'DELIMITED')",
            "(a INT, b INT) WITH (FORMAT = 'DELIMITED')",
            "no field names",
        ),
    ],
)
def test_the_records_would_be_misread(old, new, reason):
    with pytest.raises(TypeMismatchError, match=reason):
        successor(*(Desk("").create(f"CREATE STREAM x {each}") for each in (old, new)))


def test_a_row_in_a_repartition_topic_gains_nulls():
    serde = padded_rows(Desk(SCRIPT).state.relations["S"])
    assert serde.deserialize(pack(["k", 1, 1000, 0, 7])) == ["k", 1, None, 1000, 0, 7]
    assert serde.deserialize(pack(["k", 1, 2, 1000, 0, 7])) == ["k", 1, 2, 1000, 0, 7]
