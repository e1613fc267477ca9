"""The built-in serdes, and the forms that a serde takes for keys and for state."""

# Serde is public, so the rest of eventproc reaches its private fields through the functions in this module.
# ruff: noqa: SLF001

import builtins
import os
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, final, overload

from msgspec import msgpack

from eventproc.model import plain_data
from eventproc.model.errors import ConfigurationError, RegistryError, SerdeError, summary
from eventproc.model.fidelity import is_json
from eventproc.model.json_codec import ANY_JSON, JsonReader, encode_json, may_hold_non_finite, unchecked_json
from eventproc.model.keys import CANONICAL, KeyFormat, Speller
from eventproc.model.plain_data import Windowed
from eventproc.model.pydantic_json import ModelJson, needs_pydantic
from eventproc.model.registry.client import SchemaRegistry
from eventproc.model.registry.framing import SubjectStrategy, registry_serde
from eventproc.model.registry.schema import Schema
from eventproc.model.serde import CUSTOM, FastPath, Schemas, Serde, SerdeLike, built_in, checked, only_bytes
from eventproc.model.text import decode_text, encode_text
from eventproc.model.timing import Duration, seconds

T = TypeVar("T")
AvroSchema = str | bytes | os.PathLike[str] | Mapping[str, Any] | list[Any] | Schema

_TIME, _END_AND_START = struct.Struct(">q"), struct.Struct(">qq")
#: In the name of a format. They do not change how a key is written.
_KEY_FIELDS = re.compile(r" \(.*?\)")


def _fast_json(write: Callable[[Any], bytes], read: Callable[[bytes], Any]) -> FastPath[Any]:
    return FastPath(write, read, (ValueError,), loses_nan=True)


def _number(name: str, layout: str) -> Serde[Any]:
    form = struct.Struct(layout)

    def read(data: bytes) -> Any:
        try:
            return form.unpack(data)[0]
        except struct.error:
            raise SerdeError(f"Serdes.{name} reads {form.size} bytes, and these are {len(data)}") from None

    return built_in(name, form.pack, read)


def _real_number(name: str, layout: str) -> Serde[Any]:
    serde, form = _number(name, layout), struct.Struct(layout)

    def write(value: Any) -> bytes:
        data = form.pack(value)
        (back,) = form.unpack(data)
        if isinstance(value, int | float) and (back == value or back != back):
            return data
        # Longer than a number, so that reading tells the two apart.
        return data + plain_data.encode(float(value) if isinstance(value, float) else value)

    def read(data: bytes) -> Any:
        return plain_data.decode(data[form.size :]) if len(data) > form.size else serde.deserialize(data)

    serde._exact = built_in(name, write, read)
    serde._write_key = lambda speller: lambda key: form.pack(speller.scalar(key))
    return serde


def _json_key_writer(write: Callable[[Any], bytes]) -> Callable[[Speller], Callable[[Any], bytes]]:
    return lambda speller: lambda key: write(key if type(key) is str else speller.json(key))


def _any_json() -> Serde[Any]:
    def write(value: Any) -> bytes:
        if is_json(value):
            return encode_json(value)
        return plain_data.encode_marked(value)

    def read(data: bytes) -> Any:
        return plain_data.decode(data) if plain_data.is_marked(data) else ANY_JSON.read(data)

    serde = built_in("json", encode_json, ANY_JSON.read, _fast_json(unchecked_json, ANY_JSON.strict))
    serde._exact = built_in("json", write, read, FastPath(write, ANY_JSON.strict, (ValueError,)))
    serde._write_key = _json_key_writer(encode_json)
    return serde


def _of_model(model: ModelJson) -> Serde[Any]:
    serde = built_in("json", model.write, model.read)
    serde._exact, serde._write_key = checked(serde, model.dump), model.key_writer
    return serde


