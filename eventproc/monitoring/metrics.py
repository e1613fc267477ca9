"""A processor's or an app's state as Prometheus metrics."""

import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, get_args

from eventproc.core.processor.event_processor import EventProcessor
from eventproc.core.processor.run import ProcessorRun
from eventproc.core.processor.status import ProcessorStatus, State
from eventproc.core.worker.histogram import Histogram
from eventproc.core.worker.service import run_of, settings_of
from eventproc.model.errors import ConfigurationError
from eventproc.streams.app import StreamsApp
from eventproc.streams.runtime.run import StreamsRun
from eventproc.streams.runtime.settings import GROUP_TOPIC
from eventproc.streams.runtime.status import StreamsStatus, TaskPhase

if TYPE_CHECKING:
    from prometheus_client import Metric

Samples = Iterator[tuple[str, dict[str, str], float | None]]
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_METRICS = {
    "alive": ("gauge", "1 unless a restart would help"),
    "healthy": ("gauge", "1 if the processor runs and nothing is held up"),
    "owned_partitions": ("gauge", "How many partitions this worker owns"),
    "errors": ("counter", "Errors reported, by class"),
    "throttled_seconds": ("counter", "Time for which brokers held the worker back, for being over a quota"),
    "partition_state": ("gauge", "1 for the state that the partition is in"),
    "position": ("gauge", "The next offset to handle"),
    "checkpoint": ("gauge", "The stored offset"),
    "lag": ("gauge", "Offsets from the position to the end of the log"),
    "lag_seconds": ("gauge", "The age of the next event to handle, or 0 if there is none"),
    "standstill_seconds": ("gauge", "How long the partition has had work to do and not moved"),
    "load": ("gauge", "The share of the worker's time that the partition has lately used"),
    "claims": ("counter", "How often this worker has started the partition"),
    "events_handled": ("counter", "Events whose handler returned"),
    "events_dead_lettered": ("counter", "Events written to the dead-letter topic"),
    "events_deferred": ("counter", "Events written to a retry topic"),
    "events_waiting": ("gauge", "Offsets of a retry partition that are still to be handled"),
    "events_skipped": ("counter", "Events skipped by the failure policy"),
    "handler_failures": ("counter", "Calls of the handler that failed"),
    "handler_seconds": ("counter", "Time spent in calls of the handler"),
    "handler_duration_seconds": ("histogram", "How long each call of the handler took"),
    "end_to_end_delay_seconds": ("histogram", "Time from each event's timestamp until it was handled"),
    "offsets_to_restore": ("gauge", "Offsets of changelogs and global tables that the task needed to start"),
    "offsets_restored": ("gauge", "How many of the offsets to restore have been read"),
    "records_skipped": ("counter", "Records that a topology left out, by step and reason"),
    "partition_records_skipped": ("gauge", "Records that the task has left out since the app began"),
    "waiting_for": ("gauge", "1 for each slower task that holds this task's event time back"),
}

Monitored = EventProcessor | StreamsApp


class PrometheusCollector:
    """Metrics of processors and apps, for your registry: `REGISTRY.register(PrometheusCollector(app))`."""

    def __init__(self, *processors: Monitored) -> None:
        _require_client()
        check_processors(processors)
        self._processors = processors
        for processor in processors:
            settings_of(processor).metrics_on.set()

    def describe(self) -> "list[Metric]":
        """Called by the registry. It refuses duplicate names, so only our first collector declares them."""
        taken = any(names for each, names in _registered_by_caller().items() if each is not self)
        return [] if taken else list(_families("eventproc", _METRICS).values())

    def collect(self) -> "list[Metric]":
        """Called for each scrape. A name may appear once, so one of our collectors answers for them all."""
        peers = _registered_by_caller()
        if self not in peers:
            peers = {self: []}
        if self is not max(peers, key=lambda each: bool(peers[each])):
            return []
        # Of two workers with the same labels, the later one wins: it has replaced the other.
        every = [each for peer in peers for each in peer._processors]  # noqa: SLF001
        latest = {tuple(labels_of(each).values()): each for each in every}
        metrics = _families("eventproc", _METRICS)
        # Two workers of one group can have a topic in common, and a series may appear only once.
        series: defaultdict[tuple[str, frozenset[tuple[str, str]]], list[float]] = defaultdict(list)
        for processor in latest.values():
            own = labels_of(processor)
            for name, labels, value in _samples(processor):
                if value is not None:
                    series[name, frozenset((own | labels).items())].append(float(value))
        for (name, pairs), values in series.items():
            _add_sample(metrics[name], dict(pairs), values)
        histograms: defaultdict[tuple[str, frozenset[tuple[str, str]]], list[Histogram]] = defaultdict(list)
        for processor in latest.values():
            for name, labels, histogram in _histograms(processor):
                histograms[name, frozenset((labels_of(processor) | labels).items())].append(histogram)
        for (name, pairs), parts in histograms.items():
            _add_histogram(metrics[name], dict(pairs), parts)
        return list(metrics.values())


