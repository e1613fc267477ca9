"""A cache of the latest rows of a store whose rows are looked up by record key and range of time.

It holds every row from some time on, so it can also tell that a key has none. Records mostly come in order
and look back by one window, so they need no query even if the grace makes the store much larger than memory.
"""

import struct
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from itertools import islice

from eventproc.streams.state.store import Store
from eventproc.streams.state.timer_queue import TIME_BIAS, time_at, time_bytes

#: The size of the Python objects for a row, and for a record key, in bytes.
_ROW_OVERHEAD, _KEY_OVERHEAD = 130, 170
#: A trim leaves this much of the budget in use, so that the next is some way off.
_KEPT = 0.75
#: A key's expired rows stay until they are this share of its rows, as forgetting them moves all the others.
_EXPIRED_SHARE = 1 / 16
#: About how many rows a trim looks at, to choose the time from which to keep them.
_SAMPLE = 100
#: `time_at` and `time_bytes` without the bias, which saves a call for each row.
_pack, _unpack_from = struct.Struct(">Q").pack, struct.Struct(">Q").unpack_from

#: A row's time, its key and its value.
Row = tuple[int, bytes, bytes]


class RecentRows:
    """A row's key is a prefix for the record's key, and a suffix of fixed length that starts with a time.

    All changes of those rows must go through this object. A rollback discards it, with the step that made it.
    """

    def __init__(self, store: Store, suffix_bytes: int, since: int, later: Iterable[bytes]) -> None:
        """`later` has the keys of all the stored rows whose time is `since` or later."""
        self._store, self._budget, self._time_at = store, store.lend_cache(), -suffix_bytes
        #: Memory has all the rows from this time on. Earlier ones may be missing or out of date.
        self._since = since
        self._rows: dict[bytes, bytes] = {}
        #: By prefix, the sorted keys of `_rows`. A lone one has no list, for the garbage collector's sake.
        self._keys: dict[bytes, list[bytes] | bytes] = {}
        self._bytes = 0
        for row_key in later:
            time = time_at(row_key, self._time_at)
            if time >= self._since and row_key not in self._rows and (row := store.get(row_key)) is not None:
                self._remember(row_key[: self._time_at], row_key, row)
                self.trim()

    def get(self, row_key: bytes) -> bytes | None:
        if time_at(row_key, self._time_at) >= self._since:
            return self._rows.get(row_key)
        return self._store.get(row_key)

    def between(self, prefix: bytes, low: int, high: int) -> Iterable[Row]:
        """Return a key's rows from the time `low` and before `high`, in order."""
        if low < self._since:
            return self._scan(prefix, low, high)
        if (keys := self._keys.get(prefix)) is None:
            return ()
        found, at = [], self._time_at
        if not isinstance(keys, list):
            time = _unpack_from(keys, at)[0] - TIME_BIAS
            return ((time, keys, self._rows[keys]),) if low <= time < high else ()
        for index in range(bisect_left(keys, prefix + _pack(low + TIME_BIAS)), len(keys)):
            if (time := _unpack_from(row_key := keys[index], at)[0] - TIME_BIAS) >= high:
                break
            found.append((time, row_key, self._rows[row_key]))
        return found

    def skip_to_last(self, prefix: bytes, low: int, high: int) -> int:
        """Return a time from `low` on, such that `between` finds the last row before `high` from there."""
        found = self._keys.get(prefix, [])
        keys = found if isinstance(found, list) else [found]
        if keys and (after := bisect_left(keys, prefix + _pack(high + TIME_BIAS))):
            time: int = _unpack_from(keys[after - 1], self._time_at)[0] - TIME_BIAS
            if time > low and time >= self._since:
                return time
        return low

    def add(self, prefix: bytes, time: int, row_key: bytes, row: bytes) -> None:
        """Store a new row."""
        self._store.set_uncached(row_key, row)
        if time >= self._since:
            self._remember(prefix, row_key, row)

    def replace(self, row_key: bytes, row: bytes) -> None:
        self._store.set_uncached(row_key, row)
        if (former := self._rows.get(row_key)) is not None:
            self._rows[row_key] = row
            self._bytes += len(row) - len(former)

    def expire(self, time: int, row_key: bytes) -> None:
        """Delete a row of this time or earlier. Rows expire oldest first, so memory now starts after it."""
        self._store.set_uncached(row_key, None)
        if (row := self._rows.get(row_key)) is not None:
            if time >= self._since:
                self._since = time + 1
            if isinstance(self._keys[prefix := row_key[: self._time_at]], list):
                self._forget(prefix, _EXPIRED_SHARE)
            else:
                del self._rows[row_key], self._keys[prefix]
                self._bytes -= _ROW_OVERHEAD + _KEY_OVERHEAD + len(prefix) + len(row_key) + len(row)

    def trim(self) -> None:
        """Forget the oldest rows if they exceed the budget. Call it at each commit."""
        while self._rows and self._bytes > self._budget.each:
            sample = islice(self._rows, 0, None, len(self._rows) // _SAMPLE + 1)
            times = sorted(time_at(row_key, self._time_at) for row_key in sample)
            kept = int(len(times) * _KEPT * self._budget.each / self._bytes)
            self._since = max(self._since, times[-kept - 1] + 1)
            since, at = time_bytes(self._since), self._time_at
            oldest = (keys[0] if isinstance(keys, list) else keys for keys in self._keys.values())
            for prefix in [row_key[:at] for row_key in oldest if row_key[at:] < since]:
                self._forget(prefix)

    def _scan(self, prefix: bytes, low: int, high: int) -> Iterator[Row]:
        for row_key, row in self._store.scan(prefix + time_bytes(low), prefix + time_bytes(high)):
            yield time_at(row_key, self._time_at), row_key, row

    def _remember(self, prefix: bytes, row_key: bytes, row: bytes) -> None:
        if row_key in self._rows:  # after a crash, a record may be processed again under the same serial
            self._bytes -= _ROW_OVERHEAD + len(row_key) + len(self._rows[row_key])
        elif (keys := self._keys.setdefault(prefix, row_key)) is row_key:
            self._bytes += _KEY_OVERHEAD + len(prefix)
        elif isinstance(keys, list):
            insort(keys, row_key)
        else:
            self._keys[prefix] = [keys, row_key] if keys < row_key else [row_key, keys]
        self._rows[row_key] = row
        self._bytes += _ROW_OVERHEAD + len(row_key) + len(row)

    def _forget(self, prefix: bytes, least_share: float = 0) -> None:
        """Forget a key's rows from before `_since`, if they are at least that share of its rows."""
        keys = self._keys[prefix]
        if not isinstance(keys, list):
            keys = [keys]
        count = bisect_left(keys, prefix + _pack(self._since + TIME_BIAS))
        if count >= least_share * len(keys):
            for row_key in keys[:count]:
                self._bytes -= _ROW_OVERHEAD + len(row_key) + len(self._rows.pop(row_key))
            del keys[:count]
            if not keys:
                del self._keys[prefix]
                self._bytes -= _KEY_OVERHEAD + len(prefix)
