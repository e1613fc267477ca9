"""Checks a change to the catalog, and plans its command. The functions here block, and execute nothing."""

import asyncio
import dataclasses
import difflib
import secrets
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace

from eventproc.model.errors import ConfigurationError, EventProcError, RegistryError, TopicNotFoundError
from eventproc.model.events import EventData
from eventproc.query.catalog.catalog import Catalog
from eventproc.query.catalog.compatibility import check_fields, check_readers
from eventproc.query.catalog.relations import REGISTRY_FORMATS, Relation
from eventproc.query.catalog.schemas import Schemas
from eventproc.query.catalog.types import quoted
from eventproc.query.common.errors import TextError
from eventproc.query.epl.analyser import analyse as analyse_epl
from eventproc.query.sql import definitions, syntax
from eventproc.query.sql.analyser import analyse
from eventproc.query.sql.formats import UNREADABLE
from eventproc.query.sql.formats.inference import check_writable, with_registered_columns
from eventproc.query.sql.names import FromItem
from eventproc.query.sql.plan import QUERY_VERSION, SelectPlan
from eventproc.query.sql.sinks import into_topic
from eventproc.query.sql.steps import RecordReader, UnreadableRecord
from eventproc.query.sql.syntax import Name
from eventproc.server.engine.backend import Backend
from eventproc.server.engine.command_log import INTERNAL_PREFIX, CatalogState, Command, StoredQuery
from eventproc.server.engine.persistent import build_app, wait_until_stopped
from eventproc.server.engine.replacements import plan_alteration, plan_replacement
from eventproc.streams.planning.partitioning import partition_counts
from eventproc.streams.planning.plan import Plan
from eventproc.streams.topology import nodes_of

#: Each query has threads and connections of its own, on every server.
MAX_PERSISTENT = 200
RESERVED_TOPIC = f"topics whose names start with {INTERNAL_PREFIX} are the queries' own; use another"
_SAMPLE_SIZE, _SAMPLE_TIMEOUT = 100, 2.0
_AS_TEXT = "a key is a number as text, as `eventproc send` writes it; declare KEY_FORMAT = 'JSON'"

Change = (
    syntax.DefineType
    | syntax.Create
    | syntax.InsertSelect
    | syntax.Alter
    | syntax.Drop
    | syntax.Terminate
    | syntax.Pause
)


def _new_query(state: CatalogState, query_id: str, **fields: Any) -> StoredQuery:
    if len(state.queries) >= MAX_PERSISTENT:
        raise ConfigurationError(f"there are {MAX_PERSISTENT} persistent queries, which is the most; end one")
    # Random, so that two stores on one log never share a query's topics.
    application_id = f"{INTERNAL_PREFIX}{query_id[:50]}-{secrets.token_hex(4)}"
    fields.setdefault("topic", f"{application_id}-output")
    return StoredQuery(id=query_id, application_id=application_id, version=QUERY_VERSION, **fields)


