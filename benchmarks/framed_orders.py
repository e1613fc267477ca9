"""The workload's orders in Avro and in Protobuf, in a schema registry's format."""

import base64
import io
import json
from typing import Any

import fastavro
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from benchmarks import workload

#: No order is longer in either format.
MAX_BYTES = 50
#: Fixed, so that a filled topic can be read with the next run's registry.
IDS = {"avro": 1, "protobuf": 2}

_FIELDS = {"id": "long", "customer": "string", "amount": "long", "currency": "string", "status": "string"}
AVRO = {"type": "record", "name": "Order", "fields": [{"name": n, "type": t} for n, t in _FIELDS.items()]}
_PARSED = fastavro.parse_schema(AVRO)


def _proto_file() -> descriptor_pb2.FileDescriptorProto:
    file = descriptor_pb2.FileDescriptorProto(name="order.proto", syntax="proto3")
    fields, kinds = file.message_type.add(name="Order").field, {"long": "TYPE_INT64", "string": "TYPE_STRING"}
    for number, (name, kind) in enumerate(_FIELDS.items(), 1):
        fields.add(name=name, number=number, type=kinds[kind], label="LABEL_OPTIONAL")
    return file


_FILE = _proto_file().SerializeToString()
PROTOBUF = base64.b64encode(_FILE).decode()
_POOL = descriptor_pool.DescriptorPool()
Order: Any = message_factory.GetMessageClass(_POOL.AddSerializedFile(_FILE).message_types_by_name["Order"])


def body(format: str, number: int) -> bytes:
    order, header = json.loads(workload.body(number)), IDS[format].to_bytes(5)
    if format == "protobuf":
        return header + b"\0" + bytes(Order(**order).SerializeToString())  # the file's first message
    fastavro.schemaless_writer(buffer := io.BytesIO(), _PARSED, order)
    return header + buffer.getvalue()
