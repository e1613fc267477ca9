"""`eventproc streams reset`."""

import asyncio

import pytest

from eventproc import ConfigurationError, EventPosition, LogError
from eventproc.coordination.deleting import Deletion
from eventproc.coordination.records import Keys
from eventproc.logs.embedded.log import EmbeddedLog
from eventproc.streams import StreamsApp, StreamsBuilder
from tests import FIXTURES
from tests.support import cli as support
from tests.support.cli import files_under
from tests.support.streams import QUICK, TEXT, at_rest

DEFAULT_LOG = "local"
cli = support.cli


async def counted(cli, bench, builder=None, name=None):
    """Run to the end, with local state that stays, and return the counts."""
    builder = builder or bench.word_count()
    options = {"state_dir": cli.home / "state", "stop_at": EventPosition.latest(), **QUICK}
    app = StreamsApp(builder.build(), bench.url, name or bench.name, **options)
    seen = len(await bench.events())
    async with app.running(cli.store):
        await asyncio.wait_for(app.wait(), 60)
    return {event.key.decode(): int.from_bytes(event.body) for event in (await bench.events())[seen:]}


@pytest.fixture
async def ran(cli, bench):
    await bench.create(1)
    await bench.send("a a", "a b", "c")
    assert await counted(cli, bench) == {"a": 3, "b": 1, "c": 1}


@pytest.mark.parametrize("url", ["local", pytest.param("kafka", marks=pytest.mark.extra)], indirect=True)
async def test_the_app_starts_again_from_the_position_and_its_namesake_goes_on(cli, bench, ran):
    namesake = f"{bench.name}-counts"
    await counted(cli, bench, name=namesake)
    result = await cli("streams", "reset", bench.name, "--yes")
    assert result.rows == [[bench.source, "0", "3", "0"]]
    left = [topic for topic in await bench.log.topics() if topic.startswith(f"{bench.name}-")]
    assert len(left) == 3 and all(topic.startswith(f"{namesake}-") for topic in left)
    await cli("streams", "reset", bench.name, "--to=1", "--yes")
    assert await counted(cli, bench) == {"a": 1, "b": 1, "c": 1}
    await bench.send("a")
    assert await counted(cli, bench) == {"a": 2}
    assert await counted(cli, bench, name=namesake) == {"a": 4}


@pytest.mark.extra
async def test_tables_are_read_whole_and_the_apps_own_stream_is_not_read_twice(cli, bench):
    await bench.create(1)
    await bench.log.create_topic(through := f"{bench.name}.through", 1)
    await bench.send("row", key="k", topic=bench.other)
    await bench.send("a", "b", key="k")

    def topology():
        builder = StreamsBuilder()
        rows = builder.table(bench.other, **TEXT)
        builder.stream(bench.source, **TEXT).join(rows, lambda word, _: word).to(through)
        builder.stream(through, **TEXT).group_by_key().count().to_stream().to(bench.sink)
        return builder

    assert await counted(cli, bench, topology()) == {"k": 2}
    await cli("streams", "reset", bench.name, "--to=1", "--yes")
    assert await counted(cli, bench, topology()) == {"k": 1}


async def test_a_table_that_the_app_fills_itself_is_read_whole(cli, bench):
    await bench.create(1)
    for key in "abc":
        await bench.send("old", key=key)

    def topology():
        builder = StreamsBuilder()
        builder.stream(bench.source, **TEXT).to(bench.other, **TEXT)
        rows = builder.table(bench.other, **TEXT)
        rows.group_by(lambda _, row: (row, row)).count().to_stream().to(bench.sink)
        return builder

    assert await counted(cli, bench, topology()) == {"old": 3}
    await cli("streams", "reset", bench.name, "--to=latest", "--yes")
    assert await counted(cli, bench, topology()) == {"old": 3}
    await bench.send("new", key="a")
    assert await counted(cli, bench, topology()) == {"old": 2, "new": 1}


async def test_the_stored_records_of_a_reset_and_a_job_are_read(cli, bench):
    await bench.create(1)
    await bench.send("a a", "a b", "c")
    for name in "restart", "job":
        record = (FIXTURES / "streams-jobs-1" / f"{name}.json").read_text().replace("orders", bench.source)
        record = record.replace("IDENTITY", (await bench.log.describe(bench.source)).identity)
        cli.store.write(Keys("@streams", bench.name).root + name, record.encode(), None)
    assert await counted(cli, bench) == {"a": 1, "b": 1, "c": 1}


async def test_nothing_changes_without_a_yes_or_after_a_mistake(cli, bench, ran, tmp_path):
    before, topics = files_under(cli.home / "store"), await bench.log.topics()
    reset = "streams", "reset", bench.name
    assert "pass --yes" in (await cli(*reset, status=2)).err
    assert f"{bench.name}-counts-changelog" in (await cli(*reset, "--dry-run")).err
    assert "no streams app" in await cli.refusal("streams", "reset", bench.name[:-1], "--yes")
    assert f"{bench.source!r}, offset 99" in await cli.refusal(*reset, "--to=99", "--yes")
    await cli("topics", "create", bench.source, other := f"--log=local://{tmp_path / 'other'}")
    assert "check --log" in await cli.refusal(*reset, other, "--yes")
    assert (files_under(cli.home / "store"), await bench.log.topics()) == (before, topics)
    async with bench.app(bench.word_count()).running(cli.store) as app:
        await at_rest(app, tasks=1)
        assert "live worker" in await cli.refusal(*reset, "--yes")


@pytest.mark.parametrize(
    "step", [(EmbeddedLog, "delete_topic"), (Deletion, "delete_records")], ids=["log", "store"]
)
async def test_an_interrupted_reset_keeps_the_app_stopped_until_it_is_repeated(
    cli, bench, ran, monkeypatch, step
):
    real = getattr(*step)

    def fail_afterwards(*arguments, **options):
        monkeypatch.setattr(*step, broken)
        result = real(*arguments, **options)
        return result or broken()

    def broken(*_):
        raise LogError("the disk is full")

    monkeypatch.setattr(*step, fail_afterwards)
    assert "repeat this command" in (await cli("streams", "reset", bench.name, "--yes", status=1)).err
    monkeypatch.setattr(*step, real)
    with pytest.raises(ConfigurationError, match="reset was interrupted"):
        await counted(cli, bench)
    await cli("streams", "reset", bench.name, "--yes")
    assert await counted(cli, bench) == {"a": 3, "b": 1, "c": 1}
