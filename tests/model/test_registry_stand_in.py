"""Other tests trust the stand-in registry, so Confluent's own client has to accept it."""

import json

import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient, SchemaRegistryError
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONDeserializer, JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer, ProtobufSerializer
from confluent_kafka.serialization import SerializationContext
from google.protobuf.compiler.plugin_pb2 import Version

from tests.support.registry import running_registry

CONTEXT = SerializationContext("orders", "value")


def confluent(registry, **settings):
    return SchemaRegistryClient({"url": registry.url, "max.retries": 0, **settings})


def test_avro_with_a_reference(registry):
    registry.register("money", {"type": "record", "name": "Money", "fields": [{"name": "n", "type": "int"}]})
    order = {"type": "record", "name": "Order", "fields": [{"name": "total", "type": "Money"}]}
    schema = Schema(json.dumps(order), "AVRO", [SchemaReference("Money", "money", 1)])
    data = AvroSerializer(confluent(registry), schema)({"total": {"n": 3}}, CONTEXT)
    assert data == b"\0\0\0\0\2\6"
    assert AvroDeserializer(confluent(registry))(data, CONTEXT) == {"total": {"n": 3}}
    for settings in ({}, {"use.latest.version": True}):
        write = AvroSerializer(confluent(registry), schema, conf={"auto.register.schemas": False, **settings})
        assert write({"total": {"n": 3}}, CONTEXT) == data


def test_protobuf_and_json_schema(registry):
    data = ProtobufSerializer(Version, confluent(registry))(Version(major=3), CONTEXT)
    assert ProtobufDeserializer(Version, {}, confluent(registry))(data, CONTEXT) == Version(major=3)
    data = JSONSerializer('{"title": "A", "type": "object"}', confluent(registry))({"a": 1}, CONTEXT)
    assert JSONDeserializer(None, schema_registry_client=confluent(registry))(data, CONTEXT) == {"a": 1}


def test_proto_text_is_compiled_with_its_imports(registry):
    registry.register("money", 'syntax = "proto3"; message Money { int32 n = 1; }', "PROTOBUF")
    text = 'syntax = "proto3"; import "money.proto"; message Order { Money total = 1; }'
    references = [{"name": "money.proto", "subject": "money", "version": 1}]
    number = registry.register("orders-value", text, "PROTOBUF", references)
    assert confluent(registry).get_schema(number).schema_str == text
    assert " " not in confluent(registry).get_schema(number, fmt="serialized").schema_str


def test_errors_sign_in_and_tls():
    with running_registry(tls=True) as registry:
        registry.require("ann", "secret")
        settings = {"ssl.ca.location": registry.ca_file}
        with pytest.raises(SchemaRegistryError, match="401"):
            confluent(registry, **settings).get_subjects()
        client = confluent(registry, **settings, **{"basic.auth.user.info": "ann:secret"})
        with pytest.raises(SchemaRegistryError, match="40403"):
            client.get_schema(7)
        with pytest.raises(SchemaRegistryError, match="40401"):
            client.get_latest_version("orders-value")
        with registry.away(503), pytest.raises(SchemaRegistryError, match="503"):
            client.get_subjects()
