"""Streams and tables whose keys have a window."""

import struct

import pytest

from eventproc.model.errors import ConfigurationError
from eventproc.query.catalog.types import TypeMismatchError
from eventproc.query.sql.inserting import Inserter
from tests.support.sql import Desk, Gone

SCRIPT = """
CREATE STREAM hours (pier STRING KEY, riders INT) WITH (WINDOW_TYPE = 'tumbling', WINDOW_SIZE = '1 hour');
CREATE TABLE seats (pier STRING PRIMARY KEY, n INT) WITH (WINDOW_TYPE = 'HOPPING', WINDOW_SIZE = '1 HOURS');
CREATE TABLE crews (pier STRING PRIMARY KEY, n INT) WITH (WINDOW_TYPE = 'HOPPING', WINDOW_SIZE = '1 HOUR');
CREATE STREAM spelled (pier STRING KEY, fare INT)
    WITH (WINDOW_TYPE = 'TUMBLING', WINDOW_SIZE = '1 HOUR', KEY_FORMAT = 'JSON');
CREATE STREAM visits (id INT KEY, pages INT) WITH (WINDOW_TYPE = 'Session');
CREATE STREAM plain (pier STRING KEY, riders INT);
"""
HOUR = 3_600_000


def key(columns, *times):
    return columns + struct.pack(f">{len(times)}q", *times)


@pytest.fixture
def desk():
    return Desk(SCRIPT)


def test_bounds_come_from_the_key(desk):
    desk.raw("HOURS", b'{"riders": 3}', key(b"north", HOUR))
    desk.raw("HOURS", b'{"riders": 4}')
    desk.raw("HOURS", b'{"riders": 5}', b"short")
    assert desk.run("SELECT * FROM hours EMIT CHANGES") == [
        ["north", HOUR, 2 * HOUR, 3],
        [None, None, None, 4],
    ]
    assert desk.skipped == {("HOURS", "wrong key"): 1}
    desk.raw("VISITS", b'{"pages": 2}', key(struct.pack(">i", 7), 90, 20))
    assert desk.run("SELECT * FROM visits EMIT CHANGES") == [[7, 20, 90, 2]]


def test_rows_join_within_their_window_whatever_their_key_format(desk):
    desk.raw("HOURS", b'{"riders": 3}', key(b"north", 0))
    desk.raw("HOURS", b'{"riders": 4}', key(b"north", HOUR))
    desk.raw("SPELLED", b'{"fare": 9}', key(b' "north"', HOUR))
    text = "SELECT h.WINDOWSTART, riders, fare FROM hours h JOIN spelled s WITHIN 1 DAY ON h.pier = s.pier"
    assert desk.run(text) == [[HOUR, 4, 9]]


def test_a_stream_looks_up_its_own_window(desk):
    desk.raw("SEATS", b'{"n": 50}', key(b"north", 0))
    desk.raw("HOURS", b'{"riders": 3}', key(b"north", 0))
    desk.raw("HOURS", b'{"riders": 4}', key(b"north", HOUR))
    text = "SELECT riders, n FROM hours h LEFT JOIN seats s ON h.pier = s.pier"
    assert desk.run(text) == [[3, 50], [4, None]]


def test_a_deleted_window_leaves_a_join_of_tables(desk):
    desk.raw("SEATS", b'{"n": 50}', key(b"north", HOUR))
    desk.raw("CREWS", b'{"n": 2}', key(b"north", HOUR))
    desk.raw("CREWS", None, key(b"north", HOUR))
    rows = desk.run("SELECT s.pier, s.WINDOWSTART, s.n + c.n FROM seats s JOIN crews c ON s.pier = c.pier")
    assert rows[-2:] == [["north", HOUR, 52], Gone(["north", HOUR, None])]


def test_windows_add_up_and_an_update_replaces_its_window(desk):
    for start, n in (0, 5), (HOUR, 7), (0, 6):
        desk.raw("SEATS", b'{"n": %d}' % n, key(b"north", start))
        desk.raw("HOURS", b'{"riders": %d}' % n, key(b"north", start))
    assert desk.run("SELECT pier, SUM(n) FROM seats GROUP BY pier")[-1] == ["north", 13]
    assert desk.run("SELECT pier, SUM(riders), MAX(WINDOWSTART) FROM hours GROUP BY pier")[-1] == [
        "north",
        18,
        HOUR,
    ]
    text = "SELECT pier, WINDOWEND, SUM(riders) FROM hours WINDOW TUMBLING (SIZE 1 DAY) GROUP BY pier"
    assert desk.run(text)[-1] == ["north", 24 * HOUR, 18]


def test_a_result_keeps_the_window_in_its_key(desk):
    copy = desk.create("CREATE STREAM copy AS SELECT * FROM hours PARTITION BY riders")
    assert ([each.name for each in copy.columns], copy.window.size) == (["RIDERS", "PIER"], HOUR)
    assert desk.create("CREATE TABLE sums AS SELECT pier, SUM(n) FROM seats GROUP BY pier").window is None
    with pytest.raises(TypeMismatchError, match="would have no window"):
        Inserter(copy)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("(k INT KEY, a INT) WITH (WINDOW_TYPE = 'HOPPING')", "needs a WINDOW_SIZE"),
        ("(k INT KEY, a INT) WITH (WINDOW_TYPE = 'HOPPING', WINDOW_SIZE = '0 DAYS')", "needs a WINDOW_SIZE"),
        ("(k INT KEY, a INT) WITH (WINDOW_SIZE = '1 DAY')", "WINDOW_TYPE is"),
        ("(k INT KEY, a INT) WITH (WINDOW_TYPE = 'SESSION', WINDOW_SIZE = '1 DAY')", "no fixed size"),
        ("(a INT) WITH (WINDOW_TYPE = 'SESSION')", "needs a key column"),
        ("WITH (WINDOW_TYPE = 'SESSION') AS SELECT * FROM plain", "the SELECT gives the window"),
        ("AS SELECT pier, WINDOWEND FROM hours", "no column can be called WINDOWEND"),
        ("AS SELECT * FROM hours h JOIN plain p WITHIN 1 DAY ON h.pier = p.pier", "has no windows"),
        ("AS SELECT * FROM hours h JOIN visits v WITHIN 1 DAY ON riders = id", "sessions with sessions"),
        ("AS SELECT * FROM hours h JOIN spelled s WITHIN 1 DAY ON riders = fare", "joined on their keys"),
    ],
)
def test_refused(desk, text, reason):
    with pytest.raises(ConfigurationError, match=reason):
        desk.create(f"CREATE STREAM x {text}")


@pytest.mark.parametrize(
    ("selected", "having"),
    [
        ("MIN(WINDOWSTART)", ""),
        ("SUM(riders * p.WINDOWEND)", ""),
        ("COUNT(*)", "HAVING MAX(ABS(WINDOWEND)) > 1"),
    ],
)
def test_bounds_are_refused_in_an_aggregate(desk, selected, having):
    with pytest.raises(ConfigurationError, match="cannot be in an aggregate"):
        desk.plan(f"SELECT {selected} FROM plain p WINDOW SESSION (1 DAY) GROUP BY pier {having}")
