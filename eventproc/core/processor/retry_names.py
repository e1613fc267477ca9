"""The names of retry topics, and of their partitions as users see them.

A group has one retry topic for each topic that it reads and each delay. So a partition's events come due in
order, and a short delay never waits behind a long one.
"""

import hashlib
import re
from collections.abc import Iterable
from typing import NamedTuple

from eventproc.coordination.records import TaskId
from eventproc.core.processor.subscription import Subscription
from eventproc.logs.internal_topics import RETRY_PREFIX

_DELAY = r"([1-9][0-9]{0,17})(ms|s)"
_NAME = re.compile(rf"({RETRY_PREFIX}.+-[0-9a-f]{{16}}-){_DELAY}")
_PARTITION_ID = re.compile(rf"(.+)-retry-{_DELAY}")


class RetryTopic(NamedTuple):
    #: The topic whose events wait here.
    source: str
    group: str
    delay_ms: int

    @property
    def name(self) -> str:
        return _stem(self.source, self.group) + self._delay

    def partition_id(self, number: int) -> str:
        """Unlike any of the source's, since users keep epochs, offsets and files by partition id."""
        return f"{number}-retry-{self._delay}"

    @property
    def _delay(self) -> str:
        return f"{self.delay_ms}ms" if self.delay_ms % 1000 else f"{self.delay_ms // 1000}s"


def is_retry_topic(name: str) -> bool:
    return _NAME.fullmatch(name) is not None


def retry_topics_among(names: Iterable[str], sources: Iterable[str], group: str) -> list[RetryTopic]:
    """Those that the group has for these topics, whatever its delays are now."""
    if not (matches := list(filter(None, map(_NAME.fullmatch, names)))):
        return []
    stems = {_stem(source, group): source for source in sources}
    found = {it[0]: RetryTopic(stems[it[1]], group, _ms(it[2], it[3])) for it in matches if it[1] in stems}
    return sorted(retry for name, retry in found.items() if retry.name == name)


def task_named(subscription: Subscription, group: str, partition_id: object, topic: object) -> TaskId:
    """Like `Subscription.task`, and also for the id of a retry partition."""
    if not (isinstance(partition_id, str) and (match := _PARTITION_ID.fullmatch(partition_id))):
        return subscription.task(partition_id, topic)
    source, number = subscription.task(match[1], topic)
    return TaskId(RetryTopic(source, group, _ms(match[2], match[3])).name, number)


def _stem(source: str, group: str) -> str:
    """The digest tells apart the names that are cut, or whose characters a topic cannot have."""
    digest = hashlib.sha256(f"{source}:{group}".encode()).hexdigest()[:16]
    return f"{RETRY_PREFIX}{source[:100]}-{re.sub('[^A-Za-z0-9._-]', '_', group[:60])}-{digest}-"


def _ms(number: str, unit: str) -> int:
    return int(number) * (1000 if unit == "s" else 1)
