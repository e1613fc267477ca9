"""Checks the schemas, the command log, and what the servers say of their queries."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from eventproc.cli.commands.doctor.findings import Finding
from eventproc.cli.output import counted
from eventproc.model.errors import DamagedRecordError, StoreError
from eventproc.query.catalog.repair import Repair
from eventproc.query.catalog.schemas import Schemas
from eventproc.query.catalog.store import CatalogStore
from eventproc.server.engine.command_log import CatalogState, CommandLog
from eventproc.server.engine.peers import SERVERS, ServerRecord
from eventproc.server.engine.schema_admin import SchemaAdmin


def check(stored: CatalogStore, topics: Mapping[str, int] | None) -> Iterator[Finding]:
    commands = CommandLog(stored)
    try:
        commands.replay()
    except DamagedRecordError as error:
        yield Finding("error", "queries", str(error), "restore it from a backup; until then no server starts")
    schemas = SchemaAdmin(stored).listing(state := commands.state)
    errors = {each["topic"]: each["error"] if each["status"] == "broken" else None for each in schemas}
    findings = [it for topic, error in errors.items() for it in _schema(stored, topic, error)]
    yield from findings or [Finding("ok", "schemas", f"those of {counted(len(schemas), 'topic')} are whole")]
    findings = list(_queries(stored, state, topics))
    yield from findings or [Finding("ok", "queries", "no server reports an error")] * bool(state.queries)


def _schema(stored: CatalogStore, topic: str, error: str | None) -> Iterator[Finding]:
    fix = f"run `eventproc schemas repair {topic}`, first with --dry-run"
    try:
        repair = Repair(Schemas(stored, topic))
    except StoreError as failure:
        yield Finding("error", "schemas", f"topic {topic!r}: {failure}", "do that, and then repeat this")
        return
    restore = "restore its records from a backup, and repair it; or DROP and CREATE what stands on it"
    if error:
        yield Finding(
            "error", "schemas", error.partition(". `eventproc")[0], fix if repair.actions else restore
        )
    elif repair.actions:
        yield Finding("warning", "schemas", f"for topic {topic!r}, a repair would {repair.actions[0]}", fix)
    elif repair.lost:
        text = f"version {repair.lost[-1]} of topic {topic!r} has been given up"
        yield Finding(
            "warning", "schemas", text, "if you need it, restore it from a backup, and repair again"
        )


def _queries(
    stored: CatalogStore, state: CatalogState, topics: Mapping[str, int] | None
) -> Iterator[Finding]:
    for relation in state.relations.values():
        if topics is not None and relation.topic not in topics:
            fix = "pass the servers' --log; if the topic has been deleted, DROP what stands on it"
            yield Finding("error", "queries", f"the topic of {relation}, {relation.topic!r}, is missing", fix)
    errors: dict[str, str] = {}
    for key in stored.list(SERVERS):
        with suppress(DamagedRecordError):  # its server writes it afresh
            record, _ = stored.read(ServerRecord, key)
            errors |= {name: it.error for name, it in (record.queries if record else {}).items() if it.error}
    for name in errors.keys() & state.queries.keys():
        fix = "mend the cause, and it goes on by itself; or else TERMINATE it"
        yield Finding("error", "queries", f"{name} is held up by {errors[name]}", fix)
