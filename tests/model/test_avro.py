import dataclasses
import enum
import json
import random
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from io import BytesIO
from uuid import UUID

import fastavro
import msgspec
import pydantic
import pytest
from confluent_kafka import schema_registry as confluent
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from eventproc import ConfigurationError, RegistryError, SchemaRegistry, Serdes
from eventproc.model.errors import SerdeError
from eventproc.model.serde import for_topic

CONTEXT = SerializationContext("orders", MessageField.VALUE)


def record(name="Order", /, **fields):
    """A field is a type, or a tuple of its type and its default."""
    listed = [
        {"name": key, **dict(zip(("type", "default"), it if type(it) is tuple else (it,), strict=False))}
        for key, it in fields.items()
    ]
    return {"type": "record", "name": name, "namespace": "shop", "fields": listed}


def array(items):
    return {"type": "array", "items": items}


def logical(kind, name, /, **more):
    return {"type": kind, "logicalType": name, **more}


def longs(*numbers):
    stream = BytesIO()
    for number in numbers:
        fastavro.schemaless_writer(stream, "long", number)
    return stream.getvalue()


STATE = {"type": "enum", "name": "State", "symbols": ["NEW", "PAID"]}
MONEY, MILLIS = logical("bytes", "decimal", precision=6, scale=2), logical("long", "timestamp-millis")
LINE = record("Line", sku="string", price=MONEY)
ORDER = record(id="long", state=STATE, lines=array(LINE), note=(["null", "string"], None))
AN_ORDER = {"id": 7, "state": "PAID", "lines": [{"sku": "é", "price": Decimal("-9.50")}], "note": None}
NODE = record("Node", next=["null", "Node"])
AT = datetime(2024, 2, 29, 1, 2, 3, 4000, UTC)


@pytest.fixture
def avro(registry):
    client = SchemaRegistry(registry.url)
    return lambda *args, **options: for_topic(Serdes.avro(client, *args, **options), "orders", key=False)


@pytest.fixture
def theirs(registry):
    with confluent.SchemaRegistryClient({"url": registry.url}) as client:
        yield client


@pytest.fixture
def framed(registry):
    return lambda schema, body: registry.register("other", json.dumps(schema)).to_bytes(5) + body


def their_writer(client, schema):
    conf = {"subject.name.strategy": confluent.topic_subject_name_strategy}
    return AvroSerializer(client, schema, conf=conf)


def their_reader(client):
    return AvroDeserializer(client, conf={"subject.name.strategy": confluent.topic_subject_name_strategy})


EVERY_TYPE = {
    "flag": ("boolean", True),
    "small": ("int", -(2**31)),
    "large": ("long", 2**63 - 1),
    "single": ("float", 1.5),
    "double": (["float", "double"], 0.1),
    "whole": (["double", "long"], 2**60 + 1),
    "raw": (["null", array("int"), "bytes"], b"\0\xff"),
    "hash": ({"type": "fixed", "name": "Hash", "size": 2}, b"ab"),
    "tags": ({"type": "map", "values": ["null", "string"]}, {"a": None, "b": "c"}),
    "money": (["null", "string", MONEY], Decimal("1.28")),
    "fixed_money": (logical("fixed", "decimal", name="M", size=4, precision=6, scale=2), Decimal("-1.28")),
    "uuid": (logical("string", "uuid"), UUID(int=5)),
    "day": (["null", logical("int", "date")], date(1969, 12, 31)),
    "time_ms": (logical("int", "time-millis"), time(1, 2, 3, 4000)),
    "time_us": (logical("long", "time-micros"), time(1, 2, 3, 4)),
    "at_ms": ([logical("int", "date"), MILLIS], AT),
    "at_us": (logical("long", "timestamp-micros"), AT + timedelta(microseconds=1)),
    "local": (logical("long", "local-timestamp-millis"), AT.replace(tzinfo=None)),
    "unknown": (logical("long", "furlongs"), 3),
    "either": ([record("A", a="int"), record("B", b="int")], {"b": 1}),
}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (ORDER, AN_ORDER),
        (record(**{k: v[0] for k, v in EVERY_TYPE.items()}), {k: v[1] for k, v in EVERY_TYPE.items()}),
        (NODE, {"next": {"next": None}}),
        ("string", "key"),
        ("long", -1),
        ("bytes", b"\x02no length"),
        (array("int"), [1, 2]),
        (["string", LINE], AN_ORDER["lines"][0]),
    ],
)
def test_the_bytes_are_those_of_confluents_serializer(avro, theirs, schema, value):
    data = their_writer(theirs, json.dumps(schema))(value, CONTEXT)
    assert avro(schema, auto_register=False).serialize(value) == avro().serialize(value) == data
    assert avro(schema).deserialize(data) == avro().deserialize(data) == value
    assert their_reader(theirs)(data, CONTEXT) == value


