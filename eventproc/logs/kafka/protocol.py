"""The requests for which aiokafka's schemas are too slow or too old, or that depend on the broker's age.

Fetch v13 has topic ids, which show that a topic was recreated, and the epoch of the last event read, which
shows a truncation. Fetch and ListOffsets name the leader's epoch, and a broker at another epoch refuses them.
The layouts: https://kafka.apache.org/protocol#protocol_messages
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from struct import Struct
from typing import Any, NamedTuple

import msgspec
from aiokafka.errors import IncompatibleBrokerVersion
from aiokafka.protocol.admin import AlterConfigsResponse_v0, CreateTopicsRequest
from aiokafka.protocol.api import RequestStruct, Response
from aiokafka.protocol.commit import OffsetFetchRequest
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.offset import OffsetRequest, OffsetRequest_v4
from aiokafka.protocol.types import (
    Array,
    Boolean,
    Int8,
    Int16,
    Int32,
    Int64,
    Schema,
    String,
    UnsignedVarInt32,
)

from eventproc.logs.errors import MissingApiError

NO_TAGS = b"\0"
INT16, INT32 = Struct(">h"), Struct(">i")
_CORRELATION_ID_BYTES = 4
READ_COMMITTED = 1
TOPIC_RESOURCE = 2
_SET, _UNSET = 0, 1
_UNKNOWN = _BROKER_DEFAULT = -1
_DIVERGING_EPOCH = 0
_FIRST_FETCH_WITH_EPOCH = 9
_FIRST_CREATE_WITH_DEFAULTS = 4
_USUAL_REPLICAS = 3
_MAX_INT16 = 2**15 - 1

_ID = Struct("16s")
_FETCH = Struct(">iiiibii")  # replica, wait, least and most bytes, isolation, session and its epoch
_WANTED = Struct(">iiqiqix")  # partition, leader epoch, offset, last epoch, log start, most bytes, no tags
_FETCHED = Struct(">ih4x")  # throttle time and error code
_ANSWER = Struct(">ih8xq8x")  # partition, error code, last stable offset
_ABORTED = Struct(">qq")  # producer and first offset
_EPOCH_END = Struct(">4xq")
_BUMP = Struct(">iqh")  # transaction time-out, producer id and epoch
_BUMP_REPLY = Struct(">ihqh")
_OFFSET = Struct(">iq4x")  # partition and offset
#: Follows _ANSWER for a quiet partition: no aborted transactions, no other replica, no data and no tags.
_QUIET = (b"\0\xff\xff\xff\xff\1\0", b"\1\xff\xff\xff\xff\1\0")

#: The oldest and newest version that a broker serves, by API key.
Versions = Mapping[int, tuple[int, int]]


class ReplyReader:
    """Reads a reply in Kafka's flexible encoding, from after its header."""

    def __init__(self, frame: memoryview, *, has_header: bool = True) -> None:
        self.frame, self.at = frame, 0
        if has_header:
            self.at = _CORRELATION_ID_BYTES
            self.tags()

    def read(self, layout: Struct) -> tuple[Any, ...]:
        self.at += layout.size
        return layout.unpack_from(self.frame, self.at - layout.size)

    def number(self) -> int:
        value = shift = 0
        while True:
            byte = self.frame[self.at]
            self.at += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
            shift += 7

    def count(self) -> range:
        return range(self.number() - 1)

    def take(self, size: int) -> memoryview:
        self.at += size
        if self.at > len(self.frame):
            raise ValueError("it ends too soon")
        return self.frame[self.at - size : self.at]

    def blob(self) -> memoryview:
        return self.take(max(0, self.number() - 1))

    def text(self) -> str:
        return str(self.blob(), "utf-8")

    def tags(self) -> dict[int, memoryview]:
        count = self.number()
        return {self.number(): self.take(self.number()) for _ in range(count)} if count else {}


def array_length(count: int) -> bytes:
    return bytes(UnsignedVarInt32.encode(count + 1))


def text(value: str) -> bytes:
    return array_length(len(encoded := value.encode())) + encoded


class FlexibleRequest:
    """Its `prepare` returns itself if the broker serves `API_VERSION`, and otherwise aiokafka's request."""

    API_KEY: int
    API_VERSION: int
    has_tags = True

    def _served(self, versions: Versions) -> bool:
        oldest, newest = versions.get(self.API_KEY, (0, 0))
        return oldest <= self.API_VERSION <= newest


#: A partition, its leader's epoch, the offset, the leader epoch of the event before that, and the most bytes.
FetchPartition = tuple[int, int, int, int | None, int]


class PartitionData(msgspec.Struct, gc=False):
    topic: str
    partition: int
    code: int
    last_stable: int
    aborted: Sequence[tuple[int, int]] = ()
    data: bytes | memoryview = b""
    #: If set, the leader's log does not have the epoch as asked, and has no data for us.
    epoch_ends_at: int | None = None


class FetchReply(NamedTuple):
    code: int
    answers: list[PartitionData]
    throttle_time_ms: int = 0


