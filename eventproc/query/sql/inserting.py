"""Turns inserted rows into records."""

from collections.abc import Callable, Mapping
from typing import Any

from eventproc.model.events import EventData, make_event
from eventproc.query.catalog.relations import PSEUDO, Relation
from eventproc.query.catalog.types import TypeMismatchError
from eventproc.query.common.budget import ROW_BUDGET, meter
from eventproc.query.common.errors import TextError, suggestion
from eventproc.query.common.expressions import Code
from eventproc.query.common.terms import Term
from eventproc.query.sql.coercion import check_all_used, matched
from eventproc.query.sql.formats import ColumnTypeError, codec_of, column_coercer, time_reader, value_writer
from eventproc.query.sql.keys import escaper
from eventproc.query.sql.names import SqlScope
from eventproc.query.sql.resolver import SqlResolver
from eventproc.query.sql.syntax import InsertValues
from eventproc.query.sql.temporal import text_writer

_FROM_HEADERS = "it is read from the headers, which an insert cannot set; leave it out"


class Inserter:
    def __init__(self, relation: Relation) -> None:
        if relation.kind == "TABLE" and relation.query:
            raise TypeMismatchError(f"{relation} is the result of a query; insert into what that reads")
        if relation.read_only:
            raise TypeMismatchError(f"{relation} was created as a SOURCE, so it is read-only")
        if relation.window:
            raise TypeMismatchError(f"{relation} is windowed, and an inserted row would have no window")
        self.relation = relation
        columns = *relation.keys, *relation.values, PSEUDO[0]
        self._names = [each.name for each in columns]
        self._coercers = [column_coercer(each, strict=True) for each in columns]
        self._read_time = time_reader(relation.timestamp_format)
        self._width = len(relation.keys)
        self._write_key, self._write = codec_of(relation).writer(), value_writer(relation)
        self._escape = escaper(relation)
        self._shape: tuple[tuple[str, ...], list[str]] = (), self._names

    def from_object(self, row: Any) -> EventData:
        """Names are matched in upper case unless they are quoted. An unknown one is refused."""
        if type(row) is not dict:
            raise TypeMismatchError("a row is a JSON object, with a member for each column")
        if (shape := tuple(row)) != self._shape[0]:
            headers = [each.name for each in self.relation.headers]
            for name, spelled in zip(headers, matched(headers, row, quotes=True), strict=True):
                if spelled in row:
                    raise ColumnTypeError(name, _FROM_HEADERS)
            names = matched(self._names, row, quotes=True)
            check_all_used(self._names, names, row, "column")
            self._shape = shape, names
        for name, spelled in zip(self._names[: self._width], self._shape[1], strict=False):
            if spelled not in row:
                raise ColumnTypeError(name, "it is in the key, so each row needs it")
        return self._record(row, self._shape[1])

    def from_values(self, insert: InsertValues) -> list[EventData]:
        for name, at in insert.columns or ():
            if any(name == each.name for each in self.relation.headers):
                raise TextError(at, f"column {name}: {_FROM_HEADERS}")
            if name not in self._names:
                hint = suggestion(name, self._names, "DESCRIBE lists them")
                raise TextError(at, f"there is no column {name} in {self.relation}; {hint}")
        names = [each.text for each in insert.columns or ()] or [
            each.name for each in self.relation.columns if each.header is None
        ]
        records, spent = [], 0

        def value_of(term: Term) -> Any:
            nonlocal spent
            value = constant(term)
            if (spent := spent + meter.spent) > ROW_BUDGET:
                raise TextError(term.at, f"the values need over {ROW_BUDGET:,} units of work; insert fewer")
            return value

        for terms in insert.rows:
            if len(terms) != len(names):
                raise TextError(terms[0].at, f"a value is needed for each of {', '.join(names)}, and no more")
            try:
                records.append(self._record(dict(zip(names, map(value_of, terms), strict=True)), self._names))
            except ColumnTypeError as error:
                index = names.index(error.column) if error.column in names else 0
                raise TextError(terms[index].at, str(error)) from None
        return records

    def _record(self, row: Mapping[str, Any], spelled: list[str]) -> EventData:
        *values, time = (coerce(row.get(name)) for coerce, name in zip(self._coercers, spelled, strict=True))
        relation, keys = self.relation, values[: self._width]
        if relation.kind == "TABLE" and None in keys:
            raise ColumnTypeError(
                self._names[keys.index(None)], "it is in the primary key, so it cannot be null"
            )
        if relation.timestamp:  # or every query would skip the row
            time = _time(relation.timestamp, self._read_time, values[self._names.index(relation.timestamp)])
        elif time is not None:
            time = _time("ROWTIME", self._read_time, time)
        key = self._write_key(keys)
        return make_event(self._write(values[self._width :]), key and self._escape(key), None, time, (), None)


def _time(column: str, read: Callable[[Any], int], value: Any) -> int:
    try:
        return read(value)
    except TypeMismatchError as error:
        raise ColumnTypeError(column, error) from None


def constant(term: Term) -> Any:
    """Evaluate an expression that names no column. A time comes as text, whose unit cannot be mistaken."""
    resolved, kind = SqlResolver(SqlScope([])).value(term, "a constant")
    spell = text_writer(kind) or (lambda value: value)
    if resolved.op == "literal":
        return spell(resolved.value)
    compiler = Code().over()
    function = compiler.function(compiler.value(resolved))
    try:
        return spell(function())
    except Exception as error:
        raise TextError(term.at, f"this cannot be worked out: {error}") from None
