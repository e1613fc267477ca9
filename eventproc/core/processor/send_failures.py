"""Applies the failure policy to sends, which fail after their handler has returned.

By then the instance has seen later events, and may have dropped what it had collected for the send. So the
partition goes back to its last safe checkpoint with a fresh instance, as after a crash. This remembers the
calls whose sends failed, so that each is retried alone, split or given up when its events come again.
"""

import asyncio
import math
from bisect import bisect_left, bisect_right
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

from eventproc.coordination.claim import Claim
from eventproc.coordination.records import Span
from eventproc.core.processor.delivery import Delivery
from eventproc.core.processor.dispatch import HookCaller
from eventproc.core.processor.key_concurrency import KeyConcurrency
from eventproc.core.processor.marks import Marks, Send
from eventproc.core.processor.outbox import Failure, Outbox
from eventproc.core.processor.run_context import ProcessorRunContext
from eventproc.core.processor.splitting import parts, unreadable
from eventproc.core.worker.failure_policy import RetryState
from eventproc.core.worker.lease_guard import Gate, LeaseGuard
from eventproc.core.worker.partition_context import failed_at
from eventproc.model.errors import ConfigurationError, RefusedError
from eventproc.model.events import EventData

_OFFSET, _FIRST, _LAST = attrgetter("offset"), attrgetter("first"), attrgetter("last")
#: How long a failure's report waits for its event to be read again, and how many are decoded at a time.
_READ_TIMEOUT, _CHUNK = 2.0, 500


@dataclass(eq=False)
class _FailedCall:
    #: The offsets of its first and last event. Both are -1 for a send that no event made.
    first: int
    last: int
    state: RetryState
    #: Whether it is part of a split batch. That gets no retries until it is a single event.
    split: bool = False


