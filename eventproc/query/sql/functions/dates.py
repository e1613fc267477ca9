"""Functions of TIMESTAMP, DATE and TIME. Their patterns and zones are those of `timestamps`."""

import time
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC
from functools import partial
from typing import Any

from eventproc.query.catalog.types import BIGINT, DATE, DAY, INTEGER, STRING, TIME, TIMESTAMP, DataType
from eventproc.query.common.java.dates import OUT_OF_RANGE, from_millis, to_millis
from eventproc.query.sql.functions.binding import Argument, Binder, Bound, check_constants, function, redacted
from eventproc.query.sql.functions.casts import caster, fitted_time, widening
from eventproc.query.sql.functions.timestamps import formatted, letters_of, parsed, zone_named
from eventproc.query.sql.temporal import UNITS

_TYPES = {"TIMESTAMP": TIMESTAMP, "DATE": DATE, "TIME": TIME}
_LETTERS = {DATE: frozenset("yMdDE"), TIME: frozenset("aHkKhmsS")}


def _timed(
    call: Callable[..., Any],
    takes: str,
    gives: DataType,
    checks: Mapping[int, Callable[[Any], object]] | None = None,
) -> Binder:
    """Like `function`, but text is cast where a time is wanted, and so is a DATE for a TIMESTAMP."""
    plain = function(redacted(call), takes, gives, checks=checks)

    def bind(arguments: Sequence[Argument]) -> Bound:
        bound, given = plain(arguments), [each.type for each in arguments]
        words = takes.split(", ")
        wanted = [_TYPES.get(word.strip("[]"), kind) for word, kind in zip(words, given, strict=False)]
        for argument, kind in zip(arguments, wanted, strict=True):
            check_constants(caster(argument.type, kind), argument)
        return bound._replace(call=widening(bound.call, given, wanted), deterministic=bool(arguments))

    return bind


def _check_pattern(kind: DataType, pattern: str) -> None:
    if others := letters_of(pattern) - _LETTERS[kind]:
        raise ValueError(f"the pattern has the letter {min(others)}, which is no part of a {kind}")


def _format(kind: DataType, value: int, pattern: str) -> str:
    _check_pattern(kind, pattern)
    return formatted(value * DAY if kind == DATE else value, pattern)


def _parse(kind: DataType, text: str, pattern: str) -> int:
    _check_pattern(kind, pattern)
    millis = parsed(text, pattern)
    return millis // DAY if kind == DATE else millis


def _string_to_date(text: str, pattern: str) -> int:
    """The date as written, whatever time and zone follow it."""
    return parsed(text, pattern, local=True) // DAY


def _shift(kind: DataType, sign: int) -> Binder:
    def call(unit: str, count: int, value: int) -> int:
        millis = sign * count * UNITS[unit]
        if kind == TIME:
            return (value + millis) % DAY
        return fitted_time(kind, value + (millis // DAY if kind == DATE else millis))

    return _timed(call, f"unit, integer, {kind}", kind)


def _convert_zone(millis: int, source: str, target: str) -> int:
    before, after = zone_named(source), zone_named(target)
    try:
        return to_millis(from_millis(millis).replace(tzinfo=before).astimezone(after).replace(tzinfo=UTC))
    except (ValueError, OverflowError):
        raise ValueError(OUT_OF_RANGE) from None


def _epoch_millis(millis: int | None = None) -> int:
    return time.time_ns() // 1_000_000 if millis is None else millis


def _epoch_days(days: int | None = None) -> int:
    return _epoch_millis() // DAY if days is None else days


_ZONED = {1: letters_of, 2: zone_named}
_DATED, _CLOCKED = {1: partial(_check_pattern, DATE)}, {1: partial(_check_pattern, TIME)}

FUNCTIONS: dict[str, Binder] = {
    "UNIX_TIMESTAMP": _timed(_epoch_millis, "[TIMESTAMP]", BIGINT),
    "UNIX_DATE": _timed(_epoch_days, "[DATE]", INTEGER),
    "FROM_UNIXTIME": function(int, "integer", TIMESTAMP),
    "FROM_DAYS": function(partial(fitted_time, DATE), "integer", DATE),
    "CONVERT_TZ": _timed(
        _convert_zone, "TIMESTAMP, STRING, STRING", TIMESTAMP, {1: zone_named, 2: zone_named}
    ),
    "FORMAT_TIMESTAMP": _timed(formatted, "TIMESTAMP, STRING, [STRING]", STRING, _ZONED),
    "PARSE_TIMESTAMP": _timed(parsed, "STRING, STRING, [STRING]", TIMESTAMP, _ZONED),
    "FORMAT_DATE": _timed(partial(_format, DATE), "DATE, STRING", STRING, _DATED),
    "PARSE_DATE": _timed(partial(_parse, DATE), "STRING, STRING", DATE, _DATED),
    "FORMAT_TIME": _timed(partial(_format, TIME), "TIME, STRING", STRING, _CLOCKED),
    "PARSE_TIME": _timed(partial(_parse, TIME), "STRING, STRING", TIME, _CLOCKED),
    "DATETOSTRING": _timed(partial(_format, DATE), "integer, STRING", STRING, _DATED),
    "STRINGTODATE": _timed(_string_to_date, "STRING, STRING", INTEGER, {1: letters_of}),
    **{f"{name}ADD": _shift(kind, 1) for name, kind in _TYPES.items()},
    **{f"{name}SUB": _shift(kind, -1) for name, kind in _TYPES.items()},
}
