"""Reads from each event what a query uses, or counts why the query cannot see it."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from eventproc.query.errors import FaultAt
from eventproc.query.expressions import Code, in_tuple, indented
from eventproc.query.fields import ABSENT, PYTHON_TYPES, converted, kind_of_type, name_of, reach, type_of
from eventproc.query.machine.context import Tally
from eventproc.query.plan import Reading, Row, Slot
from eventproc.query.targets import Target
from eventproc.query.values import a_kind, copied, described

#: Writes what to do with an event. It takes its values' names, and those known to be plain and not null.
Body = Callable[[list[str], frozenset[str]], list[str]]
#: Takes events. Returns how many were not admitted, with those that the body has added to `passed_over`.
Loop = Callable[[Sequence[dict[str, Any]]], int]


class Admission:
    def __init__(self, reading: Reading, target: Target, tally: Tally, qualified: bool) -> None:
        """With `qualified`, the counts name each field with its target."""
        self.reading, self._target, self._tally = reading, target, tally
        self._names = [name_of(slot.path) or "*" for slot in reading.slots]
        self._prefix = f"{target.name}." * qualified
        #: For each slot, the one type that needs no second look, if there is one. Loops hold this very list.
        self._usual: list[type | None] = [None] * len(self._names)
        self._known = target.fields

    def check(self) -> None:
        """Refuse a query that could see no event at all."""
        for slot, name in zip(self.reading.slots, self._names, strict=True):
            if fault := self._misfit(slot, name):
                raise FaultAt(slot.at, fault)

    def loop(self, code: Code, body: Body) -> Loop:
        """The body is written twice: for an event with the usual type in each field, and for any other."""
        names, reads, tests = [f"field{n}" for n in range(len(self._names))], [], {}
        for place, (name, slot) in enumerate(zip(names, self.reading.slots, strict=True)):
            if not slot.path:
                reads.append(f"{name} = {code.bind(copied)}(event)")
            elif slot.presence:  # of a field that is read as well
                reads.append(f"{name} = True")
            else:
                nested = f"{code.bind(reach)}(event, {code.bind(slot.path)})"
                reads.append(f"{name} = {nested if slot.path[1:] else f'event[{code.bind(slot.path[0])}]'}")
                tests[name] = f"type({name}) is usual{place}"
        self._refresh()
        usual = f"{in_tuple(f'usual{n}' for n in range(len(names)))} = {code.bind(self._usual)}"
        lines = [
            "try:",
            *indented(reads if any(slot.path for slot in self.reading.slots) else ["event.keys", *reads]),
            "except Exception:",
            " pass",
            "else:",
            f" if {' and '.join(tests.values()) or True}:",
            *indented(indented([*body(names, frozenset(tests)), "continue"])),
            f"if (found := {code.bind(self.admit)}(event)) is None:",
            " passed_over += 1",
            " continue",
            f"{in_tuple(names)} = found",
            usual,
            *body(names, frozenset()),
        ]
        start = ["passed_over = 0", usual, f"now = {code.now}", "for event in events:"]
        return partial(
            self._run, code.define_loop("events", [*start, *indented(lines), "return passed_over"])
        )

    def admit(self, event: object) -> Row | None:
        """Every field is looked at, so that each one that is amiss is counted."""
        if not isinstance(event, Mapping):
            cause = f"an event is {described(event)}"
            self._tally.skip("not a JSON object", self._target.name, lambda: cause)
            return None
        found = [
            self._value(slot, name, event) for slot, name in zip(self.reading.slots, self._names, strict=True)
        ]
        if self._known is not self._target.fields:
            self._refresh()
        return None if any(each is ABSENT for each in found) else tuple(found)

    def _run(self, run: Loop, events: Sequence[dict[str, Any]]) -> int:
        if self._known is not self._target.fields:
            self._refresh()
        return run(events)

    def _refresh(self) -> None:
        self._known = self._target.fields
        for place, (slot, name) in enumerate(zip(self.reading.slots, self._names, strict=True)):
            field = self._known.get(name)
            plain = field and field.type not in ("hash", "array") and not self._misfit(slot, name)
            self._usual[place] = PYTHON_TYPES[field.type] if field and plain else None

    def _value(self, slot: Slot, name: str, event: Mapping[str, Any]) -> Any:
        value, target = reach(event, slot.path), self._target
        if slot.presence:
            return value is not ABSENT
        field = target.fields.get(name)
        if value is None or (value is ABSENT and (slot.nullable or (field and field.declared))):
            return None
        if value is ABSENT:
            return self._skip("missing field", name, lambda: self._absence(name))
        if slot.path:
            if field is None and (seen := type_of(value)):
                field = target.learn({name: seen})[name]
            if fault := self._misfit(slot, name):
                return self._skip("wrong type", name, lambda: fault)
            if field is None or (fitted := converted(value, field.type, field.declared)) is ABSENT:
                wanted = a_kind(field.type) if field else "any of JSON's types"
                return self._skip(
                    "wrong type", name, lambda: f"an event has {described(value)}, and not {wanted}"
                )
            value = fitted
        try:
            return copied(value)
        except ValueError as error:
            return self._skip("too deep", name, partial(str, error))

    def _misfit(self, slot: Slot, name: str) -> str | None:
        field = self._target.fields.get(name)
        if field is None or slot.presence or slot.need in ("any", kind_of_type(field.type)):
            return None
        how = "is declared as" if field.declared else "was first seen as"
        return (
            f"{name} {how} {a_kind(field.type)}, and the query needs {a_kind(slot.need)}; convert it with "
            "CAST, or declare its type"
        )

    def _absence(self, name: str) -> str:
        known, hint = self._target.fields, f"NULLABLE({name}) lets it through"
        if known and name not in known:
            seen = f"the fields so far are {', '.join(list(known)[:20])}{', ...' * (len(known) > 20)}"
            close = difflib.get_close_matches(
                name.lower(), by_case := {each.lower(): each for each in known}, n=1
            )
            hint = f"did you mean {by_case[close[0]]}?" if close else f"{hint}, and {seen}"
        return f"an event has no {name}; {hint}"

    def _skip(self, reason: str, name: str, cause: Callable[[], str]) -> Any:
        self._tally.skip(reason, self._prefix + name, cause)
        return ABSENT
