"""Events, as users build them and as handlers receive them."""

from abc import ABC
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from datetime import UTC, datetime, timedelta
from types import GenericAlias, MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, NoReturn, Protocol, cast, final

import msgspec
from msgspec.structs import force_setattr

from eventproc.model.checks import whole_number
from eventproc.model.decoders import JSON_VALUES, TEXT_KEYS, Decoder, Failed
from eventproc.model.errors import ConfigurationError
from eventproc.model.json_codec import ANY_JSON
from eventproc.model.serde import Serde, SerdeLike
from eventproc.model.serde_forms import optional_serde
from eventproc.model.text import decode_text, encode_text

if TYPE_CHECKING:  # type checkers bring this module along, and Python 3.11 has no defaults for these
    from typing_extensions import TypeVar

    V = TypeVar("V", covariant=True, default=Any)
    K = TypeVar("K", covariant=True, default=Any)
    _T = TypeVar("_T")
else:
    from typing import TypeVar

    V, K, _T = TypeVar("V", covariant=True), TypeVar("K", covariant=True), TypeVar("_T")

RawHeaders = Sequence[tuple[str, bytes | None]]
_Data = bytes | bytearray | memoryview | str | None
_Headers = Mapping[str, _Data] | Iterable[tuple[str, _Data]] | None

_strict_json = ANY_JSON.strict
#: A key or value that has not been decoded. It is itself again after pickling.
_UNREAD: Any = msgspec.UNSET

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def epoch_ms(moment: datetime) -> int:
    if not isinstance(moment, datetime) or moment.utcoffset() is None:
        raise ConfigurationError(
            f"expected a datetime with a time zone, such as datetime.now(UTC), not {moment!r}"
        )
    return (moment - EPOCH) // timedelta(milliseconds=1)


class Origin(NamedTuple):
    """Where events were read. Each reader has its own instance, so `is` tells which reader read an event."""

    topic: str
    partition_id: str
    #: How that reader's events are decoded.
    keys: Decoder | Failed = TEXT_KEYS
    values: Decoder | Failed = JSON_VALUES


_NOWHERE = Origin("", "")


class _Fields:
    # "| Any" marks what is None only before an event is sent, so that handlers need not check for it.
    __slots__ = ()

    body: bytes | None
    key: bytes | None
    offset: int | Any
    timestamp: int | Any
    _headers: RawHeaders
    _origin: Origin | None
    _value: Any
    _decoded_key: Any

    @property
    def value(self) -> Any:
        """The body as the `value_serde` reads it, or as JSON if there is none. None for a tombstone.

        It is decoded on first use, and kept. Raises `SerdeError` if it cannot be decoded.
        """
        if (value := self._value) is _UNREAD:
            if (body := self.body) is None:
                return None
            decoder = (self._origin or _NOWHERE).values
            try:
                value = decoder.read(body)
            except Exception as error:
                value = decoder.recover(body, error, self._place())
            force_setattr(self, "_value", value)  # type: ignore[arg-type]
        return value

    @property
    def decoded_key(self) -> Any:
        """Like `value`: the key as the `key_serde` reads it, or as text. None if there is no key."""
        if (decoded := self._decoded_key) is _UNREAD:
            if (key := self.key) is None:
                return None
            decoder = (self._origin or _NOWHERE).keys
            try:
                decoded = decoder.read(key)
            except Exception as error:
                decoded = decoder.recover(key, error, self._place())
            force_setattr(self, "_decoded_key", decoded)  # type: ignore[arg-type]
        return decoded

    @property
    def topic(self) -> str | Any:
        """The topic that the event was read from, or None if it was not read from a log."""
        return self._origin and self._origin.topic

    @property
    def partition_id(self) -> str | Any:
        """The partition that the event was read from, such as "0", or None if it was not read from a log."""
        return self._origin and self._origin.partition_id

    @property
    def headers(self) -> Mapping[str, bytes | None]:
        """The headers as a read-only mapping. If a name is repeated, its last value wins."""
        return MappingProxyType(dict(self._headers))

    @property
    def raw_headers(self) -> tuple[tuple[str, bytes | None], ...]:
        """The headers as (name, value) pairs, in order and with repeated names."""
        return tuple(self._headers)

    @property
    def enqueued_time(self) -> datetime | Any:
        """`timestamp` as a UTC datetime, or None if the event has no timestamp yet."""
        return None if self.timestamp is None else EPOCH + timedelta(milliseconds=self.timestamp)

    @property
    def attempt(self) -> int:
        """1, or one more for each time that a failure policy has deferred the event."""
        return getattr(self._headers, "attempt", 1)

    def text(self) -> str | Any:
        """The body decoded as UTF-8, or None for a tombstone."""
        return None if self.body is None else decode_text(self.body)

    def json(self) -> Any:
        """The body as `json.loads` reads it, or None for a tombstone. Raises ValueError if it is not JSON."""
        try:
            return None if self.body is None else _strict_json(self.body)
        except ValueError:
            pass
        return ANY_JSON.lenient(cast(bytes, self.body))

    def __repr__(self) -> str:
        # Bodies, keys and headers can hold personal data, and reprs end up in logs.
        size = "tombstone" if self.body is None else f"{len(self.body)} bytes"
        return f"<EventData {size}{self._place()}>"

    def _place(self) -> str:
        return f" at {self.topic}/{self.partition_id} offset {self.offset}" if self._origin else ""


