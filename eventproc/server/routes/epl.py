"""The routes under /epl/, which mirror QueryEngine's methods.

Each query is persistent. Its rows go to a topic, and a record in the store says how far they are fetched.
"""

import secrets
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

import msgspec
from starlette.requests import Request

from eventproc.logs.base import MAX_PARTITIONS
from eventproc.logs.buffers import wait_for_event
from eventproc.model.checks import nearest
from eventproc.model.endpoints import check_topic
from eventproc.model.errors import ConfigurationError, EventProcError
from eventproc.model.events import EventData
from eventproc.model.json_codec import JsonReader, encode_json
from eventproc.query.catalog.catalog import Catalog
from eventproc.query.catalog.fields import declared_fields
from eventproc.query.catalog.store import for_each
from eventproc.query.catalog.targets import Target, check_target
from eventproc.query.common.encoding import finite_json
from eventproc.server.auth.roles import USER_KEY, require
from eventproc.server.engine.command_log import INTERNAL_PREFIX, CatalogState, Command, StoredQuery
from eventproc.server.engine.command_planner import RESERVED_TOPIC, plan_epl_query, target_not_open
from eventproc.server.engine.epl_rows import Page, Span, Unfetched, cursor_of, row_json, spans_in
from eventproc.server.engine.node import ServerNode
from eventproc.server.engine.open_queries import OpenQuery
from eventproc.server.engine.progress import read_skipped
from eventproc.server.errors import BAD_REQUEST, FAILED, NOT_FOUND, RequestError, as_request_error
from eventproc.server.http.streaming import DELIMITED, ResponseWriter, while_connected
from eventproc.server.routes.requests import Json, json_errors, read_body, statement_errors

#: A reply takes no more rows once it has this many bytes.
_MAX_REPLY_BYTES = 4 << 20

_Label = Annotated[str, msgspec.Meta(min_length=1, max_length=200)]
#: Null confirms nothing, as in a first request. A request with none at all takes its rows at once.
_Cursor = str | msgspec.UnsetType | None


class _NamedRequest(msgspec.Struct):
    name: _Label


class _OpenRequest(_NamedRequest):
    fields: dict[str, str] | None = None
    topic: str | None = None
    partitions: Annotated[int, msgspec.Meta(ge=1, le=MAX_PARTITIONS)] = 1


class _RegisterRequest(_NamedRequest, forbid_unknown_fields=True):
    query: str
    group: _Label | None = None
    max_delay: float | None = None


class _FetchRequest(_NamedRequest):
    cursor: _Cursor = msgspec.UNSET


class _SweepRequest(msgspec.Struct):
    group: str | None = None
    cursor: _Cursor = msgspec.UNSET


class _SendRequest(msgspec.Struct):
    target: str
    events: list[msgspec.Raw]


class _LenientSendRequest(msgspec.Struct):
    target: str
    events: list[Any]


_STRICT_READER = JsonReader(_SendRequest)
_LENIENT_READER = JsonReader(_LenientSendRequest, lambda number: msgspec.Raw(number.encode()))


def _parse_send(data: bytes) -> tuple[str, list[bytes]]:
    """Return the target and the events. Standard JSON is kept byte for byte, and the rest is re-encoded."""
    with json_errors():
        with suppress(ValueError):
            body = _STRICT_READER.strict(data)
            return body.target, list(map(bytes, body.events))
        body = _LENIENT_READER.lenient(data)
        return body.target, list(map(encode_json, body.events))


def _query_named(state: CatalogState, name: str) -> StoredQuery:
    if name not in (queries := state.epl_queries):
        hint = nearest(name, queries) if queries else "register it first"
        raise RequestError(NOT_FOUND, f"there is no EPL query named {name!r}; {hint}")
    return queries[name]


async def open_target(node: ServerNode, request: Request) -> Json:
    require(request.scope, "writer", "opening a target")
    body = await read_body(request, _OpenRequest)
    backend, catalog = node.backend, Catalog(node.settings.manager)
    name, types = check_target(body.name), declared_fields(body.fields)
    known = await backend.blocking(catalog.topic_of, name)
    topic = check_topic(body.topic or known or name)
    if topic.startswith(INTERNAL_PREFIX):
        raise ConfigurationError(RESERVED_TOPIC)
    target = await backend.blocking(Target, catalog, name, topic)
    await backend.blocking(target.declare, types)
    await backend.ensure_topic(topic, body.partitions)
    return {"name": name, "topic": topic, "fields": {k: field.type for k, field in target.fields.items()}}


async def send(node: ServerNode, request: Request) -> Json:
    require(request.scope, "writer", "sending")
    (target, bodies), backend = _parse_send(await request.body()), node.backend
    topic = await backend.blocking(Catalog(node.settings.manager).topic_of, check_target(target))
    if topic is None:
        raise RequestError(NOT_FOUND, target_not_open(target))
    if not all(each.startswith(b"{") for each in bodies):
        raise RequestError(BAD_REQUEST, "each event is a JSON object; none was sent")
    if bodies:
        # One key keeps a request's events in order.
        key = secrets.token_hex(4)
        await backend.append(topic, [EventData(each, key=key) for each in bodies])
    return {"sent": len(bodies)}


