"""What queries stored in format 1 still opens: the catalog, snapshots, journals and parcels.

The fixture is what `python -m tests.test_query_formats DIRECTORY` leaves. It must never be remade.
"""

import asyncio
import shutil
import sys
from contextlib import AsyncExitStack
from pathlib import Path

from checkpoint_stores import FilePartitionManager
from eventproc.query import QueryEngine
from eventproc.query.runtime import journal
from tests.support.helpers import until
from tests.support.query_apps import (
    PARTITIONS,
    QUERIES,
    answer,
    closing,
    query_app,
    random_events,
    send_events,
    written,
)
from tests.support.streams import Bench, at_rest
from tests.support.writing import opened

FIXTURE = Path(__file__).parent / "fixtures/format-1/query"
ALL = "COUNT(DISTINCT v), SUM(v / 4), AVG(v), STDDEV(v), MEDIAN(v), MIN(v), MAXBY(v).n, FIRST(v), LAST(v)"
#: Between them they have every piece of a machine that is stored.
STORED = [
    *list(QUERIES.values())[1:],
    f"SELECT {ALL}, SUM(CAST(v, decimal)), PRIOR(2, n) FROM A",
    f"SELECT k, {ALL} FROM A.win:time_length_batch(1 sec, 7).std:latest(v) GROUP BY ROLLUP(k)",
    "SELECT SUM(v) FROM A.win:ext_timed_batch(n, 9 msec).std:unique(k)",
    "SELECT k, slope FROM A.std:groupwin(k).win:ext_timed(n, 40 msec).stat:linest(n, v)",
    "SELECT SUM(v) FROM A.ext:rank(k, 4, v).ext:sort(3, n).win:time_accum(1 sec).win:firstlength(99)",
]
EVENTS = random_events(120, 1000)
EVENTS += closing(EVENTS)
#: At the tests' usual interval, this many groups would spend the whole process on renewing leases.
CALM = {"load_balancing": {"interval": 1.0, "lease_duration": 30}}


async def run(home, *portions):
    """Return each query's output."""
    manager, making = FilePartitionManager(home / "store"), len(portions) > 1
    async with opened(url := f"local://{home}/log") as log, AsyncExitStack() as stack:
        bench, apps = Bench(url, log), []
        bench.source, bench.sink, bench.other = "q.in", "q.out", "q.other"
        if making:
            await bench.create(PARTITIONS)
        for number, text in enumerate(STORED):
            if making:
                await log.create_topic(f"q.out{number}", 1)
            app = query_app(url, "q", text, str(number), max_delay=10**10, idle_timeout=None, **CALM)
            apps.append(await stack.enter_async_context(app.running(manager)))
        for portion in portions:
            if making:  # first a snapshot, and then entries on top of it
                journal._LEAST_BETWEEN = 0 if portion is portions[0] else 1 << 30
            before = [app.status().events_in for app in apps]
            await send_events(bench, portion)
            for app, count in zip(apps, before, strict=True):
                await until(lambda app=app, count=count: app.status().events_in > count)
                await at_rest(app, tasks=PARTITIONS)
        counts = [0 if making else len(answer(text, EVENTS)) for text in STORED]
        return [await written(bench, count, str(number)) for number, count in enumerate(counts)]


async def test_queries_go_on_from_format_1(tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    engine = QueryEngine(partition_manager=FilePartitionManager(tmp_path / "store"))
    engine.open_target("A")
    assert engine.fields("A") == {"n": "integer", "k": "string", "v": "integer"}
    assert await run(tmp_path, EVENTS[80:]) == [answer(text, EVENTS) for text in STORED]


if __name__ == "__main__":
    asyncio.run(run(Path(sys.argv[1]).absolute(), EVENTS[:55], EVENTS[55:80]))
