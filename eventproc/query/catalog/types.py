"""The types of columns and expressions.

In a row, an INTEGER or BIGINT is an int within its range, a DOUBLE a float, and a DECIMAL a Decimal with just
its type's scale. An ARRAY is a list. A MAP is a dict with string keys, and a STRUCT one with all its fields
in order. A TIMESTAMP is an int of epoch milliseconds, a DATE of epoch days, and a TIME of milliseconds of the
day. BYTES is bytes. Any value can be None, and none is ever changed in place.
"""

from typing import Literal

import msgspec

Base = Literal[
    "NULL", "STRING", "INTEGER", "BIGINT", "DOUBLE", "BOOLEAN", "DECIMAL", "ARRAY", "MAP", "STRUCT",
    "TIMESTAMP", "DATE", "TIME", "BYTES",
]  # fmt: skip

MAX_DIGITS = 100
MAX_TYPE_DEPTH, MAX_TYPE = 16, 1000
RANGES = {"INTEGER": range(-(1 << 31), 1 << 31), "BIGINT": range(-(1 << 63), 1 << 63)}
#: In milliseconds.
DAY = 86_400_000
TIME_RANGES = {"TIMESTAMP": RANGES["BIGINT"], "DATE": RANGES["INTEGER"], "TIME": range(DAY)}
#: Each can be widened to those after it.
_NUMBERS = "INTEGER", "BIGINT", "DECIMAL", "DOUBLE"
_DIGITS = {"INTEGER": 10, "BIGINT": 19}


class TypeMismatchError(ValueError):
    """A type or value does not suit its use. The message never shows a value, which may be a secret."""


class DataType(msgspec.Struct, frozen=True, omit_defaults=True):
    base: Base
    precision: int = 0
    scale: int = 0
    #: Of an ARRAY's elements, or a MAP's values.
    member: "DataType | None" = None
    fields: "tuple[tuple[str, DataType], ...]" = ()

    def __str__(self) -> str:
        match self.base:
            case "DECIMAL":
                return f"DECIMAL({self.precision}, {self.scale})"
            case "ARRAY":
                return f"ARRAY<{self.member}>"
            case "MAP":
                return f"MAP<STRING, {self.member}>"
            case "STRUCT":
                return f"STRUCT<{', '.join(f'{quoted(name)} {kind}' for name, kind in self.fields)}>"
        return self.base

    @property
    def numeric(self) -> bool:
        return self.base in _NUMBERS

    @property
    def temporal(self) -> bool:
        return self.base in TIME_RANGES

    @property
    def nested(self) -> bool:
        return self.base in ("ARRAY", "MAP", "STRUCT")

    @property
    def is_known(self) -> bool:
        """Whether a column can have it. The type of a bare NULL, or of an array of those, is not known."""
        return not self.holds("NULL")

    @property
    def inner(self) -> "list[DataType]":
        return [self.member] if self.member else [kind for _, kind in self.fields]

    def holds(self, base: Base) -> bool:
        return self.base == base or any(each.holds(base) for each in self.inner)


#: The type of a bare NULL, which can be widened to any other.
NULL = DataType("NULL")
STRING, INTEGER, BIGINT = DataType("STRING"), DataType("INTEGER"), DataType("BIGINT")
DOUBLE, BOOLEAN = DataType("DOUBLE"), DataType("BOOLEAN")
TIMESTAMP, DATE, TIME, BYTES = DataType("TIMESTAMP"), DataType("DATE"), DataType("TIME"), DataType("BYTES")


def quoted(name: str) -> str:
    return f"`{name.replace('`', '``')}`"


def array_of(member: DataType) -> DataType:
    return DataType("ARRAY", member=member)


def map_of(member: DataType) -> DataType:
    return DataType("MAP", member=member)


def decimal(precision: int, scale: int) -> DataType:
    if not (0 <= scale <= precision <= MAX_DIGITS and precision):
        raise TypeMismatchError(
            f"DECIMAL({precision}, {scale}) cannot be: the precision is 1 to {MAX_DIGITS}, and the scale "
            "at most that. CAST to a smaller DECIMAL first"
        )
    return DataType("DECIMAL", precision, scale)


def as_decimal(kind: DataType) -> DataType:
    """The DECIMAL that holds every value of an INTEGER, a BIGINT or a DECIMAL."""
    return kind if kind.base == "DECIMAL" else decimal(_DIGITS[kind.base], 0)


def common(one: DataType, other: DataType) -> DataType | None:
    """The narrowest type that both widen to, if there is one."""
    if one == other or NULL in (one, other):
        return other if one == NULL else one
    if one.numeric and other.numeric:
        widest = max(one, other, key=lambda each: _NUMBERS.index(each.base))
        if widest.base != "DECIMAL":
            return widest
        one, other = as_decimal(one), as_decimal(other)
        scale = max(one.scale, other.scale)
        return decimal(max(one.precision - one.scale, other.precision - other.scale) + scale, scale)
    if one.base != other.base:
        return None
    if one.member and other.member:
        member = common(one.member, other.member)
        return member and DataType(one.base, member=member)
    if [name for name, _ in one.fields] != [name for name, _ in other.fields]:
        return None
    pairs = zip(one.fields, other.fields, strict=True)
    fields = tuple((name, kind) for (name, a), (_, b) in pairs if (kind := common(a, b)))
    return DataType("STRUCT", fields=fields) if len(fields) == len(one.fields) else None
