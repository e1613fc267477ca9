"""A record's headers, its timestamp, and a null in place of its value."""

import struct

import pytest

from eventproc.query.catalog.types import TypeMismatchError
from eventproc.query.common.errors import QueryError, TextError
from eventproc.query.sql.inserting import Inserter
from eventproc.query.sql.parser import parse
from eventproc.streams.engine.stamps import HEADER
from tests.query.sql.records import Persistent
from tests.support.sql import Desk

ALL = "ARRAY<STRUCT<key STRING, value BYTES>> HEADERS"
STREAM = "CREATE STREAM s (k STRING KEY, n BIGINT);"


def test_header_has_the_last_header_of_its_key_and_is_a_plain_column_of_the_result():
    query = Persistent(
        """CREATE STREAM s (h BYTES HEADER('it''s'), n INT, k STRING KEY, other BYTES HEADER('IT''S'));
        CREATE STREAM o AS SELECT * FROM s;"""
    )
    query.send("S", b'{"n": 1, "h": "AAAA"}', b"a", headers=[("it's", b"x"), ("it's", b"\xff")])
    assert query.written() == [(b"a", b'{"H":"/w==","N":1,"OTHER":null}')]
    assert not query.sink.headers


def test_headers_has_all_in_order_but_the_stamp_of_a_query():
    query = Persistent(f"CREATE STREAM s (n INT, h {ALL}); CREATE STREAM o AS SELECT h FROM s;")
    query.send("S", b'{"n": 1}', headers=[("b", b"\0"), ("a", None), (HEADER, bytes(16))])
    query.send("S", b'{"n": 1}')
    both = b'{"H":[{"KEY":"b","VALUE":"AA=="},{"KEY":"a","VALUE":null}]}'
    assert query.written() == [(None, both), (None, b'{"H":[]}')]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("h STRING HEADER('a')", "write BYTES HEADER"),
        ("h BYTES HEADERS", "write ARRAY<STRUCT<key STRING"),
        ("h BYTES HEADER('')", "give the header's key"),
        ("g BYTES HEADER('a'), h BYTES HEADER('a')", "the same header"),
        (f"g BYTES HEADER('a'), h {ALL}", "the same header"),
    ],
)
def test_a_wrong_header_column_is_refused(columns, message):
    with pytest.raises(QueryError, match=message):
        Desk(f"CREATE STREAM s (n INT, {columns});")


def test_an_insert_cannot_set_a_header_column():
    inserter = Inserter(Desk("CREATE STREAM s (h BYTES HEADER('a'), n INT);").state.relations["S"])
    assert inserter.from_values(parse("INSERT INTO s VALUES (1)"))[0].body == b'{"N":1}'
    with pytest.raises(TextError, match="column H: it is read from the headers"):
        inserter.from_values(parse("INSERT INTO s (h, n) VALUES (NULL, 1)"))
    with pytest.raises(TypeMismatchError, match="column H: it is read from the headers"):
        inserter.from_object({"h": None, "n": 1})


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("STREAM o AS SELECT k, IFNULL(n, 0) AS n FROM s", [b"a"]),
        ("STREAM o WITH (KEY_FORMAT = 'JSON') AS SELECT * FROM s", [b'"a"']),
        ("STREAM o AS SELECT UCASE(k), n FROM s PARTITION BY UCASE(k)", [b"A"]),
        ("STREAM o AS SELECT IFNULL(n, 1), k FROM s PARTITION BY IFNULL(n, 1)", [None]),
        ("STREAM o AS SELECT n, k, 1 FROM s PARTITION BY n, k", [b'{"N":null,"K":"a"}']),
        ("STREAM o AS SELECT n, -n AS m, k FROM s PARTITION BY n, -n", [b'{"N":null,"M":null}']),
        ("STREAM o AS SELECT * FROM s WHERE n IS NULL", []),
        ("STREAM o WITH (TIMESTAMP = 'n') AS SELECT * FROM s", []),
        ("STREAM o AS SELECT * FROM s a JOIN s b WITHIN 1 DAY ON a.k = b.k", []),
        ("TABLE o AS SELECT k, COUNT(*) FROM s GROUP BY k", []),
    ],
)
def test_only_a_projection_passes_on_a_null_value(text, keys):
    query = Persistent(f"{STREAM} CREATE {text};")
    query.send("S", None, b"a")
    assert query.written() == [(key, None) for key in keys]
    assert set(query.skipped) == (set() if keys else {("S", "null value")})


def test_a_query_from_before_null_values_were_passed_on_still_skips_them():
    query = Persistent(f"{STREAM} CREATE STREAM o AS SELECT n, -n, k FROM s PARTITION BY n, -n;", version=2)
    query.send("S", None, b"a")
    query.send("S", b'{"n": null}', b"a")
    assert query.written() == [(None, b'{"K":"a"}')]


def timestamps(query, *values):
    for value in values:
        query.send("S", value, b"a", timestamp=9000)
    return [each.timestamp for each in query.read("O")]


@pytest.mark.parametrize(("version", "wanted"), [(None, [50, 20]), (2, [50, 0, 20])])
def test_a_streams_records_have_the_time_of_its_column(version, wanted):
    query = Persistent(f"{STREAM} CREATE STREAM o WITH (TIMESTAMP = 'n') AS SELECT * FROM s;", version)
    assert timestamps(query, b'{"n": 50}', b'{"n": -1}', b'{"n": 20}') == wanted
    assert query.skipped["O.N", "no timestamp"] == 3 - len(wanted)


@pytest.mark.parametrize(("version", "wanted"), [(None, [50, 9000, 20]), (2, [9000] * 3)])
def test_a_tables_rows_have_the_time_of_its_column_and_a_deletion_its_own(version, wanted):
    query = Persistent(
        """CREATE TABLE s (k STRING PRIMARY KEY, at TIMESTAMP);
        CREATE TABLE o WITH (TIMESTAMP = 'at') AS SELECT * FROM s;""",
        version,
    )
    assert timestamps(query, b'{"at": 50}', None, b'{"at": 20}') == wanted


def test_the_time_can_be_in_the_key():
    desk = Desk("CREATE STREAM s (at BIGINT KEY, n INT) WITH (TIMESTAMP = 'at');")
    for key in struct.pack(">q", 70), struct.pack(">q", -1), None, b"80":
        desk.raw("S", b'{"n": 1}', key, at=5)
    assert desk.run("SELECT ROWTIME FROM s EMIT CHANGES;") == [[70], [80]]
    assert desk.skipped == {("S.AT", "no timestamp"): 2}
