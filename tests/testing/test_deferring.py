"""`then="defer"` under the harness's clock."""

import re
from contextlib import nullcontext
from datetime import timedelta

import pytest

from eventproc import ConfigurationError, EventData, EventPosition, FailurePolicy, PartitionProcessor
from eventproc.core.processor.retry_names import RetryTopic, retry_topics_among
from eventproc.core.worker.dead_letters import parse_dead_letter
from eventproc.core.worker.deferred import restored, retry_copy
from eventproc.logs.internal_topics import is_internal
from eventproc.model.endpoints import check_topic
from eventproc.model.events import Origin, make_event
from eventproc.testing import ProcessorHarness
from tests import FIXTURES


def defer(*delays, **options):
    return FailurePolicy(retries=0, then="defer", delays=delays, dead_letter_topic="dead", **options)


def handler(kind="async"):
    """An event's body says how many of its attempts fail."""

    class Base(PartitionProcessor):
        def initialize(self):
            self.contexts.append(self.context)

        def handle(self, events):
            self.calls.extend(events)
            if any(event.attempt <= int(event.body) for event in events):
                raise TimeoutError("not yet")
            self.done.extend((event.offset, event.attempt) for event in events)
            self.update_checkpoint(events[-1])

    class Async(Base):
        async def process_event(self, event):
            self.handle([event])

    class Plain(Base):
        def process_event(self, event):
            self.handle([event])

    class Batch(Base):
        async def process_events(self, events):
            self.handle(events)

    Base.calls, Base.done, Base.contexts = [], [], []
    return {"async": Async, "plain": Plain, "batch": Batch}[kind]


def failing(*times):
    return [EventData(str(each), key="k") for each in times]


@pytest.mark.parametrize("exactly_once", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("async", {}), ("plain", {}), ("batch", {}), ("async", {"key_concurrency": 4})],
)
async def test_an_event_comes_back_after_each_delay_and_is_then_dead_lettered(kind, options, exactly_once):
    made = handler(kind)
    options = {**options, "on_failure": defer(60, 600), "exactly_once": exactly_once}
    async with ProcessorHarness(made, **options) as harness:
        await harness.send(failing(0, 1, 2, 3, 0))
        await harness.advance(59.9)
        assert made.done == [(0, 1), (4, 1)] and harness.checkpoint() == 5
        await harness.advance(0.1)
        assert made.done[2:] == [(1, 2)]
        await harness.advance(599.9)
        assert len(made.done) == 3 and not harness.dead_letters
        await harness.advance(0.1)
        assert made.done[3:] == [(2, 3)]
    assert [(e.offset, e.attempt) for e in harness.deferred] == [(1, 2), (2, 2), (3, 2), (2, 3), (3, 3)]
    assert (harness.checkpoint("0-retry-60s"), harness.checkpoint("0-retry-600s")) == (3, 2)
    (letter,) = harness.dead_letters
    topic, partition, _, event = parse_dead_letter(letter)
    assert (topic, partition, event.body, event.raw_headers) == ("events", 0, b"3", ())
    assert letter.headers["eventproc.dead_letter.offset"] == b"3" and not harness.sent()


def test_the_handler_sees_the_original_event_and_a_producer_cannot_forge_an_attempt():
    made, forged = handler("plain"), (FIXTURES / "retry-header-1.json").read_bytes()
    headers = ("a", b"1"), ("eventproc.retry", forged), ("a", None)
    with ProcessorHarness(made, partitions=2, on_failure=defer(1, 1)) as harness:
        harness.send_blocking([EventData("0"), EventData("2", "k", headers, 1234)], 1)
        harness.advance_blocking(2)
    seen = [(e.topic, e.partition_id, e.offset, e.timestamp, e.key, e.raw_headers) for e in made.calls[1:]]
    assert seen == [("events", "1", 1, 1234, b"k", headers)] * 3
    assert [event.attempt for event in made.calls] == [1, 1, 2, 3]


