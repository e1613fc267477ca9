"""`checkpoint_in`: a partition's position commits in the user's own transaction.

The framework never sees that commit. So a position is an open send, which holds the checkpoint until a read
shows it to be committed. Each write expects the one before it, so none can pass one that was rolled back.

If a hook fails, the outcome of its commit may be unknown. So the partition goes back as after a failed send:
a fresh instance starts at the position that the database has, and gets no committed event again.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from itertools import takewhile
from operator import attrgetter

from eventproc.coordination.claim import Claim
from eventproc.coordination.messages import Offsets
from eventproc.coordination.positions import Abort, Position, Replacement
from eventproc.coordination.records import Checkpoint, decode
from eventproc.core.processor.at_least_once import DirectOutbox
from eventproc.core.processor.marks import Call, Marks, Send
from eventproc.core.processor.outbox import Failure
from eventproc.core.processor.position_store import PositionStore
from eventproc.core.processor.run_context import ProcessorRunContext
from eventproc.core.worker.lease_guard import Gate, LeaseGuard, TooLateError
from eventproc.model.errors import CheckpointError, ConfigurationError, EventProcError, OwnershipLostError
from eventproc.model.events import EventData, Origin
from eventproc.model.threads import has_running_loop

_OFFSET = attrgetter("offset")


class _Write(Send, eq=False, gc=False):
    """One call of `checkpoint_in`, and the record that it writes."""

    offset: int = 0
    data: bytes = b""


class DatabaseOutbox(DirectOutbox):
    """Until the first `checkpoint_in`, it does nothing that a DirectOutbox does not."""

    def __init__(
        self,
        run: ProcessorRunContext,
        claim: Claim,
        marks: Marks,
        guard: LeaseGuard,
        combine_from: int,
        checkpoint: Callable[[int], Checkpoint],
        store: PositionStore,
    ) -> None:
        """`checkpoint` says what to store for an offset."""
        super().__init__(run, claim, marks, guard, combine_from)
        self._checkpoint = checkpoint
        self._positions = store
        self._confirming: asyncio.Task[None] | None = None
        self._confirm_wake = asyncio.Event()
        self._confirm_now = False
        # The rest is under the marks' lock.
        #: The writes that are not known to be committed, in the order in which they were made.
        self._open: deque[_Write] = deque()
        #: The latest call that has written, with the last event that it had, and its writes.
        self._call: tuple[Call, int | None] | None = None
        self._attempts: list[_Write] = []
        #: The furthest write of the calls before that one.
        self._base: _Write | None = None
        #: The position that must be committed by now, and the one that is known to be.
        self._due = self._confirmed = 0
        #: That of the reader whose start has been checked.
        self._origin: Origin | None = None
        #: The latest call that has failed and kept its instance, as nothing showed `checkpoint_in` in use.
        self._retried: Send | None = None

    @property
    def busy(self) -> bool:
        return super().busy or (self._due > self._confirmed and not self.failures)

    async def checkpoint_in(self, connection: object, event: EventData) -> None:
        while answer := self._next_answer():
            with self._noting_congestion():
                await asyncio.wrap_future(answer)
        try:
            change = self._begin(event)
        except EventProcError as error:
            await self._positions.replace_in(connection, _abort_for(error))
            raise
        if not await self._positions.replace_in(connection, change):
            await self._positions.replace_in(connection, Abort.WHOLE)
            raise await self._explain(change)

    def checkpoint_in_blocking(self, connection: object, event: EventData) -> None:
        if has_running_loop():
            raise ConfigurationError(
                "checkpoint_in_blocking would block the event loop: use `await self.checkpoint_in(...)`"
            )
        while answer := self._next_answer():
            with self._noting_congestion():
                self.wait_blocking(answer)
        try:
            change = self._begin(event)
        except EventProcError as error:
            self._positions.replace_in_blocking(connection, _abort_for(error))
            raise
        if not self._positions.replace_in_blocking(connection, change):
            self._positions.replace_in_blocking(connection, Abort.WHOLE)
            raise self._guard.runtime.block_on(self._explain(change))

    def take_failure(self, error: Exception, *, blameless: bool) -> bool:
        with self._marks.lock:
            # On that connection it would never reach `checkpoint_in`, and the policy could skip every event.
            if self._retried and not self.failures and self._positions.is_disconnect(error):
                self._undone = self._undo(self._retried, "losing its connection")
        # After an earlier failure the handler's error is only its echo, and must not count against an event.
        return super().take_failure(error, blameless=blameless) or (
            self._positions.used and bool(self.failures)
        )

    def close(self) -> None:
        super().close()
        if self._confirming:
            self._confirming.cancel()

    def _next_answer(self) -> Future[None] | None:
        """What to wait for while sends are unanswered. Once the position commits, none can be made again."""
        with self._marks.lock:
            recent = takewhile(lambda send: not isinstance(send, _Write), reversed(self._marks.sends))
            if self.failures or self._marks.sealed or all(send.stored for send in recent):
                return None
            self._waiting_for_room.append(answer := Future[None]())
            answer.set_running_or_notify_cancel()
        self._call_soon(super()._hurry)
        return answer

    def _begin(self, event: EventData) -> Replacement:
        marks, write = self._marks, _Write("", None, 0)
        with marks.lock:
            self._positions.used = True
            self._check(event, write)
            if self._retried:
                raise self._distrust(write)
            write.offset = event.offset + 1
            expected = self._expected_by(write)
            write.data = self._positions.record(self._checkpoint(write.offset))
            self._attempts.append(write)
            self._open.append(write)
            marks.sends.append(write)
            marks.last = max(marks.last, event.offset)
        store = self._positions
        return Replacement(store.key, expected, write.data, self._run.settings.lease_duration, store.process)

    # The caller of these holds the marks' lock.

    def flush(self, offsets: Offsets) -> Future[None]:
        if self._call:
            self._marks.locate(caller := Send("", None, 0))
            if self._call == (caller.call, caller.last) and self._call[0].in_middleware:
                # Its transaction may still be open, and `checkpoint_in` has waited for the sends.
                (deferred := Future[None]()).set_result(None)
                return deferred
            if caller.call is self._call[0]:  # it would wait for ever for its own call to end
                self._expect_commit()
        return super().flush(offsets)

    def call_ended(self, call: Call, *, failed: bool, flushed: bool) -> None:
        marks, store = self._marks, self._positions
        failing: Send | None = None
        if self._call and self._call[0] is call:
            last = self._call[1]
            # In a run of single events, the latest write may be that of an event before the failing one.
            if failed and self._attempts and (last is None or last > marks.handled):
                failing = self._attempts[0]
            else:
                self._expect_commit()
        if failed and not failing and marks.origin and self._guard.allows(Gate.CLOSE):
            # The instance may have dropped rows that it had collected, or would add this call's again.
            if call.offset is not None:
                first, last = marks.events_of(call.offset)
                failing = Send("", None, 0, marks.marked(), first=first, last=last)
            elif marks.has_unmarked():
                failing = Send("", None, 0, marks.marked())
            if failing and not (store.used or 0 < marks.start <= store.start):
                self._retried, failing = failing, None
        if failing and not self.failures:
            self._undone = self._undo(failing, "checkpoint_in()")

    def _distrust(self, write: _Write) -> CheckpointError:
        """Go back, as the failed call would have if `checkpoint_in` had been known to be in use."""
        error = CheckpointError(
            "an earlier call of this instance has failed, and may have dropped or repeated rows that it had "
            "collected, so this transaction is refused and a fresh instance gets the events"
        )
        self._marks.sends.append(write)  # which holds the checkpoint
        self.failures.append(Failure(write, error, certain=False, own=True))  # so it counts against no event
        self._guard.halt()
        self._call_soon(self._halt)
        return error

    def _check(self, event: EventData, write: _Write) -> None:
        marks = self._marks
        if self._guard.forked:
            marks.refuse(None)
        if marks.sealed or not self._guard.allows(Gate.CLOSE):
            raise TooLateError(
                f"this instance no longer serves partition {self._claim.id}, because it has been closed or "
                "the lease has ended, so its transaction cannot commit"
            )
        if self.failures:
            raise self._flush_error()
        if self._positions.misuse:
            raise ConfigurationError(*self._positions.misuse.args)
        if marks.origin is None or getattr(event, "_origin", None) is not marks.origin:
            given = repr(event) if isinstance(event, EventData) else f"a {type(event).__name__}"
            raise ConfigurationError(
                f"checkpoint_in takes one event that this instance received, not {given}; "
                "for a batch, pass events[-1]"
            )
        marks.locate(write)
        write.unrepeatable = False
        if write.call is None:
            raise ConfigurationError(
                "checkpoint_in belongs to a call of a hook, and this one is from a task or thread that no "
                "running hook waits for. Call it from process_idle, or start the thread with "
                "asyncio.to_thread or contextvars.copy_context().run"
            )
        if event.offset > (marks.handled if write.last is None else write.last):
            raise ConfigurationError(
                f"checkpoint_in cannot pass offset {event.offset} here: that event has not been handled, and "
                "this is not its handler's call"
            )

    def _expected_by(self, write: _Write) -> bytes:
        """The record that must be there. A call may try a transaction again, and an earlier call may not."""
        call, write.call = write.call, None
        assert call is not None
        if self._base is None:
            self._base = _Write("", None, 0, offset=self._positions.start, data=self._positions.first)
            self._confirmed = self._base.offset
        if self._call != (call, write.last):
            self._base = max([*reversed(self._attempts), self._base], key=_OFFSET)
            self._call, self._attempts, call.sent = (call, write.last), [], True
        if self._marks.origin is not self._origin:
            if self._marks.start < self._base.offset:
                raise ConfigurationError(
                    f"initialize() has started partition {self._claim.id} at offset {self._marks.start}, and "
                    f"checkpoint_in has committed up to {self._base.offset - 1}, so events could repeat. "
                    "Return None from it. To handle events again, use `eventproc checkpoints reset`"
                )
            self._origin = self._marks.origin
        if write.offset <= self._base.offset:
            raise ConfigurationError(
                f"checkpoint_in has already passed offset {write.offset - 1} of partition {self._claim.id}, "
                "so this transaction could apply it twice: pass a later event each time"
            )
        return next(
            (each for each in reversed(self._attempts) if each.offset < write.offset), self._base
        ).data

    def _expect_commit(self) -> None:
        assert self._base is not None
        idle = self._due <= self._confirmed
        latest = max([*reversed(self._attempts), self._base], key=_OFFSET)
        self._due = max(self._due, latest.offset)
        self._positions.returned(latest.data)
        if idle:
            self._call_soon(self._wake_confirmer)

    def _add(self, send: Send, events: list[EventData]) -> None:
        after_write = self._call is not None and self._call[0] is send.call and self._attempts
        if after_write and not self._positions.misuse and (send.last or 0) < self._attempts[-1].offset:
            # This one still goes out, since its transaction may have committed. The next cannot commit.
            self._positions.misuse = ConfigurationError(
                "self.send was called after checkpoint_in for the same event, so a crash could lose what it "
                "sent: send first. checkpoint_in waits until the earlier sends are stored"
            )
            self._call_soon(partial(self._report, self._positions.misuse, "send came too late"))
        super()._add(send, events)

    # On the loop.

    def _close_stored(self) -> None:
        super()._close_stored()
        self._release_senders()

    def _hurry(self) -> None:
        super()._hurry()
        self._confirm_now = True
        self._confirm_wake.set()

    def _wake_confirmer(self) -> None:
        if self._confirming is None and self._writing:
            self._confirming = self._run.spawn(self._confirm_until_failure())
        self._confirm_wake.set()

    async def _confirm_until_failure(self) -> None:
        guard, read_at = self._guard, -math.inf
        while not self.failures:
            due = self._due
            if due <= self._confirmed:
                await guard.runtime.wait(self._confirm_wake, None)
            elif (early := read_at - guard.now()) > 0 and not self._confirm_now:
                await guard.runtime.wait(self._confirm_wake, early)
            else:
                read_at, self._confirm_now = guard.now() + self._positions.confirm_interval, False
                try:
                    found = await self._positions.read()
                    self._confirm(due, self._offset_in(found))
                except OwnershipLostError as error:
                    self._fail(self._open[0], error)
                except EventProcError as error:
                    if self.error is None:
                        self._report(error, "cannot read the position")
                    self.error = error
                    continue
                guard.wake.set()

    def _confirm(self, due: int, committed: int) -> None:
        self.error = None
        with self._marks.lock:
            self._confirmed = committed
            while self._open and self._open[0].offset <= committed:
                self._open.popleft().stored = True
        self._close_stored()
        if committed < due:
            self._fail(self._open[0], _not_committed(self._open[0]))

    async def _explain(self, refused: Replacement) -> Exception:
        """Why the database has refused a write. The partition goes back, whatever the handler does next."""
        blamed = self._attempts[-1]
        found = await self._positions.read()
        try:
            committed = self._offset_in(found)
        except OwnershipLostError as lost:
            error: Exception = lost
        else:
            if found == refused.expected:
                error = self._positions.other_database()
            elif committed > self._offset_in(refused.expected) or committed >= blamed.offset:
                error = CheckpointError(
                    f"an earlier transaction of this call has committed up to offset {committed - 1}, so "
                    "this one is refused, and the partition goes on from there"
                )
            else:
                with self._marks.lock:
                    blamed = next((each for each in self._open if each.offset > committed), blamed)
                error = _not_committed(blamed)
        self._fail(blamed, error)
        return error

    def _offset_in(self, data: bytes | None) -> int:
        """Raises OwnershipLostError if the record is not this claim's."""
        position = None if data is None else decode(Position, self._positions.key, data)
        if position is None or position.epoch != self._claim.epoch:
            raise self._claim.lost()
        return position.checkpoint.offset if position.checkpoint else 0


def _abort_for(error: EventProcError) -> Abort:
    """A ConfigurationError has to reach the failure policy as it is, or its event could be skipped."""
    return Abort.INNERMOST if isinstance(error, ConfigurationError) else Abort.WHOLE


def _not_committed(write: _Write) -> ConfigurationError:
    return ConfigurationError(
        f"the transaction in which checkpoint_in passed offset {write.offset - 1} was not committed when its "
        "hook returned or flushed, so its events come again. Commit it first, or let the error that ended it "
        "leave the hook. With psycopg, connect with autocommit=True, or transaction() may be only a savepoint"
    )
