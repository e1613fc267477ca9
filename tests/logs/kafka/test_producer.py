"""How submissions are batched, pipelined and compressed, and that one's failure is not another's."""

import asyncio
import random
import threading

import pytest
from aiokafka.admin import NewTopic

from eventproc import ConfigurationError, EventData, TopicNotFoundError
from eventproc.logs.kafka.encoding import Batch
from eventproc.model.errors import RefusedError
from tests.logs.kafka.test_kafka import stock_records
from tests.support.helpers import numbered, until
from tests.support.proxy import PRODUCE, batches_in, offering, with_produce_code
from tests.support.writing import bodies, opened, started, submit

DEFAULT_LOG = "kafka"


@pytest.fixture
async def log(proxy, topic):
    """Its connections are open, and the broker knows its producer. Each partition has one event."""
    async with opened(proxy.url, backoff=0.001) as log:
        await log.create_topic(topic, 2)
        await log.append(topic, {0: numbered(1), 1: numbered(1)})
        proxy.requests.clear()
        yield log


def produced(proxy):
    """The batches of each Produce request."""
    return [batches_in(frame) for api, frame in proxy.requests if api == PRODUCE]


def hold_replies(proxy):
    """Until the returned event is set."""
    released = asyncio.Event()

    async def held(api, reply):
        if api == PRODUCE:
            await released.wait()
        return reply

    proxy.on_reply = held
    return released


async def one_in_each_request(proxy, log, topic, partitions, start=1):
    outcomes, before = [], len(produced(proxy))
    for n, partition in enumerate(partitions):
        outcomes.append(submit(log, topic, partition, numbered(1, start + n)))
        await until(lambda: len(produced(proxy)) >= before + len(outcomes))  # a resend may follow at once
    return outcomes


async def create_with(admin, log, topic, settings, partitions=1):
    await admin.create_topics([NewTopic(topic, partitions, 1, topic_configs=settings)])
    while topic not in await log.topics():
        await asyncio.sleep(0.01)


