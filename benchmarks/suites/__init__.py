"""The suites by name, in the order of the report. Their docstrings are the command's help."""

from collections.abc import Callable

from benchmarks.plan import Plan
from benchmarks.stage import Stage
from benchmarks.suites import coordination, growth, querying, serving, speed, streaming

SUITES: dict[str, Callable[[Stage], Plan]] = {
    "read": speed.read,
    "stores": speed.stores,
    "json": speed.json,
    "send": speed.send,
    "concurrency": speed.concurrency,
    "latency": speed.latency,
    "coordination": coordination.coordination,
    "partitions": growth.partitions,
    "idle": growth.idle,
    "memory": growth.memory,
    "tenfold": growth.tenfold,
    "embedded": growth.embedded,
    "streams": streaming.streams,
    "keys": streaming.keys,
    "query": querying.query,
    "push": serving.push,
    "imports": growth.imports,
}
