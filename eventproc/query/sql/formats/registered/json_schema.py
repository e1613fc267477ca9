"""JSON_SR: the schemas that Kafka Connect's converter makes of SQL's types, and the types of any schema."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from eventproc.model.registry.framing import HEADER_SIZE
from eventproc.model.registry.json_validation import Validator
from eventproc.model.registry.schema import Schema, dependencies
from eventproc.query.catalog.types import Base, DataType, TypeMismatchError
from eventproc.query.sql.formats.base import Layout
from eventproc.query.sql.formats.json import decode_exactly, json_writer
from eventproc.query.sql.formats.registered.shapes import CONNECT_NAMES, Convert, Shape

#: JSON's type, and Connect's.
_WRITTEN = {
    "STRING": ("string", None), "BOOLEAN": ("boolean", None), "BYTES": ("string", "bytes"),
    "INTEGER": ("integer", "int32"), "BIGINT": ("integer", "int64"), "DOUBLE": ("number", "float64"),
    "DECIMAL": ("number", "bytes"), "TIMESTAMP": ("integer", "int64"), "DATE": ("integer", "int32"),
    "TIME": ("integer", "int32"),
}  # fmt: skip
_BASES: dict[str, Base] = {"boolean": "BOOLEAN", "integer": "BIGINT", "number": "DOUBLE", "null": "NULL"}
_CONNECT_BASES: dict[str, Base] = {
    "int8": "INTEGER",
    "int16": "INTEGER",
    "int32": "INTEGER",
    "bytes": "BYTES",
}
_LOGICAL: dict[str, Any] = {name: base for base, name in CONNECT_NAMES.items()}
#: A STRING column takes any JSON value, as its text.
_ANYTHING = Shape("STRING")
_MAX_HOPS = 8


def generated(layout: Layout, kind: DataType) -> Schema:
    title = {"title": name} if (name := layout.options.full_name) else {}
    return Schema("JSON", json.dumps(title | _described(kind), separators=(",", ":")))


def _described(kind: DataType) -> dict[str, Any]:
    if kind.base == "STRUCT":
        fields = {name: {"connect.index": n, **_or_null(each)} for n, (name, each) in enumerate(kind.fields)}
        return {"type": "object", "properties": fields}
    if kind.member and kind.base == "ARRAY":
        return {"type": "array", "items": _or_null(kind.member)}
    if kind.member:
        return {"type": "object", "connect.type": "map", "additionalProperties": _or_null(kind.member)}
    plain, connect = _WRITTEN[kind.base]
    found: dict[str, Any] = {"type": plain} | ({"connect.type": connect} if connect else {})
    if kind.base in CONNECT_NAMES:
        found |= {"title": CONNECT_NAMES[kind.base], "connect.version": 1}
    if kind.base == "DECIMAL":
        found["connect.parameters"] = {
            "scale": str(kind.scale),
            "connect.decimal.precision": str(kind.precision),
        }
    return found


def _or_null(kind: DataType) -> dict[str, Any]:
    return {"oneOf": [{"type": "null"}, _described(kind)]}


def shape_of(schema: Schema, name: str | None) -> Shape:
    root = json.loads(schema.text)
    return _Shapes(_references(schema)).of(root, root)


def decoder(schema: Schema, prepare: Callable[[Shape], Convert]) -> Convert:
    convert = prepare(shape_of(schema, None))
    return lambda data: convert(decode_exactly(data[HEADER_SIZE:]))


def encoder(schema: Schema, header: bytes, layout: Layout) -> Callable[[Any], bytes]:
    write = json_writer(layout.types)
    if layout.options.schema_id is None:  # the schema was made for these values
        return lambda value: header + write(value)
    check = Validator(
        json.loads(schema.text), _references(schema), f"JSON schema {schema.id}", typed=False
    ).check

    def write_checked(value: Any) -> bytes:
        check(json.loads(data := write(value)), len(data))
        return header + data

    return write_checked


def _references(schema: Schema) -> dict[str, Any]:
    return {each.name: json.loads(each.schema.text) for each in dependencies(schema)}


class _Shapes:
    def __init__(self, references: dict[str, Any]) -> None:
        self._references = references

    def of(self, schema: Any, root: Any, hops: int = 0) -> Shape:
        """`root` is the document that `schema` is in."""
        if not isinstance(schema, dict) or hops > _MAX_HOPS:
            return _ANYTHING
        if isinstance(target := schema.get("$ref"), str):
            document, _, pointer = target.partition("#")
            found = root = self._references.get(document) if document else root
            for step in pointer.split("/")[1:]:
                name = unquote(step).replace("~1", "/").replace("~0", "~")
                found = found.get(name) if isinstance(found, dict) else None
            return self.of(found, root, hops + 1)
        if isinstance(kind := schema.get("type"), list):
            return _either([self.of(schema | {"type": each}, root, hops + 1) for each in kind])
        branches = schema.get("oneOf") or schema.get("anyOf")
        if isinstance(branches, list) and "properties" not in schema and kind in (None, "object"):
            return _either([self.of(each, root, hops + 1) for each in branches])
        if isinstance(all_of := schema.get("allOf"), list) and kind in (None, "object"):
            rest = {name: each for name, each in schema.items() if name != "allOf"}
            shapes = [self.of(each, root, hops + 1) for each in (*all_of, rest)]
            if not (objects := [each for each in shapes if each.base == "STRUCT"]):
                return shapes[0]
            return replace(objects[0], parts=lambda: {n: it for o in objects for n, it in o.parts().items()})
        takes_anything = schema.keys().isdisjoint(("type", "enum", "const", "properties"))
        return replace(self._single(schema, root), nullable=kind == "null" or takes_anything)

    def _single(self, schema: dict[str, Any], root: Any) -> Shape:
        kind, connect = str(schema.get("type")), str(schema.get("connect.type"))
        if isinstance(fields := schema.get("properties"), dict) and fields and kind in ("object", "None"):
            ordered = sorted(fields.items(), key=lambda field: _index(field[1]))
            return Shape("STRUCT", lambda: {name: self.of(each, root) for name, each in ordered})
        if kind == "object":
            return Shape("MAP", lambda: {"": self.of(schema.get("additionalProperties"), root)})
        if kind == "array":
            listed = Shape("ARRAY", lambda: {"": self.of(schema.get("items"), root)})
            if connect != "map":
                return listed
            entry = listed.parts()[""]
            return Shape("MAP", lambda: {"": entry.parts().get("value", _ANYTHING)}, entries=listed)
        if (logical := _LOGICAL.get(title := str(schema.get("title")))) == "DECIMAL":
            return _decimal(schema.get("connect.parameters") or {})
        base = logical or _CONNECT_BASES.get(connect) or _BASES.get(kind, "STRING")
        return Shape(base, connect_name=title, keeps_digits=True)


def _decimal(given: Any) -> Shape:
    try:
        precision, scale = int(given.get("connect.decimal.precision", 64)), int(given.get("scale", 0))
    except (AttributeError, TypeError, ValueError):
        raise TypeMismatchError("it has a Decimal whose precision or scale is not a number") from None
    return Shape("DECIMAL", precision=precision, scale=scale)


def _index(field: Any) -> int:
    return index if isinstance(field, dict) and type(index := field.get("connect.index")) is int else 1 << 31


def _either(branches: list[Shape]) -> Shape:
    others = [each for each in branches if each.base != "NULL"]
    if len(others) == 1:
        shape = others[0]
    else:
        is_number = {each.base for each in others} == {"BIGINT", "DOUBLE"}
        shape = Shape("DOUBLE", keeps_digits=True) if is_number else _ANYTHING
    return replace(shape, nullable=any(each.nullable for each in branches))
