"""`tail` and `send` with a schema registry."""

import json
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer, ProtobufSerializer
from confluent_kafka.serialization import SerializationContext
from google.protobuf.compiler.plugin_pb2 import Version

from eventproc import EventData, FailurePolicy, SchemaRegistry, Serdes
from eventproc.streams import StreamsBuilder
from eventproc.streams.runtime.settings import GROUP_TOPIC
from tests.cli.test_skip import parked_on
from tests.support import cli as cli_support
from tests.support.cli import next_line
from tests.support.registry import running_registry

cli = cli_support.cli
DEFAULT_LOG = "local"
CONTEXT = SerializationContext("any", "value")

FIELDS = {
    "id": "long",
    "total": {"type": "bytes", "logicalType": "decimal", "precision": 30, "scale": 2},
    "at": {"type": "long", "logicalType": "timestamp-millis"},
    "due": ["null", {"type": "int", "logicalType": "date"}],
    "lines": {"type": "array", "items": "shop.Line"},
    "seal": "bytes",
}
ORDER = {"type": "record", "name": "Order", "fields": [{"name": n, "type": t} for n, t in FIELDS.items()]}
LINE = {"type": "record", "name": "shop.Line", "fields": [{"name": "weight", "type": "double"}]}
SHOWN = {
    "id": 7,
    "total": "12345678901234567890.10",
    "at": "2025-01-31T09:00:00+00:00",
    "due": "2025-02-28",
    "lines": [{"weight": 0.5}, {"weight": float("inf")}],
    "seal": {"base64": "/w=="},
}


@pytest.fixture
async def topic_of(cli, bench, registry, monkeypatch):
    """Sends to one topic, and tails it."""
    await bench.create(1)
    monkeypatch.setenv("EVENTPROC_REGISTRY", registry.url)

    class Topic:
        name = bench.source

        def register(self, part, *schema, **more):
            return registry.register(f"{self.name}-{part}", *schema, **more)

        def register_order(self):
            registry.register("line", LINE)
            return self.register(
                "value", ORDER, references=[{"name": "shop.Line", "subject": "line", "version": 1}]
            )

        def words(self, *lines):
            text = "\n".join(each if isinstance(each, str) else json.dumps(each) for each in lines)
            (cli.home / "in.jsonl").write_text(text)
            return "send", "--topic", self.name, "in.jsonl"

        async def tail(self, *words, **options):
            return await cli("tail", "--topic", self.name, "--no-follow", *words, **options)

    return Topic()


async def test_avro_both_ways(cli, bench, registry, topic_of):
    value_id, key_id = topic_of.register_order(), topic_of.register("key", '"long"')
    as_number = json.dumps(SHOWN).replace(f'"{SHOWN["total"]}"', SHOWN["total"])
    as_number = as_number.replace("0.5", "0.50000000000000000001")
    await cli(*topic_of.words(SHOWN, as_number), "--key-field=id")
    first, second = await bench.events(topic_of.name)
    read = AvroDeserializer(SchemaRegistryClient({"url": registry.url}))
    assert first.body == second.body and read(first.key, CONTEXT) == 7
    assert read(first.body, CONTEXT) == {
        "id": 7,
        "total": Decimal("12345678901234567890.10"),
        "at": datetime(2025, 1, 31, 9, tzinfo=UTC),
        "due": date(2025, 2, 28),
        "lines": [{"weight": 0.5}, {"weight": float("inf")}],
        "seal": b"\xff",
    }
    expected = {"key": 7, "key_schema_id": key_id, "body": SHOWN, "body_schema_id": value_id}
    assert [{name: each[name] for name in expected} for each in (await topic_of.tail()).values] == [
        expected
    ] * 2
    assert not [each for each in registry.requests if each.method == "POST"]


async def test_a_line_that_does_not_fit_names_its_field_and_nothing_is_sent(cli, bench, topic_of):
    topic_of.register_order()
    faults = {
        "id": [1.5, "7", 1 << 70, True],
        "total": ["1.005", "1,50", "NaN", 1e300],
        "at": ["2025-01-31T09:00:00", "31/01/2025"],
        "due": ["2025-02-30"],
        "lines": [[{"weight": "heavy"}], [{}]],
        "seal": ["text", {"base64": "?"}],
        "totl": [1],
    }
    for name, values in faults.items():
        for value in values:
            refusal = await cli.refusal(*topic_of.words(SHOWN, SHOWN | {name: value}))
            assert "line 2 does not fit" in refusal and name in refusal.partition("-value'")[2], refusal
    assert await bench.events(topic_of.name) == []


