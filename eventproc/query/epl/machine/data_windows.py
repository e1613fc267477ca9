"""The sliding views, Esper's data windows. Each only says which rows must go: `ViewChain` removes them."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from itertools import islice, takewhile
from operator import itemgetter
from typing import Any

from sortedcontainers import SortedList

from eventproc.query.common.budget import bytes_of
from eventproc.query.epl.machine.context import Context, Timer
from eventproc.query.epl.machine.memory import ENTRY
from eventproc.query.epl.machine.rows import getter, ordering
from eventproc.query.epl.plan import Row, Rows, View


class WindowConfig:
    """What the windows of one view share. With std:groupwin, the view has a window for each group."""

    def __init__(
        self, view: View, start: int, context: Context, expire: Callable[[list[Row], bool], None]
    ) -> None:
        """`start` is the index of a row's derived values. `expire` takes rows, and whether to be silent."""
        self.view, self.context, self.expire = view, context, expire
        self.rank = context.rank(early=view.name == "time")
        self.time_of = itemgetter(start + view.time if view.time >= 0 else 1)
        self.key_of, self.group_of = getter(start, view.keys), getter(start, view.groupwin)
        #: For win:firsttime, when each group began. That outlasts its rows, which other views may remove.
        self.began: dict[Any, int] = {}
        self.order_of = ordering([(start + index, descends) for index, descends in view.order])


class DataWindow:
    """Keeps every row, in arrival order. Subclasses decide which rows to reject or evict."""

    def __init__(self, config: WindowConfig) -> None:
        self.config, self.view = config, config.view
        self.rows: OrderedDict[int, Row] = OrderedDict()

    def expired_by(self, row: Row) -> Rows:
        """The rows that must leave before `row` is inserted."""
        return ()

    def accepts(self, row: Row) -> bool:
        return True

    def insert(self, row: Row) -> None:
        self.rows[row[0]] = row

    def evicted_by(self, row: Row) -> Rows:
        """The rows that must leave now that `row` has been inserted, which may include itself."""
        return ()

    def remove(self, row: Row) -> bool:
        """Return whether the row was in the window."""
        return self.rows.pop(row[0], None) is not None

    def previous(self) -> Iterable[Row]:
        """The rows, in the order in which PREV counts."""
        return reversed(self.rows.values())


class _Length(DataWindow):
    def evicted_by(self, row: Row) -> Rows:
        return [next(iter(self.rows.values()))] if len(self.rows) > self.view.size else ()


class _FirstLength(DataWindow):
    def accepts(self, row: Row) -> bool:
        return len(self.rows) < self.view.size


class _FirstTime(DataWindow):
    def accepts(self, row: Row) -> bool:
        config, began = self.config, self.config.context.began
        if self.view.groupwin:
            if (group := config.group_of(row)) not in config.began:
                config.context.memory.hold(ENTRY + bytes_of((group,)))
            began = config.began.setdefault(group, row[1])
        return bool(row[1] < self.view.period.after(began))


class _ExtTimed(DataWindow):
    def expired_by(self, row: Row) -> Rows:
        time_of, after, now = self.config.time_of, self.view.period.after, self.config.time_of(row)
        return list(takewhile(lambda each: after(time_of(each)) <= now, self.rows.values()))


class _Timed(DataWindow):
    """Expires rows by time, with a single timer for the next row to expire."""

    def __init__(self, config: WindowConfig) -> None:
        super().__init__(config)
        self._timer: Timer | None = None

    def next_to_expire(self) -> Row:
        return next(iter(self.rows.values()))

    def expired(self, now: int) -> list[Row]:
        return list(takewhile(lambda each: self.end_of(each) <= now, self.rows.values()))

    def end_of(self, row: Row) -> int:
        return self.view.period.after(self.config.time_of(row))

    def insert(self, row: Row) -> None:
        super().insert(row)
        if self.next_to_expire() is row:
            self._arm()

    def remove(self, row: Row) -> bool:
        held = super().remove(row)
        if held and self._timer and self._timer[2] == row[0]:
            self._arm()
        return held

    def _arm(self) -> None:
        context = self.config.context
        context.cancel(self._timer)
        self._timer = None
        if self.rows:
            row = self.next_to_expire()
            self._timer = context.set((self.end_of(row), self.config.rank, row[0]), self._fire)

    def _fire(self) -> None:
        self._timer = None  # so that it is set once, and not for each row that goes
        self.config.expire(self.expired(self.config.context.now), self.view.name == "time")
        self._arm()


