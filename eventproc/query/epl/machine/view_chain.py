"""The intersection of a source's views: a row stays for as long as all of them keep it."""

from functools import partial
from operator import itemgetter
from typing import Any

from eventproc.query.common.budget import bytes_of
from eventproc.query.epl.machine.batch_windows import BATCH_WINDOWS, BatchWindow
from eventproc.query.epl.machine.context import Context
from eventproc.query.epl.machine.data_windows import FirstUnique, GroupedWindow, WindowConfig
from eventproc.query.epl.machine.memory import ENTRY
from eventproc.query.epl.machine.rows import Emit, as_key
from eventproc.query.epl.plan import OnRow, Row, Rows, SourcePlan


class ViewChain:
    def __init__(self, source: SourcePlan, context: Context, emit: Emit, accumulate: OnRow | None) -> None:
        """With `accumulate`, a batch's rows are passed to that as they arrive, and are not kept."""
        start = source.derived_start
        has_prev = any(each.in_views for each in source.lags)
        views = [view for view in source.views if not view.batches and (view.name != "keepall" or has_prev)]
        self.data_windows = [
            GroupedWindow(WindowConfig(view, start, context, self._expire)) for view in views
        ]
        self.batch_window: BatchWindow | None = None
        if batch := source.batch:
            self.batch_window = BATCH_WINDOWS[batch.name](batch, start, context, self._flushed)
        self._emit, self._accumulate = emit, accumulate
        #: The rows in the windows or, with a batch view, in the open batches, by serial number.
        self._rows: dict[int, Row] = {}
        #: Their bytes, so that they need not be weighed again as they leave.
        self._weights: dict[int, int] = {}
        self._memory = context.memory
        #: What each takes apart from its values. With std:groupwin, each may have a window of its own.
        self._overhead = ENTRY * (2 + sum(4 if view.groupwin else 1 for view in views))
        #: Rows that are still in the windows, but have been retracted downstream.
        self._hidden: set[int] = set()
        self._context, self._rank, self._force = context, context.rank(), bool(batch and batch.force)
        #: Whether several timers can be due together, and the changes deferred from this instant's timers.
        self._defers = len(views) > 1 or any(view.groupwin for view in source.views)
        self._due: tuple[list[Row], list[Row]] | None = None

    @property
    def size(self) -> int:
        batched = self.batch_window.previous_rows + len(self.batch_window.batches) if self.batch_window else 0
        return len(self._rows) + batched + sum(len(grouped.began) for grouped in self.data_windows)

    def push(self, row: Row) -> None:
        if not self.batch_window:
            if not self.data_windows:
                return self._emit([row], ())
            taken, old = self._insert(row)
            if taken or old:
                self._emit([row] if taken else (), old)
        elif batch := self.batch_window.batch_for(row):
            if self._accumulate:
                self._accumulate(row)
                return self.batch_window.added(batch, 1)
            self._insert(row)
            if kept := row[0] in self._rows:
                batch.rows[row[0]] = row
            self.batch_window.added(batch, kept)
        return None

    def dump(self) -> list[Any]:
        began = [list(grouped.began.items()) for grouped in self.data_windows]
        batches = self.batch_window and self.batch_window.dump()
        return [list(self._rows.values()), sorted(self._hidden), batches, began]

    def load(self, state: list[Any]) -> None:
        self._rows, self._hidden = {row[0]: tuple(row) for row in state[0]}, set(state[1])
        for row in self._rows.values():
            weight = self._weights[row[0]] = self._overhead + bytes_of(row[2:])
            self._memory.held += weight
            for grouped in self.data_windows:
                grouped.of(row).insert(row)
        if self.batch_window:
            self.batch_window.load(state[2], self._rows)
        for grouped, began in zip(self.data_windows, state[3], strict=True):
            grouped.began.update((as_key(group), time) for group, time in began)
            self._memory.held += ENTRY * len(began) + bytes_of(grouped.began)

    def _insert(self, row: Row) -> tuple[bool, list[Row]]:
        """Return whether the row was accepted, even if then evicted, and the rows that left."""
        old: list[Row] = []
        for grouped in self.data_windows:
            if expired := grouped.of(row).expired_by(row):
                old += self._remove(expired)
        rejecting, evicted = [], list[Row]()
        for grouped in self.data_windows:
            if (window := grouped.of(row)).accepts(row):
                window.insert(row)
                evicted += window.evicted_by(row)
            else:
                rejecting.append(window)
        if not rejecting:
            self._rows[row[0]] = row
            weight = self._weights[row[0]] = self._overhead + bytes_of(row[2:])
            if evicted:
                old += self._remove(evicted)
            self._memory.hold(weight)
            return True, old
        firsts = [each.by_key[each.config.key_of(row)] for each in rejecting if isinstance(each, FirstUnique)]
        full = any(each.view.name == "length" and each.of(row).evicted_by(row) for each in self.data_windows)
        old += self._remove([row, *evicted])
        # As in the recorded cases in tests/data: a duplicate that pushes an event out of win:length also
        # retracts its key's first event from aggregates and joins. That event still keeps duplicates out.
        for first in firsts if full and not self.batch_window else ():
            if first[0] in self._rows and first[0] not in self._hidden:
                self._hidden.add(first[0])
                old.append(first)
        return False, old

    def _remove(self, rows: Rows) -> list[Row]:
        """Remove the rows from every view, and return those that must be retracted downstream."""
        gone = []
        for row in rows:
            for grouped in self.data_windows:
                grouped.remove(row)
            if self.batch_window:
                self.batch_window.remove(row)
            if self._rows.pop(row[0], None):
                self._memory.held -= self._weights.pop(row[0])
                if row[0] in self._hidden:
                    self._hidden.remove(row[0])
                else:
                    gone.append(row)
        return gone

    def _expire(self, rows: list[Row], silent: bool) -> None:
        if (gone := self._remove(rows)) and not self.batch_window:
            if self._defers and not silent:
                self._defer([], gone)
            else:
                self._emit((), gone, silent=silent)

    def _flushed(self, new: list[Row], old: list[Row], timed: bool) -> None:
        self._remove(new)
        if self._defers and timed:
            self._defer(new, old)
        else:
            self._emit(new, old, self._force)

    def _defer(self, new: list[Row], old: list[Row]) -> None:
        """Combine the changes of one instant's timers, so that no output depends on which fired first."""
        if self._due is None:
            self._due = [], []
            self._context.set((self._context.now, self._rank, 0), partial(self._emit_due, *self._due))
        self._due[0].extend(new)
        self._due[1].extend(old)

    def _emit_due(self, new: list[Row], old: list[Row]) -> None:
        self._due = None
        self._emit(sorted(new, key=itemgetter(0)), old, self._force)
