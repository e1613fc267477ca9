"""The server's /metrics, as Prometheus reads it."""

import asyncio

import httpx
from prometheus_client.parser import text_string_to_metric_families

from checkpoint_stores import InMemoryPartitionManager
from eventproc.model.events import EventData
from eventproc.monitoring.metrics import exposition
from eventproc.server.app import serving
from eventproc.server.auth.guard import Guard
from eventproc.server.errors import RATE_LIMITED, RequestError
from eventproc.server.settings import ServerSettings
from tests.conftest import on_logs
from tests.support.inside_server import inside_server


async def scrape(server):
    reply = await server.get("/metrics")
    assert reply.headers["content-type"].startswith("text/plain; version=0.0.4")
    return {
        (
            it.name.removeprefix("eventproc_server_"),
            *(it.labels[name] for name in sorted(it.labels)),
        ): it.value
        for family in text_string_to_metric_families(reply.text)
        for it in family.samples
    }


async def shows(server, wanted):
    async with asyncio.timeout(60):
        while not wanted.items() <= (found := await scrape(server)).items():
            await asyncio.sleep(0.02)
    return found


@on_logs("local")
async def test_a_query_has_series_until_it_is_dropped(url, topic):
    async with inside_server(url, InMemoryPartitionManager(), 12) as server:
        await server.ksql(
            f"""CREATE STREAM s (n INT) WITH (KAFKA_TOPIC = '{topic}', PARTITIONS = 2);
            INSERT INTO s VALUES (1), (2), (3);
            CREATE STREAM big WITH (KAFKA_TOPIC = '{topic}-out') AS SELECT * FROM s WHERE n > 1;"""
        )
        await server.node.backend.append(topic, [EventData(b"{")])
        (query,) = server.node.backend.commands.state.queries
        counts = {"query_tasks": 2, "query_lag": 0, "query_events_in_total": 4, "query_rows_out_total": 2}
        await shows(server, {(name, query): count for name, count in counts.items()})
        async with asyncio.timeout(60):
            while not (skipped := server.node.persistent.reports()[query].skipped):
                await asyncio.sleep(0.02)
        async with server.node.open_queries.open("SELECT 1", None):
            found = await scrape(server)
        assert found["query_records_skipped", query, skipped[0].reason] == 1
        assert (found["query_state", query, "RUNNING"], found["query_state", query, "ERROR"]) == (1, 0)
        assert (found["open_queries", "push"], found["open_queries", "pull"]) == (1, 0)
        await server.ksql("PAUSE ALL;")
        assert ("query_lag", query) not in await shows(server, {("query_tasks", query): 0})
        await server.ksql("TERMINATE ALL;")
        assert not [each for each in await scrape(server) if query in each]


@on_logs("local")
async def test_requests_are_counted_by_route_and_not_by_path(url):
    async with inside_server(url, InMemoryPartitionManager()) as server:
        for path in "/status/one", "/status/two", "/three", "/info":
            await server.get(path)
        found = await scrape(server)
    route = "GET /status/{command:path}"
    requests = {labels[1:]: count for labels, count in found.items() if labels[0] == "requests_total"}
    assert requests == {(route, "404"): 2, ("GET /info", "200"): 1}
    assert found["request_duration_seconds_count", route] == 2


def test_text_in_a_label_stays_text():
    text = 'a"} 1\nforged{b="\\'
    scraped = exposition("p", {"m": ("gauge", "help")}, iter([("m", {"label": text}, 2)]), [])
    (family,) = text_string_to_metric_families(scraped.decode())
    assert [(it.name, it.labels, it.value) for it in family.samples] == [("p_m", {"label": text}, 2)]


class OneReader:
    async def role_of(self, name, password):
        if name == "flood":
            raise RequestError(RATE_LIMITED, "too many passwords are waiting to be checked")
        return "reader" if (name, password) == ("prometheus", b"secret") else None


@on_logs("local")
async def test_a_scrape_needs_a_login_and_counts_those_that_failed(url):
    async with serving(ServerSettings(log=url, manager=InMemoryPartitionManager())) as app:
        transport = httpx.ASGITransport(Guard(app, max_body=1000, logins=OneReader()))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            assert (await client.get("/metrics")).status_code == 401
            for name in "prometheus", "nobody", "nobody", "flood", "flood":
                assert (await client.get("/info", auth=(name, "guess"))).is_client_error
            client.auth = "prometheus", "secret"
            found = await scrape(client)
    failed = {labels[1]: count for labels, count in found.items() if labels[0] == "failed_logins_total"}
    assert failed == {"missing": 1, "wrong": 3, "unchecked": 2}
