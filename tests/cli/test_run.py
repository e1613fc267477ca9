"""run, alone and with workers."""

import asyncio
import os
import signal
import socket
from contextlib import suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from eventproc import EventHubClient
from eventproc.cli import main
from eventproc.coordination.groups import GroupReader
from tests.conftest import extra, on_logs
from tests.support import cli as support
from tests.support.cli import ended
from tests.support.helpers import checkpoint, fill, numbered, until
from tests.support.servers import free_ports

pytestmark = pytest.mark.slow

DEFAULT_LOG = "local"
cli = support.cli
APP = """
import asyncio, contextlib, os, signal, subprocess, time
from pathlib import Path
from checkpoint_stores import FilePartitionManager
from eventproc import *

LOG, TOPIC = os.environ["EVENTPROC_LOG"], os.environ["TOPIC"]
QUICK = {"load_balancing": {"interval": 0.2, "lease_duration": 30}, "checkpoint_interval": 0.1}

class Noting(PartitionProcessor):
    async def process_event(self, event):
        with open("handled", "a") as file:
            file.write(f"{event.partition_id} {event.offset}\\n")
        self.update_checkpoint(event)

class SlowToClose(Noting):
    async def close(self, reason):
        if reason is CloseReason.SHUTDOWN:
            await asyncio.sleep(2.5)  # longer than a hurried stop allows
            Path(f"closed-{self.partition_id}").touch()

class Hanging(Noting):
    async def process_event(self, event):
        Path("hanging").touch()
        time.sleep(3600)

class Crashing(Noting):
    async def process_event(self, event):
        await asyncio.sleep(0.002)
        if (fuse := Path(f"fuse-{event.partition_id}-{event.offset}")).exists():
            fuse.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        await super().process_event(event)

def make(factory=Noting, **options):
    return EventProcessor(LOG, "g", factory, TOPIC, **QUICK | options)

def factory(context):
    return Noting(context)

job = make(stop_at=EventPosition.latest())
own = EventHubClient(LOG, TOPIC).create_event_processor(
    "g", Noting, FilePartitionManager("own"), stop_at=EventPosition.latest()
)
service = lambda: EventProcessor("local://away", "g", Noting, TOPIC) if Path("away").exists() else make()
slow_to_close = lambda: make(SlowToClose)
hanging = lambda: make(Hanging)
crashing = lambda: make(Crashing, load_balancing={"interval": 0.2, "lease_duration": 2})
in_memory = lambda: EventProcessor("memory://x", "g", Noting, TOPIC)
def flaky():
    if Path("refuse").exists():
        Path("refuse").unlink()
        raise ConnectionRefusedError
    Path(f"child-{os.getpid()}").write_text(str(subprocess.Popen(["sleep", "100"]).pid))
    return make(load_balancing={"interval": 0.2, "lease_duration": 2})

@contextlib.asynccontextmanager
async def pool():
    if Path("no-pool").exists():
        raise RuntimeError("no pool")
    with open(f"pool-{os.getpid()}", "x") as file:
        yield file
        file.write("left")

class Pooled(Noting):
    async def close(self, reason):
        self.context.state.write("closed ")

pooled = lambda: make(Pooled, lifespan=pool)
builder = EventProcessorBuilder()
broken = lambda: {}["key"]
misconfigured = lambda: make(batch=1, idle_timeout=0)
forgetful = lambda: None
async def awaitable(): ...
"""


@pytest.fixture(autouse=True)
def app(cli, topic, monkeypatch):
    monkeypatch.setenv("TOPIC", topic)
    (cli.home / "app.py").write_text(APP)


def handled():
    lines = Path("handled").read_text().splitlines() if Path("handled").exists() else []
    return sorted(tuple(map(int, line.split())) for line in lines)


def everything(*counts):
    return [(partition, offset) for partition, count in enumerate(counts) for offset in range(count)]


async def workers(cli, topic, count):
    """Their process ids, once each of so many members owns a partition."""

    def look():
        view = GroupReader(cli.store, topic, "g").read()
        owners = [each.record and each.record.owner for each in view.partitions.values()]
        if (
            view.plan
            and owners == view.plan.topics[topic].owners
            and len(set(owners) - {None}) == len(view.members) == count
        ):
            return [int(member.record.address.split()[-1]) for member in view.members.values()]
        return None

    return await until(look, timeout=90, pause=0.1)


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("app", 2, "module:name"),
        ("app.py:job", 2, "module:name"),
        ("app:builder", 1, "partition_processor_factory is missing"),
        ("nothing:job", 1, "No module named 'nothing'"),
        ("app:nothing", 1, "has no 'nothing'"),
        ("app:LOG", 1, "gives str"),
        ("app:forgetful", 1, "gives NoneType"),
        ("app:awaitable", 1, "plain function"),
        ("app:broken", 1, "app:broken failed (app.py, line "),
        ("app:misconfigured", 1, "2 settings are wrong: batch"),
        ("app:Noting", 2, "--group"),
        ("app:factory --group g", 2, "--topic"),
        ("app:Path --group g --topic t", 1, "must give a PartitionProcessor"),
        ("app:job --group g", 2, "leave out --group"),
        ("app:job --topic-pattern t", 2, "leave out --topic-pattern"),
        ("app:Noting --group g --topic-pattern (", 2, "not a regular expression"),
        ("app:Noting --group g --topic-pattern t --topic t", 2, "not both"),
        ("app:Noting --group g --topic t,", 1, "item 2 of the list"),
        ("app:own --store file://x", 2, "leave out --store"),
        ("app:job --workers 0", 2, "1 or more"),
    ],
)
async def test_a_wrong_target_gives_one_line(cli, words, status, said):
    assert said in await cli.refusal("run", *words.split(), status=status)