class _Encoded(_Fields):
    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        """A serde's functions cannot be pickled, so what they make of the event goes in their place."""
        origin = self._origin or _NOWHERE
        value, values = self._result("value", self._value, origin.values)
        key, keys = self._result("decoded_key", self._decoded_key, origin.keys)
        place = self._origin and (origin.topic, origin.partition_id)
        stored = self.body, self.key, self.offset, self.timestamp, self._headers
        return _unpickled, (stored, place, keys, values, value, key)

    def _result(self, name: str, held: object, decoder: object) -> tuple[object, Failed | None]:
        if decoder is JSON_VALUES or decoder is TEXT_KEYS:
            return held, None
        try:
            return getattr(self, name), None
        except Exception as error:
            return _UNREAD, Failed(error)

    def __deepcopy__(self, memo: dict[int, object]) -> "_Event":
        stored = self.body, self.key, self.offset, self.timestamp, tuple(self._headers)
        memo[id(self)] = copy = _Event(*stored, self._origin and Origin(*self._origin))
        force_setattr(copy, "_value", deepcopy(self._value, memo))
        force_setattr(copy, "_decoded_key", deepcopy(self._decoded_key, memo))
        return copy


def _unpickled(
    stored: Any, place: tuple[str, str] | None, keys: Failed | None, values: Failed | None, *decoded: Any
) -> "_Event":
    body, key, offset, timestamp, headers = stored
    origin = place and Origin(*place, keys or TEXT_KEYS, values or JSON_VALUES)
    return _Event(body, key, offset, timestamp, headers, origin, *decoded)


class _Event(_Encoded, msgspec.Struct, frozen=True, gc=False, eq=False):
    """What an EventData is at run time: a struct is built in C, but cannot have its own constructor."""

    body: bytes | None
    key: bytes | None
    offset: int | None
    timestamp: int | None
    _headers: RawHeaders
    _origin: Origin | None
    _value: Any = _UNREAD
    _decoded_key: Any = _UNREAD


class Details(Protocol):
    def of(self, offset: int) -> tuple[int, RawHeaders]:
        """The timestamp and the headers of the event at this offset."""

    def peek_timestamp(self, offset: int) -> int:
        """Unlike `of`, it keeps nothing, and does not make the log build later events in full."""


class _LeanEvent(_Encoded, msgspec.Struct, frozen=True, gc=False, eq=False):
    """An EventData whose rarely read fields cost nothing until they are read."""

    body: bytes | None
    key: bytes | None
    offset: int
    _origin: Origin
    _details: Details
    _value: Any = _UNREAD
    _decoded_key: Any = _UNREAD

    @property
    def timestamp(self) -> int:  # type: ignore[override]
        return self._details.of(self.offset)[0]

    @property
    def _headers(self) -> RawHeaders:  # type: ignore[override]
        return self._details.of(self.offset)[1]

    @property
    def attempt(self) -> int:
        return 1