class SendFailures:
    """Lasts as long as the claim, through each return to a checkpoint."""

    def __init__(self, run: ProcessorRunContext, claim: Claim, guard: LeaseGuard) -> None:
        #: In order of offset, until the checkpoint has passed them.
        self.calls: list[_FailedCall] = []
        #: The failure that the partition is held up by.
        self._current: _FailedCall | None = None
        #: The last failure of a send that no event made, and the checkpoint that it held.
        self._eventless: tuple[int, _FailedCall] | None = None
        self._run = run
        self._claim = claim
        self._guard = guard
        # For one instance: how many of its failures have been looked at, and the calls that they count for.
        self._seen = 0
        self._counted: set[int | None] = set()
        #: An error of several combined sends, which only their repeat can pin on one.
        self._unplaced: Exception | None = None

    # Any thread may read these three.

    @property
    def failing(self) -> Exception | None:
        return call.state.error if (call := self._current) else None

    @property
    def parked(self) -> Exception | None:
        return call.state.error if (call := self._current) and call.state.parked else None

    @property
    def parked_on(self) -> Span | None:
        call = self._current
        return self._span(call) if call and call.state.parked and not call.state.blameless else None

    async def count(self, outbox: Outbox, caller: HookCaller, *, closed: bool = False) -> None:
        """Report the new failures, and decide what follows for each. A `closed` instance is not told."""
        policies = self._run.settings.on_failure
        while fresh := outbox.failures[self._seen :]:
            events = await self._events_of(fresh)
            self._seen += len(fresh)
            for send, error, certain, own in fresh:
                refused = isinstance(error, RefusedError)
                from_event = refused or isinstance(error, ConfigurationError) if own is None else own
                if from_event and not certain:  # the sends are repeated one by one, which tells whose it is
                    self._unplaced = error
                    continue
                # One outage fails every send in flight, and counts once.
                if send.first in self._counted or (self._counted and not refused):
                    continue
                if refused and send.collected and send.first is not None and policies.blames_event(error):
                    error = _cause_unknown(error)
                call = self._call_of(send, error)
                retry = not (call.split and call.first < call.last)
                call.state.record(
                    error, policies, blameless=not from_event or send.first is None, retry=retry
                )
                if not self._counted or self._current is None or call.first < self._current.first:
                    self._current = call
                self._counted.add(send.first)
                self._run.counters[self._claim.task].failures += 1
                what = "send failed" if own is None else "handler failed"
                what = "partition parked" if call.state.parked else what
                details = {
                    "attempt": call.state.attempts,
                    "offset": send.hold if send.first is None else send.first,
                }
                event = events.get(send.first) if send.first == send.last else None
                about = failed_at(caller.context, send.first, event)
                if closed:
                    self._run.reporter.report(error, about, what, **details)
                else:
                    await caller.report(error, what, about, **details)

    async def _events_of(self, failures: list[Failure]) -> dict[int | None, EventData]:
        """Read the events for the error handler. Keeping them with the sends would defeat the memory budget.

        A send that fails in an outage is left out, since its event could not be read either.
        """
        wanted = {
            send.first
            for send, error, certain, own in failures
            if certain and send.first is not None and send.first == send.last
            if own is not None or isinstance(error, RefusedError | ConfigurationError)
        }
        found: dict[int | None, EventData] = {}
        if not (wanted and self._run.reporter.has_handler):
            return found
        guard, topic, wake = self._guard, self._run.settings.connection.topic, asyncio.Event()
        last, deadline = max(wanted), guard.now() + _READ_TIMEOUT
        with closing(self._run.log.read(topic, self._claim.task, min(wanted), wake)) as reader:
            reader.origin = self._run.settings.serdes.bind(reader.origin)
            reader.expect(self._claim.checkpoints[topic].identity, None)
            while reader.position <= last and guard.now() < deadline and guard.allows(Gate.CLOSE):
                events = reader.take(min(_CHUNK, last + 1 - reader.position))
                found |= {event.offset: event for event in events if event.offset in wanted}
                if events:
                    await asyncio.sleep(0)
                elif reader.failure or reader.transient_error:
                    break
                elif reader.position <= last:
                    await guard.wait_for(wake, deadline - guard.now())
        return found

    def report_unplaced(self, caller: HookCaller) -> None:
        """For when the partition closes, so that no repeat will report it."""
        if self._unplaced and not self._counted:
            self._run.reporter.report(self._unplaced, caller.context, "send failed")

    def forget_before(self, offset: int) -> None:
        """The calls before `offset` have committed, although they failed."""
        if self._current and 0 <= self._current.last < offset:
            self._current = None

    async def back_off(self) -> None:
        """Wait before the fresh instance starts. Raises HaltedError."""
        self._seen, self._counted, self._unplaced = 0, set(), None
        if call := self._current:
            await self._guard.sleep(call.state.pause, partial(self._given_up, call))
            if call.first < 0:  # nothing says that it will be sent again
                self._current = None

    async def deliver(
        self, events: list[EventData], delivery: Delivery | KeyConcurrency, marks: Marks, outbox: Outbox
    ) -> None:
        """Like `delivery.deliver`, while there are failed calls. Raises HaltedError."""
        calls, guard = self.calls, self._guard
        del calls[: bisect_left(calls, marks.safe_offset(), key=_LAST)]
        while events:
            if self._current and self._current.last < events[0].offset:
                self._current = None
            index = bisect_left(calls, events[0].offset, key=_LAST)
            call = calls[index] if index < len(calls) else None
            if call is None or call.first > events[0].offset:
                await delivery.deliver(_take_before(events, call.first if call else math.inf))
            elif not self._given_up(call):
                # Later events wait, or each retry would repeat their sends too.
                last = events[-1].offset
                await delivery.deliver(_take_before(events, call.last + 1))
                while delivery.busy():
                    await guard.wait()
                    guard.check()
                await outbox.drain()
                guard.check()
                if self._current is call and last >= call.last:
                    self._current = None
            elif call.first < call.last:
                suspect = unreadable(events, call.state.error)
                calls[index : index + 1] = [
                    _FailedCall(part[0], part[-1], RetryState(call.state.error), split=True)
                    for part in parts(call.first, call.last + 1, None if suspect is None else suspect.offset)
                ]
                self._current = None
            else:
                await guard.sleep()
                call.state.given_up = True  # an operator's request may be gone by the next time
                await delivery.give_up(events.pop(0), call.state)
                if self._current is call:
                    self._current = None

    def _call_of(self, send: Send, error: Exception) -> _FailedCall:
        first, last, calls = send.first, send.last, self.calls
        if first is None or last is None:
            if self._eventless is None or self._eventless[0] != send.hold:
                self._eventless = send.hold, _FailedCall(-1, -1, RetryState(error))
            return self._eventless[1]
        low, high = bisect_left(calls, first, key=_LAST), bisect_right(calls, last, key=_FIRST)
        call = calls[low] if low < high else _FailedCall(first, last, RetryState(error))
        call.first, call.last = first, last  # a batch may have come again with fewer events
        calls[low:high] = [call]
        return call

    def _given_up(self, call: _FailedCall) -> bool:
        state = call.state
        has_failed = state.attempts > 0
        skippable = has_failed and not state.blameless and (state.parked or call.first < call.last)
        return state.given_up or (skippable and self._claim.asked_to_skip(self._span(call)))

    def _span(self, call: _FailedCall) -> Span:
        return Span(self._run.settings.connection.topic, self._claim.task, call.first, call.last)


def _cause_unknown(refusal: Exception) -> ConfigurationError:
    """This parks. If the handler collects events, the policy would discard each later one in turn."""
    error = ConfigurationError(
        f"{refusal}. The send may hold the output of earlier events, which are unmarked and sent nothing, so "
        "no event is discarded for it. If it does not, mark the events that send nothing too"
    )
    error.__cause__ = refusal
    return error


def _take_before(events: list[EventData], offset: float) -> list[EventData]:
    taken = events[: bisect_left(events, offset, key=_OFFSET)]
    del events[: len(taken)]
    return taken
