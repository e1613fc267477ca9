"""What a server is started with, apart from how it listens."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from eventproc.coordination.store import PartitionManager
from eventproc.server.namespaces import Namespaces


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    log: str = field(repr=False)
    #: The connection's keywords, as a StreamsApp takes them.
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    manager: PartitionManager
    state_dir: Path | None = None
    namespaces: Namespaces = field(default_factory=Namespaces)
    #: Push and pull queries that are open on this server at once.
    max_queries: int = 1000
    #: Of a request's body, and of one line of /inserts-stream.
    max_body: int = 1 << 20
    #: The seconds that a client may leave a write untaken, before its query is ended.
    write_timeout: float = 30.0
    #: The seconds after which a server that has gone silent loses its share of the persistent queries.
    lease_duration: float = 12.0
