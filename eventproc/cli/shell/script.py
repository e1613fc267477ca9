"""Runs statements that nobody is typing, up to the first that fails."""

from collections.abc import Iterable, Iterator

from eventproc.cli.shell.display import show_error
from eventproc.cli.shell.session import Session, is_farewell
from eventproc.ksql.text import split
from eventproc.model.errors import EventProcError


def run_script(session: Session, lines: Iterable[str]) -> int:
    for count, statement in enumerate(_statements(lines), 1):
        if is_farewell(statement):
            break
        try:
            session.run(statement)
        except EventProcError as error:
            show_error(error, f"eventproc: statement {count}: " if count > 1 else "eventproc: ")
            return 1
    return 0


def _statements(lines: Iterable[str]) -> Iterator[str]:
    """The last one needs no semicolon."""
    rest = ""
    for line in lines:
        rest += line
        if ";" in line:
            whole, rest = split(rest)
            yield from whole
    whole, rest = split(rest)
    yield from filter(None, [*whole, rest])
