"""A queue of timers that is kept in a store, so that it is committed and restored with the state."""

import heapq
import math
import struct
from collections.abc import Iterator
from itertools import islice

from eventproc.streams.state.store import Store

_UNSIGNED = struct.Struct(">Q")
_SIGN_BIAS = 1 << 63
TIME_BYTES = _UNSIGNED.size
#: How many of the earliest timers are read at a time. Memory holds at most twice that.
_PAGE = 10_000


def time_bytes(ms: int) -> bytes:
    """Encode a time so that byte order is time order, also before 1970."""
    return _UNSIGNED.pack(ms + _SIGN_BIAS)


def time_at(data: bytes, at: int = 0) -> int:
    ms: int = _UNSIGNED.unpack_from(data, at)[0] - _SIGN_BIAS
    return ms


def items_from(store: Store, prefix: bytes, due: int) -> Iterator[bytes]:
    """Yield the items of a queue's timers from the time `due` on."""
    keys = store.scan_keys(prefix + time_bytes(due), bytes([prefix[0] + 1]), _PAGE)
    return (key[1 + TIME_BYTES :] for key in keys)


class TimerQueue:
    """A sorted set of (time, item) timers, under the store's keys that start with the byte `prefix`.

    Without transactions, a crash may store only the first part of a commit's changes. So add a timer before
    you put the row that it refers to, and remove it after you delete that row.
    """

    def __init__(self, store: Store, prefix: bytes) -> None:
        #: No timer is due before this.
        self.next_due: float = -math.inf
        self._store = store
        self._prefix = prefix
        self._end = bytes([prefix[0] + 1])
        #: A heap of the keys below `_loaded_until`, and those of them that have not been removed since.
        self._heap: list[bytes] = []
        self._waiting: set[bytes] = set()
        self._loaded_until = prefix

    def add(self, due: int, item: bytes) -> None:
        self._store.put(key := self._prefix + time_bytes(due) + item, b"")
        if due < self.next_due:
            self.next_due = due
        if key < self._loaded_until:
            heapq.heappush(self._heap, key)
            self._waiting.add(key)
            if len(self._heap) > 2 * _PAGE:
                self._heap.sort()
                self._loaded_until = self._heap[_PAGE]
                self._waiting.difference_update(self._heap[_PAGE:])
                del self._heap[_PAGE:]

    def remove(self, due: int, item: bytes) -> None:
        self._store.delete(key := self._prefix + time_bytes(due) + item)
        self._waiting.discard(key)

    def pop_due(self, now: int) -> Iterator[tuple[int, bytes]]:
        """Remove and yield the timers up to `now`, by time and item. More may be added meanwhile."""
        for due, item in self.peek_due(now):
            self.remove(due, item)
            yield due, item

    def peek_due(self, now: int) -> Iterator[tuple[int, bytes]]:
        """Like `pop_due`, but the caller removes each timer, after deleting the row that it refers to."""
        while self._heap or self._load():
            key = self._heap[0]
            self.next_due = due = time_at(key, 1)
            if due > now:
                return
            heapq.heappop(self._heap)
            if key in self._waiting:
                self._store.firing = True
                yield due, key[1 + TIME_BYTES :]
                self._store.firing = False
        self.next_due = math.inf

    def _load(self) -> bool:
        if self._loaded_until != self._end:
            self._heap = list(islice(self._store.scan_keys(self._loaded_until, self._end, _PAGE), _PAGE))
            self._waiting = set(self._heap)
            self._loaded_until = self._heap[-1] + b"\0" if len(self._heap) == _PAGE else self._end
        return bool(self._heap)
