"""Refuses to start an app whose results would be deleted on arrival.

A result has its event's time as its timestamp, and a log deletes by timestamp. Kafka checks every five
minutes, and deletes even the segment that is being written if all its records are too old.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterator
from datetime import UTC, datetime, timedelta
from statistics import median_low

from eventproc.core.worker.start_positions import offset_ranges
from eventproc.logs.sampling import SAMPLE_OFFSETS, SAMPLE_TIMEOUT, sample
from eventproc.model.errors import ConfigurationError, EventProcError, RegistryError
from eventproc.model.events import EventData
from eventproc.model.positions import EventPosition
from eventproc.model.timing import wall_ms
from eventproc.streams.planning.graph import Node, Sink, Source
from eventproc.streams.records import LOG_TIME, as_timestamp
from eventproc.streams.runtime.run_context import StreamsRunContext

#: Takes a topic and a partition with no checkpoint, and returns the offset at which the app starts.
FirstOffset = Callable[[str, int], Awaitable[int]]

_UNITS = ("days", 86_400), ("hours", 3600), ("minutes", 60), ("seconds", 1)


async def check_sink_retention(run: StreamsRunContext, first_offset: FirstOffset) -> None:
    """Raises ConfigurationError. If the log cannot tell, the app starts, and a warning says so."""
    ages, sinks = _Ages(run, first_offset), [node for node in run.plan.nodes if isinstance(node, Sink)]
    for topic in dict.fromkeys(sink.topic for sink in sinks):
        try:
            async with asyncio.timeout(SAMPLE_TIMEOUT):
                if (kept := await run.log.max_timestamp_age(topic)) == math.inf:
                    continue
                age, read = max([await ages.of(sink) for sink in sinks if sink.topic == topic])
                if age <= kept or await _has_recent_records(run, topic, kept / 2):
                    continue
        except (EventProcError, TimeoutError) as error:
            cause = str(error) or "no answer"
            run.logger.warning("cannot check that this topic retains old results", topic=topic, cause=cause)
            continue
        raise ConfigurationError(
            f"topic {topic!r} would delete results on arrival: its retention is {_shown(kept)}, counted from "
            f"each record's event time, and the unread records of {read!r} are {_shown(age)} old. Give it a "
            f"longer retention, as with `eventproc topics alter {topic} --retention forever`, or start the "
            "app at later records"
        )


class _Ages:
    """Tells how old each step's results can be. A table that is only looked up does not date them."""

    def __init__(self, run: StreamsRunContext, first_offset: FirstOffset) -> None:
        self._run, self._first_offset = run, first_offset
        self._known: dict[tuple[Node, bool], tuple[float, str]] = {}

    async def of(self, node: Node, unread: bool = True) -> tuple[float, str]:
        """In seconds, and the topic that dates them. Without `unread`, the results so far count too."""
        if (node, unread) not in self._known:
            if isinstance(node, Source):
                age = await _age(self._run, node, self._first_offset if unread else None), node.topic
            else:
                age = max([await self.of(parent, unread) for parent in node.parents], default=(0.0, ""))
            if node.needs_row:
                rows, _ = await self.of(self._run.plan.owners[node.stores[0]], unread=False)
                age = min(age[0], rows), age[1]
            self._known[node, unread] = age
        return self._known[node, unread]


async def _age(run: StreamsRunContext, source: Source, first_offset: FirstOffset | None) -> float:
    """The median age of a partition's unread records, or else of its first, where that is highest."""
    topic, count = source.topic, run.topics.counts[source.topic]
    stored = await run.records.offsets(topic) if run.records else {}
    spans = []
    for number, held in (await offset_ranges(run.log, topic, range(count))).items():
        if held and first_offset:
            start = stored[number] if number in stored else await first_offset(topic, number)
            held = held[max(0, start - held.start) :]
        elif not first_offset and held.start and stored.get(number):
            return math.inf  # the state has rows that the topic no longer shows
        spans.append((number, held[:SAMPLE_OFFSETS]))
    events = await sample(run.log, topic, spans, bodies=source.timestamp is not None)
    times: dict[str, list[int]] = {}
    for partition, time in await run.thread.run(lambda: list(_event_times(source, events))):
        times.setdefault(partition, []).append(time)
    return (wall_ms() - min(map(median_low, times.values()), default=wall_ms())) / 1000


def _event_times(source: Source, events: list[EventData]) -> Iterator[tuple[str, int]]:
    for event in events:
        time = event.timestamp
        try:
            if source.timestamp:
                key = None if event.key is None else source.key_serde.deserialize(event.key)
                value = None if event.body is None else source.value_serde.deserialize(event.body)
                time = (
                    event.timestamp
                    if (found := source.timestamp(key, value)) is LOG_TIME
                    else as_timestamp(found)
                )
            if time > 0 or (time == 0 and not source.timestamp):  # SQL dates what it cannot read at 0
                yield event.partition_id, time
        except RegistryError:
            raise
        except Exception:  # the failure policy sees to that record later
            continue


async def _has_recent_records(run: StreamsRunContext, topic: str, seconds: float) -> bool:
    """A partition is deleted from its start, so a recent record protects all that are written after it."""
    partitions = range(run.topics.counts[topic])
    since = EventPosition.from_time(datetime.now(UTC) - timedelta(seconds=seconds))
    ends = await run.log.resolve(topic, partitions, EventPosition.latest())
    return all(at < ends[n] for n, at in (await run.log.resolve(topic, partitions, since)).items())


def _shown(seconds: float) -> str:
    unit, size = next((each for each in _UNITS if seconds >= 2 * each[1]), _UNITS[-1])
    return f"{seconds / size:,.1f}".removesuffix(".0") + f" {unit}"
