"""Metrics, the health check and spans."""

import asyncio
import functools
import http.client
import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

import pytest
from opentelemetry import baggage, propagate
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from eventproc import (
    ConfigurationError,
    EventData,
    EventProcessor,
    FailurePolicy,
    PartitionContext,
    PartitionProcessor,
    StallError,
)
from eventproc.core.processor.tracing import span_middleware
from eventproc.model.connection import parse_connection
from eventproc.monitoring import MonitoringServer, PrometheusCollector
from eventproc.testing import ProcessorHarness
from tests.support.helpers import QUICK, checkpoint, fill, heartbeats, numbered, recorder, until


def get(server, path):
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=20)) as connection:
        connection.request("GET", path)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


async def test_metrics_count_what_happened(client, topic, manager):
    class Handler(recorder()):
        async def process_event(self, event):
            if event.offset == 1:
                raise ValueError
            await super().process_event(event)

    await fill(client, 4, 1)
    policy = FailurePolicy(retries=2, backoff=0, then="skip")
    processor = EventProcessor(client, "g", Handler, **QUICK | {"on_failure": policy})
    processor.pause(1)
    registry = CollectorRegistry()
    registry.register(PrometheusCollector(processor))

    def value(name, **labels):
        return registry.get_sample_value(f"eventproc_{name}", {"topic": topic, "group": "g", **labels})

    assert value("alive") == 0
    async with processor.running(manager):
        await until(lambda: value("checkpoint", partition="0") == 4 and value("lag", partition="1") == 1)
        counts = {
            "events_handled": 3,
            "events_skipped": 1,
            "events_dead_lettered": 0,
            "handler_failures": 3,
            "claims": 1,
        }
        assert {name: value(f"{name}_total", partition="0") for name in counts} == counts
        assert (
            value("errors_total", error="ValueError") == 3
            and value("handler_seconds_total", partition="0") > 0
        )
        assert [value("partition_state", partition=n, state="paused") for n in "01"] == [0, 1]
        assert (value("healthy"), value("owned_partitions"), value("position", partition="0")) == (1, 2, 4)
    assert value("lag", partition="0") is None


async def test_the_server_tells_parked_from_dead_and_shows_no_message(client, topic, manager):
    class Handler(PartitionProcessor):
        async def process_event(self, event):
            raise ValueError("card 4111")

    group = 'a "group" \\ é'
    await fill(client, 0)
    processor = EventProcessor(client, group, Handler, **QUICK | {"on_failure": FailurePolicy(retries=0)})
    with MonitoringServer(processor, port=0) as server:
        assert [get(server, path)[0] for path in ("/health", "/alive", "/")] == [503, 503, 404]
        async with processor.running(manager):
            assert get(server, "/health?probe=1")[0] == 200
            await client.send(numbered(1))
            await until(lambda: processor.status().partitions["0"].standstill > 0.1)
            (code, body), metrics = get(server, "/health"), get(server, "/metrics")[1]
            assert (code, get(server, "/alive")[0]) == (503, 200)
        with pytest.raises(ConfigurationError, match="another address"):
            MonitoringServer(processor, port=server.port)
    held_up = json.loads(body)["processors"][0]["held_up"]
    assert (
        held_up == {"0": {"state": "parked", "position": 0, "error": "ValueError"}}
        and "4111" not in body + metrics
    )
    families = {family.name: family for family in text_string_to_metric_families(metrics)}
    assert families["eventproc_healthy"].samples[0][1:3] == ({"topic": topic, "group": group}, 0)
    assert "python_info" in families


@pytest.mark.slow
async def test_a_partition_that_stands_still_with_no_error_is_a_stall(client, topic, manager, errors):
    class Plain(PartitionProcessor):
        def process_event(self, event):
            self.update_checkpoint(event)

    await fill(client, 1)
    release = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        processor = EventProcessor(client, "g", Plain, scheduler=pool, progress_timeout=1, **QUICK)
        async with processor.running(manager, errors):
            await until(lambda: checkpoint(manager, topic) == 1)
            await heartbeats(manager, 30)  # well over progress_timeout
            assert not errors  # an idle partition is no stall
            pool.submit(release.wait, 30)
            await client.send(numbered(1))
            await until(lambda: errors)
            assert not processor.status().alive and not processor.status().healthy
            release.set()
            await until(lambda: processor.status().healthy)
    assert "check the scheduler" in str(errors.of(StallError)[0])


async def test_a_blocked_loop_shows_from_outside(client, manager):
    await fill(client, 0)
    release = threading.Event()

    class Handler(recorder()):
        async def initialize(self):
            asyncio.get_running_loop().call_later(0.1, release.wait, 30)

    processor = EventProcessor(client, "g", Handler, progress_timeout=0.2, **QUICK)
    handle = processor.start_in_thread(manager)
    with MonitoringServer(processor, port=0) as server:
        await until(lambda: get(server, "/alive")[0] == 503)
        assert "event loop is blocked" in str(processor.status().partitions["0"].error)
        release.set()
        await until(lambda: get(server, "/alive")[0] == 200)
    handle.stop()


@pytest.mark.parametrize("auto_describe", [True, False], ids=["as the default registry", "as a new one"])
def test_collectors_in_one_registry_give_each_name_and_series_once(auto_describe):
    def collector(group):
        return PrometheusCollector(EventProcessor("memory://x", group, recorder(), "t"))

    def groups(registry):
        text = generate_latest(registry).decode()
        assert text.count("# TYPE eventproc_alive ") == 1
        return re.findall(r'^eventproc_alive{group="(.)"', text, re.M)

    first, second, again = map(collector, "aba")
    registry, other = CollectorRegistry(auto_describe), CollectorRegistry(auto_describe)
    for each in first, second, again:
        registry.register(each)
    other.register(second)
    assert groups(registry) == groups(registry.restricted_registry(["eventproc_alive"])) == ["a", "b"]
    assert groups(other) == groups(second) == ["b"]
    registry.unregister(first)
    assert groups(registry) == ["b", "a"]
    registry.unregister(again)
    assert groups(registry) == ["b"]


