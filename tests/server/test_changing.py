"""CREATE OR REPLACE, ALTER, PAUSE, RESUME, PRINT and windowed results, on real servers."""

import contextlib
import itertools

import pytest

from eventproc.server.auth.roles import ROLES
from tests import FIXTURES
from tests.conftest import on_logs
from tests.support.query_server import running_server
from tests.support.sql import Wire, eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def wire(tmp_path_factory):
    with (
        running_server(tmp_path_factory.mktemp("server"), "--lease-duration=3") as server,
        Wire(server) as wire,
    ):
        yield wire
        assert "Traceback" not in server.output()


def started(wire, text):
    return wire.ksql(text)[-1]["commandStatus"]["queryId"]


def has(wire, name, rows):
    eventually(lambda: sorted(wire.rows(f"SELECT * FROM {name};"), key=repr), rows)


def states(wire, query):
    (listed,) = [each for each in wire.ksql("SHOW QUERIES;")[0]["queries"] if each["id"] == query]
    (admin,) = [each for each in wire.call("/admin/v2/queries")["queries"] if each["id"] == query]
    return {listed["state"], admin["state"], wire.ksql(f"EXPLAIN {query};")[0]["queryDescription"]["state"]}


def test_a_replaced_query_goes_on_and_its_readers_keep_their_columns(wire):
    wire.ksql("CREATE OR REPLACE STREAM fares (k STRING KEY, a INT) WITH (PARTITIONS = 1);")
    query = started(wire, "CREATE TABLE sums AS SELECT k, SUM(a) AS n FROM fares GROUP BY k;")
    reader = started(wire, "CREATE TABLE copied AS SELECT * FROM sums;")
    wire.ksql("INSERT INTO fares VALUES ('x', 1), ('x', 2);")
    has(wire, "copied", [["x", 3]])
    text = """SET 'auto.offset.reset' = 'latest'; PAUSE ALL;
        ALTER STREAM fares ADD COLUMN void BOOLEAN;
        INSERT INTO fares VALUES ('x', 10, false), ('x', 100, true);
        CREATE OR REPLACE TABLE sums AS SELECT k, SUM(a) AS n, -SUM(a) AS owed FROM fares
            WHERE void = false GROUP BY k;"""
    assert started(wire, text) == query
    assert states(wire, query) == states(wire, reader) == {"PAUSED"}
    wire.ksql("RESUME ALL;")
    has(wire, "sums", [["x", 13, -13]])
    has(wire, "copied", [["x", 13]])
    assert states(wire, query) == states(wire, reader) == {"RUNNING"}
    assert "aggregates" in wire.refused(
        "CREATE OR REPLACE TABLE sums AS SELECT k, COUNT(*) AS n, -SUM(a) AS owed FROM fares GROUP BY k;"
    )
    assert "with AS SELECT" in wire.refused("CREATE OR REPLACE TABLE sums (k STRING PRIMARY KEY, n BIGINT);")
    wire.ksql(f"TERMINATE {reader}; TERMINATE {query};")
    assert "terminated" in wire.refused("CREATE OR REPLACE TABLE copied AS SELECT * FROM sums;")
    assert "no query" in wire.refused(f"RESUME {query};")


def test_a_source_is_read_only(wire):
    wire.ksql(
        "CREATE SOURCE STREAM ledger (a INT) WITH (PARTITIONS = 1);"
        "CREATE STREAM l2 (a INT) WITH (PARTITIONS = 1);"
    )
    for text in (
        "INSERT INTO ledger VALUES (1)",
        "INSERT INTO ledger SELECT * FROM l2",
        "ALTER STREAM ledger ADD b INT",
        "CREATE OR REPLACE STREAM ledger (a INT)",
        "DROP STREAM ledger DELETE TOPIC",
    ):
        assert "created as a SOURCE" in wire.refused(text)
    wire.ksql("DROP STREAM ledger;")


def test_a_windowed_table_is_copied_declared_and_printed(wire):
    wire.ksql(
        """CREATE STREAM taps (id INT KEY, a INT) WITH (PARTITIONS = 1);
        CREATE TABLE visits AS SELECT id, COUNT(*) AS n FROM taps WINDOW SESSION (5 SECONDS) GROUP BY id;
        CREATE TABLE busy WITH (KEY_FORMAT = 'JSON') AS SELECT * FROM visits WHERE n > 1;
        CREATE STREAM changes (id INT KEY, n BIGINT) WITH (KAFKA_TOPIC = 'VISITS', WINDOW_TYPE = 'SESSION');
        CREATE STREAM by_count AS SELECT * FROM changes WHERE n = 2 PARTITION BY n;
        INSERT INTO taps (id, a, ROWTIME) VALUES (7, 0, 1000), (7, 0, 3000), (7, 0, 60000);"""
    )
    has(wire, "busy", [[7, 1000, 3000, 2]])
    has(wire, "by_count", [[2, 1000, 3000, 7]])
    assert wire.rows("PRINT BY_COUNT FROM BEGINNING LIMIT 1;") == [[3000, 0, 0, "[2@1000/3000]", '{"ID":7}']]
    assert "has SESSION windows" in wire.refused(
        "INSERT INTO changes SELECT id, CAST(a AS BIGINT) n FROM taps;"
    )


