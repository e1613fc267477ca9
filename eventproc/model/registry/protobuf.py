"""Protobuf in Confluent's wire format: the header, the message's indexes in its file, and the message."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import msgspec
from google.protobuf import json_format
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError, EncodeError, Message
from google.protobuf.message_factory import GetMessageClass

from eventproc.model.errors import ConfigurationError, RegistryError, SerdeError
from eventproc.model.registry.framing import HEADER_SIZE, Format
from eventproc.model.registry.proto_dicts import check_dict, with_whole_numbers
from eventproc.model.registry.proto_fields import (
    damaged_field,
    has_required,
    may_misread,
    misread_field,
)
from eventproc.model.registry.proto_files import (
    indexes_of,
    load_pool,
    message_names,
    read_indexes,
    schema_of,
    written_indexes,
)
from eventproc.model.registry.schema import Schema
from eventproc.model.serde import Serde, built_in

Parse = Callable[[bytes], Any]


def protobuf_format(given: object) -> Format[Any]:
    if given is None or (isinstance(given, str) and given):
        return _Dicts(given)
    classes = list(given) if isinstance(given, list | tuple) and given else [given]
    for each in classes:
        if not (isinstance(each, type) and issubclass(each, Message) and each.DESCRIPTOR):
            raise ConfigurationError(
                "message_class must be a generated Protobuf class, such as order_pb2.Order, a list of them, "
                f"a message's full name or None, and not {each if isinstance(each, type) else type(each)}"
            )
    return _Classes(classes)


class _Classes:
    kind = "PROTOBUF"

    def __init__(self, classes: list[Any]) -> None:
        self._classes = {each.DESCRIPTOR.full_name: each for each in classes}
        self.record_name: str | None = classes[0].DESCRIPTOR.full_name

    def stored(self, plain: Serde[Any], *, key: bool) -> Serde[Any]:
        """A checksum of the message's name, and the message. A renamed key would match no stored one."""
        marks = {kind: zlib.crc32(name.encode()).to_bytes(4) for name, kind in self._classes.items()}
        classes, names = {mark: kind for kind, mark in marks.items()}, " or ".join(sorted(self._classes))

        def write(value: Any) -> bytes:
            if type(value) not in marks:
                raise SerdeError(f"this serde writes a {names} message, and not a {type(value).__name__}")
            return marks[type(value)] + _serialized(value)

        def read(data: bytes) -> Any:
            if data[:4] not in classes:
                raise SerdeError(f"it is another message than {names}")
            return classes[data[:4]].FromString(data[4:])

        return built_in("protobuf data 1" + f" ({names})" * key, write, read)

    def own_schema(self) -> Schema:
        if len(self._classes) > 1:
            raise ConfigurationError(
                "a serde with several message classes only reads: write with one for each"
            )
        return schema_of(self._classes[self.record_name].DESCRIPTOR.file, {})

    def writer(self, schema: Schema, header: bytes, *, key: bool = False) -> Callable[[Any], bytes]:
        ((name, kind),) = self._classes.items()
        start = _start(header, name, schema)

        def write(value: Any) -> bytes:
            if not isinstance(value, kind):
                raise SerdeError(f"this serde writes a {name} message, and not a {type(value).__name__}")
            return start + _serialized(value)

        return write

    def reader(self, schema: Schema) -> Parse:
        names, pool = message_names(schema), None
        # The class can read without the writer's fields, which only serve to check it.
        with suppress(RegistryError):
            pool = load_pool(schema)
        parsers = {
            name: _parser(kind, pool.FindMessageTypeByName(name) if pool else None)
            for name, kind in self._classes.items()
            if name in names.values()
        }
        header = (schema.id or 0).to_bytes(HEADER_SIZE)
        usual = [(header + written_indexes(at), parsers[it]) for at, it in names.items() if it in parsers]

        def read(data: bytes) -> Any:
            try:
                for start, parse in usual:
                    if (body := data.removeprefix(start)) != data:
                        return parse(body)
            except (DecodeError, UnicodeDecodeError):
                pass
            name, body = _split(data, names, schema, self._classes)
            return _parsed(parsers[name], self._classes[name].DESCRIPTOR, body)

        return read


