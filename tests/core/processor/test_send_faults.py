"""Sends from running processors, with a log that is slow, fails, or leaves an outcome unknown."""

import asyncio
import json
import random
import threading
from collections import Counter, defaultdict, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from checkpoint_stores import InMemoryPartitionManager
from eventproc import (
    CheckpointError,
    CloseReason,
    ConfigurationError,
    EventData,
    EventPosition,
    EventProcessor,
    EventProcessorBuilder,
    FailurePolicy,
    FencedError,
    LogError,
    OwnershipLostError,
    PartitionProcessor,
    RetryOptions,
    StallError,
)
from eventproc.coordination.records import Checkpoint, Keys
from eventproc.coordination.resetting import reset_checkpoints
from eventproc.core.processor import at_least_once
from eventproc.logs.base import Log
from eventproc.logs.embedded.log import EmbeddedLog
from eventproc.logs.writer import LogWriter
from eventproc.model.errors import RefusedError
from tests.conftest import on_logs
from tests.support.helpers import QUICK, checkpoint, fill, heartbeats, numbered, run_to_end, until
from tests.support.proxy import PRODUCE
from tests.support.writing import opened, stored

END_TXN = 26
both_modes = pytest.mark.parametrize("exactly_once", [False, True], ids=["at-least-once", "exactly-once"])


class Output:
    """The topic that the handlers write to."""

    def __init__(self, log, name):
        self.log, self.name = log, name

    async def numbers(self):
        return [int(event.body) for event in await stored(self.log, self.name)]

    async def reaches(self, count):
        async with asyncio.timeout(30):
            while len(found := await self.numbers()) < count:
                await asyncio.sleep(0.01)
        return found


@pytest.fixture
async def out(url, topic):
    async with opened(url) as log:
        await log.create_topic(f"{topic}-out", 1)
        yield Output(log, f"{topic}-out")


def copier(out, before=None):
    class Copier(PartitionProcessor):
        async def process_event(self, event):
            self.seen.append(event.offset)
            if before:
                await before(event)
            await self.send(EventData(event.body), topic=out.name)
            self.update_checkpoint(event)

        async def close(self, reason):
            self.closes.append(reason)

    Copier.seen, Copier.closes = [], []
    return Copier


class Link:
    """Stands between the producer and the embedded log. What is submitted waits until it is let through."""

    def __init__(self, monkeypatch):
        self.queues = defaultdict(deque)
        self.open = False
        self._submit = EmbeddedLog.submit
        monkeypatch.setattr(EmbeddedLog, "submit", lambda *given: self._queue(*given))
        monkeypatch.setattr(EmbeddedLog, "submit_together", Log.submit_together)

    def _queue(self, log, topic, partition, events, done, link=None):
        self.queues[topic].append((log, topic, partition, events, done, link))
        if self.open:
            self.release()

    def release(self, topic=None, count=None, seen=lambda events: None):
        for queue in [self.queues[topic]] if topic else self.queues.values():
            for _ in range(len(queue) if count is None else min(count, len(queue))):
                *given, done, link = queue.popleft()
                self._submit(*given, lambda *answer, e=given[-1], done=done: (seen(e), done(*answer)), link)

    async def catch_up(self, event):
        """For a handler to call first, so that its sends are not combined."""
        await until(lambda: self.open or sum(map(len, self.queues.values())) >= event.offset, pause=0)

    def fail(self, topic, error):
        *_, done, link = self.queues[topic].popleft()
        link.fail()
        done((), error)


async def test_a_stop_at_job_does_not_finish_before_its_sends(client, out, manager, topic, monkeypatch):
    await fill(client, 5)
    link = Link(monkeypatch)
    kind = copier(out, link.catch_up)
    job = asyncio.create_task(run_to_end(client, kind, manager))
    await until(lambda: len(link.queues[out.name]) == 5)
    link.release(out.name, 2)
    await until(lambda: checkpoint(manager, topic) == 2)
    await heartbeats(manager, 3)
    assert not job.done() and checkpoint(manager, topic) == 2
    link.open = True
    link.fail(out.name, LogError("no answer"))
    link.release()
    await job
    assert (await out.numbers(), checkpoint(manager, topic)) == ([0, 1, 2, 3, 4], 5)


