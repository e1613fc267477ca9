"""What a server's persistent queries share: one log, one thread for leases, and one heartbeat."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from eventproc.coordination.lease_thread import LeaseThread
from eventproc.coordination.records import Keys
from eventproc.core.processor.environment import buffer_bytes
from eventproc.core.worker.host import WorkerHost
from eventproc.logs import open_log
from eventproc.server.engine.backend import Backend
from eventproc.server.engine.command_log import INTERNAL_PREFIX
from eventproc.streams.runtime.run_context import WorkThread
from eventproc.streams.runtime.settings import GROUP_TOPIC

_BUFFER_BYTES, _CLOSE_TIMEOUT = 256 << 20, 2.0


@asynccontextmanager
async def hosting(backend: Backend, interval: float) -> AsyncIterator[WorkerHost]:
    """The log is not the backend's, so that push queries do not take the buffers of persistent ones."""
    groups = Keys(GROUP_TOPIC, INTERNAL_PREFIX).root.removesuffix("/")
    leases = LeaseThread.for_host(backend.settings.manager, backend.server_id, groups, interval)
    log = open_log(backend.log.settings, buffer_bytes(_BUFFER_BYTES))
    try:
        yield WorkerHost(
            backend.server_id, log, leases, lambda: WorkThread(backend.turns.share(is_brief=False))
        )
    finally:
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT):
                await log.close()
