"""What merging by event time costs, beside the last release."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks import jobs, topics, workload
from benchmarks.plan import Comparison, Contender, Suite
from benchmarks.suites.streaming import GUARANTEES, verified_run
from benchmarks.testbed import Testbed
from benchmarks.topics import Content

_JOBS: dict[jobs.Job, str] = {
    "count": "count",
    "window": "windowed sum",
    "regrouped count": "count by a new key",
    "regrouped window": "windowed count by a new key",
}
_EVENTS = 300_000
_COMMIT_INTERVAL_MS = 100


def release(testbed: Testbed) -> Suite:
    """Counts and windows, with and without a repartition, beside the last release"""
    content, contenders, comparisons = testbed.content(_EVENTS), [], []
    for job, title in _JOBS.items():
        for guarantee, exactly_once in GUARANTEES.items():
            ours = _job(testbed, f"eventproc {title}, {guarantee}", content, job, exactly_once)
            contenders += [ours, theirs := ours.in_release()]
            comparisons.append(Comparison(f"{title} / the release, {guarantee}", ours.name, theirs.name))
    return Suite(contenders, comparisons, f"{content}, with {workload.KEYS:,} keys")


def backlog(testbed: Testbed) -> Suite:
    """Peak memory of a window behind a repartition, with ten times the backlog"""
    small, large = testbed.content(600_000), testbed.content(6_000_000)
    few = _job(testbed, "eventproc, a tenth", small, "regrouped window", exactly_once=True)
    many = _job(testbed, "eventproc, all", large, "regrouped window", exactly_once=True)
    comparison = Comparison(
        "peak memory of a topology, ten times the backlog", many.name, few.name, "peak_mb"
    )
    return Suite([few, replace(many, timeout=900)], [comparison], f"{large}, and a tenth of that", rounds=1)


def repartition(testbed: Testbed) -> Suite:
    """How long a live record takes through a repartition, beside the last release"""
    contenders, comparisons = [], []
    loads = {"one partition in use": (1, 2, 40), "all partitions in use": (workload.PARTITIONS, 200, 3_000)}
    for load, (partitions, rate, events) in loads.items():
        given = {"events": testbed.scaled(events), "rate": rate, "busy_partitions": partitions}
        around = partial(_application, testbed, workload.PARTITIONS)
        ours = Contender(f"eventproc, {load}", "event_time:latency", given, around=around)
        contenders += [ours, theirs := ours.in_release()]
        for name, figure in ("median", "p50_ms"), ("p99", "p99_ms"):
            label, how = (
                f"{name} delay above the release's, {load}",
                (figure, "difference", " commit intervals"),
            )
            comparisons.append(Comparison(label, ours.name, theirs.name, *how, 1 / _COMMIT_INTERVAL_MS))
    return Suite(contenders, comparisons, "2 records a second in one of 8 partitions, and 200 in all of them")


def watermarks(testbed: Testbed) -> Suite:
    """Watermark traffic with 10 and with 100 partitions, and what a quiet app writes"""
    contenders, comparisons, seconds = [], [], testbed.scaled(10)
    for kind in "a topology", "an EPL query":
        few, many = (
            Contender(
                f"eventproc, {kind}, {count} partitions",
                "event_time:traffic",
                {"partitions": count, "seconds": seconds, "epl": "EPL" in kind},
                around=partial(_application, testbed, count),
            )
            for count in (10, 100)
        )
        contenders += [few, many]
        comparisons += [
            Comparison(
                f"watermark bytes of {kind}, 100 partitions / 10", many.name, few.name, "watermark_bytes"
            ),
            Comparison(
                f"records a second from {kind} that is quiet", many.name, None, "quiet_records", unit=""
            ),
        ]
    work = f"Each partition gets one record a second for {seconds} s, and then none"
    return Suite(contenders, comparisons, work, rounds=1)


def _job(testbed: Testbed, name: str, content: Content, job: jobs.Job, exactly_once: bool) -> Contender:
    expected = topics.digest(jobs.expected(job, (event for _, batch in content.batches() for event in batch)))
    given = {"source": testbed.on_kafka(content), "job": job, "exactly_once": exactly_once}
    around = partial(verified_run, testbed, expected, stateful=True)
    return Contender(name, "streams_eventproc:run", given, around=around)


@contextmanager
def _application(testbed: Testbed, partitions: int) -> Iterator[dict[str, Any]]:
    with testbed.application() as name:
        testbed.new_topic(f"{name}-input", partitions)
        testbed.new_topic(f"{name}-output", 1)
        yield {"address": testbed.address, "application": name}
