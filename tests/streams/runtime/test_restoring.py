"""Restoring state from the changelog, and when a local copy is reused."""

import sqlite3
import time
from contextlib import closing

import pytest

from eventproc.streams import StateUnavailableError
from eventproc.streams.runtime import restorer
from eventproc.streams.state.file import StateFile
from eventproc.streams.state.store import Store
from tests.support.helpers import SHORT_LEASE, until
from tests.support.streams import at_rest, restored


def spoil(directory, how):
    for path in directory.glob("*/task-*.sqlite3"):
        if how == "deleted":
            path.unlink()
        elif how == "garbage":
            path.write_bytes(b"no database" * 1000)
        elif how != "untouched":
            with closing(sqlite3.connect(path)) as db, db:
                db.execute(how)


@pytest.mark.parametrize(
    "how",
    [
        "untouched",
        "deleted",
        "garbage",
        "PRAGMA user_version = 99",
        "UPDATE stores SET progress = json_set(progress, '$.current_at', 1)",
        "UPDATE stores SET progress = json_set(progress, '$.identity', 'another topic')",
        "UPDATE stores SET progress = json_set(progress, '$.offsets.0', 999)",
    ],
)
async def test_local_state_is_reused_only_if_it_is_valid(bench, manager, tmp_path, how):
    await bench.create(1)
    app = bench.app(bench.word_count(), exactly_once=True, state_dir=tmp_path)
    for times in 1, 2:
        await bench.send("a b a")
        async with app.running(manager):
            await bench.counted_once("a b a " * times)
            assert bool(restored(app)) == (times == 2 and how != "untouched")
        spoil(tmp_path, how)


@pytest.mark.parametrize("is_lost", [False, True])
async def test_a_copy_keeps_no_deletion_that_the_log_has_lost(bench, manager, tmp_path, is_lost):
    """As after a power cut, in which a broker loses its last commits, with their positions."""
    await bench.create(1)
    app = bench.app(bench.word_count(), exactly_once=True, state_dir=tmp_path)
    await bench.send("a b")
    async with app.running(manager):
        await bench.counted_once("a b")
    with closing(StateFile(next(tmp_path.glob("*/task-*.sqlite3")).parent, "task-0")) as file:
        table = file.table("counts")
        table.apply({b"a" if is_lost else b"c": None}, {0: table.progress.offsets[0] + is_lost})
        table.flush(keep=1)
        table.flush = lambda: None  # a crash
    await bench.send("a b")
    async with app.running(manager):
        await bench.counted_once("a b a b")
        assert bool(restored(app)) == is_lost


async def test_a_copy_is_not_called_current_after_its_lease(bench, manager, tmp_path):
    await bench.create(1)
    async with bench.app(bench.word_count(), state_dir=tmp_path, **SHORT_LEASE).running(manager) as app:
        await at_rest(app, tasks=1)
        manager.down, lost_after = True, time.time()
        await until(lambda: not app.status().tasks)
    with closing(sqlite3.connect(next(tmp_path.glob("*/*.sqlite3")))) as db:
        assert (
            0
            < db.execute("SELECT json_extract(progress, '$.current_at') FROM stores").fetchone()[0]
            < lost_after
        )


async def test_an_older_local_copy_reads_only_what_it_lacks(bench, manager, tmp_path):
    await bench.create(1)
    many = " ".join(f"w{n}" for n in range(100))
    text = ""
    for line, directory in (many, "one"), ("w1", "two"), ("w1", "one"):
        await bench.send(line)
        async with bench.app(bench.word_count(), state_dir=tmp_path / directory).running(manager) as app:
            await bench.counted_once(text := f"{text} {line}")
            last = restored(app)
    assert last == 1


async def test_state_beyond_the_cache_stays_right(bench, manager, tmp_path):
    await bench.create(1)
    lines = [" ".join(f"w{n * 7919 % 3000}" for n in range(at, at + 50)) for at in range(0, 9000, 50)]
    await bench.send(*lines)
    async with bench.app(bench.word_count(), state_dir=tmp_path, cache_bytes=64 << 10).running(
        manager
    ) as app:
        await bench.counted_once(" ".join(lines))
        await until(lambda: [count for _, count in app.store("counts").items()] == [3] * 3000)


async def test_a_restore_shows_its_progress_and_a_stop_cancels_it(
    bench, manager, tmp_path, monkeypatch, errors
):
    await bench.create(1)
    await bench.send(text := " ".join(f"w{n}" for n in range(2000)))
    async with bench.app(bench.word_count()).running(manager):
        await bench.counted_once(text)

    apply_restored = Store.apply_restored
    with monkeypatch.context() as slowly:
        slowly.setattr(restorer, "_CHUNK", 10)
        slowly.setattr(Store, "apply_restored", lambda *given: (time.sleep(0.05), apply_restored(*given)))
        async with bench.app(bench.word_count(), state_dir=tmp_path).running(manager, errors) as app:
            await until(lambda: restored(app) >= 30)
            task = app.status().tasks["0"]
            assert (task.state, task.to_restore) == ("restoring", 2000)
            with pytest.raises(StateUnavailableError):
                app.store("counts").get("w1")

    await bench.send("w0 w1999")
    async with app.running(manager, errors):
        await bench.counted_once(f"{text} w0 w1999")
        assert 0 < restored(app) < 2000
    assert errors == [] and len(list(tmp_path.glob("*/*.sqlite3"))) == 1
