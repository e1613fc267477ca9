import asyncio
import json
import logging
import ssl
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import trustme

from eventproc import ConfigurationError, RegistryError, SchemaRegistry, SerdeError, Serdes
from eventproc.model.errors import SchemaPendingError
from eventproc.model.registry import connection, fetches
from eventproc.model.serde import for_topic, schemas_of
from tests import ROOT
from tests.support.forking import wait_until
from tests.support.registry import Stored, running_registry

ORDER = {"type": "record", "name": "shop.Order", "fields": [{"name": "id", "type": "long"}]}
SECRET = "s3cr/et"


@pytest.fixture
def data(registry):
    return registry.register("orders-value", ORDER).to_bytes(5) + b"\2"


@pytest.fixture
def serde(registry):
    return Serdes.avro(SchemaRegistry(registry.url))


@pytest.fixture
def now(monkeypatch):
    """The time by which failures are forgotten."""
    now = [0.0]
    for module in fetches, connection:
        monkeypatch.setattr(module, "clock", lambda: now[0])
    monkeypatch.setattr(fetches, "_forgotten_at", -1.0)  # which a harness has set by the real clock
    return now


@contextmanager
def answering(answer, tls=None):
    """A server that is no registry. `answer` takes the request's headers, and gives a status and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = answer(self.headers)
            with suppress(OSError):
                self.wfile.write(b"HTTP/1.0 %d X\r\n\r\n%b" % (status, body.encode()))

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_a_schema_is_asked_for_once_by_many_threads_and_serdes(registry, data):
    client = SchemaRegistry(registry.url)
    serdes = [Serdes.avro(client), Serdes.avro(client, ORDER)]
    with ThreadPoolExecutor(16) as pool:
        with registry.slow():
            reads = [pool.submit(each.deserialize, data) for each in serdes * 8]
            fetched = schemas_of(serdes[0]).prefetch([data, None, b"", b"{}", data])
            wait_until(lambda: registry.requests and all(each.running() for each in reads))
        assert [each.result() for each in reads] == [{"id": 1}] * 16
    assert len(wait(fetched).done) == len(registry.requests) == 1
    assert schemas_of(serdes[0]).prefetch([data]) == []
    wait_until(lambda: "eventproc-registry" not in [each.name for each in threading.enumerate()])


async def test_the_event_loop_never_waits_and_cannot_cancel_a_shared_fetch(registry, serde, data):
    writer = for_topic(serde, "orders", key=False)
    for call, argument, result in (serde.deserialize, data, {"id": 1}), (writer.serialize, {"id": 1}, data):
        with registry.slow(), pytest.raises(SchemaPendingError) as caught:
            call(argument)
        assert not caught.value.fetch.cancel()
        await asyncio.wrap_future(caught.value.fetch)
        assert call(argument) == result


@pytest.mark.parametrize("status", [None, 500, 503, 429, 403])
def test_a_failure_is_neither_repeated_at_once_nor_kept(registry, serde, data, now, status):
    with registry.away(status):
        for _ in range(20):
            with pytest.raises(RegistryError, match=registry.url):
                serde.deserialize(data)
    assert len(registry.requests) == 1
    now[0] += 1
    assert serde.deserialize(data) == {"id": 1}
    with registry.away(status):
        assert serde.deserialize(data) == {"id": 1}


def test_a_registry_that_hangs_costs_one_time_out_and_not_one_for_each_schema(registry, now):
    serde = Serdes.avro(SchemaRegistry(registry.url, timeout=0.05))
    with registry.slow():
        futures = schemas_of(serde).prefetch([id.to_bytes(5) for id in range(100)], failed=True)
        assert ["within 0.05 s" in str(each.exception()) for each in futures] == [True] * 100
    assert len(registry.requests) <= 4


def test_a_failed_write_does_not_stop_reads(registry, data, now):
    serde = Serdes.avro(SchemaRegistry(registry.url), ORDER, subject="s")
    with registry.away(500), pytest.raises(RegistryError):
        serde.serialize({"id": 1})
    assert serde.deserialize(data) == {"id": 1}


def test_the_next_address_is_tried_and_then_kept(registry, data):
    with running_registry() as first, first.away(503):
        client = SchemaRegistry(f"{first.url}/, {registry.url}")
        assert [client.latest_schema("orders-value").version for _ in range(2)] == [1, 1]
        assert len(first.requests) == 1


def test_an_unknown_id_gives_both_causes(serde):
    with pytest.raises(RegistryError, match=r"id 9\. Either this is the wrong registry.*checkpoints skip"):
        serde.deserialize(b"\0\0\0\0\x09")


@pytest.mark.parametrize(
    ("body", "message"), [(b"", "0 bytes"), (b"\0\0", "2 bytes"), (b' {"id": 1}', "looks like plain JSON")]
)
def test_a_body_without_framing_is_the_events_fault(registry, serde, body, message):
    with pytest.raises(SerdeError, match=message):
        serde.deserialize(body)
    assert registry.requests == []


def test_a_schema_of_another_format_is_named(registry, serde):
    id = registry.register("orders-value", {"type": "object"}, "JSON")
    with pytest.raises(SerdeError, match=r"is JSON and not AVRO: use Serdes\.json_schema"):
        serde.deserialize(id.to_bytes(5) + b"{}")
    with pytest.raises(ConfigurationError, match="'orders-value' is JSON"):
        for_topic(serde, "orders", key=False).serialize({})


def test_the_caches_are_bounded(registry, serde, monkeypatch):
    monkeypatch.setattr(fetches, "MAX_CACHED", 3)
    for number in range(8):
        id = registry.register("s", ORDER | {"doc": str(number)})
        assert serde.deserialize(id.to_bytes(5) + b"\2") == {"id": 1}
        with pytest.raises(RegistryError):
            serde.deserialize((id + 100).to_bytes(5))
    for cache in schemas_of(serde)._readers, schemas_of(serde)._catalog._answers:
        assert len(cache.ready) == 3 >= len(cache._fetches)


@pytest.mark.parametrize(
    ("options", "key", "subject"),
    [
        ({}, False, "orders-value"),
        ({}, True, "orders-key"),
        ({"subject_strategy": "record"}, False, "shop.Order"),
        ({"subject_strategy": "topic_record"}, True, "orders-shop.Order"),
        ({"subject": "../a b?#"}, False, "../a b?#"),
        ({"subject": ".."}, False, ".."),
    ],
)
def test_a_write_registers_once_under_its_subject(registry, options, key, subject):
    serde = Serdes.avro(SchemaRegistry(registry.url), ORDER, **options)
    assert {for_topic(serde, "orders", key=key).serialize({"id": 1}) for _ in range(3)} == {b"\0\0\0\0\1\2"}
    assert (registry.subjects, len(registry.requests)) == ({subject: [1]}, 1)


def test_a_write_that_has_no_schema_id_says_why(registry, serde):
    client = SchemaRegistry(registry.url)
    registry.incompatible.add("old")
    for writer, error, message in [
        (
            Serdes.avro(client, ORDER, subject="new", auto_register=False),
            RegistryError,
            "auto_register is off",
        ),
        (Serdes.avro(client, ORDER, subject="old"), RegistryError, "'old' as incompatible"),
        (Serdes.avro(client, subject="new"), RegistryError, "has no subject 'new'"),
        (serde, ConfigurationError, "subject="),
    ]:
        with pytest.raises(error, match=message):
            writer.serialize({"id": 1})
    assert registry.subjects == {}


def test_a_writer_keeps_the_latest_schema_that_it_found(registry, data):
    client = SchemaRegistry(registry.url)
    write = Serdes.avro(client, subject="orders-value").serialize
    assert write({"id": 1}) == data
    registry.register("orders-value", ORDER | {"doc": "new"})
    assert write({"id": 1}) == data
    latest = client.latest_schema("orders-value")
    assert (latest.kind, latest.id, latest.version, json.loads(latest.text)["doc"]) == ("AVRO", 2, 2, "new")


@pytest.mark.parametrize(("last", "message"), [(1, "in a circle: s2 -> s1 -> s2"), (40, "over 32 levels")])
def test_references_are_limited(registry, serde, last, message):
    for number in range(1, 40):
        target = last if number == 2 and last == 1 else number + 1
        registry.schemas[number] = Stored("AVRO", '"int"', (("x", f"s{target}", 1),))
        registry.subjects[f"s{number}"] = [number]
    with pytest.raises(RegistryError, match=message):
        serde.deserialize(b"\0\0\0\0\1\2")


def test_basic_sign_in(registry, data, caplog):
    caplog.set_level(logging.DEBUG)
    registry.require("ann", SECRET)
    in_url = SchemaRegistry(registry.url.replace("//", "//ann:s3cr%2Fet@"))
    for client in in_url, SchemaRegistry(registry.url, username="ann", password=SECRET):
        assert client.latest_schema("orders-value").id == 1
        assert repr(client) == f"<SchemaRegistry {registry.url}>"
    assert registry.url in caplog.text
    assert "s3cr" not in caplog.text
    with pytest.raises(RegistryError, match=r"401.*check its username"):
        SchemaRegistry(registry.url).latest_schema("orders-value")


def test_a_token_function_is_asked_each_time(registry, data):
    client = SchemaRegistry(registry.url, token=iter(["one\n", "two"]).__next__)
    for token in "one", "two":
        registry.require(token=token)
        assert client.latest_schema("orders-value").id == 1


def failing():
    raise OSError(SECRET)


@pytest.mark.parametrize(
    "options",
    [
        {"token": SECRET},
        {"token": failing},
        {"token": lambda: f"a\n{SECRET}"},
        {"username": "ann", "password": SECRET},
        {"headers": {"X-Key": SECRET}},
    ],
)
def test_no_error_holds_a_secret_even_if_the_server_repeats_it(options):
    def echo(headers):
        return 401, json.dumps(
            {"error_code": 401, "message": f"{headers['Authorization']} {headers['X-Key']}"}
        )

    with answering(echo) as url, pytest.raises(RegistryError) as caught:
        SchemaRegistry(url, **options).latest_schema("s")
    shown = "".join(traceback.format_exception(caught.value))
    assert "***" in shown or "token function" in shown
    assert SECRET not in shown
    assert "YW5uOnMzY3IvZXQ" not in shown


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("127.0.0.1:8081", {}, "looks like https://"),
        (f"http://ann:{SECRET}@127.0.0.1", {}, "percent-encode"),
        ("http://ann:1/s3cr@127.0.0.1", {}, "percent-encode"),
        (None, {}, "looks like https://"),
        ("http://ann:s3cr@127.0.0.1", {"token": SECRET}, "more than one way"),
        ("http://127.0.0.1", {"password": SECRET}, "go together"),
        ("http://127.0.0.1", {"token": f"{SECRET}\nx"}, "a line of ASCII"),
        ("http://127.0.0.1", {"token": asyncio.sleep}, "plain function"),
        (
            "http://127.0.0.1",
            {"ssl_context": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)},
            "must start with https",
        ),
    ],
)
def test_wrong_settings_are_refused_without_showing_them(url, options, message):
    with pytest.raises(ConfigurationError, match=message) as caught:
        SchemaRegistry(url, **options)
    assert "s3cr" not in "".join(traceback.format_exception(caught.value))


def test_tls_checks_the_server_and_signs_in_with_a_certificate():
    authority, server = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("127.0.0.1").configure_cert(server)
    authority.configure_trust(server)
    authority.configure_trust(client)
    server.verify_mode = ssl.CERT_REQUIRED
    with answering(lambda _: (200, '{"schema": "{}", "id": 4}'), server) as url:
        for context, message in (None, "CERTIFICATE_VERIFY_FAILED"), (client, "cannot be reached"):
            with pytest.raises(RegistryError, match=message):
                SchemaRegistry(url, ssl_context=context).latest_schema("s")
        authority.issue_cert("ann").configure_cert(client)
        assert SchemaRegistry(url, ssl_context=client).latest_schema("s").id == 4


@pytest.mark.parametrize(
    "answer",
    [
        (200, "<html>"),
        (200, "{}"),
        (200, "[" * 5000),
        (200, '{"schema": "\\"int\\"", "references": [1]}'),
        (200, '{"schema": "\\"int\\""}' + " " * 20_000),
        (404, "Not found"),
        (302, ""),
    ],
    ids=lambda answer: f"{answer[0]} {answer[1][:30]}",
)
def test_a_server_that_is_no_registry_is_never_the_events_fault(answer, monkeypatch):
    monkeypatch.setattr(connection, "MAX_ANSWER", 10_000)
    with answering(lambda _: answer) as url, pytest.raises(RegistryError) as caught:
        Serdes.avro(SchemaRegistry(url)).deserialize(b"\0\0\0\0\1\2")
    assert "no schema with id" not in str(caught.value)


def test_a_schema_that_cannot_be_parsed_is_not_the_events_fault(registry, serde):
    registry.schemas[1] = Stored("AVRO", "{", ())
    with pytest.raises(ConfigurationError, match="schema 1 is not JSON"):
        serde.deserialize(b"\0\0\0\0\1\2")


FORK_DURING_A_FETCH = """
import os, signal, sys, threading
from eventproc import SchemaRegistry, Serdes
from eventproc.model.serde import schemas_of

