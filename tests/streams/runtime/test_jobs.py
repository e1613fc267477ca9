"""`stop_at` with a partition manager."""

import asyncio
import subprocess
import sys
from collections import Counter

import pytest

from eventproc import ConfigurationError, EventData, EventPosition
from eventproc.streams import JoinWindow, Serdes, StreamsBuilder, Windows
from tests.conftest import on_logs
from tests.support.helpers import until
from tests.support.streams import TEXT, at_rest

LATEST = {"stop_at": EventPosition.latest()}


async def run_to_end(manager, *apps):
    async def run(app):
        async with app.running(manager):
            await app.wait()

    await asyncio.wait_for(asyncio.gather(*map(run, apps)), 60)


async def counts(bench):
    """Without waiting, since a job that has ended has written all."""
    return Counter(event.key.decode() for event in await bench.events())


@on_logs("memory", "kafka")
@pytest.mark.parametrize("exactly_once", [True, pytest.param(False, marks=pytest.mark.extra)])
async def test_workers_end_with_complete_results_and_the_next_run_goes_on(bench, manager, exactly_once):
    await bench.create(3)
    for runs, workers in (1, 2), (2, 1):
        for partition in range(3):
            await bench.send("a b c", "a d", partition=partition)
        apps = [bench.app(bench.word_count(), exactly_once=exactly_once, **LATEST) for _ in range(workers)]
        await run_to_end(manager, *apps)
        assert await counts(bench) == Counter("abcad" * 3 * runs)
    await bench.counted_once("a b c a d " * 6)


async def test_windows_behind_two_repartitions_close_though_the_input_goes_on(bench, manager):
    await bench.create(3)
    for partition in range(3):
        events = [EventData(f"w{n % 5}", timestamp=n * 1000) for n in range(60)]
        await bench.log.append(bench.source, {partition: events})

    def app(offset):
        builder = StreamsBuilder()
        words = builder.stream(bench.source, **TEXT).group_by(lambda _, word: word)
        counted = words.windowed_by(Windows.tumbling(10, grace=0), final=True).count().to_stream()
        together = counted.group_by(lambda *_: "all").windowed_by(Windows.tumbling(20, grace=0), final=True)
        totals = together.reduce(lambda one, other: one + other).to_stream()
        totals.map(lambda window, total: (str(window.start), total)).to(bench.sink, value_serde=Serdes.json)
        return bench.app(builder, stop_at=EventPosition.from_offset(offset))

    async def results():
        return [(event.key, event.json()) for event in await bench.events()]

    await run_to_end(manager, app(25), app(25))
    assert await results() == [(b"0", 60)]
    await run_to_end(manager, app(41), app(41))
    assert await results() == [(b"0", 60), (b"20000", 60)]


async def test_a_topic_that_the_app_writes_and_reads_is_drained(bench, manager):
    await bench.create()
    await bench.send("a", "b", "a")
    builder = StreamsBuilder()
    builder.stream(bench.source, **TEXT).select_key(lambda _, word: word).to(bench.other, **TEXT)
    builder.stream(bench.other, **TEXT).group_by_key().count().to_stream().to(bench.sink)
    await run_to_end(manager, bench.app(builder, **LATEST))
    assert await counts(bench) == Counter("aba")


async def test_all_go_to_the_latest_position_that_any_has_seen(bench, manager):
    await bench.create()
    await bench.send("a", partition=0)
    go_on = asyncio.Event()

    async def held(word):
        await go_on.wait()
        return word

    def app():
        builder = StreamsBuilder()
        words = builder.stream(bench.source, **TEXT).map_values_async(held)
        words.group_by(lambda _, word: word).count().to_stream().to(bench.sink)
        return bench.app(builder, **LATEST)

    async with app().running(manager) as first:
        for partition in 0, 1:
            await bench.send("b", partition=partition)
        async with app().running(manager) as second:
            await bench.send("too-late")
            go_on.set()
            await asyncio.wait_for(first.wait(), 30)
            assert await counts(bench) == Counter("abb")
            await asyncio.wait_for(second.wait(), 30)
    assert await counts(bench) == Counter("abb")


async def test_a_worker_reaches_its_own_position_though_a_later_one_stops_sooner(bench, manager):
    await bench.create(1)
    await bench.send(*"abcdef")
    go_on = asyncio.Event()

    async def held(word):
        await go_on.wait()
        return word

    def app(offset):
        builder = StreamsBuilder()
        builder.stream(bench.source, **TEXT).map_values_async(held, 1).to(bench.sink)
        return bench.app(builder, stop_at=EventPosition.from_offset(offset))

    async with app(5).running(manager) as first, app(1).running(manager) as second:
        go_on.set()
        await asyncio.wait_for(asyncio.gather(first.wait(), second.wait()), 30)
    assert b"".join(event.body for event in await bench.events()) == b"abcde"


