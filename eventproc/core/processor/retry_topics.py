"""Creates a run's retry topics, finds those of former delays, and deletes the events that are done."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress

from eventproc.coordination.claim import Claim
from eventproc.coordination.records import TaskId
from eventproc.core.processor.retry_names import RetryTopic, is_retry_topic, retry_topics_among
from eventproc.core.processor.run_context import ProcessorRunContext
from eventproc.logs.base import Descriptions, TopicMetadata, amended, same_topic
from eventproc.model.errors import (
    ConfigurationError,
    EventProcError,
    LogError,
    TopicExistsError,
    TopicNotFoundError,
)
from eventproc.model.timing import clock

#: The seconds between two trims, and between two searches for the topics of other workers' delays.
UPKEEP = 60.0
_PAUSES = 0.1, 0.5, 1, 2, 4


class RetryTopics:
    """For the loop. `topics` is replaced whole, since other threads read it."""

    def __init__(self, run: ProcessorRunContext) -> None:
        #: The retry topics to serve.
        self.topics: dict[str, TopicMetadata] = {}
        self._run = run
        self._group = run.settings.consumer_group
        self._delays = run.settings.on_failure.delays_ms
        self._upkeep_at = clock() + UPKEEP
        #: For each claim, the offset to trim to next, and the one that it was last trimmed to.
        self._trims: dict[Claim, tuple[int, int]] = {}
        self._warned = False

    @property
    def counts(self) -> dict[str, int]:
        return {topic: info.partition_count for topic, info in self.topics.items()}

    async def open(self, sources: Mapping[str, int]) -> None:
        """Also if nothing defers now, since events may still wait from when something did."""
        await self._update(sources, await self._run.log.describe_matching(is_retry_topic))

    async def refresh(self, sources: Mapping[str, int], claims: Iterable[Claim]) -> None:
        if not (self._delays or self._run.retry_topics):
            return
        if clock() >= self._upkeep_at:
            self._upkeep_at = clock() + UPKEEP
            await self.open(sources)
            await self.trim(claims)
        else:
            names = self.topics.keys() | self._needed(sources).keys()
            await self._update(sources, await self._run.log.describe_each(names) if names else {})

    async def trim(self, claims: Iterable[Claim]) -> None:
        """To the checkpoints of the round before: a new owner of the source looks for the latest copies."""
        trims: dict[Claim, tuple[int, int]] = {}
        for claim in claims:
            (topic, number), info = claim.id, self.topics.get(claim.id.topic)
            if not (info and same_topic(claim.checkpoints[topic].identity, info.identity)):
                continue
            offset, done = self._trims.get(claim, (claim.checkpoints[topic].offset, 0))
            try:
                if offset > done and not claim.starting_over:
                    await self._run.log.trim(topic, {number: offset})
                    done = offset
            except EventProcError as error:
                if not self._warned:
                    self._warned = True
                    self._run.logger.warning("cannot trim a retry topic", topic=topic, error=str(error))
            trims[claim] = claim.stored[topic], done
        self._trims = trims

    def source_of(self, task: TaskId) -> TaskId:
        retry = self._run.retry_topics.get(task.topic)
        return TaskId(retry.source, task.partition) if retry else task

    def _needed(self, sources: Iterable[str]) -> dict[str, RetryTopic]:
        every = (RetryTopic(source, self._group, delay) for source in sources for delay in self._delays)
        return {retry.name: retry for retry in every}

    async def _update(self, sources: Mapping[str, int], found: Descriptions) -> None:
        needed, topics = self._needed(sources), {}
        existing = {retry.name: retry for retry in retry_topics_among(found, sources, self._group)}
        for name, retry in (existing | needed).items():
            info = found.get(name)
            if isinstance(info, TopicNotFoundError) and name not in needed:
                continue
            if isinstance(info, LogError) and name in self.topics:  # its readers report it, if it lasts
                info = self.topics[name]
            if name in needed:
                info = await self._provide(name, info, sources[retry.source])
            elif name not in self.topics:
                self._run.logger.info("reading the retry topic of a former delay", topic=name)
            topics[name] = info if isinstance(info, TopicMetadata) else await self._run.log.describe(name)
            self._run.retry_topics[name] = retry
        for name in self.topics.keys() - topics.keys():
            if self._run.retry_topics[name].source not in sources:
                self._run.logger.warning(
                    "events in this retry topic wait until their topic is back", topic=name
                )
        self.topics = topics

    async def _create(self, name: str, count: int) -> TopicMetadata:
        with suppress(TopicExistsError):
            await self._run.log.create_topic(name, count, "until trimmed")
        for pause in _PAUSES:  # if another worker was first, not every broker may know of it yet
            with suppress(TopicNotFoundError):
                return await self._run.log.describe(name)
            await asyncio.sleep(pause)
        return await self._run.log.describe(name)

    async def _provide(self, name: str, info: object, count: int) -> TopicMetadata:
        """An event waits in the partition of the same number. Other workers may be doing this too."""
        log = self._run.log
        try:
            if info is None or isinstance(info, TopicNotFoundError):
                info = await self._create(name, count)
            if not isinstance(info, TopicMetadata):
                info = await log.describe(name)
            if info.partition_count < count:
                try:
                    await log.add_partitions(name, count)
                except ConfigurationError:
                    if (await log.describe(name)).partition_count < count:
                        raise
                info = await log.describe(name)
        except ConfigurationError as error:
            advice = (
                f"then='defer' needs the topic {name!r} with {count} partitions: allow that, or create it"
            )
            raise amended(error, advice) from None
        return info
