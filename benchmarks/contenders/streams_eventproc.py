"""eventproc.streams with its default settings, the file store, and state on disk."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from benchmarks import jobs
from benchmarks.contenders.common import Source
from benchmarks.meter import Figures, Meter, peak_mb, verify
from checkpoint_stores import FilePartitionManager
from eventproc.streams import JoinWindow, KStream, Serdes, StreamsApp, StreamsBuilder, Windows

_POLL = 0.02


def _starting(meter: Meter) -> Callable[[Any, Any], None]:
    """For `peek`: starts the meter at the first record."""
    waiting = True

    def note(_key: Any, _value: Any) -> None:
        nonlocal waiting
        if waiting:
            waiting = False
            meter.start()

    return note


def _results(builder: StreamsBuilder, topic: str, job: jobs.Job, meter: Meter) -> KStream[bytes, Any]:
    if job == "count":
        return builder.stream(topic).peek(_starting(meter)).group_by_key().count(name="counts").to_stream()
    if job == "map":
        orders = builder.stream(topic, value_serde=Serdes.json).peek(_starting(meter))
        return orders.filter(lambda _, order: jobs.is_large(order)).map_values(jobs.invoice)
    start, grace = _starting(meter), jobs.GRACE_MS / 1000

    def dated(name: str, time: Callable[[jobs.Order], int]) -> KStream[bytes, Any]:
        return builder.stream(name, value_serde=Serdes.json, timestamp=lambda _, each: time(each)).peek(start)

    if job == "join":
        orders, payments = dated(topic, jobs.ordered_at), dated(topic + jobs.PAYMENTS, jobs.paid_at)
        in_time = JoinWindow(jobs.JOIN_MS / 1000, before=0, grace=grace)
        return orders.join(payments, jobs.receipt, window=in_time)
    if job == "sliding":
        orders, windows = dated(topic, jobs.ordered_at), Windows.sliding(jobs.SLIDING_MS / 1000, grace=grace)
    else:
        orders, windows = dated(topic, jobs.event_time), Windows.tumbling(jobs.WINDOW_MS / 1000)
    if job in ("window", "sliding"):
        by_window = orders.group_by_key().windowed_by(windows)
        totals = by_window.aggregate(
            int, lambda _, order, total: total + order["amount"], value_serde=Serdes.long
        )
    else:
        regrouped = orders.group_by(lambda _, order: jobs.new_key(order), key_serde=Serdes.bytes)
        if job == "regrouped count":
            return regrouped.count().to_stream()
        totals = regrouped.windowed_by(windows).count()
    return totals.to_stream().map(
        lambda window, total: (window.key, {"start": window.start, "end": window.end, "value": total})
    )


@asynccontextmanager
async def _caught_up(app: StreamsApp, topic: Source, checkpoints: str) -> AsyncIterator[None]:
    """Entered once every task is running, and has committed its input to the end."""
    errors: list[Exception] = []

    def finished() -> bool:
        tasks = [(id_, task) for id_, task in app.status().tasks.items() if task.state == "running"]
        read = [task.positions[topic.topic, id_] for id_, task in tasks]
        if read != [topic.per_partition] * topic.partitions:
            return False
        # A join's payments have an offset for each order. So has a repartition, and more for transactions.
        behind = sum(sum(task.positions.values()) for _, task in tasks) - topic.events
        has_one = any(len(task.positions) > 1 for _, task in tasks)
        return not has_one or (behind >= topic.events and all(task.lag == 0 for _, task in tasks))

    manager = FilePartitionManager(checkpoints)
    async with app.running(manager, lambda error, _: errors.append(error), stop_timeout=120):
        while not finished():
            verify("errors", errors, [])
            await asyncio.sleep(_POLL)
        yield
        verify("records left out", dict(app.status().skipped), {})
    verify("errors", errors, [])


async def run(
    source: dict[str, Any], job: jobs.Job, application: str, output: str, exactly_once: bool
) -> Figures:
    """Timing runs from the first record until the commit that covers the last."""
    topic, meter, builder = Source(**source), Meter(), StreamsBuilder()
    _results(builder, topic.topic, job, meter).to(output, key_serde=Serdes.bytes, value_serde=Serdes.json)
    app = StreamsApp(
        builder.build(), topic.address, application, exactly_once=exactly_once, state_dir="state"
    )
    async with _caught_up(app, topic, "checkpoints"):
        meter.stop()
    return meter.rates(topic.events * (2 if job == "join" else 1))


async def count_keys(source: dict[str, Any], application: str, checkpoints: str) -> Figures:
    """If the application has run before, no record arrives, so this times its start and its restore."""
    topic, meter, builder = Source(**source), Meter(), StreamsBuilder()
    _results(builder, topic.topic, "count", meter)
    app = StreamsApp(builder.build(), topic.address, application, exactly_once=False, state_dir="state")
    meter.start()
    async with _caught_up(app, topic, checkpoints):
        meter.stop()
        counts = await asyncio.to_thread(Counter, (count for _, count in app.store("counts").items()))
    verify("keys in the store, by their counts", dict(counts), {1: topic.events})
    return meter.rates(topic.events) | {"peak_mb": peak_mb()}  # with the scan and the stop
