"""The end of a query's topology: it writes rows to a topic, or collects them for a client."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from eventproc.model.serdes import Serdes
from eventproc.query.catalog.relations import BOUNDS, Relation
from eventproc.query.catalog.types import TypeMismatchError
from eventproc.query.common.budget import ROW_BUDGET, pause, size_of
from eventproc.query.common.errors import QueryLimitError
from eventproc.query.common.status import ROWS_OUT
from eventproc.query.sql.formats import codec_of, time_reader, value_writer, window_serde
from eventproc.query.sql.keys import framer
from eventproc.query.sql.null_values import key_evaluator, passes_nulls
from eventproc.query.sql.plan import WINDOW_PART, SelectPlan
from eventproc.query.sql.steps import Causes, skipper
from eventproc.query.sql.topology import result_of
from eventproc.query.sql.windowed import keeping_window, rekeyer
from eventproc.streams.dsl.flow import Flow
from eventproc.streams.engine.dated_ahead import DatedAhead
from eventproc.streams.engine.step import Step
from eventproc.streams.planning.graph import Operator
from eventproc.streams.records import Forward
from eventproc.streams.topology import Topology, sink_node


class Deletion(list[Any]):
    """A deleted row of a table. Only the columns of its key have values."""


def into_topic(plan: SelectPlan, sink: Relation, causes: Causes) -> Topology:
    """Build a persistent query's topology. The result's columns are matched to the sink's by name."""
    indexes = {name: index for index, (name, _) in enumerate(plan.columns)}
    keys, values = ([indexes[each.name] for each in columns] for columns in (sink.keys, sink.values))
    write_key, write = (
        codec_of(sink).writer(spells_nulls=plan.rekeyed and plan.version >= 3),
        value_writer(sink),
    )
    plan.inputs[0].keeps_nulls, from_key = passes_nulls(plan, sink), None
    key_of: Callable[[Any, Any], bytes | None]
    keeps_key = keys == plan.key_places and codec_of(sink).types == plan.partitioning.codec.types
    if sink.kind == "TABLE" or (keys and keeps_key and not plan.rekeyed):
        recoded = _recoder(plan, sink)
        key_of = lambda key, _: None if key is None else recoded(key)  # noqa: E731
    elif keys or plan.rekeyed or sink.key_format == "NONE":
        key_of = rekeyer(sink.window, lambda row: write_key([row[index] for index in keys]))
        from_key = key_evaluator(plan, keys) if plan.inputs[0].keeps_nulls else None
    else:  # no column is in the key, which still keeps related records in order
        key_of = lambda key, _: key  # noqa: E731

    if sink.has_framed_keys:
        frame, own_key_of = framer(sink), key_of
        key_of = lambda key, row: frame(own_key_of(key, row))  # noqa: E731

    def encode(step: Step, forward: Forward) -> Forward:
        without_row = from_key and from_key(skipper(step, causes))

        def process(key: Any, row: Any, timestamp: int) -> None:
            step.context.counted[ROWS_OUT] += 1
            if row is None and without_row:
                return forward(key_of(key, without_row(key)), None, timestamp)
            body = None if row is None else write([row[index] for index in values])
            return forward(key_of(key, row), body, timestamp)

        return process

    flow = result_of(plan, causes)
    if sink.timestamp and (sink.kind == "STREAM" or plan.version >= 3):
        flow = _dated(flow, indexes[sink.timestamp], sink, causes if plan.version >= 3 else None)
    flow = flow.then("write", encode)
    node = sink_node(None, sink.topic, (flow.node,), Serdes.bytes, Serdes.bytes)
    flow.at(replace(node, publishes_watermarks=True))
    return flow.topology


def _dated(flow: Flow, index: int, sink: Relation, causes: Causes | None) -> Flow:
    """Give each record the time in its TIMESTAMP column, so that the sink's readers merge by that time.

    No query can read a row that has no time. It is skipped here or, without `causes`, left for them to skip.
    """
    read_time = time_reader(sink.timestamp_format)

    def date(step: Step, forward: Forward) -> Forward:
        context, ahead, stream_time = step.context, DatedAhead(), 0
        skip = None if causes is None else skipper(step, causes)

        def process(key: Any, row: Any, timestamp: int) -> None:
            nonlocal stream_time
            if row is not None:  # a deletion keeps its timestamp, which is on another clock and moves no time
                try:
                    timestamp = read_time(row[index])
                except TypeMismatchError as error:
                    if skip:
                        return skip(f"{sink.name}.{sink.timestamp}", "no timestamp", error)
                    timestamp = 0
                stream_time = ahead.advance(stream_time, timestamp, context.latest_plausible(context.event))
                # Readers know a column that is dated ahead by the record's earlier timestamp.
                timestamp = min(timestamp, stream_time)
            limit, context.limit = context.limit, stream_time
            forward(key, row, timestamp)
            context.limit = limit
            return None

        return process

    return flow.at(Operator(kind="timestamp", parents=(flow.node,), sets_timestamps=True, make=date))


def _recoder(plan: SelectPlan, sink: Relation) -> Callable[[Any], bytes | None]:
    """Derive the sink's key from the record's: a deletion has no row, and an outer join's may lack it."""
    codec, windows = codec_of(sink), window_serde(sink)
    read, write = plan.partitioning.codec.reader(), codec.writer()

    def recoded(key: bytes) -> Any:
        return key if codec == plan.partitioning.codec else write(read(key))

    if windows and plan.grouping:
        return lambda key: windows.serialize(key._replace(key=recoded(key.key)))
    return keeping_window(sink.window, recoded)


def into_list(plan: SelectPlan, rows: list[Any], causes: Causes, *, deletions: bool) -> Topology:
    deleted = _deleted_row(plan) if deletions and plan.gives_table else None

    def send(step: Step, _: Forward) -> Forward:
        context, event, size = step.context, None, 0

        def collect(key: Any, row: Any, _: int) -> None:
            nonlocal event, size
            if context.event is not event or event is None:
                event, size = context.event, 0
            elif row is not None:  # the rows of one record are all held at once
                pause(size := size + sum(map(size_of, row)))
                if size > ROW_BUDGET:
                    raise QueryLimitError(
                        f"one record leads to over {ROW_BUDGET:,} bytes of rows; narrow the query's joins "
                        "and windows, or select fewer or smaller values"
                    )
            if row is not None:
                rows.append(row)
            elif deleted:
                rows.append(deleted(key))

        return collect

    return result_of(plan, causes).then("send", send).topology


def _deleted_row(plan: SelectPlan) -> Callable[[Any], Deletion]:
    read, inherited = plan.partitioning.codec.reader(), plan.partitioning.window
    parts: list[list[Any]] = [[each.term for each in part] for part in plan.partitioning.parts]
    first, windows = plan.inputs[0], inherited and window_serde(plan.inputs[0].relation)
    bounds = [
        (first.part, first.indexes[each.name]) if inherited else (WINDOW_PART, n)
        for n, each in enumerate(BOUNDS)
    ]

    def index_of(term: Any) -> int | None:
        if term.op == "column" and term.value[:2] in bounds:
            return len(parts) + bounds.index(term.value[:2])
        return next((index for index, part in enumerate(parts) if term in part), None)

    indexes = [index_of(value.term) for _, value in plan.columns]

    def deleted(key: Any) -> Deletion:
        key = windows.deserialize(key) if windows else key
        known = [*read(key.key), *key[1:]] if plan.window else read(key)
        return Deletion(None if index is None else known[index] for index in indexes)

    return deleted
