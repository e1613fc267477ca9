"""The accumulators of the built-in aggregates, updated incrementally. None of them is passed a null.

In a sliding window, values are also retracted. There the group stores the values and adds them again on a
restore, so `dump` and `load` serve only accumulators that never retract.
"""

import math
import operator
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from decimal import MAX_PREC, Context, Decimal
from typing import Any, Self

from sortedcontainers import SortedList

from eventproc.query.common.budget import bytes_of
from eventproc.query.common.sums import ExactSum
from eventproc.query.common.values import ROUNDED, rank

Report = Callable[[Exception], None]
#: Takes whether values are retracted, whether that is in arrival order, and where to report errors.
AccumulatorFactory = Callable[[bool, bool, Report], "Accumulator"]

_EXACT = Context(prec=MAX_PREC)


class Accumulator:
    """`number` is a rising id that tells equal values apart. `remove` gets the one that `add` got."""

    #: How many values it holds, counted against max_state.
    size = 0

    def weight(self) -> int:
        """The bytes of what it holds, if it never retracts. A value adds at most 3 times its `bytes_of`."""
        return 0

    def add(self, value: Any, number: int) -> None:
        raise NotImplementedError

    def remove(self, value: Any, number: int) -> None:
        raise NotImplementedError

    def extend(self, values: Sequence[Any]) -> None:
        for value in values:
            self.add(value, 0)

    def merge(self, later: Self) -> None:
        """Add another's values, as when two sessions merge. Only for accumulators that never retract."""
        raise NotImplementedError

    def result(self) -> Any:
        raise NotImplementedError

    def dump(self) -> Any:
        raise NotImplementedError

    def load(self, state: Any) -> None:
        raise NotImplementedError


class _Count(Accumulator):
    def __init__(self) -> None:
        self.count = 0

    def add(self, value: Any, number: int) -> None:
        self.count += 1

    def remove(self, value: Any, number: int) -> None:
        self.count -= 1

    def extend(self, values: Sequence[Any]) -> None:
        self.count += len(values)

    def merge(self, later: Self) -> None:
        self.count += later.count

    def result(self) -> Any:
        return self.count

    def dump(self) -> Any:
        return self.count

    def load(self, state: Any) -> None:
        self.count = state


class _Sum(Accumulator):
    def __init__(self) -> None:
        self.count, self.sum = 0, ExactSum()

    def weight(self) -> int:
        return self.sum.weight

    def add(self, value: Any, number: int) -> None:
        self.count += 1
        self.sum.add(value)

    def remove(self, value: Any, number: int) -> None:
        self.count -= 1
        self.sum.add(value, -1)

    def extend(self, values: Sequence[Any]) -> None:
        self.count += len(values)
        self.sum.extend(values)

    def merge(self, later: Self) -> None:
        self.count += later.count
        self.sum.merge(later.sum)

    def result(self) -> Any:
        return self.sum.total() if self.count else None

    def dump(self) -> Any:
        return [self.count, self.sum.dump()]

    def load(self, state: Any) -> None:
        self.count = state[0]
        self.sum.load(state[1])


class _Average(_Sum):
    def result(self) -> Any:
        return self.sum.divided_by(self.count) if self.count else None


class _Deviation(_Sum):
    """The sample standard deviation."""

    extend = Accumulator.extend

    def __init__(self) -> None:
        super().__init__()
        self.squares = ExactSum()

    def weight(self) -> int:
        return self.sum.weight + self.squares.weight

    def add(self, value: Any, number: int) -> None:
        super().add(value, number)
        self.squares.add_product(value, value)

    def remove(self, value: Any, number: int) -> None:
        super().remove(value, number)
        self.squares.add_product(value, value, -1)

    def merge(self, later: Self) -> None:
        super().merge(later)
        self.squares.merge(later.squares)

    def result(self) -> Any:
        if self.count < 2:
            return None
        return math.sqrt((self.squares.exact() - self.sum.exact() ** 2 / self.count) / (self.count - 1))

    def dump(self) -> Any:
        return [*super().dump(), self.squares.dump()]

    def load(self, state: Any) -> None:
        super().load(state)
        self.squares.load(state[2])


class _DecimalSum(Accumulator):
    def __init__(self, average: bool) -> None:
        self._average, self._count, self._sum = average, 0, Decimal(0)

    def weight(self) -> int:
        return bytes_of((self._sum,))

    def add(self, value: Any, number: int) -> None:
        self._count, self._sum = self._count + 1, _EXACT.add(self._sum, value)

    def remove(self, value: Any, number: int) -> None:
        self._count, self._sum = self._count - 1, _EXACT.subtract(self._sum, value)

    def merge(self, later: Self) -> None:
        self._count, self._sum = self._count + later._count, _EXACT.add(self._sum, later._sum)

    def result(self) -> Any:
        if not self._count:
            return None
        return ROUNDED.divide(self._sum, self._count) if self._average else self._sum

    def dump(self) -> Any:
        return [self._count, self._sum]

    def load(self, state: Any) -> None:
        self._count, self._sum = state


