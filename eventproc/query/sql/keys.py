"""Rewrites keys as other producers spell them into the bytes of their stream's or table's own format."""

import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any

from eventproc.model.keys import CANONICAL, Speller
from eventproc.model.registry.framing import HEADER_SIZE
from eventproc.model.serde import Serde, built_in
from eventproc.model.serde_forms import format_name
from eventproc.model.serdes import Serdes
from eventproc.model.text import decode_text
from eventproc.query.catalog.relations import Relation
from eventproc.query.catalog.types import TypeMismatchError
from eventproc.query.common.encoding import finite_json
from eventproc.query.common.producers import is_envelope, payload_of, read_framed, wants_payload
from eventproc.query.sql.coercion import coercer, matched
from eventproc.query.sql.formats import UNREADABLE, KeyCodec, NoColumnsError, codec_of, decode_exactly
from eventproc.query.sql.formats.codecs import key_layout
from eventproc.query.sql.formats.registered.framed import FRAMED, has_schema_id
from eventproc.query.sql.windowed import keeping_window

#: Returns None for a null key, and raises one of UNREADABLE.
Respell = Callable[[bytes], bytes | None]

_WIDTHS = {"INTEGER": 4, "BIGINT": 8, "DOUBLE": 8}
#: How a text key can start if it is more than its own text: JSON, a frame, or a struct's text.
_WRAPPED = b'"', b"{", b"\0", b"Struct{"
#: What Kafka Connect's StringConverter makes of a struct with one field.
_STRUCT_TEXT = re.compile(rb"Struct\{\w+=((?:(?!,\w+=).)*)\}", re.DOTALL)
_PRINTABLE = re.compile(rb"[ -~]+")
#: A JSON object in a STRING key becomes text, which must not depend on the order of its fields.
_spell = Speller(CANONICAL).json


def respeller(relation: Relation) -> Respell | None:
    """Return None if the relation's keys can be used as they are."""
    respell = _of_columns(relation)
    return respell and keeping_window(relation.window, respell)


def _of_columns(relation: Relation) -> Respell | None:
    if not relation.keys or not (relation.unwraps_keys or relation.has_foreign_json_keys):
        return None
    codec = codec_of(relation)
    read, write = codec.reader(), codec.writer()
    if relation.has_framed_keys:
        read = FRAMED[relation.key_format].reader(key_layout(relation))
        return lambda key: write(read(key))
    if not relation.unwraps_keys or codec.names or codec.format == "DELIMITED":
        return lambda key: None if (values := read(key)) is None else write(values)
    (kind,) = codec.types
    if (codec.format, kind.base) == ("KAFKA", "BYTES"):
        return None
    if kind.base == "STRING":
        return _of_text(codec)
    if codec.format == "KAFKA":
        return _of_binary_number(codec)
    read_one = _json_reader(codec)
    return lambda key: write((read_one(key),))


def state_key(relation: Relation) -> Respell | None:
    """Like `respeller`, with None also for a key that cannot be read, whose record is skipped."""
    if (respell := respeller(relation)) is None:
        return None

    def own(key: bytes) -> bytes | None:
        with suppress(*UNREADABLE):
            return respell(key)
        return None

    return own


def source_keys(relation: Relation) -> Serde[bytes]:
    """Keys stay as they are, but their schemas are fetched: a query can wait here with nothing to undo."""
    if not relation.has_framed_keys or not (own := state_key(relation)):
        return Serdes.bytes
    fetched = set[bytes]()

    def read(key: bytes) -> bytes:
        if (header := key[:HEADER_SIZE]) not in fetched and has_schema_id(header):
            own(key)
            fetched.add(header)
        return key

    return built_in(format_name(Serdes.bytes), bytes, read)


def framer(relation: Relation) -> Callable[[Any], Any]:
    """Return what gives one of the relation's own keys, or None, the schema id that its topic's keys have."""
    if not relation.has_framed_keys:
        return lambda key: key
    read, write = codec_of(relation).reader(), FRAMED[relation.key_format].writer(key_layout(relation))
    frame = keeping_window(relation.window, lambda key: write(read(key)))
    return lambda key: None if key is None else frame(key)


