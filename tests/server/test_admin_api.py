"""The admin API's statuses and namespaces, and its view of groups and queries."""

import asyncio
import contextlib
import json
import shutil

import pytest

from checkpoint_stores import FilePartitionManager
from eventproc import (
    ConfigurationError,
    EventData,
    EventHubClient,
    EventProcessor,
    FailurePolicy,
    PartitionProcessor,
)
from eventproc.server.namespaces import read_namespaces
from tests import FIXTURES
from tests.server.test_schemas import command
from tests.support.query_server import running_server
from tests.support.servers import free_ports
from tests.support.sql import Wire, eventually

SCHEMAS = "/admin/v2/schemas"


@pytest.mark.slow
def test_statuses_and_redirects(tmp_path, monkeypatch):
    ports, users, config = free_ports(2), tmp_path / "users.json", tmp_path / "namespaces.toml"
    for role in "admin", "writer":
        command("users", "add", role, "--role", role, "--users", users, text="a long password\n")
    config.write_text(
        f"""
        [servers]
        one = "http://127.0.0.1:{ports[0]}"
        two = "http://127.0.0.1:{ports[1]}"
        odd = "http://127.0.0.1:{ports[0]}"
        [namespaces]
        "shop/eu" = {{ prefixes = ["shop-"], server = "two" }}
        "shop/vat" = {{ prefixes = ["shop-vat-"] }}
        "shop/nowhere" = {{ server = "unlisted" }}
        "shop/loop" = {{ server = "odd" }}
        """
    )
    with contextlib.ExitStack() as stack:
        one, two = (
            stack.enter_context(
                running_server(
                    tmp_path, "--users", users, "--namespaces", config, "--name", name, "--port", port
                )
            )
            for name, port in zip(("one", "two"), ports, strict=True)
        )
        wire = stack.enter_context(Wire(one, auth=("admin", "a long password")))
        for topic in "plain", "shop-orders", "shop-vat-rates":
            wire.ksql(f"CREATE STREAM `{topic}` (n INT) WITH (PARTITIONS = 1);")
        for path, status in {
            "public/default/plain": 200,
            "shop/vat/shop-vat-rates": 200,
            "shop/eu/shop-orders": 307,
            "shop/nowhere/x": 412,
            "other/default/plain": 404,
            "shop/other/plain": 404,
            "public/default/shop-orders": 404,
            "public/default/absent": 404,
            "public/default/a%20b": 404,
        }.items():
            url = f"{SCHEMAS}/{path}/metadata"
            assert wire.get(url).status_code == status, path
            assert wire.get(url, auth=None).status_code == 401
            assert wire.get(url, auth=("writer", "a long password")).status_code == 403
        assert wire.get(f"{SCHEMAS}/shop/eu/shop-orders/metadata").headers["location"].startswith(two.url)
        assert wire.get(f"{SCHEMAS}/shop/loop/x/metadata", follow_redirects=True).status_code == 412
        info = wire.call(f"{SCHEMAS}/public/default/plain/metadata")["info"]
        assert [type(info[name]) for name in ("ledgerId", "entryId", "version")] == [int] * 3
        wire.call(f"{SCHEMAS}/public/default/plain/schema/7", None, 404)
        wire.call(f"{SCHEMAS}/public/default/plain/repair", {"dryRun": True}, 400)
        wire.call(f"{SCHEMAS}/public/default/plain/repair?dry_run=true", {}, 400)

        monkeypatch.setenv("EVENTPROC_PASSWORD", "a long password")
        through = "--server", one.url, "--user", "admin"
        upload = '{"columns": [{"name": "n", "type": "INT"}, {"name": "m", "type": "INT"}]}'
        command("schemas", "upload", "shop-orders", "-", *through, text=upload)
        assert json.loads(command("schemas", "get-metadata", "shop-orders", *through))["info"]["version"] == 1
        listed = json.loads(command("schemas", "list", "--json", *through))["schemas"]
        assert [each["namespace"] for each in listed] == ["default", "eu", "vat"]


