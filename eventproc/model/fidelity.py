"""Tells whether a value would come back from its serde as it went in."""

import dataclasses
from datetime import datetime
from typing import Any

import msgspec

from eventproc.model.plain_data import PLAIN_TYPES, has_changing_offset

_JSON_SCALARS = frozenset({str, int, float, bool, type(None)})
_all_text = frozenset({str}).issuperset


def is_json(value: Any) -> bool:
    """Whether it consists of just the types that reading JSON gives."""
    kind = type(value)
    if kind is dict:
        if not _all_text(map(type, value)):
            return False
        value = value.values()
    elif kind is not list:
        return kind in _JSON_SCALARS
    for each in value:  # noqa: SIM110 (faster than `all`)
        if type(each) not in _JSON_SCALARS and not is_json(each):
            return False
    return True


def change_in(given: Any, back: Any) -> str | None:
    """Say how `back` differs from `given`, if it does. The text names types, and never shows a value.

    Objects other than dataclasses, Structs and pydantic's models are compared by their class alone.
    """
    kind = type(given)
    if kind is not type(back):
        if kind in (int, float) and type(back) in (int, float) and given == back:
            return None
        return f"a {kind.__name__} would come back as a {type(back).__name__}"
    if kind in _JSON_SCALARS:
        return None if given == back or (given != given and back != back) else _another(kind)
    if isinstance(given, dict):
        if given.keys() != back.keys():
            return f"a {kind.__name__} would come back with other keys"
        parts = [*given.values()], [back[name] for name in given]
    elif isinstance(given, list | tuple):
        if len(given) != len(back):
            return _another(kind)
        parts = [*given], [*back]
    elif isinstance(given, msgspec.Struct):
        parts = [*msgspec.structs.astuple(given)], [*msgspec.structs.astuple(back)]
    elif dataclasses.is_dataclass(given):
        names = [each.name for each in dataclasses.fields(given) if each.compare]
        parts = [getattr(given, it, None) for it in names], [getattr(back, it, None) for it in names]
    elif hasattr(kind, "__pydantic_private__"):  # a model
        private = [it.__pydantic_private__ or {} for it in (given, back)]
        parts = [dict(given), private[0]], [dict(back), private[1]]
    elif hasattr(kind, "get_secret_value"):
        parts = [given.get_secret_value()], [back.get_secret_value()]
    elif kind is datetime and has_changing_offset(given) and not has_changing_offset(back):
        return "a datetime would come back without its time zone"
    else:
        return _another(kind) if kind in PLAIN_TYPES and given != back and given == given else None
    return next(filter(None, map(change_in, *parts)), None)


def _another(kind: type) -> str:
    return f"a {kind.__name__} would come back with another value"
