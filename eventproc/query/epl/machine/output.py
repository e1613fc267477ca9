"""Turns inserted and retracted rows into output: WHERE, aggregation, HAVING, DISTINCT, ORDER BY and LIMIT."""

from collections import deque
from collections.abc import Callable, Container, Iterable
from functools import partial
from operator import itemgetter
from typing import Any

from eventproc.query.common import values
from eventproc.query.common.expressions import Compiler, in_tuple
from eventproc.query.common.terms import Term, aggregates_in
from eventproc.query.epl.machine.context import Context
from eventproc.query.epl.machine.groups import GroupTable
from eventproc.query.epl.machine.rows import id_getter, ordering, parts_of
from eventproc.query.epl.plan import QueryPlan, Row, Rows

#: Rows, each with its time.
Output = list[tuple[int, dict[str, Any]]]
OutputQueue = deque[tuple[int, dict[str, Any]]]
#: After a join, the ids of the rows that new events made. Any other row is new because a partner has left.
Fresh = Container[Any] | None


def columns_source(plan: QueryPlan, compiler: Compiler) -> str:
    bind = compiler.code.bind
    entries = (
        f"{bind(name)}: {source}" if name else f"**({source} or {{}})"
        for (name, _), source in zip(
            plan.columns, compiler.results([it for _, it in plan.columns]), strict=True
        )
    )
    return f"{{{', '.join(entries)}}}"


def keys_source(plan: QueryPlan, compiler: Compiler) -> list[str]:
    """Generate a key for each grouping set: its number and all the keys, or the bare value of a sole key."""
    if _bare(plan):
        return [compiler.key(plan.keys[0])]
    return [
        in_tuple(
            [str(number), *(compiler.key(key) if n in indexes else "None" for n, key in enumerate(plan.keys))]
        )
        for number, indexes in enumerate(plan.sets or ())
    ]


def _bare(plan: QueryPlan) -> bool:
    return len(plan.keys) == 1 and len(plan.sets or ()) == 1


class Projection:
    def __init__(self, plan: QueryPlan, compiler: Compiler, context: Context, output: OutputQueue) -> None:
        self._plan, self._context, self._output = plan, context, output
        known = {term: f"results[{n}]" for n, term in enumerate(aggregates_in(plan.results))}
        if plan.per_group:
            known |= {
                key: f"from_key(group{'' if _bare(plan) else [n + 1]})" for n, key in enumerate(plan.keys)
            }
        for term in (each for result in plan.results for each in result.walk() if each.op == "grouping"):
            ids = context.code.bind([_grouping_id(term, indexes) for indexes in plan.sets or [frozenset()]])
            known[term] = f"{ids}[{'group[0]' if len(plan.sets or ()) > 1 else 0}]"
        compiler = compiler.knowing("group, results", known)
        order = in_tuple(compiler.value(term) for term, _ in plan.order)
        having = f" if {compiler.test(plan.having)} else None" if plan.having else ""
        self._make = compiler.function(f"({columns_source(plan, compiler)}, {order}){having}")
        self._order_of = ordering([(n, descends) for n, (_, descends) in enumerate(plan.order)])

    def emit(self, rows: Iterable[tuple[Row | None, Any]], results_of: Any) -> None:
        """Output rows, each given with its group's key. `results_of` maps a key to its aggregates, if any."""
        plan, context, made = self._plan, self._context, []
        results: dict[Any, Any] = {}
        make, known = self._make, None
        for row, key in rows:
            try:
                if results_of and (known := results.get(key)) is None:
                    known = results[key] = results_of(key)
                if found := make(row, key, known):
                    made.append(found)
            except Exception as error:
                context.counters.fail("SELECT", error)
        if plan.distinct and len(made) > 1:
            firsts: dict[Any, Any] = {}
            for found in made:
                columns = frozenset(zip(found[0], map(values.key, found[0].values()), strict=True))
                firsts.setdefault(columns, found)
            made = list(firsts.values())
        if plan.order:
            made.sort(key=lambda found: self._order_of(found[1]))
        if plan.limit is not None:
            made = made[plan.offset :][: plan.limit]
        self._output += [(context.now, row) for row, _ in made]
        context.check_output()


