"""A server's settings, apart from its address, TLS and users."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from eventproc.coordination.store import PartitionManager
from eventproc.model.registry.client import SchemaRegistry
from eventproc.query.common.budget import MAX_STATE_BYTES
from eventproc.server.namespaces import Namespaces


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    log: str = field(repr=False)
    #: The log's connection options, as StreamsApp takes them.
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    manager: PartitionManager
    #: For the formats AVRO, PROTOBUF and JSON_SR.
    registry: SchemaRegistry | None = None
    state_dir: Path | None = None
    namespaces: Namespaces = field(default_factory=Namespaces)
    #: How many push and pull queries may be open on this server at once.
    max_queries: int = 1000
    #: The limit in bytes for a request's body, and for one line of /inserts-stream.
    max_body: int = 1 << 20
    #: The limit for the state of a push query, and for that of all the shards of an EPL query.
    max_state_bytes: int = MAX_STATE_BYTES
    #: A query ends if its client reads nothing for this many seconds.
    write_timeout: float = 30.0
    #: The seconds after which a server that has gone silent loses its share of the persistent queries.
    lease_duration: float = 12.0
