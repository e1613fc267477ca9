"""The Protobuf schema that Kafka Connect's converter makes of SQL's types."""

import base64
import itertools
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto, FileDescriptorProto
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

from eventproc.model.registry.schema import Schema
from eventproc.query.catalog.types import STRING, DataType
from eventproc.query.sql.formats.base import Layout

#: Each type's own name in Protobuf, and that of its wrapper.
_SCALARS = {
    "STRING": "String", "BOOLEAN": "Bool", "INTEGER": "Int32", "BIGINT": "Int64", "DOUBLE": "Double",
    "BYTES": "Bytes",
}  # fmt: skip
#: The messages that stand for SQL's types, and their files.
MESSAGES = {
    "TIMESTAMP": ("google.protobuf.Timestamp", "google/protobuf/timestamp.proto"),
    "DATE": ("google.type.Date", "google/type/date.proto"),
    "TIME": ("google.type.TimeOfDay", "google/type/timeofday.proto"),
    "DECIMAL": ("confluent.type.Decimal", "confluent/type/decimal.proto"),
}
#: The number of the option `confluent.field_meta`, its tag, and the number of its map `params`.
_META, _META_TAG, _PARAMS = 1088, b"\x82\x44", 2


def generated(layout: Layout, kind: DataType) -> Schema:
    file, nulls = FileDescriptorProto(name="default", syntax="proto3"), layout.options.nullable
    package, _, name = (layout.options.full_name or "ConnectDefault1").rpartition(".")
    numbers, imports = itertools.count(1 if layout.options.full_name else 2), set[str]()

    def fill(message: DescriptorProto, path: str, fields: tuple[tuple[str, DataType], ...]) -> None:
        for number, (name, kind) in enumerate(fields, 1):
            field: Any = message.field.add(
                name=name, number=number, label=FieldDescriptorProto.LABEL_OPTIONAL
            )
            if kind.member:
                field.label = FieldDescriptorProto.LABEL_REPEATED
            single = kind.member if kind.member and kind.base == "ARRAY" else kind
            field.type = FieldDescriptorProto.TYPE_MESSAGE
            if single.nested:
                inner = message.nested_type.add(name=f"ConnectDefault{next(numbers)}")
                inner.name += "Entry" * bool(single.member)
                field.type_name = f"{path}.{inner.name}"
                parts = (("key", STRING), ("value", single.member)) if single.member else single.fields
                fill(inner, field.type_name, parts)
            elif single.base in MESSAGES:
                field.type_name = "." + MESSAGES[single.base][0]
                imports.add(MESSAGES[single.base][1])
                if single.base == "DECIMAL":
                    imports.add("confluent/meta.proto")
                    field.options.MergeFromString(_meta(precision=single.precision, scale=single.scale))
            elif nulls == "WRAPPER":
                field.type_name = f".google.protobuf.{_SCALARS[single.base]}Value"
                imports.add("google/protobuf/wrappers.proto")
            else:
                field.type = getattr(FieldDescriptorProto, f"TYPE_{_SCALARS[single.base].upper()}")
                if nulls == "OPTIONAL" and not kind.member:
                    field.proto3_optional, field.oneof_index = True, len(message.oneof_decl)
                    message.oneof_decl.add(name=f"_{name}")

    if package:
        file.package = package
    fill(file.message_type.add(name=name), f".{package}.{name}" if package else f".{name}", kind.fields)
    file.dependency.extend(sorted(imports))
    return Schema("PROTOBUF", base64.b64encode(file.SerializeToString()).decode())


def parameters_of(field: FieldDescriptor) -> dict[str, str]:
    """The `params` of its `confluent.field_meta`, whose definition need not be installed."""
    metas = _fields(field.GetOptions().SerializeToString(), _META)
    entries = [entry for meta in metas for entry in _fields(meta, _PARAMS)]
    return {b"".join(_fields(it, 1)).decode(): b"".join(_fields(it, 2)).decode() for it in entries}


def _fields(data: bytes, number: int) -> list[bytes]:
    found: Any = UnknownFieldSet(Empty.FromString(data))
    return [each.data for each in found if each.field_number == number and type(each.data) is bytes]


def _meta(**parameters: int) -> bytes:
    def sized(tag: bytes, data: bytes) -> bytes:
        return tag + bytes([len(data)]) + data  # always under 128 bytes

    entries = (sized(b"\n", name.encode()) + sized(b"\x12", b"%d" % it) for name, it in parameters.items())
    return sized(_META_TAG, b"".join(sized(b"\x12", each) for each in entries))
