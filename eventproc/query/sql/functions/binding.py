"""How a call is matched to its function, once, as the query is read."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from eventproc.query.sql.types import SqlType


class Argument(NamedTuple):
    type: SqlType
    #: Its value, if it is a constant other than NULL.
    constant: Any = None


class Bound(NamedTuple):
    """`call` gets values of the arguments' own types, and returns one of `gives`, or raises."""

    call: Callable[..., Any]
    gives: SqlType
    #: Otherwise a null argument makes the result null, with no call.
    sees_null: bool = False
    #: Whether the same arguments always give the same result.
    steady: bool = True


#: Raises Misfit, saying what the function takes, if the arguments do not suit it.
Binder = Callable[[Sequence[Argument]], Bound]
