"""Passes events to the handler, and applies the failure policy when it fails."""

import asyncio
import inspect
from bisect import bisect_left
from collections.abc import Awaitable, Callable
from functools import partial
from operator import attrgetter

from eventproc.coordination.claim import Claim
from eventproc.coordination.records import Span
from eventproc.core.processor.dispatch import HookCaller, Outcome
from eventproc.core.processor.instances import HandlerTimeoutError, Instances
from eventproc.core.processor.marks import Marks
from eventproc.core.processor.outbox import Outbox
from eventproc.core.processor.retry_names import RetryTopic
from eventproc.core.processor.retry_reading import with_copies
from eventproc.core.processor.run_context import ProcessorRunContext
from eventproc.core.processor.splitting import parts, unreadable
from eventproc.core.worker.dead_letters import dead_letter
from eventproc.core.worker.deferred import restored, retry_copy
from eventproc.core.worker.failure_policy import MAX_PAUSE, RetryState, caused_by, delays_ms, includes
from eventproc.core.worker.lease_guard import Condition, HaltedError
from eventproc.core.worker.partition_context import failed_at
from eventproc.core.worker.user_code import end_child, resolve
from eventproc.model.errors import EventProcError, LogError, OwnershipLostError
from eventproc.model.events import EventData, forget_decoded

_OFFSET = attrgetter("offset")
#: After a call that blocked the loop for this long, the next is timed too. A sample would mostly be noise.
_BLOCKING = 0.0001


