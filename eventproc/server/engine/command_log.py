"""The command log: every change to the streams, tables and queries, in the order that all servers agree on.

Command N is a record in the store, written only if it does not exist. If two servers race, the loser applies
the winner's command and plans its own again. A command holds its effects, and not just its text.
"""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

import msgspec

from eventproc.coordination.records import Record
from eventproc.logs.internal_topics import QUERY_PREFIX
from eventproc.model.errors import DamagedRecordError
from eventproc.query.catalog.relations import Relation
from eventproc.query.catalog.store import CatalogStore, for_each
from eventproc.query.catalog.types import DataType
from eventproc.query.common.errors import TextError, suggestion
from eventproc.query.sql.syntax import Name
from eventproc.streams.planning.graph import OTHER_PROGRAMS, Writers

#: The prefix of the queries' internal topics.
INTERNAL_PREFIX = QUERY_PREFIX
_ROOT = "catalog/commands/"


class StoredQuery(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    dialect: Literal["SQL", "EPL"] = "SQL"
    text: str
    application_id: str
    #: The topic of each stream, table or target that it reads.
    reads: dict[str, str]
    #: The stream or table that it writes to, or for EPL, the name that it is registered under.
    sink: str
    topic: str
    #: The start offset in each partition, by topic. Other topics are read from the beginning.
    starts: dict[str, list[int]] = {}
    group: str | None = None
    #: For EPL, in seconds.
    max_delay: float | None = None
    #: 1 if the first release created it. That stamped no rows, and had no default grace for final results.
    version: int = 1
    #: The number of the command that last replaced its text, or 0.
    revision: int = 0

    @property
    def number(self) -> int:
        """That of the command that started it."""
        return int(self.id.rpartition("_")[2])


class Command(Record, frozen=True, kw_only=True):
    #: A command has format 2 only if a server that knows just format 1 would misread it.
    LATEST_FORMAT: ClassVar[int] = 2

    #: The protocol's commandId, and its status's message.
    id: str = ""
    message: str = ""
    created: Relation | None = None
    started: StoredQuery | None = None
    terminated: list[str] = msgspec.field(default_factory=list)
    #: The queries to pause, and with False, to resume.
    paused: dict[str, bool] = msgspec.field(default_factory=dict)
    dropped: str | None = None
    #: The topics to delete, each with its identity.
    doomed: dict[str, str | None] = msgspec.field(default_factory=dict)
    #: The terminated queries, and the topics, whose deletion is now complete.
    cleaned: list[str] = msgspec.field(default_factory=list)
    deleted: dict[str, str | None] = msgspec.field(default_factory=dict)
    #: Whether its script goes on to add a writer to a stream. Its query then waits, so as to start with that.
    continued: bool = False
    #: The custom types that it creates or, with None, drops. No other command names one.
    types: dict[str, DataType | None] = msgspec.field(default_factory=dict)


@dataclass(frozen=True)
class CatalogState:
    """The streams, tables and queries that result from the commands so far."""

    #: The number of the next command.
    next: int = 0
    relations: dict[str, Relation] = field(default_factory=dict)
    queries: dict[str, StoredQuery] = field(default_factory=dict)
    #: The queries and the topics that are still to be deleted.
    terminated: dict[str, StoredQuery] = field(default_factory=dict)
    doomed: dict[str, str | None] = field(default_factory=dict)
    #: The last command of each id.
    statuses: dict[str, Command] = field(default_factory=dict)
    #: By topic, the application ids of the terminated SQL queries whose rows it may still hold.
    former_writers: dict[str, tuple[str, ...]] = field(default_factory=dict)
    #: By topic, whether its records without a stamp are all other producers', as only INSERT INTO has run.
    shared: dict[str, bool] = field(default_factory=dict)
    #: The number of the last statement's command that was not `continued`.
    settled: int = -1
    paused: frozenset[str] = frozenset()
    #: By query, the streams and tables that have been replaced since its text was, as they were then.
    pinned: dict[str, dict[str, Relation]] = field(default_factory=dict)

    def as_seen_by(self, query: StoredQuery) -> "CatalogState":
        """A query keeps the columns that it began with, since its state and its sink are made of them."""
        pinned = self.pinned.get(query.id)
        return replace(self, relations=self.relations | pinned) if pinned else self

    #: From CREATE TYPE.
    types: dict[str, DataType] = field(default_factory=dict)

    def relation(self, name: Name) -> Relation:
        if name.text not in self.relations:
            spelled = [each if each == each.upper() else f"`{each}`" for each in self.relations]
            hint = suggestion(name.text, spelled, "SHOW STREAMS and SHOW TABLES list them")
            raise TextError(name.at, f"there is no stream or table {name.text}; {hint}")
        return self.relations[name.text]

    def relations_on(self, topic: str) -> list[Relation]:
        return [each for each in self.relations.values() if each.topic == topic]

    @property
    def sql_queries(self) -> list[StoredQuery]:
        return [each for each in self.queries.values() if each.dialect == "SQL"]

    @property
    def epl_queries(self) -> dict[str, StoredQuery]:
        """By the name that each is registered under."""
        return {each.sink: each for each in self.queries.values() if each.dialect == "EPL"}

    def upstream(self, topics: Iterable[str]) -> dict[str, Writers]:
        """The writers of those topics that queries have written, and of all such topics that feed them.

        This is the `Source.upstream` of a query that reads `topics`.
        """
        found: dict[str, Writers] = {}
        left, queries = set(topics), self.sql_queries
        while left:
            topic = left.pop()
            running = [each for each in queries if each.topic == topic]
            if (ended := self.former_writers.get(topic, ())) or running:
                others = (OTHER_PROGRAMS,) if self.shared.get(topic) else ()
                found[topic] = Writers(tuple(each.application_id for each in running), ended + others)
                left |= {read for each in running for read in each.reads.values()} - found.keys()
        return found

    def may_have_older_readers(self, query: StoredQuery) -> bool:
        """Whether something may have been reading the query's topic before the query was created."""
        if query.dialect == "EPL":
            return False
        older = (each for each in self.queries.values() if each.number < query.number)
        return any(each.query != query.id for each in self.relations_on(query.topic)) or any(
            query.topic in each.reads.values() for each in older
        )

    def after(self, *commands: Command) -> "CatalogState":
        relations, queries, terminated = dict(self.relations), dict(self.queries), dict(self.terminated)
        doomed, statuses, former = dict(self.doomed), dict(self.statuses), dict(self.former_writers)
        shared, settled, paused, pinned = dict(self.shared), self.settled, self.paused, dict(self.pinned)
        for number, command in enumerate(commands, self.next):
            for name in command.terminated:
                terminated[name] = query = queries.pop(name)
                pinned.pop(name, None)
                if query.dialect == "SQL":
                    former[query.topic] = *former.get(query.topic, ()), query.application_id
            for topic in command.deleted.keys() & doomed.keys():
                former.pop(topic, None)
                shared.pop(topic, None)
            relations.pop(command.dropped or "", None)
            if command.paused or command.terminated:
                paused = frozenset(name for name in queries if command.paused.get(name, name in paused))
            if command.created:
                if old := relations.get(command.created.name):
                    for user in (it for it in queries.values() if old.name in (it.sink, *it.reads)):
                        pinned[user.id] = {old.name: old} | pinned.get(user.id, {})
                relations[command.created.name] = command.created
            if started := command.started:
                queries[started.id] = started
                pinned.pop(started.id, None)
                if started.dialect == "SQL":
                    adds = started.version > 1 and not command.created
                    shared[started.topic] = adds and shared.get(started.topic, True)
            for name in command.cleaned:
                terminated.pop(name, None)
            doomed = dict(doomed.items() - command.deleted.items()) | command.doomed
            if command.id:
                statuses[command.id] = command
                settled = settled if command.continued else number
        number = self.next + len(commands)
        state = CatalogState(
            number, relations, queries, terminated, doomed, statuses, former, shared, settled, paused, pinned
        )
        types = self.types | {name: kind for each in commands for name, kind in each.types.items()}
        return replace(state, types={name: kind for name, kind in types.items() if kind})


class CommandLog:
    """Its methods block, and are thread-safe."""

    def __init__(self, store: CatalogStore) -> None:
        #: Replaced, never changed in place.
        self.state = CatalogState()
        self._store = store
        self._lock = threading.Lock()

    def replay(self) -> None:
        count = 1 + max((int(key.removeprefix(_ROOT)) for key in self._store.list(_ROOT)), default=-1)
        commands = for_each(self._read, range(count))
        if None in commands:  # otherwise the gap would pass for the end, and be written again
            raise DamagedRecordError(
                f"the store's record {_key(commands.index(None))!r} is missing, and later commands build on "
                "it; restore it from a backup"
            )
        self.state = CatalogState().after(*filter(None, commands))

    def catch_up(self) -> CatalogState:
        while command := self._read((state := self.state).next):
            self._apply(state, command)
        return state

    def append(self, state: CatalogState, command: Command) -> bool:
        """Return False if `state`, against which the command was planned, is no longer the latest."""
        if won := self._store.write(_key(state.next), command, None):
            self._apply(state, command)
        return won

    def _apply(self, state: CatalogState, command: Command) -> None:
        with self._lock:
            if self.state is state:
                self.state = state.after(command)

    def _read(self, number: int) -> Command | None:
        return self._store.read(Command, _key(number))[0]


def _key(number: int) -> str:
    return f"{_ROOT}{number:010d}"
