"""Functions of numbers. As in Java, a DOUBLE outside a function's domain gives NaN or an infinity."""

import math
import random
from collections.abc import Callable, Sequence
from decimal import ROUND_CEILING, ROUND_DOWN, ROUND_FLOOR, ROUND_HALF_DOWN, ROUND_HALF_UP, Context, Decimal
from functools import partial
from typing import Any

from eventproc.query.catalog.types import BIGINT, DOUBLE, INTEGER, MAX_DIGITS, DataType, decimal
from eventproc.query.common.java.maths import BINARY, SAME_IN_PYTHON, UNARY
from eventproc.query.common.values import ARITHMETIC
from eventproc.query.sql.functions.binding import Argument, Binder, Bound, check, check_constants, function
from eventproc.query.sql.functions.casts import caster, fitter, widening, widest
from eventproc.query.sql.functions.operators import negation

#: Rounding further from the point than this changes no DOUBLE or DECIMAL any more.
_MAX_PLACES = 400
_ROOMY = Context(2 * _MAX_PLACES, ROUND_DOWN, -9999, 9999, 1, 0, [], [])
_RADII = dict.fromkeys(("km", "kilometer", "kilometers", "kilometre", "kilometres"), 6371)
_RADII |= dict.fromkeys(("mi", "mile", "miles"), 3959)


def _abs(arguments: Sequence[Argument]) -> Bound:
    (kind,) = check("number", arguments)
    negate = negation(kind).call
    return Bound(abs if kind == DOUBLE else lambda value: negate(value) if value < 0 else value, kind)


def _rounded(value: Decimal, places: int, mode: str) -> Decimal:
    if mode == ROUND_HALF_UP and value < 0:
        mode = ROUND_HALF_DOWN  # A half goes towards plus infinity.
    return value.quantize(Decimal((0, (1,), -max(-_MAX_PLACES, min(places, _MAX_PLACES)))), mode, _ROOMY)


def _of_decimal(kind: DataType, scale: int, mode: str) -> Bound:
    # 9.5 can round to 10, which has one more digit.
    digits = kind.precision - kind.scale + (mode != ROUND_DOWN) + scale
    gives = decimal(max(1, min(digits, MAX_DIGITS)), scale)
    fit = fitter(gives)
    return Bound(lambda value, places=0: fit(_rounded(value, places, mode)), gives)


def _to_whole(name: str, mode: str, arguments: Sequence[Argument]) -> Bound:
    (kind,) = check("number", arguments)
    if kind.base == "DECIMAL":
        return _of_decimal(kind, kind.scale, mode)
    return Bound(UNARY[name] if kind == DOUBLE else int, kind)


def _to_places(mode: str, arguments: Sequence[Argument]) -> Bound:
    kind, *places = check("number, [integer]", arguments)
    if kind.base == "DECIMAL":
        return _of_decimal(kind, kind.scale if places else 0, mode)

    def of_double(value: float, places: int = 0) -> float:
        return float(_rounded(Decimal(repr(value)), places, mode)) + 0.0 if math.isfinite(value) else value

    if places:
        return Bound(of_double, DOUBLE)
    whole = caster(DOUBLE, BIGINT)
    if kind != DOUBLE or mode == ROUND_DOWN:
        return Bound(whole, BIGINT)
    return Bound(lambda value: whole(of_double(value)), BIGINT)


def _log(first: Any, second: Any = None) -> float:
    if second is None:
        return UNARY["log"](first)
    base = float(first)
    return math.nan if base <= 0 or base == 1 else UNARY["log"](second) / UNARY["log"](base)


def order(value: Any) -> tuple[bool, Any]:
    """A key for sorting. Java puts NaN after every other number."""
    return value != value, value


def extreme(pick: Callable[..., Any], values: Sequence[Any]) -> Any:
    return pick((each for each in values if each is not None), key=order, default=None)


def _extreme(pick: Callable[..., Any], arguments: Sequence[Argument]) -> Bound:
    kinds = check("scalar...", arguments)
    gives = widest(kinds)
    for each in arguments:
        check_constants(caster(each.type, gives), each)
    return Bound(widening(lambda *values: extreme(pick, values), kinds, [gives] * len(kinds)), gives, True)


def _radius(unit: str) -> int:
    if unit.lower() not in _RADII:
        raise ValueError("the unit is KM or MILES")
    return _RADII[unit.lower()]


def _distance(lat1: Any, lon1: Any, lat2: Any, lon2: Any, unit: str | None = None) -> float | None:
    if None in (lat1, lon1, lat2, lon2):
        return None
    lat1, lon1, lat2, lon2 = map(float, (lat1, lon1, lat2, lon2))
    if not (abs(lat1) <= 90 and abs(lat2) <= 90 and abs(lon1) <= 180 and abs(lon2) <= 180):
        raise ValueError("a latitude is from -90 to 90, and a longitude from -180 to 180")
    north, east = math.sin(math.radians(lat2 - lat1) / 2), math.sin(math.radians(lon2 - lon1) / 2)
    haversine = north**2 + east**2 * math.cos(math.radians(lat1)) * math.cos(math.radians(lat2))
    return 2 * _radius("km" if unit is None else unit) * math.asin(min(1, math.sqrt(haversine)))


#: What LOG(x) is in a stored query from before it became the natural logarithm.
log10 = function(UNARY["log10"], "number", DOUBLE)

FUNCTIONS: dict[str, Binder] = {
    **{name.upper(): function(UNARY[name], "number", DOUBLE) for name in SAME_IN_PYTHON},
    "LN": function(UNARY["log"], "number", DOUBLE),
    "DEGREES": function(UNARY["toDegrees"], "number", DOUBLE),
    "RADIANS": function(UNARY["toRadians"], "number", DOUBLE),
    "ABS": _abs,
    "CEIL": partial(_to_whole, "ceil", ROUND_CEILING),
    "FLOOR": partial(_to_whole, "floor", ROUND_FLOOR),
    "ROUND": partial(_to_places, ROUND_HALF_UP),
    "TRUNC": partial(_to_places, ROUND_DOWN),
    "SIGN": function(lambda value: (value > 0) - (value < 0), "number", INTEGER),
    "COT": function(lambda value: ARITHMETIC["/"](1.0, UNARY["tan"](value)), "number", DOUBLE),
    "ATAN2": function(BINARY["atan2"], "number, number", DOUBLE),
    "POWER": function(BINARY["pow"], "number, number", DOUBLE),
    "LOG": function(_log, "number, [number]", DOUBLE),
    "PI": function(lambda: math.pi, "", DOUBLE),
    "RANDOM": function(random.random, "", DOUBLE, deterministic=False),
    "GREATEST": partial(_extreme, max),
    "LEAST": partial(_extreme, min),
    "GEO_DISTANCE": function(
        _distance, "number, number, number, number, [STRING]", DOUBLE, sees_null=True, checks={4: _radius}
    ),
}
