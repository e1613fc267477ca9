"""status, checkpoints and dead-letters."""

import json
import shutil
import signal
import threading

import pytest

from checkpoint_stores import FilePartitionManager, InMemoryPartitionManager
from eventproc import (
    EventData,
    EventHubClient,
    EventProcessor,
    FailurePolicy,
    PartitionProcessor,
    StoreError,
)
from eventproc.cli import main
from eventproc.coordination.groups import GroupReader
from eventproc.coordination.records import (
    Assignment,
    AssignmentEntry,
    Checkpoint,
    Keys,
    MemberRecord,
    PartitionRecord,
    TopicAssignment,
    encode,
)
from tests import FIXTURES
from tests.conftest import on_clouds, on_logs
from tests.support import cli as support
from tests.support.cli import ended, files_under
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
from tests.support.reading import read_all
from tests.support.stored import put

DEFAULT_LOG = "local"
cli = support.cli
FORMAT_1 = FIXTURES / "format-1"
PREFIX = "eventproc.dead_letter."


def column(report, name):
    return [partition[name] for partition in report["partitions"]]


@pytest.fixture
async def done(cli, client):
    """Group g has handled all of two partitions, of 5 and 3 events."""
    await fill(client, 5, 3)
    await run_to_end(client, recorder(), cli.store)


@pytest.fixture
def old(cli):
    """The log and the store that a killed worker left."""
    shutil.copytree(FORMAT_1, cli.home, dirs_exist_ok=True)


@on_logs("local", "kafka")
async def test_status_shows_a_live_group_and_its_parked_error(cli, client, topic):
    class Picky(PartitionProcessor):
        async def process_event(self, event):
            if (event.partition_id, event.offset) == ("1", 1):
                raise ValueError("no\x1b]0;title\x07\ngood")
            self.update_checkpoint(event)

    await fill(client, 2, 4)
    options = QUICK | {"on_failure": FailurePolicy(retries=0)}
    async with EventProcessor(client, "g", Picky, **options).running(cli.store):
        await until(lambda: checkpoint(cli.store, topic) == 2 and checkpoint(cli.store, topic, 1) == 1)
        await until(lambda: stored_record(cli.store, topic, 1)["parked"])
        await until(
            lambda: not next(iter(GroupReader(cli.store, topic, "g").read().members.values())).record.healthy
        )
        report, text = await cli.report("--wait=60"), (await cli("status", "--group=g")).out
    (member,) = report["members"]
    assert (member["state"], member["healthy"]) == ("alive", False) and " pid " in member["address"]
    assert report["partitions"][1] == {
        "partition": 1,
        "owner": member["id"],
        "owner_state": "alive",
        "released_for": None,
        "checkpoint": 1,
        "end_offset": 4,
        "lag": 3,
        "load": pytest.approx(0, abs=0.1),
        "parked": "ValueError: no\x1b]0;title\x07\ngood",
        "position_error": None,
        "damaged": None,
        "moves": [column(report, "moves")[1][0] | {"epoch": 1, "to": member["id"], "why": "first claim"}],
    }
    assert r"partition 1 is parked: ValueError: no\x1b]0;title\x07\ngood" in text and "unhealthy" in text


async def test_an_owner_that_died_unnoticed_is_never_called_alive(cli, old, monkeypatch):
    monkeypatch.delenv("EVENTPROC_LOG")
    before = files_under(cli.home)
    glance, watched = await cli.report(), await cli.report("--wait=60")
    assert column(glance, "owner_state") == ["unknown"] * 2 and column(watched, "owner_state") == ["dead"] * 2
    assert watched["members"][0]["healthy"] is None
    assert column(watched, "checkpoint") == [2, 1] and column(watched, "lag") == [None, None]
    assert [move["why"] for move in column(watched, "moves")[0]] == ["first claim", "shutdown"]
    assert files_under(cli.home) == before


