"""Adds a repartition behind a source whose keys are not in the partitions where their state is."""

import hashlib
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from eventproc.model.serde import built_in
from eventproc.model.serde_forms import for_stored_keys
from eventproc.streams.planning.graph import Node, Operator, Repartition, Source
from eventproc.streams.records import Forward

_MAX_TOPIC = 80


def stateful_sources(nodes: Sequence[Node]) -> list[Source]:
    """The sources whose records reach a store with no repartition on the way."""
    found: set[Node] = set()
    for node in reversed(nodes):
        if (node.local_stores or node in found) and not isinstance(node, Repartition):
            found.update(node.parents)
    return [node for node in nodes if isinstance(node, Source) and node in found]


def with_moves(nodes: Sequence[Node], topics: Collection[str]) -> tuple[list[Node], dict[Node, Node]]:
    """Return the nodes with these topics repartitioned, and the node that now gives each one's output."""
    moved = {source for source in stateful_sources(nodes) if source.topic in topics}
    result, outputs, uses = list[Node](), dict[Node, Node](), Counter[str]()
    for node in nodes:
        parents = tuple(outputs[parent] for parent in node.parents)
        result.append(node if parents == node.parents else replace(node, parents=parents))
        if isinstance(node, Source) and node in moved and not node.rows:
            # The record's own bytes go on, since a serde that reads a topic need not be able to write it.
            result.append(Operator(kind="as_read", parents=(node,), make=_as_read))
            source, values = node, built_in("bytes", bytes, node.value_serde.deserialize)
        elif parents and isinstance(first := parents[0], Source) and first in moved and first.rows:
            source, values = first, first.rows
        else:
            outputs[node] = result[-1]
            continue
        uses[source.topic] += 1
        outputs[node] = Repartition(
            kind="place",
            name=_name(source.topic, uses[source.topic]),
            parents=(result[-1],),
            key_serde=for_stored_keys(source.key_serde),
            value_serde=values,
            moves=source,
        )
        result.append(outputs[node])
    return result, outputs


def _as_read(step: Any, forward: Forward) -> Forward:
    context = step.context
    return lambda key, _, timestamp: forward(key, context.event and context.event.body, timestamp)


def _name(topic: str, number: int) -> str:
    if len(topic) > _MAX_TOPIC:
        topic = f"{topic[:_MAX_TOPIC]}-{hashlib.sha256(topic.encode()).hexdigest()[:8]}"
    return f"{topic}-placed" + f"-{number}" * (number > 1)
