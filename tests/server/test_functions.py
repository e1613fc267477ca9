"""Table functions and aggregates in persistent queries."""

import pytest

from tests.support.query_server import running_server
from tests.support.sql import Wire, eventually

pytestmark = pytest.mark.extra

SCRIPT = """
CREATE STREAM batches (site STRING KEY, visits ARRAY<STRUCT<who STRING, n INT>>) WITH (PARTITIONS = 2);
CREATE STREAM visits AS SELECT site, EXPLODE(FILTER(visits, it => it->n > 0))->* FROM batches;
CREATE TABLE ends AS SELECT who, EARLIEST_BY_OFFSET(n, 3) AS a, LATEST_BY_OFFSET(n, 3) AS z FROM visits
    WINDOW SESSION (1 SECOND) GROUP BY who;
"""


def test_sessions_merge_in_the_order_of_arrival_after_a_restart(tmp_path):
    def send(at, *numbers):
        visits = [{"who": "ann", "n": n} for n in numbers]
        wire.insert("batches", [{"ROWTIME": at, "site": "shop", "visits": visits}])

    def ends():
        return sorted(wire.rows("SELECT a, z FROM ends;"))

    with running_server(tmp_path) as server, Wire(server) as wire:
        wire.ksql(SCRIPT)
        send(2000, 1, 0, 2)
        eventually(ends, [[[1, 2], [1, 2]]])
    with running_server(tmp_path) as server, Wire(server) as wire:
        send(0, 3, 4)
        eventually(ends, [[[1, 2], [1, 2]], [[3, 4], [3, 4]]])
        send(1000, 5)
        eventually(ends, [[[1, 2, 3], [3, 4, 5]]])
