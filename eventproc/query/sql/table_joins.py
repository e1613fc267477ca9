"""The steps for two tables whose keys do not meet as they are: foreign keys, and other key formats."""

from collections.abc import Callable
from typing import Any

from eventproc.query.common.expressions import Compiler
from eventproc.query.sql.formats import codec_of
from eventproc.query.sql.plan import Join
from eventproc.query.sql.steps import Causes, Evaluator, skipper
from eventproc.query.sql.windowed import bounds_width
from eventproc.streams.dsl.flow import Flow
from eventproc.streams.dsl.foreign_join import join_by_foreign_key
from eventproc.streams.engine.step import Step
from eventproc.streams.operators.stateless import Function
from eventproc.streams.records import Forward


def by_foreign_key(
    left: Flow, right: Flow, joiner: Function, join: Join, compiler: Compiler, causes: Causes, name: str
) -> Flow:
    assert join.foreign_key
    evaluator, write = Evaluator(compiler, [("ON", join.foreign_key)]), join.codec.writer()

    def finder(step: Step) -> Callable[[Any, Any], bytes | None]:
        evaluate = evaluator.bound_to(skipper(step, causes))
        return lambda _, row: write(evaluate(row))

    return join_by_foreign_key(left, right, joiner, finder, name, keeps_left=join.kind == "left")


def in_join_format(table: Flow, join: Join, name: str) -> Flow:
    """Rewrite the table's keys in the join's format. A deletion has no row to take its key from."""
    if (own := codec_of(join.input.relation)) == join.codec:
        return table
    read, write, width = own.reader(), join.codec.writer(), bounds_width(join.input.relation.window)

    def recode(step: Step, forward: Forward) -> Forward:
        def process(key: bytes, row: Any, timestamp: int) -> None:
            end = len(key) - width
            if (recoded := write(read(key[:end]))) is None:
                return step.skip("null key")
            return forward(recoded + key[end:], row, timestamp)

        return process

    return table.then("key_by", recode).repartitioned(name)
