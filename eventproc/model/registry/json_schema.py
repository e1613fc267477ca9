"""JSON Schema in Confluent's wire format: the header, and then JSON."""

import json
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

import msgspec

from eventproc.model.errors import ConfigurationError, RegistryError, SerdeError
from eventproc.model.pydantic_json import needs_pydantic
from eventproc.model.registry.framing import HEADER_SIZE
from eventproc.model.registry.json_validation import Validator
from eventproc.model.registry.schema import Schema, dependencies
from eventproc.model.serde import Serde, adapted

_DRAFT_7 = "http://json-schema.org/draft-07/schema#"
_DRAFT_2020 = "https://json-schema.org/draft/2020-12/schema"


class JsonFormat:
    """`plain` is the serde of the JSON alone, with the type if there is one. `keys` is its form for keys."""

    kind = "JSON"

    def __init__(self, plain: Serde[Any], keys: Serde[Any], type: Any) -> None:
        self._plain, self._keys = plain, keys
        self._own = None if type is None else _generated(type)
        self.record_name: str | None = self._own.get("title") if self._own else None

    def own_schema(self) -> Schema | None:
        return Schema("JSON", json.dumps(self._own, separators=(",", ":"))) if self._own else None

    def stored(self, plain: Serde[Any], *, key: bool) -> Serde[Any]:
        """The format names a key's fields, since a new one would change every key."""
        records = [self._own, *self._own.get("$defs", {}).values()] if key and self._own else []
        if not (names := sorted(name for each in records for name in each.get("properties", ()))):
            return self._plain
        return adapted(self._plain, f" ({', '.join(names)})", lambda key: key, lambda key: key)

    def reader(self, schema: Schema) -> Callable[[bytes], Any]:
        decode = self._plain.deserialize

        def read(data: bytes) -> Any:
            try:
                return decode(data[HEADER_SIZE:])
            except (ValueError, RecursionError) as error:
                raise SerdeError(f"cannot read the JSON written with schema {schema.id}: {error}") from None

        return read

    def writer(self, schema: Schema, header: bytes, *, key: bool = False) -> Callable[[Any], bytes]:
        references = {each.name: _loaded(each.schema) for each in dependencies(schema)}
        what = f"JSON schema {int.from_bytes(header)}"
        check = Validator(_loaded(schema), references, what, typed=self._own is not None).check
        encode = (self._keys if key else self._plain).serialize

        def write(value: Any) -> bytes:
            try:
                # Check what readers will see, in which a date or a Decimal has become a string.
                seen = _standard_json(data := encode(value))
            except (ValueError, TypeError, OverflowError, RecursionError) as error:
                raise SerdeError(f"the value does not fit {what}: {error}") from None
            check(seen, len(data))
            return header + data

        return write


def _loaded(schema: Schema) -> Any:
    try:
        return json.loads(schema.text)
    except (ValueError, RecursionError) as error:
        raise RegistryError(f"JSON schema {schema.id} in the registry cannot be parsed: {error}") from None


def _standard_json(data: bytes) -> Any:
    """Refuse NaN and the infinities, which readers in other languages cannot parse."""
    try:
        return msgspec.json.decode(data)
    except ValueError:
        value = json.loads(data, parse_constant=lambda text: ...)
    waiting = [("$", value)]
    for path, each in waiting:
        if each is ...:
            raise ValueError(f"JSON has no NaN or infinity - at `{path}`")
        if isinstance(each, dict):
            waiting += [(f"{path}.{name}", inner) for name, inner in each.items()]
        elif isinstance(each, list):
            waiting += [(f"{path}[{index}]", inner) for index, inner in enumerate(each)]
    return value


def _generated(kind: Any) -> dict[str, Any]:
    try:
        schema = _described(kind)
    except (TypeError, NameError, RuntimeError) as error:
        raise ConfigurationError(f"Serdes.json_schema cannot describe {kind!r}: {error}") from error
    definitions = schema.pop("$defs", {})
    if "$ref" in schema:  # the record's name is the title at the top
        reference = schema.pop("$ref")
        schema |= definitions[name := unquote(reference.rpartition("/")[2])]
        if json.dumps(reference) not in json.dumps(definitions):
            del definitions[name]
    # A registry takes a new optional field as backward compatible only if the old version allowed no others.
    for each in schema, *definitions.values():
        if "properties" in each:
            each.setdefault("additionalProperties", False)
    schema |= {"$defs": definitions} if definitions else {}
    # Every registry knows draft 7, which only lacks this way to describe a tuple.
    return {"$schema": _DRAFT_2020 if '"prefixItems":' in json.dumps(schema) else _DRAFT_7, **schema}


def _described(kind: Any) -> dict[str, Any]:
    if not needs_pydantic(kind):
        return msgspec.json.schema(kind)
    from pydantic import TypeAdapter

    schema = TypeAdapter(kind).json_schema(mode="serialization")
    for each in schema, *schema.get("$defs", {}).values():
        if "required" in each:  # computed fields are not written
            fields = each.get("properties", {})
            each["required"] = [name for name in each["required"] if not fields.get(name, {}).get("readOnly")]
    return schema