def test_liveness_follows_the_heartbeat_and_the_plan():
    manager, keys, now = InMemoryPartitionManager(), Keys("t", "g"), 0
    put(
        manager,
        keys.plan,
        Assignment(
            group="g", members={"a": AssignmentEntry(10, False)}, topics={"t": TopicAssignment(2, ["a", "a"])}
        ),
    )
    for number, owner in enumerate("ab"):
        put(
            manager,
            keys.partition(number),
            PartitionRecord(owner=owner, epoch=1, generation=0, checkpoints={}),
        )
    reader, seen = GroupReader(manager, "t", "g", lambda: now), []
    for time, closed in (0, False), (9, None), (9.5, False), (19, None), (20, None), (21, False), (22, True):
        now = time
        if closed is not None:
            put(manager, keys.member("a"), MemberRecord(lease_duration=10, closed=closed))
        seen.append([each.owner_state for each in reader.read().partitions.values()])
    expected = "unknown", "unknown", "alive", "alive", "dead", "alive", "dead"
    assert seen == [[state, "dead"] for state in expected]


def test_partitions_are_read_side_by_side_retried_and_not_read_twice():
    class Slow(InMemoryPartitionManager):
        def read(self, key):
            if "/partitions/" in key:
                reads.append(key)
                if len(reads) <= together.parties:
                    together.wait(60)
                    raise StoreError("slow down")
            return super().read(key)

    manager, keys, reads, together = Slow(), Keys("t", "g"), [], threading.Barrier(16)
    put(
        manager,
        keys.plan,
        Assignment(group="g", members={}, topics={"t": TopicAssignment(1000, [None] * 1000)}),
    )
    for n in range(1000):
        record = PartitionRecord(owner=None, epoch=1, generation=0, checkpoints={"t": Checkpoint(n, None)})
        manager.write(keys.partition(n), encode(record, ""), None)
    reader = GroupReader(manager, "t", "g")
    for _ in range(2):
        assert [each.checkpoint.offset for each in reader.read().partitions.values()] == list(range(1000))
    assert len(reads) == 1016 and not together.broken


@pytest.mark.parametrize("damage", [b"oops", b'{"format": 4}'])
async def test_a_damaged_record_hides_nothing_else(cli, old, damage):
    keys = Keys("Orders", "g")
    put(cli.store, keys.partition(1), damage)
    heartbeat, _ = cli.store.read(member := keys.member("201346338111-1"))
    put(cli.store, member, damage)
    report = await cli.report(status=1)
    assert column(report, "lag") == [1, None] and "partitions/1" in column(report, "damaged")[1]
    assert "member-" in report["members"][0]["damaged"]
    assert "partitions/1" in await cli.refusal("checkpoints", "export", "--group=g")
    assert "partitions/1" in await cli.refusal("checkpoints", "reset", "--group=g", "--to=0")

    put(cli.store, keys.plan, damage)
    assert (await cli("status", status=1)).rows == [["Orders", "g", "damaged"]]
    # Without the plan, nothing shows that the heartbeat carried no marks.
    assert "member-" in column(await cli.report(status=1), "damaged")[0]
    put(cli.store, member, heartbeat)
    report = await cli.report(status=1)
    assert "fleet/plan" in report["damaged"] and column(report, "checkpoint") == [2, None]
    assert "(damaged)" in (await cli("status", "--group=g", "--wait=0", status=1)).out


async def test_status_without_its_log_still_shows_the_store(cli, done):
    report = await cli.report("--log=local://typo", status=1)
    assert column(report, "checkpoint") == [5, 3] and "does not exist" in report["log_error"]
    assert not (cli.home / "typo").exists()


async def test_a_group_on_two_topics_is_shown_whole_but_changed_by_topic(cli, done, url, topic):
    async with EventHubClient(url, "other") as other:
        await fill(other, 1)
        await run_to_end(other, recorder(), cli.store)
    assert (await cli("status")).rows == [["other", "g", "1"], [topic, "g", "2"]]
    assert "--topic" in await cli.refusal("checkpoints", "reset", "--group=g", "--to=0", status=2)
    whole = await cli.report()
    assert (column(whole, "topic"), column(whole, "checkpoint")) == (["other", topic, topic], [1, 5, 3])
    assert column(await cli.report("--topic=other"), "checkpoint") == [1]


@pytest.mark.slow
async def test_watch_shows_each_change(cli, client, done):
    watching = cli.start("status", "--group=g", "--watch", "--json")
    assert column(json.loads(watching.stdout.readline()), "lag") == [0, 0]
    await client.create_producer(1).send(numbered(2))
    assert any(column(json.loads(line), "lag") == [0, 2] for line in watching.stdout)
    watching.send_signal(signal.SIGINT)
    assert (await ended(watching))[::2] == (130, "")


