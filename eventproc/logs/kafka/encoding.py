"""Encodes submitted events as Kafka record batches, and compresses those."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any

import google_crc32c
from aiokafka import codec as compressors
from aiokafka.record.default_records import DefaultRecordBatchBuilder

from eventproc.logs.base import SendCallback
from eventproc.logs.chain import ChainLink
from eventproc.logs.codec import codec, layout
from eventproc.model.connection import ConnectionSettings
from eventproc.model.errors import RefusedError
from eventproc.model.events import EventData, is_compressible
from eventproc.model.timing import clock

#: A producer id and its epoch.
ProducerId = tuple[int, int]

BATCH_BYTES = 256 << 10
#: Each codec's number in a batch's attributes. aiokafka's own levels for gzip and lz4 are the slowest ones.
_CODECS: dict[str, tuple[int, Callable[[bytes], Any]]] = {
    "gzip": (1, partial(compressors.gzip_encode, compresslevel=6)),
    "snappy": (2, compressors.snappy_encode),
    "lz4": (3, partial(compressors.lz4_encode, level=0)),
    "zstd": (4, compressors.zstd_encode),
}
#: Kafka's default for socket.request.max.bytes.
_KAFKA_REQUEST_BYTES = 100 << 20
#: An upper bound on a request's size, apart from the event and the client's ids.
_REQUEST_FRAME = 512


class Submission:
    """The events of one call of `Log.submit`."""

    __slots__ = ("at", "batched", "done", "events", "link", "offsets", "timestamp")

    def __init__(
        self, events: Sequence[EventData], done: SendCallback, link: ChainLink | None = None
    ) -> None:
        self.events = events
        self.link = link
        #: None once the outcome has been reported.
        self.done: SendCallback | None = done
        self.at = clock()
        self.timestamp = time.time_ns() // 1_000_000
        #: How many of the events are stored or in a batch.
        self.batched = 0
        #: Of those that are stored.
        self.offsets: Sequence[int | None] = ()

    def add_offsets(self, offsets: Sequence[int | None]) -> None:
        """Mostly one batch has all the events, and their offsets stay a range."""
        if not self.offsets:
            self.offsets = offsets
        elif isinstance(self.offsets, list):
            self.offsets += offsets
        else:
            self.offsets = [*self.offsets, *offsets]


class State(Enum):
    READY = auto()
    IN_FLIGHT = auto()
    STORED = auto()
    FAILED = auto()


class Batch:
    def __init__(
        self, plain: bytes | bytearray, parts: list[tuple[Submission, int]], end: int, count: int
    ) -> None:
        self.plain = plain
        #: Each submission in it, with the number of its events that are.
        self.parts = parts
        self.count = count
        #: The sequence number after its last, not wrapped.
        self.end = end
        self.state = State.READY
        #: The codec to use, and those that did not make it fit.
        self.codec: str | None = None
        self.tried: tuple[str | None, ...] = ()
        #: What to send. None until it has been compressed.
        self.data: bytes | bytearray | None = plain
        #: Whether all earlier batches were stored when it was last sent.
        self.sent_first = False
        #: The last answer: an error code or the request's failure, and the first offset, or -1.
        self.outcome: int | Exception = 0
        self.offset = -1

    @property
    def first_event(self) -> EventData:
        """Only of the oldest batch that is not stored."""
        submission = self.parts[0][0]
        return submission.events[len(submission.offsets)]

    def use_codec(self, codec: str) -> None:
        self.tried += (self.codec,)
        self.codec, self.data = codec, None

    def compress(self) -> None:
        """Any thread may call it. A batch that would not get smaller is left as it is."""
        assert self.codec
        number, encode = _CODECS[self.codec]
        records = bytes(encode(bytes(memoryview(self.plain)[layout.RECORDS_AT :])))
        if layout.RECORDS_AT + len(records) >= len(self.plain):
            self.data = self.plain
            return
        batch = layout.with_records(self.plain, records, number)
        checked = batch[layout.ATTRIBUTES_AT :]
        self.data = b"".join((batch[: layout.CRC_AT], google_crc32c.value(checked).to_bytes(4), checked))


def take_batch(
    waiting: deque[Submission],
    identity: ProducerId,
    sequence: int,
    *,
    transactional: bool,
    max_bytes: int,
    max_submissions: float,
) -> Batch:
    """Move events from `waiting` into a batch. An event larger than `max_bytes` gets a batch to itself.

    It ends before a submission that is to be dropped, which `PartitionQueue.drop` then finds first.
    """

    def offered() -> Iterator[tuple[Sequence[EventData], int, int]]:
        for number, submission in enumerate(waiting):
            if number and (number >= max_submissions or (submission.link and submission.link.dropped)):
                return
            yield submission.events, submission.batched, submission.timestamp

    data, count = codec.encode_batch(offered(), max_bytes, *identity, sequence % (1 << 31), transactional)
    parts: list[tuple[Submission, int]] = []
    left = count
    while left:  # only now, so that an exception above loses nothing
        submission = waiting[0]
        taken = min(left, len(submission.events) - submission.batched)
        parts.append((submission, taken))
        submission.batched, left = submission.batched + taken, left - taken
        if submission.batched == len(submission.events):
            waiting.popleft()
    return Batch(data, parts, sequence + count, count)


def max_event_bytes(settings: ConnectionSettings, transactional_id: str | None) -> int:
    """A broker answers too large a request by closing the connection, which looks like an outage."""
    ids = settings.client_id + (transactional_id or "")
    return (settings.max_request_bytes or _KAFKA_REQUEST_BYTES) - _REQUEST_FRAME - len(ids.encode())


def encoded_size(event: EventData) -> int:
    return int(DefaultRecordBatchBuilder.size_of(event.key, event.body, list(event.raw_headers)))


def check_sizes(
    settings: ConnectionSettings, topic: str, events: Iterable[EventData], transactional_id: str | None = None
) -> None:
    """Only for Event Hubs, whose limit is fixed."""
    if settings.max_request_bytes:
        limit = max_event_bytes(settings, transactional_id)
        for event in events:
            if (size := encoded_size(event)) > limit and not is_compressible(event):
                raise RefusedError(
                    f"nothing was sent: an event has {size:,} bytes with its key and headers, and Event "
                    f"Hubs takes {limit:,}; send less, or a reference to the data",
                    topic=topic,
                    event=event,
                )
