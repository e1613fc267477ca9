"""Passes a record to a step's children, as a copy wherever one could otherwise change another's."""

from collections.abc import Collection, Mapping
from typing import Any

from eventproc.model.copies import IMMUTABLE, copy_of
from eventproc.model.plain_data import Windowed
from eventproc.streams.planning.graph import Node
from eventproc.streams.records import Forward


def connect(
    node: Node, children: Mapping[Node, Forward], exposed: Collection[Node]
) -> tuple[dict[Node, Forward], Forward]:
    """Return the function for each child, and the one for all. `exposed` nodes may change what they get."""
    guard = _with_own_key if node.shares == "key" else _with_own_record
    each = {
        child: guard(forward) if node.shares and child in exposed else forward
        for child, forward in children.items()
    }
    # The last child to look at it can have the original, as the others are done with it.
    last = next((child for child in reversed(each) if not child.ignores_records), None)
    forwards = [
        _with_own_record(children[child]) if child in exposed and child is not last else forward
        for child, forward in each.items()
    ]
    if len(forwards) == 1:
        return each, forwards[0]

    def to_all(key: Any, value: Any, timestamp: int) -> None:
        for forward in forwards:
            forward(key, value, timestamp)

    return each, to_all


def _with_own_record(forward: Forward) -> Forward:
    return lambda key, value, timestamp: forward(
        key if type(key) in IMMUTABLE else copy_of(key),
        value if type(value) in IMMUTABLE else copy_of(value),
        timestamp,
    )


def _with_own_key(forward: Forward) -> Forward:
    def process(key: Any, value: Any, timestamp: int) -> None:
        is_fixed = type(key[0] if type(key) is Windowed else key) in IMMUTABLE
        forward(key if is_fixed else copy_of(key), value, timestamp)

    return process
