"""Parses one SQL statement into `syntax`. Each method of the builder is a rule of grammar.lark."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from lark import Token, v_args

from eventproc.query.catalog.relations import ColumnDef, Window
from eventproc.query.catalog.types import DataType
from eventproc.query.common.errors import TextError
from eventproc.query.common.limits import MAX_QUERY
from eventproc.query.common.parsing import DialectParser, pos
from eventproc.query.common.terms import Term
from eventproc.query.sql import syntax
from eventproc.query.sql.expression_parser import (
    TYPE_NAMES,
    ExpressionBuilder,
    distinct_names,
    name_of,
    whole,
)
from eventproc.query.sql.hints import check_name, explain_failure
from eventproc.query.sql.syntax import From, Name, Select, Statement, Within
from eventproc.query.sql.temporal import UNITS
from eventproc.query.sql.windowed import MAX_DAYS

#: The settings that each kind of window needs.
_WINDOWS = {"TUMBLING": ["SIZE"], "HOPPING": ["SIZE", "ADVANCE BY"], "SESSION": [""]}
_OPTIONAL = "GRACE PERIOD", "RETENTION"
_PARSER = DialectParser("eventproc.query.sql", ("start", "expr", "type"), check_name, explain_failure)


def parse(text: str) -> Statement:
    return cast(Statement, _PARSER.parse(text, "start", _StatementBuilder())[0])


def with_types_written_out(text: str, custom: Mapping[str, DataType]) -> str:
    """Replace each name from CREATE TYPE, so that a stored statement outlives a DROP TYPE."""
    if not custom:
        return text
    _PARSER.parse(text, "start", finder := _TypeFinder(custom))
    pieces, end, length = [], 0, 0
    for token in sorted(finder.uses, key=pos):
        pieces += [text[end : pos(token)], written := str(custom[name_of(token).text])]
        pieces.append(" " * (token[0] in '`"'))
        end, length = pos(token) + len(token), length + len(written)
        if len(text) + length > MAX_QUERY:
            raise TextError(pos(token), f"with its types written out, this has over {MAX_QUERY:,} characters")
    return "".join(pieces) + text[end:]


def parse_expression(text: str) -> Term:
    return cast(Term, _PARSER.parse(text, "expr", ExpressionBuilder())[0])


def parse_type(text: str) -> DataType:
    return cast(DataType, _PARSER.parse(text, "type", ExpressionBuilder())[0])


@v_args(inline=True)
class _StatementBuilder(ExpressionBuilder):
    def create(self, or_replace: Any, read_only: Any, kind: Any, if_absent: Any, *rest: Any) -> Any:
        name, listed, given, select = rest
        select = select and replace(select, creates=True)
        if or_replace and (if_absent or read_only):
            raise TextError(
                pos(name), f"write OR REPLACE or {'SOURCE' if read_only else 'IF NOT EXISTS'}, not both"
            )
        if read_only and select:
            raise TextError(pos(name), "a SOURCE is never written to; leave out SOURCE, or AS SELECT")
        for column, key in listed or ():
            if key and key != (wanted := "KEY" if kind == "STREAM" else "PRIMARY KEY"):
                raise TextError(column[0].at, f"write {wanted} for the key of a {kind.lower()}")
        distinct_names([column[0] for column, _ in listed or ()])
        columns = listed and [
            ColumnDef(each.text, of_type, bool(key), header) for (each, of_type, header), key in listed
        ]
        return syntax.Create(
            kind,
            bool(if_absent),
            name_of(name),
            columns,
            given or [],
            select,
            bool(or_replace),
            bool(read_only),
        )

    def alter(self, kind: Any, name: Token, *added: tuple[Name, DataType]) -> Any:
        distinct_names([column for column, _ in added])
        return syntax.Alter(kind, name_of(name), [ColumnDef(each.text, of_type) for each, of_type in added])

    def added(self, name: Token, of_type: DataType) -> Any:
        return name_of(name), of_type

    def insert_select(self, name: Token, select: Select) -> Any:
        return syntax.InsertSelect(name_of(name), select)

    def insert_values(self, name: Token, columns: list[Name] | None, *rows: list[Term]) -> Any:
        return syntax.InsertValues(name_of(name), columns, list(rows))

    def drop(self, kind: Any, if_present: Any, name: Token, delete_topic: Any) -> Any:
        return syntax.Drop(kind, bool(if_present), name_of(name), bool(delete_topic))

    def create_type(self, if_absent: Any, token: Token, kind: DataType) -> Any:
        if (name := name_of(token)).text in TYPE_NAMES:
            raise TextError(name.at, f"{name.text} is a built-in type; choose another name")
        return syntax.DefineType(name, kind, bool(if_absent))

    def drop_type(self, if_present: Any, name: Token) -> Any:
        return syntax.DefineType(name_of(name), None, bool(if_present))

    def terminate(self, token: Token) -> Any:
        return syntax.Terminate(Name(token.strip("`"), pos(token)), token.upper() == "ALL")

    def pause(self, switch: str, token: Token) -> Any:
        return syntax.Pause(Name(token.strip("`"), pos(token)), token.upper() == "ALL", switch == "PAUSE")

    def print_topic(self, token: Token, from_beginning: Any, interval: int | None, limit: int | None) -> Any:
        return syntax.Print(Name(token.strip("'`\""), pos(token)), bool(from_beginning), interval or 1, limit)

    def interval(self, count: Token) -> int:
        if not whole(count):
            raise TextError(pos(count), "the interval is 1 or more")
        return whole(count)

    def show(self, *words: Token) -> Any:
        return syntax.Show(Name(" ".join(words).upper(), pos(words[0])))

    def describe(self, name: Token, extended: Token | None) -> Any:
        return syntax.Describe(name_of(name), bool(extended))

    def describe_function(self, name: Token) -> Any:
        return syntax.DescribeFunction(name_of(name))

    def explain(self, query: Token | Select) -> Any:
        return syntax.Explain(name_of(query) if isinstance(query, Token) else query)

    def set_property(self, name: Token, value: Token | None = None) -> Any:
        return syntax.Assign(False, self.string(name).value, value and self.string(value).value)

    def set_variable(self, name: Token, value: Token | None = None) -> Any:
        return syntax.Assign(True, name_of(name).text.upper(), value and self.string(value).value)

    def kind(self, *words: Token) -> str:
        return " ".join(words).upper()

    key = switch = kind

    def names(self, *tokens: Token) -> list[Name]:
        distinct_names(names := [name_of(each) for each in tokens])
        return names

    def values(self, only: Any) -> Any:
        return only

    start = where = having = group = partition = values
    columns = joins = spans = definitions = ExpressionBuilder.expressions

    def definition(self, name: Token, of_type: DataType, key: str | None) -> Any:
        return (name_of(name), of_type, None), key

    def header_definition(self, name: Token, of_type: DataType, header: Term | None = None) -> Any:
        if header and not header.value:
            raise TextError(header.at, "give the header's key, or write HEADERS for all of them")
        return (name_of(name), of_type, header.value if header else ""), None

    def properties(self, *pairs: tuple[Name, Term]) -> Any:
        distinct_names([name for name, _ in pairs])
        return list(pairs)

    def property(self, name: Token, value: Term) -> Any:
        return name_of(name), value

    def select(
        self, columns: Any, first: From, joins: list[From], window: Any, where: Any, *rest: Any
    ) -> Any:
        group, partition, having, emit, limit = rest
        return Select(
            columns, [first, *joins], window, where, group or [], partition or [], having, emit, limit
        )

    def column(self, term: Term, alias: Name | None) -> Any:
        return term, alias

    def all_columns(self, alias: Token | None, star: Token) -> Any:
        return Term("all", value=alias and name_of(alias).text, at=pos(alias or star)), None

    def all_fields(self, struct: Term, star: Token) -> Any:
        return Term("all fields", (struct,), at=pos(star)), None

    def alias(self, name: Token) -> Name:
        return name_of(name)

    def source(self, name: Token, alias: Name | None) -> From:
        return From(name_of(name), alias)

    def side(self, first: Token, *_: Token) -> str:
        return first.lower()

    def joined(self, side: Any, source: From, within: Within | None, on: Term) -> From:
        return replace(source, join=side or "inner", within=within, on=on)

    def within(self, spans: list[int], grace: int | None) -> Within:
        return Within(spans[0], spans[-1], grace)

    def window(self, _: Token | None, token: Token, *settings: tuple[str, int]) -> Window:
        """A window may be given a name, which nothing uses."""
        (kind, at), given = name_of(token), dict(settings)
        needed = _WINDOWS.get(kind, [])
        if not needed or len(given) < len(settings) or given.keys() - _OPTIONAL != set(needed):
            raise TextError(
                at,
                "write TUMBLING (SIZE 1 MINUTE), HOPPING (SIZE 1 HOUR, ADVANCE BY 1 MINUTE) or SESSION (5 "
                "MINUTES). Each can also have a RETENTION and a GRACE PERIOD",
            )
        return Window(kind, given[needed[0]], *map(given.get, ("ADVANCE BY", *_OPTIONAL)))  # type: ignore[arg-type]

    def setting(self, *parts: Any) -> tuple[str, int]:
        return " ".join(parts[:-1]).upper(), parts[-1]

    def duration(self, count: Token, token: Token) -> int:
        unit, at = name_of(token)
        if unit.removesuffix("S") not in UNITS:
            raise TextError(at, f"the units of time are {', '.join(f'{each}S' for each in UNITS)}")
        if (length := whole(count) * UNITS[unit.removesuffix("S")]) > MAX_DAYS * UNITS["DAY"]:
            raise TextError(at, f"a length of time is at most {MAX_DAYS:,} days")
        return length

    def emit(self, token: Token, what: Token) -> Name:
        return Name(what.upper(), pos(token))

    def limit(self, count: Token) -> int:
        return whole(count)


@v_args(inline=True)
class _TypeFinder(_StatementBuilder):
    def __init__(self, custom: Mapping[str, DataType]) -> None:
        super().__init__()
        self._custom, self.uses = custom, list[Token]()

    def plain_type(self, token: Token, precision: Token | None, scale: Token | None) -> DataType:
        if precision or not (kind := self._custom.get(name_of(token).text)):
            return super().plain_type(token, precision, scale)
        self.uses.append(token)
        return kind
