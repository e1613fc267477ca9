"""The producer's order, budget and isolation, on a log that answers when the test says so."""

import asyncio
import random
import threading
from collections import defaultdict

import pytest

from eventproc import ConfigurationError, EventData, LogError, SendError, TopicNotFoundError
from eventproc.core.worker.pending_send import CALL_BYTES, WithdrawnError
from eventproc.core.worker.producer import Producer
from eventproc.logs.base import Log, TopicMetadata
from eventproc.logs.codec import size_of
from eventproc.logs.errors import topic_not_found
from eventproc.model.connection import parse_connection
from tests.support.helpers import numbered, until

BUDGET = 64 << 10
KB = EventData(bytes(1024 - 64 - CALL_BYTES))


class ManualLog(Log):
    """Stores at once, apart from the partitions in `stuck`. Lookups of topics in `slow` wait for an event."""

    topics = create_topic = append = _offsets_at = _fill_buffers = _disconnect = None

    def __init__(self, **options):
        super().__init__(parse_connection("kafka://127.0.0.1:1", "t", options), BUDGET)
        self.counts = {"t": 4}
        self.slow = {}
        self.lookups = 0
        self.stuck = {}
        self.stored = defaultdict(list)

    async def describe(self, topic):
        self.lookups += 1
        count = self.counts.get(topic)
        if topic in self.slow:
            await self.slow[topic].wait()
        if isinstance(count, Exception) or not count:
            raise count or topic_not_found(topic, "here")
        return TopicMetadata(count, None)

    def submit(self, topic, partition, events, done, link=None):
        if partition in self.stuck:
            self.stuck[partition].append((topic, partition, events, done))
            return
        (stored := self.stored[topic, partition]).extend(events)
        asyncio.get_running_loop().call_soon(done, range(len(stored) - len(events), len(stored)), None)

    def release(self, partition):
        for submission in self.stuck.pop(partition):
            self.submit(*submission)

    def held(self, partition):
        return sum(CALL_BYTES + size_of(events) for _, _, events, _ in self.stuck[partition])


class Answers(list):
    def __call__(self, receipts, error):
        self.append((receipts, error))


@pytest.fixture
def log():
    return ManualLog()


@pytest.fixture
async def producer(log):
    producer = Producer(log, asyncio.get_running_loop())
    yield producer
    await producer.close()


async def settled():
    for _ in range(20):
        await asyncio.sleep(0)


async def flood(producer, partition, done=lambda *_: None, topic="t"):
    """Return a task that has buffered as much as it can."""

    async def run():
        for _ in range(200):
            await producer.buffer(topic, [KB], done, partition=partition)

    task = asyncio.create_task(run())
    await settled()
    assert not task.done()
    return task