@pytest.fixture
def spans():
    return InMemorySpanExporter()


@pytest.fixture
def provider(spans):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(spans))
    return provider


def test_a_span_names_its_own_topic(provider, spans):
    with ProcessorHarness(recorder(), topic=["a", "b"], tracing=provider) as harness:
        for topic in "ba":
            harness.send_blocking(numbered(1), topic=topic)
    assert [span.name for span in spans.get_finished_spans()] == ["process b", "process a"]


def sent_in_a_trace(provider):
    headers = {}
    with provider.get_tracer("test").start_as_current_span("send") as span:
        propagate.inject(headers, baggage.set_baggage("tenant", "acme"))
    return EventData("x", headers=headers), span.get_span_context()


@pytest.mark.parametrize("style", ["async", "plain", "decorated"])
async def test_a_span_continues_the_trace_in_the_headers(provider, spans, style):
    tenants = []

    def handle(self, event):
        tenants.append(baggage.get_baggage("tenant"))
        with provider.get_tracer("test").start_as_current_span("work"):
            pass
        if event.offset == 1:
            raise ValueError

    async def handle_async(self, event):
        await asyncio.sleep(0)
        handle(self, event)

    decorated = functools.wraps(handle_async)(lambda self, event: handle_async(self, event))
    hook = {"async": handle_async, "plain": handle, "decorated": decorated}[style]
    event, sender = sent_in_a_trace(provider)
    async with ProcessorHarness(
        type("H", (PartitionProcessor,), {"process_event": hook}), tracing=provider
    ) as harness:
        await harness.send([event, EventData("x", headers={"traceparent": b"\xff", "none": None})])
    _, work, first, _, second = spans.get_finished_spans()
    assert (first.parent.trace_id, first.parent.span_id) == (sender.trace_id, sender.span_id)
    assert (first.name, first.kind, work.parent) == ("process events", SpanKind.CONSUMER, first.context)
    assert (second.parent, second.status.status_code) == (None, StatusCode.ERROR)
    assert second.attributes["messaging.kafka.offset"] == 1 and tenants == ["acme", None]
    assert second.attributes["error.type"] == "ValueError"
    assert not {"error.type", "server.address"} & first.attributes.keys()


@pytest.mark.parametrize(
    ("url", "server"),
    [
        ("kafka://one.invalid:9092,two.invalid:9093", ("one.invalid", 9092)),
        ("[::1]:9094", ("::1", 9094)),
        ("local://log:1", (None, None)),
    ],
)
def test_a_span_names_the_first_broker_and_the_errors_class(provider, spans, url, server):
    namespace = parse_connection(url, "t").namespace
    context = PartitionContext(partition_id="0", topic="t", namespace=namespace, consumer_group="g", epoch=1)
    with pytest.raises(json.JSONDecodeError), span_middleware(provider, context, batched=True)(context, []):
        json.loads("")
    (span,) = spans.get_finished_spans()
    assert (span.attributes.get("server.address"), span.attributes.get("server.port")) == server
    assert span.attributes["error.type"] == "json.decoder.JSONDecodeError"


async def test_a_batchs_span_links_to_its_events_traces(provider, spans):
    class Batches(PartitionProcessor):
        async def process_events(self, events): ...

    sent = [sent_in_a_trace(provider) for _ in range(2)]
    async with ProcessorHarness(Batches, tracing=provider) as harness:
        await harness.send([*(event for event, _ in sent), EventData("x")])
    span = spans.get_finished_spans()[-1]
    assert [link.context.span_id for link in span.links] == [sender.span_id for _, sender in sent]
    assert span.parent is None and span.attributes["messaging.batch.message_count"] == 3


async def test_tracing_leaves_the_handlers_error_as_it_is(provider):
    @dataclass(frozen=True)
    class FrozenError(Exception):
        code: int

    class Handler(PartitionProcessor):
        async def process_event(self, event):
            raise FrozenError(1)

    async with ProcessorHarness(Handler, tracing=provider) as harness:
        await harness.send(numbered(1))
    assert harness.errors == [FrozenError(1)]


OFF = """
import sys
from eventproc import EventData, PartitionProcessor
from eventproc.testing import ProcessorHarness
import eventproc.monitoring
class Handler(PartitionProcessor):
    def process_event(self, event): print("handled")
with ProcessorHarness(Handler) as harness:
    harness.send_blocking(EventData("x"))
print([name for name in sys.modules if name.startswith(("opentelemetry", "prometheus"))])
"""


def test_neither_library_is_loaded_when_off():
    lines = subprocess.check_output([sys.executable, "-c", OFF], text=True).splitlines()
    assert "handled" in lines and lines[-1] == "[]"


def test_a_missing_extra_is_named(monkeypatch):
    for name in "prometheus_client", "opentelemetry.trace":
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ConfigurationError, match=r"\[tracing\]"):
        EventProcessor("memory://x", "g", recorder(), "t", tracing=True)
    with MonitoringServer(EventProcessor("memory://x", "g", recorder(), "t"), port=0) as server:
        code, body = get(server, "/metrics")
        assert code == 501 and "[metrics]" in body and get(server, "/alive")[0] == 503