class _TimeAccum(_Timed):
    def next_to_expire(self) -> Row:
        return next(reversed(self.rows.values()))

    def expired(self, now: int) -> list[Row]:
        return list(self.rows.values())


class _Ordered(DataWindow):
    """Also keeps its rows sorted, which is the order in which PREV counts."""

    _sorted: SortedList

    def insert(self, row: Row) -> None:
        self._sorted.add(row)
        super().insert(row)

    def remove(self, row: Row) -> bool:
        if row[0] in self.rows:
            del self._sorted[self._sorted.bisect_left(row)]
        return super().remove(row)

    def previous(self) -> Iterable[Row]:
        yield from self._sorted


class _TimeOrder(_Ordered, _Timed):
    def __init__(self, config: WindowConfig) -> None:
        super().__init__(config)
        self._sorted = SortedList(key=lambda row: (config.time_of(row), row[0]))

    def next_to_expire(self) -> Row:
        row: Row = self._sorted[0]
        return row

    def expired(self, now: int) -> list[Row]:
        return list(takewhile(lambda each: self.end_of(each) <= now, self._sorted))

    def evicted_by(self, row: Row) -> Rows:
        return [row] if self.end_of(row) <= self.config.context.now else ()


class _Latest(DataWindow):
    def __init__(self, config: WindowConfig) -> None:
        super().__init__(config)
        self.by_key: dict[Any, Row] = {}
        self._replaced: Row | None = None

    def insert(self, row: Row) -> None:
        super().insert(row)
        key = self.config.key_of(row)
        self._replaced, self.by_key[key] = self.by_key.get(key), row

    def evicted_by(self, row: Row) -> Rows:
        return [self._replaced] if self._replaced else ()

    def remove(self, row: Row) -> bool:
        if self.by_key.get(key := self.config.key_of(row)) is row:
            del self.by_key[key]
        return super().remove(row)


class FirstUnique(_Latest):
    def accepts(self, row: Row) -> bool:
        return self.config.key_of(row) not in self.by_key


class _Sorted(_Ordered, _Latest):
    """ext:sort and ext:rank. Evicts the oldest of the rows that sort last. With keys, keeps one per key."""

    def __init__(self, config: WindowConfig) -> None:
        super().__init__(config)
        # For PREV, ext:sort has the newest of equals first, and ext:rank the oldest.
        self._sorted = SortedList(
            key=lambda row: (config.order_of(row), row[0] if self.view.keys else -row[0])
        )

    def evicted_by(self, row: Row) -> Rows:
        if self.view.keys and self._replaced:
            return [self._replaced]
        if len(self._sorted) <= self.view.size:
            return ()
        worst = self._sorted[-1]
        if self.view.keys:
            worst = self._sorted[self._sorted.bisect_key_left((self.config.order_of(worst),))]
        return [worst]


DATA_WINDOWS: dict[str, type[DataWindow]] = {
    "keepall": DataWindow,
    "length": _Length,
    "firstlength": _FirstLength,
    "firsttime": _FirstTime,
    "ext_timed": _ExtTimed,
    "time": _Timed,
    "time_accum": _TimeAccum,
    "time_order": _TimeOrder,
    "latest": _Latest,
    "unique": FirstUnique,
    "sort": _Sorted,
    "rank": _Sorted,
}


class GroupedWindow:
    """A view's windows, one for each key of its std:groupwin. An empty window is discarded."""

    def __init__(self, config: WindowConfig) -> None:
        self.kind = DATA_WINDOWS[config.view.name]
        self.view = config.view
        self.began = config.began
        self._config = config
        self._group_of = config.group_of
        self._windows: dict[Any, DataWindow] = {}

    def of(self, row: Row) -> DataWindow:
        if (window := self._windows.get(group := self._group_of(row))) is None:
            window = self._windows[group] = self.kind(self._config)
        return window

    def remove(self, row: Row) -> None:
        if window := self._windows.get(group := self._group_of(row)):
            window.remove(row)
            if not window.rows:
                del self._windows[group]

    def previous(self, row: Row, back: int) -> Row | None:
        window = self._windows.get(self._group_of(row))
        return next(islice(window.previous(), back, None), None) if window else None