@final
class Serdes:
    """The built-in serdes.

    A store or repartition topic with no serde accepts `str`, `bytes`, numbers, `bool`, `list`, `tuple`,
    `dict`, `set`, `frozenset`, `Counter`, `Decimal`, `UUID`, `date`, `time`, `datetime` and `timedelta`,
    nested up to 64 deep. Any other type raises `SerdeError`. With `json`, values are kept in the same way.

    Attributes:
        bytes: Bytes, unchanged.
        text: A string, in UTF-8.
        short: A 16-bit signed integer. All numbers are big-endian, as Kafka's Java serdes write them.
        integer: A 32-bit signed integer.
        long: A 64-bit signed integer.
        float: A 32-bit float.
        double: A 64-bit float.
        json: Any JSON value. It reads whatever `json.loads` reads.
    """

    bytes: Serde[builtins.bytes] = built_in("bytes", only_bytes, builtins.bytes)
    text: Serde[str] = built_in(
        "text", encode_text, decode_text, FastPath(str.encode, builtins.bytes.decode, (UnicodeError,))
    )
    short: Serde[int] = _number("short", ">h")
    integer: Serde[int] = _number("integer", ">i")
    long: Serde[int] = _number("long", ">q")
    float: Serde[builtins.float] = _real_number("float", ">f")
    double: Serde[builtins.float] = _real_number("double", ">d")
    json: Serde[Any] = _any_json()

    @overload
    @staticmethod
    def of(kind: type[T]) -> Serde[T]: ...

    @overload
    @staticmethod
    def of(kind: Any) -> Serde[Any]: ...

    @staticmethod
    def of(kind: Any) -> Serde[Any]:
        """Return a JSON serde that validates against `kind`, both when it reads and when it writes.

        `kind` is a dataclass, a msgspec Struct, a pydantic model, or any type that msgspec supports, also
        with those in it: `Serdes.of(list[Order])`.
        """
        if needs_pydantic(kind):
            return _of_model(ModelJson(kind))
        try:
            reader = JsonReader(kind)
        except (TypeError, NameError) as error:
            raise ConfigurationError(f"Serdes.of cannot read {kind!r}: {error}") from error

        def write(value: Any) -> builtins.bytes:
            # Validate now, or the bad record would stay in the topic and fail every reader.
            reader.read(data := encode_json(value))
            return data

        def write_fast(value: Any) -> builtins.bytes:
            reader.strict(data := unchecked_json(value))
            return data

        serde = built_in("json", write, reader.read, _fast_json(write_fast, reader.strict))
        serde._exact, serde._write_key = checked(serde, encode_json), _json_key_writer(write)
        return serde

    @overload
    @staticmethod
    def avro(
        registry: SchemaRegistry,
        schema: AvroSchema | None = None,
        *,
        type: type[T],
        references: Mapping[str, str | tuple[str, int]] | None = None,
        subject_strategy: SubjectStrategy = "topic",
        subject: str | None = None,
        auto_register: bool = True,
    ) -> Serde[T]: ...

    @overload
    @staticmethod
    def avro(
        registry: SchemaRegistry,
        schema: AvroSchema | None = None,
        *,
        type: Any = None,
        references: Mapping[str, str | tuple[str, int]] | None = None,
        subject_strategy: SubjectStrategy = "topic",
        subject: str | None = None,
        auto_register: bool = True,
    ) -> Serde[Any]: ...

    @staticmethod
    def avro(
        registry: SchemaRegistry,
        schema: AvroSchema | None = None,
        *,
        type: Any = None,
        references: Mapping[str, str | tuple[str, int]] | None = None,
        subject_strategy: SubjectStrategy = "topic",
        subject: str | None = None,
        auto_register: bool = True,
    ) -> Serde[Any]:
        """Return a serde for Avro in Confluent's wire format. It needs the `avro` extra.

        Example: `Serdes.avro(registry, "order.avsc", type=Order)`

        Args:
            registry: Where the schemas are.
            schema: JSON text, a dict or a path. Values are written with it, and read as it whichever version
                wrote them. With None, they are read as written, and written with the subject's latest schema.
            type: A dataclass, a msgspec Struct or a pydantic model to read into, in place of a dict.
            references: For each type that `schema` only names, its subject or `(subject, version)`.
            subject_strategy: Names the subject to write under: "topic", "record" or "topic_record".
            subject: A fixed subject, in place of a strategy.
            auto_register: Whether the first write registers `schema`.
        """
        try:
            from eventproc.model.registry.avro.format import Avro
        except ImportError as error:
            raise ConfigurationError(
                "Serdes.avro needs the avro extra, as in pip install '.[avro]'"
            ) from error
        format = Avro(registry, schema, type, references)
        return registry_serde(
            registry, format, subject_strategy=subject_strategy, subject=subject, auto_register=auto_register
        )

    @overload
    @staticmethod
    def protobuf(
        registry: SchemaRegistry,
        message_class: type[T],
        *,
        subject_strategy: SubjectStrategy = ...,
        subject: str | None = ...,
        auto_register: bool = ...,
    ) -> Serde[T]: ...

    @overload
    @staticmethod
    def protobuf(
        registry: SchemaRegistry,
        message_class: Sequence[type] | str | None = None,
        *,
        subject_strategy: SubjectStrategy = ...,
        subject: str | None = ...,
        auto_register: bool = ...,
    ) -> Serde[Any]: ...

    @staticmethod
    def protobuf(
        registry: SchemaRegistry,
        message_class: Any = None,
        *,
        subject_strategy: SubjectStrategy = "topic",
        subject: str | None = None,
        auto_register: bool = True,
    ) -> Serde[Any]:
        """Return a serde for Protobuf in Confluent's wire format. It needs the `protobuf` extra.

        Example: `Serdes.protobuf(registry, order_pb2.Order)`

        Args:
            registry: Where the schemas are.
            message_class: A generated class, or a list of them to read several types. With None, values are
                dicts, written as the first message of the subject's latest schema. A full name such as
                "shop.Order" picks another message.
            subject_strategy: Names the subject to write under: "topic", "record" or "topic_record".
            subject: A fixed subject, in place of a strategy.
            auto_register: Whether the first write registers the class's file and its imports.
        """
        try:
            from eventproc.model.registry.protobuf import protobuf_format
        except ImportError as error:
            raise ConfigurationError(
                "Serdes.protobuf needs the protobuf extra, as in pip install '.[protobuf]'"
            ) from error
        format = protobuf_format(message_class)
        return registry_serde(
            registry, format, subject_strategy=subject_strategy, subject=subject, auto_register=auto_register
        )

    @overload
    @staticmethod
    def json_schema(
        registry: SchemaRegistry,
        type: type[T],
        *,
        subject_strategy: SubjectStrategy = ...,
        subject: str | None = ...,
        auto_register: bool = ...,
    ) -> Serde[T]: ...

    @overload
    @staticmethod
    def json_schema(
        registry: SchemaRegistry,
        type: Any = None,
        *,
        subject_strategy: SubjectStrategy = ...,
        subject: str | None = ...,
        auto_register: bool = ...,
    ) -> Serde[Any]: ...

    @staticmethod
    def json_schema(
        registry: SchemaRegistry,
        type: Any = None,
        *,
        subject_strategy: SubjectStrategy = "topic",
        subject: str | None = None,
        auto_register: bool = True,
    ) -> Serde[Any]:
        """Return a serde for JSON Schema in Confluent's wire format. It needs the `registry` extra.

        Every value is validated before it is written. Example: `Serdes.json_schema(registry, Order)`

        Args:
            registry: Where the schemas are.
            type: What `Serdes.of` takes. The schema is generated from it, and values are read as it. With
                None, values are plain JSON data, written with the subject's latest schema.
            subject_strategy: Names the subject to write under: "topic", "record" or "topic_record".
            subject: A fixed subject, in place of a strategy.
            auto_register: Whether the first write registers the type's schema.
        """
        try:
            from eventproc.model.registry.json_schema import JsonFormat
        except ImportError as error:
            raise ConfigurationError(
                "Serdes.json_schema needs the registry extra, as in pip install '.[registry]'"
            ) from error
        plain = Serdes.json if type is None else Serdes.of(type)
        format = JsonFormat(plain, for_keys(plain, CANONICAL), type)
        return registry_serde(
            registry, format, subject_strategy=subject_strategy, subject=subject, auto_register=auto_register
        )

    @staticmethod
    def windowed(key_serde: SerdeLike[T], size: Duration | None = None) -> Serde[Windowed[T]]:
        """Return a serde for `Windowed` keys, in the format of Kafka Streams.

        For time windows, pass their `size` in seconds or as a timedelta: the format is the key, then the
        start. For sessions, leave it out: the format is the key, the end, then the start.
        """
        inner = required_serde("key_serde", key_serde)
        span = None if size is None else round(seconds("size", size, allow_zero=True) * 1000)

        def write(key: Windowed[T]) -> builtins.bytes:
            times = _END_AND_START.pack(key.end, key.start) if span is None else _TIME.pack(key.start)
            return inner.serialize(key.key) + times

        def key_writer(speller: Speller) -> Callable[[Windowed[T]], builtins.bytes]:
            return Serdes.windowed(_spelled(inner, speller), size).serialize

        def read(data: builtins.bytes) -> Windowed[T]:
            if (at := len(data) - (_END_AND_START if span is None else _TIME).size) < 0:
                raise SerdeError(f"{len(data)} bytes are too few for a windowed key")
            (start,) = _TIME.unpack_from(data, len(data) - _TIME.size)
            end = _TIME.unpack_from(data, at)[0] if span is None else start + span
            return Windowed(inner.deserialize(data[:at]), start, end)

        serde = built_in(f"windowed {inner._format} {span}", write, read)
        serde._user_function, serde._write_key = inner._user_function, inner._write_key and key_writer
        if inner._schemas:
            serde._schemas = _WindowedSchemas(inner._schemas, size)
        return serde


class _WindowedSchemas:
    """The key comes first, and so does its schema's id."""

    def __init__(self, inner: Schemas[Any], size: Duration | None) -> None:
        self._inner, self._size, self.prefetch = inner, size, inner.prefetch

    def for_topic(self, topic: str, *, key: bool) -> Serde[Any]:
        return Serdes.windowed(self._inner.for_topic(topic, key=key), self._size)

    def stored(self, plain: Serde[Any], *, key: bool) -> Serde[Any]:
        return Serdes.windowed(self._inner.stored(plain, key=True), self._size)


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
    _fast_json(_readably(str.encode, unchecked_json), bytes),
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
    return _spelled(serde, Speller(form))


def _spelled(serde: Serde[T], speller: Speller) -> Serde[T]:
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
    write, _, fallback_errors, loses_nan = serde._fast

    def encode(value: T) -> bytes:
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
    _, read, fallback_errors, _ = serde._fast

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
