"""An Avro schema in one piece, with its named types, its logical types and its defaults."""

import decimal
from collections.abc import Iterator, Mapping
from typing import Any

import fastavro
from fastavro.read import LOGICAL_READERS

from eventproc.model.errors import ConfigurationError

PRIMITIVES = "null", "boolean", "int", "long", "float", "double", "bytes", "string"
NAMED = "record", "enum", "fixed"
#: The member that holds the type of an array's or a map's contents.
CONTENTS = {"array": "items", "map": "values"}

_JSON_TYPES: dict[str, tuple[type, ...]] = {
    "null": (type(None),),
    "boolean": (bool,),
    **dict.fromkeys(("int", "long"), (int,)),
    **dict.fromkeys(("float", "double"), (int, float)),
    **dict.fromkeys(("bytes", "string", "enum", "fixed"), (str,)),
    **dict.fromkeys(("record", "map"), (dict,)),
    "array": (list,),
}
_EXACT = decimal.Context(prec=decimal.MAX_PREC)
_SPARE_BYTES = 64


def _read_decimal(data: bytes, schema: Any, _: object) -> decimal.Decimal:
    """fastavro's own rounds a value that has too many digits, and takes minutes for a megabyte of them."""
    if len(data) > schema["precision"] + _SPARE_BYTES:
        raise ValueError(f"{len(data)} bytes are too many for a decimal of {schema['precision']} digits")
    return decimal.Decimal(int.from_bytes(data, signed=True)).scaleb(-schema.get("scale", 0), _EXACT)


#: A name of our own, which leaves the application's use of fastavro as it is.
DECIMAL = "eventproc-decimal"
LOGICAL_READERS.update(dict.fromkeys((f"bytes-{DECIMAL}", f"fixed-{DECIMAL}"), _read_decimal))


def kind_of(schema: Any) -> str:
    return "union" if isinstance(schema, list) else schema if isinstance(schema, str) else str(schema["type"])


def logical_type(schema: Any) -> str | None:
    """In fastavro's spelling, as "int-date". Avro says to ignore one that is unknown or invalid."""
    if not isinstance(schema, dict) or "logicalType" not in schema:
        return None
    if (name := schema["logicalType"]) == "decimal":
        precision, scale = schema.get("precision"), schema.get("scale", 0)
        valid = type(precision) is type(scale) is int and precision > 0 and 0 <= scale <= precision
        name = DECIMAL if valid else None
    return full if (full := f"{schema['type']}-{name}") in LOGICAL_READERS else None


def title(schema: Any) -> str:
    """A type, for an error."""
    if isinstance(schema, list):
        return " or ".join(map(title, schema))
    if isinstance(schema, str):
        return schema
    return str(schema["logicalType"] if logical_type(schema) else schema.get("name", schema["type"]))


def nodes(schema: Any) -> Iterator[Any]:
    """A type and all within it. Names are not followed."""
    yield schema
    if isinstance(schema, list):
        within = schema
    elif isinstance(schema, str):
        within = []
    elif schema["type"] == "record":
        within = [field["type"] for field in schema["fields"]]
    else:
        within = [schema[CONTENTS[schema["type"]]]] if schema["type"] in CONTENTS else []
    for each in within:
        yield from nodes(each)


