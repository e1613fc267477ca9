"""Steps that store, aggregate and join tables. A table flows as its updates, with None for a deletion."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from eventproc.model.copies import IMMUTABLE, copy_of
from eventproc.model.errors import ConfigurationError
from eventproc.model.serde import Serde
from eventproc.model.serde_forms import state_decoder
from eventproc.streams.engine.step import Step
from eventproc.streams.operators.number_rows import RowReader, RowWriter, faster_reader, faster_writer
from eventproc.streams.operators.stateless import Function, as_pair
from eventproc.streams.operators.table_history import ROW_TIME, ReplacedRows
from eventproc.streams.planning.graph import StoreSpec, check_arguments
from eventproc.streams.planning.sharing import needs_copies
from eventproc.streams.records import Forward
from eventproc.streams.state.views import CommittedStores, KeyValueView

#: A count, reduce or aggregate: takes a key, a value and the total (None at first). Returns the new total.
Adder = Callable[[Any, Any, Any], Any]


@dataclass(frozen=True)
class TableStore:
    """A store that holds a table, and how its rows are encoded."""

    spec: StoreSpec
    key_serde: Serde[Any]
    value_serde: Serde[Any]

    def encoders(self, step: Step) -> tuple[Callable[[Any], bytes], Callable[[Any], bytes]]:
        return step.encoder(self.key_serde, "key"), step.encoder(self.value_serde, "value")

    def row_codec(self, step: Step) -> tuple[RowReader, RowWriter]:
        encode, decode = step.encoder(self.value_serde, "value"), state_decoder(self.value_serde)
        pack_time, unpack_time, size = ROW_TIME.pack, ROW_TIME.unpack_from, ROW_TIME.size

        def read(row: bytes) -> tuple[int, Any]:
            return unpack_time(row)[0], decode(row[size:])

        def write(timestamp: int, value: Any) -> bytes:
            return pack_time(timestamp) + encode(value)

        return faster_reader(read, self.value_serde), faster_writer(write, self.value_serde)

    def lookup(self, step: Step) -> Callable[[Any], tuple[Any, int]]:
        """Return a function from a key to its value and timestamp, or to None and -1."""
        get, encode_key = step.store(self.spec).get, step.encoder(self.key_serde, "key")
        decode, global_topic = state_decoder(self.value_serde), self.spec.global_topic

        def find(key: Any) -> tuple[Any, int]:
            if (row := get(encode_key(key))) is None:
                return None, -1
            if global_topic:  # a plain copy of its topic, without timestamps
                try:
                    return decode(row), -1
                except ConfigurationError as error:
                    raise ConfigurationError(f"in topic {global_topic!r}, {error}") from error.__cause__
            return decode(row[ROW_TIME.size :]), ROW_TIME.unpack_from(row)[0]

        return find


def table_view(keys: Serde[Any], values: Serde[Any], state: CommittedStores) -> KeyValueView[Any, Any]:
    return KeyValueView(state, keys, lambda row: values.deserialize(row[ROW_TIME.size :]))


def counting(_key: Any, _value: Any, count: int | None) -> int:
    return 1 if count is None else count + 1


def reducing(reducer: Function) -> Adder:
    check_arguments("reduce", reducer, "total, value")
    return lambda _, value, total: value if total is None else reducer(total, value)


def aggregating(initializer: Function, aggregator: Function) -> Adder:
    check_arguments("aggregate, for a first total,", initializer, "")
    check_arguments("aggregate", aggregator, "key, value, total")
    if not needs_copies(initializer, aggregator):
        return lambda key, value, total: aggregator(key, value, initializer() if total is None else total)
    # The result goes on under this key, and the initializer may return the same object every time.
    return lambda key, value, total: aggregator(
        key if type(key) in IMMUTABLE else copy_of(key),
        value,
        copy_of(initializer()) if total is None else total,
    )


def materialize(table: TableStore, step: Step, forward: Forward) -> Forward:
    """Write each update to the table's store, and pass it on."""
    store, (encode_key, encode) = step.store(table.spec), table.encoders(step)
    history: ReplacedRows | None = step.context.histories.get(table.spec)

    def process(key: Any, value: Any, timestamp: int) -> None:
        if key is None:
            return step.skip("null key")
        stored_key, row = encode_key(key), None if value is None else encode(value)
        if history:
            history.update(stored_key, timestamp, row)
        if row is None:
            store.delete(stored_key)
        else:
            store.put(stored_key, ROW_TIME.pack(timestamp) + row)
        return forward(key, value, timestamp)

    return process


