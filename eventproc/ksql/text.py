"""Just enough SQL lexing for a client: it finds strings, quoted names and comments."""

import re

from eventproc.model.errors import ConfigurationError

#: Quoted text or a comment. An unclosed one runs to the end, and a doubled quote matches as two in a row.
_PIECE = re.compile(r"""'[^']*'?|`[^`]*`?|"[^"]*"?|(?P<comment>--[^\r\n]*|/\*.*?\*/)|/\*.*""", re.DOTALL)
_EMIT = re.compile(r"\bEMIT\s+(CHANGES|FINAL)\b|^\s*PRINT\b", re.IGNORECASE)
_QUOTED_NAME = re.compile(r"`(?:[^`]|``)+`")


def without_comments(sql: str) -> str:
    return _PIECE.sub(lambda piece: " " if piece["comment"] else piece[0], sql)


def masked(sql: str) -> str:
    """Return text of the same length, with spaces for comments and question marks for quoted text."""
    return _PIECE.sub(lambda piece: (" " if piece["comment"] else "?") * len(piece[0]), sql)


def split(sql: str) -> tuple[list[str], str]:
    """Return the complete statements, and the unfinished one after them, without leading comments."""
    mask = masked(sql)
    found = [sql[each.start() : each.end()] for each in re.finditer(r"[^;\s][^;]*;?", mask)]
    unfinished = found and not mask.rstrip().endswith(";")
    return (found[:-1], found[-1]) if unfinished else (found, "")


def is_push_query(sql: str) -> bool:
    return _EMIT.search(masked(sql)) is not None


def terminated(sql: str) -> str:
    if not masked(checked("sql", sql)).rstrip().endswith(";"):
        # The semicolon goes on a new line if the last line may end in a comment.
        return sql + ("\n;" if "--" in sql else ";")
    return sql


def quoted(text: str) -> str:
    return "`" + text.replace("`", "``") + "`"


def source_name(name: str) -> str:
    """Quote a name so that it is never read as SQL. Unless it is in backticks, it is upper-cased."""
    return name if _QUOTED_NAME.fullmatch(checked("name", name)) else quoted(name.upper())


def checked(what: str, text: str) -> str:
    if not isinstance(text, str) or not text.strip():
        raise ConfigurationError(f"{what} must be a string that is not blank")
    return text
