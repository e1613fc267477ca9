"""TRANSFORM, FILTER and REDUCE, and the lambdas that they take.

A resolved lambda's parameters are numbered, so their names are gone before any code is generated.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from eventproc.query.catalog import types
from eventproc.query.catalog.types import BOOLEAN, NULL, STRING, DataType, TypeMismatchError
from eventproc.query.common.budget import ELEMENT, STEP, paced
from eventproc.query.common.errors import TextError
from eventproc.query.common.terms import Function, Term
from eventproc.query.sql.expression_parser import checked_type
from eventproc.query.sql.functions.aggregates import sum_type
from eventproc.query.sql.functions.binding import member
from eventproc.query.sql.names import TypedTerm

Lambda = Callable[..., Any]

#: How each function is called.
FORMS = {
    "TRANSFORM": "TRANSFORM(array, x => ...) or TRANSFORM(map, (k, v) => key, (k, v) => value)",
    "FILTER": "FILTER(array, x => condition) or FILTER(map, (k, v) => condition)",
    "REDUCE": "REDUCE(array, state, (s, x) => ...) or REDUCE(map, state, (s, k, v) => ...)",
}


class Lambdas:
    """The part of a resolver that knows which lambdas an expression stands in."""

    def __init__(
        self, value: Callable[[Term], TypedTerm], widened: Callable[[TypedTerm, DataType], TypedTerm]
    ) -> None:
        self._value, self._widened = value, widened
        #: By name. They hide columns of the same name.
        self.parameters: dict[str, TypedTerm] = {}
        self._functions: dict[tuple[Lambda, int], Function] = {}

    def call(self, term: Term) -> TypedTerm:
        name, count = term.value, 2 if term.value == "REDUCE" else 1
        values, written = [self._value(each) for each in term.args[:count]], term.args[count:]
        kind = values[0].type if values else NULL
        of_map = kind.base == "MAP"
        takes = [STRING] * of_map + [member(kind)]
        shapes = [len(each.value) if each.op == "lambda" else 0 for each in written]
        wanted = [len(takes) + count - 1] * (2 if of_map and name == "TRANSFORM" else 1)
        if kind.base not in ("ARRAY", "MAP") or shapes != wanted:
            raise TypeMismatchError(f"write {FORMS[name]}" + f"; this is on {kind}" * bool(values))
        call: Lambda
        if name == "REDUCE":
            state = values[1].type
            gives = sum_type(state) if state.base == "DECIMAL" else state
            values[1] = self._widened(values[1], gives)
            call, bodies = (
                _reduce,
                [self._lambda(written[0], [gives, *takes], gives, "CAST it, or the initial state")],
            )
        elif name == "FILTER":
            call, gives = _filter_map if of_map else _filter, kind
            bodies = [self._lambda(written[0], takes, BOOLEAN)]
        else:
            bodies = [self._lambda(each, takes, STRING) for each in written[:-1]]
            bodies.append(self._lambda(written[-1], takes))
            call, gives = (
                _transform_map if of_map else _transform,
                DataType(kind.base, member=bodies[-1].type),
            )
        cost = ELEMENT + STEP * sum(each.term.size for each in bodies)
        function = Function(partial(call, cost), (), "any", sees_null=name == "REDUCE")
        function = self._functions.setdefault((call, cost), function)
        args = tuple(each.term for each in (*values, *bodies))
        return TypedTerm(Term("apply", args, function, at=term.at), checked_type(gives, term.at))

    def calculated(self, result: TypedTerm) -> TypedTerm:
        """As in ksqlDB, arithmetic on a null in a lambda fails the call, and does not spoil one element."""
        if not (self.parameters and result.type.numeric) or result.term.op == "literal":
            return result
        return TypedTerm(Term("apply", (result.term,), _NOT_NULL, at=result.term.at), result.type)

    def check_unused(self, args: Sequence[TypedTerm]) -> None:
        """Refuse an aggregate's arguments if they use a parameter of a lambda around it."""
        around = {each.term for each in self.parameters.values()}
        for term in (it for each in args for it in each.term.walk() if it.op == "parameter"):
            if term in around:
                raise TypeMismatchError("an aggregate cannot take a lambda's parameter; use REDUCE")

    def _lambda(
        self, term: Term, takes: list[DataType], gives: DataType | None = None, fix: str = "change it"
    ) -> TypedTerm:
        """The result has the type of the lambda's body."""
        around = self.parameters
        for name in term.value:
            if name in around:
                raise TextError(term.at, f"{name} is a parameter of a lambda around this one; rename it")
        numbers = range(len(around), len(around) + len(takes))
        self.parameters = around | {
            name: TypedTerm(Term("parameter", value=number), kind)
            for name, number, kind in zip(term.value, numbers, takes, strict=True)
        }
        try:
            body = self._value(term.args[0])
        finally:
            self.parameters = around
        if gives:
            # A DECIMAL's digits grow with each sum, and it is checked for each row that they fit.
            fits = body.type.base == gives.base == "DECIMAL" and body.type.scale <= gives.scale
            if not fits and types.common(body.type, gives) != gives:
                raise TextError(term.at, f"this lambda gives {body.type}, and has to give {gives}; {fix}")
            body = self._widened(body, gives)
        return TypedTerm(Term("lambda", (body.term,), numbers, at=term.at), body.type)


def _not_null(value: Any) -> Any:
    if value is None:
        raise ValueError("a lambda calculates with a null; use COALESCE, or FILTER the nulls out first")
    return value


_NOT_NULL = Function(_not_null, (), "any", sees_null=True, metered=False)


def _transform(cost: int, array: list[Any], change: Lambda) -> list[Any]:
    return [change(each) for each in paced(array, cost)]


def _transform_map(cost: int, pairs: dict[str, Any], key_of: Lambda, value_of: Lambda) -> dict[str, Any]:
    result = {key_of(*each): value_of(*each) for each in paced(pairs.items(), cost)}
    if None in result or len(result) < len(pairs):
        raise ValueError("TRANSFORM gives a MAP a null key, or one key twice")
    return result


def _filter(cost: int, array: list[Any], test: Lambda) -> list[Any]:
    return [*filter(test, paced(array, cost))]


def _filter_map(cost: int, pairs: dict[str, Any], test: Lambda) -> dict[str, Any]:
    return {key: value for key, value in paced(pairs.items(), cost) if test(key, value)}


def _reduce(cost: int, values: list[Any] | dict[str, Any] | None, state: Any, step: Lambda) -> Any:
    if values is None or state is None:
        return state
    for each in paced(values.items(), cost) if isinstance(values, dict) else zip(paced(values, cost)):
        state = step(state, *each)
    return state
