"""Clients, managers and processors in a process that forks."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx
import pytest
from celery import Celery

from eventproc import EventData, EventHubClient, EventPosition
from tests.conftest import on_clouds, on_logs
from tests.support.helpers import until
from tests.support.query_server import running_server
from tests.support.reading import read_all

pytestmark = pytest.mark.slow

DEFAULT_LOG = "local"


async def program(*arguments, module="tests.support.forking", **environment):
    """Return what it prints. It must end well, and complain of nothing."""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-m", module, *arguments]
    done = await asyncio.to_thread(
        subprocess.run, command, env=os.environ | environment, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stderr
    assert module == "eventproc" or not done.stderr
    return done.stdout


async def texts(client):
    return [event.text() for event in await read_all(client, 0)]


@on_logs("local", "kafka")
async def test_parent_and_children_send_through_one_client(url, topic, client):
    await client.create_topic()
    rounds = {"parent": int(await program("send_while_forking", url, topic))}
    rounds |= {f"child{n}": 5 for n in range(4)}
    await client.send(EventData("last"))  # commit markers take offsets, so the end tells no count
    stored = []
    async with client.create_consumer("g", 0, EventPosition.earliest()) as consumer:
        while "last" not in stored:
            stored += [event.text() for event in await consumer.receive_batch(1000)]
    for name, count in rounds.items():
        expected = [f"{name} {how} {n}" for n in range(count) for how in ("sent", "committed")]
        assert [text for text in stored if text.startswith(name)] == expected


async def test_a_childs_events_outlast_the_parents_client(url, topic):
    async with EventHubClient(url, topic) as client:  # closed, since a third connection hides the fault
        await client.create_topic()
    await program("outlive_the_parents_client", url, topic)
    async with EventHubClient(url, topic) as client:
        assert await texts(client) == ["parent", *map(str, range(20))]


async def test_ctrl_c_while_a_fork_waits_for_a_write_loses_nothing(url, topic):
    async with EventHubClient(url, topic) as client:
        await client.create_topic()
    await program("interrupt_a_waiting_fork", url, topic)
    async with EventHubClient(url, topic) as client:
        assert await texts(client) == ["parent", "blocked", *map(str, range(20))]


async def test_only_the_parent_commits_an_open_transaction(url, topic, client):
    await client.create_topic()
    await program("fork_inside_a_transaction", url, topic)
    assert await texts(client) == ["once"]


@on_logs("local", "kafka")
async def test_a_consumer_reads_on_in_both_processes(url, topic, client):
    await client.create_topic()
    await program("read_on_in_both", url, topic)
    assert await texts(client) == ["0", "1", "2"]


@on_logs("local", "kafka")
async def test_a_running_processor_stays_the_parents(url, topic, client, tmp_path):
    await client.create_topic(partitions=2)
    await program("fork_beside_a_processor", url, topic, f"file://{tmp_path}/store")
    assert await texts(client) == ["after"]


@on_clouds("blob", "s3")
@pytest.mark.parametrize("given", ["url", "client"])
async def test_a_manager_opens_new_connections_in_a_child(cloud, given):
    await program("share_a_manager", cloud.url, given)
    assert cloud.manager().read("child")[0] == b"child 4"


async def test_a_child_neither_uses_nor_ends_its_parents_postgres_session(database):
    await program("share_a_postgres_manager", database)


async def test_a_sql_client_works_in_a_child_and_its_query_stays_the_parents(tmp_path):
    with running_server(tmp_path) as server:
        assert await program("share_a_sql_client", str(server.port)) == ""


@pytest.mark.parametrize("how", ["run()", "command", "workers"])
async def test_a_handlers_child_gets_the_usual_signal_handling(url, tmp_path, how):
    async with EventHubClient(url, "jobs") as client:
        await client.create_topic()
        await client.send([EventData("SIGTERM")] * 10 + [EventData("SIGINT")])
    environment = {"LOG": url, "ENDINGS": str(tmp_path / "endings")}
    if how == "run()":
        await program("run_signalling", **environment)
    else:
        command = ["run", "tests.support.forking:signalling", "--store", f"file://{tmp_path}/store"]
        await program(*command, *["--workers", "1"] * (how == "workers"), module="eventproc", **environment)
    assert (tmp_path / "endings").read_text().split() == ["-15"] * 10 + ["130"]


def test_objects_that_are_ready_for_a_fork_let_the_interpreter_exit_quietly():
    script = """