assert not {"httpx", "fastavro"} & set(sys.modules)
parent, asked, data = os.getpid(), threading.Event(), bytes.fromhex(sys.argv[2])

def token():
    if os.getpid() == parent:
        asked.set()
        threading.Event().wait()
    return "t"

serde = Serdes.avro(SchemaRegistry(sys.argv[1], token=token))
schemas_of(serde).prefetch([data])
asked.wait()
if os.fork():
    os.wait()
else:
    signal.alarm(60)
    for fetch in schemas_of(serde).prefetch([data]):
        fetch.result()
    print(serde.deserialize(data))
"""


def test_a_fetch_that_hangs_holds_up_neither_a_forked_child_nor_exit(registry, data):
    command = [sys.executable, "-c", FORK_DURING_A_FETCH, registry.url, data.hex()]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert (done.returncode, done.stdout) == (0, "{'id': 1}\n"), done.stderr


@pytest.mark.parametrize(
    ("package", "module", "call", "extra"),
    [
        ("httpx", "connection", lambda _: SchemaRegistry("http://127.0.0.1:1"), "registry"),
        ("fastavro", "avro", Serdes.avro, "avro"),
        ("google.protobuf", "proto", Serdes.protobuf, "protobuf"),
        ("jsonschema", "json", Serdes.json_schema, "registry"),
    ],
)
def test_a_missing_package_names_its_extra(registry, monkeypatch, package, module, call, extra):
    client = SchemaRegistry(registry.url)
    for name in [
        name for name in sys.modules if name.startswith((package, f"eventproc.model.registry.{module}"))
    ]:
        monkeypatch.delitem(sys.modules, name)
    # The failed import leaves a new, empty package on its parent, where later tests would find it.
    monkeypatch.delattr("eventproc.model.registry.avro", raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ConfigurationError, match=f"needs the {extra}"):
        call(client)
