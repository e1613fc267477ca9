import base64
import json
import random
import re

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer, ProtobufSerializer
from confluent_kafka.serialization import SerializationContext
from google.protobuf import any_pb2, timestamp_pb2, wrappers_pb2
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.type import date_pb2

from eventproc import ConfigurationError, RegistryError, SchemaRegistry, SerdeError, Serdes
from eventproc.model.registry.protobuf import protobuf_format
from eventproc.model.registry.schema import Schema
from eventproc.model.serde import for_topic
from tests.support.protos import message, proto_file

CONTEXT = SerializationContext("orders", "value")
CURRENCY = proto_file(message("Currency", "string code"), name="currency.proto")
MONEY = proto_file(
    message("Money", "int64 cents", "Currency currency"), name="common/money.proto", imports=[CURRENCY]
)
SHOP = proto_file(
    message(
        "Order",
        "string id",
        "Money total",
        "repeated Line lines",
        ".google.protobuf.Timestamp at",
        "map string int64 counts",
        nested=[message("Line", "string sku", "int32 qty", nested=[message("Note", "string text")])],
    ),
    message("Refund", "string id"),
    *[message(f"Later{n}", "string id") for n in range(2, 70)],
    imports=[MONEY, CURRENCY, timestamp_pb2],
)
ORDER = SHOP.Order(
    id="o-1",
    total={"cents": 2**60, "currency": {"code": "EUR"}},
    lines=[{"sku": "tea", "qty": 2}],
    at={"seconds": 86400},
    counts={"a": 1},
)


def serde(registry, kind=None, *, key=False, **options):
    return for_topic(Serdes.protobuf(SchemaRegistry(registry.url), kind, **options), "orders", key=key)


def confluent(registry):
    return SchemaRegistryClient({"url": registry.url, "max.retries": 0})


def reader(kind, text):
    """With no registry, as there are many cases."""
    read = protobuf_format(kind).reader(Schema("PROTOBUF", text, id=1))
    return lambda body, indexes=b"\0": read(b"\0\0\0\0\1" + indexes + body)


@pytest.mark.parametrize(
    ("value", "indexes"),
    [
        (ORDER, b"\0"),
        (SHOP.Refund(), b"\2\2"),
        (SHOP.Order.Line.Note(text="é"), b"\6\0\2\0"),
        (SHOP.Later69(id="x"), b"\2\x8a\1"),
    ],
    ids=["first", "second and empty", "nested after a map", "long index"],
)
def test_the_bytes_and_the_references_are_those_of_confluents_client(registry, value, indexes):
    kind = type(value)
    ours = serde(registry, kind)
    data = ours.serialize(value)
    assert data[:5] == b"\0\0\0\0\3" and data[5:] == indexes + value.SerializeToString()
    assert list(registry.subjects) == ["currency.proto", "common/money.proto", "orders-value"]
    conf = {"auto.register.schemas": False, "subject.name.strategy.type": "TOPIC"}
    theirs = ProtobufSerializer(kind, confluent(registry), conf)(value, CONTEXT)
    assert theirs == data and ours.deserialize(theirs) == value
    assert ProtobufDeserializer(kind)(data, CONTEXT) == value


def test_it_finds_what_confluents_client_registered_and_asks_once(registry):
    ours = serde(registry, SHOP.Order, auto_register=False)
    theirs = ProtobufSerializer(SHOP.Order, confluent(registry))(ORDER, CONTEXT)
    registry.requests.clear()
    for _ in range(3):
        assert ours.serialize(ORDER) == theirs and ours.deserialize(theirs) == ORDER
    asked = [(each.method, each.path) for each in registry.requests]
    assert len(asked) == len(set(asked)) == 6
    assert not any(path.endswith("/versions") for _, path in asked)


