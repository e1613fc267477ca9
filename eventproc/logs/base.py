"""The interface of a log."""

# EventPosition is public, so the fields that logs need are private.
# ruff: noqa: SLF001
import asyncio
import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Coroutine, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from eventproc.logs.buffers import Buffers, PartitionReader
from eventproc.logs.chain import ChainLink
from eventproc.logs.errors import no_such_partition, recreated
from eventproc.logs.writer import LogWriter, Positions, TopicPartition
from eventproc.model.connection import ConnectionSettings
from eventproc.model.errors import EventProcError, PositionError
from eventproc.model.events import EventData
from eventproc.model.logger import Logger
from eventproc.model.positions import EventPosition

# Kafka's special timestamps for ListOffsets.
LATEST = -1
EARLIEST = -2

#: What a topic retains:
#: - "default": what the log does by default.
#: - "until trimmed": everything.
#: - "results": everything too, but the default if the log allows no more.
#: - "compacted": the last event of each key.
#: - "table": that, and where the log allows it, all of the last TABLE_HISTORY seconds.
#: - "latest": the last event of a few busy keys that are never deleted, and as little else as can be.
Retention = Literal["default", "until trimmed", "results", "compacted", "table", "latest"]
COMPACTED = frozenset({"compacted", "table", "latest"})
TABLE_HISTORY = 7 * 24 * 3600
#: For how many seconds a compacted topic keeps a tombstone. It is also Kafka's default.
TOMBSTONE_RETENTION = 24 * 3600

MAX_PARTITIONS = 10_000

#: Gets the offsets of the events that were stored, which are the first ones, and the error of the others.
#: An offset is None where the broker did not report it.
SendCallback = Callable[[Sequence[int | None], EventProcError | None], None]
#: A partition, its events, and their callback.
Part = tuple[int, Sequence[EventData], SendCallback]


#: A send's error ends with one of these. They speak of the events that failed, not of any before them.
NOT_STORED, IN_DOUBT = "The events were not stored", "The events may have been stored"


def with_counts(error: EventProcError, total: int, stored: int, failed: int) -> str:
    """The message for a call of which `failed` events have this error. Any that remain have another."""
    message, outcome = str(error), "failed"
    if message.endswith(NOT_STORED):
        message, outcome = message.removesuffix(NOT_STORED), f"{_were(failed)} not stored"
    elif message.endswith(IN_DOUBT):
        message, outcome = message.removesuffix(IN_DOUBT), "may have been stored"
    else:
        message += ". "
    counts = [f"{stored:,} {_were(stored)} stored"] if stored else []
    counts.append(f"{failed:,} {outcome}")
    if others := total - stored - failed:
        counts.append(f"{others:,} failed with another error")
    return f"{message}Of the {total:,} events in this call, {', '.join(counts[:-1])} and {counts[-1]}"


def _were(count: int) -> str:
    return "was" if count == 1 else "were"


class Outcome:
    """A SendCallback that sets a future."""

    def __init__(self) -> None:
        self.future: asyncio.Future[tuple[Sequence[int | None], EventProcError | None]] = asyncio.Future()

    def __call__(self, offsets: Sequence[int | None], error: EventProcError | None) -> None:
        if not self.future.cancelled():
            self.future.set_result((offsets, error))


class TopicMetadata(NamedTuple):
    partition_count: int
    #: Changes when the topic is recreated, which invalidates its offsets.
    identity: str | None


#: Each topic's metadata, or why there is none.
Descriptions = Mapping[str, TopicMetadata | EventProcError]
#: Some partitions of each of some topics.
Places = Mapping[str, Collection[int]]
#: Given the keys and the timestamps of some events, returns the indexes of those that are wanted, in order.
Sieve = Callable[[list[bytes | None], Iterable[int]], Sequence[int]]


