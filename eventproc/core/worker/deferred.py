"""Deferred events: the copy that waits in a retry topic, and the event that the handler gets back.

Delivery, marks and sends know only the copy, at its offset in the retry topic. User code sees only the event.
"""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, cast

import msgspec

from eventproc.model.errors import ConfigurationError
from eventproc.model.events import EventData, ReturnedHeaders, compressible, returned_event

#: Always a copy's last header of this name. An earlier one is the producer's, and means nothing.
_HEADER = "eventproc.retry"
_FORMAT = 1


class _Versioned(msgspec.Struct):
    format: int


class Deferral(_Versioned):
    """The header's JSON."""

    # Of the original event.
    topic: str
    partition: int
    offset: int
    timestamp: int
    #: The attempt that is waiting.
    attempt: Annotated[int, msgspec.Meta(ge=2)]
    #: In epoch milliseconds, by the clock of the worker that deferred it.
    due: int
    #: The topic of the record that failed, which may be a copy too, and the generation of its checkpoint.
    source: tuple[str, int]
    #: That record's offset and timestamp.
    record: tuple[int, int]


_decode = msgspec.json.Decoder(Deferral).decode


def retry_copy(record: EventData, event: EventData, generation: int, now: int, delay: int) -> EventData:
    """`event` is the `record` as the handler saw it. Times are in milliseconds."""
    original = event.topic, int(event.partition_id), event.offset, event.timestamp
    source = (record.topic, generation), (record.offset, record.timestamp)
    header = msgspec.json.encode(Deferral(_FORMAT, *original, event.attempt + 1, now + delay, *source))
    return compressible(EventData(event.body, event.key, [*event.raw_headers, (_HEADER, header)], now))


def deferral_of(copy: EventData) -> Deferral:
    """Raises ConfigurationError if this release cannot read it."""
    data, where = copy.headers.get(_HEADER) or b"", f"offset {copy.offset} of retry topic {copy.topic!r}"
    try:
        if (version := msgspec.json.decode(data, type=_Versioned).format) == _FORMAT:
            return _decode(data)
    except ValueError:
        raise ConfigurationError(
            f"the record at {where} is no deferred event, and only the processor may write there: pass it "
            "with `eventproc checkpoints reset`"
        ) from None
    raise ConfigurationError(
        f"the event at {where} has format {version}, and this release reads format {_FORMAT}; "
        "upgrade eventproc"
    )


def restored(copy: EventData) -> EventData:
    """The event as it was first read, with its attempt."""
    was, pairs = deferral_of(copy), copy.raw_headers
    headers = ReturnedHeaders(pairs[: max(n for n, (name, _) in enumerate(pairs) if name == _HEADER)])
    headers.attempt, headers.record = was.attempt, copy
    return returned_event(headers, was.topic, str(was.partition), was.offset, was.timestamp)


def record_of(event: Any) -> Any:
    """What a mark on `event` stands for: the copy if it has come back, and otherwise itself."""
    if isinstance(event, EventData) and event.attempt > 1:
        return cast(ReturnedHeaders, event._headers).record  # noqa: SLF001
    return event


def with_restored_events(hook: Callable[..., Any], *, batched: bool) -> Callable[..., Any]:
    def on_thread(given: Any) -> Any:
        return hook([restored(copy) for copy in given] if batched else restored(given))

    async def on_loop(given: Any) -> Any:
        return await on_thread(given)

    return on_loop if inspect.iscoroutinefunction(hook) else on_thread