@on_logs("local", "kafka")
async def test_a_reset_under_live_workers_repeats_just_what_it_says(cli, client, topic, errors):
    await fill(client, 5, 5, 5, 5)
    # Nothing is stored before the handoff, so only the reset itself can know where the workers were.
    handler, options = recorder(), QUICK | {"checkpoint_interval": 3600}
    one, two = (EventProcessor(client, "g", handler, **options) for _ in range(2))
    async with one.running(cli.store, errors), two.running(cli.store, errors):
        await until(lambda: len(one.status().partitions) == len(two.status().partitions) == 2)
        for partition in range(4):
            await client.create_producer(partition).send(numbered(3))
        await until(lambda: len(handler.seen) == 32)
        spared, *chosen = sorted(one.status().partitions) + sorted(two.status().partitions)
        handler.closes.clear()

        result = await ended(
            cli.start("checkpoints", "reset", "--group=g", "--to=2", f"--partition={','.join(chosen)}")
        )
        assert result.rows == [[partition, "8", "2", "repeats", "6"] for partition in sorted(chosen)]
        assert result.status == 0 and "18 offsets repeated, 0 skipped" in result.err
        await until(lambda: len(handler.seen) == 50)
        assert sorted(partition for partition, _ in handler.closes) == sorted(chosen)
        moves = column(await cli.report(), "moves")
    assert handler.offsets(spared) == list(range(8)) and not errors
    for partition in chosen:
        assert handler.offsets(partition) == [*range(8), *range(2, 8)]
        assert moves[int(partition)][-1]["why"] == "reset"


@on_logs("local", "kafka")
async def test_a_reset_takes_each_kind_of_position(cli, client, topic):
    await client.create_topic()
    await client.send(EventData("", timestamp=n * 1000) for n in range(5))
    await run_to_end(client, recorder(), cli.store)
    for to, row in [
        ("earliest", "0 5 0 repeats 5"),
        ("1970-01-01T00:00:02Z", "0 0 2 skips 2"),
        ("2", "0 2 2 none"),
        ("latest", "0 2 5 skips 3"),
    ]:
        words, before = ["checkpoints", "reset", "--group=g", "--to", to], files_under(cli.home / "store")
        assert (await cli(*words, "--dry-run")).rows == [row.split()]
        assert files_under(cli.home / "store") == before
        assert (await cli(*words)).rows == [row.split()]
        assert checkpoint(cli.store, topic) == int(row.split()[2])


async def test_a_reset_outwaits_a_dead_owner(cli, old):
    result = await cli("checkpoints", "reset", "--group=g", "--to=1", "--partition=0")
    assert result.rows == [["0", "2", "1", "repeats", "1"]]
    assert column(await cli.report(), "checkpoint") == [1, 1]


async def test_a_wrong_reset_writes_nothing(cli, done, topic):
    before, reset = files_under(cli.home / "store"), ("checkpoints", "reset")
    assert "no group 'G'" in await cli.refusal(*reset, "--group=G", "--topic", topic, "--to=0")
    assert "outside partition 1, which runs from 0 to 3" in await cli.refusal(*reset, "--group=g", "--to=4")
    assert "no partition 2" in await cli.refusal(*reset, "--group=g", "--to=0", "--partition=2")
    assert files_under(cli.home / "store") == before


