"""What many workers in one process share, so that an idle one costs next to nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from eventproc.coordination.hosts import hosted_worker_id
from eventproc.coordination.lease_thread import LeaseThread
from eventproc.logs.base import Log
from eventproc.logs.known_topics import KnownTopics


@dataclass(frozen=True)
class WorkerHost:
    """Its workers have the same event loop, log, store and interval.

    Each keeps its own group, so it starts, fails and stops alone.
    """

    #: Hexadecimal, and unique to this run of the process.
    id: str
    log: Log
    leases: LeaseThread
    #: Makes a streams app's `WorkThread`.
    work_thread: Callable[[], Any]

    @cached_property
    def topics(self) -> KnownTopics:
        return KnownTopics(self.log)

    def worker_id(self, own: str) -> str:
        return hosted_worker_id(self.id, own)

    def listed_version(self, key: str) -> str | None:
        """The version that a record of its workers' groups had at the last beat, if that is known."""
        return self.leases.heartbeat.listed.get(key) if self.leases.heartbeat else None
