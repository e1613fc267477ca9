"""`map_values_async` gives what `map_values` would, whenever its calls end or fail."""

import asyncio
import random
import subprocess
import sys
from collections import Counter
from operator import add

import pytest

from eventproc import ConfigurationError, EventData, EventPosition, FailurePolicy, StallError
from eventproc.streams import JoinWindow, Processor, Serdes, StreamsBuilder, Windows
from eventproc.testing import TopologyTestDriver
from tests.conftest import on_logs
from tests.support.helpers import until
from tests.support.streams import TEXT, Bench, at_rest

JSON = {"key_serde": Serdes.text, "value_serde": Serdes.json}


class Delay(Processor):
    def process(self, key, value):
        self.context.set_timer((key, value), self.context.timestamp + 7000)

    def on_timer(self, key, timestamp):
        self.context.forward(*key)


class Numbering(Processor):
    def process(self, key, value):
        store = self.context.store("seen")
        store.put("n", count := (store.get("n") or 0) + 1)
        self.context.forward(key, value + count)


def totals(stream, size=10):
    windows = stream.group_by_key().windowed_by(Windows.tumbling(size, grace=0), final=True)
    return windows.reduce(add).to_stream().select_key(lambda window, _: window.key)


def timed(stream, name="delay"):
    return stream.transform(Delay, name=name)


def rekeyed(stream):
    return stream.group_by(lambda _, value: str(value % 3)).windowed_by(Windows.tumbling(5, grace=0), True)


def branches(stream, look_up):
    even, odd = stream.branch(lambda _, value: value % 2 == 0, default=True)
    return look_up(even).merge(odd)


def around_a_store(stream, look_up):
    before = look_up(stream.transform_values(Numbering, stores=["seen"]))
    return before.transform_values(Numbering, stores=["seen"])


SHAPES = {
    "plain": lambda s, f: f(s),
    "twice": lambda s, f: f(f(s).flat_map_values(lambda value: [value] * 3)),
    "before a window": lambda s, f: totals(f(s)),
    "between windows": lambda s, f: totals(f(totals(s)), 30),
    "between timers": lambda s, f: f(timed(f(timed(s)), "again")),
    "behind a repartition": lambda s, f: totals(f(s.repartition(name="moved"))),
    "before a repartition": lambda s, f: (
        rekeyed(f(timed(s))).count().to_stream().map(lambda k, n: (k.key, n))
    ),
    "in one branch": branches,
    "in one side of a join": lambda s, f: f(s).left_join(
        s.filter(lambda _, value: value % 3 == 0), lambda a, b: [a, b], window=JoinWindow(2, grace=0)
    ),
    "before a looked-up table": lambda s, f: s.join(f(s).group_by_key().reduce(add), lambda a, b: [a, b]),
    "before a join with a table": lambda s, f: f(s).join(s.group_by_key().reduce(add), lambda a, b: [a, b]),
    "around a store": around_a_store,
}


def shaped(shape, source, sink, *, waits):
    pauses = random.Random(1)

    async def slowly(value):
        for _ in range(pauses.randrange(8)):
            await asyncio.sleep(0)
        return value + 1

    def look_up(stream):
        return stream.map_values_async(slowly, 8) if waits else stream.map_values(lambda value: value + 1)

    builder = StreamsBuilder()
    if shape is around_a_store:
        builder.add_state_store("seen")
    shape(builder.stream(source, **JSON), look_up).to(sink, **JSON)
    return builder


def copying(bench, function, concurrency=100):
    builder = StreamsBuilder()
    builder.stream(bench.source, **TEXT).map_values_async(function, concurrency).to(bench.sink)
    return builder


async def bodies(bench, count):
    return [event.body.decode() for event in await bench.output(count)]


def case(name, kind):
    is_usual = kind == "transient" or name in ("between windows", "behind a repartition")
    return pytest.param(SHAPES[name], kind, id=f"{name}, {kind}", marks=() if is_usual else pytest.mark.extra)


