"""What all parts of a server share: the log, the store, and the threads that keep work off the event loop."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar

from msgspec.structs import replace

from eventproc.core.processor.environment import buffer_bytes
from eventproc.core.worker.producer import Producer
from eventproc.logs import open_log
from eventproc.logs.base import Retention, Sieve
from eventproc.logs.buffers import wait_for_event
from eventproc.model.connection import parse_connection
from eventproc.model.endpoints import parse_endpoint
from eventproc.model.errors import StoreError, TopicExistsError
from eventproc.model.events import EventData
from eventproc.model.logger import Logger
from eventproc.model.positions import EventPosition
from eventproc.model.threads import DaemonThreads
from eventproc.model.timing import clock
from eventproc.query.catalog.relations import Relation
from eventproc.query.catalog.schemas import Schemas
from eventproc.query.catalog.store import CatalogStore
from eventproc.query.sql.syntax import Name
from eventproc.server.engine.command_log import CatalogState, CommandLog
from eventproc.server.engine.topic_partitioners import TopicPartitioners
from eventproc.server.engine.turns import Share, Turns
from eventproc.server.settings import ServerSettings
from eventproc.streams.state.store import CacheBudget

_T = TypeVar("_T")

_BUFFER_BYTES, _SEARCH_BYTES, _READ_BATCH = 128 << 20, 32 << 20, 2000
_STORE_TIMEOUT = 60.0
#: A schema is cached for this many times as long as it took to load.
_SCHEMA_CACHE_FACTOR = 10


class Backend:
    def __init__(self, settings: ServerSettings) -> None:
        self.settings, self.server_id = settings, secrets.token_hex(4)
        # Connection settings must name a topic, although one log serves all topics.
        endpoint = parse_endpoint(settings.log, has_credential="credential" in settings.options)
        topic = None if endpoint.topic else "any"
        connection = parse_connection(settings.log, topic, settings.options)
        self.log = open_log(connection, buffer_bytes(_BUFFER_BYTES))
        # Slow queries with a backlog can hold all of a log's buffers for seconds.
        self._search_log = open_log(self.log.settings, buffer_bytes(_SEARCH_BYTES))
        self.store = CatalogStore(settings.manager)
        self.commands = CommandLog(self.store)
        self.logger = Logger({})
        self.turns = Turns()
        #: The cache budget that all push and pull queries share, and the bytes of their unsent rows.
        self.budget, self.unsent = CacheBudget(stores=0), 0
        self._threads = DaemonThreads("eventproc-server", 32, keep_idle=False)
        self._partitioners = TopicPartitioners(self.log)
        self._cache: dict[Relation, tuple[Relation, float]] = {}

    async def blocking(self, call: Callable[..., _T], *args: Any) -> _T:
        try:
            async with asyncio.timeout(_STORE_TIMEOUT) as timeout:
                return await asyncio.wrap_future(self._threads.submit(call, *args))
        except TimeoutError:
            if not timeout.expired():
                raise
            raise StoreError(f"the store did not answer in {_STORE_TIMEOUT:g} s") from None

    async def compute(self, call: Callable[..., _T], *args: Any, share: Share) -> _T:
        """Like `blocking`, for work whose cost a user decides, such as planning. It takes turns."""
        try:
            async with asyncio.timeout(_STORE_TIMEOUT) as timeout:
                return await share.run(call, *args)
        except TimeoutError:
            if not timeout.expired():
                raise
            message = f"the store did not answer in {_STORE_TIMEOUT:g} s, or the server is overloaded"
            raise StoreError(message) from None

    async def state(self) -> CatalogState:
        """Return the catalog, with every command that any server has acknowledged."""
        return await self.blocking(self.commands.catch_up)

    def finder(self, state: CatalogState) -> Callable[[Name], Relation]:
        """Return a blocking function that looks up a stream or table, with its columns."""
        return lambda name: self.with_columns(state.relation(name))

    def with_columns(self, relation: Relation) -> Relation:
        """Fill in the columns from the topic's schema. Blocks, and raises if the schema is broken."""
        if relation.columns:
            return relation
        cached, expires = self._cache.get(relation, (relation, 0.0))
        if (started := clock()) >= expires:
            schemas = Schemas(self.store, relation.topic)
            if not (schema := schemas.all().get(relation.checksum)):
                raise schemas.lacks(relation)
            cached = replace(relation, columns=schema.columns).with_registry(self.settings.registry)
            fresh = {name: each for name, each in self._cache.copy().items() if each[1] > started}
            self._cache = fresh | {relation: (cached, started + _SCHEMA_CACHE_FACTOR * (clock() - started))}
        return cached

    async def offsets(self, topic: str, *, latest: bool) -> list[int]:
        """Return each partition's first offset, or with `latest`, its end offset."""
        partitions = range((await self.log.describe(topic)).partition_count)
        position = EventPosition.latest() if latest else EventPosition.earliest()
        found = await self.log.resolve(topic, partitions, position)
        return [found[number] for number in partitions]

    async def read_range(
        self, topic: str, starts: Sequence[int], ends: Sequence[int], sieve: Sieve | None = None
    ) -> AsyncGenerator[tuple[int, list[EventData], int], None]:
        """Yield a partition, its next events, and the offset after them. Raises if the log is unreachable.

        With a `sieve` it is a search, which yields only what that keeps, and waits for no query's reading.
        """
        wake, log = asyncio.Event(), self._search_log if sieve else self.log
        if sieve:
            await log.describe(topic)  # it may have been made again
        readers = [log.read(topic, n, start, wake) for n, start in enumerate(starts) if start < ends[n]]
        try:
            if sieve:
                for reader in readers:
                    log.narrow(reader, sieve)
            while readers:
                moved = False
                for reader in list(readers):
                    before, end, reader.wants_details = reader.position, ends[reader.partition], True
                    events = reader.take(_READ_BATCH)
                    if reader.position >= end:
                        events = [each for each in events if each.offset < end]
                        readers.remove(reader)
                        reader.close()
                    if reader.position > before:
                        moved = True
                        if sieve:
                            found = sieve([it.key for it in events], (it.timestamp for it in events))
                            events = [events[n] for n in found]
                        yield reader.partition, events, min(reader.position, end)
                    elif error := reader.failure or reader.transient_error:
                        raise error
                if not moved:
                    await wait_for_event(wake, 1)
        finally:
            for reader in readers:
                reader.close()

    async def append(self, topic: str, events: list[EventData]) -> None:
        """Look the topic up afresh, since any server may just have dropped it and made it again."""
        self.producer.forget(topic)
        await self.send(topic, events)

    async def send(self, topic: str, events: list[EventData]) -> None:
        """Write events, each in the partition where the topic's other producers put its key."""
        keyed = any(each.key is not None for each in events)
        partitioner = await self._partitioners.of(topic) if keyed else None
        await self.producer.send(topic, events, partitioner=partitioner)

    @cached_property
    def producer(self) -> Producer:
        return Producer(self.log, asyncio.get_running_loop())

    async def ensure_topic(self, topic: str, partitions: int, retention: Retention = "default") -> None:
        if topic not in await self.log.topics():  # listing needs no right to create topics
            with suppress(TopicExistsError):
                await self.log.create_topic(topic, partitions, retention)

    async def close(self) -> None:
        await self.producer.close()
        await asyncio.gather(self._search_log.close(), self.log.close())
