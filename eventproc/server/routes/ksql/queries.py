"""POST /query-stream, /query and /close-query."""

from contextlib import AsyncExitStack
from itertools import islice

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from eventproc.query.common.errors import TextError
from eventproc.query.sql.analyser import analyse
from eventproc.query.sql.parser import parse, with_types_written_out
from eventproc.query.sql.plan import SelectPlan
from eventproc.query.sql.script import substituted, with_origins
from eventproc.query.sql.syntax import Print, Select
from eventproc.server.auth.roles import USER_KEY, require
from eventproc.server.engine.command_log import CatalogState
from eventproc.server.engine.lookup_keys import lookup_keys
from eventproc.server.engine.node import ServerNode
from eventproc.server.engine.printing import TopicPrinter, result_plan
from eventproc.server.engine.transient import LogQuery, Pipeline
from eventproc.server.engine.turns import Share
from eventproc.server.errors import BAD_REQUEST, RequestError
from eventproc.server.http.streaming import ResponseWriter, response_type, while_connected
from eventproc.server.routes.ksql import printing
from eventproc.server.routes.ksql.result_formats import format_for
from eventproc.server.routes.ksql.result_stream import ResultStream
from eventproc.server.routes.requests import SqlRequest, read_body, starts_at_latest, statement_errors

#: The line and column at which the statement starts.
_Origin = tuple[int, int]


class _CloseRequest(msgspec.Struct, rename="camel"):
    query_id: str


async def query(node: ServerNode, request: Request, writer: ResponseWriter) -> None:
    body = await read_body(request, SqlRequest)
    with node.backend.turns.request(body.text) as share:
        await while_connected(request.receive, _run_query(node, request, body, writer, share))


async def close_query(node: ServerNode, request: Request) -> Response:
    query_id = (await read_body(request, _CloseRequest)).query_id
    if not await close_push_query(node, request, query_id):
        raise RequestError(BAD_REQUEST, f"there is no push query {query_id!r:.80}; it may have ended already")
    return Response()


async def close_push_query(node: ServerNode, request: Request, query_id: str) -> bool:
    def authorize(user: str | None) -> None:
        if user != request.scope.get(USER_KEY):
            require(request.scope, "admin", "ending another user's query")

    return await node.open_queries.close(query_id, authorize)


async def _run_query(
    node: ServerNode, request: Request, body: SqlRequest, writer: ResponseWriter, share: Share
) -> None:
    backend, accept = node.backend, response_type(request)
    state = await node.state(body.command_sequence_number)
    text, origin, statement = await backend.compute(_parse, state, body, share=share)
    if isinstance(statement, Print) or statement.emit:
        share.leave_quick_lane()
    if isinstance(statement, Print):
        await _print(node, request, text, origin, statement, writer, share)
        return
    format_type, push = format_for(accept, request.url.path == "/query"), statement.emit is not None

    def prepare(select: Select) -> tuple[SelectPlan, Pipeline, list[bytes] | None]:
        plan = _plan(node, state, text, origin, select)
        with statement_errors(text, origin):
            pipeline = Pipeline(backend, plan, share, deletions=push and format_type.has_deletions)
        return plan, pipeline, lookup_keys(plan) if plan.reads_table and not push else None

    plan, pipeline, keys = await backend.compute(prepare, statement, share=share)
    if keys is None:
        share.leave_quick_lane()
    result_format = format_type(plan, push)
    stream = ResultStream(backend, result_format, writer)
    pipeline.finish = stream.encode
    async with AsyncExitStack() as stack:
        with statement_errors(text, origin):
            latest = starts_at_latest(body.settings) and push
            opened = node.open_queries.open(text if push else None, request.scope.get(USER_KEY))
            query = await stack.enter_async_context(opened)
            stack.push_async_callback(pipeline.close)
            if plan.reads_table and not push:
                reading = node.tables.reading(plan.inputs[0].relation, keys, pipeline, query)
                batches = await stack.enter_async_context(reading)
            else:
                source = LogQuery(backend, plan, query)
                await source.open(latest=latest, bounded=not push)
                batches = source.batches(pipeline)
        await writer.start(accept)
        await writer.write([result_format.header(query.id)])
        footer = await stream.write(batches, query)
    await writer.end(footer)  # last, so that a client that has seen the end finds the query closed


async def _print(
    node: ServerNode,
    request: Request,
    text: str,
    origin: _Origin,
    statement: Print,
    writer: ResponseWriter,
    share: Share,
) -> None:
    printer, accept = TopicPrinter(node.backend, statement), response_type(request)
    async with AsyncExitStack() as stack:
        with statement_errors(text, origin):
            printing.authorize(request, statement.topic.text)
            await printer.open()
            plan = await node.backend.compute(result_plan, statement, share=share)
            query = await stack.enter_async_context(node.open_queries.open(text, request.scope.get(USER_KEY)))
        result_format = format_for(accept, False)(plan, True)
        if request.url.path == "/query":
            result_format, accept = printing.TextFormat(plan, printer.relation), "text/plain; charset=utf-8"
        await writer.start(accept)
        await writer.write([result_format.header(query.id)])
        stream = ResultStream(node.backend, result_format, writer)
        footer = await stream.write(printer.batches(query, share, stream.encode), query)
    await writer.end(footer)


def _parse(state: CatalogState, body: SqlRequest) -> tuple[str, _Origin, Select | Print]:
    if len(texts := list(islice(with_origins(body.text), 2))) != 1:
        raise RequestError(BAD_REQUEST, 'this route takes one SELECT, as in {"sql": "SELECT * FROM orders;"}')
    written, origin = texts[0]
    with statement_errors(written, origin):
        text = substituted(written, body.variables)
    with statement_errors(text, origin):
        text = with_types_written_out(text, state.types)
    with statement_errors(text, origin):
        if not isinstance(statement := parse(text), Select | Print):
            raise TextError(0, "this route is for SELECT and PRINT; send other statements to /ksql")
    return text, origin, statement


def _plan(node: ServerNode, state: CatalogState, text: str, origin: _Origin, select: Select) -> SelectPlan:
    with statement_errors(text, origin):
        plan = analyse(select, node.backend.finder(state))
        if not select.emit and (plan.joins or plan.grouping or plan.rekeyed):
            what = "JOIN" if plan.joins else "an aggregate" if plan.grouping else "PARTITION BY"
            raise TextError(
                0,
                f"{what} in a pull query is not supported; add EMIT CHANGES, or query a table made with "
                "CREATE TABLE ... AS SELECT",
            )
    if select.emit:
        plan.set_upstream(state.upstream(plan.topics))
    return plan