class Delivery:
    """Makes one handler call at a time. Under `key_concurrency`, each slot has its own."""

    def __init__(
        self,
        run: ProcessorRunContext,
        claim: Claim,
        instances: Instances,
        marks: Marks,
        outbox: Outbox,
        caller: HookCaller,
        on_freed: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_freed` is called when `deliver` no longer holds any event, before others get their turn."""
        self.batched = marks.batched = instances.batched
        self.on_loop = inspect.iscoroutinefunction(instances.handler)
        self.caller = caller
        self._on_freed = on_freed
        self._run = run
        self._claim = claim
        self._instances = instances
        #: The calls that were running when this process froze and lost a lease. A clean repeat removes one.
        self.overruns = run.overruns.calls[caller.context.topic, caller.context.partition_id]
        self._marks = marks
        self._outbox = outbox
        self._counters = run.counters[claim.task]
        self._dispatcher = caller.dispatcher
        self._guard = caller.guard
        self._policies = run.settings.on_failure
        self._limiter = run.rate_limiter
        self._name = "process_events" if self.batched else "process_event"

    async def deliver(self, events: list[EventData]) -> None:
        """Return once each event has been handled, deferred or given up. Raises HaltedError."""
        if self.batched:
            await self.handle_error(events, await self._call(events))
            events.clear()
            self._on_freed()
            await asyncio.sleep(0)
            return
        while events and self.overruns:
            event = [events.pop(0)]
            await self.handle_error(event, await self._call(event))
            await asyncio.sleep(0)
        while events:
            await self._guard.sleep()
            allowed, limiter = events, self._limiter
            if limiter:
                allowed = events[: await limiter.take_some(self._guard, events[0].offset, len(events))]
            began, error, returned = self._guard.now(), None, False
            self._marks.in_hand = events
            try:
                error = await self._dispatcher.call_each(
                    self._instances.handler, allowed, on_loop=self.on_loop
                )
                returned = error is None
            finally:
                handled = bisect_left(events, self._marks.position, key=_OFFSET)
                if not self._guard.leased and 0 <= (latest := handled - returned) < len(events):
                    self._record_overrun([events[latest]], began, self._dispatcher.cpu_seconds)
            self._count(began, handled, timed=returned)
            if limiter:
                limiter.settle(self._guard, len(allowed), handled + (error is not None))
            del events[:handled]
            if error is not None:
                await self.handle_error(events[:1], error)
                del events[0]  # only now, since its age is the partition's lag
            if not events:
                self._on_freed()
            await asyncio.sleep(0)  # a handler that never awaits would starve the loop

    def waiting(self) -> list[EventData]:
        """Some of the events that it holds after `deliver` has returned, with the first among them."""
        return []

    def busy(self) -> bool:
        """Whether calls are still in flight after `deliver` has returned."""
        return False

    @property
    def needs_measuring(self) -> bool:
        """Whether calls must be timed and paced, which rules out `call_fast`."""
        dispatcher = self._dispatcher
        heavy = dispatcher.cpu_heavy or dispatcher.blocked_seconds > _BLOCKING
        return heavy or bool(self.overruns) or self._limiter is not None

    async def call_fast(self, event: EventData) -> Exception | None:
        """The fast path from a slot to an async handler. The slot has checked the lease guard."""
        dispatcher, counters = self._dispatcher, self._counters
        began = dispatcher.begin(event.offset)
        try:
            if (result := await self._instances.handler(event)) is not None:
                await resolve(result)
        except BaseException as error:
            self._count(began, 0, timed=False)
            if not (self._guard.leased or self._guard.forked):
                self._record_overrun([event], began, None)
            return dispatcher.end(error)
        # `_count` and `Dispatcher.end`, inlined: with many calls in flight, this path saturates a core.
        if self._guard.forked:
            end_child(None)
        counters.handled += 1
        counters.handler_seconds += (now := self._guard.now()) - began
        if now >= self._guard.lease.until:
            self._record_overrun([event], began, None)
        self._marks.end(failed=False)
        dispatcher.busy_since = None
        return None

    async def _call(self, events: list[EventData]) -> Exception | None:
        while True:  # a pause can come while the call waits for a thread or for the pacer
            await self._guard.sleep()
            try:
                return await self.call_if(self._guard.may_work, events)
            except HaltedError:
                continue

    async def call_if(self, gate: Condition, events: list[EventData]) -> Exception | None:
        """Call the handler once, and return its error. Raises HaltedError if `gate` refuses."""
        was_parked = bool(self.overruns) and await self._park_if_overrun(events)
        if self._limiter:
            await self._limiter.take(self._guard, events[0].offset, len(events))
        # A copy, since the handler may change its list.
        argument, began = events.copy() if self.batched else events[0], self._guard.now()
        outcome, last = Outcome(), events[-1].offset
        self._marks.in_hand = events
        try:
            outcome = await self._dispatcher.call(
                self._instances.handler, argument, gate=gate, last=last, on_loop=self.on_loop
            )
        finally:
            if outcome.called and not self._guard.leased:
                self._record_overrun(events, began, self._dispatcher.cpu_seconds)
        if not outcome.called:
            if self._limiter:
                self._limiter.settle(self._guard, len(events), 0)
            raise HaltedError
        if self.overruns and self._guard.leased:
            for first in self._overruns_among(events):
                del self.overruns[first]
        if was_parked and self._guard.leased:
            self.caller.failing, self.caller.parked = None, False
        self._count(began, len(events) if outcome.error is None else 0, timed=outcome.error is None)
        return outcome.error

    async def _park_if_overrun(self, events: list[EventData]) -> bool:
        """Park before repeating a call that cost a lease, so that it is visible and other partitions run."""
        position = self._marks.position
        for first in [first for first, call in self.overruns.items() if call.last_offset < position]:
            del self.overruns[first]
        for first in self._overruns_among(events):
            if error := self.overruns[first].error:
                self.caller.failing, self.caller.parked = error, True
                await self._guard.sleep(MAX_PAUSE)
                return True
        return False

    def _overruns_among(self, events: list[EventData]) -> list[int]:
        low, high = events[0].offset, events[-1].offset
        return [first for first, call in self.overruns.items() if first <= high and call.last_offset >= low]

    def _record_overrun(self, events: list[EventData], began: float, cpu: float | None) -> None:
        self._run.overruns.record(self.caller.context, events, began, cpu)

    def _count(self, began: float, handled: int, *, timed: bool) -> None:
        counters = self._counters
        counters.handled += handled
        counters.handler_seconds += self._guard.now() - began
        if timed:
            counters.timed += handled
            counters.cpu_seconds += self._dispatcher.cpu_seconds
            counters.blocked_seconds += self._dispatcher.blocked_seconds

    async def handle_error(
        self, events: list[EventData], error: Exception | None, retry: bool = True
    ) -> None:
        """Apply the failure policy to the error, if any. Without `retry`, a bad batch is split at once."""
        caller, state = self.caller, None
        while error is not None:
            blameless = self._is_blameless(events, error)
            if caller.sent_too_late(error) or self._outbox.take_failure(error, blameless=blameless):
                raise HaltedError
            self._counters.failures += 1
            state = state or RetryState(error)
            state.record(error, self._policies, blameless=blameless, retry=retry)
            span = Span(*self._claim.id, events[0].offset, events[-1].offset)
            caller.failing, caller.parked = error, state.parked
            caller.parked_on = span if state.parked and not blameless else None
            what = "partition parked" if state.parked else f"{self._name} failed"
            about = failed_at(caller.context, span.first, events[0] if len(events) == 1 else None)
            await caller.report(error, what, about, attempt=state.attempts, offset=events[0].offset)
            skipping = partial(self._asked_to_skip, span, state)
            if not (state.given_up or skipping()):
                await self._instances.before_retry(
                    state.pause, span.first, parked=state.parked, unless=skipping
                )
            forget_decoded(events)
            if state.given_up or skipping():
                await (self._split(events, error) if len(events) > 1 else self.give_up(events[0], state))
                break
            await asyncio.sleep(0)
            error = await self._call(events)
        caller.failing, caller.parked, caller.parked_on = None, False, None

    def _is_blameless(self, events: list[EventData], error: Exception) -> bool:
        """Trouble with checkpoints or sends would hit every event, also as a time-out while waiting."""
        limit = self._policies.timeout if caused_by(error, HandlerTimeoutError) else None
        if limit is not None and self._outbox.held_up_a_call(limit):
            return True
        return includes(error, OwnershipLostError) or self._marks.was_flushing(events[-1].offset)

    def _asked_to_skip(self, span: Span, state: RetryState) -> bool:
        """For `checkpoints skip`. A failing batch is split at once, and only a parked event is passed."""
        ready = state.parked or span.first < span.last
        return ready and not state.blameless and self._claim.asked_to_skip(span)

    async def _split(self, events: list[EventData], error: Exception) -> None:
        """Pass on a failed batch in parts, in order. An event gets its retries once it is tried alone."""
        suspect = unreadable(events, error)
        index = None if suspect is None else bisect_left(events, suspect.offset, key=_OFFSET)
        for span in parts(0, len(events), index):
            part = events[span.start : span.stop]
            await asyncio.sleep(0)
            await self.handle_error(part, await self._call(part), retry=len(part) == 1)

    async def give_up(self, record: EventData, state: RetryState) -> None:
        """Pass over an event, once any copy of it is safe. In a retry topic, `record` is such a copy."""
        self._guard.check()
        run, counters, group = self._run, self._counters, self._run.settings.consumer_group
        event = restored(record) if run.retry else record
        about = failed_at(self.caller.context, record.offset, record)
        if delays := delays_ms(state.policy)[event.attempt - 1 :] if state.policy else None:
            what, retry = "event deferred", RetryTopic(self.caller.context.topic, group, delays[0])
            copy = retry_copy(record, event, self._claim.generation, run.now_ms(), delays[0])
            # Beforehand, since the partition may be halted with the write's outcome unknown.
            counters.last_deferred = max(counters.last_deferred, record.offset)
            write = self._writing_once(record, copy, retry.name)
            send = partial(self._divert, "retry copy", record.offset, retry.name, write)
            await self.caller.until_done("deferring", send, about)
            counters.deferred += 1
        elif topic := self._policies.dead_letter_topic(state.policy):
            what, copy = "event dead-lettered", dead_letter(event, group, state.error)
            write = partial(self._outbox.divert, record.offset, copy, topic, None)
            send = partial(self._divert, "dead letter", record.offset, topic, write)
            await self.caller.until_done("dead-lettering", send, about)
            counters.dead_lettered += 1
        else:
            what = "event skipped"
            counters.skipped += 1
        self._marks.give_up(record.offset)
        run.logger.warning(what, topic=event.topic, partition=event.partition_id, offset=event.offset)

    def _writing_once(self, record: EventData, copy: EventData, topic: str) -> Callable[[], Awaitable[None]]:
        """A write that fails may have arrived, and with a second copy the event would come back twice."""
        tried = False

        async def write() -> None:
            nonlocal tried
            if tried:
                found = await with_copies(self._run.log, self._claim, self._guard, topic, record.offset)
                if (record.offset, record.timestamp) in found:
                    return
            tried = True
            await self._outbox.divert(record.offset, copy, topic, self._claim.task)

        return write

    async def _divert(
        self, what: str, offset: int, topic: str, write: Callable[[], Awaitable[None]]
    ) -> Outcome:
        try:
            await write()
        except EventProcError as cause:
            failure = LogError(f"cannot write the {what} of offset {offset} to {topic!r}: {cause}")
            failure.__cause__ = cause
            return Outcome(error=failure)
        return Outcome()