class Unencoded(_Fields, msgspec.Struct, frozen=True, eq=False):
    """What `EventData.of` makes. A send replaces it with an event that has bytes."""

    _value: Any
    _decoded_key: Any
    timestamp: int | None
    _headers: RawHeaders
    value_serde: Serde[Any] | None
    key_serde: Serde[Any] | None
    offset: None = None
    _origin: None = None

    @property
    def body(self) -> NoReturn:  # type: ignore[override]
        # Not None, which would pass for a tombstone.
        raise ConfigurationError(
            "an event from EventData.of has no bytes until it is sent: read its value and decoded_key"
        )

    key = body

    def holding(self, value: object, key: object) -> "Unencoded":
        return msgspec.structs.replace(self, _value=value, _decoded_key=key)

    def __repr__(self) -> str:
        return f"<EventData of a {type(self._value).__name__}>"


class SomeUnencoded(list["EventData"]):
    """Flags a list that has an `Unencoded` in it, so that other sends need not look through theirs."""

    __slots__ = ()


@final
class EventData(_Fields, ABC, Generic[V, K]):
    """One immutable event (a Kafka record), to send or as received.

    Example: `EventData('{"total": 5}', key="ann", headers={"source": "web"})`.

    Args:
        body: Bytes, or text to encode as UTF-8. None makes a tombstone.
        key: Bytes or text. Events with the same key go to the same partition.
        headers: A mapping, or (name, value) pairs. Values are bytes, text or None.
        timestamp: Epoch milliseconds, or a datetime with a time zone. Defaults to the time of sending.

    The attributes `body` and `key` are bytes or None, and `timestamp` is epoch milliseconds. `topic`,
    `partition_id` and `offset` are None on an event that was not read from a log.

    `EventData[Order]` tells a type checker what `value` is, and `EventData[Order, int]` also `decoded_key`.
    """

    __slots__ = ()

    if TYPE_CHECKING:

        @property
        def value(self) -> V: ...

        @property
        def decoded_key(self) -> K: ...

    else:
        __class_getitem__ = classmethod(GenericAlias)  # Generic's would insist on both types

    def __new__(
        cls,
        body: _Data,
        key: _Data = None,
        headers: _Headers = None,
        timestamp: int | datetime | None = None,
    ) -> "EventData":
        # With the compiled codec, its `new_event` takes the calls that pass only bytes.
        if cls is not EventData:
            raise ConfigurationError("EventData cannot be subclassed; write a function that returns one")
        if (
            headers is None
            and timestamp is None
            and type(body) is bytes
            and (type(key) is bytes or key is None)
        ):
            return make_event(body, key, None, None, (), None)
        timestamp = None if timestamp is None else _milliseconds(timestamp)
        pairs = () if headers is None else _header_pairs(headers)
        return make_event(_bytes("body", body), _bytes("key", key), None, timestamp, pairs, None)

    @staticmethod
    def of(
        value: _T,
        key: object = None,
        headers: _Headers = None,
        timestamp: int | datetime | None = None,
        *,
        value_serde: SerdeLike[Any] | None = None,
        key_serde: SerdeLike[Any] | None = None,
    ) -> "EventData[_T]":
        """Return an event whose value and key are encoded when it is sent, by the sender's serdes.

        Example: `await client.send(EventData.of(order, key=order.customer))`. With no serdes, the value
        becomes JSON, and the key must be text or bytes. A value of None makes a tombstone. `value_serde` and
        `key_serde` take the place of the sender's, as for a topic that holds another type.
        """
        event = Unencoded(
            value,
            key,
            None if timestamp is None else _milliseconds(timestamp),
            () if headers is None else _header_pairs(headers),
            optional_serde("value_serde", value_serde),
            optional_serde("key_serde", key_serde),
        )
        return cast("EventData[_T]", event)


EventData.register(_Event)
EventData.register(_LeanEvent)
EventData.register(Unencoded)
_Event.__name__ = _LeanEvent.__name__ = Unencoded.__name__ = "EventData"  # the name in error messages
_KINDS: tuple[type, ...] = _Event, _LeanEvent
_LAST_MS = epoch_ms(datetime.max.replace(tzinfo=UTC))

