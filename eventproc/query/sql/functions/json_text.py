"""Functions of strings that hold JSON."""

import json
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from itertools import accumulate
from typing import Any, NoReturn

from eventproc.query.catalog.types import BOOLEAN, INTEGER, STRING, array_of, map_of
from eventproc.query.common.java.numbers import to_decimal
from eventproc.query.common.java.text import as_text
from eventproc.query.sql.functions.binding import Argument, Binder, Bound, check, function
from eventproc.query.sql.functions.limits import bounded, check_count, joined
from eventproc.query.sql.temporal import text_writer

MAX_JSON_DEPTH = 100
MAX_PATH = 1_000

_ALL_BUT_BRACKETS = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[^"\[\]{}]++', re.DOTALL)
_STEP = re.compile(r'\.([^.\[\]*"]+)|\.?\[(-?[0-9]{1,18})\]|\.?\["([^"]*)"\]')
_INVALID = object()


class _Numeral(str):
    """A number as it was written, which loses no digit and takes no time to convert."""

    __slots__ = ()


def _numeral(text: str) -> _Numeral:
    """Python code lets other threads run. Given the class, the parser would hold the GIL for a whole text."""
    return _Numeral(text)


def _refuse(_: str) -> NoReturn:
    raise ValueError("JSON has no NaN or Infinity")


_decode = json.JSONDecoder(parse_float=_numeral, parse_int=_numeral, parse_constant=_numeral).decode
#: For IS_JSON_STRING, since the word NaN in a column is no sign of JSON.
_decode_standard = json.JSONDecoder(parse_float=_numeral, parse_int=_numeral, parse_constant=_refuse).decode
_quote = json.JSONEncoder(ensure_ascii=False).encode


def _read(text: str, decode: Callable[[str], Any] = _decode) -> Any:
    # Where the parser itself gives up depends on the caller's stack, so a replay could differ.
    if text.count("[") + text.count("{") > MAX_JSON_DEPTH:
        depths = accumulate(1 if each in "[{" else -1 for each in _ALL_BUT_BRACKETS.sub("", text))
        if max(depths, default=0) > MAX_JSON_DEPTH:
            raise ValueError(f"the JSON is nested deeper than the limit of {MAX_JSON_DEPTH}")
    try:
        return decode(text.removeprefix("\ufeff"))
    except ValueError:
        return _INVALID


def _parse(text: str) -> Any:
    if (value := _read(text)) is _INVALID:
        raise ValueError("the text is not JSON. Test it with IS_JSON_STRING first")
    return value


def _write(value: Any) -> str:
    match value:
        case _Numeral():
            return str(value)
        case str():
            return bounded(_quote(value))
        case list():
            return bounded(f"[{joined(',', map(_write, value))}]")
        case dict():
            return bounded("{" + joined(",", (f"{_quote(k)}:{_write(v)}" for k, v in value.items())) + "}")
        case Decimal():
            return format(value, "f")
        case float() if not math.isfinite(value):
            return f'"{as_text(value)}"'
    return as_text(value)


@lru_cache(maxsize=128)
def _steps(path: str) -> tuple[str, ...]:
    if len(path) > MAX_PATH:
        raise ValueError(f"the path is longer than the limit of {MAX_PATH:,} characters")
    steps, position = [], 1
    while found := _STEP.match(path, position):
        steps.append(found[1] or found[2] or found[3])
        position = found.end()
    if not path.startswith("$") or position < len(path):
        raise ValueError("a path is $ and then names and indexes, as in $.items[0].name, with no wildcard")
    return tuple(steps)


def _extract(text: str, path: str) -> str | None:
    value = _parse(text)
    for step in _steps(path):
        if isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        elif isinstance(value, dict) and step in value:
            value = value[step]
        else:
            return None
    return _unquoted(value)


def _unquoted(value: Any) -> str:
    return str(value) if isinstance(value, str) else _write(value)


def _equal(element: Any, sought: Any) -> bool:
    if not isinstance(element, _Numeral):
        return type(element) is type(sought) and element == sought
    if isinstance(sought, float):
        return float(element) == sought
    with suppress(ValueError):
        return type(sought) in (int, Decimal) and to_decimal(element) == sought
    return False


def _contains(text: str | None, sought: Any) -> bool:
    array = None if text is None else _read(text)
    return isinstance(array, list) and any(_equal(each, sought) for each in array)


def _length(text: str) -> int | None:
    return len(value) if isinstance(value := _parse(text), list) else None


def _keys(text: str) -> list[str] | None:
    if not isinstance(value := _parse(text), dict):
        return None
    check_count(len(value))
    return list(value)


def _to_json(arguments: Sequence[Argument]) -> Bound:
    spell = text_writer(check("any", arguments)[0])
    return Bound((lambda value: _write(spell(value))) if spell else _write, STRING, True)


def _records(text: str) -> dict[str, str] | None:
    if not isinstance(value := _parse(text), dict):
        return None
    check_count(len(value))
    return {key: _unquoted(each) for key, each in value.items()}


def _items(text: str) -> list[str] | None:
    if not isinstance(value := _parse(text), list):
        return None
    check_count(len(value))
    return [*map(_write, value)]


def _concat(*texts: str) -> str:
    values = [*map(_parse, texts)]
    if all(isinstance(each, dict) for each in values):
        return _write({key: inner for each in values for key, inner in each.items()})
    return _write([inner for each in values for inner in (each if isinstance(each, list) else [each])])


FUNCTIONS: dict[str, Binder] = {
    "JSON_CONCAT": function(_concat, "STRING...", STRING),
    "JSON_ITEMS": function(_items, "STRING", array_of(STRING)),
    "JSON_RECORDS": function(_records, "STRING", map_of(STRING)),
    "EXTRACTJSONFIELD": function(_extract, "STRING, STRING", STRING, checks={1: _steps}),
    "IS_JSON_STRING": function(
        lambda text: text is not None and _read(text, _decode_standard) is not _INVALID,
        "STRING",
        BOOLEAN,
        sees_null=True,
    ),
    "JSON_ARRAY_CONTAINS": function(_contains, "STRING, scalar", BOOLEAN, sees_null=True),
    "JSON_ARRAY_LENGTH": function(_length, "STRING", INTEGER),
    "JSON_KEYS": function(_keys, "STRING", array_of(STRING)),
    "TO_JSON_STRING": _to_json,
}
