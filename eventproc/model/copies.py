"""Copies a key or a value, so that a function which changes one copy in place does not change the other."""

import copy
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from typing import Any
from uuid import UUID

from eventproc.model.plain_data import Windowed

#: A bare `object` has nothing to change, and is told apart by its identity.
IMMUTABLE = frozenset(
    {str, bytes, int, float, bool, type(None), Decimal, datetime, date, time, timedelta, UUID, object}
)
_all_immutable = IMMUTABLE.issuperset


def copy_of(value: Any) -> Any:
    """Return a deep copy, or the value itself if nothing in it can change."""
    if type(value) in IMMUTABLE:
        return value
    try:
        return _copied(value)
    except RecursionError:  # it contains itself
        return _deep_copy(value)


def copier(value: Any) -> Callable[[], Any]:
    """Return a function that makes copies of `value`. For several, that is faster than `copy_of`."""
    if type(value) is dict and _all_immutable(map(type, value.values())):
        return value.copy
    return partial(copy_of, value)


def sharer(value: Any) -> Callable[[], Any]:
    """Takes the place of `copier` where nothing changes the value."""
    return lambda: value


def _copied(value: Any) -> Any:
    """Several times faster than `copy.deepcopy`, for the usual types."""
    kind = type(value)
    if kind is dict:
        result = value.copy()
        for name, each in value.items():
            if type(each) not in IMMUTABLE:
                result[name] = _copied(each)
        return result
    if kind is list or kind is tuple or kind is set or kind is frozenset:
        if _all_immutable(map(type, value)):
            return kind(value)
        return kind([each if type(each) in IMMUTABLE else _copied(each) for each in value])
    if kind is Windowed:
        return value if type(value.key) in IMMUTABLE else Windowed(_copied(value.key), *value[1:])
    return _deep_copy(value)


def _deep_copy(value: Any) -> Any:
    with suppress(Exception):  # a lock, an open file or a client refuses in its own way, and is not data
        # Copying an error calls its constructor with the wrong arguments. A marker is known by its identity.
        if isinstance(value, BaseException) or _is_marker(value):
            return value
        try:
            return copy.deepcopy(value)
        except KeyError:  # from a dict that answers for any attribute, even `__deepcopy__`
            return type(value)(_copied(dict(value)))
    return value


def _is_marker(value: Any) -> bool:
    """Whether it equals only itself, and has no state."""
    kind: Any = type(value)
    return kind.__eq__ is object.__eq__ and value.__reduce_ex__(4)[1:] == ((kind,), None, None, None)
