"""Adds the steps that join a stream, and the repartitions that they need."""

# The DSL's classes are public, and use each other's private fields by design.
# ruff: noqa: SLF001

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from eventproc.model.errors import ConfigurationError
from eventproc.model.serde import Serde
from eventproc.model.serde_forms import layout_of, same_partitioning
from eventproc.streams.dsl.flow import Flow
from eventproc.streams.dsl.late import LateSource
from eventproc.streams.dsl.table import GlobalKTable, KTable, past_of
from eventproc.streams.operators import table_join
from eventproc.streams.operators.late import LateChannel
from eventproc.streams.operators.stateless import Function
from eventproc.streams.operators.stream_join import JoinSide, StreamJoin, tag_side
from eventproc.streams.planning.graph import LookUp, Operator, StoreSpec, check_functions, optional_name
from eventproc.streams.windows import JoinWindow


@dataclass(frozen=True, eq=False, kw_only=True)
class _StreamJoinNode(Operator):
    late: dict[str, LateSource]


def join_table(
    flow: Flow,
    other: object,
    joiner: Function,
    key_of: Function | None,
    name: str | None,
    *,
    left: bool,
    strict: bool,
) -> Flow:
    if isinstance(other, GlobalKTable):
        flow.check_same_builder(other._topology)
        make = partial(table_join.join_global, other._store, joiner, key_of, left)
        functions, stores = [joiner, *filter(None, [key_of])], (other._store.spec,)
        return flow.then("join", make, *functions, name=optional_name(name), stores=stores).new_values()
    if not isinstance(other, KTable):
        raise ConfigurationError(f"a stream joins a stream or a table, and not a {type(other).__name__}")
    if key_of is not None:
        raise ConfigurationError("key= is for a global table; to join a KTable by it, use select_key first")
    flow.check_same_builder(other._flow.topology)
    past, rows = past_of(other)
    flow = _copartitioned(flow, rows.spec.partitioned_by, name)
    return looked_up(flow, past, joiner, name, left=left, strict=strict)


def looked_up(
    flow: Flow, past: table_join.Past, joiner: Function, name: str | None, *, left: bool, strict: bool = False
) -> Flow:
    """Add the step that joins each record with the row of its time. The two must be co-partitioned."""
    check_functions("join", joiner)
    assert flow.partitioned_by
    step = LookUp(
        kind="join",
        name=optional_name(name),
        parents=(flow.node,),
        stores=past.stores,
        functions=(joiner,),
        key_serde=flow.partitioned_by,
        value_serde=flow.values,
        make=partial(table_join.join_table, past, joiner, left, strict),
    )
    return flow.at(step).new_values()


def join_streams(
    kind: Literal["join", "left_join", "outer_join"],
    left: Flow,
    right: Flow,
    joiner: Function,
    window: object,
    name: str | None,
) -> Flow:
    if not isinstance(window, JoinWindow):
        raise ConfigurationError(
            "two streams are joined within a window: pass window=JoinWindow(seconds), or use to_table()"
        )
    left.check_same_builder(right.topology)
    check_functions(kind, joiner)
    keys = left.partitioned_by or right.partitioned_by or (left if left.key_serde else right).keys
    late: dict[str, LateSource] = {}

    def add_side(number: int, flow: Flow, after: int, keeps_unmatched: bool) -> tuple[Flow, JoinSide]:
        """Each side has its own store, named for its role, so that swapped sides never share state."""
        role = ("left", "right")[number]
        own_name = optional_name(optional_name(name) and f"{name}-{role}")
        described = f"{kind}-{window._before}-{window._after}-{role}"
        layout = layout_of(described, keys, flow.values)
        spec = StoreSpec(kind=described, name=own_name, layout=layout, partitioned_by=keys)
        flow = _copartitioned(flow, keys, own_name)
        late[role] = LateSource(flow, LateChannel(has_finder=True))
        tagged = flow.then(f"{role}_side", partial(tag_side, number), stores=(spec,))
        return tagged, JoinSide(spec, flow.values, after, keeps_unmatched, late[role].channel)

    left, left_side = add_side(0, left, window._after, kind != "join")
    right, right_side = add_side(1, right, window._before, kind == "outer_join")
    step = _StreamJoinNode(
        late=late,
        kind=kind,
        name=name,
        parents=(left.node, right.node),
        stores=(left_side.spec, right_side.spec),
        functions=(joiner,),
        holds_back=kind != "join",
        grace=window._timeouts.grace,
        shares="key",
        make=partial(StreamJoin, (left_side, right_side), keys, window._timeouts, joiner),
    )
    return replace(left.at(step), key_serde=left.key_serde or right.key_serde).new_values()


def late_for_join(joined: Flow, side: object) -> list[Flow]:
    """Return the late records of one side of a join of two streams, or with None those of each."""
    if not isinstance(joined.node, _StreamJoinNode):
        raise ConfigurationError(
            "only windows make records late: call late() on what windowed_by returns, or directly on the "
            "result of a join of two streams"
        )
    if side not in (None, "left", "right"):
        raise ConfigurationError(f"side must be 'left', 'right' or None for both, not {side!r}")
    return [source.records() for role, source in joined.node.late.items() if side in (None, role)]


def _copartitioned(flow: Flow, serde: Serde[Any], name: str | None) -> Flow:
    """Repartition by `serde`, unless the records are already partitioned that way."""
    if same_partitioning(flow.partitioned_by, serde):
        return flow
    return replace(replace(flow, key_serde=serde).repartitioned(name), key_serde=flow.key_serde)
