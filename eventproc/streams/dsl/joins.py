"""Adds the steps that join a stream, and the repartitions that they need."""

from dataclasses import replace
from functools import partial
from typing import Any

from eventproc.model.errors import ConfigurationError
from eventproc.streams.dsl.flow import Flow
from eventproc.streams.dsl.table import GlobalKTable, KTable
from eventproc.streams.graph import optional_name
from eventproc.streams.operators import tables
from eventproc.streams.operators.stateless import Function
from eventproc.streams.serdes import Serde, place_alike


def join_table(
    flow: Flow, other: object, joiner: Function, key_of: Function | None, name: str | None, *, left: bool
) -> Flow:
    if isinstance(other, GlobalKTable):
        flow.check_same_builder(replace(flow, topology=other._topology))
        rows = other._rows
    elif isinstance(other, KTable):
        if key_of is not None:
            raise ConfigurationError(
                "key= is for a global table; to join a KTable by it, use select_key first"
            )
        flow.check_same_builder(other._flow)
        _, rows = other._kept()
        flow = placed_as(flow, rows.spec.placed_by, name)
    else:
        raise ConfigurationError(f"a stream joins a stream or a table, and not a {type(other).__name__}")
    make, functions = partial(tables.look_up, rows, joiner, key_of, left), [joiner, *filter(None, [key_of])]
    return flow.then("join", make, *functions, name=optional_name(name), stores=(rows.spec,)).new_values()


def placed_as(flow: Flow, serde: Serde[Any], name: str | None) -> Flow:
    """Repartition unless the keys already lie where `serde` puts them."""
    if place_alike(flow.placed_by, serde):
        return flow
    return replace(replace(flow, key_serde=serde).repartitioned(name), key_serde=flow.key_serde)
