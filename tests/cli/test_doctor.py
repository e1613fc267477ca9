"""`eventproc doctor`."""

import asyncio

import pytest

from checkpoint_stores import FilePartitionManager
from eventproc import EventData, EventPosition, EventProcessor, FailurePolicy, PartitionProcessor
from eventproc.coordination.groups import GroupReader
from eventproc.coordination.records import Assignment, AssignmentEntry, Keys, MemberRecord, TopicAssignment
from eventproc.logs import codec
from eventproc.query import QueryEngine
from eventproc.query.catalog.store import CatalogStore
from tests.conftest import on_logs
from tests.server.test_admin_api import parked_group
from tests.support import cli as support
from tests.support.helpers import QUICK, fill, until
from tests.support.servers import reserved_ports
from tests.support.writing import opened

cli = support.cli


async def findings(cli, *words, status):
    (report,) = (await cli("doctor", "--json", *words, status=status)).values
    assert all(each["fix"] or each["level"] == "ok" for each in report["findings"])
    return {(each["level"], each["area"]): f"{each['text']} {each['fix']}" for each in report["findings"]}


@on_logs("local")
async def test_a_sound_system_and_then_its_schemas_faults(cli, client):
    await client.create_topic()
    QueryEngine(partition_manager=cli.store).open_target("t", {"a": "integer"})
    before = cli.store.list("")
    areas = "broker", "store", "leases", "checkpoints", "schemas"
    assert list(await findings(cli, status=0))[:-1] == [("ok", each) for each in areas]
    assert cli.store.list("") == before
    cli.store.delete(*cli.store.list("catalog/topics/topic-t/spare"))
    assert "a new spare" in (await findings(cli, status=0))["warning", "schemas"]
    cli.store.delete(*cli.store.list("catalog/topics/topic-t/schema"))
    cli.store.write("catalog/commands/0000000000", b"?", None)
    found = await findings(cli, status=1)
    assert (
        "schemas repair t" in found["error", "schemas"] and "commands/0000000000" in found["error", "queries"]
    )


@on_logs("local")
@pytest.mark.parametrize(
    ("name", "is_built", "level", "words"),
    [
        ("compiled", True, "ok", "the compiled codec is in use"),
        ("python", True, "warning", "unset EVENTPROC_CODEC"),
        ("python", False, "warning", "install a C compiler"),
    ],
)
async def test_it_says_which_codec_is_in_use(cli, monkeypatch, name, is_built, level, words):
    monkeypatch.setattr(codec, "NAME", name)
    monkeypatch.setattr(codec, "IS_BUILT", is_built)
    assert words in (await findings(cli, status=1))[level, "codec"]


@on_logs("local")
async def test_parked_partitions_lost_positions_and_dead_workers(cli, url):
    group = parked_group(url, cli.home / "store")
    await asyncio.to_thread(group.__enter__)
    try:
        async with asyncio.timeout(60):
            while not (await cli("status", "--group=a/b c", "--json")).values[0]["partitions"][0]["parked"]:
                await asyncio.sleep(0.05)
        assert "cannot bill this" in (await findings(cli, status=1))["error", "checkpoints"]
    finally:
        await asyncio.to_thread(group.__exit__, None, None, None)
    async with opened(url) as log:
        await log.trim("bills", await log.resolve("bills", [0], EventPosition.latest()))
    keys, stored = Keys("bills", "gone"), CatalogStore(cli.store)
    stored.write(keys.member("m"), MemberRecord(lease_duration=0.1, closed=False, address="there"), None)
    plan = Assignment(
        group="gone",
        members={"m": AssignmentEntry(0.1, False)},
        topics={"bills": TopicAssignment(2, ["m"] * 2)},
    )
    stored.write(keys.plan, plan, None)
    found = await findings(cli, status=1)
    assert "checkpoints reset --topic=bills '--group=a/b c' --partition=0" in found["error", "checkpoints"]
    assert "the worker on there has died start a worker" in found["warning", "leases"]


async def test_a_broker_that_is_away_and_a_store_that_ignores_conditions(cli, monkeypatch):
    QueryEngine(partition_manager=cli.store).open_target("t")
    write = FilePartitionManager.write
    monkeypatch.setattr(FilePartitionManager, "write", lambda *args: write(*args) or "stored anyway")
    with reserved_ports(1) as (port,):
        found = await findings(cli, f"--log=kafka://127.0.0.1:{port}", status=1)
    assert "that the broker runs" in found["error", "broker"]
    assert "conditional writes" in found["error", "store"] and ("ok", "schemas") in found


@on_logs("local")
async def test_a_shared_error_is_said_once_and_skip_is_only_for_an_event_at_fault(cli, client, topic):
    class Handler(PartitionProcessor):
        async def process_event(self, event):
            if event.partition_id == "2":
                raise KeyError("cents")
            await self.send(EventData("a"), topic="typo")

    def parked():
        records = [each.record for each in GroupReader(cli.store, topic, "g").read().partitions.values()]
        return sum(bool(record and record.parked) for record in records)

    await fill(client, 1, 1, 1)
    processor = EventProcessor(client, "g", Handler, **QUICK | {"on_failure": FailurePolicy(retries=0)})
    async with processor.running(cli.store):
        await until(lambda: parked() == 3)
        (report,) = (await cli("doctor", "--json", status=1)).values
    shared, own = (each for each in report["findings"] if each["area"] == "checkpoints")
    assert "partitions 0, 1 are parked by TopicNotFoundError" in shared["text"]
    assert "partition 2 is parked by KeyError" in own["text"]
    assert "checkpoints skip" not in shared["fix"] and "checkpoints skip" in own["fix"]
