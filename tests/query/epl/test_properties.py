"""Random queries give what a naive evaluator gives, also across restarts and when shared out over shards.

Examples come from numbered seeds, so every run is the same. For a long run, multiply their number:

    QUERY_EXAMPLES_TIMES=30 pytest tests/query/epl/test_properties.py --timeout 0
"""

import itertools
import os
import random
from collections import Counter

import pytest

from eventproc.query import QueryEngine
from eventproc.query.common.encoding import pack, unpack
from eventproc.query.common.errors import QueryLimitError
from eventproc.query.common.expressions import Code, in_tuple
from eventproc.query.epl.runtime.routing import _key_hash
from eventproc.query.epl.sharding import sharding_of
from eventproc.testing import ManualClock
from tests.query.epl.naive.evaluator import evaluate
from tests.query.epl.naive.events import UnsettledError, Wait
from tests.query.epl.naive.random_queries import example
from tests.query.epl.naive.random_steps import TYPES
from tests.query.epl.naive.shrinking import check
from tests.support.machines import MAX_STATE, Running, plan_of

TIMES = int(os.environ.get("QUERY_EXAMPLES_TIMES", "1"))
FAMILIES = "expressions windows aggregates looking_back statistics joins subqueries patterns".split()  # noqa: SIM905
SHARDS = 3


def examples(family, count, keyed=False):
    return (example(family, seed, keyed) for seed in range(count * TIMES))


def shown(rows, exact=True):
    """As text, which tells 1 from 1.0 and from true, and lets NaN equal itself."""

    def cell(value):
        return (value if exact else float(f"{value:.11g}")) + 0.0 if isinstance(value, float) else value

    return [(at, repr(list(map(cell, values)))) for at, values in rows]


def fetched(output):
    return [(at, row.values()) for at, row in output]


def matches_the_evaluator(query, steps):
    try:
        expected = evaluate(query, steps)
    except UnsettledError:
        return False
    engine = QueryEngine(clock=(clock := ManualClock()))
    clock.advance_to(query.start)
    for target in "ABC":
        engine.open_target(target, TYPES if query.declared else None)
    engine.register("q", query.text)
    exact = all(expr.exact for expr in query.expressions) and not query.sources[0].statistic
    arranged = list if query.order else sorted
    for step, outputs in zip(steps, expected, strict=True):
        if isinstance(step, Wait):
            clock.advance_to(clock.now_ms() + step.ms)
        else:
            engine.send(*step)
        wanted = [arranged(shown([(at, row) for row in rows], exact)) for at, rows in outputs]
        rows = iter(shown(fetched(engine.fetch("q")), exact))
        found = [arranged(itertools.islice(rows, len(output))) for output in wanted] + list(rows)
        if query.sources[0].pattern:  # matches that end together come in no settled order
            found, wanted = sorted(found, key=repr), sorted(wanted, key=repr)
        assert found == wanted
    return any(expected)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_query_gives_what_the_naive_evaluator_gives(family):
    gave_rows = [check(matches_the_evaluator, *each) for each in examples(family, 120)]
    assert sum(gave_rows) > len(gave_rows) / 3


def running(query, state=None):
    return Running(query.text, state, start=query.start, fields=TYPES if query.declared else None)


def survives_restarts(query, steps):
    """Return whether it ran to the end."""
    steady, restarted = running(query), running(query)
    for step in steps:
        # Decided by the step itself, so that it stays the same as others are shrunk away.
        if random.Random(repr(step)).random() < 0.2:
            state, size = pack(restarted.machine.dump()), restarted.machine.size
            restarted = running(query, state)
            assert restarted.machine.size == size
            steady.machine.context.memory.settle()
            assert restarted.machine.context.memory.held == steady.machine.context.memory.held
        try:
            found, wanted = restarted.step(step), steady.step(step)
        except QueryLimitError:
            assert max(steady.machine.size, restarted.machine.size) > MAX_STATE / 2
            return False
        assert shown(found) == shown(wanted)
    return True


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES[1:], "arbitrary_patterns"])
def test_a_restart_changes_no_later_output(family):
    ended = [check(survives_restarts, *each) for each in examples(family, 30)]
    assert sum(ended) > len(ended) * 0.8


def key_reader(plan, target, terms):
    source = next(each for each in plan.sources if each.scan is plan.scans[target])
    writer = Code().over(values=source.events)
    return writer.function(in_tuple(map(writer.value, terms)))


def survives_splitting(query, steps):
    """Return whether it was split, and more than one shard gave rows."""
    plan = plan_of(query.text)
    if not (keys := sharding_of(plan).keys):
        return False
    whole = running(query)
    readers = {target: key_reader(plan, target, terms) for target, terms in keys.items()}
    shards, busy = [running(query) for _ in range(SHARDS)], set()
    for step in steps:
        if isinstance(step, Wait):
            for shard in shards:
                shard.machine.advance(shard.machine.context.now + step.ms)
        else:
            for event in step.events:
                if (values := whole.readers[step.target].read_fields(event)) is not None:
                    number = _key_hash(readers[step.target](values)) if keys[step.target] else event["id"]
                    shards[number % SHARDS].machine.feed(step.target, tuple(unpack(pack(values))))
        rows = [shown(shard.take()) for shard in shards]
        busy |= {number for number, some in enumerate(rows) if some}
        assert Counter(itertools.chain(*rows)) == Counter(shown(whole.step(step)))
    return len(busy) > 1


@pytest.mark.parametrize("family", ["windows", "aggregates", "looking_back", "statistics", "joins"])
def test_shards_together_give_what_one_machine_gives(family):
    spread = [check(survives_splitting, *each) for each in examples(family, 60, keyed=True)]
    assert sum(spread) > len(spread) / 12
    # These are seldom split, and show whether one is split that must not be.
    for each in examples(family, 60):
        check(survives_splitting, *each)
