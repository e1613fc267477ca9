"""A SELECT with table functions: where they may stand, and the step that makes several rows of one."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from eventproc.query.common.budget import ELEMENT, ROW_BUDGET, meter, pause, size_of
from eventproc.query.common.errors import QueryLimitError, TextError
from eventproc.query.common.expressions import Compiler
from eventproc.query.common.terms import Term
from eventproc.query.sql.functions.aggregates import AGGREGATES
from eventproc.query.sql.functions.table_functions import TABLE_FUNCTIONS
from eventproc.query.sql.steps import Causes, Evaluator, skipper
from eventproc.query.sql.syntax import Select
from eventproc.streams.engine.step import Step
from eventproc.streams.records import Forward

#: The units of the budget for making a row, apart from its values.
_ROW = 5 * ELEMENT
_TWO_QUERIES = "CREATE a STREAM of its rows, and query that"


def check_table_functions(select: Select, of_table: bool) -> None:
    terms = [*(term for term, _ in select.columns), *filter(None, [select.having])]
    written = [each for term in terms for each in term.walk()]
    if not (first := next(filter(_is_table_function, written), None)):
        return
    if of_table:
        raise TextError(first.at, f"{first.value} is for a stream, since a table has one row for each key")
    if select.group_by or any(each.op == "call" and each.value in AGGREGATES for each in written):
        raise TextError(first.at, f"{first.value} cannot be used with an aggregate; {_TWO_QUERIES}")
    for outer in written:
        place = (
            outer.value if _is_table_function(outer) else {"case": "CASE", "lambda": "a lambda"}.get(outer.op)
        )
        for inner in (each for arg in outer.args for each in arg.walk()) if place else ():
            if _is_table_function(inner):
                raise TextError(inner.at, f"{inner.value} cannot stand in {place}; {_TWO_QUERIES}")


def _is_table_function(term: Term) -> bool:
    return term.op == "call" and term.value in TABLE_FUNCTIONS


def explodes(term: Term) -> bool:
    return any(each.op == "explode" for each in term.walk())


def _varies(term: Term) -> bool:
    """Whether it can differ between the rows of one record, as UUID() does."""
    return explodes(term) or any(each.op == "apply" and not each.value.foldable for each in term.walk())


class Explosion:
    """A projection with table functions. Their arrays are zipped, and the shorter ones padded with nulls."""

    def __init__(self, compiler: Compiler, columns: Sequence[tuple[str, Term]]) -> None:
        arrays = {each: name for name, term in columns for each in term.walk() if each.op == "explode"}
        fixed = {term: name for name, term in columns if not _varies(term)}
        self._width = len(fixed)
        named = [(name, term) for term, name in fixed.items()]
        self._once = Evaluator(compiler, named + [(name, term.args[0]) for term, name in arrays.items()])
        # What is worked out once, and then an element of each array, are appended to the input row.
        added = [*fixed, *arrays]
        known = {term: f"row[{index}]" for index, term in enumerate(added, -len(added))}
        self._each = Evaluator(replace(compiler, known=known), columns)

    def step(self, causes: Causes, step: Step, forward: Forward) -> Forward:
        skip, width = skipper(step, causes), self._width
        once, each = self._once.bound_to(skip), self._each.bound_to(skip)

        def explode(key: Any, row: Any, timestamp: int) -> None:
            if row is None:
                return
            values, spent = once(row), 0
            row = [*row, *values]
            start = len(row) - len(values) + width
            for row[start:] in zip_longest(*(array or () for array in values[width:])):
                result = each(row)
                if (spent := spent + meter.spent + _ROW + size_of(result)) > ROW_BUDGET:
                    raise QueryLimitError(
                        f"the rows that table functions make of one record need over {ROW_BUDGET:,} units of "
                        "work and memory; select fewer or smaller columns beside them"
                    )
                pause(spent)
                forward(key, result, timestamp)

        return explode