async def test_a_job_ends_and_logs_to_stderr(cli, client, topic):
    await fill(client, 2, 1)
    result = await ended(cli.start("run", "app:job"))  # in this process, pytest has set up logging
    assert handled() == everything(2, 1) and checkpoint(cli.store, topic) == 2
    assert result.out == "" and "joined the group" in result.err


async def test_the_variable_does_not_displace_a_processors_own_store(cli, client):
    await fill(client, 2)
    await cli("run", "app:own")
    assert (cli.home / "own").exists() and not (cli.home / "store").exists()


@pytest.mark.parametrize("name", ["Noting", "factory"])
async def test_a_class_or_factory_runs_until_sigterm(cli, client, topic, name):
    await fill(client, 3)
    process = cli.start("run", f"app:{name}", "--topic", topic, "--group=g")
    await until(lambda: handled() == everything(3))
    process.terminate()
    assert (await ended(process)).status == 0 and checkpoint(cli.store, topic) == 3


@pytest.mark.parametrize("words", ["--topic a,b", "--topic-pattern [ab] --workers 2"])
async def test_a_class_runs_on_several_topics(cli, url, words):
    for name, count in ("a", 1), ("b", 2), ("c", 3):
        async with EventHubClient(url, name) as client:
            await fill(client, count)
    process = cli.start("run", "app:Noting", "--group=g", *words.split())
    await until(lambda: len(handled()) >= 3, timeout=90)
    process.terminate()
    assert (await ended(process)).status == 0 and handled() == [(0, 0), (0, 0), (0, 1)]
    assert [checkpoint(cli.store, name) for name in "abc"] == [1, 2, None]


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("app:job --store memory://x", 2, "a store that processes can share"),
        ("app:job", 2, "the store is missing"),
        ("app:in_memory --store file://store", 2, "a log that processes can share"),
        ("app:broken", 1, "KeyError"),
        ("app:job --store file://store", 1, "does not exist"),
        ("exits:job", 1, "exited with status 3"),
    ],
)
def test_workers_that_cannot_start_are_given_up(cli, monkeypatch, capfd, words, status, said):
    monkeypatch.delenv("EVENTPROC_STORE")
    (cli.home / "exits.py").write_text("import os; os._exit(3)")
    assert main(["run", *words.split(), "--workers=2"]) == status
    (line,) = [line for line in capfd.readouterr().err.splitlines() if "[info " not in line]
    assert said in line


@pytest.mark.extra
async def test_each_worker_has_a_lifespan_and_one_that_fails_ends_the_command(cli, client, topic):
    await fill(client, 1, 1)
    supervisor = cli.start("run", "app:pooled", "--workers=2")
    pids = await workers(cli, topic, 2)
    await until(lambda: handled() == everything(1, 1))
    supervisor.terminate()
    assert (await ended(supervisor)).status == 0
    words = [Path(f"pool-{pid}").read_text().split() for pid in pids]
    assert [each.index("left") - len(each) for each in words] == [-1, -1]
    assert sum(each.count("closed") for each in words) >= 2

    Path("no-pool").touch()
    result = await ended(cli.start("run", "app:pooled", "--workers=1"))
    assert result.status == 1
    assert "cannot start: RuntimeError: no pool; raised on entering lifespan pool" in result.err


async def test_workers_end_with_their_job(cli, client):
    await fill(client, 50, 50, 50)
    assert (await ended(cli.start("run", "app:job", "--workers=2"))).status == 0
    assert handled() == everything(50, 50, 50)


@pytest.mark.parametrize("how", ["Ctrl-C", "SIGTERM to all", "kill -9"])
async def test_workers_stop_unhurried_and_leave_no_orphan(cli, client, topic, how):
    await fill(client, 1, 1)
    supervisor = cli.start("run", "app:slow_to_close", "--workers=2", start_new_session=True)
    pids = await workers(cli, topic, 2)
    for partition in 0, 1:
        await client.create_producer(partition).send(numbered(1))
    await until(lambda: handled() == everything(2, 2))
    if how == "Ctrl-C":
        os.killpg(supervisor.pid, signal.SIGINT)
    elif how == "kill -9":
        supervisor.kill()
    else:
        for pid in supervisor.pid, *pids:
            os.kill(pid, signal.SIGTERM)
    assert (await ended(supervisor)).status == (-9 if how == "kill -9" else 0)
    assert Path("closed-0").exists() and Path("closed-1").exists()
    assert (await cli.report())["members"] == []


