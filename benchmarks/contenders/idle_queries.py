"""What a server's persistent queries cost while nothing arrives."""

import asyncio
import logging
import secrets
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import httpx

from benchmarks.meter import Figures, verify
from checkpoint_stores import FilePartitionManager
from eventproc.coordination.store import PartitionManager
from eventproc.server.app import serving
from eventproc.server.auth.guard import Guard
from eventproc.server.settings import ServerSettings

_PARTITIONS = 4
_SQL = (
    "CREATE STREAM {topic}_{n} AS SELECT * FROM {topic} WHERE amount > {n};",
    "CREATE TABLE {topic}_{n} AS SELECT k, COUNT(*) AS n FROM {topic} WHERE amount > {n} GROUP BY k;",
    "CREATE TABLE {topic}_{n} AS SELECT k, COUNT(*) AS n FROM {topic} "
    "WINDOW TUMBLING (SIZE 1 MINUTE) GROUP BY k;",
)
_EPL = (
    "select * from {topic} where AMOUNT > {n}",
    "select count(*) from {topic}.win:time_batch(24 hours) where AMOUNT > {n}",
)


class _Counting(PartitionManager):
    def __init__(self, manager: PartitionManager) -> None:
        self._manager, self.calls = manager, Counter[str]()

    def read(self, key: str) -> tuple[bytes, str] | None:
        self.calls["read"] += 1
        return self._manager.read(key)

    def list(self, prefix: str) -> dict[str, str]:
        self.calls["list"] += 1
        return self._manager.list(prefix)

    def write(self, key: str, data: bytes, version: str | None) -> str | None:
        self.calls["write"] += 1
        return self._manager.write(key, data, version)

    def delete(self, key: str) -> None:
        self.calls["delete"] += 1
        self._manager.delete(key)


def _connections() -> int:
    """Sockets, and open files of the embedded log."""
    count = 0
    for each in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            target = str(each.readlink())
            count += target.startswith("socket:") or target.endswith((".db", ".sqlite", ".sqlite3"))
    return count


async def idle(address: str, dialect: str, queries: int, settle: float, seconds: float) -> Figures:
    """The server runs in this process, with its store in the current directory."""
    logging.disable(logging.INFO)
    topic = f"idle{secrets.token_hex(4)}"
    store = _Counting(FilePartitionManager(Path.cwd() / topic))
    async with serving(ServerSettings(log=address, manager=store)) as app:
        transport = httpx.ASGITransport(Guard(app, max_body=1 << 20))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:

            async def post(path: str, **body: object) -> None:
                reply = await client.post(path, json=body)
                verify(reply.text, reply.status_code, 200)

            properties = f"KAFKA_TOPIC = '{topic}', PARTITIONS = {_PARTITIONS}"
            await post("/ksql", ksql=f"CREATE STREAM {topic} (k STRING KEY, amount INT) WITH ({properties});")
            await post("/epl/open_target", name=topic, fields={"AMOUNT": "integer"})
            for n in range(queries):
                if dialect == "SQL":
                    await post("/ksql", ksql=_SQL[n % 3].format(topic=topic, n=n))
                else:
                    await post("/epl/register", name=f"q{n}", query=_EPL[n % 2].format(topic=topic, n=n))
            await post("/ksql", ksql=f"INSERT INTO {topic} VALUES ('a', 1000);")
        reports = app.node.persistent.reports
        while not all(each.tasks and each.events_in for each in reports().values()):
            await asyncio.sleep(1)
        await asyncio.sleep(settle)
        began, cpu, requests, threads = time.monotonic(), time.process_time(), store.calls.total(), 0
        while (wall := time.monotonic() - began) < seconds:
            threads = max(threads, len(list(Path("/proc/self/task").iterdir())))
            await asyncio.sleep(0.25)
        figures = {
            "threads": threads,
            "connections": _connections(),
            "cores": (time.process_time() - cpu) / wall,
            "store_requests_per_second": (store.calls.total() - requests) / wall,
        }
        verify("the running queries", sum(each.state == "RUNNING" for each in reports().values()), queries)
        return figures
