"""AVRO: the schemas that Kafka Connect's converter makes of SQL's types, and the types of any schema."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from eventproc.model.registry.avro.format import types_of
from eventproc.model.registry.avro.reading import make_reader
from eventproc.model.registry.avro.types import CONTENTS, Types, kind_of, logical_type, nodes
from eventproc.model.registry.avro.writing import make_writer
from eventproc.model.registry.schema import Schema
from eventproc.query.catalog.types import Base, DataType
from eventproc.query.sql.formats.base import Layout
from eventproc.query.sql.formats.registered.shapes import CONNECT_NAMES, Convert, Shape

_USUAL_NAME = "io.confluent.ksql.avro_schemas.KsqlDataSourceSchema"
_WRITTEN = {"INTEGER": "int", "BIGINT": "long"}
_WRITTEN_TIMES = {
    "TIMESTAMP": ("long", "timestamp-millis"),
    "DATE": ("int", "date"),
    "TIME": ("int", "time-millis"),
}
_BASES: dict[str, Base] = {
    "null": "NULL", "boolean": "BOOLEAN", "int": "INTEGER", "long": "BIGINT", "float": "DOUBLE",
    "double": "DOUBLE", "string": "STRING", "enum": "STRING", "bytes": "BYTES", "fixed": "BYTES",
}  # fmt: skip
_NARROW = "float", "enum", "fixed"
_TIMES: dict[str, Shape] = {
    "int-date": Shape("DATE"),
    "int-time-millis": Shape("TIME"),
    "long-time-micros": Shape("TIME", units=1000),
    **{
        f"long-{zone}timestamp-{unit}": Shape("TIMESTAMP", units=units)
        for zone in ("", "local-")
        for unit, units in (("millis", 1), ("micros", 1000), ("nanos", 1_000_000))
    },
}
#: Our own attribute in a schema.
_TIME = "eventproc.time"


def generated(layout: Layout, kind: DataType) -> Schema:
    taken: set[str] = set()

    def record(name: str, fields: list[tuple[str, DataType, str]]) -> dict[str, Any]:
        while name in taken:
            name += "_"
        taken.add(name)
        namespace, _, short = name.rpartition(".")
        listed = [
            {"name": field, "type": ["null", of(kind, f"{name}_{suffix}")], "default": None}
            for field, kind, suffix in fields
        ]
        place = {"namespace": namespace} if namespace else {}
        return {"type": "record", "name": short, **place, "fields": listed}

    def of(kind: DataType, name: str) -> Any:
        if kind.base == "STRUCT":
            return record(name, [(field, each, field) for field, each in kind.fields]) | {
                "connect.name": name
            }
        if kind.member and kind.base == "ARRAY":
            return {"type": "array", "items": ["null", of(kind.member, name)]}
        if kind.member:
            entry = record(name, [("key", DataType("STRING"), "MapKey"), ("value", kind.member, "MapValue")])
            return {
                "type": "array",
                "items": entry | {"connect.internal.type": "MapEntry"},
                "connect.name": name,
            }
        if kind.base not in CONNECT_NAMES:
            return _WRITTEN.get(kind.base, kind.base.lower())
        connect = {"connect.version": 1, "connect.name": CONNECT_NAMES[kind.base]}
        if kind.temporal:
            plain, logical = _WRITTEN_TIMES[kind.base]
            return {"type": plain, **connect, "logicalType": logical}
        parameters = {"scale": str(kind.scale), "connect.decimal.precision": str(kind.precision)}
        sized = {"type": "bytes", "scale": kind.scale, "precision": kind.precision}
        return {**sized, **connect, "connect.parameters": parameters, "logicalType": "decimal"}

    return Schema(
        "AVRO", json.dumps(of(kind, layout.options.full_name or _USUAL_NAME), separators=(",", ":"))
    )


def shape_of(schema: Schema, name: str | None) -> Shape:
    types = _plain_types(schema)
    return _shape(types.root, types)


def decoder(schema: Schema, prepare: Callable[[Shape], Convert]) -> Convert:
    types = _plain_types(schema)
    convert, read = prepare(_shape(types.root, types)), make_reader(types, None, schema.id)
    return lambda data: convert(read(data))


def encoder(schema: Schema, header: bytes, layout: Layout) -> Callable[[Any], bytes]:
    return make_writer(_plain_types(schema), header, key=layout.is_key)


def _plain_types(schema: Schema) -> Types:
    """A schema with the same bytes, in which times stay numbers and a union's value tells its branch."""
    types = types_of(schema)
    for number, each in enumerate(list(nodes(types.root))):
        if isinstance(each, dict) and each.get("logicalType", "decimal") != "decimal":
            each[_TIME] = f"{each['type']}-{each.pop('logicalType')}"
        elif isinstance(each, list) and sum(kind_of(it) != "null" for it in each) > 1:
            branches = enumerate(zip(each, _branch_names(each), strict=True))
            each[:] = [_wrapped(it, name, f"eventproc.branch_{number}_{n}") for n, (it, name) in branches]
    return Types(types.root)


def _branch_names(union: list[Any]) -> list[str]:
    """Without their namespaces, unless only those tell them apart, as for v1.Order and v2.Order."""
    full = [each if isinstance(each, str) else each.get("name", each["type"]) for each in union]
    short = [each.rpartition(".")[2] for each in full]
    return [
        name if short.count(name) == 1 else whole.replace(".", "_")
        for name, whole in zip(short, full, strict=True)
    ]


def _wrapped(branch: Any, name: str, record: str) -> Any:
    if kind_of(branch) == "null":
        return branch
    return {"type": "record", "name": record, "fields": [{"name": name, "type": branch}]}


def _shape(schema: Any, types: Types) -> Shape:
    if not isinstance(schema, list):
        return replace(_required(types.defined(schema), types), nullable=kind_of(schema) == "null")
    branches = [types.defined(each) for each in schema if kind_of(each) != "null"]
    if len(branches) > 1:
        fields = [each["fields"][0] for each in branches]
        shape = Shape(
            "STRUCT", lambda: {it["name"]: _shape(it["type"], types) for it in fields}, is_union=True
        )
    else:
        shape = _required(branches[0] if branches else "null", types)
    return replace(shape, nullable=len(branches) < len(schema))


def _required(schema: Any, types: Types) -> Shape:
    kind = kind_of(schema)
    if kind == "record":
        return Shape("STRUCT", lambda: {it["name"]: _shape(it["type"], types) for it in schema["fields"]})
    if kind in CONTENTS:
        base: Base = "MAP" if kind == "map" else "ARRAY"
        shape = Shape(base, lambda: {"": _shape(schema[CONTENTS[kind]], types)})
        if kind == "array" and _is_entry(entry := types.defined(schema["items"])):
            return Shape("MAP", lambda: {"": _shape(entry["fields"][1]["type"], types)}, entries=shape)
        return shape
    if logical_type(schema):
        return Shape("DECIMAL", precision=schema["precision"], scale=schema.get("scale", 0))
    given = schema if isinstance(schema, dict) else {}
    return _TIMES.get(given.get(_TIME, "")) or Shape(
        _BASES[kind], connect_name=str(given.get("connect.name")), is_narrow=kind in _NARROW
    )


def _is_entry(schema: Any) -> bool:
    if kind_of(schema) != "record" or [each["name"] for each in schema["fields"]] != ["key", "value"]:
        return False
    return "MapEntry" in (schema.get("connect.internal.type"), schema["name"].rpartition(".")[2])
