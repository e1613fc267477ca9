"""The ASGI application, and the table of all its routes."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from eventproc.query.common.encoding import finite_json
from eventproc.server.engine.node import ServerNode
from eventproc.server.errors import as_request_error
from eventproc.server.http.streaming import JSON, ClientGoneError, ResponseWriter
from eventproc.server.routes import admin, dashboard, epl, metrics
from eventproc.server.routes.ksql import info, inserts, queries, statements
from eventproc.server.settings import ServerSettings

_SCHEMAS = "/admin/v2/schemas/{tenant}/{namespace}/{topic}"
#: Each returns a Response, or a value to send as JSON.
_ROUTES: dict[str, Callable[[ServerNode, Request], Awaitable[Any]]] = {
    "POST /ksql": statements.ksql,
    "POST /close-query": queries.close_query,
    "GET /info": info.info,
    "GET /healthcheck": info.healthcheck,
    "GET /metrics": metrics.metrics,
    "GET /status": info.statuses,
    "GET /status/{command:path}": info.status,
    "POST /epl/open_target": epl.open_target,
    "POST /epl/send": epl.send,
    "POST /epl/register": epl.register,
    "POST /epl/deregister": epl.deregister,
    "GET /epl/queries": epl.queries,
    "GET /admin/v2/me": admin.me,
    "GET /admin/v2/queries": admin.queries,
    "GET /admin/v2/groups": admin.groups,
    "GET /admin/v2/group": admin.group,
    "GET /admin/v2/schemas": admin.list_schemas,
    "GET /admin/v2/lookup/{topic}": admin.lookup,
    f"GET {_SCHEMAS}/metadata": admin.schema_metadata,
    f"GET {_SCHEMAS}/schema": admin.get_schema,
    f"GET {_SCHEMAS}/schema/{{version}}": admin.get_schema,
    f"POST {_SCHEMAS}/schema": admin.upload_schema,
    f"POST {_SCHEMAS}/repair": admin.repair_schema,
    "GET /": dashboard.root,
    "GET /dashboard": dashboard.home,
    "GET /dashboard/server-of/{topic}": dashboard.server_of,
    "GET /dashboard/{name:path}": dashboard.asset,
}
#: These write their own response. Once they have begun it, they raise nothing but ClientGoneError.
_STREAMING_ROUTES: dict[str, Callable[[ServerNode, Request, ResponseWriter], Awaitable[None]]] = {
    "POST /query-stream": queries.query,
    "POST /query": queries.query,
    "POST /inserts-stream": inserts.inserts,
    "POST /epl/fetch": epl.fetch,
    "POST /epl/sweep": epl.sweep,
    "POST /epl/follow": epl.follow,
}


@dataclass(frozen=True)
class _Endpoint:
    node: ServerNode
    route: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, send = Request(scope, receive), scope[metrics.COUNTS_KEY].counting(self.route, send)
        try:
            if self.route in _STREAMING_ROUTES:
                writer = ResponseWriter(request, send, self.node.settings.write_timeout, self.node.writers)
                return await _STREAMING_ROUTES[self.route](self.node, request, writer)
            result = await _ROUTES[self.route](self.node, request)
        except (ClientGoneError, ClientDisconnect):
            return None
        except Exception as cause:
            error = as_request_error(cause)
            result = Response(finite_json(error.body()), error.status, media_type=JSON)
        if not isinstance(result, Response):
            result = Response(finite_json(result), media_type=JSON)
        return await result(scope, receive, send)


class App(Router):
    def __init__(self, node: ServerNode) -> None:
        self.node = node
        listed = [(name, *name.split()) for name in (*_ROUTES, *_STREAMING_ROUTES)]
        routes = [Route(path, _Endpoint(node, name), methods=[method]) for name, method, path in listed]
        super().__init__(routes, redirect_slashes=False)
        self._counts = metrics.RequestCounts()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[metrics.COUNTS_KEY] = self._counts
        await super().__call__(scope, receive, send)

    @property
    def address(self) -> str:
        return self.node.address

    @address.setter
    def address(self, url: str) -> None:
        self.node.address = url

    def drain(self) -> None:
        """End the responses that would otherwise go on for ever."""
        self.node.open_queries.drain()


@asynccontextmanager
async def serving(settings: ServerSettings) -> AsyncIterator[App]:
    async with (node := ServerNode(settings)).running():
        yield App(node)
