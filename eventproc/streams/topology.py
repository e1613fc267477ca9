"""Topology: sources, processors and sinks, and how they are connected."""

# Topology is public, so the DSL and the query dialects reach into it through this module's functions.
# ruff: noqa: SLF001

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any, Literal, Self, TypeVar, final

from eventproc.model.endpoints import check_topic
from eventproc.model.errors import ConfigurationError
from eventproc.model.serde import SerdeLike, for_topic
from eventproc.model.serde_forms import READABLE, optional_serde, required_serde
from eventproc.model.serdes import Serdes
from eventproc.streams.planning.describe import as_mermaid, as_text
from eventproc.streams.planning.graph import Node, Sink, Source, check_functions, check_name
from eventproc.streams.planning.plan import Plan
from eventproc.streams.processor import Supplier, UserStore, processor_node, user_store

_N = TypeVar("_N", bound=Node)

#: Takes a record's key and value, and returns its event time.
TimestampOf = Callable[[Any, Any], int | datetime]


@final
class Topology:
    """A graph of sources, processors and sinks, to run with `StreamsApp` or `TopologyTestDriver`.

    Get one from `StreamsBuilder.build()`, or chain the `add_` methods. Each step needs a unique `name`, and
    must be added after its parents.
    """

    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._stores: dict[str, UserStore] = {}

    def add_source(
        self,
        name: str,
        topic: str,
        *,
        key_serde: SerdeLike[Any] = Serdes.bytes,
        value_serde: SerdeLike[Any] = Serdes.bytes,
        timestamp: TimestampOf | None = None,
    ) -> Self:
        """Add a step that reads `topic`. The serdes and `timestamp` are as for `StreamsBuilder.stream`."""
        self._nodes.append(source_node(self._new_name(name), topic, key_serde, value_serde, timestamp))
        return self

    def add_state_store(
        self, name: str, *, key_serde: SerdeLike[Any] | None = None, value_serde: SerdeLike[Any] | None = None
    ) -> Self:
        """Declare a key-value store, backed by a changelog topic, for the processors that list it.

        Without serdes it holds built-in data types (see `Serdes`). Steps that share a store need
        co-partitioned inputs.
        """
        store = user_store(name, key_serde, value_serde)
        if self._stores.setdefault(name, store) is not store:
            raise ConfigurationError(f"two stores are named {name!r}; give each its own name")
        return self

    def add_processor(
        self, name: str, processor: Supplier, *parents: str, stores: Iterable[str] = ()
    ) -> Self:
        """Add a step that runs a `Processor` on the records from the steps named in `parents`.

        `processor` is a `Processor` subclass, or a function from a `ProcessorContext` to an instance.
        `stores` names the stores that it may use, each declared with `add_state_store`.
        """
        name, nodes = self._new_name(name), self._parent_nodes(parents)
        self._nodes.append(processor_node("processor", name, processor, nodes, declared_stores(self, stores)))
        return self

    def add_sink(
        self,
        name: str,
        topic: str,
        *parents: str,
        key_serde: SerdeLike[Any] | None = None,
        value_serde: SerdeLike[Any] | None = None,
    ) -> Self:
        """Add a step that writes the records from `parents` to `topic`, which must exist.

        Without a serde, bytes and strings are written as they are, and everything else as JSON.
        """
        self._nodes.append(
            sink_node(self._new_name(name), topic, self._parent_nodes(parents), key_serde, value_serde)
        )
        return self

    def describe(self, format: Literal["text", "mermaid"] = "text") -> str:
        """Return the stages, steps, stores and topics, as text or as a Mermaid flowchart.

        Repartition topics are shown without the application id that prefixes their real names.
        """
        if format not in ("text", "mermaid"):
            raise ConfigurationError(f"format must be 'text' or 'mermaid', not {format!r}")
        return (as_text if format == "text" else as_mermaid)(Plan(self._nodes, None))

    def _new_name(self, name: str) -> str:
        if any(node.name == name for node in self._nodes):
            raise ConfigurationError(f"two steps are named {name!r}; give each its own name")
        return check_name("a step's name", name)

    def _parent_nodes(self, parents: Iterable[str]) -> tuple[Node, ...]:
        known = {node.name: node for node in self._nodes if node.name and not isinstance(node, Sink)}
        if not parents or not all(isinstance(parent, str) and parent in known for parent in parents):
            raise ConfigurationError(
                f"name one or more parents, from the sources and processors added so far: {', '.join(known)}"
            )
        return tuple(known[parent] for parent in dict.fromkeys(parents))


def source_node(
    name: str | None,
    topic: str,
    key_serde: SerdeLike[Any],
    value_serde: SerdeLike[Any],
    timestamp: TimestampOf | None,
    *,
    is_table: bool = False,
) -> Source:
    if timestamp is not None:
        check_functions("timestamp", timestamp)
    return Source(
        kind="source",
        name=name,
        topic=check_topic(topic),
        key_serde=required_serde("key_serde", key_serde),
        value_serde=required_serde("value_serde", value_serde),
        timestamp=timestamp,
        is_table=is_table,
    )


def sink_node(
    name: str | None,
    topic: str,
    parents: tuple[Node, ...],
    key_serde: SerdeLike[Any] | None,
    value_serde: SerdeLike[Any] | None,
) -> Sink:
    return Sink(
        kind="sink",
        name=name,
        parents=parents,
        topic=check_topic(topic),
        key_serde=for_topic(optional_serde("key_serde", key_serde) or READABLE, topic, key=True),
        value_serde=for_topic(optional_serde("value_serde", value_serde) or READABLE, topic, key=False),
    )


def nodes_of(topology: Topology) -> list[Node]:
    if not isinstance(topology, Topology):
        raise ConfigurationError(
            f"expected a Topology, not a {type(topology).__name__}: pass builder.build()"
        )
    return topology._nodes


def add_node(topology: Topology, node: _N) -> _N:
    topology._nodes.append(node)
    return node


def declared_stores(topology: Topology, stores: Iterable[str]) -> dict[str, UserStore]:
    names = [stores] if isinstance(stores, str) else list(stores)
    if unknown := [name for name in names if name not in topology._stores]:
        raise ConfigurationError(f"there is no store {unknown[0]!r}: call add_state_store first")
    return {name: topology._stores[name] for name in names}


def checked_copy(topology: Topology) -> Topology:
    """Return a copy that later steps do not change. Raises ConfigurationError if it could not be planned."""
    copy = Topology()
    copy._nodes, copy._stores = topology._nodes.copy(), topology._stores.copy()
    Plan(copy._nodes, None)
    return copy
