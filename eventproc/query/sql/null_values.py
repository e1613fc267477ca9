"""A stream's records with a null value. They have no row, so only a plain projection passes them on."""

from collections.abc import Callable, Sequence
from typing import Any

from eventproc.query.catalog.relations import Relation
from eventproc.query.common.expressions import Code
from eventproc.query.common.terms import Term, literal
from eventproc.query.sql.names import FromItem
from eventproc.query.sql.plan import SelectPlan
from eventproc.query.sql.steps import Evaluator, RecordReader, Skip


def passes_nulls(plan: SelectPlan, sink: Relation) -> bool:
    """A record with a null value has no time in a TIMESTAMP column either."""
    is_projection = not (plan.gives_table or plan.joins or plan.where)
    return plan.version >= 3 and is_projection and not (plan.inputs[0].relation.timestamp or sink.timestamp)


def key_evaluator(plan: SelectPlan, indexes: Sequence[int]) -> Callable[[Skip], Callable[[Any], list[Any]]]:
    """Make a result row of a record's key: these columns have values, unless they need more than the key."""
    source = plan.inputs[0]
    places = [source.indexes[each.name] for each in source.relation.keys]
    known = [
        (name, value.term if index in indexes and _reads_only(value.term, source, places) else literal(None))
        for index, (name, value) in enumerate(plan.columns)
    ]
    evaluator, reader = Evaluator(Code().over(row=[source.part]), known), RecordReader(source)

    def bound_to(skip: Skip) -> Callable[[Any], list[Any]]:
        evaluate = evaluator.bound_to(skip)

        def from_key(key: bytes | None) -> list[Any]:
            row: list[Any] = [None] * len(source.indexes)
            if key is not None and places:
                for place, value in zip(places, reader.own_key_of(key)[0], strict=True):
                    row[place] = value
            return evaluate(row)

        return from_key

    return bound_to


def _reads_only(term: Term, source: FromItem, places: Sequence[int]) -> bool:
    columns = (each.value for each in term.walk() if each.op == "column")
    return all(each.position in places for each in columns if each.part is source.part)
