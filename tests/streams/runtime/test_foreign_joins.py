"""Foreign-key joins on a real log, against plain Python.

The fixture is what `python -m tests.streams.runtime.test_foreign_joins DIRECTORY` left, and must never be
remade.
"""

import asyncio
import random
import shutil
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from checkpoint_stores import FilePartitionManager
from eventproc import FailurePolicy
from eventproc.logs.partitioner import Partitioner
from eventproc.model.events import make_event
from eventproc.streams import Serdes, StreamsBuilder, Windows
from eventproc.streams.engine import engine, stage
from eventproc.streams.operators import foreign_join
from eventproc.streams.planning.plan import Plan
from eventproc.streams.topology import nodes_of
from tests import FIXTURES
from tests.conftest import on_logs
from tests.support.foreign_joins import JSON, LEFTS, SHAPES, model, pair, tables_in, to, topology, updates
from tests.support.helpers import until
from tests.support.streams import Bench, at_rest
from tests.support.writing import opened

START = int(time.time() * 1000) - 3_600_000
encode, decode = Serdes.json.serialize, Serdes.json.deserialize


async def send(bench, records):
    topics = {"left": bench.source, "right": bench.other}
    for side in dict.fromkeys(record[0] for record in records):
        events = [
            make_event(None if row is None else encode(row), key.encode(), None, at, (), None)
            for of, key, row, at in records
            if of == side
        ]
        topic = topics.get(side, side)
        count = (await bench.log.describe(topic)).partition_count
        await bench.log.append(topic, Partitioner().place(events, count))


async def settles(bench, sent, shapes, *apps, tasks):
    """The results must be right once the apps have nothing left to do."""
    wanted = {shape: model(sent)[shape] for shape in shapes}

    async def found():
        records = [(decode(it.key), it.body and decode(it.body)) for it in await bench.events()]
        return tables_in(records, shapes)

    deadline = time.monotonic() + 60
    while True:
        await at_rest(*apps, tasks=tasks)
        if (tables := await found()) == wanted or time.monotonic() > deadline:
            break
        await asyncio.sleep(0.05)
    assert tables == wanted


async def check_random_updates(bench, manager, seed, counts, shapes, **options):
    rng, tasks = random.Random(seed), max(counts)
    await bench.create(*counts)
    records = list(updates(rng, 400, START))

    def app():
        return bench.app(topology(bench.source, bench.other, bench.sink, shapes), **options)

    await send(bench, records[:150])
    async with app().running(manager):  # it stops with requests and replies under way
        await bench.output(1)
    await send(bench, records[150:300])
    async with app().running(manager) as one, app().running(manager) as other:
        await settles(bench, records[:300], shapes, one, other, tasks=tasks)
        for start in range(300, 400, 10):
            await send(bench, records[start : start + 10])
        await settles(bench, records, shapes, one, other, tasks=tasks)


async def test_random_updates_end_as_in_the_model_after_a_restart(bench, manager):
    await check_random_updates(bench, manager, 0, (3, 2), ["outer", "count"])


@pytest.mark.extra
@on_logs("local", "kafka")
@pytest.mark.parametrize("exactly_once", [True, False])
@pytest.mark.parametrize(("seed", "counts"), [(1, (1, 1)), (2, (4, 2)), (3, (2, 5))])
async def test_every_shape_ends_as_in_the_model(bench, manager, monkeypatch, seed, counts, exactly_once):
    monkeypatch.setattr(foreign_join, "_MARGIN", 0)
    monkeypatch.setattr(stage, "_MAX_OUTPUT", 100)
    await check_random_updates(bench, manager, seed, counts, SHAPES, exactly_once=exactly_once)


async def test_a_backlog_of_the_result_is_in_time_for_a_stream_and_its_windows(bench, manager):
    await bench.create(3, 2)
    await bench.log.create_topic(looks := f"{bench.name}.looks", 3)
    rng = random.Random(1)
    records = [(*it[:3], START + 2000 * n) for n, it in enumerate(updates(rng, 300))]
    asked = [(looks, rng.choice(LEFTS), n, START + 2000 * n + 1000) for n in range(300)]
    await send(bench, records + asked + [(looks, key, -1, START + 900_000) for key in LEFTS])
    builder = StreamsBuilder()
    left, right = builder.table(bench.source, **JSON), builder.table(bench.other, **JSON)
    met = builder.stream(looks, **JSON).left_join(
        left.join(right, pair, foreign_key=to), lambda n, row: [[n, row]]
    )
    windows = met.group_by(lambda *_: "all").windowed_by(Windows.tumbling(10, grace=0), final=True)
    windows.reduce(list.__add__).to_stream().flat_map_values(list).to(bench.sink, value_serde=Serdes.json)
    async with bench.app(builder).running(manager):
        found = dict(event.json() for event in await bench.output(300))
    assert found == {n: model(records[: n + 1])["inner"].get(key) for _, key, n, _ in asked}


