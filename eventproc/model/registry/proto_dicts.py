"""Mends Protobuf's JSON mapping where it would surprise someone who reads or writes messages as dicts."""

import re
from collections.abc import Mapping
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor

from eventproc.model.registry.proto_fields import is_map, is_repeated

_LONG = FieldDescriptor.CPPTYPE_INT64, FieldDescriptor.CPPTYPE_UINT64
_BASE64 = re.compile(r"[\w+/-]*={0,2}", re.ASCII)
_INTEGER = re.compile(r"-?[0-9]+")


def _map_value(field: Any) -> Any:
    return field.message_type.fields_by_name["value"]


def with_whole_numbers(message: Descriptor, value: Any) -> Any:
    """Give the JSON form of a message an int for each 64-bit number, which that form has as a string."""
    if message.full_name in ("google.protobuf.Int64Value", "google.protobuf.UInt64Value"):
        return int(value)
    if message.full_name.startswith("google.protobuf."):  # these have JSON forms of their own
        return value
    for field in message.fields:
        inner = _map_value(field) if is_map(field) else field
        if field.name not in value or not (inner.message_type or inner.cpp_type in _LONG):
            continue
        held = value[field.name]
        if inner is not field and isinstance(held, Mapping):
            value[field.name] = {key: _whole(inner, each) for key, each in held.items()}
        else:
            value[field.name] = (
                [_whole(field, each) for each in held] if is_repeated(field) else _whole(field, held)
            )
    return value


def _whole(field: Any, value: Any) -> Any:
    return with_whole_numbers(field.message_type, value) if field.message_type else int(value)


def check_dict(message: Descriptor, value: dict[Any, Any], path: str = "") -> None:
    """Raise ValueError for what Protobuf's JSON parser would quietly turn into another value."""
    for field in message.fields:
        held = value.get(field.name, value.get(field.json_name))
        inner, items = field, held if is_repeated(field) and isinstance(held, list | tuple) else [held]
        if is_map(field) and isinstance(held, dict):
            inner, items = _map_value(field), list(held.values())
        for each in items:
            if each is not None:
                _check_item(inner, each, path + field.name)


def _check_item(field: Any, value: Any, path: str) -> None:
    if (message := field.message_type) and message.file.name == "google/protobuf/wrappers.proto":
        _check_item(message.fields[0], value, path)
    elif message and not message.full_name.startswith("google.protobuf."):
        if not isinstance(value, dict):
            raise ValueError(f"field `{path}` takes a dict")
        check_dict(message, value, f"{path}.")
    elif field.type == field.TYPE_BYTES and not (isinstance(value, str) and _BASE64.fullmatch(value)):
        raise ValueError(f"field `{path}` takes bytes, or a string in base64")
    elif field.cpp_type in _LONG and isinstance(value, str) and not _INTEGER.fullmatch(value):
        raise ValueError(f"field `{path}` takes a whole number")
    elif field.enum_type and isinstance(value, float | bool):
        raise ValueError(f"field `{path}` takes the name or the number of an enum value")