async def test_protobuf_both_ways(cli, bench, registry, topic_of):
    theirs = SchemaRegistryClient({"url": registry.url})
    data = ProtobufSerializer(Version, theirs)(Version(major=3), SerializationContext(topic_of.name, "value"))
    await bench.send(data, key="text")
    await cli(*topic_of.words({"major": 3, "suffix": "rc"}), "--key-field=suffix")
    sent = (await bench.events(topic_of.name))[1]
    assert ProtobufDeserializer(Version)(sent.body, CONTEXT) == Version(major=3, suffix="rc")
    shown = [(each["key"], each["body"]) for each in (await topic_of.tail()).values]
    assert shown == [("text", {"major": 3}), ("rc", {"major": 3, "suffix": "rc"})]
    assert "line 1 does not fit" in await cli.refusal(*topic_of.words({"mayor": 3}))
    await cli(*topic_of.words({"error": "e"}), "--message=google.protobuf.compiler.CodeGeneratorResponse")
    assert (await topic_of.tail()).values[-1]["body"]["error"] == "e"


async def test_json_schema_and_keys_of_several_fields(cli, bench, registry, topic_of):
    number = registry.register("shared", {"type": "object", "required": ["id"]}, "JSON")
    fields = [{"name": "id", "type": "int"}, {"name": "zone", "type": "string", "default": "eu"}]
    topic_of.register("key", {"type": "record", "name": "Key", "fields": fields})
    line = '{"id":1,"zone":"us","total":12345678901234567890.10}'
    await cli(*topic_of.words(line), "--subject=shared", "--key-field=id", "--key-field=zone")
    await cli(*topic_of.words(line), "--subject=shared", "--key-field=id")
    assert [each.body for each in await bench.events(topic_of.name)] == [
        number.to_bytes(5) + line.encode()
    ] * 2
    keys = [each["key"] for each in (await topic_of.tail()).values]
    assert keys == [{"id": 1, "zone": "us"}, {"id": 1, "zone": "eu"}]
    assert "id" in await cli.refusal(*topic_of.words({}), "--subject=shared")
    assert "NaN" in await cli.refusal(*topic_of.words('{"id": NaN}'), "--subject=shared")


async def test_mistakes_in_the_flags(cli, topic_of, monkeypatch):
    words = topic_of.words(SHOWN)
    assert f"no subject '{topic_of.name}-value'" in await cli.refusal(*words)
    topic_of.register_order()
    assert "no subject 'keys'" in await cli.refusal(*words, "--key-field=id", "--key-subject=keys")
    assert "only Protobuf" in await cli.refusal(*words, "--message=Order")
    assert "need --key-field" in await cli.refusal(*words, "--key-subject=keys", status=2)
    monkeypatch.delenv("EVENTPROC_REGISTRY")
    assert "need --registry" in await cli.refusal(*words, "--subject=s", status=2)


async def test_tail_shows_what_it_cannot_decode_as_it_is(cli, bench, topic_of, monkeypatch):
    good = topic_of.register("value", '"string"').to_bytes(5) + b"\4hi"
    events = [
        EventData(good[:-1]),
        EventData(b"\0\0\0\0\x63\xff"),
        EventData("plain", Serdes.long.serialize(5)),
    ]
    await bench.log.append(topic_of.name, {0: [*events, EventData(None), EventData(good)]})
    result = await topic_of.tail()
    bodies = [good[:-1].decode(), {"base64": "AAAAAGP/"}, "plain", None, "hi"]
    assert [each["body"] for each in result.values] == bodies
    assert result.err.count("is not decoded") == 2 and "no schema 99" in result.err
    monkeypatch.delenv("EVENTPROC_REGISTRY")
    result = await topic_of.tail()
    assert result.values[-1]["body"] == good.decode() and result.err.count("pass --registry") == 1


