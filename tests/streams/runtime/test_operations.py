"""A StreamsApp under the command line and monitoring."""

import asyncio
import http.client
import json
import socket
from contextlib import closing, suppress

import pytest
from prometheus_client import CollectorRegistry

from eventproc import ConfigurationError, EventProcessor, FailurePolicy
from eventproc.coordination.groups import GroupReader
from eventproc.coordination.records import Checkpoint
from eventproc.coordination.resetting import reset_checkpoints
from eventproc.monitoring import MonitoringServer, PrometheusCollector
from eventproc.streams import StreamsBuilder
from tests.support import cli as support
from tests.support.cli import ended, files_under
from tests.support.helpers import recorder, until
from tests.support.servers import free_ports
from tests.support.streams import TEXT, at_rest

DEFAULT_LOG = "local"
cli = support.cli
APP = """
import os
from eventproc import EventPosition
from eventproc.streams import Serdes, StreamsApp, StreamsBuilder

builder = StreamsBuilder()
lines = builder.stream(f"{NAME}.in", key_serde=Serdes.text, value_serde=Serdes.text)
lines.flat_map_values(str.split).group_by(lambda key, word: word).count().to_stream().to(f"{NAME}.out")

def make(**options):
    return StreamsApp(builder.build(), os.environ["EVENTPROC_LOG"], NAME, **options)

service = make(load_balancing={"interval": 0.1, "lease_duration": 30}, state_dir="state")
job = lambda: make(stop_at=EventPosition.latest())
"""


@pytest.fixture
async def module(cli, bench):
    (cli.home / "app.py").write_text(f"NAME = {bench.name!r}\n{APP}")
    await bench.create()
    await bench.send("a b a", "c a")


@pytest.fixture
async def stopped(cli, bench):
    """An app that has read two events of an input with two partitions, and has another input with one."""
    await bench.create(other=1)
    await bench.send("a", "b", partition=1)
    async with (app := bench.app(dividing(bench, bench.source, bench.other))).running(cli.store):
        await at_rest(app)


def dividing(bench, *topics):
    """It fails on an empty value."""
    builder = StreamsBuilder()
    for topic in topics:
        builder.stream(topic, **TEXT).filter(lambda key, value: 1 / len(value)).to(bench.sink)
    return builder


def get(port, path):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=20)) as connection:
        connection.request("GET", path)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


async def report(cli, bench, *words, status=0):
    return await cli.report(f"--group={bench.name}", *words, status=status)


def places(report):
    return {
        (place["topic"], task["partition"]): (place["checkpoint"], place["lag"])
        for task in report["partitions"]
        for place in task["inputs"]
    }


@pytest.mark.slow
async def test_workers_share_an_app_and_each_serves_its_metrics(cli, bench, module):
    def runs_one_task(port):
        with suppress(OSError):
            lines = get(port, "/metrics")[1].splitlines()
            return sum('state="running"' in line and line.endswith(" 1.0") for line in lines) == 1

    def two_in_a_row():
        (port,) = free_ports(1)
        with suppress(OSError), socket.create_server(("127.0.0.1", port + 1)):
            return port

    port = await until(two_in_a_row)
    supervisor = cli.start("run", "app:service", "--workers=2", f"--monitor={port}")
    await until(lambda: runs_one_task(port) and runs_one_task(port + 1), timeout=60)
    await bench.output(5)
    supervisor.terminate()
    assert (await ended(supervisor)).status == 0
    await bench.counted_once("a b a c a")
    found = places(await report(cli, bench))
    assert len(found) == 4 and sum(checkpoint for checkpoint, _ in found.values()) == 2 + 5


async def test_an_app_with_a_stop_position_keeps_its_place_only_with_the_store_flag(cli, bench, module):
    assert "name a StreamsApp" in await cli.refusal("run", "app:builder")
    assert "leave out --group" in await cli.refusal("run", "app:service", "--group=g", status=2)
    await cli("run", "app:job")
    await bench.counted_once("a b a c a")
    assert not list(cli.store.list("groups/"))
    for _ in range(2):
        await cli("run", "app:job", f"--store=file://{cli.home / 'store'}")
        assert len(await bench.events()) == 10


async def test_metrics_follow_an_app_beside_a_processor(bench, manager):
    def value(name, **labels):
        labels |= {"topic": "@streams", "group": bench.name}
        return registry.get_sample_value(f"eventproc_{name}", labels)

    await bench.create(partitions=1)
    builder = StreamsBuilder()
    builder.stream(bench.source, **TEXT).group_by_key().count(name="counts")
    app, registry = bench.app(builder), CollectorRegistry()
    processor = EventProcessor(bench.url, bench.name, recorder(), bench.source)
    registry.register(PrometheusCollector(app, processor))
    assert (value("alive"), value("owned_partitions")) == (0, 0)
    await bench.send("x", key="k")
    await bench.send("y", "z")
    async with app.running(manager):
        await at_rest(app, tasks=1)
        assert value("alive") == value("healthy") == value("owned_partitions") == 1
        assert [value("partition_state", partition="0", state=s) for s in ("running", "restoring")] == [1, 0]
        assert (value("position", partition="0", input=bench.source), value("lag", partition="0")) == (3, 0)
        assert value("records_skipped_total", step="counts", reason="null key") == 2
        assert value("offsets_restored", partition="0") == 0
    async with app.running(manager):
        await at_rest(app, tasks=1)
        assert value("offsets_to_restore", partition="0") == value("offsets_restored", partition="0") == 1
    with pytest.raises(ConfigurationError, match="same application id"):
        PrometheusCollector(app, bench.app(bench.word_count()))