async def test_a_stop_that_runs_out_of_time_leaves_the_checkpoint_behind_the_send(
    client, out, manager, topic, errors, monkeypatch
):
    await fill(client, 3)
    link = Link(monkeypatch)
    kind = copier(out, link.catch_up)
    processor = EventProcessor(client, "g", kind, **QUICK)
    await processor.start(manager, errors)
    await until(lambda: len(link.queues[out.name]) == 3)
    link.release(out.name, 1)
    await out.reaches(1)
    await processor.stop(timeout=0.5)
    assert checkpoint(manager, topic) == 1 and errors.of(StallError)


async def test_combined_sends_that_are_refused_during_a_stop_are_reported(
    client, out, manager, topic, errors, monkeypatch
):
    await fill(client, 3)
    link, kind = Link(monkeypatch), copier(out)
    processor = EventProcessor(client, "g", kind, **QUICK)
    await processor.start(manager, errors)
    await until(lambda: link.queues[out.name])
    stopping = asyncio.create_task(processor.stop())
    await until(lambda: kind.closes)
    link.open = True
    link.fail(out.name, RefusedError("one of these is invalid"))
    link.release()
    await stopping
    assert (checkpoint(manager, topic), len(errors.of(RefusedError))) == (0, 1)


async def test_with_no_manager_a_failed_send_repeats_from_its_own_event(client, out, monkeypatch):
    class Unmarked(PartitionProcessor):
        async def process_event(self, event):
            await link.catch_up(event)
            await self.send(event, topic=out.name)

    await fill(client, 3)
    link = Link(monkeypatch)
    job = asyncio.create_task(run_to_end(client, Unmarked, None))
    await until(lambda: len(link.queues[out.name]) == 3)
    link.release(out.name, 1)
    link.fail(out.name, LogError("no answer"))
    link.open = True
    link.release()
    await job
    assert await out.numbers() == [0, 1, 2]


async def test_an_outage_discards_no_event_and_is_reported_once(client, out, manager, errors, monkeypatch):
    await fill(client, 20)
    link = Link(monkeypatch)
    kind = copier(out, link.catch_up)
    policy = FailurePolicy(retries=1, backoff=0, then="skip")
    job = asyncio.create_task(run_to_end(client, kind, manager, errors, on_failure=policy))
    await until(lambda: len(link.queues[out.name]) == 20)
    link.open = True
    for _ in range(20):
        link.fail(out.name, LogError("no answer"))
    await job
    assert (await out.numbers(), len(errors)) == (list(range(20)), 1)


async def test_a_handler_that_times_out_waiting_for_room_is_not_blamed(
    client, out, manager, errors, monkeypatch
):
    class Bulky(PartitionProcessor):
        async def process_event(self, event):
            await self.send(EventData(event.body.ljust(30_000)), topic=out.name)
            self.update_checkpoint(event)

    await fill(client, 8)
    link = Link(monkeypatch)
    options = {"on_failure": FailurePolicy(retries=1, backoff=0, then="skip", timeout=0.05)}
    job = asyncio.create_task(
        run_to_end(client, Bulky, manager, errors, max_buffered_bytes=1 << 16, **options)
    )
    await until(lambda: errors.of(TimeoutError))
    link.open = True
    link.release()
    await job
    assert set(await out.numbers()) == set(range(8))