@pytest.mark.parametrize(
    ("strategy", "subject"),
    [("topic", "orders-key"), ("record", "shop.Order.Line"), ("topic_record", "orders-shop.Order.Line")],
)
def test_subjects(registry, strategy, subject):
    serde(registry, SHOP.Order.Line, key=True, subject_strategy=strategy).serialize(SHOP.Order.Line())
    assert list(registry.subjects)[-1] == subject


def test_another_message_type_or_format_is_refused(registry):
    orders, refund = serde(registry, SHOP.Order), SHOP.Refund(id="r")
    data = serde(registry, SHOP.Refund).serialize(refund)
    with pytest.raises(SerdeError, match=r"is a shop.Refund message \(schema 3\).* reads shop.Order"):
        orders.deserialize(data)
    with pytest.raises(SerdeError, match=r"is a shop\.Currency message"):
        orders.deserialize(b"\0\0\0\0\1\0\x0a\1x")  # also the first in its file
    with pytest.raises(SerdeError, match="is AVRO and not PROTOBUF"):
        orders.deserialize(registry.register("text", '"string"').to_bytes(5) + b"\0")
    with pytest.raises(SerdeError, match=r"writes a shop\.Order message, and not a Refund"):
        orders.serialize(refund)

    both = serde(registry, [SHOP.Order, SHOP.Refund])
    assert [both.deserialize(data), both.deserialize(orders.serialize(ORDER))] == [refund, ORDER]
    with pytest.raises(ConfigurationError, match="only reads"):
        both.serialize(refund)


@pytest.mark.parametrize("given", [dict, ORDER, [], "", SHOP])
def test_what_is_not_a_class_is_refused(given):
    with pytest.raises(ConfigurationError, match="generated Protobuf class"):
        protobuf_format(given)


FLAT = proto_file(
    message("Order", "string id", "Line line", "Order next", nested=[message("Line", "string sku")])
)


def chain(depth):
    body = b""
    for _ in range(depth):
        size = wrappers_pb2.UInt32Value(value=len(body)).SerializeToString()[1:] or b"\0"
        body = b"\x1a" + size + body
    return body


