"""Builds resolved EPL terms: checks the kinds of their operands, and folds constants.

A field's kind is unknown until events arrive. So using a field as, say, a number is recorded on its slot, and
`FieldReader` enforces that on each event. The compiled expression then needs no check.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

from eventproc.query.common.budget import metered, product
from eventproc.query.common.errors import TextError
from eventproc.query.common.java.numbers import EXACT, to_decimal
from eventproc.query.common.terms import Function, Term
from eventproc.query.common.values import (
    ARITHMETIC,
    ROUNDED,
    Kind,
    a_kind,
    decimal_arithmetic,
    described,
    kind_of,
)

_TO_DECIMAL = Function(to_decimal, ("any",), "decimal")
_TO_NUMBER = Function(float, ("decimal",), "number")
_ON_DECIMALS = decimal_arithmetic(EXACT) | {"/": ROUNDED.divide}
_FIXES = {
    "number": "convert it, as in CAST(x, double); strings are joined with ||",
    "string": "convert it, as in CAST(x, string)",
    "boolean": "compare it with something, as in x > 0",
}


def require(term: Term, kind: Kind) -> Term:
    if term.kind == "format" != kind:
        raise TextError(term.at, "a date format is no value; call its parse or format")
    if kind in ("any", term.kind) or is_null(term):
        return term
    if kind == "decimal" and term.kind in ("number", "any"):
        return call("a decimal", _TO_DECIMAL, [term], term.at)
    if kind == "number" and term.kind == "decimal":
        return call("a number", _TO_NUMBER, [term], term.at)
    slot = term.value.slot if term.op == "column" else None
    known = slot.required_kind if slot else term.kind
    if known not in ("any", kind) or (slot and kind in ("date", "format")):
        typed = f"used elsewhere as {a_kind(known)}" if slot else a_kind(known)
        found = "a field" if known == "any" else typed
        raise TextError(
            term.at, f"{a_kind(kind)} is needed here, and this is {found}; {_FIXES.get(kind, 'convert it')}"
        )
    if slot is None:
        return Term("apply", (term,), _checker(kind), kind, term.at)
    if known == "any":
        slot.required_kind, slot.at = kind, term.at
    return term


def is_null(term: Term) -> bool:
    return term.op == "literal" and term.value is None


def call(name: str, function: Function, args: Sequence[Term], at: int) -> Term:
    takes = function.takes
    if len(args) < len(takes) - function.optional or (len(args) > len(takes) and not function.repeats):
        raise TextError(
            at, f"{name} has too {'many' if len(args) > len(takes) else 'few'} arguments; {_usage(function)}"
        )
    args = [require(each, takes[min(index, len(takes) - 1)]) for index, each in enumerate(args)]
    try:
        for index, check in function.checks.items():
            if index < len(args) and args[index].op == "literal" and not is_null(args[index]):
                at, former = args[index].at, at
                check(args[index].value)
                at = former
        if function.foldable and all(each.op == "literal" and not is_null(each) for each in args):
            value = metered(function.call)(*(each.value for each in args))
            if not isinstance(value, list | dict):  # which cannot be hashed, and could be changed
                kind = kind_of(value) if function.gives == "any" else function.gives
                return Term("literal", (), value, kind, at)
    except Exception as error:
        raise TextError(at, str(error)) from None
    return Term("apply", tuple(args), function, function.gives, at)


def arithmetic(sign: str, left: Term, right: Term, at: int) -> Term:
    kind: Kind = "decimal" if "decimal" in (left.kind, right.kind) else "number"
    args = require(left, kind), require(right, kind)
    if kind == "number" and sign in "+-*" and not (left.op == right.op == "literal"):
        return Term(sign, args, kind=kind, at=at)
    return call(sign, _operator(sign, kind), args, at)


def comparison(op: str, args: Sequence[Term], at: int, value: object = None) -> Term:
    """Build =, <, and the like, or "is", "in" or "between"."""
    args, kind = unify(args)
    if kind == "any" and op in ("=", "!="):
        equal = Term("equal", args, kind="boolean", at=at)
        return equal if op == "=" else logical("not", [equal], at)
    if op == "is" and value:
        # In the recorded cases in tests/data, `null IS NOT 1` is false, while `null IS NOT 'a'` is true.
        op = "is not, of a number" if kind == "number" and not any(map(is_null, args)) else "is not"
    return Term(op, args, kind if op == "in" else value, "boolean", at)


def unify(args: Sequence[Term]) -> tuple[tuple[Term, ...], Kind]:
    kinds = [each.kind for each in args if each.kind != "any"]
    kind: Kind = "decimal" if "decimal" in kinds else next(iter(kinds), "any")
    return tuple(require(require(each, "any"), kind) for each in args), kind


def logical(op: str, args: Sequence[Term], at: int) -> Term:
    return Term(op, tuple(require(each, "boolean") for each in args), kind="boolean", at=at)


def case(args: Sequence[Term], at: int, subject: Term | None) -> Term:
    """Build a CASE. `args` has each WHEN followed by its THEN, and finally the ELSE."""
    whens, results = args[:-1:2], [*args[1::2], args[-1]]
    tests = unify([subject, *whens])[0] if subject else tuple(require(each, "boolean") for each in whens)
    pairs = [term for pair in zip(tests[bool(subject) :], results, strict=False) for term in pair]
    op, args = "switch" if subject else "case", (*tests[: bool(subject)], *pairs, args[-1])
    return Term(op, args, None, common_kind(results), at)


def common_kind(results: Sequence[Term]) -> Kind:
    kinds = {require(each, "any").kind for each in results if not is_null(each)}
    return kinds.pop() if len(kinds) == 1 else "any"


@cache
def _operator(sign: str, kind: Kind) -> Function:
    if kind == "number":
        return Function(product if sign == "*" else ARITHMETIC[sign], (kind, kind), kind, metered=False)
    return Function(_ON_DECIMALS[sign], (kind, kind), kind)


@cache
def _checker(kind: Kind) -> Function:
    def check(value: Any) -> Any:
        if kind_of(value) == kind:
            return value
        if kind == "number" and kind_of(value) == "decimal":
            return float(value)
        raise TypeError(f"{a_kind(kind)} is needed, and there is {described(value)}")

    return Function(check, ("any",), kind, metered=False)


def _usage(function: Function) -> str:
    kinds = ["value" if kind == "any" else kind for kind in function.takes]
    needed = len(kinds) - function.optional
    listed = [*kinds[:needed], *(f"[{kind}]" for kind in kinds[needed:]), *["..."] * function.repeats]
    return f"it takes ({', '.join(listed)})"
