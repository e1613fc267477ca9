"""The failure policy: retries, parking, dead letters, skipping and time-outs."""

import asyncio
import functools
import time
from collections import Counter

import pytest
from structlog.testing import capture_logs

from eventproc import (
    ConfigurationError,
    EventData,
    EventHubClient,
    EventProcessor,
    EventProcessorBuilder,
    FailurePolicy,
    LogError,
    PartitionProcessor,
    RetryOptions,
    StallError,
    TopicNotFoundError,
)
from eventproc.core.worker import failure_policy
from eventproc.testing import ProcessorHarness
from tests.conftest import on_logs
from tests.support.helpers import (
    QUICK,
    checkpoint,
    fill,
    numbered,
    recorder,
    run_to_end,
    stored_record,
    until,
)
from tests.support.proxy import PRODUCE
from tests.support.reading import read_all


@pytest.fixture
async def dead(url, topic):
    async with EventHubClient(url, f"{topic}-dead") as client:
        await client.create_topic()
        yield client


@pytest.fixture
def to_dead(topic):
    return functools.partial(FailurePolicy, backoff=0, then="dead_letter", dead_letter_topic=f"{topic}-dead")


async def dead_offsets(dead):
    return [int(letter.headers["eventproc.dead_letter.offset"]) for letter in await read_all(dead, 0)]


def failing(fails, **options):
    """`fails(offset, attempt)` gives the error to raise, if any."""

    class Handler(recorder(**options)):
        async def process_event(self, event):
            self.calls[event.offset] += 1
            if error := fails(event.offset, self.calls[event.offset]):
                raise error
            await super().process_event(event)

    Handler.calls = Counter()
    return Handler


def processor(client, handler, policy, **options):
    return EventProcessor(client, "g", handler, **QUICK | {"on_failure": policy} | options)


async def test_by_default_a_partition_is_retried_then_parked_and_tried_slowly():
    handler = failing(lambda offset, attempt: offset == 1 and attempt <= 5 and ValueError())
    async with ProcessorHarness(handler) as harness:
        await harness.send(numbered(3))
        for failures, pause in enumerate([1, 2, 4, 30, 30], 1):
            await harness.advance(pause - 0.5)
            assert len(harness.errors) == failures and harness.checkpoint() <= 1
            assert harness.status().state == ("retrying" if failures <= 3 else "parked")
            await harness.advance(0.5)
        assert harness.status().state == "running"
    assert harness.checkpoint() == 3 and len(handler.starts) == 3  # a fresh one for each slow try


async def test_a_parked_partition_is_unhealthy_and_its_record_says_why(client, topic, manager, monkeypatch):
    monkeypatch.setattr(failure_policy, "MAX_PAUSE", 0.01)
    await fill(client, 3)
    faults = [ValueError("no such customer")]
    handler = failing(lambda offset, _: offset == 1 and faults and faults[0])
    async with processor(client, handler, FailurePolicy(retries=0, backoff=0)).running(manager) as worker:
        await until(lambda: stored_record(manager, topic)["parked"] == "ValueError: no such customer")
        status = worker.status()
        assert (status.partitions["0"].state, status.healthy, status.alive) == ("parked", False, True)
        faults.clear()
        await until(lambda: checkpoint(manager, topic) == 3 and worker.status().healthy)
        assert stored_record(manager, topic)["parked"] is None


@on_logs()
async def test_a_dead_letter_keeps_the_event_and_adds_format_1s_headers(
    client, dead, topic, manager, to_dead, caplog
):
    caplog.set_level("CRITICAL", "eventproc")  # xdist cannot pass on a log with half a surrogate pair
    await client.create_topic()
    await client.send([EventData("a"), EventData(None, "k", [("h", "1"), ("h", None)], timestamp=5)])
    handler = failing(lambda offset, _: offset == 1 and ValueError("\ud800" + "x" * 5000))
    await run_to_end(client, handler, manager, on_failure=to_dead(retries=2))
    (letter,) = await read_all(dead, 0)
    added = {"format": "1", "topic": topic, "partition": "0", "offset": "1", "timestamp": "5", "group": "g"}
    added["error"] = "ValueError: ?" + "x" * 987
    assert letter.raw_headers == (
        ("h", b"1"),
        ("h", None),
        *((f"eventproc.dead_letter.{name}", value.encode()) for name, value in added.items()),
    )
    assert (letter.body, letter.key) == (None, b"k") and letter.timestamp > 5
    assert handler.calls[1] == 3 and checkpoint(manager, topic) == 2


