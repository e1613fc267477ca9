"""Stores, their timer queues and their files."""

import random
from contextlib import closing

import pytest

from eventproc.streams.state import store, timer_queue
from eventproc.streams.state.file import StateFile
from eventproc.streams.state.store import CacheBudget, Store
from eventproc.streams.state.timer_queue import TimerQueue


@pytest.mark.parametrize("seed", range(20))
def test_a_store_acts_as_a_dict_through_commits_rollbacks_and_evictions(seed, monkeypatch):
    monkeypatch.setattr(store, "_FIRST_PAGE", 3)
    monkeypatch.setattr("eventproc.streams.state.file._BULK_ROWS", 3)
    rng, now, sealed, committed = random.Random(seed), {}, None, {}

    def key():
        return bytes(rng.choices(b"\0ab\xff", k=rng.randrange(4)))

    with closing(StateFile()) as file:
        subject = Store(file.table("t"), CacheBudget(rng.choice([1, 4000, 1 << 20])))
        put, delete = subject.put, subject.delete
        for step in range(1500):
            if seed % 4 == 3 and step == 300:
                subject.lend_cache()
                put, delete = subject.set_uncached, lambda at: subject.set_uncached(at, None)
            match rng.choices(["put", "delete", "get", "scan", "commit", "undo"], [8, 4, 8, 3, 2, 0.2])[0]:
                case "put":
                    put(at := key(), value := rng.randbytes(rng.randrange(3)))
                    now[at] = value
                case "delete":
                    delete(at := key())
                    now.pop(at, None)
                case "get":
                    at = key()
                    assert subject.get(at) == now.get(at)
                case "scan":
                    low, high = key(), key() or None
                    wanted = sorted((k, v) for k, v in now.items() if low <= k and (high is None or k < high))
                    assert list(subject.scan(low, high)) == wanted
                    assert not high or list(subject.scan_keys(low, high, 3)) == [k for k, _ in wanted]
                case "commit" if sealed is None:
                    subject.seal()
                    sealed = now.copy()
                case "commit":
                    subject.committed({})
                    committed, sealed = sealed, None
                case "undo":
                    subject.roll_back()
                    now, sealed = committed.copy(), None
            rows, rest = [], b""
            while rest is not None:
                page, rest = subject.table.page(rest, None, 16)
                rows += page
            assert rows == sorted(committed.items())


@pytest.mark.parametrize("seed", range(3))
def test_short_lived_entries_stay_out_of_the_file_and_a_crash_restores_the_same_state(seed):
    rng, changelog, live = random.Random(seed), [], []
    with closing(StateFile()) as file:
        subject = Store(file.table("t"), CacheBudget(10_000))
        for number in range(600):
            # In the middle the state outgrows the write buffer.
            live.append(key := b"%d" % (number if rng.random() < 0.8 else rng.randrange(number + 1)))
            subject.put(key, b"%d" % number)
            while len(live) > (60 if 200 < number < 400 else 10):
                subject.delete(live.pop(rng.randrange(len(live))))
            changelog += subject.seal().items()
            subject.committed({0: len(changelog)})
            assert len(subject.table.pending) <= 5000 / 150
            after_crash = file.table("t")
            written, resumed = after_crash.written(b"", None, 1000), after_crash.progress.offsets.get(0, 0)
            assert not (written and number <= 200) and (written or number != 400)
            restored = dict(written) | dict(changelog[resumed:])
            assert sorted(each for each in restored.items() if each[1]) == list(subject.scan(b"", None))


@pytest.mark.parametrize("seed", range(10))
def test_a_timer_queue_yields_in_order_beyond_its_page(seed, monkeypatch):
    monkeypatch.setattr(timer_queue, "_PAGE", 4)
    rng, entries, now = random.Random(seed), set(), -20
    with closing(StateFile()) as file:
        subject = TimerQueue(kept := Store(file.table("t"), CacheBudget(2000)), b"a")
        for _ in range(1000):
            if (choice := rng.random()) < 0.6:
                entries.add(entry := (now + rng.randrange(-3, 60), rng.randbytes(1)))
                subject.add(*entry)
            elif choice < 0.7 and entries:
                entries.remove(entry := rng.choice(sorted(entries)))
                subject.remove(*entry)
            elif choice < 0.72:
                kept.seal(), kept.committed({})
                subject = TimerQueue(kept, b"a")
            else:
                now += rng.randrange(3)
                wanted = sorted(entry for entry in entries if entry[0] <= now)
                assert (list(subject.pop_due(now)) if now >= subject.next_due else []) == wanted
                entries.difference_update(wanted)


def test_a_file_that_is_in_use_is_left_to_its_holder(tmp_path):
    with closing(StateFile(tmp_path, "task")) as frozen:
        frozen.table("t").apply({b"k": b"v"}, {})
        with closing(StateFile(tmp_path, "task")) as successor:
            assert successor.table("t").is_empty()
    with closing(StateFile(tmp_path, "task")) as again:
        assert again.table("t").get(b"k") == b"v"