def test_references_work_both_ways_with_confluent(avro, theirs, registry):
    registry.register("line", LINE)
    registry.register("box", record("Box", first="Line"), references=[ref("shop.Line", "line")])
    schema = record(box="Box", line="shop.Line")
    value = {"box": {"first": AN_ORDER["lines"][0]}, "line": AN_ORDER["lines"][0]}
    ours = avro(schema, references={"shop.Box": "box", "shop.Line": ("line", 1)})
    data = ours.serialize(value)
    links = [confluent.SchemaReference(f"shop.{name}", name.lower(), 1) for name in ("Box", "Line")]
    assert their_writer(theirs, confluent.Schema(json.dumps(schema), "AVRO", links))(value, CONTEXT) == data
    assert their_reader(theirs)(data, CONTEXT) == ours.deserialize(data) == avro().deserialize(data) == value
    assert avro(SchemaRegistry(registry.url).latest_schema("orders-value")).serialize(value) == data


def ref(name, subject):
    return {"name": name, "subject": subject, "version": 1}


def test_a_reference_that_is_missing_is_not_the_events_fault(avro, framed):
    with pytest.raises(RegistryError, match="no subject 'line'"):
        avro(record(line="Line"), references={"shop.Line": "line"}).deserialize(framed("long", b"\0"))


def test_a_schema_is_taken_in_each_form_that_users_have(avro, tmp_path):
    text = json.dumps(ORDER | {"doc": "see http://x/*é*/"}, indent=2, ensure_ascii=False)
    files = [
        text.encode("utf-8-sig"),
        text.replace("\n", "\r\n").encode("utf-16"),
        f"/* Licence\n */\n{text} // the end".encode(),
        json.dumps({"subject": "orders-value", "schema": text}).encode(),
    ]
    for number, content in enumerate(files):
        (tmp_path / f"{number}.avsc").write_bytes(content)
    forms = [text, json.loads(text), *files, *tmp_path.iterdir(), str(tmp_path / "0.avsc")]
    assert len({avro(form).serialize(AN_ORDER) for form in forms}) == 1
    assert avro(fastavro.parse_schema(ORDER)).serialize(AN_ORDER)[5:] == avro(text).serialize(AN_ORDER)[5:]


def test_a_file_finds_its_types_in_the_files_beside_it(avro, tmp_path):
    (tmp_path / "line.avsc").write_text(json.dumps(LINE))
    (tmp_path / "broken.avsc").write_text("{")
    (tmp_path / "order.avsc").write_text(json.dumps(record(a="Line", b="shop.Line")))
    value = dict.fromkeys("ab", AN_ORDER["lines"][0])
    assert avro().deserialize(avro(tmp_path / "order.avsc").serialize(value)) == value
    (tmp_path / "line2.avsc").write_text(json.dumps(record("Line", sku="int")))
    with pytest.raises(ConfigurationError, match=r"'shop.Line'.* in one .avsc file"):
        avro(tmp_path / "order.avsc")


@pytest.mark.parametrize(
    ("schema", "options", "message"),
    [
        ("no/such.avsc", {}, "cannot read the Avro schema 'no/such.avsc'"),
        ('/*\n*/{"type": }', {}, "not JSON.*line 2"),
        (record(a="strng"), {}, "'shop.strng', but does not define it"),
        (record(a=[None, "int"]), {}, 'a null is written "null"'),
        (record(a=("int", "x")), {}, "not valid"),
        ({"type": "record", "name": "A"}, {}, "has no 'fields'"),
        (Decimal, {}, "pass type=Decimal"),
        (ORDER, {"type": BytesIO}, "cannot read into"),
        (ORDER, {"references": ["line"]}, "references must map"),
        ("string", {"subject_strategy": "record"}, "needs a schema with a name"),
    ],
)
def test_a_wrong_schema_is_refused_at_once(avro, schema, options, message):
    with pytest.raises(ConfigurationError, match=message):
        avro(schema, **options)


