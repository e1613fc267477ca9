"""Against a recording of Apache Kafka Streams. `make parity` asks the real one, with many more inputs."""

import inspect
import textwrap

import pytest

from eventproc.streams.operators import (
    sessions,
    sliding_windows,
    stream_join,
    tables,
    time_windows,
    window_clock,
)
from tests.long.parity import recording
from tests.long.parity.cases import VARIANTS, make_case, name_of
from tests.long.parity.compare import ALLOWANCES, difference
from tests.long.parity.topologies import run_eventproc

RECORDED = recording.load()


def recorded(name):
    return [(case, theirs) for case, theirs in RECORDED if name in name_of(case)]


def test_the_recording_is_of_the_present_cases():
    cases = [make_case(each, seed, recording.LENGTH) for each in VARIANTS for seed in range(recording.SEEDS)]
    assert [case for case, _ in RECORDED] == cases, "renew it: make parity ARGS=--record"


@pytest.mark.parametrize("name", dict.fromkeys(name_of(case) for case, _ in RECORDED))
def test_results_are_those_of_kafka_streams_with_and_without_restarts(name):
    for case, theirs in RECORDED:
        if name_of(case) == name:
            ours = run_eventproc(case)
            assert any(ours) and difference(case, theirs, ours) is None
            assert case["seed"] > 1 or run_eventproc(case, restarts=True) == ours


@pytest.mark.parametrize("allowance", ALLOWANCES, ids=lambda each: each.__name__)
def test_each_allowance_is_needed(allowance):
    others = [each for each in ALLOWANCES if each is not allowance]
    touched = (
        pair for pair in RECORDED if pair[0]["subject"] not in ("stream", "table", "tumbling", "hopping")
    )
    assert any(difference(case, theirs, run_eventproc(case), others) for case, theirs in touched)


JOIN, SESSIONS = stream_join.StreamJoin, sessions.Sessions
BUGS = [
    ("stream reduce", tables.aggregate, "timestamp < before", "timestamp > before"),
    ("table-table outer", tables.join_side, "max(timestamp, found_at)", "timestamp"),
    ("table-table left", tables.join_side, "is not None or keeps_own", "is not None or value is not None"),
    ("tumbling count", time_windows.tumbling, "end <= advance", "end < advance"),
    ("hopping reduce", window_clock.WindowClock.advance, "= time - self._grace", "= time"),
    ("sliding count", sliding_windows.sliding, "(start + size + 1", "(start + size"),
    ("sliding reduce", sliding_windows._affected_windows, "affected[time + 1] = None, last", "pass"),
    ("session reduce", SESSIONS._near, "end >= time", "end > time"),
    ("session count", SESSIONS.__call__, "(each.start, each.end) != (start, end)", "each.end != end"),
    ("stream-stream join", JOIN._input, "after + 1):", "after):"),
    ("stream-stream left", JOIN._input, "_close_at(timestamp + after + 1", "_close_at(timestamp + after"),
    ("stream-stream outer", JOIN._input, "other_rows.replace(row_key, _EMITTED + row[1:])", "pass"),
    (
        "stream-stream outer",
        JOIN._emit_unmatched,
        "row[:1] == _UNMATCHED",
        "row[:1] == _UNMATCHED and not side",
    ),
]


@pytest.mark.parametrize(("name", "function", "right", "wrong"), BUGS, ids=[bug[0] for bug in BUGS])
def test_a_planted_bug_is_found(monkeypatch, name, function, right, wrong):
    source, made = textwrap.dedent(inspect.getsource(function)), {}
    assert right in source
    exec(source.replace(right, wrong), function.__globals__, made)
    monkeypatch.setattr(function, "__code__", made[function.__name__].__code__)
    assert any(difference(case, theirs, run_eventproc(case)) for case, theirs in recorded(name))
