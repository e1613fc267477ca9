"""Refuses a job whose stop offsets lie so far apart in time that its next run would lose records.

A partition at its stop counts as idle, so that the job can end. Event time then follows the furthest one.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

from eventproc.core.worker.start_positions import offset_ranges
from eventproc.logs.base import Log
from eventproc.logs.sampling import SAMPLE_OFFSETS, sample
from eventproc.model.errors import ConfigurationError
from eventproc.streams.planning.graph import LookUp, Node
from eventproc.streams.planning.ordering import Ordering
from eventproc.streams.planning.plan import Plan
from eventproc.streams.windows import DEFAULT_GRACE_MS


async def refuse_uneven(log: Log, plan: Plan, ordering: Ordering, stops: Mapping[str, Sequence[int]]) -> None:
    #: By topic: the latest timestamp before its stops, and the earliest at one.
    times: dict[str, tuple[float, float]] = {}
    for node, grace, streams, tables in _meetings(plan, ordering):
        topics = sorted((streams | tables) & stops.keys())
        times |= {each: await _times_at(log, each, stops[each]) for each in topics if each not in times}
        reached = max((times[each][0] for each in topics if each in streams), default=-math.inf)
        for topic in topics:
            if (behind := reached - times[topic][1]) > grace:
                raise ConfigurationError(
                    f"stop_at would leave records in topic {topic!r} that are {behind / 1000:g} s older than "
                    f"others that it processes, so they would come too late for step {plan.names[node]!r}: "
                    "stop at EventPosition.latest(), or at EventPosition.from_time(...)"
                )


def _meetings(plan: Plan, ordering: Ordering) -> Iterator[tuple[Node, int, set[str], set[str]]]:
    """The steps at which partitions meet by event time, each with its grace, streams and looked-up tables."""
    for node in plan.nodes:
        streams = plan.source_topics[node]
        if isinstance(node, LookUp):
            tables = {topic for store in node.stores for topic in plan.source_topics[plan.owners[store]]}
            if tables != streams or not ordering.inputs.isdisjoint(ordering.fed_by[node]):
                yield node, DEFAULT_GRACE_MS, streams, tables
        elif node.grace is not None and (len(streams) > 1 or ordering.fed_by[node] & ordering.inputs):
            yield node, node.grace, streams, set()


async def _times_at(log: Log, topic: str, stops: Sequence[int]) -> tuple[float, float]:
    before, after = [], []
    for number, held in (await offset_ranges(log, topic, range(len(stops)))).items():
        stop = min(max(stops[number], held.start), held.stop)
        before.append((number, range(max(held.start, stop - SAMPLE_OFFSETS), stop)))
        after.append((number, range(stop, min(held.stop, stop + SAMPLE_OFFSETS))))
    taken, left = [await sample(log, topic, spans, bodies=False) for spans in (before, after)]
    lasts = {each.partition_id: each.timestamp for each in taken}
    # Disorder within a partition is not the job's doing, so a partition is at least as far as it has come.
    nexts = {
        each.partition_id: max(each.timestamp, lasts.get(each.partition_id, 0))
        for each in reversed(left)
        if each.timestamp >= 0
    }
    return max(lasts.values(), default=-math.inf), min(nexts.values(), default=math.inf)
