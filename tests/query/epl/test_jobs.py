"""A QueryApp with `stop_at` and a manager ends, and its runs together give what one run would."""

import asyncio
from datetime import UTC, datetime

import pytest

from eventproc import ConfigurationError, EventPosition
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

START = 1_700_000_000_000
LATEST = EventPosition.latest()


async def run_job(bench, manager, text, stop_at=LATEST, workers=1, **options):
    async def work():
        async with query_app(bench.url, bench.name, text, stop_at=stop_at, **options).running(manager) as app:
            await asyncio.wait_for(app.wait(), 60)
        assert app.status().delayed == 0

    await asyncio.gather(*(work() for _ in range(workers)))


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.extra)])
async def test_without_a_grace_a_job_runs_every_event_at_once(bench, manager, workers):
    await bench.create(PARTITIONS)
    await send_events(bench, events := random_events(100, START))
    await run_job(bench, manager, text := QUERIES["global"], workers=workers, max_delay=86_400)
    assert await written(bench, 0) == answer(text, events)


@pytest.mark.parametrize(
    "label", [it if it == "batches" else pytest.param(it, marks=pytest.mark.extra) for it in QUERIES]
)
async def test_the_clock_closes_nothing_that_the_next_job_adds_to(bench, manager, label):
    await bench.create(PARTITIONS)
    events = random_events(300, START)
    await send_events(bench, events := events + closing(events))
    options = {"grace": 1, "max_delay": 0, "idle_timeout": 0.001}
    middle, wanted = events[150][0], answer(text := QUERIES[label], events)
    stop = EventPosition.from_time(datetime.fromtimestamp(middle / 1000, UTC))
    await run_job(bench, manager, text, stop, **options)
    first = await written(bench, 0)
    assert first == wanted[: len(first)] and middle - 2500 < first[-1][0] < middle
    await run_job(bench, manager, text, **options)
    end = events[-1][0] - 1000
    assert await written(bench, 0) == [row for row in wanted if row[0] <= end]


async def test_offsets_that_would_delay_the_next_jobs_events_are_refused(bench, manager):
    await bench.create(2)
    await send_events(bench, [(START + at, "A", at // 10, {}) for at in (0, 1, 10, 11)])
    with pytest.raises(ConfigurationError, match="would come too late"):
        await run_job(bench, manager, QUERIES["global"], EventPosition.from_offset(1))
