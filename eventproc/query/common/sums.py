"""Exact sums, so that retracting a value removes exactly what it added."""

import math
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any, Self


class ExactSum:
    __slots__ = ("_denominator", "_floats", "_integers", "_nonfinite", "_numerator")

    def __init__(self) -> None:
        self._integers = 0
        #: The finite floats' sum, as a fraction over a power of two.
        self._numerator, self._denominator = 0, 1
        self._floats = 0
        #: How many there are of "inf", "-inf" and "nan".
        self._nonfinite: dict[str, int] = {}

    def add(self, value: float, sign: int = 1) -> None:
        if type(value) is int:
            self._integers += sign * value
            return
        self._floats += sign
        if math.isfinite(value):
            top, bottom = value.as_integer_ratio()
            self._add_ratio(sign * top, bottom)
        elif count := self._nonfinite.pop(str(value), 0) + sign:
            self._nonfinite[str(value)] = count

    def add_product(self, one: float, other: float, sign: int = 1) -> None:
        if type(one) is int and type(other) is int:
            self._integers += sign * one * other
        elif _is_finite(one) and _is_finite(other):
            (a, b), (c, d) = one.as_integer_ratio(), other.as_integer_ratio()
            self._add_ratio(sign * a * c, b * d)
        else:
            self.add(math.nan, sign)

    def extend(self, values: Sequence[Any]) -> None:
        with suppress(OverflowError):
            if type(total := sum(values)) is int:
                self._integers += total
                return
            if math.isfinite(total) and set(map(type, values)) == {float}:
                # Each pass finds what the passes before it have rounded away.
                taken: list[float] = []
                while rest := math.fsum([*values, *taken]):
                    taken.append(-rest)
                values = [-each for each in taken] or [0.0]
        for value in values:
            self.add(value)

    def merge(self, other: Self) -> None:
        self._integers, self._floats = self._integers + other._integers, self._floats + other._floats
        self._add_ratio(other._numerator, other._denominator)
        for name, count in other._nonfinite.items():
            self._nonfinite[name] = self._nonfinite.get(name, 0) + count

    def exact(self) -> Fraction | float:
        """Return a Fraction, or a float if the sum is not finite."""
        if self._nonfinite:
            return sum(map(float, self._nonfinite))
        return Fraction(self._integers * self._denominator + self._numerator, self._denominator)

    def total(self) -> float:
        return self.divided_by(1) if self._floats else self._integers

    def divided_by(self, count: int) -> float:
        if self._nonfinite:
            return float(self.exact())
        top = self._integers * self._denominator + self._numerator
        try:
            return top / (self._denominator * count)
        except OverflowError:
            return math.inf if top > 0 else -math.inf

    @property
    def weight(self) -> int:
        """The bytes of the one part that has no bound."""
        return self._integers.bit_length() >> 3

    def dump(self) -> list[Any]:
        return [self._integers, self._numerator, self._denominator, self._floats, self._nonfinite]

    def load(self, state: list[Any]) -> None:
        self._integers, self._numerator, self._denominator, self._floats, self._nonfinite = state

    def _add_ratio(self, top: int, bottom: int) -> None:
        if bottom > self._denominator:
            self._numerator, self._denominator = self._numerator * (bottom // self._denominator), bottom
        self._numerator += top * (self._denominator // bottom)


def _is_finite(value: float) -> bool:
    return type(value) is int or math.isfinite(value)
