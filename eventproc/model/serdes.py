"""The built-in serdes."""

# Serde is public, so the rest of eventproc reaches its private fields through functions.
# ruff: noqa: SLF001

import builtins
import os
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, final, overload

from eventproc.model import plain_data
from eventproc.model.errors import ConfigurationError, SerdeError
from eventproc.model.fidelity import is_json
from eventproc.model.json_codec import ANY_JSON, JsonReader, encode_json, unchecked_json
from eventproc.model.keys import CANONICAL, Speller
from eventproc.model.plain_data import Windowed
from eventproc.model.pydantic_json import ModelJson, needs_pydantic
from eventproc.model.registry.client import SchemaRegistry
from eventproc.model.registry.framing import SubjectStrategy, registry_serde
from eventproc.model.registry.schema import Schema
from eventproc.model.serde import FastPath, Schemas, Serde, SerdeLike, built_in, checked, only_bytes
from eventproc.model.serde_forms import fast_json, for_keys, required_serde, spelled
from eventproc.model.text import decode_text, encode_text
from eventproc.model.timing import Duration, seconds

T = TypeVar("T")
AvroSchema = str | bytes | os.PathLike[str] | Mapping[str, Any] | list[Any] | Schema

_TIME, _END_AND_START = struct.Struct(">q"), struct.Struct(">qq")


def _number(name: str, layout: str) -> Serde[Any]:
    form = struct.Struct(layout)

    def read(data: bytes) -> Any:
        try:
            return form.unpack(data)[0]
        except struct.error:
            raise SerdeError(f"Serdes.{name} reads {form.size} bytes, and these are {len(data)}") from None

    serde = built_in(name, form.pack, read)
    serde._number = layout.removeprefix(">")
    return serde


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

    serde = built_in("json", encode_json, ANY_JSON.read, fast_json(unchecked_json, ANY_JSON.strict))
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

    bytes: Serde[builtins.bytes] = built_in(
        "bytes", only_bytes, builtins.bytes, FastPath(only_bytes, builtins.bytes, raw=True)
    )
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

        serde = built_in("json", write, reader.read, fast_json(write_fast, reader.strict))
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
            return Serdes.windowed(spelled(inner, speller), size).serialize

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
