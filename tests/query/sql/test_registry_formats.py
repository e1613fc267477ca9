"""AVRO, PROTOBUF and JSON_SR, against confluent-kafka's serializers and a stand-in registry."""

import io
import json
from datetime import UTC, date, datetime, time
from decimal import Decimal

import fastavro
import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONDeserializer, JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer, ProtobufSerializer
from confluent_kafka.serialization import SerializationContext
from google.protobuf.message_factory import GetMessageClass
from google.type.money_pb2 import Money

from eventproc import ConfigurationError, RegistryError, SchemaRegistry
from eventproc.model.registry.client import catalog_of
from eventproc.model.registry.proto_files import load_pool
from eventproc.query.catalog.types import TypeMismatchError
from eventproc.query.common.errors import located
from eventproc.query.sql import definitions
from eventproc.query.sql.formats.codecs import value_reader, value_writer
from eventproc.query.sql.formats.inference import check_writable, register_schemas, with_registered_columns
from eventproc.query.sql.parser import parse
from tests.support.registry import running_registry
from tests.support.sql import Desk

FORMATS = "AVRO", "PROTOBUF", "JSON_SR"
COLUMNS = """s STRING, i INT, n BIGINT, f DOUBLE, b BOOLEAN, d DECIMAL(6, 2), raw BYTES, ts TIMESTAMP,
    dt DATE, tm TIME, a ARRAY<INT>, m MAP<STRING, ARRAY<DECIMAL(3, 1)>>, st STRUCT<x STRUCT<y TIMESTAMP>>"""
ROW = {
    "S": "é", "I": -1, "N": 1 << 40, "F": 0.5, "B": True, "D": Decimal("-1.28"), "RAW": b"\0\xff",
    "TS": -1500, "DT": 3, "TM": 61_001, "A": [1, 2], "M": {"k": [Decimal("0.5")]}, "ST": {"X": {"Y": 7}},
}  # fmt: skip


class Bench(Desk):
    def __init__(self, stand_in):
        super().__init__("")
        self.stand_in, self.registry = stand_in, SchemaRegistry(stand_in.url)
        self.client = SchemaRegistryClient({"url": stand_in.url})

    def create(self, text):
        with located(text):
            create = parse(text)
            given = definitions.properties_of(create)
            columns, given = with_registered_columns(
                create.columns or (), given, create.name.text, self.registry
            )
            relation = definitions.declared(create, given, columns, 1).with_registry(self.registry)
        check_writable(relation)
        register_schemas(relation)
        self.state.relations[relation.name] = relation
        return ", ".join(f"{it.name} {it.type}{' KEY' * it.key}" for it in relation.columns).replace("`", "")

    def avro(self, schema, value, part="value"):
        return AvroSerializer(self.client, json.dumps(schema))(value, SerializationContext("T", part))

    def framed(self, schema, value, subject="T-value"):
        """Unlike Confluent's serializer, it takes a union as the whole schema."""
        fastavro.schemaless_writer(body := io.BytesIO(), schema, value)
        return self.stand_in.register(subject, schema).to_bytes(5) + body.getvalue()

    def message(self, subject, name):
        schema = catalog_of(self.registry).by_subject(subject, serialized=True)
        return GetMessageClass(load_pool(schema).FindMessageTypeByName(name))


@pytest.fixture
def bench():
    with running_registry() as stand_in:
        yield Bench(stand_in)


def record(name="R", /, **fields):
    return {"type": "record", "name": name, "fields": [{"name": n, "type": it} for n, it in fields.items()]}


@pytest.mark.parametrize("format", FORMATS)
def test_every_type_comes_back_and_is_inferred_from_its_schema(bench, format):
    declared = bench.create(f"CREATE STREAM t ({COLUMNS}) WITH (VALUE_FORMAT = '{format}')")
    bench.add("T", **ROW)
    assert bench.create(f"CREATE STREAM t WITH (VALUE_FORMAT = '{format}')") == declared
    bench.add("T", **ROW)
    assert bench.run("SELECT * FROM t") == [list(ROW.values())] * 2
    assert bench.records[0].body == bench.records[1].body


