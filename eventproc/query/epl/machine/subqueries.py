"""Keeps a subquery's rows, and evaluates it for each row of the outer query."""

from collections import Counter
from collections.abc import Collection
from functools import partial
from itertools import islice
from typing import Any

from eventproc.query.common import values
from eventproc.query.common.budget import bytes_of
from eventproc.query.common.expressions import in_tuple
from eventproc.query.common.terms import aggregates_in, parts_in
from eventproc.query.epl.machine.context import Context
from eventproc.query.epl.machine.groups import GroupTable
from eventproc.query.epl.machine.memory import ENTRY, Memory
from eventproc.query.epl.machine.rows import as_key
from eventproc.query.epl.plan import Row, Rows, Subquery


class SubqueryEvaluator:
    """Rows are indexed by the correlation's equalities, so an evaluation scans only the rows of one key."""

    def __init__(self, subquery: Subquery, context: Context) -> None:
        lookup, value, code = subquery.lookup, subquery.value, context.code
        self._gives, self._context = subquery.gives, context
        self._aggregates = aggregates_in([value] if value else [])
        own = code.over(row=subquery.source.parts)
        both = code.over(row=subquery.source.parts, outer=[subquery.outer_part])
        self._passes, self._fits = own.predicate(lookup.alone), both.predicate(lookup.rest)
        self._key_of = own.lookup_key(lookup.ours)
        self._outer_key_of = code.over(outer=[subquery.outer_part]).lookup_key(lookup.theirs)
        self._arguments_of = both.function(in_tuple(both.value(each.args[0]) for each in self._aggregates))
        final = both.knowing("results", {each: f"results[{n}]" for n, each in enumerate(self._aggregates)})
        self._value_of = final.function(final.value(value) if value else "None")
        report = partial(context.counters.fail, "subquery")
        self._new_groups = partial(GroupTable, self._aggregates, report=report)
        retraction = subquery.source.removes, subquery.source.removes_in_order
        memory = self._memory = context.memory
        self._aggregated = self._new_groups(*retraction, memory=memory) if subquery.incremental else None
        #: For an IN whose values do not depend on the outer row: the number of rows for each (key, value).
        plain = value and value.deterministic and subquery.outer_part not in parts_in(value)
        counts = subquery.gives == "in" and plain and not (lookup.rest or self._aggregates)
        self._counts: Counter[tuple[Row, Any]] | None = Counter() if counts else None
        self._entries: dict[int, tuple[Row, Any]] = {}
        self._rows: dict[Row, dict[int, Row]] = {}
        code.subqueries[subquery] = code.bind(self.evaluate)

    @property
    def size(self) -> int:
        return self._aggregated.size if self._aggregated else len(self._entries)

    def update(self, new: Rows, old: Rows, force: bool = False, silent: bool = False) -> None:
        for row in new:
            try:
                if (not self._passes or self._passes(row)) and (key := self._key_of(row)) is not None:
                    if self._aggregated:
                        self._aggregated.add(row[0], ([key], self._arguments_of(row, None)))
                    else:
                        counted = (
                            None if self._counts is None else values.key(self._value_of(row, None, None))
                        )
                        self._insert(row, key, counted)
            except Exception as error:
                self._context.counters.fail("subquery", error)
        for row in old:
            if self._aggregated:
                self._aggregated.remove(row[0])
            elif entry := self._entries.pop(row[0], None):
                self._memory.held -= _weight(self._rows[entry[0]].pop(row[0]), *entry)
                if not self._rows[entry[0]]:
                    del self._rows[entry[0]]
                if self._counts is not None:
                    self._counts[entry] -= 1
                    if not self._counts[entry]:
                        del self._counts[entry]

    def evaluate(self, outer: Row) -> Any:
        """`outer` has the correlated values, followed for IN by the value to look for."""
        key = self._outer_key_of(outer)
        rows: Collection[Row] = self._rows.get(key, {}).values() if key is not None else ()
        if self._fits:
            self._context.charge(len(rows))
            fitting = (row for row in rows if self._fits(row, outer))
            rows = list(fitting if self._gives == "in" or self._aggregates else islice(fitting, 2))
        if self._gives == "exists":
            return bool(rows)
        if self._aggregates:
            found = [self._value_of(None, outer, self._results(key, rows, outer))]
        elif self._gives == "value":
            found = [self._value_of(next(iter(rows)), outer, None) if len(rows) == 1 else None]
        elif not rows:
            return False
        elif self._counts is not None and key is not None:
            found = [each for each in (outer[-1], None) if (key, values.key(each)) in self._counts]
        else:
            self._context.charge(len(rows))
            found = [self._value_of(row, outer, None) for row in rows]
        if self._gives == "value":
            return found[0]
        return None if outer[-1] is None else values.among(outer[-1], found)

    def dump(self) -> list[Any]:
        if self._aggregated:
            return self._aggregated.dump()
        return [[self._rows[key][number], key, counted] for number, (key, counted) in self._entries.items()]

    def load(self, state: list[Any]) -> None:
        if self._aggregated:
            self._aggregated.load(state)
        else:
            for row, key, counted in state:
                self._insert(tuple(row), as_key(key), counted)

    def _insert(self, row: Row, key: Row, counted: Any) -> None:
        self._entries[row[0]] = key, counted
        self._rows.setdefault(key, {})[row[0]] = row
        if self._counts is not None:
            self._counts[key, counted] += 1
        self._memory.hold(_weight(row, key, counted))

    def _results(self, key: Row | None, rows: Collection[Row], outer: Row) -> list[Any]:
        if self._aggregated:
            return self._aggregated.results(key)
        self._context.charge(len(rows))
        groups = self._new_groups(False, False, memory=Memory(self._memory.limit))
        for row in rows:
            groups.add(None, ([key], self._arguments_of(row, outer)))
        return groups.results(key)


def _weight(row: Row, key: Row, counted: Any) -> int:
    return 2 * ENTRY + bytes_of((*row, *key, counted))
