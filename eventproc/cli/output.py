"""All that the command prints: data on stdout, the rest on stderr, and no control character in either."""

import errno
import json
import logging
import os
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import TextIO

from eventproc.model.errors import EventProcError
from eventproc.model.logger import LOGGER_NAME
from eventproc.model.timing import clock

_NOT_ASCII = re.compile(r"[^ -~]")
_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_CLEAR_LINE = "\r\x1b[K"
#: The command line's names for what `EventProcError.setting` can name.
_FLAGS = {
    "create_topic": "`eventproc topics create`",
    "max_state": "--max-state",
    "max_state_bytes": "--max-state-bytes",
    "trust_store": "--ca",
}


class ReaderGoneError(Exception):
    """Whoever read stdout has closed it, as `head` does."""


def safe(text: str) -> str:
    """Escape control characters, including line breaks, so that a terminal does not act on them."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def show(*lines: str, clear: bool = False) -> None:
    """Print on stdout. With `clear`, a terminal's screen is cleared first."""
    start = "" if not clear else _CLEAR_SCREEN if sys.stdout.isatty() else "\n"
    try:
        _write(sys.stdout, start + _joined(lines))
    except BrokenPipeError:
        raise ReaderGoneError from None
    except OSError as error:
        raise EventProcError(f"cannot write the output: {error.strerror}") from error


def show_json(*values: object) -> None:
    """One a line, in ASCII, so that JSON's own escapes hide every control character."""
    show(*map(json.dumps, values))


def ascii_json(data: bytes) -> str:
    """Encoded JSON with all but printable ASCII escaped, so that it holds no control character."""
    return _NOT_ASCII.sub(lambda found: json.dumps(found[0])[1:-1], data.decode())


def note(*lines: str) -> None:
    """Print on stderr."""
    with suppress(OSError):
        _write(sys.stderr, _joined(lines))


def ask(question: str) -> str:
    """Print on stderr, and read a line of stdin."""
    _write(sys.stderr, safe(question))
    return sys.stdin.readline()


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [header, *(["-" if cell is None else safe(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def one_line(error: BaseException, message: str | None = None) -> str:
    """An error with its notes."""
    text = "; ".join([message or with_flag(error), *getattr(error, "__notes__", ())])
    return text.replace(":\n- ", ": ").replace("\n- ", "; ")


def with_flag(error: BaseException) -> str:
    """An error's message, and the flag for the setting that it names."""
    flag = _FLAGS.get(error.setting or "") if isinstance(error, EventProcError) else None
    return f"{error} (on the command line: {flag})" if flag else str(error)


class ProgressLine:
    """One line that changes on a terminal, and a line now and then in a file."""

    def __init__(self) -> None:
        self._in_place = sys.stderr.isatty()
        self._pause = 0.2 if self._in_place else 5.0
        self._due = clock() + self._pause

    def update(self, text: str) -> None:
        if clock() >= self._due:
            self._due = clock() + self._pause
            with suppress(OSError):
                _write(sys.stderr, _CLEAR_LINE + safe(text) if self._in_place else _joined([text]))

    def __enter__(self) -> "ProgressLine":
        return self

    def __exit__(self, *_: object) -> None:
        if self._in_place:
            with suppress(OSError):
                _write(sys.stderr, _CLEAR_LINE)


def log_to_stderr(level: int) -> None:
    """Log to stderr, unless the user's code configures logging, before or after this call."""
    logging.lastResort = LogHandler()
    logger = logging.getLogger(LOGGER_NAME)
    if not (logger.hasHandlers() or logger.level):
        logger.setLevel(level)


class LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            time = datetime.fromtimestamp(record.created, UTC)
            text = f"{time:%Y-%m-%dT%H:%M:%S.%fZ} [{record.levelname.lower():9}] {self.format(record)}"
            note(*text.split("\n"))
        except Exception:
            self.handleError(record)


def _joined(lines: Iterable[str]) -> str:
    return "".join(f"{safe(line)}\n" for line in lines)


def _write(stream: TextIO | None, text: str) -> None:
    if stream is None:  # closed before the start
        raise OSError(errno.EBADF, "it is closed")
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError:
        # Python would try what is left in the buffer again at exit, and complain.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        raise