def test_confluent_reads_what_is_inserted(bench):
    for name in FORMATS:
        bench.create(f"CREATE STREAM {name} ({COLUMNS}) WITH (VALUE_FORMAT = '{name}')")
        bench.add(name, **ROW)
    avro, proto, plain = ((it.body, SerializationContext(it.topic, "value")) for it in bench.records)
    assert AvroDeserializer(bench.client)(*avro) == ROW | {
        "TS": datetime(1969, 12, 31, 23, 59, 58, 500_000, UTC),
        "DT": date(1970, 1, 4),
        "TM": time(0, 1, 1, 1000),
        "M": [{"key": "k", "value": [Decimal("0.5")]}],
        "ST": {"X": {"Y": datetime(1970, 1, 1, 0, 0, 0, 7000, UTC)}},
    }
    schema = bench.client.get_latest_version("JSON_SR-value").schema.schema_str
    assert JSONDeserializer(schema)(*plain) == ROW | {"D": -1.28, "RAW": "AP8="}
    found = ProtobufDeserializer(bench.message("PROTOBUF-value", "ConnectDefault1"))(*proto)
    assert (found.S, found.D.value, found.D.scale, found.TS.ToMilliseconds()) == ("é", b"\x80", 2, -1500)
    assert (found.DT.day, found.TM.minutes, found.M[0].key, found.ST.X.Y.nanos) == (4, 1, "k", 7_000_000)


@pytest.mark.parametrize(
    ("more", "wanted"),
    [
        ("'AVRO'", [None, None, [None], None]),
        ("'JSON_SR'", [None, None, [None], None]),
        ("'PROTOBUF'", ["", 0, [0], None]),
        ("'PROTOBUF', VALUE_PROTOBUF_NULLABLE_REPRESENTATION = 'optional'", [None, None, [0], None]),
        ("'PROTOBUF', VALUE_PROTOBUF_NULLABLE_REPRESENTATION = 'wrapper'", [None, None, [0], None]),
    ],
)
def test_nulls(bench, more, wanted):
    bench.create(f"CREATE STREAM t (s STRING, i INT, a ARRAY<INT>, d DATE) WITH (VALUE_FORMAT = {more})")
    bench.add("T", a=[None])
    bench.add("T", s="", i=0, a=[], d=0)
    assert bench.run("SELECT * FROM t") == [wanted, ["", 0, [], 0]]


def test_names_and_bare_values(bench):
    bench.create("CREATE STREAM my_t (a INT KEY, b INT KEY, v INT) WITH (FORMAT = 'AVRO')")
    bench.create("CREATE STREAM u (v INT) WITH (VALUE_FORMAT = 'AVRO', VALUE_SCHEMA_FULL_NAME = 'shop.U')")
    bench.create("CREATE STREAM t (k STRING KEY, v BIGINT) WITH (FORMAT = 'AVRO', WRAP_SINGLE_VALUE = false)")
    texts = {
        name: json.loads(bench.stand_in.schemas[ids[0]].text) for name, ids in bench.stand_in.subjects.items()
    }
    names = [texts[each]["name"] for each in ("MY_T-key", "MY_T-value", "U-value")]
    assert names == ["MyTKey", "KsqlDataSourceSchema", "U"]
    assert (texts["U-value"]["namespace"], texts["T-key"], texts["T-value"]) == ("shop", "string", "long")
    bench.add("T", k="a", v=5)
    assert (bench.records[0].key, bench.records[0].body) == (
        bench.avro("string", "a", "key"),
        bench.avro("long", 5),
    )
    found = bench.create("CREATE STREAM t WITH (FORMAT = 'AVRO', WRAP_SINGLE_VALUE = false)")
    assert (found, bench.run("SELECT * FROM t")) == ("ROWKEY STRING KEY, ROWVAL BIGINT", [["a", 5]])


def test_older_and_newer_avro_writers(bench):
    micros, colour = (
        {"type": "long", "logicalType": "timestamp-micros"},
        {"type": "enum", "name": "C", "symbols": ["red"]},
    )
    old = bench.avro(record(id="int"), {"id": 1})
    now = bench.avro(
        record(
            id="long", at=micros, c=colour, u=["null", "string", "int"], m={"type": "map", "values": micros}
        ),
        {"id": 2, "at": 5999, "c": "red", "u": 4, "m": {"k": 1000}},
    )
    assert bench.create("CREATE STREAM t WITH (VALUE_FORMAT = 'AVRO')") == (
        "ID BIGINT, AT TIMESTAMP, C STRING, U STRUCT<STRING STRING, INT INTEGER>, M MAP<STRING, TIMESTAMP>"
    )
    for body in old, now, bench.avro(record(extra="string", id="long"), {"extra": "x", "id": 3}):
        bench.raw("T", body)
    bench.add("T", id=4, at=6, c="red", u={"string": "s"}, m={})
    assert bench.run("SELECT * FROM t") == [
        [1, None, None, None, None],
        [2, 5, "red", {"STRING": None, "INT": 4}, {"k": 1}],
        [3, None, None, None, None],
        [4, 6, "red", {"STRING": "s", "INT": None}, {}],
    ]
    assert bench.records[-1].body[:5] == now[:5]
    with pytest.raises(TypeMismatchError, match="field at"):
        bench.add("T", id=5)
    bench.create("CREATE STREAM t (id INT, u STRING) WITH (VALUE_FORMAT = 'AVRO')")
    assert bench.run("SELECT u FROM t") == [[None], ["4"], [None], ["s"]]


