"""Grouped streams, with and without windows, and their aggregates."""

from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, final

from eventproc.model.copies import copier, copy_of, sharer
from eventproc.model.errors import ConfigurationError
from eventproc.model.plain_data import Windowed
from eventproc.model.serde import SerdeLike
from eventproc.model.serde_forms import layout_of
from eventproc.model.serdes import Serdes
from eventproc.streams.dsl.flow import Flow
from eventproc.streams.dsl.late import LateSource
from eventproc.streams.dsl.table import KTable, aggregated
from eventproc.streams.operators import time_windows
from eventproc.streams.operators.late import LateChannel
from eventproc.streams.operators.sessions import Merger, Sessions
from eventproc.streams.operators.sliding_windows import sliding
from eventproc.streams.operators.tables import Adder, aggregating, counting, reducing
from eventproc.streams.operators.window_rows import WindowCodec, WindowView
from eventproc.streams.planning.graph import StoreSpec, optional_name
from eventproc.streams.planning.sharing import needs_copies
from eventproc.streams.records import A, Forward, K, V
from eventproc.streams.windows import Windows

if TYPE_CHECKING:
    from eventproc.streams.dsl.stream import KStream

_OPERATORS = {
    "tumbling": time_windows.tumbling,
    "hopping": time_windows.hopping,
    "sliding": sliding,
}


@final
class KGroupedStream(Generic[K, V]):
    """A stream grouped by key. Get one from `KStream.group_by` or `group_by_key`.

    Each aggregate keeps a total per key in a store, emits every update, and does not repartition again.
    Records with a null key or value are skipped. A total of `None` deletes the key's row.

    `name` names the store, so that `StreamsApp.store(name)` can read it and edits of the topology cannot
    rename it. `key_serde` and `value_serde` say how the keys and totals are stored.
    """

    def __init__(self, flow: Flow) -> None:
        self._flow = flow

    def windowed_by(self, windows: Windows, final: bool = False) -> "KWindowedStream[K, V]":
        """Aggregate per key and event-time window. Example: `.windowed_by(Windows.tumbling(60)).count()`

        With `final=True`, each window is emitted once, when it closes, instead of on every update.
        """
        return KWindowedStream(self._flow, windows, final)

    def count(
        self,
        *,
        name: str | None = None,
        key_serde: SerdeLike[K] | None = None,
        value_serde: SerdeLike[int] | None = None,
    ) -> KTable[K, int]:
        """Count the records of each key. The counts are stored with `Serdes.long` by default."""
        flow = replace(self._flow, value_serde=Serdes.long).with_serdes(key_serde, value_serde)
        return aggregated(flow, "count", counting, name)

    def reduce(
        self,
        reducer: Callable[[V, V], V],
        *,
        name: str | None = None,
        key_serde: SerdeLike[K] | None = None,
        value_serde: SerdeLike[V] | None = None,
    ) -> KTable[K, V]:
        """Combine each key's values with `reducer(total, value)`. The first value is the first total.

        Example: `amounts.group_by_key().reduce(operator.add, name="totals")`
        """
        flow = self._flow.reduced(key_serde, value_serde)
        return aggregated(flow, "reduce", reducing(reducer), name, reducer)

    def aggregate(
        self,
        initializer: Callable[[], A],
        aggregator: Callable[[K, V, A], A],
        *,
        name: str | None = None,
        key_serde: SerdeLike[K] | None = None,
        value_serde: SerdeLike[A] | None = None,
    ) -> KTable[K, A]:
        """Fold each key's values with `aggregator(key, value, total)`, starting from `initializer()`.

        Example: `pages.group_by_key().aggregate(set, lambda user, page, seen: seen | {page})`
        """
        flow = self._flow.new_values().with_serdes(key_serde, value_serde)
        add = aggregating(initializer, aggregator)
        return aggregated(flow, "aggregate", add, name, initializer, aggregator)


