"""Accumulators for statistics. Their sums are exact, so neither order nor retraction changes a result."""

import math
from fractions import Fraction
from typing import Any, Self

from eventproc.query.common.aggregates import Accumulator
from eventproc.query.common.sums import ExactSum


class _Moments(Accumulator):
    """Keeps a count, and the sums that a subclass's `_add` updates."""

    def __init__(self, sums: int) -> None:
        self._count, self._sums = 0, [ExactSum() for _ in range(sums)]

    def add(self, value: Any, number: int) -> None:
        self._count += 1
        self._add(value, 1)

    def remove(self, value: Any, number: int) -> None:
        self._count -= 1
        self._add(value, -1)

    def merge(self, later: Self) -> None:
        self._count += later._count
        for one, other in zip(self._sums, later._sums, strict=True):
            one.merge(other)

    def dump(self) -> Any:
        return [self._count, *(each.dump() for each in self._sums)]

    def load(self, state: Any) -> None:
        self._count = state[0]
        for each, stored in zip(self._sums, state[1:], strict=True):
            each.load(stored)

    def _add(self, value: Any, sign: int) -> None:
        raise NotImplementedError


class Variance(_Moments):
    """Of a sample. It is 0 for fewer than two values."""

    def __init__(self) -> None:
        super().__init__(2)

    def _add(self, value: Any, sign: int) -> None:
        self._sums[0].add(value, sign)
        self._sums[1].add_product(value, value, sign)

    def result(self) -> Any:
        count, (total, squares) = self._count, (each.exact() for each in self._sums)
        return float((squares - total**2 / count) / (count - 1)) if count > 1 else 0.0


class Correlation(_Moments):
    """Pearson's coefficient of pairs. It is NaN until both of their values have varied."""

    def __init__(self) -> None:
        super().__init__(5)

    def _add(self, value: Any, sign: int) -> None:
        (x, y), (of_x, of_y, *products) = value, self._sums
        of_x.add(x, sign)
        of_y.add(y, sign)
        for total, (one, other) in zip(products, ((x, x), (y, y), (x, y)), strict=True):
            total.add_product(one, other, sign)

    def result(self) -> Any:
        count, (x, y, xx, yy, xy) = self._count, (each.exact() for each in self._sums)
        if float in (type(x), type(y)):  # an infinity is among the values
            return math.nan
        together, apart = count * xy - x * y, (count * xx - x * x) * (count * yy - y * y)
        if not apart:
            return math.nan
        # A power of two brings both into the range of a float, and changes none of their digits.
        top, bottom = apart.as_integer_ratio()
        scale = Fraction(2) ** ((top.bit_length() - bottom.bit_length()) // 2)
        return max(-1.0, min(1.0, float(together / scale) / math.sqrt(apart / scale**2)))