def exposition(
    prefix: str,
    declared: Mapping[str, tuple[str, str]],
    samples: Samples,
    histograms: Iterable[tuple[str, dict[str, str], Histogram]],
) -> bytes:
    """The text of one scrape. `declared` has each metric's kind and help."""
    _require_client()
    from prometheus_client import generate_latest

    metrics = _families(prefix, declared)
    for name, labels, value in samples:
        if value is not None:
            _add_sample(metrics[name], labels, [float(value)])
    for name, labels, histogram in histograms:
        _add_histogram(metrics[name], labels, [histogram])
    registry: Any = SimpleNamespace(collect=metrics.values)
    return generate_latest(registry)


def _require_client() -> None:
    try:
        import prometheus_client  # noqa: F401
    except ImportError:
        raise ConfigurationError("metrics need the metrics extra, as in pip install '.[metrics]'") from None


def _families(prefix: str, declared: Mapping[str, tuple[str, str]]) -> "dict[str, Metric]":
    from prometheus_client import Metric

    return {name: Metric(f"{prefix}_{name}", text, kind) for name, (kind, text) in declared.items()}


def _add_sample(metric: "Metric", labels: dict[str, str], values: list[float]) -> None:
    if metric.type == "counter":
        metric.add_sample(f"{metric.name}_total", labels, sum(values))
    else:
        metric.add_sample(metric.name, labels, values[-1])


def _registered_by_caller() -> dict[PrometheusCollector, list[str]]:
    """Our collectors in the registry that called `describe` or `collect`, each with the names that it holds.

    prometheus_client's public API neither tells a collector its registry nor merges metrics of one name.
    For another caller, or if these attributes change, there are none, and each collector stands alone.
    """
    caller = sys._getframe(2).f_locals.get("self")  # noqa: SLF001
    registry = getattr(caller, "_registry", caller)  # a scrape of some names only goes through a view
    registered = dict(getattr(registry, "_collector_to_names", {}))
    return {each: names for each, names in registered.items() if isinstance(each, PrometheusCollector)}


def _samples(processor: Monitored) -> Samples:
    status = processor.status()
    yield "alive", {}, status.alive
    yield "healthy", {}, status.healthy
    yield "throttled_seconds", {}, status.throttled_seconds
    yield from _app_samples(status) if isinstance(status, StreamsStatus) else _partition_samples(status)
    # Copies, since this is not the loop's thread.
    if run := run_of(processor):
        for name, count in dict(run.context.reporter.counts).items():
            yield "errors", {"error": name}, count
    if isinstance(run, StreamsRun):  # not the status's sums, which fall when a task moves
        for (step, reason), count in dict(run.context.skipped).items():
            yield "records_skipped", {"step": step, "reason": reason}, count
    if isinstance(run, ProcessorRun):
        contexts = run.topic_contexts.copy().items()
        every = {
            (topic, n): each for topic, context in contexts for n, each in context.counters.copy().items()
        }
        for (topic, number), counters in every.items():
            context = run.context.partition_context(number, 0, topic)
            where = {"topic": context.topic, "partition": context.partition_id}
            yield "claims", where, counters.claims
            yield "events_handled", where, counters.handled
            yield "events_dead_lettered", where, counters.dead_lettered
            yield "events_deferred", where, counters.deferred
            yield "events_skipped", where, counters.skipped
            yield "handler_failures", where, counters.failures
            yield "handler_seconds", where, counters.handler_seconds


