"""The suites that show what happens as partitions and backlogs grow."""

from benchmarks.plan import Comparison, Contender, Suite
from benchmarks.suites.processor import BACKLOG, READ
from benchmarks.testbed import Testbed

#: Chosen so that, counting the final checkpoints, a run makes about as many writes per event as a long one.
_EVENTS = 4_000_000
_MANY = 1_000
_BUDGET = 64 << 20
_LOGS = {"Kafka": Testbed.on_kafka, "the embedded log": Testbed.embedded}


def partitions(testbed: Testbed) -> Suite:
    """One worker's rate with 1,000 partitions and with 8, on Kafka and the embedded log"""
    narrow, wide = testbed.content(_EVENTS), testbed.content(_EVENTS, _MANY)
    contenders, comparisons = [], []
    for log, fill in _LOGS.items():
        few, many = (f"eventproc on {log}, {each.partitions:,} partitions" for each in (narrow, wide))
        contenders.append(Contender(few, READ, {"source": fill(testbed, narrow)}))
        contenders.append(Contender(many, READ, {"source": fill(testbed, wide)}))
        given = {"source": fill(testbed, wide), "store": {"kind": "memory"}}
        contenders.append(Contender(diskless := f"{many}, in-memory manager", READ, given))
        comparisons.append(Comparison(f"1,000 partitions / 8, on {log}", many, few))
        comparisons.append(Comparison(f"the same by the clock, on {log}", many, few, "per_second"))
        comparisons.append(Comparison(f"the same with the in-memory manager, on {log}", diskless, few))
    return Suite(contenders, comparisons, f"{wide}, and the same in {narrow.partitions}")


def flush(testbed: Testbed) -> Suite:
    """A handler that flushes its checkpoint after each batch, on Kafka, beside the last release"""
    contenders, comparisons = [], []
    for count in 8, _MANY:
        given = {"source": testbed.on_kafka(testbed.content(_EVENTS, count)), "handler": "flushing"}
        ours, theirs = f"eventproc, {count:,} partitions", f"the release, {count:,} partitions"
        contenders += [Contender(ours, READ, given), Contender(theirs, READ, given, released=True)]
        label = f"flushing each batch / the release, {count:,} partitions"
        comparisons.append(Comparison(label, ours, theirs))
        comparisons.append(Comparison(f"{label}, by the clock", ours, theirs, "per_second"))
    return Suite(contenders, comparisons, f"{testbed.content(_EVENTS)}, and the same in {_MANY:,}")


def idle(testbed: Testbed) -> Suite:
    """One worker's CPU with 1,000 quiet partitions, on Kafka and the embedded log"""
    content, seconds = testbed.content(10 * _MANY, _MANY), testbed.scaled(10)
    contenders, comparisons = [], []
    for log, fill in _LOGS.items():
        name, given = f"eventproc on {log}", {"source": fill(testbed, content), "seconds": seconds}
        contenders.append(Contender(name, "with_eventproc:idle", given))
        label = f"CPU with 1,000 idle partitions, on {log}"
        comparisons.append(Comparison(label, name, None, "core_percent", unit="%"))
    return Suite(contenders, comparisons, f"{seconds} s at the ends of {_MANY:,} partitions")


def memory(testbed: Testbed) -> Suite:
    """Peak memory with a slow handler, on a 1 GB backlog and on highly compressed batches"""
    contents = {
        "a 1 GB backlog": testbed.content(BACKLOG),
        # Bodies that are nearly all padding, so a single reply could inflate to the whole gigabyte.
        "compressed batches": testbed.content(
            100_000, body_bytes=10_000, batch_bytes=8 << 20, compression="zstd"
        ),
    }
    contenders, comparisons = [], []
    for case, content in contents.items():
        name = f"eventproc, {case}"
        given = {"source": testbed.on_kafka(content), "handler": "slow", "max_buffered_bytes": _BUDGET}
        contenders.append(Contender(name, READ, given))
        comparisons.append(
            Comparison(f"peak memory, slow handler, {case}", name, None, "peak_mb", unit=" MB")
        )
    return Suite(
        contenders,
        comparisons,
        f"A budget of {_BUDGET >> 20} MiB. " + "; and ".join(map(str, contents.values())),
    )


def tenfold(testbed: Testbed) -> Suite:
    """Peak memory with ten times the events"""
    small, large = testbed.content(BACKLOG // 10), testbed.content(BACKLOG)
    few, many = "eventproc, a tenth", "eventproc, all"
    contenders = [
        Contender(few, READ, {"source": testbed.on_kafka(small)}),
        Contender(many, READ, {"source": testbed.on_kafka(large)}),
    ]
    comparison = Comparison("peak memory, ten times the events", many, few, "peak_mb")
    return Suite(contenders, [comparison], f"{large}, and a tenth of that")


def embedded(testbed: Testbed) -> Suite:
    """Reading the embedded log, beside the Kafka path"""
    content = testbed.content(_EVENTS)
    contenders = [
        Contender(f"eventproc on {log}", READ, {"source": fill(testbed, content)})
        for log, fill in _LOGS.items()
    ]
    kafka, local = (contender.name for contender in contenders)
    comparisons = [
        Comparison("embedded log / Kafka", local, kafka),
        Comparison("embedded log / Kafka, by the clock", local, kafka, "per_second"),
    ]
    return Suite(contenders, comparisons, f"{content}. The broker's CPU is not counted")


def imports(_: Testbed) -> Suite:
    """How long importing eventproc takes, and how many cloud SDK modules it loads"""
    comparison = Comparison(
        "cloud SDK modules that the import loads", "eventproc", None, "sdk_modules", unit=""
    )
    return Suite([Contender("eventproc", "imports:load", {})], [comparison], "`import eventproc`")
