"""Ends a run that has `stop_at` and a partition manager, once the whole app has finished.

The workers share one record, and all go by its stop positions. Each puts its own there when it starts, and
raises them again if another has lowered them. The app's inputs are then finished level by level: first the
user's topics, then those that the app fills from them, and so on. Once every task has finished a level, the
ends of the next level's topics are known. A task has finished a level when it has read to those ends, done
what time has made due, and committed.
"""

import asyncio
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import zip_longest

from msgspec.structs import replace

from eventproc.coordination.deleting import workers_of
from eventproc.coordination.groups import GroupReader
from eventproc.coordination.records import Record
from eventproc.logs.base import Log
from eventproc.logs.buffers import wait_for_event
from eventproc.logs.writer import TopicPartition
from eventproc.model.errors import ConfigurationError, EventProcError, StoreError
from eventproc.model.timing import clock, doubling_pause
from eventproc.streams.planning.graph import Source
from eventproc.streams.planning.input_levels import input_levels
from eventproc.streams.runtime.records import AppRecords
from eventproc.streams.runtime.settings import GROUP_TOPIC, StreamsSettings
from eventproc.streams.runtime.topics import Topics
from eventproc.streams.runtime.uneven_stops import refuse_uneven
from eventproc.streams.runtime.watermarks import Watermarks

_ATTEMPTS, _FIRST_PAUSE, _MAX_WORKERS = 100, 0.05, 1000


class JobRecord(Record, frozen=True, kw_only=True):
    #: By topic, the offset at which each partition stops.
    stops: dict[str, list[int]]
    #: The ids of the latest workers that have started with `stop_at`.
    workers: list[str]
    #: By task, how many levels it has finished.
    finished: dict[int, int]


@dataclass(frozen=True, eq=False)
class Goal:
    """What a task has to reach to finish a level."""

    level: int
    ends: Mapping[TopicPartition, int]
    #: By the monotonic clock, when every watermark of the levels before it had been read.
    since: float


