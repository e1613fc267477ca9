"""Keeps a query that waits for the schema registry from holding a turn meanwhile."""

from collections.abc import Callable
from typing import Any, TypeVar

from eventproc.model.errors import SchemaPendingError
from eventproc.model.serde import SCHEMA_PATIENCE
from eventproc.query.sql.formats.registered.framed import PATIENCE
from eventproc.server.engine.turns import Share
from eventproc.streams.runtime.schema_waits import fetch_failure

_T = TypeVar("_T")


def impatiently(call: Callable[..., _T], *args: Any) -> _T:
    """The call raises SchemaPendingError rather than wait for a schema."""
    token = SCHEMA_PATIENCE.set(PATIENCE)
    try:
        return call(*args)
    finally:
        SCHEMA_PATIENCE.reset(token)


async def with_schemas(share: Share, call: Callable[..., _T], *args: Any) -> _T:
    """Make a call that can be repeated, again after each schema that it has lacked."""
    while True:
        try:
            return await share.run(impatiently, call, *args)
        except SchemaPendingError as pending:
            if error := await fetch_failure(pending):
                raise error from None
