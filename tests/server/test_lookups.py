"""Table copies on a real log and disk: a look-up gives what a scan does, however far a copy lags."""

import asyncio
import json
import random
import shutil
import struct
from contextlib import asynccontextmanager

import pytest

from checkpoint_stores import InMemoryPartitionManager
from eventproc import EventData
from eventproc.logs.embedded import packing
from eventproc.server.engine import table_copies
from eventproc.server.engine.backend import Backend
from eventproc.server.engine.lookup_keys import _GAP, lookup_keys, sieve
from eventproc.server.engine.open_queries import OpenQuery
from eventproc.server.engine.table_copies import TableCopies
from eventproc.server.engine.table_file import TableFile
from eventproc.server.engine.transient import Pipeline
from eventproc.server.settings import ServerSettings
from eventproc.streams.errors import LocalStateError
from tests.support.sql import Desk

USERS = "CREATE TABLE t (id STRING PRIMARY KEY, v INT) WITH (KAFKA_TOPIC = 't');"


class Tables:
    def __init__(self, home, create):
        manager = InMemoryPartitionManager()
        self.backend = Backend(
            ServerSettings(log=f"local://{home}/log", manager=manager, state_dir=home / "s")
        )
        self.desk, self.copies = Desk(create), TableCopies(self.backend)
        self.backend.commands.state = self.desk.state
        #: How many offsets of the log it has read or searched.
        self.read, read_range = 0, self.backend.read_range

        async def counted(topic, starts, *arguments):
            positions = list(starts)
            async for partition, events, position in read_range(topic, starts, *arguments):
                self.read += position - positions[partition]
                positions[partition] = position
                yield partition, events, position

        self.backend.read_range = counted

    async def put(self, key, value, partition=0):
        body = value if value is None or type(value) is bytes else b'{"v": %d}' % value
        await self.backend.log.append("t", {partition: [EventData(body, key)]})

    async def values(self, where="TRUE"):
        plan = self.desk.plan(f"SELECT v FROM t WHERE {where};")
        pipeline = Pipeline(self.backend, plan, self.backend.turns.share(), deletions=False)
        async with self.copies.reading(
            plan.inputs[0].relation, lookup_keys(plan), pipeline, OpenQuery("")
        ) as it:
            return sorted([row[0] async for rows in it for row in rows])


@asynccontextmanager
async def serving(home, create=USERS):
    tables = Tables(home, create)
    try:
        await tables.backend.log.ensure_exists()
        await tables.backend.ensure_topic("t", 2)
        yield tables
    finally:
        await tables.copies.close()
        await tables.backend.close()


def spellings(number, kind):
    own = json.dumps(number if kind == "INT" else str(number)).encode()
    binary = [number.to_bytes(4)] * (kind == "INT")
    return [own, b"%d" % number, b'"%d"' % number, b'{"id": %b}' % own, b'"\\u003%d"' % number, *binary]


@pytest.mark.parametrize("key_format", ["KAFKA", "JSON"])
@pytest.mark.parametrize("kind", ["STRING", "INT"])
async def test_a_look_up_has_the_latest_readable_row_in_any_spelling(tmp_path, kind, key_format):
    create = USERS.replace("STRING", kind).replace("WITH (", f"WITH (KEY_FORMAT = '{key_format}', ")
    rng, model, quote = random.Random(1), {}, "'" * (kind == "STRING")
    async with serving(tmp_path, create) as tables:
        for step in range(40):
            number, value = rng.randrange(1, 4), rng.choice([step, step, step, None, b"not json"])
            await tables.put(rng.choice(spellings(number, kind)), value, number % 2)
            if type(value) is not bytes:
                model[number] = value
            wanted = [] if model.get(number) is None else [model[number]]
            assert await tables.values(f"id = {quote}{number}{quote}") == wanted
            if step % 15 == 14:  # which brings the copy up to date
                assert await tables.values() == sorted(it for it in model.values() if it is not None)


