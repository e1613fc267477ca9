"""Lists, shows, uploads and repairs schemas, for the admin API and for `eventproc schemas`."""

from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import msgspec
from msgspec.structs import replace

from eventproc.model.endpoints import check_topic
from eventproc.model.errors import ConfigurationError, DamagedRecordError, StoreError
from eventproc.query.catalog.catalog import merged
from eventproc.query.catalog.changes import SchemaField
from eventproc.query.catalog.compatibility import check_fields, check_readers, check_successor
from eventproc.query.catalog.fields import declared_fields
from eventproc.query.catalog.relations import ColumnDef
from eventproc.query.catalog.repair import Repair
from eventproc.query.catalog.schemas import TOPICS, Index, IndexEntry, Schema, Schemas
from eventproc.query.catalog.store import CatalogStore, for_each
from eventproc.query.catalog.types import TypeMismatchError
from eventproc.query.common.errors import QueryError, located
from eventproc.query.common.limits import MAX_FIELDS
from eventproc.query.sql.coercion import unquoted
from eventproc.query.sql.definitions import check_columns
from eventproc.query.sql.parser import parse_type
from eventproc.server.engine.command_log import CatalogState

Json = dict[str, Any]


class NoSchemaError(ConfigurationError):
    """The topic has no schema, or not the version that was asked for."""