async def test_a_parked_task_shows_in_health_metrics_and_status(cli, bench):
    await bench.create()
    await bench.send("a", "", "b", partition=1)
    app = bench.app(dividing(bench, bench.source), on_failure=FailurePolicy(retries=0))
    reader = GroupReader(cli.store, "@streams", bench.name)

    def stored():
        record = reader.read().partitions[1].record
        return record and record.parked and record.checkpoints[bench.source].offset

    with MonitoringServer(app, port=0) as server:
        async with app.running(cli.store):
            await until(stored)
            status, body = get(server.port, "/health")
            assert (status, get(server.port, "/alive")[0]) == (503, 200)
            assert 'eventproc_errors_total{error="ZeroDivisionError"' in get(server.port, "/metrics")[1]
            shown = await report(cli, bench)
    inputs = [{"topic": bench.source, "partition": "1", "position": 1}]
    assert json.loads(body)["processors"][0]["held_up"] == {
        "1": {"state": "parked", "position": None, "inputs": inputs, "error": "ZeroDivisionError"}
    }
    (member,), task = shown["members"], shown["partitions"][1]
    assert task["owner"] == member["id"] and "ZeroDivisionError" in task["parked"]
    assert places(shown)[bench.source, 1] == (1, 2)


async def test_status_shows_each_input_that_a_task_has(cli, bench, stopped, monkeypatch):
    await bench.send("c", partition=1)
    assert (await cli("status")).rows == [["@streams", bench.name, "2"]]
    wanted = {(bench.source, 0): (0, 0), (bench.other, 0): (0, 0), (bench.source, 1): (2, 1)}
    assert places(await report(cli, bench)) == wanted
    assert ["1", "none", "(shutdown)", bench.source, "2", "1"] in [
        row[:6] for row in (await cli("status", "--group", bench.name)).rows
    ]

    await bench.log.delete_topic(bench.other)
    assert places(await report(cli, bench))[bench.source, 1] == (2, 1)
    assert f"0 of {bench.other}: the topic no longer" in (await cli("status", "--group", bench.name)).out
    assert (await report(cli, bench, "--log=memory://empty", status=1))["log_error"]
    monkeypatch.delenv("EVENTPROC_LOG")
    assert places(await report(cli, bench))[bench.source, 1] == (2, None)


async def test_checkpoint_commands_refuse_an_app_and_write_nothing(cli, bench, stopped):
    entry = {"partition": 1, "offset": 0, "identity": (await bench.log.describe(bench.source)).identity}
    export = {"format": 1, "topic": bench.source, "group": "g", "checkpoints": [entry]}
    (cli.home / "export.json").write_text(json.dumps(export))
    before = files_under(cli.home / "store")
    for words in (
        ["export"],
        ["import", "export.json"],
        ["reset", "--to=earliest"],
        ["reset", "--to=earliest", "--topic=@streams"],
        ["reset", "--to=earliest", "--topic", bench.source],
    ):
        assert "StreamsApp.delete(manager)" in await cli.refusal("checkpoints", *words, "--group", bench.name)
    assert files_under(cli.home / "store") == before


async def test_a_processors_group_may_have_an_apps_name(cli, bench, stopped):
    start = {0: {bench.source: Checkpoint(0, (await bench.log.describe(bench.source)).identity)}}
    await asyncio.to_thread(reset_checkpoints, cli.store, bench.source, bench.name, 2, start, 30)
    assert "--topic" in await cli.refusal("status", "--group", bench.name, status=2)
    await cli("checkpoints", "reset", "--group", bench.name, "--topic", bench.source, "--to=earliest")
    assert places(await report(cli, bench, "--topic=@streams"))[bench.source, 1] == (2, 0)


async def test_a_replay_names_the_apps_that_get_the_events_again(cli, bench):
    await bench.create(partitions=1)
    await bench.send("")
    policy = FailurePolicy(
        retries=0, then="dead_letter", on=(ArithmeticError,), dead_letter_topic=bench.other
    )
    async with bench.app(dividing(bench, bench.source), on_failure=policy).running(cli.store):
        await bench.output(1, bench.other)
    result = await cli("dead-letters", "replay", "--topic", bench.other, "--dry-run")
    assert f"(in this store: {bench.name})" in result.err