@pytest.mark.parametrize("kind", ["STRING", "INT"])
def test_a_sieve_keeps_of_many_keys_what_it_keeps_of_each(kind):
    relation = Desk(USERS.replace("STRING", kind)).plan("SELECT v FROM t;").inputs[0].relation
    wanted, others = (b"7", [b"8", b"123"]) if kind == "STRING" else (b"\0\0\0\7", [b"8", b"\0\xff\n\n"])
    sift = sieve(relation, [wanted])
    assert list(sift(others, ())) == []
    assert 2 in sift([*others, wanted, None, *others], ())
    for odd in b'"7"', b'{"id": 7}', b"8" + _GAP + b"9", b"8\xff", b"\n":
        assert list(sift([*others, odd, *others, wanted], ())) == [2, 5], odd


async def test_a_look_up_builds_only_the_events_of_its_key(tmp_path, monkeypatch):
    built, make_event = [], packing.make_event
    monkeypatch.setattr(packing, "make_event", lambda *it: built.append(it[1]) or make_event(*it))
    monkeypatch.setattr(table_copies, "_LAG_IN_USE", 10_000)
    create = USERS.replace("v INT", "v BYTES HEADER('h')").replace("KEY,", "KEY, n INT,")
    async with serving(tmp_path, create) as tables:
        events = [EventData(b'{"n": 1}', f"k{n}", {"h": b"%d" % n}) for n in range(5000)]
        await tables.backend.log.append("t", {0: events[:2500], 1: events[2500:]})
        assert await tables.values("id IN ('k1234', 'k4999', 'none')") == [b"1234", b"4999"]
        assert (sorted(built), tables.read) == ([b"k1234", b"k4999"], 5000)


async def test_a_look_up_needs_no_room_in_the_buffers_of_queries(tmp_path):
    async with serving(tmp_path) as tables:
        await tables.put("a", 1)
        tables.backend.log.buffers.free = 0
        assert await asyncio.wait_for(tables.values("id = 'a'"), 30) == [1]


async def test_a_restart_reads_only_what_is_new(tmp_path):
    async with serving(tmp_path) as tables:
        for number, key in enumerate("abc"):
            await tables.put(key, number)
        assert await tables.values() == [0, 1, 2]
        await tables.put("a", None)
    async with serving(tmp_path) as tables:
        assert await tables.values("id IN ('a', 'b')") == [1]
        assert tables.read == 2  # with the copy's last record, which shows that the log is still the same


@pytest.mark.parametrize("change", ["made again", "trimmed", "other columns", "old", "damaged"])
async def test_a_copy_on_disk_is_not_trusted_after(tmp_path, monkeypatch, change):
    async with serving(tmp_path) as tables:
        await tables.put("a", 1)
        await tables.put("b", b'{"v": "text"}')
        assert await tables.values() == [1]
    create = USERS.replace("v INT", "v STRING") if change == "other columns" else USERS
    if change == "old":
        monkeypatch.setattr(table_copies, "wall_ms", lambda now=table_copies.wall_ms: now() + 7_200_000)
    elif change == "damaged":
        (path,) = tmp_path.glob("s/*/*.sqlite3")
        path.write_bytes(b"x" * 5000)
    async with serving(tmp_path, create) as tables:
        if change == "made again":
            await tables.backend.log.delete_topic("t")
            await tables.backend.ensure_topic("t", 2)
            await tables.put("d", 4)
            await tables.put("e", 5)
        elif change == "trimmed":
            await tables.backend.log.trim("t", {0: 1})
        await tables.put("c", 3)
        wanted = {"made again": [3], "trimmed": [3], "other columns": ["1", "3", "text"]}.get(change, [1, 3])
        assert await tables.values("id IN ('a', 'b', 'c')") == wanted
        assert tables.read == {"trimmed": 2, "old": 4}.get(change, 3)


