"""Reads a row's time from its TIMESTAMP column."""

import re
from collections.abc import Callable
from typing import Any

from eventproc.query.catalog.types import STRING, TypeMismatchError
from eventproc.query.common.java.dates import from_iso
from eventproc.query.sql.functions.binding import Argument
from eventproc.query.sql.functions.registry import SCALARS
from eventproc.streams.records import as_timestamp

#: Fewer digits are more likely seconds, or a date such as 20310405.
_MILLIS = re.compile("[0-9]{12,13}")


def time_reader(pattern: str | None) -> Callable[[Any], int]:
    """Return a converter for a TIMESTAMP column's value. It raises TypeMismatchError."""
    arguments = [Argument(STRING), Argument(STRING, pattern)]
    parse = None if pattern is None else SCALARS["STRINGTOTIMESTAMP"](arguments).call
    form = "text in the TIMESTAMP_FORMAT" if parse else "epoch milliseconds or ISO 8601 text"

    def read(value: Any) -> int:
        try:
            if type(value) is str and parse:
                value = parse(value, pattern)
            elif type(value) is str:
                value = int(value) if _MILLIS.fullmatch(value) else from_iso(value)
            return as_timestamp(value)
        except (TypeError, ValueError, ArithmeticError):
            raise TypeMismatchError(f"the row's time is needed, as {form}, between 1970 and 9999") from None

    return read
