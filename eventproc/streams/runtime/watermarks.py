"""Follows the watermarks that tasks publish, and confirms with the log which of those tasks are idle.

A worker has one for each app that it runs. While no task commits and none waits, it makes no requests.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from eventproc.core.worker.start_positions import offset_ranges
from eventproc.logs.base import Log
from eventproc.logs.buffers import wait_for_event
from eventproc.logs.sampling import sample
from eventproc.logs.writer import TopicPartition
from eventproc.model.errors import ConfigurationError, EventProcError, TopicNotFoundError
from eventproc.model.events import EventData, make_event
from eventproc.model.positions import EventPosition
from eventproc.model.timing import clock
from eventproc.streams.engine.stamps import Frontier
from eventproc.streams.engine.watermarks import FORMAT, Top, Watermark
from eventproc.streams.planning.ordering import Ordering, watermark_topic
from eventproc.streams.runtime.senders import NO_FRONTIER, Ends, Senders, Snapshot

#: In seconds: the least time from one round of requests to the next, and the pause after a failure.
_ROUND_EVERY, _RETRY_AFTER = 0.025, 0.25
_CHUNK = 10_000

_decode = msgspec.msgpack.Decoder(Watermark).decode


class Confirmed(NamedTuple):
    """What holds for each partition of an ordered topic from its offset in `ends` on."""

    frontier: Frontier
    #: By the monotonic clock, a time of which all input has led to records before `ends`.
    complete_at: float
    ends: Mapping[int, int]


def watermark_event(task: int, watermark: Watermark) -> EventData:
    return make_event(msgspec.msgpack.encode(watermark), b"%d" % task, None, None, (), None)


async def forget_topics(log: Log, application_id: str, deleted: Collection[str]) -> None:
    """Take topics out of a stopped app's watermarks, or records would be skipped if their names come back."""
    topic, events = watermark_topic(application_id), []
    found = await sample(log, topic, (await offset_ranges(log, topic, [0])).items())
    for task, last in dict(map(_parsed, found)).items():
        flows = {name: it for name, it in last.times.flows.items() if set(it.inputs).isdisjoint(deleted)}
        kept = replace(
            last,
            positions={name: at for name, at in last.positions.items() if name not in deleted},
            handled={name: at for name, at in last.handled.items() if name not in deleted},
            times=replace(last.times, flows=flows),
        )
        if kept != last:
            events.append(watermark_event(task, kept))
    if events:
        await log.append(topic, {0: events})


def _parsed(event: EventData) -> tuple[int, Watermark]:
    """Return the task and its watermark."""
    with suppress(ValueError):
        if (watermark := _decode(event.body or b"")).format == FORMAT:
            return int(event.key or b""), watermark
    raise ConfigurationError(
        f"the record at offset {event.offset} of topic {event.topic!r} was written by a newer "
        "release, or by another program: upgrade eventproc, or leave that topic to its app"
    )


