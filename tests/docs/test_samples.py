"""The samples, run as a reader would run them."""

import http.client
import json
import os
import re
import signal
import sqlite3
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import psycopg
import pytest

from eventproc import EventData, EventHubClient, EventPosition
from tests import ROOT
from tests.conftest import extra, on_clouds, on_logs
from tests.support.helpers import until
from tests.support.query_server import running_server
from tests.support.servers import free_ports
from tests.support.writing import opened

pytestmark = pytest.mark.slow


@pytest.fixture
def sample(url, tmp_path):
    """Starts samples in a fresh directory. On the embedded log they get no argument, as in the README."""
    arguments = [url] if url.startswith("kafka") else []

    @contextmanager
    def start(name, **environment):
        command = [sys.executable, "-u", ROOT / "samples" / f"{name}.py", *arguments]
        with subprocess.Popen(
            command, cwd=tmp_path, env=os.environ | environment, stdout=subprocess.PIPE, text=True
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    return start


def output_of(started):
    with started as process:
        output = process.stdout.read()
        assert process.wait() == 0
    return output


def orders_until_stopped(started, pattern):
    """Count orders in the output until there are 100, then press Ctrl-C and count the rest."""

    def count(text):
        return sum(int(found[1]) if found.groups() else 1 for found in re.finditer(pattern, text))

    with started as process:
        total = 0
        while total < 100 and (line := process.stdout.readline()):
            total += count(line)
        process.send_signal(signal.SIGINT)
        total += count(process.stdout.read())
        assert process.wait() == 0
    return total


def get(port, path):
    with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
        connection.request("GET", path)
        return json.load(connection.getresponse())
    return {}


@on_logs(extra("local"), "kafka")
async def test_the_samples(sample, tmp_path):
    def nightly():
        return sum(map(int, re.findall(r": (\d+) orders", output_of(sample("nightly_job")))))

    assert "sent 100 orders" in output_of(sample("send_orders"))
    assert orders_until_stopped(sample("minimal"), r'order \{"id"') == 100
    assert orders_until_stopped(sample("batches"), r": (\d+) orders") == 100
    assert orders_until_stopped(sample("blocking"), "booked order") == 100
    assert [nightly(), nightly()] == [100, 0]

    (port,) = free_ports(1)
    with sample("web_service", PORT=str(port)) as service:
        await until(lambda: sum(get(port, "/orders").values()) == 100)
        assert get(port, "/health") == {"healthy": True, "lag": dict.fromkeys("0123", 0)}
        service.terminate()
        assert "stopped" in service.stdout.read()

    # Those that keep their place see only the new orders.
    output_of(sample("send_orders"))
    assert nightly() == orders_until_stopped(sample("batches"), r": (\d+) orders") == 100
    assert orders_until_stopped(sample("blocking"), "booked order") == 100
    with closing(sqlite3.connect(tmp_path / "data/ledger.db")) as ledger:
        assert ledger.execute("SELECT sum(cents) FROM ledger").fetchone() == (2 * sum(range(100, 200)),)


@on_logs("local")
async def test_the_blocking_sample_starts_where_retention_has_left_a_partition(sample, tmp_path):
    output_of(sample("send_orders"))
    async with opened(f"local://{tmp_path}/data/log") as log:
        await log.trim("orders", await log.resolve("orders", range(4), EventPosition.latest()))
        assert any((await log.resolve("orders", range(4), EventPosition.earliest())).values())
    output_of(sample("send_orders"))
    assert orders_until_stopped(sample("blocking"), "booked order") == 100


@on_logs("local")
def test_the_postgres_sample_counts_each_order_once_through_a_restart(sample, database):
    for _ in range(2):
        output_of(sample("send_orders"))
        started = sample("postgres_balances", DATABASE_URL=database)
        assert orders_until_stopped(started, r": (\d+) orders") == 100
    with psycopg.connect(database) as db:
        assert db.execute("SELECT sum(cents) FROM balances").fetchone() == (2 * sum(range(100, 200)),)


@on_logs("local")
async def test_the_web_service_stays_in_its_load_balancer_while_a_partition_fails(sample, tmp_path):
    output_of(sample("send_orders"))
    async with EventHubClient(f"local://{tmp_path}/data/log", "orders") as client:
        await client.send(EventData("not JSON"))
    (port,) = free_ports(1)
    with sample("web_service", PORT=str(port)):
        await until(lambda: sum(get(port, "/orders").values()) == 100 and not get(port, "/health")["healthy"])
        assert [get(port, "/ready"), get(port, "/alive")] == [{"ready": True}, {"alive": True}]


@on_logs("local")
async def test_any_worker_of_the_table_service_leads_to_each_key(sample):
    def ask(port, customer):
        """Which port has answered, or None unless with the right count."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with suppress(OSError):
            try:
                with opener.open(f"http://127.0.0.1:{port}/orders/{customer}", timeout=10) as reply:
                    return urlsplit(reply.url).port if json.load(reply)["orders"] == 10 else None
            except urllib.error.HTTPError as error:
                error.close()
                assert error.code == 503

    def answering(*ports):
        return {ask(port, f"customer-{n}") for port in ports for n in range(10)}

    output_of(sample("send_orders"))
    first, second = free_ports(2)
    with sample("table_service", PORT=str(first)):
        with sample("table_service", PORT=str(second)) as leaving:
            await until(lambda: answering(first) == answering(second) == {first, second}, 60, pause=0.2)
            leaving.terminate()
            leaving.communicate()
        await until(lambda: answering(first) == {first}, 60, pause=0.2)


@on_logs("local")
def test_the_streams_samples(sample):
    def until_line(name, wanted):
        with sample(name) as process:
            assert any(wanted in line for line in process.stdout)  # and then it is killed

    output_of(sample("send_orders"))
    until_line("word_count", "counted be: 2")
    assert orders_until_stopped(sample("enrichment"), r"order \d+: (?:25% in NO|22% in IT)") == 100
    assert orders_until_stopped(sample("sessions"), r": (\d+) orders in") == 100
    until_line("bank_balances", f"100 orders leave -{sum(range(100, 200))} cents")


def test_the_access_log_sample(sample):
    assert output_of(sample("access_log")).splitlines() == [
        "traffic: 28 in, 3 out",
        "  09:01:00 {'requests': 10, 'error_percent': 0.0}",
        "  09:02:00 {'requests': 10, 'error_percent': 30.0}",
        "  09:03:00 {'requests': 8, 'error_percent': 12.5}",
        "slowest paths: 28 in, 3 out",
        "  09:03:00 {'path': '/checkout', 'worst_ms': 3010}",
        "  09:03:00 {'path': '/search', 'worst_ms': 1380}",
        "  09:03:00 {'path': '/cart', 'worst_ms': 1204}",
        "  skipped 1 (missing field: path)",
        "  skipped 1 (missing field: ms)",
        "repeated errors: 28 in, 1 out",
        "  09:01:30 {'path': '/checkout', 'errors': 2}",
        "  skipped 1 (missing field: path)",
        "guessed password: 28 in, 1 out",
        "  09:01:09 {'ip': '203.0.113.9'}",
        "  skipped 1 (missing field: path)",
    ]


@on_logs("local")
def test_the_sql_client_sample(sample, tmp_path):
    output_of(sample("send_orders"))
    with running_server(tmp_path, log="local://data/log") as server:
        output = output_of(sample("sql_client", PORT=str(server.port)))
    assert output.count("on ten orders") == 10 and output.endswith("customer-0 stands at 1450\n")


def test_every_sample_is_run_here_and_listed():
    tests, listing = Path(__file__).read_text(), (ROOT / "samples/README.md").read_text()
    names = {path.stem for path in ROOT.glob("samples/*.py")}
    without_own_tests = {name for name in names if not Path(__file__).with_stem(f"test_{name}").exists()}
    assert [name for name in without_own_tests if f'"{name.removesuffix("_store")}' not in tests] == []
    assert [name for name in names if f"{name}.py" not in listing] == []


def test_the_sqlite_backend_passes_the_kit_in_under_80_lines(sample):
    assert "passes" in output_of(sample("sqlite_store"))
    assert len((ROOT / "samples/sqlite_store.py").read_text().splitlines()) < 80


@on_clouds("blob", "s3")
@on_logs("local")
def test_the_cloud_samples_keep_their_place(sample, cloud):
    kind = cloud.url.partition(":")[0]
    where = {
        "CONTAINER": cloud.name,
        "BUCKET": cloud.name,
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{cloud.port}",
    }
    for _ in range(2):
        output_of(sample("send_orders"))
        assert orders_until_stopped(sample(f"{kind}_store", **where), r": (\d+) orders") == 100


def test_the_demo_loses_nothing(sample):
    output = output_of(sample("demo"))
    counts = {name: int(n) for name, n in re.findall(r"^(sent|handled|lost|repeated) +(\d+)", output, re.M)}
    assert counts["lost"] == 0 and counts["handled"] == counts["sent"] + counts["repeated"]
    assert output.count("owns partitions") == 3 + 4 + 3
