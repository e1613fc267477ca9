"""The values of a query: their kinds, order, equality and arithmetic."""

import json
import math
import operator
from collections.abc import Callable, Sequence
from datetime import datetime
from decimal import Context, Decimal
from typing import Any, Literal

from eventproc.model.keys import KeyFormat
from eventproc.query.common.budget import pause

#: What an expression is known to give, apart from null. A number is an int or a float, a decimal a Decimal,
#: and a date a datetime in UTC. A format can only be called on or passed to a call: it is never stored.
Kind = Literal["number", "decimal", "string", "boolean", "array", "hash", "date", "format", "any"]

#: For a quotient of decimals, which may have no end.
ROUNDED = Context(prec=34)

_KINDS: dict[type, Kind] = {
    int: "number",
    float: "number",
    Decimal: "decimal",
    str: "string",
    bool: "boolean",
    list: "array",
    dict: "hash",
    datetime: "date",
}
#: Where two of different kinds meet in one order.
_RANKS = {type(None): 0, bool: 1, int: 2, float: 2, Decimal: 2, str: 4, datetime: 5, bytes: 7}
_NAN, _OTHER = (3, 0), 6
_as_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=str).encode


def kind_of(value: object) -> Kind:
    return _KINDS.get(type(value), "any")


def a_kind(kind: str) -> str:
    return f"{'an' if kind[0] in 'aeiou' else 'a'} {kind}"


def described(value: object) -> str:
    """Name the value's kind for a message. Never show the value, which may be a secret."""
    return a_kind(_KINDS.get(type(value)) or type(value).__name__)


def key(value: Any) -> Any:
    """Return a hashable key that is equal for equal values. Arrays, hashes and NaN become bytes."""
    if type(value) in (list, dict) or value != value:
        pause()
        return _as_json(_with_integers(value)).encode()
    return value


def key_as_written(value: Any) -> Any:
    """Like `key`, but [1.0] differs from [1]. State goes by it in SQL, and in the first release's EPL."""
    return _as_json(value).encode() if type(value) in (list, dict) or value != value else value


def key_for(form: KeyFormat) -> Callable[[Any], Any]:
    return key if form.normalizes else key_as_written


def _with_integers(value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        return {name: _with_integers(each) for name, each in value.items()}
    if kind is list:
        return list(map(_with_integers, value))
    return int(value) if kind is float and value.is_integer() else value


def one_zero(value: Any) -> Any:
    """For a key of a known type: -0.0 is the key 0.0, and every NaN is one key."""
    kind = type(value)
    if kind is float:
        return value + 0.0 if value == value else math.nan
    if kind is dict:
        return {name: one_zero(each) for name, each in value.items()}
    return list(map(one_zero, value)) if kind is list else value


def from_key(value: Any) -> Any:
    return json.loads(value) if type(value) is bytes else value


def rank(value: Any) -> tuple[int, Any]:
    """A sort key for any two values: null first, and NaN after the other numbers."""
    index = _RANKS.get(type(value), _OTHER)
    if index == _OTHER:
        return index, _as_json(value)
    return (index, value) if value == value else _NAN


def _divided(left: float, right: float) -> float:
    if right:
        return left / right
    return math.nan if not left or left != left else math.copysign(math.inf, left) * math.copysign(1, right)


def _remainder(left: float, right: float) -> float | None:
    """With the sign of `left`, as in Java."""
    if type(left) is int and type(right) is int:
        return None if not right else -(-left % abs(right)) if left < 0 else left % abs(right)
    return math.fmod(left, right) if right and not math.isinf(left) else math.nan


ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divided,
    "%": _remainder,
}


def decimal_arithmetic(context: Context) -> dict[str, Callable[[Any, Any], Any]]:
    methods = context.add, context.subtract, context.multiply, context.divide, context.remainder
    return dict(zip("+-*/%", methods, strict=True))


def equal(left: Any, right: Any) -> bool:
    """For operands of unknown kinds. A mismatch raises, since false would silently drop every row."""
    if type(left) is not type(right) and _RANKS.get(type(left)) != _RANKS.get(type(right)):
        raise TypeError(f"cannot compare {described(left)} with {described(right)}; CAST one of them")
    return bool(left == right)


def within(value: Any, low: Any, high: Any, from_low: bool, to_high: bool) -> bool:
    if high < low:
        low, high = high, low
    return bool((low <= value if from_low else low < value) and (value <= high if to_high else value < high))


def among(value: Any, options: Sequence[Any]) -> bool | None:
    if any(each is not None and equal(value, each) for each in options):
        return True
    return None if None in options else False
