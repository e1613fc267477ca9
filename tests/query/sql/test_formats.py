"""DELIMITED, KAFKA and bare JSON, and which formats a query's result gets."""

import csv
import io
import random
import struct
from decimal import Decimal

import pytest

from eventproc.query.common.errors import QueryError
from eventproc.query.sql.formats import codec_of, value_reader, value_writer
from eventproc.query.sql.formats.choosing import format_properties
from eventproc.query.sql.inserting import Inserter
from tests.query.sql.records import Persistent
from tests.support.sql import Desk

SALES = "CREATE STREAM s (n INT, who STRING, price DECIMAL(6, 2)) WITH (VALUE_FORMAT = 'DELIMITED'{});"


def relation_of(script):
    return list(Desk(script).state.relations.values())[-1]


def test_a_line_is_read_as_people_and_spreadsheets_write_it():
    read = value_reader(relation_of(SALES.format("")))
    for line in (
        b"7,ann,1.5",
        b"7,ann,1.50\n",
        b"7,ann,1.500\r\n",
        b"\xef\xbb\xbf7,ann,1.50",
        b'"7","ann","1.50"',
        b' 7 , "ann" , 1.50 ',
        b"+007,ann,15e-1",
        b"7.0,ann,1.5",
    ):
        assert read(line) == (7, "ann", Decimal("1.50")), line
    assert read(b',"", ') == (None, None, None)
    assert read(b'1,"a, ""b""\nc",')[1] == 'a, "b"\nc'
    assert read(b'1, 5" nail ,')[1] == ' 5" nail '


@pytest.mark.parametrize(
    ("line", "reason", "cause"),
    [
        (b"n,who,price", "wrong type", "column N: INTEGER is needed"),
        (b"7,ann,1.505", "wrong type", "without losing digits"),
        (b'7,ann,"1,50"', "wrong type", "column PRICE"),
        (b"7;ann;1.5", "not a DELIMITED row", "3 fields with ',' between are needed, and it has 1"),
        (b"7,ann,1,50", "not a DELIMITED row", "it has more"),
        (b'7,"ann,1.5', "not a DELIMITED row", "field 2 has a quote"),
        (b"7,ann,1.5\n8,bo,2", "not a DELIMITED row", "a record is one row"),
        (b"7,ren\xe9,1.5", "not a DELIMITED row", "not UTF-8"),
    ],
)
def test_a_line_that_could_be_misread_is_skipped_with_its_cause(line, reason, cause):
    desk = Desk(SALES.format(""))
    desk.raw("S", line)
    assert desk.run("SELECT * FROM s EMIT CHANGES;") == []
    (((_, counted), told),) = desk.causes.items()
    assert counted == reason and cause in told


def test_every_type_that_a_line_holds_comes_back():
    relation = relation_of(
        """CREATE STREAM s (n BIGINT, b BOOLEAN, x DOUBLE, d DECIMAL(12, 8), at TIMESTAMP, day DATE, t TIME,
        raw BYTES) WITH (FORMAT = 'DELIMITED', VALUE_DELIMITER = 'TAB');"""
    )
    read, write = value_reader(relation), value_writer(relation)
    row = -5, True, 1e10, Decimal("0E-8"), 2031, 9000, 1000, b"\xff\0"
    assert write(row) == b'"-5"\ttrue\t1.0E10\t0.00000000\t2031\t9000\t1000\t/wA='
    assert read(write(row)) == row
    as_text = b"1\tFALSE\t-Infinity\t1\t1970-01-02 00:00:01\t1970-01-03\t00:01\t"
    assert read(as_text) == (1, False, float("-inf"), 1, 86_401_000, 2, 60_000, None)


