"""Reads statements from a person at a prompt, or from a script, and runs them."""

import itertools
import re
import sys
from collections.abc import Iterable, Iterator

from eventproc.cli.commands.sql.display import show_error
from eventproc.cli.commands.sql.history import History
from eventproc.cli.commands.sql.session import Session, is_query
from eventproc.cli.output import note
from eventproc.ksql.text import masked, split
from eventproc.model.errors import EventProcError

_PROMPT, _CONTINUATION = "sql> ", "...> "
_HELP = """\
A statement ends with a semicolon, and may take many lines.
  SHOW STREAMS;  SHOW TABLES;  SHOW QUERIES;  SHOW TOPICS;  DESCRIBE name;
  SELECT * FROM name EMIT CHANGES;     shows rows as they come
  SET 'auto.offset.reset' = 'latest';  holds until UNSET 'auto.offset.reset';
  DEFINE name = 'value';               fills in ${name} until UNDEFINE name;
Ctrl-C ends a query, or drops what is typed. Ctrl-D or exit leaves."""


def run_shell(session: Session) -> int:
    history = History()
    note("Type help for help, and exit to leave.")
    while True:
        try:
            for statement in _read_statements(history):
                if _is_exit(statement):
                    return 0
                if not _run(session, statement):
                    break
        except EOFError:
            note("")
            return 0
        except KeyboardInterrupt as interrupt:
            if type(interrupt) is not KeyboardInterrupt:  # SIGTERM
                raise
            note("")


def _read_statements(history: History) -> list[str]:
    """Reads lines until no statement is left unfinished."""
    text = _line(_PROMPT)
    if _is_exit(text):
        return [text]
    if text.strip().rstrip(";").lower() == "help":
        note(*_HELP.splitlines())
        return []
    try:
        while split(text)[1]:
            text += "\n" + _line(_CONTINUATION)
    finally:
        history.add(text.strip())
    return split(text)[0]


def _line(prompt: str) -> str:
    try:
        if sys.stdout.isatty():
            return input(prompt)
        # input() would put the prompt among the redirected results.
        print(prompt, end="", file=sys.stderr, flush=True)
        return input()
    except UnicodeDecodeError:
        note(f"Error: that line is not {sys.stdin.encoding} text: check the terminal's encoding")
        raise KeyboardInterrupt from None


def _run(session: Session, statement: str) -> bool:
    """Whether it succeeded, so that those typed along with it may follow."""
    try:
        session.run(statement, interactive=True)
        return True
    except EventProcError as error:
        show_error(error, "Error: ")
    except KeyboardInterrupt as interrupt:
        if type(interrupt) is not KeyboardInterrupt:
            raise
        note(
            "", "Query ended." if is_query(statement) else "Interrupted. The statement may still be applied."
        )
    return False


def run_script(session: Session, lines: Iterable[str]) -> int:
    """Stops at the first statement that fails."""
    for line, statement in _statements(lines):
        if _is_exit(statement):
            break
        try:
            session.run(statement)
        except EventProcError as error:
            prefix = f"eventproc: in the statement at line {line}: " if line > 1 else "eventproc: "
            show_error(error, prefix, line - 1)
            return 1
    return 0


def _statements(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Each with the line on which it starts. The last one needs no semicolon."""
    text, number = "", 1
    for line in itertools.chain(lines, [None]):
        text += line or ""
        if line is None or ";" in line:
            (whole, rest), mask, done = split(text), masked(text), 0
            for statement in [*whole, *filter(None, [rest])] if line is None else whole:
                start = len(mask) - len(mask[done:].lstrip("; \t\r\n"))
                yield number + text.count("\n", 0, start), statement
                done = start + len(statement)
            # What is unfinished reaches to the end, and what lies before it is done with.
            number, text = number + text.count("\n", 0, len(text) - len(rest)), rest


def _is_exit(text: str) -> bool:
    return re.fullmatch(r"\s*(exit|quit)\s*;?\s*", masked(text), re.IGNORECASE) is not None
