"""The scheduler of a server's computing. Each test waits for an event, and none for a time."""

import asyncio
import threading

import pytest

from checkpoint_stores import InMemoryPartitionManager
from eventproc.query.common.budget import charge, pause
from eventproc.server.engine import persistent
from eventproc.server.engine.turns import Turns
from tests.support.inside_server import inside_server


class Endless:
    """A row that ends only when it is told to, or unwound."""

    def __init__(self, units=0):
        self.units, self.running, self.ended, self.stop = units, False, False, False

    def __call__(self):
        try:
            charge(self.units)
            self.running = True
            while not self.stop:
                pause()
        except Exception:
            pytest.fail("a step would have caught this, and gone on")
        finally:
            self.ended = True


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.001)


async def test_endless_rows_share_time_with_each_other_and_with_a_quick_call():
    turns, rows = Turns(), [Endless() for _ in range(12)]
    tasks = [asyncio.create_task(turns.share().run(row)) for row in rows]
    await until(lambda: all(row.running for row in rows))
    assert await turns.share().run(sum, [1, 2]) == 3
    assert not any(row.ended for row in rows)
    for row in rows:
        row.stop = True
    await asyncio.gather(*tasks)


async def test_a_row_stops_when_its_caller_is_gone_and_the_query_is_still_closed():
    share, row = Turns().share(), Endless()
    task = asyncio.create_task(share.run(row))
    await until(lambda: row.running)
    task.cancel()
    assert await share.run(lambda: row.ended) is True


async def test_only_two_large_rows_are_in_memory_at_once():
    turns, rows, small = Turns(), [Endless(10_000_000) for _ in range(5)], Endless()
    tasks = [asyncio.create_task(turns.share().run(row)) for row in (*rows, small)]
    for count in range(2, 6):
        await until(lambda: small.running and sum(row.running for row in rows) >= count)  # noqa: B023
        await turns.share().run(int)
        held = [row for row in rows if row.running and not row.stop]
        assert len(held) == 2
        held[0].stop = True
    for row in *rows, small:
        row.stop = True
    await asyncio.gather(*tasks)


async def test_a_blocked_call_holds_up_only_its_own_share():
    turns, freed, order = Turns(), threading.Event(), []
    share = turns.share()
    first = asyncio.gather(share.run(lambda: order.append(freed.wait(30))), share.run(order.append, "second"))
    await asyncio.sleep(0)
    await turns.share().run(lambda: (order.append("other"), freed.set()))
    await first
    assert order == ["other", True, "second"]


async def test_a_query_that_has_used_much_time_goes_on_beside_new_ones():
    turns, rows = Turns(), [Endless() for _ in range(4)]
    tasks = [asyncio.create_task(turns.share(is_brief=False).run(row)) for row in rows]
    try:
        await until(lambda: all(row.running for row in rows))
        (busy := turns.share(is_brief=False)).bill(1e9)
        assert await asyncio.wait_for(busy.run(sum, [1, 2]), 15) == 3
    finally:
        for row in rows:
            row.stop = True
        await asyncio.gather(*tasks)


async def test_persistent_queries_are_planned_outside_the_lane_of_look_ups(tmp_path, monkeypatch):
    build_app, lanes = persistent.build_app, []

    def watched(backend, *arguments):
        lanes.append(len(backend.turns._slow.running))
        return build_app(backend, *arguments)

    monkeypatch.setattr(persistent, "build_app", watched)
    async with inside_server(f"local://{tmp_path}/log", InMemoryPartitionManager()) as server:
        await server.ksql(
            "CREATE STREAM s (n INT) WITH (PARTITIONS = 1); CREATE STREAM t AS SELECT n FROM s;"
        )
        await until(lambda: lanes)
    assert lanes[0] > 0