@pytest.mark.parametrize(
    ("shape", "kind"), [case(name, it) for name in SHAPES for it in ("transient", "stored")]
)
async def test_a_backlog_gives_the_results_of_a_plain_function(bench, manager, errors, shape, kind):
    manager = manager if kind == "stored" else None

    async def results(bench, *, waits):
        await bench.create(1)
        events = [EventData(str(n), "abc"[n % 3], timestamp=n * 1000) for n in range(90)]
        await bench.log.append(bench.source, {0: events})
        builder = shaped(shape, bench.source, bench.sink, waits=waits)
        async with bench.app(builder, stop_at=EventPosition.latest()).running(manager, errors) as app:
            await asyncio.wait_for(app.wait(), 30)
        return [(event.key, event.body, event.timestamp) for event in await bench.events()]

    plain = await results(Bench(bench.url, bench.log), waits=False)
    assert len(plain) > 5 and await results(bench, waits=True) == plain
    assert errors == []


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_the_driver_gives_the_results_of_a_plain_function(shape):
    def results(*, waits):
        driver = TopologyTestDriver(shaped(shape, "in", "out", waits=waits).build(), 2)
        for n in range(25):
            driver.send("in", n, "abc"[n % 3], timestamp=n * 3000)
        return driver.read("out")

    assert results(waits=True) == results(waits=False) != []


async def test_the_driver_raises_a_calls_error_also_in_an_async_test():
    async def divide(value):
        await asyncio.sleep(0)
        return 6 // value

    builder = StreamsBuilder()
    builder.stream("in", **JSON).map_values_async(divide).to("out", **JSON)
    builder.stream("plain", **JSON).map_values_async(str).to("out", **JSON)
    driver = TopologyTestDriver(builder.build())
    with pytest.raises(ZeroDivisionError):
        driver.send("in", 0)
    with pytest.raises(ConfigurationError, match="write async def"):
        driver.send("plain", 0)
    driver.send("in", 3)
    assert [record.value for record in driver.read("out")] == [2]


def test_bad_arguments_are_refused():
    async def pair(key, value): ...

    stream = StreamsBuilder().stream("in")
    for arguments, cause in ((pair,), "calls its function with"), ((3,), "a function"), ((str, 0), "concurr"):
        with pytest.raises(ConfigurationError, match=cause):
            stream.map_values_async(*arguments)


async def test_calls_are_bounded_and_a_slow_one_holds_up_only_its_task(bench, manager):
    await bench.create(2)
    await bench.send(*map(str, range(60)), partition=0)
    gates, running, started, peaks = {"0": asyncio.Event(), None: asyncio.Event()}, set(), [], []

    async def look_up(value):
        if value.isdigit():
            started.append(value)
            running.add(value)
            peaks.append(len(running))
            await gates.get(value, gates[None]).wait()
            running.remove(value)
        return value

    async with bench.app(copying(bench, look_up, 5)).running(manager) as app:
        await until(lambda: len(running) == 5)
        gates[None].set()
        await until(lambda: len(started) == 10 and running == {"0"})
        await bench.send("other", partition=1)
        assert await bodies(bench, 1) == ["other"]
        assert app.status().tasks["0"].positions == {(bench.source, "0"): 0} and len(started) == 10
        gates["0"].set()
        assert await bodies(bench, 61) == ["other", *map(str, range(60))]
    assert max(peaks) == 5 and len(started) == 60


async def test_a_failure_is_that_of_its_own_record(bench, manager, errors):
    await bench.create(1)
    await bench.send(*map(str, range(30)))
    attempts = Counter()

    async def look_up(value):
        attempts[value] += 1
        await asyncio.sleep(0)
        if value == "7" or (value == "3" and attempts[value] == 1):
            raise ValueError(value)
        return value

    builder = StreamsBuilder()
    found = builder.stream(bench.source, **TEXT).map_values_async(look_up)
    found.filter(lambda _, value: 1 / (int(value) - 20)).to(bench.sink)
    policy = FailurePolicy(retries=1, backoff=0.001, then="dead_letter", dead_letter_topic=bench.other)
    async with bench.app(builder, on_failure=policy).running(manager, errors):
        assert await bodies(bench, 28) == [str(n) for n in range(30) if n not in (7, 20)]
    assert [event.body for event in await bench.events(bench.other)] == [b"7", b"20"]
    assert [context.offset for _, context in errors] == [3, 7, 7, 20, 20]


