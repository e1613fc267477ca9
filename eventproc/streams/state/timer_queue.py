"""A queue of timers that is kept in a store, so that it is committed and restored with the state."""

import math
import struct
from bisect import bisect_left
from collections.abc import Iterator
from itertools import islice

from eventproc.streams.state.store import Store

_UNSIGNED = struct.Struct(">Q")
#: Added to a time to encode it.
TIME_BIAS = 1 << 63
TIME_BYTES = _UNSIGNED.size
#: A timer's key starts with its queue's prefix and its time.
_HEAD = struct.Struct(">cQ")
#: How many of the earliest timers are read at a time. Memory holds at most twice that.
_PAGE = 10_000


def time_bytes(ms: int) -> bytes:
    """Encode a time so that byte order is time order, also before 1970."""
    return _UNSIGNED.pack(ms + TIME_BIAS)


def time_at(data: bytes, at: int = 0) -> int:
    ms: int = _UNSIGNED.unpack_from(data, at)[0] - TIME_BIAS
    return ms


def timer_key(prefix: bytes, due: int, item: bytes) -> bytes:
    return _HEAD.pack(prefix, due + TIME_BIAS) + item


def timers_from(store: Store, prefix: bytes, due: int) -> Iterator[tuple[int, bytes]]:
    """Yield the times and items of a queue's timers from the time `due` on."""
    keys = store.scan_keys(prefix + time_bytes(due), bytes([prefix[0] + 1]), _PAGE)
    return ((time_at(key, 1), key[_HEAD.size :]) for key in keys)


class TimerQueue:
    """A sorted set of (time, item) timers, under the store's keys that start with the byte `prefix`.

    Without transactions, a crash may store only the first part of a commit's changes. So add a timer before
    you put the row that it refers to, and remove it after you delete that row.
    """

    def __init__(self, store: Store, prefix: bytes) -> None:
        #: No timer is due before this.
        self.next_due: float = -math.inf
        self._store = store
        self.prefix = prefix
        self._end = bytes([prefix[0] + 1])
        #: From the index `_next` on, the sorted keys below `_loaded_until`. Those before it have fired.
        self._keys: list[bytes] = []
        self._next = 0
        self._loaded_until = prefix

    def add(self, due: int, item: bytes) -> None:
        self._store.put(key := _HEAD.pack(self.prefix, due + TIME_BIAS) + item, b"")
        if due < self.next_due:
            self.next_due = due
        if key < self._loaded_until:
            keys = self._keys
            if not keys or key > keys[-1]:
                keys.append(key)
            elif keys[at := bisect_left(keys, key, self._next)] != key:
                keys.insert(at, key)
            if len(keys) > 2 * _PAGE:
                self._drop_fired()
                if len(keys) > _PAGE:
                    self._loaded_until = keys[_PAGE]
                    del keys[_PAGE:]

    def remove(self, due: int, item: bytes) -> None:
        self._store.delete(key := _HEAD.pack(self.prefix, due + TIME_BIAS) + item)
        keys = self._keys
        if keys and keys[self._next] <= key <= keys[-1]:
            if keys[at := bisect_left(keys, key, self._next)] == key:
                del keys[at]
            if self._next == len(keys):
                self._drop_fired()

    def pop_due(self, now: int) -> Iterator[tuple[int, bytes]]:
        """Remove and yield the timers up to `now`, by time and item. More may be added meanwhile."""
        for due, item in self.peek_due(now):
            self.remove(due, item)
            yield due, item

    def peek_due(self, now: int) -> Iterator[tuple[int, bytes]]:
        """Like `pop_due`, but the caller removes each timer, after deleting the row that it refers to."""
        while self._keys or self._load():
            key = self._keys[self._next]
            self.next_due = due = _HEAD.unpack_from(key)[1] - TIME_BIAS
            if due > now:
                return
            self._next += 1
            if self._next * 2 > len(self._keys):
                self._drop_fired()
            self._store.firing = True
            yield due, key[_HEAD.size :]
            self._store.firing = False
        self.next_due = math.inf

    def _drop_fired(self) -> None:
        """Only now and then, since it moves all the others. The list is empty if no key is left."""
        del self._keys[: self._next]
        self._next = 0

    def _load(self) -> bool:
        if self._loaded_until != self._end:
            self._keys = list(islice(self._store.scan_keys(self._loaded_until, self._end, _PAGE), _PAGE))
            self._loaded_until = self._keys[-1] + b"\0" if len(self._keys) == _PAGE else self._end
        return bool(self._keys)