async def test_middleware_sees_the_original_event():
    seen = []

    def note(context, event):
        seen.append((context.partition_id, event.topic, event.offset, event.attempt))
        return nullcontext()

    async with ProcessorHarness(handler(), on_failure=defer(1), middleware=[note]) as harness:
        await harness.send(failing(0, 1))
        await harness.advance(1)
    assert seen[1:] == [("0", "events", 1, 1), ("0-retry-1s", "events", 1, 2)]


async def test_a_short_delay_does_not_wait_behind_a_long_one():
    class Handler(handler()):
        async def process_event(self, event):
            if event.key == b"slow" and event.attempt == 1:
                raise KeyError
            self.handle([event])

    policies = [defer(timedelta(hours=1), on=KeyError), defer(5, on=TimeoutError)]
    async with ProcessorHarness(Handler, on_failure=policies) as harness:
        await harness.send([EventData("0", "slow"), EventData("1")])
        await harness.advance(5)
        assert Handler.done == [(1, 2)]
        await harness.advance(3595)
        assert Handler.done == [(1, 2), (0, 2)]


async def test_waiting_holds_no_events_and_is_neither_lag_nor_a_stall():
    made = handler()
    async with ProcessorHarness(made, on_failure=defer(3600)) as harness:
        await harness.send(failing(*[1] * 20))
        await harness.advance(1000)
        await harness.send(failing(1))
        await harness.advance(3000)
        status = harness.status("0-retry-3600s")
        assert (status.state, status.error, status.lag, status.waiting) == ("running", None, 0, 1)
        assert harness.status().deferred == 21 and len(made.done) == 20
        assert [len(task.reading.reader._chunks) for task in harness._current.tasks] == [0, 0]


async def test_a_retry_partition_has_an_id_of_its_own_and_no_instance_until_it_needs_one():
    class Handler(handler()):
        def initialize(self):
            super().initialize()
            return EventPosition.from_offset(2)  # as from a table of the user's own

    async with ProcessorHarness(Handler, topic=re.compile(".*"), on_failure=defer(1, 2)) as harness:
        await harness.close()
        await harness.send(failing(0, 0, 1), topic="orders")
        assert len(Handler.contexts) == 1
        await harness.advance(10)
    assert [(c.topic, c.partition_id) for c in Handler.contexts] == [
        ("orders", "0"),
        ("orders", "0-retry-1s"),
    ]
    assert Handler.done == [(2, 2)]


@pytest.mark.parametrize("exactly_once", [False, True])
async def test_a_crash_neither_repeats_a_deferred_event_nor_restarts_its_delay(exactly_once):
    made = handler()
    options = {"on_failure": defer(60), "checkpoint_interval": 1000, "exactly_once": exactly_once}
    async with ProcessorHarness(made, **options) as harness:
        await harness.send(failing(*[1] * 150, 0))
        await harness.advance(30)
        await harness.crash()
        await harness.advance(30)
    assert sorted(set(made.done)) == [*((n, 2) for n in range(150)), (150, 1)]
    assert len(harness.deferred) == 150 == sum(attempt == 2 for _, attempt in made.done)
    assert harness.checkpoint() == 151


@pytest.mark.parametrize("exactly_once", [False, True])
async def test_the_checkpoint_waits_for_the_retry_copy(exactly_once):
    made, retry = handler(), RetryTopic("events", "test", 1000).name
    async with ProcessorHarness(made, on_failure=defer(1), exactly_once=exactly_once) as harness:
        harness.fail_sends(retry)
        await harness.send(failing(0, 1, 0))
        await harness.advance(100)
        assert harness.checkpoint() <= 1 and harness.status().error and not harness.deferred
        harness.fail_sends(retry, times=0)
        await harness.advance(100)
    assert (1, 2) in made.done and harness.checkpoint() == 3 and len(harness.deferred) == 1


async def test_checkpoint_in_and_send_work_for_a_returned_event():
    class Handler(PartitionProcessor):
        async def process_event(self, event):
            if event.attempt <= int(event.body):
                raise TimeoutError
            await self.send(EventData(f"{event.offset}@{event.attempt}"), topic="out")
            await self.checkpoint_in(None, event)

    async with ProcessorHarness(Handler, on_failure=defer(60, 60), checkpoint_interval=1000) as harness:
        await harness.send(failing(0, 0, 1, 2, 0, 1))
        for _ in range(4):
            await harness.advance(50)
            await harness.crash()
    assert [event.text() for event in harness.sent()] == ["0@1", "1@1", "4@1", "2@2", "5@2", "3@3"]
    assert {type(error) for error in harness.errors} == {TimeoutError}


