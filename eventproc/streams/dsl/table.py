"""Tables, which hold the latest value of each key: KTable, KGroupedTable and GlobalKTable."""

# The DSL's classes are public, and use each other's private fields by design.
# ruff: noqa: SLF001

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, final

from eventproc.model.errors import ConfigurationError
from eventproc.model.serde import SerdeLike, built_in
from eventproc.model.serde_forms import format_name, layout_of, pair_serde, same_partitioning
from eventproc.model.serdes import Serdes
from eventproc.streams.dsl.flow import Flow
from eventproc.streams.dsl.foreign_join import join_by_foreign_key, with_key
from eventproc.streams.operators import table_join, tables
from eventproc.streams.operators.stateless import Function
from eventproc.streams.operators.table_history import VersionedTable
from eventproc.streams.operators.table_join import Past
from eventproc.streams.operators.tables import Adder, TableStore, aggregating, counting, reducing
from eventproc.streams.planning.graph import Operator, StoreSpec, copied_source, optional_name
from eventproc.streams.records import K2, V2, A, K, R, V
from eventproc.streams.topology import Topology

if TYPE_CHECKING:
    from eventproc.streams.dsl.stream import KStream


@final
class KTable(Generic[K, V]):
    """The latest value of each key. Get one from `StreamsBuilder.table`, `to_table` or an aggregate.

    Every update is passed downstream, with `None` for a deletion. `filter`, `map_values` and the joins store
    their result only if you pass `name`. `StreamsApp.store(name)` can then read it.

    A windowed table cannot be joined, regrouped or stored again: continue from its `to_stream()`.
    """

    def __init__(self, flow: Flow, store: TableStore | None = None) -> None:
        #: A windowed table's flow has no `partitioned_by`, since its partitions ignore the windows.
        self._flow = flow
        self._stored = (flow, store) if store else None
        #: From a join of two tables on: how its past rows follow from theirs.
        self._derive_past: Callable[[], Past] | None = None
        self._versions: Past | None = None

    def filter(self, predicate: Callable[[K, V], object], *, name: str | None = None) -> "KTable[K, V]":
        """Keep the rows for which `predicate(key, value)` is true. Other updates become deletions.

        Deletions are passed on without calling `predicate`. Never repartitions.
        """
        flow = self._flow.apply("filter", tables.filter_rows, predicate)
        return self._changed(flow, name, lambda key, row: row if predicate(key, row) else None)

    def map_values(
        self, mapper: Callable[[V], R], *, name: str | None = None, value_serde: SerdeLike[R] | None = None
    ) -> "KTable[K, R]":
        """Replace each row's value with `mapper(value)`. A result of `None` deletes the row.

        Deletions are passed on without calling `mapper`. Never repartitions.
        """
        flow = self._flow.apply("map_values", tables.map_rows, mapper)
        return self._changed(
            flow.new_values().with_serdes(None, value_serde), name, lambda _, row: mapper(row)
        )

    def to_stream(self) -> "KStream[K, V]":
        """Return the table's updates as a stream, with a value of `None` for each deletion.

        The stream of a windowed table is marked for repartitioning.
        """
        from eventproc.streams.dsl.stream import KStream  # which imports this module

        return KStream(self._flow)

    def group_by(
        self,
        selector: Callable[[K, V], tuple[K2, V2]],
        *,
        name: str | None = None,
        key_serde: SerdeLike[K2] | None = None,
        value_serde: SerdeLike[V2] | None = None,
    ) -> "KGroupedTable[K2, V2]":
        """Regroup the rows for an aggregate. `selector(key, value)` returns `(group_key, value_to_add)`.

        Always repartitions, through the topic that `name` names, and keeps each row's last pair in the store
        `<name>-rows`. Deletions do not call `selector`. A pair that contains `None` is skipped.
        Example: `homes.group_by(lambda person, town: (town, person)).count()`
        """
        grouped = self._flow.new_keys().new_values().with_serdes(key_serde, value_serde)
        serialized = built_in(format_name(grouped.keys), bytes, bytes)
        pairs = replace(self._flow, value_serde=pair_serde(serialized, grouped.values))
        store_name = optional_name(name) and f"{name}-rows"
        regroup = partial(tables.regroup, selector, grouped.keys)
        flow, _ = pairs.stored("group_by", store_name, regroup, selector, mirror=True)
        changes = replace(grouped, node=flow.node, value_serde=pair_serde(grouped.values, grouped.values))
        return KGroupedTable(replace(changes.repartitioned(name), value_serde=grouped.value_serde))

    def join(
        self,
        other: "KTable[Any, V2]",
        joiner: Callable[[V, V2], R],
        *,
        foreign_key: Callable[[V], Any] | Callable[[K, V], Any] | None = None,
        name: str | None = None,
        value_serde: SerdeLike[R] | None = None,
    ) -> "KTable[K, R]":
        """Inner join by key: a row of `joiner(value, other_value)` for each key that is in both tables.

        An update of either table updates the result, and a deletion deletes it. Both tables are stored. Never
        repartitions, so they must have the same partition count and key serdes that partition alike.

        With `foreign_key`, each row joins the row of `other` whose key is `foreign_key(value)`, or
        `foreign_key(key, value)`. `None` matches nothing. The result has this table's keys, and the tables
        can be partitioned in any way.
        Example: `orders.join(customers, add_address, foreign_key=lambda order: order["customer"])`
        """
        return self._join("inner", other, joiner, name, value_serde, foreign_key)

    def left_join(
        self,
        other: "KTable[Any, V2]",
        joiner: Callable[[V, V2 | None], R],
        *,
        foreign_key: Callable[[V], Any] | Callable[[K, V], Any] | None = None,
        name: str | None = None,
        value_serde: SerdeLike[R] | None = None,
    ) -> "KTable[K, R]":
        """Like `join`, with a row for each key of this table. `joiner` gets `None` if `other` lacks it."""
        return self._join("left", other, joiner, name, value_serde, foreign_key)

    def outer_join(
        self,
        other: "KTable[K, V2]",
        joiner: Callable[[V | None, V2 | None], R],
        *,
        name: str | None = None,
        value_serde: SerdeLike[R] | None = None,
    ) -> "KTable[K, R]":
        """Like `join`, with a row for each key of either table. `joiner` gets `None` for a missing side."""
        return self._join("outer", other, joiner, name, value_serde)

    def _join(
        self,
        kind: str,
        other: object,
        joiner: Function,
        name: str | None,
        value_serde: SerdeLike[R] | None,
        foreign_key: Function | None = None,
    ) -> "KTable[K, R]":
        if not isinstance(other, KTable):
            raise ConfigurationError(f"a KTable joins a KTable, not a {type(other).__name__}; use to_table()")
        self._flow.check_same_builder(other._flow.topology)
        if foreign_key is not None:
            find = with_key(foreign_key)
            flow = join_by_foreign_key(
                self._flow, other._flow, joiner, lambda _: find, name, foreign_key, keeps_left=kind == "left"
            )
            return _stored_if_named(flow.with_serdes(None, value_serde), name)
        (left, left_store), (right, right_store) = self._materialized(), other._materialized()
        if not same_partitioning(left.partitioned_by, right.partitioned_by):
            raise ConfigurationError(
                f"these tables are not co-partitioned: one is partitioned by {left.partitioned_by}, and the "
                f"other by {right.partitioned_by}. Give both the same key_serde, in table() or group_by()"
            )
        keeps_left, keeps_right = kind != "inner", kind == "outer"
        from_left = partial(tables.join_side, right_store, joiner, keeps_left, keeps_right)
        from_right = partial(tables.join_side, left_store, lambda b, a: joiner(a, b), keeps_right, keeps_left)
        left = left.then("join_left", from_left, joiner, stores=(right_store.spec,), needs_row=not keeps_left)
        right = right.then(
            "join_right", from_right, joiner, stores=(left_store.spec,), needs_row=not keeps_right
        )
        result = _stored_if_named(
            left.merged("join", right).new_values().with_serdes(None, value_serde), name
        )
        result._derive_past = lambda: table_join.joined(
            self._past(), other._past(), joiner, keeps_left, keeps_right
        )
        return result

    def _changed(self, flow: Flow, name: str | None, change: Function) -> "KTable[Any, Any]":
        """Return the table of `flow`, which has `change(key, row)` for each row of this one."""
        result = _stored_if_named(flow, name)
        if self._derive_past:
            result._derive_past = lambda: table_join.mapped(self._past(), change)
        return result

    def _past(self) -> Past:
        """Return how to look rows up by time, adding the stores for old versions if there are none."""
        if self._derive_past:
            return self._derive_past()
        if self._versions is None:
            flow, rows = self._materialized()
            spec = StoreSpec(
                kind="versions",
                name=None,
                layout=layout_of("versions 1", rows.key_serde, rows.value_serde),
                partitioned_by=rows.spec.partitioned_by,
                history_of=rows.spec,
            )
            table = VersionedTable(spec, copied_source(flow.node))
            make = partial(table_join.keep_versions, table)
            flow.at(
                Operator(
                    kind="versions", parents=(flow.node,), stores=(spec,), ignores_records=True, make=make
                )
            )
            self._versions = table_join.versions(table, rows.key_serde, rows.value_serde)
        return self._versions

    def _materialized(self) -> tuple[Flow, TableStore]:
        """Return the flow and a store to look rows up in, adding that store if the table has none."""
        if self._stored is None:
            self._stored = self._flow.stored("table", None, tables.materialize, mirror=True)
        return self._stored


