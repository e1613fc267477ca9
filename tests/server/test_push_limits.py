"""What a push query may hold: state, the rows of one record, and rows that its client has yet to take."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from checkpoint_stores import InMemoryPartitionManager
from eventproc.query import QueryLimitError
from eventproc.query.sql import sinks
from eventproc.server.engine import transient
from eventproc.server.engine.backend import Backend
from eventproc.server.engine.open_queries import OpenQuery
from eventproc.server.routes.ksql import result_stream
from eventproc.server.routes.ksql.result_formats import DelimitedFormat
from eventproc.server.settings import ServerSettings
from eventproc.streams.state.store import CacheBudget
from tests.support.sql import Desk

WORDS = "CREATE STREAM words (k STRING KEY, word STRING, n INT) WITH (PARTITIONS = 1);"


@pytest.fixture
async def backend(tmp_path):
    backend = Backend(ServerSettings(log=f"local://{tmp_path}/log", manager=InMemoryPartitionManager()))
    yield backend
    await backend.close()


@pytest.mark.parametrize(
    ("groups", "message"),
    [(1, "a group or row"), (100, "the query's state")],
)
async def test_a_query_ends_when_its_state_outgrows(backend, monkeypatch, groups, message):
    if groups == 1:
        monkeypatch.setattr(transient, "MAX_ENTRY_BYTES", 200_000)
    else:
        backend.settings = replace(backend.settings, max_state_bytes=200_000)
    backend.budget = CacheBudget(64 << 10, 0)
    desk = Desk(WORDS)
    plan = desk.plan("SELECT k, COLLECT_LIST(word) FROM words GROUP BY k EMIT CHANGES;")
    pipeline = transient.Pipeline(backend, plan, backend.turns.share(), deletions=False)

    async def feed(numbers):
        for number in numbers:
            desk.add("WORDS", k=str(number % groups), word="x" * 20_000)
            pipeline.engine.inputs[0].events = desk.records[-1:]
            while pipeline.ready:
                await pipeline.process()

    await pipeline.assign({plan.inputs[0].relation.topic: [0]})
    try:
        await feed(range(5))
        with pytest.raises(QueryLimitError, match=message):
            await feed(range(5, 100))
    finally:
        await pipeline.close()


def test_the_rows_of_one_record_are_limited_and_those_of_many_are_not(monkeypatch):
    monkeypatch.setattr(sinks, "ROW_BUDGET", 100_000)
    desk, text = Desk(WORDS), "SELECT word, EXPLODE(GENERATE_SERIES(1, n)) FROM words EMIT CHANGES;"
    for _ in range(5):
        desk.add("WORDS", k="a", word="x" * 10_000, n=5)
    assert len(desk.run(text)) == 25
    desk.add("WORDS", k="a", word="x" * 10_000, n=25)
    with pytest.raises(QueryLimitError, match="one record leads to"):
        desk.run(text)


async def test_large_batches_are_refused_while_too_many_wait_for_their_clients(backend, monkeypatch):
    monkeypatch.setattr(result_stream, "MAX_UNSENT", 1000)
    monkeypatch.setattr(result_stream, "_LARGE", 100)
    plan, taken, written = Desk(WORDS).plan("SELECT word FROM words EMIT CHANGES;"), asyncio.Event(), []

    async def footer_after(size, is_stuck=False):
        async def batches():
            yield [b"x" * size]

        async def write(chunks):
            written.extend(map(len, chunks))
            if is_stuck:
                await taken.wait()

        stream = result_stream.ResultStream(
            backend, DelimitedFormat(plan, True), SimpleNamespace(write=write)
        )
        return await stream.write(batches(), OpenQuery(""))

    stuck = asyncio.create_task(footer_after(2000, is_stuck=True))
    await asyncio.sleep(0)
    assert b"40003" in await footer_after(500)
    await footer_after(50)
    taken.set()
    await stuck
    await footer_after(600)
    assert written == [2000, 50, 600]
