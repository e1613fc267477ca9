"""Which events may be checkpointed when they finish out of order, under `key_concurrency`."""

import math
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial

from eventproc.coordination.claim import Claim
from eventproc.core.marks import Marks
from eventproc.model.events import EventData, Origin


@dataclass(slots=True)
class _Call:
    marks: "KeyedMarks"
    #: The event that it delivers, if any.
    offset: int | None
    #: The marks that it has made, which count once it returns. None once it has ended.
    marked: list[int] | None = field(default_factory=list)


#: Calls overlap, so this says whose mark one is.
_call: ContextVar[_Call | None] = ContextVar("eventproc_call", default=None)


class KeyedMarks(Marks):
    """The checkpoint is the first event that is not done, which means marked and with its call returned."""

    __slots__ = ("_flushes", "_in_flight", "_next", "_source", "_stuck_at", "_tracking", "unmarked")

    def __init__(self, claim: Claim, topic: str, *, durable: bool, auto: bool) -> None:
        super().__init__(claim, topic, durable=durable, auto=auto)
        #: Events that were handled and are not marked.
        self.unmarked: set[int] = set()
        #: In order, the events whose handler has not returned, and whether each is marked.
        self._in_flight: dict[int, bool] = {}
        self._next = claim.stored[topic]
        self._tracking = durable and not auto
        self._source: Origin | None = None
        #: Flushes that wait for the events before their own.
        self._flushes: dict[Future[None], int] = {}
        self._stuck_at = math.inf

    def start_at(self, offset: int, origin: Origin) -> None:
        with self._lock:
            self._next, self._source = offset, origin

    @property
    def position(self) -> int:
        with self._lock:
            return self._position()

    def oldest_unmarked(self) -> int:
        with self._lock:
            return min(self.unmarked, default=self._next)

    def take(self, offset: int) -> None:
        with self._lock:
            self._in_flight[offset], self._next = False, offset + 1

    def begin(self, last: int | None) -> None:
        _call.set(_Call(self, last))

    def add(self, event: object) -> None:
        with self._lock:
            ours = isinstance(event, EventData) and event._origin is self._source is not None
            if not (ours and self._durable and self._sealed is None):
                self.refuse(event)
            assert isinstance(event, EventData)
            if (call := self._open_call()) and call.marked is not None:
                call.marked.append(event.offset)
            else:
                self._commit([event.offset])

    def end(self, *, failed: bool, handled: int | None = None) -> None:
        with self._lock:
            call = self._open_call()
            assert call is not None and call.marked is not None
            if not failed:
                self._commit(call.marked)
            call.marked = None
            if call.offset in self._in_flight:
                if failed:
                    self._in_flight[call.offset] = False
                elif not self._in_flight.pop(call.offset) and self._tracking:
                    self.unmarked.add(call.offset)
            self._start_flushes()

    def give_up(self, offset: int) -> None:
        with self._lock:
            self._in_flight.pop(offset, None)
            self._start_flushes()

    def skip_to(self, position: int) -> None:
        with self._lock:
            self._next = max(self._next, position)

    def leave(self, offset: int) -> None:
        """This event will not be handled under this claim, so no flush must wait for it."""
        with self._lock:
            self._stuck_at = min(self._stuck_at, offset)
            self._start_flushes()

    def seal(self) -> None:
        super().seal()
        self.leave(-1)

    def flush(self) -> Future[None]:
        """From a handler, it first waits for the calls of earlier events. Later ones may wait for it."""
        future: Future[None] = Future()
        future.set_running_or_notify_cancel()
        with self._lock:
            if not self._durable or self._sealed is not None:
                self.refuse(None)
            offset = None
            if (call := self._open_call()) and call.marked is not None:
                self._commit(call.marked)
                if (offset := call.offset) is not None and self._in_flight.get(offset):
                    del self._in_flight[offset]
            self._flushes[future] = offset or 0
            self._start_flushes()
        return future

    @property
    def waiting_flushes(self) -> int:
        return len(self._flushes)

    @property
    def flushing(self) -> bool:
        return bool(self._flushes) or super().flushing

    def _start_flushes(self) -> None:
        for future, offset in list(self._flushes.items()):
            if self._position() >= offset and self._sealed is None:
                del self._flushes[future]
                self._flush = self._claim.flush({self._topic: self._counted() + 1})
                self._flush.add_done_callback(partial(_pass_on, future))
            elif self._stuck_at < offset:
                del self._flushes[future]
                future.set_exception(self._claim.lost())

    def _open_call(self) -> _Call | None:
        call = _call.get()
        return call if call and call.marks is self else None

    def _commit(self, offsets: list[int]) -> None:
        for offset in offsets:
            if offset in self._in_flight:
                self._in_flight[offset] = True
            else:
                self.unmarked.discard(offset)

    def _position(self) -> int:
        return next(iter(self._in_flight), self._next)

    def _counted(self) -> int:
        if self._sealed is not None:
            return self._sealed
        return min(self._position(), min(self.unmarked, default=self._next)) - 1


def _pass_on(future: Future[None], done: Future[None]) -> None:
    if error := done.exception():
        future.set_exception(error)
    else:
        future.set_result(None)
