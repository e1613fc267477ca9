"""The release, installed from this repository's history, writes data that the current code goes on from.

Its samples also run, unchanged, on the current code.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from checkpoint_stores import FilePartitionManager
from eventproc.coordination.groups import GroupReader, list_groups
from eventproc.ksql import BlockingClient, ClientOptions, KsqlError
from tests import FIXTURES
from tests.conftest import extra, on_clouds
from tests.support.servers import free_ports
from tests.support.sql import eventually

pytestmark = pytest.mark.slow

SHOP = Path(__file__).with_name("shop.py")
PLACES = {"EVENTPROC_LOG": "local://data/log", "EVENTPROC_STORE": "file://data/store"}


class Python:
    """Runs programs in one directory, on the current code or else on `packages` alone."""

    def __init__(self, home, packages=None):
        self.home = home
        self._command = [sys.executable, "-u", *["-S"] * bool(packages)]
        self._variables = PLACES | ({"PYTHONPATH": str(packages)} if packages else {})

    @contextmanager
    def start(self, *words, env=(), **options):
        options |= {
            "cwd": self.home,
            "env": os.environ | self._variables | dict(env),
            "stdout": subprocess.PIPE,
        }
        with subprocess.Popen([*self._command, *words], text=True, **options) as process:
            try:
                yield process
            finally:
                process.kill()

    def run(self, *words, stdin=""):
        with self.start(*words, stdin=subprocess.PIPE) as process:
            output, _ = process.communicate(stdin)
        assert process.returncode == 0
        return output

    def cli(self, line, stdin=""):
        return self.run("-m", "eventproc", *line.split(), stdin=stdin)

    @contextmanager
    def server(self, *flags):
        """Yields its port."""
        with self.start("-m", "eventproc", "serve", "--port=0", *flags, stderr=subprocess.STDOUT) as server:
            yield int(next(line for line in server.stdout if line.startswith("listening")).rpartition(":")[2])
            server.terminate()
            server.communicate()
            assert server.returncode == 0


def run_shop(python, first_order):
    python.run(SHOP, str(first_order))
    return json.loads((python.home / "results.json").read_text())


@pytest.fixture(scope="module")
def written(release, tmp_path_factory):
    """A directory in which the release has run the shop once, and has exported its checkpoints."""
    old = Python(tmp_path_factory.mktemp("release"), release / "packages")
    first = run_shop(old, first_order=0)
    assert Path(first["code"]).is_relative_to(release) and len(first["billed"]) == 99
    (old.home / "export.json").write_text(old.cli("checkpoints export --group billing"))
    return old.home


@pytest.fixture
def upgraded(written, tmp_path):
    return Python(shutil.copytree(written, tmp_path / "home"))


RELEASED_WORKER = """
from checkpoint_stores import FilePartitionManager
from eventproc import EventPosition, EventProcessor, PartitionProcessor

class Printing(PartitionProcessor):
    async def process_event(self, event):
        print("handled", event.offset)
        self.update_checkpoint(event)

