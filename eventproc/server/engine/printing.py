"""PRINT: a topic's records as rows of text, whatever their format."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from eventproc.logs.buffers import wait_for_event
from eventproc.model.errors import EventProcError, SchemaPendingError, TopicNotFoundError
from eventproc.model.events import EventData
from eventproc.query.catalog.relations import ColumnDef, Relation
from eventproc.query.catalog.types import BIGINT, INTEGER, STRING
from eventproc.query.common.budget import pause
from eventproc.query.common.errors import TextError, suggestion
from eventproc.query.sql import syntax
from eventproc.query.sql.analyser import analyse
from eventproc.query.sql.formats import json_writer
from eventproc.query.sql.formats.registered.framed import FRAMED
from eventproc.query.sql.formats.registered.whole import unless_unreadable, whole_reader
from eventproc.query.sql.names import FromItem
from eventproc.query.sql.parser import parse
from eventproc.query.sql.plan import SelectPlan
from eventproc.query.sql.steps import RecordReader
from eventproc.server.engine.backend import Backend
from eventproc.server.engine.open_queries import OpenQuery
from eventproc.server.engine.schema_waits import impatiently
from eventproc.server.engine.transient import Batches
from eventproc.server.engine.turns import Share

_COLUMNS = ("PARTITION", INTEGER), ("OFFSET", BIGINT), ("KEY", STRING), ("VALUE", STRING)
_BATCH = 200
#: In seconds, how often it checks that the topic is still there, and for new partitions.
_CHECK_INTERVAL = 5.0
_CONTROLS = frozenset(range(32)) - frozenset(b"\t\n\r")


def result_plan(statement: syntax.Print) -> SelectPlan:
    """A plan that only tells the result's columns and its LIMIT."""
    columns = tuple(ColumnDef(*each) for each in _COLUMNS)
    records = Relation(name="R", kind="STREAM", topic="", partitions=1, columns=columns, key_format="NONE")
    select: Any = parse("SELECT ROWTIME, * FROM r")
    plan = analyse(select, lambda _: records)
    plan.limit = statement.limit
    return plan


class TopicPrinter:
    def __init__(self, backend: Backend, statement: syntax.Print) -> None:
        self._backend, self._statement, self._topic = backend, statement, statement.topic.text
        self._starts: list[int] = []
        #: A stream or table on the topic, which tells what its binary keys and values mean.
        self.relation: Relation | None = None
        self._reader: RecordReader | None = None
        registry = backend.settings.registry
        self._by_schema = whole_reader(registry) if registry else lambda _: None

    async def open(self) -> None:
        backend, (topic, at) = self._backend, self._statement.topic
        if topic not in (topics := await backend.log.topics()):
            hint = suggestion(topic, topics, "SHOW TOPICS lists them")
            raise TextError(at, f"there is no topic {topic!r:.250} (case matters); {hint}")
        self._starts = await backend.offsets(topic, latest=not self._statement.from_beginning)
        for relation in backend.commands.state.relations_on(topic)[:1]:
            with suppress(EventProcError):  # a broken schema is one reason to look at the records
                self.relation = await backend.blocking(backend.with_columns, relation)
                self._reader = await backend.blocking(RecordReader, FromItem(self.relation, ""))

    async def batches(
        self, query: OpenQuery, share: Share, encode: Callable[[list[Any]], list[bytes]]
    ) -> Batches:
        backend, topic, interval = self._backend, self._topic, self._statement.interval
        readers = [backend.log.read(topic, n, start, query.wake) for n, start in enumerate(self._starts)]
        seen, loop = 0, asyncio.get_running_loop()
        check_at = loop.time() + _CHECK_INTERVAL
        try:
            while not query.ended:
                is_idle = True
                for reader in readers:
                    reader.wants_details = True
                    if events := reader.take(_BATCH):
                        is_idle, chosen = False, events[-seen % interval :: interval]
                        seen += len(events)
                        try:
                            rows = await share.run(impatiently, self._rows, reader.partition, chosen)
                        except SchemaPendingError:  # the wait for the registry must not hold a turn
                            rows = await backend.blocking(self._rows, reader.partition, chosen)
                        if rows:
                            yield await share.run(encode, rows)
                    elif reader.failure:
                        raise reader.failure
                if loop.time() >= check_at:
                    check_at = loop.time() + _CHECK_INTERVAL
                    added = range(len(readers), await self._partition_count())
                    readers += [backend.log.read(topic, n, 0, query.wake) for n in added]
                elif is_idle:
                    await wait_for_event(query.wake, check_at - loop.time())
        finally:
            for reader in readers:
                reader.close()

    async def _partition_count(self) -> int:
        try:
            async with asyncio.timeout(1):
                return (await self._backend.log.describe(self._topic)).partition_count
        except TopicNotFoundError:
            raise TopicNotFoundError(f"topic {self._topic!r} has been deleted, so PRINT ends") from None
        except (EventProcError, TimeoutError):
            return 0

    def _rows(self, partition: int, events: list[EventData]) -> list[Any]:
        rows = []
        for it in events:
            pause()
            rows.append([it.timestamp, partition, it.offset, self._key(it.key), self._value(it.body)])
        return rows

    def _key(self, key: bytes | None) -> str | None:
        if key is None:
            return None
        if self._reader and self.relation and (self.relation.window or _text(key) is None):
            with unless_unreadable():
                values, bounds = self._reader.key_of(key)
                if any(each is not None for each in values):
                    text = _spelled(self.relation.keys, values)
                    return f"[{text}@{bounds[0]}/{bounds[1]}]" if bounds else text
        return self._by_schema(key) or _text_or_hex(key)

    def _value(self, body: bytes | None) -> str | None:
        if body is None:
            return None
        # A KAFKA number can look like a schema's id.
        is_framed = not self.relation or self.relation.value_format in (*FRAMED, "JSON")
        if is_framed and (text := self._by_schema(body)):
            return text
        if self._reader and self.relation and _text(body) is None:
            with unless_unreadable():
                if type(values := self._reader.decode(body)) is tuple:
                    return _spelled(self.relation.values, values)
        return _text_or_hex(body)


def _spelled(columns: tuple[ColumnDef, ...], values: Any) -> str:
    if len(columns) == 1 and type(values[0]) is str:
        return values[0]
    named = {column.name: value for column, value in zip(columns, values, strict=False)}
    return json_writer([each.type for each in columns])(named if columns[1:] else values[0]).decode()


def _text(data: bytes) -> str | None:
    with suppress(UnicodeDecodeError):
        return data.decode() if _CONTROLS.isdisjoint(data) else None
    return None


def _text_or_hex(data: bytes) -> str:
    return f"0x{data.hex().upper()}" if (text := _text(data)) is None else text
