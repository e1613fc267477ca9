"""What persistent queries share while they are idle, and that they stay apart."""

import json
import threading
from collections import Counter

import pytest

from checkpoint_stores import InMemoryPartitionManager
from eventproc.coordination.groups import GroupReader
from eventproc.coordination.records import HOSTED_FORMAT
from eventproc.query.catalog.store import CatalogStore
from eventproc.server.engine import peers
from tests.conftest import on_clouds, on_logs
from tests.support.helpers import until
from tests.support.inside_server import inside_server


class Watched(InMemoryPartitionManager):
    """Notes each request about a group or a host."""

    def __init__(self):
        super().__init__()
        self.requests = []

    def read(self, key):
        self._note("read", key)
        return super().read(key)

    def list(self, prefix):
        self._note("list", prefix)
        return super().list(prefix)

    def write(self, key, data, version):
        self._note("write", key)
        return super().write(key, data, version)

    def _note(self, method, key):
        if not key.startswith("catalog/"):
            self.requests.append((method, key.split("/")[0]))

    def last_beats(self, count):
        """The requests since that many writes of hosts' records ago."""
        beats = [n for n, each in enumerate(self.requests) if each == ("write", "hosts")]
        return Counter(self.requests[beats[-count] :] if len(beats) >= count else [("too", "few")])

    def is_quiet(self):
        """Whether the last beats were all that it was asked for."""
        last = self.last_beats(4)
        shared = {("write", "hosts"), ("read", "hosts"), ("list", "groups")}
        return last.keys() <= shared and last["list", "groups"] <= 5


async def create(server, topic, count):
    await server.ksql(f"CREATE STREAM s (k STRING KEY) WITH (KAFKA_TOPIC = '{topic}', PARTITIONS = 2);")
    table = "CREATE TABLE t{0} WITH (KAFKA_TOPIC = '{1}-{0}') AS SELECT k, COUNT(*) FROM s GROUP BY k;"
    await server.ksql("".join(table.format(n, topic) for n in range(count)))


def tasks_of(server):
    return [each.tasks for each in server.node.persistent.reports().values()]


def owners(manager, server):
    views = [
        GroupReader(manager, "@streams", each.application_id).read()
        for each in server.node.backend.commands.state.queries.values()
    ]
    return {
        (view.group, n): (it.record.owner, it.record.epoch)
        for view in views
        for n, it in view.partitions.items()
    }


@pytest.mark.slow
@on_logs("local")
@pytest.mark.parametrize("count", [12, pytest.param(100, marks=pytest.mark.extra)])
async def test_idle_queries_have_no_threads_or_requests_of_their_own(url, topic, count):
    manager, before = Watched(), set(threading.enumerate())
    async with inside_server(url, manager, lease_duration=2 if count < 100 else 12) as server:
        await create(server, topic, count - 1)
        await server.call("/epl/open_target", name="e", topic=topic)
        await server.call("/epl/register", name="q", query="SELECT COUNT(*) FROM e.win:time_batch(1 hour)")
        await until(lambda: tasks_of(server) == [2] * count, timeout=120, pause=0.1)
        await until(manager.is_quiet, timeout=120, pause=0.1)
        await until(lambda: len(set(threading.enumerate()) - before) < 10)

        await server.node.groups.keep_history()
        manager.requests.clear()
        await server.node.groups.keep_history()
        assert len(manager.requests) < count

        # Others still see each query's worker as alive, and each goes on.
        query = next(iter(server.node.backend.commands.state.queries.values()))
        reader = GroupReader(manager, "@streams", query.application_id)
        await until(lambda: [it.state for it in reader.read().members.values()] == ["alive"])
        assert [it.record.format for it in reader.read().members.values()] == [HOSTED_FORMAT]
        await server.ksql("INSERT INTO s VALUES ('a');")
        await server.has("SELECT * FROM t0;", [["a", 1]])
        await until(
            lambda: sum(it.record.checkpoints[topic].offset for it in reader.read().partitions.values())
        )
    assert not manager.list("hosts/")


