"""Lets many workers watch their topics with one request."""

import asyncio
import math
from collections.abc import Mapping

from eventproc.logs.base import Descriptions, Log, TopicMetadata
from eventproc.model.errors import EventProcError
from eventproc.model.timing import clock


class KnownTopics:
    def __init__(self, log: Log) -> None:
        self._log, self._lock = log, asyncio.Lock()
        #: When each topic was last asked about.
        self._wanted: dict[str, float] = {}
        self._found: Descriptions = {}
        self._asked_at = -math.inf

    async def are(self, topics: Mapping[str, TopicMetadata], interval: float) -> bool:
        """Whether the topics were like this within the last half interval. If not, ask the log for why."""
        self._wanted |= dict.fromkeys(topics, clock())
        async with self._lock:
            if (now := clock()) >= self._asked_at + interval / 2:
                self._wanted = {topic: at for topic, at in self._wanted.items() if at > now - 2 * interval}
                self._found = {}
                try:
                    async with asyncio.timeout(interval):
                        self._found = await self._log.describe_each(list(self._wanted or topics))
                except (EventProcError, TimeoutError):
                    now = clock()  # so that those who have waited do not each try again
                self._asked_at = now
        return all(self._found.get(topic) == known for topic, known in topics.items())
