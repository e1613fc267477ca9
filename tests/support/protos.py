"""Protobuf classes without protoc. Each call has its own pool, so versions of one message can coexist."""

import base64
from types import SimpleNamespace

from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass


def message(name, *fields, nested=(), enums=None):
    """Fields are numbered from 1, and None leaves a number out.

    They read "int64 cents", "repeated .shop.Line lines", "map string int64 counts" or "oneof string card".
    `enums` has the value names of each nested enum.
    """
    made = DescriptorProto(name=name)
    for number, text in enumerate(fields, 1):
        if text is None:
            continue
        *marks, kind, called = text.split()
        field = made.field.add(name=called, number=number, label="LABEL_OPTIONAL")
        if marks[:1] == ["map"]:
            entry = message(f"{called.title()}Entry", f"{marks[1]} key", f"{kind} value")
            entry.options.map_entry = True
            made.nested_type.append(entry)
            marks, kind = ["repeated"], entry.name
        if marks == ["oneof"]:
            field.oneof_index = 0
            if not made.oneof_decl:
                made.oneof_decl.add(name="choice")
        elif marks:
            field.label = FieldDescriptorProto.Label.Value(f"LABEL_{marks[0].upper()}")
        if kind.islower():
            field.type = FieldDescriptorProto.Type.Value(f"TYPE_{kind.upper()}")
        else:
            field.type_name = kind
    made.nested_type.extend(nested)
    for enum, values in (enums or {}).items():
        made.enum_type.add(name=enum, value=[{"name": each, "number": n} for n, each in enumerate(values)])
    return made


def proto_file(*messages, name="shop.proto", package="shop", imports=(), syntax="proto3"):
    """Return the classes as attributes, with `DESCRIPTOR`, as a generated module does."""
    pool = DescriptorPool()

    def add(file):
        for each in file.dependencies:
            add(each)
        pool.AddSerializedFile(file.serialized_pb)

    for each in imports:
        add(each.DESCRIPTOR)
    needs = [each.DESCRIPTOR.name for each in imports]
    source = FileDescriptorProto(
        name=name, package=package, syntax=syntax, dependency=needs, message_type=messages
    )
    file = pool.AddSerializedFile(source.SerializeToString())
    classes = {name: GetMessageClass(each) for name, each in file.message_types_by_name.items()}
    return SimpleNamespace(DESCRIPTOR=file, text=base64.b64encode(file.serialized_pb).decode(), **classes)
