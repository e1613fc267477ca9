"""Resolves the names and calls in a SQL expression, infers its type, and folds constants."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from operator import itemgetter
from typing import Any

from eventproc.model.events import epoch_ms
from eventproc.query.catalog import types
from eventproc.query.catalog.types import BOOLEAN, DOUBLE, NULL, RANGES, STRING, DataType, TypeMismatchError
from eventproc.query.common.budget import begin_record, metered, pause
from eventproc.query.common.errors import TextError, suggestion
from eventproc.query.common.limits import MAX_PARTS, MAX_TERMS
from eventproc.query.common.terms import Function, Term, literal
from eventproc.query.sql.expression_parser import checked_type
from eventproc.query.sql.functions import maths, operators
from eventproc.query.sql.functions.aggregates import AGGREGATES, SqlAggregate
from eventproc.query.sql.functions.binding import Argument, Binder, Bound, member
from eventproc.query.sql.functions.casts import caster, meeting
from eventproc.query.sql.functions.registry import SCALARS
from eventproc.query.sql.functions.table_functions import TABLE_FUNCTIONS
from eventproc.query.sql.lambdas import FORMS, Lambdas
from eventproc.query.sql.literals import Constructor, coerced, typed_literal
from eventproc.query.sql.names import SqlScope, TypedTerm
from eventproc.query.sql.plan import QUERY_VERSION
from eventproc.query.sql.temporal import parse_timestamp

#: The functions that `_call` compiles itself, with the minimum and maximum number of arguments.
_SPECIAL_FORMS = {"COALESCE": (1, MAX_PARTS), "IFNULL": (1, 2), "NULLIF": (2, 2), "AS_VALUE": (1, 1)}
_TIMES = "ROWTIME", "WINDOWSTART", "WINDOWEND"


class SqlResolver:
    """Equal expressions become equal terms, which is how those in SELECT are matched with GROUP BY."""

    def __init__(self, scope: SqlScope, version: int = QUERY_VERSION) -> None:
        self.scope, self.version = scope, version
        begin_record()  # for all the constants that are folded
        #: The clause being resolved, if aggregates are not allowed in it.
        self._clause: str | None = None
        self._cache: dict[Hashable, Any] = {}
        self._lambdas = Lambdas(self.value, self.widened)

    def value(self, term: Term, without_aggregates: str | None = None) -> TypedTerm:
        former, self._clause = self._clause, without_aggregates or self._clause
        try:
            return self._resolved(term)
        except TypeMismatchError as error:
            raise TextError(term.at, str(error)) from None
        finally:
            self._clause = former

    def condition(self, term: Term, without_aggregates: str | None = None) -> Term:
        found = self.value(term, without_aggregates)
        if found.type not in (BOOLEAN, NULL):
            raise TextError(
                term.at, f"a BOOLEAN is needed here, and this is {found.type}; compare it, as in x > 0"
            )
        return found.term

    def fields(self, term: Term) -> list[tuple[str, TypedTerm]]:
        """Expand `struct->*`."""
        struct, at = self.value(term.args[0]), term.at
        if struct.type.base != "STRUCT":
            raise TextError(at, f"->* needs a STRUCT, and this is {struct.type}")
        if struct.term.size * len(struct.type.fields) > MAX_TERMS:
            raise TextError(at, f"these fields have more than {MAX_TERMS:,} terms together; select fewer")
        names = [name for name, _ in struct.type.fields]
        return [(name, self._applied(("->", name), partial(_field, name), [struct], at)) for name in names]

    def widened(self, value: TypedTerm, to: DataType) -> TypedTerm:
        if value.type in (to, NULL) or (value.type.base, to.base) == ("INTEGER", "BIGINT"):
            return TypedTerm(value.term, to)
        return self._applied(
            ("cast", to), lambda _: Bound(caster(value.type, to), to), [value], value.term.at
        )

    def _resolved(self, term: Term) -> TypedTerm:
        op, at = term.op, term.at
        pause()
        if op == "literal":
            return typed_literal(term.value, at)
        if op == "lambda":
            raise TextError(at, f"a lambda is an argument of {', '.join(FORMS)} only, after the others")
        if op == "name" and not term.value[0] and term.value[1] in self._lambdas.parameters:
            return self._lambdas.parameters[term.value[1]]
        if op == "name":
            return self.scope.find(term.value[0], term.value[1], at)
        if op in ("and", "or", "not"):
            return TypedTerm(Term(op, tuple(map(self.condition, term.args)), at=at), BOOLEAN)
        if op == "case":
            return self._case(term)
        if op == "call":
            return self._call(term)
        args = [self.value(each) for each in term.args]
        if op in ("compare", "among") and any(
            each.op == "name" and each.value[1] in _TIMES for each in term.args[: 1 + (op == "compare")]
        ):
            args = list(map(_as_time, args))
        match op:
            case "compare":
                return self._compared(term.value, args, at)
            case "among":
                terms, kind = tuple(each.term for each in args), args[0].type
                if not _are_exact(args):
                    terms, kind = coerced(args, self.widened)
                return _or_false(Term("in", terms, "any" if kind.nested else "plain", at=at))
            case "arithmetic":
                return self._lambdas.calculated(self._arithmetic(term.value, args, at))
            case "sign":
                negated = self._applied("-", lambda _: operators.negation(args[0].type), args, at)
                return self._lambdas.calculated(negated) if term.value == "-" else args[0]
            case "like":
                return self._applied(op, operators.bind_like, args, at)
            case "subscript":
                return self._applied(op, operators.bind_subscript, args, at)
            case "cast":
                return self.widened(args[0], term.value)
            case "field":
                return self._applied(("->", term.value), partial(_field, term.value), args, at)
        return self._constructed(term, args)

    def _call(self, term: Term) -> TypedTerm:
        name, at = term.value, term.at
        if name in AGGREGATES:
            return self._aggregate(term)
        if name in FORMS:
            return self._lambdas.call(term)
        if name in TABLE_FUNCTIONS:
            if self._clause:
                raise TextError(at, f"{name} cannot stand in {self._clause}; SELECT it, and query the result")
            array = self._applied(name, TABLE_FUNCTIONS[name], [*map(self.value, term.args)], at)
            return TypedTerm(Term("explode", (array.term,), at=at), member(array.type))
        if name not in SCALARS and name not in _SPECIAL_FORMS:
            hint = suggestion(name, function_names(), "SHOW FUNCTIONS lists them")
            raise TextError(at, f"there is no function {name}; {hint}")
        args = [self.value(each) for each in term.args]
        if name == "LOG" and len(args) == 1 and self.version < 3:
            return self._applied("LOG10", maths.log10, args, at)
        if name not in _SPECIAL_FORMS:
            return self._applied(name, SCALARS[name], args, at)
        if not _SPECIAL_FORMS[name][0] <= len(args) <= _SPECIAL_FORMS[name][1]:
            raise TypeMismatchError(
                f"{name} has too {'few' if len(args) < _SPECIAL_FORMS[name][0] else 'many'} arguments"
            )
        if name == "NULLIF":
            equal = self._compared("=", args, at).term
            return TypedTerm(Term("case", (equal, literal(None), args[0].term), at=at), args[0].type)
        terms, kind = self._unified(args, at)
        return TypedTerm(Term("coalesce", terms, at=at), kind)

    def _aggregate(self, term: Term) -> TypedTerm:
        name, at = term.value, term.at
        if self._clause:
            raise TextError(at, f"an aggregate cannot stand in {self._clause}; use it in SELECT or HAVING")
        # As in ksqlDB, MAX(*) and MAX() are of the rows' times.
        written = term.args or [Term("name", value=(None, "ROWTIME"), at=at)] * (name in ("MIN", "MAX"))
        args = [self.value(each, "another aggregate") for each in written]
        self._lambdas.check_unused(args)

        def bind(given: Sequence[Argument]) -> SqlAggregate:
            made = AGGREGATES[name](name, given)
            return made if self.version >= 3 else replace(made, numbered=False)  # it has no store for that

        aggregate: SqlAggregate = self._bound(name, bind, args)
        counted = args[0].term if args else literal(True, at)
        if combine := aggregate.combine:
            bound = Bound(combine, NULL, sees_null=True, deterministic=False)  # it has no SQL type to fold to
            counted = self._applied(aggregate, lambda _: bound, args[: aggregate.takes], at).term
        return TypedTerm(Term("aggregate", (counted,), aggregate, at=at), checked_type(aggregate.gives, at))

    def _case(self, term: Term) -> TypedTerm:
        tests = [self.condition(each) for each in term.args[:-1:2]]
        branches = [self.value(each) for each in (*term.args[1::2], term.args[-1])]
        results, kind = self._unified(branches, term.at)
        pairs = [each for pair in zip(tests, results, strict=False) for each in pair]
        return TypedTerm(Term("case", (*pairs, results[-1]), at=term.at), kind)

    def _compared(self, sign: str, args: list[TypedTerm], at: int) -> TypedTerm:
        left, right = self._comparable(args, at)
        if sign[0] in "<>" and (left.type.nested or right.type.nested):
            raise TypeMismatchError(f"{left.type} has no order; compare it with = or !=")
        compared = Term(sign, (left.term, right.term), at=at)
        return TypedTerm(compared, BOOLEAN) if sign.startswith("is") else _or_false(compared)

    def _comparable(self, args: list[TypedTerm], at: int) -> list[TypedTerm]:
        if _are_exact(args):
            return args
        terms, kind = self._unified(args, at)
        return [TypedTerm(each, kind) for each in terms]

    def _arithmetic(self, sign: str, args: list[TypedTerm], at: int) -> TypedTerm:
        if all(each.type.numeric for each in args) and any(each.type == DOUBLE for each in args):
            args = [each if each.type.base in RANGES else self.widened(each, DOUBLE) for each in args]
            if sign in "+-*" and any(each.term.op != "literal" for each in args):
                return TypedTerm(Term(sign, (args[0].term, args[1].term), at=at), DOUBLE)
        return self._applied(sign, lambda _: operators.arithmetic(sign, args[0].type, args[1].type), args, at)

    def _constructed(self, term: Term, args: list[TypedTerm]) -> TypedTerm:
        make: Callable[..., Any]
        if term.op == "struct":
            names, terms = term.value, tuple(each.term for each in args)
            kind = DataType("STRUCT", fields=tuple(zip(names, (each.type for each in args), strict=True)))
            make = lambda *values: dict(zip(names, values, strict=True))  # noqa: E731
        elif term.op == "array":
            terms, member = coerced(args, self.widened)
            kind, make = types.array_of(member), lambda *members: list(members)
        else:
            keys, key = coerced(args[::2], self.widened)
            if args and key != STRING:
                raise TypeMismatchError("a MAP's keys are STRING, as those of JSON are; CAST them")
            values, member = coerced(args[1::2], self.widened)
            terms, kind, make = (*keys, *values), types.map_of(member), _map
        function = self._cache.setdefault((term.op, term.value), Constructor(make, (), "any", sees_null=True))
        return TypedTerm(Term("apply", terms, function, at=term.at), checked_type(kind, term.at))

    def _unified(self, args: Sequence[TypedTerm], at: int) -> tuple[tuple[Term, ...], DataType]:
        kind = NULL
        for each in args:
            if not (wider := meeting(kind, each.type)):
                raise TextError(
                    each.term.at or at, f"{kind} and {each.type} do not go together; CAST one of them"
                )
            kind = wider
        return tuple(self.widened(each, kind).term for each in args), kind

    def _bound(
        self, label: Hashable, bind: Callable[[Sequence[Argument]], Any], args: list[TypedTerm]
    ) -> Any:
        given = tuple(Argument(kind, term.value if term.op == "literal" else None) for term, kind in args)
        if (label, given) not in self._cache:
            try:
                self._cache[label, given] = bind(given)
            except TypeMismatchError as error:
                named = isinstance(label, str) and str(error).startswith("it ")
                raise TypeMismatchError(f"{str(label).upper()}{str(error)[2:]}" if named else error) from None
        return self._cache[label, given]

    def _applied(self, label: Hashable, bind: Binder, args: list[TypedTerm], at: int) -> TypedTerm:
        bound: Bound = self._bound(label, bind, args)
        terms = tuple(each.term for each in args)
        is_costly = _is_costly(label, [bound.gives, *(each.type for each in args)])
        if bound.deterministic and not bound.gives.nested and all(each.op == "literal" for each in terms):
            values = [each.value for each in terms]
            try:
                value = metered(bound.call)(*values) if bound.sees_null or None not in values else None
            except Exception as error:
                raise TextError(at, f"this cannot be worked out: {error}") from None
            return TypedTerm(literal(value, at), bound.gives)
        function = Function(
            bound.call, (), "any", sees_null=bound.sees_null, foldable=bound.deterministic, metered=is_costly
        )
        function = self._cache.setdefault(bound, function)
        return TypedTerm(Term("apply", terms, function, at=at), checked_type(bound.gives, at))


def _is_costly(label: Hashable, kinds: list[DataType]) -> bool:
    """Whether a call's time can depend on the size of its values."""
    if label in ("subscript", "LEN", "ARRAY_LENGTH", "EXPLODE") or (
        isinstance(label, tuple) and label[0] == "->"
    ):
        return False
    return any(each.base not in ("INTEGER", "BIGINT", "DOUBLE", "BOOLEAN") for each in kinds)