def test_a_readers_schema_reads_older_and_newer_writers(avro):
    reader = record(
        id="double",
        state=STATE | {"default": "NEW"},
        at=(MILLIS, 1000),
        paid=([MONEY, "null"], "\u0001\u0000"),
        tags=(array("string"), []),
    )
    reader["fields"][0]["aliases"] = ["number"]
    older = avro(record(number="int", state=STATE)).serialize({"number": 1, "state": "PAID"})
    newer = avro(
        record(more=array(LINE), at="long", state=STATE | {"symbols": ["LOST"]}, id="long")
    ).serialize({"more": AN_ORDER["lines"], "at": 2000, "state": "LOST", "id": 2})
    read, rest = avro(reader).deserialize, {"paid": Decimal("2.56"), "tags": []}
    read(older)["tags"].append("not shared")
    assert read(older) == {"id": 1.0, "state": "PAID", "at": datetime.fromtimestamp(1, UTC), **rest}
    assert read(newer) == {"id": 2.0, "state": "NEW", "at": datetime.fromtimestamp(2, UTC), **rest}
    assert read(avro(reader).serialize({"id": 1, "state": "PAID"})) == read(older)


def test_a_writers_invalid_default_or_decimal_does_not_stop_reading(avro, framed):
    schema = record(a=("string", None), b=logical("bytes", "decimal"))
    assert avro().deserialize(framed(schema, b"\2a\2b")) == {"a": "a", "b": b"b"}


def test_a_decimal_is_never_rounded(avro, framed):
    assert avro().deserialize(framed(MONEY, (123456789).to_bytes(4))) == Decimal("1234567.89")
    serde = avro(MONEY)
    assert {serde.serialize(each)[5:] for each in (Decimal("1.500"), "1.5", 1.5)} == {b"\0\x96"}


class State(enum.Enum):
    NEW = "NEW"
    PAID = "PAID"


@dataclasses.dataclass
class Line:
    sku: str
    price: Decimal


@dataclasses.dataclass
class Plain:
    id: int
    state: State
    lines: list[Line]
    note: str | None = None


class Struct(msgspec.Struct, rename={"number": "id"}):
    number: int
    state: State
    lines: list[Line]
    note: str | None = None


class Model(pydantic.BaseModel):
    number: int = pydantic.Field(alias="id")
    state: State
    lines: list[Line]
    note: str | None = None


@pytest.mark.parametrize("kind", [Plain, Struct, Model])
def test_values_can_be_of_a_class(avro, kind):
    serde, data = avro(ORDER, type=kind), avro(ORDER).serialize(AN_ORDER)
    order = serde.deserialize(data)
    assert (type(order), order.state, order.lines) == (kind, State.PAID, [Line("é", Decimal("-9.5"))])
    assert serde.serialize(order) == data
    wrong = avro(record(id="long", state="string", lines=array(LINE)))
    with pytest.raises(SerdeError, match=r"\$\.state"):
        avro(type=kind).deserialize(wrong.serialize({"id": 1, "state": "LOST", "lines": []}))


def test_a_union_takes_the_branch_of_the_classs_name_or_of_a_pair(avro):
    serde = avro([LINE | {"name": "Gift"}, LINE])
    line = Line("a", Decimal(1))
    assert [serde.serialize(each)[5] for each in (line, vars(line), ("shop.Line", vars(line)))] == [2, 0, 2]


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        ("long", 1.5, "a: expected long, not float"),
        ("long", True, "a: expected long, not bool"),
        ("int", 2**31, "a: the number does not fit in 32 bits"),
        ("boolean", "no", "a: expected boolean, not str"),
        ("double", Decimal("0.1"), "a: expected double, not Decimal"),
        ("float", 1e300, "a: the number is too large"),
        ("string", None, "a: expected string, not None"),
        ("string", "\ud800", "a: the text holds half"),
        (array("string"), "abc", "a: expected array, not str"),
        (["null", "string"], 1, "a: expected null or string, not int"),
        (STATE, "PAYD", "a: 'PAYD' is no symbol of shop.State; did you mean 'PAID'"),
        ({"type": "map", "values": "int"}, {"k": ""}, "a['k']: expected int"),
        ({"type": "fixed", "name": "F", "size": 2}, b"a", "a: expected 2 bytes"),
        (
            ["null", array(LINE)],
            [{"sku": "", "price": Decimal("0.001")}],
            "a[0].price: the number does not fit",
        ),
        (MONEY, Decimal("NaN"), "a: the number does not fit"),
        (LINE, {"sku": ""}, "a.price: it is missing"),
        (LINE, {"sku": "", "prise": 1}, "a.prise: the schema has no such field; did you mean 'price'"),
        (logical("int", "date"), AT, "a: expected date, not datetime"),
        (logical("string", "uuid"), "x", "a: this str is no valid uuid"),
    ],
)
def test_a_value_that_would_change_is_refused_by_field(avro, kind, value, message):
    with pytest.raises(SerdeError) as caught:
        avro(record(a=kind)).serialize({"a": value})
    assert f"field {message}" in str(caught.value)


