"""JSON has no bytes, so `send` takes them as `tail` prints them, wherever an Avro schema has bytes."""

import base64
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from eventproc.model.registry.avro.format import types_of
from eventproc.model.registry.avro.types import kind_of
from eventproc.model.registry.schema import Schema


def bytes_decoder(schema: Schema) -> Callable[[Any], Any]:
    types = types_of(schema)

    def decode(value: Any, wanted: Any) -> Any:
        if not isinstance(value, dict | list):
            return value
        kind = kind_of(wanted := types.defined(wanted))
        if kind == "union":
            # Only one branch is followed, or a recursive schema would take exponential time.
            branches = [each for each in map(types.defined, wanted) if _takes(each, value)]
            return decode(value, branches[0]) if branches else value
        if isinstance(value, list):
            return [decode(each, wanted["items"]) for each in value] if kind == "array" else value
        if kind == "record":
            fields = {field["name"]: field["type"] for field in wanted["fields"]}
            return {name: decode(each, fields.get(name, "null")) for name, each in value.items()}
        if kind == "map":
            return {name: decode(each, wanted["values"]) for name, each in value.items()}
        if _takes(wanted, value):
            with suppress(ValueError, TypeError):
                return base64.b64decode(value["base64"], validate=True)
        return value

    return lambda value: decode(value, types.root)


def _takes(schema: Any, value: dict[str, Any] | list[Any]) -> bool:
    kind = kind_of(schema)
    if isinstance(value, list):
        return kind == "array"
    if kind == "record":
        return value.keys() <= {field["name"] for field in schema["fields"]}
    return kind == "map" or (kind in ("bytes", "fixed") and list(value) == ["base64"])