async def test_nor_is_it_blamed_if_middleware_replaces_that_error(client, out, manager, errors, monkeypatch):
    @contextmanager
    def translate(context, event):
        try:
            yield
        except TimeoutError:
            raise ValueError("the order took too long") from None

    class Bulky(PartitionProcessor):
        async def process_event(self, event):
            await self.send(EventData(event.body.ljust(30_000)), topic=out.name)

    await fill(client, 8)
    link = Link(monkeypatch)
    options = {**QUICK, "on_failure": FailurePolicy(retries=0, then="skip", timeout=0.05)}
    processor = EventProcessor(client, "g", Bulky, middleware=translate, max_buffered_bytes=65536, **options)
    async with processor.running(manager, errors):
        await until(lambda: errors.of(ValueError))
        state = processor.status().partitions["0"].state
        link.open = True
        link.release()
    assert state == "parked"


async def test_a_slow_send_limits_how_far_the_partition_runs_ahead(client, out, manager, monkeypatch):
    monkeypatch.setattr(at_least_once, "MAX_OPEN_SENDS", 100)
    await fill(client, 2000)
    link, kind = Link(monkeypatch), copier(out)
    job = asyncio.create_task(run_to_end(client, kind, manager))
    await until(lambda: len(kind.seen) >= 1000)
    await heartbeats(manager, 3)
    assert len(kind.seen) == 1000
    link.open = True
    link.release()
    await job
    assert await out.numbers() == list(range(2000))


@on_logs("memory", "kafka")
async def test_a_flush_and_a_stop_do_not_wait_for_the_linger(client, out, manager):
    class Flushing(copier(out)):
        async def process_event(self, event):
            await super().process_event(event)
            if event.offset == 0:
                await self.flush_checkpoint()

    await fill(client, 3)
    await run_to_end(client, Flushing, manager, linger=3600)
    assert await out.numbers() == [0, 1, 2]


@both_modes
@on_logs("memory", "kafka")
async def test_an_event_that_the_log_refuses_is_dead_lettered(client, out, manager, errors, exactly_once):
    class Keyless(PartitionProcessor):
        def process_event(self, event):
            key = None if event.offset == 3 else event.body
            self.send_blocking(EventData(event.body, key), topic=table.name)
            self.update_checkpoint(event)

    await fill(client, 6)
    table = Output(out.log, f"{out.name}-table")
    await out.log.create_topic(table.name, 1, "compacted")
    policy = FailurePolicy(retries=1, backoff=0, then="dead_letter", dead_letter_topic=out.name)
    with ThreadPoolExecutor(2) as pool:
        await run_to_end(
            client, Keyless, manager, errors, on_failure=policy, scheduler=pool, exactly_once=exactly_once
        )
    assert await out.reaches(1) == [3] and len(errors) == len(errors.of(RefusedError)) == 2
    found = await table.reaches(5)
    assert (found if exactly_once else list(dict.fromkeys(found))) == [0, 1, 2, 4, 5]


@on_logs("memory", "kafka")
async def test_nothing_overtakes_a_refused_send(client, out, manager, errors):
    class Invoices(PartitionProcessor):
        async def process_event(self, event):
            key = None if event.offset == 26 and not mended else event.body
            await self.send(EventData(event.body, key), topic=table.name)
            await asyncio.sleep(0)  # so that many submissions queue up
            self.update_checkpoint(event)

    await fill(client, 600)
    table, mended = Output(out.log, f"{out.name}-table"), False
    await out.log.create_topic(table.name, 1, "compacted")
    options = QUICK | {"on_failure": FailurePolicy(retries=1, backoff=0), "linger": 0.05}
    async with EventProcessor(client, "g", Invoices, **options).running(manager, errors):
        await until(lambda: len(errors) >= 2)
        assert await table.numbers() == list(range(26))
    assert len(errors) == len(errors.of(RefusedError))
    mended = True
    await run_to_end(client, Invoices, manager)
    assert await table.reaches(600) == list(range(600))


@both_modes
async def test_a_missing_topic_parks_until_it_is_created(client, out, manager, topic, exactly_once):
    await fill(client, 2)
    late = Output(out.log, "late")
    async with EventProcessor(client, "g", copier(late), exactly_once=exactly_once, **QUICK).running(
        manager
    ) as p:
        error = await until(lambda: (status := p.status().partitions.get("0")) and status.error)
        assert "'late' does not exist" in str(error) and checkpoint(manager, topic) == 0
        await out.log.create_topic("late", 1)
        assert await late.reaches(2) == [0, 1]
        await until(lambda: p.status().healthy)


