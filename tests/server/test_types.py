"""Times, bytes and custom types, from the statement to the client."""

from datetime import UTC, date, datetime, time, timedelta, timezone
from urllib.parse import urlsplit

import pytest

from eventproc import ConfigurationError
from eventproc.ksql import BlockingClient, ClientOptions
from tests.support.query_server import running_server
from tests.support.sql import Wire, eventually

pytestmark = pytest.mark.slow
DEFAULT_LOG = "local"
SHOWN = ["2031-04-05", "2031-04-05T06:07:08.009", {"OPENS": "09:30", "TAG": "AP8="}]


def test_a_query_outlives_its_custom_type_and_shows_times_as_text(url, tmp_path):
    with running_server(tmp_path, log=url) as server, Wire(server) as wire:
        wire.ksql(
            """CREATE TYPE clock AS TIME;
            CREATE TYPE shop AS STRUCT<opens clock, tag BYTES>;
            CREATE TYPE IF NOT EXISTS clock AS INT;
            CREATE STREAM sales (at TIMESTAMP, shop shop) WITH (PARTITIONS = 1);
            CREATE TABLE days AS SELECT CAST(at AS DATE) AS day, MAX(at) AS last,
                LATEST_BY_OFFSET(CAST(shop AS shop)) AS shop FROM sales GROUP BY CAST(at AS DATE);
            INSERT INTO sales VALUES (CAST('2031-04-05' AS DATE), STRUCT(tag := TO_BYTES('a', 'utf8')));
            DROP TYPE shop;
            DROP TYPE IF EXISTS shop;"""
        )
        assert "already exists" in wire.refused("CREATE TYPE clock AS INT;")
        assert "built-in" in wire.refused("CREATE TYPE date AS INT;")
        assert "no type SHOP" in wire.refused("DROP TYPE shop;")
        assert "no type SHOP" in wire.refused("CREATE STREAM s (a shop) WITH (PARTITIONS = 1);")
        assert "not a TIMESTAMP" in wire.refused("INSERT INTO sales (at) VALUES (CAST('06:07' AS clock));")
        first = [["2031-04-05T00:00:00.000", "00:00"]]
        assert wire.rows("SELECT at, CAST(at AS clock) FROM sales;") == first

    with running_server(tmp_path, log=url) as server, Wire(server) as wire:
        assert wire.ksql("SHOW TYPES;")[0]["types"] == {"CLOCK": {"type": "TIME"}}
        with BlockingClient(ClientOptions(host="127.0.0.1", port=urlsplit(server.url).port)) as client:
            moment = datetime(2031, 4, 5, 7, 7, 8, 9000, timezone(timedelta(hours=1)))
            client.insert_into("sales", {"at": moment, "shop": {"opens": time(9, 30), "tag": b"\0\xff"}})
            look_up = "SELECT * FROM days WHERE day = '2031-04-05';"
            eventually(lambda: wire.rows(look_up), [SHOWN])
            accept = {"accept": "application/json"}
            assert wire.call("/query", {"ksql": look_up}, headers=accept)[1]["row"]["columns"] == SHOWN
            as_array = wire.call("/query-stream", {"sql": look_up}, headers=accept)
            assert as_array[1] == SHOWN
            (row,) = client.execute_query(look_up)
    shop = row.get_ksql_object("SHOP")
    assert (row.get_date("DAY"), shop.get_time("OPENS")) == (date(2031, 4, 5), time(9, 30))
    assert (row.get_timestamp("LAST"), row.get_timestamp("LAST").tzinfo) == (moment, UTC)
    assert shop.get_bytes("TAG") == b"\0\xff"
    with pytest.raises(ConfigurationError, match="cannot read as a time"):
        shop.get_time("TAG")
