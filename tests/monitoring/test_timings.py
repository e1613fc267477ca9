"""The histograms, and lag in seconds."""

import asyncio
import math
import threading
import time

import pytest
from prometheus_client import CollectorRegistry

from eventproc import EventData, EventProcessor, FailurePolicy, PartitionProcessor
from eventproc.core.processor.timings import Timings
from eventproc.core.worker.histogram import Histogram
from eventproc.model.timing import wall_ms
from eventproc.monitoring import MonitoringServer, PrometheusCollector
from eventproc.streams import StreamsApp, StreamsBuilder
from eventproc.testing import ProcessorHarness
from tests.conftest import on_logs
from tests.support.helpers import QUICK, fill, until

DEFAULT_LOG = "memory"
PARK = FailurePolicy(retries=0)


def aged(*ages, body="1", bad=None):
    now = wall_ms()
    return [EventData("bad" if age == bad else body, timestamp=now - age * 1000) for age in ages]


def watch(worker, topic):
    registry = CollectorRegistry()
    registry.register(PrometheusCollector(worker))
    return lambda name, **labels: registry.get_sample_value(
        f"eventproc_{name}", {"topic": topic, "group": "g", **labels}
    )


class Async(PartitionProcessor):
    async def process_event(self, event):
        time.sleep(0.002)
        event.json()


class Plain(PartitionProcessor):
    def process_event(self, event):
        time.sleep(0.002)
        event.json()


class Decorated(PartitionProcessor):
    def process_event(self, event):
        return Async.process_event(self, event)


class PlainBatch(PartitionProcessor):
    def process_events(self, events):
        while events:
            Plain.process_event(self, events.pop())


class AsyncBatch(PartitionProcessor):
    async def process_events(self, events):
        PlainBatch.process_events(self, events)


KINDS = pytest.mark.parametrize(
    "handler, concurrency",
    [(each, None) for each in (Async, Plain, Decorated, AsyncBatch, PlainBatch)] + [(Async, 4), (Plain, 4)],
)


@KINDS
async def test_histograms_count_calls_and_handled_events(client, topic, manager, handler, concurrency):
    await fill(client, 0)
    await client.send(aged(7200, 5000, 1000, -9000, bad=5000))
    options = {"key_concurrency": concurrency, "on_failure": FailurePolicy(retries=0, then="skip")}
    processor = EventProcessor(client, "g", handler, **QUICK | options)
    value = watch(processor, topic)
    async with processor.running(manager):
        await until(lambda: value("lag", partition="0") == 0)
        assert value("lag_seconds", partition="0") == 0
    calls = 5 if "Batch" in handler.__name__ else 4  # the batch is halved twice
    assert value("handler_duration_seconds_count") == calls
    assert value("handler_duration_seconds_bucket", le="0.001") == 0
    assert value("handler_duration_seconds_sum") >= calls * 0.002
    bounds = "0.005", "900.0", "3600.0", "21600.0", "+Inf"
    assert [value("end_to_end_delay_seconds_bucket", le=le) for le in bounds] == [1, 1, 2, 3, 3]
    assert 8200 <= value("end_to_end_delay_seconds_sum") < 8800


async def test_handlers_are_timed_only_once_metrics_are_on(client, topic, manager, monkeypatch):
    wrapped, timed = [], Timings.timed
    monkeypatch.setattr(Timings, "timed", lambda *args, **more: wrapped.append(1) or timed(*args, **more))
    await fill(client, 0)
    await client.send(aged(1, 1))
    processor = EventProcessor(client, "g", Async, **QUICK)

    def reached(position):
        return until(lambda: [it.position for it in processor.status().partitions.values()] == [position])

    async with processor.running(manager):
        await reached(2)
        assert not wrapped
        with MonitoringServer(processor, port=0):
            await client.send(aged(1, 1, 1))
            await reached(5)
    assert watch(processor, topic)("end_to_end_delay_seconds_count") == 3 and wrapped == [1]


def test_a_histogram_loses_nothing_among_threads():
    histogram = Histogram((1, 2))

    def write():
        for _ in range(2000):
            histogram.pending += -5, 1, 3
            histogram.fold()

    threads = [threading.Thread(target=write) for _ in range(4)]
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, threads))
    assert histogram.totals() == ({1: 16000, 2: 16000, math.inf: 24000}, 32000)


