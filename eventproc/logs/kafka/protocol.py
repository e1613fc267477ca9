"""The requests that carry events or list every partition, for which aiokafka's schemas are too slow.

It also lacks Metadata v10 and Fetch v13. Those have topic ids, which show that a topic was recreated, and
leader epochs, which show a truncation. Older brokers get aiokafka's own versions.
The layouts: https://kafka.apache.org/protocol#protocol_messages
"""

from collections.abc import Mapping, Sequence
from struct import Struct
from typing import Any, NamedTuple

from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.produce import ProduceRequest

from eventproc.logs.kafka.flexible import NO_TAGS, Cursor, FlexibleRequest, Versions, counted, text

READ_COMMITTED = 1
_NO_ID = bytes(16)
_UNKNOWN = _ALL_REPLICAS = -1
_DIVERGING_EPOCH = 0

_INT16, _INT32, _ID = Struct(">h"), Struct(">i"), Struct("16s")
_LEADER = Struct(">2xii4x")  # partition and leader
_FETCH = Struct(">iiiibii")  # replica, wait, least and most bytes, isolation, session and its epoch
_WANTED = Struct(">iiqiqix")  # partition, leader epoch, offset, last epoch, log start, most bytes, no tags
_FETCHED = Struct(">4xh4x")  # error code
_ANSWER = Struct(">ih8xq8x")  # partition, error code, last stable offset
_ABORTED = Struct(">qq")  # producer and first offset
_BATCH = Struct(">ii")  # partition and length
_EPOCH_END = Struct(">4xq")
#: Follows _ANSWER for a quiet partition: no aborted transactions, no other replica, no data and no tags.
_QUIET = (b"\0\xff\xff\xff\xff\1\0", b"\1\xff\xff\xff\xff\1\0")


class Description(NamedTuple):
    brokers: dict[int, tuple[str, int]]
    cluster_id: str | None
    code: int
    topic_id: bytes | None
    leaders: dict[int, int]


class Describe(FlexibleRequest):
    """Asks for one topic's metadata, and never creates it."""

    API_KEY, API_VERSION = 3, 10

    def __init__(self, topic: str) -> None:
        self._topic = topic

    def prepare(self, versions: Versions) -> Any:
        if self._served(versions):
            return self
        return MetadataRequest([self._topic], allow_auto_topic_creation=False).prepare(versions)

    def encode(self) -> bytes:
        three_times_false = bytes(3)
        return b"".join([counted(1), _NO_ID, text(self._topic), NO_TAGS, three_times_false, NO_TAGS])

    def read_reply(self, frame: memoryview) -> Description:
        reply, brokers, leaders = Cursor(frame), {}, {}
        reply.read(_INT32)  # throttle time
        for _ in reply.count():
            (node,), host, (port,), _rack = reply.read(_INT32), reply.text(), reply.read(_INT32), reply.blob()
            brokers[node] = host, port
            reply.tags()
        cluster_id, _controller, _topics = reply.text(), reply.read(_INT32), reply.count()
        (code,), _name, (topic_id,), _internal = (
            reply.read(_INT16),
            reply.blob(),
            reply.read(_ID),
            reply.take(1),
        )
        for _ in reply.count():
            number, leaders[number] = reply.read(_LEADER)
            for _ in "replicas", "in sync", "offline":
                nodes = max(0, reply.number() - 1)
                reply.at += nodes * _INT32.size
            reply.tags()
        return Description(
            brokers, cluster_id or None, code, None if topic_id == _NO_ID else topic_id, leaders
        )

    @staticmethod
    def understood(reply: Any) -> Description:
        if isinstance(reply, Description):
            return reply
        code, *_, partitions = reply.topics[0]
        brokers = {node: (host, port) for node, host, port, *_ in reply.brokers}
        return Description(brokers, reply.cluster_id, code, None, {n: node for _, n, node, *_ in partitions})


#: A partition, its offset, the leader epoch of the event before that, and the most bytes.
Wanted = tuple[int, int, int | None, int]


class Answer(NamedTuple):
    topic: str
    partition: int
    code: int
    last_stable: int
    aborted: Sequence[tuple[int, int]] = ()
    data: bytes | memoryview = b""
    #: If set, the leader's log does not have the epoch as asked, and has no data for us.
    epoch_ends_at: int | None = None


class Fetched(NamedTuple):
    code: int
    answers: list[Answer]


class Fetch(FlexibleRequest):
    API_KEY, API_VERSION = 1, 13

    def __init__(
        self,
        topics: Mapping[str, list[Wanted]],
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
        named = [
            (topic, [(n, at, size) for n, at, _, size in wanted]) for topic, wanted in self._topics.items()
        ]
        return FetchRequest(*self._limits, named).prepare(versions)

    def encode(self) -> bytes:
        parts = [_FETCH.pack(_UNKNOWN, *self._limits, 0, _UNKNOWN), counted(len(self._names))]
        for topic_id, topic in self._names.items():
            parts += topic_id, counted(len(self._topics[topic]))
            parts += [
                _WANTED.pack(number, _UNKNOWN, offset, _UNKNOWN if epoch is None else epoch, _UNKNOWN, size)
                for number, offset, epoch, size in self._topics[topic]
            ]
            parts.append(NO_TAGS)
        no_forgotten_topics = no_rack = counted(0)
        return b"".join([*parts, no_forgotten_topics, no_rack, NO_TAGS])

    def read_reply(self, frame: memoryview) -> Fetched:
        reply, answers = Cursor(frame), []
        (code,) = reply.read(_FETCHED)
        for _ in reply.count():
            topic = self._names[reply.read(_ID)[0]]
            for _ in reply.count():
                head = reply.read(_ANSWER)
                if frame[reply.at : (end := reply.at + len(_QUIET[0]))].tobytes() in _QUIET:
                    reply.at = end
                    answers.append(Answer(topic, *head))
                    continue
                aborted = [(reply.read(_ABORTED), reply.tags())[0] for _ in reply.count()]
                _replica, data, diverging = (
                    reply.read(_INT32),
                    reply.blob(),
                    reply.tags().get(_DIVERGING_EPOCH),
                )
                ends_at = _EPOCH_END.unpack_from(diverging)[0] if diverging else None
                answers.append(Answer(topic, head[0], head[1], head[2], aborted, data, ends_at))
            reply.tags()
        return Fetched(code, answers)

    @staticmethod
    def understood(reply: Any) -> Fetched:
        if isinstance(reply, Fetched):
            return reply
        answers = [
            Answer(topic, number, code, last_stable, rest[reply.API_VERSION >= 5] or (), data or b"")
            for topic, partitions in reply.topics
            for number, code, _, last_stable, *rest, data in partitions
        ]
        return Fetched(getattr(reply, "error_code", 0), answers)


class Produce(NamedTuple):
    transactional_id: str | None
    #: Each topic's batches, with their partitions.
    topics: Mapping[str, list[tuple[int, bytearray]]]
    wait_ms: int

    def prepare(self, versions: Versions) -> Any:
        """aiokafka would copy the batches at each level of its schema. They come last in all its versions."""
        request = ProduceRequest(self.transactional_id, _ALL_REPLICAS, self.wait_ms, []).prepare(versions)
        parts = [request.encode()[: -_INT32.size], _INT32.pack(len(self.topics))]
        for topic, batches in self.topics.items():
            parts += _INT16.pack(len(name := topic.encode())), name, _INT32.pack(len(batches))
            for partition, data in batches:
                parts += _BATCH.pack(partition, len(data)), data
        request.encode = lambda: b"".join(parts)
        return request
