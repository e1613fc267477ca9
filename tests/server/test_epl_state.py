"""The shards of an EPL query share the server's limit on its state."""

import pytest

from tests.support.query_server import running_server
from tests.support.sql import Wire, eventually

pytestmark = [pytest.mark.slow, pytest.mark.extra]


def test_a_query_waits_at_the_limit_and_goes_on_under_a_higher_one(tmp_path):
    def field(wire, name):
        return {each["name"]: each[name] for each in wire.call("/epl/queries")["queries"]}

    text = "SELECT k, COUNT(DISTINCT s) AS c FROM A GROUP BY k"
    with running_server(tmp_path, "--max-state-bytes", "500000") as server, Wire(server) as wire:
        wire.call("/epl/open_target", {"name": "A", "partitions": 5})
        for name, query in {"large": text, "small": text.replace("DISTINCT", "")}.items():
            wire.call("/epl/register", {"name": name, "query": query, "max_delay": 0})
        wire.call("/epl/send", {"target": "A", "events": [{"k": 1, "s": f"{n:9999}"} for n in range(12)]})
        eventually(lambda: "past 100,000 bytes" in str(field(wire, "error")["large"]), True)
        eventually(lambda: field(wire, "rowsOut")["small"], 12)
    with running_server(tmp_path) as server, Wire(server) as wire:
        counts = []

        def fetched():
            counts.extend(row["c"] for _, row in wire.call("/epl/fetch", {"name": "large"})["rows"])
            return counts

        eventually(fetched, list(range(1, 13)))
