"""The budget of a row: how much its expressions may compute and build, all together.

It is counted and not timed, so that a result depends on the input alone. A unit is about a byte of memory, or
ten nanoseconds. Each thread has its own count, as it works on one row at a time.
"""

import threading
from typing import Any

ROW_BUDGET = 64_000_000
#: The units for an element of an array, a map or a struct, and for evaluating one term in a loop.
ELEMENT, STEP = 50, 10


class OverBudgetError(ValueError):
    """A row has used up its budget. Like any error in an expression, it fails only that row."""


class _Meter(threading.local):
    spent = 0


meter = _Meter()


def begin_row() -> None:
    meter.spent = 0


def charge(units: int) -> None:
    """Call it before the work, so that what is refused is never built."""
    meter.spent = spent = meter.spent + units
    if spent > ROW_BUDGET:
        raise OverBudgetError(
            f"the row needs more than the limit of {ROW_BUDGET:,} units of work and memory; "
            "use fewer or smaller strings and arrays"
        )


def size_of(value: Any) -> int:
    """The units for reading or writing all of a value. What it holds twice counts twice."""
    kind = type(value)
    if kind is str or kind is bytes:
        return len(value)
    if kind is dict:
        return sum(map(size_of, value)) + sum(map(size_of, value.values())) + ELEMENT * len(value)
    if kind is list or kind is tuple:
        return sum(map(size_of, value)) + ELEMENT * len(value)
    return 0