def test_confluents_protobuf_and_json_are_read(bench):
    body = ProtobufSerializer(Money, bench.client)(Money(units=3), SerializationContext("P", "value"))
    found = bench.create("CREATE STREAM p WITH (VALUE_FORMAT = 'PROTOBUF')")
    assert found == "CURRENCY_CODE STRING, UNITS BIGINT, NANOS INTEGER"
    bench.raw("P", body)
    assert bench.run("SELECT * FROM p") == [["", 3, 0]]
    fields = {"id": {"type": "integer"}, "to": {"$ref": "#/definitions/to"}, "any": {}}
    to = {"type": ["object", "null"], "properties": {"km": {"type": "number"}}}
    schema = {"type": "object", "title": "J", "properties": fields, "definitions": {"to": to}}
    write = JSONSerializer(json.dumps(schema), bench.client)
    body = write({"id": 1, "to": {"km": 2}, "any": [1]}, SerializationContext("J", "value"))
    found = bench.create(f"CREATE STREAM j WITH (VALUE_FORMAT = 'JSON_SR', VALUE_SCHEMA_ID = {body[4]})")
    assert found == "id BIGINT, to STRUCT<km DOUBLE>, any STRING"
    bench.records.clear()
    bench.raw("J", body)
    bench.add("J", **{"`id`": 2})
    assert bench.run("SELECT * FROM j") == [[1, {"km": 2.0}, "[1]"], [2, None, None]]


def test_a_chosen_protobuf_message_with_maps_enums_and_oneofs(bench):
    text = """syntax = "proto3"; package p; message A { int32 a = 1; } enum E { NO = 0; YES = 1; }
        message B { map<int32, A> m = 1; E e = 2; oneof o { string x = 3; int32 y = 4; }
        optional bool z = 5; }"""
    bench.stand_in.register("T-value", text, "PROTOBUF")
    assert bench.create(
        "CREATE STREAM t WITH (VALUE_FORMAT = 'PROTOBUF', VALUE_SCHEMA_FULL_NAME = 'p.B')"
    ) == ("O_0 STRUCT<X STRING, Y INTEGER>, M MAP<STRING, STRUCT<A INTEGER>>, E STRING, Z BOOLEAN")
    bench.add("T", o_0={"y": 0}, m={"7": {"a": 1}}, e="YES")
    assert bench.run("SELECT * FROM t") == [[{"X": None, "Y": 0}, {"7": {"A": 1}}, "YES", None]]
    kind = bench.message("T-value", "p.B")
    found = ProtobufDeserializer(kind)(bench.records[0].body, SerializationContext("T", "value"))
    assert found == kind(m={7: {"a": 1}}, e=1, y=0)
    with pytest.raises(TypeMismatchError, match="only one field of o"):
        bench.add("T", o_0={"x": "", "y": 0})


MILLIS, MICROS = ({"type": "long", "logicalType": f"timestamp-{it}"} for it in ("millis", "micros"))
VERSIONS = [record("v1.Order", at=MILLIS), record("v2.Order", at=MICROS)]
EVENTS = [record("Paid", id="int", paid="int"), record("Sent", id="int")]


def debezium(kind, name):
    return {"type": kind, "connect.name": f"io.debezium.time.{name}"}


