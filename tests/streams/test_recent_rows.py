"""Joins and sliding windows against plain calculations, whatever part of their rows is cached."""

import random
from contextlib import closing, suppress

import pytest

from eventproc.streams import JoinWindow, StreamsBuilder, Windows
from eventproc.streams.state import timer_queue
from eventproc.streams.state.file import StateFile
from eventproc.streams.state.recent_rows import RecentRows
from eventproc.streams.state.store import CacheBudget, Store
from eventproc.streams.state.timer_queue import TIME_BYTES, time_bytes
from eventproc.testing import TopologyTestDriver
from eventproc.testing import driver as driver_module
from tests.support.streams import TEXT

GRACE = 60
#: No rows fit, about a window's, and all.
every_budget = pytest.mark.parametrize("budget", [1, 12_000, 1 << 20])
seeds = pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.extra) for seed in range(2, 40))]
)


def random_records(rng):
    """As (topic, key, value, timestamp). Some are out of order, but none is late."""
    keys, now, records = rng.choice([1, 4, 20]), 0, []
    for number in range(150):
        now += rng.choice([0, 1, 3, 9])
        time = max(0, now - rng.choice([0, 0, 0, rng.randrange(GRACE)]))
        records.append((rng.choice("ab"), f"{rng.randrange(keys):02}", f"{number},", time))
    return [*records, ("a", "--", "end", now + 1000)]


def run(monkeypatch, rng, budget, define, records):
    """Return each record's results. Now and then the task restarts, or fails at a result and rolls back."""
    monkeypatch.setattr(timer_queue, "_PAGE", 8)
    monkeypatch.setattr(driver_module, "CacheBudget", lambda: CacheBudget(budget))
    builder, faults, results = StreamsBuilder(), [], []
    define(builder).peek(lambda *_: faults and 1 / faults.pop()).to("out")
    driver = TopologyTestDriver(builder.build())
    for topic, key, value, time in records:
        if rng.random() < 0.02:
            driver.restart()
        faults[:] = [0, *[1] * rng.randrange(3)] if rng.random() < 0.03 else []
        for _ in range(2):
            with suppress(ZeroDivisionError):
                driver.send(topic, value, key, timestamp=time)
                break
        results.append([(each.key, each.value, each.timestamp) for each in driver.read("out")])
    assert not driver.skipped
    return results


def joined(kind, before, after, records):
    seen, waiting, stream_time = [], [], 0
    for number, (topic, key, value, time) in enumerate(records):
        stream_time = max(stream_time, time)
        closed = sorted(each for each in waiting if each[0] < stream_time - GRACE)
        results = [(k, f"{v}|" if side == "a" else f"|{v}", t) for _, side, k, t, _, v in closed]
        low, high = (time - before, time + after) if topic == "a" else (time - after, time + before)
        matches = sorted((t, n, v) for side, k, t, n, v in seen if side != topic and k == key)
        matches = [(t, n, v) for t, n, v in matches if low <= t <= high]
        for t, _, v in matches:
            results.append((key, f"{value}|{v}" if topic == "a" else f"{v}|{value}", max(t, time)))
        waiting = [each for each in waiting if each not in closed and each[3:] not in matches]
        if not matches and (kind == "outer_join" or (kind, topic) == ("left_join", "a")):
            waiting.append((high, topic, key, time, number, value))
        seen.append((topic, key, time, number, value))
        yield results


@seeds
@every_budget
@pytest.mark.parametrize("kind", ["join", "left_join", "outer_join"])
def test_a_join_gives_the_results_of_a_plain_calculation_in_order(monkeypatch, kind, budget, seed):
    rng = random.Random(f"{kind} {budget} {seed}")
    before, after, records = rng.choice([0, 5, 30]), rng.choice([5, 30]), random_records(rng)
    window = JoinWindow(0, before=before / 1000, after=after / 1000, grace=GRACE / 1000)

    def define(builder):
        join = getattr(builder.stream("a", **TEXT), kind)
        return join(builder.stream("b", **TEXT), lambda a, b: f"{a or ''}|{b or ''}", window=window)

    expected = [[(k, v.encode(), t) for k, v, t in each] for each in joined(kind, before, after, records)]
    assert run(monkeypatch, rng, budget, define, records) == expected


