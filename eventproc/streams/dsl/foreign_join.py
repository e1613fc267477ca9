"""Adds the steps, stores and repartitions of a foreign-key join."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import Any

from msgspec import msgpack

from eventproc.model.errors import ConfigurationError
from eventproc.model.serde import Serde, built_in
from eventproc.model.serde_forms import for_stored_keys, format_name, layout_of
from eventproc.streams.dsl.flow import Flow
from eventproc.streams.engine.step import Step
from eventproc.streams.operators.foreign_join import ForeignJoin, Reply, Request, Side
from eventproc.streams.operators.stateless import Function
from eventproc.streams.planning.graph import (
    Operator,
    StoreSpec,
    check_arguments,
    check_functions,
    optional_name,
)


def with_key(foreign_key: Function) -> Function:
    """Return a function of a key and a value, for one that takes either these or only the value."""
    check_functions("foreign_key", foreign_key)
    try:
        signature(foreign_key, follow_wrapped=False).bind("value")
    except ValueError:  # many built-ins have no signature
        pass
    except TypeError:
        check_arguments("foreign_key, unless it takes (value),", foreign_key, "key, value")
        return foreign_key
    return lambda _, value: foreign_key(value)


def join_by_foreign_key(
    left: Flow,
    right: Flow,
    joiner: Function,
    finder: Callable[[Step], Function],
    name: str | None,
    *functions: Function,
    keeps_left: bool,
) -> Flow:
    """Return the result's updates. `finder` makes the function from a left key and row to the foreign key.

    `functions` are the user's that it calls.
    """
    if left.partitioned_by is None or right.partitioned_by is None:
        raise ConfigurationError(
            "a windowed table cannot be joined, as those rows would never expire: go on from to_stream()"
        )
    # The result is partitioned as the left table is, so that the two can be joined again.
    sides = Side(for_stored_keys(left.partitioned_by), left.values), Side(right.keys, right.values)
    own, foreign = (built_in(format_name(side.keys), bytes, bytes) for side in sides)
    of_left, of_right = layout_of("rows", *sides[0]), layout_of("rows", *sides[1])
    kind = "foreign-left-join" if keeps_left else "foreign-join"
    latest = StoreSpec(
        kind="foreign-join",
        name=optional_name(name) and f"{name}-foreign",
        layout=f"{kind} 1 of {of_left} and {of_right}",
        partitioned_by=own,
    )

    def part(role: str, keys: Serde[Any]) -> StoreSpec:
        return replace(latest, kind=role, name=None, part_of=latest, partitioned_by=keys, mirrors_table=True)

    stores = part("keys", left.partitioned_by), part("left", foreign), part("right", foreign)
    join = ForeignJoin(*sides, keeps_left, *stores, latest)

    request = partial(join.request, finder)
    requests = left.then("foreign_key", request, *functions, stores=(join.foreign_keys,))
    requests = _sent(requests, foreign, _messages(f"requests 1 for {of_left}", Request))
    requests = requests.then("subscribe", join.subscribe, stores=(join.subscriptions,))
    # The right table is always sent on, so that the replying stage has no other steps. See `Node.resumes`.
    rows = right.then("foreign_row", join.serialize_right)
    rows = _sent(rows, foreign, built_in(format_name(right.values), bytes, bytes))
    used = join.right_rows, join.subscriptions
    rows = rows.at(
        Operator(kind="reply_to_all", parents=(rows.node,), stores=used, make=join.update_right, resumes=True)
    )
    replies = requests.then("reply", join.reply, stores=(join.right_rows,)).merged("replies", rows)
    replies = _sent(replies, own, _messages(f"replies 1 for {of_left} and {of_right}", Reply))
    result = replies.then("join", partial(join.resolve, joiner), joiner, stores=(latest,))
    return replace(left, node=result.node, partitioned_by=sides[0].keys).new_values()


def _sent(flow: Flow, keys: Serde[Any], values: Serde[Any]) -> Flow:
    return replace(flow, key_serde=keys, value_serde=values).repartitioned()


def _messages(name: str, kind: type) -> Serde[Any]:
    return built_in(name, msgpack.encode, msgpack.Decoder(kind).decode)
