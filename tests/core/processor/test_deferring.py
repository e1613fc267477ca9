"""`then="defer"` on real logs and stores. tests/testing/test_deferring.py has what needs a clock."""

import asyncio
import re
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, replace
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import psycopg
import pytest
from prometheus_client import CollectorRegistry
from structlog.testing import capture_logs

from eventproc import (
    ConfigurationError,
    EventData,
    EventHubClient,
    EventPosition,
    EventProcessor,
    FailurePolicy,
    LogError,
    PartitionManager,
    PartitionProcessor,
    SchemaRegistry,
    Serdes,
)
from eventproc.coordination.groups import GroupReader
from eventproc.core.processor import dispatch, retry_topics
from eventproc.core.processor.retry_names import RetryTopic
from eventproc.core.worker.producer import Producer
from eventproc.logs.base import offset_range
from eventproc.monitoring import MonitoringServer, PrometheusCollector
from eventproc.streams import StreamsApp, StreamsBuilder
from tests.conftest import on_logs
from tests.support import cli as support
from tests.support import deferring_worker
from tests.support.helpers import QUICK, checkpoint, heartbeats, run_to_end, stored_record, until
from tests.support.writing import opened

cli = support.cli


@pytest.fixture
async def log(url, topic):
    async with opened(url) as log:
        await log.create_topic(topic, 2)
        await log.create_topic(f"{topic}.dead", 1)
        yield log


def flaky():
    """An event's body says how many of its attempts fail."""

    class Flaky(PartitionProcessor):
        async def process_event(self, event):
            if event.attempt <= event.value:
                raise TimeoutError
            self.done.append((event.partition_id, event.offset, event.attempt))
            self.update_checkpoint(event)

    Flaky.done = []
    return Flaky


def deferring(topic, *delays):
    policy = FailurePolicy(retries=0, then="defer", delays=delays, dead_letter_topic=f"{topic}.dead")
    return {**QUICK, "on_failure": policy}


async def send(log, topic, partition, *failures):
    await log.append(topic, {partition: [EventData(str(each)) for each in failures]})


async def stored(log, topic):
    extent, events = await offset_range(log, topic), []
    for partition, end in extent.ends.items():
        reader = log.read(topic, partition, extent.firsts[partition], asyncio.Event())
        await until(lambda: events.extend(reader.take(10_000)) or reader.position >= end)  # noqa: B023
        reader.close()
    return events


@on_logs("local", "kafka")
@pytest.mark.parametrize("exactly_once", [False, True])
async def test_deferred_events_come_back_and_end_as_dead_letters(url, topic, log, manager, exactly_once):
    made = flaky()
    options = {"initial_position": EventPosition.latest(), "exactly_once": exactly_once}
    processor = EventProcessor(url, "my group/é", made, topic, **deferring(topic, 0.1, 0.25), **options)
    async with processor.running(manager):
        await send(log, topic, 1, 1, 0, 9, 2)
        await until(lambda: len(made.done) == 3 and processor.status().deferred == 5)
        await until(lambda: processor.status().healthy and not processor.status().waiting)
        assert list(processor.status().partitions) == ["0", "1"]
    assert sorted(made.done) == [("1", 0, 2), ("1", 1, 1), ("1", 3, 3)]
    (letter,) = await stored(log, f"{topic}.dead")
    place = [letter.headers[f"eventproc.dead_letter.{name}"] for name in ("topic", "partition", "offset")]
    assert place == [topic.encode(), b"1", b"2"] and "eventproc.retry" not in letter.headers
    assert await log.retains(RetryTopic(topic, "my group/é", 100).name, "until trimmed")


async def test_waiting_events_show_in_status_and_metrics_and_hold_up_nothing(url, topic, log, manager):
    options = deferring(topic, 3600)
    first, second = (EventProcessor(url, "g", flaky(), topic, **options) for _ in range(2))
    (registry := CollectorRegistry()).register(PrometheusCollector(first))
    await send(log, topic, 0, 1, 1, 1)
    async with first.running(manager):
        await until(lambda: (s := first.status()).waiting == 3 and s.retries["0-retry-3600s"].lag == 0)
        await until(lambda: first.status().healthy)
        labels = {"topic": topic, "group": "g", "partition": "0"}
        assert registry.get_sample_value("eventproc_events_deferred_total", labels) == 3
        labels["partition"] = "0-retry-3600s"
        assert registry.get_sample_value("eventproc_events_waiting", labels) == 3
        assert registry.get_sample_value("eventproc_lag", labels) == 0
        await until(lambda: (buffers := first._run.context.log.buffers).free == buffers.limit)
        await second.start(manager)
    try:
        await until(lambda: second.status().waiting == 3 and len(second.status().partitions) == 2)
    finally:
        await second.stop()


