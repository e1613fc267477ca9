"""The errors that only queries raise."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from eventproc.model.errors import ConfigurationError

_SHOWN = 60


class QueryError(ConfigurationError):
    """The text of a query is wrong. The message quotes the place, and often suggests a fix.

    Attributes:
        line: The line of the mistake, counted from 1.
        column: Its column, counted from 1.
    """

    line: int
    column: int


class QueryLimitError(ConfigurationError):
    """A query has reached a limit, such as `max_state`, and has stopped rather than give a wrong answer."""


class TextError(Exception):
    """A mistake at index `at` of a query's text. `located` turns it into a QueryError."""

    def __init__(self, at: int, message: str) -> None:
        super().__init__(message)
        self.at = at


def suggestion(name: str, known: Iterable[str], otherwise: str, cutoff: float = 0.7) -> str:
    by_case = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name[:100].lower(), by_case, n=1, cutoff=cutoff)
    return f"did you mean {by_case[close[0]]}?" if close else otherwise


@contextmanager
def located(text: str, origin: tuple[int, int] = (1, 1)) -> Iterator[None]:
    """`origin` is the line and column at which the text starts, in the script that it is from."""
    if not isinstance(text, str):
        raise ConfigurationError(f"a query is a string, and not a {type(text).__name__}")
    try:
        yield
    except TextError as cause:
        before, after = text[: cause.at].rpartition("\n")[2], text[cause.at :].partition("\n")[0]
        breaks = text.count("\n", 0, cause.at)
        line, column = origin[0] + breaks, len(before) + (1 if breaks else origin[1])
        before = before[-_SHOWN:]
        shown = "".join(char if char.isprintable() else " " for char in before + after[:_SHOWN]).rstrip()
        error = QueryError(f"line {line}, column {column}: {cause}\n  {shown}\n  {' ' * len(before)}^")
        error.line, error.column = line, column
        raise error from None