@on_logs("kafka")
async def test_the_checkpoint_waits_for_the_dead_letter(proxy, client, dead, topic, manager, errors, to_dead):
    await fill(client, 3)
    proxy.on_reply = lambda api, reply: None if api == PRODUCE else reply
    handler = failing(lambda offset, _: offset == 1 and ValueError())
    worker = processor(proxy.url, handler, to_dead(retries=0), topic=topic, retry=RetryOptions(max_retries=1))
    async with worker.running(manager, errors):
        await until(lambda: any("dead letter of offset 1" in str(error) for error in errors.of(LogError)))
        assert not worker.status().healthy
    assert checkpoint(manager, topic) == 1 and handler.offsets() == [0]
    proxy.on_reply = lambda api, reply: reply
    async with worker.running(manager):
        await until(lambda: checkpoint(manager, topic) == 3)
    assert set(await dead_offsets(dead)) == {1}


async def test_an_outage_parks_and_uses_up_no_retries(client, dead, manager, to_dead, monkeypatch):
    monkeypatch.setattr(failure_policy, "MAX_PAUSE", 0.01)
    await fill(client, 2)
    outage, later = [True], iter([ValueError(), None, ValueError(), ValueError()])
    handler = failing(lambda *_: ConnectionError() if outage else next(later))
    async with processor(client, handler, to_dead(retries=1, on=(ValueError,))).running(manager) as worker:
        await until(lambda: handler.calls[0] > 5)
        assert worker.status().partitions["0"].state == "parked" and await dead_offsets(dead) == []
        outage.clear()
        await until(lambda: worker.status().partitions["0"].checkpoint == 2)
    assert handler.offsets() == [0] and await dead_offsets(dead) == [1]


async def test_a_time_out_spent_waiting_for_the_store_is_not_the_events_fault(client, manager, monkeypatch):
    monkeypatch.setattr(failure_policy, "MAX_PAUSE", 0.01)
    await fill(client, 0)

    class Handler(recorder()):
        async def process_event(self, event):
            await super().process_event(event)
            await self.flush_checkpoint()

    async with processor(client, Handler, FailurePolicy(0, 0, "skip", timeout=0.1)).running(manager):
        manager.down = True
        await client.send([EventData("a"), EventData("b")])
        await until(lambda: len(Handler.seen) >= 3)
        assert set(Handler.offsets()) == {0}
        manager.down = False


@pytest.mark.parametrize("grouped", [False, True])
async def test_a_missing_manager_is_not_the_events_fault(client, grouped):
    await fill(client, 2)

    class InTaskGroup(recorder()):
        async def process_event(self, event):
            async with asyncio.TaskGroup() as group:
                group.create_task(super().process_event(event))

    handler = InTaskGroup if grouped else recorder()
    async with processor(client, handler, FailurePolicy(0, then="skip")).running() as worker:
        await until(lambda: worker.status().partitions["0"].state == "parked")
    assert handler.offsets() == [0]


@pytest.mark.parametrize("then", ["skip", "dead_letter"])
@pytest.mark.parametrize(("written_out", "expected"), [(0, 0), (1, 1), (2, 4)])
async def test_giving_up_never_passes_buffered_events(
    client, dead, topic, manager, to_dead, then, written_out, expected
):
    await fill(client, 4)

    class Buffering(PartitionProcessor):
        async def initialize(self):
            self.buffer = []

        async def process_event(self, event):
            if event.offset >= 2:
                self.update_checkpoint(event)  # taken back
                raise ValueError
            self.buffer.append(event)

        async def close(self, reason):
            for event in self.buffer[:written_out]:
                self.update_checkpoint(event)

    policy = to_dead() if then == "dead_letter" else FailurePolicy(backoff=0, then="skip")
    await run_to_end(client, Buffering, manager, on_failure=policy)
    assert checkpoint(manager, topic) == expected
    assert await dead_offsets(dead) == ([2, 3] if then == "dead_letter" else [])


