"""A topic's schema versions, in a partition manager's store.

Each version is an immutable record, and exists once the topic's index lists it. So of two concurrent writers
one wins, and the other retries on top of that. Each version then gets a spare: a copy that only repairs read.

After WHOLE_VERSIONS the index is closed, and each further version is a record of what it changes.
"""

import secrets
from collections.abc import Callable, Iterable, Iterator
from typing import ClassVar

import msgspec
from msgspec.structs import replace

from eventproc.coordination.records import NewerRecordError, Record, segment
from eventproc.model.errors import DamagedRecordError, StoreError
from eventproc.query.catalog.changes import (
    WHOLE_VERSIONS,
    Change,
    Changes,
    RecordCheck,
    Version,
    checked,
    digest,
)
from eventproc.query.catalog.relations import Relation
from eventproc.query.catalog.store import CatalogStore, for_each

TOPICS = "catalog/topics/"
_ATTEMPTS = 100


class Schema(Version, frozen=True, kw_only=True):
    """EPL's fields and SQL's columns. A version that changes one keeps the other."""

    topic: str

    def digest(self) -> str:
        return digest([self.topic, self.version, self.fields, *([self.columns] if self.columns else [])])


class IndexEntry(msgspec.Struct, frozen=True):
    version: int
    #: Random, and small enough for any JSON reader to hold exactly. The record's key ends in it.
    id: int
    checksum: str


class Index(Record, frozen=True, kw_only=True):
    LATEST_FORMAT: ClassVar[int] = 2

    topic: str
    versions: list[IndexEntry]
    #: Versions that a repair could not restore. Their numbers are not used again.
    lost: tuple[IndexEntry, ...] = ()
    #: Format 2: the versions from this one on are changes, which are not listed here.
    changes_from: int | None = None

    @property
    def next_version(self) -> int:
        return 1 + max((each.version for each in (*self.versions, *self.lost)), default=-1)


