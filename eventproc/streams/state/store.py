"""A store as its task sees it: the committed entries, overlaid with the uncommitted changes."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from sortedcontainers import SortedSet

from eventproc.streams.state.file import Changes, Table

_MISS: Any = object()
#: The size of one entry's Python objects, in bytes.
_ENTRY_OVERHEAD = 150
_FIRST_PAGE, _MAX_PAGE = 64, 4096
#: After a crash, at most this many seconds of the changelog have to be restored again.
_FLUSH_EVERY = 30.0
#: If writing only its deletions leaves a full write buffer at most this full, its other entries stay in it.
_KEPT = 0.6


@dataclass
class CacheBudget:
    """The bytes that all of a worker's stores share, for their read caches and write buffers."""

    total: int = 64 << 20
    stores: int = 1

    @property
    def each(self) -> int:
        """One store's share for its cache. It may use as much again for buffered writes."""
        return self.total // (2 * max(1, self.stores))


class _WatchedChanges(dict[bytes, bytes | None]):
    on_change: Callable[[bytes], None]

    def __setitem__(self, key: bytes, value: bytes | None) -> None:
        super().__setitem__(key, value)
        self.on_change(key)


class Store:
    """An ordered map from bytes to bytes. With no objects in it, no user function can mutate its values.

    A change is first *dirty*, then *sealed* while its commit is being written, and then applied to the table.
    """

    def __init__(self, table: Table, budget: CacheBudget) -> None:
        self.table = table
        #: The bytes of the values put since the last seal. A step adds what it keeps to put before the next.
        self.dirty_bytes = 0
        #: Whether one of its timers is firing. A failure then is not the current event's fault.
        self.firing = False
        self._budget = budget
        self._cache: dict[bytes, bytes | None] = {}
        self._dirty: dict[bytes, bytes | None] = {}
        self._sealed: dict[bytes, bytes | None] = {}
        #: The dirty keys that go to the changelog before the others.
        self._first: list[bytes] = []
        #: Whether the cache holds every entry, so that a miss need not query the table.
        self._fully_cached = table.is_empty()
        self._entry_bytes = float(_ENTRY_OVERHEAD)
        self._missed_bytes = 0
        #: For scans, the sorted keys whose changes are not in SQLite yet, and how many dirty keys are in it.
        self._index: SortedSet | None = None
        self._indexed = 0
        #: It leaves out the keys before this, such as those of timers, until a scan needs them.
        self._index_from = b"\xff"
        self._is_lent = False

    def get(self, key: bytes) -> bytes | None:
        value = self._cache.get(key, _MISS)
        if value is _MISS:
            if self._is_lent:
                for changes in self._dirty, self._sealed, self.table.pending:
                    if key in changes:
                        return changes[key]
                return self.table.get(key)
            if self._fully_cached:
                return None
            value = self.table.get(key)
            self._missed_bytes += _ENTRY_OVERHEAD + len(key) + len(value or b"")
            if self._missed_bytes > self._budget.each:
                self._evict()
            self._cache[key] = value
        return value

    def put(self, key: bytes, value: bytes) -> None:
        self._cache[key] = self._dirty[key] = value
        self.dirty_bytes += len(value)

    def put_first(self, key: bytes, value: bytes) -> None:
        """Like `put`, but a commit that is stored only in part has this before any ordinary change."""
        self.put(key, value)
        self._first.append(key)

    def set_uncached(self, key: bytes, value: bytes | None) -> None:
        """After `lend_cache`, a faster `put` or `delete`, for keys that are changed in no other way."""
        self._dirty[key] = value
        if value:
            self.dirty_bytes += len(value)

    def delete(self, key: bytes) -> None:
        self._cache[key] = self._dirty[key] = None

    def scan(self, low: bytes, high: bytes | None, size: int = _FIRST_PAGE) -> Iterator[tuple[bytes, bytes]]:
        """Yield the entries from `low` and before `high`, in order. Changes during the scan may be missed."""
        if low < self._index_from:
            self._index_from, self._index = low[:1], None
        while True:
            rows = self.table.written(low, high, size)
            next_key = rows[-1][0] + b"\0" if len(rows) == size else None
            changed = list(islice(self._changed_keys().irange(low, next_key or high, (True, False)), size))
            if len(changed) == size:
                next_key = changed[-1] + b"\0"
                rows = [row for row in rows if row[0] < next_key]
            if changed:
                merged = dict(rows) | {key: self.get(key) for key in changed}
                rows = sorted([(key, value) for key, value in merged.items() if value is not None])
            yield from rows
            if next_key is None:
                return
            low, size = next_key, min(2 * size, _MAX_PAGE)

    def scan_keys(self, low: bytes, high: bytes, size: int) -> Iterator[bytes]:
        """Like `scan`, for long and rare reads: it keeps no index, but goes through all unwritten changes."""
        while low < high:
            written = self.table.written_keys(low, high, size)
            end = written[-1] + b"\0" if len(written) == size else high
            merged: dict[bytes, bytes | None] = dict.fromkeys(written, b"")
            for changes in self.table.pending, self._sealed, self._dirty:
                merged |= {key: value for key, value in changes.items() if low <= key < end}
            yield from sorted([key for key, value in merged.items() if value is not None])
            low = end

    def lend_cache(self) -> CacheBudget:
        """Stop caching committed entries, for a step that has its own cache. That may use `each` bytes."""
        self._is_lent, self._cache = True, {}
        return self._budget

    def first(self, low: bytes, high: bytes | None) -> bytes | None:
        """Return the first value that `scan` would yield."""
        return next((value for _, value in self.scan(low, high, 1)), None)

    # Steps use the methods above. Their task uses those below.

    @property
    def dirty(self) -> bool:
        return bool(self._dirty)

    @property
    def full(self) -> bool:
        """Whether the uncommitted changes exceed the budget, so that the task has to commit."""
        return self.dirty_bytes + len(self._dirty) * self._entry_bytes > self._budget.each

    def watch(self, on_change: Callable[[bytes], None]) -> None:
        """Report each key that is put or deleted, until the next seal or rollback."""
        self._dirty = changes = _WatchedChanges(self._dirty)
        changes.on_change = on_change

    def rewrite(self, key: bytes) -> None:
        """Have the next commit write the key's present value."""
        self._dirty[key] = self._cache[key] = self.get(key)

    def seal(self) -> Changes:
        """Begin a commit. Return its changes, by `put_first` and then by each key's first change."""
        if self._index is not None:
            self._changed_keys()
        self._sealed = dict.fromkeys(self._first) | self._dirty if self._first else self._dirty
        self._dirty, self._first, self.dirty_bytes, self._indexed = {}, [], 0, 0
        return self._sealed

    def committed(self, offsets: Mapping[int, int]) -> None:
        """End a commit: apply the sealed changes to the table, with the changelog `offsets` after them."""
        sealed, self._sealed = self._sealed, {}
        self.table.apply(sealed, offsets)
        if not self._is_lent:
            for key in [key for key, value in sealed.items() if value is None and key not in self._dirty]:
                self._cache.pop(key, None)
        self._keep_within_budget(sealed)

    def apply_restored(self, changes: Changes, offsets: Mapping[int, int]) -> None:
        """Apply entries that were read from the changelog or global topic. Nothing may be dirty."""
        self.table.apply(changes, offsets)
        self._fully_cached, self._index = self._fully_cached and not changes, None
        if self._cache:
            for key in changes:
                self._cache.pop(key, None)
        self._keep_within_budget(changes)

    def reset(self, identity: str) -> None:
        self.table.reset(identity)
        self.roll_back()

    def roll_back(self) -> None:
        self.firing = False
        self._cache, self._dirty, self._sealed, self._first = {}, {}, {}, []
        self._fully_cached, self._index, self.dirty_bytes = self.table.is_empty(), None, 0

    def _keep_within_budget(self, changes: Changes) -> None:
        table, limit = self.table, self._budget.each
        if changes:
            size = sum(map(len, changes)) + sum(map(len, filter(None, changes.values())))
            # The estimate rises at once and falls slowly, since the larger entries are still cached.
            self._entry_bytes = max(_ENTRY_OVERHEAD + size / len(changes), self._entry_bytes * 0.99)
        overdue = time.monotonic() > table.flushed_at + _FLUSH_EVERY
        if overdue or len(table.pending) * self._entry_bytes > limit:
            table.flush(keep=0 if overdue else int(_KEPT * limit / self._entry_bytes))
            self._index = None
        if self._is_lent:
            self._cache = {}
        elif len(self._cache) * self._entry_bytes > limit:
            self._evict()

    def _evict(self) -> None:
        self._cache, self._fully_cached, self._missed_bytes = self._sealed | self._dirty, False, 0

    def _changed_keys(self) -> SortedSet:
        low = self._index_from
        if self._index is None:
            keys = chain(self.table.pending, self._sealed, self._dirty)
            self._index = SortedSet([key for key in keys if key >= low])
        elif new := len(self._dirty) - self._indexed:
            self._index.update([key for key in islice(reversed(self._dirty), new) if key >= low])
        self._indexed = len(self._dirty)
        return self._index
