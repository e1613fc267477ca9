"""Plans CREATE OR REPLACE and ALTER. A replaced query keeps its app, and so its positions and state."""

import dataclasses
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from eventproc.query.catalog.compatibility import check_fields, check_readers
from eventproc.query.catalog.relations import Relation
from eventproc.query.catalog.schemas import Schemas
from eventproc.query.catalog.types import TypeMismatchError
from eventproc.query.common.errors import TextError
from eventproc.query.sql import syntax
from eventproc.query.sql.analyser import analyse
from eventproc.query.sql.definitions import check_columns, derived, properties_of
from eventproc.query.sql.parser import parse
from eventproc.query.sql.plan import QUERY_VERSION
from eventproc.query.sql.replacing import check_state, successor
from eventproc.server.engine.backend import Backend
from eventproc.server.engine.command_log import CatalogState, Command, StoredQuery
from eventproc.server.engine.persistent import select_plan


def plan_replacement(
    backend: Backend, state: CatalogState, create: syntax.Create, plan_new: Callable[[CatalogState], Any]
) -> Command:
    """`plan_new` plans the statement as a plain CREATE, against a catalog in which the name is free."""
    old = backend.finder(state)(create.name)
    relations = {name: each for name, each in state.relations.items() if name != old.name}
    queries = {name: each for name, each in state.queries.items() if each.topic != old.topic}
    try:
        _check_replaceable(state, old, create)
        command: Command = plan_new(dataclasses.replace(state, relations=relations, queries=queries))
        made, former = command.created, state.queries.get(old.query or "")
        assert made
        text = made.statement
        if former and create.select and former.version < QUERY_VERSION:  # which names its columns otherwise
            plan = analyse(create.select, backend.finder(state), former.version)
            made = derived(create, properties_of(create), plan, old.partitions)
        new = replace(successor(old, made), statement=text)
        command = replace(command, format=2, message=f"replaced {old}", created=new, started=None)
        if former and create.select:
            query = replace(former, text=new.statement, revision=state.next)
            command = replace(command, message=f"replaced {query.id}", started=query)
            check_state(
                _select_of(former),
                select_plan(backend, state, former)[0],
                create.select,
                select_plan(backend, state.after(command), query)[0],
            )
    except TypeMismatchError as error:
        drop = "DROP it with DELETE TOPIC" if old.query else "DROP it"
        raise TextError(
            create.name.at, f"{old} cannot be replaced: {error}. To start again, {drop}, and CREATE it"
        ) from None
    return command


def plan_alteration(backend: Backend, state: CatalogState, alter: syntax.Alter, text: str) -> Command:
    old = backend.finder(state)(alter.name)
    columns, topic = (*old.columns, *alter.added), old.topic
    try:
        if old.kind != alter.kind:
            raise TypeMismatchError(f"write ALTER {old.kind}")
        if old.read_only:
            raise TypeMismatchError("it was created as a SOURCE")
        if old.query:
            raise TypeMismatchError("its query gives its columns; use CREATE OR REPLACE ... AS SELECT")
        for name in {each.name for each in old.columns} & {each.name for each in alter.added}:
            raise TypeMismatchError(f"it already has a column {name}")
        check_columns(columns)
        new = successor(old, replace(old, columns=columns))
    except TypeMismatchError as error:
        raise TextError(alter.name.at, f"{old} cannot be altered: {error}") from None
    check_readers(columns, map(backend.with_columns, state.relations_on(topic)))
    check_fields(columns, Schemas(backend.store, topic).current().fields)
    return Command(
        format=2,
        id=f"{old.kind.lower()}/`{old.name}`/alter",
        message=f"altered {old}",
        created=replace(new, statement=f"{old.statement}\n{text}"),
    )


def _check_replaceable(state: CatalogState, old: Relation, create: syntax.Create) -> None:
    if old.read_only:
        raise TypeMismatchError("it was created as a SOURCE")
    if old.kind != create.kind:
        raise TypeMismatchError(f"it would become a {create.kind.lower()}")
    if bool(old.query) != bool(create.select):
        raise TypeMismatchError(f"it was created {'with' if old.query else 'without'} AS SELECT")
    if old.query and old.query not in state.queries:
        raise TypeMismatchError("its query has been terminated, which deleted its positions and state")


def _select_of(query: StoredQuery) -> syntax.Select:
    statement = parse(query.text)
    assert isinstance(statement, syntax.Create) and statement.select
    return statement.select