@both_modes
@on_logs("kafka")
@pytest.mark.parametrize("ending", ["handoff", "stop"])
async def test_a_planned_end_waits_for_held_acknowledgements_and_repeats_nothing(
    client, out, proxy, manager, topic, errors, exactly_once, ending
):
    async def hold(reply):
        await let_through.wait()
        return reply

    await client.create_topic(partitions=2)
    for partition in 0, 1:
        await client.create_producer(partition).send(numbered(10, start=10 * partition))
    let_through, kind = asyncio.Event(), copier(out)
    proxy.on_reply = lambda api, reply: hold(reply) if api == PRODUCE else reply
    first, second = (
        EventProcessor(url, "g", kind, topic, exactly_once=exactly_once, **QUICK)
        for url in (proxy.url, client)
    )
    await first.start(manager, errors)
    await until(lambda: len(kind.seen) == 20)
    stopping = asyncio.create_task(first.stop()) if ending == "stop" else None
    async with second.running(manager, errors):
        await until(lambda: kind.closes)
        await heartbeats(manager, 10)
        assert [checkpoint(manager, topic, n) for n in (0, 1)] == [0, 0] and not second.status().partitions
        let_through.set()
        await until(lambda: second.status().partitions)
        await (stopping or first.stop())
    assert [checkpoint(manager, topic, n) for n in (0, 1)] == [10, 10]
    assert (sorted(await out.reaches(20)), len(kind.seen), errors) == (list(range(20)), 20, [])


# Only under exactly_once.


async def test_exactly_once_needs_a_manager(client, out, url, topic):
    builder = EventProcessorBuilder().connection_string(url, topic).consumer_group("g").exactly_once()
    builder.compression("gzip").linger(0.01).partitioner("crc32").partition_processor_factory(copier(out))
    with pytest.raises(ConfigurationError, match="exactly_once has nowhere"):
        await builder.build().start()


def lose_checkpoints(manager, topic, offset):
    """As if the worker had died before it stored a later one."""
    data, version = manager.read(key := Keys(topic, "g").partition(0))
    record = json.loads(data)
    record["checkpoints"][topic] |= {"offset": offset, "leader_epoch": None}
    manager.write(key, json.dumps(record).encode(), version)


@on_logs("memory", "kafka")
async def test_the_logs_position_wins_over_the_store_and_a_reset_over_both(client, out, manager, topic):
    async def run(store=manager, **options):
        await run_to_end(client, copier(out), store, **{"exactly_once": True} | options)

    await fill(client, 3)
    await run()
    lose_checkpoints(manager, topic, 1)
    await client.send(numbered(1, start=3))
    await run()
    await client.send(numbered(1, start=4))
    await run(InMemoryPartitionManager(), initial_position=EventPosition.latest())
    assert await out.reaches(5) == [0, 1, 2, 3, 4]

    target = {0: {topic: Checkpoint(3, (await out.log.describe(topic)).identity)}}
    await asyncio.to_thread(reset_checkpoints, manager, topic, "g", 1, target, 20)
    await run()
    for number, exactly_once in (5, False), (6, True), (7, False):
        await client.send(numbered(1, start=number))
        await run(exactly_once=exactly_once)
    assert await out.reaches(10) == [0, 1, 2, 3, 4, 3, 4, 5, 6, 7]


