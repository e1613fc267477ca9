"""Targets and their fields' types, in a partition manager's store.

Each version of a topic's schema is a record that never changes, and the topic's index lists them. A version
exists once the index has it, so of two writers one wins, and the other tries again on top of that.
"""

import hashlib
import secrets
from collections.abc import Mapping

import msgspec

from eventproc.coordination.groups import persist
from eventproc.coordination.records import R, Record, decode, encode, segment
from eventproc.coordination.store import PartitionManager
from eventproc.model.errors import ConfigurationError, DamagedRecordError, StoreError
from eventproc.query.fields import FieldType

_ATTEMPTS = 100


class Field(msgspec.Struct, frozen=True):
    type: FieldType
    #: Otherwise its type is that of the first value seen.
    declared: bool


class TargetRecord(Record, frozen=True, kw_only=True):
    name: str
    topic: str


class Schema(Record, frozen=True, kw_only=True):
    topic: str
    version: int
    fields: dict[str, Field]
    #: SHA-256 of the three above, as a compact JSON array.
    checksum: str


class IndexEntry(msgspec.Struct, frozen=True):
    version: int
    #: Random, and within what JSON's readers hold exactly. The record's key ends in it.
    id: int
    checksum: str


class Index(Record, frozen=True, kw_only=True):
    topic: str
    versions: list[IndexEntry]


class Pins(Record, frozen=True, kw_only=True):
    fields: dict[str, Field]


class Catalog:
    """Its calls block."""

    def __init__(self, manager: PartitionManager) -> None:
        self._manager = manager

    def open_target(self, name: str, topic: str | None) -> str:
        """Return its topic. That of a new target is by default its name."""
        while (found := self.topic_of(name)) is None:
            self._write(_target_key(name), TargetRecord(name=name, topic=topic or name), None)
        if topic not in (None, found):
            raise ConfigurationError(
                f"the catalog has the target {name} on topic {found!r}, and not on {topic!r}: name "
                "that topic, or call the target something else"
            )
        return found

    def topic_of(self, target: str) -> str | None:
        record, _ = self._read(TargetRecord, _target_key(target))
        return record.topic if record else None

    def amend(self, topic: str, fields: Mapping[str, Field]) -> dict[str, Field]:
        """Return all the topic's fields. A declaration replaces a type that was only seen."""
        root = f"catalog/topics/{segment('topic', topic)}"
        for _ in range(_ATTEMPTS):
            index, stored_as = self._read(Index, f"{root}/index")
            versions = index.versions if index else []
            known = self._schema(root, versions[-1]).fields if versions else {}
            if (wanted := _merged(topic, known, fields)) == known:
                return known
            version = versions[-1].version + 1 if versions else 0
            entry = IndexEntry(version, secrets.randbits(53), _checksum(topic, version, wanted))
            key = f"{root}/schema-{entry.id}"
            self._write(
                key, Schema(topic=topic, version=version, fields=wanted, checksum=entry.checksum), None
            )
            if self._write(f"{root}/index", Index(topic=topic, versions=[*versions, entry]), stored_as):
                return wanted
            # A write that timed out and was sent again is refused even if the first one was stored.
            index, _ = self._read(Index, f"{root}/index")
            if index and entry not in index.versions:
                persist(self._manager.delete, key)
        raise StoreError(f"the schema of topic {topic!r} keeps changing; declare its fields")

    def pin(self, key: str, fields: dict[str, Field], declared: dict[str, Field]) -> dict[str, Field]:
        """Add the fields that the record lacks, and return all. Only `declared` replace any."""
        while True:
            pins, stored_as = self._read(Pins, key)
            known = pins.fields if pins else {}
            if (wanted := fields | known | declared) == known or self._write(
                key, Pins(fields=wanted), stored_as
            ):
                return wanted

    def _schema(self, root: str, entry: IndexEntry) -> Schema:
        schema, _ = self._read(Schema, key := f"{root}/schema-{entry.id}")
        if schema is None or _checksum(schema.topic, schema.version, schema.fields) != entry.checksum:
            raise DamagedRecordError(
                f"the store's record {key!r}, which is version {entry.version} of a schema, "
                f"{'does not match its checksum' if schema else 'is missing'}; restore it from a backup"
            )
        return schema

    def _read(self, kind: type[R], key: str) -> tuple[R | None, str | None]:
        found = persist(self._manager.read, key)
        return (decode(kind, key, found[0]), found[1]) if found else (None, None)

    def _write(self, key: str, record: Record, version: str | None) -> bool:
        data = encode(record, secrets.token_hex(12))
        return persist(lambda key: self._manager.write(key, data, version), key) is not None


def _target_key(name: str) -> str:
    return f"catalog/targets/{segment('target', name)}"


def _merged(topic: str, known: dict[str, Field], fields: Mapping[str, Field]) -> dict[str, Field]:
    merged = dict(known)
    for name, field in fields.items():
        former = merged.setdefault(name, field)
        if field.declared:
            if former.declared and former != field and (former.type, field.type) != ("integer", "float"):
                raise ConfigurationError(
                    f"the field {name} of topic {topic!r} is declared as {former.type}, and queries rely on "
                    f"that, so it cannot become {field.type}; use CAST in the query"
                )
            merged[name] = field
    return merged


def _checksum(topic: str, version: int, fields: dict[str, Field]) -> str:
    return hashlib.sha256(msgspec.json.encode([topic, version, fields])).hexdigest()
