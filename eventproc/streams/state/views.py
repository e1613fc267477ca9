"""Read-only views of committed state, for interactive queries. Any thread may use them."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, Generic, NamedTuple

from eventproc.logs.partitioner import Partitioner
from eventproc.model.connection import PartitionerChoice
from eventproc.model.keys import CANONICAL, KeyFormat
from eventproc.model.serde import Serde
from eventproc.model.serde_forms import encoder, for_keys
from eventproc.streams.errors import LocalStateError, StateUnavailableError
from eventproc.streams.records import K, V
from eventproc.streams.state.file import Table

_PAGE = 2000


class Owner(NamedTuple):
    """Another worker."""

    #: Its host and process id.
    worker: str
    address: str | None


class CommittedStores:
    """The partitions of one store that this worker has restored."""

    def __init__(
        self,
        name: str,
        partitioned_by: Serde[Any],
        ready_tables: Callable[[], tuple[int, Mapping[int, Table]]],
        partitioner: Callable[[], PartitionerChoice | None] = lambda: "murmur2",
        key_format: Callable[[], KeyFormat] = lambda: CANONICAL,
        owner_of: Callable[[int], Owner | None] = lambda _: None,
    ) -> None:
        """`ready_tables()` returns the store's partition count, and the restored tables by partition.

        `partitioner()` returns what has placed its keys, or None if that is not known.
        """
        self.name = name
        self._key_format = key_format
        self._encode_key = self.key_encoder(partitioned_by)
        self._ready_tables = ready_tables
        self._partitioner = partitioner
        self._owner_of = owner_of

    def key_encoder(self, serde: Serde[Any]) -> Callable[[Any], bytes]:
        """A view can be made before the app has started, and so before its key format is known."""
        encoder_for = cache(lambda form: encoder(for_keys(serde, form), f"a key of store {self.name!r}"))
        return lambda key: encoder_for(self._key_format())(key)

    def find(self, key: object, low: bytes, high: bytes | None = None) -> list[tuple[bytes, bytes]]:
        """Return the entries of the record key `key`: those from `low` and before `high`, or just `low`."""
        count, tables = self._ready_tables()
        choice, data = self._partitioner(), self._encode_key(key)
        expected = None if choice is None else Partitioner(choice, pin_empty_key=True).partition(data, count)
        # Try the other partitions too, since a Processor may store any key in any of them.
        for number in sorted(tables, key=lambda number: number != expected):
            if found := list(self._read(tables[number], low, high, single=high is None)):
                return found
        if expected is None and len(tables) < count:
            raise StateUnavailableError(
                f"this key is not in this worker's partitions of store {self.name!r}, and an unknown "
                "partitioner has placed its input's keys, so any other may have it: ask the other workers"
            )
        if expected is not None and expected not in tables:
            raise self._not_here(expected)
        return []

    def scan(self, low: bytes, high: bytes | None) -> Iterator[tuple[bytes, bytes]]:
        for _, table in sorted(self._ready_tables()[1].items()):
            yield from self._read(table, low, high, single=False)

    def _not_here(self, partition: int) -> StateUnavailableError:
        where = f"this key is in partition {partition} of store {self.name!r}"
        if (owner := self._owner_of(partition)) is None:
            return StateUnavailableError(
                f"{where}, which this worker does not have ready: try again once it has been restored "
                "or moved, or ask the worker that owns it",
                partition_id=str(partition),
            )
        address = f"at {owner.address}" if owner.address else "which has set no advertised_address"
        return StateUnavailableError(
            f"{where}: ask the worker that owns it, on {owner.worker}, {address}",
            partition_id=str(partition),
            worker=owner.worker,
            address=owner.address,
        )

    def _read(
        self, table: Table, low: bytes, high: bytes | None, *, single: bool
    ) -> Iterator[tuple[bytes, bytes]]:
        next_key: bytes | None = low
        try:
            if single:
                yield from [] if (value := table.get(low)) is None else [(low, value)]
                return
            while next_key is not None:
                rows, next_key = table.page(next_key, high, _PAGE)
                yield from rows
        except LocalStateError as error:
            raise StateUnavailableError(
                f"a partition of store {self.name!r} was closed while it was read; try again"
            ) from error


class KeyValueView(Generic[K, V]):
    """What `store(name)` returns for a table, an aggregate or a processor's store."""

    def __init__(self, state: CommittedStores, key_serde: Serde[K], decode: Callable[[bytes], V]) -> None:
        self._state = state
        self._encode_key = state.key_encoder(key_serde)
        self._decode_key = key_serde.deserialize
        self._decode = decode

    def get(self, key: K) -> V | None:
        """Return the key's committed value, or `None`.

        Raises `StateUnavailableError` if the key's partition is on another worker, or not restored yet.
        Its `address` is the one that the other worker advertises.
        """
        found = self._state.find(key, self._encode_key(key))
        return self._decode(found[0][1]) if found else None

    def items(self) -> Iterator[tuple[K, V]]:
        """Yield every `(key, value)` in the partitions that this worker has restored."""
        return ((self._decode_key(key), self._decode(value)) for key, value in self._state.scan(b"", None))