@on_logs("memory", "kafka")
async def test_a_former_owner_is_fenced_and_its_sends_never_show(client, out, topic, errors):
    """With a manager each, both believe that they own the partition, so only the fence parts them."""

    async def freeze(event):
        if event.offset == 1:
            await go_on.wait()

    await fill(client, 1)
    go_on, frozen = asyncio.Event(), copier(out, freeze)
    stale = EventProcessor(client, "g", frozen, exactly_once=True, **QUICK)
    async with stale.running(InMemoryPartitionManager(), errors):
        await out.reaches(1)
        await client.send(numbered(2, start=1))
        await until(lambda: 1 in frozen.seen)
        await run_to_end(client, copier(out), InMemoryPartitionManager(), exactly_once=True)
        go_on.set()
        await client.send(numbered(1, start=3))
        assert await out.reaches(4) == [0, 1, 2, 3]
    assert errors.of(FencedError) and "same checkpoint store" in str(errors[-1][0])


async def test_a_stale_owner_that_starts_its_producer_late_handles_nothing(
    client, out, manager, topic, errors, monkeypatch
):
    async def overtaken(writer):
        monkeypatch.undo()
        data, version = manager.read(key := Keys(topic, "g").partition(0))
        manager.write(key, data.replace(b'"epoch": 1', b'"epoch": 2', 1), version)
        await writer.start()

    class Noting(copier(out)):
        async def initialize(self):
            epochs.append(self.context.epoch)

    await fill(client, 1)
    epochs = []
    monkeypatch.setattr(LogWriter, "start", overtaken)
    await run_to_end(client, Noting, manager, errors, exactly_once=True)
    assert epochs == [3] and errors.of(OwnershipLostError)


@on_logs("kafka")
async def test_a_worker_that_dies_inside_a_transaction_leaves_nothing_of_it(
    client, out, proxy, manager, topic
):
    await fill(client, 2)
    dying = EventProcessor(proxy.url, "g", copier(out), topic, exactly_once=True, **QUICK)
    await dying.start(manager)
    await out.reaches(2)
    reached = asyncio.Event()

    def die_before_the_commit(api, request):
        if api == END_TXN:
            proxy.silent = True
            reached.set()
        return None if proxy.silent else request

    proxy.on_request = die_before_the_commit
    await client.send(numbered(3, start=2))
    await reached.wait()
    await dying.stop(timeout=0.5)
    assert (await out.log.high_watermarks(out.name, [0]))[0] > 3, "the sends are in an open transaction"
    lose_checkpoints(manager, topic, 0)
    await run_to_end(client, copier(out), manager, exactly_once=True)
    assert await out.reaches(5) == [0, 1, 2, 3, 4]


@on_logs("kafka")
async def test_a_commit_whose_replies_are_lost_counts_once(client, out, proxy, manager, topic, errors):
    await fill(client, 3)
    proxy.on_reply = lambda api, reply: None if api == END_TXN and not errors else reply
    kind, options = copier(out), {"exactly_once": True, "retry": RetryOptions(timeout=2), **QUICK}
    async with EventProcessor(proxy.url, "g", kind, topic, **options).running(manager, errors):
        await until(lambda: any("may or may not" in str(error) for error, _ in errors))
        await client.send(numbered(1, start=3))
        await until(lambda: checkpoint(manager, topic) == 4)
    assert await out.reaches(4) == kind.seen == [0, 1, 2, 3]


@pytest.mark.parametrize("options", [{}, {"key_concurrency": 4}], ids=["in order", "keyed"])
async def test_handling_goes_on_during_a_commit_until_the_budget_is_full(
    client, out, manager, monkeypatch, options
):
    async def slow(writer, *given):
        writing.set()
        await go_on.wait()
        return await write(writer, *given)

    async def after_the_first(event):
        if event.offset == 4:
            await writing.wait()

    await fill(client, 1000)
    write, writing, go_on = LogWriter.write, asyncio.Event(), asyncio.Event()
    monkeypatch.setattr(LogWriter, "write", slow)
    kind = copier(out, after_the_first)
    job = asyncio.create_task(
        run_to_end(client, kind, manager, exactly_once=True, max_buffered_bytes=1 << 16, **options)
    )
    await until(lambda: len(kind.seen) > 50)
    await heartbeats(manager, 3)
    assert len(kind.seen) < 140
    go_on.set()
    await job
    assert sorted(await out.numbers()) == list(range(1000))


