"""SQL's aggregate functions: their argument and result types, and their accumulators."""

import hashlib
import math
import struct
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from eventproc.model.json_codec import may_hold_non_finite
from eventproc.query.catalog import types
from eventproc.query.catalog.types import BIGINT, BOOLEAN, DOUBLE, INTEGER, STRING, DataType
from eventproc.query.common.aggregates import ACCUMULATORS, Accumulator
from eventproc.query.common.encoding import pack, unpack
from eventproc.query.common.values import key, key_as_written, one_zero, rank
from eventproc.query.sql.coercion import coercer
from eventproc.query.sql.functions.binding import Argument, member
from eventproc.query.sql.functions.statistics import Correlation, Variance

#: A DECIMAL sum has this many more digits than its values.
_HEADROOM = 19

MAX_TOP = 1000
#: MessagePack's header for an array of any length.
_ARRAY, _ARRAY_32 = struct.Struct(">BI"), 0xDD
#: COUNT_DISTINCT is exact below this, and from there on its standard error is about 3%.
_SKETCH_SIZE = 1024
_SUMS = "SUM", "SUM_LIST", "AVG", "STDDEV_SAMPLE", "STDDEV_SAMP", "CORRELATION"


@dataclass(frozen=True, eq=False)
class SqlAggregate:
    """The value of an "aggregate" term."""

    name: str
    make: Callable[[], Accumulator]
    gives: DataType
    #: Turns the accumulator's result into a value of `gives`, or raises.
    finish: Callable[[Any], Any] | None = None
    #: Whether each value is wrapped in a list for its accumulator, and whether nulls are then passed too.
    wraps: bool = False
    sees_null: bool = False
    #: Makes the accumulator's value of the first `takes` arguments. None leaves the row out, as does a NaN.
    combine: Callable[..., Any] | None = None
    takes: int = 1
    #: Whether sessions that merge need each value's number, after it in its wrapping.
    numbered: bool = False

    @property
    def skips_nan(self) -> bool:
        """Whether a NaN is left out, because one would be the result for ever after."""
        return self.name in (*_SUMS, "MIN", "MAX", "TOPK", "TOPKDISTINCT") and self.gives.holds("DOUBLE")

    @property
    def reversible(self) -> bool:
        """Whether a value can be retracted, as it must be when a table's row changes."""
        return self.name in (*_SUMS, "COUNT", "COLLECT_LIST", "HISTOGRAM", "ATTR")


class _Listed(Accumulator):
    """Keeps a list of values. It must be bounded, since it is stored whole with every change."""

    def __init__(self) -> None:
        self.values: list[Any] = []

    def result(self) -> Any:
        return self.values.copy()

    def merge(self, later: Self) -> None:
        self.extend(later.values)

    def dump(self) -> Any:
        return self.values

    def load(self, state: Any) -> None:
        self.values = state


class Collected(Accumulator):
    """Each value comes wrapped in a list, because a null counts here.

    The state is loaded and dumped for every row, so its values stay packed until a result needs them.
    """

    def __init__(self, distinct: bool) -> None:
        self._distinct = distinct
        self._count, self._packed = 0, b""

    def add(self, value: Any, number: int) -> None:
        packed = pack(item := value[0])
        # Equal texts and integers have equal bytes, which are far quicker to look for.
        is_new = not self._distinct or (type(item) in (str, int) and packed not in self._packed)
        if is_new or _index(self.result(), item) is None:
            self._count, self._packed = self._count + 1, self._packed + packed

    def remove(self, value: Any, number: int) -> None:
        if (index := _index(values := self.result(), value[0])) is not None:
            del values[index]
            self._set(values)

    def merge(self, later: Self) -> None:
        if not (self._distinct and self._count and later._count):
            self._count, self._packed = self._count + later._count, self._packed + later._packed
        elif later._count == 1:
            self.add(later.result(), 0)
        else:
            self._set([*{key(each): each for each in self.result() + later.result()}.values()])

    def result(self) -> Any:
        return unpack(self.dump())

    def dump(self) -> Any:
        return _ARRAY.pack(_ARRAY_32, self._count) + self._packed

    def load(self, state: Any) -> None:
        if type(state) is list:  # the first form of this state: a list of wrapped values
            self._set([value for (value,) in state])
        else:
            self._count, self._packed = _ARRAY.unpack_from(state)[1], state[_ARRAY.size :]

    def _set(self, values: list[Any]) -> None:
        count = self._count = len(values)
        self._packed = pack(values)[1 if count < 16 else 3 if count < 1 << 16 else _ARRAY.size :]


def _index(values: list[Any], sought: Any) -> int | None:
    """Like `list.index`, but a NaN equals itself."""
    try:
        if type(sought) in (float, list, dict) and may_hold_non_finite(sought):
            return [*map(key, values)].index(key(sought))
        return values.index(sought)
    except ValueError:
        return None


class Top(_Listed):
    def __init__(self, count: int, distinct: bool, order: Callable[[Any], Any] = rank) -> None:
        super().__init__()
        self._count, self._distinct, self._order = count, distinct, order

    def add(self, value: Any, number: int) -> None:
        if not (self._distinct and value in self.values):
            self.values = sorted([*self.values, value], key=self._order, reverse=True)[: self._count]