class _Dicts:
    """With no class: messages as dicts, in Protobuf's JSON mapping, by the registered descriptor."""

    kind = "PROTOBUF"

    def __init__(self, name: str | None) -> None:
        self.record_name = name

    def own_schema(self) -> None:
        return None

    def stored(self, plain: Serde[Any], *, key: bool) -> Serde[Any]:
        return plain

    def writer(self, schema: Schema, header: bytes, *, key: bool = False) -> Callable[[Any], bytes]:
        name = self.record_name or message_names(schema)[0,]
        start, pool = _start(header, name, schema), load_pool(schema)
        kind: Any = GetMessageClass(pool.FindMessageTypeByName(name))

        def write(value: Any) -> bytes:
            if not isinstance(value, dict):
                raise SerdeError(f"this serde writes a {name} from a dict, not a {type(value).__name__}")
            try:
                check_dict(kind.DESCRIPTOR, plain := msgspec.to_builtins(value))
                message = json_format.ParseDict(plain, kind(), descriptor_pool=pool)
            except (json_format.Error, TypeError, ValueError, OverflowError, RecursionError) as error:
                raise SerdeError(f"the value is not a {name}: {' '.join(str(error).split())[:600]}") from None
            return start + _serialized(message)

        return write

    def reader(self, schema: Schema) -> Parse:
        names, pool = message_names(schema), load_pool(schema)
        wanted = [self.record_name] if self.record_name else set(names.values())
        to_dict = partial(
            json_format.MessageToDict,
            always_print_fields_with_no_presence=True,
            preserving_proto_field_name=True,
            descriptor_pool=pool,
        )

        @cache
        def find(name: str) -> tuple[Parse, Descriptor]:
            descriptor = pool.FindMessageTypeByName(name)
            return _parser(GetMessageClass(descriptor), None), descriptor

        def read(data: bytes) -> Any:
            name, body = _split(data, names, schema, wanted)
            message = _parsed(*find(name), body)
            try:
                return with_whole_numbers(message.DESCRIPTOR, to_dict(message))
            except (json_format.Error, DecodeError, TypeError, ValueError, RecursionError) as error:
                raise SerdeError(f"this {name} cannot be made a dict: {str(error)[:600]}") from None

        return read


def _start(header: bytes, name: str, schema: Schema) -> bytes:
    names = message_names(schema)
    if (indexes := indexes_of(name, names)) is None:
        listed = ", ".join(dict.fromkeys(names.values()))[:600]
        raise ConfigurationError(f"the subject's latest schema has no message {name}, only {listed}")
    return header + written_indexes(indexes)


def _serialized(message: Message) -> bytes:
    try:
        # Otherwise a map's order varies, and equal keys would go to different partitions.
        return message.SerializeToString(deterministic=True)
    except EncodeError as error:
        raise SerdeError(str(error)) from None


def _split(data: bytes, names: dict[tuple[int, ...], str], schema: Schema, wanted: Any) -> tuple[str, bytes]:
    """Return the name of an event's message, and its bytes."""
    indexes, end = read_indexes(data, HEADER_SIZE)
    if (name := names.get(indexes)) is None:
        raise SerdeError(f"Protobuf schema {schema.id} has no message at the indexes {list(indexes)}")
    if name not in wanted:
        raise SerdeError(
            f"this is a {name} message (schema {schema.id}), and the serde reads {' or '.join(wanted)}; for "
            "a topic with several types, pass Serdes.protobuf a list of classes"
        )
    return name, data[end:]


def _parsed(parse: Parse, descriptor: Descriptor, body: bytes) -> Any:
    try:
        return parse(body)
    except (DecodeError, UnicodeDecodeError):
        raise SerdeError(f"cannot read a {descriptor.full_name}: {damaged_field(descriptor, body)}") from None


def _parser(kind: Any, writer: Descriptor | None) -> Parse:
    """Return the class's own parser, unless that could get this writer's messages wrong."""
    parse: Parse = kind.FromString
    theirs = GetMessageClass(writer) if writer and may_misread(writer, kind.DESCRIPTOR) else None
    if theirs is None and not has_required(kind.DESCRIPTOR):
        return parse

    def parse_and_check(body: bytes) -> Any:
        message = parse(body)
        fault = theirs and misread_field(theirs.FromString(body), message)
        if not fault and not message.IsInitialized():
            fault = f"the required field `{message.FindInitializationErrors()[0]}` is missing"
        if fault:
            raise SerdeError(f"cannot read a {kind.DESCRIPTOR.full_name}: {fault}")
        return message

    return parse_and_check
