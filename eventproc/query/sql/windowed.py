"""Streams and tables whose keys have a window.

In a query such a key stays as it is in the topic: the bytes of its columns, and then those of its window.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from eventproc.query.catalog.relations import Window
from eventproc.query.catalog.types import TypeMismatchError
from eventproc.query.sql.temporal import UNITS

MAX_DAYS = 36_500
_SIZE = re.compile(rf"\s*([0-9]{{1,18}})\s+({'|'.join(UNITS)})S?\s*")

_Recode = Callable[[bytes], bytes | None]


def declared_window(given: Mapping[str, Any], has_key: bool) -> Window | None:
    """The window that WINDOW_TYPE and WINDOW_SIZE describe. Raises TypeMismatchError."""
    if given.keys().isdisjoint(["WINDOW_TYPE", "WINDOW_SIZE"]):
        return None
    kind, size = given.get("WINDOW_TYPE", "").upper(), given.get("WINDOW_SIZE")
    if kind not in ("TUMBLING", "HOPPING", "SESSION"):
        raise TypeMismatchError("WINDOW_TYPE is 'TUMBLING', 'HOPPING' or 'SESSION'")
    if not has_key:
        raise TypeMismatchError("a window is a part of the key, so WINDOW_TYPE needs a key column")
    if kind == "SESSION":
        if size is not None:
            raise TypeMismatchError("a session has no fixed size; leave out WINDOW_SIZE")
        return Window(kind, 0)
    found = _SIZE.fullmatch((size or "").upper())
    if not found or not 0 < (length := int(found[1]) * UNITS[found[2]]) <= MAX_DAYS * UNITS["DAY"]:
        raise TypeMismatchError(
            f"a {kind} window needs a WINDOW_SIZE such as '10 SECONDS', of at most {MAX_DAYS:,} days"
        )
    return Window(kind, length)


def key_window(window: Window | None) -> Window | None:
    """Only as much of a window as is needed to read its keys."""
    return window and Window(window.kind, 0 if window.kind == "SESSION" else window.size)


def described(window: Window | None) -> str:
    if not window:
        return "no windows"
    return "SESSION windows" if window.kind == "SESSION" else f"{window.kind} windows of {window.size:,} ms"


def bounds_width(window: Window | None) -> int:
    """How many of a key's last bytes hold its window. Only a session's key holds the end."""
    return 0 if not window else 16 if window.kind == "SESSION" else 8


def keeping_window(window: Window | None, recode: _Recode) -> _Recode:
    """Have `recode` rewrite only the columns of a key that may have a window."""
    if not (width := bounds_width(window)):
        return recode

    def recoded(key: bytes) -> bytes | None:
        if len(key) < width:
            raise TypeMismatchError("it is too short to hold a window")
        return None if (columns := recode(key[:-width])) is None else columns + key[-width:]

    return recoded


def rekeyer(window: Window | None, key_of: Callable[[Any], bytes | None]) -> Callable[[Any, Any], Any]:
    """Return a function of a key and a row that gives the row's new key, in the window of the old one."""
    if not (width := bounds_width(window)):
        return lambda _, row: key_of(row)
    return lambda old, row: None if old is None or (new := key_of(row)) is None else new + old[-width:]
