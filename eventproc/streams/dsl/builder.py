"""StreamsBuilder: where the DSL starts."""

from typing import Any, Self, final

from eventproc.model.endpoints import check_topic
from eventproc.model.serde import SerdeLike
from eventproc.model.serde_forms import for_stored_keys, required_serde
from eventproc.model.serdes import Serdes
from eventproc.streams.dsl.flow import Flow
from eventproc.streams.dsl.late import check_late_steps
from eventproc.streams.dsl.stream import KStream
from eventproc.streams.dsl.table import GlobalKTable, KTable, materialized_table
from eventproc.streams.operators.tables import TableStore
from eventproc.streams.planning.graph import Node, Source, StoreSpec, optional_name
from eventproc.streams.records import K, V
from eventproc.streams.state.views import KeyValueView
from eventproc.streams.topology import TimestampOf, Topology, add_node, checked_copy, nodes_of, source_node

_BYTES: Any = Serdes.bytes


@final
class StreamsBuilder:
    """The start of the DSL: declare sources, chain steps on them, then call `build()`.

    Keys and values are bytes unless a serde is given. A null key or value is `None`, and no serde sees it.
    The functions that you give to steps must be plain, not `async`.
    """

    def __init__(self) -> None:
        self._topology = Topology()

    def stream(
        self,
        topic: str,
        *,
        key_serde: SerdeLike[K] = _BYTES,
        value_serde: SerdeLike[V] = _BYTES,
        timestamp: TimestampOf | None = None,
    ) -> KStream[K, V]:
        """Read a topic as a stream of independent records.

        `timestamp(key, value)` replaces the log's timestamp as a record's event time. It returns epoch
        milliseconds or a datetime, and is also called for null values.
        Example: `builder.stream("orders", key_serde=Serdes.text, value_serde=Serdes.json)`
        """
        return KStream(self._flow(source_node(None, topic, key_serde, value_serde, timestamp)))

    def table(
        self,
        topic: str,
        *,
        name: str | None = None,
        key_serde: SerdeLike[K] = _BYTES,
        value_serde: SerdeLike[V] = _BYTES,
        timestamp: TimestampOf | None = None,
    ) -> KTable[K, V]:
        """Read a topic as a table: each record replaces its key's row, and a null value deletes the row.

        The rows are kept in the store `name`. Null keys are skipped. `timestamp` is as for `stream`.
        """
        source = source_node(None, topic, key_serde, value_serde, timestamp, is_table=True)
        return materialized_table(self._flow(source), name)

    def global_table(
        self,
        topic: str,
        *,
        name: str | None = None,
        key_serde: SerdeLike[K] = _BYTES,
        value_serde: SerdeLike[V] = _BYTES,
    ) -> GlobalKTable[K, V]:
        """Copy all partitions of a topic to every worker, into the store `name`, for joins by any key.

        A worker reads the topic to its end before it starts any task, and then applies updates as they
        arrive, regardless of their timestamps. A null value deletes its row.
        """
        keys, values = required_serde("key_serde", key_serde), required_serde("value_serde", value_serde)
        stored = for_stored_keys(keys)
        spec = StoreSpec(
            kind=f"global-{check_topic(topic)}",
            name=optional_name(name),
            layout="global",
            partitioned_by=stored,
            view=lambda state: KeyValueView(state, stored, values.deserialize),
            global_topic=topic,
            global_keys=keys,
            global_values=values,
        )
        add_node(self._topology, Node(kind="global_table", stores=(spec,)))
        return GlobalKTable(self._topology, TableStore(spec, stored, values))

    def add_state_store(
        self, name: str, *, key_serde: SerdeLike[Any] | None = None, value_serde: SerdeLike[Any] | None = None
    ) -> Self:
        """Declare a store for `transform` and `transform_values`. See `Topology.add_state_store`."""
        self._topology.add_state_store(name, key_serde=key_serde, value_serde=value_serde)
        return self

    def build(self) -> Topology:
        """Return the topology. Steps that are added to the builder later do not change it.

        Raises `ConfigurationError` if it has no source or a chain of over 200 steps, or if two stores or two
        repartition topics would have the same name.
        """
        topology = checked_copy(self._topology)
        check_late_steps(nodes_of(topology))
        return topology

    def _flow(self, source: Source) -> Flow:
        add_node(self._topology, source)
        keys = source.key_serde
        return Flow(self._topology, source, keys, source.value_serde, for_stored_keys(keys))
