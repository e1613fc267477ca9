"""Formats and parses epoch milliseconds.

ksqlDB's patterns are DateTimeFormatter's. common/java/dates.py reads them as SimpleDateFormat's, and what
differs is here: u is the year, S a fraction, yy is from 2000, there are zones and optional
sections, and parsing is strict.
"""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cache, lru_cache
from string import ascii_letters
from zoneinfo import ZoneInfo, available_timezones

from eventproc.query.catalog.types import BIGINT, STRING
from eventproc.query.common.java.dates import (
    ZONE,
    Field,
    fraction_millis,
    from_iso,
    from_millis,
    is_iso_pattern,
    minutes_east,
    steps_of,
    to_millis,
)
from eventproc.query.common.java.text import check_size
from eventproc.query.sql.functions.binding import Binder, function, redacted

_OFFSET = re.compile(ZONE, re.IGNORECASE | re.ASCII)
_UNQUOTED_YEAR = re.compile(r"('[^']*')|u")
_QUOTED = re.compile(r"'[^']*'")
_BRACKET_OR_TEXT = re.compile(r"[\[\]]|(?:'[^']*'|[^\[\]])+")
_MAX_SECTION_DEPTH = 10
_zone_names = cache(available_timezones)

#: Each field or literal with what reads it. A list within the list is an optional section.
_Steps = list["tuple[Field | str, re.Pattern[str]] | _Steps"]


@lru_cache(maxsize=128)
def zone_named(name: str) -> tzinfo:
    # CET names a region that has summer time, as well as an offset.
    if name != "CET" and (offset := _OFFSET.fullmatch(name)):
        return timezone(timedelta(minutes=minutes_east(offset)), name)
    # ZoneInfo would open whatever file the name leads to.
    if name == "localtime" or name not in _zone_names():
        raise ValueError("the time zone is not known. Use one such as UTC, Europe/London or +05:30")
    return ZoneInfo(name)


@lru_cache(maxsize=128)
def _steps(pattern: str) -> _Steps:
    check_size(pattern, 1000)
    if set("{}#") & set(_QUOTED.sub("", pattern)):
        raise ValueError("the date pattern has a reserved sign. Put text in quotes")
    sections: list[_Steps] = [[]]
    for part in _BRACKET_OR_TEXT.findall(_UNQUOTED_YEAR.sub(lambda found: found[1] or "y", pattern)):
        if part == "[":
            sections[-1].append(section := _Steps())
            sections.append(section)
        elif part == "]":
            sections.pop()
        else:
            sections[-1] += steps_of(part)
        if not 0 < len(sections) <= _MAX_SECTION_DEPTH:
            raise ValueError("the date pattern has a ] with no [, or is nested too deep. Put text in quotes")
    return sections[0]


@lru_cache(maxsize=128)
def letters_of(pattern: str) -> frozenset[str]:
    """Check a pattern, and return the letters of its fields."""
    _steps(pattern)
    return frozenset(filter(ascii_letters.__contains__, _QUOTED.sub("", pattern).replace("u", "y")))


def _write(field: Field, moment: datetime) -> str:
    if field.letter == "S":
        return f"{moment.microsecond:06}".ljust(field.width, "0")[: field.width]
    if field.letter == "z":
        return moment.tzname() or ""
    if field.letter not in "XZ":
        return field.write(moment)
    offset = moment.strftime("%z")
    hours, minutes = offset[:3], offset[3:5]
    if field.letter == "Z" and field.width < 4:
        return hours + minutes
    if field == ("Z", 4):
        return f"GMT{hours}:{minutes}" if moment.utcoffset() else "GMT"
    if not moment.utcoffset():
        return "Z"
    return hours if field.width == 1 and minutes == "00" else hours + ":" * (field.width in (3, 5)) + minutes


def formatted(millis: int, pattern: str, zone: str = "UTC") -> str:
    steps, place = _steps(pattern), zone_named(zone)
    try:
        moment = from_millis(millis).astimezone(place)
    except (ValueError, OverflowError):
        raise ValueError("the date is outside the years 1 to 9999") from None
    return _written(steps, moment)


def _written(steps: _Steps, moment: datetime) -> str:
    return "".join(
        _written(step, moment)
        if isinstance(step, list)
        else step[0]
        if isinstance(step[0], str)
        else _write(step[0], moment)
        for step in steps
    )


def _read(field: Field, found: re.Match[str]) -> int:
    if field.letter == "S":
        return fraction_millis(found[1])
    if field == ("y", 2) and len(found[1]) == 2:
        return 2000 + int(found[1])
    return field.value(found)


def _match(steps: _Steps, text: str, position: int) -> tuple[dict[str, int], int] | None:
    """Return the fields that the steps read from `position` on, and where they end."""
    read: dict[str, int] = {}
    for step in steps:
        if isinstance(step, list):
            fields, position = _match(step, text, position) or ({}, position)
            read |= fields
        elif found := step[1].match(text, position):
            position = found.end()
            if isinstance(step[0], Field):
                read[step[0].slot] = _read(step[0], found)
        else:
            return None
    return read, position


def parsed(text: str, pattern: str | None = None, zone: str = "UTC", *, local: bool = False) -> int:
    """With `local`, a zone in the text is ignored."""
    place = zone_named(zone)
    matched = None if pattern is None else _match(_steps(pattern), text, 0)
    if matched and matched[1] == len(text):
        return _assembled(matched[0] | {"Z": 0} if local else matched[0], place)
    if not local and (pattern is None or is_iso_pattern(pattern)) and (moment := from_iso(text, place)):
        return to_millis(moment)
    if matched:
        raise ValueError("the text goes on after the end of the date pattern")
    raise ValueError(
        "the text is not ISO 8601" if pattern is None else "the text does not fit the date pattern"
    )


def _assembled(read: dict[str, int], place: tzinfo) -> int:
    get = read.get
    hour = get("H", get("h", 0) + 12 * (get("a") == 2))
    try:
        day = datetime(get("y", 1970), get("M", 1), get("d", 1), tzinfo=UTC)
        if "D" in read and "d" not in read:
            day = day.replace(month=1) + timedelta(days=read["D"] - 1)
            if day.year != get("y", 1970):
                raise ValueError
        place = timezone(timedelta(minutes=read["Z"])) if "Z" in read else place
        moment = day.replace(hour=hour, minute=get("m", 0), second=get("s", 0), tzinfo=place)
        return to_millis(moment) + get("S", 0)
    except (ValueError, OverflowError):
        raise ValueError("the text names a date or a time that does not exist") from None


FUNCTIONS: dict[str, Binder] = {
    "TIMESTAMPTOSTRING": function(
        redacted(formatted), "integer, STRING, [STRING]", STRING, checks={1: _steps, 2: zone_named}
    ),
    "STRINGTOTIMESTAMP": function(
        redacted(parsed), "STRING, [STRING], [STRING]", BIGINT, checks={1: _steps, 2: zone_named}
    ),
}
