"""Reads the fields that a query uses from each event, and counts the events that it has to skip."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

from eventproc.query.catalog import fields
from eventproc.query.catalog.changes import SchemaField
from eventproc.query.catalog.fields import ABSENT, FieldType, kind_of_type, reach, type_of
from eventproc.query.catalog.targets import Target
from eventproc.query.common.errors import TextError, suggestion
from eventproc.query.common.expressions import Code, in_tuple, indented
from eventproc.query.common.producers import EnvelopeError, is_envelope, payload_of, wants_payload
from eventproc.query.common.values import a_kind, described
from eventproc.query.epl.plan import QueryPlan, Row, Scan, Slot
from eventproc.query.epl.status import READ_AS_TEXT, QueryCounters

#: Generates the source that handles one event, from its values' variables and those known to be scalars.
Body = Callable[[list[str], frozenset[str]], list[str]]
#: Takes events, and returns how many were skipped, including those that the body adds to `skipped`.
Loop = Callable[[Sequence[dict[str, Any]]], int]

_SEEN_AS_TEXT = SchemaField("string", declared=False)


class FieldReader:
    def __init__(self, scan: Scan, target: Target, counters: QueryCounters, qualified: bool) -> None:
        """With `qualified`, the counters name each field with its target."""
        self.scan, self._target, self._counters = scan, target, counters
        self._slots = [(slot, slot.name) for slot in scan.slots]
        self._top_names = {str(slot.path[0]).lower() for slot in scan.slots if slot.path}
        self._prefix = f"{target.name}." * qualified
        #: For each slot, the type that needs no conversion, if any. The generated loops hold this same list.
        self._fast_types: list[type | None] = [None] * len(self._slots)
        self._known = target.fields

    def check(self) -> None:
        """Reject a query whose declared types would make it skip every event."""
        for slot, name in self._slots:
            if (field := self._target.fields.get(name)) and field.declared and _conflicts(slot, field):
                raise TextError(slot.at, _conflict_message(slot, name, field))

    def first_types(self, events: Sequence[Any]) -> dict[str, FieldType]:
        """Infer the type of each field that the query reads and that has none yet."""
        found = {}
        for slot, name in self._slots:
            if slot.path and name not in self._target.fields:
                types = (type_of(reach(event, slot.path)) for event in events)
                if seen := next(filter(None, types), None):
                    found[name] = seen
        return found

    def loop(self, code: Code, body: Body) -> Loop:
        """Generate the per-event loop, with `body` twice: for the expected types, and for any others."""
        names, reads, tests = [f"field{n}" for n in range(len(self._slots))], [], {}
        for index, (name, slot) in enumerate(zip(names, self.scan.slots, strict=True)):
            if not slot.path:
                reads.append(f"{name} = {code.bind(fields.copied)}(event)")
            elif slot.presence:  # the field's value is read too, which fails if it is absent
                reads.append(f"{name} = True")
            else:
                nested = f"{code.bind(reach)}(event, {code.bind(slot.path)})"
                reads.append(f"{name} = {nested if slot.path[1:] else f'event[{code.bind(slot.path[0])}]'}")
                tests[name] = f"type({name}) is usual{index}"
        self._refresh()
        # An envelope lacks the query's fields, and so takes the slow path. `*` has none to lack.
        is_usual = " and ".join(tests.values()) or ("'payload' not in event" if self._slots else "True")
        usual = f"{in_tuple(f'usual{n}' for n in range(len(names)))} = {code.bind(self._fast_types)}"
        lines = [
            "try:",
            *indented(reads if any(slot.path for slot in self.scan.slots) else ["event.keys", *reads]),
            "except Exception:",
            " pass",
            "else:",
            f" if {is_usual}:",
            *indented(indented([*body(names, frozenset(tests)), "continue"])),
            f"if (found := {code.bind(self.read_fields)}(event)) is None:",
            " skipped += 1",
            " continue",
            f"{in_tuple(names)} = found",
            usual,
            *body(names, frozenset()),
        ]
        start = ["skipped = 0", usual, f"now = {code.now}", "for event in events:"]
        return partial(self._run, code.define_loop("events", [*start, *indented(lines), "return skipped"]))

    def read_fields(self, event: object) -> Row | None:
        """The slow path: return the values, or None to skip the event. Every bad field is counted."""
        if type(event) is dict and is_envelope(event) and wants_payload(event, self._top_names):
            try:
                event = payload_of(event, exact=False)
            except EnvelopeError as error:
                self._counters.skip("wrong type", self._target.name, partial(str, error))
                return None
        if not isinstance(event, Mapping):
            cause = f"an event is {described(event)}"
            self._counters.skip("not a JSON object", self._target.name, lambda: cause)
            return None
        if declared := self._lacked_altogether(event):
            cause = f"an event has none of the declared fields {', '.join(declared):.200}"
            self._counters.skip("no declared field", self._target.name, lambda: cause)
            return None
        found = [self._value(slot, name, event) for slot, name in self._slots]
        if self._known is not self._target.fields:
            self._refresh()
        return None if any(each is ABSENT for each in found) else tuple(found)

    def _lacked_altogether(self, event: Mapping[str, Any]) -> list[str]:
        """Return the declared fields if the event has only others, and would be read as nothing but nulls."""
        known = self._target.fields
        for slot, name in self._slots:
            if slot.nullable or slot.presence or reach(event, slot.path[:1]) is not ABSENT:
                return []
            if name not in known or not known[name].declared:
                return []
        declared = [name for name, field in known.items() if field.declared]
        has_one = any(reach(event, fields.path_of(name)[:1]) is not ABSENT for name in declared)
        return [] if has_one or not event or not self._slots else declared

    def _run(self, run: Loop, events: Sequence[dict[str, Any]]) -> int:
        if self._known is not self._target.fields:
            self._refresh()
        return run(events)

    def _refresh(self) -> None:
        self._known = self._target.fields
        for index, (slot, name) in enumerate(self._slots):
            field = self._known.get(name)
            plain = field and field.type not in ("hash", "array") and not _conflicts(slot, field)
            self._fast_types[index] = fields.PYTHON_TYPES[field.type] if field and plain else None

    def _value(self, slot: Slot, name: str, event: Mapping[str, Any]) -> Any:
        value, target = reach(event, slot.path), self._target
        if slot.presence:
            return value is not ABSENT
        field = target.fields.get(name)
        if value is None or (value is ABSENT and (slot.nullable or (field and field.declared))):
            return None
        if value is ABSENT:
            return self._skip("missing field", name, lambda: self._missing_message(name))
        if slot.path:
            if field is None and (seen := type_of(value)):
                field = target.learn({name: seen})[name]
            if field and _conflicts(slot, field):
                if field.declared:
                    return self._skip("wrong type", name, partial(_conflict_message, slot, name, field))
                # One odd first value must not hide all the others from a query that says what it needs.
                field = SchemaField(
                    "integer" if slot.required_kind == "number" else cast(FieldType, slot.required_kind),
                    False,
                )
            if field is None or (fitted := fields.converted(value, field.type, field.declared)) is ABSENT:
                needed = field and (field.type if field.declared else kind_of_type(field.type))
                wanted = a_kind(needed) if needed else "any of JSON's types"
                return self._skip(
                    "wrong type", name, lambda: f"an event has {described(value)}, and not {wanted}"
                )
            if slot.required_kind == "any" and field == _SEEN_AS_TEXT and not isinstance(value, str):
                self._counters.causes.setdefault(
                    (self._prefix + name, READ_AS_TEXT),
                    f"{name} was first seen as a string, so {described(value)} in it is compared as text; "
                    "convert it with CAST, or declare its type",
                )
            value = fitted
        try:
            return fields.copied(value)
        except ValueError as error:
            return self._skip("too deep", name, partial(str, error))

    def _missing_message(self, name: str) -> str:
        known, hint = self._target.fields, f"NULLABLE({name}) lets it through"
        if known and name not in known:
            seen = f"the fields so far are {', '.join(list(known)[:20])}{', ...' * (len(known) > 20)}"
            hint = suggestion(name, known, f"{hint}, and {seen}", cutoff=0.6)
        return f"an event has no {name}; {hint}"

    def _skip(self, reason: str, name: str, cause: Callable[[], str]) -> Any:
        self._counters.skip(reason, self._prefix + name, cause)
        return ABSENT


def field_readers(
    plan: QueryPlan, targets: Mapping[str, Target], counters: QueryCounters
) -> dict[str, FieldReader]:
    qualified = len(plan.scans) > 1
    return {name: FieldReader(each, targets[name], counters, qualified) for name, each in plan.scans.items()}


def _conflicts(slot: Slot, field: SchemaField) -> bool:
    return not slot.presence and slot.required_kind not in ("any", kind_of_type(field.type))


def _conflict_message(slot: Slot, name: str, field: SchemaField) -> str:
    declared, needed = a_kind(field.type), a_kind(slot.required_kind)
    return f"{name} is declared as {declared}, and the query needs {needed}; convert it with CAST"