class Watermarks:
    def __init__(self, log: Log, ordering: Ordering, application_id: str) -> None:
        self.confirmed: dict[str, Confirmed] = {}
        #: Each is set after every round.
        self.listeners: set[asyncio.Event] = set()
        #: With `stop_at`, where each input ends for this app's tasks. One that is there counts as idle.
        self.stop_of: Callable[[TopicPartition], float] = lambda _: math.inf
        #: After a reset, the offsets before which stamps refer to watermarks that no longer exist.
        self.stamps_from: dict[TopicPartition, int] = {}
        self._log, self._ordering, self._app = log, ordering, application_id
        self._published: defaultdict[str, dict[int, Watermark]] = defaultdict(dict)
        self._senders: dict[str, Senders] = {}
        for topic, writers in ordering.writers.items():
            self._add_senders(topic, writers.running)
        self._partitions: dict[str, int] = {}
        #: What failed, by the app whose watermarks it was to read, or None for a round.
        self._errors: dict[str | None, Exception] = {}
        self._due, self._asked_at = asyncio.Event(), -math.inf
        #: The offset up to which this app's own watermarks are read, and an event that is set as it moves.
        self._read_to, self._moved = 0, asyncio.Event()

    @property
    def error(self) -> Exception | None:
        return next(iter(list(self._errors.values())), None)

    async def run(self, report: Callable[[Exception], object]) -> None:
        """Work until cancelled. `report` gets the first error of each outage."""
        apps = {app for writers in self._ordering.writers.values() for app in writers.running}
        apps |= {self._app} if self._ordering.topic else set()
        self._report = report
        tasks = [asyncio.create_task(self._follow(app), name="eventproc") for app in apps]
        tasks.append(asyncio.create_task(self._keep_confirming(), name="eventproc"))
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def last_of(self, task: int) -> Watermark | None:
        """Return the task's last committed watermark. Fence its former owner first."""
        await self.catch_up()
        return self.latest(task)

    async def catch_up(self) -> None:
        """Return once all of this app's watermarks so far have been read."""
        end = (await self._log.high_watermarks(watermark_topic(self._app), [0]))[0]
        while self._read_to < end:
            await self._moved.wait()

    def latest(self, task: int) -> Watermark | None:
        return self._published[self._app].get(task)

    def frontier(self, name: str) -> Frontier:
        """The frontier of a topic that this app writes, or of one of its stages."""
        return self._senders[name].frontier if name in self._senders else NO_FRONTIER

    def slowest(self, name: str) -> tuple[str, int] | None:
        return self._senders[name].slowest if name in self._senders else None

    def confirm_since(self, time: float) -> None:
        """Ask for a round that begins after `time`, by the monotonic clock."""
        if time > self._asked_at:
            self._due.set()

    def note_other_writer(self, topic: str, top: Top) -> None:
        """Tell of records that no watermark covers, so that they are released once all senders are idle."""
        senders = self._senders[topic]
        furthest = max(senders.others, top)._replace(time=max(senders.others.time, top.time))
        if furthest != senders.others:
            senders.others = furthest
            self._due.set()

    def _add_senders(self, name: str, apps: tuple[str, ...]) -> None:
        if name not in self._senders:
            self._senders[name] = Senders(name, apps, self._published)

    async def _follow(self, app: str) -> None:
        while True:
            try:
                await self._read(app)
            except TopicNotFoundError as error:
                if app == self._app:  # another app's may not be created yet
                    self._failed(app, error)
            except EventProcError as error:
                self._failed(app, error)
            await asyncio.sleep(_RETRY_AFTER)

    async def _read(self, app: str) -> None:
        topic, wake = watermark_topic(app), asyncio.Event()
        identity = (await self._log.describe(topic)).identity
        first = (await self._log.resolve(topic, [0], EventPosition.earliest()))[0]
        reader = self._log.read(topic, 0, first, wake)
        try:
            reader.expect(identity, None)
            while True:
                before, events = reader.position, reader.take(_CHUNK)
                for event in {event.key: event for event in events}.values():
                    self._add(app, *_parsed(event))
                if app == self._app:
                    self._read_to = reader.position
                    self._moved.set()
                    self._moved.clear()
                if reader.position > before:
                    await asyncio.sleep(0)
                    continue
                if reader.failure:
                    raise reader.failure
                if reader.transient_error:  # a new reader would put old watermarks in place of the latest
                    self._failed(app, reader.transient_error)
                elif reader.end is not None:
                    self._errors.pop(app, None)
                await wait_for_event(wake, None)
        finally:
            reader.close()

    def _add(self, app: str, task: int, watermark: Watermark) -> None:
        self._published[app][task] = watermark
        if app == self._app:  # of another app, a round finds what leads to this one's inputs
            for flow in watermark.times.flows.values():
                self._add_senders(flow.topic, (app,))
        self._due.set()

    async def _keep_confirming(self) -> None:
        while True:
            await wait_for_event(self._due, None)
            self._asked_at = clock()
            try:
                await self._round(self._asked_at)
                self._errors.pop(None, None)
            except EventProcError as error:
                self._failed(None, error)
                self._due.set()
                await asyncio.sleep(_RETRY_AFTER)
            for listener in self.listeners:
                listener.set()
            await asyncio.sleep(self._asked_at + _ROUND_EVERY - clock())

    async def _round(self, now: float) -> None:
        """Ask for the topics' end offsets, each after the senders of that topic have been checked."""
        snapshot = Snapshot(now, {name: senders.top() for name, senders in self._senders.items()})
        ends: dict[str, Ends] = {}
        updated: set[str] = set()

        async def update(name: str) -> None:
            if name not in updated:
                updated.add(name)
                for app, topic in self._senders[name].inputs():
                    self._find_repartition(app, topic)
                    await ask(topic)
                self._senders[name].update(snapshot, ends)

        async def ask(topic: str) -> None:
            if topic in ends:
                return
            if not (senders := self._senders.get(topic)):
                ends[topic] = Ends(snapshot, await self._source_ends(topic))
                return
            await update(topic)
            frontier, idle = senders.frontier, senders.idle
            # A transaction is committed partition by partition, so committed offsets could be too low.
            offsets = await self._log.high_watermarks(topic, range(await self._partition_count(topic)))
            ends[topic] = Ends(idle, offsets)
            self.confirmed[topic] = Confirmed(frontier, idle.at if idle else -math.inf, offsets)

        for topic in self._ordering.inputs:
            await ask(topic)
        for name in list(self._senders):
            await update(name)

    def _find_repartition(self, app: str, topic: str) -> None:
        flows = self._published[app][0].times.flows.values()
        if topic not in self._senders and any(flow.topic == topic for flow in flows):
            self._add_senders(topic, (app,))
            self._due.set()  # the snapshot of this round lacks it

    async def _source_ends(self, topic: str) -> Mapping[int, int]:
        """A new partition has a sender too, which must be waited for."""
        known, latest = self._partitions.get(topic, 0), EventPosition.latest()
        count, ends = await asyncio.gather(
            self._describe(topic), self._log.resolve(topic, range(known), latest)
        )
        if count != known:
            ends = await self._log.resolve(topic, range(count), latest)
        return {number: int(min(end, self.stop_of((topic, number)))) for number, end in ends.items()}

    async def _partition_count(self, topic: str) -> int:
        is_internal = topic.endswith("-repartition") and topic in self._partitions
        return self._partitions[topic] if is_internal else await self._describe(topic)

    async def _describe(self, topic: str) -> int:
        self._partitions[topic] = count = (await self._log.describe(topic)).partition_count
        return count

    def _failed(self, app: str | None, error: Exception) -> None:
        if app not in self._errors:
            self._report(error)
        self._errors[app] = error