def test_print(wire):
    wire.ksql("CREATE STREAM notes (id INT KEY, a INT) WITH (KAFKA_TOPIC = 'my.notes-1', PARTITIONS = 1);")
    wire.insert("notes", [{"id": n, "a": n, "ROWTIME": 1500 + n} for n in range(500)])
    rows = wire.rows("PRINT my.notes-1 FROM BEGINNING SAMPLE 150 LIMIT 4;")
    assert rows == [[1500 + n, 0, n, str(n), f'{{"A":{n}}}'] for n in (0, 150, 300, 450)]
    assert wire.post(
        "/query", json={"ksql": "print 'my.notes-1' from beginning limit 1;"}
    ).text.splitlines() == [
        "Key format: KAFKA",
        "Value format: JSON",
        'rowtime: 1970/01/01 00:00:01.500 Z, key: 0, value: {"A":0}, partition: 0',
    ]
    with wire.pushed("PRINT `my.notes-1`;") as (header, rows):
        assert header["columnNames"] == ["ROWTIME", "PARTITION", "OFFSET", "KEY", "VALUE"]
        wire.ksql("INSERT INTO notes (a, ROWTIME) VALUES (-1, 5);")
        assert next(rows) == [5, 0, 500, None, '{"A":-1}']
        wire.ksql(f"TERMINATE {header['queryId']};")
        assert list(rows) == []
    assert "no topic 'MY.NOTES-1'" in wire.refused("PRINT MY.NOTES-1;", path="/query-stream")
    assert "1 or more" in wire.refused("PRINT x INTERVAL 0;", path="/query-stream")


@pytest.mark.extra
@pytest.mark.timeout(240)
@on_logs("kafka")
def test_a_pause_and_a_replacement_hold_on_every_server_and_after_a_kill(url, topic, tmp_path):
    numbers, sent = itertools.count(), []

    def start():
        home, store = tmp_path / str(next(numbers)), f"file://{tmp_path}/store"
        server = stack.enter_context(running_server(home, "--lease-duration=4", log=url, store=store))
        return server, stack.enter_context(Wire(server))

    def send(wire):
        ids = range(len(sent), len(sent) + 200)
        assert {it["status"] for it in wire.insert("s", [{"id": n, "g": n % 5} for n in ids])} == {"ok"}
        sent.extend(ids)

    def counts(more=""):
        return (
            f"TABLE t WITH (KAFKA_TOPIC = '{topic}-t') AS SELECT g, COUNT(*) AS n {more} FROM s GROUP BY g;"
        )

    with contextlib.ExitStack() as stack:
        (first, one), (second, two) = start(), start()
        one.ksql(f"CREATE STREAM s (id INT KEY, g INT) WITH (KAFKA_TOPIC = '{topic}', PARTITIONS = 4);")
        query = started(one, f"CREATE {counts()}")
        reports = lambda: one.call("/admin/v2/queries")["queries"][0]["servers"].values()  # noqa: E731
        eventually(lambda: [each["tasks"] > 0 for each in reports()], [True, True])
        send(one)
        two.ksql(f"CREATE OR REPLACE {counts(', COUNT(*) * 2 AS twice')}")
        send(one)
        has(two, "t", [[g, 80, 160] for g in range(5)])
        one.ksql(f"PAUSE {query};")
        assert two.ksql("SHOW QUERIES;")[0]["queries"][0]["statusCount"] == {"PAUSED": 2}
        send(two)
        first.kill()
        second.kill()
        _, three = start()
        assert states(three, query) == {"PAUSED"}
        # A later query that has caught up shows that the paused one has had the time to.
        three.ksql(
            f"CREATE TABLE u WITH (KAFKA_TOPIC = '{topic}-u') AS SELECT g, COUNT(*) FROM s GROUP BY g;"
        )
        has(three, "u", [[g, 120] for g in range(5)])
        has(three, "t", [[g, 80, 160] for g in range(5)])
        three.ksql(f"RESUME {query};")
        has(three, "t", [[g, 120, 240] for g in range(5)])


def test_roles(tmp_path):
    users = FIXTURES / "format-1/users.json"
    with running_server(tmp_path, "--users", users) as server, contextlib.ExitStack() as stack:
        reader, writer, admin = (
            stack.enter_context(Wire(server, auth=(it, f"{it}-pässword"))) for it in ROLES
        )
        writer.ksql("CREATE OR REPLACE STREAM s (a INT) WITH (PARTITIONS = 1); INSERT INTO s VALUES (1);")
        writer.ksql("CREATE STREAM c (a INT) WITH (KAFKA_TOPIC = 'connect-configs', PARTITIONS = 1);")
        for text in (
            "PAUSE ALL",
            "RESUME ALL",
            "ALTER STREAM s ADD b INT",
            "CREATE OR REPLACE STREAM s (a INT, b INT)",
        ):
            assert "needs the role admin" in writer.refused(text, 40300)
            admin.ksql(text)
        assert "needs the role writer" in reader.refused("PRINT S", 40300, "/query")
        assert writer.rows("PRINT S FROM BEGINNING LIMIT 1")[0][-1] == '{"A":1}'
        for topic in "connect-configs", "eventproc-query-x", "_schemas":
            assert "needs the role admin" in writer.refused(f"PRINT {topic}", 40300, "/query-stream")
        assert admin.rows("PRINT connect-configs LIMIT 0") == []