@dataclass(frozen=True)
class CommandPlanner:
    backend: Backend
    state: CatalogState
    #: The partition count of every topic.
    topics: dict[str, int]
    #: The result of `filled_topics`.
    filled: Collection[str]
    version: int = QUERY_VERSION

    def plan(self, statement: Change, text: str) -> Command | str:
        """Return the command, or a message that says why there is nothing to do."""
        match statement:
            case syntax.Create(or_replace=True, name=name) if name.text in self.state.relations:
                return plan_replacement(
                    self.backend, self.state, statement, partial(self._anew, statement, text)
                )
            case syntax.Alter():
                return plan_alteration(self.backend, self.state, statement, text)
            case syntax.Pause():
                return self._pause(statement)
            case syntax.Create():
                return self._create(statement, text)
            case syntax.InsertSelect(name=name):
                find = self.backend.finder(self.state)
                definitions.check_insert(plan := analyse(statement.select, find), sink := find(name), name)
                self._check_topic(sink.topic, name, exists=True)
                query = self._query(f"INSERTQUERY_{self.state.next}", text, plan, sink, name)
                message = f"started {query.id}"
                command = Command(id=f"stream/`{sink.name}`/create", message=message, started=query)
                return self._with_format(command)
            case syntax.DefineType():
                return self._define_type(statement)
            case syntax.Drop():
                return self._drop(statement)
        return self._terminate(statement)

    def _define_type(self, statement: syntax.DefineType) -> Command | str:
        (name, at), kind = statement.name, statement.type
        if (name in self.state.types) == bool(kind):
            problem = f"type {name} already exists" if kind else f"there is no type {name}"
            if statement.conditional:
                return problem
            raise TextError(at, f"{problem}; {'DROP TYPE it first' if kind else 'SHOW TYPES lists them'}")
        verb, done = ("create", "created") if kind else ("drop", "dropped")
        return Command(id=f"type/{name}/{verb}", message=f"{done} type {name}", types={name: kind})

    def _anew(self, create: syntax.Create, text: str, state: CatalogState) -> Command | str:
        # A replaced query keeps its version, which decides the names and the order of its columns.
        former = self.state.queries.get(self.state.relation(create.name).query or "")
        version = former.version if former else self.version
        return dataclasses.replace(self, state=state, filled=(), version=version).plan(create, text)

    def _named(self, statement: syntax.Terminate | syntax.Pause) -> list[str]:
        wanted, at = statement.query
        ours = [each.id for each in self.state.sql_queries]
        alike = [each for each in ours if each.upper() == wanted.upper()][:1]
        ended = ours if statement.everything else [wanted] if wanted in ours else alike
        if not (ended or statement.everything):
            raise TextError(at, f"there is no query {wanted:.250}; SHOW QUERIES lists them")
        return ended

    def _pause(self, statement: syntax.Pause) -> Command:
        named, verb = self._named(statement), "pause" if statement.paused else "resume"
        return Command(
            format=2,
            id=f"{verb}/{statement.query.text}/execute",
            message=f"{verb}d {', '.join(named) or 'nothing'}",
            paused=dict.fromkeys(named, statement.paused),
        )

    def _terminate(self, statement: syntax.Terminate) -> Command:
        wanted, ended = statement.query.text, self._named(statement)
        message = f"terminated {', '.join(ended) or 'nothing'}"
        return Command(id=f"terminate/{wanted}/execute", message=message, terminated=ended)

    def _create(self, create: syntax.Create, text: str) -> Command | str:
        name, given, state = create.name, definitions.properties_of(create), self.state
        if existing := state.relations.get(name.text):
            if create.if_absent and existing.kind == create.kind:
                return f"{existing} already exists, and is left as it is"
            drop = "DROP it with DELETE TOPIC" if create.select else "DROP it"
            raise TextError(name.at, f"{existing} already exists; {drop} first, or choose another name")
        registry = self.backend.settings.registry
        topic, query = given.get("KAFKA_TOPIC", name.text), None
        self._check_topic(topic, name, exists=False)
        count = self.topics.get(topic) or given.get("PARTITIONS")
        if given.get("PARTITIONS", count) != count:
            raise TextError(name.at, f"topic {topic!r} exists, with {count} partitions; leave out PARTITIONS")
        if create.select:
            plan = analyse(create.select, self.backend.finder(state), self.version)
            relation = definitions.derived(create, given, plan, count or plan.inputs[0].relation.partitions)
            check_writable(relation := relation.with_registry(registry))
            query = self._query(f"C{create.kind[0]}AS_{name.text}_{state.next}", text, plan, relation, name)
            self._check_unused(relation, name)
        elif not count:
            close = difflib.get_close_matches(topic.lower(), self.topics, n=1) or ["..."]
            raise TextError(
                name.at,
                f"there is no topic {topic!r}; name one that exists, with KAFKA_TOPIC = '{close[0]}', or "
                "give PARTITIONS to create it",
            )
        else:
            columns = tuple(create.columns or ())
            if not columns and given.get("VALUE_FORMAT", given.get("FORMAT")) not in REGISTRY_FORMATS:
                columns = Schemas(self.backend.store, topic).current().columns
            known, given = with_registered_columns(columns, given, topic, registry)
            if not known:
                raise TextError(
                    name.at, f"topic {topic!r} has no schema with columns; list them after the name"
                )
            check_writable(
                relation := definitions.declared(create, given, known, count).with_registry(registry)
            )
        readers = [self.backend.with_columns(each) for each in state.relations_on(topic)]
        check_readers(relation.columns, readers)
        check_fields(relation.columns, Schemas(self.backend.store, topic).current().fields)
        command = Command(
            id=f"{create.kind.lower()}/`{name.text}`/create",
            message=f"started {query.id}" if query else f"created {relation}",
            created=replace(relation, statement=text, query=query.id if query else None),
            started=query,
        )
        return self._with_format(command)

    def _with_format(self, command: Command) -> Command:
        """Keep a former release from running what it would get wrong."""
        made = command.created
        is_new = made and (made.read_only or made.window or not made.fits_format_1)
        # It would run any query as one of version 2.
        return replace(command, format=2) if is_new or command.started else command

    def _check_topic(self, topic: str, name: Name, *, exists: bool) -> None:
        if topic in self.state.doomed:
            raise TextError(name.at, f"topic {topic!r} is being deleted; try again in a moment")
        if topic.startswith(INTERNAL_PREFIX):
            raise TextError(name.at, RESERVED_TOPIC)
        if exists and topic not in self.topics:
            raise TextError(name.at, f"topic {topic!r} has been deleted; DROP what stands on it")

    def _check_unused(self, relation: Relation, name: Name) -> None:
        """The stream or table is to have its query's rows, and no others."""
        topic, other = relation.topic, "choose another KAFKA_TOPIC"
        if relation.kind == "STREAM":
            other += ", or, to add to its rows, use INSERT INTO on a stream that is declared on it"
        if writers := [each.id for each in self.state.queries.values() if each.topic == topic]:
            raise TextError(name.at, f"{writers[0]} already writes topic {topic!r}; {other}")
        if topic in self.filled:
            drop = f"DROP {relation.kind} {quoted(relation.name)} DELETE TOPIC;"
            if users := self.state.relations_on(topic):
                how = f"DROP {users[0]} with DELETE TOPIC"
            elif topic in self.state.former_writers:
                declare = f"CREATE {relation.kind} {quoted(relation.name)} WITH (KAFKA_TOPIC = '{topic}');"
                how = f"write DELETE TOPIC in the DROP, or if that has run: {declare} {drop}"
            else:
                how = "run `eventproc topics delete`"
            raise TextError(
                name.at,
                f"topic {topic!r} already has records, which would stay among the new query's rows; {other}. "
                f"To delete them, {how}",
            )

    def _query(self, query_id: str, text: str, plan: SelectPlan, sink: Relation, name: Name) -> StoredQuery:
        reads = {each.relation.name: each.relation.topic for each in plan.inputs}
        for topic in reads.values():
            self._check_topic(topic, name, exists=True)
        if sink.topic in self._upstream(reads.values()):
            raise TextError(name.at, f"this would feed topic {sink.topic!r} its own rows, without end")
        query = _new_query(self.state, query_id, text=text, reads=reads, sink=sink.name, topic=sink.topic)
        steps = Plan(nodes_of(into_topic(plan, sink, {})), query.application_id)
        partition_counts(steps, self.topics)  # raises if joined topics are not co-partitioned
        return query

    def _upstream(self, topics: Iterable[str]) -> set[str]:
        """Return these topics, and all that feed them through queries."""
        found, queries = set(topics), self.state.queries.values()
        while more := {t for each in queries if each.topic in found for t in each.reads.values()} - found:
            found |= more
        return found

    def _drop(self, drop: syntax.Drop) -> Command | str:
        (name, at), state = drop.name, self.state
        if drop.if_present and name not in state.relations:
            return f"there is no {drop.kind.lower()} {name}"
        relation = state.relation(drop.name)
        if relation.kind != drop.kind:
            raise TextError(at, f"{name} is a {relation.kind.lower()}; write DROP {relation.kind}")
        others = [each for each in state.queries.values() if each.id != relation.query]
        if users := [it.id for it in others if it.dialect == "SQL" and name in (it.sink, *it.reads)]:
            raise TextError(at, f"{relation} is in use by {', '.join(users)}; TERMINATE first")
        if drop.delete_topic:
            if relation.read_only:
                raise TextError(at, f"{relation} was created as a SOURCE; leave out DELETE TOPIC")
            users = [str(it) for it in state.relations_on(relation.topic) if it.name != name]
            users += [f"the EPL query {it.sink}" for it in others if relation.topic in it.reads.values()]
            if users:
                raise TextError(at, f"its topic is in use by {users[0]}; end that, or leave out DELETE TOPIC")
        return Command(
            id=f"{drop.kind.lower()}/{name}/drop",
            message=f"dropped {relation}",
            dropped=name,
            terminated=[relation.query] if relation.query in state.queries and relation.query else [],
            doomed={relation.topic: None} if drop.delete_topic and relation.topic in self.topics else {},
        )


