"""The Produce request, and what the error codes in its reply mean.

The layouts: https://kafka.apache.org/protocol#protocol_messages
"""

from collections.abc import Mapping
from struct import Struct
from typing import NamedTuple

from eventproc.logs.kafka.encoding import Batch, encoded_size
from eventproc.logs.kafka.errors import POLICY_VIOLATION, TransientError, error_for
from eventproc.logs.kafka.protocol import INT16, INT32, ReplyReader, Versions
from eventproc.logs.writer import TopicPartition
from eventproc.model.connection import ConnectionSettings
from eventproc.model.errors import ConfigurationError, EventProcError, LogError, RefusedError

#: 46 is an old broker's answer to a repeat. It has no offset.
STORED = {0, 46}
MESSAGE_TOO_LARGE, UNSUPPORTED_COMPRESSION, REQUEST_TIMED_OUT = 10, 76, 7
#: Over the topic's max.message.bytes, and over its segment.bytes.
TOO_LARGE = {MESSAGE_TOO_LARGE, 18}
UNSUPPORTED_CODEC = {43, UNSUPPORTED_COMPRESSION}
INVALID_EVENT = {
    32: "an event's timestamp is too far from the broker's clock: correct it, or raise the topic's "
    "message.timestamp.before.max.ms or message.timestamp.after.max.ms",
    87: "an event is invalid: if the topic is compacted, give every event a key",
}
#: Out of order, and an unknown producer.
LOST_TRACK = {45, 59}
#: Refusals that rest on what a broker knows of this producer. A former leader's knowledge is out of date.
PRODUCER_STATE = {*LOST_TRACK, 47, 48, 49, 90}
#: The broker answers these before it appends. It may answer any other afterwards, even "not the leader".
NOT_STORED = {*TOO_LARGE, *UNSUPPORTED_CODEC, *INVALID_EVENT, *PRODUCER_STATE, 17, 19, 29, 31, 53}

FIRST_WITH_ZSTD = 7
_OLDEST, _FIRST_WITH_LOG_START, _NEWEST = 3, 5, 7
_ALL_REPLICAS = _NULL = -1
_HEAD = Struct(">hii")  # acks, time-out and the number of topics
_BATCH = Struct(">ii")  # partition and length
_ANSWER = Struct(">ihq8x")  # partition, error code and first offset
_ANSWER_WITH_LOG_START = Struct(">ihq16x")


class ProduceReply(NamedTuple):
    #: Each partition's error code and first offset.
    answers: dict[TopicPartition, tuple[int, int]]
    throttle_time_ms: int


class Produce:
    """aiokafka's would copy the batches at each level of its schema."""

    API_KEY, API_VERSION = 0, _NEWEST
    has_tags = False

    def __init__(
        self, transactional_id: str | None, batches: Mapping[TopicPartition, bytes | bytearray], wait_ms: int
    ) -> None:
        self._id = transactional_id
        self._batches = batches
        self._wait_ms = wait_ms

    def prepare(self, versions: Versions) -> "Produce":
        oldest, newest = versions.get(self.API_KEY, (0, 0))
        self.API_VERSION = min(newest, _NEWEST)
        if max(oldest, _OLDEST) > self.API_VERSION:
            raise NotImplementedError
        return self

    def encode(self) -> bytes:
        topics: dict[str, list[bytes | bytearray]] = {}
        for (topic, partition), data in self._batches.items():
            topics.setdefault(topic, []).extend((_BATCH.pack(partition, len(data)), data))
        parts: list[bytes | bytearray] = [
            _text(self._id) if self._id else INT16.pack(_NULL),
            _HEAD.pack(_ALL_REPLICAS, self._wait_ms, len(topics)),
        ]
        for topic, batches in topics.items():
            parts += _text(topic), INT32.pack(len(batches) // 2), *batches
        return b"".join(parts)

    def read_reply(self, frame: memoryview) -> ProduceReply:
        reply, answers = ReplyReader(frame, has_header=False), {}
        layout = _ANSWER_WITH_LOG_START if self.API_VERSION >= _FIRST_WITH_LOG_START else _ANSWER
        _correlation_id = reply.read(INT32)
        for _ in range(*reply.read(INT32)):
            topic = str(reply.take(*reply.read(INT16)), "utf-8")
            (count,) = reply.read(INT32)
            for partition, code, offset in layout.iter_unpack(reply.take(max(0, count) * layout.size)):
                answers[topic, partition] = code, offset
        if answers.keys() != self._batches.keys():
            raise ValueError("it is about other partitions")
        return ProduceReply(answers, *reply.read(INT32))


def _text(value: str) -> bytes:
    return INT16.pack(len(encoded := value.encode())) + encoded


def refusal(code: int, place: TopicPartition, batch: Batch, settings: ConnectionSettings) -> EventProcError:
    """The error for a partition's oldest batch. It is a TransientError if the batch should be sent again."""
    where = f"topic {place[0]!r} partition {place[1]}"
    action = f"write {len(batch.data or batch.plain)} bytes to {where}"
    event = batch.first_event if batch.count == 1 else None
    if code in UNSUPPORTED_CODEC and batch.codec and batch.codec == settings.compression:
        return ConfigurationError(
            f"Kafka refused to write to {where}, as it does not take {batch.codec} (error code {code}): "
            "choose another compression, or none",
            setting="compression",
        )
    if code in TOO_LARGE or (code in UNSUPPORTED_CODEC and batch.codec):
        return RefusedError(
            f"Kafka refused to write an event of {encoded_size(batch.first_event):,} bytes to {where}: "
            "send less, or raise its max.message.bytes",
            topic=place[0],
            event=event,
        )
    if code in INVALID_EVENT:
        return RefusedError(
            f"Kafka refused to {action}, as {INVALID_EVENT[code]}", topic=place[0], event=event
        )
    if code in LOST_TRACK:
        return LogError(f"Kafka refused to {action}, as it has lost track of this client (error code {code})")
    if code == POLICY_VIOLATION and settings.event_hubs:
        return TransientError(
            f"Event Hubs refused to {action}, as the namespace is throttled (error code {code}); "
            "send less, or add throughput units"
        )
    return error_for(code, action)