@pytest.mark.parametrize("delays", [(), (3600,)])
async def test_events_of_a_former_delay_still_come_back(url, topic, log, manager, delays):
    made = flaky()
    await send(log, topic, 0, 1)
    old = EventProcessor(url, "g", made, topic, **deferring(topic, 0.05))
    old.pause("0-retry-50ms")
    async with old.running(manager):
        await until(lambda: old.status().waiting == 1)
    assert not made.done
    async with EventProcessor(
        url, "g", made, topic, **(deferring(topic, *delays) if delays else QUICK)
    ).running(manager):
        await until(lambda: made.done == [("0", 0, 2)])


async def test_pausing_a_partition_pauses_its_retries(url, topic, log, manager):
    processor = EventProcessor(url, "g", flaky(), topic, **deferring(topic, 60))

    def paused():
        return [key for key, each in processor.status().retries.items() if each.state == "paused"]

    async with processor.running(manager):
        processor.pause(1)
        await until(lambda: paused() == ["1-retry-60s"])
        processor.resume(1)
        assert not paused()


async def test_deferring_is_turned_on_in_a_rolling_deploy(url, topic, log, manager):
    made = flaky()
    old = EventProcessor(url, "g", made, topic, **QUICK)
    new = EventProcessor(url, "g", made, topic, **deferring(topic, 0.05))
    await old.start(manager)
    async with new.running(manager):
        try:
            for partition in 0, 1:
                await send(log, topic, partition, 0, 0)
            await until(lambda: len(made.done) == 4 and len(new.status().retries) == 2)
            for partition in 0, 1:
                await send(log, topic, partition, 1)
        finally:
            await old.stop()
        await until(lambda: len(made.done) == 6)
    assert sorted(made.done) == [(p, *each) for p in "01" for each in [(0, 1), (1, 1), (2, 2)]]


async def test_retry_topics_follow_a_pattern_and_are_never_matched_by_one(url, topic, log, manager):
    made, other = flaky(), EventProcessor(url, "other", flaky(), re.compile(".*"), **QUICK)
    processor = EventProcessor(url, "g", made, re.compile(".*"), **deferring(topic, 0.05))
    async with processor.running(manager):
        await log.add_partitions(topic, 3)
        await log.create_topic("later", 1)
        await send(log, topic, 2, 1)
        await send(log, "later", 0, 1)
        await until(lambda: sorted(made.done) == [("0", 0, 2), ("2", 0, 2)])
        assert "later/0-retry-50ms" in processor.status().retries
    async with other.running(manager):
        await until(lambda: len(other.status().partitions) == 5)
        assert not other.status().retries and not any("retry" in key for key in other.status().partitions)


async def test_a_job_takes_the_events_that_are_due_and_leaves_the_rest(client, topic, log, manager):
    made, options = flaky(), deferring(topic, 0.001, 3600)
    await send(log, topic, 0, 1, 2, 0)
    for done in [(2, 1)], [(2, 1), (0, 2)], [(2, 1), (0, 2)]:
        with capture_logs() as logs:
            await run_to_end(client, made, manager, **options)
        assert [each[1:] for each in made.done] == done
        assert "deferred events wait for the job's next run" in [line["event"] for line in logs]
    assert not await stored(log, RetryTopic(topic, "g", 1).name)


async def test_handled_copies_are_trimmed_and_waiting_ones_kept(url, topic, log, manager, monkeypatch):
    monkeypatch.setattr(retry_topics, "UPKEEP", 0)
    short, long = (RetryTopic(topic, "g", delay).name for delay in (10, 3_600_000))
    await send(log, topic, 0, 2, 2)
    async with EventProcessor(url, "g", flaky(), topic, **deferring(topic, 0.01, 3600)).running(manager):
        await until(lambda: checkpoint(manager, short) == 2)
        async with asyncio.timeout(30):
            while (await offset_range(log, short)).firsts[0] < 2:
                await heartbeats(manager, 1)
    assert len(await stored(log, long)) == 2


