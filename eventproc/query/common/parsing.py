"""The parser that both dialects use. Each brings its grammar, its tree builder and its error hints."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from typing import Any, NamedTuple

from lark import Lark, Token, Transformer, UnexpectedInput, UnexpectedToken
from lark.exceptions import VisitError
from lark.lexer import PatternRE

from eventproc.query.common.budget import pause
from eventproc.query.common.errors import TextError
from eventproc.query.common.limits import MAX_QUERY, MAX_QUERY_DEPTH
from eventproc.query.common.terms import Term, too_deep

#: The memory of a token, and of its part of the tree.
_TOKEN_UNITS = 1000


class SyntaxFailure(NamedTuple):
    """Where the grammar rejected a text. A dialect's `hints` turn this into a message."""

    text: str
    at: int
    #: Whether the text ended too early.
    ended: bool
    before: list[Token]
    #: The names of the terminals that could have stood here.
    accepts: Collection[str]

    def expected(self, options: list[str]) -> str:
        if {"NUMBER", "STRING"} <= set(self.accepts):
            return "an expression"
        *others, last = options
        return f"{', '.join(others)} or {last}" if others else last


@dataclass(frozen=True)
class DialectParser:
    """Parses with the grammar.lark in `package`. It does not recurse, so any text is rejected quickly."""

    package: str
    starts: tuple[str, ...]
    #: Takes each name with the tokens before it, and raises TextError for a reserved word.
    check_name: Callable[[Token, list[Token]], None]
    explain: Callable[[SyntaxFailure], TextError]
    #: Whether each rule of the tree knows its span in the text.
    positions: bool = False

    @cached_property
    def _lark(self) -> Lark:
        grammar = files(self.package).joinpath("grammar.lark").read_text("utf-8")
        options = {"propagate_positions": self.positions, "edit_terminals": _as_whole_word}
        return Lark(grammar, parser="lalr", start=list(self.starts), **options)

    def parse(self, text: str, start: str, builder: Transformer[Token, Any]) -> tuple[Any, list[Token]]:
        """Return what `builder` makes of the parse tree, and the tokens."""
        _check_text(text)
        parser: Any = self._lark.parse_interactive(text, start)
        tokens, depth = list[Token](), 0
        try:
            for token in parser.iter_parse():
                pause(len(tokens) * _TOKEN_UNITS)
                depth += (token in ("(", "[")) - (token in (")", "]"))
                if depth > MAX_QUERY_DEPTH:
                    raise too_deep(pos(token))
                if token.type == "NAME":
                    self.check_name(token, tokens)
                tokens.append(token)
            return builder.transform(parser.feed_eof(tokens[-1] if tokens else None)), tokens
        except UnexpectedInput as error:
            ended = isinstance(error, UnexpectedToken) and error.token.type == "$END"
            at = len(text.rstrip()) if ended else error.pos_in_stream or 0
            before = [each for each in tokens if pos(each) < at]
            raise self.explain(SyntaxFailure(text, at, ended, before, parser.accepts())) from None
        except VisitError as error:
            raise error.orig_exc from None


def pos(token: Token) -> int:
    return token.start_pos or 0


def negated_if(negation: Token | None, term: Term) -> Term:
    return Term("not", (term,), at=term.at) if negation else term


def _check_text(text: str) -> None:
    if len(text) > MAX_QUERY:
        raise TextError(MAX_QUERY, f"a query can have at most {MAX_QUERY:,} characters; shorten it")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise TextError(error.start, "this is not valid Unicode; write the query in UTF-8") from None


def _as_whole_word(terminal: Any) -> None:
    """Make a keyword match only a whole word, so that `fromage` is not read as FROM and a name."""
    if terminal.pattern.type == "str" and terminal.pattern.value.isalpha():
        terminal.pattern, terminal.priority = PatternRE(rf"{terminal.pattern.value}\b", ("i",)), 2