async def test_a_failed_call_for_a_windows_result_skips_no_record(bench, manager, errors):
    await bench.create(1)
    for second in 1, 2, 15, 25:
        await bench.send("1", key="k", timestamp=second * 1000)

    outage = [True]

    async def look_up(value):
        if outage:
            raise ConnectionError
        return value

    builder = StreamsBuilder()
    totals(builder.stream(bench.source, **JSON)).map_values_async(look_up).to(bench.sink)
    policy = FailurePolicy(retries=2, backoff=0.001, then="skip")
    async with bench.app(builder, on_failure=policy).running(manager, errors) as app:
        await until(lambda: app.status().tasks["0"].error)
        assert errors.of(ConnectionError) and await bench.events() == []
        outage.clear()
        assert await bodies(bench, 2) == ["2", "1"] and app.status().skipped == {}


async def test_a_hung_call_is_reported_and_a_stop_leaves_it_to_the_next_owner(bench, manager, errors):
    await bench.create(1)
    await bench.send("a", "b", "c")
    cancelled = []

    async def hang(value):
        try:
            return value if value != "b" else await asyncio.Event().wait()
        except asyncio.CancelledError:
            cancelled.append(value)
            raise

    app = bench.app(copying(bench, hang), exactly_once=True, progress_timeout=0.05)
    async with app.running(manager, errors):
        await until(lambda: errors)
    assert "'map_values_async' has been running" in str(errors.of(StallError)[0])
    assert cancelled == ["b"] and len(errors) == 1
    async with bench.app(copying(bench, lambda value: asyncio.sleep(0, value))).running(manager) as app:
        await at_rest(app, tasks=1)
    assert await bodies(bench, 3) == ["a", "b", "c"]


async def test_a_failed_call_for_a_wall_clock_timer_is_retried_with_its_record_long_gone(
    bench, manager, errors
):
    class Later(Processor):
        def process(self, key, value):
            self.context.set_timer(value, self.context.now() + 20, clock="wall")

        def on_timer(self, key, timestamp):
            self.context.forward(key, key)

    async def look_up(value):
        if len(errors) < 2:
            raise ConnectionError
        return value

    await bench.create(1)
    await bench.send("a")
    builder = StreamsBuilder()
    builder.stream(bench.source, **TEXT).transform(Later).map_values_async(look_up).to(bench.sink)
    async with bench.app(builder).running(manager, errors) as app:
        assert await bodies(bench, 1) == ["a"]
        await until(lambda: app.status().healthy)
    assert {context.offset for _, context in errors} == {None}


async def test_a_refused_result_is_blamed_on_its_own_record(bench, manager, errors):
    await bench.log.create_topic(bench.source, 1)
    await bench.log.create_topic(bench.sink, 1, "compacted")
    for n in range(8):
        await bench.send(str(n), key=None if n == 5 else str(n))
    policy = FailurePolicy(retries=0, then="skip")
    app = bench.app(
        copying(bench, lambda value: asyncio.sleep(0, value)), on_failure=policy, exactly_once=True
    )
    async with app.running(manager, errors):
        assert await bodies(bench, 7) == list("0123467")
    assert [context.offset for _, context in errors] == [5]


WORKER = """
import asyncio, random, sys
from checkpoint_stores import FilePartitionManager
from eventproc.streams import Serdes, StreamsApp, StreamsBuilder

async def look_up(word):
    await asyncio.sleep(random.random() / 20)
    return word

url, name, store = sys.argv[1:]
builder = StreamsBuilder()
words = builder.stream(f"{name}.in", value_serde=Serdes.text).map_values_async(look_up, 5)
words.group_by(lambda _, word: word).count().to_stream().to(f"{name}.out")
leases = {"interval": 0.2, "lease_duration": 3}
StreamsApp(builder.build(), url, name, load_balancing=leases).run(FilePartitionManager(store))
"""


@pytest.mark.extra
@on_logs("local", "kafka")
async def test_each_record_counts_once_through_kills_and_handoffs(bench, tmp_path):
    await bench.create(3)
    words = [f"w{n % 17}" for n in range(3000)]
    for partition in range(3):
        await bench.send(*words[partition::3], partition=partition)
    command = [sys.executable, "-c", WORKER, bench.url, bench.name, str(tmp_path / "store")]
    workers = [subprocess.Popen(command)]
    try:
        for count, end in (200, "kill"), (800, "terminate"), (1500, "kill"):
            workers.append(subprocess.Popen(command))
            await bench.output(count)
            getattr(workers[-2], end)()
        await bench.counted_once(" ".join(words))
    finally:
        for each in workers:
            each.kill()
            each.wait()
