import json
import re
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from functools import reduce
from typing import Annotated

import msgspec
import pydantic
import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.json_schema import JSONDeserializer, JSONSerializer
from confluent_kafka.serialization import SerializationContext

from eventproc import ConfigurationError, RegistryError, SchemaRegistry, SerdeError, Serdes
from eventproc.model.registry import json_validation
from eventproc.model.registry.json_validation import Validator
from eventproc.model.serde import for_topic

CONTEXT = SerializationContext("orders", "value")
DRAFT_2020 = "https://json-schema.org/draft/2020-12/schema"
#: Python's `re` would take years over this pattern and text.
SLOW, LONG = "^(a+)+$", "a" * 100 + "!"


@dataclass
class Line:
    sku: str
    qty: Annotated[int, msgspec.Meta(ge=1)] = 1


@dataclass
class Order:
    price: Decimal
    day: date
    lines: list[Line] = field(default_factory=list)


class Tree(msgspec.Struct, rename="camel"):
    at_point: tuple[int, float]
    children: "list[Tree]" = []


class Invoice(pydantic.BaseModel):
    price: Decimal = pydantic.Field(alias="Price", decimal_places=2)
    name: str = pydantic.Field(pattern=r"^\w+$")

    @pydantic.computed_field
    def double(self) -> Decimal:
        return self.price * 2


def serde(registry, kind=None, **options):
    return for_topic(Serdes.json_schema(SchemaRegistry(registry.url), kind, **options), "orders", key=False)


def check(schema, value, references=None):
    Validator(schema, references or {}, "the schema").check(value, 100)


def nested(depth, key, inner):
    for _ in range(depth):
        inner = {key: inner}
    return inner


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        (
            Order(Decimal("1.50"), date(2020, 1, 2), [Line("é")]),
            {"price": "1.50", "day": "2020-01-02", "lines": [{"sku": "é", "qty": 1}]},
        ),
        (
            Tree((1, 2.5), [Tree((3, 4.5))]),
            {"atPoint": [1, 2.5], "children": [{"atPoint": [3, 4.5], "children": []}]},
        ),
        (Invoice(Price="1.50", name="a"), {"Price": "1.50", "name": "a"}),
    ],
    ids=["dataclass", "struct", "pydantic"],
)
def test_types_both_ways_with_confluents_client(registry, value, plain):
    ours = serde(registry, type(value))
    data, client = ours.serialize(value), SchemaRegistryClient({"url": registry.url})
    assert data[:5] == b"\0\0\0\0\1"
    assert JSONDeserializer(None, schema_registry_client=client)(data, CONTEXT) == plain
    theirs = JSONSerializer(registry.schemas[1].text, client, conf={"auto.register.schemas": False})
    assert theirs(plain, CONTEXT)[:5] == data[:5]
    assert ours.deserialize(theirs(plain, CONTEXT)) == value
    assert serde(registry).deserialize(data) == plain
    assert serde(registry).serialize(plain) == data


def test_a_generated_schema_is_named_and_closed(registry):
    serde(registry, Line, subject_strategy="topic_record").serialize(Line("tea"))
    assert list(registry.subjects) == ["orders-Line"]
    assert json.loads(registry.schemas[1].text) == {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "Line",
        "type": "object",
        "properties": {"sku": {"type": "string"}, "qty": {"type": "integer", "minimum": 1, "default": 1}},
        "required": ["sku"],
        "additionalProperties": False,
    }
    with pytest.raises(ConfigurationError, match="cannot describe"):
        serde(registry, SchemaRegistry)


@pytest.mark.parametrize(
    ("kind", "value", "fault"),
    [
        (Order, Order(Decimal(1), date.min, [Line("tea", 0)]), "$.lines[0].qty"),
        (Line, {"sku": "tea", "colour": "red"}, "'colour' was unexpected"),
        (Tree, Tree((1, float("nan"))), "no NaN or infinity - at `$.atPoint[1]`"),
        (Invoice, Invoice.model_construct(price=Decimal(1), name="a b"), "$.name"),
        (Line, object(), "does not fit JSON schema 1"),
    ],
)
def test_a_write_is_validated(registry, kind, value, fault):
    with pytest.raises(SerdeError, match=re.escape(fault)):
        serde(registry, kind).serialize(value)


def test_a_type_reads_other_versions_and_names_what_does_not_fit(registry):
    read, header = serde(registry, Line).deserialize, registry.register("other", {}, "JSON").to_bytes(5)
    assert read(header + b'{"sku": "tea", "colour": "red"}') == Line("tea", 1)
    for body, fault in [(b'{"sku": 1}', "$.sku"), (b"{}", "`sku`"), (b"{", "malformed"), (b"", "malformed")]:
        with pytest.raises(SerdeError, match=re.escape(fault)):
            read(header + body)
    with pytest.raises(SerdeError, match="recursion"):
        serde(registry).deserialize(header + b"[" * 100_000)