class Log(ABC):
    #: Whether it keeps offsets for consumer groups, as Kafka does.
    has_groups = False

    def __init__(self, settings: ConnectionSettings, max_buffered_bytes: int) -> None:
        self.settings = settings
        self.buffers = Buffers(max_buffered_bytes)
        self._fetch_task: asyncio.Task[None] | None = None

    @property
    def readers(self) -> set[PartitionReader]:
        """Those that are open."""
        return self.buffers.readers

    @property
    def throttled_seconds(self) -> float:
        """How long brokers have throttled this client so far. Any thread may read it."""
        return 0.0

    @abstractmethod
    async def describe(self, topic: str) -> TopicMetadata:
        """Raises TopicNotFoundError, and never creates the topic."""

    async def describe_each(self, topics: Collection[str]) -> Descriptions:
        """Describe topics in one request. It raises only if the log itself cannot be reached."""
        raise NotImplementedError

    async def describe_matching(self, matches: Callable[[str], bool]) -> Descriptions:
        """Like `describe_each`, for the topics that exist, that this client may see, and that match."""
        raise NotImplementedError

    @abstractmethod
    async def topics(self) -> dict[str, int]:
        """The partition count of every topic, apart from the broker's own."""

    async def ensure_exists(self) -> None:
        """Check that the log is reachable. An embedded log is created if it does not exist."""
        await self.topics()

    async def unreachable_brokers(self) -> list[EventProcError]:
        """Try each address that the cluster advertises. Return the errors, which name the addresses."""
        return []

    async def replicas(self) -> dict[str, list[int]]:
        """The replica count of each partition of every topic."""
        return {topic: [1] * count for topic, count in (await self.topics()).items()}

    @abstractmethod
    async def create_topic(
        self,
        topic: str,
        partitions: int,
        retention: Retention = "default",
        *,
        max_age: float | None = None,
        replication: int | None = None,
    ) -> None:
        """Returns once the topic can be written. Raises TopicExistsError."""

    # The test harness's fake log leaves out most of these.

    async def add_partitions(self, topic: str, total: int) -> None:
        """Grow the topic to `total` partitions. Returns once the new ones can be written."""
        raise NotImplementedError

    async def set_max_age(self, topic: str, max_age: float | None) -> None:
        """Keep events for this many seconds. Infinity keeps them for ever, and None is the log's default."""
        raise NotImplementedError

    async def max_age(self, topic: str) -> float:
        """For how many seconds the topic keeps an event, whether that is its own setting or the default."""
        raise NotImplementedError

    async def max_timestamp_age(self, topic: str) -> float:
        """How many seconds old an event's own timestamp can be before the topic deletes it for that."""
        return await self.max_age(topic)

    async def retains(self, topic: str, retention: Retention) -> bool:
        """Whether the topic's settings retain all that `retention` requires."""
        raise NotImplementedError

    async def delete_topic(self, topic: str) -> None:
        """Returns once it is gone, also if there was none."""
        raise NotImplementedError

    async def trim(self, topic: str, offsets: Mapping[int, int]) -> None:
        """Delete each partition's events before its offset. Fails past the end, or on a compacted topic.

        Raises MissingApiError if the broker cannot delete events.
        """
        raise NotImplementedError

    async def expire(self, topic: str, offsets: Mapping[int, int]) -> None:
        """Like `trim`, and also for a compacted topic."""
        raise NotImplementedError

    def writer(self, transactional_id: str | None = None, group: str | None = None) -> LogWriter:
        """Make a writer, without I/O. Its transactions commit their positions under `group`."""
        raise NotImplementedError

    async def check_transactions(self, transactional_id: str, group: str) -> None:  # noqa: B027
        """Raises MissingApiError or ConfigurationError if a writer with these could never commit.

        It fences the writers of `transactional_id`, and stores nothing.
        """

    async def positions(self, group: str, places: Collection[TopicPartition]) -> Positions:
        """The positions that transactions have committed. Kafka first waits for open ones."""
        raise NotImplementedError

    async def delete_positions(self, group: str) -> None:
        raise NotImplementedError

    @abstractmethod
    def submit(
        self,
        topic: str,
        partition: int,
        events: Sequence[EventData],
        done: SendCallback,
        link: ChainLink | None = None,
    ) -> None:
        """Queue events. They are stored once each, after those submitted earlier for the partition.

        `done` is called once, later, on this loop. A submission that fails does not fail those behind it,
        unless they have a later `link` of its chain. Those get DroppedError if they have not left yet, and
        are never stored ahead of it in its partition.
        """

    def submit_together(self, topic: str, parts: Sequence[Part], link: ChainLink | None = None) -> None:
        """Submit to several partitions. The embedded log stores all the parts or none."""
        for partition, events, done in parts:
            self.submit(topic, partition, events, done, link)

    def hurry(self) -> None:  # noqa: B027
        """Send what has been submitted without waiting for `linger` to pass."""

    async def append(self, topic: str, events: Mapping[int, Sequence[EventData]]) -> None:
        """Submit each partition's events, and wait for them all. Cancelling this does not withdraw them."""
        parts = [(partition, each, Outcome()) for partition, each in events.items() if each]
        self.submit_together(topic, parts)
        outcomes = [await outcome.future for _, _, outcome in parts]
        if error := next((error for _, error in outcomes if error), None):
            if any(offsets and each for offsets, each in outcomes):  # a partition has stored only some
                stored = sum(len(offsets) for offsets, _ in outcomes)
                failed = sum(
                    len(part[1]) - len(offsets)
                    for part, (offsets, each) in zip(parts, outcomes, strict=True)
                    if str(each) == str(error)
                )
                raise _reworded(error, with_counts(error, sum(map(len, events.values())), stored, failed))
            if len({str(each) for _, each in outcomes}) > 1:
                raise amended(error, "Those for other partitions may have been stored")
            raise error

    @abstractmethod
    async def _offsets_at(self, topic: str, partitions: Collection[int], timestamp: int) -> dict[int, int]:
        """Each partition's first offset at or after `timestamp`, or else its end."""

    @abstractmethod
    def _fill_buffers(self) -> Coroutine[None, None, None]:
        """Fill `self.buffers` until cancelled. Errors are passed to the readers that they affect."""

    @abstractmethod
    async def _disconnect(self) -> None: ...

    async def commit(self, group: str, offsets: Mapping[TopicPartition, int]) -> None:
        """Set the group's offsets. Only if `has_groups`."""
        raise NotImplementedError

    async def committed(
        self, group: str, topic: str, partitions: Collection[int], *, mirrored: bool = True
    ) -> dict[int, int]:
        """The group's offsets, where it has any. Those that `commit` wrote count only if `mirrored`."""
        return {}

    async def delete_committed(self, group: str, topic: str, partitions: Collection[int]) -> None:
        """Delete the offsets that `commit` wrote, and leave the group's others. Only if `has_groups`."""
        raise NotImplementedError

    async def group_offsets(
        self, topic: str, partitions: Collection[int], position: EventPosition
    ) -> dict[int, int]:
        """For a position `from_kafka_group`: the offsets of those partitions that have one."""
        offsets = await self.committed(position._group, topic, partitions)
        if others := [partition for partition in partitions if partition not in offsets]:
            logger = Logger({"topic": topic, "partitions": others})
            logger.warning("the Kafka group has no offset, so its fallback is used", position=repr(position))
        return offsets

    async def resolve(
        self, topic: str, partitions: Collection[int], position: EventPosition
    ) -> dict[int, int]:
        """The offset of `position` in each partition. The end is that of the committed events."""
        if position._kind == "offset" or not partitions:
            return dict.fromkeys(partitions, position._value)
        if position._fallback:
            found = await self.group_offsets(topic, partitions, position)
            return found | await self.resolve(topic, set(partitions) - found.keys(), position._fallback)
        timestamp = {"earliest": EARLIEST, "latest": LATEST, "time": position._value}[position._kind]
        return await self._offsets_at(topic, partitions, timestamp)

    async def ends(self, places: Places) -> dict[str, dict[int, int]]:
        """Where each partition's committed events end. Kafka and the embedded log ask for all at once."""
        return {topic: await self._offsets_at(topic, numbers, LATEST) for topic, numbers in places.items()}

    async def refresh_ends(self, readers: Collection[PartitionReader]) -> None:
        """Update the readers' end offsets. Each fetch does that, but a full reader does not fetch."""
        places: dict[str, set[int]] = {}
        for reader in readers:
            places.setdefault(reader.topic, set()).add(reader.partition)
        ends = await self.ends(places) if places else {}
        for reader in readers:
            reader.end = max(reader.end or 0, ends[reader.topic][reader.partition])

    async def high_watermarks(self, topic: str, partitions: Collection[int]) -> dict[int, int]:
        """Each partition's end offset, including the events of open transactions."""
        return await self._offsets_at(topic, partitions, LATEST)

    def read(self, topic: str, partition: int, offset: int, wake: asyncio.Event) -> PartitionReader:
        """Start reading one partition, without pausing the others. `wake` is set on any change."""
        if self._fetch_task is None or self._fetch_task.done():
            self._fetch_task = asyncio.create_task(self._fill_or_fail(), name="eventproc-fetch")
        return self.buffers.open(topic, partition, offset, wake)

    def narrow(self, reader: PartitionReader, sieve: Sieve) -> None:  # noqa: B027
        """Let the log leave out the events that the sieve drops, if that saves it work."""

    async def _fill_or_fail(self) -> None:
        try:
            await self._fill_buffers()
        except Exception as error:  # a bug here must not look like a quiet topic
            for reader in self.buffers.readers:
                reader.fail(error)

    async def close(self) -> None:
        try:
            if self._fetch_task:
                self._fetch_task.cancel()
                await asyncio.wait([self._fetch_task])
        finally:
            await self._disconnect()


