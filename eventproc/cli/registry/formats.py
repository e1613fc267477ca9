"""The serde for a schema of any kind, for commands that have no classes of the user's."""

from typing import Any

from eventproc.model.errors import ConfigurationError
from eventproc.model.registry.client import SchemaRegistry
from eventproc.model.serde import Serde
from eventproc.model.serdes import Serdes


def serde_for(
    registry: SchemaRegistry, kind: str, subject: str | None = None, message: str | None = None
) -> Serde[Any]:
    """It writes with the latest schema of `subject`, and registers nothing."""
    if kind == "PROTOBUF":
        return Serdes.protobuf(registry, message, subject=subject)
    if message:
        raise ConfigurationError(f"only Protobuf has messages to choose from, and {subject!r} is {kind}")
    if kind == "AVRO":
        return Serdes.avro(registry, subject=subject)
    if kind == "JSON":
        return Serdes.json_schema(registry, subject=subject)
    raise ConfigurationError(f"the registry has a schema of type {kind!r}: only AVRO, PROTOBUF and JSON work")
