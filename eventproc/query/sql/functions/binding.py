"""Binds a call to its implementation during analysis, by checking its arguments' types."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from eventproc.query.catalog.types import NULL, STRING, DataType, TypeMismatchError

_ACCEPTS: dict[str, Callable[[DataType], bool]] = {
    "STRING": lambda kind: kind.base == "STRING",
    "BOOLEAN": lambda kind: kind.base == "BOOLEAN",
    "BYTES": lambda kind: kind.base == "BYTES",
    "TIMESTAMP": lambda kind: kind.base in ("TIMESTAMP", "DATE", "STRING"),
    "DATE": lambda kind: kind.base in ("DATE", "STRING"),
    "TIME": lambda kind: kind.base in ("TIME", "STRING"),
    # The parser makes a string of a word such as DAYS.
    "unit": lambda kind: kind.base == "STRING",
    "integer": lambda kind: kind.base in ("INTEGER", "BIGINT"),
    "number": lambda kind: kind.numeric,
    "scalar": lambda kind: not kind.nested,
    "ARRAY": lambda kind: kind.base == "ARRAY",
    "ARRAY<STRING>": lambda kind: kind.base == "ARRAY" and kind.member in (STRING, NULL),
    "ARRAY<scalar>": lambda kind: kind.base == "ARRAY" and not member(kind).nested,
    "MAP": lambda kind: kind.base == "MAP",
    "any": lambda kind: True,
}
_QUOTED = re.compile(r""" ?(?:at )?(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")


class Argument(NamedTuple):
    type: DataType
    #: Its value, if it is a constant other than NULL.
    constant: Any = None


class Bound(NamedTuple):
    """A function bound to argument types. `call` returns a value of type `gives`, or raises."""

    call: Callable[..., Any]
    gives: DataType
    #: Whether it is passed nulls. If not, a null argument makes the result null, with no call.
    sees_null: bool = False
    #: Whether the same arguments always give the same result.
    deterministic: bool = True


#: Raises TypeMismatchError, saying what the function takes, if the arguments do not suit it.
Binder = Callable[[Sequence[Argument]], Bound]


def member(kind: DataType) -> DataType:
    return kind.member or NULL


def check(takes: str, arguments: Sequence[Argument]) -> list[DataType]:
    """Return the arguments' types if they match `takes`. [STRING] is optional; STRING... is one or more."""
    words, kinds = takes.split(", ") if takes else [], [each.type for each in arguments]
    least = sum(not word.startswith("[") for word in words)
    if takes.endswith("..."):
        words += words[-1:] * (len(kinds) - len(words))
    if not least <= len(kinds) <= len(words) or not all(
        kind == NULL or _ACCEPTS[word.strip("[].")](kind) for word, kind in zip(words, kinds, strict=False)
    ):
        raise TypeMismatchError(f"it takes ({takes}), not ({', '.join(map(str, kinds))})")
    return kinds


def check_constants(call: Callable[..., object], *arguments: Argument) -> None:
    """If the arguments are constants, reject now what `call` would reject for every row."""
    if all(each.constant is not None for each in arguments):
        try:
            redacted(call)(*(each.constant for each in arguments))
        except ValueError as error:
            raise TypeMismatchError(str(error)) from None


def redacted(call: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a helper from common/java, whose errors quote their input: SQL's errors never show values."""

    def without_values(*values: Any) -> Any:
        try:
            return call(*values)
        except ValueError as error:
            message = str(error)
        raise ValueError(_QUOTED.sub("", "the text " * message.startswith(("'", '"')) + message))

    return without_values


def function(
    call: Callable[..., Any],
    takes: str,
    gives: DataType | Callable[..., DataType],
    *,
    sees_null: bool = False,
    deterministic: bool = True,
    checks: Mapping[int, Callable[[Any], object]] | None = None,
) -> Binder:
    """Define a function that `call` implements.

    `takes` lists its parameters, each a key of _ACCEPTS, as in "STRING, [integer]". `gives` is its result
    type, or a function of the arguments' types. `checks` validate constant arguments, by position.
    """

    def bind(arguments: Sequence[Argument]) -> Bound:
        kinds = check(takes, arguments)
        for position, test in (checks or {}).items():
            if position < len(arguments):
                check_constants(test, arguments[position])
        return Bound(call, gives if isinstance(gives, DataType) else gives(*kinds), sees_null, deterministic)

    return bind
