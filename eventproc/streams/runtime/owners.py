"""Tells which worker has each task, for reads of a key that is not here."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from eventproc.coordination.coordinator import Coordinator
from eventproc.coordination.records import MemberRecord
from eventproc.logs.buffers import wait_for_event
from eventproc.model.errors import EventProcError
from eventproc.streams.runtime.records import AppRecords
from eventproc.streams.runtime.settings import GROUP_TOPIC
from eventproc.streams.state.views import Owner


class Owners:
    """It goes by the assignment that the worker follows anyway, and reads each other heartbeat only once."""

    def __init__(
        self, coordinator: Coordinator, records: AppRecords, on_loop: Callable[[Callable[[], object]], object]
    ) -> None:
        self._coordinator, self._records, self._on_loop = coordinator, records, on_loop
        #: By member id. Replaced whole, since other threads read it.
        self._known: dict[str, Owner] = {}
        self._missed = asyncio.Event()

    def of(self, task: int) -> Owner | None:
        """None if the task is this worker's, or nobody's as far as it knows. No I/O; for any thread."""
        others = self._others()
        if (owner := self._known.get(others.get(task, ""))) is None and task in others:
            self._on_loop(self._missed.set)
        return owner

    async def follow(self, interval: float) -> None:
        while True:
            members = set(self._others().values())
            self._known = {name: owner for name, owner in self._known.items() if name in members}
            for name in members - self._known.keys():
                with suppress(EventProcError):  # the lease protocol reports a store that fails
                    record, _ = await self._records.read(MemberRecord, self._records.keys.member(name))
                    if record:
                        self._known = self._known | {name: Owner(record.address, record.advertised or None)}
            if members - self._known.keys():
                await asyncio.sleep(interval / 4)  # so that misses do not flood the store
            await wait_for_event(self._missed, interval)

    def _others(self) -> dict[int, str]:
        own, plan = self._coordinator.assignment()
        topic = plan.topics.get(GROUP_TOPIC) if plan else None
        return {
            task: name
            for task, name in enumerate(topic.owners if topic else ())
            if name and not name.startswith(own)
        }