class _Median(Accumulator):
    def __init__(self) -> None:
        self._ranks, self._weight = SortedList(), 0

    def weight(self) -> int:
        return self._weight

    def add(self, value: Any, number: int) -> None:
        self._ranks.add(value if value == value else math.inf)
        self.size += 1
        self._weight += bytes_of((value,))

    def remove(self, value: Any, number: int) -> None:
        self._ranks.remove(value if value == value else math.inf)
        self.size -= 1

    def result(self) -> Any:
        return (self._ranks[(self.size - 1) // 2] + self._ranks[self.size // 2]) / 2 if self.size else None

    def dump(self) -> Any:
        return list(self._ranks)

    def load(self, state: Any) -> None:
        self.extend(state)


class _Extreme(Accumulator):
    """MIN or MAX. If `paired` (MINBY, MAXBY), a value is (sort key, result). The earliest wins a tie."""

    def __init__(self, greatest: bool, paired: bool) -> None:
        self.greatest, self.paired = greatest, paired
        self.beats = operator.gt if greatest else operator.lt
        self._best: Any = None

    def weight(self) -> int:
        return bytes_of((self._best,))

    def rank(self, value: Any) -> Any:
        return rank(value[0] if self.paired else value)

    def best(self) -> Any:
        return self._best

    def add(self, value: Any, number: int) -> None:
        if self._best is None or self.beats(self.rank(value), self.rank(self._best)):
            self._best = value

    def extend(self, values: Sequence[Any]) -> None:
        plain = not self.paired and set(map(type, values)) in ({int}, {str})
        super().extend([(max if self.greatest else min)(values)] if plain else values)

    def merge(self, later: Self) -> None:
        if later._best is not None:
            self.add(later._best, 0)

    def result(self) -> Any:
        best = self.best()
        return best[1] if self.paired and best else best

    def dump(self) -> Any:
        return self._best

    def load(self, state: Any) -> None:
        self._best = state


class _ExtremeInQueue(_Extreme):
    """For retraction in arrival order: a monotonic queue, whose cost does not grow with the window."""

    def __init__(self, greatest: bool, paired: bool) -> None:
        super().__init__(greatest, paired)
        self._queue: deque[tuple[Any, int, Any]] = deque()

    def best(self) -> Any:
        return self._queue[0][2] if self._queue else None

    def add(self, value: Any, number: int) -> None:
        queue, own = self._queue, self.rank(value)
        while queue and self.beats(own, queue[-1][0]):
            queue.pop()
        queue.append((own, number, value))

    def remove(self, value: Any, number: int) -> None:
        if self._queue[0][1] == number:
            self._queue.popleft()


class _ExtremeSorted(_Extreme):
    def __init__(self, greatest: bool, paired: bool) -> None:
        super().__init__(greatest, paired)
        self._sorted = SortedList()

    def best(self) -> Any:
        return self._sorted[-self.greatest][2] if self._sorted else None

    def add(self, value: Any, number: int) -> None:
        self._sorted.add((self.rank(value), -number if self.greatest else number, value))

    def remove(self, value: Any, number: int) -> None:
        del self._sorted[self._sorted.bisect_left((self.rank(value), -number if self.greatest else number))]


class _FirstOrLast(Accumulator):
    """Each value comes wrapped in a tuple, because a null counts here."""

    def __init__(self, last: bool, retracts: bool) -> None:
        self._last, self._leaves = last, retracts
        self._values: OrderedDict[int, Any] = OrderedDict()

    def weight(self) -> int:
        return bytes_of(self._values.values())

    def add(self, value: Any, number: int) -> None:
        if self._leaves or self._last or not self._values:
            self._values[number * self._leaves] = value

    def remove(self, value: Any, number: int) -> None:
        del self._values[number]

    def merge(self, later: Self) -> None:
        self.extend(later.dump())

    def result(self) -> Any:
        values = self._values.values()
        return next(reversed(values) if self._last else iter(values), [None])[0]

    def dump(self) -> Any:
        return list(self._values.values())

    def load(self, state: Any) -> None:
        self.extend(state)


def _best(greatest: bool, paired: bool) -> AccumulatorFactory:
    return lambda retracts, in_order, _: (
        _Extreme if not retracts else _ExtremeInQueue if in_order else _ExtremeSorted
    )(greatest, paired)


ACCUMULATORS: dict[str, AccumulatorFactory] = {
    "count": lambda *_: _Count(),
    "sum": lambda *_: _Sum(),
    "avg": lambda *_: _Average(),
    "decimal sum": lambda *_: _DecimalSum(average=False),
    "decimal avg": lambda *_: _DecimalSum(average=True),
    "stddev": lambda *_: _Deviation(),
    "median": lambda *_: _Median(),
    "min": _best(greatest=False, paired=False),
    "max": _best(greatest=True, paired=False),
    "minby": _best(greatest=False, paired=True),
    "maxby": _best(greatest=True, paired=True),
    "first": lambda retracts, *_: _FirstOrLast(last=False, retracts=retracts),
    "last": lambda retracts, *_: _FirstOrLast(last=True, retracts=retracts),
}


def one_shot(make: Callable[[], Accumulator]) -> Callable[[Sequence[Any]], Any]:
    """Return a function that aggregates a list of values. COUNT and SUM skip creating an accumulator."""

    def any_kind(values: Sequence[Any]) -> Any:
        accumulator = make()
        if values:
            accumulator.extend(values)
        return accumulator.result()

    def summed(values: Sequence[Any]) -> Any:
        try:
            return total if values and type(total := sum(values)) is int else any_kind(values)
        except OverflowError:
            return any_kind(values)

    return len if (kind := type(make())) is _Count else summed if kind is _Sum else any_kind
