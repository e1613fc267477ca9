"""The admin API, under /admin/v2. The schema routes have the paths and statuses of Apache Pulsar's."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import msgspec
from starlette.requests import Request
from starlette.responses import RedirectResponse

from eventproc.model.endpoints import check_topic
from eventproc.model.errors import ConfigurationError, EventProcError
from eventproc.monitoring.reports import positions_in, total_lag, unreadable
from eventproc.query.catalog.store import for_each
from eventproc.server.auth.roles import ROLE_KEY, USER_KEY, require
from eventproc.server.engine.command_log import StoredQuery
from eventproc.server.engine.node import ServerNode
from eventproc.server.engine.progress import progress_of
from eventproc.server.engine.schema_admin import NoSchemaError, SchemaAdmin, Upload
from eventproc.server.errors import NO_SERVER, NOT_FOUND, RequestError
from eventproc.server.routes.requests import Json, parse_body, read_body

_ADMIN = "the schemas' part of the admin API"
_NO_VERSION = -1
_SUMMED = "events_in", "rows_out", "events_per_second", "rows_per_second"

_SchemaHandler = Callable[[ServerNode, Request, SchemaAdmin, str], Awaitable[Json]]


class _RepairOptions(msgspec.Struct, forbid_unknown_fields=True):
    """Unknown fields are errors, so that a misspelt dry_run does not start a real repair."""

    dry_run: bool = False


async def me(node: ServerNode, request: Request) -> Json:
    return {"user": request.scope.get(USER_KEY), "role": request.scope[ROLE_KEY], "server": node.id}


async def queries(node: ServerNode, request: Request) -> Json:
    """List every query, with its topology and each server's report."""
    stored, reports = list((await node.state()).queries.values()), node.reports()
    progress = await progress_of(node.backend, node.groups, stored, reports)

    def describe(query: StoredQuery) -> Json:
        report, topology = reports[query.id], None
        with suppress(EventProcError):  # the report has the error
            topology = node.persistent.topology(query)
        return {
            "id": query.id,
            "dialect": query.dialect,
            "text": query.text,
            "group": query.application_id,
            "reads": list(query.reads),
            "sink": query.sink,
            "state": report.state,
            "error": report.first_error,
            "topology": topology,
            **{name: report.total(name) for name in _SUMMED},
            **progress[query.id]._asdict(),
            "waiting_for": report.waiting_for,
            "servers": msgspec.to_builtins(report),
        }

    push_queries = await node.open_queries.list_push_queries()
    addresses = {name: peer.record.address for name, peer in node.registry.peers.items()}
    return {
        "queries": await node.backend.blocking(for_each, describe, stored),
        "push_queries": [{"id": it.id, "text": it.text, "user": it.user} for it in push_queries],
        "servers": {node.id: node.address} | addresses,
    }


async def groups(node: ServerNode, request: Request) -> Json:
    return {"groups": [_group_summary(each.report) for each in (await node.groups.poll()).values()]}


async def group(node: ServerNode, request: Request) -> Json:
    """The names are query parameters, since a group's name may contain slashes and dots."""
    name = request.query_params.get("topic", ""), request.query_params.get("group", "")
    if not (found := (await node.groups.poll()).get(name)):
        raise RequestError(
            NOT_FOUND, "there is no such group; pass ?topic=...&group=... as /admin/v2/groups has them"
        )
    added = {"lag": total_lag(found.report), "unhealthy": _unhealthy(found.report)}
    return found.report | added | {"lag_history": list(found.history)}


def _unhealthy(report: Json) -> list[str]:
    """The workers that report a fault which no parked partition accounts for, such as a stall."""
    parked = {each["owner"] for each in report["partitions"] if each["parked"] is not None}
    ailing = (each["id"] for each in report["members"] if each["healthy"] is False and not each["leaving"])
    return [name for name in ailing if name not in parked]


def _group_summary(report: Json) -> Json:
    partitions = report["partitions"]
    faults = *unreadable(report), *(place["position_error"] for _, place in positions_in(report))
    return {
        "topic": report["topic"],
        "group": report["group"],
        "workers": sum(each["state"] != "dead" for each in report["members"]),
        "partition_count": len(partitions),
        "unowned": sum(each["owner_state"] in (None, "dead") for each in partitions),
        "parked": sum(each["parked"] is not None for each in partitions),
        "unhealthy": _unhealthy(report),
        "lag": total_lag(report),
        "error": next(filter(None, faults), None),
    }


