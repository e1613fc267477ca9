"""Push queries: in process, through a real server, and many open at once."""

import asyncio
import statistics
import time
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path
from typing import Any

import httpx
import msgspec

from benchmarks.meter import Figures, verify
from checkpoint_stores import InMemoryPartitionManager
from eventproc.ksql import BlockingClient, Client, ClientOptions
from eventproc.query.sql import definitions
from eventproc.query.sql.analyser import analyse
from eventproc.query.sql.parser import parse
from eventproc.server.engine.backend import Backend
from eventproc.server.engine.open_queries import OpenQuery
from eventproc.server.engine.transient import LogQuery, Pipeline
from eventproc.server.settings import ServerSettings
from tests.support.query_server import running_server

_CREATE = (
    "CREATE STREAM orders (k STRING KEY, id BIGINT, customer STRING, amount INT, currency STRING, "
    "status STRING) WITH (KAFKA_TOPIC = '{topic}');"
)
_SELECT = "SELECT id, customer, amount, currency, status FROM orders EMIT CHANGES LIMIT {};"
_BURST, _PAUSE = 10, 0.2


def _figures(count: int, total: int, began: float) -> Figures:
    wall = time.perf_counter() - began
    verify("the sum of the ids", total, count * (count - 1) // 2)
    return {"events": count, "per_second": count / wall}


async def in_process(source: dict[str, Any]) -> Figures:
    """The server's own steps, from the log to rows that are lists."""
    count, total, left = (size := source["partitions"] * source["per_partition"]), 0, size
    create: Any = parse(_CREATE.format(**source))
    orders = definitions.declared(create, definitions.properties_of(create), create.columns, 1)
    backend = Backend(ServerSettings(log=source["address"], manager=InMemoryPartitionManager()))
    await backend.log.ensure_exists()
    began, select = time.perf_counter(), parse(_SELECT.format(count))
    query = LogQuery(backend, plan := analyse(select, lambda _: orders), OpenQuery(""))
    await query.open(latest=False, bounded=False)
    async with aclosing(
        query.batches(Pipeline(backend, plan, backend.turns.share(), deletions=False))
    ) as batches:
        while left:
            for row in (rows := await anext(batches)):
                total += row[0]
            left -= len(rows)
    return _figures(count, total, began)


@contextmanager
def _server(address: str, topic: str) -> Iterator[ClientOptions]:
    with running_server(Path.cwd(), log=address) as server:
        with BlockingClient(options := ClientOptions(host=server.host, port=server.port)) as client:
            client.execute_statement(_CREATE.format(topic=topic))
        yield options


async def served(source: dict[str, Any], batching: bool) -> Figures:
    """Without `batching` it asks as other clients do, over HTTP/1.1."""
    count, total = source["partitions"] * source["per_partition"], 0
    with _server(source["address"], source["topic"]) as options:
        async with Client(options) as client, httpx.AsyncClient(trust_env=False, timeout=60) as plain:
            began, text = time.perf_counter(), _SELECT.format(count)
            if batching:
                async for row in await client.stream_query(text):
                    total += row.values[0]
            else:
                url = f"http://{options.host}:{options.port}/query-stream"
                async with plain.stream("POST", url, json={"sql": text}) as reply:
                    await anext(lines := reply.aiter_lines())
                    async for line in lines:
                        total += msgspec.json.decode(line)[0]
            return _figures(count, total, began)


async def many_open(address: str, topic: str, queries: int, bursts: int) -> Figures:
    """All are open before the first row. A delay runs from a row's insert until one query has it."""
    sent: list[float] = []
    delays: list[float] = []

    async def read(result: Any) -> bool:
        ids = []
        async for row in result:
            ids.append(row.values[0])
            delays.append(time.perf_counter() - sent[ids[-1]])
        return sorted(ids) == list(range(bursts * _BURST))

    async def rows() -> Any:
        for _ in range(bursts):
            for _ in range(_BURST):
                sent.append(time.perf_counter())
                yield {"k": str(len(sent)), "id": len(sent) - 1}
            await asyncio.sleep(_PAUSE)

    with _server(address, topic) as options:
        async with Client(options) as client:
            text = _SELECT.format(bursts * _BURST)
            results = await asyncio.gather(*(client.stream_query(text) for _ in range(queries)))
            verify("open queries", len(await client.list_queries()), queries)
            readers = asyncio.gather(*map(read, results))
            async for ack in client.stream_inserts("orders", rows()):
                verify("whether a row was written", ack.is_successful, True)
            whole = sum(await readers)
    cuts = statistics.quantiles(delays, n=100)
    return {"queries": whole, "p50_ms": cuts[49] * 1000, "p99_ms": cuts[98] * 1000}
