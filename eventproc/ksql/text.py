"""The little that a client must know of SQL: where strings, quoted names and comments lie."""

import re

from eventproc.model.errors import ConfigurationError

#: Each runs to the end of the text if it is not closed. A doubled quote reads as two pieces in a row.
_PIECE = re.compile(
    r"""'[^']*'?|`[^`]*`?|"[^"]*"?|(?P<comment>--[^\r\n]*|/\*.*?\*/)|/\*.*""",
    re.DOTALL,
)
_EMIT = re.compile(r"\bEMIT\s+(CHANGES|FINAL)\b", re.IGNORECASE)
_QUOTED_NAME = re.compile(r"`(?:[^`]|``)+`")


def without_comments(sql: str) -> str:
    return _PIECE.sub(lambda piece: " " if piece["comment"] else piece[0], sql)


def masked(sql: str) -> str:
    """As long as `sql`, with blanks for its comments and question marks for all that is quoted."""
    return _PIECE.sub(lambda piece: (" " if piece["comment"] else "?") * len(piece[0]), sql)


def split(sql: str) -> tuple[list[str], str]:
    """The whole statements, and the unfinished one after them, each without the comments before it."""
    mask = masked(sql)
    found = [sql[each.start() : each.end()] for each in re.finditer(r"[^;\s][^;]*;?", mask)]
    unfinished = found and not mask.rstrip().endswith(";")
    return (found[:-1], found[-1]) if unfinished else (found, "")


def is_push_query(sql: str) -> bool:
    return _EMIT.search(masked(sql)) is not None


def terminated(sql: str) -> str:
    if not masked(checked("sql", sql)).rstrip().endswith(";"):
        # On a line of its own if the last one may end in a comment.
        return sql + ("\n;" if "--" in sql else ";")
    return sql


def quoted(text: str) -> str:
    return "`" + text.replace("`", "``") + "`"


def source_name(name: str) -> str:
    """Upper case unless it is in backticks, as the server reads an insert's target; and never syntax."""
    return name if _QUOTED_NAME.fullmatch(checked("name", name)) else quoted(name.upper())


def checked(what: str, text: str) -> str:
    if not isinstance(text, str) or not text.strip():
        raise ConfigurationError(f"{what} must be a string that is not blank")
    return text