@pytest.mark.parametrize(("named", "delimiter"), [(",", ","), ("SPACE", " "), ("^", "^"), ("\\", "\\")])
def test_lines_agree_with_pythons_csv_module(named, delimiter):
    relation = relation_of(
        f"""CREATE STREAM s (a STRING KEY, b STRING KEY, c STRING, d STRING)
        WITH (FORMAT = 'DELIMITED', KEY_DELIMITER = '{named}', VALUE_DELIMITER = '{named}');"""
    )
    read, write, keys = value_reader(relation), value_writer(relation), codec_of(relation)
    rng, letters = random.Random(0), 'aé,^\\" \t\r\n#'
    for _ in range(200):
        row = tuple("".join(rng.choices(letters, k=rng.randrange(4))) for _ in range(2))
        assert tuple(next(csv.reader([write(row).decode()], delimiter=delimiter))) == row
        csv.writer(line := io.StringIO(), delimiter=delimiter).writerow(row)
        assert read(line.getvalue().encode()) == tuple(each or None for each in row)
        assert keys.reader()(keys.writer()(row)) == row


def test_a_delimited_key_is_one_key_however_it_is_quoted():
    query = Persistent(
        """CREATE STREAM s (k INT KEY, n INT) WITH (FORMAT = 'DELIMITED');
        CREATE TABLE t AS SELECT k, SUM(n) AS total, COUNT(*) AS n FROM s GROUP BY k;"""
    )
    for key in b"7", b'"7"', b"07\r\n":
        query.send("S", b"2", key)
    assert query.written()[-1] == (b"7", b"6,3")


@pytest.mark.parametrize(
    ("kind", "value", "body"),
    [
        ("STRING", "é", "é".encode()),
        ("INT", -2, struct.pack(">i", -2)),
        ("BIGINT", 1 << 40, struct.pack(">q", 1 << 40)),
        ("DOUBLE", 0.5, struct.pack(">d", 0.5)),
        ("BYTES", b"\xff", b"\xff"),
    ],
)
def test_a_kafka_value_is_one_column_in_binary(kind, value, body):
    desk = Desk(f"CREATE STREAM s (v {kind}) WITH (VALUE_FORMAT = 'KAFKA');")
    assert Inserter(desk.state.relations["S"]).from_object({"v": value}).body == body
    desk.raw("S", body)
    assert desk.run("SELECT v FROM s EMIT CHANGES;") == [[value]]


def test_a_kafka_value_of_another_width_is_skipped():
    desk = Desk("CREATE STREAM s (v BIGINT) WITH (VALUE_FORMAT = 'KAFKA');")
    desk.raw("S", b"12")
    assert desk.run("SELECT v FROM s EMIT CHANGES;") == []
    assert desk.skipped == {("S", "not in the KAFKA format"): 1}


def test_a_bare_value_is_read_and_written_but_not_inherited():
    source = "CREATE STREAM s (v ARRAY<DECIMAL(20, 2)>) WITH (WRAP_SINGLE_VALUE = false);"
    for given, wanted in ("", b'{"V":%b}'), ("WITH (WRAP_SINGLE_VALUE = false)", b"%b"):
        query = Persistent(f"{source} CREATE STREAM o {given} AS SELECT * FROM s;")
        query.send("S", b"[123456789012345678.1]")
        assert query.written() == [(None, wanted % b"[123456789012345678.10]")]


def test_a_table_keeps_a_row_whose_one_value_is_null_unless_the_format_has_only_tombstones():
    for given, body in ("VALUE_FORMAT = 'DELIMITED'", b""), ("VALUE_FORMAT = 'KAFKA'", None):
        query = Persistent(
            f"CREATE TABLE t (k STRING PRIMARY KEY, v INT); CREATE TABLE o WITH ({given}) AS SELECT * FROM t;"
        )
        query.send("T", b'{"v": null}', b"a")
        assert query.written() == [(b"a", body)]
        assert body is None or value_reader(query.sink)(body) == (None,)


def test_a_row_with_only_a_key_is_not_a_tombstone():
    for name in "KAFKA", "DELIMITED":
        relation = relation_of(f"CREATE TABLE t (k STRING PRIMARY KEY) WITH (FORMAT = '{name}');")
        assert value_reader(relation)(Inserter(relation).from_object({"k": "a"}).body) == ()