async def test_a_group_that_has_never_deferred_lists_no_topics(url, topic, log, manager, monkeypatch):
    monkeypatch.setattr(type(log), "describe_matching", lambda *_: pytest.fail("listed the topics"))
    monkeypatch.setattr(type(log), "describe_each", describe_one_by_one)
    made = flaky()
    await send(log, topic, 0, 0)
    async with EventProcessor(url, "g", made, topic, **QUICK).running(manager):
        await until(lambda: made.done)


async def describe_one_by_one(log, topics):
    return {topic: await log.describe(topic) for topic in topics}


@pytest.mark.parametrize("arrived", [True, False])
async def test_a_write_whose_outcome_is_unknown_leaves_one_copy(
    url, topic, log, manager, errors, monkeypatch, arrived
):
    real = Producer.send

    async def loses_a_reply(*arguments, **options):
        monkeypatch.setattr(Producer, "send", real)
        if arrived:
            await real(*arguments, **options)
        raise LogError("timed out")

    monkeypatch.setattr(Producer, "send", loses_a_reply)
    monkeypatch.setattr(dispatch, "_FIRST_RETRY", 0.01)
    await send(log, topic, 0, 1)
    async with EventProcessor(url, "g", flaky(), topic, **deferring(topic, 3600)).running(manager, errors):
        await until(lambda: checkpoint(manager, topic) == 1)
    assert len(await stored(log, RetryTopic(topic, "g", 3_600_000).name)) == 1


async def wait_behind_a_handled_copy(url, topic, log, manager):
    """Offset 0 has come back and been handled, and offset 1 is due. Return the retry topic."""
    retry = RetryTopic(topic, "g", 10).name
    async with (processor := EventProcessor(url, "g", flaky(), topic, **deferring(topic, 0.01))).running(
        manager
    ):
        await send(log, topic, 0, 1)
        await until(lambda: checkpoint(manager, retry) == 1)
        processor.pause("0-retry-10ms")
        await send(log, topic, 0, 1)
        await until(lambda: checkpoint(manager, topic) == 2)
    return retry


@on_logs("local")
async def test_on_data_loss_latest_passes_no_waiting_event(url, topic, log, manager, errors):
    made, retry = flaky(), await wait_behind_a_handled_copy(url, topic, log, manager)
    waiting = (await stored(log, retry))[1]
    await log.append(retry, {0: [EventData(waiting.body, headers=waiting.raw_headers)]})
    await log.trim(retry, {0: 2})  # past the checkpoint, as when the store is restored from a backup
    processor = EventProcessor(
        url, "g", made, topic, **deferring(topic, 0.01), on_data_loss={"deleted": "latest"}
    )
    async with processor.running(manager, errors):
        await until(lambda: checkpoint(manager, retry) == 3)
    assert made.done == [("0", 1, 2)]


@on_logs("local")
@pytest.mark.parametrize("trimmed", [False, True])
async def test_a_move_to_another_store_repeats_no_returned_event(url, topic, log, cli, tmp_path, trimmed):
    made, retry = flaky(), await wait_behind_a_handled_copy(url, topic, log, cli.store)
    (file := tmp_path / "saved.json").write_text((await cli("checkpoints", "export", "--group=g")).out)
    if trimmed:  # the group ran on after the export
        await log.trim(retry, {0: 2})
    await cli("checkpoints", "import", str(file), f"--store={(store := f'file://{tmp_path}/other')}")
    other = PartitionManager.from_url(store)
    async with EventProcessor(url, "g", made, topic, **deferring(topic, 0.01)).running(other):
        await until(lambda: checkpoint(other, retry) == 2)
    assert made.done == ([] if trimmed else [("0", 1, 2)])
    await cli("checkpoints", "import", str(file), f"--store={store}")
    assert checkpoint(other, retry) == 2