@pytest.mark.parametrize(
    ("columns", "schema", "value", "wanted"),
    [
        ("(at TIMESTAMP)", VERSIONS, ("v1.Order", {"at": 5000}), [5000]),
        ("(at TIMESTAMP)", VERSIONS, ("v2.Order", {"at": 5000}), [5]),
        ("", VERSIONS, ("v1.Order", {"at": 5000}), [{"AT": 5000}, None]),
        ("(id INT, paid INT)", EVENTS, ("Paid", {"id": 1, "paid": 2}), [1, 2]),
        ("(id INT, paid INT)", EVENTS, ("Sent", {"id": 1}), [1, None]),
        ("(e STRUCT<paid INT>)", record(e=EVENTS), {"e": ("Paid", {"id": 1, "paid": 2})}, [{"PAID": 2}]),
        ("", EVENTS, ("Paid", {"id": 1, "paid": 2}), [{"ID": 1, "PAID": 2}, None]),
        ("(at TIMESTAMP)", record(at=debezium("long", "MicroTimestamp")), {"at": 5000}, [5]),
        ("(at TIMESTAMP)", record(at=debezium("int", "Date")), {"at": 1}, [86_400_000]),
        ("", record(at=debezium("long", "MicroTimestamp")), {"at": 5000}, [5000]),
        ("(b STRING)", record(b="bytes"), {"b": b"\xff"}, ["/w=="]),
        (
            "(m ARRAY<STRUCT<`VALUE` TIMESTAMP>>)",
            record(m={"type": "array", "items": record("MapEntry", key="string", value=MICROS)}),
            {"m": [{"key": "k", "value": 5000}]},
            [[{"VALUE": 5}]],
        ),
    ],
)
def test_avro_values_keep_their_meaning(bench, columns, schema, value, wanted):
    body = bench.framed(schema, value)
    bench.create(f"CREATE STREAM t {columns} WITH (VALUE_FORMAT = 'AVRO')")
    bench.raw("T", body)
    assert bench.run("SELECT * FROM t") == [wanted]


def test_a_key_that_is_the_null_of_a_union(bench):
    bench.create("CREATE STREAM t (id INT KEY, paid INT KEY, v INT) WITH (KEY_FORMAT = 'AVRO')")
    bench.raw("T", b'{"v": 1}', bench.framed(["null", *EVENTS], None, "T-key"))
    assert bench.run("SELECT * FROM t") == [[None, None, 1]]


def test_connects_json_has_base64_decimals_and_debeziums_times(bench):
    price = {"title": "org.apache.kafka.connect.data.Decimal", "connect.parameters": {"scale": "2"}}
    at = {"type": "integer", "title": "io.debezium.time.NanoTimestamp"}
    id = bench.stand_in.register("T-value", {"properties": {"p": price, "at": at}}, "JSON")
    bench.create("CREATE STREAM t (p DECIMAL(9, 2), at TIMESTAMP) WITH (VALUE_FORMAT = 'JSON_SR')")
    for spelled in b'"BNI="', b'"1234"', b"1.5", b'"?"':
        bench.raw("T", id.to_bytes(5) + b'{"p": %b, "at": 5000000}' % spelled)
    assert bench.run("SELECT * FROM t") == [[Decimal(it), 5] for it in ("12.34", "-26588.24", "1.50")]
    assert bench.skipped == {("T.P", "wrong type"): 1}


def test_a_decimal_with_a_wrong_scale_is_refused(bench):
    price = {"title": "org.apache.kafka.connect.data.Decimal", "connect.parameters": {"scale": "two"}}
    bench.stand_in.register("T-value", {"properties": {"p": price}}, "JSON")
    with pytest.raises(TypeMismatchError, match="scale is not a number"):
        bench.create("CREATE STREAM t WITH (VALUE_FORMAT = 'JSON_SR')")


def test_entries_with_one_key_are_not_dropped_from_a_map(bench):
    text = """syntax = "proto3"; message M { repeated LedgerEntry e = 1; }
        message LedgerEntry { string key = 1; int64 value = 2; }"""
    header = bench.stand_in.register("T-value", text, "PROTOBUF").to_bytes(5) + b"\0"
    bench.create("CREATE STREAM t WITH (VALUE_FORMAT = 'PROTOBUF')")
    entries = [{"key": "k", "value": 1}, {"key": "k", "value": 2}]
    bench.raw("T", header + bench.message("T-value", "M")(e=entries).SerializeToString())
    assert bench.run("SELECT * FROM t") == [] and "ARRAY" in bench.causes["T.E", "wrong type"]
    bench.create("CREATE STREAM t (e ARRAY<STRUCT<`VALUE` BIGINT>>) WITH (VALUE_FORMAT = 'PROTOBUF')")
    assert bench.run("SELECT * FROM t") == [[[{"VALUE": 1}, {"VALUE": 2}]]]


def result_with(bench, format, schema, column):
    """The result of a query that writes the column x with this schema."""
    id = bench.stand_in.register("U-value", schema, format.removesuffix("_SR"))
    bench.create(f"CREATE STREAM t (x {column}) WITH (VALUE_FORMAT = 'JSON')")
    text = f"CREATE STREAM u WITH (VALUE_FORMAT = '{format}', VALUE_SCHEMA_ID = {id}) AS SELECT x FROM t"
    check_writable(result := Desk.create(bench, text).with_registry(bench.registry))
    return result


