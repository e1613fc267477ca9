"""Table functions. Each is bound to a call that gives an array, and the query makes a row of each element."""

import itertools
from typing import Any

from eventproc.query.catalog.types import array_of
from eventproc.query.common.budget import ELEMENT, charge, size_of
from eventproc.query.sql.functions.binding import Binder, function, member
from eventproc.query.sql.functions.limits import check_count


def _cube(array: list[Any]) -> list[list[Any]]:
    choices = [(None,) if each is None else (None, each) for each in array]
    check_count(count := 1 << (len(array) - array.count(None)))
    charge(count * (ELEMENT + size_of(array)))
    return [*map(list, itertools.product(*choices))]


TABLE_FUNCTIONS: dict[str, Binder] = {
    "EXPLODE": function(lambda array: array, "ARRAY", lambda kind: array_of(member(kind))),
    "CUBE_EXPLODE": function(_cube, "ARRAY", array_of),
}
