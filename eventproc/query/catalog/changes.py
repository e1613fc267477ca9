"""Numbered records that each hold one change, so that a long history of fields takes linear space.

A change is committed by creating its record. Of two writers with the same number one wins, and the other
reads that change and takes the next number.
"""

import hashlib
from collections.abc import Callable, Collection, Iterable
from typing import ClassVar, Generic, Literal, NamedTuple, TypeVar

import msgspec

from eventproc.coordination.records import NewerRecordError, Record
from eventproc.model.errors import DamagedRecordError
from eventproc.query.catalog.fields import FieldType
from eventproc.query.catalog.relations import ColumnDef
from eventproc.query.catalog.store import CatalogStore, for_each

#: So many versions are stored whole. Most histories are shorter, and any release can read those.
WHOLE_VERSIONS = 32
NEWER = "was written by a newer release"

Status = Literal["ok", "missing", "corrupt"]
Origin = Literal["inferred", "declared", "uploaded"]


class SchemaField(msgspec.Struct, frozen=True):
    type: FieldType
    #: If not, the type was inferred from the first value seen.
    declared: bool


class Version(Record, frozen=True, kw_only=True):
    version: int
    fields: dict[str, SchemaField]
    columns: tuple[ColumnDef, ...] = ()
    origin: Origin = "inferred"
    checksum: str = ""


class Change(Version, frozen=True, kw_only=True):
    """It has only the fields that it adds or retypes, and the columns only if they are new."""

    LATEST_FORMAT: ClassVar[int] = 2

    format: int = 2
    #: The digest of this version's columns, so that it never takes older ones in place of lost ones.
    columns_digest: str = ""


_V = TypeVar("_V", bound=Version)


class RecordCheck(NamedTuple, Generic[_V]):
    status: Status
    schema: _V | None
    #: What is wrong, in words that follow the record's key.
    fault: str = ""


def digest(covered: object) -> str:
    """SHA-256 of compact JSON."""
    return hashlib.sha256(msgspec.json.encode(covered)).hexdigest()


def checked(stored: CatalogStore, kind: type[_V], key: str, fits: Callable[[_V], bool]) -> RecordCheck[_V]:
    try:
        record, _ = stored.read(kind, key)
    except DamagedRecordError as error:
        newer = isinstance(error, NewerRecordError)
        return RecordCheck("corrupt", None, NEWER if newer else "is damaged")
    if record is None:
        return RecordCheck("missing", None, "is missing")
    if not fits(record):
        return RecordCheck("corrupt", None, "does not match its checksum")
    return RecordCheck("ok", record)


class Changes:
    """The changes under one prefix, each with a spare. Every method but `key` blocks on the store."""

    def __init__(self, stored: CatalogStore, prefix: str, broken: Callable[[str], Exception]) -> None:
        self._stored, self._prefix, self._broken = stored, f"{prefix}change-", broken

    def key(self, version: int, spare: bool = False) -> str:
        return f"{self._prefix}{version}{'-spare' * spare}"

    def listed(self) -> set[int]:
        """The versions that have a record or a spare."""
        names = (
            key.removeprefix(self._prefix).removesuffix("-spare") for key in self._stored.list(self._prefix)
        )
        return {int(name) for name in names if name.isdecimal()}

    def versions(self, first: int, lost: Collection[int] = ()) -> list[int]:
        """The versions that there should be, even if their records are missing."""
        return [it for it in range(first, 1 + max(self.listed(), default=-1)) if it not in lost]

    def look(self, version: int, spare: bool = False) -> RecordCheck[Change]:
        def fits(change: Change) -> bool:
            return change.version == version and change.checksum == self._digest(change)

        return checked(self._stored, Change, self.key(version, spare), fits)

    def whole(self, versions: Iterable[int]) -> list[Change]:
        """Raise if any is broken."""
        checks = list(zip(listed := list(versions), for_each(self.look, listed), strict=True))
        if faults := [f"version {at}, {self.key(at)!r}, {it.fault}" for at, it in checks if it.fault]:
            raise self._broken(", and ".join(faults[:3]))
        return [check.schema for _, check in checks if check.schema]

    def since(self, version: int) -> list[Change]:
        """Return that version and the later ones. It needs no listing, whose cost grows with the history."""
        found: list[Change] = []
        while True:
            check = self.look(at := version + len(found))
            if check.status == "missing" and self.look(at, spare=True).status == "missing":
                return found
            found += [check.schema] if check.schema else self.whole([at])  # it may have come just now

    def add(self, change: Change) -> Change | None:
        """Return it with its checksum, or None if another writer has taken its number."""
        change = msgspec.structs.replace(change, checksum=self._digest(change))
        if not self._stored.write(self.key(change.version), change, None):
            return None
        self._stored.write(self.key(change.version, spare=True), change, None)
        return change

    def _digest(self, it: Change) -> str:
        return digest([self.key(it.version), it.fields, it.columns, it.columns_digest])
