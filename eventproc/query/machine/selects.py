"""The three ways from the rows that come and go to a query's output."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from eventproc.query.expressions import Writer, in_tuple, indented, start_of
from eventproc.query.machine.context import Context
from eventproc.query.machine.groups import Groups, as_key
from eventproc.query.machine.output import Projection, Waiting, keys_source
from eventproc.query.machine.window import leaves_in_order
from eventproc.query.plan import QueryPlan, Row, aggregates_in

#: A batch's values are folded into its aggregates once there are this many.
_MOST_PENDING = 200_000


class Select:
    """With no aggregation: a row of output for each that comes."""

    def __init__(self, plan: QueryPlan, context: Context, output: Waiting) -> None:
        self.plan, self.context = plan, context
        parts = [part for source in plan.sources for part in source.parts]
        self.writer = context.code.over(row=parts)
        self.id_of = itemgetter(*(start_of(source.head, parts) for source in plan.sources))
        self.projection = Projection(plan, self.writer, context, output)
        self._where = self.writer.predicate([plan.where])

    @property
    def size(self) -> int:
        return 0

    def update(
        self, new: Sequence[Row], old: Sequence[Row], force: bool = False, silent: bool = False
    ) -> None:
        if rows := self.chosen(old if self.plan.leaving else () if silent else new):
            self.projection.emit([(row, None) for row in rows], None)

    def joined(
        self, new: Sequence[Row], old: Sequence[Row], force: bool, silent: bool, came: set[int]
    ) -> None:
        """`came` has the numbers of the new events. A row without one is new as a partner has left."""
        self.update([row for row in new if self.is_fresh(row, came)], old, force, silent)

    def is_fresh(self, row: Row, came: set[int]) -> bool:
        return not came.isdisjoint(self.id_of(row))

    def chosen(self, rows: Sequence[Row]) -> Sequence[Row]:
        if (where := self._where) is None:
            return rows
        chosen = []
        for row in rows:
            try:
                if where(row):
                    chosen.append(row)
            except Exception as error:
                self.context.tally.fail("WHERE", error)
        return chosen

    def dump(self) -> list[Any]:
        return []

    def load(self, state: list[Any]) -> None:
        pass


class Aggregating(Select):
    def __init__(self, plan: QueryPlan, context: Context, output: Waiting, folded: bool = False) -> None:
        super().__init__(plan, context, output)
        first, joins = plan.sources[0], len(plan.sources) > 1
        self.aggregates = aggregates_in(plan.results)
        self.groups = Groups(
            self.aggregates,
            leaves=not folded and (joins or first.removes),
            in_order=not joins and leaves_in_order(first),
            report=partial(context.tally.fail, "aggregate"),
        )
        writer, self._per_group = self.writer, plan.per_group
        values = in_tuple(writer.value(each.args[0]) for each in self.aggregates)
        self._share_of = writer.function(f"{in_tuple(keys_source(plan, writer))}, {values}")

    @property
    def size(self) -> int:
        return self.groups.size

    def update(
        self, new: Sequence[Row], old: Sequence[Row], force: bool = False, silent: bool = False
    ) -> None:
        self._update(new, old, force, silent, None)

    def joined(
        self, new: Sequence[Row], old: Sequence[Row], force: bool, silent: bool, came: set[int]
    ) -> None:
        self._update(new, old, force, silent, partial(self.is_fresh, came=came))

    def emit_groups(self, keys: dict[Any, None], force: bool) -> None:
        if force and not self.plan.keys:
            keys[0,] = None
        ordered = sorted(keys, key=itemgetter(0)) if len(self.plan.sets or ()) > 1 else keys
        if ordered:
            self.projection.emit([(None, key) for key in ordered], self.groups.results)

    def dump(self) -> list[Any]:
        return self.groups.dump()

    def load(self, state: list[Any]) -> None:
        self.groups.load(state)

    def _update(
        self,
        new: Sequence[Row],
        old: Sequence[Row],
        force: bool,
        silent: bool,
        shows: Callable[[Row], bool] | None,
    ) -> None:
        groups, id_of, added = self.groups, self.id_of, []
        touched: dict[Any, None] = {}
        for row in self.chosen(new):
            try:
                share = self._share_of(row)
            except Exception as error:
                self.context.tally.fail("aggregate", error)
                continue
            groups.add(id_of(row), share)
            for key in share[0]:
                touched[key] = None
            added.append((row, share[0][0]))
        for row in old:
            for key in groups.remove(id_of(row)):
                touched[key] = None
        if silent:
            return
        if self._per_group:
            self.emit_groups(touched, force)
        elif added:
            self.projection.emit([each for each in added if not shows or shows(each[0])], groups.results)


class Folding(Aggregating):
    """For one row a group from each batch. It keeps no events, so a batch can be of any size.

    An event only adds its values to a list. They go into the aggregates together, which is much quicker.
    """

    def __init__(self, plan: QueryPlan, context: Context, output: Waiting) -> None:
        super().__init__(plan, context, output, folded=True)
        self._values = list(
            dict.fromkeys(each.args[0] for each in self.aggregates if each.args[0].op != "literal")
        )
        self._pending: defaultdict[Any, list[Any]] = defaultdict(list)
        self._count = 0
        #: The keys of the former batch, which are reported once more.
        self._former: list[Any] = []
        self._fold = context.code.define("rows", ["for row in rows:", *indented(self.lines(self.writer))])

    @staticmethod
    def suits(plan: QueryPlan) -> bool:
        source, *others = plan.sources
        alone = len(source.views) == 1 and source.batch and not source.batch.lane
        terms = [*plan.keys, *aggregates_in(plan.results), *filter(None, [plan.where])]
        plain = not (others or source.statistic or source.earlier) and all(term.steady for term in terms)
        return bool(alone and plain and plan.per_group)

    @property
    def size(self) -> int:
        return max(self.groups.size, len(self._pending)) + len(self._former)

    def lines(self, writer: Writer) -> list[str]:
        """The body of a loop, which takes in one event. `counted` has to follow."""
        context, pending = self.context, writer.code.bind(self._pending)
        values, keys = list(map(writer.value, self._values)), keys_source(self.plan, writer)
        value = values[0] if len(values) == 1 else in_tuple(values)
        # A key is looked up last, so that an event which fails leaves no empty group.
        if len(keys) == 1 and value in writer.plain:
            steps = [f"{pending}[{keys[0]}].append({value})"]
        elif len(keys) == 1:
            steps = [f"value = {value}", f"{pending}[{keys[0]}].append(value)"]
        else:
            steps = [f"value = {value}", f"for each in {in_tuple(keys)}: {pending}[each].append(value)"]
        return [*context.unless(writer, "WHERE", self.plan.where), *context.trying("aggregate", steps)]

    def fold(self, row: Row) -> None:
        self._fold((row,))
        self.counted(1)

    def counted(self, events: int) -> None:
        self._count += events * len(self.plan.sets or ())
        if self._count >= _MOST_PENDING:
            self._settle()

    def update(
        self, new: Sequence[Row], old: Sequence[Row], force: bool = False, silent: bool = False
    ) -> None:
        """The batch has ended."""
        self._settle()
        keys, self._former = dict.fromkeys([*self.groups.groups, *self._former]), list(self.groups.groups)
        self.emit_groups(keys, force)
        self.groups.clear()

    def dump(self) -> list[Any]:
        self._settle()
        return [self.groups.dump(), self._former]

    def load(self, state: list[Any]) -> None:
        self.groups.load(state[0])
        self._former = list(map(as_key, state[1]))

    def _settle(self) -> None:
        args = [each.args[0] for each in self.aggregates]
        places = [None if arg.op == "literal" else self._values.index(arg) for arg in args]
        for key, rows in self._pending.items():
            columns = [rows] if len(self._values) == 1 else map(list, zip(*rows, strict=True))
            known = [
                each if all(each) else [value for value in each if value is not None] for each in columns
            ]
            self.groups.extend(
                key,
                [
                    known[place] if place is not None else [arg.value] * len(rows) * (arg.value is not None)
                    for arg, place in zip(args, places, strict=True)
                ],
            )
        self._pending.clear()
        self._count = 0
