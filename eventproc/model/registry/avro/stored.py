"""How a streams app keeps Avro in its stores and repartition topics: as plain data, with no schema's id."""

import dataclasses
import enum
import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

from eventproc.model import plain_data
from eventproc.model.errors import ConfigurationError, SerdeError
from eventproc.model.registry.avro.types import CONTENTS, Types, kind_of, logical_type, nodes
from eventproc.model.registry.avro.writing import members
from eventproc.model.serde import Serde, adapted, built_in, checked

Convert = Callable[[Any], Any]

_MARK_SIZE = 4
#: By a stored value's type, the kinds that can read it, with the closest first.
_READ_AS: dict[type, tuple[str, ...]] = {
    int: ("int", "long", "double", "float"),
    str: ("string", "enum", "bytes"),
    bytes: ("bytes", "fixed", "string"),
    list: ("array",),
    dict: ("record", "map"),
}
#: The kinds whose equal values are equal keys.
_ALIKE = {"int": "number", "long": "number", "float": "number", "double": "number", "enum": "string"}


def stored_keys(
    plain: Serde[Any],
    types: Types | None,
    references: Mapping[str, tuple[str, int | None]],
    cls: Any,
    convert: Convert | None,
) -> Serde[Any]:
    """The format names all that would change every key, so that the app refuses its old state then."""
    parts = sorted(_key_parts(types)) if types else []
    for name, (_, version) in sorted(references.items()):
        if version is None:
            raise ConfigurationError(
                f"a topology's keys must not change with the registry: give the reference {name!r} as "
                "(subject, version)"
            )
        parts.append(f"{name} version {version}")
    own = (
        [field["name"] for field in types.root["fields"]] if types and kind_of(types.root) == "record" else []
    )
    if (names := _field_names(cls)) and names != sorted(own):
        parts.append(f"read into {' '.join(names)}")
    detail = f" ({', '.join(parts)})" if parts else ""
    return adapted(plain, detail, _as_plain, convert) if convert else adapted(plain, detail, _same, _same)


def _key_parts(types: Types) -> Iterator[str]:
    if (whole := _key_type(types.root, types)) not in ("record", "string"):
        yield whole
    for each in nodes(types.root):
        for field in each["fields"] if kind_of(each) == "record" else ():
            yield f"{field['name']}: {_key_type(field['type'], types)}"


def _key_type(schema: Any, types: Types) -> str:
    kind = kind_of(schema := types.defined(schema))
    if kind == "union":
        return " or ".join(sorted({_key_type(each, types) for each in schema} - {"null"}))
    if kind in CONTENTS:
        return f"{kind} of {_key_type(schema[CONTENTS[kind]], types)}"
    return str(schema["logicalType"]) if logical_type(schema) else _ALIKE.get(kind, kind)


def _field_names(cls: Any) -> list[str]:
    if dataclasses.is_dataclass(cls):
        return sorted(field.name for field in dataclasses.fields(cls))
    if fields := getattr(cls, "model_fields", None):
        return sorted(field.serialization_alias or name for name, field in fields.items())
    return sorted(getattr(cls, "__struct_encode_fields__", ()))


def stored_values(get_types: Callable[[], Types | None], convert: Convert | None) -> Serde[Any]:
    """A value is a checksum of the reader's schema, a byte, and plain data.

    One with another checksum is brought up to date. The byte is 1 if its records had just the schema's
    fields. Otherwise a reducer or a class has its own, which a new schema must not take away.
    """

    @cache
    def current() -> tuple[Types | None, bytes]:
        types = get_types()
        text = json.dumps(types and types.bare(logical=True), sort_keys=True)
        return types, zlib.crc32(text.encode()).to_bytes(_MARK_SIZE)

    def write(value: Any) -> bytes:
        types, mark = current()
        data = plain_data.encode(plain := _as_plain(value) if convert else value)
        return mark + (b"\1" if types and _fits(plain, types.root, types) else b"\0") + data

    def read(data: bytes) -> Any:
        types, mark = current()
        value = plain_data.decode(data[_MARK_SIZE + 1 :])
        if types and data[:_MARK_SIZE] != mark:
            value = _resolved(value, types.root, types, strict=data[_MARK_SIZE] == 1)
        return convert(value) if convert else value

    serde = built_in("avro data 1", write, read)
    return checked(serde, write) if convert else serde