class Ends(_Listed):
    """The first or the last few values to arrive. Each comes wrapped, and in a session with its number."""

    def __init__(self, count: int, last: bool) -> None:
        super().__init__()
        self._kept = slice(-count, None) if last else slice(count)

    def add(self, value: Any, number: int) -> None:
        self.values = [*self.values, value][self._kept]

    def merge(self, later: Self) -> None:
        # Values without numbers stay in the order of their sessions.
        self.values = sorted(self.values + later.values, key=lambda it: it[1:])[self._kept]

    def result(self) -> Any:
        return [each[0] for each in self.values]


class Sole(Accumulator):
    """The value that all the rows have, or null if they differ. Each comes wrapped, as a null counts."""

    def __init__(self) -> None:
        self._counted: dict[Any, list[Any]] = {}

    def add(self, value: Any, number: int) -> None:
        self._count(value[0], 1)

    def remove(self, value: Any, number: int) -> None:
        self._count(value[0], -1)

    def merge(self, later: Self) -> None:
        self.load(later.dump())

    def result(self) -> Any:
        return self.dump()[0][0] if len(self._counted) == 1 else None

    def dump(self) -> Any:
        return [*self._counted.values()]

    def load(self, state: Any) -> None:
        for value, count in state:
            self._count(value, count)

    def _count(self, value: Any, more: int) -> None:
        if (count := self._counted.pop(known := key(value), [value, 0])[1] + more) > 0:
            self._counted[known] = [value, count]


class DistinctCount(_Listed):
    """A k-minimum-values sketch: it keeps the smallest hashes, and estimates the count from their spacing."""

    def add(self, value: Any, number: int) -> None:
        self._keep(
            int.from_bytes(hashlib.blake2b(pack(key_as_written(one_zero(value))), digest_size=8).digest())
        )

    def merge(self, later: Self) -> None:
        for each in later.values:
            self._keep(each)

    def result(self) -> Any:
        least = self.values
        return len(least) if len(least) < _SKETCH_SIZE else ((_SKETCH_SIZE - 1) << 64) // least[-1]

    def _keep(self, digest: int) -> None:
        index = bisect_left(self.values, digest)
        if self.values[index : index + 1] != [digest]:
            self.values.insert(index, digest)
            del self.values[_SKETCH_SIZE:]


class Histogram(Accumulator):
    def __init__(self) -> None:
        self.counts: dict[str, int] = {}

    def add(self, value: Any, number: int) -> None:
        self.counts[value] = self.counts.get(value, 0) + 1

    def remove(self, value: Any, number: int) -> None:
        if self.counts.get(value, 0) > 1:
            self.counts[value] -= 1
        else:
            self.counts.pop(value, None)

    def merge(self, later: Self) -> None:
        shared = {it: self.counts[it] + later.counts[it] for it in self.counts.keys() & later.counts.keys()}
        self.counts |= later.counts | shared

    def result(self) -> Any:
        return self.counts.copy()

    def dump(self) -> Any:
        return self.counts

    def load(self, state: Any) -> None:
        self.counts = state


def _shared(name: str) -> Callable[[], Accumulator]:
    return partial(ACCUMULATORS[name], False, True, lambda _: None)


def _sole_type(name: str, args: Sequence[Argument], takes: str, fits: Callable[[DataType], bool]) -> DataType:
    if len(args) != 1 or not (args[0].type.is_known and fits(args[0].type)):
        raise _mismatch(name, args, takes)
    return args[0].type


def _mismatch(name: str, args: Sequence[Argument], takes: str) -> types.TypeMismatchError:
    return types.TypeMismatchError(
        f"{name} takes {takes}, and has ({', '.join(str(it.type) for it in args)})"
    )


def _count_in(args: Sequence[Argument]) -> int | None:
    """The last argument, if it is a constant that says how many values to keep."""
    count = args[-1].constant if args[1:] and args[-1].type == INTEGER else None
    return count if count and 0 < count <= MAX_TOP else None


def _count(name: str, args: Sequence[Argument]) -> SqlAggregate:
    if args or name != "COUNT":
        _sole_type(name, args, "one value", lambda _: True)
    return SqlAggregate(name, _shared("count") if name == "COUNT" else DistinctCount, BIGINT)


def sum_type(kind: DataType) -> DataType:
    if kind.base == "DECIMAL":
        return types.decimal(min(kind.precision + _HEADROOM, types.MAX_DIGITS), kind.scale)
    return BIGINT if kind == INTEGER else kind


def _sum(name: str, args: Sequence[Argument]) -> SqlAggregate:
    fitted = coercer(gives := sum_type(_sole_type(name, args, "a number", lambda it: it.numeric)))
    maker = _shared("decimal sum" if gives.base == "DECIMAL" else "sum")
    return SqlAggregate(name, maker, gives, lambda it: fitted(it or 0))


