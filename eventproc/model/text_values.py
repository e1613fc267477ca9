"""Parses settings that are given as text. No error shows the text, which may be a misplaced secret."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from decimal import Decimal

from eventproc.model.errors import ConfigurationError
from eventproc.model.positions import EventPosition

#: Takes a setting's name and text. Returns its value, or raises ConfigurationError.
Parse = Callable[[str, str], object]

POSITIONS = "earliest, latest, an offset, or a time with its zone, such as 2025-01-31T09:00:00Z"

#: Helm renders large numbers with an exponent.
_QUANTITY = re.compile(r"([0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(e[+-]?[0-9]{1,2})? *([a-z/]*)")
_SECONDS: dict[str, int | Decimal] = {
    "": 1,
    "ms": Decimal("0.001"),
    "s": 1,
    "m": 60,
    "min": 60,
    "h": 3600,
    "d": 86400,
}
_BYTES = {"": 1, "b": 1} | {
    f"{letter}{ending}": base**power
    for power, letter in enumerate("kmg", 1)
    for ending, base in [("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024)]
}
_FLAGS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)


def _quantity(expected: str, units: Mapping[str, int | Decimal], *, whole: bool) -> Parse:
    def parse(name: str, text: str) -> float:
        found = _QUANTITY.fullmatch(text.strip().lower().replace("_", ""))
        if found and found[3] in units:
            value = Decimal(found[1] + (found[2] or "")) * units[found[3]]
            if not whole or value == int(value):
                return int(value) if whole else float(value)
        raise ConfigurationError(f"{name} must be {expected}")

    return parse


count = _quantity("a whole number, such as 100", {"": 1}, whole=True)
rate = _quantity("a number of events per second, such as 100", {"": 1, "/s": 1}, whole=False)
size = _quantity("a number of bytes, or a size such as 64Mi or 64MB", _BYTES, whole=True)
duration = _quantity("a number of seconds, or a time such as 500ms, 5s, 2m or 1h", _SECONDS, whole=False)


def durations(name: str, text: str) -> tuple[object, ...]:
    return tuple(duration(f"each item of {name}", part) for part in text.split(","))


def flag(name: str, text: str) -> bool:
    if text.lower() not in _FLAGS:
        raise ConfigurationError(f"{name} must be true or false")
    return _FLAGS[text.lower()]


def choice(*known: str) -> Parse:
    """In any case, and with "-" for "_" or the reverse."""
    spelled = {each.lower().replace("-", "_"): each for each in known}

    def parse(name: str, text: str) -> str:
        if (found := spelled.get(text.lower().replace("-", "_"))) is None:
            raise ConfigurationError(f"{name} must be one of {', '.join(known)}")
        return found

    return parse


def position(name: str, text: str) -> EventPosition:
    if text.lower() in ("earliest", "latest"):
        return EventPosition.earliest() if text.lower() == "earliest" else EventPosition.latest()
    with suppress(ValueError, ConfigurationError):
        if text.isdecimal():
            return EventPosition.from_offset(int(text))
        return EventPosition.from_time(datetime.fromisoformat(text))
    raise ConfigurationError(f"{name} must be {POSITIONS}")
