"""Windows, timers and partial matches survive kill -9. For a long run, set QUERY_KILLS."""

import asyncio
import os
import random
import sys
import time
from subprocess import PIPE

import pytest

from tests.conftest import extra, on_logs
from tests.support.query_apps import PARTITIONS, QUERIES, answer, closing, random_events, send_events, written

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("QUERY_KILLS", "3"))
ROUND = 1000


@on_logs("local", extra("kafka"))
@pytest.mark.timeout(120 + 30 * KILLS)
async def test_killed_workers_leave_the_exact_answer(bench, tmp_path):
    await bench.create(PARTITIONS)
    for label in QUERIES:
        await bench.log.create_topic(f"{bench.sink}-{label}", 1)
    began = int(time.time() * 1000) - 20 * ROUND * KILLS  # so that no event is dated ahead
    events, chance, workers = random_events(ROUND * KILLS, began), random.Random(0), []
    events += closing(events)

    async def add_worker():
        command = "-m", "tests.support.query_apps", bench.url, bench.name, tmp_path / "store"
        workers.append(await asyncio.create_subprocess_exec(sys.executable, *command, stdout=PIPE))
        assert await workers[-1].stdout.readline() == b"running\n"

    async def trickle(some):
        for start in range(0, len(some), 25):
            await send_events(bench, some[start : start + 25])
            await asyncio.sleep(0.05)  # a producer that is still sending when a worker dies

    async def kill_one(rows):
        await bench.output(rows, f"{bench.sink}-global")  # so that there is state to lose
        await asyncio.sleep(chance.random())  # so that kills hit any phase of a commit
        (victim := workers.pop(0)).kill()
        await victim.wait()

    try:
        await add_worker()
        for start in range(0, ROUND * KILLS, ROUND):
            await add_worker()
            await asyncio.gather(trickle(events[start : start + ROUND]), kill_one(start // 2 + 50))
        await send_events(bench, events[ROUND * KILLS :])
        for label, text in QUERIES.items():
            wanted = answer(text, events)
            assert await written(bench, len(wanted), f"-{label}") == wanted, label
    finally:
        for worker in workers:
            worker.kill()
            await worker.wait()