def _sum_list(name: str, args: Sequence[Argument]) -> SqlAggregate:
    arrays = [types.array_of(each) for each in (INTEGER, BIGINT, DOUBLE)]
    kind = member(_sole_type(name, args, "an ARRAY of INTEGER, BIGINT or DOUBLE", arrays.__contains__))
    total: Callable[[Any], Any] = math.fsum if kind == DOUBLE else sum

    def combine(array: list[Any] | None) -> Any:
        return total(filter(None, array)) if array else None

    return replace(_sum(name, [Argument(kind)]), combine=combine)


def _correlation(name: str, args: Sequence[Argument]) -> SqlAggregate:
    if len(args) != 2 or not all(each.type.numeric for each in args):
        raise _mismatch(name, args, "two numbers")

    def pair(*values: Any) -> Any:
        if None in values:
            return None
        x, y = (each if type(each) is int else float(each) for each in values)
        return [x, y] if x == x and y == y else math.nan

    return SqlAggregate(name, Correlation, DOUBLE, combine=pair, takes=2)


def _mean(name: str, args: Sequence[Argument]) -> SqlAggregate:
    exact = _sole_type(name, args, "a number", lambda it: it.numeric).base == "DECIMAL"
    if exact and name != "AVG":
        raise types.TypeMismatchError(f"{name} takes no DECIMAL; CAST it to DOUBLE")
    maker = "decimal avg" if exact else "avg" if name == "AVG" else "stddev"
    return SqlAggregate(name, Variance if name == "STDDEV_SAMP" else _shared(maker), DOUBLE, coercer(DOUBLE))


def _min_or_max(name: str, args: Sequence[Argument]) -> SqlAggregate:
    kind = _sole_type(name, args, "a number, a STRING or a BOOLEAN", lambda it: not it.nested)
    return SqlAggregate(name, _shared(name.lower()), kind)


def _by_offset(name: str, args: Sequence[Argument]) -> SqlAggregate:
    flagged = len(args) > 1 and args[-1].type == BOOLEAN and args[-1].constant is not None
    rest, last = args[: len(args) - flagged], name.startswith("LATEST")
    count, sees_null = _count_in(rest), flagged and not args[-1].constant
    if len(rest) != (2 if count else 1) or not (kind := rest[0].type).is_known:
        raise _mismatch(name, args, f"a value, perhaps a count of 1 to {MAX_TOP}, and perhaps TRUE or FALSE")
    gives, finish = (types.array_of(kind), None) if count else (kind, lambda it: it[0] if it else None)
    maker = partial(Ends, count or 1, last)
    return SqlAggregate(name, maker, gives, finish, wraps=True, sees_null=sees_null, numbered=True)


def _attr(name: str, args: Sequence[Argument]) -> SqlAggregate:
    kind = _sole_type(name, args, "one value", lambda _: True)
    return SqlAggregate(name, Sole, kind, wraps=True, sees_null=True)


def _collect(name: str, args: Sequence[Argument]) -> SqlAggregate:
    gives = types.array_of(_sole_type(name, args, "one value", lambda _: True))
    return SqlAggregate(name, partial(Collected, name == "COLLECT_SET"), gives, wraps=True, sees_null=True)


def _top(name: str, args: Sequence[Argument]) -> SqlAggregate:
    count, kinds, distinct = _count_in(args), [each.type for each in args[:-1]], name != "TOPK"
    if not count or kinds[0].nested or (distinct and kinds[1:]) or not all(it.is_known for it in kinds):
        more = "" if distinct else " perhaps other columns,"
        raise _mismatch(name, args, f"a number or a STRING,{more} and a count of 1 to {MAX_TOP}")
    if not kinds[1:]:
        return SqlAggregate(name, partial(Top, count, distinct), types.array_of(kinds[0]))
    names = ["sort_col", *(f"col{n}" for n in range(len(kinds) - 1))]

    def row(first: Any, *others: Any) -> Any:
        return first if first is None or first != first else dict(zip(names, (first, *others), strict=True))

    gives = types.array_of(DataType("STRUCT", fields=tuple(zip(names, kinds, strict=True))))
    maker = partial(Top, count, False, lambda it: rank(it["sort_col"]))
    return SqlAggregate(name, maker, gives, combine=row, takes=len(kinds))


def _histogram(name: str, args: Sequence[Argument]) -> SqlAggregate:
    _sole_type(name, args, "a STRING", lambda it: it == STRING)
    return SqlAggregate(name, Histogram, types.map_of(BIGINT))


AGGREGATES: dict[str, Callable[[str, Sequence[Argument]], SqlAggregate]] = {
    "COUNT": _count,
    "COUNT_DISTINCT": _count,
    "SUM": _sum,
    "AVG": _mean,
    "STDDEV_SAMPLE": _mean,
    "STDDEV_SAMP": _mean,
    "SUM_LIST": _sum_list,
    "CORRELATION": _correlation,
    "ATTR": _attr,
    "MIN": _min_or_max,
    "MAX": _min_or_max,
    "EARLIEST_BY_OFFSET": _by_offset,
    "LATEST_BY_OFFSET": _by_offset,
    "COLLECT_LIST": _collect,
    "COLLECT_SET": _collect,
    "TOPK": _top,
    "TOPKDISTINCT": _top,
    "HISTOGRAM": _histogram,
}
