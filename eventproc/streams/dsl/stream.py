"""KStream: a sequence of independent records."""

# The DSL's classes are public, and use each other's private fields by design.
# ruff: noqa: SLF001

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Generic, Literal, final, overload

from eventproc.logs.base import MAX_PARTITIONS
from eventproc.model.checks import whole_number
from eventproc.model.errors import ConfigurationError
from eventproc.model.serde import SerdeLike
from eventproc.model.serde_forms import same_partitioning
from eventproc.streams.dsl.flow import Flow
from eventproc.streams.dsl.grouped import KGroupedStream
from eventproc.streams.dsl.joins import join_streams, join_table, late_for_join
from eventproc.streams.dsl.table import GlobalKTable, KTable, materialized_table
from eventproc.streams.operators import stateless
from eventproc.streams.planning.async_levels import async_map
from eventproc.streams.planning.graph import optional_name
from eventproc.streams.processor import Supplier, processor_node
from eventproc.streams.records import K2, V2, K, R, V
from eventproc.streams.topology import declared_stores, sink_node
from eventproc.streams.windows import JoinWindow


@final
class KStream(Generic[K, V]):
    """A sequence of independent records. Get one from `StreamsBuilder.stream`.

    Each method adds a step to the topology and leaves this stream unchanged, so it can feed several steps.
    Unless a method says otherwise, its step keeps no state and passes null keys and values to your function
    as `None`. A *skipped* record is dropped, and counted in `StreamsApp.status().skipped`.

    A step that may change the key *marks* the stream for repartitioning. The records go through a repartition
    topic only when a later grouping, join or `to_table` needs them partitioned by key.

    `key_serde` and `value_serde` default to the serdes of the step before, unless a function may have changed
    the type. Stores and repartition topics then accept built-in data types (see `Serdes`).
    """

    def __init__(self, flow: Flow) -> None:
        self._flow = flow

    def filter(self, predicate: Callable[[K, V], object]) -> "KStream[K, V]":
        """Keep the records for which `predicate(key, value)` is true. Does not mark the stream."""
        return KStream(self._flow.apply("filter", stateless.filter_, predicate))

    def map(self, mapper: Callable[[K, V], tuple[K2, V2]]) -> "KStream[K2, V2]":
        """Replace each record with the `(key, value)` pair that `mapper(key, value)` returns.

        Marks the stream for repartitioning, so prefer `map_values` if the key stays the same.
        Example: `orders.map(lambda key, order: (order["customer"], order["total"]))`
        """
        return KStream(self._flow.apply("map", stateless.map_, mapper).new_keys().new_values())

    def map_values(self, mapper: Callable[[V], V2]) -> "KStream[K, V2]":
        """Replace each value with `mapper(value)`, also a null one. Does not mark the stream."""
        return KStream(self._flow.apply("map_values", stateless.map_values, mapper).new_values())

    def map_values_async(
        self, function: Callable[[V], Awaitable[V2]], concurrency: int = 100
    ) -> "KStream[K, V2]":
        """Replace each value with `await function(value)`, as for a look-up over the network.

        Each task has up to `concurrency` calls running on the worker's event loop, and passes their results
        on in the order of the records. A call may be repeated after a failure, even with `exactly_once`.
        Does not mark the stream. Example: `orders.map_values_async(add_customer, concurrency=20)`
        """
        return KStream(self._flow.at(async_map(self._flow.node, function, concurrency)).new_values())

    def flat_map(self, mapper: Callable[[K, V], Iterable[tuple[K2, V2]]]) -> "KStream[K2, V2]":
        """Replace each record with the zero or more `(key, value)` pairs from `mapper(key, value)`.

        Marks the stream for repartitioning.
        Example: `orders.flat_map(lambda key, order: [(item, 1) for item in order["items"]])`
        """
        return KStream(self._flow.apply("flat_map", stateless.flat_map, mapper).new_keys().new_values())

    def flat_map_values(self, mapper: Callable[[V], Iterable[V2]]) -> "KStream[K, V2]":
        """Emit one record, with the same key, for each of the zero or more values from `mapper(value)`.

        Does not mark the stream. Example: `lines.flat_map_values(str.split)`
        """
        return KStream(self._flow.apply("flat_map_values", stateless.flat_map_values, mapper).new_values())

    def select_key(self, selector: Callable[[K, V], K2]) -> "KStream[K2, V]":
        """Replace each key with `selector(key, value)`. Marks the stream for repartitioning."""
        return KStream(self._flow.apply("select_key", stateless.select_key, selector).new_keys())

    def branch(self, *predicates: Callable[[K, V], object], default: bool = False) -> "list[KStream[K, V]]":
        """Split the stream: each record goes to the first branch whose `predicate(key, value)` is true.

        Returns a stream for each predicate. Records that match none are dropped, or with `default=True` go to
        one more stream at the end of the list. Does not mark the streams.
        Example: `large, small = amounts.branch(lambda key, cents: cents > 10_000, default=True)`
        """
        if not predicates:
            raise ConfigurationError("branch takes one or more functions, each as an argument of its own")
        fork = self._flow.then("branch", partial(stateless.branch, predicates), *predicates)
        branches: list[KStream[K, V]] = [
            KStream(fork.then("case", stateless.pass_through, predicate)) for predicate in predicates
        ]
        return [*branches, KStream(fork.then("default", stateless.pass_through))] if default else branches

    def merge(self, *others: "KStream[K, V]") -> "KStream[K, V]":
        """Combine this stream and `others` into one stream of all their records.

        The result is marked for repartitioning if any input is, or if their key serdes partition differently.
        """
        if not all(isinstance(other, KStream) for other in others):
            raise ConfigurationError("merge takes KStreams, each as an argument of its own; use to_stream()")
        flows = [other._flow for other in others]
        # Each gets a step of its own, so that a stream that is merged with itself has every record twice.
        flow = self._flow.merged("merge", *(each.then("merge_in", stateless.pass_through) for each in flows))
        if any(each.value_serde is not flow.value_serde for each in flows):
            flow = flow.new_values()
        if any(each.key_serde is not flow.key_serde for each in flows):
            flow = replace(flow, key_serde=None)
        if not all(same_partitioning(each.partitioned_by, flow.partitioned_by) for each in flows):
            flow = replace(flow, partitioned_by=None)
        return KStream(flow)

    def peek(self, action: Callable[[K, V], object]) -> "KStream[K, V]":
        """Call `action(key, value)` for its side effect, and pass the record on unchanged.

        After a failure, `action` may be called again for the same record, even with `exactly_once`.
        """
        return KStream(self._flow.apply("peek", stateless.peek, action))

    def foreach(self, action: Callable[[K, V], object]) -> None:
        """Call `action(key, value)` for each record, as a last step. Calls may repeat, as with `peek`."""
        self._flow.apply("foreach", stateless.peek, action)

    def transform(
        self, processor: Supplier, *, stores: Iterable[str] = (), name: str | None = None
    ) -> "KStream[Any, Any]":
        """Run a `Processor`, which can forward any records, keep state and set timers.

        Marks the stream for repartitioning, but does not repartition its input: after a change of key, call
        `repartition()` first if the processor needs all records of a key.

        Args:
            processor: A `Processor` subclass, or a function from a `ProcessorContext` to an instance.
            stores: The stores that it may use, each declared with `StreamsBuilder.add_state_store`.
            name: Names the step. Its timers are kept in the store `<name>-timers`.
        """
        return KStream(self._process("transform", processor, stores, name).new_keys())

    def transform_values(
        self, processor: Supplier, *, stores: Iterable[str] = (), name: str | None = None
    ) -> "KStream[K, Any]":
        """Like `transform`, but does not mark the stream: the processor must forward the key unchanged."""
        return KStream(self._process("transform_values", processor, stores, name))

    def repartition(
        self,
        *,
        name: str | None = None,
        partitions: int | None = None,
        key_serde: SerdeLike[K] | None = None,
        value_serde: SerdeLike[V] | None = None,
    ) -> "KStream[K, V]":
        """Send the records through an internal topic now, partitioned by key, and clear the mark.

        Use it to change the partition count, or to let several stateful steps share one repartition topic.
        `name` names the topic. By default it has as many `partitions` as the topics that it is joined with,
        or else as its largest input. Records with null keys are kept, and each task's go to one partition.
        """
        if partitions is not None:
            whole_number("partitions", partitions, 1, MAX_PARTITIONS)
        return KStream(self._flow.with_serdes(key_serde, value_serde).repartitioned(name, partitions))

    def group_by_key(
        self,
        *,
        name: str | None = None,
        key_serde: SerdeLike[K] | None = None,
        value_serde: SerdeLike[V] | None = None,
    ) -> KGroupedStream[K, V]:
        """Group the records by their key, for a count, reduce or aggregate. Null keys are skipped.

        Repartitions only if the stream is marked. `name` names that repartition topic.
        """
        return KGroupedStream(self._flow.with_serdes(key_serde, value_serde).by_key(name))

    def group_by(
        self,
        selector: Callable[[K, V], K2],
        *,
        name: str | None = None,
        key_serde: SerdeLike[K2] | None = None,
        value_serde: SerdeLike[V] | None = None,
    ) -> KGroupedStream[K2, V]:
        """Group the records by the new key `selector(key, value)`. A key of `None` skips the record.

        Always repartitions. `name` names the repartition topic.
        Example: `words.group_by(lambda key, word: word).count()`
        """
        return self.select_key(selector).group_by_key(name=name, key_serde=key_serde, value_serde=value_serde)

    def to(
        self, topic: str, *, key_serde: SerdeLike[K] | None = None, value_serde: SerdeLike[V] | None = None
    ) -> None:
        """Write the records to `topic`, which must exist. Keys are partitioned as by Kafka's Java producer.

        Each task's records without a key go to one partition, so they stay in order.

        `None` is written as null. If no serde is given or inherited, bytes and strings are written as they
        are, and everything else as JSON.
        """
        flow = self._flow.with_serdes(key_serde, value_serde)
        flow.at(sink_node(None, topic, (flow.node,), flow.key_serde, flow.value_serde))

    def to_table(
        self,
        *,
        name: str | None = None,
        key_serde: SerdeLike[K] | None = None,
        value_serde: SerdeLike[V] | None = None,
    ) -> KTable[K, V]:
        """Treat the records as updates of a table: each replaces its key's row, and a null value deletes it.

        Keeps the rows in the store `name`. Repartitions if the stream is marked. Null keys are skipped.
        """
        return materialized_table(self._flow.with_serdes(key_serde, value_serde).by_key(), name)

    @overload
    def join(
        self,
        other: KTable[K, V2] | GlobalKTable[Any, V2],
        joiner: Callable[[V, V2], R],
        *,
        key: Callable[[K, V], Any] | None = None,
        strict: bool = False,
        name: str | None = None,
    ) -> "KStream[K, R]": ...

    @overload
    def join(
        self,
        other: "KStream[K, V2]",
        joiner: Callable[[V, V2], R],
        *,
        window: JoinWindow,
        name: str | None = None,
        key_serde: SerdeLike[K] | None = None,
        value_serde: SerdeLike[V] | None = None,
        other_value_serde: SerdeLike[V2] | None = None,
    ) -> "KStream[K, R]": ...

    def join(
        self,
        other: "KStream[K, V2] | KTable[K, V2] | GlobalKTable[Any, V2]",
        joiner: Callable[[V, V2], R],
        *,
        window: JoinWindow | None = None,
        key: Callable[[K, V], Any] | None = None,
        strict: bool = False,
        name: str | None = None,
        key_serde: SerdeLike[K] | None = None,
        value_serde: SerdeLike[V] | None = None,
        other_value_serde: SerdeLike[V2] | None = None,
    ) -> "KStream[K, R]":
        """Inner join by key: emit `joiner(value, other_value)` for each pair of matching records.

        - With a `KStream`, records match within `window`. Both sides are stored.
        - With a `KTable`, each record meets its key's row as it was at the record's time. If the table's
          history does not reach back that far, it meets the oldest known row. Updates emit nothing.
        - With a `GlobalKTable`, each record meets the current row of any `key`, with no repartition.

        In the first two cases, a stream is repartitioned if it is marked or its key serde partitions
        differently from the other side's, and both topics must have the same partition count. Records with a
        null value or a null join key are skipped.
        Example: `orders.join(payments, lambda order, payment: (order, payment), window=JoinWindow(600))`

        Args:
            window: Required for a stream, and not allowed for a table.
            key: For a global table, `key(key, value)` returns the key to look up.
            strict: For a `KTable`, never meet a row that is newer than the record.
            name: Names the step and its repartition topic. A join of two streams names its stores and topics
                `<name>-left` and `<name>-right`.
            key_serde: For two streams, how the keys are stored.
            value_serde: For two streams, how this stream's values are stored.
            other_value_serde: For two streams, how the other stream's values are stored.
        """
        return self._join(
            "join", other, joiner, window, key, strict, name, key_serde, value_serde, other_value_serde
        )

    @overload
    def left_join(
        self,
        other: KTable[K, V2] | GlobalKTable[Any, V2],
        joiner: Callable[[V, V2 | None], R],
        *,
        key: Callable[[K, V], Any] | None = None,
        strict: bool = False,
        name: str | None = None,
    ) -> "KStream[K, R]": ...

    @overload
    def left_join(
        self,
        other: "KStream[K, V2]",
        joiner: Callable[[V, V2 | None], R],
        *,
        window: JoinWindow,
        name: str | None = None,
        key_serde: SerdeLike[K] | None = None,
        value_serde: SerdeLike[V] | None = None,
        other_value_serde: SerdeLike[V2] | None = None,
    ) -> "KStream[K, R]": ...

    def left_join(
        self,
        other: "KStream[K, V2] | KTable[K, V2] | GlobalKTable[Any, V2]",
        joiner: Callable[[V, V2 | None], R],
        *,
        window: JoinWindow | None = None,
        key: Callable[[K, V], Any] | None = None,
        strict: bool = False,
        name: str | None = None,
        key_serde: SerdeLike[K] | None = None,
        value_serde: SerdeLike[V] | None = None,
        other_value_serde: SerdeLike[V2] | None = None,
    ) -> "KStream[K, R]":
        """Like `join`, and also emit `joiner(value, None)` for each record of this stream with no match.

        In a join of two streams, that result is emitted when the record's window closes. A record with a null
        join key gets it at once. Null values are skipped.
        """
        return self._join(
            "left_join", other, joiner, window, key, strict, name, key_serde, value_serde, other_value_serde
        )

    def outer_join(
        self,
        other: "KStream[K, V2]",
        joiner: Callable[[V | None, V2 | None], R],
        *,
        window: JoinWindow,
        name: str | None = None,
        key_serde: SerdeLike[K] | None = None,
        value_serde: SerdeLike[V] | None = None,
        other_value_serde: SerdeLike[V2] | None = None,
    ) -> "KStream[K, R]":
        """Like `left_join` with a stream, but unmatched records of both streams are joined with `None`."""
        return self._join(
            "outer_join", other, joiner, window, None, False, name, key_serde, value_serde, other_value_serde
        )

    def late(self, side: Literal["left", "right"] | None = None) -> "KStream[K, Any]":
        """On the result of a join of two streams: the input records that came too late to meet every match.

        They are unchanged, and have still joined the records that remained. `side` chooses one input: "left"
        is the stream whose join method was called. For windows, see `KWindowedStream.late`.
        Example: `orders.join(payments, settle, window=JoinWindow(600)).late("right").to("late-payments")`
        """
        first, *others = map(KStream[K, Any], late_for_join(self._flow, side))
        return first.merge(*others) if others else first

    def _join(
        self,
        kind: Literal["join", "left_join", "outer_join"],
        other: object,
        joiner: Callable[[Any, Any], R],
        window: JoinWindow | None,
        key: Callable[[K, V], Any] | None,
        strict: bool,
        name: str | None,
        key_serde: SerdeLike[K] | None,
        value_serde: SerdeLike[V] | None,
        other_value_serde: SerdeLike[Any] | None,
    ) -> "KStream[K, R]":
        if strict and not isinstance(other, KTable):
            raise ConfigurationError(
                f"strict= is for a KTable, whose rows have a history, and this is a {type(other).__name__}: "
                "do without it, or join builder.table(...)"
            )
        if isinstance(other, KStream):
            if key is not None:
                raise ConfigurationError(
                    "key= is for a global table; to join a stream by it, use select_key first"
                )
            left = self._flow.with_serdes(key_serde, value_serde)
            right = other._flow.with_serdes(key_serde, other_value_serde)
            return KStream(join_streams(kind, left, right, joiner, window, name))
        if kind == "outer_join" or window or key_serde or value_serde or other_value_serde:
            raise ConfigurationError(
                f"outer_join, a window and serdes are for joining two streams, and this is a "
                f"{type(other).__name__}: do without them, or use to_stream()"
            )
        return KStream(
            join_table(self._flow, other, joiner, key, name, left=kind == "left_join", strict=strict)
        )

    def _process(self, kind: str, processor: Supplier, stores: Iterable[str], name: str | None) -> Flow:
        declared = declared_stores(self._flow.topology, stores)
        node = processor_node(kind, optional_name(name), processor, (self._flow.node,), declared)
        return self._flow.at(node).new_values()
