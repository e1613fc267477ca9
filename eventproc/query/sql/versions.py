"""Joins a stream with a table as it was at each record's time.

Behind a repartition the table runs ahead of the stream, so its current row may be from the record's future.
A row that is replaced is therefore kept, until the grace is over and the stages before have caught up.
"""

from collections.abc import Callable
from typing import Any

from eventproc.query.encoding import pack, unpack
from eventproc.streams.graph import StoreSpec
from eventproc.streams.operators.window_clock import WindowClock
from eventproc.streams.operators.window_rows import EXPIRING, LAST, prefixer
from eventproc.streams.records import Forward
from eventproc.streams.serdes import Serdes
from eventproc.streams.state.agenda import TIME_BYTES, time_at, time_bytes
from eventproc.streams.step import Step
from eventproc.streams.windows import Patience

#: A former row's key ends in this less its time, so that a scan finds the newest first.
_END_OF_TIME = 1 << 60


class VersionedJoin:
    """It takes (0, a stream's row) and (1, a table's). An entry is a time and a row, or none if deleted."""

    def __init__(
        self,
        spec: StoreSpec,
        grace: int,
        joiner: Callable[[Any, Any], Any],
        keeps_unmatched: bool,
        step: Step,
        forward: Forward,
    ) -> None:
        self._joiner, self._keeps_unmatched, self._step, self._forward = (
            joiner,
            keeps_unmatched,
            step,
            forward,
        )
        self._store, self._prefix_of = step.store(spec), prefixer(Serdes.bytes, "a key")
        self._clock = WindowClock(step, self._store, Patience(grace, None))
        self._expire = self._clock.agenda(EXPIRING, self._delete)

    def __call__(self, key: bytes | None, tagged: tuple[int, Any], timestamp: int) -> None:
        is_table, row = tagged
        if is_table:
            return self._update(self._prefix_of(key), row, timestamp)
        found = None if key is None else self._row_at(self._prefix_of(key), timestamp)
        if found is None and not self._keeps_unmatched:
            self._step.skip("null key" if key is None else "no row")
        else:
            self._forward(key, self._joiner(row, found), timestamp)
        self._clock.advance(timestamp)
        return None

    def _update(self, prefix: bytes, row: Any, time: int) -> None:
        if (former := self._store.get(prefix)) is None:
            if row is None:
                return
        else:
            # The table's order is that of its offsets, whatever their timestamps say.
            since = time_at(former[:TIME_BYTES])
            if (time := max(time, since)) > since:
                self._store.put(kept := prefix + time_bytes(_END_OF_TIME - since), former)
                self._expire(time, b"f" + kept)
        self._store.put(prefix, time_bytes(time) + (b"" if row is None else pack(row)))
        if row is None:
            self._expire(time, b"d" + prefix)
        self._clock.advance(time)

    def _row_at(self, prefix: bytes, time: int) -> Any:
        if (entry := self._store.get(prefix)) and time_at(entry[:TIME_BYTES]) > time:
            formers = self._store.scan(prefix + time_bytes(_END_OF_TIME - time), prefix + LAST)
            entry = next(formers, (None, None))[1]
            if entry is None and time < self._clock.mark:
                self._step.skip("late")
        return unpack(entry[TIME_BYTES:]) if entry and len(entry) > TIME_BYTES else None

    def _delete(self, time: int, item: bytes) -> None:
        """A former row, or a deletion that is still the current one."""
        if item[:1] == b"f" or self._store.get(item[1:]) == time_bytes(time):
            self._store.delete(item[1:])