async def list_schemas(node: ServerNode, request: Request) -> Json:
    require(request.scope, "admin", _ADMIN)
    found = await node.backend.blocking(SchemaAdmin(node.backend.store).listing, await node.state())
    return {"schemas": [each | _location(node, each["topic"]) for each in found]}


async def lookup(node: ServerNode, request: Request) -> Json:
    require(request.scope, "admin", _ADMIN)
    return _location(node, check_topic(request.path_params["topic"]))


def _schema_route(handler: _SchemaHandler) -> Callable[[ServerNode, Request], Awaitable[Any]]:
    """Check the topic in the path first, and redirect if another server serves its namespace."""

    async def route(node: ServerNode, request: Request) -> Any:
        require(request.scope, "admin", _ADMIN)
        tenant, name, topic = (request.path_params[each] for each in ("tenant", "namespace", "topic"))
        namespaces, namespace = node.settings.namespaces, f"{tenant}/{name}"
        if namespace not in namespaces.known:
            has_tenant = any(each.startswith(f"{tenant}/") for each in namespaces.known)
            what = f"namespace {namespace!r:.200}" if has_tenant else f"tenant {tenant!r:.200}"
            raise RequestError(NOT_FOUND, f"there is no {what}; /admin/v2/lookup/TOPIC says where a topic is")
        if server := _other_server(node, namespace, request):
            query = request.url.include_query_params(authoritative="true").query
            return RedirectResponse(f"{server}{quote(request.scope['path'])}?{query}")
        if not _is_topic_name(topic) or namespaces.of(topic) != namespace:
            where = f"; that name belongs to {namespaces.of(topic)}" if _is_topic_name(topic) else ""
            raise RequestError(NOT_FOUND, f"there is no topic {topic!r:.260} in {namespace}{where}")
        try:
            return await handler(node, request, SchemaAdmin(node.backend.store), topic)
        except NoSchemaError as error:
            raise RequestError(NOT_FOUND, str(error)) from None

    return route


@_schema_route
async def schema_metadata(node: ServerNode, request: Request, admin: SchemaAdmin, topic: str) -> Json:
    return await node.backend.blocking(admin.metadata, topic)


@_schema_route
async def get_schema(node: ServerNode, request: Request, admin: SchemaAdmin, topic: str) -> Json:
    text = request.path_params.get("version")
    version = None if text is None else int(text) if text.isdecimal() and len(text) < 19 else _NO_VERSION
    return await node.backend.blocking(admin.get, topic, version)


@_schema_route
async def upload_schema(node: ServerNode, request: Request, admin: SchemaAdmin, topic: str) -> Json:
    upload = await read_body(request, Upload)
    return await node.backend.blocking(admin.upload, topic, upload, await node.state())


@_schema_route
async def repair_schema(node: ServerNode, request: Request, admin: SchemaAdmin, topic: str) -> Json:
    if request.query_params.keys() - {"authoritative"}:
        raise ConfigurationError('a repair takes its options in the body, as in {"dry_run": true}')
    dry_run = parse_body(await request.body() or b"{}", _RepairOptions).dry_run
    return await node.backend.blocking(admin.repair, topic, dry_run, await node.state())


def _other_server(node: ServerNode, namespace: str, request: Request) -> str | None:
    namespaces = node.settings.namespaces
    if (name := namespaces.known[namespace].server) is None or name == namespaces.own:
        return None
    if (url := namespaces.servers.get(name)) is None:
        raise RequestError(
            NO_SERVER, f"{namespace} is served by {name!r}, which has no URL; add it to [servers]"
        )
    if namespaces.own is None and url == node.address:
        return None
    if request.query_params.get("authoritative") == "true":  # or two servers could send it back and forth
        raise RequestError(
            NO_SERVER,
            f"this request was sent here for {namespace}, which this server takes to be served by {name!r}; "
            "give every server the same --namespaces file, and each its --name",
        )
    return url


def _is_topic_name(name: str) -> bool:
    with suppress(ConfigurationError):
        return bool(check_topic(name))
    return False


def _location(node: ServerNode, topic: str) -> Json:
    tenant, _, namespace = node.settings.namespaces.of(topic).partition("/")
    return {"topic": topic, "tenant": tenant, "namespace": namespace}
