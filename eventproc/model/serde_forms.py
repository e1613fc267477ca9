"""The forms that a serde takes for keys and for state, and the serdes that apply where none is given."""

# Serde is public, so the rest of eventproc reaches its private fields through the functions in this module.
# ruff: noqa: SLF001

import re
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import msgpack

from eventproc.model import plain_data
from eventproc.model.errors import ConfigurationError, RegistryError, SerdeError, summary
from eventproc.model.json_codec import encode_json, may_hold_non_finite, unchecked_json
from eventproc.model.keys import KeyFormat, Speller
from eventproc.model.serde import CUSTOM, FastPath, Serde, SerdeLike, built_in, checked
from eventproc.model.text import encode_text

T = TypeVar("T")

#: In the name of a format. They do not change how a key is written.
_KEY_FIELDS = re.compile(r" \(.*?\)")


def fast_json(write: Callable[[Any], bytes], read: Callable[[bytes], Any]) -> FastPath[Any]:
    return FastPath(write, read, (ValueError,), loses_nan=True)


def _readably(text: Callable[[str], bytes], json: Callable[[Any], bytes]) -> Callable[[Any], bytes]:
    def write(value: Any) -> bytes:
        if type(value) is str:
            return text(value)
        return value if type(value) is bytes else json(value)

    return write


#: The default for stores and repartition topics, where no serde was given or inherited.
PLAIN_DATA: Serde[Any] = built_in("plain data", plain_data.encode, plain_data.decode)
#: The default for sinks: bytes and text as they are, and everything else as JSON. It reads back as bytes.
READABLE: Serde[Any] = built_in(
    "readable",
    _readably(encode_text, encode_json),
    bytes,
    fast_json(_readably(str.encode, unchecked_json), bytes)._replace(raw=True),
)


def _plain_key_writer(speller: Speller) -> Callable[[Any], bytes]:
    encode, spell = plain_data.encode, speller.plain

    def write(key: Any) -> bytes:
        if type(key) is not str:
            return encode(spell(key))
        try:
            return key.encode()
        except UnicodeEncodeError:
            return encode(key)

    return write


PLAIN_DATA._write_key = _plain_key_writer
READABLE._write_key = lambda speller: _readably(encode_text, lambda key: encode_json(speller.json(key)))


def for_stored_keys(serde: Serde[T]) -> Serde[T]:
    """Return the serde for keys in a store or a repartition topic, where no schema's id tells them apart."""
    return serde._schemas.stored(PLAIN_DATA, key=True) if serde._schemas else serde


def for_keys(serde: Serde[T], form: KeyFormat) -> Serde[T]:
    """Return the serde that writes keys: the same format, in which equal keys have equal bytes."""
    return spelled(serde, Speller(form))


def spelled(serde: Serde[T], speller: Speller) -> Serde[T]:
    if serde._write_key is None:
        return serde
    write = serde._write_key(speller)
    return built_in(
        serde._format, write, serde.deserialize, serde._fast._replace(write=write, loses_nan=False)
    )


def respeller(serde: Serde[Any], form: KeyFormat) -> Callable[[bytes], bytes] | None:
    """Return a function from any producer's bytes of a key to those in a store, if they can differ."""
    if serde._write_key is None and serde._schemas is None:
        return None
    read, write = serde.deserialize, for_keys(for_stored_keys(serde), form).serialize

    def respell(data: bytes) -> bytes:
        try:
            return write(read(data))
        except RegistryError:
            raise
        except Exception:  # which whoever decodes the record reports
            return data

    return respell


def for_state(serde: Serde[T]) -> Serde[T]:
    """Return the serde for values in a store or a repartition topic, which come back as they went in."""
    if serde._schemas:
        serde = serde._schemas.stored(PLAIN_DATA, key=False)
    if serde._exact:
        serde._exact._inexact = serde
    return serde._exact or serde


def for_counting(serde: Serde[T]) -> Serde[T]:
    """Undo `for_state`, to write values that nobody will look at. `serde` can still read them."""
    return serde._inexact or serde


def with_check(serde: Serde[T] | None) -> Serde[T] | None:
    """For a serde that the user wrote for other values: in state, it refuses those that it would change."""
    if serde is None or not is_custom(serde):
        return serde
    same = built_in(serde._format, serde.serialize, serde.deserialize)
    same._user_function, same._exact = serde._user_function, checked(serde, serde.serialize)
    return same


