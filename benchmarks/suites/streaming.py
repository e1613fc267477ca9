"""The suites of eventproc.streams."""

import asyncio
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks import java, jobs, runner, topics, workload
from benchmarks.meter import verify
from benchmarks.plan import Comparison, Contender, Suite
from benchmarks.suites import peer_settings
from benchmarks.testbed import Testbed
from benchmarks.topics import Content

_JOBS: dict[jobs.Job, str] = {"map": "filter and map", "count": "count", "window": "windowed sum"}
GUARANTEES = {"at least once": False, "exactly once": True}
_EVENTS = 300_000
#: Passes over the input in the same JVM before the one that counts. After two, the JIT was still at work.
_WARM_UPS = 4


def streams(testbed: Testbed) -> Suite:
    """A JSON filter and map, a count and a windowed sum, beside Quix Streams and Kafka Streams"""
    content = testbed.content(_EVENTS)
    source, contenders, comparisons = testbed.on_kafka(content), [], []
    for job, title in _JOBS.items():
        events = (event for _, batch in content.batches() for event in batch)
        given = {"source": source, "job": job}
        expected = topics.digest(jobs.expected(job, events))
        around = partial(verified_run, testbed, expected, stateful=job != "map")
        tuning = {"settings": peer_settings.QUIX_STATELESS if job == "map" else peer_settings.QUIX_STATEFUL}
        for guarantee, exactly_once in GUARANTEES.items():
            ours, quix = f"eventproc {title}, {guarantee}", f"Quix Streams {title}, {guarantee}"
            both = given | {"exactly_once": exactly_once}
            contenders += [
                Contender(ours, "streams_eventproc:run", both, around=around),
                Contender(quix, "streams_quix:run", both | tuning, virtualenv="quix", around=around),
            ]
            comparisons.append(Comparison(f"{title} / Quix Streams, {guarantee}", ours, quix))
        plain, exact = (f"eventproc {title}, {guarantee}" for guarantee in GUARANTEES)
        kafka_streams = f"Kafka Streams {title}, at least once"
        given |= {"settings": peer_settings.KAFKA_STREAMS}
        contenders.append(
            Contender(kafka_streams, java.CONTENDER, given, around=partial(_java_run, testbed, around))
        )
        comparisons += [
            Comparison(f"{title}, exactly once / at least once", exact, plain),
            Comparison(f"{title} / Kafka Streams, at least once", plain, kafka_streams),
        ]
    windows = f"A window spans {jobs.WINDOW_MS:,} events, and the aggregates emit every update"
    return Suite(contenders, comparisons, f"{content}, with {workload.KEYS:,} keys. {windows}")


def join(testbed: Testbed) -> Suite:
    """A join of orders with their payments, beside the last release and Kafka Streams"""
    content = testbed.content(120_000, keys=testbed.scaled(300_000))
    testbed.on_kafka(replace(content, suffix=jobs.PAYMENTS))
    work = (
        f"{content}, with keys at random from {content.keys:,}, and as many payments. Orders are 10 ms "
        f"apart, and join their key's payments of the next {jobs.JOIN_MS // 1000} s. Rates count both inputs"
    )
    return _operator(testbed, "join", "stream join", content, work)


def sliding(testbed: Testbed) -> Suite:
    """A sum over a sliding window, beside the last release and Kafka Streams"""
    content = testbed.content(120_000)
    work = (
        f"{content}, with {content.keys:,} keys. Orders are 10 ms apart, and a window spans "
        f"{jobs.SLIDING_MS // 1000} s, so an order updates about four windows. Every update is emitted"
    )
    return _operator(testbed, "sliding", "sliding window", content, work)


def _operator(testbed: Testbed, job: jobs.Job, title: str, content: Content, work: str) -> Suite:
    expected = topics.digest(jobs.expected(job, (event for _, batch in content.batches() for event in batch)))
    given = {"source": testbed.on_kafka(content), "job": job}
    around = partial(verified_run, testbed, expected, stateful=True)
    plain, exact = (
        Contender(f"eventproc, {name}", "streams_eventproc:run", given | {"exactly_once": on}, around=around)
        for name, on in GUARANTEES.items()
    )
    release = plain.in_release()
    kafka_streams = Contender(
        "Kafka Streams, at least once",
        java.CONTENDER,
        given | {"settings": peer_settings.KAFKA_STREAMS},
        around=partial(_java_run, testbed, around),
    )
    comparisons = [
        Comparison(f"{title} / the release, at least once", plain.name, release.name),
        Comparison(f"{title} / Kafka Streams, at least once", plain.name, kafka_streams.name),
        Comparison(f"{title}, exactly once / at least once", exact.name, plain.name),
    ]
    work += f". The grace is {jobs.GRACE_MS // 1000} s, and there are {expected[0]:,} results"
    return Suite([plain, release, exact, kafka_streams], comparisons, work)


def keys(testbed: Testbed) -> Suite:
    """Peak memory of a count over 10 million keys on disk, and of restoring it"""
    content = testbed.content(10_000_000, unique_keys=True)
    given = {"source": testbed.on_kafka(content)}
    latest, counted = testbed.enter_context(ExitStack()), {}

    @contextmanager
    def new_application() -> Iterator[dict[str, Any]]:
        """Its changelog stays until the next one is made, for the restore."""
        latest.close()
        name = latest.enter_context(testbed.application())
        checkpoints = latest.enter_context(tempfile.TemporaryDirectory(prefix="eventproc-bench-"))
        counted.update(application=name, checkpoints=checkpoints)
        yield counted

    @contextmanager
    def same_application() -> Iterator[dict[str, Any]]:
        if not counted:  # the count was skipped
            runner.run_once(count)
        yield counted

    contender = partial(Contender, function="streams_eventproc:count_keys", arguments=given, timeout=1800)
    count = contender("eventproc counting", around=new_application)
    restore = contender("eventproc restoring", around=same_application)
    memory = partial(Comparison, against=None, figure="peak_mb", unit=" MB")
    comparisons = [
        memory("peak memory, 10 million keys on disk", count.name),
        memory("peak memory, restoring them", restore.name),
    ]
    return Suite([count, restore], comparisons, f"{content}. No key comes twice", rounds=1)


@contextmanager
def verified_run(testbed: Testbed, expected: tuple[int, int], stateful: bool) -> Iterator[dict[str, Any]]:
    with testbed.application() as name:
        output = testbed.new_topic(f"{name}-output")
        yield {"application": name, "output": output}
        testbed.verify_topic(output, expected)
        logged = any(
            asyncio.run(topics.count(testbed.address, topic, workload.PARTITIONS))
            for topic in asyncio.run(topics.containing(testbed.address, name))
            if "changelog" in topic
        )
        verify("whether state went to a changelog", logged, stateful)


@contextmanager
def _java_run(
    testbed: Testbed, around: Callable[[], AbstractContextManager[dict[str, Any]]]
) -> Iterator[dict[str, Any]]:
    """The passes that warm the JVM have an application and an output of their own."""
    with around() as given, testbed.application() as name:
        warm_up = {"application": name, "output": testbed.new_topic(f"{name}-output"), "passes": _WARM_UPS}
        yield given | {"class_path": java.class_path(), "warm_up": warm_up}