@final
class KGroupedTable(Generic[K, V]):
    """A table whose rows are regrouped by a new key. Get one from `KTable.group_by`.

    Each aggregate keeps a total per group in a store. When a row changes or is deleted, its old value is
    subtracted from its old group before the new value is added. A total of `None` deletes the group's row.
    `name` and the serdes are for the store, as in `KGroupedStream`.
    """

    def __init__(self, flow: Flow) -> None:
        self._flow = flow

    def count(
        self,
        *,
        name: str | None = None,
        key_serde: SerdeLike[K] | None = None,
        value_serde: SerdeLike[int] | None = None,
    ) -> KTable[K, int]:
        """Count the rows in each group. A group whose last row leaves keeps a count of 0."""
        change = tables.with_subtractor(counting, lambda key, value, count: count - 1)
        flow = replace(self._flow, value_serde=Serdes.long).with_serdes(key_serde, value_serde)
        return aggregated(flow, "count", change, name)

    def reduce(
        self,
        adder: Callable[[V, V], V],
        subtractor: Callable[[V, V], V],
        *,
        name: str | None = None,
        key_serde: SerdeLike[K] | None = None,
        value_serde: SerdeLike[V] | None = None,
    ) -> KTable[K, V]:
        """Keep each group's total with `adder(total, value)` and `subtractor(total, value)`.

        The first value is the first total. Example: `grouped.reduce(operator.add, operator.sub)`
        """
        change = tables.with_subtractor(reducing(adder), reducing(subtractor))
        flow = self._flow.reduced(key_serde, value_serde)
        return aggregated(flow, "reduce", change, name, adder, subtractor)

    def aggregate(
        self,
        initializer: Callable[[], A],
        adder: Callable[[K, V, A], A],
        subtractor: Callable[[K, V, A], A],
        *,
        name: str | None = None,
        key_serde: SerdeLike[K] | None = None,
        value_serde: SerdeLike[A] | None = None,
    ) -> KTable[K, A]:
        """Keep each group's total with `adder(key, value, total)` and `subtractor(key, value, total)`.

        A group starts from `initializer()`. Both functions return the new total.
        """
        change = tables.with_subtractor(aggregating(initializer, adder), subtractor)
        flow = self._flow.new_values().with_serdes(key_serde, value_serde)
        return aggregated(flow, "aggregate", change, name, initializer, adder, subtractor)