async def register(node: ServerNode, request: Request) -> Json:
    require(request.scope, "writer", "registering a query")
    body = await read_body(request, _RegisterRequest)
    planner = partial(plan_epl_query, group=body.group, max_delay=body.max_delay)
    share = node.backend.turns.share()
    plan = partial(node.backend.compute, planner, node.backend, body.name, body.query, share=share)
    with statement_errors(body.query):
        _, number = await node.executor.execute(plan, latest=True)
    return {"name": body.name, "id": f"EPL_{number}", "commandSequenceNumber": number}


async def deregister(node: ServerNode, request: Request) -> Json:
    require(request.scope, "admin", "deregistering a query")
    name = (await read_body(request, _NamedRequest)).name

    async def plan(state: CatalogState) -> Command:
        return Command(terminated=[_query_named(state, name).id])

    return {"name": name, "commandSequenceNumber": (await node.executor.execute(plan))[1]}


async def queries(node: ServerNode, request: Request) -> Json:
    found, reports = (await node.state()).epl_queries, node.reports()

    def describe(query: StoredQuery) -> Json:
        report = reports[query.id]
        return {
            "name": query.sink,
            "id": query.id,
            "query": query.text,
            "group": query.group,
            "state": report.state,
            "error": report.first_error,
            "eventsIn": report.total("events_in"),
            "rowsOut": report.total("rows_out"),
            "delayed": report.total("delayed"),
            "skipped": read_skipped(node.backend, query, report),
        }

    return {"queries": await node.backend.blocking(for_each, describe, list(found.values()))}


async def fetch(node: ServerNode, request: Request, writer: ResponseWriter) -> None:
    require(request.scope, "writer", "fetching, which takes the rows,")
    body = await read_body(request, _FetchRequest)
    query, confirmed = _query_named(await node.state(), body.name), _confirmed(body.cursor)
    rows, error = Unfetched(node.backend, query), node.reports()[query.id].first_error
    try:
        page = await _next_page(rows, confirmed, _MAX_REPLY_BYTES)
        if error and not page.rows:
            raise RequestError(FAILED, f"the query {query.sink!r} is held up: {error}")
        await writer.whole(
            finite_json(_described(page, error) | {"cursor": cursor_of({rows.tag: page.span})})
        )
    except BaseException:
        await _put_back(node, [rows])
        raise


async def sweep(node: ServerNode, request: Request, writer: ResponseWriter) -> None:
    require(request.scope, "writer", "sweeping, which takes the rows,")
    body = await read_body(request, _SweepRequest)
    queries = [each for each in (await node.state()).epl_queries.values() if each.group == body.group]
    confirmed, sources = _confirmed(body.cursor), [Unfetched(node.backend, each) for each in queries]
    swept: Json = {}
    spans: dict[str, Span] = {}
    try:
        for query, rows in zip(queries, sources, strict=True):
            try:
                error = node.reports()[query.id].first_error
                page = await _next_page(rows, confirmed, _MAX_REPLY_BYTES // len(queries))
            except Exception as cause:  # one query must not hold up the others
                await _put_back(node, [rows])
                page = Page([], (confirmed or {}).get(rows.tag, (0, 0)), True, 0)
                error = str(as_request_error(cause))
            swept[query.sink], spans[rows.tag] = _described(page, error), page.span
        await writer.whole(finite_json({"queries": swept, "cursor": cursor_of(spans)}))
    except BaseException:
        await _put_back(node, sources)
        raise


def _confirmed(cursor: _Cursor) -> dict[str, Span] | None:
    return None if cursor is msgspec.UNSET else spans_in(cursor or "")


async def _next_page(rows: Unfetched, confirmed: dict[str, Span] | None, max_bytes: int) -> Page:
    if confirmed is None:
        return await rows.take(max_bytes)
    if rows.tag in confirmed:
        await rows.confirm(confirmed[rows.tag])
    return await rows.peek(max_bytes)


def _described(page: Page, error: str | None) -> Json:
    return {"rows": page.rows, "more": page.more, "expired": page.expired, "error": error}


async def _put_back(node: ServerNode, sources: list[Unfetched]) -> None:
    for rows in sources:
        try:
            await rows.put_back()
        except EventProcError as error:
            node.backend.logger.error("undelivered EPL rows could not be put back", exc_info=error)


async def follow(node: ServerNode, request: Request, writer: ResponseWriter) -> None:
    """Stream the rows that are not fetched yet, and all later ones. This does not take them."""
    query = _query_named(await node.state(), (await read_body(request, _NamedRequest)).name)

    async def answer() -> None:
        async with node.open_queries.open(query.text, request.scope.get(USER_KEY)) as opened:
            start = await Unfetched(node.backend, query).first_offset()
            await writer.start(DELIMITED)
            await writer.write([msgspec.json.encode({"queryId": opened.id}) + b"\n"])
            error = await _stream_rows(node, query, start, opened, writer)
        await writer.end(msgspec.json.encode(error.body()) + b"\n" if error else b"")

    await while_connected(request.receive, answer())


async def _stream_rows(
    node: ServerNode, query: StoredQuery, start: int, opened: OpenQuery, writer: ResponseWriter
) -> RequestError | None:
    reader = node.backend.log.read(query.topic, 0, start, opened.wake)
    try:
        while not opened.ended and query.id in node.backend.commands.state.queries:
            if events := reader.take(1000):
                await writer.write([row_json(each) + b"\n" for each in events])
            elif reader.failure:
                return as_request_error(reader.failure)
            else:
                await wait_for_event(opened.wake, 1)
        return opened.error
    finally:
        reader.close()
