"""A look-up by key: in a large table, and beside the costliest queries that the limits allow."""

import asyncio
import json
import secrets
import socket
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from benchmarks.meter import Figures, verify
from eventproc import EventData, EventHubClient
from tests.support.query_server import RunningServer, running_server
from tests.support.sql import Wire

_BIG = "LPAD(word, 999999, 'ab')"
_SERIES = "GENERATE_SERIES(n, 99999)"
_MASKED = "LEN(MASK(LPAD('a', 150000, 'aB1')))"


def _select(term: str, count: int) -> str:
    return f"SELECT ARRAY_LENGTH(ARRAY[{', '.join([term] * count)}]) AS x FROM words"


#: Each is sent as a push query, and as a persistent one.
COSTLY = {
    "regex matches": _select("REGEXP_REPLACE(LPAD(word, 90000, 'ab'), '(a)', '$1')", 100),
    "one long regex": _select(f"REGEXP_EXTRACT('[ab]*a[ab]{{40}}c', {_BIG})", 100),
    "memory": _select(_BIG, 1500),
    "sorting": _select(f"ARRAY_SORT(ARRAY_DISTINCT({_SERIES}), 'DESC')", 100),
    "JSON": _select("JSON_ARRAY_LENGTH('[' + LPAD(CAST(n AS STRING), 999001, '1,') + ']')", 100),
    "decimals": _select(f"TRANSFORM({_SERIES}, x => CAST(x AS DECIMAL(40, 20)) / 7.123456789)", 100),
    "lambdas": _select(f"REDUCE({_SERIES}, 0, (s, x) => GREATEST({', '.join(['x % 7 + n'] * 20)}))", 100),
    "EXPLODE": f"SELECT EXPLODE({_SERIES}) AS x, UUID() AS y FROM words",
    "wide rows": f"SELECT {', '.join(f'{_BIG} AS c{n}' for n in range(1000))} FROM words",
    "long text": _select("n+n", 6000),
    "folding": _select("LEN(MASK(LPAD('a', 999999, 'aB1')))", 15),
}
_EPL = {
    "EPL join": "select count(*) from words.win:keepall() a, words.win:keepall() b, words.win:keepall() c",
    "EPL strings": "select "
    + ", ".join(f"String.format('%9999s', WORD).replace(' ', '{'a' * 99}').length() c{n}" for n in range(300))
    + " from words",
    "EPL state": "select count(*) from words group by "
    + ", ".join(f"String.format('%{9999 - n}s', WORD).replace(' ', '{'a' * 99}')" for n in range(10)),
}
#: Each copy takes a gigabyte before it stops, and the limit is for each query.
_MOST_COPIES = {"EPL state": 2}
#: Their clients read all that they get.
_READ = {"EXPLODE, read": f"{COSTLY['EXPLODE']} EMIT CHANGES;", "PRINT": "PRINT words FROM BEGINNING;"}
#: Each client sends its request again as soon as it has the answer.
_REPEATED = {
    "costly look-ups": ("/query-stream", COSTLY["folding"].replace("words", "users WHERE id = 'user-1';")),
    "scripts": ("/ksql", f"INSERT INTO words (n) VALUES ({_MASKED});" * 200),
}
CASES = [*COSTLY, *_EPL, *_READ, *_REPEATED, "backlog"]


async def _fill(log: str, topic: str, rows: int) -> None:
    async with EventHubClient(log, topic) as client:
        await client.create_topic(4)
        for start in range(0, rows, 10_000):
            numbers = range(start, min(rows, start + 10_000))
            await client.send(EventData(b'{"plan": "basic", "seats": %d}' % n, f"user-{n}") for n in numbers)


async def _fill_backlog(log: str) -> None:
    """More than a server's buffers hold for each of many queries."""
    async with EventHubClient(log, "words") as client:
        await client.send([EventData(b'{"word": "%b", "n": 1}' % (b"w" * 1000))] * 20_000)


def _look_up(wire: Wire, table: str, number: int) -> float:
    began = time.perf_counter()
    verify("the row", wire.rows(f"SELECT seats FROM {table} WHERE id = 'user-{number}';"), [[number]])
    return time.perf_counter() - began


@contextmanager
def _table(address: str | None, rows: int) -> Iterator[tuple[Path, str, str]]:
    """Give a server's home, its log, and the statement that declares a table of so many rows."""
    with tempfile.TemporaryDirectory() as home:
        log, topic = address or f"local://{home}/log", f"eventproc-bench-{secrets.token_hex(4)}"
        asyncio.run(_fill(log, topic, rows))
        columns = "id STRING PRIMARY KEY, plan STRING, seats INT"
        yield Path(home), log, f"CREATE TABLE users ({columns}) WITH (KAFKA_TOPIC = '{topic}');"


