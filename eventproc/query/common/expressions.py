"""Compiles terms to Python functions, once for each query.

The generated source holds none of the query's text, so nothing can be injected: only this module's templates,
indexes and generated names. Each literal, field name and function is bound to such a name as an object.
"""

import itertools
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from eventproc.query.common import budget, values
from eventproc.query.common.errors import TextError
from eventproc.query.common.limits import MAX_CONSTANTS, MAX_QUERY_TERMS
from eventproc.query.common.terms import Column, Function, Part, Term

_HELPERS = (values.key, values.from_key, values.equal, values.within, values.among, type, str, Exception)
_SIGNS = {"=": "==", "!=": "!=", "<": "<", "<=": "<=", ">": ">", ">=": ">="}
_COMPARISONS = frozenset({*_SIGNS, "equal", "is", "is not", "between", "in"})
#: How the names of the functions that charge the row's budget begin.
_METERED = "charges"
#: A column may be in this many results, and a product have this many terms, before they are charged for.
_FREE_USES = 8


class Code:
    """The namespace of one query's generated functions."""

    def __init__(self, begin_row: Callable[[], None] | None = None) -> None:
        """With `begin_row`, each function or guarded clause that charges the budget calls that first."""
        self._begin_row, self._terms, self._constants = begin_row, 0, 0
        self.names: dict[str, Any] = {"__builtins__": {}} | {each.__name__: each for each in _HELPERS}
        #: The source for the current time, and the name of each subquery's function. EPL's machine sets both.
        self.now = "None"
        self.subqueries: dict[object, str] = {}
        self._numbers = itertools.count()

    def new_name(self) -> str:
        return f"v{next(self._numbers)}"

    def bind(self, value: object) -> str:
        self.names[name := self.new_name()] = sys.intern(value) if type(value) is str else value
        return name

    def bind_metered(self, call: Callable[..., Any]) -> str:
        """Bind a function that charges the row's budget."""
        self.names[name := _METERED + self.new_name()] = call
        return name

    def bind_function(self, function: Function) -> str:
        return (
            self.bind_metered(budget.metered(function.call)) if function.metered else self.bind(function.call)
        )

    def budgeted(self, lines: Sequence[str], begin: Callable[[], None] | None = None) -> list[str]:
        """Return the line that has to come before these, if they charge the budget."""
        begin = begin or self._begin_row
        return [f"{self.bind(begin)}()"] if begin and any(_METERED in line for line in lines) else []

    def count(self, term: Term) -> None:
        self._terms += 1
        if self._terms > MAX_QUERY_TERMS:
            raise TextError(term.at, f"the query compiles to over {MAX_QUERY_TERMS:,} terms; shorten it")
        self._constants += budget.size_of(term.value) if term.op == "literal" else 0
        if self._constants > MAX_CONSTANTS:
            raise TextError(term.at, f"the constants have over {MAX_CONSTANTS:,} characters; shorten them")
        budget.pause(self._terms * budget.CALL)

    def define(self, parameters: str, lines: Iterable[str]) -> Callable[..., Any]:
        source = "\n ".join([f"def {(name := self.new_name())}({parameters}):", *lines])
        try:
            exec(compile(source, "<query>", "exec"), self.names)
        except (RecursionError, MemoryError, SyntaxError):
            raise TextError(
                0, "an expression of this query is too complex; shorten its longest CASE"
            ) from None
        function: Callable[..., Any] = self.names[name]
        return function

    def define_loop(self, parameters: str, lines: list[str]) -> Callable[..., Any]:
        """Like `define`, but binds the globals that it uses as locals, which are faster to look up."""
        used = sorted(self.names.keys() & re.findall(r"\w+", "\n".join(lines)))
        return self.define(", ".join([parameters, *(f"{name}={name}" for name in used)]), lines)

    def over(self, **rows: Iterable[Part]) -> "Compiler":
        """Return a compiler for functions whose parameters are these rows, in this order."""
        indexes: dict[Part, list[str]] = {}
        for name, parts in rows.items():
            numbers = itertools.count()
            indexes |= {
                part: [f"{name}[{next(numbers)}]" for _ in range(len(part.members))] for part in parts
            }
        return Compiler(self, indexes, ", ".join(rows))