processor = EventProcessor("local://log", "g", Printing, "Orders", stop_at=EventPosition.latest())
processor.run(FilePartitionManager("store-with-skip"), lambda error, _: print("handled", error))
"""


def test_a_released_worker_ignores_a_request_to_skip(release, tmp_path):
    for name in "log", "store-with-skip":
        shutil.copytree(FIXTURES / "format-1" / name, tmp_path / name)
    old = Python(tmp_path, release / "packages")
    assert "cannot bill this" in old.cli("status --store file://store-with-skip --log local://log --group g")
    assert re.findall("^handled (.*)", old.run("-c", RELEASED_WORKER), re.MULTILINE) == ["1", "2"]


@pytest.mark.parametrize("local_state", ["kept", "lost"])
def test_a_processor_a_topology_and_a_query_resume(upgraded, release, local_state):
    if local_state == "lost":  # so it is restored from the release's changelogs
        shutil.rmtree(upgraded.home / "data/state")
    second = run_shop(upgraded, first_order=100)
    assert not Path(second["code"]).is_relative_to(release)
    assert second["billed"] == [n for n in range(100, 200) if n != 107]
    assert second["latest"] == {
        **{f"sum c{n}": 500 for n in range(4)},
        **{f"max c{n}": 196 + n for n in range(4)},
        **{f"hour c{n}": 50 for n in range(4)},
        "parity odd": 100,
        "parity even": 100,
    }
    assert second["batches"] == [{"orders": 60, "cents": 600}] * 3


def test_an_export_is_imported(upgraded):
    upgraded.cli("checkpoints import export.json --group copy")
    exported = json.loads((upgraded.home / "export.json").read_text())["checkpoints"]
    partitions = json.loads(upgraded.cli("status --group copy --json"))["partitions"]
    imported = {each["partition"]: each["checkpoint"] for each in partitions}
    assert imported == {each["partition"]: each["offset"] for each in exported}
    assert sum(imported.values()) == 100


def test_a_dead_letter_is_replayed(upgraded):
    upgraded.cli("topics create again")
    upgraded.cli("dead-letters replay --topic bad --to-topic again")
    event = json.loads(upgraded.cli("tail --topic again --no-follow"))
    assert (event["key"], json.loads(event["body"])) == ("c3", {"id": 7, "cents": 10})


def test_a_server_keeps_its_users_catalog_and_tables(release, tmp_path):
    def sell(client, cents, total):
        client.insert_into("sales", {"shop": "a", "cents": cents})
        eventually(
            lambda: [row.values for row in client.execute_query("SELECT * FROM totals;")], [["a", total]]
        )

    def login(port, password="secret"):
        return BlockingClient(ClientOptions(port=port, basic_auth=("ann", password)))

    old, new = Python(tmp_path, release / "packages"), Python(tmp_path)
    old.cli("users add ann --role admin --users users.json", stdin="secret\n")
    with old.server("--users=users.json") as port, login(port) as client:
        client.execute_statement(
            "CREATE STREAM sales (shop STRING KEY, cents BIGINT) WITH (KAFKA_TOPIC='sales', PARTITIONS=2);"
            "CREATE TABLE totals AS SELECT shop, SUM(cents) AS cents FROM sales GROUP BY shop;"
        )
        sell(client, 100, total=100)
    schema = old.cli("schemas get sales")
    with new.server("--users=users.json") as port, login(port) as client, login(port, "wrong") as stranger:
        sell(client, 23, total=123)
        with pytest.raises(KsqlError, match="password"):
            stranger.list_streams()
    assert new.cli("schemas get sales") == schema


def test_a_released_query_is_replaced_with_its_columns_and_the_release_then_stops(release, tmp_path):
    def values(client, name):
        return [row.values for row in client.execute_query(f"SELECT * FROM {name};")]

    # A new query would order the first otherwise, and refuse the second for its two keys.
    moved = "STREAM moved AS SELECT *{} FROM parcels PARTITION BY zip;"
    sized = "STREAM sized AS SELECT id, id AS copy, LOG(grams){} FROM parcels;"
    parcel = {"id": "a", "zip": 1, "grams": 100, "dest": {"zip": 2}}
    old, new = Python(tmp_path, release / "packages"), Python(tmp_path)
    with old.server() as port, BlockingClient(ClientOptions(port=port)) as client:
        client.execute_statement(
            "CREATE STREAM parcels (id STRING KEY, zip INT, grams INT, dest STRUCT<zip INT>) WITH "
            f"(PARTITIONS = 1); CREATE {moved.format('')} CREATE {sized.format('')}"
        )
    with new.server() as port, BlockingClient(ClientOptions(port=port)) as client:
        client.execute_statement(
            f"CREATE OR REPLACE {moved.format(', 7')} CREATE OR REPLACE {sized.format(', dest->zip')}"
        )
        client.insert_into("parcels", parcel)
        eventually(lambda: values(client, "moved"), [[1, "a", 100, {"ZIP": 2}, 7]])
        eventually(lambda: values(client, "sized"), [["a", "a", 2.0, 2]])
    with old.start("-m", "eventproc", "serve", "--port=0", stderr=subprocess.STDOUT) as server:
        output, _ = server.communicate(timeout=60)
    assert server.returncode and "has format 2" in output and "upgrade eventproc" in output


@pytest.mark.extra
def test_a_server_shares_no_heartbeat_while_a_released_one_runs_the_query(release, tmp_path):
    """The upgrade steps say to stop the released servers first. One that is overlooked must do no harm."""

    def sell(port, total):
        with BlockingClient(ClientOptions(port=port)) as client:
            for shop in "abcdefgh":
                client.insert_into("sales", {"shop": shop})
            eventually(
                lambda: sorted(row.values for row in client.execute_query("SELECT * FROM totals;")),
                [[shop, total] for shop in "abcdefgh"],
            )

    def view():
        (entry,) = list_groups(manager)
        return GroupReader(manager, entry.topic, entry.group).read()

    def owners():
        return len({it.record and it.record.owner for it in view().partitions.values()} - {None})

    old, new, lease = Python(tmp_path, release / "packages"), Python(tmp_path), "--lease-duration=4"
    manager = FilePartitionManager(tmp_path / "data/store")
    with ExitStack() as released:
        old_port = released.enter_context(old.server(lease))
        with BlockingClient(ClientOptions(port=old_port)) as client:
            client.execute_statement(
                "CREATE STREAM sales (shop STRING KEY) WITH (KAFKA_TOPIC='sales', PARTITIONS=4);"
                "CREATE TABLE totals AS SELECT shop, COUNT(*) AS n FROM sales GROUP BY shop;"
            )
        sell(old_port, 1)
        with new.server(lease, "--state-dir=new") as port:
            eventually(owners, 2)
            sell(port, 2)
            sell(old_port, 3)
            assert [it.record.format for it in view().members.values()] == [1, 1]
            released.close()
            eventually(lambda: [it.record and it.record.format for it in view().members.values()], [3])
            sell(port, 4)
    assert (view().plan.format, view().members, manager.list("hosts/")) == (1, {}, {})


#: The samples that report on orders: a pattern that matches each order, or their number.
ORDERS = {
    "minimal": r'order \{"id"',
    "batches": r": (\d+) orders",
    "nightly_job": r": (\d+) orders",
    "blocking": "booked order",
    "enrichment": r"order \d+: (?:25% in NO|22% in IT)",
    "sessions": r": (\d+) orders in",
}
#: For the others, a line that shows that they worked.
ENDLESS = {"word_count": "counted be: 2", "bank_balances": "100 orders leave -14950 cents"}
FINITE = {"sqlite_store": "passes", "access_log": "'ip': '203.0.113.9'", "demo": r"^lost +0$"}
#: These have tests of their own.
SPECIAL = {"send_orders", "web_service", "sql_client", "blob_store", "s3_store"}


@pytest.fixture
def samples(release):
    found = {path.stem: path for path in release.glob("source/samples/*.py")}
    assert found.keys() == {*ORDERS, *ENDLESS, *FINITE, *SPECIAL}
    return found


@pytest.fixture
def current(samples, tmp_path):
    """The current code, in a directory with the samples' 100 orders."""
    python = Python(tmp_path)
    assert "sent 100 orders" in python.run(samples["send_orders"])
    return python


