"""Expression trees. A parser builds them with names as text, and a resolver rebuilds them with columns."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from eventproc.query.common.errors import TextError
from eventproc.query.common.limits import MAX_QUERY_DEPTH, MAX_TERMS
from eventproc.query.common.values import Kind, kind_of


@dataclass(frozen=True)
class Term:
    """Terms that mean the same are equal, wherever they stand in the text. `at` is that position."""

    op: str
    args: tuple["Term", ...] = ()
    value: Any = None
    kind: Kind = "any"
    at: int = field(default=0, compare=False)
    depth: int = field(init=False, compare=False)
    size: int = field(init=False, compare=False)
    #: Tells 1 from 1.0, which Python finds equal.
    form: type = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "depth", 1 + max((each.depth for each in self.args), default=0))
        object.__setattr__(self, "size", 1 + sum(each.size for each in self.args))
        object.__setattr__(self, "form", type(self.value))
        if self.depth > MAX_QUERY_DEPTH:
            raise too_deep(self.at)
        if self.size > MAX_TERMS:
            raise TextError(self.at, f"this expression has more than {MAX_TERMS:,} terms; shorten it")

    def walk(self) -> Iterator["Term"]:
        stack = [self]
        while stack:
            yield (term := stack.pop())
            stack += reversed(term.args)

    @property
    def deterministic(self) -> bool:
        """Whether it depends on the row alone, and not on the clock or a subquery."""
        return not any(term.op in ("now", "subquery") for term in self.walk())


@dataclass(frozen=True, eq=False)
class Function:
    """The value of an "apply" term. Whatever `call` raises fails only the current event."""

    call: Callable[..., Any]
    #: The kinds of its arguments. For a method, the first is the receiver.
    takes: tuple[Kind, ...]
    gives: Kind
    #: How many of the last arguments may be left out, and whether the last may be repeated.
    optional: int = 0
    repeats: bool = False
    #: Whether it is passed nulls. If not, a null argument makes the result null, with no call.
    sees_null: bool = False
    #: By position, a validator for a constant argument, so that a bad one is rejected with the query.
    checks: Mapping[int, Callable[[Any], object]] = field(default_factory=dict)
    #: Whether a call with constant arguments may be evaluated once, during analysis.
    foldable: bool = True
    #: Whether a call is charged to the row's budget. False if its cost is small whatever it is passed.
    metered: bool = True


def too_deep(at: int) -> TextError:
    return TextError(
        at, f"this is nested more than {MAX_QUERY_DEPTH} deep; flatten it, or register a function"
    )


def literal(value: object, at: int = 0) -> Term:
    return Term("literal", value=value, kind=kind_of(value), at=at)


def conjuncts(condition: Term | None) -> list[Term]:
    if condition is None:
        return []
    if condition.op != "and":
        return [condition]
    return [each for part in condition.args for each in conjuncts(part)]


def all_of(conditions: list[Term]) -> Term | None:
    if len(conditions) < 2:
        return conditions[0] if conditions else None
    return Term("and", tuple(conditions), kind="boolean", at=conditions[0].at)


@dataclass(frozen=True, eq=False)
class Part:
    """A slice of a flat row, with one value for each of `members`. That list grows during analysis."""

    members: Sized


class Column(NamedTuple):
    part: Part
    position: int
    #: In EPL, the `Slot` of the event field that it is read from.
    slot: Any = None


def ungrouped(term: Term, keys: list[Term]) -> Term | None:
    """Return its first column that is neither in an aggregate nor in a group key."""
    if term.op == "aggregate" or term in keys:
        return None
    if term.op == "column":
        return term
    return next(filter(None, (ungrouped(each, keys) for each in term.args)), None)


def aggregates_in(terms: Iterable[Term]) -> list[Term]:
    return list(dict.fromkeys(each for term in terms for each in term.walk() if each.op == "aggregate"))


def parts_in(term: Term) -> set[Part]:
    return {each.value.part for each in term.walk() if each.op == "column"}
