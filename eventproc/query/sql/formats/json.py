"""The JSON format: an object with a field for each column, or one column's bare value."""

from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial
from typing import Any

from eventproc.model.json_codec import JsonReader
from eventproc.query.catalog.relations import ColumnDef
from eventproc.query.catalog.types import BIGINT, RANGES, DataType, TypeMismatchError
from eventproc.query.common.encoding import as_json, finite_json
from eventproc.query.common.expressions import Code, in_tuple
from eventproc.query.common.producers import (
    ENVELOPE,
    EnvelopeError,
    LogicalTime,
    is_envelope,
    payload_of,
    read_framed,
    wants_payload,
)
from eventproc.query.sql.coercion import coercer, matched
from eventproc.query.sql.formats.base import Format, Layout, Reader, Writer, column_coercer

_PYTHON = {"STRING": str, "BOOLEAN": bool, "DOUBLE": float, "INTEGER": int, "BIGINT": int}
_MAX_SHAPES, _MAX_SHAPE = 256, 20_000
#: Decodes JSON, keeping every digit of its numbers.
decode_exactly = JsonReader(float_hook=Decimal).read


class NoColumnsError(TypeMismatchError):
    """An object has fields, but none that is declared, so it would be a row of nulls."""

    def __init__(self, names: Sequence[str], found: Sequence[str]) -> None:
        wanted, given = (", ".join(it[:5]) + ", ..." * (len(it) > 5) for it in (names, found))
        super().__init__(f"it has none of {wanted:.120}, but the fields {given:.120}; declare those")


def json_writer(kinds: Sequence[DataType]) -> Callable[[Any], bytes]:
    """Only a DOUBLE can be NaN or infinite, so other types get the faster encoder."""
    return as_json if any(each.holds("DOUBLE") for each in kinds) else finite_json


def _object_reader(columns: Sequence[ColumnDef], key_names: Sequence[str], time_column: str | None) -> Reader:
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


def _bare_reader(layout: Layout) -> Reader:
    (column,) = layout.columns
    if layout.is_key:
        coerce = coercer(column.type)
        return lambda data: (coerce(decode_exactly(data)),)
    coerce, fields = column_coercer(column), [name.lower() for name, _ in column.type.fields]

    def read(body: bytes) -> Any:
        found = read_framed(decode_exactly, body)
        if is_envelope(found) and wants_payload(found, fields):
            found = payload_of(found, exact=True)
        return None if found is None else (coerce(found),)

    return read


class Json(Format):
    wrappings = True, False
    unreadable = "not a JSON object"

    def reader(self, layout: Layout) -> Reader:
        if layout.is_bare:
            return _bare_reader(layout)
        return _object_reader(layout.columns, layout.key_names, layout.time_column)

    def writer(self, layout: Layout) -> Writer:
        names, write = [each.name for each in layout.columns], json_writer(layout.types)
        if layout.is_bare:
            return lambda values: None if values[0] is None else write(values[0])
        return lambda values: write(dict(zip(names, values, strict=True)))
