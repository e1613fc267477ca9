"""CAST. A number that does not fit its new type raises, where Java would wrap it round."""

import math
import re
from collections.abc import Callable, Sequence
from decimal import ROUND_HALF_UP, Context, Decimal, DecimalException, InvalidOperation
from typing import Any

from eventproc.query.catalog.types import (
    DATE,
    DAY,
    NULL,
    RANGES,
    STRING,
    TIME_RANGES,
    TIMESTAMP,
    DataType,
    TypeMismatchError,
    common,
)
from eventproc.query.common.java.numbers import NUMERAL, parse_double, parse_integer
from eventproc.query.common.java.text import BLANKS, as_text
from eventproc.query.sql.functions.binding import member
from eventproc.query.sql.functions.limits import MAX_ELEMENTS, bounded, joined
from eventproc.query.sql.temporal import FROM_TEXT, TO_TEXT

Cast = Callable[[Any], Any]

_NUMERAL = re.compile(NUMERAL)
_MAX_FIELDS = 10 * MAX_ELEMENTS
_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "f", "no", "n", "0"), False)


def caster(source: DataType, target: DataType) -> Cast:
    """Return the function that casts one value. Do not pass it None."""
    if source in (target, NULL) or (source.base, target.base) == ("INTEGER", "BIGINT"):
        return _same
    match source.base, target.base:
        case ("BYTES", "STRING") | ("STRING", "BYTES"):
            raise TypeMismatchError(f"{source} cannot be cast to {target}; use TO_BYTES or FROM_BYTES")
        case "STRING", _ if target.temporal:
            return lambda text: fitted_time(target, FROM_TEXT[target.base](text))
        case "TIMESTAMP", "DATE":
            return lambda millis: fitted_time(target, millis // DAY)
        case "TIMESTAMP", "TIME":
            return lambda millis: millis % DAY
        case "DATE", "TIMESTAMP":
            return lambda days: days * DAY
        case _, "STRING":
            return _to_text(source)
        case "STRING", "BOOLEAN":
            return _to_boolean
        case "STRING", _ if target.numeric:
            return _from_text(target)
        case _, "DOUBLE" if source.numeric:
            return float
        case _, "DECIMAL" if source.numeric:
            fit = fitter(target)
            # A DOUBLE is taken as it prints, so 0.1 is exactly a tenth.
            return (lambda value: fit(Decimal(repr(value)))) if source.base == "DOUBLE" else fit
        case _, "INTEGER" | "BIGINT" if source.numeric:
            return _to_integer(target)
        case ("ARRAY", "ARRAY") | ("MAP", "MAP"):
            return _to_collection(source, target)
        case "STRUCT", "STRUCT":
            had = dict(source.fields)
            casts = [(name, or_null(caster(had.get(name, NULL), kind))) for name, kind in target.fields]
            return lambda struct: {name: cast(struct.get(name)) for name, cast in casts}
    raise TypeMismatchError(f"{source} cannot be cast to {target}")


def or_null(cast: Cast) -> Cast:
    return cast if cast is _same else lambda value: None if value is None else cast(value)


def meeting(one: DataType, other: DataType) -> DataType | None:
    """The type in which two are compared. Beyond `common`, text meets a time, and a DATE a TIMESTAMP."""
    if STRING in (one, other) and (one.temporal or other.temporal):
        return one if one.temporal else other
    return TIMESTAMP if {one, other} == {DATE, TIMESTAMP} else common(one, other)


def widest(kinds: Sequence[DataType]) -> DataType:
    result = NULL
    for kind in kinds:
        if (wider := meeting(result, kind)) is None:
            raise TypeMismatchError(f"{result} and {kind} have no type in common. CAST one of them")
        result = wider
    return result


def widening(call: Callable[..., Any], sources: Sequence[DataType], targets: Sequence[DataType]) -> Any:
    """`call`, with its arguments cast first."""
    casts = [or_null(caster(*pair)) for pair in zip(sources, targets, strict=True)]
    if all(cast is _same for cast in casts):
        return call
    return lambda *values: call(*[cast(value) for cast, value in zip(casts, values, strict=True)])


def fitter(target: DataType) -> Callable[[Decimal | int], Decimal]:
    """Rounds to a DECIMAL's scale, halves away from zero."""
    quantize = Context(target.precision, ROUND_HALF_UP, -999, 999, 1, 0, [], [InvalidOperation]).quantize
    unit = Decimal((0, (1,), -target.scale))

    def fit(value: Decimal | int) -> Decimal:
        try:
            result = quantize(value, unit)
        except InvalidOperation:
            raise overflow(target) from None
        if result.is_nan():
            raise overflow(target)
        return result or result.copy_abs()

    return fit


def fitted_time(kind: DataType, value: int) -> int:
    if value not in TIME_RANGES[kind.base]:
        raise OverflowError(f"the result does not fit in a {kind}")
    return value


def overflow(kind: DataType) -> OverflowError:
    return OverflowError(f"the number does not fit in {kind}. CAST to a wider type")


def _same(value: Any) -> Any:
    return value


def _to_boolean(text: str) -> bool:
    if (value := _BOOLEANS.get(text.strip(BLANKS).lower())) is None:
        raise ValueError(f"the text is none of {', '.join(_BOOLEANS)}")
    return value


def _to_integer(target: DataType) -> Cast:
    span = RANGES[target.base]

    def cast(value: Any) -> int:
        if not math.isfinite(value) or (whole := int(value)) not in span:
            raise overflow(target)
        return whole

    return cast


def _from_text(target: DataType) -> Cast:
    fit = fitter(target) if target.base == "DECIMAL" else _same

    def read(text: str) -> Any:
        if target.base in RANGES:
            return parse_integer(32 if target.base == "INTEGER" else 64, text)
        if target.base == "DOUBLE":
            return value if math.isfinite(value := parse_double(text)) else None
        return fit(Decimal(text)) if _NUMERAL.fullmatch(text) else None

    def cast(text: str) -> Any:
        try:
            value = read(text.strip(BLANKS))
        except (ValueError, OverflowError, DecimalException):
            value = None
        if value is None:
            raise ValueError(f"the text is not a number that fits in {target}")
        return value

    return cast


def _to_text(source: DataType) -> Cast:
    """As Java's lists, maps and Kafka's structs write themselves."""
    if source.base == "STRUCT":
        fields = [(name, _to_text(kind)) for name, kind in source.fields]

        def struct_text(struct: dict[str, Any]) -> str:
            pairs = (f"{name}={write(struct[name])}" for name, write in fields if struct[name] is not None)
            return bounded(f"Struct{{{joined(',', pairs)}}}")

        return struct_text
    if source.base in TO_TEXT:
        return TO_TEXT[source.base]
    if not source.nested:
        return (lambda value: format(value, "f")) if source.base == "DECIMAL" else as_text
    each = element_text(member(source))
    if source.base == "ARRAY":
        return lambda array: bounded(f"[{joined(', ', map(each, array))}]")
    return lambda pairs: bounded("{" + joined(", ", (f"{k}={each(v)}" for k, v in pairs.items())) + "}")


def element_text(kind: DataType) -> Callable[[Any], str]:
    write = _to_text(kind)
    return lambda value: "null" if value is None else write(value)


def _made(value: Any, kind: DataType) -> int:
    """How many fields a cast to `kind` makes of `value`. Counting stops past the limit."""
    if value is None or not kind.nested:
        return 0
    if kind.base == "STRUCT":
        return sum(1 + _made(value.get(name), each) for name, each in kind.fields)
    inner = member(kind)
    if not inner.nested:
        return 0
    total = 0
    for each in value if kind.base == "ARRAY" else value.values():
        if (total := total + _made(each, inner)) > _MAX_FIELDS:
            break
    return total


def _to_collection(source: DataType, target: DataType) -> Cast:
    each = or_null(caster(member(source), member(target)))
    if each is _same:
        return _same

    def cast(value: Any) -> Any:
        # A STRUCT can gain fields, which multiplies the size of a collection of them.
        if _made(value, target) > _MAX_FIELDS:
            raise ValueError(f"the result would have more than the limit of {_MAX_FIELDS:,} fields")
        if target.base == "ARRAY":
            return [*map(each, value)]
        return {key: each(inner) for key, inner in value.items()}

    return cast
