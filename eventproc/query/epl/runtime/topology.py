"""Compiles a query to a topology."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from eventproc.model.serde import built_in
from eventproc.model.serdes import Serdes
from eventproc.query.common.encoding import as_json
from eventproc.query.epl.machine.machine import Machine
from eventproc.query.epl.runtime.batches import BATCHES
from eventproc.query.epl.runtime.deployment import Deployment
from eventproc.query.epl.runtime.routing import Router, ViewTime
from eventproc.query.epl.runtime.shard import Shard
from eventproc.query.epl.sharding import is_partition_local, sharding_of
from eventproc.streams.engine.step import Step
from eventproc.streams.planning.graph import Node, Operator, Repartition, StoreSpec, Writers
from eventproc.streams.records import Forward
from eventproc.streams.topology import Topology, add_node, sink_node, source_node


@dataclass(frozen=True)
class Printer:
    """For the command line, in place of a topic: takes each row's time, and the row."""

    take: Callable[[int, dict[str, Any]], None]


@dataclass(frozen=True)
class OrderedOutput:
    """For the server, in place of a topic's name: the query is ordered with those before and after it."""

    topic: str
    #: As for `Source.upstream`.
    upstream: Mapping[str, Writers]


_ROWS = built_in("json", as_json, Serdes.json.deserialize)
#: On a server no shard gets more than this part of the query's bytes, since a snapshot copies its state.
_MIN_PARTS = 4


def topology_of(deployment: Deployment, application_id: str, sink: str | Printer | OrderedOutput) -> Topology:
    topology, plan = Topology(), deployment.plan
    add = partial(add_node, topology)
    upstream = sink.upstream if isinstance(sink, OrderedOutput) else {}

    def source(topic: str) -> Node:
        timestamp = ViewTime(deployment, topic) if deployment.timing.view_times else None
        node = source_node(None, topic, Serdes.bytes, Serdes.bytes, timestamp)
        return add(replace(node, upstream=upstream))

    sources = tuple(map(source, sorted(set(deployment.topics.values()))))
    last: Node
    if is_partition_local(plan):
        last = add(Operator(kind="query", parents=sources, make=partial(_partition_local, deployment)))
    else:

        def shards(step: Step) -> Callable[[], int]:  # a transient run has no such topic
            return lambda: step.context.partition_counts().get(f"{application_id}-events-repartition", 1)

        def router(step: Step, forward: Forward) -> Forward:
            return Router(deployment, shards(step), step, forward)

        def max_bytes(step: Step) -> int:
            if not isinstance(sink, OrderedOutput):
                return deployment.max_state_bytes
            # One server may run all the shards. Each has a fixed part, so that it stops by its own input.
            return deployment.max_state_bytes // max(_MIN_PARTS, shards(step)() if is_sharded else 1)

        def shard(step: Step, forward: Forward) -> Forward:
            return Shard(deployment, store, shards(step), partial(max_bytes, step), step, forward)

        is_sharded = bool(sharding_of(plan).keys)

        # The layout is stored in manifests, so it cannot change. Each snapshot and entry has its own version.
        layout = f"journal 1 of query {plan.fingerprint}"
        store = StoreSpec(kind="query", name="query", layout=layout, partitioned_by=Serdes.integer)
        route = Operator(kind="route", parents=sources, make=router, holds_back=True, sets_timestamps=True)
        repartition = Repartition(
            kind="repartition",
            name="events",
            parents=(add(route),),
            key_serde=Serdes.integer,
            value_serde=BATCHES,
            addressed=True,
        )
        last = add(
            Operator(
                kind="query",
                parents=(add(repartition),),
                stores=(store,),
                make=shard,
                holds_back=True,
                grace=None if deployment.timing.view_times else deployment.timing.grace,
            )
        )
    if isinstance(sink, Printer):
        print_row: Forward = lambda _, row, time: sink.take(time, row)  # noqa: E731
        add(Operator(kind="print", parents=(last,), make=lambda *_: print_row))
    elif isinstance(sink, OrderedOutput):
        add(replace(sink_node(None, sink.topic, (last,), None, _ROWS), publishes_watermarks=True))
    else:
        add(sink_node(None, sink, (last,), None, _ROWS))
    return topology


def _partition_local(deployment: Deployment, step: Step, forward: Forward) -> Forward:
    """The only step of a stateless query. A row has its event's key and timestamp."""
    counters = deployment.counters(step)
    machine = Machine(deployment.plan, counters, deployment.max_state)
    (topic,) = deployment.topics.values()
    output, read = machine.output, deployment.reader(counters, machine.sender)

    def query(key: bytes | None, body: bytes | None, timestamp: int) -> None:
        read(topic, body)
        if output:
            counters.rows_out += 1
            forward(key, output.pop()[1], timestamp)

    return query
