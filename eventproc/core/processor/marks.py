"""Marks: the events that `update_checkpoint` has declared done, from which the checkpoint follows."""

import math
import threading
from bisect import bisect_right, insort
from collections import deque
from collections.abc import Coroutine, Iterable, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, NoReturn, Protocol

import msgspec

from eventproc.coordination.claim import Claim
from eventproc.model.errors import CheckpointError, ConfigurationError
from eventproc.model.events import EventData, Origin
from eventproc.model.threads import has_running_loop


class Call(msgspec.Struct, eq=False):
    """One call of a hook. Without `key_concurrency`, a run of `process_event` calls counts as one."""

    marks: "Marks"
    #: The last event that it delivers, if any.
    offset: int | None
    on_shared_thread: bool
    #: Under `key_concurrency`, its marks, which count once it returns. None once it has ended.
    marked: list[int] | None
    flush: Future[None] | None = None
    #: The highest checkpoint that it has flushed.
    flushed: int = -1
    #: Whether it has added to a transaction.
    sent: bool = False
    #: Whether middleware is open around it, and whether it has flushed meanwhile.
    in_middleware: bool = False
    owes_flush: bool = False


class Send(msgspec.Struct, eq=False, gc=False):
    """One call of `self.send`. There can be so many that tracking them would cost more than sending."""

    topic: str
    partition: int | None
    size: int
    #: The checkpoint may not pass this offset until the send is stored.
    hold: int = 0
    #: The running hook that made it, and the offsets of that call's first and last event.
    call: Call | None = None
    first: int | None = None
    last: int | None = None
    #: The offset after the last event that had been handled when it was made.
    position: int = 0
    #: Whether the handler may have collected it from earlier events, which are unmarked and sent nothing.
    collected: bool = False
    #: Whether no event that could come again has caused it, so that only sending it again can replace it.
    unrepeatable: bool = False
    stored: bool = False
    #: Kept if it is unrepeatable, and under `exactly_once`.
    events: Sequence[EventData] = ()
    #: Under `exactly_once`, it commits with the first checkpoint above this.
    due: float = 0


class Sender(Protocol):
    """The partition's Outbox, as marks and instances see it."""

    def send(
        self, events: EventData | Iterable[EventData], topic: object, partition_id: object
    ) -> Coroutine[Any, Any, None]: ...

    def send_blocking(
        self, events: EventData | Iterable[EventData], topic: object, partition_id: object
    ) -> None: ...

    async def checkpoint_in(self, connection: object, event: EventData) -> None: ...

    def checkpoint_in_blocking(self, connection: object, event: EventData) -> None: ...

    def flush(self, offsets: dict[str, int]) -> Future[None]: ...

    def wait_blocking(self, future: Future[None]) -> None: ...

    def call_ended(self, call: Call, *, failed: bool, flushed: bool) -> None: ...


_OFFSET = attrgetter("offset")
#: Tells which call makes a mark or a send, since calls can overlap and users can start tasks of their own.
_call: ContextVar[Call | None] = ContextVar("eventproc_call", default=None)


def current_call() -> Call:
    call = _call.get()
    assert call is not None
    return call