async def test_a_right_row_with_many_left_rows_updates_each_once_across_restarts(bench, manager, monkeypatch):
    await bench.create(2)
    builder = topology(bench.source, bench.other, bench.sink, ["outer"])
    await send(bench, [("left", f"o{n}", {"n": n, "to": "a"}, START) for n in range(300)])
    async with bench.app(builder).running(manager):
        await bench.output(300)
    for module in stage, engine:
        monkeypatch.setattr(module, "_MAX_OUTPUT", 1000)
    await send(bench, [("right", "a", {"n": n, "to": None}, START + n) for n in (1, 2)])
    async with bench.app(builder).running(manager):
        await bench.output(301)
    async with bench.app(builder).running(manager) as app:
        await bench.output(900)
        await at_rest(app)
    found = Counter(tuple(event.json()["n"]) for event in await bench.events())
    assert found == Counter((n, version) for n in range(300) for version in (None, 1, 2))


async def test_a_key_without_a_result_is_forgotten_once_no_reply_can_come(bench, manager, monkeypatch):
    monkeypatch.setattr(foreign_join, "_MARGIN", 0)
    await bench.create(2)
    changelog = f"{bench.name}-outer-foreign-changelog"
    await send(bench, [("left", "o", {"n": 0, "to": "a"}, START), ("left", "o", None, START)])
    async with bench.app(topology(bench.source, bench.other, bench.sink, ["outer"])).running(manager):
        await bench.output(2)
        async with asyncio.timeout(30):
            while any({it.key: it.body is not None for it in await bench.events(changelog)}.values()):
                await asyncio.sleep(0.02)


@pytest.mark.extra
@on_logs("kafka")
async def test_a_pair_that_is_too_large_for_the_log_costs_no_other_result(bench, manager, errors):
    await bench.create(1)
    rows = [("left", f"o{n}", {"n": n, "to": "a", "pad": noise(600_000 * (n == 1))}, START) for n in range(3)]
    await send(bench, rows)
    builder = topology(bench.source, bench.other, bench.sink, ["outer"])
    skip = FailurePolicy(retries=0, then="skip")
    async with bench.app(builder, on_failure=skip).running(manager, errors) as app:
        await bench.output(3)
        await send(bench, [("right", "a", {"n": 9, "to": None, "pad": noise(600_000)}, START)])
        assert [event.json()["n"] for event in await bench.output(5)][3:] == [[0, 9], [2, 9]]
        await until(lambda: sum(app.status().skipped.values()) == 1)


def noise(size):
    return random.Random(size).randbytes(size // 2).hex()


STORED = [
    ("right", "a", {"n": 0, "to": None}, 1000),
    ("right", "b", {"n": 1, "to": None}, 1000),
    *(("left", key, {"n": 2, "to": "a"}, 2000) for key in "opq"),
    ("left", "q", None, 3000),
]
LATER = [("left", "p", {"n": 3, "to": "b"}, 4000), ("right", "a", {"n": 4, "to": None}, 5000)]


async def run_in(home, records, count):
    async with opened(url := f"local://{home}/log") as log:
        bench = Bench(url, log)
        bench.name, bench.source, bench.other, bench.sink = "app", "left", "right", "out"
        if records is STORED:
            await bench.create(1)
        await send(bench, records)
        app = bench.app(topology("left", "right", "out", ["inner"]))
        async with app.running(FilePartitionManager(home / "store")):
            await bench.output(count)
            await at_rest(app, tasks=1)
        return [(decode(it.key)[1], it.body and it.json()["n"]) for it in await bench.events()]


async def test_an_app_goes_on_from_format_1(tmp_path):
    shutil.copytree(FIXTURES / "foreign-join-1", tmp_path, dirs_exist_ok=True)
    found = await run_in(tmp_path, LATER, 6)
    assert found == [("o", [2, 0]), ("p", [2, 0]), ("q", [2, 0]), ("q", None), ("p", [3, 1]), ("o", [2, 4])]


def test_messages_of_format_1_are_read():
    plan = Plan(nodes_of(topology("left", "right", "out", ["inner"]).build()), "app")
    read = {topic: node.value_serde.deserialize for node, topic in plan.repartitions.items()}
    request = read["app-inner-foreign-left-repartition"](b"\x94\x02\xc4\x01o\x07\xc0")
    assert request._asdict() == {"action": foreign_join.FINISH, "key": b"o", "number": 7, "row": None}
    reply = read["app-inner-foreign-repartition"](b"\x93\x07\xc4\x011\xc4\x012")
    assert reply._asdict() == {"number": 7, "left": b"1", "right": b"2"}


if __name__ == "__main__":
    asyncio.run(run_in(Path(sys.argv[1]).absolute(), STORED, 4))