def _histograms(processor: Monitored) -> Iterator[tuple[str, dict[str, str], Histogram]]:
    """By topic and not by partition, since each has some 20 series."""
    run = run_of(processor)
    if isinstance(run, StreamsRun):
        for topic, delays in run.context.delays.copy().items():
            yield "end_to_end_delay_seconds", {"input": topic}, delays
    if isinstance(run, ProcessorRun):
        for topic, context in run.topic_contexts.copy().items():
            where = {"topic": context.retry.source if context.retry else topic}
            yield "handler_duration_seconds", where, context.timings.durations
            yield "end_to_end_delay_seconds", where, context.timings.delays


def _add_histogram(metric: "Metric", labels: dict[str, str], parts: list[Histogram]) -> None:
    totals = [part.totals() for part in parts]
    buckets = {bound: sum(counts[bound] for counts, _ in totals) for bound in totals[0][0]}
    for bound, count in buckets.items():
        le = "+Inf" if bound == math.inf else str(bound)
        metric.add_sample(f"{metric.name}_bucket", labels | {"le": le}, count)
    metric.add_sample(f"{metric.name}_count", labels, buckets[math.inf])
    metric.add_sample(f"{metric.name}_sum", labels, sum(seconds for _, seconds in totals))


def _partition_samples(status: ProcessorStatus) -> Samples:
    yield "owned_partitions", {}, len(status.partitions)
    for key, each in (*status.partitions.items(), *status.retries.items()):
        topic, _, partition = key.rpartition("/")
        where = {"partition": partition} | ({"topic": topic} if topic else {})
        for state in get_args(State):
            yield "partition_state", where | {"state": state}, state == each.state
        yield "position", where, each.position
        yield "checkpoint", where, each.checkpoint
        yield "lag", where, each.lag
        yield "lag_seconds", where, each.lag_seconds
        yield "events_waiting", where, each.waiting
        yield "standstill_seconds", where, each.standstill
        yield "load", where, each.load


def _app_samples(status: StreamsStatus) -> Samples:
    """Tasks use the partitions' metric names, so that one alert covers processors and apps."""
    yield "owned_partitions", {}, len(status.tasks)
    for partition, task in status.tasks.items():
        where = {"partition": partition}
        for state in get_args(TaskPhase):
            yield "partition_state", where | {"state": state}, state == task.state
        for (topic, number), offset in task.positions.items():
            yield "position", {"partition": number, "input": topic}, offset
        yield "lag", where, task.lag
        yield "lag_seconds", where, task.lag_seconds
        yield "load", where, task.load
        yield "offsets_to_restore", where, task.to_restore
        yield "offsets_restored", where, task.restored
        for (step, reason), count in task.skipped.items():
            yield "partition_records_skipped", where | {"step": step, "reason": reason}, count
        for app, number in task.waiting_for:
            yield "waiting_for", where | {"sender_group": app, "sender_partition": number}, 1


def labels_of(processor: Monitored) -> dict[str, str]:
    settings = settings_of(processor)
    topic = GROUP_TOPIC if isinstance(processor, StreamsApp) else settings.connection.topic
    return {"topic": topic, "group": settings.consumer_group}


def check_processors(processors: tuple[Monitored, ...]) -> None:
    if not processors or not all(isinstance(each, Monitored) for each in processors):
        raise ConfigurationError(
            "pass the EventProcessors and StreamsApps to watch, each as an argument of its own"
        )
    if len({tuple(labels_of(each).values()) for each in processors}) < len(processors):
        raise ConfigurationError(
            "two of these have the same topic and group, or the same application id; watch them apart"
        )
