"""Two servers on one log and store, under kill -9."""

import contextlib
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter

import httpx
import pytest

from checkpoint_stores import FilePartitionManager
from eventproc.coordination.groups import GroupReader
from eventproc.coordination.records import HOSTED_FORMAT
from tests.conftest import on_logs
from tests.support.query_server import running_server
from tests.support.servers import freeze
from tests.support.sql import Wire, eventually

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("SERVER_KILLS", 2))


@pytest.fixture
def start(url, tmp_path):
    """Each server has a directory of its own, as on a machine of its own."""
    numbers = itertools.count()

    def start():
        home, store = tmp_path / str(next(numbers)), f"file://{tmp_path}/store"
        server = stack.enter_context(running_server(home, "--lease-duration=4", log=url, store=store))
        server.wire = stack.enter_context(Wire(server))
        return server

    with contextlib.ExitStack() as stack:
        yield start


def status_counts(server):
    return [each["statusCount"] for each in server.wire.ksql("SHOW QUERIES;")[0]["queries"]]


@pytest.mark.timeout(120 + 60 * KILLS)
@on_logs("kafka")
def test_tables_stay_exact_when_either_server_is_killed(start, topic):
    servers, rng, sent = [start(), start()], random.Random(0), []
    now = int(time.time() * 1000)  # Kafka would soon delete and compact records of long ago
    servers[0].wire.ksql(
        f"""CREATE STREAM sales (id INT KEY, shop STRING, price DECIMAL(9, 2), t BIGINT)
            WITH (KAFKA_TOPIC = '{topic}', PARTITIONS = 4, TIMESTAMP = 't');
        CREATE TABLE takings WITH (KAFKA_TOPIC = '{topic}-takings') AS
            SELECT shop, COUNT(*) AS n, SUM(price) * 100 AS cents FROM sales GROUP BY shop;
        CREATE TABLE seconds WITH (KAFKA_TOPIC = '{topic}-seconds') AS
            SELECT shop, COUNT(*) AS n FROM sales WINDOW TUMBLING (SIZE 1 SECOND) GROUP BY shop;"""
    )

    def sell(server):
        rows = [
            {"id": n, "shop": f"s{rng.randrange(20)}", "price": rng.randrange(10_000) / 100, "t": now + n}
            for n in range(len(sent), len(sent) + 100)
        ]
        assert {each["status"] for each in server.wire.insert("sales", rows)} == {"ok"}
        sent.extend(rows)

    def check(server):
        counts, cents = Counter(row["shop"] for row in sent), Counter()
        for row in sent:
            cents[row["shop"]] += round(row["price"] * 100)
        wanted = [[shop, counts[shop], cents[shop]] for shop in sorted(counts)]
        eventually(lambda: sorted(server.wire.rows("SELECT * FROM takings;")), wanted)
        windows = Counter((row["shop"], row["t"] // 1000 * 1000) for row in sent)
        wanted = sorted([*place, count] for place, count in windows.items())
        eventually(lambda: sorted(server.wire.rows("SELECT shop, WINDOWSTART, n FROM seconds;")), wanted)

    def owners(server):
        groups = server.wire.call("/admin/v2/queries")["queries"]
        return min(sum(share["tasks"] > 0 for share in each["servers"].values()) for each in groups)

    for victim in itertools.islice(itertools.cycle([0, 1]), KILLS):
        survivor = servers[1 - victim]
        eventually(lambda survivor=survivor: sell(survivor) or owners(survivor), 2)
        killer = threading.Timer(rng.uniform(0.1, 0.5), servers[victim].kill)
        killer.start()
        while killer.is_alive():
            sell(survivor)
        sell(survivor)
        check(survivor)
        servers[victim] = start()
        check(servers[victim])
    # Each sale has changed its shop's row once: none twice, and none not at all.
    changes = servers[0].wire.rows(f"SELECT shop, n FROM takings EMIT CHANGES LIMIT {len(sent)};")
    assert len(set(map(tuple, changes))) == len(sent)


@on_logs("local")
def test_a_lone_server_resumes_after_kill_9(start):
    server = start()
    server.wire.ksql(
        """CREATE STREAM s (k STRING KEY) WITH (PARTITIONS = 2); INSERT INTO s VALUES ('a'), ('b');
        CREATE TABLE t AS SELECT k, COUNT(*) FROM s GROUP BY k;"""
    )
    eventually(lambda: server.wire.rows("SELECT * FROM t;"), [["a", 1], ["b", 1]])
    with server.wire.pushed("SELECT * FROM s EMIT CHANGES;") as (_, rows), pytest.raises(httpx.HTTPError):
        server.wire.insert("s", [{"k": "a"}])
        server.kill()
        list(rows)
    server = start()
    eventually(lambda: server.wire.rows("SELECT * FROM t;"), [["a", 2], ["b", 1]])
    eventually(lambda: server.wire.names("QUERIES"), ["CTAS_T_1"])


@pytest.mark.extra
@on_logs("local", "kafka")
def test_idle_queries_are_taken_over_after_kill_9(start, topic, tmp_path):
    def formats():
        groups = [each["group"] for each in one.wire.call("/admin/v2/queries")["queries"]]
        views = [
            GroupReader(FilePartitionManager(tmp_path / "store"), "@streams", it).read() for it in groups
        ]
        return [member.record and member.record.format for view in views for member in view.members.values()]

    one, other = start(), start()
    one.wire.ksql(
        f"""CREATE STREAM s (k STRING KEY) WITH (KAFKA_TOPIC = '{topic}', PARTITIONS = 4);
        CREATE TABLE t WITH (KAFKA_TOPIC = '{topic}-t') AS SELECT k, COUNT(*) FROM s GROUP BY k;
        CREATE TABLE u WITH (KAFKA_TOPIC = '{topic}-u') AS SELECT k, COUNT(*) FROM s GROUP BY k;"""
    )
    for count in 1, 2:
        one.wire.insert("s", [{"k": key} for key in "abcdefgh"])
        for table in "t", "u":
            text = f"SELECT * FROM {table};"
            eventually(lambda text=text: sorted(one.wire.rows(text)), [[key, count] for key in "abcdefgh"])
        if count == 1:
            eventually(formats, [HOSTED_FORMAT] * 4)
            other.kill()


@pytest.mark.extra
@on_logs("local")
def test_commands_tell_an_idle_server_from_a_dead_one(start, url, topic, tmp_path):
    def run(*words):
        command = [
            sys.executable,
            "-m",
            "eventproc",
            *words,
            "--log",
            url,
            f"--store=file://{tmp_path}/store",
        ]
        return subprocess.run(command, capture_output=True, text=True)

    def states():
        return [each["state"] for each in json.loads(run("status", *app, "--json").stdout)["members"]]

    server, manager = start(), FilePartitionManager(tmp_path / "store")
    server.wire.ksql(
        f"""CREATE STREAM s (k STRING KEY) WITH (KAFKA_TOPIC = '{topic}', PARTITIONS = 2);
        CREATE TABLE t WITH (KAFKA_TOPIC = '{topic}-t') AS SELECT k, COUNT(*) FROM s GROUP BY k;"""
    )
    group = server.wire.call("/admin/v2/queries")["queries"][0]["group"]
    app, reader = ["--topic=@streams", f"--group={group}"], GroupReader(manager, "@streams", group)
    eventually(lambda: [it.record and it.record.format for it in reader.read().members.values()], [3])
    assert states() == ["alive"]
    assert "stop all its workers first" in run("groups", "delete", *app, "--yes").stderr
    assert (doctor := run("doctor")).returncode == 0, doctor.stdout
    server.kill()
    assert states() == ["dead"]
    assert (deletion := run("groups", "delete", *app, "--yes")).returncode == 0, deletion.stderr
    assert not manager.list("groups/")


@on_logs("local")
def test_any_server_answers_any_request(start):
    one, other = start(), start()
    replies = []

    def create(server, name):
        text = f"CREATE STREAM {name} (n INT) WITH (PARTITIONS = 1);"
        replies.append(server.wire.post("/ksql", json={"ksql": text}))

    racers = [threading.Thread(target=create, args=(it, f"s{n}")) for n in range(8) for it in (one, other)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert sorted(each.json()[0]["commandSequenceNumber"] for each in replies if each.is_success) == [
        *range(8)
    ]
    assert all("already exists" in each.text for each in replies if not each.is_success)

    with one.wire.pushed("SELECT * FROM s0 EMIT CHANGES;") as (header, rows):
        assert other.wire.names("QUERIES") == [header["queryId"]]
        other.wire.insert("s0", [{"n": 1}])
        assert next(rows) == [1]
        other.wire.call("/close-query", {"queryId": header["queryId"]})
        assert list(rows) == []


@on_logs("local")
def test_a_server_that_slept_through_a_terminate_does_not_run_the_query_again(start):
    one, other = start(), start()
    one.wire.ksql("CREATE STREAM s (n INT) WITH (PARTITIONS = 2); CREATE STREAM copy AS SELECT * FROM s;")
    eventually(lambda: status_counts(one), [{"RUNNING": 2}])
    one.wire.insert("s", [{"n": 1}, {"n": 2}])
    eventually(lambda: sorted(one.wire.rows("SELECT * FROM copy;")), [[1], [2]])
    assert freeze(other.process)
    one.wire.ksql("TERMINATE ALL;")
    other.process.send_signal(signal.SIGCONT)
    other.wire.insert("s", [{"n": 3}])
    assert other.stop() == 0
    assert sorted(one.wire.rows("SELECT * FROM copy;")) == [[1], [2]]