class Fetch(FlexibleRequest):
    API_KEY, API_VERSION = 1, 13

    def __init__(
        self,
        topics: Mapping[str, list[FetchPartition]],
        ids: Mapping[str, bytes | None],
        wait_ms: int,
        max_bytes: int,
    ) -> None:
        self._topics = topics
        self._names = {topic_id: topic for topic, topic_id in ids.items() if topic_id}
        self._limits = wait_ms, 1, max_bytes, READ_COMMITTED

    def prepare(self, versions: Versions) -> Any:
        if self._served(versions) and len(self._names) == len(self._topics):
            return self
        topics = self._topics.items()
        named = [(topic, [(n, at, size) for n, _, at, _, size in wanted]) for topic, wanted in topics]
        request = FetchRequest(*self._limits, named).prepare(versions)
        if request.API_VERSION >= _FIRST_FETCH_WITH_EPOCH:  # aiokafka leaves the leader's epoch out
            request.topics = [
                (topic, [(n, epoch, at, _UNKNOWN, size) for n, epoch, at, _, size in wanted])
                for topic, wanted in topics
            ]
        return request

    def encode(self) -> bytes:
        parts = [_FETCH.pack(_UNKNOWN, *self._limits, 0, _UNKNOWN), array_length(len(self._names))]
        for topic_id, topic in self._names.items():
            parts += topic_id, array_length(len(self._topics[topic]))
            parts += [
                _WANTED.pack(number, epoch, offset, _UNKNOWN if last is None else last, _UNKNOWN, size)
                for number, epoch, offset, last, size in self._topics[topic]
            ]
            parts.append(NO_TAGS)
        no_forgotten_topics = no_rack = array_length(0)
        return b"".join([*parts, no_forgotten_topics, no_rack, NO_TAGS])

    def read_reply(self, frame: memoryview) -> FetchReply:
        reply, answers = ReplyReader(frame), []
        throttle, code = reply.read(_FETCHED)
        for _ in reply.count():
            topic = self._names[reply.read(_ID)[0]]
            for _ in reply.count():
                head = reply.read(_ANSWER)
                if frame[reply.at : (end := reply.at + len(_QUIET[0]))].tobytes() in _QUIET:
                    reply.at = end
                    answers.append(PartitionData(topic, *head))
                    continue
                aborted = [(reply.read(_ABORTED), reply.tags())[0] for _ in reply.count()] or ()
                reply.read(INT32)  # the preferred read replica
                data, diverging = reply.blob(), reply.tags().get(_DIVERGING_EPOCH)
                ends_at = _EPOCH_END.unpack_from(diverging)[0] if diverging else None
                answers.append(PartitionData(topic, head[0], head[1], head[2], aborted, data, ends_at))
            reply.tags()
        return FetchReply(code, answers, throttle)

    @staticmethod
    def normalize_reply(reply: Any) -> FetchReply:
        if isinstance(reply, FetchReply):
            return reply
        answers = [
            PartitionData(topic, number, code, last_stable, rest[reply.API_VERSION >= 5] or (), data or b"")
            for topic, partitions in reply.topics
            for number, code, _, last_stable, *rest, data in partitions
        ]
        return FetchReply(getattr(reply, "error_code", 0), answers)


class _ListOffsets4(OffsetRequest_v4):  # type: ignore[misc]
    """aiokafka's schema gives the epoch 64 bits."""

    SCHEMA = Schema(
        ("replica_id", Int32),
        ("isolation_level", Int8),
        (
            "topics",
            Array(
                ("topic", String("utf-8")),
                ("partitions", Array(("partition", Int32), ("leader_epoch", Int32), ("timestamp", Int64))),
            ),
        ),
    )


@dataclass(frozen=True)
class ListOffsets:
    API_KEY = 2

    #: The leader epoch of each partition of each topic.
    epochs: Mapping[str, Mapping[int, int]]
    timestamp: int
    isolation: int

    def prepare(self, versions: Versions) -> Any:
        oldest, newest = versions.get(self.API_KEY, (0, 0))
        if oldest <= _ListOffsets4.API_VERSION <= newest:
            wanted = [
                (topic, [(partition, epoch, self.timestamp) for partition, epoch in epochs.items()])
                for topic, epochs in self.epochs.items()
            ]
            return _ListOffsets4(_UNKNOWN, self.isolation, wanted)
        older = [(topic, [(n, self.timestamp) for n in epochs]) for topic, epochs in self.epochs.items()]
        return OffsetRequest(_UNKNOWN, self.isolation, older).prepare(versions)


@dataclass(frozen=True)
class CreateTopic:
    API_KEY = 19

    topic: str
    partitions: int
    #: None for the broker's default.
    replication: int | None
    settings: list[tuple[str, str]]
    live_brokers: int
    wait_ms: int

    def prepare(self, versions: Versions) -> Any:
        """Before Kafka 2.4, a broker cannot be asked for its default replication factor."""
        has_defaults = versions.get(self.API_KEY, (0, 0))[1] >= _FIRST_CREATE_WITH_DEFAULTS
        default = _BROKER_DEFAULT if has_defaults else min(self.live_brokers, _USUAL_REPLICAS)
        replicas = default if self.replication is None else min(self.replication, _MAX_INT16)
        wanted = self.topic, self.partitions, replicas, (), self.settings
        return CreateTopicsRequest([wanted], self.wait_ms, False).prepare(versions)


