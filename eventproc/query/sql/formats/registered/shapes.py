"""A registered schema in SQL's terms, whichever format it has, and how its values become a row's and back.

A dialect decodes to plain data: dicts, lists, text, bytes, numbers, and times as their numbers.
"""

import base64
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import Any, Protocol

from eventproc.model.registry.schema import Schema
from eventproc.query.catalog.types import DAY, MAX_TYPE_DEPTH, Base, DataType, TypeMismatchError, decimal
from eventproc.query.common.producers import LOGICAL_TIMES, LogicalTime, connect_decimal
from eventproc.query.sql.coercion import matched
from eventproc.query.sql.formats.base import Layout

Convert = Callable[[Any], Any]

#: Kafka Connect's names for the logical types, which its converters go by.
CONNECT_NAMES = {
    base: f"org.apache.kafka.connect.data.{base.title()}" for base in ("TIMESTAMP", "DATE", "TIME", "DECIMAL")
}
_MAX_PARTS = 20_000
_WHOLE = "INTEGER", "BIGINT"


@dataclass(frozen=True)
class Shape:
    base: Base
    #: A STRUCT's fields, or the member of an ARRAY or a MAP under "". A function, as schemas can recur.
    parts: Callable[[], Mapping[str, "Shape"]] = dict
    precision: int = 0
    scale: int = 0
    #: How many of a time's units make a millisecond.
    units: int = 1
    nullable: bool = True
    #: Kafka Connect's name for its logical type. Debezium's times are plain numbers apart from this.
    connect_name: str = ""
    #: For a MAP that is a list of records with a `key` and a `value`: the shape of that list.
    entries: "Shape | None" = None
    #: A float, an enum or a fixed, which holds only some of its base's values.
    is_narrow: bool = False
    #: A DOUBLE that is written as text, and so can take all the digits of a DECIMAL.
    keeps_digits: bool = False
    #: A STRUCT with a field for each branch, of which a value has one.
    is_union: bool = False
    #: A field that can be declared, but that another already stands for.
    is_spare: bool = False


class Dialect(Protocol):
    """A module for one format. `name` chooses among the messages of a Protobuf schema."""

    def generated(self, layout: Layout, kind: DataType) -> Schema: ...

    def shape_of(self, schema: Schema, name: str | None) -> Shape: ...

    def decoder(self, schema: Schema, prepare: Callable[[Shape], Convert]) -> Convert:
        """Return what decodes a record, and hands it to the function that `prepare` makes for its shape."""

    def encoder(self, schema: Schema, header: bytes, layout: Layout) -> Callable[[Any], bytes]: ...


def type_of(shape: Shape, *, keeps_case: bool) -> DataType:
    budget = iter(range(_MAX_PARTS))

    def fields(shape: Shape, depth: int) -> Iterator[tuple[str, DataType]]:
        seen = set()
        for name, part in shape.parts().items():
            if part.base != "NULL" and not part.is_spare:
                if (name := name if keeps_case else name.upper()) in seen:
                    raise TypeMismatchError(f"it has two fields that are {name} in upper case")
                seen.add(name)
                yield name, of(part, depth + 1)

    def of(shape: Shape, depth: int) -> DataType:
        if depth > MAX_TYPE_DEPTH or next(budget, None) is None:
            raise TypeMismatchError("it contains itself, or is too large or too deeply nested")
        match shape.base:
            case "STRUCT":
                return DataType("STRUCT", fields=tuple(fields(shape, depth)))
            case "ARRAY" | "MAP":
                return DataType(shape.base, member=of(shape.parts()[""], depth + 1))
            case "DECIMAL" if not shape.precision:
                raise TypeMismatchError("it has a decimal with no stated precision and scale")
            case "DECIMAL":
                return decimal(shape.precision, shape.scale)
        return DataType("STRING" if shape.base == "NULL" else shape.base)

    return of(shape, 0)


