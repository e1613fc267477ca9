"""Turns a line of JSON into an event in the registry's format."""

import json
import numbers
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import msgspec

from eventproc.cli.arguments import Args
from eventproc.cli.json_lines import BadLineError, key_fields, text_key
from eventproc.cli.registry.formats import serde_for
from eventproc.model.errors import ConfigurationError, SerdeError, UnknownSchemaError
from eventproc.model.events import EventData
from eventproc.model.registry.client import SchemaRegistry
from eventproc.model.serde import for_topic
from eventproc.model.text import decode_text


class Encoder:
    def __init__(self, registry: SchemaRegistry, topic: str, args: Args) -> None:
        self._key_fields: list[str] = args.key_field or []
        subject = args.subject or f"{topic}-value"
        try:
            self._value = _Writer(registry, subject, args.message, key=False)
        except UnknownSchemaError as error:
            raise ConfigurationError(
                f"the registry has no subject {subject!r}: register a schema there, or name another with "
                "--subject. To send plain JSON, leave out --registry and EVENTPROC_REGISTRY"
            ) from error
        self._key: _Writer | None = None
        try:
            if self._key_fields:
                self._key = _Writer(registry, args.key_subject or f"{topic}-key", args.key_message, key=True)
        except UnknownSchemaError:  # most topics have a schema for values, and keys in text
            if args.key_subject or args.key_message or len(self._key_fields) > 1:
                subject = args.key_subject or f"{topic}-key"
                raise ConfigurationError(f"the registry has no subject {subject!r} for the keys") from None

    def event(self, number: int, body: bytes, value: Any) -> EventData:
        key: bytes | str | None = None
        if self._key:
            fields = key_fields(number, self._key.read(body, value), self._key_fields)
            first = fields[self._key_fields[0]]
            whole = len(fields) == 1 and (isinstance(first, dict) or not self._key.has_fields)
            key = self._key.write(number, "has a key that ", first if whole else fields)
        elif self._key_fields:
            key = text_key(number, value, self._key_fields[0])
        # JSON is sent as it is, with every digit of its numbers.
        value = msgspec.Raw(body) if self._value.kind == "JSON" else self._value.read(body, value)
        return EventData(self._value.write(number, "", value), key)


class _Writer:
    def __init__(self, registry: SchemaRegistry, subject: str, message: str | None, *, key: bool) -> None:
        schema, self._subject = registry.latest_schema(subject), subject
        # The subject is fixed, so the topic does not matter.
        self._serialize = for_topic(serde_for(registry, schema.kind, subject, message), "", key=key).serialize
        self.kind = schema.kind
        self._with_bytes: Callable[[Any], Any] = lambda value: value
        if schema.kind == "AVRO":
            from eventproc.cli.registry.avro_bytes import bytes_decoder

            self._with_bytes = bytes_decoder(schema)
        #: Whether it describes an object, and not a single string or number.
        self.has_fields = schema.kind == "PROTOBUF" or _describes_object(json.loads(schema.text))

    def read(self, body: bytes, value: Any) -> Any:
        """Avro needs the line read again, since a float would round an amount that a decimal keeps."""
        return json.loads(decode_text(body), parse_float=_number) if self.kind == "AVRO" else value

    def write(self, number: int, what: str, value: Any) -> bytes:
        try:
            return self._serialize(self._with_bytes(value))
        except (SerdeError, RecursionError) as error:
            raise BadLineError(number, f"{what}does not fit the subject {self._subject!r}: {error}") from None


def _describes_object(schema: Any) -> bool:
    return isinstance(schema, dict) and (schema.get("type") in ("record", "object") or "properties" in schema)


class _LongNumber(Decimal):
    """A number that a float would round. A decimal takes it whole, and a double takes it too."""


numbers.Real.register(_LongNumber)


def _number(text: str) -> float | Decimal:
    return rounded if Decimal(repr(rounded := float(text))) == Decimal(text) else _LongNumber(text)
