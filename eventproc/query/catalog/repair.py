"""Repairs a topic's schema records. It keeps a copy of each record that it replaces.

Even a readable index may be wrong, so every record under the topic is examined.
"""

import secrets

from msgspec.structs import replace

from eventproc.coordination.records import NewerRecordError, Record, decode
from eventproc.coordination.store import with_retries
from eventproc.model.errors import DamagedRecordError, StoreError
from eventproc.query.catalog.changes import NEWER, Change, Status
from eventproc.query.catalog.schemas import Index, IndexEntry, Schema, Schemas, with_columns
from eventproc.query.catalog.store import for_each


class Repair:
    """A plan of repairs. The constructor only reads the store, and `carry_out` writes. Both block."""

    def __init__(self, schemas: Schemas) -> None:
        #: For the user to read. Each starts with a verb.
        self.actions: list[str] = []
        self._schemas = schemas
        self._new: dict[str, Schema] = {}
        #: Changes are found by their numbers, so they are restored in place, over what is there now.
        self._restored: dict[str, tuple[Change, tuple[bytes, str] | None]] = {}
        self._former, index = self._read_index()
        listed = (*index.versions, *index.lost) if index else ()
        listed = tuple(each for each in listed if each.checksum)  # a lost change has none
        whole, unreadable = self._records({each.checksum for each in listed})
        if index is None:
            damage = "corrupt" if self._former else "missing"
            self.actions.append(f"rebuild the {damage} index from the records")
            self.actions += [f"pass over {key!r}, which cannot be read" for key in unreadable]
        # By checksum. One that the index lists wins over its copies under other ids.
        found = {entry.checksum: entry for entry in sorted(whole, key=listed.__contains__)}
        places = {(entry.id, entry.version) for entry in whole}  # where only the index's checksum is wrong
        lost = [it for it in listed if it.checksum not in found and (it.id, it.version) not in places]
        for entry in (each for each in lost if index and each in index.versions):
            self.actions.append(
                f"give up version {entry.version}, as neither {schemas.key(entry)!r} nor its spare is whole"
            )
        versions = []
        # Of two with the same version, the index says which is later. One that it lacks was abandoned.
        order = {each.checksum: place for place, each in enumerate(listed)}
        for entry in sorted(found.values(), key=lambda each: (each.version, order.get(each.checksum, -1))):
            if index and entry not in index.versions:
                self.actions.append(f"put version {entry.version} back into the index")
            versions.append(self._repaired(entry, whole[entry]))
        self.checksums = set(found)
        self._wanted = Index(topic=schemas.topic, versions=versions, lost=tuple(lost))
        self._plan_changes(index, [whole[found[each.checksum]] for each in versions[-1:]])
        self.lost = [each.version for each in self._wanted.lost]
        if index and not self.actions and index.versions != versions:
            self.actions.append("put the index in order")

    def carry_out(self) -> None:
        schemas, stored = self._schemas, self._schemas.stored
        if not self.actions:
            return
        for key, schema in self._new.items():
            stored.write(key, schema, None)
        for key, (change, former) in self._restored.items():
            self._replace(key, change, former)
        self._replace(schemas.index_key, self._wanted, self._former)

    def _replace(self, key: str, record: Record, former: tuple[bytes, str] | None) -> None:
        schemas, stored = self._schemas, self._schemas.stored
        if former:
            kept = f"{schemas.root}former-{key.removeprefix(schemas.root)}-{secrets.token_hex(6)}"
            with_retries(lambda key: stored.manager.write(key, former[0], None), kept)
        if not stored.write(key, record, former[1] if former else None):
            raise StoreError(f"the schema of topic {schemas.topic!r} changed during the repair; repeat it")

    def _plan_changes(self, index: Index | None, before: list[Schema]) -> None:
        changes, listed = self._schemas.changes, self._schemas.changes.listed()
        recorded = index.changes_from if index else None
        if recorded is None and not listed:
            return
        first = max(recorded or 0, self._wanted.next_version)
        if index and first != recorded:
            self.actions.append(f"put the versions from {first} on back into the index")
        given_up = {each.version for each in index.lost if not each.checksum} if index else set()
        numbers = range(first, 1 + max(listed | given_up, default=-1))
        whole, lost = [], []
        checks = for_each(lambda it: (changes.look(it), changes.look(it, spare=True)), numbers)
        for number, (own, spare) in zip(numbers, checks, strict=True):
            if NEWER in (own.fault, spare.fault):
                raise NewerRecordError(f"{changes.key(number)!r} {NEWER}; upgrade eventproc")
            if not (change := own.schema or spare.schema):
                lost.append(IndexEntry(number, number, ""))
                if number not in given_up:
                    self.actions.append(
                        f"give up version {number}, as neither {changes.key(number)!r} nor its spare is whole"
                    )
                continue
            whole.append(change)
            if number in given_up:
                self.actions.append(f"put version {number} back into the index")
            if own.fault or spare.fault:
                self.actions.append(_mending(number, own.status, spare.status))
                key = changes.key(number, spare=not own.fault)
                self._restored[key] = change, self._raw(key)
        self.checksums |= {each.checksum for each in with_columns(before, whole) if each.columns}
        self._wanted = replace(self._wanted, format=2, changes_from=first, lost=(*self._wanted.lost, *lost))

    def _raw(self, key: str) -> tuple[bytes, str] | None:
        try:
            return with_retries(self._schemas.stored.manager.read, key)
        except DamagedRecordError as error:  # it has no version, so nothing can take its place
            raise DamagedRecordError(f"{error}; or move it out of the store, and repair again") from error

    def _read_index(self) -> tuple[tuple[bytes, str] | None, Index | None]:
        schemas = self._schemas
        found = self._raw(schemas.index_key)
        try:
            index = decode(Index, schemas.index_key, found[0]) if found else None
        except NewerRecordError:
            raise
        except DamagedRecordError:
            index = None
        return found, index if index and index.topic == schemas.topic else None

    def _records(self, listed: set[str]) -> tuple[dict[IndexEntry, Schema], list[str]]:
        """Return the intact records that were once committed, and the keys of the unreadable ones."""
        schemas, keys = self._schemas, {}
        for key in sorted(schemas.stored.list(schemas.root)):
            kind, _, digits = key.removeprefix(schemas.root).partition("-")
            if kind in ("schema", "spare") and digits.isdecimal():
                keys[key] = kind, int(digits)
        whole, spared, unreadable = {}, set(), []
        for (key, (kind, number)), schema in zip(keys.items(), for_each(self._read, keys), strict=True):
            if schema is None:
                unreadable.append(key)
                continue
            whole[IndexEntry(schema.version, number, schema.checksum)] = schema
            if kind == "spare":
                spared.add(schema.checksum)
        # A writer that died or lost a race leaves a record with no spare, which is in no index.
        committed = spared | listed
        for entry in whole if not listed else ():
            if all(each.version != entry.version for each in whole if each.checksum in committed):
                committed.add(entry.checksum)
        return {entry: schema for entry, schema in whole.items() if entry.checksum in committed}, unreadable

    def _read(self, key: str) -> Schema | None:
        try:
            schema, _ = self._schemas.stored.read(Schema, key)
        except NewerRecordError:
            raise
        except DamagedRecordError:
            return None
        intact = schema and (schema.topic, schema.digest()) == (self._schemas.topic, schema.checksum)
        return schema if intact else None

    def _repaired(self, entry: IndexEntry, schema: Schema) -> IndexEntry:
        schemas = self._schemas
        own, spare = schemas.look(entry), schemas.look(entry, "spare")
        if own.schema and spare.schema:
            return entry
        self.actions.append(_mending(entry.version, own.status, spare.status))
        # Under a new id, so that what is broken stays as it is, for whoever looks for the cause.
        entry = replace(entry, id=secrets.randbits(53))
        self._new |= {schemas.key(entry, kind): schema for kind in ("schema", "spare")}
        return entry


def _mending(version: int, own: Status, spare: Status) -> str:
    if own == "ok":
        return f"make a new spare for version {version}, since its own is {spare}"
    return f"restore version {version}, which is {own}, from its spare"