def reading(shape: Shape, kind: DataType) -> Convert | None:
    """Return what readies a decoded value for the type's coercer, or None if it needs nothing."""
    if shape.is_union and not names_branches(shape, kind):
        branches = {name: reading(each, kind) or _same for name, each in shape.parts().items()}
        return _for(dict, lambda it: next(branches[name](each) for name, each in it.items()))
    if shape.entries and kind.base == "ARRAY":
        return reading(shape.entries, kind)
    if shape.base == "DECIMAL":
        return _for(str, partial(_decimal, shape.scale))
    if shape.base == "BYTES" and kind.base == "STRING":
        return _for(bytes, lambda it: base64.b64encode(it).decode())
    if (time := LOGICAL_TIMES.get(shape.connect_name)) and kind.temporal and shape.base in _WHOLE:
        return _for(int, lambda it: LogicalTime(it, *time))
    if shape.base == "DATE" and kind.base == "TIMESTAMP":
        return _for(int, lambda it: it * DAY)
    if shape.base != kind.base and kind.temporal and DataType(shape.base).temporal:
        return _refusing(f"{kind} is needed, and there is a {shape.base}")
    if shape.units != 1 and kind.temporal:
        return _for(int, lambda it: it // shape.units)
    if shape.base != kind.base:
        return None
    if kind.member:
        member = reading(shape.parts()[""], kind.member)
        each = member or _same
        if shape.entries:
            return _for(list, partial(_map, each))
        if kind.base == "MAP":
            return member and _for(dict, lambda it: {key: each(value) for key, value in it.items()})
        return member and _for(list, lambda it: list(map(each, it)))
    changed = {
        name: convert
        for name, (_, field) in zip(spellings(shape, kind), kind.fields, strict=True)
        if name and (convert := reading(shape.parts()[name], field))
    }
    if not changed:
        return None
    return _for(dict, lambda it: it | {name: convert(it.get(name)) for name, convert in changed.items()})


def writing(shape: Shape, kind: DataType) -> Convert:
    """Return what makes a row's value the plain data of this shape. It raises TypeMismatchError."""
    if shape.is_union and not names_branches(shape, kind) and (branch := branch_for(shape, kind)):
        return _in_branch(branch, writing(shape.parts()[branch], kind))
    if (shape.base, kind.base) == ("DOUBLE", "DECIMAL") and not shape.keeps_digits:
        return _for(Decimal, float)
    if shape.units != 1 and kind.temporal:
        return _for(int, lambda it: it * shape.units)
    if shape.base != kind.base or not kind.nested:
        return _same
    if kind.member:
        each = writing(shape.parts()[""], kind.member)
        if shape.entries:
            return _for(dict, lambda it: [{"key": key, "value": each(value)} for key, value in it.items()])
        if kind.base == "MAP":
            return _for(dict, lambda it: {key: each(value) for key, value in it.items()})
        return _for(list, lambda it: list(map(each, it)))
    parts, fields = shape.parts(), list[tuple[str, str, Convert, bool]]()
    for spelled, (name, field) in zip(spellings(shape, kind), kind.fields, strict=True):
        if spelled is None:
            fields.append((name, name, _refusing(f"the registered schema has no field {name}"), False))
        else:  # a null that the field cannot hold is left out, so that its default applies
            keeps_null = parts[spelled].nullable and not shape.is_union
            fields.append((name, spelled, writing(parts[spelled], field), keeps_null))

    def struct(value: dict[str, Any]) -> Any:
        made = {
            to: write(value[name]) for name, to, write, keeps in fields if keeps or value[name] is not None
        }
        return made if made or not shape.is_union else None

    return _for(dict, struct)


def spellings(shape: Shape, kind: DataType) -> list[str | None]:
    """For each of the type's fields, the shape's field that holds it."""
    parts = shape.parts()
    return [each if each in parts else None for each in matched([name for name, _ in kind.fields], parts)]


def names_branches(union: Shape, kind: DataType) -> bool:
    """Whether the type has a field for each branch, and not the fields of the records in the branches.

    A record may have a field with a branch's name, as the event Paid may have `paid`.
    """
    parts, spelled = union.parts(), spellings(union, kind)
    plain = [
        name
        for branch, (name, field) in zip(spelled, kind.fields, strict=True)
        if field.base != "STRUCT" and not (branch and parts[branch].base == field.base)
    ]
    inside = {name for each in parts.values() if each.base == "STRUCT" for name in each.parts()}
    return any(spelled) and inside.isdisjoint(matched(plain, inside))


def branch_for(union: Shape, kind: DataType) -> str | None:
    """The branch that holds the most of a type's values."""
    fitting = {name: each for name, each in union.parts().items() if each.base == kind.base}
    return min(fitting, key=lambda name: fitting[name].is_narrow, default=None)


def _decimal(scale: int, text: str) -> Any:
    """In JSON, Connect writes a decimal as base64 unless it is told otherwise."""
    try:
        return connect_decimal(text, scale, exact=True)
    except ValueError:
        return text


def _map(convert: Convert, entries: list[Any]) -> dict[str, Any]:
    if len(found := dict(_entry(entry, convert) for entry in entries)) < len(entries):
        raise TypeMismatchError("two entries of a MAP have the same key; declare it as an ARRAY of STRUCTs")
    return found


def _entry(entry: Any, convert: Convert) -> tuple[str, Any]:
    if type(entry) is not dict or type(key := entry.get("key")) not in (str, int, bool):
        raise TypeMismatchError("an entry of a MAP has no text or number as its key")
    return str(key).lower() if type(key) is bool else str(key), convert(entry.get("value"))


def _in_branch(name: str, convert: Convert) -> Convert:
    return lambda value: None if value is None else {name: convert(value)}


def _for(expected: type, convert: Convert) -> Convert:
    """Anything else is a null, or JSON that breaks its own schema, which the coercer judges."""
    return lambda value: convert(value) if type(value) is expected else value


def _refusing(message: str) -> Convert:
    def refuse(value: Any) -> None:
        if value is not None:
            raise TypeMismatchError(message)

    return refuse


def _same(value: Any) -> Any:
    return value
