"""`stop_at` with a partition manager."""

import asyncio
from collections import Counter

import pytest

from eventproc import ConfigurationError, EventData, EventPosition
from eventproc.streams import Serdes, StreamsBuilder, Windows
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


async def test_all_go_to_the_position_of_the_worker_that_started_last(bench, manager):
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


async def test_a_job_refuses_to_share_the_app_with_a_worker_that_never_ends(bench, manager):
    await bench.create()
    async with bench.app(bench.word_count()).running(manager) as service:
        await at_rest(service)
        with pytest.raises(ConfigurationError, match="also runs without stop_at"):
            await run_to_end(manager, bench.app(bench.word_count(), **LATEST))
        await bench.send("a")
        await bench.counted_once("a")
        await until(lambda: service.status().healthy)
