"""A shard's durable state: a snapshot, and the entries since then, which are replayed on a restore.

So no part of a machine has to track its changes. A snapshot is due once a replay would process about as many
bytes as the last snapshot had, which keeps both writing and replay in proportion to the state.
"""

from collections.abc import Callable, Collection, Iterator
from itertools import islice
from typing import Any

from eventproc.query.common.encoding import pack, unpack
from eventproc.streams.state.store import Store

_SNAPSHOT, _ENTRY, _END = b"s", b"t", b"u"
_CHUNK, _PAGE = 400_000, 16
_MIN_BETWEEN = 256 << 10
#: The fixed cost of replaying an entry, in bytes.
_OVERHEAD = 200


class Journal:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._next = 0
        self._chunks = self._snapshot_bytes = self._replay_cost = 0
        #: The numbers of all the entries that are stored.
        self._stored: list[int] = []

    def restore(self, make_room: Callable[[int], None]) -> tuple[Any, Iterator[tuple[int, Any]]]:
        """Return the last snapshot or None, and the entries after it, each with its number.

        `make_room` gets the snapshot's size before it is decoded.
        """
        self._stored = [int.from_bytes(key[1:]) for key, _ in self._scan(_ENTRY, _END)]
        data = bytearray()
        for _, chunk in self._scan(_SNAPSHOT, _ENTRY):
            data += chunk
            self._chunks += 1
        self._snapshot_bytes = len(data)
        make_room(len(data))
        first, state = unpack(data) if data else (0, None)
        later = [number for number in self._stored if number >= first]
        self._next = later[-1] + 1 if later else first
        return state, ((number, self.entry(number)) for number in later)

    def add(self, entry: Any) -> int:
        number, self._next = self._next, self._next + 1
        self._store.put(_key(_ENTRY, number), pack(entry))
        self._stored.append(number)
        return number

    def entry(self, number: int) -> Any:
        return unpack(self._store.get(_key(_ENTRY, number)) or b"")

    def count_replay_cost(self, size: int) -> None:
        self._replay_cost += size + _OVERHEAD

    @property
    def snapshot_due(self) -> bool:
        return self._replay_cost > max(_MIN_BETWEEN, self._snapshot_bytes)

    def snapshot(self, state: Any, needed: Collection[int]) -> None:
        """Replace the entries with a snapshot, in one commit. `needed` ones stay, but are not replayed."""
        data = pack([self._next, state])
        chunks = [data[start : start + _CHUNK] for start in range(0, len(data), _CHUNK)]
        for number, chunk in enumerate(chunks):
            self._store.put(_key(_SNAPSHOT, number), chunk)
        for number in range(len(chunks), self._chunks):
            self._store.delete(_key(_SNAPSHOT, number))
        for number in self._stored:
            if number not in needed:
                self._store.delete(_key(_ENTRY, number))
        self._stored = [number for number in self._stored if number in needed]
        self._chunks, self._snapshot_bytes, self._replay_cost = len(chunks), len(data), 0

    def _scan(self, low: bytes, high: bytes) -> Iterator[tuple[bytes, bytes]]:
        """In small pages. The store's own keep growing, and one could hold most of the state."""
        while page := list(islice(self._store.scan(low, high, _PAGE), _PAGE)):
            yield from page
            low = page[-1][0] + b"\0"


def _key(kind: bytes, number: int) -> bytes:
    return kind + number.to_bytes(8)
