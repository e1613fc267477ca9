"""Finds one type for the members of IN, an ARRAY or a MAP, where a literal takes the type of those before it.

So in `ARRAY[n, '2']` the text is a number, and in `name IN (1, TRUE)` both are text. STRUCTs get each other's
fields.
"""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal

from eventproc.query.catalog import types
from eventproc.query.catalog.types import BOOLEAN, DOUBLE, MAX_DIGITS, NULL, RANGES, STRING, DataType
from eventproc.query.common.errors import TextError
from eventproc.query.common.java.numbers import NUMERAL
from eventproc.query.common.terms import Function, Term, literal
from eventproc.query.sql.functions.casts import meeting
from eventproc.query.sql.names import TypedTerm

_PLAIN = {type(None): NULL, str: STRING, bool: BOOLEAN, float: DOUBLE}
_NUMERAL = re.compile(NUMERAL)


class Constructor(Function):
    """Builds an ARRAY, a MAP or a STRUCT of its arguments. A MAP's are its keys, and then its values."""


def typed_literal(value: object, at: int) -> TypedTerm:
    if type(value) is int:
        for kind in types.INTEGER, types.BIGINT:
            if value in RANGES[kind.base]:
                return TypedTerm(literal(value, at), kind)
        value = Decimal(value)
    if type(value) is Decimal:
        _, digits, exponent = value.as_tuple()
        return TypedTerm(literal(value, at), types.decimal(max(len(digits), -int(exponent)), -int(exponent)))
    return TypedTerm(literal(value, at), _PLAIN[type(value)])


def coerced(
    members: Sequence[TypedTerm], widen: Callable[[TypedTerm, DataType], TypedTerm]
) -> tuple[tuple[Term, ...], DataType]:
    """Return the members as terms of one type, and that type."""

    def converted(value: TypedTerm, to: DataType) -> Term:
        if value.type == to or not isinstance(value.term.value, Constructor):
            return widen(_read_as(to, value), to).term
        args, fields = value.term.args, dict(to.fields)
        if to.member:
            parts = [converted(each, to.member) for each in _parts(value)]
            args, built = (*args[: len(args) - len(parts)], *parts), to
        else:
            built = DataType("STRUCT", fields=tuple((name, fields[name]) for name, _ in value.type.fields))
            args = tuple(converted(it, kind) for it, kind in zip(_parts(value), built.inner, strict=True))
        return widen(TypedTerm(Term("apply", args, value.term.value, at=value.term.at), built), to).term

    kind = NULL
    for each in members:
        kind = _joined(kind, each)
    return tuple(converted(each, kind) for each in members), kind


def _parts(value: TypedTerm) -> list[TypedTerm]:
    """The elements, values or fields. Unless a constructor shows them, the whole term stands for each."""
    term, kind = value
    if not isinstance(term.value, Constructor):
        return [TypedTerm(Term("part", at=term.at), each) for each in kind.inner]
    if kind.member:
        return [TypedTerm(it, kind.member) for it in term.args[len(term.args) // 2 * (kind.base == "MAP") :]]
    return list(map(TypedTerm, term.args, kind.inner))


def _joined(kind: DataType, value: TypedTerm) -> DataType:
    if kind.nested and kind != value.type and kind.base == value.type.base:
        if member := kind.member:
            for each in _parts(value):
                member = _joined(member, each)
            return DataType(kind.base, member=member)
        fields = dict(kind.fields)
        for (name, _), each in zip(value.type.fields, _parts(value), strict=True):
            fields[name] = _joined(fields.get(name, NULL), each)
        return DataType("STRUCT", fields=tuple(fields.items()))
    term, own = _read_as(kind, value)
    if kind == STRING and term.op == "literal" and (own.numeric or own == BOOLEAN):
        return kind
    if not (wider := meeting(kind, own)):
        raise TextError(term.at, f"{kind} and {own} do not go together; CAST one of them")
    return wider


def _read_as(kind: DataType, value: TypedTerm) -> TypedTerm:
    """A STRING literal as the number or the BOOLEAN that it spells, if `kind` asks for one."""
    term = value.term
    if value.type != STRING or term.op != "literal" or not (kind.numeric or kind == BOOLEAN):
        return value
    if term.value is None:
        return TypedTerm(term, NULL)
    text = term.value.strip().lower()
    if kind == BOOLEAN:
        for word in "true", "yes", "false", "no":
            if text and word.startswith(text):
                return typed_literal(word in ("true", "yes"), term.at)
        raise TextError(term.at, "a BOOLEAN is needed here, and this text is not true, false, yes or no")
    if len(text) > MAX_DIGITS or not _NUMERAL.fullmatch(text) or len(text.partition("e")[2]) > 4:
        raise TextError(term.at, f"{kind} is needed here, and this text is not a number")
    if kind == DOUBLE:
        return typed_literal(float(text), term.at)
    number = Decimal(format(Decimal(text), "f"))
    return typed_literal(number if number.as_tuple().exponent else int(number), term.at)