async def test_a_reset_mends_a_group_whose_topic_was_recreated_smaller(cli, done, topic, errors, monkeypatch):
    (cli.home / "saved").write_text((await cli("checkpoints", "export", "--group=g")).out)
    monkeypatch.setenv("EVENTPROC_LOG", "local://new")
    async with EventHubClient("local://new", topic) as client:
        await fill(client, 9)
        report = await cli.report()
        assert column(report, "lag") == [None, None] and all(column(report, "position_error"))
        assert "means nothing here" in await cli.refusal("checkpoints", "import", "saved")
        assert "--other-log" in await cli.refusal("checkpoints", "reset", "--group=g", "--to=earliest")
        out = (await cli("checkpoints", "reset", "--group=g", "--to=earliest", "--other-log")).out
        assert "another topic" in out and "dropped" in out
        await run_to_end(client, handler := recorder(), cli.store, errors)
    assert handler.seen == [("0", n) for n in range(9)] and not errors
    assert column(await cli.report(), "lag") == [0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("version", [1, 2])
async def test_an_export_goes_in_and_comes_out_the_same_but_for_higher_epochs(cli, old, encoding, version):
    text, store = (FORMAT_1.parent / f"format-{version}/checkpoints.json").read_text(), "--store=file://new"
    (cli.home / "saved").write_text(text, encoding)
    assert "the new group g" in (await cli("checkpoints", "import", "saved", store, "--dry-run")).err
    assert not (cli.home / "new").exists()
    await cli("checkpoints", "import", "saved", store)
    went, came = json.loads(text), json.loads((await cli("checkpoints", "export", "--group=g", store)).out)
    for before, after in zip(went["checkpoints"], came["checkpoints"], strict=True):
        assert after.pop("epoch") > before.pop("epoch", 1_000_000)
    assert came == went | {"format": 2}


@pytest.mark.parametrize("file", ["fresh", "stale", "of format 1", "without partition 1"])
async def test_epochs_rise_across_a_move_to_another_store(cli, client, done, topic, file):
    async def run(store):
        epochs = {}

        class Fenced(recorder()):
            async def initialize(self):
                epochs[self.partition_id] = self.context.epoch

        await client.create_producer(0).send(numbered(1))
        await client.create_producer(1).send(numbered(1))
        await run_to_end(client, Fenced, store)
        return epochs["0"], epochs["1"]

    for _ in range(2):
        before = await run(cli.store)
    export = json.loads((await cli("checkpoints", "export", "--group=g")).out)
    assert tuple(entry["epoch"] for entry in export["checkpoints"]) == before == (3, 3)
    if file == "stale":
        for _ in range(3):
            before = await run(cli.store)
    elif file == "of format 1":
        export["format"] = 1
        for entry in export["checkpoints"]:
            del entry["epoch"]
    elif file == "without partition 1":
        del export["checkpoints"][1]
    (cli.home / "saved").write_text(json.dumps(export))
    await cli("checkpoints", "import", "saved", "--store=file://new")
    after = await run(FilePartitionManager(cli.home / "new"))
    assert max(before) < min(after) and max(after) < 2**31


async def test_neither_an_older_file_nor_a_reset_lowers_an_epoch(cli, done, topic):
    saved = (await cli("checkpoints", "export", "--group=g")).out
    (cli.home / "older").write_text(saved)
    (cli.home / "ahead").write_text(saved.replace('"epoch": 1', f'"epoch": {2**40}'))
    for step, words in enumerate([["import", "ahead"], ["import", "older"], ["reset", "--to=0"]], 1):
        await cli("checkpoints", *words, "--group=g")
        assert stored_record(cli.store, topic)["epoch"] == 2**40 + step


@on_clouds("s3")
@on_logs("kafka")
async def test_a_group_moves_to_another_store_and_goes_on(cli, client, done, cloud):
    (cli.home / "saved").write_text((await cli("checkpoints", "export", "--group=g")).out)
    await cli("checkpoints", "import", "saved", "--store", cloud.url)
    await client.create_producer(1).send(numbered(1))
    assert column(await cli.report("--store", cloud.url), "lag") == [0, 1]
    await run_to_end(client, handler := recorder(), cloud.manager())
    assert handler.seen == [("1", 3)]


@pytest.mark.parametrize(
    ("right", "wrong", "said"),
    [
        ('"format": 1', '"format": 3', "upgrade"),
        ('"offset": 0', '"offset": 2', "outside partition 1"),
        ('"offset": 0', '"offset": -1', "checkpoints[1].offset"),
        ('"offset": 0', '"offset": "0"', "checkpoints[1].offset"),
        ('"offset": 0', '"offset": 0, "offset": 1', "'offset' twice"),
        ('"partition": 1', '"partition": 0', "partition 0 twice"),
        ('"partition": 1', '"partition": 2', "no partition 2"),
        ('a",\n      "leader_epoch": null', 'b"', "means nothing here"),
        ('"Orders"', '"orders"', "does not exist"),
        ('"Orders"', '"Orders "', "the file's topic is 'Orders '"),
        ('"g"', '"\\u001b"', "printable"),
        ("  ]\n}", "", "line 19"),
    ],
)
async def test_an_import_checks_all_before_it_writes(cli, old, right, wrong, said):
    (cli.home / "saved").write_text((FORMAT_1 / "checkpoints.json").read_text().replace(right, wrong))
    assert said in await cli.refusal("checkpoints", "import", "saved", "--store=file://new")
    assert not (cli.home / "new").exists()


def letter(topic, body, version="1", earlier=()):
    added = {"format": version, "topic": topic, "partition": "0", "offset": "0", "group": "g"}
    return EventData(body, headers=[*earlier, *((PREFIX + name, value) for name, value in added.items())])


@pytest.fixture
async def bad(url, topic):
    async with EventHubClient(url, f"{topic}-bad") as bad:
        await bad.create_topic()
        yield bad


def replay(topic, *words):
    return "dead-letters", "replay", f"--topic={topic}-bad", *words


@on_logs("local", "kafka")
async def test_a_replay_ends_although_its_events_fail_again(cli, client, bad, topic):
    class Refuser(PartitionProcessor):
        async def process_event(self, event):
            raise ValueError

    await client.create_topic(partitions=3)
    earlier = letter("elsewhere", "", earlier=[("a", b"\xff"), ("a", None)]).raw_headers
    events = [EventData(b"\x00\xff", "k", earlier), EventData(None)]
    await client.create_producer(2).send(events)
    policy = FailurePolicy(retries=0, then="dead_letter", dead_letter_topic=f"{topic}-bad")
    async with EventProcessor(client, "g", Refuser, **QUICK | {"on_failure": policy}).running(cli.store):
        await until(lambda: checkpoint(cli.store, topic, 2) == 2)
        assert "in this store: g" in (await cli(*replay(topic, "--dry-run"))).err
        assert len(await read_all(client, 2)) == 2 and not cli.store.list(
            Keys(f"{topic}-bad", "eventproc.replay").fleet
        )
        assert (await cli(*replay(topic))).rows == [[topic, "g", topic, "2"]]
        await until(lambda: checkpoint(cli.store, topic, 2) == 4)
    found = [(event.key, event.body, event.raw_headers) for event in await read_all(client, 2)]
    assert found == [(event.key, event.body, event.raw_headers) for event in events] * 2

    assert "replayed 2 letters" in (await cli(*replay(topic))).err  # those of the second failure
    assert "replayed 0 letters" in (await cli(*replay(topic))).err
    assert len(await read_all(client, 2)) == 6


async def test_a_replay_to_another_topic_leaves_the_origin_alone(cli, client, done, bad, url, topic):
    await bad.send([letter(topic, "a"), EventData("no letter"), letter("gone", "b")])
    assert "'gone' does not exist" in await cli.refusal(*replay(topic))
    assert "itself" in await cli.refusal(*replay(topic, f"--to-topic={topic}-bad"), status=2)
    async with EventHubClient(url, "retry") as retry:
        await retry.create_topic()
        said = (await cli(*replay(topic, "--to-topic=retry"))).err
        assert [event.body for event in await read_all(retry, 0)] == [b"a", b"b"]
    assert "passed over 1 event" in said and "again" not in said and len(await read_all(client, 0)) == 5


async def test_a_newer_letter_or_a_wrong_topic_stops_all(cli, client, done, bad, topic):
    await bad.send([letter(topic, "a"), letter(topic, "b", version="2")])
    assert "offset 1 has format '2'" in await cli.refusal(*replay(topic))
    assert "no dead letter" in await cli.refusal("dead-letters", "replay", "--topic", topic)
    assert len(await read_all(client, 0)) == 5 and len((await cli("status")).rows) == 1


@pytest.mark.parametrize("trouble", ["outage", "SIGTERM"])
async def test_an_interrupted_replay_loses_and_repeats_nothing(
    cli, client, done, bad, topic, monkeypatch, trouble
):
    await bad.send(letter(topic, str(n)) for n in range(1600))
    support.disturb_second_append(monkeypatch, trouble)
    assert main(replay(topic)) == (1 if trouble == "outage" else 143)
    await cli(*replay(topic))
    assert [int(event.body) for event in (await read_all(client, 0))[5:]] == list(range(1600))


@pytest.mark.slow
async def test_two_replays_at_once_send_each_letter_once(cli, client, done, bad, topic):
    await bad.send(letter(topic, str(n)) for n in range(2000))
    for process in [cli.start(*replay(topic)) for _ in range(2)]:
        assert (await ended(process)).status == 0
    assert [int(event.body) for event in (await read_all(client, 0))[5:]] == list(range(2000))