@final
class KWindowedStream(Generic[K, V]):
    """A stream grouped by key and window. Get one from `KGroupedStream.windowed_by`.

    Each aggregate keeps a total per key and window in a store, does not repartition again, and returns a
    table keyed by `Windowed(key, start, end)`. Records with a null key or value are skipped. Late records,
    whose windows have closed, go to `late`. A total of `None` is a deletion, and has no final result.

    `name` names the store, for `StreamsApp.store(name)`. `key_serde` is for the key inside `Windowed`.
    """

    def __init__(self, flow: Flow, windows: Windows, final: bool) -> None:
        if not isinstance(windows, Windows):
            raise ConfigurationError(
                f"windowed_by takes Windows, such as Windows.tumbling(60), and not a {type(windows).__name__}"
            )
        self._flow = flow
        self._shape, self._timeouts = windows._shape, windows._timeouts  # noqa: SLF001
        self._final = bool(final)
        self._late = LateChannel()

    def late(self) -> "KStream[K, V]":
        """Return the records that came after a window of theirs had closed, unchanged and each once.

        That includes a record that other hopping or sliding windows have still taken. Also call an aggregate
        on this same windowed stream. Does not mark the stream. Example: `windowed.late().to("too-late")`
        """
        from eventproc.streams.dsl.stream import KStream  # which imports this module

        return KStream(LateSource(self._flow, self._late).records())

    def count(
        self,
        *,
        name: str | None = None,
        key_serde: SerdeLike[K] | None = None,
        value_serde: SerdeLike[int] | None = None,
    ) -> KTable[Windowed[K], int]:
        """Count the records of each key and window. The counts are stored with `Serdes.long` by default."""
        flow = replace(self._flow, value_serde=Serdes.long).with_serdes(key_serde, value_serde)
        return self._aggregated(flow, "count", counting, lambda _, one, other: one + other, name)

    def reduce(
        self,
        reducer: Callable[[V, V], V],
        *,
        name: str | None = None,
        key_serde: SerdeLike[K] | None = None,
        value_serde: SerdeLike[V] | None = None,
    ) -> KTable[Windowed[K], V]:
        """Combine each window's values with `reducer(total, value)`, which also merges two sessions."""
        flow, add = self._flow.reduced(key_serde, value_serde), reducing(reducer)
        return self._aggregated(flow, "reduce", add, lambda _, one, other: reducer(one, other), name, reducer)

    def aggregate(
        self,
        initializer: Callable[[], A],
        aggregator: Callable[[K, V, A], A],
        merger: Callable[[K, A, A], A] | None = None,
        *,
        name: str | None = None,
        key_serde: SerdeLike[K] | None = None,
        value_serde: SerdeLike[A] | None = None,
    ) -> KTable[Windowed[K], A]:
        """Fold each window's values with `aggregator(key, value, total)`, starting from `initializer()`.

        Session windows require `merger(key, earlier_total, later_total)`, because a record can join two
        sessions into one. Other windows do not accept it.
        """
        if (merger is None) == (self._shape.kind == "session"):
            raise ConfigurationError(
                "a record can join two sessions into one: pass merger(key, earlier_total, later_total)"
                if merger is None
                else "only sessions are ever merged: leave out the merger"
            )
        flow = self._flow.new_values().with_serdes(key_serde, value_serde)
        functions = (initializer, aggregator) if merger is None else (initializer, aggregator, merger)
        add = aggregating(initializer, aggregator)
        return self._aggregated(flow, "aggregate", add, merger, name, *functions)

    def _aggregated(
        self, flow: Flow, kind: str, add: Adder, merge: Merger | None, name: str | None, *functions: Any
    ) -> KTable[Any, Any]:
        assert flow.partitioned_by is not None
        shape = self._shape
        codec = WindowCodec(shape, flow.keys, flow.values)
        # With the shape in its name, a store keeps that name when other windows of the stream are added.
        described = f"{kind}-{shape}" + "-final" * self._final
        spec = StoreSpec(
            kind=described,
            name=optional_name(name),
            layout=layout_of(described, flow.keys, flow.values),
            partitioned_by=flow.partitioned_by,
            view=partial(WindowView, codec),
        )
        repeats = shape.kind != "tumbling"
        copies = repeats and needs_copies(*functions)
        if copies:
            merge = merge and _on_own_key(merge)
        # Several aggregates of these windows find the same records late, so only the first passes them on.
        late, self._late.has_finder = None if self._late.has_finder else self._late, True
        aggregation = time_windows.WindowAggregation(
            spec, codec, self._timeouts, add, copier if copies else sharer, self._final, late
        )
        make: Callable[..., Forward]
        if shape.kind == "session":
            assert merge is not None
            make, size = partial(Sessions, aggregation, merge), None
        else:
            make, size = partial(_OPERATORS[shape.kind], aggregation), timedelta(milliseconds=shape.size)
        holds_back = self._final or shape.kind == "session"
        flow = flow.then(
            f"{shape.kind}_{kind}",
            make,
            *functions,
            name=name,
            stores=(spec,),
            holds_back=holds_back,
            grace=self._timeouts.grace,
            shares="key" if repeats else None,
        )
        keys = Serdes.windowed(flow.key_serde, size) if flow.key_serde else None
        return KTable(replace(flow, key_serde=keys, partitioned_by=None))


def _on_own_key(merge: Merger) -> Merger:
    return lambda key, earlier, later: merge(copy_of(key), earlier, later)