def aggregate(add: Adder, table: TableStore, step: Step, forward: Forward) -> Forward:
    store, (encode_key, encode) = step.store(table.spec), table.encoders(step)
    get, put, decode = store.get, store.put, state_decoder(table.value_serde)
    (read, write), context = table.row_codec(step), step.context
    history: ReplacedRows | None = step.context.histories.get(table.spec)

    def amend(history: ReplacedRows, key: Any, value: Any, timestamp: int) -> None:
        """A record that is out of order also belongs in the totals that were current since its time."""

        def added(row: bytes | None) -> bytes | None:
            total = add(key, copy_of(value), None if row is None else decode(row))
            return None if total is None else encode(total)

        if not history.amend(encode_key(key), timestamp, added):
            step.skip("missing from old totals")

    def process(key: Any, value: Any, timestamp: int) -> None:
        if key is None or value is None:
            return step.skip("null key" if key is None else "null value")
        if (row := get(stored_key := encode_key(key))) is None:
            total = add(key, value, None)
        else:
            before, total = read(row)
            # A time from a wrong clock would date all the key's later results ahead.
            if timestamp < before <= context.horizon:
                if history:
                    amend(history, key, value, timestamp)
                timestamp = before
            total = add(key, value, total)
        if history:
            history.update(stored_key, timestamp, None if total is None else encode(total))
        if total is None:
            store.delete(stored_key)
        else:
            put(stored_key, write(timestamp, total))
        return forward(key, total, timestamp)

    return process


def filter_rows(predicate: Function, _: Step, forward: Forward) -> Forward:
    return lambda key, value, at: forward(
        key, value if value is not None and predicate(key, value) else None, at
    )


def map_rows(mapper: Function, _: Step, forward: Forward) -> Forward:
    return lambda key, value, at: forward(key, None if value is None else mapper(value), at)


def regroup(selector: Function, keys: Serde[Any], table: TableStore, step: Step, forward: Forward) -> Forward:
    """Forward each update as (added, removed) under its group's key.

    `table` has each row's last pair, with the group as the bytes that `keys` gave it.
    """
    encode_group, decode_group = step.encoder(keys, "key"), state_decoder(keys)
    store, find, (encode_key, encode) = step.store(table.spec), table.lookup(step), table.encoders(step)

    def process(key: Any, value: Any, timestamp: int) -> None:
        (pair, added_at), stored_key = find(key), encode_key(key)
        old_group, old = pair or (b"", None)
        new_key, new = (None, None) if value is None else as_pair(selector(key, value))
        # A value cannot leave a total before it has entered it.
        removed_at = max(timestamp, added_at) if added_at <= step.context.horizon else timestamp
        new_group = None if new_key is None or new is None else encode_group(new_key)
        if old is not None and new_group == old_group:
            timestamp = removed_at
        if new_group is None:
            if value is not None:
                step.skip("null key" if new_key is None else "null value")
            new = None
            store.delete(stored_key)
        else:
            store.put(stored_key, ROW_TIME.pack(timestamp) + encode((new_group, new)))
        if old is not None and old_group != new_group:
            forward(decode_group(old_group), (None, old), removed_at)
            old = None
        if new is not None:
            forward(new_key, (new, old), timestamp)

    return process


def with_subtractor(add: Adder, subtract: Adder) -> Adder:
    """Return an Adder for the (added, removed) pairs that `regroup` forwards."""

    def change(key: Any, pair: tuple[Any, Any], total: Any) -> Any:
        added, removed = pair
        if removed is not None and total is not None:
            total = subtract(copy_of(key), removed, total)
        return total if added is None else add(key, added, total)

    return change


def join_side(
    other: TableStore, joiner: Function, keeps_own: bool, keeps_other: bool, step: Step, forward: Forward
) -> Forward:
    """One side of a join of two tables. The flags say whose rows have a result without a match."""
    find = other.lookup(step)

    def process(key: Any, value: Any, timestamp: int) -> None:
        found, found_at = find(key)
        if found_at > step.context.horizon:  # as in an aggregate
            found_at = -1
        if found is not None or keeps_own:
            has_result = value is not None or (keeps_other and found is not None)
            forward(key, joiner(value, found) if has_result else None, max(timestamp, found_at))

    return process