LINES = """CREATE STREAM s (k INT KEY, a STRING, b INT)
    WITH (FORMAT = 'DELIMITED', KEY_DELIMITER = ';', VALUE_DELIMITER = '|');"""


@pytest.mark.parametrize(
    ("given", "record"),
    [
        ("", (b"x;1", b"7|2")),
        ("WITH (VALUE_DELIMITER = 'TAB', KEY_DELIMITER = ',')", (b"x,1", b"7\t2")),
        ("WITH (VALUE_FORMAT = 'JSON')", (b"x;1", b'{"K":7,"C":2}')),
        ("WITH (FORMAT = 'JSON')", (b'{"A":"x","B":1}', b'{"K":7,"C":2}')),
    ],
)
def test_a_result_has_its_inputs_formats_unless_it_names_others(given, record):
    query = Persistent(f"{LINES} CREATE STREAM o {given} AS SELECT *, b + 1 AS c FROM s PARTITION BY a, b;")
    query.send("S", b"x|1", b"7")
    assert query.written() == [record]


def test_a_join_meets_keys_in_other_formats_and_has_the_first_inputs():
    query = Persistent(
        f"""{LINES} CREATE TABLE t (k INT PRIMARY KEY, town STRING);
        CREATE STREAM o AS SELECT s.k, a, town FROM s JOIN t ON s.k = t.k;"""
    )
    query.send("T", b'{"town": "Oslo"}', struct.pack(">i", 7), timestamp=0)
    query.send("S", b"x|1", b"7", timestamp=1)
    assert query.written() == [(b"7", b"x|Oslo")]
    assert format_properties(query.sink) == {"KEY_DELIMITER": "';'", "VALUE_DELIMITER": "'|'"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "o (a ARRAY<INT>) WITH (VALUE_FORMAT = 'DELIMITED')",
            "cannot hold ARRAY; use JSON",
        ),
        ("o (a INT, b INT) WITH (VALUE_FORMAT = 'KAFKA')", "holds only one column"),
        ("o (a BOOLEAN) WITH (VALUE_FORMAT = 'KAFKA')", "cannot hold BOOLEAN"),
        ("o (k INT KEY, a INT) WITH (KEY_FORMAT = 'NONE')", "holds no columns"),
        ("o (a INT) WITH (VALUE_FORMAT = 'NONE')", "NONE is not supported"),
        ("o (a INT) WITH (VALUE_DELIMITER = ';')", "is for the VALUE_FORMAT DELIMITED"),
        ("o (a INT) WITH (FORMAT = 'DELIMITED', VALUE_DELIMITER = ' ')", "'TAB', 'SPACE', or one character"),
        ("o (a INT) WITH (FORMAT = 'DELIMITED', VALUE_DELIMITER = '\"')", "other than a double quote"),
        ("o (a INT) WITH (FORMAT = 'DELIMITED', WRAP_SINGLE_VALUE = true)", "cannot be true with DELIMITED"),
        ("o (a INT, b INT) WITH (WRAP_SINGLE_VALUE = false)", "is for a value of one column"),
        ("o (a INT) WITH (WRAP_SINGLE_VALUE = 1)", "is true or false"),
        ("o (a INT) WITH (FORMAT = 'JSON', VALUE_FORMAT = 'KAFKA')", "FORMAT sets the VALUE_FORMAT too"),
        ("o WITH (VALUE_FORMAT = 'DELIMITED')", "do not name their columns"),
        ("o AS SELECT k, ARRAY[b] FROM s", "cannot hold ARRAY"),
        ("o AS SELECT ARRAY[b], a FROM s PARTITION BY ARRAY[b]", "with KEY_FORMAT = 'JSON'"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(text, message):
    with pytest.raises(QueryError, match=message):
        Desk(f"{LINES} CREATE STREAM {text};")
