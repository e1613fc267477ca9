"""What a server stored in the command log's format 2 still opens, with the state of that version's queries.

The fixture is what `python -m tests.server.test_format_2 DIRECTORY` leaves. It must never be remade.
"""

import shutil
import sys
from pathlib import Path

import pytest

from tests import FIXTURES
from tests.server.test_formats import serving
from tests.support.sql import eventually

FIXTURE = FIXTURES / "format-2/server"
SESSIONS = """CREATE OR REPLACE TABLE sessions WITH (VALUE_FORMAT = 'JSON') AS
    SELECT k, LATEST_BY_OFFSET(n, 3), STDDEV_SAMP(n), CORRELATION(n, -n), ATTR(day), TOPK(n, tag, 1){}
    FROM s WINDOW SESSION (5 MILLISECONDS) GROUP BY k;"""
SCRIPT = f"""
CREATE TYPE label AS BYTES;
CREATE STREAM s (k STRING KEY, n INT, day DATE, tag label, trace BYTES HEADER('trace'))
    WITH (PARTITIONS = 1, VALUE_FORMAT = 'DELIMITED', VALUE_DELIMITER = '|');
{SESSIONS.format("")}
{SESSIONS.format(", 'added'")}
"""


def add(wire, n, at):
    wire.insert("s", [{"k": "a", "n": n, "day": "2031-04-05", "tag": "AA==", "ROWTIME": at}])


@pytest.mark.slow
def test_a_server_goes_on_from_format_2(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    with serving(tmp_path) as wire:
        (query,) = wire.ksql("SHOW QUERIES;")[0]["queries"]
        assert query["state"] == "PAUSED"
        wire.ksql("RESUME ALL; CREATE STREAM labels (tag label) WITH (PARTITIONS = 1);")
        add(wire, 3, at=15)  # which merges the two sessions
        row = ["a", 10, 20, [5, 1, 3], 4, -1, "2031-04-05", [{"sort_col": 5, "col0": "AA=="}], "added"]
        eventually(lambda: wire.rows("SELECT * FROM sessions;"), [row])


def make(home):
    with serving(home) as wire:
        wire.ksql(SCRIPT)
        add(wire, 5, at=20)
        add(wire, 1, at=10)
        eventually(lambda: len(wire.rows("SELECT * FROM sessions;")), 2)
        wire.ksql("PAUSE ALL;")


if __name__ == "__main__":
    make(Path(sys.argv[1]).absolute())
