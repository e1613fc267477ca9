"""The rules of CREATE OR REPLACE: which changes leave a topic's records, and a query's state, valid."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from eventproc.model.serde import Serde, built_in
from eventproc.query.catalog.relations import Relation
from eventproc.query.catalog.types import TypeMismatchError
from eventproc.query.common.encoding import pack, unpack
from eventproc.query.common.terms import Term
from eventproc.query.sql.functions.aggregates import AGGREGATES
from eventproc.query.sql.plan import SelectPlan
from eventproc.query.sql.syntax import Select
from eventproc.query.sql.windowed import key_window

#: What tells how the records so far are read, by the properties that set it.
_FIXED: dict[str, Callable[[Relation], object]] = {
    "KAFKA_TOPIC": lambda it: it.topic,
    "the key's columns": lambda it: it.keys,
    "the key's format": lambda it: (it.key_format, it.key_options),
    "the value's format": lambda it: (it.value_format, replace(it.value_options, schema_id=None)),
    "TIMESTAMP and TIMESTAMP_FORMAT": lambda it: (it.timestamp, it.timestamp_format),
    "the window": lambda it: key_window(it.window),
}
_PLACE = {"ROWPARTITION", "ROWOFFSET"}


def successor(old: Relation, new: Relation) -> Relation:
    """Return `old` with the columns of `new`. Raises TypeMismatchError if more than those differs."""
    for what, value_of in _FIXED.items():
        if value_of(old) != value_of(new):
            raise TypeMismatchError(f"{what} must stay the same")
    for index, column in enumerate(old.columns):
        if new.columns[index : index + 1] != (column,):
            raise TypeMismatchError(
                f"the column {column.name} {column.type} would be dropped, moved or changed, and columns can "
                "only be added at the end"
            )
    if new.columns != old.columns and not _names_its_fields(old):
        raise TypeMismatchError("its values have no field names, so those so far would lack the new columns")
    return replace(old, columns=new.columns, window=new.window, value_options=new.value_options)


def _names_its_fields(relation: Relation) -> bool:
    return relation.value_format not in ("DELIMITED", "KAFKA") and relation.value_options.wrapped is not False


def check_state(old: Select, old_plan: SelectPlan, new: Select, new_plan: SelectPlan) -> None:
    """Raise TypeMismatchError unless the new query can go on from the old one's positions and state."""
    before, after = _state_of(old, old_plan), _state_of(new, new_plan)
    for what in before:
        if before[what] != after[what]:
            raise TypeMismatchError(f"its positions and state depend on {what}, which must stay the same")
    for was, now in zip(old_plan.inputs, new_plan.inputs, strict=True) if new_plan.joins else ():
        if was.relation.columns != now.relation.columns:
            raise TypeMismatchError(f"its join has stored rows of {now.relation}, which has new columns")
        if was.used.isdisjoint(_PLACE) and not now.used.isdisjoint(_PLACE):
            raise TypeMismatchError("its join has stored rows without ROWPARTITION and ROWOFFSET")


def _state_of(select: Select, plan: SelectPlan) -> dict[str, Any]:
    """The clauses as they are written, apart from aliases: the terms of two plans are never equal."""

    def spelled(term: Term) -> Any:
        if term.op != "name":
            return term.op, repr(term.value), [spelled(each) for each in term.args]
        alias, name = term.value[:2]
        having = [n for n, each in enumerate(plan.inputs) if name in each.indexes]
        aliased = [n for n in having if plan.inputs[n].alias == alias]
        return name, aliased or [n for n in having if alias in (None, plan.inputs[n].relation.name)]

    aggregates: list[Any] = []
    for result in [*(term for term, _ in select.columns), *filter(None, [select.having])]:
        for term in result.walk():
            if term.op == "call" and term.value in AGGREGATES and (call := spelled(term)) not in aggregates:
                aggregates.append(call)
    window = select.window and replace(select.window, retention=None)
    return {
        "the streams and tables in FROM": [each.name.text for each in select.sources],
        "the joins": [(each.join, each.within, each.on and spelled(each.on)) for each in select.sources],
        "GROUP BY": [spelled(each) for each in select.group_by],
        "PARTITION BY": [spelled(each) for each in select.partition_by],
        "WINDOW and EMIT FINAL": (window, plan.grouping and plan.grouping.final),
        "the aggregates and their order": aggregates,
    }


def padded_rows(relation: Relation) -> Serde[Any]:
    """Reads a row that was repartitioned before the last columns were added, with nulls in those."""
    width, after = len(relation.row), len(relation.row) - len(relation.columns)

    def read(data: bytes) -> Any:
        row = unpack(data)
        return row if len(row) == width else [*row[:-after], *[None] * (width - len(row)), *row[-after:]]

    return built_in("rows 1", pack, read)