def _same(value: Any) -> Any:
    return value


def _as_plain(value: Any) -> Any:
    """Undo the reading into the user's type."""
    kind = type(value)
    if kind is list or kind is tuple:
        return list(map(_as_plain, value))
    if kind is set or kind is frozenset:
        return sorted(map(_as_plain, value), key=plain_data.encode)
    if isinstance(value, enum.Enum):
        return _as_plain(value.value)
    if kind is not dict and kind in plain_data.PLAIN_TYPES:
        return value
    if kind is bytearray:
        return bytes(value)
    return {_as_plain(name): _as_plain(each) for name, each in members(value, "a record").items()}


def _fits(value: Any, schema: Any, types: Types) -> bool:
    """Whether each record in it has exactly the schema's fields."""
    if type(value) is not dict and type(value) is not list:
        return True
    if (schema := _branch(value, schema, types)) is None:
        return False
    if part := CONTENTS.get(schema["type"]):
        return all(
            _fits(it, schema[part], types) for it in (value.values() if type(value) is dict else value)
        )
    for field in schema["fields"]:
        if field["name"] not in value or not _fits(value[field["name"]], field["type"], types):
            return False
    return len(value) == len(schema["fields"])


def _branch(value: Any, schema: Any, types: Types) -> Any:
    """The type, or the branch of a union, that reads this value best. None if none does."""
    kinds, schema = _READ_AS.get(type(value), ()), types.defined(schema)
    if type(schema) is not list:
        return schema if kind_of(schema) in kinds else None

    def distance(branch: Any) -> tuple[float, ...]:
        if type(value) is dict:
            return (-_likeness(value, branch),)
        lacks_symbol = kind_of(branch) == "enum" and value not in branch["symbols"]
        is_promoted = kind_of(branch) not in kinds[:2]
        return lacks_symbol, is_promoted, bool(logical_type(branch))

    return min((it for it in map(types.defined, schema) if kind_of(it) in kinds), key=distance, default=None)


def _likeness(value: Any, schema: Any) -> float:
    """The share of fields in common. A map takes what no record is much like."""
    if kind_of(schema) != "record":
        return 0.49
    names = {_stored_name(value, field) or field["name"] for field in schema["fields"]}
    return len(names & value.keys()) / len(either) if (either := names | value.keys()) else 1


def _stored_name(record: dict[str, Any], field: dict[str, Any]) -> str | None:
    return next((name for name in (field["name"], *field.get("aliases", ())) if name in record), None)


def _resolved(value: Any, schema: Any, types: Types, *, strict: bool) -> Any:
    """Return what the reader's schema would make of an event with this value."""
    if (schema := _branch(value, schema, types)) is None:
        return value
    kind = kind_of(schema)
    if kind == "array":
        return [_resolved(each, schema["items"], types, strict=strict) for each in value]
    if kind == "map":
        return {name: _resolved(it, schema["values"], types, strict=strict) for name, it in value.items()}
    if kind == "record":
        return _record(value, schema, types, strict=strict)
    if kind == "enum":
        return value if value in schema["symbols"] else schema.get("default", value)
    if kind in ("bytes", "fixed"):  # they do not say what scale a decimal would have
        return value.encode() if type(value) is str else value
    return types.default(schema, value.decode() if type(value) is bytes else value)


def _record(stored: dict[str, Any], schema: Any, types: Types, *, strict: bool) -> dict[str, Any]:
    record, rest = {}, dict(stored)
    for field in schema["fields"]:
        if name := _stored_name(stored, field):
            record[field["name"]] = _resolved(stored[name], field["type"], types, strict=strict)
            rest.pop(name, None)
        elif "default" in field:
            record[field["name"]] = types.default(field["type"], field["default"])
        elif strict:
            raise SerdeError(f"it was stored without the field `{field['name']}`: give that a default")
    return record if strict else record | rest