@pytest.mark.parametrize(
    ("indexes", "body", "fault"),
    [
        (b"", b"", "indexes after the schema id are cut off"),
        (b"\4\0", b"", "are cut off"),
        (b"\2\1", b"", "negative"),
        (b"\xfe\xff\x7f", b"", "too many"),
        (b"\2\x0e", b"", "no message at the indexes [7]"),
        (b"\0", b"\x0a\5ab", "field `id` is cut off"),
        (b"\0", b"\x0a\1a\x12\3\x0a\1\xff", "field `line.sku` is not UTF-8"),
        (b"\0", b"\xff", "the message is cut off"),
        (b"\0", chain(300), "field `next` is nested more than 100 deep"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
@pytest.mark.parametrize("kind", [FLAT.Order, None], ids=["class", "dict"])
def test_damage_is_named(kind, indexes, body, fault):
    with pytest.raises(SerdeError, match=re.escape(fault)):
        reader(kind, FLAT.text)(body, indexes)


@pytest.mark.parametrize("kind", [FLAT.Order, None], ids=["class", "dict"])
def test_any_bytes_give_a_value_or_a_serde_error(kind):
    read, rng, refused = reader(kind, FLAT.text), random.Random(1), 0
    whole = b"\0" + FLAT.Order(id="abc", line={"sku": "tea"}, next={"id": "d"}).SerializeToString()
    for _ in range(2000):
        data = bytearray(whole)
        data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            read(bytes(data), b"")
        except SerdeError:
            refused += 1
    assert 500 < refused < 2000


def test_the_first_message_may_be_spelled_out():
    assert reader(FLAT.Order, FLAT.text)(b"\x0a\1a", b"\2\0").id == "a"


def test_a_writer_that_does_not_count_map_entries():
    file = proto_file(message("Order", "map string string tags", nested=[message("Line", "string sku")]))
    read = reader(file.Order.Line, file.text)
    assert read(b"\x0a\1a", b"\4\0\0").sku == read(b"\x0a\1a", b"\4\0\2").sku == "a"


def test_older_and_newer_writers_may_add_rename_and_move():
    old = proto_file(message("Order", "string id", "int32 cents"))
    new = proto_file(message("Other"), message("Order", "string key", "int64 cents", "string note"))
    assert reader(new.Order, old.text)(old.Order(id="a", cents=-5).SerializeToString()) == new.Order(
        key="a", cents=-5
    )
    body = new.Order(key="a", cents=5, note="n").SerializeToString()
    read = reader(old.Order, new.text)(body, b"\2\2")
    assert (read.id, read.cents, read.SerializeToString()) == ("a", 5, body)


@pytest.mark.parametrize(
    ("theirs", "ours", "fine", "lost"),
    [
        (["int64 n"], ["int32 n"], {"n": 7}, {"n": 2**32 + 7}),
        (["int64 n"], ["uint64 n"], {"n": 7}, {"n": -7}),
        (["sint32 n"], ["int32 n"], {}, {"n": 7}),
        (["string n"], ["int64 n"], {}, {"n": "7"}),
        (["double n"], ["float n"], {}, {"n": 1.5}),
        (["repeated string n"], ["bytes n"], {"n": ["a"]}, {"n": ["a", "b"]}),
        (["string n", "string m"], ["oneof string n", "oneof string m"], {"n": "a"}, {"n": "a", "m": "b"}),
        (["map string int64 n"], ["map string int32 n"], {"n": {"a": 1}}, {"n": {"a": 2**40}}),
    ],
)
def test_a_changed_type_is_refused_where_it_would_change_the_value(theirs, ours, fine, lost):
    writer, own = (
        proto_file(message("Order", "repeated Line lines"), message("Line", *each)) for each in (theirs, ours)
    )
    read = reader(own.Order, writer.text)
    body = writer.Order(lines=[fine]).SerializeToString()
    assert read(body) == own.Order.FromString(body)
    with pytest.raises(SerdeError, match=r"field `lines\.n` was written as .* would lose or change"):
        read(writer.Order(lines=[fine, lost]).SerializeToString())


def test_proto2_required_fields_and_closed_enums():
    old, new = (
        proto_file(message("Order", f"{rule} string id", "State state", enums={"State": to}), syntax="proto2")
        for rule, to in [("required", ["NEW"]), ("optional", ["NEW", "VOID"])]
    )
    read = reader(old.Order, new.text)
    assert read(new.Order(id="a", state="NEW").SerializeToString()).id == "a"
    with pytest.raises(SerdeError, match="field `state`"):
        read(new.Order(id="a", state="VOID").SerializeToString())
    with pytest.raises(SerdeError, match="required field `id` is missing"):
        read(b"")
    format = protobuf_format(old.Order)
    with pytest.raises(SerdeError, match="missing required fields: id"):
        format.writer(format.own_schema(), b"")(old.Order())


def test_equal_maps_have_equal_bytes(registry):
    write, names = serde(registry, SHOP.Order, key=True).serialize, [f"k{n}" for n in range(50)]
    one, other = (SHOP.Order(counts=dict.fromkeys(each, 1)) for each in (names, names[::-1]))
    assert write(one) == write(other)


def test_dicts_by_the_registered_descriptor(registry):
    data, dicts = ProtobufSerializer(SHOP.Order, confluent(registry))(ORDER, CONTEXT), serde(registry)
    value = dicts.deserialize(data)
    assert value == {
        "id": "o-1",
        "total": {"cents": 2**60, "currency": {"code": "EUR"}},
        "lines": [{"sku": "tea", "qty": 2}],
        "at": "1970-01-02T00:00:00Z",
        "counts": {"a": 1},
    }
    assert dicts.serialize(json.loads(json.dumps(value))) == data
    line = serde(registry, "shop.Order.Line").serialize({"sku": "tea"})
    assert ProtobufDeserializer(SHOP.Order.Line)(line, CONTEXT).sku == "tea"
    assert dicts.deserialize(line) == {"sku": "tea", "qty": 0}
    for bad, fault in [({"idd": 1}, "idd"), ({"lines": [{"qty": 2**40}]}, "qty"), ([], "from a dict")]:
        with pytest.raises(SerdeError, match=fault):
            dicts.serialize(bad)
    with pytest.raises(ConfigurationError, match=r"no message shop\.Nope, only shop\.Order"):
        serde(registry, "shop.Nope").serialize({})


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("token", b"\xff!", "not base64!"),
        ("cents", "9007199254740993", "9007199254740993.0"),
        ("state", 1, 1.5),
        ("orders", [{}], [""]),
        ("tokens", {"a": "YQ=="}, {"a": "!!"}),
    ],
)
def test_a_dict_is_never_written_as_another_value(name, good, bad):
    fields = "bytes token", "int64 cents", "State state", "repeated Order orders", "map string bytes tokens"
    file = proto_file(message("Order", *fields, enums={"State": ["NEW", "VOID"]}))
    write = protobuf_format(None).writer(Schema("PROTOBUF", file.text), b"")
    held = {"cents": 2**53 + 1, "tokens": {"a": b"a"}}.get(name, good)
    assert write({name: good}) == b"\0" + file.Order(**{name: held}).SerializeToString()
    with pytest.raises(SerdeError, match=f"field `orders.{name}` takes"):
        write({"orders": [{name: bad}]})


def test_dicts_with_the_types_that_registries_have_built_in():
    decimal = proto_file(
        message("Decimal", "bytes value", "uint32 precision", "int32 scale"),
        name="confluent/type/decimal.proto",
        package="confluent.type",
    )
    fields = "google.type.Date day", "confluent.type.Decimal price", "google.protobuf.Int64Value n"
    file = proto_file(
        message("Order", *fields, "google.protobuf.Any extra"),
        imports=[date_pb2, decimal, wrappers_pb2, any_pb2, proto_file(name="confluent/meta.proto")],
    )
    read = reader(None, file.text)
    value = file.Order(day={"year": 2020}, price={"value": b"\1", "scale": 2}, n={"value": 3})
    assert read(value.SerializeToString()) == {
        "day": {"year": 2020, "month": 0, "day": 0},
        "price": {"value": "AQ==", "precision": 0, "scale": 2},
        "n": 3,
    }
    with pytest.raises(SerdeError, match=r"cannot be made a dict.*shop\.Unknown"):
        read(file.Order(extra={"type_url": "x/shop.Unknown"}).SerializeToString())


def test_a_class_needs_only_names_and_dicts_need_the_whole_descriptor():
    text = """
        package shop; // message Comment {}
        option note = "message Quoted {";
        enum State { NEW = 0; }
        message Refund { oneof message { string id = 1; } }
        /* } */ message Order { string message = 1 [(x) = {a: 1}]; message Line { string sku = 1; } }
    """
    assert reader(FLAT.Order.Line, text)(b"\x0a\1a", b"\4\2\0").sku == "a"
    with pytest.raises(SerdeError, match=r"is a shop\.Refund"):
        reader(FLAT.Order, text)(b"")
    with pytest.raises(RegistryError, match=r"only as \.proto text"):
        reader(None, text)
    with pytest.raises(RegistryError, match="has no message"):
        reader(FLAT.Order, "<html>")

    file = FileDescriptorProto.FromString(FLAT.DESCRIPTOR.serialized_pb)
    file.dependency.append("os/path.proto")
    text = base64.b64encode(file.SerializeToString()).decode()
    assert reader(FLAT.Order, text)(b"\x0a\1a").id == "a"
    with pytest.raises(RegistryError, match=r"imports 'os/path\.proto', which is missing"):
        reader(None, text)