async def test_tail_outlasts_an_outage_only_if_it_follows(cli, bench, registry, topic_of):
    await bench.send("first", topic_of.register("value", '"string"').to_bytes(5) + b"\4hi")
    with registry.away(503):
        result = await topic_of.tail(status=1)
        assert [each["body"] for each in result.values] == ["first"] and "503" in result.err
        process = cli.start("tail", "--topic", topic_of.name, "--from=earliest")
        assert "still trying" in await next_line(process.stderr)
    assert [json.loads(await next_line(process.stdout))["body"] for _ in range(2)] == ["first", "hi"]


async def test_a_streams_app_can_be_moved_past_an_unknown_id(cli, bench, registry):
    await bench.create(1)
    await bench.send(b"\0\0\0\0\x63\4no", registry.register("any", '"string"').to_bytes(5) + b"\4hi")
    builder = StreamsBuilder()
    values = Serdes.avro(SchemaRegistry(registry.url))
    builder.stream(bench.source, value_serde=values).to(bench.sink, value_serde=Serdes.text)
    async with bench.app(builder, on_failure=FailurePolicy(retries=0, then="skip")).running(cli.store):
        await parked_on(cli, GROUP_TOPIC, 0, group=bench.name)
        await cli("checkpoints", "skip", f"--group={bench.name}", "--yes")
        assert [each.body for each in await bench.output(1)] == [b"hi"]


async def test_sign_in_and_tls_show_no_secret(cli, bench, topic_of, monkeypatch):
    with running_registry(tls=True) as registry:
        await bench.send(registry.register("any", '"string"').to_bytes(5) + b"\4hi")
        registry.require("ann", "hunter2")
        file = cli.home / "client.toml"
        file.write_text(f"[registry]\nssl_cafile = '{registry.ca_file}'\n")
        for url in registry.url.replace("//", "//ann:hunter3@"), "ann:hunter3@host", "https://ann:hunter3@[":
            monkeypatch.setenv("EVENTPROC_REGISTRY", url)
            err = (await topic_of.tail(f"--configuration={file}", status=1)).err
            assert "hunter" not in err
            assert ("401" in err) == url.startswith("https://ann:hunter3@1"), err
        assert registry.requests
        file.write_text(file.read_text() + "username = 'ann'\npassword = 'hunter2'\n")
        result = await topic_of.tail(f"--configuration={file}", f"--registry={registry.url}")
        assert result.values[0]["body"] == "hi"


async def test_tail_keeps_every_digit_of_json(bench, topic_of):
    header = topic_of.register("value", {"type": "object"}, "JSON").to_bytes(5)
    await bench.send(
        header + '{"total":\n12345678901234567890.10, "by": "é\x9b"}'.encode(), header + b"[NaN]"
    )
    first, second = (await topic_of.tail()).out.splitlines()
    assert json.loads(first, parse_float=str)["body"] == {"total": "12345678901234567890.10", "by": "é\x9b"}
    assert first.isascii() and '"body": [NaN]' in second


async def test_a_field_or_a_map_key_may_be_named_base64(cli, registry, topic_of):
    registry.register(
        "file", {"type": "record", "name": "File", "fields": [{"name": "base64", "type": "string"}]}
    )
    fields = {"file": "File", "tags": {"type": "map", "values": "string"}, "seal": ["null", "bytes"]}
    schema = {"type": "record", "name": "V", "fields": [{"name": n, "type": t} for n, t in fields.items()]}
    topic_of.register("value", schema, references=[{"name": "File", "subject": "file", "version": 1}])
    line = {name: {"base64": "/w=="} for name in fields}
    await cli(*topic_of.words(line))
    assert [each["body"] for each in (await topic_of.tail()).values] == [line]


async def test_the_order_of_key_fields_does_not_change_the_key(cli, bench, topic_of):
    for part in "key", "value":
        topic_of.register(part, {"type": "object"}, "JSON")
    for names in "ab", "ba":
        await cli(*topic_of.words({"a": 1, "b": 2}), *(f"--key-field={name}" for name in names))
    assert [each.key[5:] for each in await bench.events(topic_of.name)] == [b'{"a":1,"b":2}'] * 2
