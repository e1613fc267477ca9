"""The suites for queries: EPL in process, and push, pull and idle queries on the server."""

import itertools

from benchmarks.contenders import lookups
from benchmarks.plan import Comparison, Contender, Suite
from benchmarks.testbed import Testbed

#: The job, its keys, and the events in a batch.
_JOBS = {
    "query, filter": ("filter", 100, 0),
    "query, grouped time_batch": ("batch", 100, 10_000),
    "query, grouped time_batch of 10,000 groups": ("batch", 10_000, 100_000),
}
_QUERIES = 200


def query(testbed: Testbed) -> Suite:
    """A filter and a grouped batch beside hand-written loops, and sliding aggregates as their window grows"""
    events, contenders, comparisons = -(-testbed.scaled(500_000) // 100_000) * 100_000, [], []
    passes = testbed.scaled(10)  # one takes a twentieth of a second, which is too short to time
    for title, (job, keys, size) in _JOBS.items():
        given = {"job": job, "events": events, "keys": keys, "size": size, "passes": passes}
        ours, theirs = f"eventproc {title}", f"a loop for the {title}"
        contenders += [
            Contender(ours, "queries:run", given | {"by_hand": False}),
            Contender(theirs, "queries:run", given | {"by_hand": True}),
        ]
        comparisons.append(Comparison(f"{title} / hand-written loop", ours, theirs))
    small, large = (
        Contender(f"eventproc query, window of {size:,}", "queries:sliding", {"events": events, "size": size})
        for size in (1000, 100_000)
    )
    label = "sliding SUM, MIN and MAX, 100,000 events / 1,000"
    comparisons.append(Comparison(label, large.name, small.name))
    return Suite(
        [*contenders, small, large],
        comparisons,
        f"{passes} passes over {events:,} orders, in lists of 1,000",
        rounds=5,
    )


def push(testbed: Testbed) -> Suite:
    """A push query's rows over HTTP beside the same query in process, and 200 open push queries"""
    content = testbed.content(1_000_000)
    given = {"source": testbed.on_kafka(content)}
    inside = Contender("eventproc push query, in process", "push_queries:in_process", given)
    ours = Contender("eventproc push query, to its client", "push_queries:served", given | {"batching": True})
    plain = Contender(
        "eventproc push query, a write for each row", "push_queries:served", given | {"batching": False}
    )
    many_open = Contender(
        f"eventproc, {_QUERIES} push queries",
        "push_queries:many_open",
        {"queries": _QUERIES, "bursts": testbed.scaled(50)},
        around=lambda: testbed.empty_topic(testbed.scaled(50) * 10),
    )
    comparisons = [
        Comparison("push query to its client / in process", ours.name, inside.name, "per_second"),
        Comparison("push query, a write for each row / in process", plain.name, inside.name, "per_second"),
        Comparison("open push queries that got every row", many_open.name, None, "queries", unit=""),
    ]
    return Suite([inside, ours, plain, many_open], comparisons, str(content), rounds=5)


def idle(testbed: Testbed) -> Suite:
    """A server's threads, connections, CPU and store requests with 5 and 100 idle persistent queries"""
    logs = {"Kafka": testbed.address, "the embedded log": "local://log"}
    # The server first looks at all groups after 30 s, and then every 30 s.
    times = {"settle": testbed.scaled(45), "seconds": testbed.scaled(30)}
    contenders, comparisons = [], []
    for (log, address), dialect, count in itertools.product(logs.items(), ("SQL", "EPL"), (5, 100)):
        case = f"{count} idle {dialect} queries on {log}"
        given = {"address": address, "dialect": dialect, "queries": count, **times}
        contenders.append(Contender(name := f"eventproc, {case}", "idle_queries:idle", given))
        comparisons += [
            Comparison(f"threads, {case}", name, None, "threads", unit=""),
            Comparison(f"connections, {case}", name, None, "connections", unit=""),
            Comparison(f"CPU, {case}", name, None, "cores", unit="%", factor=100),
            Comparison(f"store requests, {case}", name, None, "store_requests_per_second", unit="/s"),
        ]
    return Suite(contenders, comparisons, "queries on one topic of 4 partitions, with a file store", rounds=1)


def lookup(testbed: Testbed) -> Suite:
    """A look-up by key in a table of a million rows: the first, later ones, and the first after a restart"""
    rows, contenders, comparisons = testbed.scaled(1_000_000), [], []
    figures = {
        "declared_first": "just after CREATE TABLE",
        "derived_first": "first on a query's table",
        "later": "slowest of 20 later ones",
        "declared_restarted": "declared table after a restart",
        "derived_restarted": "query's table after a restart",
        "declared_new_disk": "declared table with an empty state directory",
        "derived_new_disk": "query's table with an empty state directory",
    }
    for log, address in {"Kafka": testbed.address, "the embedded log": None}.items():
        name = f"eventproc look-up on {log}"
        contenders.append(Contender(name, "lookups:large_table", {"address": address, "rows": rows}))
        comparisons += [
            Comparison(f"look-up on {log}, {label}", name, None, figure, unit="ms", factor=1000)
            for figure, label in figures.items()
        ]
    return Suite(contenders, comparisons, f"{rows:,} keys in 4 partitions", rounds=1)


def isolation(testbed: Testbed) -> Suite:
    """The slowest look-up, and the server's memory, beside many copies of each of the costliest queries"""
    given, contenders, comparisons = {"copies": testbed.scaled(30), "seconds": testbed.scaled(10)}, [], []
    for case in lookups.CASES:
        name = f"eventproc beside {case}"
        contenders.append(Contender(name, "lookups:beside", {"case": case, **given}))
        comparisons += [
            Comparison(f"slowest look-up beside {case}", name, None, "slowest", unit="ms", factor=1000),
            Comparison(f"peak memory with {case}", name, None, "peak_mb", unit="MB"),
        ]
    return Suite(contenders, comparisons, f"{given['copies']} copies of a query at once", rounds=1)