async def test_stuck_partitions_hold_up_their_own_callers_and_leave_room_for_others(log, producer):
    log.stuck = {0: [], 1: [], 2: []}
    floods = [await flood(producer, partition) for partition in log.stuck]
    assert [log.held(partition) for partition in log.stuck] == [BUDGET // 2, BUDGET // 4, BUDGET // 8]

    for _ in range(200):
        await producer.buffer("t", [KB], Answers(), partition=3)
    assert (await producer.send("t", [KB], partition=3))[0].offset == 200

    for partition in range(3):
        log.release(partition)
    await asyncio.gather(*floods)
    await producer.flush()
    assert [len(log.stored["t", partition]) for partition in range(3)] == [200] * 3
    assert producer.unfinished_bytes == 0


async def test_a_stuck_partition_does_not_make_other_threads_wait_for_the_loop(log, producer):
    def buffer_on_a_thread(partition):
        arguments = "t", numbered(1), Answers()
        thread = threading.Thread(
            target=producer.buffer_blocking, args=arguments, kwargs={"partition": partition}, daemon=True
        )
        thread.start()
        return thread

    log.stuck = {0: []}
    flooding = await flood(producer, 0)
    (healthy := buffer_on_a_thread(1)).join(5)  # the log's loop stands still meanwhile
    assert not healthy.is_alive()

    await settled()
    before, stuck = producer.unfinished_bytes, buffer_on_a_thread(0)
    await until(lambda: producer.unfinished_bytes > before)
    await producer.send("t", numbered(1), partition=1)
    assert stuck.is_alive()
    log.release(0)
    await flooding
    await until(lambda: not stuck.is_alive())


async def test_a_thread_waits_for_the_loop_to_catch_up_but_not_for_a_lookup(log, producer):
    def buffer_more_than_the_inbox_takes():
        for _ in range(12):
            producer.buffer_blocking("t", [KB], Answers())

    log.slow["t"] = asyncio.Event()
    (thread := threading.Thread(target=buffer_more_than_the_inbox_takes, daemon=True)).start()
    thread.join(0.05)  # the log's loop stands still meanwhile
    assert producer.unfinished_bytes <= BUDGET // 16 + 1024
    await until(lambda: not thread.is_alive())
    assert producer.unfinished_bytes == 12 * 1024


async def test_a_send_that_waits_for_one_partition_does_not_hold_up_its_others(log, producer):
    log.stuck = {0: []}
    flooding = await flood(producer, 0)
    mixed = asyncio.create_task(producer.send("t", [KB] * 4))
    await settled()
    assert [(await producer.send("t", [KB], partition=n))[0].offset for n in (1, 2, 3)] == [1, 1, 1]
    assert not mixed.done()
    log.release(0)
    await asyncio.gather(flooding, mixed)


async def test_a_topic_that_cannot_be_looked_up_takes_only_a_part_of_the_budget(log, producer):
    log.slow["far"], answers = asyncio.Event(), Answers()
    flooding = await flood(producer, None, answers, "far")
    assert producer.unfinished_bytes <= BUDGET // 4 + 1024
    await producer.buffer("t", [KB], Answers())
    assert len(await producer.send("t", numbered(3))) == 3

    log.slow["far"].set()
    await flooding
    await producer.flush()
    assert [type(error) for _, error in answers] == [TopicNotFoundError] * 200


async def test_a_send_larger_than_the_budget_goes_through_and_is_not_overtaken(log, producer):
    log.stuck = {0: []}
    large, small = [EventData(bytes(3 * BUDGET))], numbered(2)
    sends = [
        asyncio.create_task(producer.send("t", events, partition=0))
        for events in (small[:1], large, small[1:])
    ]
    await settled()
    assert len(log.stuck[0]) == 1
    log.release(0)
    assert [receipts[0].offset for receipts in await asyncio.gather(*sends)] == [0, 1, 2]


@pytest.mark.parametrize("seed", range(10))
async def test_order_holds_through_lookups_and_a_full_buffer(log, producer, seed):
    rng, sent, calls = random.Random(seed), defaultdict(list), []
    log.slow["t"] = asyncio.Event()
    for _ in range(400):
        partition = rng.randrange(4)
        events = [EventData(bytes(rng.choice([1, 1000, 20_000]))) for _ in range(rng.randint(1, 3))]
        sent["t", partition] += events
        if rng.random() < 0.5:
            calls.append(asyncio.create_task(producer.send("t", events, partition=partition)))
        else:
            calls.append(asyncio.create_task(producer.buffer("t", events, Answers(), partition=partition)))
        match rng.randrange(12):
            case 0:
                log.slow["t"].clear()
                producer.forget("t")
            case 1 | 2:
                log.slow["t"].set()
            case 3:
                log.stuck.setdefault(partition, [])
            case 4 | 5 if partition in log.stuck:
                log.release(partition)
            case 6 | 7 | 8 | 9:
                await asyncio.sleep(0)
    log.slow["t"].set()
    for partition in list(log.stuck):
        log.release(partition)
    await asyncio.gather(*calls)
    await producer.flush()
    assert log.stored == sent


async def test_a_cancelled_call_gives_up_only_its_events_that_wait_for_room(log, producer):
    log.stuck, answers, events = {0: []}, Answers(), [EventData(bytes(2000)) for _ in range(4)]
    flooding = await flood(producer, 0)
    cancelled = asyncio.create_task(producer.buffer("t", events, answers))
    behind = asyncio.create_task(producer.send("t", numbered(1), partition=0))
    await settled()
    cancelled.cancel()
    await until(lambda: answers)

    ((receipts, error),) = answers
    assert isinstance(error, WithdrawnError)
    (failure,) = receipts.failures
    assert failure.partition_id == "0"
    log.release(0)
    await asyncio.gather(flooding, behind)
    stored = [event for each in log.stored.values() for event in each]
    assert [event for event in events if event not in stored] == [failure.event]


async def test_a_send_cancelled_during_the_lookup_stores_nothing_and_the_lookup_serves_others(log, producer):
    log.slow["t"] = asyncio.Event()
    first, second = (asyncio.create_task(producer.send("t", [each], partition=0)) for each in numbered(2))
    await settled()
    first.cancel()
    await settled()
    log.slow["t"].set()
    assert (await second)[0].offset == 0
    assert ([event.text() for event in log.stored["t", 0]], log.lookups) == (["1"], 1)


async def test_a_send_that_came_during_a_lookup_is_not_refused_on_its_answer(log, producer):
    log.slow["new"] = asyncio.Event()
    early = asyncio.create_task(producer.send("new", numbered(1)))
    await settled()
    log.counts["new"] = 1
    late = asyncio.create_task(producer.send("new", numbered(1)))
    await settled()
    log.slow["new"].set()
    with pytest.raises(TopicNotFoundError):
        await early
    assert (await late)[0].offset == 0


async def test_a_lookup_from_before_a_change_is_not_used_after_it(log, producer):
    log.slow["t"] = asyncio.Event()
    early = asyncio.create_task(producer.send("t", numbered(8)))
    await settled()
    log.counts["t"] = 8
    producer.forget("t")
    late = asyncio.create_task(producer.send("t", numbered(8)))
    await settled()
    log.slow["t"].set()
    assert [len({each.partition_id for each in await send}) for send in (early, late)] == [4, 8]


async def test_a_busy_producer_refreshes_the_count_without_waiting_for_it(log, producer, monkeypatch):
    now = 0
    monkeypatch.setattr("eventproc.core.worker.partition_counts.clock", lambda: now)
    await producer.send("t", numbered(1))
    now, log.counts["t"], log.slow["t"] = log.settings.metadata_max_age * 0.6, 8, asyncio.Event()
    assert len({each.partition_id for each in await producer.send("t", numbered(8))}) == 4
    log.slow["t"].set()
    await settled()
    assert len({each.partition_id for each in await producer.send("t", numbered(8))}) == 8
    assert log.lookups == 2


async def test_a_missing_partition_is_refused_without_delaying_others(log, producer):
    await producer.send("t", numbered(1))
    log.slow["t"] = asyncio.Event()
    missing = asyncio.create_task(producer.send("t", numbered(1), partition=4))
    await settled()
    await producer.send("t", numbered(1))
    log.slow["t"].set()
    with pytest.raises(ConfigurationError, match="no partition 4"):
        await missing


async def test_the_error_lists_the_events_after_the_stored_ones(log, producer):
    log.stuck, events = {0: []}, numbered(12)
    send = asyncio.create_task(producer.send("t", events))
    await settled()
    ((_, _, of_partition, done),) = log.stuck[0]
    done([7], LogError("refused. The events were not stored"))
    with pytest.raises(
        SendError, match=r"^refused. Of the 12 events in this call, 10 were stored and 2 were not stored$"
    ) as caught:
        await send
    assert [(each.event, each.partition_id) for each in caught.value.failures] == [
        (event, "0") for event in of_partition[1:]
    ]
    assert caught.value.count == 2


async def test_the_error_does_not_claim_one_partitions_outcome_for_another(log, producer):
    log.stuck = {0: [], 1: []}
    send = asyncio.create_task(producer.send("t", numbered(2 * 4)))
    await settled()
    for partition, outcome in enumerate(["were not stored", "may have been stored"]):
        log.stuck[partition][0][-1]([], LogError(f"The events {outcome}"))
    either = "(were not|may have been) stored"  # the round-robin starts at any partition
    with pytest.raises(SendError, match=f"4 were stored, 2 {either} and 2 failed with another error"):
        await send


async def test_flush_waits_for_earlier_sends_and_not_for_later_ones(log, producer):
    log.stuck, answers = {0: [], 1: []}, Answers()
    await producer.buffer("t", numbered(1), answers, partition=0)
    flush = asyncio.create_task(producer.flush())
    await settled()
    await producer.buffer("t", numbered(1), answers, partition=1)
    await producer.send("t", numbered(1), partition=2)
    assert not flush.done()
    log.release(0)
    await flush
    assert len(answers) == 1


async def test_closing_answers_all_that_waits_and_refuses_more(log, producer):
    log.stuck, log.slow["far"], answers = {0: []}, asyncio.Event(), Answers()
    await producer.buffer("far", numbered(1), answers)
    flooding = await flood(producer, 0, answers)
    await producer.close()
    assert ["closed" in str(error) for _, error in answers] == [True, True]
    with pytest.raises(ConfigurationError, match="closed"):
        await flooding


async def test_a_bug_in_the_log_fails_the_send(log, producer):
    log.counts["odd"] = KeyError("lookup")
    with pytest.raises(LogError, match="KeyError"):
        await producer.send("odd", numbered(1))
    log.submit = None
    with pytest.raises(LogError, match="TypeError"):
        await producer.send("t", numbered(1))


async def test_a_blocking_call_on_the_logs_loop_is_refused(producer):
    with pytest.raises(ConfigurationError, match="await the async method"):
        producer.send_blocking("t", numbered(1))


async def test_transactions_get_their_partitions_in_the_order_of_asking(log, producer):
    log.slow["t"], order = asyncio.Event(), []

    async def ask(number):
        await producer.place("t", numbered(1))
        order.append(number)

    asks = []
    for number in range(10):
        asks.append(asyncio.create_task(ask(number)))
        await asyncio.sleep(0)
        if number == 3:
            log.slow["t"].set()
    await asyncio.gather(*asks)
    assert order == list(range(10))
