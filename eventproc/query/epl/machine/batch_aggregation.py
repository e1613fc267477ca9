"""Aggregates a batch without keeping its events."""

from collections import defaultdict
from collections.abc import Callable
from itertools import islice
from typing import Any

from eventproc.query.common.aggregates import ACCUMULATORS, one_shot
from eventproc.query.common.budget import ELEMENT, bytes_of
from eventproc.query.common.expressions import Compiler, in_tuple, indented
from eventproc.query.common.terms import Term, aggregates_in, literal
from eventproc.query.epl.machine.context import Context
from eventproc.query.epl.machine.output import AggregateProcessor, Fresh, OutputQueue, keys_source
from eventproc.query.epl.machine.rows import as_key
from eventproc.query.epl.plan import AggregateCall, QueryPlan, Row, Rows

#: Buffered values go into the accumulators once there are this many, or they may take this many bytes.
_MAX_PENDING, _MAX_RESERVED = 200_000, 256 << 20
#: The most that a value can add to an accumulator, even with DISTINCT, as a multiple of its own bytes.
_GROWTH = 7


class BatchAggregator(AggregateProcessor):
    """For queries that output one row per group and batch. It keeps no events, so a batch can be any size.

    An event only appends its values to its group's list. They are aggregated in bulk, which is much faster.
    Until then, the most that they can add to the state is reserved. If that passes the limit they are
    aggregated at once, so the event that stops a query does not depend on when they last were.
    """

    def __init__(self, plan: QueryPlan, context: Context, output: OutputQueue) -> None:
        super().__init__(plan, context, output, batched=True)
        # COUNT(*) needs no value: the list's length is enough.
        counts_all = AggregateCall(ACCUMULATORS["count"]), (literal(1),)
        args = [None if (each.value, each.args) == counts_all else each.args[0] for each in self.aggregates]
        self._values = list(dict.fromkeys(filter(None, args)))
        self._columns_of, self._results_of = self._readers(args)
        self._pending: defaultdict[Any, list[Any]] = defaultdict(list)
        #: How many values and keys are buffered, and the bytes that are reserved for them.
        self._count = self._keys = self._reserved = 0
        #: The values that were buffered since the last call of `counted`.
        self._unweighed: list[Any] = []
        self._growth = _GROWTH * len(self.aggregates) * len(plan.sets or ())
        #: For a new group. An accumulator may weigh something while it is empty.
        self._per_key = self.groups.overhead + ELEMENT * len(self.aggregates)
        context.memory.settle = self._flush_pending
        #: The groups of the previous batch, which are output once more even if they are now empty.
        self._previous_keys: list[Any] = []
        self._previous_weight = 0
        body = indented(self.lines(self.compiler))
        self._accumulate = context.code.define("rows", ["for row in rows:", *body])

    @staticmethod
    def applies_to(plan: QueryPlan) -> bool:
        source, *others = plan.sources
        alone = len(source.views) == 1 and source.batch and not source.batch.groupwin
        terms = [*plan.keys, *aggregates_in(plan.results), *filter(None, [plan.where])]
        plain = not (others or source.statistic or source.lags) and all(term.deterministic for term in terms)
        return bool(alone and plain and plan.per_group)

    @property
    def size(self) -> int:
        return max(self.groups.size, len(self._pending)) + len(self._previous_keys)

    def lines(self, compiler: Compiler, in_bulk: bool = False) -> list[str]:
        """Generate the loop body that buffers one event. Call `counted` after the loop.

        For speed, `in_bulk` leaves numbers to be weighed when they are aggregated.
        """
        context, pending = self.context, compiler.code.bind(self._pending)
        values, keys = list(map(compiler.value, self._values)), keys_source(self.plan, compiler)
        value = values[0] if len(values) == 1 else in_tuple(values)
        # A key is looked up last, so that an event which fails leaves no empty group.
        if len(keys) == 1 and value in compiler.plain:
            steps = [f"{pending}[{keys[0]}].append({value})"]
        elif len(keys) == 1:
            steps = [f"value = {value}", f"{pending}[{keys[0]}].append(value)"]
        else:
            steps = [f"value = {value}", f"for each in {in_tuple(keys)}: {pending}[each].append(value)"]
        weigh, numbers = compiler.code.bind(self._unweighed.append), compiler.code.bind((int, float))
        for n, term in enumerate(self._values):
            name = value if value in compiler.plain and len(keys) == 1 else "value"
            name += f"[{n}]" * (len(values) > 1)
            if not in_bulk:
                steps.append(f"{weigh}({name})")
            elif not _is_number(term):
                steps.append(f"if type({name}) not in {numbers}: {weigh}({name})")
        return context.filter_lines(compiler, "WHERE", self.plan.where) + context.guarded("aggregate", steps)

    def accumulate(self, row: Row) -> None:
        self._accumulate((row,))
        self.counted(1)

    def counted(self, events: int) -> None:
        self._count += events * len(self.plan.sets or ())
        size = self._growth * bytes_of(self._unweighed)
        self._unweighed.clear()
        if new := len(self._pending) - self._keys:
            self._keys += new
            size += new * self._per_key + bytes_of(list(islice(reversed(self._pending), new)))
        self._reserved += size
        self.context.memory.hold(size)
        if self._count >= _MAX_PENDING or self._reserved > _MAX_RESERVED:
            self._flush_pending()
            self.context.memory.check()

    def update(
        self, new: Rows, old: Rows, force: bool = False, silent: bool = False, fresh: Fresh = None
    ) -> None:
        """Output the groups of the batch that has just ended. Its rows were accumulated as they came."""
        groups, pending = self.groups, self._pending

        def results_of(key: Any) -> Any:
            if key in pending and key not in groups.groups:
                return self._results_of(pending[key])
            if key in pending:
                groups.extend(key, self._columns_of(pending[key]))
            return groups.results(key)

        current = dict.fromkeys([*groups.groups, *pending])
        self.emit_groups(current | dict.fromkeys(self._previous_keys), force, results_of)
        self._keep_keys(list(current))
        self._clear_pending()
        groups.clear()

    def dump(self) -> list[Any]:
        self._flush_pending()
        return [self.groups.dump(), self._previous_keys]

    def load(self, state: list[Any]) -> None:
        self.groups.load(state[0])
        self._keep_keys(list(map(as_key, state[1])))

    def _flush_pending(self) -> None:
        for key, rows in self._pending.items():
            self.groups.extend(key, self._columns_of(rows))
        self._clear_pending()

    def _clear_pending(self) -> None:
        self._pending.clear()
        self.context.memory.held -= self._reserved
        self._count = self._keys = self._reserved = 0

    def _keep_keys(self, keys: list[Any]) -> None:
        self.context.memory.held += (weight := bytes_of(keys)) - self._previous_weight
        self._previous_keys, self._previous_weight = keys, weight

    def _readers(self, args: list[Term | None]) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """Compile two functions of a group's list: to each aggregate's values, and straight to its result."""
        code, names = self.context.code, [f"values{n}" for n in range(len(self._values))]
        unzip = f"{in_tuple(names)} = {code.bind(zip)}(*rows)"
        lines = [f"{names[0]} = rows"] if len(names) == 1 else [unzip] if names else []
        for name in names:
            lines.append(f"if not {code.bind(all)}({name}): {name} = [v for v in {name} if v is not None]")
        columns = [names[self._values.index(arg)] if arg else "rows" for arg in args]
        functions = [code.bind(one_shot(make)) for make in self.groups.makers]
        results = [f"{function}({each})" for function, each in zip(functions, columns, strict=True)]
        columns_of = code.define("rows", [*lines, f"return {in_tuple(columns)}"])
        return columns_of, code.define("rows", [*lines, f"return {in_tuple(results)}"])


def _is_number(term: Term) -> bool:
    slot = term.value.slot if term.op == "column" else None
    return (slot.required_kind if slot else term.kind) == "number"
