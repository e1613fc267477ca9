"""Writes a query's values: as MessagePack for its own use, and as JSON for users."""

import math
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import msgpack

_DECIMAL, _LONG_INTEGER = 1, 2

_pack = msgpack.Encoder(decimal_format=lambda value: msgpack.Ext(_DECIMAL, str(value).encode())).encode
_to_json = msgspec.json.Encoder(decimal_format="number").encode


def _extension(code: int, data: memoryview) -> Any:
    return Decimal(bytes(data).decode()) if code == _DECIMAL else int(bytes(data), 16)


#: Tuples come back as lists.
unpack = msgpack.Decoder(ext_hook=_extension).decode


def pack(value: Any) -> bytes:
    try:
        return _pack(value)
    except OverflowError:
        return _pack(_mapped(value, _long_as_extension))


def as_json(row: Any) -> bytes:
    """JSON has no infinity and no NaN, so those are written as text."""
    try:
        data = _to_json(row)
    except ValueError:  # Python does not print an integer of thousands of digits
        data = _to_json(row := _mapped(row, lambda value: Decimal(value) if type(value) is int else value))
    return _to_json(_mapped(row, _endless_as_text)) if b"null" in data else data


def _long_as_extension(value: Any) -> Any:
    fits = type(value) is not int or -(1 << 63) <= value < 1 << 64
    return value if fits else msgpack.Ext(_LONG_INTEGER, hex(value).encode())


def _endless_as_text(value: Any) -> Any:
    if type(value) is not float or math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def _mapped(value: Any, change: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_mapped(each, change) for each in value]
    if isinstance(value, dict):
        return {name: _mapped(each, change) for name, each in value.items()}
    return change(value)
