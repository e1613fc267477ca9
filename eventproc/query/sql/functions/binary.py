"""Functions of BYTES."""

import hashlib
import struct
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from eventproc.query.catalog.types import (
    BIGINT,
    BYTES,
    DOUBLE,
    INTEGER,
    STRING,
    DataType,
    TypeMismatchError,
    array_of,
)
from eventproc.query.sql.functions import strings
from eventproc.query.sql.functions.binding import Argument, Binder, Bound, function
from eventproc.query.sql.functions.limits import bounded
from eventproc.query.sql.temporal import bytes_text, parse_bytes

_ORDERS = {"BIG_ENDIAN": ">", "LITTLE_ENDIAN": "<"}


def _from_hex(text: str) -> bytes:
    try:
        return bytes.fromhex(text)
    except ValueError:
        raise ValueError("the text is not pairs of hexadecimal digits") from None


#: From text, and to text. As in Java, what a character set lacks is replaced.
_ENCODINGS: dict[str, tuple[Callable[[str], bytes], Callable[[bytes], str]]] = {
    "hex": (_from_hex, lambda data: data.hex().upper()),
    "utf8": (lambda text: text.encode("utf-8", "replace"), lambda data: data.decode("utf-8", "replace")),
    "ascii": (lambda text: text.encode("ascii", "replace"), lambda data: data.decode("ascii", "replace")),
    "base64": (lambda text: parse_bytes("".join(text.split())), bytes_text),
}


def _encoding(name: str) -> tuple[Callable[[str], bytes], Callable[[bytes], str]]:
    if name.lower() not in _ENCODINGS:
        raise ValueError(f"the encoding is one of {', '.join(_ENCODINGS)}")
    return _ENCODINGS[name.lower()]


def _encode(text: str, source: str, target: str) -> str:
    read, write = _encoding(source)[0], _encoding(target)[1]
    if source.lower() == "base64":  # also in the alphabet for URLs, and without padding
        text = "".join(text.split()).rstrip("=").replace("-", "+").replace("_", "/")
        text += "=" * (-len(text) % 4)
    elif source.lower() == "hex" and text.startswith("0x"):
        text = "0" * (len(text) % 2) + text[2:]
    elif source.lower() == "hex" and text.startswith(("x'", "X'")) and text.endswith("'"):
        text = text[2:-1]
    return bounded(read(text).hex() if target.lower() == "hex" else write(read(text)))


def _md5(text: str) -> str:
    return hashlib.md5(text.encode("utf-8", "replace"), usedforsecurity=False).hexdigest()


def _uuid_text(data: bytes) -> str:
    if len(data) != 16:
        raise ValueError("a UUID needs exactly 16 bytes")
    return str(uuid.UUID(bytes=data))


def _uuid(arguments: Sequence[Argument]) -> Bound:
    return (function(_uuid_text, "BYTES", STRING) if arguments else strings.FUNCTIONS["UUID"])(arguments)


def _order(name: str) -> str:
    if name.upper() not in _ORDERS:
        raise ValueError(f"the byte order is {' or '.join(_ORDERS)}")
    return _ORDERS[name.upper()]


def _number(code: str, gives: DataType) -> Binder:
    size = struct.calcsize(f">{code}")

    def call(data: bytes, order: str = "BIG_ENDIAN") -> Any:
        if len(data) != size:
            raise ValueError(f"{gives} needs exactly {size} bytes")
        return struct.unpack(_order(order) + code, data)[0]

    return function(call, "BYTES, [STRING]", gives, checks={1: _order})


def _as_characters(value: Any) -> Any:
    return value.decode("latin-1") if type(value) is bytes else value


def _as_bytes(value: Any) -> Any:
    if type(value) is list:
        return [*map(_as_bytes, value)]
    return value.encode("latin-1") if type(value) is str else value


def _also_of_bytes(of_text: Binder) -> Binder:
    """Extend a function of strings to BYTES, by taking each byte for a character."""

    def bind(arguments: Sequence[Argument]) -> Bound:
        kinds = [each.type for each in arguments]
        if BYTES not in kinds:
            return of_text(arguments)
        if STRING in kinds:
            raise TypeMismatchError("it takes STRING or BYTES, and not both; use TO_BYTES or FROM_BYTES")
        bound = of_text([Argument(STRING) if each.type == BYTES else each for each in arguments])
        return bound._replace(
            call=lambda *values: _as_bytes(bound.call(*map(_as_characters, values))),
            gives={STRING: BYTES, array_of(STRING): array_of(BYTES)}.get(bound.gives, bound.gives),
        )

    return bind


FUNCTIONS: dict[str, Binder] = {
    "TO_BYTES": function(
        lambda text, name: _encoding(name)[0](text), "STRING, STRING", BYTES, checks={1: _encoding}
    ),
    "FROM_BYTES": function(
        lambda data, name: bounded(_encoding(name)[1](data)), "BYTES, STRING", STRING, checks={1: _encoding}
    ),
    "ENCODE": function(_encode, "STRING, STRING, STRING", STRING),
    "MD5": function(_md5, "STRING", STRING),
    "UUID": _uuid,
    "INT_FROM_BYTES": _number("i", INTEGER),
    "BIGINT_FROM_BYTES": _number("q", BIGINT),
    "DOUBLE_FROM_BYTES": _number("d", DOUBLE),
    **{
        name: _also_of_bytes(strings.FUNCTIONS[name])
        for name in ("LEN", "SUBSTRING", "CONCAT", "CONCAT_WS", "LPAD", "RPAD", "SPLIT")
    },
}
