"""How the embedded log deletes expired events, and shrinks."""

import asyncio
import math
import random
import shutil
import sqlite3
import time
from contextlib import closing
from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs

from eventproc import EventData, EventPosition
from eventproc.logs.embedded import batches, database, database_file, retention
from eventproc.logs.embedded.database import Database
from tests import FIXTURES
from tests.conftest import on_logs
from tests.support.helpers import until
from tests.support.writing import bodies, opened, stored

DEFAULT_LOG = "local"
HOUR, MIB = 3600, 1 << 20


def aged(hours, body="x", key=None):
    return EventData(body, key, timestamp=int((time.time() - hours * HOUR) * 1000))


async def first(log, topic="t", partition=0):
    return (await log.resolve(topic, [partition], EventPosition.earliest()))[partition]


async def fill(log, topic, mebibytes, hours=0):
    await log.append(topic, {0: [aged(hours, bytes(1 << 14))] * 64 * mebibytes})


@pytest.fixture
def disk(path):
    return lambda: sum(file.stat().st_size for file in path.parent.iterdir())


@pytest.fixture
def released(path):
    """Start from a file that an earlier release created."""
    shutil.copytree(FIXTURES / "format-3/log", path.parent)


@pytest.fixture
def often(monkeypatch):
    monkeypatch.setattr(retention, "_POLL", 0.01)
    monkeypatch.setattr(retention, "_MAX_INTERVAL", 0.01)


@pytest.fixture
def pass_hours(monkeypatch):
    def pass_hours(hours):
        ahead = int(hours * HOUR * 10**9)
        monkeypatch.setattr(database, "time", SimpleNamespace(time_ns=lambda: time.time_ns() + ahead))

    return pass_hours


@on_logs("memory")
@pytest.mark.parametrize("seed", range(4))
async def test_each_partition_loses_just_the_events_before_its_first_young_one(log, seed, monkeypatch):
    if seed % 2:  # in the smallest steps
        monkeypatch.setattr(database, "_DELETE_BYTES", 1)
        monkeypatch.setattr(batches, "_MAX_DEAD", 3)
        monkeypatch.setattr(database, "_MAX_READ", 0)
    rng, ages = random.Random(seed), [[] for _ in range(6)]
    await log.create_topic("t", 7)
    for number in rng.choices(range(6), k=60):
        batch = [rng.choices([9, 5, 0], [40, 2, 1])[0] for _ in range(rng.randrange(1, 6))]
        await log.append("t", {number: [aged(hours, bytes(rng.choice([1, 20_000]))) for hours in batch]})
        ages[number] += batch
    for hours in 10, 7, 1:
        await log.set_max_age("t", hours * HOUR)
        expected = [next((n for n, age in enumerate(each) if age < hours), len(each)) for each in ages]
        assert [await first(log, "t", number) for number in range(6)] == expected
        assert [event.offset for event in await stored(log, "t")] == list(range(expected[0], len(ages[0])))


@on_logs("memory", "local")
async def test_a_quiet_topic_empties_and_its_offsets_go_on(log, url, often, pass_hours):
    await log.create_topic("kept", 1)
    async with opened(url) as other:  # gone before anything expires
        await other.create_topic("t", 1, max_age=HOUR)
        for topic in "t", "kept":
            await other.append(topic, {0: [aged(0)] * 3})
    pass_hours(2)
    await until(lambda: log._reads.fetch({"t": [(0, 0, 0)]}, 0)["t"].bounds[0] == (3, 3))
    await log.append("t", {0: [aged(-2)]})
    assert [event.offset for event in await stored(log, "t")] == [3] and await first(log, "kept") == 0
    behind = log.read("t", 0, 1, asyncio.Event())
    assert "2 offsets were deleted unread" in str(await until(lambda: behind.failure))


async def test_a_new_reader_starts_after_what_expired_while_the_log_was_closed(url, pass_hours):
    async with opened(url) as log:
        await log.create_topic("t", 1, max_age=HOUR)
        await log.append("t", {0: [aged(0, "old"), aged(-2, "young")]})
    pass_hours(2)
    async with opened(url) as log:
        assert await bodies(log, "t") == [b"young"]


async def test_a_process_that_only_sends_and_exits_deletes_too(url, pass_hours, query):
    async with opened(url) as log:
        await log.create_topic("t", 1, max_age=HOUR)
        await log.append("t", {0: [aged(0)]})
    pass_hours(2)
    async with opened(url) as log:
        await log.append("t", {0: [aged(-2)]})
    assert query("SELECT first_offset, next_offset FROM partitions") == [(1, 2)]


async def test_a_retention_that_is_raised_during_a_pass_saves_the_events(log, monkeypatch):
    expire = Database.expire

    def after_a_change(self, *arguments):
        self.set_max_age("t", 9 * HOUR)
        return expire(self, *arguments)

    monkeypatch.setattr(Database, "expire", after_a_change)
    await log.create_topic("t", 1)
    await log.append("t", {0: [aged(2)]})
    await log.set_max_age("t", HOUR)
    assert await log.max_age("t") == 9 * HOUR and len(await stored(log, "t")) == 1


async def test_a_compacted_topic_loses_old_keys_but_no_offset_of_a_young_event(log, monkeypatch):
    monkeypatch.setattr(database, "MIN_COMPACTED", 0)
    await log.create_topic("t", 1, "compacted")
    await log.append("t", {0: [aged(2, "old", "a"), *[aged(0, "replaced", "b")] * 3, aged(0, "last", "b")]})
    await asyncio.wrap_future(log._compactor.thread.submit(int))
    await log.set_max_age("t", HOUR)
    assert await first(log) == 1 and await bodies(log, "t") == [b"last"]
    await log.append("t", {0: [aged(0, bytes(1000), "b")]})
    await asyncio.wrap_future(log._compactor.thread.submit(int))
    assert [event.offset for event in await stored(log, "t")] == [5]