def plan_epl_query(backend: Backend, name: str, text: str, state: CatalogState, **options: Any) -> Command:
    if name in state.epl_queries:
        raise ConfigurationError(f"there already is a query named {name!r}; deregister it first")
    catalog, reads = Catalog(backend.settings.manager), {}
    for target, reading in analyse_epl(text, {}).scans.items():
        if (topic := catalog.topic_of(target)) is None or topic in state.doomed:
            raise TextError(reading.at, target_not_open(target))
        reads[target] = topic
    query = _new_query(
        state, f"EPL_{state.next}", dialect="EPL", text=text, reads=reads, sink=name, **options
    )
    app: Any = build_app(backend, query, {})
    app._deployment.open(catalog)  # noqa: SLF001  (raises if the query does not fit the declared types)
    return Command(started=query)


def target_not_open(target: str) -> str:
    return f"the target {target} is not open; POST its name to /epl/open_target first"


async def filled_topics(
    backend: Backend, topics: Collection[str], statements: Iterable[syntax.Statement]
) -> set[str]:
    """Of the topics that the statements would fill with CREATE ... AS SELECT, return those with records."""
    found, log = set(), backend.log
    for create in statements:
        if isinstance(create, syntax.Create) and create.select:
            with suppress(TextError, TopicNotFoundError):  # planning reports the first
                topic = definitions.properties_of(create).get("KAFKA_TOPIC", create.name.text)
                if topic not in topics:
                    continue
                for former in backend.commands.state.terminated.values():
                    if former.topic == topic:  # another client's DROP may not have returned yet
                        await wait_until_stopped(backend, former)
                firsts = await backend.offsets(topic, latest=False)
                ends = await log.high_watermarks(topic, range(len(firsts)))
                if any(ends[number] > first for number, first in enumerate(firsts)):
                    found.add(topic)
    return found