@on_logs("local")
async def test_a_reset_repeats_a_deferred_event_and_says_that_its_copy_waits(url, topic, log, cli):
    retry = await wait_behind_a_handled_copy(url, topic, log, cli.store)
    said = (await cli("checkpoints", "reset", "--group=g", "--to=earliest")).err
    assert f"--topic {retry} --to latest" in said
    await cli("checkpoints", "reset", "--group=g", f"--topic={retry}", "--to=latest")
    made = flaky()
    async with EventProcessor(url, "g", made, topic, **deferring(topic, 0.01)).running(cli.store):
        await until(lambda: checkpoint(cli.store, retry) == 4)
    assert made.done == [("0", 0, 2), ("0", 1, 2)]


async def test_a_returned_event_is_read_as_avro_by_a_worker_that_lacks_its_schema(
    url, topic, log, manager, registry
):
    values = []

    class Handler(PartitionProcessor):
        async def process_event(self, event):
            if event.attempt == 1:
                raise TimeoutError
            values.append(event.value)

    def avro():
        schema = {"type": "record", "name": "Order", "fields": [{"name": "cents", "type": "int"}]}
        return Serdes.avro(SchemaRegistry(registry.url), schema)

    async with EventHubClient(url, topic, value_serde=avro()) as client:
        await client.send(EventData.of({"cents": 5}))
    first, second = (
        EventProcessor(url, "g", Handler, topic, **deferring(topic, 0.01), value_serde=avro()) for _ in "12"
    )
    for partition in 0, 1:
        first.pause(f"{partition}-retry-10ms")
    async with first.running(manager):
        await until(lambda: first.status().deferred)
    async with second.running(manager):
        await until(lambda: values)
    assert values == [{"cents": 5}]


@dataclass
class Order:
    cents: int


@on_logs("local")
async def test_a_returned_event_keeps_its_serde_is_named_in_errors_and_can_be_skipped(
    url, topic, log, cli, errors
):
    values = []

    class Handler(PartitionProcessor):
        async def process_event(self, event):
            values.append(event.value)
            if event.offset:
                raise TimeoutError if event.attempt == 1 else KeyError
            self.update_checkpoint(event)

    policy = replace(deferring(topic, 0.01)["on_failure"], on=TimeoutError)
    processor = EventProcessor(
        url, "g", Handler, topic, **{**QUICK, "on_failure": policy}, value_serde=Serdes.of(Order)
    )
    await log.append(topic, {0: [EventData('{"cents": 5}')] * 2})
    retry = RetryTopic(topic, "g", 10).name
    with MonitoringServer(processor, port=0) as server:
        async with processor.running(cli.store, errors):
            await until(lambda: (record := stored_record(cli.store, retry)) and record.get("parked"))
            assert f"partition 0 of {retry} is parked" in (await cli("status", "--group=g", "--wait=0")).out
            with pytest.raises(HTTPError) as unhealthy:
                build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{server.port}/health")
            with unhealthy.value as reply:
                assert b"0-retry-10ms" in reply.read()
            await cli("checkpoints", "skip", "--group=g", f"--topic={retry}", "--yes")
            await until(lambda: processor.status().healthy)
    assert values == [Order(5)] * 3
    failed = [(c.topic, c.partition_id, c.offset, c.event.offset, c.event.attempt) for _, c in errors]
    assert failed == [(topic, "0", 1, 1, 1), (topic, "0-retry-10ms", 1, 1, 2)]
    (letter,) = await stored(log, f"{topic}.dead")
    assert letter.headers["eventproc.dead_letter.offset"] == b"1"


def test_a_streams_app_cannot_defer(url, topic):
    (builder := StreamsBuilder()).stream(topic).to("out")
    with pytest.raises(ConfigurationError, match="a StreamsApp cannot defer"):
        StreamsApp(builder.build(), url, "app", on_failure=deferring(topic, 1)["on_failure"])


async def test_deferring_needs_a_store(url, topic):
    with pytest.raises(ConfigurationError, match="pass a partition manager"):
        await EventProcessor(url, "g", flaky(), topic, **deferring(topic, 1)).start()


