"""The batch views, which collect rows and emit them together. Each batch retracts the one before it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from eventproc.query.common.budget import bytes_of
from eventproc.query.epl.machine.context import MAX_EMPTY_PERIODS, Context, Timer
from eventproc.query.epl.machine.memory import ENTRY
from eventproc.query.epl.machine.rows import as_key, getter
from eventproc.query.epl.plan import Row, View


@dataclass(eq=False, slots=True)
class _BatchState:
    key: Any
    number: int
    #: The row counts of this batch and the previous one. With a BatchAggregator, the rows are not kept.
    count: int = 0
    previous_count: int = 0
    rows: dict[int, Row] = field(default_factory=dict)
    previous: list[Row] = field(default_factory=list)
    timer: Timer | None = None
    #: For win:ext_timed_batch: where period 0 starts, and the number of the open period.
    span: list[int] | None = None
    #: The bytes of `previous`.
    previous_weight: int = 0

    @property
    def own_weight(self) -> int:
        return 3 * ENTRY + bytes_of((self.key,))

    def dump(self) -> list[Any]:
        counts, due = (self.count, self.previous_count), self.timer and self.timer[0]
        return [self.key, self.number, *counts, list(self.rows), self.previous, due, self.span]


class BatchWindow:
    """Emits a batch once it is full, if the view has a size. Subclasses also end batches by time."""

    def __init__(
        self, view: View, start: int, context: Context, emit: Callable[[list[Row], list[Row], bool], None]
    ) -> None:
        """`emit` takes the new batch, the previous one, and whether a timer ended it."""
        self.view, self.context, self.start = view, context, start
        self.batches: dict[Any, _BatchState] = {}
        #: How many rows the previous batches hold.
        self.previous_rows = 0
        self._emit = emit
        self._rank = context.rank()
        # In win:time_batch all groups end together, so they can share one batch.
        self._group_of = getter(start, () if view.name == "time_batch" else view.groupwin)

    def begin(self) -> None:
        if self.view.eager and (self.view.name == "time_batch" or not self.view.groupwin):
            self.schedule(self.batch(None))

    def batch(self, key: Any) -> _BatchState:
        if (batch := self.batches.get(key)) is None:
            batch = self.batches[key] = _BatchState(key, self.context.number())
            self.context.memory.hold(batch.own_weight)
        return batch

    def batch_for(self, row: Row) -> _BatchState | None:
        """Return the row's batch, or None if that has already closed."""
        return self.batch(self._group_of(row))

    def added(self, batch: _BatchState, count: int) -> None:
        batch.count += count
        if "length" in self.view.name and batch.count >= self.view.size:
            self.flush(batch)
        elif batch.timer is None:
            self.schedule(batch)

    def remove(self, row: Row) -> None:
        if (batch := self.batches.get(self._group_of(row))) and batch.rows.pop(row[0], None):
            batch.count -= 1

    def schedule(self, batch: _BatchState) -> None:
        if (due := self.next_end()) is not None:
            self._set(batch, due)

    def next_end(self) -> int | None:
        return None

    def flush(self, batch: _BatchState, timed: bool = False) -> None:
        self.context.cancel(batch.timer)
        new, old, any_rows = list(batch.rows.values()), batch.previous, batch.count or batch.previous_count
        batch.timer, batch.rows, batch.previous = None, {}, new
        batch.count, batch.previous_count = 0, batch.count
        self.previous_rows += len(new) - len(old)
        self._weigh_previous(batch)
        if any_rows or self.view.force:
            self.schedule(batch)
            self._emit(new, old, timed)
        elif batch.span is None:
            del self.batches[batch.key]
            self.context.memory.held -= batch.own_weight

    def open_batches(self) -> Iterator[_BatchState]:
        """The batches that are only waiting for time to pass."""
        return (each for each in list(self.batches.values()) if each.count and (each.timer or each.span))

    def dump(self) -> list[Any]:
        return [batch.dump() for batch in self.batches.values()]

    def load(self, state: list[Any], rows: dict[int, Row]) -> None:
        for key, number, count, previous_count, serials, previous, due, span in state:
            held, previous = {each: rows[each] for each in serials}, list(map(tuple, previous))
            batch = _BatchState(as_key(key), number, count, previous_count, held, previous, None, span)
            self.batches[batch.key] = batch
            self.previous_rows += len(previous)
            self.context.memory.held += batch.own_weight
            self._weigh_previous(batch)
            if due is not None:
                self._set(batch, due)

    def _weigh_previous(self, batch: _BatchState) -> None:
        """The limit is not checked, since the views are about to release these rows."""
        before, batch.previous_weight = batch.previous_weight, bytes_of(batch.previous)
        self.context.memory.held += batch.previous_weight - before

    def _set(self, batch: _BatchState, due: int) -> None:
        batch.timer = self.context.set((due, self._rank, batch.number), partial(self.flush, batch, True))


class _ByTime(BatchWindow):
    def next_end(self) -> int:
        period, reference = self.view.period, self.view.reference
        origin = self.context.origin if reference is None else reference
        start = self.context.period_start(period, "win:time_batch")
        return period.after(origin, period.number_at(start, origin) + 1)


class _ByTimeOrLength(BatchWindow):
    def next_end(self) -> int:
        return self.view.period.after(self.context.period_start(self.view.period, "win:time_length_batch"))


class _ByOwnTime(BatchWindow):
    def batch_for(self, row: Row) -> _BatchState | None:
        view, batch, time = self.view, self.batch(self._group_of(row)), row[self.start + self.view.time]
        origin = batch.span[0] if batch.span else time if view.reference is None else view.reference
        number = view.period.number_at(time, origin)
        passed = number - batch.span[1] if batch.span else 0
        if passed < 0:
            cause = f"an event's time, {time}, lies before the batch that is open"
            self.context.counters.skip("late", "win:ext_timed_batch", lambda: cause)
            return None
        batch.span = [origin, number]
        if view.force and passed > MAX_EMPTY_PERIODS:
            self.context.skip_periods("win:ext_timed_batch")
        for _ in range(min(passed, MAX_EMPTY_PERIODS if view.force else 1)):
            self.flush(batch)
        return batch


BATCH_WINDOWS: dict[str, type[BatchWindow]] = {
    "length_batch": BatchWindow,
    "time_batch": _ByTime,
    "time_length_batch": _ByTimeOrLength,
    "ext_timed_batch": _ByOwnTime,
}
