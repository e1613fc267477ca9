"""TIMESTAMP, DATE and TIME as ISO 8601 text, and BYTES as base64. Text without a zone is in UTC."""

import base64
import re
from collections.abc import Callable
from datetime import date, time, timedelta
from typing import Any

from eventproc.query.catalog.types import DAY, DataType
from eventproc.query.common.java.dates import fraction_millis

#: In milliseconds.
UNITS = {"MILLISECOND": 1, "SECOND": 1000, "MINUTE": 60_000, "HOUR": 3_600_000, "DAY": DAY}

_EPOCH = date(1970, 1, 1)
#: The calendar repeats every 400 years, which extends Python's to any year.
_CYCLE = 146_097
_DATE = r"(\d{4}|[-+]\d{4,9})(?:-(\d\d)(?:-(\d\d))?)?"
_TIME = r"(\d\d)(?::(\d\d)(?::(\d\d)(?:[.,](\d{1,12}))?)?)?"
_ZONE = r"(?: ?(?:Z|UTC|([-+])([01]\d)(?::?([0-5]\d))?)(?:\[[\w/+-]+\])?)?"
_DATE_TEXT, _TIME_TEXT, _TIMESTAMP_TEXT = (
    re.compile(each, re.ASCII | re.IGNORECASE)
    for each in (_DATE, _TIME, f"{_DATE}(?:[T ](?:{_TIME})?{_ZONE})?")
)


def _days(year: str, month: str | None, day: str | None) -> int:
    cycles, rest = divmod(int(year) - 2000, 400)
    return (date(2000 + rest, int(month or 1), int(day or 1)) - _EPOCH).days + cycles * _CYCLE


def _millis(hour: str | None, minute: str | None, second: str | None, fraction: str | None) -> int:
    clock = time(int(hour or 0), int(minute or 0), int(second or 0))
    return ((clock.hour * 60 + clock.minute) * 60 + clock.second) * 1000 + fraction_millis(fraction or "")


def _instant(*parts: Any) -> int:
    sign, hours, minutes = parts[7:]
    east = (int(hours or 0) * 60 + int(minutes or 0)) * (-60_000 if sign == "-" else 60_000)
    if not -(1 << 63) <= (millis := _days(*parts[:3]) * DAY + _millis(*parts[3:7]) - east) < 1 << 63:
        raise ValueError
    return millis


def _parser(pattern: re.Pattern[str], build: Callable[..., int], form: str) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            if found := pattern.fullmatch(text.strip()):
                return build(*found.groups())
        except ValueError:
            pass
        raise ValueError(f"the text is not {form}")

    return parse


#: Parts on the right may be left out, as in '2031-04'.
parse_timestamp = _parser(
    _TIMESTAMP_TEXT, _instant, "a TIMESTAMP; write a time as in '2031-04-05T06:07:08', in UTC or with +01:00"
)
parse_date = _parser(_DATE_TEXT, _days, "a DATE; write one as in '2031-04-05'")
parse_time = _parser(_TIME_TEXT, _millis, "a TIME; write one as in '06:07:08'")


def parse_bytes(text: str) -> bytes:
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise ValueError("the text is not base64") from None


def date_text(days: int) -> str:
    cycles, rest = divmod(days, _CYCLE)
    day = _EPOCH + timedelta(rest)
    year = day.year + 400 * cycles
    return format(year, "04" if 0 <= year <= 9999 else "+05") + day.isoformat()[4:]


def _clock(millis: int) -> str:
    return f"{millis // 3_600_000:02}:{millis // 60_000 % 60:02}:{millis // 1000 % 60:02}.{millis % 1000:03}"


def time_text(millis: int) -> str:
    """As Java's LocalTime writes itself: without seconds or milliseconds that are zero."""
    return _clock(millis)[: 12 if millis % 1000 else 8 if millis % 60_000 else 5]


def timestamp_text(millis: int) -> str:
    days, rest = divmod(millis, DAY)
    return f"{date_text(days)}T{_clock(rest)}"


def bytes_text(data: bytes) -> str:
    return base64.b64encode(data).decode()


#: By type. A parser raises ValueError, whose message does not show the text.
FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "TIMESTAMP": parse_timestamp,
    "DATE": parse_date,
    "TIME": parse_time,
    "BYTES": parse_bytes,
}
TO_TEXT: dict[str, Callable[[Any], str]] = {
    "TIMESTAMP": timestamp_text,
    "DATE": date_text,
    "TIME": time_text,
    "BYTES": bytes_text,
}


def text_writer(kind: DataType) -> Callable[[Any], Any] | None:
    """Return what turns the times and BYTES within a value into text, or None if the type holds none."""
    if write := TO_TEXT.get(kind.base):
        return lambda value: None if value is None else write(value)
    if not any(writers := [text_writer(each) for each in kind.inner]):
        return None
    if kind.member and (member := writers[0]):
        if kind.base == "ARRAY":
            return lambda array: array and [*map(member, array)]
        return lambda pairs: pairs and {key: member(each) for key, each in pairs.items()}
    fields = [(name, it) for (name, _), it in zip(kind.fields, writers, strict=True) if it]
    return lambda struct: struct and struct | {name: it(struct[name]) for name, it in fields}
