"""How the runtime waits for a schema that the work thread has stopped waiting for."""

import asyncio
from copy import copy

from eventproc.core.worker.lease_guard import Gate, LeaseGuard
from eventproc.model.errors import SchemaPendingError
from eventproc.model.event_serdes import when_done


async def fetch_failure(pending: SchemaPendingError, guard: LeaseGuard | None = None) -> Exception | None:
    """Wait until the fetch has ended, or `guard` ends the work. Return the fetch's error, if it has one."""
    fetch, ended = pending.fetch, asyncio.Event()
    when_done(fetch, ended)
    while not fetch.done():
        if guard and not guard.allows(Gate.WORK):
            return None
        await (guard.wait_for(ended) if guard else ended.wait())
    error = fetch.exception()
    return copy(error) if isinstance(error, Exception) else None  # others share it, and it gets notes
