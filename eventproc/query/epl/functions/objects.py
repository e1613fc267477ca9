"""The methods of arrays and hashes, and those that several kinds of value share."""

import math
from datetime import datetime
from decimal import Decimal
from typing import Any

from eventproc.query.common.java.numbers import is_numeric, to_decimal, whole
from eventproc.query.common.java.text import as_text, shown
from eventproc.query.common.terms import Function
from eventproc.query.epl.functions import strings
from eventproc.query.epl.functions.decimals import scale


def _size(value: Any) -> int:
    if not isinstance(value, str | list | tuple | dict):
        raise TypeError(f"expected a string, an array or a hash, not {shown(value)}")
    return len(value)


def _get(container: Any, key: Any) -> Any:
    if isinstance(container, dict):
        return container.get(key) if isinstance(key, str) else None
    if not isinstance(container, list | tuple):
        raise TypeError(f"expected an array or a hash, not {shown(container)}")
    if not 0 <= (index := whole(key)) < len(container):
        raise IndexError(f"index {shown(index)} is outside an array of length {len(container)}")
    return container[index]


def _equals(left: Any, right: Any) -> bool:
    if isinstance(left, Decimal) and isinstance(right, Decimal):
        return left == right and scale(left) == scale(right)
    if isinstance(left, float) and isinstance(right, float):
        return _compare(left, right) == 0
    # To Python, true is 1.
    return isinstance(left, bool) == isinstance(right, bool) and bool(left == right)


def _contains(container: Any, item: Any) -> bool:
    if isinstance(container, str) and isinstance(item, str):
        return item in container
    if isinstance(container, list | tuple):
        return any(_equals(each, item) for each in container)
    raise TypeError(f"cannot look for {shown(item)} in {shown(container)}")


def _float_order(value: float) -> tuple[bool, float, float]:
    """Java puts NaN after everything, and -0.0 before 0.0."""
    return (True, 0, 0) if value != value else (False, value, 0 if value else math.copysign(1, value))


def _compare(left: Any, right: Any) -> int:
    if isinstance(left, str) and isinstance(right, str):
        return strings.compare(left, right)
    if is_numeric(left) and is_numeric(right):
        key = to_decimal if isinstance(left, Decimal) or isinstance(right, Decimal) else _float_order
        left, right = key(left), key(right)
    elif not any(isinstance(left, kind) and isinstance(right, kind) for kind in (bool, datetime)):
        raise TypeError(f"cannot compare {shown(left)} with {shown(right)}")
    return int(left > right) - int(left < right)


METHODS = {
    "toString": Function(as_text, ("any",), "string"),
    "equals": Function(_equals, ("any", "any"), "boolean"),
    "compareTo": Function(_compare, ("any", "any"), "number"),
    "length": Function(_size, ("any",), "number", metered=False),
    "size": Function(_size, ("any",), "number", metered=False),
    "isEmpty": Function(lambda value: not _size(value), ("any",), "boolean", metered=False),
    "get": Function(_get, ("any", "any"), "any", metered=False),
    "contains": Function(_contains, ("any", "any"), "boolean"),
    "containsKey": Function(
        lambda keys, key: isinstance(key, str) and key in keys, ("hash", "any"), "boolean", metered=False
    ),
    "containsValue": Function(
        lambda keys, item: _contains([*keys.values()], item), ("hash", "any"), "boolean"
    ),
}