class Marks:
    """Written by hooks and read by the coordinator, each on its own thread.

    All offsets here are those of an event, so the checkpoint is one more. A mark counts once the call that
    made it has returned, and never reaches past the last event whose handler returned. So a failed event is
    not passed even if `close` or `process_error` marks it. Only a flush from its own handler can do that.
    """

    __slots__ = (
        "_auto",
        "_claim",
        "_current",
        "_delivering",
        "_durable",
        "_flush",
        "_forked",
        "_gap",
        "_in_call",
        "_sealed",
        "_sent_before",
        "_sent_through",
        "_start",
        "_started",
        "_topic",
        "batched",
        "committed",
        "handled",
        "in_hand",
        "last",
        "lock",
        "origin",
        "outbox",
        "sends",
        "settled",
    )

    #: The Outbox sets this as it is created.
    outbox: Sender

    def __init__(self, claim: Claim, topic: str, start: int, *, durable: bool, auto: bool) -> None:
        self._claim = claim
        self._topic = topic
        self._durable = durable
        self._auto = auto
        self.lock = threading.Lock()
        self._in_call = self._delivering = self._forked = self._started = False
        #: The last event of the latest call that has sent, and of the one before that.
        self._sent_through = self._sent_before = -1
        self._sealed: int | None = None
        self._flush: Future[None] | None = None
        #: The latest range of offsets that were passed over. A mark in it counts as one at its end.
        self._gap = range(-2, -2)
        #: The origin of the events that `update_checkpoint` marks inline. If None, it always calls `add`.
        self.origin: Origin | None = None
        #: The highest mark now, the highest mark when the current call began, and the last event handled.
        self.last = self.settled = self.handled = start - 1
        self._start = start
        self._current: Call | None = None
        #: The events that the handler is being given, and whether it gets them as a batch.
        self.in_hand: list[EventData] = []
        self.batched = False
        #: The sends that are not yet stored, in order, with any behind them that are. Under `lock`.
        self.sends: deque[Send] = deque()
        #: Under `exactly_once`, the position that the log is known to have.
        self.committed = 0

    def resume_at(self, offset: int) -> None:
        """Replace the checkpoint that this began with, before any hook is called."""
        with self.lock:
            self.last = self.settled = self.handled = offset - 1
            self._start = offset

    def start_at(self, offset: int, origin: Origin) -> None:
        with self.lock:
            self.last = min(self._effective_mark(), offset - 1)
            self._start, self.handled, self._gap = offset, offset - 1, range(-2, -2)
            self._started = True
            if self._durable and self._sealed is None:
                self.origin = origin

    @property
    def position(self) -> int:
        """The first offset that is still to be handled."""
        return self._position()

    @property
    def start(self) -> int:
        """Where the current reader began."""
        return self._start

    def begin(self, last: int | None) -> None:
        """A hook is being called. If it gets events, `last` is the offset of the last."""
        with self.lock:
            self.settled = self.last = min(self.last, self.handled)
            self._in_call, self._delivering = True, last is not None
            self._current = Call(self, last, False, [])
        _call.set(self._current)

    def end(self, *, failed: bool, handled: int | None = None) -> None:
        with self.lock:
            call, self._current = self._current, None
            assert call is not None
            flushed, call.marked = call.flushed > self.marked(), None
            if failed:
                self.last = self.settled
            if handled is not None:
                self.handled = handled
            if self._auto and self._delivering:
                self.last = max(self.last, self.handled)
            self._in_call = self._delivering = False
            if self.sends or call.sent or failed:
                self.outbox.call_ended(call, failed=failed, flushed=flushed)
            if call.offset is not None:
                self.in_hand = []

    def skip_to(self, position: int) -> None:
        """Nothing before `position` is left to handle, so a mark on the last event handled reaches there."""
        with self.lock:
            if position - 1 > self.handled:
                self.last = self._across_gap(min(self.last, self.handled))
                start = self._gap.start if self._gap.stop == self.handled else self.handled
                self._gap = range(start, position - 1)
                self.handled = position - 1
                self.last = self._across_gap(self.last)

    def give_up(self, offset: int) -> None:
        """Pass over an event that was dead-lettered or skipped."""
        self.skip_to(offset + 1)

    def all_marked(self) -> bool:
        """Whether every event that has been handled is marked. Only between calls."""
        with self.lock:
            return self.covers_handled()

    def none_handled_from(self, offset: int) -> bool:
        """Whether starting at `offset` would repeat no event that has been handled."""
        with self.lock:
            return self._across_gap(offset - 1) >= self.handled

    def forget_unhandled(self) -> None:
        """Take back the marks on events that are still to be handled."""
        with self.lock:
            self.last = min(self.last, self.handled)

    def offsets(self) -> dict[str, int]:
        """What may be stored as the checkpoint now."""
        with self.lock:
            return {self._topic: self._behind_sends(self.marked())}

    def safe_offset(self) -> int:
        """Where a fresh instance can start and lose nothing. With no checkpoints, marks do not matter."""
        with self.lock:
            return self._behind_sends(self._restart_offset())

    def first_unsent(self, at_most: int) -> int:
        """The first event whose sends are not all stored, if that is before `at_most`."""
        with self.lock:
            waiting = [send.first for send in self.sends if send.first is not None and not send.stored]
            return min([at_most, *waiting])

    @property
    def sealed(self) -> bool:
        return self._sealed is not None

    def seal(self) -> None:
        with self.lock:
            self.origin = None
            self._sealed = self._effective_mark()

    def after_fork(self) -> None:
        """Refuse marks in a forked child, where nothing would store them."""
        self.lock = threading.Lock()  # a thread that the child lacks may have held it
        self._forked, self._durable, self.origin = True, False, None

    def flush(self) -> Future[None]:
        with self.lock:
            if not self._durable or self._sealed is not None:
                self.refuse(None)
            last = self.last if self._delivering else min(self.last, self.handled)
            if self._current and self._current.in_middleware:
                self._current.owes_flush, last = True, -1
            offset = max(last, self._effective_mark()) + 1
            if self._current:
                self._current.flushed = offset
            self._flush = self.outbox.flush({self._topic: offset})
            return self._flush

    @property
    def waiting_flushes(self) -> int:
        """How many flushes wait for other calls."""
        return 0

    def was_flushing(self, offset: int) -> bool:
        """Whether the call for this event, which has just failed, may have been waiting for a flush."""
        return self._flush is not None and not self._flush.done()

    def add(self, event: object) -> None:
        """The slow path of `update_checkpoint`. Only KeyedMarks accepts a mark here."""
        self.refuse(event)

    def refuse(self, event: object) -> NoReturn:
        if self._forked:
            raise ConfigurationError(
                "a forked child cannot checkpoint, because the partition belongs to its parent; "
                "mark the event in the hook, once the child has done its work"
            )
        if not self._durable:
            raise ConfigurationError(
                "there is nowhere to store a checkpoint: pass a partition manager, "
                "as in start(FilePartitionManager('checkpoints'))"
            )
        if self._sealed is not None:
            raise self._claim.lost()
        given = repr(event) if isinstance(event, EventData) else f"a {type(event).__name__}"
        raise ConfigurationError(
            f"update_checkpoint takes one event that this instance received, not {given}; "
            "for a batch, pass events[-1]"
        )

    # The caller of the rest holds the lock.

    def marked(self) -> int:
        """The checkpoint, if no send held it back."""
        return self._effective_mark() + 1

    def covers_handled(self) -> bool:
        return not self._handled_after(self.last)

    def has_unmarked(self) -> bool:
        """Whether the handler may still hold events that it has returned from."""
        return self._handled_after(self._effective_mark())

    def locate(self, send: Send) -> None:
        """Fill in which call and events the send belongs to, and what it holds back."""
        send.hold = self._restart_offset()
        if (call := _call.get()) is not None and call.marks is self and call.marked is not None:
            send.call = call
            if call.offset is not None:
                send.first, send.last = self.events_of(call.offset)
        self._note_collecting(send)
        if send.first is None:
            pending = self.has_unmarked() if self._durable else send.collected
            send.unrepeatable = self._started and not pending  # `initialize` is called again

    def _note_collecting(self, send: Send) -> None:
        handled = self.handled
        send.position = handled + 1
        if send.call and (through := handled if send.last is None else send.last) != self._sent_through:
            self._sent_before, self._sent_through = self._sent_through, through
        if self._sent_before < handled and self._handled_after(self._sent_before):
            send.collected = self.has_unmarked()
            if not self._durable:  # no mark says what the handler still holds, but its last send hints at it
                send.hold = max(self._sent_before, self._start)

    def _handled_after(self, offset: int) -> bool:
        return self._across_gap(max(offset, self._start - 1)) < self.handled

    def events_of(self, last: int) -> tuple[int, int]:
        events = self.in_hand
        if self.batched:
            return events[0].offset, last
        # Found here, so that the per-event loops do nothing for the sake of sends.
        offset = events[bisect_right(events, self.handled, hi=len(events) - 1, key=_OFFSET)].offset
        return offset, offset

    def _restart_offset(self) -> int:
        return self._effective_mark() + 1 if self._durable else self._position()

    def _behind_sends(self, offset: int) -> int:
        return max(min(offset, self.sends[0].hold) if self.sends else offset, self.committed)

    def _position(self) -> int:
        return self.handled + 1

    def _effective_mark(self) -> int:
        if self._sealed is not None:
            return self._sealed
        if self._auto and self._delivering:
            return self.handled
        return self._across_gap(self.settled if self._in_call else min(self.last, self.handled))

    def _across_gap(self, mark: int) -> int:
        return self._gap.stop if mark in self._gap else mark