@pytest.mark.parametrize("root", [{}, {"$id": "https://shop.example/order.json"}])
def test_with_no_type_it_writes_by_the_latest_and_its_references(registry, root):
    registry.register("cents", {"type": "integer", "minimum": 0}, "JSON")
    money = {"$schema": DRAFT_2020, "properties": {"cents": {"$ref": "cents.json"}}, "required": ["cents"]}
    registry.register("money", money, "JSON", [{"name": "cents.json", "subject": "cents", "version": 1}])
    registry.register("orders-value", {"type": "string"}, "JSON")
    order = root | {"properties": {"total": {"$ref": "money.json"}}}
    registry.register(
        "orders-value", order, "JSON", [{"name": "money.json", "subject": "money", "version": 1}]
    )
    write = serde(registry).serialize
    assert write({"total": {"cents": 5}}) == b'\0\0\0\0\4{"total":{"cents":5}}'
    with pytest.raises(SerdeError, match=re.escape("`$.total.cents` breaks the rule `minimum: 0`")) as error:
        write({"total": {"cents": -4711}})
    assert "4711" not in str(error.value)
    with pytest.raises(SerdeError, match=re.escape("'cents' is a required property - at `$.total`")):
        write({"total": {}})


def test_a_url_is_never_fetched(registry):
    registry.register("orders-value", {"$ref": f"{registry.url}/schemas/ids/1"}, "JSON")
    with pytest.raises(RegistryError, match="URLs are never fetched"):
        serde(registry).serialize({})
    assert [each.path for each in registry.requests] == ["/subjects/orders-value/versions/latest"]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": SLOW}, "aa", LONG),
        ({"items": {"$schema": DRAFT_2020, "pattern": SLOW}}, ["aa"], [LONG]),
        ({"propertyNames": {"pattern": SLOW}}, {"aa": 1}, {LONG: 1}),
        ({"patternProperties": {SLOW: {"type": "null"}}}, {LONG: 1}, {"aa": 1}),
        ({"patternProperties": {SLOW: {}}, "additionalProperties": False}, {"aa": 1}, {LONG: 1}),
        ({"pattern": r"^(?!^[-+.]*$)(?=.{2})[+-]?\d*\.?\d*$"}, "1.5", "-."),
        ({"pattern": r"^[\u00e0-\u00ff]\\u0041$"}, "é\\u0041", "éA"),
        ({"pattern": "b"}, "abc", "\ud800"),
    ],
)
def test_patterns_take_linear_time(schema, good, bad):
    check(schema, good)
    with pytest.raises(SerdeError):
        check(schema, bad)


def test_decimal_steps_and_long_lists():
    check({"multipleOf": 0.01}, 19.99)
    check({"uniqueItems": True}, [1, True, *({"n": [n]} for n in range(30_000))])
    for schema, value in [({"multipleOf": 0.01}, 19.991), ({"uniqueItems": True}, [{"n": 1}, {"n": 1.0}])]:
        with pytest.raises(SerdeError, match=next(iter(schema))):
            check(schema, value)


def closed(inner, _):
    return {"unevaluatedProperties": False, "allOf": [inner]}


DOUBLING = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)} | {"d40": {}}


@pytest.mark.parametrize(
    ("schema", "fault"),
    [
        ({"pattern": r"(a)\1"}, "cannot run its pattern"),
        ({"pattern": "^(?!a)b|c"}, "cannot run its pattern"),
        ({"$ref": "#"}, "form a loop"),
        (nested(62, "not", {"$ref": "#"}), "form a loop"),
        ({"$ref": "#/$defs/d0", "$defs": DOUBLING}, "too much work"),
        ({"$schema": DRAFT_2020, "unevaluatedProperties": False, "$ref": "#"}, "form a loop"),
        ({"$schema": DRAFT_2020} | reduce(closed, range(30), {}), "too much work"),
        (nested(500, "not", {}), "nested more than 64 deep"),
        ({"type": "text"}, "not a valid schema"),
        (7, "not a valid schema"),
        ({"$ref": "#/title", "title": "x"}, "cannot be used"),
        ({"$schema": DRAFT_2020, "patternProperties": {SLOW: {}}, "unevaluatedProperties": False}, "both"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_schema_that_cannot_be_used_is_not_the_values_fault(schema, fault, monkeypatch):
    monkeypatch.setattr(json_validation, "_STEPS", 0)
    with pytest.raises(RegistryError, match=fault):
        check(schema, "a" if "pattern" in fault else {})


def test_a_value_that_is_too_deep_is_at_fault():
    schema = {"properties": {"next": {"$ref": "#"}}}
    check(schema, nested(64, "next", {}))
    with pytest.raises(SerdeError, match="nested too deeply"):
        check(schema, nested(600, "next", {}))
