"""The functions and aggregates that users register."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from inspect import Parameter, signature
from typing import Any, final

from eventproc.model import plain_data
from eventproc.model.copies import copy_of
from eventproc.model.errors import ConfigurationError, summary
from eventproc.query.catalog.fields import copied
from eventproc.query.common.aggregates import Accumulator, Report
from eventproc.query.common.java.numbers import to_decimal
from eventproc.query.common.limits import MAX_EVENT_DEPTH
from eventproc.query.common.terms import Function
from eventproc.query.common.values import Kind
from eventproc.streams.planning.graph import check_arguments, check_functions

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
#: As an Aggregate's `result`, these need no copy of the state.
_READ_ONLY = len, sorted, sum, min, max, list, dict


@final
@dataclass(frozen=True)
class Aggregate:
    """Your own aggregate function for EPL. It takes one value from each row, and never a null.

    If one of its functions raises, the result is null, and `status().skipped` counts an `error`.

    ```python
    engine.register_function("all_of", Aggregate(set, lambda seen, value: seen | {value}, sorted))
    ```

    Attributes:
        initial: Returns a new state. A `QueryApp` stores it, so make it of Python's built-in types.
        add: Takes the state and a value, and returns the new state.
        result: Turns the state into the aggregate's value. By default that is the state itself.
        remove: Like `add`, for a value that leaves a sliding window. Without it, the state is rebuilt from
            the whole window whenever a value has left.
    """

    initial: Callable[[], Any]
    add: Callable[[Any, Any], Any]
    result: Callable[[Any], Any] | None = None
    remove: Callable[[Any, Any], Any] | None = None

    def __post_init__(self) -> None:
        check_arguments("an Aggregate's initial", self.initial, "")
        check_arguments("an Aggregate's add", self.add, "state, value")
        if self.result is not None:
            check_arguments("an Aggregate's result", self.result, "state")
        if self.remove is not None:
            check_arguments("an Aggregate's remove", self.remove, "state, value")


Registered = Callable[..., Any] | Aggregate


def checked_functions(functions: object, built_in: Collection[str]) -> dict[str, Registered]:
    """Validate the user's functions, and return them by lower-case name."""
    if not isinstance(functions, Mapping):
        raise ConfigurationError("functions must map each name to a function or an Aggregate")
    for name, function in functions.items():
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ConfigurationError(f"{name!r:.80} cannot name a function: use letters, digits and _")
        if name.lower() in built_in:
            raise ConfigurationError(f"{name.upper()} is built in; give the function another name")
        if not isinstance(function, Aggregate):
            check_functions(f"the name {name!r}", function)
    return {name.lower(): function for name, function in functions.items()}


def as_function(name: str, function: Callable[..., Any]) -> Function:
    def call(*args: Any) -> Any:
        try:
            return _as_value(function(*map(copied, args)))
        except Exception as error:
            raise ValueError(f"{name} failed with {summary(error)}") from error

    try:
        parameters = list(signature(function).parameters.values())
    except (TypeError, ValueError):  # many built-ins do not say
        parameters = [Parameter("args", Parameter.VAR_POSITIONAL)]
    given = [each for each in parameters if each.kind <= Parameter.VAR_POSITIONAL]
    repeats = any(each.kind == each.VAR_POSITIONAL for each in given)
    optional = repeats + sum(each.default is not each.empty for each in given)
    takes: tuple[Kind, ...] = tuple("any" for _ in given)
    return Function(call, takes, "any", optional, repeats, sees_null=True, foldable=False, metered=False)


class UserAccumulator(Accumulator):
    """Once a user's function raises, the state is in doubt: the result is null, and the error counted."""

    def __init__(self, name: str, aggregate: Aggregate, retracts: bool, _: bool, report: Report) -> None:
        self._name, self._aggregate, self._report = name, aggregate, report
        self._values: dict[int, Any] | None = {} if retracts else None
        self._state: Any = None
        self._valid = self._start()

    def add(self, value: Any, number: int) -> None:
        if self._values is not None:
            self._values[number] = value
        self._valid = self._valid and self._apply(self._aggregate.add, value)

    def remove(self, value: Any, number: int) -> None:
        assert self._values is not None
        del self._values[number]
        remove = self._aggregate.remove
        self._valid = self._valid and remove is not None and self._apply(remove, value)

    def result(self) -> Any:
        if not self._valid and self._values is not None:
            add = self._aggregate.add
            self._valid = self._start() and all(self._apply(add, each) for each in self._values.values())
        if not self._valid:
            return None
        result = self._aggregate.result
        try:
            if result is None:
                return _as_value(self._state)
            return _as_value(result(self._state if result in _READ_ONLY else copy_of(self._state)))
        except Exception as error:
            return self._failed(error)

    def dump(self) -> Any:
        try:
            return [self._valid, plain_data.encode(self._state)]
        except ValueError as error:
            raise ConfigurationError(
                f"the state of the aggregate {self._name} cannot be stored: make it of Python's built-in "
                "types"
            ) from error

    def load(self, state: Any) -> None:
        self._valid, self._state = state[0], plain_data.decode(state[1])

    def _start(self) -> bool:
        return self._apply(lambda *_: copy_of(self._aggregate.initial()), None)

    def _apply(self, function: Callable[[Any, Any], Any], value: Any) -> bool:
        try:
            self._state = function(self._state, copied(value))
        except Exception as error:
            self._failed(error)
            return False
        return True

    def _failed(self, error: Exception) -> None:
        self._report(ValueError(f"{self._name} failed with {summary(error)}"))


def _as_value(value: Any, depth: int = MAX_EVENT_DEPTH) -> Any:
    """Return a copy of a function's result that can be stored, and written as JSON."""
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, Decimal):
        return to_decimal(value)
    if isinstance(value, datetime) and value.tzinfo:
        return value.astimezone(UTC)
    if depth and isinstance(value, list | tuple):
        return [_as_value(each, depth - 1) for each in value]
    if depth and isinstance(value, dict) and all(isinstance(name, str) for name in value):
        return {_as_value(name): _as_value(each, depth - 1) for name, each in value.items()}
    if isinstance(value, datetime):
        raise TypeError("it returned a datetime with no time zone: give it one, such as UTC")
    raise TypeError(
        f"it returned a {type(value).__name__}: return JSON's types, a Decimal or an aware datetime"
    )