class _Flush(NamedTuple):
    """A flush that waits for the calls of earlier events."""

    offset: int
    marked: list[int]
    future: Future[None]


class KeyedMarks(Marks):
    """Marks under `key_concurrency`, where events finish out of order.

    The checkpoint is the first event that is not done. Done means marked, and its call has returned.
    """

    def __init__(
        self,
        claim: Claim,
        topic: str,
        start: int,
        *,
        durable: bool,
        auto: bool,
        shares_threads: bool,
        own_only: bool,
    ) -> None:
        """With `own_only`, a call may mark no event but its own."""
        super().__init__(claim, topic, start, durable=durable, auto=auto)
        self._own_only = own_only
        self._shares_threads = shares_threads
        #: Events that were handled and are not marked.
        self.unmarked: set[int] = set()
        #: In order, the events whose handler has not returned, and whether each is marked.
        self._in_flight: dict[int, bool] = {}
        self._next = start
        self._tracking = durable and not auto
        self._source: Origin | None = None
        self._flushes: list[_Flush] = []
        #: The events whose last call failed while its flush was pending.
        self._failed_in_flush: set[int | None] = set()
        self._abandoned_at = math.inf

    def resume_at(self, offset: int) -> None:
        with self.lock:
            self._next = offset

    def start_at(self, offset: int, origin: Origin) -> None:
        with self.lock:
            self._next, self._source, self._started = offset, origin, True

    @property
    def position(self) -> int:
        with self.lock:
            return self._position()

    def oldest_unmarked(self) -> int:
        with self.lock:
            return min(self.unmarked, default=self._next)

    def track(self, events: list[EventData]) -> None:
        with self.lock:
            self._in_flight |= dict.fromkeys([event.offset for event in events], False)
            self._next = events[-1].offset + 1

    def begin(self, last: int | None) -> None:
        _call.set(Call(self, last, self._shares_threads and not has_running_loop(), []))
        if self._failed_in_flush:
            self._failed_in_flush.discard(last)

    def add(self, event: Any) -> None:
        with self.lock:
            ours = getattr(event, "_origin", None) is self._source is not None
            if not (ours and self._durable and self._sealed is None):
                self.refuse(event)
            call = _call.get()
            if self._own_only and not (call and call.offset == event.offset and call.marked is not None):
                # A send commits with its own event. One that was made for others could be lost.
                raise ConfigurationError(
                    "with both exactly_once and key_concurrency, only the call for an event can mark it: "
                    "mark each event in process_event, or use auto_checkpoint"
                )
            if call is not None and call.marks is self and call.marked is not None:
                call.marked.append(event.offset)
            else:
                self._apply([event.offset])

    def end(self, *, failed: bool, handled: int | None = None) -> None:
        with self.lock:
            call = _call.get()
            assert call is not None and call.marks is self and call.marked is not None
            if not failed:
                self._apply(call.marked)
            call.marked = None
            if self.sends or call.sent:
                self.outbox.call_ended(call, failed=failed, flushed=call.flushed >= 0)
            if call.offset is None:
                return
            if failed:
                self._fail(call, call.offset)
            elif not self._in_flight.pop(call.offset, True) and self._tracking:
                self.unmarked.add(call.offset)
            if self._flushes:
                self._start_flushes()

    def give_up(self, offset: int) -> None:
        with self.lock:
            self._in_flight.pop(offset, None)
            self._start_flushes()

    def skip_to(self, position: int) -> None:
        with self.lock:
            self._next = max(self._next, position)

    def all_marked(self) -> bool:
        return self._durable and not self.unmarked

    def forget_unhandled(self) -> None:
        with self.lock:
            self._in_flight = dict.fromkeys(self._in_flight, False)

    def abandon(self, offset: int) -> None:
        """This event will not be handled under this claim, so no flush must wait for it."""
        with self.lock:
            self._abandoned_at = min(self._abandoned_at, offset)
            self._start_flushes()

    def seal(self) -> None:
        super().seal()
        self.abandon(-1)

    def flush(self) -> Future[None]:
        """From a handler, first wait for the calls of earlier events. Later flushes may wait for this one."""
        with self.lock:
            if not self._durable or self._sealed is not None:
                self.refuse(None)
            call = current if (current := _call.get()) and current.marks is self else None
            if call is None or call.marked is None or call.offset is None:
                self._apply((call and call.marked) or [])
                return self.outbox.flush({self._topic: self._effective_mark() + 1})
            if call.on_shared_thread:
                raise ConfigurationError(
                    "under key_concurrency a flush waits for earlier events, which could be queued behind "
                    "it in the scheduler: leave the scheduler out, or do not flush from process_event"
                )
            if call.in_middleware:
                call.owes_flush = True
                call.flush = self.outbox.flush({self._topic: self._effective_mark() + 1})
                return call.flush
            if call.offset in call.marked:
                call.flushed = call.offset + 1
            future = call.flush = Future()
            future.set_running_or_notify_cancel()
            insort(self._flushes, _Flush(call.offset, call.marked.copy(), future), key=attrgetter("offset"))
            self._start_flushes()
            return future

    @property
    def waiting_flushes(self) -> int:
        return len(self._flushes)

    def was_flushing(self, offset: int) -> bool:
        return offset in self._failed_in_flush

    def _start_flushes(self) -> None:
        while self._flushes and self._sealed is None and self._position() >= self._flushes[0].offset:
            # Only now do its marks count. Until here its call could fail, and take them back.
            offset, marked, future = self._flushes.pop(0)
            self._apply(marked)
            if self._in_flight.get(offset):
                del self._in_flight[offset]
            self.outbox.flush({self._topic: self._effective_mark() + 1}).add_done_callback(
                partial(copy_result, future)
            )
        while self._flushes and self._flushes[-1].offset > self._abandoned_at:
            self._flushes.pop().future.set_exception(self._claim.lost())

    def _fail(self, call: Call, offset: int) -> None:
        if offset in self._in_flight:
            self._in_flight[offset] = False
        if call.flush and not call.flush.done():
            self._failed_in_flush.add(offset)
        for flush in [flush for flush in self._flushes if flush.offset == offset]:
            self._flushes.remove(flush)
            flush.future.set_exception(CheckpointError("the call that asked for this flush has failed"))

    def _apply(self, offsets: list[int]) -> None:
        for offset in offsets:
            if offset in self._in_flight:
                self._in_flight[offset] = True
            else:
                self.unmarked.discard(offset)

    def has_unmarked(self) -> bool:
        return bool(self.unmarked)

    def _note_collecting(self, send: Send) -> None:
        send.collected = bool(self.unmarked)

    def events_of(self, last: int) -> tuple[int, int]:
        return last, last

    def _position(self) -> int:
        return next(iter(self._in_flight), self._next)

    def _effective_mark(self) -> int:
        if self._sealed is not None:
            return self._sealed
        return min(self._position(), min(self.unmarked, default=self._next)) - 1


def copy_result(future: Future[None], done: Future[None]) -> None:
    if error := done.exception():
        future.set_exception(error)
    else:
        future.set_result(None)