class Schemas:
    """Every method but `key` and those that build errors blocks on the store."""

    def __init__(self, stored: CatalogStore, topic: str) -> None:
        self.stored, self.topic = stored, topic
        self.root = f"{TOPICS}{segment('topic', topic)}/"
        self.index_key = f"{self.root}index"
        self.changes = Changes(stored, self.root, self.broken)
        #: The latest version that was read, with the store version of the closed index at that time.
        self._latest: tuple[str | None, Schema] | None = None

    def key(self, entry: IndexEntry, kind: str = "schema") -> str:
        return f"{self.root}{kind}-{entry.id}"

    def look(self, entry: IndexEntry, kind: str = "schema") -> RecordCheck[Schema]:
        key = self.key(entry, kind)
        return checked(self.stored, Schema, key, lambda it: it.digest() == it.checksum == entry.checksum)

    def index(self) -> tuple[Index, str | None]:
        """Return the index and its store version: empty and None, if the topic has never had a schema."""
        index, stored_as = self._read_index()
        # Only a version that was once in the index has a spare. The first may have been written just now.
        if index is None and self.stored.list(f"{self.root}spare-"):
            index, stored_as = self._read_index()
            if index is None:
                raise self.broken(f"its index, {self.index_key!r}, is missing")
        return index or Index(topic=self.topic, versions=[]), stored_as

    def changed_versions(self, index: Index) -> list[int]:
        """The versions that follow those in the index."""
        if index.changes_from is None:
            return []
        return self.changes.versions(index.changes_from, {each.version for each in index.lost})

    def all(self) -> dict[str, Version]:
        """Return every version by its checksum, for its columns. Raise if any is broken."""
        index, _ = self.index()
        whole = self.whole(index.versions)
        changes = with_columns(whole[-1:], self.changes.whole(self.changed_versions(index)))
        return {it.checksum: it for it in (*whole, *(each for each in changes if each.columns))}

    def at(self, index: Index, changes: Iterable[int]) -> Schema:
        """Return the last version in the index, with those changes applied."""
        (last,) = self.whole(index.versions[-1:]) or [Schema(topic=self.topic, version=-1, fields={})]
        return _applied(last, self.changes.whole(changes))

    def current(self) -> Schema:
        """Return the latest version. Its number is -1 if there is none."""
        return self.change(lambda known: known)

    def change(self, make: Callable[[Schema], Schema]) -> Schema:
        """Apply `make` to the current version, and store the result if it differs. Retries on a conflict.

        Fields that `make` leaves out stay as they are.
        """
        for _ in range(_ATTEMPTS):
            index, stored_as = self.index()
            wanted = make(current := self._current(index, stored_as))
            fields = {name: it for name, it in wanted.fields.items() if current.fields.get(name) != it}
            if not fields and wanted.columns == current.columns:
                return current
            number = max(index.next_version, current.version + 1, index.changes_from or 0)
            if index.changes_from is not None:
                change = Change(
                    version=number,
                    fields=fields,
                    columns=() if wanted.columns == current.columns else wanted.columns,
                    columns_digest=digest(wanted.columns),
                    origin=wanted.origin,
                )
                if added := self.changes.add(change):
                    self._latest = stored_as, (latest := _applied(current, [added]))
                    return latest
            elif number >= WHOLE_VERSIONS:
                self.stored.write(self.index_key, replace(index, format=2, changes_from=number), stored_as)
            else:
                wanted = replace(wanted, version=number, fields=current.fields | fields)
                if self._add_whole(wanted := replace(wanted, checksum=wanted.digest()), index, stored_as):
                    return wanted
        raise StoreError(f"the schema of topic {self.topic!r} keeps changing; declare its fields")

    def _add_whole(self, schema: Schema, index: Index, stored_as: str | None) -> bool:
        entry = IndexEntry(schema.version, secrets.randbits(53), schema.checksum)
        self.stored.write(self.key(entry), schema, None)
        longer = replace(index, versions=[*index.versions, entry])
        if self.stored.write(self.index_key, longer, stored_as) or entry in self.index()[0].versions:
            self.stored.write(self.key(entry, "spare"), schema, None)
            return True
        self.stored.delete(self.key(entry))
        return False

    def _current(self, index: Index, stored_as: str | None) -> Schema:
        """Changes are read once. A repair rewrites the index, and so has them read again."""
        if index.changes_from is None:
            return self.at(index, ())
        if (latest := self._latest) and latest[0] == stored_as:
            unread = max(index.next_version, latest[1].version + 1, index.changes_from)
            current = _applied(latest[1], self.changes.since(unread))
        else:
            current = self.at(index, self.changed_versions(index))
        self._latest = stored_as, current
        return current

    def broken(self, what: str) -> DamagedRecordError:
        return DamagedRecordError(
            f"the schema of topic {self.topic!r} is broken: {what}. `eventproc schemas get-metadata "
            f"{self.topic}` shows its records, and `eventproc schemas repair {self.topic}` mends them"
        )

    def lacks(self, relation: Relation) -> DamagedRecordError:
        return self.broken(
            f"the version with the columns of {relation} is not in its index. If that cannot "
            "be mended, DROP it, and CREATE it again"
        )

    def _read_index(self) -> tuple[Index | None, str | None]:
        try:
            index, stored_as = self.stored.read(Index, self.index_key)
        except NewerRecordError:
            raise
        except DamagedRecordError as error:
            raise self.broken(f"its index, {self.index_key!r}, is corrupt") from error
        if index and index.topic != self.topic:
            raise self.broken(f"its index, {self.index_key!r}, is corrupt: it is another topic's")
        return index, stored_as

    def whole(self, entries: list[IndexEntry]) -> list[Schema]:
        checks = list(zip(entries, for_each(self.look, entries), strict=True))
        if faults := [f"version {at.version}, {self.key(at)!r}, {it.fault}" for at, it in checks if it.fault]:
            raise self.broken(", and ".join(faults[:3]))
        return [look.schema for _, look in checks if look.schema]


def with_columns(before: Iterable[Version], changes: Iterable[Change]) -> Iterator[Change]:
    """Fill in each change's columns. It has none if the version that brought them is lost."""
    known = {digest(each.columns): each.columns for each in before}
    for change in changes:
        if change.columns:
            known[change.columns_digest] = change.columns
        yield replace(change, columns=known.get(change.columns_digest, ()))


def _applied(schema: Schema, changes: list[Change]) -> Schema:
    if not changes:
        return schema
    fields = schema.fields.copy()
    for change in changes:
        fields.update(change.fields)
    *_, last = with_columns([schema], changes)
    return replace(
        schema,
        version=last.version,
        fields=fields,
        columns=last.columns,
        origin=last.origin,
        checksum=last.checksum,
    )
