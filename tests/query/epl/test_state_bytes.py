"""A query's state is limited in bytes, whatever it keeps."""

import gc
import json
import tracemalloc
import weakref

import pytest

from eventproc.query import QueryLimitError
from eventproc.query.common.encoding import pack
from eventproc.query.epl.machine import memory
from eventproc.query.epl.runtime import shard
from eventproc.query.epl.runtime.journal import Journal
from eventproc.streams.state.file import StateFile
from eventproc.streams.state.store import CacheBudget, Store
from tests.query.epl.naive.events import Wait
from tests.support.helpers import until
from tests.support.machines import Running
from tests.support.queries import started
from tests.support.query_apps import query_app

LIMIT, SIZE = 400_000, 10_000
HOUR = "A.win:time_batch(1 hour)"
KEEPING = [
    "SELECT n FROM A.win:length(99) WHERE s != ''",
    "SELECT * FROM A.win:time(1 hour)",
    "SELECT h FROM A.win:length(99)",
    "SELECT big FROM A.win:length(99)",
    "SELECT s FROM A.win:length_batch(99)",
    "SELECT s FROM A.std:groupwin(n).win:length_batch(1)",
    "SELECT n FROM A.std:groupwin(s).win:firsttime(1 hour).std:lastevent()",
    "SELECT size FROM A.std:groupwin(s).std:size()",
    "SELECT PRIOR(99, s) FROM A",
    "SELECT COUNT(*) FROM A GROUP BY s",
    "SELECT COUNT(*) FROM A GROUP BY h",
    "SELECT COUNT(DISTINCT s) FROM A",
    "SELECT MAX(s) FROM A GROUP BY n",
    "SELECT LAST(h) FROM A GROUP BY n",
    "SELECT SUM(big) FROM A GROUP BY n",
    f"SELECT COUNT(*) FROM {HOUR} GROUP BY s",
    f"SELECT COUNT(DISTINCT s) FROM {HOUR}",
    f"SELECT MINBY(n).s, SUM(n) FROM {HOUR} GROUP BY ROLLUP(n)",
    "SELECT MAX(n.toString() || '" + "x" * SIZE + "') FROM A.win:length(99)",
    "SELECT a.s FROM A.win:keepall() AS a, B.win:keepall() AS b",
    "SELECT (SELECT a.s FROM A.win:keepall() AS a WHERE a.n = b.n) FROM B AS b",
    "SELECT (SELECT COUNT(DISTINCT a.s) FROM A.win:keepall() AS a) FROM B AS b",
    "SELECT a.s FROM PATTERN [EVERY a=A -> b=B]",
    "SELECT a.s FROM PATTERN [EVERY a=A AND b=B]",
]


def event(n):
    text = f"{n:x>{SIZE}}"
    return {"n": n, "s": text, "h": {"in": [text]}, "big": (1 << 8 * SIZE) + n}


def stops_at(text, events, restore_every=None):
    """Feed the events as a shard does, and return how many ran."""
    running = Running(text)
    for number, each in enumerate(events):
        if restore_every and not number % restore_every:
            running = Running(text, pack(running.machine.dump()))
        running.machine.context.memory.limit = LIMIT
        try:
            running.machine.feed("A", running.readers["A"].read_fields(each))
        except QueryLimitError as error:
            assert "raise max_state_bytes" in str(error)
            return number
    return None


@pytest.mark.parametrize("text", KEEPING, ids=lambda it: it[7:60])
def test_a_few_large_values_stop_a_query_at_an_event_that_no_restore_changes(text):
    events = list(map(event, range(50)))
    count = stops_at(text, events)
    assert LIMIT / SIZE / 5 < count < LIMIT / SIZE
    assert stops_at(text, events, restore_every=7) == count


