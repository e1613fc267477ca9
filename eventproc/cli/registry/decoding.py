"""Turns keys and values in the registry's format into JSON, whichever of the three formats they have."""

import base64
import json
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from functools import cache, lru_cache, partial
from typing import Any

import msgspec

from eventproc.cli.output import ascii_json, note, one_line
from eventproc.cli.registry import schema_id
from eventproc.cli.registry.formats import serde_for
from eventproc.model.errors import SerdeError, UnknownSchemaError
from eventproc.model.events import EventData
from eventproc.model.registry.client import SchemaRegistry, catalog_of
from eventproc.model.registry.framing import HEADER_SIZE

_MAX_NOTES, _MAX_IDS = 10, 10_000


class Decoder:
    def __init__(self, registry: SchemaRegistry) -> None:
        self._catalog = catalog_of(registry)
        self._serde_of_kind = cache(partial(serde_for, registry))
        self._kind_of_id = lru_cache(_MAX_IDS)(self._find)
        self._notes = 0

    def line(self, event: EventData, plain: dict[str, object]) -> str:
        """Tail's `plain` fields as JSON, with the key and body decoded. May raise RegistryError."""
        fields = {name: json.dumps(value) for name, value in plain.items()}
        for name, data in ("key", event.key), ("body", event.body):
            if not (data and (number := schema_id(data))):
                continue
            if (kind := self._kind_of_id(number)) is None:
                self._note(event, name, f"the registry has no schema {number}; is it the right one?")
                continue
            try:
                fields |= {name: self._decoded(kind, data), f"{name}_schema_id": str(number)}
            except (SerdeError, RecursionError) as error:
                self._note(event, name, one_line(error))
        return "{" + ", ".join(f'"{name}": {text}' for name, text in fields.items()) + "}"

    def _decoded(self, kind: str, data: bytes) -> str:
        if kind == "JSON":
            with suppress(ValueError):  # parsing it would round a long number
                return ascii_json(msgspec.json.format(data[HEADER_SIZE:], indent=0))
        return json.dumps(_as_json(self._serde_of_kind(kind).deserialize(data)))

    def _find(self, number: int) -> str | None:
        try:
            return self._catalog.by_id(number).kind
        except UnknownSchemaError:
            return None

    def _note(self, event: EventData, name: str, fault: str) -> None:
        self._notes += 1
        if self._notes <= _MAX_NOTES:
            place = f"offset {event.offset} of partition {event.partition_id}"
            last = " (further such notes are left out)" * (self._notes == _MAX_NOTES)
            note(f"eventproc: the {name} at {place} is not decoded: {fault}{last}")


def _as_json(value: Any) -> Any:
    """In the forms that `send` reads."""
    if isinstance(value, dict):
        return {name: _as_json(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal):
        return f"{value:f}"
    return value if value is None or isinstance(value, str | int | float) else str(value)
