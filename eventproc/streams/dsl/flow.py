"""Flow: the internal half of a KStream or KTable, which adds nodes and tracks serdes and partitioning."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from eventproc.model.errors import ConfigurationError
from eventproc.model.serde import Serde, SerdeLike
from eventproc.model.serde_forms import (
    PLAIN_DATA,
    for_state,
    for_stored_keys,
    layout_of,
    optional_serde,
    with_check,
)
from eventproc.streams.operators import stateless, tables
from eventproc.streams.planning.graph import (
    Node,
    Operator,
    Repartition,
    StoreSpec,
    check_arguments,
    check_functions,
    optional_name,
)
from eventproc.streams.records import Forward
from eventproc.streams.topology import Topology, add_node

#: The results of one call may have parts in common, and a new key may be a part of the value.
_SHARES: dict[str, Literal["key", "record"]] = {
    "flat_map": "record",
    "flat_map_values": "record",
    "map": "key",
    "select_key": "key",
}


@dataclass(frozen=True)
class Flow:
    """The output of one node: what is known about its records, and the methods to add steps after it."""

    topology: Topology
    node: Node
    #: None once a function may have changed the type.
    key_serde: Serde[Any] | None
    value_serde: Serde[Any] | None
    #: The key serde whose bytes chose each record's partition. None marks the flow for repartitioning.
    partitioned_by: Serde[Any] | None

    def then(
        self,
        kind: str,
        make: Callable[[Any, Forward], Forward],
        *functions: Any,
        name: str | None = None,
        stores: tuple[StoreSpec, ...] = (),
        holds_back: bool = False,
        grace: int | None = None,
        commutative: bool = False,
        needs_row: bool = False,
        shares: Literal["key", "record"] | None = None,
    ) -> "Flow":
        """Add a step that `make` creates. The user's `functions` are checked, and count towards names."""
        check_functions(kind, *functions)
        node = Operator(
            kind=kind,
            name=name,
            parents=(self.node,),
            stores=stores,
            functions=functions,
            make=make,
            holds_back=holds_back,
            grace=grace,
            commutative=commutative,
            needs_row=needs_row,
            shares=shares,
        )
        return self.at(node)

    def apply(self, kind: str, operator: Callable[..., Forward], function: Any) -> "Flow":
        """Add a stateless step that runs `operator` with the user's `function`."""
        check_arguments(kind, function, "value" if kind.endswith("_values") else "key, value")
        return self.then(kind, partial(operator, function), function, shares=_SHARES.get(kind))

    def at(self, node: Node) -> "Flow":
        """Add any node, and return the flow that leaves it."""
        return replace(self, node=add_node(self.topology, node))

    def merged(self, kind: str, *others: "Flow") -> "Flow":
        self.check_same_builder(*(each.topology for each in others))
        parents = tuple(each.node for each in (self, *others))
        return self.at(Operator(kind=kind, parents=parents, make=stateless.pass_through))

    def check_same_builder(self, *topologies: Topology) -> None:
        if any(each is not self.topology for each in topologies):
            raise ConfigurationError("these come from two StreamsBuilders; make both from the same one")

    def new_values(self) -> "Flow":
        """Forget the value serde, after a function that may have changed the values' type."""
        return replace(self, value_serde=None)

    def reduced(self, key_serde: SerdeLike[Any] | None, value_serde: SerdeLike[Any] | None) -> "Flow":
        """For a reducer's totals, which a serde that was written for the values may not keep."""
        return replace(self, value_serde=with_check(self.value_serde)).with_serdes(key_serde, value_serde)

    def new_keys(self) -> "Flow":
        """Forget the key serde and mark the flow, after a function that may have changed the keys."""
        return replace(self, key_serde=None, partitioned_by=None)

    def with_serdes(self, key_serde: SerdeLike[Any] | None, value_serde: SerdeLike[Any] | None) -> "Flow":
        return replace(
            self,
            key_serde=optional_serde("key_serde", key_serde) or self.key_serde,
            value_serde=optional_serde("value_serde", value_serde) or self.value_serde,
        )

    @property
    def keys(self) -> Serde[Any]:
        """The serde for its keys in a store or a repartition topic."""
        return for_stored_keys(self.key_serde or PLAIN_DATA)

    @property
    def values(self) -> Serde[Any]:
        """The serde for its values in a store or a repartition topic."""
        return for_state(self.value_serde or PLAIN_DATA)

    def repartitioned(self, name: str | None = None, partitions: int | None = None) -> "Flow":
        node = Repartition(
            kind="repartition",
            name=optional_name(name),
            parents=(self.node,),
            key_serde=self.keys,
            value_serde=self.values,
            partitions=partitions,
        )
        return replace(self.at(node), partitioned_by=self.keys)

    def by_key(self, name: str | None = None) -> "Flow":
        """Repartition if the key may have changed, dropping null keys first. For the stateful steps."""
        if self.partitioned_by:
            return self
        return self.then("drop_null_keys", stateless.drop_null_keys).repartitioned(name)

    def stored(
        self, kind: str, name: str | None, operator: Callable[..., Forward], *functions: Any, mirror: bool
    ) -> tuple["Flow", tables.TableStore]:
        """Add a step that stores a table with this flow's serdes. `operator` first takes that store."""
        if self.partitioned_by is None:  # only a windowed table gets here without having been repartitioned
            raise ConfigurationError(
                "a windowed table cannot be joined, regrouped or stored again, as those rows would never "
                "expire: go on from to_stream()"
            )
        spec = StoreSpec(
            kind=kind,
            name=optional_name(name),
            layout=layout_of(kind, self.keys, self.values),
            partitioned_by=self.partitioned_by,
            view=partial(tables.table_view, self.keys, self.values),
            mirrors_table=mirror,
        )
        table = tables.TableStore(spec, self.keys, self.values)
        make, counts = partial(operator, table), kind == "count"
        return self.then(kind, make, *functions, name=name, stores=(spec,), commutative=counts), table