async def test_a_damaged_row_goes_once_all_of_it_has_expired(log, query):
    await log.create_topic("t", 1)
    await log.append("t", {0: [aged(5), aged(2)]})
    query("UPDATE batches SET data = substr(data, 1, 5)")
    for hours, begins_at in (3, 0), (1, 2):
        await log.set_max_age("t", hours * HOUR)
        assert await first(log) == begins_at


@pytest.mark.parametrize("how", ["retention", "deletion"])
@pytest.mark.parametrize("created", ["now", "released"])
async def test_the_file_gives_the_space_back(url, request, disk, query, created, how, monkeypatch):
    monkeypatch.setattr(database_file, "_SHRINK_PAGES", 300)
    if created == "released":
        request.getfixturevalue("released")
    async with opened(url) as log:
        await log.create_topic("kept", 1)
        for turn in range(2):  # a released file is rewritten the first time
            await log.create_topic(topic := f"t{turn}", 1)
            await fill(log, topic, 5, hours=2)
            await log.append("kept", {0: [EventData(bytes(50_000))]})  # at the file's end
            assert disk() > 5 * MIB
            await (log.delete_topic(topic) if how == "deletion" else log.set_max_age(topic, HOUR))
            assert disk() < MIB / 2
        assert await bodies(log, "kept") == [bytes(50_000)] * 2
        assert created == "now" or await bodies(log, "table") == [b"2", b"4", None]
    assert query("SELECT * FROM pragma_integrity_check, pragma_auto_vacuum") == [("ok", 2)]


async def test_a_large_deletion_keeps_the_list_of_free_pages_short(log, disk, monkeypatch):
    """SQLite would take a time that grows with the square of its length."""
    monkeypatch.setattr(database, "_DELETE_BYTES", MIB // 4)
    monkeypatch.setattr(database_file, "_MAX_FREE_BYTES", MIB // 2)
    space, free = database_file._space, []
    monkeypatch.setattr(database_file, "_space", lambda db: free.append(space(db).free) or space(db))
    await log.create_topic("t", 1)
    await fill(log, "t", 3)
    await log.delete_topic("t")
    assert MIB // 2 < max(free) < MIB and disk() < MIB / 2


async def test_the_next_process_finishes_a_deletion_that_was_cut_short(url, disk):
    async with opened(url) as log:
        await log.create_topic("t", 1)
        await fill(log, "t", 1)
    with closing(Database("log", url.removeprefix("local://"), 30)) as dying:
        dying.delete_topic("t")
    assert disk() > MIB
    async with opened(url) as log:
        await log.create_topic("t", 1)
        assert await bodies(log, "t") == []
        await until(lambda: disk() < MIB / 2)


def test_a_rowid_that_was_used_anew_is_not_deleted(request):
    db = Database("log", None, 30)
    request.addfinalizer(db.close)
    for topic in "gone", "kept":
        db.create_topic(topic, 1, compacted=False)
    db.write({"gone": {0: [EventData("a")]}})
    db.delete_topic("gone")
    (rowids,) = db.dead_rows(*db.deleted_topics())
    db.delete_dead(rowids)  # as another process would
    db.write({"kept": {0: [EventData("b")]}})
    db.delete_dead(rowids)
    assert db._connection.execute("SELECT rowid FROM batches").fetchall() == [tuple(rowids)]


async def test_the_space_comes_back_once_a_frozen_reader_has_ended(url, path, often):
    async with opened(url, timeout=0.1) as log:
        await log.create_topic("t", 1)
        await fill(log, "t", 5, hours=2)
        with closing(sqlite3.connect(path, isolation_level=None)) as frozen:
            frozen.execute("BEGIN")
            frozen.execute("SELECT * FROM topics").fetchall()
            await log.set_max_age("t", HOUR)
            assert path.stat().st_size > 5 * MIB
        await until(lambda: path.stat().st_size < MIB)


async def test_a_released_file_that_is_too_large_to_rewrite_says_what_to_do(
    released, log, query, monkeypatch
):
    monkeypatch.setattr(database_file, "_MAX_REWRITE_BYTES", MIB // 2)
    for topic in "t", "kept":
        await log.create_topic(topic, 1)
        await fill(log, topic, 1)
    with capture_logs() as logged:
        await log.delete_topic("t")
    assert ["PRAGMA auto_vacuum = INCREMENTAL; VACUUM" in entry["error"] for entry in logged] == [True]
    assert "t" not in await log.topics() and query("PRAGMA auto_vacuum") == [(0,)]


async def test_a_log_is_in_format_4_only_while_a_topic_has_a_retention(released, log, query):
    schema = query("SELECT * FROM sqlite_master")
    await log.create_topic("t", 1, max_age=math.inf)
    await log.add_partitions("t", 2)
    assert query("SELECT * FROM pragma_user_version, pragma_auto_vacuum") == [(3, 0)]
    await log.set_max_age("t", HOUR)
    await log.create_topic("u", 1, max_age=HOUR)
    await log.set_max_age("t", None)
    assert query("PRAGMA user_version") == [(4,)]
    await log.delete_topic("u")
    assert query("PRAGMA user_version") == [(3,)] and query("SELECT * FROM sqlite_master") == schema
