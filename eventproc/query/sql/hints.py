"""Turns SQL's syntax errors into messages that say what to write instead, or what is not supported."""

import re

from lark import Token

from eventproc.query.common.errors import TextError, suggestion
from eventproc.query.common.parsing import SyntaxFailure, pos

_MAX_NAME = 255
#: Accepted as names, these would only move the error somewhere less clear.
_RESERVED = {"FROM", "WHERE", "AS", "AND", "OR", "WHEN", "THEN", "ELSE", "HAVING"}
_NOT_NAMES = {
    "SELECT": "subqueries are not supported; make one a stream or a table with CREATE ... AS SELECT",
    "DISTINCT": "DISTINCT is not supported; use GROUP BY, or COUNT_DISTINCT",
}
#: Each pattern is matched against the statement's words, and must end at the word that failed.
_REFUSED = {
    r"^(CREATE (SOURCE CONNECTOR|SINK)|\w+ CONNECTOR)": ("a connector", "run it in Kafka Connect"),
    r"^ALTER \w+ \S+ (DROP|RENAME|ALTER|MODIFY)": ("this ALTER", "it can only ADD COLUMN"),
    r"^(UPDATE|DELETE)": ("UPDATE, or DELETE,", "INSERT the row's key again, with the new values"),
    r"^RUN": ("RUN SCRIPT", "use `eventproc sql -f FILE`"),
    r"^ASSERT": ("ASSERT", "use SHOW TOPICS"),
    r"^DESCRIBE EXTENDED \S+": ("EXTENDED before the name", "write DESCRIBE name EXTENDED"),
    r"^INSERT INTO \S+ WITH": ("INSERT INTO ... WITH", "leave out the WITH"),
    r"\bORDER( BY)?": ("ORDER BY", "sort in the client, or use TOPK"),
    r"\b(UNION|INTERSECT|EXCEPT)( \S+)?": ("UNION, and the like,", "INSERT INTO one stream from each SELECT"),
    r"\bOVER( \()?": ("OVER", "use WINDOW and GROUP BY"),
    r"\b(CROSS|NATURAL)( JOIN( \S+)*)?": ("CROSS JOIN, or NATURAL JOIN,", "use JOIN ... ON"),
    r"\bUSING( \()?": ("USING", "use JOIN ... ON"),
    r"\bOFFSET": ("OFFSET", "skip the rows in the client"),
    r"\bNOT": ("NOT here, as in NOT NULL,", "any column can be null"),
    r"\bINTERVAL \S+|\b(SECOND|MINUTE|HOUR|DAY)S?( \W)?": ("an INTERVAL", "write TIMESTAMPADD(DAYS, 1, t)"),
    r"-> \*": ("->* here", "it stands alone in SELECT, for a column for each field"),
}
_SIGNS = {
    "'": "this string has no closing '",
    "`": "this name is empty, or has no closing `",
    '"': 'this name is empty, or has no closing "; a string goes between single quotes',
    **dict.fromkeys("\u2018\u2019\u201c\u201d", "write strings between straight single quotes"),
}
_SPELLED = {"NAME": "a name", "NUMBER": "a number", "STRING": "a string", "QUERY_ID": "a query's id"} | {
    "TOPIC": "a topic",
    "COMMA": "','",
    "LPAR": "'('",
    "RPAR": "')'",
    "RSQB": "']'",
    "EQUAL": "'='",
    "MORETHAN": "'>'",
    "$END": "the end",
}
_CLAUSES = ["FROM", "WHERE", "GROUP", "PARTITION", "HAVING", "WINDOW", "EMIT", "LIMIT", "JOIN", "WITHIN"]
_OPERATORS = {"AND", "OR", "NOT", "IS", "IN", "LIKE", "BETWEEN"}
#: Terminals whose names look like keywords, and are not.
_SYMBOLS = {"PLUS", "MINUS", "STAR", "JOINS", "DIVIDES", "COMPARES", "DOT", "LSQB", "SEMICOLON", "LESSTHAN"}
_WORD = re.compile(r"\w+|->|\S")


def check_name(token: Token, before: list[Token]) -> None:
    at, word = pos(token), token.upper()
    if len(token) > _MAX_NAME:
        raise TextError(at, f"a name has at most {_MAX_NAME} characters")
    if before and before[-1] in (".", "->"):
        return
    if word in _NOT_NAMES:
        raise TextError(at, _NOT_NAMES[word])
    if word in _RESERVED:
        raise TextError(
            at,
            f"something is missing before {word}, or there is a comma too many. If this is a name, write it "
            f"as `{word}`",
        )


def explain_failure(failure: SyntaxFailure) -> TextError:
    text, at, ended, before, accepts = failure
    word = "" if ended else _WORD.findall(text, at, at + 40)[0]
    if word in _SIGNS and (word not in text[at + 1 :] or text[at + 1] == word != "'"):
        return TextError(at, _SIGNS[word])
    words = " ".join([*(each if each.type != "STRING" else "''" for each in before[-8:]), word]).upper()
    for pattern, (name, fix) in _REFUSED.items():
        if re.search(f"(?:{pattern})$", "... " * (len(before) > 8) + words):
            return TextError(at, f"{name} is not supported; {fix}")
    if text.startswith("=>", at):
        return TextError(at, "=> is for a lambda in TRANSFORM, FILTER or REDUCE; write >= to compare")
    if word == "=" and before and before[-1] == "=":
        return TextError(at - 1, "write = to compare")
    keywords = sorted(name for name in accepts if name.isalpha() and name not in {*_SPELLED, *_SYMBOLS})
    # A misspelt keyword is often taken for an alias, and the error comes one word later.
    suspects = [(at, word, keywords)]
    suspects += [(pos(each), each, _CLAUSES) for each in before[-1:] if each.type == "NAME"]
    for position, suspect, known in suspects:
        if suspect.upper() not in known and (hint := suggestion(suspect, known, "")):
            return TextError(position, f"{str(suspect)!r} is not understood here; {hint}")
    found = "the statement ends" if ended else "there is a string" if word == "'" else f"there is {word!r}"
    if "PLUS" in accepts:
        keywords = ["an operator", *(each for each in keywords if each not in _OPERATORS)]
    options = [*keywords, *(spelled for name, spelled in _SPELLED.items() if name in accepts)] or ["'<'"]
    return TextError(at, f"{found} where {failure.expected(options)} should follow")
