"""The budget of a row: how much its expressions may compute and build, all together.

It is counted and not timed, so that a result depends on the input alone. A unit is about a byte of memory, or
ten nanoseconds. Each thread has its own count, as it works on one row at a time.
"""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from decimal import Decimal
from typing import Any, TypeVar

from eventproc.query.common.errors import QueryLimitError

_T = TypeVar("_T")

ROW_BUDGET = 128_000_000
#: For all the rows that one record leads to. Rows that cost less than `_CHEAP` do not count.
RECORD_BUDGET, _CHEAP = 1_000_000_000, 10_000
#: A query's state: on disk for a push query, and in memory for EPL.
MAX_STATE_BYTES = 4 << 30
#: The units for an element of an array, a map or a struct, for one term in a loop, and for a call.
ELEMENT, STEP, CALL = 50, 10, 100
#: A server may interrupt a row each time that its count passes a multiple of 2 to this power.
_PAUSE_BITS = 16
_NESTED: frozenset[type] = frozenset({list, dict, tuple})
_SIZED = _NESTED | {str, bytes}


class OverBudgetError(ValueError):
    """A row has used up its budget. Like any error in an expression, it fails only that row."""


class _Meter(threading.local):
    #: By this row, and by the earlier rows of its record.
    spent = earlier = 0
    #: How a server shares out time. It gets the units in use, and may wait, or raise a BaseException.
    on_charge: Callable[[int], None] | None = None


meter = _Meter()


def begin_record() -> None:
    meter.spent = meter.earlier = 0


def begin_row() -> None:
    if meter.spent > _CHEAP:
        meter.earlier += meter.spent
    meter.spent = 0


def next_row() -> None:
    """Like `begin_row`, where one record can lead to any number of rows."""
    if meter.spent > _CHEAP:
        begin_row()
        check_record()
    meter.spent = 0


def check_record(more: int = 0) -> None:
    if (units := meter.earlier + more) > RECORD_BUDGET:
        raise QueryLimitError(
            f"the rows that one record leads to need over {RECORD_BUDGET:,} units of work and memory; "
            "narrow the query's joins and windows, or select fewer or smaller values"
        )
    pause(units)


def pause(ahead: int = 0) -> None:
    """Let a server run other queries. `ahead` is the most that the next step can cost."""
    if on_charge := meter.on_charge:
        on_charge(meter.spent + ahead)


def charge(units: int) -> None:
    """Call it before the work, so that what is refused is never built."""
    meter.spent = spent = (before := meter.spent) + units
    if spent > ROW_BUDGET:
        meter.spent = ROW_BUDGET  # what is refused must not use up the record's budget
        raise OverBudgetError(
            f"the row needs more than the limit of {ROW_BUDGET:,} units of work and memory; "
            "use fewer or smaller strings and arrays"
        )
    if (spent ^ before) >> _PAUSE_BITS:
        pause()


def paced(items: Collection[_T], cost: int) -> Iterable[_T]:
    """Charge `cost` for each item, and return them for a loop that a server can interrupt."""
    charge(units := cost * len(items))
    return _with_pauses(items, 1 + (1 << _PAUSE_BITS) // cost) if units >> _PAUSE_BITS else items


def _with_pauses(items: Iterable[_T], every: int) -> Iterator[_T]:
    for number, item in enumerate(items):
        if not number % every:
            pause()
        yield item


def size_of(value: Any) -> int:
    """The units for reading all of a value, counted until they pass the budget. Repeats count each time."""
    if (kind := type(value)) not in _NESTED:
        return len(value) if kind in _SIZED else 0
    size, pause_at, stack = 0, 1 << _PAUSE_BITS, [value]
    while stack and size <= ROW_BUDGET:
        size += ELEMENT * len(members := stack.pop())
        for each in (*members, *members.values()) if type(members) is dict else members:
            if (kind := type(each)) in _NESTED:
                stack.append(each)
            elif kind in _SIZED:
                size += len(each)
        if size > pause_at:
            pause_at = size + (1 << _PAUSE_BITS)
            pause(size)
    return size


def bytes_of(values: Collection[Any]) -> int:
    """About the memory that these values take. Unlike `size_of`, it counts long numbers and wide characters.

    It goes by the values alone, so it is the same after they have been stored and loaded.
    """
    size = ELEMENT * len(values)
    for each in values:
        if (kind := type(each)) is str:
            size += len(each) if each.isascii() else 2 * len(each)
        elif kind is int:
            size += each.bit_length() >> 3
        elif kind in _NESTED:
            size += (inner := bytes_of((*each, *each.values()) if kind is dict else each))
            if inner >> _PAUSE_BITS:
                pause()
        elif kind is bytes:
            size += len(each)
        elif kind is Decimal and each.is_finite():
            size += (max(0, each.adjusted()) - min(0, int(each.as_tuple().exponent))) >> 1
    return size


def weighed(value: _T) -> _T:
    """Charge for reading the value."""
    if type(value) in _SIZED:
        charge(size_of(value))
    return value


def metered(call: Callable[..., Any]) -> Callable[..., Any]:
    """Charge for each call, for reading its arguments, and double for the result that it builds."""

    def charged(*arguments: Any) -> Any:
        units = CALL
        for each in arguments:
            if type(each) is str:
                units += len(each)
            elif type(each) in _SIZED:
                charge(size_of(each))
        charge(units)
        if type(result := call(*arguments)) in _SIZED and (type(result) is not str or len(result) > CALL):
            charge(2 * size_of(result))
        return result

    return charged


def product(left: Any, right: Any) -> Any:
    """Multiply numbers. Integers have no bound, and a huge product would hold the GIL for minutes."""
    if type(left) is int and type(right) is int:
        charge((left.bit_length() >> 6) * (right.bit_length() >> 6))
    return left * right
