"""The names and the order of the result columns that a SELECT leaves to the server, as ksqlDB has them."""

import itertools
import re

from eventproc.query.catalog.relations import BOUNDS, PSEUDO
from eventproc.query.common.terms import Term
from eventproc.query.sql.names import SqlScope, TypedTerm
from eventproc.query.sql.syntax import Name, Select

_Columns = list[tuple[Name, TypedTerm]]


class ColumnNamer:
    """With `former`, it names a STRUCT's field as stored queries before version 3 did."""

    def __init__(self, scope: SqlScope, select: Select, former: bool) -> None:
        self._former = former
        self._taken = {name for each in scope.inputs for name in each.indexes}
        self._taken |= {alias.text for _, alias in select.columns if alias}

    def name(self, term: Term, before: _Columns) -> Name:
        """Name an expression that has no alias, and is not a column."""
        given = {name.text for name, _ in before}
        taken, stem, first = self._taken | given, "KSQL_COL", 0
        if term.op == "field":
            if term.value not in (given if self._former else taken):
                return Name(term.value, term.at)
            if not self._former:
                stem, first = re.sub("_[0-9]+$", "", term.value), 1
        return Name(next(it for n in itertools.count(first) if (it := f"{stem}_{n}") not in taken), term.at)


def repartitioned_star(scope: SqlScope, select: Select, star: Term, columns: _Columns) -> _Columns:
    """Under PARTITION BY, an input's former key follows its values. So do a joined input's pseudocolumns."""
    named = [it.value[:2] for it, alias in select.columns if it.op == "name" and not alias]
    selected = {value: name for name, value in columns}
    result = [(name, value) for name, value in columns if value in scope.made.values()]
    for source in [scope.input_named(star.value, star.at)] if star.value else scope.inputs:
        relation, is_joined = source.relation, len(scope.inputs) > 1
        for each in (
            *relation.values,
            *relation.headers,
            *PSEUDO * is_joined,
            *relation.keys,
            *BOUNDS * bool(relation.window),
        ):
            if each in PSEUDO and (source.alias, each.name) in named:
                continue
            value = source.column(each.name, star.at)
            result.append((selected.get(value) or Name(f"{source.alias}_{each.name}", star.at), value))
    return result


def with_keys(columns: _Columns, keys: list[tuple[Term, TypedTerm]], namer: ColumnNamer) -> _Columns:
    """Add the expressions of PARTITION BY that are not selected."""
    for written, value in keys:
        if all(value != each for _, each in columns):
            columns = [*columns, (namer.name(written, columns), value)]
    return columns