@pytest.mark.slow
def test_each_role_can_do_its_part_and_no_more(tmp_path):
    users, roles = tmp_path / "users.json", ["reader", "writer", "admin"]
    for role in roles:
        command("users", "add", role, "--role", role, "--users", users, text="a long password\n")
    calls = [
        ("writer", "/ksql", {"ksql": "SHOW STREAMS; CREATE STREAM s (n INT) WITH (PARTITIONS = 1);"}),
        ("writer", "/ksql", {"ksql": "INSERT INTO s VALUES (1);"}),
        ("writer", "/inserts-stream", {"target": "s"}),
        ("writer", "/ksql", {"ksql": "CREATE STREAM c AS SELECT * FROM s;"}),
        ("writer", "/ksql", {"ksql": "INSERT INTO c SELECT * FROM s;"}),
        ("writer", "/epl/open_target", {"name": "t"}),
        ("writer", "/epl/register", {"name": "q", "query": "SELECT * FROM t"}),
        ("writer", "/epl/send", {"target": "t", "events": []}),
        ("writer", "/epl/fetch", {"name": "q"}),
        ("writer", "/epl/sweep", {}),
        *(("reader", f"/admin/v2/{path}", None) for path in ("me", "groups", "queries")),
        ("reader", "/query-stream", {"sql": "SELECT * FROM s LIMIT 0;"}),
        ("admin", SCHEMAS, None),
        ("admin", "/admin/v2/lookup/S", None),
        ("admin", f"{SCHEMAS}/public/default/S/repair", {}),
        ("admin", "/epl/deregister", {"name": "q"}),
        ("admin", "/ksql", {"ksql": "TERMINATE ALL;"}),
        ("admin", "/ksql", {"ksql": "DROP STREAM c;"}),
    ]
    with running_server(tmp_path, "--users", users) as server, Wire(server) as wire:
        for needed, path, body in calls:
            for role in roles[: roles.index(needed) + 1]:
                wire.call(path, body, 200 if role == needed else 403, auth=(role, "a long password"))
        wire.auth = "reader", "a long password"
        with wire.pushed("SELECT * FROM s EMIT CHANGES;") as (header, _):
            wire.call("/close-query", header, 403, auth=("writer", "a long password"))
            wire.call("/close-query", header)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[namespaces.shop]", "not TENANT/NAMESPACE"),
        ('[namespaces."a/b"]\nprefix = "x"', "unknown field `prefix`"),
        ('[namespaces."a/b"]\nprefixes = ["x*"]', "with no *"),
        ('[namespaces]\n"a/b".prefixes = ["x"]\n"a/c".prefixes = ["x"]', "both a/b and a/c"),
        ('servers.eu = "https://me:secret@eu"', "the URL of server 'eu'"),
        ('servers.us = "http://us"', "there is no server 'eu'"),
        ("format = 2", "upgrade eventproc"),
        ("{", "line 1"),
    ],
)
def test_a_wrong_namespaces_file(tmp_path, text, said):
    (tmp_path / "file").write_text(text)
    with pytest.raises(ConfigurationError) as caught:
        read_namespaces(str(tmp_path / "file"), "eu")
    assert said in str(caught.value) and "secret" not in str(caught.value)


class Fussy(PartitionProcessor):
    async def process_event(self, event):
        if event.body == b"bad":
            raise ValueError("cannot bill this")
        self.update_checkpoint(event)


@contextlib.contextmanager
def parked_group(log, store):
    """A service with two partitions, of which the first is parked three events from its end."""
    with EventHubClient(log, "bills") as client:
        asyncio.run(client.create_topic(2))
        client.create_producer(0).send_blocking([EventData(body) for body in ("good", "bad", "good", "good")])
    options = {"on_failure": FailurePolicy(retries=0), "checkpoint_interval": 0.1}
    processor = EventProcessor(log, "a/b c", Fussy, "bills", load_balancing={"interval": 0.2}, **options)
    running = processor.start_in_thread(FilePartitionManager(store))
    try:
        yield
    finally:
        running.stop()


@pytest.mark.slow
def test_a_service_that_only_shares_the_store_is_seen(tmp_path):
    log, store = f"local://{tmp_path}/log", tmp_path / "store"
    with (
        parked_group(log, store),
        running_server(tmp_path, log=log, store=f"file://{store}") as server,
        Wire(server) as wire,
    ):
        wanted = {"topic": "bills", "group": "a/b c", "workers": 1, "partition_count": 2, "unowned": 0}
        wanted |= {"unhealthy": []}
        eventually(
            lambda: wire.call("/admin/v2/groups")["groups"], [wanted | {"parked": 1, "lag": 3, "error": None}]
        )

        def group():
            return wire.call("/admin/v2/group", params={"topic": "bills", "group": "a/b c"})

        eventually(lambda: group()["members"][0]["state"], "alive")
        found = group()
        assert "cannot bill this" in found["partitions"][0]["parked"] and found["partitions"][1]["moves"]
        assert len(found["lag_history"]) > 1 and found["lag_history"][-1][1] == 3
        wire.call("/admin/v2/group?topic=bills", None, 404)


@pytest.mark.slow
def test_each_topic_of_a_shared_fleet_is_seen_with_its_killed_workers_marks(tmp_path):
    shutil.copytree(FIXTURES / "format-2/marks", tmp_path, dirs_exist_ok=True)
    places = {"log": f"local://{tmp_path}/log", "store": f"file://{tmp_path}/shared"}
    with running_server(tmp_path, **places) as server, Wire(server) as wire:
        dead = {"group": "g", "workers": 0, "partition_count": 2, "unowned": 2, "parked": 0, "error": None}
        dead |= {"unhealthy": []}
        wanted = [dead | {"topic": "orders", "lag": 3}, dead | {"topic": "refunds", "lag": 2}]
        eventually(lambda: wire.call("/admin/v2/groups")["groups"], wanted)
        found = wire.call("/admin/v2/group", params={"topic": "refunds", "group": "g"})
        assert [each["checkpoint"] for each in found["partitions"]] == [1, 3]


@pytest.mark.extra
def test_a_query_whose_input_was_replaced_has_no_known_lag(tmp_path):
    log = f"local://{tmp_path}/log"
    with running_server(tmp_path, log=log) as server, Wire(server) as wire:

        def lag():
            return wire.call("/admin/v2/queries")["queries"][0]["lag"]

        wire.ksql(
            """CREATE STREAM s (n INT) WITH (PARTITIONS = 1); INSERT INTO s VALUES (1);
            CREATE TABLE t AS SELECT n, COUNT(*) AS c FROM s GROUP BY n;"""
        )
        eventually(lambda: wire.rows("SELECT * FROM t;"), [[1, 1]])
        wire.ksql("PAUSE ALL;")
        eventually(lag, 0)
        with EventHubClient(log, "S") as client:
            asyncio.run(client.delete_topic())
            asyncio.run(client.create_topic(1))
            client.create_producer(0).send_blocking([EventData('{"n": 2}')] * 3)
        eventually(lag, None)  # and not that of its repartition topic alone
