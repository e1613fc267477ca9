"""The statistics views, which reduce a window to one row, or to one for each key of std:groupwin."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from eventproc.query.common.budget import bytes_of
from eventproc.query.common.sums import ExactSum
from eventproc.query.epl.machine.context import Context
from eventproc.query.epl.machine.memory import ENTRY
from eventproc.query.epl.machine.rows import Emit, as_key, getter
from eventproc.query.epl.plan import Row, Rows, SourcePlan

_Number = Fraction | float


def _over(above: _Number, below: _Number) -> _Number:
    return above / below if below > 0 or below < 0 else math.nan


class _Moments:
    """Exact, so that a statistic is rounded once, however many points have entered and left."""

    def __init__(self, n: int, x: _Number, y: _Number, xx: _Number, yy: _Number, xy: _Number) -> None:
        self.n, self.x, self.y, self.xx, self.yy, self.xy = n, x, y, xx, yy, xy
        self.spread_x, self.spread_y = xx - _over(x * x, n), yy - _over(y * y, n)
        self.spread_xy = xy - _over(x * y, n)
        self.slope = _over(self.spread_xy, self.spread_x)

    def variance(self, spread: _Number, sample: bool) -> _Number:
        return _over(spread, self.n - sample)

    def deviation(self, spread: _Number, sample: bool) -> float:
        return math.sqrt(self.variance(spread, sample))


STATISTICS: dict[str, dict[str, Callable[[_Moments], _Number]]] = {
    "size": {"size": lambda m: m.n},
    "uni": {
        "datapoints": lambda m: m.n,
        "total": lambda m: m.x,
        "stddev": lambda m: m.deviation(m.spread_x, sample=True),
        "stddevpa": lambda m: m.deviation(m.spread_x, sample=False),
        "variance": lambda m: m.variance(m.spread_x, sample=True),
        "average": lambda m: _over(m.x, m.n),
    },
    "linest": {
        "slope": lambda m: m.slope,
        "YIntercept": lambda m: _over(m.y - m.slope * m.x, m.n),
        "XAverage": lambda m: _over(m.x, m.n),
        "XStandardDeviationPop": lambda m: m.deviation(m.spread_x, sample=False),
        "XStandardDeviationSample": lambda m: m.deviation(m.spread_x, sample=True),
        "XSum": lambda m: m.x,
        "XVariance": lambda m: m.variance(m.spread_x, sample=True),
        "YAverage": lambda m: _over(m.y, m.n),
        "YStandardDeviationPop": lambda m: m.deviation(m.spread_y, sample=False),
        "YStandardDeviationSample": lambda m: m.deviation(m.spread_y, sample=True),
        "YSum": lambda m: m.y,
        "YVariance": lambda m: m.variance(m.spread_y, sample=True),
        "dataPoints": lambda m: m.n,
        "n": lambda m: m.n,
        "sumX": lambda m: m.x,
        "sumXSq": lambda m: m.xx,
        "sumXY": lambda m: m.xy,
        "sumY": lambda m: m.y,
        "sumYSq": lambda m: m.yy,
    },
    "correl": {
        "correlation": lambda m: (
            math.sqrt(_over(m.spread_xy**2, m.spread_x * m.spread_y)) * (-1 if m.spread_xy < 0 else 1)
        )
    },
    "weighted_avg": {"average": lambda m: _over(m.xy, m.y)},
}


class _GroupSums:
    def __init__(self, key: Any, width: int) -> None:
        self.key, self.points, self.weight = key, 0, 0
        self.sums = [ExactSum() for _ in range(5)]
        self.carried: list[Any] = [None] * width
        self.last_row: Row | None = None

    def count(self, values: list[Any], sign: int) -> None:
        if None in values:
            return
        self.points += sign
        if values:
            x, y = values[0], values[-1]
            self.sums[0].add(x, sign)
            self.sums[1].add(y, sign)
            for total, pair in zip(self.sums[2:], ((x, x), (y, y), (x, y)), strict=True):
                total.add_product(*pair, sign)

    def weigh(self) -> int:
        """Return how many bytes it has grown by since the last call."""
        before, values = self.weight, (self.key, self.carried, self.last_row)
        self.weight = 6 * ENTRY + bytes_of(values) + sum(each.weight for each in self.sums)
        return self.weight - before


class Statistics:
    def __init__(self, source: SourcePlan, context: Context, emit: Emit) -> None:
        assert source.statistic
        start = source.derived_start
        self._name, self._context, self._emit = source.statistic.name, context, emit
        self._args = [start + index for index in source.statistic.args]
        self._carried = [start + index for index in source.statistic.carried]
        self._group_of = getter(start, source.statistic.groupwin)
        self._grouped = bool(source.statistic.groupwin)
        self._groups: dict[Any, _GroupSums] = {}

    @property
    def size(self) -> int:
        return len(self._groups)

    def update(self, new: Rows, old: Rows, force: bool = False, silent: bool = False) -> None:
        touched = {None: self._group(None)} if force and not self._grouped else {}
        for rows, sign in (new, 1), (old, -1):
            for row in rows:
                key = self._group_of(row)
                group = touched[key] = self._group(key)
                group.count([row[index] for index in self._args], sign)
                if sign > 0:
                    group.carried = [row[index] for index in self._carried]
        groups = list(touched.values())
        if self._name == "size":
            groups = [each for each in groups if each.points != (each.last_row[2] if each.last_row else 0)]
        former = [group.last_row for group in groups if group.last_row]
        current = [self._row_of(group) for group in groups]
        self._context.memory.hold(sum(group.weigh() for group in touched.values()))
        if current:
            self._emit(current, former, silent=silent)

    def dump(self) -> list[Any]:
        return [
            [key, group.points, [each.dump() for each in group.sums], group.carried, group.last_row]
            for key, group in self._groups.items()
        ]

    def load(self, state: list[Any]) -> None:
        for key, points, sums, carried, last_row in state:
            group = self._group(as_key(key))
            group.points, group.carried, group.last_row = points, carried, last_row and tuple(last_row)
            for total, dumped in zip(group.sums, sums, strict=True):
                total.load(dumped)
            self._context.memory.held += group.weigh()

    def _group(self, key: Any) -> _GroupSums:
        if key not in self._groups:
            self._groups[key] = _GroupSums(key, len(self._carried))
        return self._groups[key]

    def _row_of(self, group: _GroupSums) -> Row:
        stats = STATISTICS[self._name].values()
        try:
            moments = _Moments(group.points, *(each.exact() for each in group.sums))
            found = [value if type(value := formula(moments)) is int else float(value) for formula in stats]
        except OverflowError:
            found = [math.nan] * len(stats)
        group.last_row = (self._context.number(), self._context.now, *found, *group.carried)
        return group.last_row
