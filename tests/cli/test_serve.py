"""`eventproc serve` and `eventproc users`. Nothing here listens anywhere but on 127.0.0.1."""

import io
import json
import os
import signal
import socket
import ssl
import subprocess
import sys

import httpx
import pytest
import trustme

from eventproc.cli.commands import serve
from eventproc.server.auth.users import read_users
from eventproc.server.http.hosting import Address
from tests.support import cli as support
from tests.support.cli import ended, next_line
from tests.support.query_server import running_server

DEFAULT_LOG = "local"
cli = support.cli

#: Takes the place of the routes, to show what the command does around them.
STAND_IN = """
import asyncio, contextlib, os, sys, time, types

class App:
    def __init__(self):
        self.drained = asyncio.Event()
        self.drain = self.drained.set

    async def __call__(self, scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await self.drained.wait()
        await send({"type": "http.response.body", "body": self.address.encode()})

@contextlib.asynccontextmanager
async def serving(settings):
    if os.environ.get("HANG") == "start":
        print("starting", file=sys.stderr)
        await asyncio.Event().wait()
    yield App()
    print("leaving", settings.log, settings.state_dir, settings.max_queries, file=sys.stderr)
    if os.environ.get("HANG") == "stop":
        await asyncio.to_thread(time.sleep, 600)

sys.modules["eventproc.server.app"] = types.SimpleNamespace(serving=serving)
"""


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(STAND_IN)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)


@pytest.fixture
def typed(monkeypatch):
    return lambda data: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


@pytest.mark.slow
async def test_it_serves_with_tls_and_users(cli, url, typed):
    await cli("topics", "create", "orders")
    typed(b"s3cret\n")
    await cli("users", "add", "ada", "--users=users.json")
    authority, trusting = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(trusting)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(cli.home / "own.pem")
    flags = ["--users=users.json", "--tls-cert=own.pem", "--tls-key=own.pem", "--max-body=10"]
    with (
        running_server(cli.home, *flags, log=url) as server,
        httpx.Client(base_url=server.url, verify=trusting, http2=True, trust_env=False, timeout=60) as client,
    ):
        assert client.get("/healthcheck").http_version == "HTTP/2"
        assert client.get("/info", auth=("ada", "s3cret!")).status_code == 401
        assert client.get("/info", auth=("ada", "s3cret")).status_code == 200
        assert client.post("/ksql", auth=("ada", "s3cret"), content=bytes(11)).status_code == 413
        assert server.stop() == 0
    assert f"listening on https://127.0.0.1:{server.port}\n" in server.output()
    assert "s3cret" not in server.output() and "Traceback" not in server.output()


@pytest.mark.parametrize(("number", "http2"), [(signal.SIGTERM, True), (signal.SIGINT, False)])
def test_a_signal_ends_open_responses_and_then_the_server(tmp_path, stand_in, number, http2):
    with (
        running_server(tmp_path, "--max-queries=7") as server,
        httpx.Client(http1=not http2, http2=http2, trust_env=False, timeout=60) as client,
        client.stream("GET", server.url) as response,
    ):
        server.process.send_signal(number)
        assert response.read().decode() == server.url
        assert server.process.wait(60) == 0
    assert server.output().splitlines() == [
        f"listening on http://127.0.0.1:{server.port}",
        "leaving local://eventproc-data/log eventproc-data/state 7",
    ]


async def test_a_signal_ends_a_start_that_hangs(cli, stand_in, monkeypatch):
    monkeypatch.setenv("HANG", "start")
    process = cli.start("serve", "--port=0")
    assert await next_line(process.stderr) == "starting"
    process.terminate()
    assert await ended(process) == (0, "", "")


