"""Reads all the JSON that Python's `json.loads` reads, and writes those values back unchanged.

msgspec does the work for standard JSON in UTF-8. The standard library gets what msgspec refuses: a byte-order
mark, UTF-16 and UTF-32, NaN and the infinities, and half a surrogate pair.
"""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any

import msgspec
import msgspec.inspect

#: The start of a NaN or an infinity in MessagePack. Other data can look so too.
_find_non_finite = re.compile(rb"\xcb[\x7f\xff][\xf0-\xff]").search
_pack = msgspec.msgpack.Encoder().encode
_MAX_ZEROS = 1000


class JsonReader:
    """For values of one type. `float_hook` takes the text of each number that is not whole and has no type.

    A per-event path can save a call by trying `strict` itself, and calling `lenient` after a ValueError.
    """

    def __init__(self, kind: Any = Any, float_hook: Callable[[str], Any] | None = None) -> None:
        self.strict: Callable[[bytes | str], Any] = msgspec.json.Decoder(kind, float_hook=float_hook).decode
        self._kind = kind
        self._has_decimal = float_hook is None and _has_decimal(msgspec.inspect.type_info(kind), set())
        self._parse = json.JSONDecoder(parse_float=float_hook).decode

    def read(self, data: bytes | str) -> Any:
        """Raises ValueError, or RecursionError for nesting beyond Python's recursion limit."""
        try:
            return self.strict(data)
        except ValueError:
            pass
        return self.lenient(data)

    def lenient(self, data: bytes | str) -> Any:
        given = data
        try:
            if not isinstance(data, str):
                data = bytes(data)
                data = data.decode(encoding := json.detect_encoding(data), "surrogatepass")
                if encoding != "utf-8":  # some producers start every body with a byte-order mark
                    with suppress(ValueError):
                        return self.strict(data)
            value = self._parse(data)
        except ValueError as error:
            fault = _framing(given) or str(error)
        else:
            return value if self._kind is Any else self._typed(value, data)
        # Not the error itself, which holds the whole body.
        raise msgspec.DecodeError(f"JSON is malformed: {fault}") from None

    def _typed(self, value: Any, text: str) -> Any:
        if self._has_decimal:
            # Floats have lost digits. Converting them only shows which numbers are not meant as Decimals.
            shape = None
            with suppress(ValueError, TypeError):  # a `__post_init__` may insist on the digits
                rough = msgspec.convert(value, self._kind, str_keys=True)
                shape = msgspec.to_builtins(rough, builtin_types=[Decimal, msgspec.Raw], str_keys=True)
            value = with_floats(json.loads(text, parse_float=Decimal), shape)
        return msgspec.convert(value, self._kind, str_keys=True)


def _framing(data: bytes | str) -> str | None:
    # A zero byte, and then an id in four. Registries count from 1, or from some 100,000.
    if isinstance(data, str) or len(data) < 5 or data[:2] != b"\0\0" or not any(data[2:5]):
        return None
    return (
        f"it starts with a schema registry's framing (schema id {int.from_bytes(data[1:5])}), so read it "
        "with Serdes.avro, Serdes.protobuf or Serdes.json_schema"
    )


def _has_decimal(info: object, seen: set[int]) -> bool:
    if isinstance(info, msgspec.Struct) and id(info) not in seen:
        seen.add(id(info))
        parts = msgspec.structs.astuple(info)
        return isinstance(info, msgspec.inspect.DecimalType) or _has_decimal(parts, seen)
    return isinstance(info, tuple) and any(_has_decimal(each, seen) for each in info)


def with_floats(exact: Any, shape: Any) -> Any:
    """`exact`, with a float for each Decimal in whose place `shape` has one."""
    if isinstance(exact, dict) and isinstance(shape, dict):
        return {name: with_floats(each, shape.get(name)) for name, each in exact.items()}
    if isinstance(exact, list) and isinstance(shape, list | tuple):
        return [*map(with_floats, exact, shape), *exact[len(shape) :]]
    return float(exact) if type(exact) is Decimal and type(shape) is float else exact


def may_hold_non_finite(value: Any) -> bool:
    """False only if it has no NaN or infinity. Packing a value shows that far sooner than walking it."""
    try:
        return _find_non_finite(_pack(value)) is not None
    except (OverflowError, UnicodeEncodeError, TypeError):  # for what MessagePack cannot hold
        return True


def plain_decimal(value: Decimal) -> msgspec.Raw:
    """A `decimal_format` that writes 0.00000000 for 0E-8. An exponent beyond any column's stays."""
    text = str(value)
    return msgspec.Raw(format(value, "f") if "E-" in text and value.adjusted() >= -_MAX_ZEROS else text)


def json_encoder(
    encoder: msgspec.json.Encoder, non_finite: Callable[[float], str] | None = json.dumps
) -> Callable[[Any], bytes]:
    """`encoder.encode`, which by itself refuses half a surrogate pair, and writes null for a NaN.

    `non_finite` gives the JSON for NaN and the infinities. Pass None if the values hold none.
    """
    strict = encoder.encode

    def encode(value: Any) -> bytes:
        try:
            data = strict(value)
            # rpartition takes under half the time of `in`, on a body of usual size.
            if non_finite is None or not data.rpartition(b"null")[1] or not may_hold_non_finite(value):
                return data
        except UnicodeEncodeError:
            pass
        kept = Decimal, msgspec.Raw
        return piece(msgspec.to_builtins(value, builtin_types=kept, enc_hook=encoder.enc_hook))

    def piece(value: Any) -> bytes:
        """The same bytes as `strict` for all that it can write, since keys are equal only if those are."""
        if isinstance(value, dict):
            members = zip(map(name, value), map(piece, value.values()), strict=True)
            return b"{%b}" % b",".join(map(b":".join, members))
        if isinstance(value, list | tuple):
            return b"[%b]" % b",".join(map(piece, value))
        if non_finite and isinstance(value, float) and not math.isfinite(value):
            return non_finite(value).encode()
        try:
            return strict(value)
        except UnicodeEncodeError:
            return json.dumps(value).encode()

    def name(key: Any) -> bytes:
        return piece(key) if isinstance(key, str) else strict({key: 0})[1:-3]

    return encode


ANY_JSON = JsonReader()
JSON_OBJECT = JsonReader(dict)
_ENCODER = msgspec.json.Encoder()
encode_json = json_encoder(_ENCODER)
#: msgspec alone, for a caller that makes the checks of `json_encoder` itself.
unchecked_json = _ENCODER.encode
