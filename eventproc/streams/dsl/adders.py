"""count, reduce and aggregate, each as one function that starts from None."""

from typing import Any

from eventproc.streams.operators.stateless import Function
from eventproc.streams.operators.tables import Adder


def counting(_key: Any, _value: Any, count: int | None) -> int:
    return 1 if count is None else count + 1


def reducing(reducer: Function) -> Adder:
    return lambda _, value, total: value if total is None else reducer(total, value)


def aggregating(initializer: Function, aggregator: Function) -> Adder:
    return lambda key, value, total: aggregator(key, value, initializer() if total is None else total)