@on_logs("local")
async def test_the_commands_show_replay_and_delete_deferred_events(url, topic, log, cli):
    options = deferring(topic, 0.01, 3600)
    await send(log, topic, 1, 2, 2, 0)
    async with (processor := EventProcessor(url, "g", flaky(), topic, **options)).running(cli.store):
        await until(lambda: processor.status().deferred == 4)
    report = await cli.report()
    assert report["topic"] == topic and [each["lag"] for each in report["partitions"]] == [0, 0]
    counts = [
        (e["delay"], e["deferred"], e["waiting"], e["lag"]) for e in report["retries"] if e["partition"]
    ]
    assert counts == [(0.01, 2, 0, None), (3600, 2, 2, None)]
    rows = (await cli("status", "--group=g", "--wait=0")).rows
    assert rows[-1][:3] == [topic, "3600s", "1"] and rows[-1][-2:] == ["2", "2"]

    await send(log, topic, 0, 5)
    async with (processor := EventProcessor(url, "g", flaky(), topic, **deferring(topic, 0.01))).running(
        cli.store
    ):
        await until(lambda: checkpoint(cli.store, RetryTopic(topic, "g", 10).name) == 1)
    await cli("dead-letters", "replay", f"--topic={topic}.dead")
    replayed = [event for event in await stored(log, topic) if event.partition_id == "0"][-1]
    assert (replayed.offset, replayed.body, replayed.raw_headers) == (1, b"5", ())

    assert "2 retry topics with 2 waiting events" in await cli.refusal(
        "groups", "delete", "--group=g", status=2
    )
    await cli("groups", "delete", "--group=g", "--yes")
    assert sorted(await log.topics()) == [topic, f"{topic}.dead"]
    assert [each["group"] for each in (await cli("status", "--json")).values[0]["groups"]] == [
        "eventproc.replay"
    ]


@pytest.mark.extra
@on_logs("local", "kafka")
@pytest.mark.parametrize("mode", ["at_least_once", "exactly_once", "rows"])
async def test_no_event_is_lost_to_kills_and_handoffs(url, topic, log, tmp_path, request, mode):
    store = request.getfixturevalue("database") if mode == "rows" else f"file://{tmp_path}/store"
    manager, sent = PartitionManager.from_url(store), {}
    await log.create_topic(f"{topic}.out", 1)

    async def flow():
        while True:
            batch = {f"{len(sent) + n}".encode(): (len(sent) + n) % 7 % 4 for n in range(4)}
            events = [EventData(str(failures), key) for key, failures in batch.items()]
            sent.update(batch)
            await asyncio.shield(log.append(topic, {0: events[:2], 1: events[2:]}))
            await asyncio.sleep(0.25)  # with checkpoint_in, each failure costs a fresh instance

    def positions(name):
        partitions = GroupReader(manager, name, "g").read().partitions.values()
        return [each.checkpoint.offset for each in partitions if each.checkpoint]

    async def progress():
        target = len(sent) + 30
        await until(lambda: sum(positions(topic)) > target, 90, 0.1)

    with ExitStack() as stack:
        if mode == "rows":
            db = stack.enter_context(psycopg.connect(store, autocommit=True))
            db.execute("CREATE TABLE done (key bytea, attempt int)")

        def start():
            command = [sys.executable, deferring_worker.__file__, url, topic, store, mode]
            stack.callback((worker := stack.enter_context(subprocess.Popen(command))).kill)
            return worker

        workers, flowing = [start(), start()], asyncio.create_task(flow())
        stack.callback(flowing.cancel)
        for end in "kill", "terminate", "kill", "kill":
            await progress()
            getattr(workers.pop(0), end)()
            workers.append(start())
        await progress()
        flowing.cancel()
        async with asyncio.timeout(90):
            while True:
                if mode == "rows":
                    done = db.execute("SELECT * FROM done").fetchall()
                else:
                    done = [(event.key, int(event.body)) for event in await stored(log, f"{topic}.out")]
                dead = [letter.key for letter in await stored(log, f"{topic}.dead")]
                if len({*dict(done), *dead}) == len(sent):
                    break
                await asyncio.sleep(0.2)
    assert set(done) == {(key, failures + 1) for key, failures in sent.items() if failures < 3}
    assert set(dead) == {key for key, failures in sent.items() if failures == 3}
    if mode != "at_least_once":
        assert max(Counter(done).values()) == 1
    if mode == "exactly_once":
        assert max(Counter(dead).values()) == 1
