"""Finds the steps whose records reach a user's function, which may change them in place."""

from typing import TypeVar

from eventproc.model.serde_forms import is_custom
from eventproc.streams.planning.graph import Node, Repartition, Sink
from eventproc.streams.planning.plan import Plan

_F = TypeVar("_F")
_MARK = "_eventproc_needs_no_copies"


def needs_no_copies(function: _F) -> _F:
    """Mark one of eventproc's own functions: it changes no key or value, and shares no total."""
    setattr(function, _MARK, True)
    return function


def needs_copies(*functions: object) -> bool:
    return any(getattr(function, _MARK, None) is not True for function in functions)


def exposed_nodes(plan: Plan) -> set[Node]:
    """The nodes that hand the objects which they get to the user's code, themselves or in a later step."""
    exposed: set[Node] = set()
    for node in reversed(plan.nodes):
        passes_on = not node.ignores_records and (plan.transient or not isinstance(node, Repartition))
        if (
            needs_copies(*node.functions)
            or (
                isinstance(node, Sink | Repartition)
                and any(map(is_custom, (node.key_serde, node.value_serde)))
            )
            or any("custom" in store.layout for store in node.stores)
            or (passes_on and not exposed.isdisjoint(plan.children[node]))
        ):
            exposed.add(node)
    return exposed
