"""Orders an app's inputs by how far they are from the topics that only others write."""

from collections import defaultdict

from eventproc.streams.planning.graph import Sink
from eventproc.streams.planning.ordering import Ordering, reachable
from eventproc.streams.planning.plan import Plan


def input_levels(plan: Plan, ordering: Ordering) -> list[list[str]]:
    """The app fills each level's topics from earlier levels. A user's topic in a loop is in the first."""
    written = {node: node.topic for node in plan.nodes if isinstance(node, Sink)}
    edges = [
        (source, topic)
        for node, topic in [*written.items(), *plan.repartitions.items()]
        for source in ordering.inputs_of(node)
    ]
    feeds, fed_by = reachable(edges), defaultdict[str, set[str]](set)
    for source, topic in edges:
        if not (topic in plan.sources and topic in feeds[topic]):
            fed_by[topic].add(source)
    left, levels = {topic for stage in plan.stages for topic in stage.inputs}, []
    while left:
        levels.append(level := sorted(topic for topic in left if left.isdisjoint(fed_by[topic])))
        left.difference_update(level)
    return levels
