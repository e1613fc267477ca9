"""One source in FROM: turns its events into the rows that enter and leave its views."""

from collections import defaultdict, deque
from typing import Any

from eventproc.query.common.budget import bytes_of
from eventproc.query.common.expressions import in_tuple
from eventproc.query.epl.machine.context import Context
from eventproc.query.epl.machine.matcher import Matcher
from eventproc.query.epl.machine.rows import Emit, getter
from eventproc.query.epl.machine.statistics import Statistics
from eventproc.query.epl.machine.view_chain import ViewChain
from eventproc.query.epl.plan import OnRow, Row, Rows, SourcePlan

_SORTING = ("sort", "rank", "time_order")


class SourceStream:
    def __init__(
        self, source: SourcePlan, context: Context, emit: Emit, accumulate: OnRow | None = None
    ) -> None:
        self.source, self._context = source, context
        self._after: Statistics | _PrevPrior | None = None
        if source.statistic or source.lags:
            self._after = (Statistics if source.statistic else _PrevPrior)(source, context, emit)
            emit = self._after.update
        self.matcher = Matcher(source.pattern, source.events, context, self.take) if source.pattern else None
        self.views = ViewChain(source, context, emit, accumulate)
        if isinstance(self._after, _PrevPrior):
            self._after.views = self.views
        compiler = context.code.over(values=source.events)
        self._passes = compiler.predicate([source.filter])
        self._derive = source.derived and compiler.function(in_tuple(map(compiler.value, source.derived)))

    @property
    def size(self) -> int:
        stats = self._after.size if isinstance(self._after, Statistics) else 0
        return self.views.size + stats + (self.matcher.size if self.matcher else 0)

    def begin(self) -> None:
        if self.matcher:
            self.matcher.begin()
        if self.views.batch_window:
            self.views.batch_window.begin()

    def take(self, values: Row) -> None:
        """Process the values of an event, or of a pattern's match."""
        context, clause = self._context, "filter"
        try:
            if self._passes and not self._passes(values):
                return
            if self._derive:
                clause = "view"
                values += self._derive(values)
        except Exception as error:
            context.counters.fail(clause, error)
            return
        context.serial += 1
        self.views.push((context.serial, context.now, *values))

    def dump(self) -> list[Any]:
        return [piece and piece.dump() for piece in (self.matcher, self.views, self._after)]

    def load(self, state: list[Any]) -> None:
        for piece, dumped in zip((self.matcher, self.views, self._after), state, strict=True):
            if piece:
                piece.load(dumped)


class _PrevPrior:
    """Appends the values of PREV and PRIOR to each row that the views output."""

    views: ViewChain

    def __init__(self, source: SourcePlan, context: Context, emit: Emit) -> None:
        compiler = context.code.over(row=source.parts)
        self._wanted = [(each, compiler.function(compiler.value(each.value))) for each in source.lags]
        furthest = max(each.back * (not each.in_views) for each in source.lags)
        self._recent: deque[Row] = deque(maxlen=1 + furthest)
        groupwin = source.views[-1].groupwin if source.views else ()
        self._group_of = getter(source.derived_start, groupwin)
        self._counters, self._memory, self._emit = context.counters, context.memory, emit

    def update(self, new: Rows, old: Rows, force: bool = False, silent: bool = False) -> None:
        extended, batches = [], defaultdict[Any, list[Row]](list)
        for row in new:
            if len(self._recent) == self._recent.maxlen:
                self._memory.held -= bytes_of(self._recent.pop())
            self._recent.appendleft(row)
            self._memory.hold(bytes_of(row))
            (batch := batches[self._group_of(row)]).append(row)
            values = []
            for lag, value_of in self._wanted:
                if not lag.in_views:
                    found = self._recent[lag.back] if lag.back < len(self._recent) else None
                elif self.views.batch_window:
                    found = batch[-1 - lag.back] if lag.back < len(batch) else None
                else:
                    window = max(reversed(self.views.data_windows), key=lambda it: it.view.name in _SORTING)
                    found = window.previous(row, lag.back)
                try:
                    values.append(found and value_of(found))
                except Exception as error:
                    self._counters.fail("PREV" if lag.in_views else "PRIOR", error)
                    values.append(None)
            extended.append((*row, *values))
        self._emit(extended, old, force, silent)

    def dump(self) -> list[Any]:
        return list(self._recent)

    def load(self, state: list[Any]) -> None:
        self._recent.extend(map(tuple, state))
        self._memory.held += sum(map(bytes_of, state))
