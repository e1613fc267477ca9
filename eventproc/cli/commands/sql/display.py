"""Prints rows as they arrive. All of it goes through `output`, which escapes control characters."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal

from eventproc.cli import output
from eventproc.ksql.blocking import BlockingQueryResult
from eventproc.ksql.wire import name_non_finite, to_json

#: A longer value is shown whole, but does not widen its column for the rows after it.
_MAX_WIDTH = 48


def show_rows(result: BlockingQueryResult) -> int:
    """The heading waits for the first rows, which set the widths. Later rows can only add to them."""
    names = [output.safe(name) for name in result.column_names]
    widths, count = [_width(name) for name in names], 0
    for rows in result.batches():
        cells = [[output.safe(cell(value)) for value in row.values] for row in rows]
        widths = [
            max(width, min(_MAX_WIDTH, max(map(_width, column))))
            for width, column in zip(widths, zip(*cells, strict=True), strict=True)
        ]
        output.show(*(_line(row, widths) for row in (cells if count else [names, *cells])))
        count += len(rows)
    if not count:
        output.show(_line(names, widths))
    return count


def show_objects(result: BlockingQueryResult) -> int:
    count = 0
    for rows in result.batches():
        output.show(*(json_line(row.as_object()) for row in rows))
        count += len(rows)
    return count


def json_line(value: object) -> str:
    """Unlike `output.show_json`, this keeps decimals exact."""
    return output.ascii_json(to_json(value))


def cell(value: object) -> str:
    if isinstance(value, Decimal):
        return format(value, "f")
    value = name_non_finite(value)
    return value if isinstance(value, str) else to_json(value).decode()


def show_error(error: BaseException, prefix: str, lines_before: int = 0) -> None:
    """The server sees one statement, and so does not count the script's `lines_before` it."""
    place = r"(?<=^line )\d+(?=, column)"
    text = re.sub(place, lambda line: str(int(line[0]) + lines_before), output.with_flag(error))
    output.note(*f"{prefix}{text}".split("\n"))


def _line(cells: Sequence[str], widths: Sequence[int]) -> str:
    padded = (text + " " * (width - _width(text)) for text, width in zip(cells, widths, strict=True))
    return "  ".join(padded).rstrip()


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    spacing = (char for char in text if not unicodedata.combining(char))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in spacing)
