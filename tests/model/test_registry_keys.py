"""Equal keys get equal bytes, and so the same partition, in each of the registry's formats."""

from dataclasses import dataclass
from decimal import Decimal

import pytest

from eventproc import SchemaRegistry, Serdes
from eventproc.model.serde import for_topic
from tests.support.protos import message, proto_file

ONE, OTHER = {"a": 1, "b": 2}, {"b": 2, "a": 1}
COUNTS = {"type": "map", "values": "long"}
KEYS = proto_file(message("Key", "map string int64 counts"), name="keys.proto")


@dataclass
class Key:
    counts: dict[str, int]
    price: Decimal


def avro(kind):
    schema = {"type": "record", "name": "Key", "fields": [{"name": "part", "type": kind}]}
    return lambda client: Serdes.avro(client, schema)


@pytest.mark.parametrize(
    ("make", "one", "other"),
    [
        (avro(["null", {"type": "array", "items": COUNTS}]), {"part": [ONE]}, {"part": [OTHER]}),
        (avro({"type": "array", "items": "long"}), {"part": {0, 8}}, {"part": {8, 0}}),
        (avro("double"), {"part": 0.0}, {"part": -0.0}),
        (lambda client: Serdes.json_schema(client, subject="any"), ONE | {"n": 1}, OTHER | {"n": 1.0}),
        (
            lambda client: Serdes.json_schema(client, Key),
            Key(ONE, Decimal("1.5")),
            Key(OTHER, Decimal("1.50")),
        ),
        (lambda client: Serdes.protobuf(client, KEYS.Key), KEYS.Key(counts=ONE), KEYS.Key(counts=OTHER)),
    ],
)
def test_equal_keys_get_equal_bytes(registry, make, one, other):
    registry.register("any", {"type": "object"}, "JSON")
    serde = for_topic(make(SchemaRegistry(registry.url)), "orders", key=True)
    assert one == other
    assert serde.serialize(one) == serde.serialize(other)


def test_a_value_under_the_same_subject_keeps_its_order(registry):
    serde = Serdes.avro(SchemaRegistry(registry.url), COUNTS, subject="counts")
    written = [for_topic(serde, "orders", key=key).serialize(OTHER) for key in (True, False)]
    assert [list(serde.deserialize(data)) for data in written] == [["a", "b"], ["b", "a"]]
