"""rate_limit: its pace, its fairness, and what its waits must not hold up."""

import asyncio
import math
from collections import Counter

import pytest

from eventproc import (
    CloseReason,
    ConfigurationError,
    EventData,
    EventProcessor,
    EventProcessorBuilder,
    FailurePolicy,
    PartitionProcessor,
)
from eventproc.core.processor.rate_limit import RateLimiter
from eventproc.core.worker.lease_guard import LeaseGuard
from eventproc.testing import ProcessorHarness
from tests.support.helpers import QUICK, checkpoint, fill, numbered, until

SHAPES = ["async", "plain", "batch", "plain batch", "keyed", "plain keyed"]
every_shape = pytest.mark.parametrize("shape", SHAPES)


def shaped(shape, each=lambda event: None):
    """A handler that lists the events it is given in `seen`, and the options that go with it."""

    def handle(self, given):
        events = given if "batch" in shape else [given]
        self.sizes.append(len(events))
        self.seen.extend(events)
        for event in events:
            each(event)

    async def handle_async(self, given):
        handle(self, given)

    name = "process_events" if "batch" in shape else "process_event"
    members = {name: handle if "plain" in shape else handle_async, "seen": [], "sizes": []}
    options = {"auto_checkpoint": True, "key_concurrency": 4 if "keyed" in shape else None}
    return type("Handler", (PartitionProcessor,), members), options


@every_shape
async def test_the_rate_holds_and_idleness_earns_no_burst(shape):
    handler, options = shaped(shape)
    async with ProcessorHarness(handler, rate_limit=5, **options) as harness:
        await harness.advance(3600)
        await harness.send(numbered(40))
        first = 5 if "batch" in shape else 1
        assert len(handler.seen) == first
        await harness.advance(4)
        assert len(handler.seen) == first + 20
        await harness.advance(4)
        assert [event.offset for event in handler.seen] == list(range(40))
        assert set(handler.sizes) == {first} and not harness.errors


def test_a_rate_below_one_in_a_blocking_harness():
    handler, options = shaped("plain batch")
    with ProcessorHarness(handler, rate_limit=0.1, **options) as harness:
        harness.send_blocking(numbered(9))
        harness.advance_blocking(29)
        assert handler.sizes == [1, 1, 1]


@pytest.mark.parametrize("shape", ["async", "batch", "keyed"])
async def test_busy_partitions_of_all_topics_share_the_whole_rate(shape):
    handler, options = shaped(shape)
    options |= {"topic": ["a", "b"], "partitions": 2, "batch": {"max_size": 2}}

    async def next_second():
        handler.seen.clear()
        await harness.advance(1)
        return Counter(f"{event.topic}/{event.partition_id}" for event in handler.seen)

    async with ProcessorHarness(handler, rate_limit=60, **options) as harness:
        await harness.send(numbered(300), 0, topic="a")
        assert await next_second() == {"a/0": 60}
        await harness.send(numbered(50), 0, topic="b")
        assert await next_second() == pytest.approx({"a/0": 30, "b/0": 30}, abs=2)
        await harness.send(numbered(300), 1, topic="b")
        assert await next_second() == pytest.approx({"a/0": 20, "b/0": 20, "b/1": 20}, abs=2)
        await next_second()  # b/0 has run out by its end
        assert await next_second() == pytest.approx({"a/0": 30, "b/1": 30}, abs=2)


async def test_a_high_rate_is_exact():
    handler, options = shaped("async")
    async with ProcessorHarness(handler, rate_limit=10_000, **options) as harness:
        await harness.send(numbered(8000))
        assert 900 <= len(handler.seen) <= 1000
        await harness.advance(0.5)
        assert 5900 <= len(handler.seen) <= 6000


@pytest.mark.parametrize("shape", ["async", "batch", "keyed"])
async def test_retries_count_and_a_parked_partition_leaves_its_share(shape):
    def fail(event):
        if event.partition_id == "0":
            raise OSError

    handler, options = shaped(shape, fail)
    options |= {"partitions": 2, "on_failure": FailurePolicy(retries=3, backoff=0)}
    async with ProcessorHarness(handler, rate_limit=1, **options) as harness:
        await harness.send(numbered(1), 0)
        await harness.send(numbered(50), 1)
        await harness.advance(19)
        assert Counter(event.partition_id for event in handler.seen) == {"0": 4, "1": 16}


