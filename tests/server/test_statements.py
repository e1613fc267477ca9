"""POST /ksql and the other plain routes, on a real server."""

import itertools
from decimal import Decimal

import pytest

from tests.support.query_server import running_server
from tests.support.sql import Wire, eventually

_numbers = itertools.count()


@pytest.fixture(scope="module")
def wire(tmp_path_factory):
    with (
        running_server(tmp_path_factory.mktemp("server"), "--lease-duration=3") as server,
        Wire(server) as wire,
    ):
        yield wire
        assert "Traceback" not in server.output()


@pytest.fixture
def s(wire):
    """The name of a new stream."""
    name = f"S{next(_numbers)}"
    wire.ksql(f"CREATE STREAM {name} (pier STRING KEY, riders INT) WITH (PARTITIONS = 2, FORMAT = 'json');")
    return name


def test_information(wire):
    assert wire.get("/").headers["location"] == "/info"
    assert wire.call("/info")["KsqlServerInfo"]["serverStatus"] == "RUNNING"
    assert wire.call("/healthcheck")["isHealthy"] is True
    assert (wire.get("/nothing").status_code, wire.get("/ksql").status_code) == (404, 405)


def test_create_describe_list_and_drop(wire):
    text = """CREATE STREAM ${n} (pier STRING KEY, fare DECIMAL(6, 2), crew ARRAY<VARCHAR>,
        pos STRUCT<lat DOUBLE>, `t` MAP<STRING, BIGINT>) WITH (kafka_topic='${n}', partitions=2);"""
    (made,) = wire.ksql(text, sessionVariables={"n": "ferries"})
    assert made == {
        "@type": "currentStatus",
        "statementText": text.replace("${n}", "ferries"),
        "commandId": "stream/`FERRIES`/create",
        "commandStatus": {"status": "SUCCESS", "message": "created stream FERRIES", "queryId": None},
        "commandSequenceNumber": made["commandSequenceNumber"],
        "warnings": [],
    }
    assert wire.call(f"/status/{made['commandId']}") == made["commandStatus"]
    described, topics, streams = wire.ksql("DESCRIBE ferries; LIST TOPICS; show streams")
    assert described["sourceDescription"]["fields"] == [
        {"name": "PIER", "schema": {"type": "STRING"}, "type": "KEY"},
        {"name": "FARE", "schema": {"type": "DECIMAL", "parameters": {"precision": 6, "scale": 2}}},
        {"name": "CREW", "schema": {"type": "ARRAY", "memberSchema": {"type": "STRING"}}},
        {
            "name": "POS",
            "schema": {"type": "STRUCT", "fields": [{"name": "LAT", "schema": {"type": "DOUBLE"}}]},
        },
        {"name": "t", "schema": {"type": "MAP", "memberSchema": {"type": "BIGINT"}}},
    ]
    assert {"name": "ferries", "replicaInfo": [1, 1]} in topics["topics"]
    listed = {"type": "STREAM", "name": "FERRIES", "topic": "ferries", "keyFormat": "KAFKA"}
    assert listed | {"valueFormat": "JSON", "isWindowed": False} in streams["streams"]

    assert "already exists" in wire.refused("CREATE STREAM ferries (a INT);")
    assert wire.ksql("CREATE STREAM IF NOT EXISTS ferries (a INT);")[0]["@type"] == "warning_entity"
    assert "write DROP STREAM" in wire.refused("DROP TABLE ferries;")
    wire.ksql("DROP STREAM ferries; CREATE STREAM again WITH (KAFKA_TOPIC = 'ferries');")
    assert (
        wire.ksql("DESCRIBE again;")[0]["sourceDescription"]["fields"]
        == described["sourceDescription"]["fields"]
    )
    dropped, absent = wire.ksql("DROP STREAM again DELETE TOPIC; DROP STREAM IF EXISTS again;")
    assert dropped["commandId"] == "stream/AGAIN/drop" and absent["commandStatus"]["status"] == "SUCCESS"
    assert dropped["commandSequenceNumber"] > made["commandSequenceNumber"]
    assert "ferries" not in wire.names("TOPICS") and "AGAIN" not in wire.names("STREAMS")


def test_a_wrong_statement_prevents_the_whole_request(wire, s):
    script = f"""INSERT INTO {s} VALUES ('a', 1); CREATE STREAM fresh AS SELECT * FROM {s};
        INSERT INTO fresh VALUES ('b', 'many');"""
    error = wire.call("/ksql", {"ksql": script}, 400)
    assert (error["@type"], error["statementText"]) == (
        "statement_error",
        "INSERT INTO fresh VALUES ('b', 'many');",
    )
    assert "column RIDERS: INTEGER is needed" in error["message"]
    assert wire.rows(f"SELECT * FROM {s};") == [] and "FRESH" not in wire.names("TOPICS")


