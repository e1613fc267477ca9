"""Mends a topic's schema records. It only adds records, and keeps a copy of the index that it replaces."""

import secrets
from dataclasses import dataclass, field

from msgspec.structs import replace

from eventproc.coordination.groups import persist
from eventproc.coordination.records import NewerRecordError, decode
from eventproc.model.errors import DamagedRecordError, StoreError
from eventproc.query.schemas import NEWER, Index, IndexEntry, Schema, Schemas
from eventproc.query.stored import for_each


@dataclass
class Repair:
    """What is to be done. Making one only reads, and blocks."""

    schemas: Schemas
    #: In words, each starting with a verb.
    actions: list[str] = field(default_factory=list)
    #: The versions that cannot be restored.
    lost: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._new: dict[str, Schema] = {}
        self._former, former = self._index()
        entries = sorted((*former.versions, *former.lost), key=lambda each: each.version)
        versions, lost = [], []
        for entry in entries:
            if mended := self._mended(entry, listed=entry in former.versions):
                versions.append(mended)
            else:
                lost.append(entry)
        self.checksums = {each.checksum for each in versions}
        self.lost = [each.version for each in lost]
        self._wanted = replace(former, versions=versions, lost=tuple(lost))

    def carry_out(self) -> None:
        schemas, stored = self.schemas, self.schemas.stored
        if not self.actions:
            return
        for key, schema in self._new.items():
            stored.write(key, schema, None)
        if former := self._former:
            kept = f"{schemas.root}former-index-{secrets.token_hex(6)}"
            persist(lambda key: stored.manager.write(key, former[0], None), kept)
        if not stored.write(schemas.index_key, self._wanted, former[1] if former else None):
            raise StoreError(f"the schema of topic {schemas.topic!r} changed during the repair; repeat it")

    def _index(self) -> tuple[tuple[bytes, str] | None, Index]:
        schemas, fault = self.schemas, "missing"
        try:
            found = persist(schemas.stored.manager.read, schemas.index_key)
        except DamagedRecordError as error:  # it has no version, so nothing can take its place
            raise DamagedRecordError(f"{error}; or move it out of the store, and repair again") from error
        try:
            if found:
                return found, decode(Index, schemas.index_key, found[0])
        except NewerRecordError:
            raise
        except DamagedRecordError:
            fault = "corrupt"
        entries = self._found_entries()
        self.actions.append(f"rebuild the {fault} index from the records of {len(entries)} versions")
        return found, Index(topic=schemas.topic, versions=entries)

    def _found_entries(self) -> list[IndexEntry]:
        """A version whose writer lost a race has no spare, so one that has is preferred."""
        schemas = self.schemas

        def entry_at(key: str) -> IndexEntry | None:
            kind, _, number = key.removeprefix(schemas.root).partition("-")
            if kind not in ("schema", "spare") or not number.isdecimal():
                return None
            try:
                schema, _ = schemas.stored.read(Schema, key)
            except NewerRecordError:
                raise
            except DamagedRecordError:
                return None
            whole = schema and schema.topic == schemas.topic and schema.digest() == schema.checksum
            return IndexEntry(schema.version, int(number), schema.checksum) if schema and whole else None

        keys = sorted(schemas.stored.list(schemas.root))  # which puts the spares last
        return list({each.version: each for each in for_each(entry_at, keys) if each}.values())

    def _mended(self, entry: IndexEntry, *, listed: bool) -> IndexEntry | None:
        schemas, version = self.schemas, f"version {entry.version}"
        own, spare = schemas.look(entry), schemas.look(entry, "spare")
        if NEWER in (own.fault, spare.fault):
            raise NewerRecordError(f"{version} of topic {schemas.topic!r} {NEWER}; upgrade eventproc")
        if not (schema := own.schema or spare.schema):
            if listed:
                self.actions.append(
                    f"give up {version}, whose record is {own.status} and spare {spare.status}"
                )
            return None
        if not listed:
            self.actions.append(f"take back {version}, which is there again")
        if own.schema and spare.schema:
            return entry
        if own.schema:
            self.actions.append(f"make a new spare for {version}, since its own is {spare.status}")
        else:
            self.actions.append(f"restore {version}, which is {own.status}, from its spare")
        # Under a new id, so that what is broken stays as it is, for whoever looks for the cause.
        entry = replace(entry, id=secrets.randbits(53))
        self._new |= {schemas.key(entry, kind): schema for kind in ("schema", "spare")}
        return entry