@pytest.mark.slow
async def test_a_stop_that_hangs_is_given_up(cli, stand_in, monkeypatch):
    monkeypatch.setenv("HANG", "stop")
    process = cli.start("serve", "--port=0")
    for line in "listening", f"leaving {os.environ['EVENTPROC_LOG']}":
        assert (await next_line(process.stderr)).startswith(line)
        process.terminate()
    result = await ended(process)
    assert result.status == 1 and "did not stop in time" in result.err


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("serve --host 0.0.0.0", 2, "--users FILE"),
        ("serve --host 192.0.2.1", 2, "--insecure"),
        ("serve --host=", 2, "--host is empty"),
        ("serve --users=", 2, "--users is empty"),
        ("serve --users nothing", 1, "`eventproc users add`"),
        ("serve --tls-cert c", 2, "both"),
        ("serve --tls-client-ca c", 2, "both"),
        ("serve --tls-cert c --tls-key k", 1, "cannot load the certificate c"),
        ("serve --allow-host https://proxy/", 2, "name alone"),
        ("serve --write-timeout 0", 2, "more than 0"),
        ("serve --port 65536", 2, "more than 65535"),
        ("users list", 2, "--users FILE"),
        ("users remove ada --users nothing", 1, "no users file"),
        ("users add ada:s3cret --users u", 1, "letters, digits"),
        ("users add ada --users u", 1, "a password has"),
    ],
)
async def test_a_mistake_gives_one_line_and_creates_nothing(cli, typed, monkeypatch, words, status, said):
    monkeypatch.setattr(Address, "listen", lambda _: pytest.fail("it was about to listen"))
    typed(b"\n")
    line = await cli.refusal(*words.split(), status=status)
    assert said in line and "s3cret" not in line
    assert list(cli.home.iterdir()) == []


@pytest.mark.parametrize(
    ("host", "given", "warning"),
    [
        ("127.0.0.1", "", None),
        ("::1", "", None),
        ("0.0.0.0", "users tls", None),
        ("0.0.0.0", "users", "in the clear"),
        ("0.0.0.0", "users insecure", "in the clear"),
        ("::", "insecure tls", "is an admin"),
    ],
)
def test_listening_beyond_loopback_may_earn_a_warning(host, given, warning):
    flags = {name: name in given for name in ("users", "tls", "insecure")}
    said = serve.check_exposure(Address.of(host, 0), **flags)
    assert warning in said if warning else said is None


async def test_a_port_that_is_taken_is_named(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"cannot listen on port {port}" in await cli.refusal("serve", "--port", port)


async def test_without_the_extra_only_serving_fails(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "h2", None)
    assert ".[server]" in await cli.refusal("serve", "--port=0")
    script = "import sys, eventproc.cli; eventproc.cli._parser([]); "  # which imports every command
    script += "print({'uvicorn', 'h2', 'starlette', 'httpx'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_a_command_imports_neither_the_others_nor_structlog(cli):
    script = "import sys, eventproc.cli; eventproc.cli.main(['users', 'list', '--users=u']); "
    script += "print([name for name in sys.modules if '.commands.' in name or name == 'structlog'])"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed == "['eventproc.cli.commands.users']\n"


async def test_users_are_added_replaced_listed_and_removed(cli, typed, monkeypatch):
    monkeypatch.setenv("EVENTPROC_USERS", "users.json")
    for words, password in ("ada --role=admin", b"old"), ("bob", b"x\n"), ("ada", b" new \r\n"):
        typed(password)
        await cli("users", "add", *words.split())
    assert read_users(cli.home / "users.json")["ada"].scrypt.matches(b" new ")
    assert (await cli("users", "list")).rows == [["ada", "admin"], ["bob", "reader"]]
    await cli("users", "remove", "ada")
    assert "has no user ada" in await cli.refusal("users", "remove", "ada")
    listed = json.loads((await cli("users", "list", "--json")).out)
    assert listed == {"users": [{"name": "bob", "role": "reader"}]}


async def test_a_terminal_is_asked_twice(cli, typed, monkeypatch):
    typed(b"")
    answers = ["same", "same", "one", "another"]
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr("getpass.getpass", lambda _: answers.pop(0))
    await cli("users", "add", "ada", "--users=u")
    assert "differ" in await cli.refusal("users", "add", "ada", "--users=u")
    assert read_users(cli.home / "u")["ada"].scrypt.matches(b"same")
