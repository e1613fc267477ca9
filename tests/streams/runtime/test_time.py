"""Windows and joins on a real log: what counts as quiet, and work that is left over."""

import asyncio
import time
from collections import Counter
from contextlib import AsyncExitStack

import pytest
from aiokafka.admin import NewPartitions

from eventproc import EventData, EventPosition, FailurePolicy
from eventproc.logs.partitioner import Partitioner
from eventproc.streams import JoinWindow, Processor, Serdes, StreamsBuilder, Windows
from eventproc.streams.operators import window_clock
from eventproc.streams.runtime.run_context import WorkThread
from tests.conftest import extra, on_logs
from tests.support.helpers import until
from tests.support.streams import TEXT, at_rest


class WorkThreadSpy:
    """Counts the calls that wait for or run on the work thread, and the wall-clock ticks that have run."""

    pending = ticks = 0

    async def until_ticks(self, count):
        target = self.ticks + count
        await until(lambda: self.ticks >= target)


@pytest.fixture
def work(monkeypatch):
    spy, run = WorkThreadSpy(), WorkThread.run

    async def counted(thread, function, *args):
        spy.pending += 1
        try:
            return await run(thread, function, *args)
        finally:
            spy.pending -= 1
            spy.ticks += function.__name__ == "_process_slice" and args == (True,)

    monkeypatch.setattr(WorkThread, "run", counted)
    return spy


def count_final(grouped, idle_timeout):
    windowed = grouped.windowed_by(Windows.tumbling(0.1, idle_timeout=idle_timeout, grace=0), final=True)
    return windowed.count().to_stream().map(lambda window, count: (window.key, count))


@on_logs("local", "kafka")
async def test_a_quiet_input_closes_windows_and_joins(bench, manager):
    await bench.create(1)
    builder = StreamsBuilder()
    orders, payments = builder.stream(bench.source, **TEXT), builder.stream(bench.other, **TEXT)
    joined = orders.left_join(payments, "{} {}".format, window=JoinWindow(0.1, idle_timeout=0.2, grace=0))
    joined.merge(count_final(orders.group_by_key(), 0.2)).to(bench.sink)
    await bench.send("paid", key="a", topic=bench.other, timestamp=20)
    for key in "ab":
        await bench.send("order", key=key, timestamp=10)
    async with bench.app(builder, exactly_once=True).running(manager):
        found = sorted((event.key, event.text()) for event in await bench.output(4))
    assert found == [(b"a", "1"), (b"a", "order paid"), (b"b", "1"), (b"b", "order None")]


@pytest.mark.slow
async def test_waiting_for_the_work_thread_is_no_quiet(bench, manager, work):
    await bench.create()
    builder, busy = StreamsBuilder(), []
    stream = builder.stream(bench.source, **TEXT)
    stream = stream.peek(lambda key, _: key == "slow" and (busy.append(True), time.sleep(2.5)))
    count_final(stream.group_by_key(), 2).to(bench.sink, value_serde=Serdes.json)
    async with bench.app(builder).running(manager) as app:
        await at_rest(app)
        await bench.send("v", key="k", partition=0, timestamp=0)
        await until(lambda: app.status().tasks["0"].positions[bench.source, "0"] == 1)
        await bench.send("v", key="slow", partition=1, timestamp=0)
        await until(lambda: busy)
        await until(lambda: work.pending == 2)  # partition 0's next tick is queued behind it
        await bench.send("v", key="k", partition=0, timestamp=1)
        assert {event.key: event.json() for event in await bench.output(2)} == {b"k": 2, b"slow": 1}


@pytest.mark.slow
async def test_a_stage_is_not_quiet_while_the_one_before_it_is_held(bench, manager):
    await bench.create(1)
    builder, failures = StreamsBuilder(), [ConnectionError()]

    def look_up(key, value):
        if value == "second" and failures:
            raise failures.pop()

    grouped = builder.stream(bench.source, **TEXT).peek(look_up).group_by(lambda key, value: "k")
    count_final(grouped, 1).to(bench.sink, value_serde=Serdes.json)
    await bench.send("first", "second", timestamp=0)
    async with bench.app(builder, on_failure=FailurePolicy(backoff=1.5)).running(manager):
        assert [event.json() for event in await bench.output(1)] == [2]