# Random schedules.

COUNT = 60


def random_handler(rng, shape, topics, poison):
    """Sends each event's number to both topics, sometimes raises, and sometimes flushes."""
    flaky, lock = Counter(rng.sample(range(COUNT), 6)), threading.Lock()

    def outputs(events):
        return [EventData(event.body, None if event.offset in poison else "key") for event in events]

    def maybe_raise(events):
        with lock:
            if flaky[events[-1].offset]:
                flaky[events[-1].offset] -= 1
                raise ValueError

    class Single(PartitionProcessor):
        async def process_event(self, event):
            for topic in topics:
                await self.send(outputs([event]), topic=topic)
                await asyncio.sleep(rng.choice([0, 0, 0.001]))
            maybe_raise([event])
            if shape != "auto":
                self.update_checkpoint(event)
                if rng.random() < 0.05:
                    await self.flush_checkpoint()

    class Plain(PartitionProcessor):
        def process_event(self, event):
            for topic in topics:
                self.send_blocking(outputs([event]), topic=topic)
            self.update_checkpoint(event)
            maybe_raise([event])

    class Batch(PartitionProcessor):
        async def process_events(self, events):
            self.update_checkpoint(events[-1])
            for topic in topics:
                await self.send(outputs(events), topic=topic)
            maybe_raise(events)

    class Collecting(PartitionProcessor):
        held = ()

        async def process_event(self, event):
            maybe_raise([event])
            self.held += (event,)
            if len(self.held) == 7:
                await self.close(None)

        async def close(self, reason):
            if self.held and reason is not CloseReason.OWNERSHIP_LOST:
                for topic in topics:
                    await self.send(outputs(self.held), topic=topic)
                self.update_checkpoint(self.held[-1])
                self.held = ()

    class Archiving(Collecting):
        async def process_event(self, event):
            if len(self.held) == 2:
                await self.close(None)
            maybe_raise([event])
            self.held += (event,)

    class Seldom(PartitionProcessor):
        async def process_event(self, event):
            for topic in topics:
                await self.send(outputs([event]), topic=topic)
            maybe_raise([event])
            self.latest = event
            if event.offset % 10 == 9:
                self.update_checkpoint(event)

        async def close(self, reason):
            if hasattr(self, "latest") and reason is not CloseReason.OWNERSHIP_LOST:
                self.update_checkpoint(self.latest)

    kinds = Plain, Batch, Collecting, Archiving, Seldom
    return {kind.__name__.lower(): kind for kind in kinds}.get(shape, Single)


SHAPES = {
    "single": {},
    "auto": {"auto_checkpoint": True},
    "keyed": {"key_concurrency": 5},
    "plain": {},
    "plain keyed": {"key_concurrency": 3},
    "batch": {"batch": {"max_size": 8}},
    "collecting": {},
    "archiving": {},
    "seldom": {},
}


