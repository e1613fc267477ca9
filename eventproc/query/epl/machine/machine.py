"""Machine: wires the parts for one plan together, and feeds them events and time."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from eventproc.model.keys import CANONICAL, KeyFormat
from eventproc.query.common.budget import begin_record, meter
from eventproc.query.common.expressions import Compiler, in_tuple
from eventproc.query.common.values import key_for
from eventproc.query.epl.machine import output
from eventproc.query.epl.machine.batch_aggregation import BatchAggregator
from eventproc.query.epl.machine.context import MAX_EMPTY_PERIODS, MAX_WORK, Context
from eventproc.query.epl.machine.field_reader import FieldReader
from eventproc.query.epl.machine.join import JoinProcessor
from eventproc.query.epl.machine.output import AggregateProcessor, SelectProcessor
from eventproc.query.epl.machine.source_stream import SourceStream
from eventproc.query.epl.machine.subqueries import SubqueryEvaluator
from eventproc.query.epl.plan import OnRow, QueryPlan, Row
from eventproc.query.epl.status import QueryCounters

#: Takes events, which all arrive at the machine's current time.
Sender = Callable[[Sequence[dict[str, Any]]], object]


class Machine:
    """Call `begin` or `load` first. After an exception, the machine must be discarded."""

    def __init__(
        self,
        plan: QueryPlan,
        counters: QueryCounters,
        max_state: int,
        check_output: Callable[[], None] = lambda: None,
        keys: KeyFormat = CANONICAL,
    ) -> None:
        #: The caller removes the rows from this.
        self.output = output.OutputQueue()
        self.context = context = Context(counters, max_state, lambda: self.size, check_output)
        context.code.names["key"] = key_for(keys)
        self._plan = plan
        # Subqueries come first, so that the outer query sees the same event's effect on them.
        evaluators = [SubqueryEvaluator(subquery, context) for subquery in plan.subqueries]
        self._streams = [
            SourceStream(subquery.source, context, evaluator.update)
            for subquery, evaluator in zip(plan.subqueries, evaluators, strict=True)
        ]
        aggregating = BatchAggregator if BatchAggregator.applies_to(plan) else AggregateProcessor
        kind = SelectProcessor if plan.sets is None else aggregating
        select = self._select = kind(plan, context, self.output)
        self._join = JoinProcessor(plan, context, select.update) if len(plan.sources) > 1 else None
        accumulate = select.accumulate if isinstance(select, BatchAggregator) else None
        for number, source in enumerate(plan.sources):
            emit = partial(self._join.update, number) if self._join else select.update
            self._streams.append(SourceStream(source, context, emit, accumulate))
        self._stateful: list[SourceStream | SubqueryEvaluator | JoinProcessor | SelectProcessor]
        self._stateful = [*self._streams, *evaluators, select, *filter(None, [self._join])]
        self._consumers: defaultdict[str, list[OnRow]] = defaultdict(list)
        for stream in self._streams:
            if scan := stream.source.scan:
                self._consumers[scan.target].append(stream.take)
            if matcher := stream.matcher:
                for target in plan.scans:
                    self._consumers[target].append(partial(matcher.offer, target))

    @property
    def size(self) -> int:
        return sum(part.size for part in self._stateful)

    def begin(self, now: int, origin: int) -> None:
        context = self.context
        context.now = context.began = context.horizon = now
        context.origin = origin
        for stream in self._streams:
            stream.begin()

    def advance(self, to: int) -> None:
        """Fire the timers that are due, and set the clock. It never goes back."""
        if self.context.next_due <= to:
            self.fire_until(to)
        if to > self.context.now:
            self.context.now = to

    def fire_until(self, to: int) -> None:
        """Fire the timers that are due by `to`, each at its own time. The clock stays at the last of them."""
        context = self.context
        context.horizon, context.repeats = to, MAX_EMPTY_PERIODS
        while context.next_due <= to:
            context.work, meter.spent, meter.earlier = MAX_WORK, 0, 0
            context.fire()
            if self._join:
                self._join.flush()
        context.horizon = context.now
        context.check_state()

    def feed(self, target: str, values: Row) -> None:
        """Process one event's field values. Call `context.check_state` periodically."""
        self.context.work, meter.spent, meter.earlier = MAX_WORK, 0, 0
        for take in self._consumers[target]:
            take(values)
        if self._join:
            self._join.flush()

    def finish(self) -> None:
        """No event will follow, so close the batches that are only waiting for time to pass."""
        batch_windows = [each.views.batch_window for each in self._streams if each.views.batch_window]
        ends = [batch.timer[0] for each in batch_windows for batch in each.open_batches() if batch.timer]
        self.fire_until(max(ends, default=0))
        for window in batch_windows:
            for batch in window.open_batches():
                window.flush(batch)
        if self._join:
            self._join.flush()

    def sender(self, reader: FieldReader) -> Sender:
        """Return the fastest way to send events. For common queries, all the work is inlined in one loop."""
        plan, context, select, source = self._plan, self.context, self._select, self._plan.sources[0]
        code, batches = context.code, self._streams[-1].views.batch_window

        def stateless(names: list[str], plain: frozenset[str]) -> list[str]:
            compiler = Compiler(code, {source.events[0]: names}, plain=plain)
            conditions = {"filter": source.filter, "WHERE": plan.where, "HAVING": plan.having}
            row = f"{code.bind(self.output.append)}((now, {output.columns_source(plan, compiler)}))"
            tests = [line for each in conditions.items() for line in context.filter_lines(compiler, *each)]
            lines = [*tests, *context.guarded("SELECT", [row])]
            return code.budgeted(lines, begin_record) + lines

        if plan.stateless and plan.limit is None:
            return reader.loop(code, stateless)
        by_time = batches and batches.view.name == "time_batch" and source.scan and not plan.subqueries
        if not (batches and by_time and isinstance(select, BatchAggregator)):
            feed = code.bind(partial(self.feed, reader.scan.target))
            return reader.loop(code, lambda names, _: [f"{feed}({in_tuple(names)})"])

        def accumulating(names: list[str], plain: frozenset[str]) -> list[str]:
            compiler = Compiler(code, {source.events[0]: names}, plain=plain)
            filtering = context.filter_lines(compiler, "filter", source.filter, "skipped += 1")
            lines = filtering + select.lines(compiler, in_bulk=True)
            return code.budgeted(lines, begin_record) + lines

        def send(events: Sequence[dict[str, Any]]) -> None:
            if count := len(events) - loop(events):
                select.counted(count)
                batches.added(batches.batch(None), count)

        loop = reader.loop(code, accumulating)
        return send

    def dump(self) -> list[Any]:
        context, states = self.context, [each.dump() for each in self._stateful]
        return [context.now, context.began, context.origin, context.serial, states]

    def load(self, state: list[Any]) -> None:
        context = self.context
        context.now, context.began, context.origin, context.serial, states = state
        for part, dumped in zip(self._stateful, states, strict=True):
            part.load(dumped)
