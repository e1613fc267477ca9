"""Polls every consumer group in the store. Only repeated reads show who is alive, and how lag develops."""

import asyncio
import math
from collections import deque
from dataclasses import dataclass, field

from eventproc.coordination.groups import GroupReader, GroupView, Round, list_groups
from eventproc.logs.base import OffsetRange
from eventproc.model.errors import EventProcError
from eventproc.model.timing import clock, wall_ms
from eventproc.monitoring.reports import Report, extents_of, group_report, total_lag
from eventproc.server.engine.backend import Backend
from eventproc.server.engine.listed_store import ListedStore
from eventproc.streams.runtime.settings import GROUP_TOPIC

#: The seconds between two polls while no client asks, and the minimum while one does.
IDLE_POLL_INTERVAL, _MIN_POLL_INTERVAL = 30.0, 1.5
_HISTORY_MS, LOG_TIMEOUT = 3_600_000, 4.0


@dataclass
class MonitoredGroup:
    reader: GroupReader
    report: Report = field(default_factory=dict)
    #: What the report was made from.
    view: GroupView | None = None
    extents: dict[str, OffsetRange] = field(default_factory=dict)
    #: Epoch milliseconds, and the group's lag.
    history: deque[tuple[int, int | None]] = field(default_factory=deque)


class GroupMonitor:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._groups: dict[tuple[str, str], MonitoredGroup] = {}
        self._lock = asyncio.Lock()
        self._polled_at = -math.inf
        self._store = ListedStore(backend.settings.manager, "groups/")

    async def keep_history(self) -> None:
        """Poll while nobody asks. It reads only the records that a listing shows to have changed."""
        await self.poll(by_listing=True)

    async def poll(self, *, by_listing: bool = False) -> dict[tuple[str, str], MonitoredGroup]:
        """Return the groups by topic and name. A very recent poll is not repeated."""
        backend = self._backend
        async with self._lock:
            if clock() < self._polled_at + _MIN_POLL_INTERVAL:
                return self._groups
            reads = Round(self._store)
            await backend.blocking(self._store.refresh if by_listing else self._store.pass_through)
            names = [(it.topic, it.group) for it in await backend.blocking(list_groups, self._store, reads)]
            groups = {it: self._groups.get(it) or self._new_group(*it) for it in names}
            # A few at a time, so that the requests of users still find threads.
            limit = asyncio.Semaphore(4)
            timeouts: list[str] = []
            polls = (self._read_group(each, reads, limit, timeouts) for each in groups.values())
            for failure in filter(None, await asyncio.gather(*polls, return_exceptions=True)):
                raise failure
            self._groups, self._polled_at = groups, -math.inf if by_listing else clock()
            return groups

    def _new_group(self, topic: str, group: str) -> MonitoredGroup:
        # A processor's reader has to see whether the store is one that keeps positions.
        store = self._store if topic == GROUP_TOPIC else self._backend.settings.manager
        return MonitoredGroup(GroupReader(store, topic, group))

    async def _read_group(
        self, group: MonitoredGroup, reads: Round, limit: asyncio.Semaphore, timeouts: list[str]
    ) -> None:
        """After one timeout from the broker, the remaining groups are reported from the store alone."""
        async with limit:
            view, extents = await self._backend.blocking(group.reader.read_or_error, reads), None
            fault = next(iter(timeouts), None)
            try:
                async with asyncio.timeout(LOG_TIMEOUT):
                    extents = None if fault else await extents_of(self._backend.log, view)
            except TimeoutError:
                timeouts.append(fault := f"the log did not answer in {LOG_TIMEOUT:g} s")
            except EventProcError as error:
                fault = str(error)
        group.view, group.extents = view, extents or {}
        group.report, history = group_report(view, extents, fault), group.history
        history.append((now := wall_ms(), total_lag(group.report)))
        while history[0][0] < now - _HISTORY_MS:
            history.popleft()