from eventproc.model import forks

class Connection:
    def reset(self): ...

for each in (kept := [Connection() for _ in range(50)]):
    forks.in_child(each.reset)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


@contextmanager
def prefork_server(command, url, topic, home, **options):
    environment = os.environ | {"LOG": url, "TOPIC": topic, "APP_HOME": str(home), "C_FORCE_ROOT": "1"}
    with (
        (home / "output").open("w") as output,
        subprocess.Popen(
            [sys.executable, "-m", *command],
            env=environment,
            stdout=output,
            stderr=output,
            process_group=0,
            **options,
        ) as server,
    ):
        try:
            yield server
        finally:
            server.terminate()
            try:
                status = server.wait(40)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(server.pid, signal.SIGKILL)
    output = (home / "output").read_text()
    assert status == 0, output
    assert not any(sign in output for sign in ("Traceback", "SIGKILL", "TIMEOUT")), output


async def check_handled_once_by(server, bodies, home):
    def handled():
        return (home / "handled").read_text().splitlines()

    await until(lambda: len(handled()) > len(bodies))
    assert sorted(handled()) == sorted(f"{server.pid} {body}" for body in ["loaded", *bodies])


@on_logs("local", "kafka")
async def test_gunicorn_with_preload(url, topic, client, tmp_path):
    await client.create_topic()
    await client.close()
    bodies = [str(n) for n in range(30)]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = ["gunicorn", "--preload", "--workers=2", "--max-requests=5", "--no-control-socket"]
        command += [f"--bind=fd://{listener.fileno()}", "tests.support.prefork_app:web"]
        with prefork_server(command, url, topic, tmp_path, pass_fds=[listener.fileno()]) as server:
            address = f"http://127.0.0.1:{listener.getsockname()[1]}"
            async with httpx.AsyncClient(base_url=address, timeout=30, trust_env=False) as web:
                replies = [(await web.get(f"/?{body}")).raise_for_status() for body in bodies]
            await check_handled_once_by(server, bodies, tmp_path)
    assert len({reply.text for reply in replies}) >= 6  # workers ended, and others were forked
    async with EventHubClient(url, topic) as client:
        assert await texts(client) == ["loaded", *bodies]


@on_logs("local", pytest.param("kafka", marks=pytest.mark.extra))
async def test_celery_with_its_prefork_pool(url, topic, client, tmp_path):
    await client.create_topic()
    await client.close()
    bodies, queue, done = [str(n) for n in range(12)], tmp_path / "queue", tmp_path / "done"
    queue.mkdir(), done.mkdir()
    folders = {"data_folder_in": queue, "data_folder_out": queue, "control_folder": tmp_path / "control"}
    with Celery(broker="filesystem://", broker_transport_options=folders) as tasks:
        for body in bodies:
            tasks.send_task("send", [body])
    command = ["celery", "--app=tests.support.prefork_app:tasks", "worker", "--pool=prefork"]
    command += ["--concurrency=2", "--max-tasks-per-child=3", "--without-mingle", "--without-gossip"]
    with prefork_server(command, url, topic, tmp_path) as server:
        await until(lambda: len(os.listdir(done)) == len(bodies), timeout=60)
        await check_handled_once_by(server, bodies, tmp_path)
    assert len({name.split()[1] for name in os.listdir(done)} - {str(server.pid)}) >= 4
    async with EventHubClient(url, topic) as client:
        assert sorted(await texts(client)) == sorted(["loaded", *bodies])
