"""EPL's targets and their fields' types, in a partition manager's store."""

from collections.abc import Mapping
from typing import ClassVar

from msgspec.structs import replace

from eventproc.coordination.records import Record, segment
from eventproc.coordination.store import PartitionManager
from eventproc.model.errors import ConfigurationError, DamagedRecordError
from eventproc.query.catalog.changes import WHOLE_VERSIONS, Change, Changes, Origin, SchemaField
from eventproc.query.catalog.compatibility import check_fields
from eventproc.query.catalog.schemas import Schema, Schemas
from eventproc.query.catalog.store import CatalogStore

_Fields = dict[str, SchemaField]


class TargetRecord(Record, frozen=True, kw_only=True):
    name: str
    topic: str


class Pins(Record, frozen=True, kw_only=True):
    """Under format 2 the record is closed, and the versions after it are changes."""

    LATEST_FORMAT: ClassVar[int] = 2

    fields: _Fields
    version: int = 0


class Catalog:
    """Every method blocks on the store."""

    def __init__(self, manager: PartitionManager) -> None:
        self._stored = CatalogStore(manager)
        self._schemas: dict[str, Schemas] = {}
        #: By key: a closed record's store version, and the record with the changes that were read so far.
        self._pins: dict[str, tuple[str | None, Pins]] = {}

    def open_target(self, name: str, topic: str | None) -> str:
        """Create the target if it is new, and return its topic. That defaults to the target's name."""
        while (found := self.topic_of(name)) is None:
            self._stored.write(_target_key(name), TargetRecord(name=name, topic=topic or name), None)
        if topic not in (None, found):
            raise ConfigurationError(
                f"the catalog has the target {name} on topic {found!r}, and not on {topic!r}: name "
                "that topic, or call the target something else"
            )
        return found

    def topic_of(self, target: str) -> str | None:
        record, _ = self._stored.read(TargetRecord, _target_key(target))
        return record.topic if record else None

    def amend(self, topic: str, fields: Mapping[str, SchemaField]) -> _Fields:
        """Add fields to the topic's schema, and return all. A declared type replaces an inferred one."""
        origin: Origin = "declared" if any(each.declared for each in fields.values()) else "inferred"

        def changed(known: Schema) -> Schema:
            check_fields(known.columns, fields)
            named = {name: known.fields[name] for name in fields if name in known.fields}
            return replace(known, fields=merged(topic, named, fields), origin=origin)

        return self._schemas.setdefault(topic, Schemas(self._stored, topic)).change(changed).fields

    def pin(self, key: str, fields: _Fields, declared: _Fields) -> _Fields:
        """Fix an app's field types in the record at `key`, and return all. Only `declared` overwrite any."""
        changes = Changes(self._stored, f"{key}-", _broken_pins)
        while True:
            pins, stored_as = self._read_pins(key, changes)
            new = {name: field for name, field in fields.items() if name not in pins.fields}
            new |= {name: field for name, field in declared.items() if pins.fields.get(name) != field}
            if not new:
                return pins.fields
            wanted = replace(pins, fields=pins.fields | new, version=pins.version + 1)
            if pins.format == 1:
                closes = wanted.version >= WHOLE_VERSIONS
                if self._stored.write(key, replace(wanted, format=2 if closes else 1), stored_as):
                    return wanted.fields
            elif changes.add(Change(version=wanted.version, fields=new)):
                self._pins[key] = stored_as, wanted
                return wanted.fields

    def _read_pins(self, key: str, changes: Changes) -> tuple[Pins, str | None]:
        pins, stored_as = self._stored.read(Pins, key)
        if pins is None or pins.format == 1:
            return pins or Pins(fields={}), stored_as
        if (latest := self._pins.get(key)) and latest[0] == stored_as:
            pins, unread = latest[1], changes.since(latest[1].version + 1)
        else:
            unread = changes.whole(changes.versions(pins.version + 1))
        if unread:
            new = {name: field for each in unread for name, field in each.fields.items()}
            pins = replace(pins, fields=pins.fields | new, version=unread[-1].version)
        self._pins[key] = stored_as, pins
        return pins, stored_as


def _broken_pins(what: str) -> DamagedRecordError:
    return DamagedRecordError(
        f"the field types of a query are broken: {what}. Replace that record with its spare, whose key ends "
        "in -spare, or restore it from a backup"
    )


def _target_key(name: str) -> str:
    return f"catalog/targets/{segment('target', name)}"


def merged(topic: str, known: _Fields, fields: Mapping[str, SchemaField]) -> _Fields:
    together = dict(known)
    for name, field in fields.items():
        former = together.setdefault(name, field)
        if field.declared:
            if former.declared and former != field and (former.type, field.type) != ("integer", "float"):
                raise ConfigurationError(
                    f"the field {name} of topic {topic!r} is declared as {former.type}, and queries rely on "
                    f"that, so it cannot become {field.type}; use CAST in the query"
                )
            together[name] = field
    return together
