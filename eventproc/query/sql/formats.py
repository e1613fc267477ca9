"""How a row's key and value are encoded in a record."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import Any

from eventproc.model.json_codec import JsonReader
from eventproc.model.plain_data import Windowed
from eventproc.model.serde import Serde
from eventproc.model.serdes import Serdes
from eventproc.query.catalog.relations import ColumnDef, KeyFormat, Relation
from eventproc.query.catalog.types import BIGINT, RANGES, STRING, DataType, TypeMismatchError
from eventproc.query.common.encoding import as_json, finite_json
from eventproc.query.common.expressions import Code, in_tuple
from eventproc.query.common.java.dates import from_iso
from eventproc.query.common.producers import (
    ENVELOPE,
    EnvelopeError,
    LogicalTime,
    is_envelope,
    payload_of,
    read_framed,
    wants_payload,
)
from eventproc.query.common.values import one_zero
from eventproc.query.sql.coercion import Coercer, coercer, matched
from eventproc.query.sql.functions.binding import Argument
from eventproc.query.sql.functions.registry import SCALARS
from eventproc.streams.records import as_timestamp

#: What reading a record can raise.
UNREADABLE = ValueError, ArithmeticError, RecursionError

_KAFKA: dict[str, Serde[Any]] = {
    "STRING": Serdes.text,
    "INTEGER": Serdes.integer,
    "BIGINT": Serdes.long,
    "DOUBLE": Serdes.double,
}
_PYTHON = {"STRING": str, "BOOLEAN": bool, "DOUBLE": float, "INTEGER": int, "BIGINT": int}
_MAX_SHAPES, _MAX_SHAPE = 256, 20_000
#: Fewer digits are more likely seconds, or a date such as 20310405.
_MILLIS = re.compile("[0-9]{12,13}")
#: Decodes JSON, keeping every digit of its numbers.
decode_exactly = JsonReader(float_hook=Decimal).read


class ColumnTypeError(TypeMismatchError):
    def __init__(self, column: str, cause: object) -> None:
        super().__init__(f"column {column}: {cause}")
        self.column = column


class NoColumnsError(TypeMismatchError):
    """An object has fields, but none that is declared, so it would be a row of nulls."""

    def __init__(self, names: Sequence[str], found: Sequence[str]) -> None:
        wanted, given = (", ".join(it[:5]) + ", ..." * (len(it) > 5) for it in (names, found))
        super().__init__(f"it has none of {wanted:.120}, but the fields {given:.120}; declare those")


def json_writer(kinds: Sequence[DataType]) -> Callable[[Any], bytes]:
    """Only a DOUBLE can be NaN or infinite, so other types get the faster encoder."""
    return as_json if any(each.holds("DOUBLE") for each in kinds) else finite_json


def column_coercer(column: ColumnDef, strict: bool = False) -> Coercer:
    coerce = coercer(column.type, strict)

    def named(value: Any) -> Any:
        try:
            return coerce(value)
        except TypeMismatchError as error:
            raise ColumnTypeError(column.name, error) from None

    return named


def value_writer(columns: Sequence[ColumnDef]) -> Callable[[Sequence[Any]], bytes]:
    names, write = [each.name for each in columns], json_writer([each.type for each in columns])
    return lambda values: write(dict(zip(names, values, strict=True)))


def value_reader(
    columns: Sequence[ColumnDef], key_names: Sequence[str] = (), time_column: str | None = None
) -> Callable[[bytes], Any]:
    """Compile a decoder for a record's value. It gives a tuple, or None for a tombstone in an envelope.

    It raises one of UNREADABLE. A value that repeats one of `key_names` need have no other column.
    """
    names, code = [each.name for each in columns], Code()
    exact = any(each.type.holds("DECIMAL") for each in columns)
    reader = JsonReader(dict, Decimal if exact else None)
    lowered = {name.lower() for name in names}
    in_millis = next((n for n, it in enumerate(columns) if (it.name, it.type) == (time_column, BIGINT)), None)
    #: For an object's keys, the key that holds each column. Most topics have one or two such shapes.
    shapes: dict[tuple[str, ...], list[str]] = {}

    def keys_of(found: dict[str, Any]) -> list[str]:
        if known := shapes.get(shape := tuple(found)):
            return known
        spelled = matched(names, shape)
        if names and found and found.keys().isdisjoint([*spelled, *matched(key_names, shape)]):
            raise NoColumnsError(names, shape)
        if len(shapes) >= _MAX_SHAPES:
            shapes.clear()
        if sum(map(len, shape)) < _MAX_SHAPE and found.keys() != ENVELOPE:
            shapes[shape] = spelled
        return spelled

    def unfamiliar(found: Any) -> tuple[dict[str, Any] | None, list[str]]:
        if not (is_envelope(found) and wants_payload(found, lowered)):
            return found, keys_of(found)
        if (payload := payload_of(found, exact=True)) is None:
            return None, []
        if type(payload) is not dict:
            raise EnvelopeError("the payload of its Kafka Connect envelope is not an object")
        keys = keys_of(payload)
        if in_millis is not None and type(time := payload.get(keys[in_millis])) is LogicalTime:
            payload[keys[in_millis]] = time.millis
        return payload, keys

    lines = [
        f"try: found = {code.bind(reader.strict)}(body)",
        f"except {code.bind(ValueError)}: found = {code.bind(partial(read_framed, reader.read))}(body)",
        f"if not (keys := {code.bind(shapes.get)}({code.bind(tuple)}(found))):",
        f" found, keys = {code.bind(unfamiliar)}(found)",
        " if found is None: return None",
    ]
    for index, column in enumerate(columns):
        base, value = column.type.base, f"c{index}"
        fits = f"type({value}) is {code.bind(_PYTHON.get(base))}"
        if base in RANGES:
            fits += f" and {RANGES[base].start} <= {value} < {RANGES[base].stop}"
        lines.append(f"{value} = found.get(keys[{index}])")
        lines.append(f"if not ({fits}): {value} = {code.bind(column_coercer(column))}({value})")
    return code.define("body", [*lines, f"return {in_tuple(f'c{n}' for n in range(len(columns)))}"])


def time_reader(pattern: str | None) -> Callable[[Any], int]:
    """Return a converter for a TIMESTAMP column's value. It raises TypeMismatchError."""
    arguments = [Argument(STRING), Argument(STRING, pattern)]
    parse = None if pattern is None else SCALARS["STRINGTOTIMESTAMP"](arguments).call
    form = "text in the TIMESTAMP_FORMAT" if parse else "epoch milliseconds or ISO 8601 text"

    def read(value: Any) -> int:
        try:
            if type(value) is str and parse:
                value = parse(value, pattern)
            elif type(value) is str:
                value = int(value) if _MILLIS.fullmatch(value) else from_iso(value)
            return as_timestamp(value)
        except (TypeError, ValueError, ArithmeticError):
            raise TypeMismatchError(f"the row's time is needed, as {form}, between 1970 and 9999") from None

    return read