async def sample_warnings(backend: Backend, relation: Relation) -> list[str]:
    """Sample the topic of a new stream or table, and warn about records that queries would skip."""
    topic, found = relation.topic, list[EventData]()
    with suppress(EventProcError, TimeoutError):  # a warning is not worth a failure or a long wait
        async with asyncio.timeout(_SAMPLE_TIMEOUT):
            firsts = await backend.offsets(topic, latest=False)
            ends = await backend.offsets(topic, latest=True)
            async with aclosing(backend.read_range(topic, firsts, ends)) as batches:
                async for _, events, _ in batches:
                    if len(found := found + events[:_SAMPLE_SIZE]) >= _SAMPLE_SIZE:
                        break
    try:
        return await backend.blocking(_warnings, relation, found[:_SAMPLE_SIZE])
    except RegistryError as error:
        return [f"queries would stop at one of the topic's first records: {error}"]


def _warnings(relation: Relation, records: list[EventData]) -> list[str]:
    reader = RecordReader(FromItem(relation, relation.name))
    problems = Counter(filter(None, (_problem(relation, reader, each) for each in records)))
    return [
        f"{count} of the topic's first {len(records)} records would be skipped or misread: {problem}"
        for problem, count in problems.most_common(3)
    ]


def _problem(relation: Relation, reader: RecordReader, record: EventData) -> str | None:
    if record.body is not None and isinstance(values := reader.decode(record.body), UnreadableRecord):
        return f"{values.reason} ({values.cause})"
    if record.key is None:
        return "a table's record has no key" if relation.kind == "TABLE" else None
    # Four or eight digits can be read as a binary number too.
    is_binary_number = relation.key_format == "KAFKA" and any(it.type.numeric for it in relation.keys)
    if is_binary_number and record.key.isdigit():
        return _AS_TEXT
    try:
        reader.key_of(record.key)
    except UNREADABLE:
        return f"a key is not of the key's type, in the KEY_FORMAT {relation.key_format}"
    return None
