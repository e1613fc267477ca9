"""Converts a decoded JSON value to its column's type, but only if that loses nothing."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from decimal import Context, Decimal, Inexact, InvalidOperation
from typing import Any

from eventproc.query.catalog.types import DAY, RANGES, TIME_RANGES, DataType, TypeMismatchError
from eventproc.query.common.encoding import json_as_read
from eventproc.query.common.errors import suggestion
from eventproc.query.common.producers import LogicalTime
from eventproc.query.sql.temporal import FROM_TEXT

Coercer = Callable[[Any], Any]

_NUMERAL = re.compile(r"[-+]?([0-9]{1,200}(\.[0-9]{0,200})?|\.[0-9]{1,200})([eE][-+]?[0-9]{1,3})?")
_COUNT = re.compile(r"-?[0-9]{1,19}")
_NONFINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_FOUND = {str: "a string", bytes: "BYTES", bool: "a boolean", list: "an array", dict: "an object"}
#: From here on, a float may not be the whole number that was written.
_EXACT_FLOATS = 2**53


def coercer(kind: DataType, strict: bool = False) -> Coercer:
    """The converter raises TypeMismatchError.

    With `strict`, strings are not parsed, nor values made text, and a STRUCT takes no other fields.
    """
    convert = (_nested if kind.nested else _encoded if kind.base in FROM_TEXT else _plain)(kind, strict)

    def coerce(value: Any) -> Any:
        if value is None:
            return None
        if (converted := convert(value)) is None:
            found = _FOUND.get(
                type(value),
                "a number that does not fit without losing digits" if kind.numeric else "a number",
            )
            raise TypeMismatchError(f"{kind} is needed, and there is {found}")
        return converted

    return coerce


def unquoted(name: str) -> str | None:
    """Return the name without its quotes, or None if it has none."""
    return name[1:-1] if len(name) > 2 and name[0] == name[-1] in '`"' else None


def matched(wanted: Sequence[str], given: Iterable[str], quotes: bool = False) -> list[str]:
    """For each wanted name, return the given name that equals it, or else equals it in upper case."""
    names = list(given)
    spelled = {each.upper(): each for each in names} | {each: each for each in names}
    if quotes:
        spelled |= {inner: each for each in names if (inner := unquoted(each))}
    return [spelled.get(name, name) for name in wanted]


def check_all_used(wanted: Sequence[str], spelled: Sequence[str], given: Iterable[str], what: str) -> None:
    """Refuse a given name that `matched` left over, since its value would be dropped."""
    used = set(spelled)
    for each in given:
        if each not in used:
            if (name := unquoted(each) or each.upper()) in wanted:
                raise TypeMismatchError(f"the {what} {name} is given twice; leave one out")
            hint = suggestion(name, wanted, "DESCRIBE lists them")
            raise TypeMismatchError(f"there is no {what} {each!r:.260}; {hint}")


def _plain(kind: DataType, strict: bool) -> Coercer:
    """The converter returns None for a value that does not fit."""

    def number(value: Any) -> Any:
        if type(value) is str and (not strict or kind.base == "DECIMAL") and _NUMERAL.fullmatch(value):
            return Decimal(value)
        if type(value) is LogicalTime:
            return value.number
        return value if type(value) in (int, float, Decimal) else None

    def whole(value: Any) -> Any:
        fits = RANGES[kind.base]
        if (found := number(value)) is None or not fits.start <= found < fits.stop or found != int(found):
            return None
        return None if type(found) is float and abs(found) >= _EXACT_FLOATS else int(found)

    def double(value: Any) -> Any:
        if type(value) is float or (found := number(value)) is None:
            return value if type(value) is float else _NONFINITE.get(value) if type(value) is str else None
        return None if math.isinf(nearest := float(Decimal(found))) else nearest

    def string(value: Any) -> Any:
        if type(value) in (str, LogicalTime):
            return str(value)
        return None if strict else json_as_read(value).decode()

    def boolean(value: Any) -> Any:
        if type(value) is str and not strict:
            return {"true": True, "false": False}.get(value.lower())
        return value if type(value) is bool else None

    if kind.base != "DECIMAL":
        return {"STRING": string, "BOOLEAN": boolean, "DOUBLE": double}.get(kind.base, whole)
    context, step = Context(kind.precision, traps=[Inexact, InvalidOperation]), Decimal(f"1e-{kind.scale}")

    def decimal(value: Any) -> Any:
        if (found := number(value)) is None or found != found:
            return None
        try:
            exact = Decimal(repr(found) if type(found) is float else found)
            return context.plus(exact.quantize(step, context=context))  # which also makes -0 a 0
        except ArithmeticError:
            return None

    return decimal


def _encoded(kind: DataType, strict: bool) -> Coercer:
    """For the types that JSON lacks. A time is its number or ISO 8601 text, and BYTES is base64."""
    parse, fits = FROM_TEXT[kind.base], TIME_RANGES.get(kind.base)

    def convert(value: Any) -> Any:
        if type(value) is str:
            try:
                value = int(value) if fits and not strict and _COUNT.fullmatch(value) else parse(value)
            except ValueError as error:
                raise TypeMismatchError(str(error)) from None
        elif type(value) is LogicalTime:
            if value.kind.upper() != kind.base and (value.kind, kind.base) != ("date", "TIMESTAMP"):
                return None
            value = value.millis // DAY if kind.base == "DATE" else value.millis
        elif type(value) in (float, Decimal) and -_EXACT_FLOATS < value < _EXACT_FLOATS and not value % 1:
            value = int(value)
        if fits:
            return value if type(value) is int and value in fits else None
        return value if type(value) is bytes else None

    return convert


def _nested(kind: DataType, strict: bool) -> Coercer:
    if kind.member:
        member = coercer(kind.member, strict)
        if kind.base == "ARRAY":
            return lambda value: list(map(member, value)) if type(value) is list else None
        return lambda value: {k: member(v) for k, v in value.items()} if type(value) is dict else None
    names = [name for name, _ in kind.fields]
    fields = [coercer(each, strict) for _, each in kind.fields]

    def struct(value: Any) -> Any:
        if type(value) is not dict:
            return None
        spelled = matched(names, value, strict)
        if strict:
            check_all_used(names, spelled, value, "field")
        return {name: coerce(value.get(it)) for name, it, coerce in zip(names, spelled, fields, strict=True)}

    return struct
