"""The suites by name, in the order of the report. Their docstrings are the command's help."""

from collections.abc import Callable

from benchmarks.plan import Suite
from benchmarks.suites import (
    coordination,
    event_time,
    processor,
    queries,
    round_trips,
    scalability,
    streaming,
)
from benchmarks.testbed import Testbed

SUITES: dict[str, Callable[[Testbed], Suite]] = {
    "read": processor.read,
    "single": processor.single,
    "zstd": processor.zstd,
    "headers": processor.headers,
    "transactions": processor.transactions,
    "metrics": processor.metrics,
    "stores": processor.stores,
    "json": processor.json,
    "registry": processor.registry,
    "send": processor.send,
    "callers": round_trips.callers,
    "threads": round_trips.threads,
    "lone": round_trips.lone,
    "copy": round_trips.copy,
    "append": round_trips.append,
    "concurrency": processor.concurrency,
    "latency": processor.latency,
    "coordination": coordination.coordination,
    "cost": coordination.cost,
    "crash": coordination.crash,
    "leases": coordination.leases,
    "partitions": scalability.partitions,
    "flush": scalability.flush,
    "idle": scalability.idle,
    "memory": scalability.memory,
    "tenfold": scalability.tenfold,
    "embedded": scalability.embedded,
    "streams": streaming.streams,
    "join": streaming.join,
    "sliding": streaming.sliding,
    "keys": streaming.keys,
    "release": event_time.release,
    "repartition": event_time.repartition,
    "backlog": event_time.backlog,
    "watermarks": event_time.watermarks,
    "query": queries.query,
    "push": queries.push,
    "idle-queries": queries.idle,
    "lookup": queries.lookup,
    "isolation": queries.isolation,
    "imports": scalability.imports,
}