class Trial:
    """Runs jobs to the end, some of which are stopped early, and checks each checkpoint as it is stored."""

    def __init__(self, client, log, topic, shape, seed):
        self.rng = rng = random.Random(f"{shape} {seed}")
        self.client, self.log, self.topic = client, log, topic
        self.topics = [f"{topic}-a", f"{topic}-b"]
        self.letters = f"{topic}-letters"
        self.poison = set() if shape in ("collecting", "archiving") else set(rng.sample(range(COUNT), 2))
        self.handler = random_handler(rng, shape.split()[0], self.topics, self.poison)
        policy = FailurePolicy(retries=1, backoff=0, then="dead_letter", dead_letter_topic=self.letters)
        self.options = {**QUICK, **SHAPES[shape], "checkpoint_interval": 0.002, "on_failure": policy}
        #: The numbers that each topic has stored.
        self.stored = defaultdict(set)
        self.violations = []
        self.manager = InMemoryPartitionManager()
        write = self.manager.write
        self.manager.write = lambda key, data, version: (self._check(key, data), write(key, data, version))[1]

    def note(self, topic, events):
        if topic == self.letters or all(event.key for event in events):
            self.stored[topic] |= {int(event.body) for event in events}

    def _check(self, key, data):
        if "/partitions/" in key:
            done = self.stored[self.letters] | (self.stored[self.topics[0]] & self.stored[self.topics[1]])
            offset = json.loads(data)["checkpoints"][self.topic]["offset"]
            self.violations += [(offset, number) for number in range(offset) if number not in done]

    async def prepare(self):
        await self.client.create_topic()
        await self.client.send(EventData(str(n), key=str(self.rng.randrange(8))) for n in range(COUNT))
        await self.log.create_topic(self.letters, 1)
        for topic in self.topics:  # so that the log refuses an event with no key
            await self.log.create_topic(topic, 1, "compacted")

    async def run(self, between=lambda: None, **options):
        while checkpoint(self.manager, self.topic) != COUNT:
            between()
            options |= {"stop_at": EventPosition.latest(), **self.options}
            processor = EventProcessor(self.client, "g", self.handler, **options)
            await processor.start(self.manager)
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.shield(processor.wait()), self.rng.choice([0.02, 0.1, 0.5]))
            with suppress(CheckpointError):
                await processor.stop()
        assert self.violations == []

    async def numbers(self, topic):
        return [int(event.body) for event in await stored(self.log, topic)]


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr("eventproc.core.worker.failure_policy.MAX_PAUSE", 0.01)
    monkeypatch.setattr("eventproc.core.processor.exactly_once._FIRST_RETRY", 0.001)


@pytest.mark.usefixtures("short_pauses")
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("shape", SHAPES)
async def test_no_checkpoint_passes_an_unacknowledged_send(client, out, topic, shape, seed, monkeypatch):
    async def answer_at_random():
        while True:
            await asyncio.sleep(0.001)
            for name in [name for name, queue in link.queues.items() if queue]:
                if name != trial.letters and rng.random() < 0.05:
                    link.fail(name, LogError("no answer"))
                elif rng.random() < 0.6:
                    link.release(name, rng.randint(1, 20), lambda events, name=name: trial.note(name, events))

    trial = Trial(client, out.log, topic, shape, seed)
    await trial.prepare()
    link, rng = Link(monkeypatch), trial.rng
    broker = asyncio.create_task(answer_at_random())
    try:
        await trial.run()
    finally:
        broker.cancel()
    assert set(await trial.numbers(trial.letters)) == trial.poison
    for name in trial.topics:
        assert set(await trial.numbers(name)) == set(range(COUNT)) - trial.poison


@pytest.mark.usefixtures("short_pauses")
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("shape", SHAPES)
async def test_each_event_has_its_output_exactly_once(client, out, topic, shape, seed, monkeypatch):
    async def unreliable(writer, writes, positions):
        await asyncio.sleep(rng.choice([0, 0.002, 0.01]))
        if (fate := rng.random()) < 0.15:
            raise LogError("lost on the way there")
        ends = await write(writer, writes, positions)
        for name, partitions in writes.items():
            trial.note(name, partitions[0])
        if fate < 0.3:
            raise LogError("lost on the way back")
        return ends

    def forget_checkpoints():
        if offset := checkpoint(trial.manager, topic):
            lose_checkpoints(trial.manager, topic, rng.randint(0, offset))

    trial = Trial(client, out.log, topic, shape, seed)
    await trial.prepare()
    write, rng = LogWriter.write, trial.rng
    monkeypatch.setattr(LogWriter, "write", unreliable)
    await trial.run(forget_checkpoints, exactly_once=True)
    assert sorted(await trial.numbers(trial.letters)) == sorted(trial.poison)
    for name in trial.topics:
        found = await trial.numbers(name)
        assert (sorted(found) if "keyed" in shape else found) == sorted(set(range(COUNT)) - trial.poison)
