"""How a streams app keeps Avro in its stores and repartition topics: as plain data, with no registry."""

import enum
import json
import zlib
from collections.abc import Callable
from typing import Any

from eventproc.model import plain_data
from eventproc.model.errors import SerdeError
from eventproc.model.registry.avro.types import Types, kind_of, nodes
from eventproc.model.registry.avro.writing import members
from eventproc.model.serde import Serde, adapted, built_in, checked

Convert = Callable[[Any], Any]

_MARK_SIZE = 4


def stored_keys(plain: Serde[Any], types: Types | None, convert: Convert | None) -> Serde[Any]:
    """The format names the fields: a new one would change every key, so the app must refuse its old state."""
    records = [each for each in nodes(types.root) if kind_of(each) == "record"] if types else []
    names = ", ".join(sorted(field["name"] for each in records for field in each["fields"]))
    detail = f" ({names})" if names else ""
    return adapted(plain, detail, _as_plain, convert) if convert else adapted(plain, detail, _same, _same)


def stored_values(types: Types | None, convert: Convert | None) -> Serde[Any]:
    """A value starts with a checksum of the reader's schema, and one from another is brought up to date."""
    mark = zlib.crc32(json.dumps(types and types.bare(logical=True), sort_keys=True).encode()).to_bytes(
        _MARK_SIZE
    )

    def write(value: Any) -> bytes:
        return mark + plain_data.encode(_as_plain(value) if convert else value)

    def read(data: bytes) -> Any:
        value = plain_data.decode(data[_MARK_SIZE:])
        if types and data[:_MARK_SIZE] != mark:
            value = _resolved(value, types.root, types)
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


def _resolved(value: Any, schema: Any, types: Types) -> Any:
    """Give records the reader's fields, by name, alias or default."""
    kind = kind_of(schema := types.defined(schema))
    if kind == "union" and type(value) in (dict, list):
        wanted = ("array",) if type(value) is list else ("record", "map")
        fitting = [each for each in map(types.defined, schema) if kind_of(each) in wanted]
        best = max(fitting, key=lambda each: _likeness(value, each), default=None)
        return _resolved(value, best, types) if best else value
    if kind == "array" and type(value) is list:
        return [_resolved(each, schema["items"], types) for each in value]
    if kind == "map" and type(value) is dict:
        return {name: _resolved(each, schema["values"], types) for name, each in value.items()}
    if kind == "record" and type(value) is dict:
        return {field["name"]: _field(value, field, types) for field in schema["fields"]}
    if kind == "enum" and value not in schema["symbols"]:
        return schema.get("default", value)
    return float(value) if kind in ("float", "double") and type(value) is int else value


def _likeness(value: Any, schema: Any) -> float:
    """The share of fields in common. A map takes what no record is much like."""
    if kind_of(schema) != "record":
        return 0.49
    names = {field["name"] for field in schema["fields"]}
    return len(names & value.keys()) / len(either) if (either := names | value.keys()) else 1


def _field(record: dict[str, Any], field: dict[str, Any], types: Types) -> Any:
    for name in field["name"], *field.get("aliases", ()):
        if name in record:
            return _resolved(record[name], field["type"], types)
    if "default" not in field:
        raise SerdeError(f"it was stored without the field `{field['name']}`: give that a default")
    return types.default(field["type"], field["default"])
