"""Compiles a SELECT to a topology. Keys stay bytes throughout, and every store is named explicitly."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

from eventproc.model.serde import built_in
from eventproc.model.serdes import Serdes
from eventproc.query.catalog.relations import Window
from eventproc.query.common.aggregates import Accumulator
from eventproc.query.common.budget import begin_record, check_record
from eventproc.query.common.encoding import pack, unpack
from eventproc.query.common.errors import QueryLimitError
from eventproc.query.common.expressions import Code, Compiler, width_of
from eventproc.query.common.terms import Term
from eventproc.query.sql.arrivals import numbered
from eventproc.query.sql.exploding import Explosion, explodes
from eventproc.query.sql.functions.aggregates import SqlAggregate
from eventproc.query.sql.keys import source_keys, state_key
from eventproc.query.sql.names import FromItem
from eventproc.query.sql.plan import WINDOW_PART, Grouping, Join, SelectPlan
from eventproc.query.sql.replacing import padded_rows
from eventproc.query.sql.steps import Causes, Evaluator, RecordReader, Selection, UnreadableRecord, skipper
from eventproc.query.sql.table_joins import by_foreign_key, in_join_format
from eventproc.query.sql.windowed import rekeyer
from eventproc.streams.dsl.flow import Flow
from eventproc.streams.dsl.grouped import KGroupedStream
from eventproc.streams.dsl.joins import join_streams, looked_up
from eventproc.streams.dsl.table import KTable, flow_of, materialized_table
from eventproc.streams.engine.step import Step
from eventproc.streams.operators import table_join
from eventproc.streams.operators.table_history import VersionedTable
from eventproc.streams.planning.graph import Repartition, StoreSpec, copied_source
from eventproc.streams.planning.sharing import needs_no_copies
from eventproc.streams.records import Forward
from eventproc.streams.topology import Topology, add_node, nodes_of, source_node
from eventproc.streams.windows import DEFAULT_GRACE_MS, JoinWindow, Windows

MAX_PARTNERS = 100_000
#: What a byte of output costs of its record's budget.
_OUTPUT_UNITS = 4

#: The serde of rows in stores and repartition topics.
_ROWS = built_in("rows 1", pack, unpack)
_DEFAULT_GRACE = 86_400_000

_Accumulators = list[Accumulator]


def result_of(plan: SelectPlan, causes: Causes) -> Flow:
    """Return the flow of result rows. A value is None where a table's row is deleted."""
    topology, code = Topology(), Code()
    flow = _read(topology, plan.inputs[0], causes)
    for number, join in enumerate(plan.joins, 1):
        flow = _joined(flow, plan.inputs[:number], join, code, causes)
    compiler = code.over(row=[each.part for each in plan.inputs])
    columns = [(name, value.term) for name, value in plan.columns]
    if any(explodes(term) for _, term in columns):
        flow = _selected(flow, Selection(compiler, "WHERE", plan.where, None), False, causes)
        return flow.then("explode", partial(Explosion(compiler, columns).step, causes))
    if not plan.grouping:
        if plan.reads_table and not plan.joins and not (plan.version == 1 or plan.inputs[0].relation.query):
            # Producers may spell or place a key in several ways, and its latest row has to be written last.
            flow = flow.repartitioned("keys")
        keeps_nulls = plan.reads_table or plan.inputs[0].keeps_nulls
        return _selected(flow, Selection(compiler, "WHERE", plan.where, columns), keeps_nulls, causes)
    if plan.where:
        flow = _selected(flow, Selection(compiler, "WHERE", plan.where, None), plan.reads_table, causes)
    grouper = _GroupBy(plan, plan.grouping, compiler, causes)
    having = Selection(grouper.compiler, "HAVING", plan.grouping.having, columns)
    return _selected(grouper.grouped(flow), having, not plan.grouping.final, causes)