def slid(size, final, records):
    windows, closed, stream_time = {}, set(), 0
    for number, (_, key, _, time) in enumerate(records, 1):
        stream_time = max(stream_time, time)
        closing_now = {at for at in windows if at[0] + size < stream_time - GRACE} - closed
        closed |= closing_now
        own, changed = [(t, v) for _, k, v, t in records[:number] if k == key], []
        for start in sorted({max(0, t - size) for t, _ in own} | {t + 1 for t, _ in own}):
            if held := [(t, v) for t, v in own if start <= t <= start + size]:
                result = f"{key}@{start}", "".join(v for _, v in held).encode(), max(held)[0]
                if windows.get((start, key)) != result:
                    windows[start, key] = result
                    changed.append(result)
        yield [windows[at] for at in sorted(closing_now)] if final else changed


@seeds
@every_budget
@pytest.mark.parametrize("final", [False, True])
def test_sliding_windows_give_the_results_of_a_plain_calculation_in_order(monkeypatch, final, budget, seed):
    rng = random.Random(f"{final} {budget} {seed}")
    size, records = rng.choice([1, 10, 40]), [("a", *rest) for _, *rest in random_records(rng)]

    def define(builder):
        windows = Windows.sliding(size / 1000, grace=GRACE / 1000)
        totals = builder.stream("a", **TEXT).group_by_key().windowed_by(windows, final).reduce(str.__add__)
        return totals.to_stream().map(lambda window, total: (f"{window.key}@{window.start}", total))

    expected = [[(k.encode(), v, t) for k, v, t in each] for each in slid(size, final, records)]
    assert run(monkeypatch, rng, budget, define, records) == expected


def test_rows_that_are_dated_ahead_are_found_after_a_restart():
    builder, ahead = StreamsBuilder(), 9_000_000_000_000
    a, b = builder.stream("a", **TEXT), builder.stream("b", **TEXT)
    a.join(b, str.__add__, window=JoinWindow(1)).to("joined", **TEXT)
    for final in False, True:
        a.group_by_key().windowed_by(Windows.sliding(1), final).count(name=f"final-{final}")
    driver = TopologyTestDriver(builder.build())
    for topic, time in ("a", 5000), ("a", ahead), ("a", ahead), ("b", ahead):
        driver.send(topic, topic, "k", timestamp=time)
        driver.restart()
    assert [each.value for each in driver.read("joined")] == ["ab", "ab"]
    for final in False, True:
        assert [count for _, count in driver.store(f"final-{final}").fetch("k")] == [1, 2]


@pytest.mark.parametrize("keys", [1, 1000])
@pytest.mark.parametrize("expires", [False, True])
def test_memory_keeps_the_latest_rows_within_the_budget_and_drops_the_expired(monkeypatch, keys, expires):
    def row_key(time):
        return b"%04d" % (time % keys) + time_bytes(time)

    with closing(StateFile()) as file:
        store = Store(file.table("t"), budget := CacheBudget(200_000))
        subject = RecentRows(store, TIME_BYTES, 0, ())
        for time in range(1000):
            subject.add(row_key(time)[:4], time, row_key(time), b"")
            subject.replace(row_key(time), b"x" * 1000)
            if expires and time >= 10:
                subject.expire(time - 10, row_key(time - 10))
            subject.trim(), store.seal(), store.committed({})
            held = len(subject._rows)
            assert len(subject._keys) <= held <= (20 if expires else budget.each / 1000) and not store._cache
        assert subject.get(row_key(0)) == (None if expires else b"x" * 1000)
        monkeypatch.setattr(store, "scan", None)
        assert list(subject.between(row_key(990)[:4], 990, 991)) == [(990, row_key(990), b"x" * 1000)]
