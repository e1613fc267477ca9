"""Executes commands, and later deletes the topics and state that they leave unused."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from msgspec.structs import replace

from eventproc.logs.base import Retention, same_topic
from eventproc.model.errors import TopicNotFoundError
from eventproc.model.timing import clock
from eventproc.query.catalog.relations import Relation
from eventproc.query.catalog.schemas import Schemas
from eventproc.query.sql.formats.inference import register_schemas
from eventproc.server.engine.backend import Backend
from eventproc.server.engine.command_log import INTERNAL_PREFIX, CatalogState, Command, StoredQuery
from eventproc.server.engine.persistent import PersistentQueries, app_options, wait_until_stopped
from eventproc.server.errors import COMMAND_TIMEOUT, RequestError
from eventproc.streams import StreamsApp, StreamsBuilder

#: In seconds, beyond the lease for which a dead server is waited for.
_APPLY_TIMEOUT = 20.0


class CommandExecutor:
    def __init__(self, backend: Backend, persistent: PersistentQueries) -> None:
        self._backend, self._persistent = backend, persistent
        #: When this server first saw each query and each topic that is to be deleted.
        self._first_seen: dict[object, float] = {}
        # Of two commands that are planned at once, one would have to be planned again.
        self._lock = asyncio.Lock()

    async def execute(
        self, plan: Callable[[CatalogState], Awaitable[Command | str]], *, latest: bool = False
    ) -> tuple[Command | str, int]:
        """Return the command and its number, once it has taken effect on every server.

        `plan` is called again if another server's command comes first. It returns a message if there is
        nothing to do. With `latest`, a new query starts at the end of its topics.
        """
        backend = self._backend
        async with self._lock:
            while True:
                if isinstance(planned := await plan(state := await backend.state()), str):
                    return planned, state.next - 1
                command = await self._prepare(planned, latest)
                if await backend.blocking(backend.commands.append, state, command):
                    break
                if command.started and command.started.dialect == "EPL":
                    await backend.log.delete_topic(command.started.topic)
        self._persistent.wake()
        for name in command.terminated:
            await wait_until_stopped(backend, state.queries[name])
        if command.paused or (command.started and command.started.revision):
            await self._wait_until_applied(state.next)
        elif command.started:
            await self._persistent.wait_for_readers(command.started)
        if command.doomed:
            await self._delete_topics(command.doomed)
        return command, state.next

    async def clean_up(self) -> None:
        """Every server does this, since the one that accepted a command may have died right after."""
        state, now = self._backend.commands.state, clock()
        pending = *state.terminated, *state.doomed.items()
        self._first_seen = {each: self._first_seen.get(each, now) for each in pending}
        # The wait lets a server that was just starting the query finish making its topics.
        cutoff = now - self._backend.settings.lease_duration
        due = {each for each, seen in self._first_seen.items() if seen < cutoff}
        for name, query in state.terminated.items():
            if name in due:
                await wait_until_stopped(self._backend, query)
                await self._delete_query(query)
        if doomed := dict(state.doomed.items() & due):
            await self._delete_topics(doomed)

    async def _wait_until_applied(self, number: int) -> None:
        try:
            async with asyncio.timeout(_APPLY_TIMEOUT + self._backend.settings.lease_duration) as timeout:
                await self._persistent.wait_until_applied(number)
        except TimeoutError:
            if not timeout.expired():
                raise
            raise RequestError(
                COMMAND_TIMEOUT,
                "the statement is recorded, but a server has not applied it yet; if one runs an earlier "
                "release, upgrade or stop it",
            ) from None

    async def _prepare(self, command: Command, latest: bool) -> Command:
        """Create the command's topics and schema. If it then loses a race, they do no harm."""
        backend, log = self._backend, self._backend.log
        if relation := command.created:
            await backend.blocking(register_schemas, relation)
            retention: Retention = "table" if relation.kind == "TABLE" else "results"
            await backend.ensure_topic(relation.topic, relation.partitions, retention)
            command = replace(command, created=await backend.blocking(self._with_schema, relation))
        if query := command.started:
            if latest and not query.revision:
                ends = {topic: await backend.offsets(topic, latest=True) for topic in query.reads.values()}
                command = replace(command, started=replace(query, starts=ends))
            if query.dialect == "EPL":
                await log.create_topic(query.topic, 1, "results")
        return replace(command, doomed={each: (await log.describe(each)).identity for each in command.doomed})

    def _with_schema(self, relation: Relation) -> Relation:
        schemas = Schemas(self._backend.store, relation.topic)
        schemas.all()  # raises now if the schema is broken, and not once the relation exists
        schema = schemas.change(lambda known: replace(known, columns=relation.columns, origin="declared"))
        return replace(relation, columns=(), checksum=schema.checksum).with_registry(None)

    async def _delete_query(self, query: StoredQuery) -> None:
        backend = self._backend
        # Any topology will do, as the app's records name its topics. Its own may no longer compile.
        (builder := StreamsBuilder()).stream(INTERNAL_PREFIX)
        app = StreamsApp(builder.build(), backend.settings.log, query.application_id, **app_options(backend))
        await app.delete(backend.settings.manager)
        for topic in await backend.log.topics():
            if topic.startswith(f"{query.application_id}-"):
                await backend.log.delete_topic(topic)
        await self._record(Command(cleaned=[query.id]), lambda state: query.id in state.terminated)

    async def _delete_topics(self, doomed: dict[str, str | None]) -> None:
        for topic, identity in doomed.items():
            with suppress(TopicNotFoundError):
                found = await self._backend.log.describe(topic)
                still_doomed = (topic, identity) in (await self._backend.state()).doomed.items()
                if still_doomed and same_topic(found.identity, identity):
                    await self._backend.log.delete_topic(topic)
        await self._record(Command(deleted=doomed), lambda state: bool(doomed.items() & state.doomed.items()))

    async def _record(self, command: Command, needed: Callable[[CatalogState], bool]) -> None:
        backend = self._backend
        while needed(state := await backend.state()):
            await backend.blocking(backend.commands.append, state, command)
