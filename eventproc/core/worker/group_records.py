"""Reads a group's records in the partition manager's store, from the event loop."""

import asyncio
from collections.abc import Callable, Collection
from typing import TypeVar

from eventproc.coordination.claim import Claim
from eventproc.coordination.patterns import first_matches
from eventproc.coordination.records import Keys, PartitionRecord, R, TaskId, decode
from eventproc.coordination.store import PartitionManager, with_retries
from eventproc.core.worker.settings import WorkerSettings
from eventproc.model.errors import StoreError
from eventproc.model.threads import DaemonThreads

_T = TypeVar("_T")


class GroupRecords:
    """The store's calls block, so they run on threads, with a time-out."""

    def __init__(self, manager: PartitionManager, topic: str | None, settings: WorkerSettings) -> None:
        self.manager = manager
        self.keys = Keys(topic, settings.consumer_group)
        self._group = settings.consumer_group
        self._timeout = settings.lease_duration
        self._threads = DaemonThreads("eventproc-records", 16, keep_idle=False)

    async def still_owned(self, claim: Claim) -> bool:
        record, _ = await self.read(PartitionRecord, self._partition_key(claim.id))
        return record is not None and record.owner is not None and record.epoch == claim.epoch

    async def has_read(self, topic: str) -> bool:
        """Whether the group has ever claimed the topic."""
        return await self.call(self.manager.read, self._partition_key(TaskId(topic, 0))) is not None

    async def may_have_deferred(self) -> bool:
        """Retry topics put a group in its shared fleet, whose plan stays."""
        try:
            return await self.call(self.manager.read, Keys(None, self._group).plan) is not None
        except StoreError:  # joining reports it, if it lasts
            return True

    async def first_matches(self, pattern: str, found: Collection[str]) -> set[str]:
        return await self.call(
            lambda _: first_matches(self.manager, self._group, pattern, found), self.keys.patterns
        )

    def join(self, timeout: float) -> None:
        """Wait for the threads, which end with their calls. One outlives a start that was cancelled."""
        self._threads.join(timeout)

    def _partition_key(self, task: TaskId) -> str:
        return Keys(task.topic, self._group).partition(task.partition)

    async def call(self, function: Callable[[str], _T], key: str) -> _T:
        try:
            async with asyncio.timeout(self._timeout):
                return await asyncio.wrap_future(self._threads.submit(with_retries, function, key))
        except TimeoutError:
            raise StoreError(f"the store did not answer about {key!r} in {self._timeout:g} s") from None

    async def read(self, kind: type[R], key: str) -> tuple[R | None, str | None]:
        found = await self.call(self.manager.read, key)
        return (decode(kind, key, found[0]), found[1]) if found else (None, None)