@final
class GlobalKTable(Generic[K, V]):
    """A table of which every worker has a full copy. Get one from `StreamsBuilder.global_table`.

    Pass it to `KStream.join` or `left_join`, which can look up any key in it without repartitioning.
    """

    def __init__(self, topology: Topology, store: TableStore) -> None:
        self._topology = topology
        self._store = store


def flow_of(table: KTable[Any, Any]) -> Flow:
    return table._flow


def past_of(table: KTable[Any, Any]) -> tuple[Past, TableStore]:
    """Return how to look the table's rows up by time, and the store of its current rows."""
    _, rows = table._materialized()
    return table_join.or_current(table._past(), rows) if table._derive_past else table._past(), rows


def materialized_table(flow: Flow, name: str | None) -> KTable[Any, Any]:
    """Add a step that stores the flow's updates as a table."""
    return KTable(*flow.stored("table", name, tables.materialize, mirror=True))


def aggregated(flow: Flow, kind: str, add: Adder, name: str | None, *functions: Any) -> KTable[Any, Any]:
    """Add an aggregate, which stores its totals with the flow's value serde."""
    return KTable(*flow.stored(kind, name, partial(tables.aggregate, add), *functions, mirror=False))


def _stored_if_named(flow: Flow, name: str | None) -> KTable[Any, Any]:
    return KTable(flow) if name is None else materialized_table(flow, name)