#: Builds an event from (body, key, offset, timestamp, headers, origin), unchecked. For logs.
make_event = cast(
    Callable[[bytes | None, bytes | None, int | None, int | None, RawHeaders, Origin | None], EventData],
    _Event,
)
#: The same from (body, key, offset, origin, details).
make_lean_event = cast(Callable[[bytes | None, bytes | None, int, Origin, Details], EventData], _LeanEvent)


class _CompressibleHeaders(tuple[tuple[str, bytes | None], ...]):
    """Flags an event by the type of its headers, so that no other event pays for a field."""

    __slots__ = ()


def compressible(event: EventData) -> EventData:
    """Copy an event to send it again. It may have fitted only compressed, so a log may compress it."""
    return make_event(
        event.body, event.key, None, event.timestamp, _CompressibleHeaders(event.raw_headers), None
    )


def is_compressible(event: EventData) -> bool:
    return isinstance(event._headers, _CompressibleHeaders)  # noqa: SLF001


class ReturnedHeaders(tuple[tuple[str, bytes | None], ...]):
    """The headers of an event that was deferred, which carry the rest for the same reason."""

    attempt: int
    #: Its copy in the retry topic.
    record: EventData


def returned_event(headers: ReturnedHeaders, topic: str, partition: str, offset: int, time: int) -> EventData:
    copy = headers.record
    origin = cast(Origin, copy._origin)._replace(topic=topic, partition_id=partition)  # noqa: SLF001
    return make_event(copy.body, copy.key, offset, time, headers, origin)


def peek_timestamp(event: EventData) -> int:
    """For a rare look at a received event, which must not slow down those that follow."""
    details: Details | None = getattr(event, "_details", None)
    return details.peek_timestamp(event.offset) if details else event.timestamp


def event_list(events: EventData | Iterable[EventData]) -> list[EventData]:
    """Check what a user passes to a send, and return it as a new list, which may be `SomeUnencoded`."""
    if type(events) in _KINDS:
        return [events]  # type: ignore[list-item]
    batch: list[Any] = [events]
    if type(batch[0]) is Unencoded:
        return SomeUnencoded(batch)
    if isinstance(events, Iterable) and not isinstance(batch[0], str | bytes | dict):
        batch = list(events)
    for kind in (kinds := set(map(type, batch))):
        if not issubclass(kind, EventData):
            raise ConfigurationError(
                f"send takes EventData, not {kind.__name__}: wrap each body in EventData(body), or each "
                "value in EventData.of(value)"
            )
    return SomeUnencoded(batch) if Unencoded in kinds else batch


def forget_decoded(events: Iterable[Any]) -> None:
    """A handler may have changed the values before it failed, so its retry must get fresh ones."""
    for event in events:
        force_setattr(event, "_value", _UNREAD)
        force_setattr(event, "_decoded_key", _UNREAD)


def _milliseconds(timestamp: int | datetime) -> int:
    number = epoch_ms(timestamp) if isinstance(timestamp, datetime) else timestamp
    whole_number("timestamp (epoch milliseconds)", number, 0, _LAST_MS)
    return number


def _bytes(name: str, value: object) -> bytes | None:
    if value is None or type(value) is bytes:
        return value
    if isinstance(value, str):
        return encode_text(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    raise ConfigurationError(
        f"an event's {name} must be bytes, str or None, not {type(value).__name__}; "
        "encode it first, with json.dumps() or str() for example, or use EventData.of"
    )


def _header_pairs(headers: object) -> RawHeaders:
    wrong = "headers must be a mapping, or a list of (name, value) pairs, and their names must be str"
    items = headers.items() if isinstance(headers, Mapping) else headers
    if not isinstance(items, Iterable):
        raise ConfigurationError(wrong)
    pairs = []
    for item in items:
        match item:
            case (str(name), value):
                if not name.isascii() and any("\ud800" <= char <= "\udfff" for char in name):
                    raise ConfigurationError(f"header name {name!r} is not valid UTF-8: remove its surrogate")
                pairs.append((name, _bytes(f"header {name!r}", value)))
            case _:
                raise ConfigurationError(wrong)
    return pairs
