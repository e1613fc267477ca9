"""PRINT's role check, and ksqlDB's lines of text for it."""

import re
from datetime import timedelta
from typing import Any

from starlette.requests import Request

from eventproc.logs.internal_topics import is_internal
from eventproc.model.events import EPOCH
from eventproc.query.catalog.relations import Relation
from eventproc.query.sql.plan import SelectPlan
from eventproc.server.auth.roles import require
from eventproc.server.errors import RequestError
from eventproc.server.routes.ksql.result_formats import DelimitedFormat

#: Kafka Connect keeps its connectors' passwords in a topic that is usually named so.
_CONNECT_CONFIGS = re.compile(r"connect.*[-_.]configs?$")
_LINE_BREAKS = str.maketrans({"\n": "\\n", "\r": "\\r"})


def authorize(request: Request, topic: str) -> None:
    """A reader sees only declared columns. A writer could declare the others, so it may see whole records."""
    if is_internal(topic) or _CONNECT_CONFIGS.search(topic):
        require(request.scope, "admin", "PRINT of an internal topic")
    require(request.scope, "writer", "PRINT")


class TextFormat(DelimitedFormat):
    """One line for each record."""

    def __init__(self, plan: SelectPlan, relation: Relation | None) -> None:
        super().__init__(plan, push=True)
        self._formats = (relation.key_format, relation.value_format) if relation else ("unknown", "unknown")

    def header(self, query_id: str) -> bytes:
        return "Key format: {}\nValue format: {}\n".format(*self._formats).encode()

    def rows(self, rows: list[Any], batching: bool) -> list[bytes]:
        return [
            f"rowtime: {_time(time)}, key: {_shown(key)}, value: {_shown(value)}, partition: {n}\n".encode()
            for time, n, _, key, value in rows
        ]

    def footer(self, error: RequestError | None, at_limit: bool) -> bytes:
        return f"{error}\n".encode() if error else b""


def _shown(text: str | None) -> str:
    return "<null>" if text is None else text.translate(_LINE_BREAKS)


def _time(timestamp: int | None) -> str:
    if timestamp is None or timestamp < 0:
        return "N/A"
    try:
        return f"{EPOCH + timedelta(milliseconds=timestamp):%Y/%m/%d %H:%M:%S}.{timestamp % 1000:03} Z"
    except OverflowError:
        return str(timestamp)