class _IncrementalAlterConfigs0(RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION = 44, 0
    RESPONSE_TYPE = AlterConfigsResponse_v0  # which has the same layout
    SCHEMA = Schema(
        (
            "resources",
            Array(
                ("type", Int8),
                ("name", String("utf-8")),
                (
                    "changes",
                    Array(("name", String("utf-8")), ("operation", Int8), ("value", String("utf-8"))),
                ),
            ),
        ),
        ("validate_only", Boolean),
    )


class _OffsetDeleteReply0(Response):  # type: ignore[misc]
    API_KEY, API_VERSION = 47, 0
    SCHEMA = Schema(
        ("error_code", Int16),
        ("throttle_time_ms", Int32),
        (
            "topics",
            Array(("name", String("utf-8")), ("partitions", Array(("partition", Int32), ("code", Int16)))),
        ),
    )


class _OffsetDelete0(RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION = 47, 0
    RESPONSE_TYPE = _OffsetDeleteReply0
    SCHEMA = Schema(
        ("group", String("utf-8")), ("topics", Array(("name", String("utf-8")), ("partitions", Array(Int32))))
    )


@dataclass(frozen=True)
class DeleteOffsets:
    """An OffsetDelete (Kafka 2.4)."""

    API_KEY = 47

    group: str
    topic: str
    partitions: list[int]

    def prepare(self, versions: Versions) -> Any:
        _require_first_version(self.API_KEY, versions)
        return _OffsetDelete0(self.group, [(self.topic, self.partitions)])


def _require_first_version(key: int, versions: Versions) -> None:
    if key not in versions or versions[key][0] > 0:
        raise IncompatibleBrokerVersion


@dataclass(frozen=True)
class ChangeSettings:
    """An IncrementalAlterConfigs (Kafka 2.3). The older AlterConfigs resets each setting that it omits."""

    API_KEY = 44

    topic: str
    #: None goes back to the broker's default.
    changes: Mapping[str, str | None]

    def prepare(self, versions: Versions) -> Any:
        _require_first_version(self.API_KEY, versions)
        changes = [(name, _UNSET if value is None else _SET, value) for name, value in self.changes.items()]
        return _IncrementalAlterConfigs0([(TOPIC_RESOURCE, self.topic, changes)], False)


class _BumpReply(NamedTuple):
    throttle_time_ms: int
    error_code: int
    producer_id: int
    producer_epoch: int


class BumpEpoch(FlexibleRequest):
    """An InitProducerId (Kafka 2.5) that names our epoch, and so fails if a newer producer has started."""

    API_KEY, API_VERSION = 22, 3

    def __init__(self, transactional_id: str, timeout_ms: int, identity: tuple[int, int]) -> None:
        self._body = text(transactional_id) + _BUMP.pack(timeout_ms, *identity) + NO_TAGS

    def prepare(self, versions: Versions) -> Any:
        if not self._served(versions):
            raise MissingApiError(
                "the broker lacks version 3 of the InitProducerId API, which came with Kafka 2.5. A "
                "transactional producer needs it to go on after a failure: start a new one"
            )
        return self

    def encode(self) -> bytes:
        return self._body

    def read_reply(self, frame: memoryview) -> _BumpReply:
        return _BumpReply(*ReplyReader(frame).read(_BUMP_REPLY))


class _Offsets(NamedTuple):
    #: As in aiokafka's replies: each topic with its (partition, offset, metadata, error code).
    topics: list[tuple[str, list[tuple[int, int, str, int]]]]
    error_code: int
    throttle_time_ms: int


class FetchStableOffsets(FlexibleRequest):
    """An OffsetFetch (Kafka 2.5) that is refused while an open transaction has newer offsets."""

    API_KEY, API_VERSION = 9, 7

    def __init__(self, group: str, topics: Mapping[str, list[int]]) -> None:
        self._group = group
        self._topics = topics

    def prepare(self, versions: Versions) -> Any:
        if self._served(versions):
            return self
        return OffsetFetchRequest(self._group, list(self._topics.items())).prepare(versions)

    def encode(self) -> bytes:
        parts, require_stable = [text(self._group), array_length(len(self._topics))], b"\1"
        for topic, partitions in self._topics.items():
            parts += text(topic), array_length(len(partitions)), *map(INT32.pack, partitions), NO_TAGS
        return b"".join([*parts, require_stable, NO_TAGS])

    def read_reply(self, frame: memoryview) -> _Offsets:
        reply, topics = ReplyReader(frame), []
        (throttle,) = reply.read(INT32)
        for _ in reply.count():
            topic, answers = reply.text(), []
            for _ in reply.count():
                (partition, offset), note, (code,) = reply.read(_OFFSET), reply.text(), reply.read(INT16)
                answers.append((partition, offset, note, code))
                reply.tags()
            topics.append((topic, answers))
            reply.tags()
        return _Offsets(topics, reply.read(INT16)[0], throttle)