def start_of(part: Part, parts: Sequence[Part]) -> int:
    return width_of(parts[: parts.index(part)])


def width_of(parts: Iterable[Part]) -> int:
    return sum(len(part.members) for part in parts)


def indented(lines: Iterable[str]) -> list[str]:
    return [f" {line}" for line in lines]


def in_tuple(sources: Iterable[str]) -> str:
    return f"({''.join(f'{each}, ' for each in sources)})"


def _is_small(term: Term) -> bool:
    if term.op == "literal":
        return budget.size_of(term.value) <= budget.CALL
    return term.kind in ("number", "boolean", "date") or term.op in ("+", "-", "*", *_COMPARISONS)


@dataclass(frozen=True)
class Compiler:
    """Turns terms into Python source. `_source` has a case for each `op` of a resolved term."""

    code: Code
    #: The source for each of a part's values.
    indexes: Mapping[Part, Sequence[str]]
    parameters: str = ""
    #: The source for terms that are already computed: aggregates, and the keys of a group.
    known: Mapping[Term, str] = field(default_factory=dict)
    #: Variables known to hold a scalar that is not null.
    plain: frozenset[str] = frozenset()

    def knowing(self, parameters: str, known: Mapping[Term, str]) -> "Compiler":
        return replace(self, parameters=f"{self.parameters}, {parameters}", known=known)

    def function(self, source: str) -> Callable[..., Any]:
        return self.code.define(self.parameters, [*self.code.budgeted([source]), f"return {source}"])

    def results(self, terms: Sequence[Term]) -> list[str]:
        """Like `value`, for what is put out. A value that is repeated costs nothing until it is written."""
        columns = [{it.value for it in term.walk() if it.op == "column"} for term in terms]
        uses = Counter(column for each in columns for column in each)
        return [
            self._weighed(term)
            if term.op not in ("column", "apply") or any(uses[it] > _FREE_USES for it in used)
            else self.value(term)
            for term, used in zip(terms, columns, strict=True)
        ]

    def predicate(self, conditions: Iterable[Term | None]) -> Callable[..., Any] | None:
        tests = [self.test(each) for each in conditions if each]
        return self.function(" and ".join(tests)) if tests else None

    def lookup_key(self, terms: Sequence[Term]) -> Callable[..., tuple[Any, ...] | None]:
        """Compile an index key. It is None if any term is null, since null equals nothing."""
        return self.function(self._strict(terms, lambda *args: in_tuple(f"key({each})" for each in args)))

    def key(self, term: Term) -> str:
        if term.kind in ("string", "boolean"):
            return self.value(term)
        first, again = self._once(term)
        test = f"{first} == {again}" if first in self.plain else f"type({first}) is str"
        return f"({again} if {test} else key({again}))"

    def test(self, term: Term) -> str:
        """Like `value`, for a condition: false and null need not be told apart, which is cheaper."""
        if self.known and term in self.known:
            return self.known[term]
        if term.op in ("and", "or"):
            return f"({f' {term.op} '.join(map(self.test, term.args))})"
        return self.value(term)

    def value(self, term: Term) -> str:
        if self.known and term in self.known:
            return self.known[term]
        self.code.count(term)
        if term.op == "*" and term.size > _FREE_USES:
            return self._strict(term.args, f"{self.code.bind_metered(budget.product)}({{}}, {{}})".format)
        if term.op in _COMPARISONS and (charged := self._charged_operands(term)):
            return replace(self, known={**self.known, **charged})._source(term)  # noqa: SLF001
        return self._source(term)

    def _charged_operands(self, comparison: Term) -> dict[Term, str]:
        """Comparing two values costs the size of the smaller one, so a small operand makes it free."""
        subject, *others = comparison.args
        if _is_small(subject) or (comparison.op == "in" and all(each.op == "literal" for each in others)):
            return {}
        return {each: self._weighed(each) for each in others if not _is_small(each)}

    def _source(self, term: Term) -> str:
        op, args = term.op, term.args
        if op in _SIGNS or op in ("+", "-", "*"):
            return self._strict(args, lambda left, right: f"{left} {_SIGNS.get(op, op)} {right}")
        match op:
            case "literal":
                return "None" if term.value is None else self.code.bind(term.value)
            case "column":
                column: Column = term.value
                return self.indexes[column.part][column.position]
            case "apply":
                name = self.code.bind_function(term.value)
                if term.value.sees_null:
                    return f"{name}({', '.join(map(self.value, args))})"
                return self._strict(args, lambda *given: f"{name}({', '.join(given)})")
            case "equal":
                return self._strict(args, lambda left, right: f"equal({left}, {right})")
            case "is" | "is not":
                return f"({self.value(args[0])} {'==' if op == 'is' else '!='} {self.value(args[1])})"
            case "is not, of a number":
                return f"({self.value(args[0])} not in (None, {self.value(args[1])}))"
            case "not":
                return self._strict(args, lambda arg: f"not {arg}")
            case "and" | "or":
                firsts, agains = zip(*map(self._once, args), strict=True)
                settled = " or ".join(f"{each} is {op == 'or'}" for each in firsts)
                return (
                    f"({op == 'or'} if {settled} else None if None in {in_tuple(agains)} else {op == 'and'})"
                )
            case "between":
                from_low, to_high, negated = map(bool, term.value)
                call = f"{'not ' * negated}within({{}}, {{}}, {{}}, {from_low}, {to_high})"
                return self._strict(args, call.format, "False")
            case "in":
                return self._among(term)
            case "case" | "switch":
                return self._case(term)
            case "coalesce":
                pairs = map(self._once, args)
                return f"({''.join(f'{again} if {first} is not None else ' for first, again in pairs)}None)"
            case "tuple":
                return in_tuple(map(self.value, args))
            case "key":
                return self.key(args[0])
            case "lambda":
                return f"(lambda {', '.join(f'p{each:d}' for each in term.value)}: {self.value(args[0])})"
            case "parameter":
                return f"p{term.value:d}"
            case "now":
                return self.code.now
            case "subquery":
                return f"{self.code.subqueries[term.value]}({in_tuple(map(self.value, args))})"
        raise AssertionError(op)

    def _weighed(self, term: Term) -> str:
        source = self.value(term)
        return source if _is_small(term) else f"{self.code.bind_metered(budget.weighed)}({source})"

    def _once(self, term: Term) -> tuple[str, str]:
        """Return the source for its first use, which evaluates it, and for later uses."""
        if (source := self.value(term)).isidentifier():
            return source, source
        name = self.code.new_name()
        return f"({name} := {source})", name

    def _strict(self, args: Sequence[Term], result: Callable[..., str], otherwise: str = "None") -> str:
        """Return `result`, guarded so that a null argument gives `otherwise`."""
        pairs = [self._once(each) for each in args]
        nulls = [
            f"{first} is None"
            for each, (first, again) in zip(args, pairs, strict=True)
            if first not in self.plain and (each.op != "literal" or each.value is None or first != again)
        ]
        source = result(*(again for _, again in pairs))
        return f"({otherwise} if {' or '.join(nulls)} else {source})" if nulls else f"({source})"

    def _among(self, term: Term) -> str:
        subject, *options = term.args
        if term.value == "any" or any(each.op != "literal" for each in options):
            listed = in_tuple(map(self.value, options))
            return self._strict([subject], lambda value: f"among({value}, {listed})")
        known = frozenset(each.value for each in options)
        name, otherwise = self.code.bind(known), " or None" * (None in known)
        return self._strict([subject], lambda value: f"{value} in {name}{otherwise}")

    def _case(self, term: Term) -> str:
        args = term.args[term.op == "switch" :]
        if term.op == "switch":
            first, again = self._once(term.args[0])
            tests = [f"{again if n else first} == {self.value(each)}" for n, each in enumerate(args[:-1:2])]
        else:
            tests = list(map(self.test, args[:-1:2]))
        branches = (
            f"{self.value(then)} if {test} else " for test, then in zip(tests, args[1::2], strict=True)
        )
        return f"({''.join(branches)}{self.value(args[-1])})"