@pytest.mark.parametrize(
    ("format", "schema", "column", "value"),
    [
        ("AVRO", record(x="double"), "DECIMAL(4, 2)", Decimal("1.25")),
        ("AVRO", record(x=["float", "double"]), "DOUBLE", 0.1),
        ("AVRO", record(x=[{"type": "enum", "name": "E", "symbols": ["a"]}, "string"]), "STRING", "b"),
        ("JSON_SR", {"properties": {"x": {"type": "number"}}}, "DECIMAL(30, 0)", Decimal("7" * 30)),
        ("JSON_SR", {"properties": {"x": {}}, "required": ["x"]}, "STRING", None),
    ],
)
def test_a_result_that_fits_its_schema_is_written_whole(bench, format, schema, column, value):
    result = result_with(bench, format, schema, column)
    assert value_reader(result)(value_writer(result)([value])) == (value,)


def test_a_result_must_fit_its_branch_of_a_union(bench):
    tenths = {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 1}
    with pytest.raises(TypeMismatchError, match=r"has DECIMAL\(9, 1\) for X"):
        result_with(bench, "AVRO", record(x=["string", tenths]), "DECIMAL(4, 2)")


def test_keys_of_different_schemas_meet(bench):
    bench.create("CREATE STREAM t (k BIGINT KEY, v INT) WITH (KEY_FORMAT = 'AVRO')")
    bench.create("CREATE TABLE u (id BIGINT PRIMARY KEY, w STRING) WITH (KEY_FORMAT = 'PROTOBUF')")
    bench.add("U", id=7, w="seven")
    for schema, key in ("int", 7), ("long", 7), (record(id="int"), {"id": 7}):
        bench.raw("T", b'{"v": 1}', bench.avro(schema, key, "key"), 1)
    assert len({each.key for each in bench.records}) == 4
    assert bench.run("SELECT k, COUNT(*) FROM t GROUP BY k")[-1] == [7, 3]
    assert bench.run("SELECT w FROM t JOIN u ON t.k = u.id") == [["seven"]] * 3


def test_only_the_records_own_faults_are_skipped(bench):
    bench.create("CREATE STREAM t (v INT) WITH (VALUE_FORMAT = 'AVRO')")
    good, other = bench.avro(record(v="int"), {"v": 1}), bench.stand_in.register("x", {}, "JSON")
    wrong, foreign = bench.avro(record(v="string"), {"v": "x"}), bench.avro(record(w="int"), {"w": 1})
    for body in (
        b'{"v": 1}',
        bytes(8),
        good[:5],
        good + b"\0",
        other.to_bytes(5) + b"{}",
        wrong,
        foreign,
        good,
    ):
        bench.raw("T", body)
    assert bench.run("SELECT * FROM t") == [[1]]
    assert bench.skipped == {("T", "not Avro"): 5, ("T.V", "wrong type"): 1, ("T", "no declared column"): 1}
    bench.raw("T", bench.avro(record(v="long"), {"v": 2}))
    with bench.stand_in.away(), pytest.raises(RegistryError):
        bench.run("SELECT * FROM t")


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("u WITH (VALUE_FORMAT = 'AVRO')", "no subject 'U-value'"),
        ("t WITH (VALUE_FORMAT = 'AVRO')", "contains itself"),
        ("t WITH (VALUE_FORMAT = 'PROTOBUF')", "write VALUE_FORMAT = 'AVRO'"),
        ("t WITH (VALUE_FORMAT = 'AVRO', VALUE_SCHEMA_ID = 99)", "no schema with id 99"),
        ("t (a INT) WITH (VALUE_FORMAT = 'AVRO', VALUE_SCHEMA_ID = 1)", "leave those out"),
        ("t (a INT) WITH (VALUE_SCHEMA_ID = 1)", "and this is JSON"),
        ("t (`a b` INT) WITH (VALUE_FORMAT = 'AVRO')", "field called 'a b'"),
        ("t (a ARRAY<ARRAY<INT>>) WITH (VALUE_FORMAT = 'PROTOBUF')", "ARRAY of ARRAYs"),
        ("t (a INT) WITH (VALUE_FORMAT = 'PROTOBUF', WRAP_SINGLE_VALUE = false)", "cannot be false"),
    ],
)
def test_refusals(bench, rest, message):
    bench.stand_in.register("T-value", record(next=["null", "R"]))
    with pytest.raises((TypeMismatchError, ConfigurationError), match=message):
        bench.create(f"CREATE STREAM {rest}")


def test_without_a_registry(bench):
    bench.registry = None
    with pytest.raises(ConfigurationError, match="--registry URL"):
        bench.create("CREATE STREAM t (a INT) WITH (FORMAT = 'JSON_SR')")