@pytest.mark.parametrize(
    ("written", "wanted", "body", "message"),
    [
        (array(LINE), None, b"\4\0\2\1\2\xff", "a[1].sku: it is no valid string"),
        ("string", None, longs(2**40), "a: the body ends"),
        ("string", None, longs(-1), "a: the body ends"),
        (["null", "long"], None, longs(-1, 1), "a: the union has no branch number -1"),
        (["null", "long"], "long", longs(-1, 1), "a: the union has no branch number -1"),
        (["null", "long"], None, longs(2), "a: the union has no branch number 2"),
        (STATE, None, longs(-1), "a: the enum has no symbol number -1"),
        (
            {"type": "map", "values": MILLIS},
            None,
            b"\2\2k" + longs(2**62, 0),
            "a['k']: it is no valid timestamp",
        ),
        (array("double"), None, longs(2**60), "a[0]: the body ends"),
        (array(record("Empty")), None, longs(9_000_000, 0), "a: there are over 10,000 items"),
        (array(array("null")), None, longs(2, 9000, 0, 9000, 0, 0), "a[1]: there are over 10,000 items"),
        pytest.param(MONEY, None, longs(10**6) + b"1" * 10**6, "a: it is no valid decimal", id="digits"),
        pytest.param(NODE, None, b"\2" * 100_000, "a.next.next", id="deep"),
        ("long", "int", b"\2", "a: it was written as long, but the reader's schema has int"),
        (["null", "long"], "long", b"\0", "a: it was written as null"),
        (STATE, STATE | {"symbols": ["NEW"]}, b"\2", "a: the reader's enum has no symbol PAID"),
        (record("B"), record("B", c="int"), b"", "a.c: the writer's schema lacks it"),
    ],
)
def test_a_body_that_cannot_be_read_names_its_field(avro, framed, written, wanted, body, message):
    with pytest.raises(SerdeError) as caught:
        avro(wanted and record(a=wanted)).deserialize(framed(record(a=written), body))
    assert f"field {message}" in str(caught.value)
    assert len(str(caught.value)) < 400


def test_the_search_for_the_field_is_bounded(avro, framed, monkeypatch):
    monkeypatch.setattr("eventproc.model.registry.avro.faults._MAX_VALUES", 10)
    with pytest.raises(SerdeError, match=r"field a\[7\]: the fault is here or later"):
        avro().deserialize(framed(record(a=array("boolean")), longs(99) + bytes(50)))


def test_bytes_after_the_value_are_refused(avro, framed):
    with pytest.raises(SerdeError, match="2 bytes are left"):
        avro().deserialize(framed("long", b"\2\2\2"))


@pytest.mark.parametrize("reader", [None, record(id="double", note=["null", "bytes"], new=("int", 1))])
def test_a_damaged_body_gives_a_value_or_an_error_that_says_where(avro, reader):
    data, read, chance = (
        avro(ORDER).serialize(AN_ORDER | {"note": "x"}),
        avro(reader).deserialize,
        random.Random(1),
    )
    for end in range(5, len(data)):
        with pytest.raises(SerdeError, match="field "):
            read(data[:end])
    faults = []
    for _ in range(1000):
        damaged = bytearray(data)
        damaged[chance.randrange(5, len(data))] = chance.randrange(256)
        try:
            read(damaged)
        except SerdeError as error:
            faults.append(str(error))
    assert faults
    assert [each for each in faults if "field " not in each and "are left" not in each] == []


@pytest.mark.parametrize(
    ("schema", "value", "words"),
    [
        (MILLIS, AT.replace(tzinfo=None), "must have a time zone"),
        (logical("long", "timestamp-micros"), "2024-02-29T01:02:03", "must have a time zone"),
        (logical("long", "local-timestamp-millis"), AT, "must have no time zone"),
        (logical("int", "time-millis"), AT.timetz(), "must have no time zone"),
        (logical("long", "time-micros"), "01:02:03+05:00", "must have no time zone"),
    ],
)
def test_a_time_zone_is_neither_guessed_nor_dropped(avro, schema, value, words):
    with pytest.raises(SerdeError, match=f"field at: .*{words}"):
        avro(record(at=["null", schema])).serialize({"at": value})


def test_events_do_not_share_a_default(avro):
    data = avro(record(id="long", lines=array(record("Line")))).serialize({"id": 1, "lines": [{}, {}]})
    counts = {"type": "map", "values": array("int")}, {"a": [1]}
    serde = avro(record(tags=(array("string"), []), lines=array(record("Line", counts=counts))))
    first = serde.deserialize(data)
    first["tags"].append("paid")
    first["lines"][0]["counts"]["a"].append(2)
    assert first["lines"][1] == {"counts": {"a": [1]}}
    assert serde.deserialize(data) == {"tags": [], "lines": [{"counts": {"a": [1]}}] * 2}
