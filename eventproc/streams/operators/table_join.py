"""The steps that join a stream with a table, as that was at each record's time, or with a global table."""

from collections.abc import Callable
from typing import Any, NamedTuple

from eventproc.model.copies import copy_of
from eventproc.model.serde import Serde
from eventproc.model.serde_forms import state_decoder
from eventproc.streams.engine.step import Step
from eventproc.streams.operators.stateless import Function
from eventproc.streams.operators.table_history import History, VersionedTable
from eventproc.streams.operators.tables import TableStore
from eventproc.streams.planning.graph import StoreSpec
from eventproc.streams.records import Forward

#: Takes a key and a time. Returns the row, and whether it is a newer one because that of the time is unknown.
Find = Callable[[Any, int], tuple[Any, bool]]

#: Why a record is counted: it has met a newer row, or for `strict` has been kept from it.
NEWER_ROW, ONLY_NEWER = "joined a newer row", "only newer rows"


class Past(NamedTuple):
    """How to look a table's rows up by time."""

    #: The tables whose versions that takes, with their key serdes.
    tables: tuple[tuple[VersionedTable, Serde[Any]], ...]
    finder: Callable[[Step], Find]
    #: The store of the current rows, if they are worked out from those tables.
    result: StoreSpec | None = None

    @property
    def stores(self) -> tuple[StoreSpec, ...]:
        used = (store for table, _ in self.tables for store in (table.versions.history_of, table.versions))
        return tuple(dict.fromkeys(filter(None, (self.result, *used))))


def versions(table: VersionedTable, keys: Serde[Any], values: Serde[Any]) -> Past:
    def finder(step: Step) -> Find:
        row_at, encode_key = table.history(step).row_at, step.encoder(keys, "key")
        decode = state_decoder(values)

        def find(key: Any, time: int) -> tuple[Any, bool]:
            row, is_newer = row_at(encode_key(key), time)
            return None if row is None else decode(row), is_newer

        return find

    return Past(((table, keys),), finder)


def joined(left: Past, right: Past, joiner: Function, keeps_left: bool, keeps_right: bool) -> Past:
    """The updates of a join of two tables do not tell its history, since the two need not be in step."""

    def finder(step: Step) -> Find:
        find_left, find_right = left.finder(step), right.finder(step)

        def find(key: Any, time: int) -> tuple[Any, bool]:
            (one, one_is_newer), (other, other_is_newer) = find_left(key, time), find_right(key, time)
            has_row = (
                (other is not None or keeps_left) if one is not None else other is not None and keeps_right
            )
            return joiner(one, other) if has_row else None, one_is_newer or other_is_newer

        return find

    return Past(left.tables + right.tables, finder)


def mapped(past: Past, change: Callable[[Any, Any], Any]) -> Past:
    """`change` takes a key and a row, and returns the new row or None."""

    def finder(step: Step) -> Find:
        find_source = past.finder(step)

        def find(key: Any, time: int) -> tuple[Any, bool]:
            row, is_newer = find_source(key, time)
            return None if row is None else change(copy_of(key), row), is_newer

        return find

    return Past(past.tables, finder)


def or_current(past: Past, result: TableStore) -> Past:
    """Take the stored result, and call no function again, where nothing has changed since."""

    def finder(step: Step) -> Find:
        find_past, find_current = past.finder(step), result.lookup(step)
        parts = [(table.history(step), step.encoder(keys, "key")) for table, keys in past.tables]
        (_, encode), decode = result.encoders(step), state_decoder(result.value_serde)

        def find(key: Any, time: int) -> tuple[Any, bool]:
            if all(history.is_current(encode_key(key), time) for history, encode_key in parts):
                return find_current(key)[0], False
            row, is_newer = find_past(key, time)
            return None if row is None else decode(encode(row)), is_newer

        return find

    return Past(past.tables, finder, result.spec)


def keep_versions(table: VersionedTable, step: Step, forward: Forward) -> Forward:
    """For a table with a store of its own. The step that writes that store also updates the history."""
    table.history(step)
    return forward


def store_versions(table: VersionedTable, values: Serde[Any], step: Step, _: Forward) -> Forward:
    """For a table with no other store. Its keys are bytes, and no row may be written as empty."""
    update, encode = table.history(step).update, step.encoder(values, "value")
    return lambda key, row, timestamp: update(key, timestamp, None if row is None else encode(row))


def join_table(
    past: Past, joiner: Function, left: bool, strict: bool, step: Step, forward: Forward
) -> Forward:
    """With `left`, a record with no row is kept."""
    find, stream_time = past.finder(step), step.stream_time(None)
    histories: list[History] = [table.history(step) for table, _ in past.tables]
    for history in histories:
        history.streams.append(stream_time)

    def process(key: Any, value: Any, timestamp: int) -> None:
        if value is None:
            return step.skip("null value")
        row, is_newer = (None, False) if key is None else find(key, timestamp)
        if is_newer and row is not None:
            step.skip(ONLY_NEWER if strict else NEWER_ROW)
            row = None if strict else row
        elif row is None and not left:
            step.skip("null key" if key is None else "no row")
        before = stream_time.time
        if row is not None or left:
            forward(key, joiner(value, row), timestamp)
        if stream_time.advance(timestamp) > before:
            for history in histories:
                history.expire()
        return None

    return process


def join_global(
    table: TableStore, joiner: Function, key_of: Function | None, left: bool, step: Step, forward: Forward
) -> Forward:
    find = table.lookup(step)

    def process(key: Any, value: Any, timestamp: int) -> None:
        if value is None:
            return step.skip("null value")
        wanted = key if key_of is None else key_of(copy_of(key), value)
        if wanted is None and not left:
            return step.skip("null key")
        found = None if wanted is None else find(wanted)[0]
        if found is None and not left:
            return step.skip("no row")
        return forward(key, joiner(value, found), timestamp)

    return process