def orders_in(output, pattern):
    """Reads until it has counted 100."""
    total = 0
    while total < 100 and (line := output.readline()):
        total += sum(int(found[1]) if found.groups() else 1 for found in re.finditer(pattern, line))
    return total


# The release's sessions sample gives no grace, so it now waits 2 minutes.
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.extra] * (name == "sessions")) for name in ORDERS]
)
def test_a_sample_handles_every_order(current, samples, name):
    with current.start(samples[name]) as process:
        assert orders_in(process.stdout, ORDERS[name]) == 100


@pytest.mark.parametrize("name", ENDLESS)
def test_an_endless_sample_reaches_its_result(current, samples, name):
    with current.start(samples[name]) as process:
        assert any(ENDLESS[name] in line for line in process.stdout)


@pytest.mark.parametrize("name", [extra(name) if name == "demo" else name for name in FINITE])
def test_a_finite_sample_ends_with_its_result(current, samples, name):
    assert re.search(FINITE[name], current.run(samples[name]), re.MULTILINE)


@on_clouds("blob", "s3")
def test_a_cloud_sample(current, samples, cloud):
    env = {
        "CONTAINER": cloud.name,
        "BUCKET": cloud.name,
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{cloud.port}",
    }
    with current.start(samples[f"{cloud.url.partition(':')[0]}_store"], env=env) as process:
        assert orders_in(process.stdout, r": (\d+) orders") == 100


def test_the_web_service_sample(current, samples):
    def counted():
        with suppress(httpx.TransportError):
            return sum(httpx.get(f"http://127.0.0.1:{port}/orders", trust_env=False).json().values())

    (port,) = free_ports(1)
    with current.start(samples["web_service"], env={"PORT": str(port)}):
        eventually(counted, 100)


def test_the_sql_client_sample(current, samples):
    with current.server() as port, current.start(samples["sql_client"], env={"PORT": str(port)}) as process:
        assert process.stdout.read().endswith("customer-0 stands at 1450\n")