def _read(topology: Topology, source: FromItem, causes: Causes, *, alone: bool = False) -> Flow:
    reader, relation = RecordReader(source), source.relation
    values = built_in("json", bytes, reader.decode)
    node = source_node(
        None,
        relation.topic,
        source_keys(relation),
        values,
        reader.timestamp_of,
        is_table=relation.kind == "TABLE",
    )
    node = replace(node, upstream=source.upstream, is_readable=lambda it: type(it) is not UnreadableRecord)
    rows = padded_rows(relation) if source.may_have_grown else _ROWS
    node = replace(
        node,
        rows=rows,
        respell=state_key(relation),
        has_framed_keys=relation.has_framed_keys,
        reads_alone=alone,
    )
    flow = Flow(topology, add_node(topology, node), Serdes.bytes, rows, Serdes.bytes)

    def read(step: Step, forward: Forward) -> Forward:
        process = reader.step(causes, step, forward)
        return _from_offsets(source.starts, step, process) if source.starts else process

    return flow.then("read", read)


def _from_offsets(starts: Sequence[int], step: Step, forward: Forward) -> Forward:
    context, first = step.context, {str(partition): offset for partition, offset in enumerate(starts)}

    def process(key: Any, value: Any, timestamp: int) -> None:
        if (event := context.event) and event.offset >= first.get(event.partition_id, 0):
            forward(key, value, timestamp)

    return process


def _selected(flow: Flow, selection: Selection, is_table: bool, causes: Causes) -> Flow:
    return flow.then("select", partial(selection.step, is_table, causes))


def _joined(left: Flow, before: list[FromItem], join: Join, code: Code, causes: Causes) -> Flow:
    name, parts = f"join-{len(before)}", [each.part for each in before]
    looks_up = (before[0].relation.kind, join.input.relation.kind) == ("STREAM", "TABLE")
    streamed = {each.relation.topic for each in before if each.relation.kind == "STREAM"}
    # A stream that keeps its key and its place meets the rows that it makes, as it goes.
    is_rekeyed = bool(join.left_key) or any(type(it) is Repartition for it in nodes_of(left.topology))
    right = _read(
        left.topology,
        join.input,
        causes,
        alone=looks_up and is_rekeyed and join.input.relation.topic in streamed,
    )
    if join.left_key:
        left = _rekeyed(left, code.over(row=parts), join.left_key, join, causes, f"{name}-left")
    if join.right_key:
        compiler = code.over(row=[join.input.part])
        right = _rekeyed(right, compiler, join.right_key, join, causes, f"{name}-right")
    elif before[0].relation.kind == "TABLE":
        right = in_join_format(right, join, f"{name}-right")
    no_left, no_right = [None] * width_of(parts), [None] * len(join.input.part.members)

    @needs_no_copies
    def together(one: Any, other: Any) -> list[Any]:
        return [*(one or no_left), *(other or no_right)]

    joiner: Callable[[Any, Any], Any] = together
    if join.kind == "right":
        left, right, joiner = right, left, needs_no_copies(lambda one, other: together(other, one))
    kind: Any = {"inner": "join", "full": "outer_join"}.get(join.kind, "left_join")
    if join.within:
        early, late, grace = join.within
        if join.kind == "right":
            early, late = late, early
        # A record with no partner comes out only once its grace is over.
        grace = (_DEFAULT_GRACE if join.kind == "inner" else DEFAULT_GRACE_MS) if grace is None else grace
        window = JoinWindow(0, before=_ms(early), after=_ms(late), grace=_ms(grace))
        flow = join_streams(kind, left, right, joiner, window, name).then("bound", _bounded)
    elif looks_up:
        flow = _with_table(left, right, joiner, kind != "join", name)
    elif join.foreign_key:
        flow = by_foreign_key(left, right, joiner, join, code.over(row=parts), causes, name)
    else:
        one, other = materialized_table(left, f"{name}-left"), materialized_table(right, f"{name}-right")
        flow = flow_of(getattr(one, kind)(other, joiner))
    return replace(flow, value_serde=_ROWS)