def is_custom(serde: Serde[Any]) -> bool:
    """Whether it calls the user's functions."""
    return CUSTOM in _KEY_FIELDS.sub("", serde._format)


def pair_serde(first: Serde[Any], second: Serde[Any]) -> Serde[tuple[Any, Any]]:
    """Return a serde for pairs, of which either part may be None."""
    serdes = first, second

    def write(pair: tuple[Any, Any]) -> bytes:
        return msgpack.encode(
            [None if it is None else s.serialize(it) for s, it in zip(serdes, pair, strict=True)]
        )

    def read(data: bytes) -> Any:
        parts = msgpack.decode(data, type=tuple[bytes | None, bytes | None])
        return tuple(None if it is None else s.deserialize(it) for s, it in zip(serdes, parts, strict=True))

    return built_in(f"pairs of {first._format} and {second._format}", write, read)


def optional_serde(name: str, given: SerdeLike[T] | None) -> Serde[T] | None:
    return None if given is None else required_serde(name, given)


def required_serde(name: str, given: SerdeLike[T]) -> Serde[T]:
    if isinstance(given, Serde):
        return given
    if isinstance(given, tuple) and len(given) == 2:
        return Serde(*given)
    raise ConfigurationError(
        f"{name} must be one of Serdes, such as Serdes.json or Serdes.of(YourClass), or a pair of functions "
        f"(serialize, deserialize), and not a {type(given).__name__}"
    )


def same_partitioning(one: Serde[Any] | None, other: Serde[Any] | None) -> bool:
    """Whether equal keys, written by these two, land in the same partition."""
    if one is None or other is None:
        return False
    if is_custom(one):
        return one._format == other._format and one._user_function == other._user_function
    formats = {_KEY_FIELDS.sub("", each._format) for each in (one, other)}
    return len(formats) == 1 or formats == {"text", "plain data"}


def layout_of(kind: str, key_serde: Serde[Any], value_serde: Serde[Any]) -> str:
    """Describe the format of a store or an internal topic. The text is stored, so it must not change."""
    return f"{kind} of {key_serde._format} to {value_serde._format}"


def format_name(serde: Serde[Any]) -> str:
    return serde._format


def fast_path(serde: Serde[T]) -> FastPath[T]:
    return serde._fast


def number_format(serde: Serde[Any]) -> str | None:
    return serde._number


def serialize_error(serde: Serde[Any], value: object, what: str, cause: Exception) -> Exception:
    if serde._schemas and isinstance(cause, RegistryError | ConfigurationError):  # not the record's fault
        kind = RegistryError if isinstance(cause, RegistryError) else ConfigurationError
        return kind(f"cannot write {what}: {cause}")
    if isinstance(cause, SerdeError):
        return SerdeError(f"cannot write {what}: {cause}")
    return SerdeError(
        f"cannot write {what}, of type {type(value).__name__}, as {serde._format} ({cause}); convert it "
        "first, or pass another serde, to this step or to the stream or table that it reads or joins"
    )


def encoder(serde: Serde[T], what: str) -> Callable[[T], bytes]:
    """Return `serde.serialize`, with errors that name `what` was being written."""
    write, _, fallback_errors, loses_nan, raw = serde._fast

    def encode(value: Any) -> bytes:
        if raw and type(value) is bytes:
            return value
        try:
            try:
                data = write(value)
            except fallback_errors:
                return serde.serialize(value)
            if loses_nan and data.rpartition(b"null")[1] and may_hold_non_finite(value):
                return serde.serialize(value)
            return data
        except Exception as error:
            raise serialize_error(serde, value, what, error) from error

    return encode


def state_decoder(serde: Serde[T]) -> Callable[[bytes], T]:
    """Return `serde.deserialize` for stored state.

    It raises ConfigurationError, so that no failure policy skips the current record for a fault in the state.
    """
    _, read, fallback_errors, _, _ = serde._fast

    def decode(data: bytes) -> T:
        try:
            try:
                return read(data)
            except fallback_errors:
                return serde.deserialize(data)
        except RegistryError:  # a global table keeps its topic's own values
            raise
        except Exception as error:
            raise ConfigurationError(
                f"stored state cannot be read as {serde._format} ({summary(error)}): use a serde that reads "
                "what was stored or, in a global table, send that row again"
            ) from error

    return decode
