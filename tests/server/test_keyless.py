"""Rows without a key stay in order from one persistent query to the next."""

import pytest

from tests.support.query_server import running_server
from tests.support.sql import Wire, eventually

pytestmark = pytest.mark.slow


def test_exploded_rows_reach_the_next_query_in_order(tmp_path):
    with running_server(tmp_path) as server, Wire(server) as wire:
        wire.ksql(
            """CREATE STREAM carts (who STRING, items ARRAY<INT>)
                WITH (KAFKA_TOPIC = 'carts', PARTITIONS = 4);
            CREATE STREAM lines AS SELECT who, EXPLODE(items) AS item FROM carts;
            CREATE TABLE seen AS SELECT who, COLLECT_LIST(item) AS items, LATEST_BY_OFFSET(item) AS latest
                FROM lines GROUP BY who;
            INSERT INTO carts VALUES ('ann', ARRAY[1, 2, 3, 4, 5, 6, 7]);"""
        )
        eventually(lambda: wire.rows("SELECT ARRAY_LENGTH(items) FROM seen;"), [[7]])
        assert wire.rows("SELECT * FROM seen;") == [["ann", [1, 2, 3, 4, 5, 6, 7], 7]]