async def test_submissions_that_meet_share_one_request_and_nothing_else_is_asked(proxy, log, topic):
    outcomes = [submit(log, topic, n % 2, numbered(2)) for n in range(50)]
    assert await asyncio.gather(*outcomes) == [([n // 2 * 2 + 1, n // 2 * 2 + 2], None) for n in range(50)]
    assert len(proxy.requests) == 1 and [batch.count for batch in produced(proxy)[0]] == [50, 50]


async def test_a_crowd_of_submissions_is_spread_over_requests(proxy, log, topic):
    await asyncio.gather(*(submit(log, topic, n % 2, numbered(1)) for n in range(200)))
    assert [[batch.count for batch in request] for request in produced(proxy)] == [[100], [100]]


@pytest.mark.parametrize("partitions", [[0] * 5, [0, 1, 0, 1, 0]])
async def test_five_requests_are_in_flight_and_the_rest_wait_in_one_batch(proxy, log, topic, partitions):
    released = hold_replies(proxy)
    outcomes = await one_in_each_request(proxy, log, topic, partitions)
    for n in range(3):
        outcomes.append(submit(log, topic, 0, numbered(1, 6 + n)))
        await log.describe(topic)  # time in which it would have been sent
    released.set()
    assert not any(error for _, error in await asyncio.gather(*outcomes))
    assert [batch.count for (batch,) in produced(proxy)] == [1] * 5 + [3]


@pytest.mark.skipif(not hasattr(asyncio, "eager_task_factory"), reason="needs Python 3.12")
async def test_requests_leave_in_order_on_a_loop_that_starts_tasks_eagerly(proxy, log, topic):
    (loop := asyncio.get_running_loop()).set_task_factory(asyncio.eager_task_factory)
    try:
        assert await submit(log, topic, 0, [EventData(bytes(200_000))] * 3) == ([1, 2, 3], None)
    finally:
        loop.set_task_factory(None)
    assert [batch.sequence for (batch,) in produced(proxy)] == [1, 2, 3]


async def test_a_batch_lingers_until_it_is_hurried_full_or_due(proxy, log, topic):
    async with opened(proxy.url, linger=3600) as patient:
        outcomes = []
        for _ in range(3):
            outcomes.append(submit(patient, topic, 0, numbered(1)))
            await patient.describe(topic)
        assert not produced(proxy)
        patient.hurry()
        assert await asyncio.gather(*outcomes) == [([1], None), ([2], None), ([3], None)]
        assert len(produced(proxy)) == 1
        assert await submit(patient, topic, 0, [EventData(bytes(300_000))]) == ([4], None)
    async with opened(proxy.url, linger=0.01) as brief:
        assert await submit(brief, topic, 0, numbered(1)) == ([5], None)


async def test_closing_fails_what_is_left_and_says_what_may_be_stored(proxy, log, topic):
    hold_replies(proxy)
    (sent,) = await one_in_each_request(proxy, log, topic, [0])
    unsent = submit(log, topic, 0, numbered(1))
    await log.close()
    assert "closed" in str(sent.result()[1]) and "may have been stored" in str(sent.result()[1])
    assert "were not stored" in str(unsent.result()[1])
    assert "were not stored" in str((await submit(log, topic, 0, numbered(1)))[1])
    assert not [task for task in asyncio.all_tasks() if task.get_name() == "eventproc-produce"]


async def test_a_callback_that_raises_costs_no_other_its_outcome(log, topic):
    reported = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: reported.append(context["exception"]))
    log.submit(topic, 0, numbered(1), lambda offsets, error: 1 / 0)
    assert await submit(log, topic, 0, numbered(1)) == ([2], None)
    assert [type(each) for each in reported] == [ZeroDivisionError]


@pytest.mark.parametrize(("number", "codec"), list(enumerate(["gzip", "snappy", "lz4", "zstd"], 1)))
async def test_a_stock_consumer_reads_each_compression(broker, proxy, log, topic, number, codec, monkeypatch):
    compress, threads = Batch.compress, {}

    def watched(batch):
        threads[len(batch.plain) > 100_000] = threading.current_thread()
        compress(batch)

    monkeypatch.setattr(Batch, "compress", watched)
    events = [EventData(f"event {n} " * 20, str(n), {"h": str(n)}, 1000 + n) for n in range(2000)]
    async with opened(proxy.url, compression=codec) as compressing:
        await (writer := await started(compressing, topic)).write({topic: {0: events[:10]}}, {})
        await writer.start()
        await compressing.append(topic, {0: events[10:]})
    records, _ = await stock_records(broker, topic, 1)
    assert [record[1:] for record in records] == [(e.timestamp, e.key, e.body, e.raw_headers) for e in events]
    assert {batch.codec for (batch,) in produced(proxy)} == {number}
    assert threads[True] is not threading.current_thread()


@pytest.mark.parametrize(
    "on_reply",
    [offering({PRODUCE: 6}), lambda api, reply: with_produce_code(reply, 76) if api == PRODUCE else reply],
    ids=["too old", "refuses"],
)
async def test_a_broker_without_the_codec_is_a_configuration_error(proxy, log, topic, on_reply):
    proxy.on_reply = on_reply
    async with opened(proxy.url, compression="zstd") as compressing:
        with pytest.raises(ConfigurationError, match=r"does not take zstd.*choose another compression"):
            await compressing.append(topic, {0: [EventData(bytes(1000))]})


BAD_EVENTS = {
    "give every event a key": EventData("no key"),
    "too far from the broker's clock": EventData("early", "k", timestamp=1 << 45),
    "max.message.bytes": EventData(random.Random(0).randbytes(30_000), "k"),
}
STRICT = {
    "cleanup.policy": "compact",
    "max.message.bytes": "20000",
    "message.timestamp.after.max.ms": "60000",
}


@pytest.mark.parametrize("compression", [None, "lz4"])
async def test_only_the_submissions_with_a_refused_event_fail(url, admin, topic, compression):
    bad = dict(zip([0, 17, 18, 60, 99], [*BAD_EVENTS, *BAD_EVENTS], strict=False))
    good = {n: EventData(f"{n} " * 100, str(n)) for n in range(100) if n not in bad}
    async with opened(url, compression=compression) as log:
        await create_with(admin, log, topic, STRICT)
        outcomes = [submit(log, topic, 0, [good.get(n) or BAD_EVENTS[bad[n]]]) for n in range(100)]
        for offset, n in enumerate(good):
            assert await outcomes[n] == ([offset], None)
        for n, cause in bad.items():
            offsets, error = await outcomes[n]
            assert not offsets and isinstance(error, RefusedError)
            assert cause in str(error) and "were not stored" in str(error)
        assert await bodies(log, topic) == [event.body for event in good.values()]


async def test_a_partly_stored_submission_has_an_error_that_says_one_thing(url, admin, topic):
    events = [EventData("fine", "a"), BAD_EVENTS["max.message.bytes"], EventData("behind", "b")]
    async with opened(url) as log:
        await create_with(admin, log, topic, STRICT)
        offsets, error = await submit(log, topic, 0, events)
        assert offsets == [0] and str(error).endswith(". The events were not stored")
        with pytest.raises(RefusedError, match=r"this call, 1 was stored and 2 were not stored$") as caught:
            await log.append(topic, {0: events})
        assert str(caught.value).count("not stored") == 1


@pytest.mark.parametrize("cause", BAD_EVENTS)
async def test_a_transaction_names_the_event_that_was_refused(url, admin, topic, cause):
    events = [EventData("fine", str(n)) for n in range(50)]
    events.insert(37, BAD_EVENTS[cause])
    async with opened(url) as log:
        await create_with(admin, log, topic, STRICT)
        with pytest.raises(RefusedError, match=cause) as caught:
            await (writer := await started(log, topic)).write({topic: {0: events}}, {})
        assert caught.value.event is events[37] and caught.value.topic == topic
        await writer.start()
        assert await bodies(log, topic) == []


async def test_a_deleted_topic_or_a_missing_partition_fails_only_its_own(log, topic):
    await log.create_topic(gone := f"{topic}-gone", 1)
    await log.append(gone, {0: numbered(1)})
    await log.delete_topic(gone)
    outcomes = [submit(log, *place, numbered(1)) for place in [(gone, 0), (topic, 2), (topic, 0)]]
    (_, deleted), (_, missing), fine = await asyncio.gather(*outcomes)
    assert (
        isinstance(deleted, TopicNotFoundError) and "no partition 2" in str(missing) and fine == ([1], None)
    )
    await log.create_topic(gone, 1)
    assert await submit(log, gone, 0, numbered(1)) == ([0], None)


async def test_a_cancelled_writer_sends_no_more(proxy, log, topic):
    await (writer := log.writer()).start()
    released = hold_replies(proxy)
    writing = asyncio.create_task(writer.write({topic: {0: [EventData(bytes(200_000))] * 3}}, {}))
    await until(lambda: produced(proxy))
    writing.cancel()
    await asyncio.wait([writing])
    assert not [task for task in asyncio.all_tasks() if task.get_name() == "eventproc-produce"]
    released.set()
    await writer.start()
    await writer.write({topic: {0: numbered(1)}}, {})
    assert len(produced(proxy)) == 2
