"""What a topic keeps, in terms of Kafka's topic settings."""

from collections.abc import Mapping

from eventproc.logs.base import TOMBSTONES_KEPT, Keeping

_UNLIMITED = {"retention.ms": "-1", "retention.bytes": "-1"}
# Only closed segments are compacted or deleted, and by default one closes at 1 GiB.
_OURS = {"message.timestamp.type": "CreateTime", "segment.bytes": str(64 << 20)}

SETTINGS: dict[Keeping, dict[str, str]] = {
    "default": {},
    "compacted": {"cleanup.policy": "compact", "delete.retention.ms": str(TOMBSTONES_KEPT * 1000), **_OURS},
    "until trimmed": {"cleanup.policy": "delete", **_UNLIMITED, **_OURS},
}
DECISIVE = ["cleanup.policy", "delete.retention.ms", "message.timestamp.type", *_UNLIMITED]


def suffices(settings: Mapping[str, str | None], keeping: Keeping) -> bool:
    """`settings` are the DECISIVE ones. A broker that leaves one out is taken to have Kafka's default."""
    if keeping == "default":
        return True
    if keeping == "until trimmed" and settings.get("message.timestamp.type") == "LogAppendTime":
        return False  # it would replace each event's time
    policy = settings.get("cleanup.policy", "delete") or ""
    limits = settings.get("retention.ms") or 0, settings.get("retention.bytes") or -1
    if "delete" in policy and any(int(limit) >= 0 for limit in limits):
        return False
    if "compact" not in policy:
        return True
    kept = settings.get("delete.retention.ms")
    return keeping == "compacted" and (kept is None or int(kept) >= TOMBSTONES_KEPT * 1000)