def test_wrong_requests(wire, s):
    wire.refused(f"SELECT * FROM {s};", 40002)
    wire.refused("PRINT 'x';", 40002)
    wire.refused(" -- nothing", 40000)
    wire.refused("SHOW TOPICS;" * 1001, 40000)
    assert "SHOW CONNECTORS is not supported" in wire.refused("SHOW CONNECTORS;")
    assert "or give PARTITIONS" in wire.refused("CREATE STREAM x (a INT) WITH (KAFKA_TOPIC = 'absent');")
    assert "with 2 partitions" in wire.refused(
        f"CREATE STREAM x (a INT) WITH (KAFKA_TOPIC = '{s}', PARTITIONS = 3);"
    )
    assert "the field RIDERS" in wire.refused(f"CREATE STREAM x (riders STRING) WITH (KAFKA_TOPIC = '{s}');")
    assert "no query NOPE" in wire.refused("TERMINATE NOPE;")
    assert "earliest" in wire.refused("SET 'auto.offset.reset' = 'newest';")
    window = f"CREATE TABLE x AS SELECT pier, COUNT(*) FROM {s} WINDOW TUMBLING (SIZE 0 DAYS) GROUP BY pier;"
    assert "size" in wire.refused(window)
    for body in b"", b"[]", b'{"ksql": 1}', b"\xff", b'{"x": ' + b"[" * 100_000:
        assert wire.post("/ksql", content=body).json()["error_code"] == 40000


def test_values_keep_their_types(wire):
    wire.ksql(
        """CREATE STREAM typed (d DECIMAL(30, 10), f DOUBLE, a ARRAY<BIGINT>, p STRUCT<x INT, y INT>)
            WITH (PARTITIONS = 1);
        DEFINE big = '12345678901234567890.0123456789';
        INSERT INTO typed VALUES (${big}, 1, ARRAY[1, NULL], STRUCT(y := 2)), (-1, 1e0 / 0, ARRAY[], NULL);
        INSERT INTO typed (ROWTIME) VALUES (5);"""
    )
    first, second, third = wire.rows("SELECT *, ROWTIME = 5 FROM typed;")
    assert first == [Decimal("12345678901234567890.0123456789"), 1, [1, None], {"X": None, "Y": 2}, False]
    assert (second, third) == ([-1, "Infinity", [], None, False], [None, None, None, None, True])
    assert "does not fit" in wire.refused("INSERT INTO typed (d) VALUES (0.00000000001);")


@pytest.mark.slow
def test_persistent_queries_run_until_terminated_and_leave_nothing(wire, s):
    wire.insert(s, [{"pier": "north", "riders": 5}])
    _, totals, feed = wire.ksql(
        f"""CREATE STREAM {s}_all (pier STRING KEY, riders BIGINT) WITH (PARTITIONS = 3);
        CREATE TABLE {s}_t AS SELECT riders > 9 AS full, SUM(riders) AS n FROM {s}_all GROUP BY riders > 9;
        INSERT INTO {s}_all SELECT riders, pier FROM {s} EMIT CHANGES;"""
    )
    totals, feed = (each["commandStatus"]["queryId"] for each in (totals, feed))
    wire.insert(s, [{"pier": "south", "riders": 10}, {"pier": "north", "riders": 2}, {"pier": "x"}])
    eventually(lambda: wire.rows(f"SELECT * FROM {s}_t;"), [[False, 7], [True, 10]])
    (listed,) = [each for each in wire.ksql("SHOW QUERIES;")[0]["queries"] if each["id"] == totals]
    assert (listed["sinks"], listed["state"], listed["statusCount"]) == (
        [f"{s}_T"],
        "RUNNING",
        {"RUNNING": 1},
    )
    assert "store totals" in wire.ksql(f"EXPLAIN {totals};")[0]["queryDescription"]["topology"]
    assert feed in wire.refused(f"DROP STREAM {s};")
    assert "its own rows" in wire.refused(f"INSERT INTO {s} SELECT pier, 1 AS riders FROM {s}_all;")
    assert "result of a query" in wire.refused(f"INSERT INTO {s}_t VALUES (TRUE, 1);")

    wire.ksql(f"TERMINATE {feed};")
    wire.insert(s, [{"pier": "late", "riders": 100}])
    wire.insert(f"{s}_all", [{"pier": "direct", "riders": 1}])
    eventually(lambda: wire.rows(f"SELECT n FROM {s}_t;"), [[8], [10]])
    assert any(totals in each for each in wire.names("ALL TOPICS"))
    assert not any(totals in each for each in wire.names("TOPICS"))
    wire.ksql(f"DROP TABLE {s}_t DELETE TOPIC;")
    assert not {totals, feed} & set(wire.names("QUERIES"))
    eventually(lambda: [each for each in wire.names("ALL TOPICS") if f"{s}_T" in each], [])
    assert len(wire.rows(f"SELECT * FROM {s}_all;")) == 5


def test_a_persistent_query_can_begin_at_the_end_and_counts_what_it_skips(wire, s):
    wire.insert(s, [{"pier": "old", "riders": 1}])
    wire.ksql(
        f"SET 'auto.offset.reset' = 'latest'; CREATE STREAM {s}_new AS SELECT pier, 4 / riders q FROM {s};"
    )
    wire.insert(s, [{"pier": "new", "riders": 0}])
    eventually(lambda: wire.rows(f"SELECT * FROM {s}_new;"), [["new", None]])
    eventually(
        lambda: wire.ksql(f"DESCRIBE {s}_new EXTENDED;")[0]["sourceDescription"]["errorStats"],
        "skipped 1: Q, cannot be worked out",
    )


