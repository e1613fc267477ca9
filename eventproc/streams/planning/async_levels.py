"""Finds the steps of a stage that have to wait for the results of `map_values_async`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import isasyncgenfunction, isgeneratorfunction
from typing import Any, NamedTuple

from eventproc.model.checks import whole_number
from eventproc.model.errors import ConfigurationError
from eventproc.streams.planning.graph import Node, Sink, check_arguments
from eventproc.streams.planning.plan import Plan

_MAX_CONCURRENCY = 10_000


@dataclass(frozen=True, eq=False, kw_only=True)
class AsyncMap(Node):
    function: Callable[[Any], Any]
    concurrency: int


def async_map(parent: Node, function: Callable[[Any], Any], concurrency: int) -> AsyncMap:
    kind = "map_values_async"
    if isgeneratorfunction(function) or isasyncgenfunction(function):
        raise ConfigurationError(f"{kind} takes a function that returns one value, and this one yields")
    check_arguments(kind, function, "value", may_be_async=True)
    limit = whole_number("concurrency", concurrency, 1, _MAX_CONCURRENCY)
    return AsyncMap(kind=kind, parents=(parent,), functions=(function,), function=function, concurrency=limit)


class Levels(NamedTuple):
    #: For each node, through how many queues its records have come.
    of: dict[Node, int]
    #: Whether steps before and after a call share a store, so that no record may start before the last ends.
    one_at_a_time: bool


def async_levels(plan: Plan, nodes: Sequence[Node]) -> Levels:
    """`nodes` are one stage's, parents first. Steps that share a store or a sink's topic get one level."""
    if not (calls := sum(isinstance(node, AsyncMap) for node in nodes)):
        return Levels(dict.fromkeys(nodes, 0), one_at_a_time=False)
    groups: defaultdict[object, list[Node]] = defaultdict(list)
    for node in nodes:
        for shared in [node.topic] if isinstance(node, Sink) else node.local_stores:
            groups[shared].append(node)
        if node.ignores_records:  # a window beside it gives it its records
            groups[node] += [node, *(it for it in nodes if it.stores and it.parents == node.parents)]
    levels = _after_parents(plan, nodes, {})
    while max(levels.values()) <= calls:
        least = dict(levels)
        for group in groups.values():
            least |= dict.fromkeys(group, max(least[node] for node in group))
        if least == levels:
            return Levels(levels, one_at_a_time=False)
        levels = _after_parents(plan, nodes, least)
    return Levels(_after_parents(plan, nodes, {}), one_at_a_time=True)


def _after_parents(plan: Plan, nodes: Sequence[Node], least: dict[Node, int]) -> dict[Node, int]:
    levels: dict[Node, int] = {}
    for node in nodes:
        parents = () if plan.topic_read_by(node) else node.parents
        found = (levels[each] + isinstance(each, AsyncMap) for each in parents if each in levels)
        levels[node] = max([least.get(node, 0), *found])
    return levels
