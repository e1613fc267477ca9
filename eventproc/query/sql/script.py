"""Splits a request's text into statements, and substitutes variables."""

import re
from collections.abc import Iterator, Mapping

from eventproc.query.common.errors import TextError
from eventproc.query.common.limits import MAX_QUERY

#: An unclosed quote or comment runs to the end, for the parser to reject. So no text is scanned twice.
_PIECE = re.compile(
    r"""(?P<quoted>'[^']*'?|`[^`]*`?|"[^"]*"?)|(?P<comment>--[^\n]*|/\*.*?\*/|[\s\ufeff]+)"""
    r"""|/\*.*|\$\{\w+\}|\w+|.""",
    re.DOTALL,
)
_VARIABLE = re.compile(r"\$\{(\w+)\}")
#: Outside quotes a value is one name, number or string, so that it cannot change the statement around it.
_ONE_TOKEN = re.compile(r"[A-Za-z_][A-Za-z0-9_@]*|-?[0-9]+(\.[0-9]+)?|`[^`]+`|'(?:[^']|'')*'")


def statements_in(script: str) -> Iterator[str]:
    """Yield each statement with its semicolon, which the last may lack."""
    return (text for _, text in _statements_at(script))


def _statements_at(script: str) -> Iterator[tuple[int, str]]:
    start = None
    for piece in _PIECE.finditer(script):
        if piece[0] == ";":
            if start is not None:
                yield start, script[start : piece.end()]
            start = None
        elif start is None and not piece["comment"]:
            start = piece.start()
    if start is not None:
        yield start, script[start:].rstrip()


def with_origins(script: str) -> Iterator[tuple[str, tuple[int, int]]]:
    """Yield each statement, with the line and column at which it starts."""
    line, line_start, seen = 1, 0, 0
    for start, text in _statements_at(script):
        line += script.count("\n", seen, start)
        line_start, seen = script.rfind("\n", seen, start) + 1 or line_start, start
        yield text, (line, start - line_start + 1)


def substituted(text: str, variables: Mapping[str, str]) -> str:
    """`variables` has upper-case names."""
    size = len(text)

    def in_piece(piece: re.Match[str]) -> str:
        def value_of(found: re.Match[str]) -> str:
            nonlocal size
            at = piece.start() + found.start()
            if (value := variables.get(found[1].upper())) is None:
                if piece["quoted"]:
                    return found[0]
                raise TextError(at, f"the variable {found[1]} has no value; DEFINE it, or send it along")
            if (size := size + len(value)) > 2 * MAX_QUERY:
                raise TextError(at, f"a statement can have at most {MAX_QUERY:,} characters; shorten it")
            if piece["quoted"]:
                return value.replace(piece[0][0], piece[0][0] * 2)
            if not _ONE_TOKEN.fullmatch(value):
                raise TextError(
                    at, f"the value of {found[1]} is not one name or number; for text, write '{found[0]}'"
                )
            return f" {value}" if value[0] == "-" else value  # or with a minus before it, it starts a comment

        return piece[0] if piece["comment"] else _VARIABLE.sub(value_of, piece[0])

    return _PIECE.sub(in_piece, text) if "${" in text else text