def function_names() -> list[str]:
    return sorted({*SCALARS, *AGGREGATES, *TABLE_FUNCTIONS, *FORMS, *_SPECIAL_FORMS})


def _are_exact(args: list[TypedTerm]) -> bool:
    """Python compares whole numbers and decimals exactly, so those need no common type."""
    return all(each.type.numeric and each.type != DOUBLE for each in args)


def _as_time(value: TypedTerm) -> TypedTerm:
    if value.type != STRING or value.term.op != "literal" or (text := value.term.value) is None:
        return value
    try:
        time = datetime.fromisoformat(text + {4: "-01-01", 7: "-01"}.get(len(text), ""))
        ms = epoch_ms(time if time.tzinfo else time.replace(tzinfo=UTC))
    except ValueError:
        try:
            ms = parse_timestamp(text)
        except ValueError as error:
            raise TextError(value.term.at, str(error)) from None
    return TypedTerm(literal(ms, value.term.at), types.BIGINT)


def _or_false(comparison: Term) -> TypedTerm:
    """In ksqlDB a comparison with a null is false, and not null."""
    return TypedTerm(Term("coalesce", (comparison, literal(False)), at=comparison.at), BOOLEAN)


def _field(name: str, args: Sequence[Argument]) -> Bound:
    if (kind := args[0].type).base != "STRUCT":
        raise TypeMismatchError(f"-> needs a STRUCT, and this is {kind}; for a MAP or an ARRAY write [...]")
    if name not in (fields := dict(kind.fields)):
        raise TypeMismatchError(f"there is no field {name}; {suggestion(name, fields, f'this is {kind}')}")
    return Bound(itemgetter(name), fields[name])


def _map(*parts: Any) -> dict[str, Any]:
    keys = parts[: len(parts) // 2]
    if None in keys:
        raise TypeMismatchError("a MAP's key is null")
    return dict(zip(keys, parts[len(keys) :], strict=True))