def windowed(grouped, grace):
    return (
        grouped.windowed_by(Windows.tumbling(10, grace=grace)).count().to_stream().map(lambda _, n: ("", n))
    )


@pytest.mark.parametrize(
    ("shape", "is_refused"),
    [
        (lambda stream, *_: windowed(stream.group_by(lambda *_: "all"), 60), True),
        (lambda stream, *_: windowed(stream.group_by(lambda *_: "all"), 600), False),
        (lambda stream, *_: windowed(stream.group_by_key(), 0), False),
        (lambda stream, builder, topic: stream.join(builder.table(topic, **TEXT), max), True),
        (
            lambda one, builder, topic: one.join(builder.stream(topic, **TEXT), max, window=JoinWindow(1)),
            True,
        ),
    ],
    ids=["repartition", "long grace", "one partition's windows", "table", "two streams"],
)
async def test_an_offset_that_would_make_the_next_runs_records_late_is_refused(
    bench, manager, shape, is_refused
):
    await bench.create()
    for topic, partition, step in (bench.source, 0, 500_000), (bench.source, 1, 1), (bench.other, 0, 1):
        await bench.log.append(topic, {partition: [EventData("x", timestamp=n * step) for n in range(3)]})
    builder = StreamsBuilder()
    shape(builder.stream(bench.source, **TEXT), builder, bench.other).to(bench.sink, value_serde=Serdes.json)
    app = bench.app(builder, stop_at=EventPosition.from_offset(2))
    if is_refused:
        with pytest.raises(ConfigurationError, match=r"499\.998 s older .* EventPosition\.latest"):
            await run_to_end(manager, app)
    else:
        await run_to_end(manager, app)
        assert not any(reason == "late" for _, reason in app.status().skipped)


async def test_latest_takes_in_the_rows_that_the_streams_last_record_needs(bench, manager, monkeypatch):
    await bench.create(1)
    builder = StreamsBuilder()
    rows = builder.table(bench.source, **TEXT)
    builder.stream(bench.other, **TEXT).left_join(rows, lambda _, row: row or "none").to(bench.sink)
    real, position, asked = type(bench.log).resolve, EventPosition.latest(), []

    async def resolve(log, topic, partitions, wanted):
        """A producer writes while the job finds out where to stop."""
        if wanted is position:
            asked.append(topic)
            await bench.send("row", key=topic, topic=bench.source)
            await bench.send("order", key=topic, topic=bench.other)
        return await real(log, topic, partitions, wanted)

    monkeypatch.setattr(type(bench.log), "resolve", resolve)
    await run_to_end(manager, bench.app(builder, stop_at=position))
    assert len(asked) == 2
    assert {event.body for event in await bench.events()} == {b"row"}


async def test_a_job_refuses_to_share_the_app_with_a_worker_that_never_ends(bench, manager):
    await bench.create()
    async with bench.app(bench.word_count()).running(manager) as service:
        await at_rest(service)
        with pytest.raises(ConfigurationError, match="also runs without stop_at"):
            await run_to_end(manager, bench.app(bench.word_count(), **LATEST))
        await bench.send("a")
        await bench.counted_once("a")
        await until(lambda: service.status().healthy)


WORKER = """
import sys, time
from checkpoint_stores import FilePartitionManager
from eventproc import EventPosition
from eventproc.streams import Serdes, StreamsApp, StreamsBuilder

url, name, store = sys.argv[1:]
builder = StreamsBuilder()
words = builder.stream(f"{name}.in", value_serde=Serdes.text).peek(lambda *_: time.sleep(0.002))
words.group_by(lambda _, word: word).count().to_stream().to(f"{name}.out")
options = {"load_balancing": {"interval": 0.2, "lease_duration": 3}, "stop_at": EventPosition.latest()}
StreamsApp(builder.build(), url, name, **options).run(FilePartitionManager(store))
"""


@pytest.mark.extra
@on_logs("local", "kafka")
async def test_the_last_worker_finishes_the_tasks_of_those_that_were_killed(bench, tmp_path):
    await bench.create(3)
    words = [f"w{n % 17}" for n in range(3000)]
    for partition in range(3):
        await bench.send(*words[partition::3], partition=partition)
    command = [sys.executable, "-c", WORKER, bench.url, bench.name, str(tmp_path / "store")]
    workers = [subprocess.Popen(command)]
    try:
        for count in 200, 1500:
            workers.append(subprocess.Popen(command))
            await bench.output(count)
            workers[-2].kill()
        assert await asyncio.to_thread(workers[-1].wait, 120) == 0
        assert await counts(bench) == Counter(words)
    finally:
        for each in workers:
            each.kill()
            each.wait()