def key_format_for(kinds: Sequence[DataType], wanted: KeyFormat) -> KeyFormat:
    """Return the wanted format, or JSON if that cannot hold such a key."""
    if not kinds:
        return wanted
    return "KAFKA" if wanted != "JSON" and len(kinds) == 1 and kinds[0].base in _KAFKA else "JSON"


@dataclass(frozen=True)
class KeyCodec:
    """Equal codecs encode equal keys alike. In JSON, one column is bare, and several are an object."""

    format: KeyFormat
    types: tuple[DataType, ...]
    names: tuple[str, ...] = ()

    def writer(self) -> Callable[[Sequence[Any]], bytes | None]:
        """Return an encoder. If all the key's columns are null, the record has no key."""
        if not self.types:
            return lambda _: None
        if self.names:
            write_all = value_writer(list(map(ColumnDef, self.names, self.types)))
            return lambda it: None if all(each is None for each in it) else write_all(list(map(one_zero, it)))
        write = _KAFKA[self.types[0].base].serialize if self.format == "KAFKA" else json_writer(self.types)
        return lambda values: None if values[0] is None else write(one_zero(values[0]))

    def reader(self) -> Callable[[bytes], Sequence[Any]]:
        """Return a decoder, which raises one of UNREADABLE."""
        if not self.types:
            return lambda _: ()
        if self.names:
            return value_reader(list(map(ColumnDef, self.names, self.types)))
        if self.format == "KAFKA":
            read = _KAFKA[self.types[0].base].deserialize
            return lambda data: (read(data),)
        coerce = coercer(self.types[0])
        return lambda data: (coerce(decode_exactly(data)),)


def codec_of(relation: Relation) -> KeyCodec:
    keys = relation.keys
    names = tuple(each.name for each in keys) if len(keys) > 1 else ()
    return KeyCodec(relation.key_format, tuple(each.type for each in keys), names)


def window_serde(relation: Relation) -> Serde[Windowed[bytes]] | None:
    if not (window := relation.window):
        return None
    return Serdes.windowed(Serdes.bytes, None if window.kind == "SESSION" else window.size / 1000)
