"""Formats other than JSON, header columns and dated results, on a real server."""

import json
import subprocess
import sys

import pytest

from eventproc import EventData
from tests.support.query_server import running_server
from tests.support.sql import Wire, eventually
from tests.support.writing import opened, stored

pytestmark = pytest.mark.slow
DEFAULT_LOG = "local"


async def test_a_delimited_table_with_a_header_is_queried_copied_and_described(url, tmp_path):
    def printed(*words):
        command = [sys.executable, "-m", "eventproc", *words, "--server", server.url]
        return " ".join(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())

    async with opened(url) as log:
        with running_server(tmp_path, log=url) as server, Wire(server) as wire:
            wire.ksql(
                """CREATE TABLE fares (id INT PRIMARY KEY, via BYTES HEADER('via'), price DECIMAL(6, 2))
                    WITH (PARTITIONS = 1, FORMAT = 'DELIMITED', VALUE_DELIMITER = 'TAB');
                CREATE TABLE prices AS SELECT id, price FROM fares;
                INSERT INTO fares VALUES (1, 9), (2, NULL);"""
            )
            await log.append("FARES", {0: [EventData(b"2.5\r\n", b'"1"', headers={"via": b"\xff"})]})
            assert wire.rows("SELECT * FROM fares WHERE id = 1;") == [[1, "/w==", 2.5]]
            eventually(lambda: sorted(wire.rows("SELECT * FROM prices;")), [[1, 2.5], [2, None]])
            assert {it.key: it.body for it in await stored(log, "PRICES")} == {b"1": b"2.50", b"2": b""}

            described = printed("sql", "-e", "DESCRIBE fares;")
            assert "VIA BYTES HEADER('via')" in described and "Value format: DELIMITED" in described
            assert "VALUE_DELIMITER = 'TAB'" in described
            assert "FARES DELIMITED/DELIMITED" in printed("schemas", "list")
            assert json.loads(printed("schemas", "get", "FARES"))["columns"][1]["header"] == "via"


async def test_a_stream_meets_a_dated_table_at_its_columns_time_and_passes_on_deletions(url, tmp_path):
    async with opened(url) as log:
        with running_server(tmp_path, log=url) as server, Wire(server) as wire:
            wire.ksql(
                """CREATE STREAM changes (k STRING KEY, price INT, since BIGINT) WITH (PARTITIONS = 1);
                CREATE STREAM orders (k STRING KEY, at BIGINT) WITH (PARTITIONS = 1, TIMESTAMP = 'at');
                INSERT INTO changes VALUES ('a', 1, 1000), ('a', 2, 500000), ('b', 3, 600000);
                INSERT INTO orders VALUES ('a', 2000), ('a', 700000);
                CREATE STREAM copied AS SELECT * FROM changes;
                CREATE TABLE known (k STRING PRIMARY KEY, price INT, since BIGINT)
                    WITH (KAFKA_TOPIC = 'COPIED');
                CREATE TABLE prices WITH (TIMESTAMP = 'since') AS SELECT * FROM known;
                CREATE STREAM billed AS SELECT o.k, at, price FROM orders o JOIN prices p ON o.k = p.k;"""
            )
            eventually(lambda: wire.rows("SELECT at, price FROM billed;"), [[2000, 1], [700_000, 2]])
            await log.append("CHANGES", {0: [EventData(None, b"b")]})
            eventually(lambda: wire.rows("SELECT k, price FROM prices;"), [["a", 2]])
            assert [it.timestamp for it in await stored(log, "PRICES")][:3] == [1000, 500_000, 600_000]


def test_only_a_command_that_an_older_server_would_misread_has_format_2(tmp_path):
    with running_server(tmp_path) as server, Wire(server) as wire:
        wire.ksql(
            """CREATE STREAM a (n INT) WITH (PARTITIONS = 1);
            CREATE STREAM b (n INT) WITH (PARTITIONS = 1, VALUE_FORMAT = 'KAFKA');
            CREATE STREAM c (n INT) WITH (PARTITIONS = 1, WRAP_SINGLE_VALUE = false);
            CREATE STREAM d (n BYTES HEADER('n')) WITH (PARTITIONS = 1);
            INSERT INTO a SELECT * FROM b;"""
        )
    files = sorted(tmp_path.glob("**/catalog/commands/*/*.json"))
    assert [json.loads(each.read_bytes())["format"] for each in files] == [1, 2, 2, 2, 2]