def _with_table(stream: Flow, table: Flow, joiner: Callable[[Any, Any], Any], outer: bool, name: str) -> Flow:
    spec = StoreSpec(
        kind="join",
        name=f"{name}-table",
        layout="versions 1",
        partitioned_by=Serdes.bytes,
        mirrors_table=True,
    )
    versioned = VersionedTable(spec, copied_source(table.node))
    table.then("versions", partial(table_join.store_versions, versioned, _ROWS), stores=(spec,))
    return looked_up(stream, table_join.versions(versioned, Serdes.bytes, _ROWS), joiner, name, left=outer)


def _bounded(step: Step, forward: Forward) -> Forward:
    """Limit one record's matches: all its output is held in memory, and chained joins multiply it."""
    context, event, count, output = step.context, None, 0, 0

    def pass_on(key: Any, row: Any, timestamp: int) -> None:
        nonlocal event, count, output
        event, count = context.event, count + 1 if context.event is event and event else 0
        if count == 1:
            output = context.outbox_bytes
            begin_record()
        elif count:
            check_record(_OUTPUT_UNITS * (context.outbox_bytes - output))
        if count >= MAX_PARTNERS:
            raise QueryLimitError(
                f"one record has over {MAX_PARTNERS:,} partners in a join; narrow its WITHIN, or its key"
            )
        forward(key, row, timestamp)

    return pass_on


def _rekeyed(flow: Flow, compiler: Compiler, key: Term, join: Join, causes: Causes, name: str) -> Flow:
    evaluator, write = Evaluator(compiler, [("ON", key)]), join.codec.writer()

    def rekey(step: Step, forward: Forward) -> Forward:
        evaluate = evaluator.bound_to(skipper(step, causes))
        new_key = rekeyer(join.input.relation.window, lambda row: write(evaluate(row)))
        return lambda old, row, timestamp: forward(new_key(old, row), row, timestamp)

    return flow.then("key_by", rekey).repartitioned(name)


def _ms(length: int) -> timedelta:
    return timedelta(milliseconds=length)


