"""JSON and line framing for requests and responses."""

import math
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal

import msgspec

from eventproc.ksql.errors import KsqlError
from eventproc.model.errors import ConfigurationError
from eventproc.model.json_codec import json_encoder, plain_decimal

_MAX_LINE = 64 << 20


def _as_dict(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"JSON has no {type(value).__name__}")


_encode = json_encoder(msgspec.json.Encoder(decimal_format=plain_decimal, enc_hook=_as_dict), None)


def to_json(value: object) -> bytes:
    """Encode as JSON. Decimals keep every digit, and NaN and the infinities become strings."""
    try:
        # msgspec writes null for such a float. For such a Decimal it raises, or writes a bare word.
        with suppress(ValueError):
            data = _encode(value)
            if b"null" not in data and b"NaN" not in data and b"Infinity" not in data:
                return data
        return _encode(name_non_finite(value))
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigurationError(
            f"cannot write a value as JSON ({error}): use strings, numbers, booleans, None, lists and dicts"
        ) from None


def name_non_finite(value: object) -> object:
    """Return the value with each NaN or infinity in it replaced by its name."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(Decimal(value))
    if isinstance(value, Decimal) and not value.is_finite():
        return "NaN" if value.is_nan() else str(value)
    if isinstance(value, Mapping):
        return {key: name_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [name_non_finite(item) for item in value]
    return value


def row_line(row: Mapping[str, object]) -> bytes:
    if not isinstance(row, dict | Mapping):
        raise ConfigurationError(f"a row must be a dict of columns and values, not {type(row).__name__}")
    return to_json(row) + b"\n"


class LineBuffer:
    """Reassembles the chunks of a response body into whole lines."""

    def __init__(self) -> None:
        self._rest = bytearray()

    def feed(self, chunk: bytes) -> bytes:
        """Return the lines that this chunk completes, in one piece. An empty chunk ends the body."""
        end = chunk.rfind(b"\n") + 1
        if chunk and not end:
            self._rest += chunk
            if len(self._rest) > _MAX_LINE:
                raise KsqlError(f"the server sent a line of over {_MAX_LINE >> 20} MiB: select less")
            return b""
        lines = b"".join((self._rest, chunk[:end]))
        self._rest[:] = chunk[end:]
        return lines