def _grouping_id(term: Term, indexes: frozenset[int]) -> int:
    return int("".join("0" if index in indexes else "1" for index in term.value), 2)


class SelectProcessor:
    """For a query with no aggregation: one output row for each inserted row."""

    def __init__(self, plan: QueryPlan, context: Context, output: OutputQueue) -> None:
        self.plan, self.context = plan, context
        self.compiler, self.id_of = context.code.over(row=parts_of(plan.sources)), id_getter(plan.sources)
        self.projection = Projection(plan, self.compiler, context, output)
        self._where = self.compiler.predicate([plan.where])

    @property
    def size(self) -> int:
        return 0

    def update(
        self, new: Rows, old: Rows, force: bool = False, silent: bool = False, fresh: Fresh = None
    ) -> None:
        if fresh is not None:
            new = [row for row in new if self.id_of(row) in fresh]
        if rows := self.filtered(old if self.plan.rstream else () if silent else new):
            self.projection.emit([(row, None) for row in rows], None)

    def filtered(self, rows: Rows) -> Rows:
        if (where := self._where) is None:
            return rows
        filtered = []
        for row in rows:
            try:
                if where(row):
                    filtered.append(row)
            except Exception as error:
                self.context.counters.fail("WHERE", error)
        return filtered

    def dump(self) -> list[Any]:
        return []

    def load(self, state: list[Any]) -> None:
        pass


class AggregateProcessor(SelectProcessor):
    def __init__(self, plan: QueryPlan, context: Context, output: OutputQueue, batched: bool = False) -> None:
        super().__init__(plan, context, output)
        first, joins = plan.sources[0], len(plan.sources) > 1
        self.aggregates = aggregates_in(plan.results)
        self.groups = GroupTable(
            self.aggregates,
            retracts=not batched and (joins or first.removes),
            in_order=not joins and first.removes_in_order,
            report=partial(context.counters.fail, "aggregate"),
            memory=context.memory,
            keyed=bool(plan.keys),
        )
        compiler, self._per_group = self.compiler, plan.per_group
        values = in_tuple(compiler.value(each.args[0]) for each in self.aggregates)
        self._contribution_of = compiler.function(f"{in_tuple(keys_source(plan, compiler))}, {values}")

    @property
    def size(self) -> int:
        return self.groups.size

    def emit_groups(self, keys: dict[Any, None], force: bool, results_of: Callable[[Any], Any]) -> None:
        if force and not self.plan.keys:
            keys[0,] = None
        ordered = sorted(keys, key=itemgetter(0)) if len(self.plan.sets or ()) > 1 else keys
        if ordered:
            self.projection.emit([(None, key) for key in ordered], results_of)

    def dump(self) -> list[Any]:
        return self.groups.dump()

    def load(self, state: list[Any]) -> None:
        self.groups.load(state)

    def update(
        self, new: Rows, old: Rows, force: bool = False, silent: bool = False, fresh: Fresh = None
    ) -> None:
        groups, id_of, added = self.groups, self.id_of, []
        touched: dict[Any, None] = {}
        for row in self.filtered(new):
            try:
                contribution = self._contribution_of(row)
            except Exception as error:
                self.context.counters.fail("aggregate", error)
                continue
            groups.add(id_of(row), contribution)
            for key in contribution[0]:
                touched[key] = None
            added.append((row, contribution[0][0]))
        for row in old:
            for key in groups.remove(id_of(row)):
                touched[key] = None
        if silent:
            return
        if self._per_group:
            self.emit_groups(touched, force, groups.results)
        elif added:
            shown = added if fresh is None else [each for each in added if id_of(each[0]) in fresh]
            self.projection.emit(shown, groups.results)
