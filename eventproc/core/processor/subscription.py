"""Which topics a processor reads: one, those of a list, or those that match a pattern."""

import hashlib
import re
from collections.abc import Collection
from dataclasses import dataclass

from eventproc.coordination.records import TaskId
from eventproc.core.worker.failure_policy import FailurePolicies
from eventproc.core.worker.partition_context import PartitionContext
from eventproc.logs.internal_topics import is_internal
from eventproc.model.checks import partition_number
from eventproc.model.endpoints import check_topic
from eventproc.model.errors import ConfigurationError

TopicChoice = str | Collection[str] | re.Pattern[str]

#: How many of a list's names its label shows.
_LABELLED = 5


def own_topics(policies: FailurePolicies) -> frozenset[str]:
    """The topics to which the processor itself sends failed events. It must never take them as input."""
    return frozenset(policies.dead_letter_topics)


@dataclass(frozen=True)
class Subscription:
    #: Sorted. With a pattern there are none.
    names: tuple[str, ...] = ()
    pattern: re.Pattern[str] | None = None
    #: The topic, if it was given alone. A list of one is still a list, so that its ids keep their form.
    single: str | None = None
    own: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        if self.own.intersection(self.names):
            which = "the topic" if self.single else "one of the topics"
            raise ConfigurationError(
                f"dead_letter_topic is {which} being read, so it would never end; name another"
            )

    @property
    def label(self) -> str:
        """Stands for the topic in the worker's own logs and metrics."""
        if self.pattern:
            return self.pattern.pattern
        more = len(self.names) - _LABELLED
        return ",".join(self.names[:_LABELLED]) + (f",+{more}" if more > 0 else "")

    @property
    def digest(self) -> str:
        """Equal for subscriptions that take the same topics."""
        pattern = self.pattern and (self.pattern.pattern, self.pattern.flags, sorted(self.own))
        return hashlib.sha256(repr((self.names, pattern)).encode()).hexdigest()[:16]

    def includes(self, topic: str) -> bool:
        return topic in self.names or (self.matches(topic) and not is_internal(topic))

    def matches(self, topic: str) -> bool:
        """Whether the pattern would take it, were it not internal."""
        return bool(self.pattern and self.pattern.fullmatch(topic)) and topic not in self.own

    def check_output(self, topic: str) -> None:
        """A pattern can take in a handler's output by accident, which a name or a list cannot."""
        if self.pattern and self.includes(topic):
            raise ConfigurationError(
                f"nothing was sent: topic {topic!r} matches the processor's own pattern {self.label!r}, so "
                "the handler would get its own events back for ever. Send to another topic, start the "
                f"pattern with (?!{re.escape(topic)}$), or to read your own events, list the topics"
            )

    def key(self, context: PartitionContext) -> str:
        """A partition's key in `status().partitions`."""
        return context.partition_id if self.single else f"{context.topic}/{context.partition_id}"

    def task(self, partition_id: object, topic: object) -> TaskId:
        """The partition that a user means by a `key`, or by an id and a topic."""
        if topic is None and isinstance(partition_id, str) and "/" in partition_id:
            topic, _, partition_id = partition_id.partition("/")
        number = partition_number(partition_id)
        return TaskId(self.topic(topic), number)

    def topic(self, given: object) -> str:
        if given is None and not self.single:
            raise ConfigurationError("this processor reads several topics: say which with topic=")
        if not self.includes(name := check_topic(self.single if given is None else given)):
            raise ConfigurationError(f"this processor reads {self.label!r}, and not topic {name!r}")
        return name


def several_topics(choice: object, own: frozenset[str]) -> Subscription | None:
    """None unless `choice` is a list or a pattern."""
    if isinstance(choice, re.Pattern):
        if not isinstance(choice.pattern, str) or not choice.pattern:
            raise ConfigurationError("a topic pattern must be compiled from a str that is not empty")
        return Subscription(pattern=choice, own=own)
    if not isinstance(choice, Collection) or isinstance(choice, str | bytes):
        if isinstance(choice, str) and set(choice) & set(",*+?|[(\\^$"):
            raise ConfigurationError(
                "a topic name is 1 to 249 ASCII letters, digits, '.', '_' or '-'. For several topics, pass "
                "a list of names, or re.compile(pattern)"
            )
        return None
    if not choice:
        raise ConfigurationError("the list of topics is empty: name at least one")
    if any(isinstance(name, re.Pattern) for name in choice):
        raise ConfigurationError("a list of topics holds only names: join the patterns into one with '|'")
    for place, name in enumerate(choice, 1):
        try:
            check_topic(name or "")
        except ConfigurationError as error:
            raise ConfigurationError(f"item {place} of the list of topics is wrong: {error}") from None
    return Subscription(tuple(sorted(set(choice))), own=own)
