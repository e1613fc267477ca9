"""One server's engine: its parts, and their background tasks."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from eventproc.logs.buffers import wait_for_event
from eventproc.model.errors import EventProcError, summary
from eventproc.model.timing import clock
from eventproc.query.sql.parser import parse
from eventproc.server.engine.backend import Backend
from eventproc.server.engine.command_executor import CommandExecutor
from eventproc.server.engine.command_log import CatalogState
from eventproc.server.engine.group_monitor import IDLE_POLL_INTERVAL, GroupMonitor
from eventproc.server.engine.open_queries import OpenQueries
from eventproc.server.engine.peers import ServerRecord, ServerRegistry
from eventproc.server.engine.persistent import ClusterReport, PersistentQueries, QueryReport
from eventproc.server.engine.table_copies import TableCopies
from eventproc.server.engine.window_expiry import WindowExpiry
from eventproc.server.errors import COMMAND_TIMEOUT, RequestError
from eventproc.server.settings import ServerSettings
from eventproc.streams.state.file import check_directory

_COMMAND_TIMEOUT, _DEREGISTER_TIMEOUT = 5.0, 2.0


class ServerNode:
    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        #: Its base URL, once it listens.
        self.address = ""
        self.backend = backend = Backend(settings)
        self.id = backend.server_id
        self.registry = ServerRegistry(backend.store, self.id)
        self.persistent = PersistentQueries(backend, self.registry.all_have_applied)
        self.executor = CommandExecutor(backend, self.persistent)
        self.open_queries = OpenQueries(backend, self.registry)
        self.tables = TableCopies(backend)
        self.groups = GroupMonitor(backend)
        #: Where long responses queue for the event loop.
        self.writers = asyncio.Lock()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Run the engine within the block. Raises if the log or the store cannot be used."""
        backend = self.backend
        try:
            if self.settings.state_dir:
                await backend.blocking(check_directory, self.settings.state_dir)
            await backend.log.ensure_exists()
            await backend.blocking(backend.commands.replay)
            await backend.blocking(parse, "SHOW STREAMS;")  # or the first query would wait for the grammar
            await self._heartbeat()
            intervals = {
                self.open_queries.sync_with_store: 0.25,
                self.executor.clean_up: 1.0,
                self.tables.keep_up: 2.0,
                WindowExpiry(backend).run_due: 1.0,
                self.groups.keep_history: IDLE_POLL_INTERVAL,
            }
            tasks = [asyncio.create_task(self._repeat(*each)) for each in intervals.items()]
            # Other servers may be waiting to hear that this one has applied a command.
            beat = self._repeat(self._heartbeat, self.settings.lease_duration / 6, self.persistent.advanced)
            tasks += [asyncio.create_task(beat), asyncio.create_task(self.persistent.run())]
            try:
                yield
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
                await self.tables.close()
                with suppress(EventProcError, TimeoutError):  # the others forget it in time
                    async with asyncio.timeout(_DEREGISTER_TIMEOUT):
                        await backend.blocking(self.registry.forget, self.id)
        finally:
            await backend.close()

    async def state(self, command: int | None = None) -> CatalogState:
        """Return the latest catalog. With `command`, first wait until it includes that command's number."""
        deadline = clock() + _COMMAND_TIMEOUT
        while (state := await self.backend.state()).next <= (-1 if command is None else command):
            if clock() > deadline:
                message = f"command {command} is not in the catalog; do the servers share one store?"
                raise RequestError(COMMAND_TIMEOUT, message)
            await asyncio.sleep(0.1)
        return state

    def reports(self) -> defaultdict[str, ClusterReport]:
        """Return the servers' reports on each persistent query. An unknown query's is empty."""
        found: defaultdict[str, ClusterReport] = defaultdict(ClusterReport)
        for name, report in self.persistent.reports().items():
            found[name][self.id] = report
        for server, peer in self.registry.peers.items():
            for name in found.keys() & peer.record.queries.keys():
                silent = QueryReport(state="UNRESPONSIVE")
                found[name][server] = silent if peer.silent_leases > 1 else peer.record.queries[name]
        # Not in the heartbeats, which a former release could then not read.
        for name in found.keys() & self.backend.commands.state.paused:
            answering = [server for server, each in found[name].items() if each.state != "UNRESPONSIVE"]
            found[name].update(dict.fromkeys(answering, QueryReport(state="PAUSED")))
        return found

    async def _heartbeat(self) -> None:
        record = ServerRecord(
            address=self.address,
            lease_duration=self.settings.lease_duration,
            queries=self.persistent.reports(for_heartbeat=True),
            applied=self.persistent.applied,
        )
        await self.backend.blocking(self.registry.heartbeat, record)

    async def _repeat(
        self, job: Callable[[], Awaitable[object]], interval: float, sooner: asyncio.Event | None = None
    ) -> None:
        failed = None
        while True:
            await (wait_for_event(sooner, interval) if sooner else asyncio.sleep(interval))
            try:
                await job()
                failed = None
            except Exception as error:
                if failed != (failed := summary(error)):
                    self.backend.logger.warning("upkeep failed, and is tried again", error=failed)
