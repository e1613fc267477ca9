"""GET /metrics: this server's own figures, for Prometheus. It asks neither the store nor the log."""

from collections import Counter, defaultdict
from collections.abc import Awaitable
from typing import get_args, get_type_hints

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Send

from eventproc.core.worker.histogram import DURATIONS, Histogram
from eventproc.model.timing import clock
from eventproc.monitoring.metrics import CONTENT_TYPE, Samples, exposition
from eventproc.server.auth.guard import FAILED_LOGINS_KEY
from eventproc.server.engine.node import ServerNode
from eventproc.server.engine.persistent import QueryReport

_METRICS = {
    "catalog_readable": ("gauge", "1 if the last read of the catalog succeeded"),
    "peers": ("gauge", "Other servers whose heartbeat is recent"),
    "query_state": ("gauge", "1 for the state that the persistent query has on this server"),
    "query_tasks": ("gauge", "How many of the query's tasks this server runs"),
    "query_lag": ("gauge", "Offsets that those tasks have yet to process"),
    "query_events_in": ("counter", "Events that the query has read on this server"),
    "query_rows_out": ("counter", "Rows that the query has written on this server"),
    "query_records_skipped": ("gauge", "Records that those tasks have left out since the query began"),
    "open_queries": ("gauge", "Open push and pull queries"),
    "max_open_queries": ("gauge", "How many may be open"),
    "requests": ("counter", "Requests, by route and status"),
    "failed_logins": ("counter", "Requests that were refused at the login, by reason"),
    "request_duration_seconds": ("histogram", "Time from a request until its response began"),
}
_STATES = get_args(get_type_hints(QueryReport)["state"])
#: The key of the server's `RequestCounts` in an ASGI scope.
COUNTS_KEY = "eventproc.requests"


class RequestCounts:
    """By the route's pattern and never its path, so that no client can add a series."""

    def __init__(self) -> None:
        self.statuses = Counter[tuple[str, int]]()
        self.durations = defaultdict[str, Histogram](lambda: Histogram(DURATIONS))

    def counting(self, route: str, send: Send) -> Send:
        def send_counted(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                self.statuses[route, message["status"]] += 1
                self.durations[route].pending.append(clock() - began)
                self.durations[route].fold()
            return send(message)

        began = clock()
        return send_counted


async def metrics(node: ServerNode, request: Request) -> Response:
    counts: RequestCounts = request.scope[COUNTS_KEY]
    durations = [("request_duration_seconds", {"route": at}, it) for at, it in counts.durations.items()]
    text = exposition("eventproc_server", _METRICS, _samples(node, request), durations)
    return Response(text, media_type=CONTENT_TYPE)


def _samples(node: ServerNode, request: Request) -> Samples:
    yield "catalog_readable", {}, node.persistent.catalog_error is None
    yield "peers", {}, sum(each.silent_leases <= 1 for each in node.registry.peers.values())
    for name, report in node.persistent.reports().items():
        query = {"query": name}
        for state in _STATES:
            yield "query_state", query | {"state": state}, state == report.state
        yield "query_tasks", query, report.tasks
        if report.tasks:  # or a failing or paused query would look caught up
            yield "query_lag", query, report.lag
        yield "query_events_in", query, report.events_in
        yield "query_rows_out", query, report.rows_out
        skipped = Counter[str]()
        for each in report.skipped:  # not by subject, which may be a name from the data
            skipped[each.reason] += each.count
        for reason, count in skipped.items():
            yield "query_records_skipped", query | {"reason": reason}, count
    for kind in "push", "pull":
        yield "open_queries", {"kind": kind}, sum(it.startswith(kind) for it in node.open_queries.local)
    yield "max_open_queries", {}, node.settings.max_queries
    for (route, status), count in request.scope[COUNTS_KEY].statuses.items():
        yield "requests", {"route": route, "status": str(status)}, count
    for reason, count in request.scope.get(FAILED_LOGINS_KEY, {}).items():
        yield "failed_logins", {"reason": reason}, count
