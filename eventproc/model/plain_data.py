"""The default format of stores and repartition topics, which round-trips Python's built-in data types.

A string is written as UTF-8, so that string keys go to the same partitions as with `Serdes.text`. Anything
else is the byte FF, which never starts UTF-8, and then MessagePack with an extension for each type it lacks.
"""

import re
from collections import Counter
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any, Generic, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

from msgspec import msgpack

from eventproc.model.errors import SerdeError
from eventproc.model.text import decode_text, encode_text

K = TypeVar("K")

MAX_DEPTH = 64
_PACKED = b"\xff"
_NATIVE_TYPES = {str, bytes, float, bool, type(None)}


class Windowed(NamedTuple, Generic[K]):
    """The key of a windowed result: the record key, and the window's bounds in epoch milliseconds."""

    key: K
    start: int
    end: int


#: By extension code, which is stored: the type, a function to a simpler value, and a function back.
_EXTENSIONS: dict[int, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    1: (tuple, list, tuple),
    2: (set, list, set),
    3: (frozenset, list, frozenset),
    4: (Counter, dict, Counter),
    5: (int, hex, lambda text: int(text, 16)),
    6: (Decimal, str, Decimal),
    7: (datetime, datetime.isoformat, datetime.fromisoformat),
    8: (date, date.isoformat, date.fromisoformat),
    9: (
        timedelta,
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: timedelta(*parts),
    ),
    10: (UUID, str, UUID),
    11: (Windowed, list, lambda parts: Windowed(*parts)),
    12: (dict, lambda entries: list(map(list, entries.items())), dict),  # if not all its keys are text
    15: (time, time.isoformat, time.fromisoformat),
}
_CODES = {kind: code for code, (kind, _, _) in _EXTENSIONS.items()}
#: For text with half a surrogate pair, which MessagePack's strings cannot hold.
TEXT_CODE = 13
#: For a datetime that its ISO text does not describe in full.
_ZONED_CODE = 14
PLAIN_TYPES = frozenset(_NATIVE_TYPES | {list, *_CODES})
_SURROGATE = re.compile("[\ud800-\udfff]")


class _UnpairedText:
    """Wraps such text until it is packed, since an Ext cannot be a dict's key."""

    def __init__(self, text: str) -> None:
        self.text = text


def _as_extension(value: object) -> msgpack.Ext:
    if not isinstance(value, _UnpairedText):
        raise TypeError(f"a {type(value).__name__} cannot be stored")
    return msgpack.Ext(TEXT_CODE, encode_text(value.text))


def packer(**options: Any) -> Callable[[Any], bytes]:
    """Return a MessagePack encoder for lists, dicts and scalars that also accepts unpaired surrogates."""
    strict = msgpack.Encoder(enc_hook=_as_extension, **options).encode

    def pack(value: Any) -> bytes:
        try:
            return strict(value)
        except UnicodeEncodeError:
            return strict(_wrap_unpaired(value))

    return pack


def _wrap_unpaired(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_wrap_unpaired, value))
    if isinstance(value, dict):
        return dict(zip(map(_wrap_unpaired, value), map(_wrap_unpaired, value.values()), strict=True))
    return _UnpairedText(value) if isinstance(value, str) and _SURROGATE.search(value) else value


_pack, _pack_strictly = packer(), msgpack.Encoder().encode


def _from_extension(code: int, data: memoryview) -> Any:
    if code == TEXT_CODE:
        return decode_text(bytes(data))
    if code == _ZONED_CODE:
        return _from_zoned(*_unpack(data))
    if code not in _EXTENSIONS:
        raise SerdeError(f"this data has the unknown type {code}; upgrade eventproc")
    return _EXTENSIONS[code][2](_unpack(data))


_unpack: Callable[[Any], Any] = msgpack.Decoder(ext_hook=_from_extension).decode


def encode(value: Any) -> bytes:
    try:
        if type(value) is str:
            return value.encode()
        return _PACKED + _pack_strictly(_simplified(value, MAX_DEPTH))
    except UnicodeEncodeError:  # half a surrogate pair
        return encode_text(value) if type(value) is str else _PACKED + _pack(_simplified(value, MAX_DEPTH))


def encode_marked(value: Any) -> bytes:
    """Like `encode`, but even a string starts with the byte FF, which `is_marked` looks for."""
    return _PACKED + _pack(_simplified(value, MAX_DEPTH))


def is_marked(data: bytes) -> bool:
    return data[:1] == _PACKED


def decode(data: bytes) -> Any:
    return _unpack(data[1:]) if data[:1] == _PACKED else decode_text(data)


def _simplified(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind in _NATIVE_TYPES or (kind is int and -(1 << 63) <= value < 1 << 63):
        return value
    if not depth:
        raise SerdeError(f"a value is nested more than {MAX_DEPTH} deep; flatten it, or pass a serde")
    if kind is list:
        return [each if type(each) in _NATIVE_TYPES else _simplified(each, depth - 1) for each in value]
    if kind is dict and all(type(name) is str for name in value):
        return {name: _simplified(each, depth - 1) for name, each in value.items()}
    if kind not in _CODES:
        raise SerdeError(
            "without a serde, or with Serdes.json, only built-in data types can be stored or repartitioned, "
            f"and not a {kind.__name__}: give that step a key_serde or value_serde, such as "
            f"Serdes.of({kind.__name__})"
        )
    if kind is datetime and (zoned := _as_zoned(value)):
        return msgpack.Ext(_ZONED_CODE, _pack(zoned))
    if kind is time and value.tzinfo and value.utcoffset() is None:
        raise SerdeError("a time would come back without its time zone: use a datetime, or a fixed offset")
    simple = _simplified(_EXTENSIONS[code := _CODES[kind]][1](value), depth - 1)
    if kind is set or kind is frozenset:  # sorted, so that equal keys have equal bytes
        simple.sort(key=_pack)
    return msgpack.Ext(code, _pack(simple))


def has_changing_offset(moment: datetime) -> bool:
    """Whether adding to it can give another UTC offset."""
    zone = moment.tzinfo
    # pytz gives each datetime a tzinfo whose offset is fixed, though it does not say so.
    return zone is not None and zone.utcoffset(None) is None and not hasattr(zone, "localize")


def _as_zoned(moment: datetime) -> list[Any] | None:
    """Return its ISO text, fold, zone and offset's name, or None if the text alone says it all."""
    zone = moment.tzinfo
    if isinstance(zone, ZoneInfo) and zone.key:
        return [moment.isoformat(), moment.fold, zone.key, None]
    if has_changing_offset(moment):
        raise SerdeError(
            f"a datetime would come back without its time zone, a {type(zone).__name__}: use "
            "zoneinfo.ZoneInfo, or convert it with astimezone(UTC)"
        )
    name = None
    if type(zone) is timezone and zone is not UTC and str(zone) != str(timezone(zone.utcoffset(None))):
        name = str(zone)
    return [moment.isoformat(), moment.fold, None, name] if moment.fold or name else None


def _from_zoned(text: str, fold: int, zone: str | None, name: str | None) -> datetime:
    moment = datetime.fromisoformat(text).replace(fold=fold)
    if zone:
        return moment.replace(tzinfo=ZoneInfo(zone))
    return moment.replace(tzinfo=timezone(moment.utcoffset() or timedelta(), name)) if name else moment