async def test_a_run_does_not_end_with_closed_windows_left_after_a_failure(bench, monkeypatch):
    monkeypatch.setattr(window_clock, "_MAX_AT_ONCE", 10)
    await bench.create(1)
    events = [EventData("v", f"k{n}", timestamp=0) for n in range(200)]
    await bench.log.append(bench.source, {0: [*events, EventData("v", "end", timestamp=5000)]})
    builder, calls = StreamsBuilder(), []

    def fail_once(key, count):
        calls.append(key)
        time.sleep(0.001)  # so that some have been committed by then
        if len(calls) == 150:
            raise ConnectionError

    count_final(builder.stream(bench.source, **TEXT).group_by_key(), None).peek(fail_once).to(bench.sink)
    app = bench.app(builder, stop_at=EventPosition.latest())
    await app.start()
    await asyncio.wait_for(app.wait(), 30)
    assert len(await bench.events()) == 200


@on_logs(extra("local"), "kafka")
@pytest.mark.parametrize(("workers", "exactly_once"), [(1, False), (2, True)])
async def test_a_backlog_makes_no_record_late_behind_a_repartition(bench, manager, workers, exactly_once):
    """Partition 0 is far slower than the others, and the payments need no repartition at all."""
    await bench.create(4)
    for partition in range(4):
        orders = [EventData(f"{n}", timestamp=n * 100) for n in range(partition, 400, 4)]
        await bench.log.append(bench.source, {partition: orders})
    paid = [EventData("paid", f"{n}", timestamp=n * 100 + 50) for n in range(400)]
    await bench.log.append(bench.other, Partitioner().place(paid, 4))
    builder = StreamsBuilder()
    orders = builder.stream(bench.source, **TEXT).peek(lambda _, n: time.sleep(0.01 * (int(n) % 4 == 0)))
    window = JoinWindow(0.1, before=0, idle_timeout=0.1, grace=0)
    by_id = orders.select_key(lambda _, n: n)
    by_id.left_join(builder.stream(bench.other, **TEXT), lambda _, it: it or "unpaid", window=window).to(
        bench.sink
    )
    seconds = orders.group_by(lambda *_: "all").windowed_by(
        Windows.tumbling(1, idle_timeout=0.1, grace=0), final=True
    )
    seconds.count().to_stream().map(lambda _, count: (None, str(count))).to(bench.sink)

    apps = [bench.app(builder, exactly_once=exactly_once) for _ in range(workers)]
    async with AsyncExitStack() as stack:
        for app in apps:
            await stack.enter_async_context(app.running(manager))
        assert Counter(event.text() for event in await bench.output(440)) == {"paid": 400, "10": 40}
        assert [app.status().skipped for app in apps] == [{}] * workers


@pytest.mark.slow
async def test_a_quiet_spell_behind_a_repartition_closes_no_window_that_opens_after_it(bench, manager, work):
    await bench.create(1)
    builder = StreamsBuilder()
    count_final(builder.stream(bench.source, **TEXT).group_by(lambda *_: "all"), 1.5).to(
        bench.sink, value_serde=Serdes.json
    )
    async with bench.app(builder).running(manager) as app:
        await bench.send("a", timestamp=0)
        await bench.output(1)
        await bench.send("b", timestamp=110)
        await work.until_ticks(5)
        await bench.send("c", timestamp=120)
        assert [event.text() for event in await bench.output(2)] == ["1", "2"]
        assert not app.status().skipped


@pytest.mark.slow
async def test_a_stalled_earlier_stage_is_no_quiet(bench, manager, work):
    await bench.create(1)
    builder, fixed = StreamsBuilder(), []
    stream = builder.stream(bench.source, **TEXT).peek(lambda _, value: value != "b" or fixed[0])
    count_final(stream.group_by(lambda *_: "all"), 1.5).to(bench.sink, value_serde=Serdes.json)
    async with bench.app(builder, on_failure=FailurePolicy(retries=1, backoff=2.5)).running(manager) as app:
        await bench.send("a", timestamp=0)
        await until(lambda: app.status().tasks and all(app.status().tasks["0"].positions.values()))
        await bench.send("b", timestamp=10)
        await until(lambda: app.status().tasks["0"].error)
        fixed.append(True)
        await at_rest(app, tasks=1)
        await work.until_ticks(5)
        await bench.send("c", timestamp=20)
        assert [event.text() for event in await bench.output(1)] == ["3"]