@pytest.mark.parametrize("how", ["two signals", "kill -9"])
async def test_a_worker_that_hangs_is_ended(cli, client, how):
    await fill(client, 1)
    supervisor = cli.start(
        "run", "app:hanging", "--workers=1", f"--stop-timeout={0 if how == 'kill -9' else 3600}"
    )
    await until(Path("hanging").exists)
    for number in [signal.SIGKILL] if how == "kill -9" else [signal.SIGTERM, signal.SIGINT]:
        supervisor.send_signal(number)
    result = await ended(supervisor)
    assert result.status == -9 if how == "kill -9" else "did not stop cleanly" in result.err


async def test_a_stopped_worker_is_replaced_through_an_outage_and_a_broken_deploy(cli, client, topic):
    await fill(client, 1)
    supervisor = cli.start("run", "app:service", "--workers=1")
    (first,) = await workers(cli, topic, 1)
    Path("away").mkdir()
    Path("away/log.sqlite3").write_text("not a database" * 100)
    os.kill(first, signal.SIGTERM)
    assert any("will be restarted" in line and "not a database" in line for line in supervisor.stderr)
    Path("away").rename("back")
    (second,) = await workers(cli, topic, 1)
    (cli.home / "app.py").write_text("oops(")
    os.kill(second, signal.SIGKILL)
    assert any("will be restarted" in line and "SyntaxError" in line for line in supervisor.stderr)


@on_logs("local", extra("kafka"))
async def test_a_worker_that_crashes_again_and_again_loses_nothing_and_status_says_why(cli, client, topic):
    await fill(client, 0, 0)
    supervisor, sent = cli.start("run", "app:crashing", "--workers=2"), 0
    steady, _ = await workers(cli, topic, 2)
    for _ in range(3):
        await workers(cli, topic, 2)
        report = await cli.report()
        victim = next(m["id"] for m in report["members"] if not m["address"].endswith(f" {steady}"))
        number = next(p["partition"] for p in report["partitions"] if p["owner"] == victim)
        Path(f"fuse-{number}-{sent + 25}").touch()
        for partition in 0, 1:
            await client.create_producer(partition).send(numbered(50))
        sent += 50
        await until(lambda end=sent: {checkpoint(cli.store, topic, n) for n in (0, 1)} == {end}, 90, 0.1)
        causes = [move["why"] for move in (await cli.report())["partitions"][number]["moves"]]
        assert f"the lease of {victim} ended" in causes
    supervisor.terminate()
    result = await ended(supervisor)
    assert result.status == 0 and result.err.count("ended by signal 9") == 3
    assert sorted(set(handled())) == everything(sent, sent)
    lines = (await cli("status", "--group=g")).out.splitlines()[-2:]
    for partition, line in zip((await cli.report())["partitions"], lines, strict=True):
        assert partition["lag"] == 0 and line.endswith(partition["moves"][-1]["why"])


async def test_each_worker_serves_its_metrics_on_its_own_port(cli, client, topic):
    def two_in_a_row():
        (port,) = free_ports(1)
        with suppress(OSError, OverflowError), socket.create_server(("127.0.0.1", port + 1)):
            return port

    def owns_one(port):
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as reply:
            return f'eventproc_owned_partitions{{group="g",topic="{topic}"}} 1.0' in reply.read().decode()

    await fill(client, 1, 1)
    port = await until(two_in_a_row)
    supervisor = cli.start("run", "app:service", "--workers=2", f"--monitor={port}")
    await workers(cli, topic, 2)
    await until(lambda: owns_one(port) and owns_one(port + 1))
    assert "another address" in await cli.refusal("run", "app:service", f"--monitor=127.0.0.1:{port}")
    supervisor.terminate()
    assert (await ended(supervisor)).status == 0


async def test_a_run_with_no_store_is_refused_before_any_event(cli, client, monkeypatch):
    await fill(client, 1)
    monkeypatch.delenv("EVENTPROC_STORE")
    assert "--store" in await cli.refusal("run", "app:job", status=2) and not handled()


async def test_a_restart_that_fails_stops_no_other_worker_and_leaves_no_child(cli, client, topic):
    await fill(client, 1, 1)
    supervisor = cli.start("run", "app:flaky", "--workers=2")
    victim, other = await workers(cli, topic, 2)
    Path("refuse").touch()
    os.kill(victim, signal.SIGKILL)
    await until(lambda: len(list(cli.home.glob("child-*"))) == 3, timeout=90)
    while victim in (running := await workers(cli, topic, 2)):
        await asyncio.sleep(0.1)
    assert other in running and not Path("refuse").exists()
    supervisor.terminate()
    assert (await ended(supervisor)).status == 0  # a child that was left would hold the pipes open