@pytest.mark.extra
@on_logs("local")
async def test_two_idle_servers_keep_their_shares_while_a_query_is_dropped(url, topic):
    manager = Watched()
    async with inside_server(url, manager, 4) as one:
        async with inside_server(url, manager, 4) as other:
            await create(one, topic, 3)
            await until(lambda: tasks_of(one) == tasks_of(other) == [1] * 3, timeout=60)
            await until(manager.is_quiet, timeout=60)
            before = owners(manager, one)
            await one.ksql("DROP TABLE t0 DELETE TOPIC;")
            manager.requests.clear()
            # Both servers' beats for over two leases.
            await until(lambda: manager.requests.count(("write", "hosts")) > 20, timeout=60)
            after = owners(manager, one)
            assert len(after) == 4 and after.items() <= before.items()
        await until(lambda: tasks_of(one) == [2] * 2)


@pytest.mark.extra
@on_logs("local")
async def test_a_damaged_host_record_costs_no_lease(url, topic):
    manager = Watched()
    async with inside_server(url, manager, 4) as server:
        await create(server, topic, 2)
        await until(lambda: tasks_of(server) == [2] * 2 and manager.is_quiet(), timeout=60)
        before, key = owners(manager, server), f"hosts/{server.node.id}"
        await until(lambda: manager.write(key, b"{", manager.read(key)[1]))
        await until(lambda: manager.read(key)[0] != b"{" and manager.is_quiet(), timeout=60)
        assert len(json.loads(manager.read(key)[0])["renewed"]) == 2
        assert owners(manager, server) == before


@pytest.mark.extra
@on_logs("local", "kafka")
async def test_a_query_whose_topic_is_deleted_fails_alone(url, topic):
    def states():
        return [each.state for each in server.node.persistent.reports().values()]

    async with inside_server(url, InMemoryPartitionManager(), 4) as server:
        await create(server, topic, 1)
        await server.ksql(
            f"""CREATE STREAM gone (k STRING KEY) WITH (KAFKA_TOPIC = '{topic}-gone', PARTITIONS = 2);
            CREATE STREAM copy WITH (KAFKA_TOPIC = '{topic}-copy') AS SELECT * FROM gone;"""
        )
        await until(lambda: tasks_of(server) == [2, 2], timeout=60)
        await server.node.backend.log.delete_topic(f"{topic}-gone")
        await until(lambda: states()[1] == "ERROR", timeout=60, pause=0.1)
        await server.ksql("INSERT INTO s VALUES ('a');")
        await server.has("SELECT * FROM t0;", [["a", 1]])
        assert states() == ["RUNNING", "ERROR"]


def test_a_hosts_record_is_deleted_once_its_server_is_gone_and_not_before(monkeypatch):
    def beat(host):
        manager.write(key := f"hosts/{host}", str(now).encode(), manager.list(key).get(key))

    manager, now = InMemoryPartitionManager(), 0
    monkeypatch.setattr(peers, "clock", lambda: now)
    record = peers.ServerRecord(address="", lease_duration=12, queries={})
    one, busy, blocked = (peers.ServerRegistry(CatalogStore(manager), name) for name in "abc")
    blocked.heartbeat(record)
    for host in "abcd":  # a former release has forgotten the last one's server
        beat(host)
    for now in range(0, 120, 2):  # noqa: B007
        beat("c")  # from its own thread
        busy.heartbeat(record)
        one.heartbeat(record)
        assert manager.list("hosts/").keys() >= {"hosts/a", "hosts/b", "hosts/c"}
    assert one.peers.keys() == {"b"}
    for now in range(120, 200, 2):  # noqa: B007
        busy.heartbeat(record)
        one.heartbeat(record)
    assert manager.list("hosts/").keys() == {"hosts/a", "hosts/b"}


@pytest.mark.extra
@pytest.mark.slow
@on_logs("local")
@on_clouds("s3", "blob", "postgres")
async def test_hosts_renew_leases_in_a_shared_store(url, topic, cloud):
    def beats():
        found = [manager.read(key) for key in manager.list("hosts/")]
        return [beat for data, _ in found for beat in json.loads(data)["renewed"].values()]

    manager = cloud.manager()
    async with inside_server(url, manager, 4) as one:
        async with inside_server(url, cloud.manager(), 4) as other:
            await create(one, topic, 2)
            await until(lambda: tasks_of(one) == tasks_of(other) == [1, 1], timeout=60)
            await until(lambda: len(now := beats()) == 4 and all(now), timeout=60, pause=0.2)
            before, last = owners(manager, one), max(beats())
            await until(lambda: min(beats()) > last + 10, timeout=60, pause=0.2)  # over two leases
            assert owners(manager, one) == before
        await until(lambda: tasks_of(one) == [2, 2], timeout=60)
    assert not manager.list("hosts/")
