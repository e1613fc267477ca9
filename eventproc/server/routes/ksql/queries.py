"""POST /query-stream, /query and /close-query."""

from contextlib import AsyncExitStack, aclosing
from itertools import islice
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from eventproc.query.common.errors import TextError
from eventproc.query.sql.analyser import analyse
from eventproc.query.sql.parser import parse, with_types_written_out
from eventproc.query.sql.plan import SelectPlan
from eventproc.query.sql.script import statements_in, substituted
from eventproc.query.sql.syntax import Print, Select
from eventproc.server.auth.roles import USER_KEY, require
from eventproc.server.engine.command_log import CatalogState
from eventproc.server.engine.node import ServerNode
from eventproc.server.engine.open_queries import OpenQuery
from eventproc.server.engine.printing import TopicPrinter, result_plan
from eventproc.server.engine.transient import Batches, LogQuery, Pipeline
from eventproc.server.errors import BAD_REQUEST, RequestError, as_request_error
from eventproc.server.http.streaming import ClientGoneError, ResponseWriter, response_type, while_connected
from eventproc.server.routes.ksql import printing
from eventproc.server.routes.ksql.result_formats import DelimitedFormat, format_for
from eventproc.server.routes.requests import SqlRequest, read_body, starts_at_latest, statement_errors


class _CloseRequest(msgspec.Struct, rename="camel"):
    query_id: str


async def query(node: ServerNode, request: Request, writer: ResponseWriter) -> None:
    body = await read_body(request, SqlRequest)
    await while_connected(request.receive, _run_query(node, request, body, writer))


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


async def _run_query(node: ServerNode, request: Request, body: SqlRequest, writer: ResponseWriter) -> None:
    backend, accept = node.backend, response_type(request)
    state = await node.state(body.command_sequence_number)
    text, statement = await backend.blocking(_parse, state, body)
    if isinstance(statement, Print):
        await _print(node, request, text, statement, writer)
        return
    plan, push = await backend.blocking(_plan, node, state, text, statement), statement.emit is not None
    result_format = format_for(accept, request.url.path == "/query")(plan, push)
    async with AsyncExitStack() as stack:
        with statement_errors(text):
            latest = starts_at_latest(body.settings) and push
            opened = node.open_queries.open(text if push else None, request.scope.get(USER_KEY))
            query = await stack.enter_async_context(opened)
            deletions = push and result_format.has_deletions
            pipeline = await backend.blocking(lambda: Pipeline(backend, plan, deletions=deletions))
            stack.push_async_callback(pipeline.close)
            if plan.reads_table and not push:
                copy = await node.tables.acquire(plan.inputs[0].relation)
                stack.callback(node.tables.release, copy)
                batches = copy.batches(plan, pipeline, query)
            else:
                source = LogQuery(backend, plan, query)
                await source.open(latest=latest, bounded=not push)
                batches = source.batches(pipeline)
        await writer.start(accept)
        await writer.write([result_format.header(query.id)])
        footer = await _stream_rows(batches, result_format, writer, query)
    await writer.end(footer)  # last, so that a client that has seen the end finds the query closed


async def _print(
    node: ServerNode, request: Request, text: str, statement: Print, writer: ResponseWriter
) -> None:
    printer, accept = TopicPrinter(node.backend, statement), response_type(request)
    async with AsyncExitStack() as stack:
        with statement_errors(text):
            printing.authorize(request, statement.topic.text)
            await printer.open()
            plan = await node.backend.blocking(result_plan, statement)
            query = await stack.enter_async_context(node.open_queries.open(text, request.scope.get(USER_KEY)))
        result_format = format_for(accept, False)(plan, True)
        if request.url.path == "/query":
            result_format, accept = printing.TextFormat(plan, printer.relation), "text/plain; charset=utf-8"
        await writer.start(accept)
        await writer.write([result_format.header(query.id)])
        footer = await _stream_rows(printer.batches(query), result_format, writer, query)
    await writer.end(footer)


async def _stream_rows(
    batches: Batches, result_format: DelimitedFormat, writer: ResponseWriter, query: OpenQuery
) -> bytes:
    """Write the rows up to the LIMIT, and return the footer."""
    left = result_format.plan.limit
    try:
        async with aclosing(batches):
            rows: list[Any] | None
            while left != 0 and (rows := await anext(batches, None)):
                if left is not None:
                    rows = rows[:left]
                    left -= len(rows)
                await writer.write(result_format.rows(rows, writer.batching))
    except ClientGoneError:
        raise
    except Exception as error:
        return result_format.footer(as_request_error(error), False)
    return result_format.footer(None if left == 0 else query.error, left == 0)


def _parse(state: CatalogState, body: SqlRequest) -> tuple[str, Select | Print]:
    if len(texts := list(islice(statements_in(body.text), 2))) != 1:
        raise RequestError(BAD_REQUEST, 'this route takes one SELECT, as in {"sql": "SELECT * FROM orders;"}')
    with statement_errors(texts[0]):
        text = substituted(texts[0], body.variables)
    with statement_errors(text):
        text = with_types_written_out(text, state.types)
    with statement_errors(text):
        if not isinstance(statement := parse(text), Select | Print):
            raise TextError(0, "this route is for SELECT and PRINT; send other statements to /ksql")
    return text, statement


def _plan(node: ServerNode, state: CatalogState, text: str, select: Select) -> SelectPlan:
    with statement_errors(text):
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
