"""Joins and sliding windows whose commits have many records, so that their rows share expiry timers.

The fixture is what `python -m tests.streams.test_timer_groups` printed, and must never be remade.
"""

import json
import random
import sys

import pytest

from eventproc.streams import JoinWindow, StreamsBuilder, Windows
from eventproc.streams.operators import window_clock
from eventproc.streams.state import timer_groups, timer_queue
from eventproc.streams.state.store import CacheBudget, Store
from eventproc.testing import TopologyTestDriver
from tests import FIXTURES
from tests.streams.test_recent_rows import GRACE, every_budget, joined, random_records, seeds, slid
from tests.support.streams import TEXT

every_kind = pytest.mark.parametrize("kind", ["join", "outer_join", "sliding"])
BEFORE, AFTER, SIZE = 5, 30, 40


class LoggedStore(Store):
    changelog = ()

    def seal(self):
        changes = super().seal()
        self.changelog = [*self.changelog, *changes.items()]
        return changes


class Task(TopologyTestDriver):
    """It commits only when it is told to, and keeps its changelogs."""

    def __init__(self, kind, budget=1 << 20, idle_timeout=None):
        builder, timeouts = StreamsBuilder(), {"grace": GRACE / 1000, "idle_timeout": idle_timeout}
        a, b = builder.stream("a", **TEXT), builder.stream("b", **TEXT)
        if kind == "sliding":
            grouped = a.merge(b).group_by_key().windowed_by(Windows.sliding(SIZE / 1000, **timeouts))
            results = grouped.reduce(str.__add__).to_stream()
            results = results.map(lambda window, total: (f"{window.key}@{window.start}", total))
        else:
            window = JoinWindow(0, before=BEFORE / 1000, after=AFTER / 1000, **timeouts)
            results = getattr(a, kind)(b, lambda a, b: f"{a or ''}|{b or ''}", window=window)
        results.to("out", **TEXT)
        self.budget, self.holding = budget, False
        super().__init__(builder.build())
        self.stores = list(self._stores[0].values())

    def _new_store(self, spec, partition):
        return LoggedStore(super()._new_store(spec, partition).table, CacheBudget(self.budget))

    def _commit(self, engine, failure):
        if failure or not self.holding:
            super()._commit(engine, failure)

    def process(self, records):
        self.holding = True
        for topic, key, value, time in records:
            self.send(topic, value, key, timestamp=time)
        self.holding = False

    def commit(self, records=()):
        self.process(records)
        self._run_to_idle(self._engines[0], None)
        return [(each.key, each.value, each.timestamp) for each in self.read("out")]

    def restore(self, changelogs=None):
        for store, changelog in zip(self.stores, changelogs or self.changelogs(), strict=True):
            store.changelog = changelog
            store.reset("restored")
            store.apply_restored(dict(changelog), {})
        self.restart()

    def changelogs(self):
        return [store.changelog for store in self.stores]

    def stored(self):
        """The keys of the rows and timers that a restore would give."""
        entries = [each for changelog in self.changelogs() for each in dict(changelog).items()]
        return [key for key, value in entries if value is not None and len(key) > 1]

    def groups(self):
        return sum(key[9:].startswith(timer_groups.GROUP) for key in self.stored())

    def expire_all(self):
        results = self.commit([(topic, f"--{topic}", "end", 1_000_000) for topic in "ab"])
        assert [key for key in self.stored() if b"--" not in key and b"g\1" not in key] == []
        assert self.groups() <= 1  # that of the last records
        return [each for each in results if not each[0].startswith("--")]


def expected(kind, records):
    if kind != "sliding":
        return [result for each in joined(kind, BEFORE, AFTER, records) for result in each]
    return [(key, total.decode(), time) for each in slid(SIZE, False, records) for key, total, time in each]


def batches(rng, records):
    while records:
        count = rng.choice([1, 5, 40])
        yield records[:count]
        records = records[count:]


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(timer_queue, "_PAGE", 4)
    monkeypatch.setattr(timer_groups, "_MAX_MEMBERS", 5)
    monkeypatch.setattr(timer_groups, "_MAX_BYTES", 80)


@seeds
@every_budget
@every_kind
def test_results_are_those_of_a_plain_calculation_and_every_row_expires(monkeypatch, kind, budget, seed):
    rng = random.Random(f"{kind} {budget} {seed}")
    monkeypatch.setattr(window_clock, "_EXPIRY_SLACK", rng.choice([1 / 16, 1]))
    task, records, results, groups = Task(kind, budget), random_records(rng), [], 0
    for batch in batches(rng, records):
        if rng.random() < 0.2:
            task.process(batch)
            task.restart()  # which rolls back
        results += task.commit(batch)
        groups += task.groups()
        rng.choice([task.restore, task.restart, lambda: task.advance(0.1), lambda: None])()
    assert results == expected(kind, records) and groups and not task.skipped
    task.expire_all()