def escaper(relation: Relation) -> Callable[[bytes], bytes]:
    """Return a function that spells one of the relation's own keys so that `respeller` gives it back."""
    respell, read = respeller(relation), codec_of(relation).reader()
    if not respell or relation.key_format != "KAFKA":
        return framer(relation)
    is_text = relation.keys[0].type.base == "STRING"

    def escape(key: bytes) -> bytes:
        with suppress(ValueError):
            if respell(key) == key if is_text else _as_text(key) is None:
                return key
        return finite_json(read(key)[0]) if is_text else b'"%b"' % finite_json(read(key)[0])

    return escape


def _of_text(codec: KeyCodec) -> Respell:
    read, write, is_plain = _json_reader(codec), codec.writer(), codec.format == "KAFKA"

    def respell(key: bytes) -> bytes | None:
        if key.startswith(_WRAPPED):
            try:
                value = _unwrapped(key, bare=True)
            except ValueError:
                if key[0] == 0:
                    raise TypeMismatchError("it is binary, such as a number or Avro, and not text") from None
            else:
                if not is_plain or type(value) not in (dict, list):
                    return write((read(key),))
        if is_plain:
            return key
        with suppress(ValueError):
            if type(value := decode_exactly(key)) is not Decimal:  # which may not print as it was written
                return write((read(key),))
        return write((decode_text(key),))

    return respell


def _of_binary_number(codec: KeyCodec) -> Respell:
    read, write, width = _json_reader(codec), codec.writer(), _WIDTHS[codec.types[0].base]
    has_large_binary = False

    def respell(key: bytes) -> bytes | None:
        nonlocal has_large_binary
        if len(key) == width:
            if key[0] == 0:
                return key
            # The text 1234 is also the binary INTEGER 825,373,492. The other keys tell which is meant.
            if _as_text(key) is None:
                has_large_binary = key[0] != 0xFF or has_large_binary
                return key
            if has_large_binary:
                return key
        return write((read(key),))

    return respell


def _as_text(key: bytes) -> Any:
    """The number that a key spells in characters, or None."""
    if _PRINTABLE.fullmatch(key) and key == key.strip():
        with suppress(ValueError):
            if type(value := _unwrapped(key, bare=True)) in (int, Decimal):
                return value
            return int(value) if type(value) is str else None
    return None


def _json_reader(codec: KeyCodec) -> Callable[[bytes], Any]:
    (kind,) = codec.types
    coerce, fields = coercer(kind), [name for name, _ in kind.fields]
    binary = KeyCodec("KAFKA", codec.types).reader() if kind.base in _WIDTHS else None

    def read(key: bytes) -> Any:
        is_framed = any(key[:5]) and key[5:].isdigit()
        if binary and len(key) == _WIDTHS[kind.base] and key[0] in (0, 0xFF) and not is_framed:
            return binary(key)[0]
        value = _unwrapped(key, bare=not fields, names=[each.lower() for each in fields])
        if fields and type(value) is dict and value and value.keys().isdisjoint(matched(fields, value)):
            raise NoColumnsError(fields, list(value))
        return coerce(_spell(value) if kind.base == "STRING" and type(value) in (dict, list) else value)

    return read


def _unwrapped(key: bytes, *, bare: bool, names: list[str] | None = None) -> Any:
    """The value inside the key's frame and envelope, and with `bare`, inside an object of one field."""
    if bare and (found := _STRUCT_TEXT.fullmatch(key)):
        return decode_text(found[1])
    value = read_framed(decode_exactly, key)
    if is_envelope(value) and wants_payload(value, names or ()):
        value = payload_of(value, exact=True)
    inner = [*value.values()] if bare and type(value) is dict else []
    return inner[0] if len(inner) == 1 and type(inner[0]) not in (dict, list) else value