async def test_a_window_waits_for_the_unmatched_records_of_a_join_before_it(bench, manager, monkeypatch):
    """Partition 1 is held up, and its orders are unpaid."""
    monkeypatch.setattr(window_clock, "_MAX_AT_ONCE", 3)
    await bench.create(2)
    await bench.log.append(bench.source, {0: [EventData(f"{n}", timestamp=n) for n in (0, 1500)]})
    await bench.log.append(bench.source, {1: [EventData(f"{n}", timestamp=n) for n in range(1, 11)]})
    paid = [EventData("paid", f"{n}", timestamp=n) for n in (0, 1500)]
    await bench.log.append(bench.other, {0: paid})
    builder, fixed = StreamsBuilder(), []
    orders = builder.stream(bench.source, **TEXT).peek(lambda _, n: n != "1" or fixed[0])
    payments = builder.stream(bench.other, **TEXT).select_key(lambda *_: "all")
    joined = orders.select_key(lambda *_: "all").left_join(
        payments, lambda n, _: n, window=JoinWindow(0, grace=0)
    )
    seconds = joined.group_by_key().windowed_by(Windows.tumbling(1, grace=0), final=True)
    seconds.count().to_stream().map(lambda _, count: (None, str(count))).to(bench.sink)
    async with bench.app(builder, on_failure=FailurePolicy(retries=1, backoff=1)).running(manager) as app:
        await until(lambda: any(task.error for task in app.status().tasks.values()))
        fixed.append(True)
        assert [event.text() for event in await bench.output(1)] == ["11"]


@on_logs("kafka")
async def test_a_window_waits_for_a_partition_that_has_just_been_added(bench, manager, admin):
    await bench.create(1)
    builder = StreamsBuilder()
    count_final(builder.stream(bench.source, **TEXT).group_by(lambda *_: "all"), None).to(
        bench.sink, value_serde=Serdes.json
    )
    async with bench.app(builder, load_balancing={"interval": 3, "lease_duration": 30}).running(
        manager
    ) as app:
        await bench.send("a", timestamp=0)
        await at_rest(app, tasks=1)
        await admin.create_partitions({bench.source: NewPartitions(2)})
        await bench.send("b", partition=1, timestamp=10)
        await bench.send("c", partition=0, timestamp=150)
        assert [event.text() for event in await bench.output(1)] == ["2"]


async def test_a_result_of_the_wall_clock_makes_no_backlog_late(bench, manager):
    beats = []

    class Pulse(Processor):
        def __init__(self, context):
            context.schedule(0.01, lambda now: (beats.append(now), context.forward("pulse", "v")))

        def process(self, key, value):
            self.context.forward(key, value)

    def held_up(key, value):
        if value == "second" and len(beats) < 2:
            raise ConnectionError

    await bench.create(1)
    builder = StreamsBuilder()
    stream = builder.stream(bench.source, **TEXT).peek(held_up).transform(Pulse)
    count_final(stream.group_by_key(), None).to(bench.sink, value_serde=Serdes.json)
    await bench.send("first", "second", key="k", timestamp=0)
    async with bench.app(builder).running(manager):
        found = await bench.output(2)  # once the backlog is over, the wall clock closes the windows
    assert [(event.key, event.json()) for event in found if event.key == b"k"] == [(b"k", 2)]


@on_logs("local", "kafka")
async def test_a_record_from_the_future_is_written_and_warned_of_once(bench, manager, caplog):
    await bench.create(1)
    builder, now = StreamsBuilder(), int(time.time() * 1000)
    builder.stream(bench.source, **TEXT, timestamp=lambda _, value: int(value)).to(bench.sink)
    async with bench.app(builder).running(manager):
        for count, at in enumerate([now, 2 * now, 3 * now, now + 1], 1):
            await bench.send(str(at))
            found = await bench.output(count)
    assert [event.timestamp for event in found] == [now, now, now, now + 1]
    assert caplog.text.count("dated over a minute ahead") == 1