async def test_a_large_table_is_copied_unasked_and_emptied_when_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(table_copies, "_LARGE", 3)
    monkeypatch.setattr(table_copies, "_LAG", 0)
    async with serving(tmp_path) as tables:
        for number, key in enumerate("abc"):
            await tables.copies.keep_up()
            assert not (tmp_path / "s").exists()
            await tables.put(key, number)
        await copied(tables)
        assert tables.read == 3
        assert (await tables.values("id = 'b'"), tables.read) == ([1], 3)
        tables.desk.state.relations.clear()
        await tables.copies.keep_up()
        assert [path.stat().st_size for path in tmp_path.glob("s/*/*.sqlite3")] == [0]


async def copied(tables):
    await tables.copies.keep_up()
    await asyncio.gather(*[it for it in asyncio.all_tasks() if it.get_name() == "eventproc-table"])


async def test_a_copy_is_not_trusted_after_the_log_is_restored_and_grows_again(tmp_path):
    async with serving(tmp_path) as tables:
        await tables.put("a", 1)
    shutil.copytree(tmp_path / "log", tmp_path / "backup")
    async with serving(tmp_path) as tables:
        await tables.put("b", 2)
        assert await tables.values() == [1, 2]
    shutil.rmtree(tmp_path / "log")
    (tmp_path / "backup").rename(tmp_path / "log")
    async with serving(tmp_path) as tables:
        await tables.put("c", 3)
        await tables.put("d", 4)
        assert await tables.values("id IN ('a', 'b', 'c', 'd')") == [1, 3, 4]


@pytest.mark.parametrize("change", ["other topic", "made again"])
async def test_the_disk_is_freed_when_a_table_is_replaced_under_its_name(tmp_path, change):
    async with serving(tmp_path) as tables:
        await tables.put("a", 1)
        assert await tables.values() == [1]
        if change == "made again":
            await tables.backend.log.delete_topic("t")
            await tables.backend.ensure_topic("t", 2)
        else:
            tables.backend.commands.state = Desk(USERS.replace("'t'", "'u'")).state
        await copied(tables)
        await copied(tables)
        assert [path.stat().st_size for path in tmp_path.glob("s/*/*.sqlite3")] == [0]


async def test_a_table_that_does_not_fit_on_the_disk_is_not_copied_over_and_over(tmp_path, monkeypatch):
    def write(*_):
        raise LocalStateError("database or disk is full")

    monkeypatch.setattr(table_copies, "_LARGE", 1)
    monkeypatch.setattr(table_copies, "_LAG", 0)
    monkeypatch.setattr(TableFile, "write", write)
    async with serving(tmp_path) as tables:
        await tables.put("a", 1)
        for _ in range(3):
            await copied(tables)
        assert tables.read == 1


@pytest.mark.parametrize("window", ["TUMBLING (SIZE 1 SECOND, RETENTION 5 SECONDS", "SESSION (1 SECOND"])
async def test_a_look_up_of_windows_is_right_however_far_the_copy_lags(tmp_path, window):
    create = f"""CREATE STREAM s (id STRING KEY, n INT) WITH (PARTITIONS = 2);
        CREATE TABLE t WITH (KAFKA_TOPIC = 't') AS SELECT id, SUM(n) AS v FROM s
        WINDOW {window}, GRACE PERIOD 0 SECONDS) GROUP BY id;"""
    rng, model, is_session = random.Random(2), {}, window.startswith("SESSION")
    async with serving(tmp_path, create) as tables:
        for step in range(30):
            number, now = rng.randrange(3), step * 700
            start, value = max(0, now // 1000 - rng.randrange(3)) * 1000, rng.choice([step, step, None])
            key = b"k%d" % number + struct.pack(">q", start) * (1 + is_session)
            body = None if value is None else b'{"V": %d}' % value
            await tables.backend.log.append("t", {number % 2: [EventData(body, key, timestamp=now)]})
            model[number, start] = value
            live = {
                (key, start): value
                for (key, start), value in model.items()
                if value is not None and (is_session or start + 1000 >= now - 5000)
            }
            assert await tables.values("id = 'k0'") == sorted(v for (key, _), v in live.items() if key == 0)
            if step % 12 == 11:
                assert await tables.values() == sorted(live.values())
