"""Aggregates over sliding windows.

A window ends at each record, and another starts just after it, unless that one would be empty. No record is
stored, because a new window differs from a neighbour by at most the current record.
"""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from eventproc.model.plain_data import Windowed
from eventproc.streams.engine.step import Step
from eventproc.streams.operators.late import reporter
from eventproc.streams.operators.time_windows import WindowAggregation, closing_clock
from eventproc.streams.operators.window_rows import CLOSING, EXPIRING, ROW_HEADER
from eventproc.streams.records import Forward
from eventproc.streams.state.recent_rows import RecentRows, Row
from eventproc.streams.state.timer_groups import members_from
from eventproc.streams.state.timer_queue import TIME_BYTES, time_bytes

_unpack_head = ROW_HEADER.unpack_from
#: By start: a window's row key, or None if it is new, and the row that it starts from, if any.
_Windows = dict[int, tuple[bytes | None, bytes | None]]


def sliding(spec: WindowAggregation, step: Step, forward: Forward) -> Forward:
    store, (prefix_of, write), size = step.store(spec.store), spec.codec.writers(step), spec.codec.shape.size
    # A new window may start from a closed neighbour's total for up to `size` after that has closed.
    clock, close_at = closing_clock(
        spec,
        step,
        forward,
        lambda row_key: recent.get(row_key),
        lambda closed, row_key: recent.expire(closed - size - 1, row_key),
        min_retention=size + 1,
    )
    since = clock.stored_until + 1
    later = chain(*(members_from(store, queue, since + size + 1) for queue in (CLOSING, EXPIRING)))
    recent: RecentRows = RecentRows(store, TIME_BYTES, since, later)
    step.context.before_commit.append(recent.trim)
    report, add, read, final = reporter(spec.late, step), spec.add, spec.codec.read_row, spec.final
    new = tuple.__new__  # which skips Windowed's slower constructor

    def process(key: Any, value: Any, timestamp: int) -> None:
        if key is None or value is None:
            return step.skip("null key" if key is None else "null value")
        first_open = clock.advance(timestamp) - size
        if timestamp < first_open:
            return report("late", key, value, timestamp)
        prefix, own = prefix_of(key), timestamp - size if timestamp > size else 0
        low = recent.skip_to_last(prefix, max(timestamp - 2 * size, first_open - size - 1), own)
        affected = _affected_windows(recent.between(prefix, low, timestamp + 2), own, timestamp, size)
        starts = sorted(affected)
        if own < first_open:
            starts = [start for start in starts if start >= first_open]
            report("partly late" if starts and starts[0] <= timestamp else "late", key, value, timestamp)
        own_value = spec.copier(value)
        for start in starts:
            row_key, row = affected[start]
            latest, total = (timestamp, None) if row is None else read(row)
            if start <= timestamp:
                total = add(key, own_value(), total)
                if timestamp > latest:
                    latest = timestamp
            if row_key:
                recent.replace(row_key, write(latest, total))
            else:
                close_at(start + size + 1, row_key := prefix + time_bytes(start))
                recent.add(prefix, start, row_key, write(latest, total))
            if not final:
                forward(new(Windowed, (key, start, start + size)), total, latest)
        return None

    return process


def _affected_windows(rows: Iterable[Row], own: int, time: int, size: int) -> _Windows:
    """Return the windows that a record changes or creates. The one that ends at it starts at `own`.

    `rows` are the key's windows up to the one just after the record.
    """
    affected: _Windows = {}
    earlier, last, has_next = None, None, False
    for start, row_key, row in rows:
        if start < own:
            earlier = row
        elif start > time:
            has_next = True
        else:
            affected[start], last = (row_key, row), row
    if own in affected and (own_row := affected[own][1]):
        if time >= size and _unpack_head(own_row)[0] >= time:  # not the first record of this time
            return affected
        earlier = earlier or own_row
    if last and not has_next and _unpack_head(last)[0] > time:
        affected[time + 1] = None, last
    if earlier and (previous := _unpack_head(earlier)[0]) < time:
        if previous + 1 >= own:
            affected.setdefault(previous + 1, (None, None))
        if previous >= own:
            affected.setdefault(own, (None, earlier))
    affected.setdefault(own, (None, None))
    return affected