@pytest.mark.parametrize(
    "bad", [{0}, {99}, {7, 8, 50}, set(range(100))], ids=["first", "last", "some", "all"]
)
async def test_of_a_batch_only_the_events_at_fault_are_dead_lettered(
    client, dead, topic, manager, to_dead, bad
):
    await fill(client, 100)
    handled, alone = [], Counter()

    class Handler(PartitionProcessor):
        def process_events(self, events):
            offsets = [event.offset for event in events]
            self.update_checkpoint(events.pop())
            alone[offsets[0]] += len(offsets) == 1
            if bad.intersection(offsets) or (len(offsets) == 1 and alone[offsets[0]] == 1):
                raise ValueError
            handled.extend(offsets)

    with capture_logs():  # hundreds of tracebacks are slow to render
        await run_to_end(client, Handler, manager, on_failure=to_dead(retries=1))
    assert await dead_offsets(dead) == sorted(bad) and handled == sorted(set(range(100)) - bad)
    assert checkpoint(manager, topic) == 100


async def test_a_worker_that_is_stopping_gives_nothing_up(client, dead, topic, manager, to_dead):
    await fill(client, 1)

    class Handler(PartitionProcessor):
        async def process_event(self, event):
            await worker.stop()
            raise ConnectionError("the service's pool is closing too")

    worker = processor(client, Handler, to_dead(retries=0))
    await worker.start(manager)
    await worker.wait()
    assert checkpoint(manager, topic) == 0 and await dead_offsets(dead) == []


@pytest.mark.parametrize("kind", ["async", "swallowing", "plain", "decorated"])
async def test_a_call_that_times_out_fails_and_is_never_overlapped(client, topic, manager, errors, kind):
    await fill(client, 2)
    steps = []

    async def wait(self, event):
        steps.append(event.offset)
        self.update_checkpoint(event)
        try:
            if len(steps) == 1:
                await asyncio.Event().wait()
        except asyncio.CancelledError:
            if kind != "swallowing":
                raise
        finally:
            steps.append("end")

    def block(self, event):
        steps.append(event.offset)
        self.update_checkpoint(event)
        time.sleep(0.7 * (len(steps) == 1))
        steps.append("end")

    hook = {"plain": block, "decorated": lambda self, event: wait(self, event)}.get(kind, wait)
    handler = type("Handler", (PartitionProcessor,), {"process_event": hook})
    await run_to_end(client, handler, manager, errors, on_failure=FailurePolicy(backoff=0, timeout=0.5))
    ((error, _),) = errors
    assert isinstance(error, StallError) and isinstance(error, TimeoutError) and "0.5 s" in str(error)
    assert steps == [0, "end", 0, "end", 1, "end"] and checkpoint(manager, topic) == 2


async def test_a_wrong_dead_letter_topic_is_refused(client, topic, manager, to_dead):
    await client.create_topic()
    with pytest.raises(TopicNotFoundError, match=f"{topic}-dead"):
        await processor(client, recorder(), to_dead()).start(manager)
    builder = EventProcessorBuilder().connection_string("a:1", f"{topic}-dead").consumer_group("g")
    with pytest.raises(ConfigurationError, match="the topic being read"):
        builder.partition_processor_factory(recorder()).on_failure(to_dead()).build()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"retries": -1}, "retries"),
        ({"backoff": "1s"}, "backoff"),
        ({"timeout": 0}, "timeout"),
        ({"then": "dead-letter"}, "'dead_letter', 'skip' or 'defer'"),
        ({"then": "dead_letter"}, "both"),
        ({"dead_letter_topic": "t"}, "both"),
        ({"then": "dead_letter", "dead_letter_topic": "a b"}, "topic name"),
        ({"on": [ValueError]}, "tuple of exception classes"),
        ({"on": (KeyboardInterrupt,)}, "tuple of exception classes"),
    ],
)
def test_a_bad_policy_is_refused_with_the_fix(arguments, words):
    with pytest.raises(ConfigurationError, match=words):
        FailurePolicy(**arguments)


@on_logs("local", "kafka")
async def test_a_parked_partition_holds_up_no_other_and_stays_in_its_budget(client, topic, manager):
    budget, held = 256 << 10, []

    class Handler(PartitionProcessor):
        async def process_event(self, event):
            if self.partition_id == "0":
                raise ValueError
            held.append(sum(reader.held for reader in worker._run.context.log.buffers.readers))
            self.update_checkpoint(event)

    await client.create_topic(partitions=2)
    for _ in range(40):
        await client.send([EventData(bytes(1000))] * 100)
    worker = processor(client, Handler, FailurePolicy(retries=0), max_buffered_bytes=budget)
    async with worker.running(manager):
        await until(lambda: checkpoint(manager, topic, 1) == 2000)
        await until(lambda: worker.status().partitions["0"].lag == 2000)
        assert worker.status().partitions["0"].state == "parked"
    assert 0 < max(held) <= budget + 60_000  # one batch may go over