@KINDS
async def test_lag_is_the_age_of_the_parked_event_and_grows(handler, concurrency):
    options = {"key_concurrency": concurrency, "batch": {"max_size": 1}, "on_failure": PARK}
    async with ProcessorHarness(handler, partitions=3, **options) as harness:
        await harness.send(aged(9000, 5000, 1000, bad=5000), 0)
        await harness.send(aged(9000), 1)
        await harness.send(aged(-9000, bad=-9000), 2)
        first = harness.status(0).lag_seconds
        assert 4800 < first < 5200 and harness.status(2).lag_seconds == 0
        await harness.advance(45)
        assert [harness.status(n).lag_seconds for n in range(3)] == pytest.approx(
            [first + 45, 0, 45], abs=0.01
        )


async def test_a_deferred_event_lags_once_it_is_due():
    class Failing(PartitionProcessor):
        async def process_event(self, event):
            raise KeyError if event.attempt == 1 else OSError

    policy = FailurePolicy(0, then="defer", on=KeyError, delays=[60], dead_letter_topic="bad")
    async with ProcessorHarness(Failing, on_failure=policy) as harness:
        await harness.send(aged(9000))
        await harness.advance(59)
        assert harness.status("0-retry-60s").lag_seconds == 0
        await harness.advance(21)
        assert (harness.status(0).lag_seconds, harness.status("0-retry-60s").lag_seconds) == (0, 20)


async def test_lag_grows_while_a_partition_cannot_start_or_send():
    class Broken(PartitionProcessor):
        async def initialize(self):
            if self.partition_id == "0":
                raise OSError

        async def process_event(self, event):
            await self.send(EventData("1"), topic="out")

    async with ProcessorHarness(Broken, partitions=2, on_failure=PARK) as harness:
        harness.fail_sends("out")
        await harness.send(EventData("1"), 1)
        await harness.advance(100)
        assert [harness.status(n).lag_seconds for n in range(2)] == pytest.approx([100, 100], abs=0.01)


async def test_a_partition_that_cannot_be_read_is_not_caught_up():
    async with ProcessorHarness(Async) as harness:
        await harness.send(aged(9000))
        (reader,) = harness._log.buffers.readers
        reader.report_transient(OSError())
        await harness.advance(30)
        assert harness.status().lag_seconds == 30
        await harness.send(aged(9000))
        assert harness.status().lag_seconds == 0


@on_logs("local", "kafka")
async def test_lag_when_paused_and_when_a_handler_hangs(client, manager):
    class Hanging(PartitionProcessor):
        async def process_event(self, event):
            if event.body == b"bad":
                hanging.set()
                await go_on.wait()

    hanging, go_on = asyncio.Event(), asyncio.Event()
    await fill(client, 0)
    processor = EventProcessor(client, "g", Hanging, **QUICK)

    def lag():
        return getattr(processor.status().partitions.get("0"), "lag_seconds", None)

    async with processor.running(manager):
        await until(lambda: lag() == 0)
        processor.pause(0)
        await client.send(aged(9000, 5000, *[9000] * 50, body="1" * 100, bad=5000))
        await until(lambda: lag() >= 5000)
        processor.resume(0)
        await hanging.wait()
        first = lag()
        assert 5000 <= first < 5200
        await until(lambda: lag() > first)
        # Asking has not made the log decode every later event's timestamp.
        assert not processor._run._owned()[0].reading.reader.wants_details
        go_on.set()
        await until(lambda: lag() == 0)


async def test_a_streams_app_has_delays_and_lag(client, url, topic, manager, tmp_path):
    await fill(client, 0, 0)
    await client.create_producer(0).send(aged(7200, 1000))
    await client.create_producer(1).send(aged(5000, 10, bad=5000))
    builder = StreamsBuilder()
    builder.stream(topic).foreach(lambda key, value: int(value))
    app = StreamsApp(builder.build(), url, "g", state_dir=tmp_path / "state", **QUICK | {"on_failure": PARK})
    value = watch(app, "@streams")
    async with app.running(manager):
        await until(lambda: value("lag", partition="0") == 0)
        await until(lambda: value("partition_state", partition="1", state="parked"))
        # It parks as it rolls back, and knows the record's age again only once it has read it again.
        first = await until(lambda: (lag := value("lag_seconds", partition="1")) and lag > 1000 and lag)
        assert value("lag_seconds", partition="0") == 0 and 5000 <= first < 5200
        await until(lambda: app.status().tasks["1"].lag_seconds > first)
    buckets = [
        value("end_to_end_delay_seconds_bucket", input=topic, le=le) for le in ("900.0", "3600.0", "+Inf")
    ]
    assert buckets == [0, 1, 2]