def test_buffered_values_stop_a_batch_at_the_event_that_passes_the_limit():
    """Here the state later shrinks, so a check when the buffer happens to be emptied would miss it."""
    text = f"SELECT LAST(s) FROM {HOUR} GROUP BY n"
    events = [{"n": n, "s": "x" * size} for size in (LIMIT // 3, 1) for n in range(3)]
    assert stops_at(text, events) == stops_at(text, events, restore_every=1) == 2
    assert stops_at(text, [{"n": 0, "s": "x" * (LIMIT // 3)}] * 9) is None


@pytest.mark.parametrize(
    "text",
    [
        "SELECT COUNT(DISTINCT s) FROM A.win:time(3 msec) GROUP BY h",
        "SELECT PREV(1, s), PRIOR(2, s) FROM A.win:length(3)",
        "SELECT s FROM A.win:length_batch(3)",
        "SELECT MAX(s) FROM A.win:time_batch(3 msec) GROUP BY s",
        "SELECT a.s FROM A.win:length(3) AS a, A.win:length(3) AS b WHERE a.s = b.s",
        "SELECT s IN (SELECT a.s FROM A.win:length(3) AS a) FROM A",
        "SELECT a.s FROM PATTERN [EVERY a=A -> b=A]",
    ],
)
def test_what_has_left_no_longer_counts(text):
    running = Running(text)
    running.machine.context.memory.limit = LIMIT
    for n in range(100):
        running.senders["A"]([event(n)])
        running.step(Wait(1))
    assert SIZE < running.machine.context.memory.held < LIMIT


@pytest.mark.parametrize("select", ["s FROM A.win:length(99)", f"COUNT(DISTINCT s) FROM {HOUR}"])
def test_an_engine_stops_that_query_alone(select):
    engine, _ = started(f"SELECT {select}", max_state_bytes=LIMIT)
    engine.register("other", "SELECT COUNT(s) AS c FROM A.win:length_batch(50)")
    engine.send("A", list(map(event, range(50))))
    assert "state has grown past 400,000 bytes" in str(engine.status("q").error)
    assert engine.fetch("other") == [(0, {"c": 50})]


@pytest.mark.parametrize(("held", "coming"), [(1 << 30, 0), (0, 1 << 30)])
def test_a_discarded_machine_is_freed_as_others_grow(held, coming):
    discarded, growing = weakref.ref(Running(KEEPING[0]).machine), memory.Memory()
    gc.disable()
    try:
        growing.hold(held)
        growing.collect_garbage(coming)
        assert discarded() is None
    finally:
        gc.enable()


def test_a_restore_holds_one_copy_beside_the_state():
    state, sizes = [f"{n:100000}" for n in range(300)], []
    journal = Journal(store := Store((file := StateFile()).table("t"), CacheBudget(1 << 20)))
    journal.snapshot(state, ())
    for each in state:
        journal.add(each)
    store.seal()
    store.committed({})
    tracemalloc.start()
    try:
        restored, entries = Journal(store).restore(sizes.append)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert restored == state and list(entries) == list(enumerate(state))
    assert sizes == [len(pack([0, state]))] and peak < 2.3 * sizes[0]
    file.close()


async def test_the_error_at_the_limit_does_not_keep_the_state(bench, manager, errors):
    def is_freed():
        gc.collect()
        return not any(type(it) is memory.Memory and it.held > it.limit == 4321 for it in gc.get_objects())

    await bench.create(1)
    await bench.send(json.dumps({"s": "x" * SIZE}))
    app = query_app(bench.url, bench.name, "SELECT MAX(s) FROM A", max_state_bytes=4321, max_delay=0)
    async with app.running(manager, errors):
        await until(lambda: errors.of(QueryLimitError))
        await until(is_freed)


async def test_rows_that_repeat_a_kept_value_are_written_a_few_at_a_time(bench, manager, monkeypatch):
    def emit(self, until):
        counts.append(len(self._machine.output))
        original(self, until)

    counts, original = [], shard.Shard._emit
    monkeypatch.setattr(shard.Shard, "_emit", emit)
    monkeypatch.setattr(shard, "_MAX_BYTES", 5 * SIZE)
    await bench.create(1)
    await bench.send(json.dumps({"s": "x" * SIZE}), *['{"s": ""}'] * 19)
    async with query_app(bench.url, bench.name, "SELECT FIRST(s) AS s FROM A", max_delay=0).running(manager):
        assert [each.json() for each in await bench.output(20)] == [{"s": "x" * SIZE}] * 20
    assert max(counts) <= 5
