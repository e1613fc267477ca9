"""Creates the running steps of one task from a plan, and tells each where its time comes from."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from eventproc.model.serde_forms import for_counting
from eventproc.streams.engine.call_queue import CallQueue
from eventproc.streams.engine.fan_out import connect
from eventproc.streams.engine.inputs import SourceStep, StageInput
from eventproc.streams.engine.payload_time import follow_payload
from eventproc.streams.engine.sinks import sink
from eventproc.streams.engine.stage import RunningStage
from eventproc.streams.engine.stamps import sender_number
from eventproc.streams.engine.step import Step, StepContext, Tick
from eventproc.streams.engine.stream_time import Origins, StreamTime, TimeSource
from eventproc.streams.engine.watermarks import Flow, Times, stage_name
from eventproc.streams.planning.async_levels import AsyncMap, Levels, async_levels
from eventproc.streams.planning.graph import Node, Operator, Repartition, Sink, Source
from eventproc.streams.planning.ordering import AHEAD, Ordering
from eventproc.streams.planning.plan import Plan, Stage
from eventproc.streams.planning.sharing import exposed_nodes
from eventproc.streams.records import END, NEVER, Forward


class Wiring:
    def __init__(
        self,
        plan: Plan,
        ordering: Ordering,
        context: StepContext,
        partitions: Mapping[str, Iterable[int]],
        saved: Times,
    ) -> None:
        self._plan, self._ordering, self._context, self._saved = plan, ordering, context, saved
        self._inputs: defaultdict[str, list[StageInput]] = defaultdict(list)
        self._input_times = {
            topic: TimeSource(pending=partial(self._hold, topic)) for topic in ordering.inputs
        }
        self._output_times: defaultdict[Node, TimeSource] = defaultdict(TimeSource)
        #: What decides the time of each node's output.
        self._origins: dict[Node, Origins] = {}
        self._sink_times: dict[Node, StreamTime] = {}
        #: The inputs of each stage that writes an ordered topic, apart from feedback.
        self._paced: dict[RunningStage, list[str]] = {}
        self._exposed = exposed_nodes(plan)
        self.stages = [self._wire(stage, partitions) for stage in plan.stages]

    def times(self) -> Times:
        flows = {
            str(stage.name): Flow(str(stage.name), inputs, stage.order, stage.order)
            for stage, inputs in self._paced.items()
        }
        for node, time in self._sink_times.items():
            time.advance()
            topic, inputs = self._ordering.sinks[node], self._ordering.inputs_of(node)
            flows[self._flow_name(node)] = Flow(
                topic, inputs, time.order, time.time, time.pending(), time.origins.shared
            )
        times = {
            topic: ([first.time.order, first.time.time] if first.time else [NEVER, NEVER])
            + [step.stream_time for step in first.sources]
            for topic, (first, *_) in self._inputs.items()
        }
        return Times(flows, times)

    def _wire(self, stage: Stage, partitions: Mapping[str, Iterable[int]]) -> RunningStage:
        """Create a stage's steps from the sinks upwards, since each needs the functions of its children."""
        plan, running = self._plan, RunningStage(self._context, self._context.now_ms())
        read = {topic for topic in stage.inputs if partitions[topic]}
        nodes = [node for node in stage.nodes if plan.input_topics[node] & read]
        for node in nodes:
            self._origins[node] = self._output_origins(node)
        levels = async_levels(plan, nodes)
        queues = running.queues = self._queues(levels)
        forwards: dict[Node, Forward] = {}
        for node in reversed(nodes):
            children = {
                child: self._sink(running, child, plan.repartitions[child])
                if isinstance(child, Repartition) and not plan.transient
                else forwards[child]
                for child in plan.children[node]
            }
            level = levels.of[node]
            for child in children:
                if not plan.topic_read_by(child):
                    for queue in reversed(queues[level + isinstance(node, AsyncMap) : levels.of[child]]):
                        children[child] = queue.in_turn(children[child])
            children, forwards[node] = connect(node, children, self._exposed)
            if isinstance(node, Sink):
                forwards[node] = self._sink(running, node, node.topic)
            elif isinstance(node, AsyncMap):
                forwards[node] = queues[level].calling(node, plan.names[node], forwards[node])
            elif isinstance(node, Operator):
                ticks, flushes = list[Tick](), list[Callable[[], None]]()
                views = partial(self._stream_time, running, node)
                time = self._output_times[node]
                by_name = {plan.names[child]: forward for child, forward in children.items()}
                of_stage = flushes, running.unfinished
                step = Step(plan.names[node], self._context, by_name, ticks, views, time, *of_stage)
                running.resumes |= node.resumes
                forwards[node] = node.make(step, forwards[node])
                for queue in reversed(queues[:level]):
                    ticks = [queue.tick_in_turn(each) for each in ticks]
                    flushes = [queue.flush_in_turn(each) for each in flushes]
                running.ticks[:0] = ticks
                running.flushes += flushes
        for topic, readers in stage.inputs.items():
            alone = [it for it in readers if plan.transient and isinstance(it, Source) and it.reads_alone]
            sources = [each for each in readers if each not in alone]
            for partition in partitions[topic]:
                # First, so that reading resumes at the streams' position. Updates may be applied again.
                running.inputs += [self._table_input(each, partition, forwards[each]) for each in alone]
                running.inputs.append(source := self._input(stage, topic, partition, sources, forwards))
                for node, reading in zip(sources, source.sources, strict=True):
                    if source.time and not reading.follows:
                        tick = follow_payload(reading, source.time, self._output_times[node], self._context)
                        running.ticks.insert(0, tick)
        paced = sorted(stage.inputs.keys() - self._ordering.feedback)
        # The others wait for this task's stage even if it lacks the input from which they send.
        sends = any(child in self._ordering.sinks for node in stage.nodes for child in plan.children[node])
        if sends and read.intersection(paced):
            running.name, self._paced[running] = stage_name(paced), paced
        return running

    def _queues(self, levels: Levels) -> list[CallQueue]:
        """One after each level that has an async step, with the times that the steps up to there follow."""
        count = max((n + isinstance(node, AsyncMap) for node, n in levels.of.items()), default=0)
        queues = []
        for level in range(count):
            before = Origins.of([self._origins[node] for node, n in levels.of.items() if n <= level])
            times = list(dict.fromkeys((*before.followed, *before.holds)))
            queues.append(CallQueue(self._context, times, one_at_a_time=levels.one_at_a_time))
        return queues

    def _input(
        self,
        stage: Stage,
        topic: str,
        partition: int,
        nodes: Sequence[Node],
        forwards: Mapping[Node, Forward],
    ) -> StageInput:
        leads, time = self._ordering.leads, self._input_times.get(topic)
        steps = [
            SourceStep(
                node.key_serde, node.value_serde, _timestamp_of(node), forwards[node], self._follows(node)
            )
            for node in nodes
            if isinstance(node, Source | Repartition)
        ]
        # A transient run has one time for a topic, and many partitions.
        if not self._plan.transient and (saved := self._saved.inputs.get(topic)):
            if time:
                time.advance(*saved[:2])
            if len(saved) == len(steps) + 2:
                for step, stream_time in zip(steps, saved[2:], strict=True):
                    step.stream_time = stream_time
        source = StageInput(
            topic,
            partition,
            steps,
            is_table=leads[topic] > 0 or any(isinstance(node, Source) and node.is_table for node in nodes),
            lead=leads[topic],
            time=time,
            feedback=topic in self._ordering.feedback,
            waits_by_timestamp=len(stage.inputs) > 1
            and all(leads[other] > leads[topic] for other in stage.inputs if other != topic),
        )
        self._inputs[topic].append(source)
        return source

    def _table_input(self, node: Source, partition: int, forward: Forward) -> StageInput:
        step = SourceStep(node.key_serde, node.value_serde, node.timestamp, forward, follows=False)
        lead = self._ordering.leads[node.topic] + AHEAD
        return StageInput(node.topic, partition, [step], is_table=True, lead=lead)

    def _hold(self, topic: str) -> int:
        """The stage does not wait for feedback, so its windows have to."""
        holds = (it.order if it.feedback and it.expects_more else END for it in self._inputs[topic])
        return min([END, *holds, *(each.hold for each in self._inputs[topic])])

    def _follows(self, source: Node) -> bool:
        return self._plan.topic_read_by(source) in self._input_times and _timestamp_of(source) is None

    def _input_origins(self, node: Node) -> Origins:
        return Origins.of([self._origins[each] for each in node.parents if each in self._origins])

    def _output_origins(self, node: Node) -> Origins:
        if topic := self._plan.topic_read_by(node):
            if not (time := self._input_times.get(topic)):
                return Origins(observes=True, shared=False)
            follows = self._follows(node)
            return Origins((time if follows else self._output_times[node],), (time,), shared=follows)
        origins, own = self._input_origins(node), self._output_times[node]
        if node.holds_back:
            own.holds_order = True
            return Origins((own,), (own,), shared=origins.shared and not node.sets_timestamps)
        if node.sets_timestamps:
            return Origins((), (*origins.holds, own), observes=True, shared=False)
        return origins

    def _stream_time(self, stage: RunningStage, node: Node, parent: int | None) -> StreamTime:
        origins = self._input_origins(node)
        if parent is not None:
            side = self._origins.get(node.parents[parent], Origins())
            # The other parents' holds still apply, so even one followed source is not followed blindly.
            is_held = origins.holds or side.followed
            origins = (
                side._replace(holds=origins.holds, followed=(*side.followed, TimeSource()))
                if is_held
                else side
            )
        topics = self._ordering.inputs_of(node)

        def input_order() -> int:
            return max(
                (each.order for topic in topics for each in self._inputs.get(topic, ())), default=NEVER
            )

        stage.times.append(time := StreamTime(origins, self._context, input_order))
        return time

    def _sink(self, stage: RunningStage, node: Sink | Repartition, topic: str) -> Forward:
        time = None
        if node in self._ordering.sinks:
            time = self._sink_times[node] = self._stream_time(stage, node, None)
            if (saved := self._saved.flows.get(self._flow_name(node))) and saved.topic == topic:
                time.restore(saved.order, saved.time)
        sender = sender_number(self._plan.application_id, self._context.partition)
        if isinstance(node, Repartition) and all(
            it.kind.endswith("count") for it in self._plan.children[node]
        ):
            node = replace(node, value_serde=for_counting(node.value_serde))
        return sink(node, topic, self._context, time, sender)

    def _flow_name(self, node: Node) -> str:
        """Unlike a step's name, it does not change when steps are added elsewhere."""
        topic = self._ordering.sinks[node]
        number = [each for each, written in self._ordering.sinks.items() if written == topic].index(node)
        return f"{topic}#{number}" if number else topic


def _timestamp_of(node: Node) -> Any:
    return node.timestamp if isinstance(node, Source) else None