class _GroupBy:
    """The steps of GROUP BY. A group's row has its keys, its window's bounds and its aggregates."""

    def __init__(self, plan: SelectPlan, grouping: Grouping, compiler: Compiler, causes: Causes) -> None:
        self._plan, self._grouping, self._causes = plan, grouping, causes
        terms, width = plan.aggregates, len(grouping.keys)
        self._aggregates: list[SqlAggregate] = [each.value for each in terms]
        named = [("GROUP BY", each) for each in grouping.keys] + [(it.value.name, it.args[0]) for it in terms]
        self._arguments = Evaluator(compiler, named)
        known = {term: f"row[{index}]" for index, term in enumerate(grouping.keys)}
        known |= {term: f"row[{index}]" for index, term in enumerate(terms, width + 2)}
        #: For expressions over a group's row.
        bounds = {WINDOW_PART: [f"row[{width}]", f"row[{width + 1}]"]}
        self.compiler = Compiler(compiler.code, bounds, "row", known)

    def grouped(self, flow: Flow) -> Flow:
        grouping, layout = self._grouping, " ".join(each.name for each in self._aggregates)
        serde = built_in(f"totals 1 {layout}", lambda it: pack([each.dump() for each in it]), self._loaded)
        options: dict[str, Any] = {"name": "totals", "value_serde": serde}
        flow = replace(flow.then("group_by", self._arguments_step), value_serde=_ROWS)
        table: KTable[Any, Any]
        if self._plan.reads_table:
            table = (
                KTable[Any, Any](flow)
                .group_by(_same_pair, name="groups", key_serde=Serdes.bytes, value_serde=_ROWS)
                .aggregate(self._new, self._add, self._remove, **options)
            )
        else:
            flow = flow if grouping.in_place else flow.repartitioned("groups")
            places = [index for index, each in enumerate(self._aggregates) if each.numbered]
            if places and grouping.window and grouping.window.kind == "SESSION":
                flow = numbered(flow, places)
            groups = KGroupedStream[Any, Any](flow)
            if window := grouping.window:
                merge = _merge if window.kind == "SESSION" else None
                windowed = groups.windowed_by(_windows(window, grouping.final), grouping.final)
                table = windowed.aggregate(self._new, self._add, merge, **options)
            else:
                table = groups.aggregate(self._new, self._add, **options)
        return flow_of(table).then("results", self._results_step)

    def _arguments_step(self, step: Step, forward: Forward) -> Forward:
        """The step that computes a row's group key, and its argument to each aggregate."""
        skip, grouping, of_table = skipper(step, self._causes), self._grouping, self._plan.reads_table
        evaluate, write, width = self._arguments.bound_to(skip), grouping.codec.writer(), len(grouping.keys)
        wrapped = [(n, each.sees_null) for n, each in enumerate(self._aggregates) if each.wraps]
        doubles = [(n, each.name) for n, each in enumerate(self._aggregates) if each.skips_nan]

        def process(key: Any, row: Any, timestamp: int) -> None:
            values = None if row is None else evaluate(row)
            if values is not None and None in values[:width]:
                skip("GROUP BY", "null key", "one of its expressions is null, so the row is in no group")
                values = None
            if values is None:
                return forward(key, None, timestamp) if of_table else None
            group, arguments = key if grouping.in_place else write(values[:width]), values[width:]
            for index, name in doubles:
                if arguments[index] != arguments[index]:
                    skip(name, "not a number", "a value is NaN, and is left out as a null is")
                    arguments[index] = None
            for index, sees_null in wrapped:
                if sees_null or arguments[index] is not None:
                    arguments[index] = [arguments[index]]
            if of_table:
                return forward(key, (group, arguments), timestamp)
            return forward(group, arguments, timestamp)

        return process

    def _results_step(self, step: Step, forward: Forward) -> Forward:
        skip = skipper(step, self._causes)
        read, windowed = self._grouping.codec.reader(), self._grouping.window
        results = [partial(_result, each, skip) for each in self._aggregates]

        def finish(key: Any, totals: _Accumulators | None, timestamp: int) -> None:
            if totals is None:
                return forward(key, None, timestamp)
            row = [*read(key.key), key.start, key.end] if windowed else [*read(key), None, None]
            row += [result(total) for result, total in zip(results, totals, strict=True)]
            return forward(key, row, timestamp)

        return finish

    @needs_no_copies
    def _new(self) -> _Accumulators:
        return [each.make() for each in self._aggregates]

    def _loaded(self, data: bytes) -> _Accumulators:
        for total, state in zip(totals := self._new(), unpack(data), strict=True):
            total.load(state)
        return totals

    @staticmethod
    @needs_no_copies
    def _add(_: Any, arguments: list[Any], totals: _Accumulators) -> _Accumulators:
        for total, argument in zip(totals, arguments, strict=True):
            if argument is not None:
                total.add(argument, 0)
        return totals

    @staticmethod
    @needs_no_copies
    def _remove(_: Any, arguments: list[Any], totals: _Accumulators) -> _Accumulators:
        for total, argument in zip(totals, arguments, strict=True):
            if argument is not None:
                total.remove(argument, 0)
        return totals


@needs_no_copies
def _same_pair(_: Any, pair: Any) -> Any:
    return pair


def _result(aggregate: SqlAggregate, skip: Any, total: Accumulator) -> Any:
    try:
        return aggregate.finish(total.result()) if aggregate.finish else total.result()
    except (ValueError, ArithmeticError) as error:
        skip(aggregate.name, "cannot be worked out", error)
        return None


@needs_no_copies
def _merge(_: Any, earlier: _Accumulators, later: _Accumulators) -> _Accumulators:
    for one, other in zip(earlier, later, strict=True):
        one.merge(other)
    return earlier


def _windows(window: Window, final: bool) -> Windows:
    size = _ms(window.size)
    grace = _ms((DEFAULT_GRACE_MS if final else _DEFAULT_GRACE) if window.grace is None else window.grace)
    if window.advance is not None:
        return Windows.hopping(size, _ms(window.advance), grace=grace)
    return (Windows.session if window.kind == "SESSION" else Windows.tumbling)(size, grace=grace)