def amended(error: EventProcError, sentence: str) -> EventProcError:
    """A copy that says more, with the same type, attributes and cause."""
    return _reworded(error, f"{error}. {sentence}")


def _reworded(error: EventProcError, message: str) -> EventProcError:
    other = copy.copy(error)
    other.args, other.__cause__ = (message,), error.__cause__
    return other


def same_topic(one: str | None, other: str | None) -> bool:
    """Compare two identities. Each is LOG/TOPIC, or just LOG if the broker has no topic ids."""
    return same_log(one, other) and (one == other or "/" not in (one or "") or "/" not in (other or ""))


def same_log(one: str | None, other: str | None) -> bool:
    return (one or "").partition("/")[0] == (other or "").partition("/")[0]


def check_identity(reader: PartitionReader, identity: str | None) -> bool:
    """Return whether the reader may read the topic that has this identity, and fail it if not."""
    if reader.identity != identity:
        if reader.identity is not None and not same_topic(reader.identity, identity):
            reader.fail(recreated(reader.topic, reader.partition, reader.position))
            return False
        reader.identity = max(reader.identity or "", identity or "", key=len)  # brokers get ids on upgrade
    return True


class OffsetRange(NamedTuple):
    """The first offset and the end offset of each of a topic's partitions."""

    topic: str
    identity: str | None
    firsts: dict[int, int]
    ends: dict[int, int]

    def choose(self, partitions: Collection[int] | None) -> list[int]:
        """The given partitions, checked and sorted, or all of them if none is given."""
        for partition in partitions or ():
            if partition not in self.ends:
                raise no_such_partition(self.topic, partition, len(self.ends))
        return sorted(set(partitions or self.ends))

    def fault(self, partition: int, offset: int) -> str | None:
        first, end = self.firsts[partition], self.ends[partition]
        if first <= offset <= end:
            return None
        return f"offset {offset} is outside partition {partition}, which runs from {first} to {end}"

    def check(self, offsets: Mapping[int, int]) -> None:
        for partition, offset in offsets.items():
            if fault := self.fault(partition, offset):
                raise PositionError(fault)


async def offset_range(log: Log, topic: str) -> OffsetRange:
    info = await log.describe(topic)
    partitions = range(info.partition_count)
    firsts = await log.resolve(topic, partitions, EventPosition.earliest())
    ends = await log.resolve(topic, partitions, EventPosition.latest())
    return OffsetRange(topic, info.identity, firsts, ends)