async def test_an_error_that_no_policy_matches_parks_only_the_retry_partition():
    class Handler(handler()):
        async def process_event(self, event):
            if event.attempt > 1:
                raise OSError("the database is down")
            self.handle([event])

    async with ProcessorHarness(Handler, on_failure=defer(1, on=TimeoutError)) as harness:
        await harness.send(failing(1))
        await harness.advance(100)
        assert (harness.status().state, harness.status("0-retry-1s").state) == ("running", "parked")
    assert not harness.dead_letters and harness.checkpoint("0-retry-1s") == 0


def copy_at(now, delay):
    event = make_event(b"0", None, 41, 1_700_000_000_000, (), Origin("orders", "2"))
    return retry_copy(event, event, 0, now, delay)


async def test_a_writer_whose_clock_is_ahead_adds_no_more_than_the_delay():
    made = handler()
    async with ProcessorHarness(made, on_failure=defer(60)) as harness:
        log = harness._log
        copies = [copy_at(log.now_ms() + 86_400_000 + n * 50_000, 60_000) for n in range(3)]
        log.store(RetryTopic("events", "test", 60_000).name, 0, copies)
        await harness.advance(59)
        assert not made.done
        await harness.advance(1)
        assert made.done == [(41, 2)] * 3


@pytest.mark.parametrize(
    ("header", "message"), [(b'{"format":2}', "upgrade eventproc"), (b"{", "is no deferred event")]
)
async def test_a_record_that_cannot_be_read_parks_after_those_before_it(header, message):
    made = handler()
    async with ProcessorHarness(made, on_failure=defer(60)) as harness:
        records = [copy_at(0, 1), EventData("0", headers={"eventproc.retry": header}), copy_at(0, 1)]
        harness._log.store(RetryTopic("events", "test", 60_000).name, 0, records)
        await harness.advance(100)
        status = harness.status("0-retry-60s")
        assert (status.state, status.position, len(made.done)) == ("parked", 1, 1)
        assert message in str(status.error)


def test_format_1_of_the_header_and_of_the_topic_name():
    header = (FIXTURES / "retry-header-1.json").read_bytes().strip()
    assert copy_at(1_700_000_005_000, 60_000).raw_headers == (("eventproc.retry", header),)
    event = restored(make_event(b"", None, 0, 0, [("eventproc.retry", header)], Origin("retry", "2")))
    assert (event.topic, event.partition_id, event.offset, event.attempt) == ("orders", "2", 41, 2)
    assert (
        RetryTopic("orders", "billing", 60_000).name == "eventproc-retry-orders-billing-0cc6244f985f409b-60s"
    )


def test_every_group_and_topic_has_valid_names_of_its_own():
    groups = "a b", "a/b", "a_b", "é" * 200, "é" * 199, "b-c", "c"
    every = [
        RetryTopic(t, g, d) for t in ("a", "a-b", "t" * 249, "t" * 248) for g in groups for d in (1, 1000)
    ]
    names = [check_topic(each.name) for each in every]
    assert len(set(names)) == len(every) and all(map(is_internal, names))
    assert retry_topics_among(names, ["a"], "b-c") == [("a", "b-c", 1), ("a", "b-c", 1000)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"delays": ()}, "both then='defer' and delays"),
        ({"then": "dead_letter"}, "both then='defer' and delays"),
        ({"dead_letter_topic": None}, "needs a dead_letter_topic"),
        ({"delays": 60}, "a tuple of seconds"),
        ({"delays": "60"}, "a tuple of seconds"),
        ({"delays": [60, 0]}, "must be above 0"),
        ({"delays": [1e12]}, "at most 365 days"),
    ],
)
def test_a_wrong_policy_is_refused(options, message):
    with pytest.raises(ConfigurationError, match=message):
        FailurePolicy(**{"then": "defer", "delays": [60], "dead_letter_topic": "dead", **options})
