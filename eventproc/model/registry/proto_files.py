"""A registered .proto file: its descriptor, and the message indexes that pick one of its messages."""

import base64
import importlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError

from eventproc.model.errors import RegistryError, SerdeError
from eventproc.model.registry.schema import Reference, Schema, dependencies

#: Imports that the registry has built in. Writers give no reference for them.
BUILT_IN = ("google/protobuf/", "google/type/", "confluent/")
#: Protobuf's own limit on nesting.
MAX_DEPTH = 100

#: SQL's DATE and TIME need these two, also without googleapis-common-protos.
_TIMES = {
    "date": ("Date", "year", "month", "day"),
    "timeofday": ("TimeOfDay", "hours", "minutes", "seconds", "nanos"),
}
_TOKEN = re.compile(r"""//.*|/\*(?s:.*?)(?:\*/|\Z)|"(?:\\.|[^"\\])*"?|'(?:\\.|[^'\\])*'?|[\w.]+|\S""")


def varint(data: bytes, at: int) -> tuple[int, int]:
    """Return the number at `at`, and where it ends. Raises IndexError if it is cut off or too long."""
    number = 0
    for size, byte in enumerate(data[at : at + 10]):
        number |= (byte & 0x7F) << 7 * size
        if byte < 0x80:
            return number, at + size + 1
    raise IndexError


def read_indexes(data: bytes, at: int) -> tuple[tuple[int, ...], int]:
    """Return the message indexes at `at`, and where they end. They and their count are zigzag varints."""
    numbers: list[int] = []
    try:
        while not numbers or len(numbers) <= numbers[0] <= MAX_DEPTH:
            number, at = varint(data, at)
            numbers.append(number >> 1)
            if number & 1:
                raise SerdeError("a Protobuf message index after the schema id is negative")
    except IndexError:
        raise SerdeError("the Protobuf message indexes after the schema id are cut off") from None
    if numbers[0] > MAX_DEPTH:
        raise SerdeError(f"the schema id is followed by {numbers[0]} Protobuf message indexes: too many")
    return tuple(numbers[1:]) or (0,), at


def written_indexes(indexes: Sequence[int]) -> bytes:
    if tuple(indexes) == (0,):
        return b"\0"
    data = bytearray()
    for number in len(indexes), *indexes:
        number <<= 1
        while number > 0x7F:
            data.append(number & 0x7F | 0x80)
            number >>= 7
        data.append(number)
    return bytes(data)


def schema_of(file: FileDescriptor, known: dict[str, Schema]) -> Schema:
    """Return a compiled file as a registry takes it. Each import's subject is its path."""
    if file.name not in known:
        imports = [each for each in file.dependencies if not each.name.startswith(BUILT_IN)]
        references = tuple(Reference(each.name, each.name, schema_of(each, known)) for each in imports)
        known[file.name] = Schema("PROTOBUF", base64.b64encode(file.serialized_pb).decode(), references)
    return known[file.name]


def message_names(schema: Schema) -> dict[tuple[int, ...], str]:
    """Return the full name at each message index of a schema, which is compiled or .proto text."""
    file = _compiled(schema.text) or _outline(schema.text)
    names: dict[tuple[int, ...], str] = {}

    def add(messages: Sequence[DescriptorProto], path: tuple[int, ...], scope: str) -> None:
        declared = [each for each in messages if not each.options.map_entry]
        for index, message in enumerate(messages):
            if message.options.map_entry:
                # Nobody sends a map's entry. This writer counted as in the text, where entries do not show.
                if index >= len(declared):
                    continue
                message = declared[index]
            names[*path, index] = scope + message.name
            add(message.nested_type, (*path, index), f"{scope}{message.name}.")

    add(file.message_type, (), f"{file.package}." if file.package else "")
    if not names:
        raise RegistryError(f"Protobuf schema {schema.id} in the registry has no message")
    return names


def indexes_of(name: str, names: Mapping[tuple[int, ...], str]) -> tuple[int, ...] | None:
    # A name is there twice if it follows a map. The later index is the one in the descriptor.
    return max((indexes for indexes, each in names.items() if each == name), default=None)


def _compiled(text: str) -> FileDescriptorProto | None:
    try:
        return FileDescriptorProto.FromString(base64.b64decode(text, validate=True))
    except (ValueError, DecodeError):
        return None


def _outline(text: str) -> FileDescriptorProto:
    """The package and the messages of .proto text, without fields. Some registries give only text."""
    file = FileDescriptorProto()
    scopes: list[Any] = [file.message_type]
    word = name = ""
    for token in _TOKEN.findall(text):
        if token.startswith(("//", "/*")):
            continue
        if token == "{":
            is_message = word == "message" and scopes[-1] is not None and len(scopes) <= MAX_DEPTH
            scopes.append(scopes[-1].add(name=name).nested_type if is_message else None)
        elif token == "}" and len(scopes) > 1:
            scopes.pop()
        elif token == ";" and word == "package" and len(scopes) == 1:
            file.package = name
        word, name = name, token
    return file


def load_pool(schema: Schema) -> DescriptorPool:
    """Build the descriptors of a registered schema and of its imports."""
    imports = {each.name: each.schema.text for each in dependencies(schema)}
    pool, added, what = DescriptorPool(), set[str](), f"Protobuf schema {schema.id}"

    def add(path: str, file: FileDescriptorProto | None) -> None:
        if file is None:
            raise RegistryError(
                f"the registry gives {what} only as .proto text, and not compiled (format=serialized): pass "
                "Serdes.protobuf the generated class"
            )
        added.add(path)
        for each in file.dependency:
            if each not in added:
                add(each, _compiled(imports[each]) if each in imports else _built_in(each, what))
        file.name = path
        pool.AddSerializedFile(file.SerializeToString())

    try:
        add("(registered)", _compiled(schema.text))
    except (TypeError, KeyError, RecursionError) as error:
        raise RegistryError(f"{what} cannot be loaded: {error}") from None
    return pool


def _time_file(name: str, *fields: str) -> FileDescriptorProto:
    file = FileDescriptorProto(package="google.type", syntax="proto3")
    message = file.message_type.add(name=name)
    for number, field in enumerate(fields, 1):
        message.field.add(name=field, number=number, type=FieldDescriptorProto.TYPE_INT32)
    return file


def _built_in(path: str, what: str) -> FileDescriptorProto:
    if path == "confluent/meta.proto":  # only options, which do not change what a message holds
        return FileDescriptorProto()
    if path in ("confluent/type/decimal.proto", "confluent/types/decimal.proto"):
        file, kinds = FileDescriptorProto(package="confluent.type", syntax="proto3"), FieldDescriptorProto
        add = file.message_type.add(name="Decimal").field.add
        add(name="value", number=1, type=kinds.TYPE_BYTES)
        add(name="precision", number=2, type=kinds.TYPE_UINT32)
        add(name="scale", number=3, type=kinds.TYPE_INT32)
        return file
    advice = "register it, and the schema with a reference to it"
    if found := re.fullmatch(r"google/(protobuf|type)/([a-z_]+)\.proto", path):
        try:
            module = importlib.import_module(f"google.{found[1]}.{found[2]}_pb2")
            return FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        except ImportError:
            if found[1] == "type" and found[2] in _TIMES:
                return _time_file(*_TIMES[found[2]])
            advice = "install googleapis-common-protos, or a newer protobuf"
    raise RegistryError(f"{what} imports {path!r}, which is missing: {advice}")