async def test_deferred_attempts_count():
    def fail(event):
        if event.attempt == 1:
            raise OSError

    handler, options = shaped("async", fail)
    policy = FailurePolicy(retries=0, then="defer", delays=(1,), dead_letter_topic="dead")
    async with ProcessorHarness(handler, rate_limit=1, on_failure=policy, **options) as harness:
        await harness.send(numbered(50))
        await harness.advance(19)
        attempts = Counter(event.attempt for event in handler.seen)
        assert attempts.total() == 20 and attempts[2] >= 8


@every_shape
async def test_waiting_is_no_stall_and_no_time_out(shape):
    handler, options = shaped(shape)
    options |= {"progress_timeout": 20, "on_failure": FailurePolicy(timeout=20)}
    async with ProcessorHarness(handler, rate_limit=0.001, **options) as harness:
        await harness.send(numbered(3))
        for _ in range(4):
            await harness.advance(300)
            status = harness.status()
            assert (status.state, status.error, status.standstill) == ("running", None, 0)
        assert len(handler.seen) == 2 and not harness.errors


@every_shape
@pytest.mark.parametrize("reason", [CloseReason.REBALANCE, CloseReason.OWNERSHIP_LOST])
async def test_a_close_does_not_wait_for_a_turn_and_takes_none(shape, reason):
    handler, options = shaped(shape)
    harness = ProcessorHarness(handler, rate_limit=1, **options)
    await harness.send(EventData("x", key) for key in "aaaabbcdef")
    await harness.advance(2)
    await harness.close(reason)
    assert [event.offset for event in handler.seen] == [0, 1, 2]
    assert harness.checkpoint() == (3 if reason is CloseReason.REBALANCE else 0)


async def test_a_handoff_closes_a_slow_keys_gap_without_waiting():
    seen, release = [], asyncio.Event()

    class Handler(PartitionProcessor):
        async def process_event(self, event):
            if event.offset == 0:  # a wait that the harness takes for idleness
                await harness._current.runtime.wait(release, None)
            seen.append(event.offset)

    harness = ProcessorHarness(Handler, rate_limit=1, key_concurrency=4, auto_checkpoint=True)
    await harness.send(EventData("x", key) for key in "aaabcd")
    await harness.advance(1)
    release.set()
    await harness.close(CloseReason.REBALANCE)
    assert seen == [3, 0, 1, 2] and harness.checkpoint() == 4


@every_shape
async def test_a_worker_stops_while_it_waits(client, manager, topic, shape):
    await fill(client, 5)
    handler, options = shaped(shape)
    processor = EventProcessor(client, "g", handler, rate_limit=1e-6, **options, **QUICK)
    async with processor.running(manager):
        await until(lambda: checkpoint(manager, topic) == 1)
        assert processor.status().healthy
    assert len(handler.seen) == 1 and checkpoint(manager, topic) == 1


@every_shape
async def test_a_lease_that_ends_during_the_wait_allows_no_call(shape):
    handler, options = shaped(shape)
    async with ProcessorHarness(handler, rate_limit=1, **options) as harness:
        await harness.send(numbered(3))
        harness._current.claims[0].lease.until = 0.5  # and nothing tells the partition
        await harness.advance(2)
        assert len(handler.seen) == 1


@every_shape
async def test_a_paused_partition_leaves_its_share_and_goes_on_after(shape):
    handler, options = shaped(shape)
    async with ProcessorHarness(handler, rate_limit=1, partitions=2, **options) as harness:
        await harness.send(numbered(6), 0)
        await harness.send(numbered(6), 1)
        (paused := harness._current.tasks[0]).pause(True)
        await harness.advance(6)
        assert Counter(event.partition_id for event in handler.seen) == {"0": 1, "1": 6}
        paused.pause(False)
        await harness.advance(5)
        assert len(handler.seen) == 12


async def test_a_slow_handler_gives_back_what_it_did_not_use():
    class Clockless:
        now = staticmethod(lambda: 0.0)

    limiter, guard = RateLimiter(1000, Clockless.now), LeaseGuard(None, Clockless)
    for offset in range(98):  # the bucket holds 100, and no time passes
        taken = await asyncio.wait_for(limiter.take_some(guard, offset, 500), 30)
        assert taken <= 2
        limiter.settle(guard, taken, 1)


@pytest.mark.parametrize("rate", [0, -1, math.inf, math.nan, True, "5"])
def test_a_wrong_rate_is_refused(rate):
    builder = EventProcessorBuilder().connection_string("memory://x", "t").consumer_group("g")
    with pytest.raises(ConfigurationError, match="rate_limit must be a number of events per second above 0"):
        builder.partition_processor_factory(shaped("async")[0]).rate_limit(rate).build()
