"""Fetches the schemas of a partition's events before its handler gets them.

So `event.value` never waits, and a registry that is away parks the partition with no handler half done.
"""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial

from eventproc.coordination.claim import Claim
from eventproc.coordination.records import Span
from eventproc.core.processor.delivery import Delivery
from eventproc.core.processor.dispatch import HookCaller
from eventproc.core.processor.key_concurrency import KeyConcurrency
from eventproc.core.worker.failure_policy import MAX_PAUSE, RetryState
from eventproc.model.event_serdes import EventSerdes, when_done
from eventproc.model.events import EventData
from eventproc.model.timing import doubling_pause

_FIRST_RETRY = 1.0
Deliver = Callable[[list[EventData]], Awaitable[None]]


class SchemaWait:
    def __init__(
        self, serdes: EventSerdes, claim: Claim, caller: HookCaller, delivery: Delivery | KeyConcurrency
    ) -> None:
        self._serdes = serdes
        self._claim = claim
        self._caller = caller
        self._guard = caller.guard
        self._delivery = delivery

    async def deliver(self, deliver: Deliver, events: list[EventData]) -> None:
        """Pass the events to `deliver` as their schemas arrive. Raises HaltedError."""
        while events:
            count, error = await self._serdes.readable(events, self._wait)
            if error is None:
                await deliver(events)
                return
            if count:
                ready, events = events[:count], events[count:]
                await deliver(ready)
            elif await self._park(events[0], error):
                del events[0]

    async def _park(self, event: EventData, error: Exception) -> bool:
        """Return False once the event can be read, and True if an operator has skipped it."""
        caller, guard, failures = self._caller, self._guard, 0
        while self._delivery.busy():  # hooks must not overlap, and this event has to be the next
            await guard.wait()
            guard.check()
        span = Span(*self._claim.id, event.offset, event.offset)
        skipping = partial(self._claim.asked_to_skip, span)
        failure: Exception | None = error
        while failure is not None:
            failures += 1
            caller.failing, caller.parked, caller.parked_on = failure, True, span
            await caller.report(failure, "partition parked", attempt=failures, offset=event.offset)
            await guard.sleep(doubling_pause(_FIRST_RETRY, failures, MAX_PAUSE), skipping)
            if skipping():
                await self._delivery.give_up(event, RetryState(failure))
                break
            _, failure = await self._serdes.readable([event], self._wait)
        caller.failing, caller.parked, caller.parked_on = None, False, None
        return failure is not None

    async def _wait(self, fetch: Future[object]) -> None:
        when_done(fetch, woken := asyncio.Event())
        while not fetch.done():
            self._guard.check()
            await self._guard.wait_for_io(woken)
