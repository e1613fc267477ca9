"""Metadata v10 and Fetch v13, which aiokafka lacks. Older brokers get aiokafka's own versions.

They carry topic ids, which show that a topic was recreated, and leader epochs, which show a truncation.
"""

from collections.abc import Iterator, Mapping, Sequence
from io import BytesIO
from typing import Any, NamedTuple

from aiokafka.protocol.api import RequestStruct, Response
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.types import (
    Boolean,
    CompactArray,
    CompactBytes,
    CompactString,
    Int8,
    Int16,
    Int32,
    Int64,
    Schema,
)

READ_COMMITTED = 1
_NO_ID = bytes(16)
_UNKNOWN = -1
_Versions = Mapping[int, tuple[int, int]]


class _Uuid:
    @staticmethod
    def encode(value: bytes) -> bytes:
        return value

    @staticmethod
    def decode(data: BytesIO) -> bytes:
        return data.read(len(_NO_ID))


def _struct(*tagged: tuple[int, str, Any], **fields: Any) -> Any:
    return Schema(*fields.items(), tagged_fields=tagged)


def _structs(*tagged: tuple[int, str, Any], **fields: Any) -> Any:
    return CompactArray(_struct(*tagged, **fields))


_TEXT, _NUMBERS = CompactString("utf-8"), CompactArray(Int32)


class _MetadataReply(Response):  # type: ignore[misc]
    API_KEY, API_VERSION = 3, 10
    SCHEMA = _struct(
        throttle_ms=Int32,
        brokers=_structs(node=Int32, host=_TEXT, port=Int32, rack=_TEXT),
        cluster_id=_TEXT,
        controller_id=Int32,
        topics=_structs(
            code=Int16,
            name=_TEXT,
            id=_Uuid,
            internal=Boolean,
            partitions=_structs(
                code=Int16,
                number=Int32,
                leader=Int32,
                epoch=Int32,
                replicas=_NUMBERS,
                isr=_NUMBERS,
                offline=_NUMBERS,
            ),
            operations=Int32,
        ),
        operations=Int32,
    )


class _Metadata(RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION, RESPONSE_TYPE = 3, 10, _MetadataReply
    SCHEMA = _struct(
        topics=_structs(id=_Uuid, name=_TEXT), create=Boolean, cluster_operations=Boolean, operations=Boolean
    )


class _FetchReply(Response):  # type: ignore[misc]
    API_KEY, API_VERSION = 1, 13
    SCHEMA = _struct(
        throttle_ms=Int32,
        error_code=Int16,
        session=Int32,
        topics=_structs(
            id=_Uuid,
            partitions=_structs(
                (0, "diverging", _struct(epoch=Int32, end=Int64)),
                number=Int32,
                code=Int16,
                high_watermark=Int64,
                last_stable=Int64,
                first=Int64,
                aborted=_structs(producer=Int64, first=Int64),
                replica=Int32,
                data=CompactBytes,
            ),
        ),
    )


class _Fetch(RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION, RESPONSE_TYPE = 1, 13, _FetchReply
    SCHEMA = _struct(
        replica=Int32,
        wait_ms=Int32,
        min_bytes=Int32,
        max_bytes=Int32,
        isolation=Int8,
        session=Int32,
        session_epoch=Int32,
        topics=_structs(
            id=_Uuid,
            partitions=_structs(
                number=Int32, epoch=Int32, offset=Int64, last_epoch=Int32, first=Int64, max_bytes=Int32
            ),
        ),
        forgotten=_structs(id=_Uuid, partitions=_NUMBERS),
        rack=_TEXT,
    )


def _serves(versions: _Versions, request: Any) -> bool:
    oldest, newest = versions.get(request.API_KEY, (0, 0))
    return bool(oldest <= request.API_VERSION <= newest)


class Describe(NamedTuple):
    """Asks for one topic's metadata, and never creates it."""

    topic: str

    def prepare(self, versions: _Versions) -> Any:
        if _serves(versions, _Metadata):
            return _Metadata([(_NO_ID, self.topic)], False, False, False)
        return MetadataRequest([self.topic], allow_auto_topic_creation=False).prepare(versions)

    @staticmethod
    def read(reply: Any) -> tuple[int, bytes | None, dict[int, int]]:
        """Return the error code, the topic's id and each partition's leader."""
        if isinstance(reply, _MetadataReply):
            code, _, topic_id, _, partitions, _ = reply.topics[0]
        else:
            (code, *_, partitions), topic_id = reply.topics[0], _NO_ID
        return (
            code,
            None if topic_id == _NO_ID else topic_id,
            {number: node for _, number, node, *_ in partitions},
        )


class Wanted(NamedTuple):
    partition: int
    offset: int
    #: The leader epoch of the event before `offset`.
    last_epoch: int | None
    max_bytes: int


class Answer(NamedTuple):
    topic: str
    partition: int
    code: int
    last_stable: int
    aborted: Sequence[tuple[int, int]] | None
    data: bytes | None
    #: If set, the leader's log does not have `last_epoch` as asked, and has no data for us.
    epoch_ends_at: int | None


class Fetch(NamedTuple):
    topics: Mapping[str, list[Wanted]]
    ids: Mapping[str, bytes | None]
    wait_ms: int
    max_bytes: int

    def prepare(self, versions: _Versions) -> Any:
        limits = self.wait_ms, 1, self.max_bytes, READ_COMMITTED
        if not (_serves(versions, _Fetch) and all(self.ids.values())):
            named = [
                (topic, [(each.partition, each.offset, each.max_bytes) for each in wanted])
                for topic, wanted in self.topics.items()
            ]
            return FetchRequest(*limits, named).prepare(versions)
        topics = [
            (
                self.ids[topic],
                [
                    (number, _UNKNOWN, offset, _UNKNOWN if epoch is None else epoch, _UNKNOWN, size)
                    for number, offset, epoch, size in wanted
                ],
            )
            for topic, wanted in self.topics.items()
        ]
        return _Fetch(_UNKNOWN, *limits, 0, _UNKNOWN, topics, [], "")

    def read(self, reply: Any) -> Iterator[Answer]:
        if isinstance(reply, _FetchReply):
            names = {topic_id: topic for topic, topic_id in self.ids.items()}
            for topic_id, partitions in reply.topics:
                for number, code, _, last_stable, _, aborted, _, data, diverging in partitions:
                    yield Answer(
                        names[topic_id], number, code, last_stable, aborted, data, diverging and diverging[1]
                    )
            return
        for topic, partitions in reply.topics:
            for number, code, _, last_stable, *rest, data in partitions:
                yield Answer(topic, number, code, last_stable, rest[reply.API_VERSION >= 5], data, None)
