"""JSON for pydantic's models. Pydantic is optional, so nothing here imports it unless the user has."""

import dataclasses
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from typing import Any, get_args, get_origin, get_type_hints, is_typeddict

import msgspec

from eventproc.model.errors import ConfigurationError, SerdeError
from eventproc.model.json_codec import JsonReader, encode_json, json_encoder, with_floats
from eventproc.model.keys import Speller

#: What pydantic writes for a `SecretStr`.
_MASK = b'"**********"'
_SECRET = "a secret field would be written as stars: give it a field_serializer, or a plain type"
_MAX_FAULTS = 5
_EXACT_JSON = JsonReader(float_hook=msgspec.Raw)
#: A number that may have more digits than a float holds.
_find_long_number = re.compile(rb"[\d.]{17}").search
_LONG_AS_DECIMAL = JsonReader(
    float_hook=lambda text: float(text) if Decimal(repr(float(text))) == Decimal(text) else Decimal(text)
)


def needs_pydantic(kind: Any, seen: frozenset[int] = frozenset()) -> bool:
    """Whether this type is one of pydantic's, or has one in it, as `list[Order]` does."""
    if "pydantic" not in sys.modules or id(kind) in seen:
        return False
    plain = get_origin(kind) or kind
    if hasattr(plain, "__pydantic_validator__") or hasattr(plain, "__get_pydantic_core_schema__"):
        return True
    parts = [*get_args(kind)]
    if isinstance(plain, type) and (dataclasses.is_dataclass(plain) or is_typeddict(plain)):
        with suppress(NameError):  # which msgspec then reports
            parts += get_type_hints(plain).values()
    return any(needs_pydantic(each, seen | {id(kind)}) for each in parts)


class ModelJson:
    """Reads and writes one type. Its errors name fields, and leave out the input that pydantic's show."""

    def __init__(self, kind: Any) -> None:
        from pydantic import PydanticUserError, TypeAdapter, ValidationError

        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(kind)
            self._adapter.rebuild()
        except (PydanticUserError, NameError) as error:
            raise ConfigurationError(f"Serdes.of cannot read {kind!r}: {error}") from error
        self._invalid = ValidationError
        self._validate = self._adapter.validator.validate_json
        self._names = frozenset(_names_in(self._adapter.core_schema))
        self._has_decimal = "decimal" in self._names

    def read(self, data: bytes) -> Any:
        try:
            value = self._validate(data)
            if self._has_decimal and _find_long_number(data):
                # Pydantic reads a JSON number through a float, so a Decimal's has to come as text.
                exact = with_floats(_LONG_AS_DECIMAL.read(data), self._dumped(value, "python"))
                value = self._validate(encode_json(exact))
            return value
        except self._invalid as error:
            faults = error.errors(include_url=False, include_input=False, include_context=False)
        # Out here, so that the error with the input is not even the context of this one.
        malformed = faults[0]["type"] == "json_invalid" and not faults[0]["loc"]
        # It may have a byte-order mark, say. If it is no JSON at all, this says what it is.
        if malformed and (plain := encode_json(_EXACT_JSON.read(data))) != data:
            return self.read(plain)
        raise self._refusal(faults)

    def convert(self, value: Any) -> Any:
        """Validate what another format has decoded."""
        try:
            return self._adapter.validate_python(value)
        except self._invalid as error:
            faults = error.errors(include_url=False, include_input=False, include_context=False)
        raise self._refusal(faults)

    def _refusal(self, faults: list[Any]) -> SerdeError:
        more = f"; and {len(faults) - _MAX_FAULTS} more" if len(faults) > _MAX_FAULTS else ""
        return SerdeError("; ".join(map(self._describe, faults[:_MAX_FAULTS])) + more)

    def dump(self, value: Any) -> bytes:
        # Pydantic's own JSON has null for a NaN.
        return encode_json(self._dumped(value, "json"))

    def write(self, value: Any) -> bytes:
        """Validate now, or the bad record would stay in the topic and fail every reader."""
        self.read(data := self.dump(value))
        _refuse_stars(data, lambda: self._dumped(value, "python"))
        return data

    def key_writer(self, speller: Speller) -> Callable[[Any], bytes]:
        def write(key: Any) -> bytes:
            self.write(key)
            alike = _alike(self._dumped(key, "python"), self._dumped(key, "json"), speller)
            return encode_json(speller.json(alike))

        return write

    def _dumped(self, value: Any, mode: Any) -> Any:
        # Its warnings would show the value.
        return self._adapter.dump_python(value, mode=mode, by_alias=True, round_trip=True, warnings=False)

    def _describe(self, fault: Any) -> str:
        kind, path = fault["type"], "$"
        for number, step in enumerate(fault["loc"], 1):
            extra = kind == "extra_forbidden" and number == len(fault["loc"])
            if isinstance(step, int):
                path += f"[{step}]"
            else:  # a dict's key is data
                path += f".{step}" if extra or step in self._names else "[...]"
        quotes_input = {"union_tag_invalid": "Unknown tag", "uuid_parsing": "Input should be a valid UUID"}
        return f"{quotes_input.get(kind, fault['msg'])} - at `{path}`"


def _names_in(schema: object) -> Iterator[str]:
    if isinstance(schema, str):
        yield schema
    elif isinstance(schema, dict | list | tuple):
        for each in schema.items() if isinstance(schema, dict) else schema:
            yield from _names_in(each)


def _alike(exact: Any, dumped: Any, speller: Speller) -> Any:
    """Put back the sets, decimals and times of a key, whose JSON can differ although they are equal."""
    if isinstance(exact, dict) and isinstance(dumped, dict):
        return {name: _alike(exact.get(name), each, speller) for name, each in dumped.items()}
    if isinstance(exact, set | frozenset) and isinstance(dumped, list):
        return sorted(dumped, key=encode_json)
    if isinstance(exact, list | tuple) and isinstance(dumped, list) and len(exact) == len(dumped):
        return [_alike(one, other, speller) for one, other in zip(exact, dumped, strict=True)]
    if isinstance(exact, Decimal | datetime) and dumped == msgspec.to_builtins(exact):
        return exact
    return dumped


def _refuse_stars(data: bytes, exact: Callable[[], object]) -> None:
    if _MASK in data and _has_secret(exact()):
        raise SerdeError(_SECRET)


def _has_secret(value: object) -> bool:
    if isinstance(value, dict | list | tuple | set | frozenset):
        return any(map(_has_secret, value.values() if isinstance(value, dict) else value))
    return hasattr(value, "get_secret_value")


def _dump_model(value: Any) -> Any:
    if not hasattr(value, "__pydantic_serializer__"):
        raise TypeError(f"a {type(value).__name__} cannot be written as JSON")
    dump = value.__pydantic_serializer__.to_python
    dumped = dump(value, mode="json", by_alias=True, round_trip=True, warnings=False)
    _refuse_stars(encode_json(dumped), lambda: dump(value, warnings=False))
    return dumped


#: `encode_json` for a value that is or holds a model.
encode_with_models = json_encoder(msgspec.json.Encoder(enc_hook=_dump_model))
