"""Builds terms and types from the parse tree. Each method of the builder is a rule of grammar.lark."""

import math
from decimal import Decimal
from typing import Any

from lark import Token, v_args
from lark.visitors import Transformer_NonRecursive

from eventproc.query.catalog import types
from eventproc.query.catalog.types import MAX_DIGITS, RANGES, DataType, TypeMismatchError
from eventproc.query.common.errors import TextError, suggestion
from eventproc.query.common.parsing import negated_if, pos
from eventproc.query.common.terms import Term, literal
from eventproc.query.sql.syntax import Name
from eventproc.query.sql.temporal import UNITS

_TYPES = {"STRING": types.STRING, "INTEGER": types.INTEGER, "BIGINT": types.BIGINT, "DOUBLE": types.DOUBLE}
_TYPES |= {"BOOLEAN": types.BOOLEAN, "VARCHAR": types.STRING, "INT": types.INTEGER}
_TYPES |= {"TIMESTAMP": types.TIMESTAMP, "DATE": types.DATE, "TIME": types.TIME, "BYTES": types.BYTES}
#: The functions whose first argument is a unit of time.
_SHIFTS = {kind + way for kind in ("TIMESTAMP", "DATE", "TIME") for way in ("ADD", "SUB")}
_FORMS = {"DECIMAL": "DECIMAL(10, 2)", "ARRAY": "ARRAY<STRING>", "MAP": "MAP<STRING, BIGINT>"}
TYPE_NAMES = *_TYPES, *_FORMS, "STRUCT"


def name_of(token: Token) -> Name:
    quote = token[0]
    text = token[1:-1].replace(quote * 2, quote) if quote in '`"' else token.upper()
    return Name(text, pos(token))


def whole(token: Token) -> int:
    if not token.isdigit() or len(token) > 18:
        raise TextError(pos(token), "a whole number of up to 18 digits is needed here")
    return int(token)


def distinct_names(names: list[Name]) -> list[str]:
    seen: dict[str, None] = {}
    for name in names:
        if name.text in seen:
            raise TextError(name.at, f"{name.text} is there twice; leave one out, or give it another name")
        seen[name.text] = None
    return list(seen)


