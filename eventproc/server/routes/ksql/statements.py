"""POST /ksql. The statements first get a dry run, so that none is executed if one is wrong."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

from msgspec.structs import replace
from starlette.requests import Request

from eventproc.model.events import EventData
from eventproc.query.sql import syntax
from eventproc.query.sql.inserting import Inserter
from eventproc.query.sql.parser import parse, with_types_written_out
from eventproc.query.sql.script import substituted, with_origins
from eventproc.server.auth.roles import Role, require
from eventproc.server.engine.command_log import CatalogState, Command
from eventproc.server.engine.command_planner import Change, CommandPlanner, filled_topics, sample_warnings
from eventproc.server.engine.node import ServerNode
from eventproc.server.engine.turns import Share
from eventproc.server.errors import BAD_REQUEST, BAD_STATEMENT, WRONG_ROUTE, RequestError
from eventproc.server.routes.ksql import listings
from eventproc.server.routes.ksql.queries import close_push_query
from eventproc.server.routes.requests import Json, SqlRequest, read_body, starts_at_latest, statement_errors

MAX_STATEMENTS = 1000
_REQUIRED_ROLES: dict[type, tuple[Role, str]] = {
    syntax.Create: ("writer", "CREATE"),
    syntax.DefineType: ("writer", "CREATE TYPE"),
    syntax.InsertSelect: ("writer", "INSERT"),
    syntax.InsertValues: ("writer", "INSERT"),
    syntax.Drop: ("admin", "DROP"),
    syntax.Terminate: ("admin", "TERMINATE"),
    syntax.Alter: ("admin", "ALTER"),
    syntax.Pause: ("admin", "PAUSE, or RESUME,"),
}


@dataclass(frozen=True)
class _Place:
    """Where a statement is in its script."""

    index: int
    origin: tuple[int, int]

    @contextmanager
    def errors(self, text: str) -> Iterator[None]:
        try:
            with statement_errors(text, self.origin):
                yield
        except RequestError as error:
            error.index = self.index
            raise


@dataclass(frozen=True)
class _Parsed:
    place: _Place
    text: str
    statement: syntax.Statement
    #: With the SET and DEFINE statements before this one applied.
    properties: dict[str, Any]
    variables: dict[str, str]

    @property
    def push_query_id(self) -> str | None:
        """The push query that this statement terminates, if any."""
        named = self.statement.query.text.lower() if isinstance(self.statement, syntax.Terminate) else ""
        return named if named.startswith("push_") else None


async def ksql(node: ServerNode, request: Request) -> list[Json]:
    body = await read_body(request, SqlRequest)
    with node.backend.turns.request(body.text) as share:
        return await _run_script(node, request, body, share)


async def _run_script(node: ServerNode, request: Request, body: SqlRequest, share: Share) -> list[Json]:
    backend = node.backend
    state = await node.state(body.command_sequence_number)
    script = await backend.compute(_parse, request, body, state, share=share)
    if len(script) > 1:
        topics = await backend.log.topics()
        filled = await filled_topics(backend, topics, (each.statement for each in script))
        await backend.compute(_dry_run, node, state, topics, filled, script, share=share)
    entities: list[Json] = []
    inserts = [number for number, it in enumerate(script) if isinstance(it.statement, syntax.InsertSelect)]
    for number, parsed in enumerate(script):
        try:
            with parsed.place.errors(parsed.text):
                continued = bool(inserts) and number < inserts[-1]
                if entity := await _execute(node, request, parsed, continued, share):
                    warnings = entity.get("warnings", [])
                    entities.append(entity | {"statementText": parsed.text, "warnings": warnings})
        except RequestError as error:
            error.entities, error.executed = entities, number
            raise
    return entities


def _parse(request: Request, body: SqlRequest, state: CatalogState) -> list[_Parsed]:
    texts = list(islice(with_origins(body.text), MAX_STATEMENTS + 1))
    if not 0 < len(texts) <= MAX_STATEMENTS:
        message = f'a request has 1 to {MAX_STATEMENTS:,} statements, as in {{"ksql": "SHOW STREAMS;"}}'
        raise RequestError(BAD_REQUEST, message)
    script, properties, variables = [], body.settings, body.variables
    if len(properties) + len(variables) > MAX_STATEMENTS:  # as each SET or DEFINE copies them
        raise RequestError(BAD_REQUEST, f"a request has at most {MAX_STATEMENTS:,} properties and variables")
    types = dict(state.types)
    for index, (written, origin) in enumerate(texts):
        place = _Place(index, origin)
        with place.errors(written):
            text = substituted(written, variables)
        with place.errors(text):
            text = with_types_written_out(text, types)
        with place.errors(text):
            if isinstance(statement := parse(text), syntax.Select | syntax.Print):
                what = "PRINT" if isinstance(statement, syntax.Print) else "a SELECT"
                raise RequestError(
                    WRONG_ROUTE, f"{what} is run as a query, at /query-stream, and not as a statement"
                )
            if isinstance(statement, syntax.DefineType):
                if statement.type:
                    types.setdefault(statement.name.text, statement.type)
                else:
                    require(request.scope, "admin", "DROP")
                    types.pop(statement.name.text, None)
            if isinstance(statement, syntax.Assign):
                before = variables if statement.variable else properties
                changed = {**before, statement.name: statement.value}
                kept = {name: value for name, value in changed.items() if value is not None}
                properties, variables = (properties, kept) if statement.variable else (kept, variables)
            starts_at_latest(properties)  # raises if the value is wrong
            script.append(parsed := _Parsed(place, text, statement, properties, variables))
            if type(statement) in _REQUIRED_ROLES and not parsed.push_query_id:
                require(request.scope, *_REQUIRED_ROLES[type(statement)])
            _authorize_replacement(request, state, statement)
    return script


def _authorize_replacement(request: Request, state: CatalogState, statement: syntax.Statement) -> None:
    """Whoever may change a running query can as good as end it."""
    if (
        isinstance(statement, syntax.Create)
        and statement.or_replace
        and statement.name.text in state.relations
    ):
        require(request.scope, "admin", "replacing a stream or table")


def _dry_run(
    node: ServerNode, state: CatalogState, topics: dict[str, int], filled: set[str], script: list[_Parsed]
) -> None:
    for parsed in script:
        with parsed.place.errors(parsed.text):
            if isinstance(statement := parsed.statement, syntax.InsertValues):
                filled.add(_records(node, state, statement)[0])
            elif isinstance(statement, listings.Listing):
                listings.resolve(node, state, statement)
            elif isinstance(statement, Change) and not parsed.push_query_id:
                command = CommandPlanner(node.backend, state, topics, filled).plan(statement, parsed.text)
                if isinstance(command, Command):
                    deletion = [Command(deleted=command.doomed)] if command.doomed else []
                    state = state.after(command, *deletion)
                    topics = {name: count for name, count in topics.items() if name not in command.doomed}
                    filled.difference_update(command.doomed)
                    if command.created:
                        topics.setdefault(command.created.topic, command.created.partitions)


def _records(
    node: ServerNode, state: CatalogState, insert: syntax.InsertValues
) -> tuple[str, list[EventData]]:
    relation = node.backend.finder(state)(insert.name)
    return relation.topic, Inserter(relation).from_values(insert)


async def _execute(
    node: ServerNode, request: Request, parsed: _Parsed, continued: bool, share: Share
) -> Json | None:
    backend, statement = node.backend, parsed.statement
    if isinstance(statement, syntax.InsertValues):
        topic, records = await backend.compute(_records, node, backend.commands.state, statement, share=share)
        await backend.append(topic, records)
    elif isinstance(statement, listings.Listing):
        return await listings.execute(node, statement, parsed.properties, parsed.variables, share)
    elif query_id := parsed.push_query_id:
        if not await close_push_query(node, request, query_id):
            raise RequestError(BAD_STATEMENT, f"there is no query {query_id:.80}; it may have ended already")
        return {"@type": "terminate_query", "queryId": query_id, "wasTerminated": True}
    elif isinstance(statement, Change):
        return await _execute_command(node, request, statement, parsed, continued, share)
    return None


async def _execute_command(
    node: ServerNode, request: Request, statement: Change, parsed: _Parsed, continued: bool, share: Share
) -> Json:
    backend, warnings = node.backend, list[str]()

    async def plan(state: CatalogState) -> Command | str:
        _authorize_replacement(request, state, statement)
        topics = await backend.log.topics()
        planner = CommandPlanner(backend, state, topics, await filled_topics(backend, topics, [statement]))
        planned = await backend.compute(planner.plan, statement, parsed.text, share=share)
        warnings.clear()
        if isinstance(planned, Command) and (made := planned.created) and made.topic in topics:
            warnings.extend(await sample_warnings(backend, made))
        return replace(planned, continued=continued) if isinstance(planned, Command) else planned

    command, number = await node.executor.execute(plan, latest=starts_at_latest(parsed.properties))
    if isinstance(command, str):
        if not isinstance(statement, syntax.Drop):
            return {"@type": "warning_entity", "message": command}
        command = Command(id=f"{statement.kind.lower()}/{statement.name.text}/drop", message=command)
    return {
        "@type": "currentStatus",
        "commandId": command.id,
        "commandStatus": listings.command_status(command),
        "commandSequenceNumber": number,
        "warnings": [{"message": each} for each in warnings],
    }