class _UploadedColumn(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    type: str
    key: bool = False
    header: str | None = None


class Upload(msgspec.Struct, forbid_unknown_fields=True):
    columns: list[_UploadedColumn] | None = None
    fields: dict[str, str] | None = None
    #: Accepted and ignored, so that the output of `get` can be edited and uploaded.
    topic: Any = None
    version: Any = None
    origin: Any = None
    inferred_fields: Any = None


class SchemaAdmin:
    """Its methods block, and return JSON."""

    def __init__(self, store: CatalogStore) -> None:
        self._store = store

    def listing(self, state: CatalogState) -> list[Json]:
        names: dict[str, list[str]] = {}
        for key in self._store.list(TOPICS):
            names.setdefault(key.removeprefix(TOPICS).partition("/")[0], []).append(key)
        topics = {self._topic_of(*each) for each in names.items()}
        topics |= {each.topic for each in state.relations.values()}
        return [each for each in for_each(lambda it: self._summary(it, state), sorted(topics)) if each]

    def metadata(self, topic: str) -> Json:
        """List the versions in the index, including those whose records are damaged or missing."""
        schemas, index = self._load_index(topic)

        def described(entry: IndexEntry) -> Json:
            place = {"ledgerId": entry.id, "entryId": 0, "version": entry.version}
            checks = {"spare": schemas.look(entry, "spare").status, "status": schemas.look(entry).status}
            return place | {"location": schemas.key(entry)} | checks

        def changed(version: int) -> Json:
            place = {"ledgerId": version, "entryId": 0, "version": version}
            return place | {
                "location": schemas.changes.key(version),
                "spare": schemas.changes.look(version, spare=True).status,
                "status": schemas.changes.look(version).status,
            }

        entries = for_each(described, index.versions) + for_each(changed, schemas.changed_versions(index))
        return {"info": entries[-1] if entries else None, "index": entries}

    def get(self, topic: str, version: int | None) -> Json:
        schemas, index = self._load_index(topic)
        if (changes := schemas.changed_versions(index)) and version in (None, *changes):
            return _as_json(schemas.at(index, [it for it in changes if version is None or it <= version]))
        if not (entries := [each for each in index.versions if version in (None, each.version)]):
            raise NoSchemaError(f"topic {topic!r} has no such version of its schema; get-metadata lists them")
        return _as_json(schemas.whole(entries[-1:])[0])

    def upload(self, topic: str, upload: Upload, state: CatalogState) -> Json:
        if not (upload.columns or upload.fields):
            raise ConfigurationError('a schema has "columns", "fields" or both, as `schemas get` shows them')
        schemas, columns = Schemas(self._store, check_topic(topic)), _columns(upload.columns or [])
        fields = {name: SchemaField(kind, True) for name, kind in declared_fields(upload.fields).items()}
        versions = schemas.all()
        readers = [it for it in state.relations_on(topic) if it.checksum in versions]
        check_readers(columns, [replace(it, columns=versions[it.checksum].columns) for it in readers])

        def changed(known: Schema) -> Schema:
            if columns:
                check_successor(columns, known.columns)
            together = merged(topic, known.fields, fields)
            before, after = (sum(it.declared for it in each.values()) for each in (known.fields, together))
            if after > max(MAX_FIELDS, before):
                raise ConfigurationError(f"a schema has at most {MAX_FIELDS:,} fields that are declared")
            check_fields(columns, together)
            check_fields(known.columns, fields)
            return replace(known, columns=columns or known.columns, fields=together, origin="uploaded")

        return _as_json(schemas.change(changed))

    def repair(self, topic: str, dry_run: bool, state: CatalogState) -> Json:
        schemas = Schemas(self._store, check_topic(topic))
        if not (self._store.list(schemas.root) or state.relations_on(topic)):
            raise _no_schema(topic)
        repair = Repair(schemas)
        if not dry_run:
            repair.carry_out()
        return {
            "topic": topic,
            "dry_run": dry_run,
            "actions": repair.actions,
            "lost_versions": repair.lost,
            "still_broken": [
                it.name for it in state.relations_on(topic) if it.checksum not in repair.checksums
            ],
        }

    def _load_index(self, topic: str) -> tuple[Schemas, Index]:
        index, index_version = (schemas := Schemas(self._store, check_topic(topic))).index()
        if index_version is None and self._store.list(schemas.root):
            raise schemas.broken(f"its index, {schemas.index_key!r}, is missing")
        if index_version is None:
            raise _no_schema(topic)
        return schemas, index

    def _summary(self, topic: str, state: CatalogState) -> Json | None:
        schemas, readers = Schemas(self._store, topic), state.relations_on(topic)
        summary: Json = {"topic": topic, "version": None, "status": "ok", "error": None}
        try:
            index, index_version = schemas.index()
            if index_version is None and not readers:
                return None
            versions = [each.version for each in index.versions] + schemas.changed_versions(index)
            summary["version"], whole = versions[-1] if versions else None, schemas.all()
            for each in readers:
                if each.checksum not in whole:
                    raise schemas.lacks(each)
            if actions := Repair(schemas).actions:
                fault = f"the schema of topic {topic!r} loads, but needs a repair, which would {actions[0]}"
                summary |= {"status": "degraded", "error": fault}
        except StoreError as error:
            summary |= {"status": "broken", "error": str(error)}
        formats = {it.name: {"key": it.key_format, "value": it.value_format} for it in readers}
        return {**summary, "readers": [each.name for each in readers], "formats": formats}

    def _topic_of(self, segment: str, keys: list[str]) -> str:
        """Return the topic for a segment of a key. Keys shorten a long name, but records have all of it."""
        for key in keys if "~~" in segment else ():
            with suppress(DamagedRecordError):
                if record := self._store.read(Index if key.endswith("/index") else Schema, key)[0]:
                    return str(getattr(record, "topic", ""))
        return unquote(segment.partition("-")[2].replace("~", "%"))


def _no_schema(topic: str) -> NoSchemaError:
    return NoSchemaError(
        f"topic {topic!r} has no schema in this store; `eventproc schemas list` shows those that do. If it "
        "had one, restore its records from a backup"
    )


def _as_json(schema: Schema) -> Json:
    def spelled(name: str) -> str:
        return name if name == name.upper() and not unquoted(name) else f"`{name}`"

    return {
        "topic": schema.topic,
        "version": schema.version,
        "origin": schema.origin,
        "columns": [
            {"name": spelled(it.name), "type": str(it.type), "key": it.key}
            | ({} if it.header is None else {"header": it.header})
            for it in schema.columns
        ],
        "fields": {name: each.type for name, each in schema.fields.items() if each.declared},
        "inferred_fields": {name: each.type for name, each in schema.fields.items() if not each.declared},
    }


def _columns(given: list[_UploadedColumn]) -> tuple[ColumnDef, ...]:
    columns: dict[str, ColumnDef] = {}
    for each in given[: MAX_FIELDS + 1]:
        if (name := unquoted(each.name) or each.name.upper()) in columns or not 0 < len(name) <= 255:
            raise ConfigurationError(
                f"the column {name!r:.80} needs a name of its own, of up to 255 characters"
            )
        if not (unquoted(each.name) or (name.isprintable() and name == name.strip())):
            raise ConfigurationError(f"the column {name!r:.80} has spaces around it, or a control character")
        try:
            with located(each.type):
                columns[name] = ColumnDef(name, parse_type(each.type), each.key, each.header)
        except QueryError as error:
            raise ConfigurationError(f"the type of column {name}: {str(error).splitlines()[0]}") from None
    try:
        check_columns(list(columns.values()))
    except TypeMismatchError as error:
        raise ConfigurationError(str(error)) from None
    return tuple(columns.values())
