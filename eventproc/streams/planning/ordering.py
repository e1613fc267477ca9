"""Decides which topics are merged by order time, and how a stage's inputs wait for each other.

docs/internals/event-time.md explains the mechanism.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from eventproc.streams.planning.graph import (
    OTHER_PROGRAMS,
    LookUp,
    Node,
    Repartition,
    Sink,
    Source,
    Writers,
    copied_source,
)
from eventproc.streams.planning.plan import Plan, connected
from eventproc.streams.windows import DEFAULT_GRACE_MS

#: A lead that puts all of an input's records before those of other inputs.
AHEAD = 1 << 56


def watermark_topic(application_id: str) -> str:
    return f"{application_id}-watermarks"


class Ordering:
    def __init__(self, plan: Plan, once_ordered: Collection[str] = (), *, exactly_once: bool = False) -> None:
        """Topics in `once_ordered` stay ordered, since records past their positions may be processed."""
        self._plan = plan
        self._readers: defaultdict[str, list[Node]] = defaultdict(list)
        #: For each node, the topics of its stage whose records reach it.
        self.fed_by: dict[Node, set[str]] = {}
        for node in plan.nodes:
            if topic := plan.topic_read_by(node):
                self._readers[topic].append(node)
            inherited = (each for parent in node.parents for each in self.fed_by[parent])
            self.fed_by[node] = {topic} if topic else set(inherited)
        self._written: dict[Node, str] = {
            node: node.topic if isinstance(node, Sink) else plan.repartitions[node]
            for node in plan.nodes
            if isinstance(node, Sink | Repartition) and not plan.transient
        }
        #: Each join with a table, with each step that fills one of its stores.
        self._look_ups = [
            (node, plan.owners[store])
            for node in plan.nodes
            if isinstance(node, LookUp)
            for store in node.stores
        ]
        self._find_order_sensitive()

        #: Who writes each ordered input, and each ordered topic of other apps that leads to one.
        self.writers: dict[str, Writers] = {}
        for node in plan.nodes:
            if isinstance(node, Source) and node.topic in node.upstream and node in self._sensitive:
                self.writers |= node.upstream
        edges = [(each, topic) for node, topic in self._written.items() for each in self._from(node)]
        feeds, loops = reachable(edges), self._written_loops(edges)
        own = {
            topic
            for topic in self._readers.keys() & self._written.values()
            if topic in once_ordered or not self._sensitive.isdisjoint(self._readers[topic])
            if topic not in feeds[topic] and topic not in loops  # a loop has no order
        }
        self.writers |= dict.fromkeys(own, Writers((plan.application_id,)))
        for topic in self._readers.keys() & set(once_ordered):
            self.writers.setdefault(topic, Writers((), (plan.application_id, OTHER_PROGRAMS)))
        #: The inputs that are merged by order time.
        self.inputs = self.writers.keys() & self._readers.keys()
        #: The sinks and repartitions that give their records an order time, with their topics.
        self.sinks = {
            node: topic
            for node, topic in self._written.items()
            if topic in own or (isinstance(node, Sink) and node.publishes_watermarks)
        }
        #: Where the app's tasks publish their watermarks, if they do. Exactly once, they always do, since a
        #: watermark has its transaction's positions and Kafka expires those of a group.
        self.topic = None
        if (self.inputs or self.sinks or exactly_once) and not plan.transient:
            self.topic = watermark_topic(plan.application_id)
        #: The tables that are looked up, and that other programs write, with the inputs that bring each.
        self.loaded_tables: dict[Source, set[str]] = {}
        #: By how many milliseconds each input is processed ahead of the others of its stage.
        self.leads = self._leads()
        self._order_stages()
        #: For each feedback input, the tables that it has to wait for. None of them waits for feedback.
        self.awaited = {
            topic: {
                other
                for other in stage.inputs
                if self.leads[other] > self.leads[topic]
                and not any(other in feeds[it] for it in self.feedback)
            }
            for stage in plan.stages
            for topic in self.feedback.intersection(stage.inputs)
        }

    def inputs_of(self, sink: Node) -> list[str]:
        return sorted(self._from(sink))

    def _from(self, sink: Node) -> set[str]:
        return {topic for parent in sink.parents for topic in self.fed_by[parent]}

    def _find_order_sensitive(self) -> None:
        """Find the nodes for which the order of their output can change a result."""
        plan = self._plan
        self._sensitive: set[Node] = set()
        #: The nodes from which records only flow out, through stateless steps.
        final: set[Node] = set()
        for node in reversed(plan.nodes):
            children, topic = plan.children[node], self._written.get(node)
            passes_time = topic in self._readers or (isinstance(node, Sink) and node.publishes_watermarks)
            leaves = final.issuperset(children)
            if leaves and not (node.local_stores or node.sets_timestamps or passes_time):
                final.add(node)
            if plan.transient:
                matters = not leaves
            else:
                crosses = any(isinstance(child, Repartition) for child in children)
                stateful = bool(node.local_stores)
                matters = not children or crosses or stateful or not self._sensitive.isdisjoint(children)
            if (matters or node.sets_timestamps) and not (node.commutative and leaves):
                self._sensitive.add(node)

    def _leads(self) -> dict[str, int]:
        """A table is read ahead of the streams that look it up, as its updates may be out of order."""
        plan, needs = self._plan, list[tuple[str, str, int]]()
        meetings = connected(filter(None, self.fed_by.values()))
        #: Topics whose records meet in one step are merged by time, and so share a lead.
        group = {topic: min(meeting) for meeting in meetings for topic in meeting}
        for join, table in self._look_ups:
            source = copied_source(table)
            # Nothing limits the disorder in a table that other programs write.
            is_unlimited = source is not None and source.topic not in self.inputs
            if source and is_unlimited and source.topic not in plan.source_topics[join]:
                self.loaded_tables.setdefault(source, set()).update(self.fed_by[table])
            streams, tables = group[min(self.fed_by[join])], group[min(self.fed_by[table])]
            needs.append((streams, tables, DEFAULT_GRACE_MS + AHEAD * is_unlimited))
        behind, leads = reachable(need[:2] for need in needs), defaultdict[str, int](int)
        for _ in needs:
            for streams, tables, lead in needs:
                if streams not in behind[tables]:  # two that look each other up stay in step
                    leads[tables] = max(leads[tables], leads[streams] + lead)
        return {topic: leads[group[topic]] for topic in self._readers}

    def _written_loops(self, edges: list[tuple[str, str]]) -> set[str]:
        """The user's topics whose records lead to more of their own, also through a join with a table."""
        tables = defaultdict[Node, set[str]](set)
        for join, table in self._look_ups:
            tables[join] |= self.fed_by[table]
        used: dict[Node, set[str]] = {}
        for node in self._plan.nodes:
            used[node] = tables[node].union(*(used[parent] for parent in node.parents))
        feeds = reachable(
            [*edges, *((it, topic) for node, topic in self._written.items() for it in used[node])]
        )
        return {topic for topic in self._plan.sinks if topic in feeds[topic]}

    def _order_stages(self) -> None:
        stage_of = {topic: n for n, stage in enumerate(self._plan.stages) for topic in stage.inputs}
        edges = [
            (stage_of[source], stage_of[topic], topic)
            for node, topic in self.sinks.items()
            if topic in self.inputs
            for source in self._from(node)
        ]
        reaches = reachable((writer, reader) for writer, reader, _ in edges)
        stages = self._plan.stages
        #: The ordered inputs that depend on their own stage. Its other inputs must not wait for them.
        self.feedback = {
            topic
            for writer, reader, topic in edges
            if writer in reaches[reader] and len(stages[reader].inputs) > 1
        }
        numbers = sorted(range(len(stages)), key=lambda number: -len(reaches[number] | {number}))
        self.stages_upstream_first = [stages[number] for number in numbers]


def reachable(edges: Iterable[tuple[object, object]]) -> Mapping[object, set[object]]:
    found: defaultdict[object, set[object]] = defaultdict(set)
    for start, end in edges:
        added = {end} | found[end]
        found[start] |= added
        for reached in found.values():
            if start in reached:
                reached |= added
    return found