@seeds
@every_kind
def test_every_row_expires_after_commits_that_were_stored_in_part(kind, seed):
    rng, task = random.Random(f"{kind} {seed}"), Task(kind)
    for batch in batches(rng, random_records(rng)[:-1]):
        before = task.changelogs()
        task.commit(batch)
        both = zip(before, task.changelogs(), strict=True)
        task.restore([after[: rng.randint(len(former), len(after))] for former, after in both])
        for part in batches(rng, batch):
            task.commit(part)
    task.expire_all()


STEADY = [(topic, f"{time % 7}", f"{time},", time) for time in range(100) for topic in "ab"]


@every_kind
def test_a_row_is_kept_at_most_a_sixteenth_longer(monkeypatch, kind):
    monkeypatch.undo()
    task, kept = Task(kind), GRACE + (2 * SIZE + 2 if kind == "sliding" else BEFORE + AFTER)
    task.commit(STEADY)
    rows = [key for key in task.stored() if key[:1] == b"w"]
    assert 0 < task.groups() < len(rows) / 4
    for now in range(kept + 20, kept + 40):
        task.commit([(topic, "other", "", now) for topic in "ab"])
        oldest = min(timer_queue.time_at(key, 6) for key in set(task.stored()).intersection(rows))
        assert kept - 1 <= now - oldest <= kept + kept // 16


def test_rows_that_are_due_at_their_first_commit_go_without_another_record():
    task = Task("join")
    task.process([*STEADY, ("a", "--", "", 5000), ("b", "--", "", 5000)])
    task._tick()
    assert all(b"--" in key for key in task.stored())


def test_a_long_key_has_a_timer_of_its_own_and_a_group_stays_small(monkeypatch):
    monkeypatch.undo()
    task = Task("join")
    task.commit([("a", f"{number:0{width}}", "", 0) for number in range(100) for width in (200, 300)])
    timers = {key: value for key, value in task.changelogs()[0] if key[:1] == b"e"}
    assert sum(not value for value in timers.values()) == 100
    assert 2000 < max(map(len, timers.values())) < 4500
    task.expire_all()


def test_one_record_deletes_a_limited_number_of_rows(monkeypatch):
    monkeypatch.setattr(window_clock, "_MAX_AT_ONCE", 10)
    task = Task("join")
    task.commit(STEADY)
    before = len(task.changelogs()[0])
    task._run_to_idle = task._commit  # with no tick
    task.send("a", "", "--", timestamp=5000)
    assert 10 <= sum(key[:1] == b"w" and value is None for key, value in task.changelogs()[0][before:]) < 15


@pytest.mark.parametrize("kind", ["left_join", "outer_join"])
@pytest.mark.parametrize("per_commit", [1, 7, 60])
def test_unmatched_records_stay_in_order_when_too_many_close_at_once(monkeypatch, kind, per_commit):
    monkeypatch.setattr(window_clock, "_MAX_AT_ONCE", 4)
    task, records = Task(kind), [("a", "k", f"{number},", number * 7 % 20) for number in range(60)]
    for first in range(0, len(records), per_commit):
        assert not task.commit(records[first : first + per_commit])
    assert task.expire_all() == expected(kind, [*records, ("a", "--", "", 1000)])


@every_kind
def test_a_new_idle_timeout_expires_the_rows_of_stored_groups(kind):
    former, task = Task(kind), Task(kind, idle_timeout=1)
    former.commit(STEADY)
    task.restore(former.changelogs())
    assert task.groups()
    task.advance(2)
    assert task.stored() == []


EARLIER = [("aab"[time % 3], f"{time % 7}", f"{time},", time) for time in range(24)]
LATER = [("abb"[time % 3], f"{time % 5}", f"{time},", time) for time in range(24, 40)]


@every_kind
def test_stored_groups_of_format_1_open(kind):
    task, stored = Task(kind), json.loads((FIXTURES / "timer-groups-1.json").read_text())[kind]
    task.restore([[tuple(map(bytes.fromhex, entry)) for entry in each.items()] for each in stored])
    assert task.groups()
    wanted = expected(kind, [*EARLIER, *LATER, ("a", "--", "", 1000)])[len(expected(kind, EARLIER)) :]
    assert task.commit(LATER) + task.expire_all() == [each for each in wanted if each[0][0] != "-"]


if __name__ == "__main__":
    tasks = {kind: Task(kind) for kind in every_kind.args[1]}
    for each in tasks.values():
        each.commit(EARLIER)
    dump = {
        kind: [{key.hex(): value.hex() for key, value in store.scan(b"", None)} for store in each.stores]
        for kind, each in tasks.items()
    }
    json.dump(dump, sys.stdout, indent=1)