@v_args(inline=True)
class ExpressionBuilder(Transformer_NonRecursive[Token, Any]):
    def plain_type(self, token: Token, precision: Token | None, scale: Token | None) -> DataType:
        name, at = name_of(token)
        if name == "DECIMAL" and precision and scale:
            try:
                return types.decimal(whole(precision), whole(scale))
            except TypeMismatchError as error:
                raise TextError(at, str(error).partition(". ")[0]) from None
        if name in _TYPES and not precision:
            return _TYPES[name]
        if name in _FORMS or name in _TYPES:
            raise TextError(at, f"write this type as in {_FORMS.get(name, name)}")
        hint = suggestion(name, TYPE_NAMES, f"use {', '.join(TYPE_NAMES)}, or one from SHOW TYPES")
        raise TextError(at, f"there is no type {name}; {hint}")

    def varchar_type(self, token: Token, inner: Token) -> DataType:
        """The spelling in ksqlDB's descriptions."""
        if (token.upper(), inner.upper()) != ("VARCHAR", "STRING"):
            raise TextError(pos(inner), "only DECIMAL takes arguments, as in DECIMAL(10, 2)")
        return types.STRING

    def member_type(self, token: Token, first: DataType, second: DataType | None) -> DataType:
        name, at = name_of(token)
        if name == "ARRAY" and not second:
            return checked_type(types.array_of(first), at)
        if name != "MAP" or not second:
            return self.plain_type(token, token, None)
        if first != types.STRING:
            raise TextError(at, "a MAP's keys are STRING, as those of JSON are")
        return checked_type(types.map_of(second), at)

    def struct_type(self, token: Token, *parts: Any) -> DataType:
        fields = zip(distinct_names([name_of(each) for each in parts[::2]]), parts[1::2], strict=True)
        return checked_type(DataType("STRUCT", fields=tuple(fields)), pos(token))

    def expressions(self, *children: Any) -> list[Any]:
        return list(children)

    when = arguments = parameters = expressions

    def expr(self, *terms: Term) -> Term:
        return Term("or", terms, at=terms[0].at)

    def conjunction(self, *terms: Term) -> Term:
        return Term("and", terms, at=terms[0].at)

    def inverse(self, token: Token, term: Term) -> Term:
        return negated_if(token, term)

    def binary(self, left: Term, sign: Token, right: Term) -> Term:
        at = pos(sign)
        if sign == "||":
            return Term("call", (left, right), "CONCAT", at=at)
        op = "compare" if sign.type == "COMPARES" else "arithmetic"
        return Term(op, (left, right), sign.replace("<>", "!="), at=at)

    def is_null(self, term: Term, negation: Token | None, _: Token) -> Term:
        return Term("compare", (term, literal(None, term.at)), "is not" if negation else "is", at=term.at)

    def distinct_from(self, left: Term, negation: Token | None, right: Term) -> Term:
        return Term("compare", (left, right), "is" if negation else "is not", at=left.at)

    def like(self, term: Term, negation: Token | None, pattern: Term, escape: Term | None) -> Term:
        return negated_if(negation, Term("like", (term, pattern, *filter(None, [escape])), at=term.at))

    def between(self, term: Term, negation: Token | None, low: Term, high: Term) -> Term:
        ends = (Term("compare", (term, end), sign, at=end.at) for sign, end in ((">=", low), ("<=", high)))
        return negated_if(negation, Term("and", tuple(ends), at=term.at))

    def among(self, term: Term, negation: Token | None, options: list[Term]) -> Term:
        return negated_if(negation, Term("among", (term, *options), at=term.at))

    def signed(self, sign: Token, term: Term) -> Term:
        at = pos(sign)
        if term.op == "literal" and type(term.value) is int:  # so that the least BIGINT can be written
            return literal(-term.value if sign == "-" else term.value, at)
        return Term("sign", (term,), str(sign), at=at)

    def field(self, term: Term, token: Token) -> Term:
        name, at = name_of(token)
        return Term("field", (term,), name, at=at)

    def subscript(self, term: Term, index: Term) -> Term:
        return Term("subscript", (term, index), at=index.at)

    def number(self, token: Token) -> Term:
        at = pos(token)
        if len(token) > MAX_DIGITS or math.isinf(float(token)):
            raise TextError(at, f"a number has at most {MAX_DIGITS} digits, and is below 1e309")
        if token.isdigit() and -int(token) in RANGES["BIGINT"]:
            return literal(int(token), at)
        return literal(float(token) if "e" in token.lower() else Decimal(token), at)

    def string(self, token: Token) -> Term:
        return literal(token[1:-1].replace("''", "'"), pos(token))

    def word(self, token: Token) -> Term:
        return literal({"TRUE": True, "FALSE": False}.get(token.upper()), pos(token))

    def name(self, first: Token, second: Token | None) -> Term:
        name, at = name_of(first)
        return Term("name", value=(name, name_of(second).text) if second else (None, name), at=at)

    def call(self, token: Token, args: list[Term] | Token | None) -> Term:
        name, at = name_of(token)
        if isinstance(args, Token):
            if name.upper() not in ("COUNT", "MIN", "MAX"):
                raise TextError(at, "only COUNT, MIN and MAX take *; name a column")
            args = None
        if args and name.upper() in _SHIFTS:
            args = [_unit(args[0]), *args[1:]]
        return Term("call", tuple(args or ()), name.upper(), at=at)

    def lambda_function(self, parameters: list[Term], body: Term) -> Term:
        for each in parameters:
            if each.op != "name" or each.value[0]:
                raise TextError(each.at, "a lambda's parameters are names, as in (k, v) => v > 0")
        names = distinct_names([Name(each.value[1], each.at) for each in parameters])
        return Term("lambda", (body,), tuple(names), at=parameters[0].at)

    def cast(self, token: Token, term: Term, kind: DataType) -> Term:
        return Term("cast", (term,), kind, at=pos(token))

    def case(self, token: Token, subject: Term | None, *rest: Any) -> Term:
        *whens, otherwise = rest
        at, args = pos(token), []
        for test, result in whens:
            args += [Term("compare", (subject, test), "=", at=test.at) if subject else test, result]
        return Term("case", (*args, otherwise or literal(None, at)), at=at)

    def array(self, token: Token, members: list[Term] | None) -> Term:
        return Term("array", tuple(members or ()), at=pos(token))

    def map(self, token: Token, *parts: Term) -> Term:
        return Term("map", parts, at=pos(token))

    def struct(self, token: Token, *parts: Any) -> Term:
        names = distinct_names([name_of(each) for each in parts[::2]])
        return Term("struct", parts[1::2], tuple(names), at=pos(token))


def _unit(term: Term) -> Term:
    if term.op != "name" or term.value[0] or (unit := term.value[1].removesuffix("S")) not in UNITS:
        raise TextError(term.at, f"a unit comes first, without quotes: {', '.join(f'{it}S' for it in UNITS)}")
    return literal(unit, term.at)


def checked_type(kind: DataType, at: int) -> DataType:
    """Limit a type's size. Call it at each level as the type is built, so that nothing recurses deeply."""
    level, depth, count = [kind], 0, 0
    while level := [inner for each in level for inner in each.inner]:
        depth, count = depth + 1, count + len(level)
        if depth > types.MAX_TYPE_DEPTH or count > types.MAX_TYPE:
            raise TextError(
                at,
                f"a type is nested at most {types.MAX_TYPE_DEPTH} deep, and has at most "
                f"{types.MAX_TYPE:,} parts; flatten it",
            )
    return kind
