"""Separate worker processes on 32 partitions, with events flowing. Run with -s to see the figures."""

import itertools
import signal
import time

import pytest

from tests.conftest import extra, space_for
from tests.support.fleet import Fleet
from tests.support.fleet_worker import CHECKPOINT_INTERVAL, INTERVAL, LEASE
from tests.support.http_proxy import Unreliable

SETUPS = [
    ("local", "file"),
    pytest.param("local", "postgres", marks=pytest.mark.extra),
    ("kafka", "blob-proxied"),
    extra("kafka", "s3-proxied"),  # the chaos test freezes and pauses workers on S3
    # The runs above make the same checks on the same log and stores.
    *(pytest.param("kafka", store, marks=pytest.mark.extra) for store in ("file", "blob", "s3")),
]
pytestmark = [pytest.mark.slow, pytest.mark.parametrize(("url", "store"), SETUPS, indirect=True)]


@pytest.fixture
def store(request, tmp_path, monkeypatch):
    if request.param == "file":
        yield f"file://{tmp_path / 'store'}"
        return
    with space_for(request, monkeypatch) as space:
        if space.proxy:
            space.proxy.handle = unreliable = Unreliable()
        yield space.url
        assert not space.proxy or unreliable.dropped >= 5


@pytest.fixture
async def fleet(client, url, topic, store, tmp_path):
    async with Fleet(client, url, topic, store, tmp_path) as fleet:
        yield fleet


def repeats(handled, sent):
    """Check that nothing is lost or out of order, and return the first handlings of what was repeated."""
    repeated = []
    for entries in handled.values():
        seen = []
        for _, claim in itertools.groupby(sorted(entries, key=lambda e: e.epoch), key=lambda e: e.epoch):
            claim = list(claim)
            first = claim[0].value
            assert first <= len(seen), "events were lost"
            assert [entry.value for entry in claim] == list(range(first, first + len(claim)))
            repeated += seen[first:]
            seen[first:] = claim
        assert len(seen) == sent
    return repeated


async def test_scaling_out_and_in_loses_nothing_and_repeats_nothing(fleet):
    running, took = [], []
    for size in 1, 4, 5, 2:
        if size > len(running):
            new = await fleet.add(size - len(running))
            running += new
            await fleet.until(lambda new=new: all(worker.entries("start") for worker in new))
            changed = min(worker.entries("start")[0].time for worker in new)
        else:
            changed = time.monotonic()
            for worker in running[:-size]:  # the oldest go, so that their partitions move once more
                worker.process.terminate()
            del running[:-size]
        took.append((await fleet.even(running) - changed) / INTERVAL)
        await fleet.flow()
    handled = await fleet.finish()

    print(f"\n{fleet.sent * len(handled)} events; even after", [round(t, 2) for t in took], "intervals")
    assert len(handled) == 32 and max(took) <= 3
    for entries in handled.values():
        assert [entry.value for entry in entries] == list(range(fleet.sent))
    assert not [entry for worker in fleet.workers for entry in worker.entries("error")]
    assert [worker.process.wait(30) for worker in fleet.workers[:3]] == [0, 0, 0]


async def test_after_kill_9_the_partitions_run_again_in_time_and_nothing_is_lost(fleet):
    victim, *survivors = workers = await fleet.add(3)
    await fleet.even(workers)
    await fleet.flow(60)
    orphans, kept = victim.owned(), [worker.owned() for worker in survivors]
    killed = time.monotonic()
    victim.process.kill()
    await fleet.even(survivors)
    await fleet.flow()
    handled = await fleet.finish()

    epochs = {entry.partition: entry.epoch for entry in victim.entries("open")}
    resumed = max(next(e.time for e in handled[p] if e.epoch > epochs[p]) for p in orphans) - killed
    repeated = repeats(handled, fleet.sent)
    print(f"\nresumed after {resumed:.2f} s of {LEASE + 2 * INTERVAL} allowed; {len(repeated)} repeated")
    assert resumed <= LEASE + 2 * INTERVAL
    assert all(e.partition in orphans and e.time > killed - CHECKPOINT_INTERVAL - INTERVAL for e in repeated)
    assert all(before.items() <= w.owned().items() for before, w in zip(kept, survivors, strict=True))


@pytest.mark.parametrize("in_handler", [True, extra(False)], ids=["with an event in flight", "at any point"])
async def test_a_frozen_worker_does_no_more_under_its_old_lease(fleet, in_handler):
    frozen, other = workers = await fleet.add(2)
    await fleet.even(workers)
    await fleet.flow()
    frozen.process.send_signal(signal.SIGUSR1 if in_handler else signal.SIGSTOP)
    await fleet.even([other])
    await fleet.flow()
    old_claims = {(entry.partition, entry.epoch) for entry in frozen.entries("open")}
    woken = time.monotonic()
    frozen.process.send_signal(signal.SIGCONT)
    await fleet.until(lambda: min(frozen.owned().values(), default=0) > woken)
    await fleet.even(workers)
    await fleet.flow()
    handled = await fleet.finish()

    late = [e for e in frozen.entries("event") if e.time > woken and (e.partition, e.epoch) in old_claims]
    repeated = repeats(handled, fleet.sent)
    print(f"\n{len(late)} calls under the old lease; {len(repeated)} repeated")
    assert len(late) <= (0 if in_handler else 1)
    assert all((entry.partition, entry.epoch) in old_claims for entry in repeated)
    assert frozen.entries("error:OwnershipLostError")
    if in_handler:
        (held,), (refused,) = frozen.entries("freeze"), frozen.entries("refused")
        assert (refused.partition, refused.epoch) == (held.partition, held.epoch)
        assert (held.partition, held.value) in {(entry.partition, entry.value) for entry in repeated}
