"""One process's cache of an EPL target's field types. New types go through the catalog, so workers agree."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from eventproc.coordination.records import segment
from eventproc.model.errors import ConfigurationError
from eventproc.query.catalog.catalog import Catalog
from eventproc.query.catalog.changes import SchemaField
from eventproc.query.catalog.fields import FieldType, escaped, name_of, type_of

_NAME = re.compile(r"[a-zA-Z][_a-zA-Z0-9]{0,199}")
#: New fields are looked for in the first few events, and then in a sample.
_FIRST, _EVERY = 16, 256
#: Past this, a field gets its type once a query reads it.
MAX_SAMPLED = 10_000
_MAPPINGS = dict, Mapping  # the first is much quicker to check


def check_target(name: object) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ConfigurationError(
            f"{name!r:.80} cannot name a target: start with a letter, and use up to 200 letters, digits and _"
        )
    return name


class Target:
    """Only `declare` changes a known field's type, since a change mid-run could split a query's groups."""

    def __init__(self, catalog: Catalog, name: str, topic: str | None, pins: str | None = None) -> None:
        """`pins` is the key prefix of a record that fixes an app's types for all its workers and runs."""
        self.name, self.topic = name, catalog.open_target(name, topic)
        self._catalog = catalog
        self._pins = pins and pins + segment("types", name)
        #: Replaced and never mutated, so that readers detect a change by identity.
        self.fields: Mapping[str, SchemaField] = {}
        self._keys: set[Any] = set()
        self._events_seen = self._samples_taken = 0
        self.declare({})

    def declare(self, types: Mapping[str, FieldType]) -> None:
        """Declare fields. Unless the types are pinned, this also picks up what others have declared."""
        self.fields = self._amended({name: SchemaField(kind, True) for name, kind in types.items()})

    def learn(self, types: Mapping[str, FieldType]) -> Mapping[str, SchemaField]:
        """Record inferred types, and return all fields. If another worker came first, its types win."""
        found = self._amended({name: SchemaField(kind, False) for name, kind in types.items()})
        self.fields = {**found, **self.fields}
        return self.fields

    def _amended(self, fields: dict[str, SchemaField]) -> dict[str, SchemaField]:
        found = self._catalog.amend(self.topic, fields)
        declared = {name: field for name, field in fields.items() if field.declared}
        return self._catalog.pin(self._pins, found, declared) if self._pins else found

    def sample(self, event: dict[str, Any]) -> None:
        """Like `survey`, for events that come one by one."""
        self._events_seen += 1
        if self._events_seen <= _FIRST or not self._events_seen % _EVERY:
            self.survey([event])

    def survey(self, events: Sequence[dict[str, Any]]) -> None:
        """Infer the fields that no query uses yet, from a sample: all events would cost more than a query."""
        found: dict[str, FieldType] = {}
        first, self._samples_taken = events[: max(1, _FIRST - self._samples_taken)], self._samples_taken + 1
        for event in (*first, *events[_EVERY::_EVERY]):
            has_new_keys = isinstance(event, _MAPPINGS) and not self._keys.issuperset(event)
            if has_new_keys and len(self.fields) < MAX_SAMPLED:
                for key, value in event.items():
                    if (name := name_of((escaped(key),))) in self.fields:
                        if len(self._keys) < 2 * MAX_SAMPLED:
                            self._keys.add(key)
                    elif name and (seen := type_of(value)) and len(self.fields) + len(found) < MAX_SAMPLED:
                        found.setdefault(name, seen)
        if found:
            self.learn(found)
