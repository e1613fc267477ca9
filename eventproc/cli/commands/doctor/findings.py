"""What a check says."""

from typing import Literal, NamedTuple

Area = Literal["broker", "store", "leases", "checkpoints", "schemas", "queries", "codec"]


class Finding(NamedTuple):
    level: Literal["ok", "skipped", "warning", "error"]
    area: Area
    text: str
    fix: str | None = None