class Types:
    """A copy of a schema in which each name is full, and is defined at its first use.

    `outside` has the definitions of the names that the schema only refers to.
    """

    def __init__(self, schema: Any, outside: Mapping[str, Any] | None = None) -> None:
        self._outside = outside or {}
        self.named: dict[str, Any] = {}
        self.missing: list[str] = []
        try:
            self.root = self._linked(schema, "")
        except KeyError as error:
            raise ConfigurationError(f"the Avro schema is not valid: a part of it has no {error}") from None
        except (TypeError, AttributeError, RecursionError) as error:
            raise ConfigurationError(f"the Avro schema is not valid: {error}") from None

    def defined(self, schema: Any) -> Any:
        return self.named.get(schema, schema) if isinstance(schema, str) else schema

    def default(self, schema: Any, value: Any) -> Any:
        """What reading would give for a default, which a schema states in JSON."""
        kind = kind_of(schema := self.defined(schema))
        if kind == "union":
            fitting = (each for each in schema if type(value) in _JSON_TYPES[kind_of(self.defined(each))])
            return self.default(next(fitting, schema[0]), value)
        if kind == "record":
            given = {field["name"]: field.get("default") for field in schema["fields"]} | value
            return {
                each["name"]: self.default(each["type"], given[each["name"]]) for each in schema["fields"]
            }
        if kind == "array":
            return [self.default(schema["items"], each) for each in value]
        if kind == "map":
            return {key: self.default(schema["values"], each) for key, each in value.items()}
        if kind in ("bytes", "fixed", "float", "double"):
            value = value.encode("latin-1") if kind in ("bytes", "fixed") else float(value)
        if logical := logical_type(schema):
            try:
                return LOGICAL_READERS[logical](value, schema, None)
            except ValueError:  # as "" for a uuid
                pass
        return value

    def bare(self, *, logical: bool) -> Any:
        """A copy with only what decides the bytes, and if asked the logical types."""

        def strip(schema: Any) -> Any:
            if not isinstance(schema, dict):
                return schema if isinstance(schema, str) else [*map(strip, schema)]
            kind = schema["type"]
            kept = {"type": kind}
            if kind in NAMED:
                kept |= {
                    key: schema[key] for key in ("name", "namespace", "size", "symbols") if key in schema
                }
            if kind == "record":
                kept["fields"] = [{"name": f["name"], "type": strip(f["type"])} for f in schema["fields"]]
            elif kind in CONTENTS:
                kept[CONTENTS[kind]] = strip(schema[CONTENTS[kind]])
            elif logical and (name := logical_type(schema)):
                kept["logicalType"] = name.partition("-")[2]
                kept |= {key: schema[key] for key in ("precision", "scale") if key in schema}
            return kept if len(kept) > 1 else kind

        return strip(self.root)

    def _linked(self, schema: Any, namespace: str) -> Any:
        if isinstance(schema, list):
            return [self._linked(each, namespace) for each in schema]
        if isinstance(schema, str):
            return schema if schema in PRIMITIVES else self._referred(schema, namespace)
        if not isinstance(schema, dict):
            raise TypeError(f'{schema!r} is no type (a null is written "null")')
        kind = "record" if schema["type"] == "error" else schema["type"]
        if kind in PRIMITIVES:
            return dict(schema)
        if kind in tuple(CONTENTS):
            return schema | {CONTENTS[kind]: self._linked(schema[CONTENTS[kind]], namespace)}
        if kind not in NAMED:
            return self._linked(kind, namespace)
        if (name := full_name(schema["name"], schema.get("namespace", namespace))) in self.named:
            return name
        namespace = name.rpartition(".")[0]
        linked = self.named[name] = schema | {"type": kind, "name": name, "namespace": namespace}
        if kind == "record":
            linked["fields"] = [
                field
                | {"name": full_name(field["name"], None), "type": self._linked(field["type"], namespace)}
                for field in schema["fields"]
            ]
        return linked

    def _referred(self, name: str, namespace: str) -> Any:
        for each in full_name(name, namespace), name:
            if each in self.named:
                return each
            if definition := self._outside.get(each):
                return self._linked(definition, "")
        self.missing.append(full_name(name, namespace))
        return name


def full_name(name: str, namespace: str | None) -> str:
    if not isinstance(name, str):
        raise TypeError(f"{name!r} is no name")
    return f"{namespace}.{name}" if namespace and "." not in name else name


def as_record(schema: Any) -> Any:
    """Parse a schema as the one field, `value`, of a record. fastavro parses other types anew at each use."""
    wrapper = {"type": "record", "name": "eventproc_value", "fields": [{"name": "value", "type": schema}]}
    return fastavro.parse_schema(wrapper)
