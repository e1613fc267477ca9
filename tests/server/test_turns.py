"""The scheduler of a server's computing. Each test waits for an event, and none for a time."""

import asyncio
import threading
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from checkpoint_stores import InMemoryPartitionManager
from eventproc.model.timing import clock
from eventproc.query.common.budget import charge, meter, pause
from eventproc.server.engine import persistent, printing
from eventproc.server.engine import turns as turns_module
from eventproc.server.engine.turns import Turns
from eventproc.server.http import streaming
from eventproc.server.routes.ksql import queries, statements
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


@pytest.fixture
def long_rests(monkeypatch):
    for name in "_REST_EARNED", "_REST_SAVED", "_REST_RATIO":
        monkeypatch.setattr(turns_module, name, 1e6)


@pytest.mark.parametrize("end", ["answered", "no look-up", "costly"])
async def test_costly_rows_rest_while_a_brief_request_is_open(long_rests, end):
    turns, rows = Turns(), [Endless(), Endless()]
    with ExitStack() as stack:
        stack.callback(lambda: [setattr(row, "stop", True) for row in rows])
        request = stack.enter_context(ExitStack())
        share = request.enter_context(turns.request("SELECT"))
        tasks = [asyncio.create_task(turns.share(is_brief=False).run(row)) for row in rows]
        await until(lambda: turns._slow.resting)
        assert await share.run(lambda: (turns._slow.running.copy(), rows[1].running)) == ([], False)
        if end == "answered":
            request.close()
        elif end == "no look-up":
            share.leave_quick_lane()
        else:
            tasks.append(asyncio.create_task(share.run(charge, 2_000_000)))
        await until(lambda: rows[1].running)
    await asyncio.gather(*tasks)


async def test_costly_rows_rest_while_the_event_loop_is_behind(long_rests):
    turns, row = Turns(), Endless()
    done, deadline = turns.share(is_brief=False).submit(row), clock() + 30
    while not turns._slow.resting and clock() < deadline:  # which blocks the loop
        time.sleep(0.001)
    has_rested, row.stop = turns._slow.resting, True
    await asyncio.wait_for(asyncio.wrap_future(done), 30)
    assert has_rested


async def test_a_request_that_stays_open_does_not_halt_the_queries():
    turns, rows = Turns(), [Endless() for _ in range(3)]
    turns._rest_saved = 0.0
    with turns.request("SELECT"):
        tasks = [asyncio.create_task(turns.share(is_brief=False).run(row)) for row in rows]
        try:
            await until(lambda: all(row.running for row in rows))
        finally:
            for row in rows:
                row.stop = True
        await asyncio.gather(*tasks)


async def test_a_look_up_under_way_goes_before_a_burst_of_longer_requests():
    turns, freed, order = Turns(), threading.Event(), []
    turns._quick.patience = 30
    with ExitStack() as stack:
        held = turns.share().submit(freed.wait, 30)
        burst = [stack.enter_context(turns.request("x" * 200)).submit(order.append, n) for n in range(50)]
        (share := stack.enter_context(turns.request("x" * 50))).bill(0.005)
        done = share.submit(order.append, "look-up")
        freed.set()
        await asyncio.gather(*map(asyncio.wrap_future, [held, done, *burst]))
    assert order == ["look-up", *range(50)]


async def test_only_look_ups_and_short_scripts_use_the_quick_lane(tmp_path, monkeypatch):
    monkeypatch.setattr(turns_module, "_TURN", 1e-6)  # so that a slow machine bills a quick call no more
    lanes = []

    def watch(owner, name):
        def watched(*arguments):
            call = meter.on_charge.args[0]
            lanes.append((call.is_quick, call.share))
            return function(*arguments)

        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, watched)

    async def are_quick(request):
        lanes.clear()
        await request
        assert len({share for _, share in lanes}) == 1
        return {is_quick for is_quick, _ in lanes}

    for place in (queries, "_plan"), (statements, "_records"), (printing.TopicPrinter, "_rows"):
        watch(*place)
    async with inside_server(f"local://{tmp_path}/log", InMemoryPartitionManager()) as server:
        await server.ksql("CREATE TABLE t (id INT PRIMARY KEY, v INT) WITH (PARTITIONS = 1);")
        insert = "INSERT INTO t VALUES (1, 2);"
        assert await are_quick(server.ksql(insert * 2)) == {True}
        assert await are_quick(server.ksql(insert + " " * 10_000)) == {False}
        assert await are_quick(server.rows("SELECT v FROM t WHERE id = 1;")) == {True}
        assert await are_quick(server.rows("SELECT v FROM t EMIT CHANGES LIMIT 1;")) == {False}
        assert await are_quick(server.rows("PRINT T FROM BEGINNING LIMIT 1;")) == {False}


async def test_a_pass_of_the_event_loop_writes_for_one_of_many_long_responses(monkeypatch):
    monkeypatch.setattr(streaming, "_BURST", -1)  # a burst is one chunk
    queue, request, sent = asyncio.Lock(), SimpleNamespace(headers={}), []

    async def send(message):
        sent.append(message["body"])

    def write(chunks):
        return streaming.ResponseWriter(request, send, 30, queue).write(chunks)

    writes = asyncio.gather(*(write([(number, at) for at in range(5)]) for number in range(20)))
    await asyncio.sleep(0)
    await write(["short"])
    assert sent[20:] == ["short"]
    while not writes.done():
        before = len(sent)
        await asyncio.sleep(0)
        assert len(sent) <= before + 1
    assert sent[21:] == [(number, at) for at in range(1, 5) for number in range(20)]