def large_table(address: str | None, rows: int) -> Figures:
    """In seconds. Each restart follows a kill."""
    figures, derived = {}, f"seats_{secrets.token_hex(4)}"
    with _table(address, rows) as (home, log, create):
        with running_server(home, log=log) as server, Wire(server) as wire:
            wire.ksql(create)
            figures["declared_first"] = _look_up(wire, "users", 0)
            wire.ksql(f"CREATE TABLE {derived} AS SELECT id, seats FROM users;")
            with wire.pushed(f"SELECT id FROM {derived} EMIT CHANGES LIMIT {rows};") as (_, written):
                verify("the rows written", sum(1 for _ in written), rows)
            figures["derived_first"] = _look_up(wire, derived, rows - 1)
            figures["later"] = max(_look_up(wire, "users", n) for n in range(0, rows, max(1, rows // 20)))
            server.kill()
        for name, flags in {"restarted": (), "new_disk": ("--state-dir", home / "new")}.items():
            with running_server(home, *flags, log=log) as server, Wire(server) as wire:
                figures[f"declared_{name}"] = _look_up(wire, "users", 1)
                figures[f"derived_{name}"] = _look_up(wire, derived, 1)
                server.kill()
    return figures


def _send(server: RunningServer, text: str, route: str = "/query-stream") -> socket.socket:
    """Start a request, and read nothing."""
    body = json.dumps({"ksql" if route == "/ksql" else "sql": text}).encode()
    head = f"POST {route} HTTP/1.1\r\nHost: {server.host}\r\nConnection: close\r\nContent-Length: {len(body)}"
    connection = socket.create_connection((server.host, server.port))
    connection.sendall(f"{head}\r\n\r\n".encode() + body)
    return connection


def _keep_asking(server: RunningServer, text: str, route: str, statuses: list[bytes]) -> None:
    """Until the server is gone."""
    with suppress(OSError):
        while True:
            with _send(server, text, route) as connection:
                statuses += connection.recv(1 << 20).split()[1:2]
                while connection.recv(1 << 20):
                    time.sleep(0.01)  # or it would wake for each row, and take the server's core


def _peak_megabytes(server: RunningServer) -> float:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def beside(case: str, copies: int, seconds: float) -> Figures:
    """The slowest look-up while so many copies of a costly query run, of which up to two are persistent."""
    costly, statuses = COSTLY.get("lambdas" if case == "backlog" else case), list[bytes]()
    with _table(None, 1000) as (home, log, create), ExitStack() as stack:
        clients = stack.enter_context(ThreadPoolExecutor(copies))
        server = stack.enter_context(running_server(home, log=log))
        wire = stack.enter_context(Wire(server))
        stack.callback(server.kill)
        wire.ksql(
            f"{create} CREATE STREAM words (word STRING, n INT) WITH (KAFKA_TOPIC = 'words', PARTITIONS = 1);"
        )
        if case in _EPL:
            wire.call("/epl/open_target", {"name": "words", "topic": "words"})
            for number in range(min(copies, _MOST_COPIES.get(case, copies))):
                wire.call("/epl/register", {"name": f"q{number}", "query": _EPL[case]})
        elif costly:
            wire.ksql("".join(f"CREATE STREAM out_{n} AS {costly};" for n in range(min(2, copies - 1))))
        wire.insert("words", [{"word": f"word-{n}", "n": 1} for n in range(1000)])
        if case in ("PRINT", "backlog"):
            asyncio.run(_fill_backlog(log))
        for _ in range(max(1, copies - 2) if costly else 0):
            stack.enter_context(_send(server, f"{costly} EMIT CHANGES;"))
        for _ in range(copies * (case in _READ or case in _REPEATED)):
            route, text = _REPEATED.get(case) or ("/query-stream", _READ[case])
            clients.submit(_keep_asking, server, text, route, statuses)
        times, until = [], time.monotonic() + seconds
        while time.monotonic() < until:
            number = len(times) % 1000
            if case == "backlog":  # so that the look-up has to read the log
                wire.ksql(f"INSERT INTO users (id, seats) VALUES ('user-{number}', {number});")
            times.append(_look_up(wire, "users", number))
            time.sleep(0.05)
        verify("the refusals", set(statuses) - {b"200"}, set())
        return {
            "slowest": max(times),
            "median": sorted(times)[len(times) // 2],
            "peak_mb": _peak_megabytes(server),
        }