class Job:
    def __init__(
        self, log: Log, records: AppRecords, topics: Topics, watermarks: Watermarks, settings: StreamsSettings
    ) -> None:
        self.goal: Goal | None = None
        self._log, self._records, self._topics, self._watermarks = log, records, topics, watermarks
        self._settings, self._key = settings, f"{records.keys.root}job"
        self._levels = input_levels(topics.plan, topics.ordering)
        #: The stop positions that all go by, and this worker's own.
        self._stops: dict[str, list[int]] = {}
        self._own: dict[str, list[int]] = {}
        #: The tasks here that have reached `goal`.
        self._reached: set[int] = set()
        self._changed = asyncio.Event()
        self._group, self._checked_at = GroupReader(records.manager, GROUP_TOPIC, records.group), -math.inf

    def stop_of(self, tp: TopicPartition) -> float:
        """A partition that is added meanwhile is left for the next run."""
        if (stops := self._stops.get(tp[0])) is None:
            return 0 if tp[0] in self._levels[0] else math.inf
        return stops[tp[1]] if tp[1] < len(stops) else 0

    def note_reached(self, task: int, goal: Goal) -> None:
        if goal is self.goal:
            self._reached.add(task)
            self._changed.set()

    async def begin(self, worker_id: str) -> None:
        """Store this worker's stop positions. They are resolved after the read, so "latest" never falls."""
        for _ in range(_ATTEMPTS):
            former, version = await self._records.read(JobRecord, self._key)
            stops = self._own = await self._resolve()
            workers = [*(former.workers if former else ()), worker_id][-_MAX_WORKERS:]
            if await self._records.save(
                self._key, JobRecord(stops=stops, workers=workers, finished={}), version
            ):
                self._stops, self._watermarks.stop_of = stops, self.stop_of
                return
        raise StoreError(f"the store keeps refusing to write {self._key!r}")

    async def finish(self, tell_tasks: Callable[[bool], None], report: Callable[[Exception], object]) -> None:
        """Return once all tasks have finished. `tell_tasks` gets whether the stop positions have changed."""
        polls, failing = 0, False
        while True:
            goal = self.goal
            try:
                if await self._poll(tell_tasks):
                    return
                failing = False
            except ConfigurationError:
                raise
            except EventProcError as error:
                if not failing:
                    report(error)
                failing = True
            polls = polls + 1 if self.goal is goal and not self._changed.is_set() else 1
            await wait_for_event(self._changed, doubling_pause(_FIRST_PAUSE, polls, self._settings.interval))

    async def _resolve(self) -> dict[str, list[int]]:
        position, topics, stops = self._settings.stop_at, self._topics, {}
        assert position
        tables = {node.topic for node in topics.plan.nodes if isinstance(node, Source) and node.is_table}
        # Tables last, so that "latest" takes in every row that was written before a stream's last record.
        for topic in sorted(self._levels[0], key=tables.__contains__):
            partitions = range(topics.counts[topic])
            found = await self._log.resolve(topic, partitions, position)
            stops[topic] = [found[number] for number in partitions]
        if position._kind in ("offset", "group"):  # noqa: SLF001
            await refuse_uneven(self._log, topics.plan, topics.ordering, stops)
        return stops

    async def _poll(self, tell_tasks: Callable[[bool], None]) -> bool:
        record, version = await self._records.read(JobRecord, self._key)
        if record is None:
            raise ConfigurationError("the app has been deleted or reset meanwhile; start this worker again")
        furthest = record.stops | {
            topic: list(map(max, zip_longest(own, record.stops.get(topic, ()), fillvalue=0)))
            for topic, own in self._own.items()
        }
        if furthest != record.stops:  # or this worker would end before its own position
            await self._records.save(self._key, replace(record, stops=furthest, finished={}), version)
            self._changed.set()
            return False
        if record.stops != self._stops:
            self._stops, self.goal, self._reached = record.stops, None, set()
            self._watermarks.confirm_since(clock())
            tell_tasks(True)
        if (goal := self.goal) and (
            new := {n for n in self._reached if record.finished.get(n, 0) == goal.level}
        ):
            record = replace(record, finished=record.finished | dict.fromkeys(new, goal.level + 1))
            if not await self._records.save(self._key, record, version):
                self._changed.set()
                return False
        tasks = max(self._topics.counts[topic] for level in self._levels for topic in level)
        level = min(record.finished.get(task, 0) for task in range(tasks))
        if level >= len(self._levels):
            return True
        if goal is None or goal.level != level:
            self.goal, self._reached = await self._goal_for(level), set()
            tell_tasks(False)
        await self._check_workers()
        return False

    async def _goal_for(self, level: int) -> Goal:
        ends: dict[TopicPartition, int] = {}
        for topic in self._levels[level]:
            partitions = range(self._topics.counts[topic])
            if level:
                ends |= {
                    (topic, n): at for n, at in (await self._log.high_watermarks(topic, partitions)).items()
                }
            else:
                ends |= {(topic, n): int(self.stop_of((topic, n))) for n in partitions}
        if self._topics.ordering.topic:
            await self._watermarks.catch_up()
        return Goal(level, ends, clock())

    async def _check_workers(self) -> None:
        """A worker without `stop_at` would never report, and this one's stopped tasks would hold it back."""
        if clock() < self._checked_at + self._settings.interval:
            return
        self._checked_at = clock()
        view = await self._records.call(lambda _: self._group.read(), self._records.keys.plan)
        record, _ = await self._records.read(JobRecord, self._key)  # afterwards, as it is written first
        for name, member in workers_of(view).items():
            known = record is None or name.rpartition("-")[0] in record.workers
            if member.state == "alive" and member.record and not (member.leaving or known):
                raise ConfigurationError(
                    f"app {view.group!r} also runs without stop_at, on {member.record.address}: stop that "
                    "worker first, or give all of them stop_at"
                )