def test_joins_and_windows_over_topics_that_are_partitioned_differently(wire, s):
    wire.ksql(
        f"""CREATE TABLE {s}_piers (name STRING PRIMARY KEY, town STRING) WITH (PARTITIONS = 3);
        INSERT INTO {s}_piers (ROWTIME, name, town) VALUES (1, 'a', 'X'), (1, 'b', 'X'), (1, 'c', 'Y');
        INSERT INTO {s} (ROWTIME, pier, riders)
            VALUES (1000, 'a', 1), (3000, 'b', 2), (2000, 'c', 4), (9000, 'a', 8);
        CREATE TABLE {s}_w AS SELECT town, SUM(riders) n FROM {s} JOIN {s}_piers ON pier = name
            WINDOW SESSION (2 SECONDS) GROUP BY town;"""
    )
    everything = [["X", 1000, 3000, 3], ["X", 9000, 9000, 8], ["Y", 2000, 2000, 4]]
    eventually(lambda: wire.rows(f"SELECT * FROM {s}_w;"), everything)
    assert wire.rows(f"SELECT n FROM {s}_w WHERE town = 'X' AND WINDOWSTART > 1000;") == [[8]]
    assert wire.ksql(f"DESCRIBE {s}_w;")[0]["sourceDescription"]["windowType"] == "SESSION"


def test_the_other_sides_column_can_stand_for_an_outer_joins_key(wire, s):
    wire.ksql(
        f"""CREATE TABLE {s}_t (name STRING PRIMARY KEY, town STRING) WITH (PARTITIONS = 2);
        INSERT INTO {s} VALUES ('unknown', 1);
        CREATE STREAM {s}_j AS SELECT name, riders, town FROM {s} LEFT JOIN {s}_t ON pier = name;"""
    )
    eventually(lambda: wire.rows(f"SELECT * FROM {s}_j;"), [["unknown", 1, None]])


@pytest.mark.slow
def test_a_backlog_of_many_days_is_joined_with_the_prices_of_its_time(wire, s):
    day, days = 86_400_000, range(60)
    wire.ksql(
        f"""CREATE TABLE {s}_p (n INT PRIMARY KEY, price INT, t BIGINT)
            WITH (PARTITIONS = 3, TIMESTAMP = 't');"""
    )
    wire.insert(f"{s}_p", [{"n": n, "price": d, "t": d * day} for d in days for n in range(3)])
    wire.insert(
        s, [{"pier": str(k), "riders": k % 3, "ROWTIME": d * day + 1} for d in days for k in range(200)]
    )
    wire.ksql(
        f"""CREATE TABLE {s}_t AS SELECT riders, SUM(price), COUNT(*) FROM {s} JOIN {s}_p ON riders = n
            GROUP BY riders;"""
    )
    wanted = [[n, count * sum(days), count * len(days)] for n, count in enumerate([67, 67, 66])]
    eventually(lambda: wire.rows(f"SELECT * FROM {s}_t;"), wanted)


@pytest.mark.slow
def test_create_warns_of_the_records_that_a_topic_has(wire, s):
    def warnings(text):
        return " ".join(each["message"] for each in wire.ksql(text)[-1]["warnings"])

    wire.ksql(f"CREATE STREAM {s}_a (k INT KEY, n INT) WITH (PARTITIONS = 1, KEY_FORMAT = 'JSON');")
    wire.insert(f"{s}_a", [{"k": 1234, "n": 1}, {"k": None}])
    on_it = f"WITH (KAFKA_TOPIC = '{s}_A');"
    said = warnings(f"CREATE TABLE {s}_b (k INT PRIMARY KEY) {on_it}")
    assert "1 of the topic's first 2" in said and "KEY_FORMAT = 'JSON'" in said and "has no key" in said
    assert warnings(f"CREATE STREAM {s}_c (n INT) {on_it}") == ""


@pytest.mark.slow
def test_old_windows_are_left_out_after_their_retention(wire, s):
    ahead = 7_000_000_000_000  # from a wrong clock, and so it expires nothing
    wire.ksql(
        f"""INSERT INTO {s} (ROWTIME, pier) VALUES (0, 'a'), (8000, 'a'), ({ahead}, 'a'), (10000, 'a');
        CREATE TABLE {s}_w AS SELECT pier, COUNT(*) FROM {s}
            WINDOW TUMBLING (SIZE 1 SECOND, RETENTION 5 SECONDS) GROUP BY pier;"""
    )
    eventually(lambda: wire.rows(f"SELECT WINDOWSTART FROM {s}_w;"), [[8000], [10_000], [ahead]])


@pytest.mark.slow
def test_a_command_that_never_comes_is_not_waited_for_without_end(wire):
    assert (
        wire.call("/ksql", {"ksql": "SHOW TABLES;", "commandSequenceNumber": 10**6}, 503)["error_code"]
        == 50301
    )
