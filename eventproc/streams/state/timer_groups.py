"""Timers that may fire a little late, stored many to an entry, since each entry costs two changelog records.

A group is one timer of its queue, at the time of its latest member. Its item is `GROUP` and a hash of its
value, which is the members' items as a MessagePack array. A group of one is stored as an ordinary timer.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from hashlib import blake2b

import msgspec

from eventproc.streams.state.store import Store
from eventproc.streams.state.timer_queue import timer_key, timers_from

#: A tag, with which no other item of such a queue may start, and the version of the format.
GROUP = b"g\1"
#: The most members of a group, and the most bytes of their items.
_MAX_MEMBERS, _MAX_BYTES = 128, 4000
#: A longer item is stored at once, so that if the log refuses it, that counts as its record's failure.
_MAX_ITEM = 250
#: The size of the Python objects for a timer that is not stored yet. Its item is shared with its row.
_NEW_BYTES = 120
_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(list[bytes]).decode


class TimerGroups:
    """Collects a queue's new timers until `store_new`, which has to be called before each commit."""

    def __init__(self, store: Store, prefix: bytes, add: Callable[[int, bytes], None], span: int) -> None:
        """`add` is the queue's. A timer fires at most `span` milliseconds after its time."""
        self._store, self._prefix, self._add, self._span = store, prefix, add, span
        self._new: dict[bytes, int] = {}

    def add(self, time: int, item: bytes) -> None:
        """An item has one time only."""
        if len(item) > _MAX_ITEM:
            self._add(time, item)
        else:
            self._new[item] = time
            self._store.dirty_bytes += _NEW_BYTES

    def store_new(self) -> None:
        new, self._new, first = self._new, {}, 0
        items, times = sorted(new, key=new.__getitem__), sorted(new.values())
        while first < len(items):
            end = bisect_right(times, times[first] + self._span, first, min(first + _MAX_MEMBERS, len(items)))
            while sum(map(len, items[first:end])) > _MAX_BYTES:
                end = (first + end) // 2
            time, item, value = times[end - 1], items[first], b""
            if end - first > 1:
                value = _encode(items[first:end])
                # After a commit that was stored in part, no new group may replace one with other members.
                item = GROUP + blake2b(value, digest_size=16).digest()
            self._add(time, item)
            self._store.put_first(timer_key(self._prefix, time, item), value)
            first = end


def members(store: Store, prefix: bytes, time: int, item: bytes) -> Sequence[bytes]:
    """Return the items that a timer stands for, whether or not it is a group."""
    if not item.startswith(GROUP):
        return (item,)
    value = store.get(timer_key(prefix, time, item))
    assert value
    return _decode(value)


def members_from(store: Store, prefix: bytes, due: int) -> Iterator[bytes]:
    """Yield the items of a queue's timers from the time `due` on, and perhaps some earlier ones."""
    for time, item in timers_from(store, prefix, due):
        yield from members(store, prefix, time, item)
