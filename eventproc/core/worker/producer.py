"""Takes events from any task or thread, and submits them to the log.

A send goes through these stages, each of which keeps the order of arrival:

1. The caller puts it in the inbox. The log's loop is woken once for all that arrive together.
2. It waits for its topic's partition count, if that is not known, and is split by partition.
3. Each part waits for room in the budget, and is submitted. The log combines the parts into batches.
4. When the log has answered for every part, the caller is told.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import MethodType

from eventproc.core.worker.partition_counts import PartitionCounts
from eventproc.core.worker.pending_send import (
    Done,
    Part,
    PendingSend,
    WithdrawnError,
    budget_size,
    copy_of,
    failures_of,
    outcome_of,
)
from eventproc.core.worker.send_budget import SendBudget
from eventproc.core.worker.wakeups import Waiter, Wakeups
from eventproc.logs.base import Log, SendCallback
from eventproc.logs.chain import ChainLink
from eventproc.logs.partitioner import Partitioner, by_partition
from eventproc.model.errors import ConfigurationError, EventProcError, LogError, summary
from eventproc.model.events import EventData
from eventproc.model.receipts import FailedSend, Receipts
from eventproc.model.threads import caller_loop

_Offsets = Sequence[int | None]

#: Until this share of the budget is in use, `buffer` waits neither for a partition count nor for room.
_UNCHECKED_SHARE = 4
#: How far callers may get ahead of the log's loop. More only makes work for the garbage collector.
_INBOX_BYTES, _INBOX_SHARE = 256 << 10, 16


@dataclass(eq=False)
class _Flush:
    #: It waits for the sends up to this number, of which so many are unfinished.
    last: int
    unfinished: int
    waiter: Waiter


class Producer:
    """Any thread or loop may call the methods, apart from those that say otherwise.

    If a caller is cancelled or interrupted, its events that still wait for a partition count or for room are
    not sent. The others are. The caller must not change a list of events that it has passed in.
    """

    def __init__(self, log: Log, loop: asyncio.AbstractEventLoop, tracing: object = False) -> None:
        """`loop` is the log's. The budget is the log's `max_buffered_bytes`, apart from that for reading."""
        self._log = log
        self._loop = loop
        #: Returns the events as they are to be sent, which with tracing on are copies with trace headers.
        self.traced: Callable[[list[EventData]], list[EventData]] = _unchanged
        if tracing:
            from eventproc.core.worker.trace_headers import with_current_trace  # which needs an extra

            self.traced = with_current_trace
        self._max_bytes = budget = log.buffers.budget
        self._unchecked_bytes = budget // _UNCHECKED_SHARE
        self._max_inbox_bytes = min(_INBOX_BYTES, budget // _INBOX_SHARE)
        # The embedded log stores a send atomically, so it gets all the partitions together.
        self._splits = log.settings.scheme == "kafka"

        # Shared with callers. The lock is reentrant because a signal handler may send.
        self._lock = threading.RLock()
        self._inbox: deque[PendingSend] = deque()
        self._drain_due = False
        #: A caller's loop that will wake the log's in its next turn.
        self._deferred_on: asyncio.AbstractEventLoop | None = None
        self._closed = False
        self._offered_bytes = 0

        # Only the log's loop changes these. Callers read the first three.
        self._drained_bytes = self._finished_bytes = 0
        #: For each topic and requested partition: its unfinished sends that waited for a count or for room.
        self._held_up: dict[tuple[str, int | None], int] = {}
        self._counts = PartitionCounts(log)
        self._partitioners: dict[str, Partitioner] = {}
        self._budget = SendBudget[Part](budget, lambda part: self._submit(part.send, [part]))
        self._wakeups = Wakeups(loop)
        self._arrivals = 0
        self._unfinished: set[PendingSend] = set()
        self._flushes: list[_Flush] = []
        self._hurry_due = False
        self._on_whole_answered = self._whole_answered  # bound once

    @property
    def unfinished_bytes(self) -> int:
        """The size of what was given to `buffer` and has not had its `done`."""
        finished = self._finished_bytes  # first, so that the result is never too low
        return self._offered_bytes - finished

    async def send(
        self,
        topic: str,
        events: list[EventData],
        *,
        partition: int | None = None,
        dead_letters: bool = False,
        partitioner: Partitioner | None = None,
    ) -> Receipts:
        """Return once all the events are acknowledged.

        Dead letters keep their own trace, and do not depend on a partitioner that may fail on their keys.
        """
        send = PendingSend(topic, events, events if dead_letters else self.traced(events), partition)
        send.partitioner = Partitioner() if dead_letters else partitioner
        loop = asyncio.get_running_loop()
        finished = loop.create_future()
        send.on_finished = finished
        self._post(send, loop)
        try:
            await finished
        except asyncio.CancelledError:
            self._call_soon(self._withdraw, send)
            raise
        return outcome_of(send)

    def send_blocking(self, topic: str, events: list[EventData], *, partition: int | None = None) -> Receipts:
        send = PendingSend(topic, events, self.traced(events), partition)
        finished = self._held_lock()
        send.on_finished = finished
        self._post_and_block(send, finished)
        return outcome_of(send)

    async def buffer(
        self,
        topic: str,
        events: list[EventData],
        done: Done,
        *,
        partition: int | None = None,
        link: ChainLink | None = None,
    ) -> None:
        """Return once the events are buffered.

        `done` is called once, on the log's loop, and never from inside this call. That holds if the call is
        cancelled too. If it raises anything else, `done` is not called. For `link`, see `Log.submit`.
        """
        send, loop = self._to_buffer(topic, events, done, partition), asyncio.get_running_loop()
        send.link = link
        if self._returns_at_once(send, loop):
            self._post(send, loop)
            return
        buffered = loop.create_future()
        send.on_buffered = buffered
        self._post(send, loop)
        try:
            await buffered
        except asyncio.CancelledError:
            self._call_soon(self._withdraw, send)
            raise

    def buffer_blocking(
        self, topic: str, events: list[EventData], done: Done, *, partition: int | None = None
    ) -> None:
        send, buffered = self._to_buffer(topic, events, done, partition), self._held_lock()
        if self._returns_at_once(send, None):
            self._post(send, None)
        else:
            send.on_buffered = buffered
            self._post_and_block(send, buffered)

    async def flush(self) -> None:
        """End the linger, and return once everything that was sent or buffered before is finished."""
        finished = asyncio.get_running_loop().create_future()
        if self._begin_flush(finished):
            await finished

    def flush_blocking(self) -> None:
        finished = self._held_lock()
        if self._begin_flush(finished):
            finished.acquire()

    async def partitions(
        self, topic: str, events: list[EventData], partition: int | None = None, *, dead_letters: bool = False
    ) -> list[int]:
        """Choose each event's partition, for a transaction. Calls return in order. For the log's loop."""
        outcome: int | EventProcError
        if outcome := self._counts.known(topic, partition or 0):
            await asyncio.sleep(0)  # behind those who have just been given the count
        else:
            answer: asyncio.Future[int | EventProcError] = self._loop.create_future()
            self._counts.wait(
                topic, partition or 0, lambda it: None if answer.done() else answer.set_result(it)
            )
            outcome = await answer
        if not isinstance(outcome, int):
            raise copy_of(outcome)
        if partition is not None:
            return [partition] * len(events)
        return (Partitioner() if dead_letters else self._partitioner(topic)).partitions(events, outcome)

    async def place(
        self, topic: str, events: list[EventData], partition: int | None = None, *, dead_letters: bool = False
    ) -> dict[int, list[EventData]]:
        """Like `partitions`, with the events grouped as a `LogWriter` takes them."""
        return by_partition(
            events, await self.partitions(topic, events, partition, dead_letters=dead_letters)
        )

    def forget(self, topic: str) -> None:
        """Look the topic's partition count up again before the next send. For the log's loop."""
        self._counts.forget(topic)

    async def close(self, *, flush: bool = False) -> None:
        """Refuse new sends. Without `flush`, fail those that the log does not have yet. For the log's loop.

        Close the log afterwards, which fails the rest.
        """
        with self._lock:
            self._closed = True
        self._drain()
        if flush:
            finished = self._loop.create_future()
            self._flush(finished)
            await finished
        error = LogError("nothing was sent, because the connection to the log was closed first")
        for send in list(self._unfinished):
            self._withdraw(send, error)
        await self._counts.close(error)
        with self._lock:  # a flush that saw unfinished sends has now reached the loop
            pass
        for _ in range(2):  # a turn each for the last `_finish` and its wake-up
            await asyncio.sleep(0)

    # On the caller's thread.

    def _to_buffer(
        self, topic: str, events: list[EventData], done: Done, partition: int | None
    ) -> PendingSend:
        send = PendingSend(topic, events, self.traced(events), partition)
        send.done, send.buffered_size = done, budget_size(send.events)
        return send

    def _returns_at_once(self, send: PendingSend, caller: asyncio.AbstractEventLoop | None) -> bool:
        """Only the log's loop knows whether there is room, and asking it costs two switches of thread."""
        offered = self._offered_bytes + send.buffered_size
        unfinished = offered - self._finished_bytes
        if caller is self._loop or (send.topic, send.partition) in self._held_up:
            return unfinished <= self._unchecked_bytes
        return offered - self._drained_bytes <= self._max_inbox_bytes and unfinished <= self._max_bytes

    def _held_lock(self) -> threading.Lock:
        if asyncio._get_running_loop() is self._loop:  # noqa: SLF001 (the public one raises, which is slow)
            raise ConfigurationError(
                "a blocking call would stop the event loop that has to serve it: await the async method"
            )
        lock = threading.Lock()
        lock.acquire()
        return lock

    def _post(self, send: PendingSend, caller: asyncio.AbstractEventLoop | None) -> None:
        with self._lock:
            if self._closed:
                raise ConfigurationError(
                    "nothing was sent: this client is closed, or this worker has stopped"
                )
            self._offered_bytes += send.buffered_size
            self._inbox.append(send)
        if caller is self._loop:
            self._drain()
        elif caller is None or not send.on_finished:
            self._wake_loop(caller)
        elif self._deferred_on is not caller:
            # Tasks that one reply woke send again in the same turn. The first would get a request to itself.
            self._deferred_on = caller
            caller.call_soon(self._wake_loop_deferred, caller)

    def _wake_loop_deferred(self, caller: asyncio.AbstractEventLoop) -> None:
        self._deferred_on = None
        self._wake_loop(caller)

    def _wake_loop(self, caller: asyncio.AbstractEventLoop | None) -> None:
        if not self._drain_due:
            self._drain_due = True
            try:
                self._call_soon(self._drain_for, caller)
            except BaseException:  # after Ctrl-C here, nobody would ever wake the loop again
                self._call_soon(self._drain_for, caller)
                raise

    def _post_and_block(self, send: PendingSend, lock: threading.Lock) -> None:
        self._post(send, None)
        try:
            lock.acquire()
        except BaseException:
            self._call_soon(self._withdraw, send)
            raise

    def _begin_flush(self, waiter: Waiter) -> bool:
        """Return whether `waiter` will be woken."""
        with self._lock:
            if self._closed and not self._unfinished and not self._inbox:
                return False
            self._call_soon(self._flush, waiter)
        return not self._loop.is_closed()

    def _call_soon(self, call: Callable[..., None], *args: object) -> None:
        try:
            self._loop.call_soon_threadsafe(call, *args)
        except RuntimeError:  # the loop is closed, which follows `close`, so every send has had its answer
            if not self._closed:
                raise

    # On the log's loop.

    def _drain_for(self, caller: asyncio.AbstractEventLoop | None) -> None:
        caller_loop.set(caller)
        self._drain_due = False
        self._drain()

    def _drain(self) -> None:
        for _ in range(len(self._inbox)):  # not those that arrive meanwhile, or I/O could starve
            self._unfinished.add(send := self._inbox[0])
            self._inbox.popleft()
            self._drained_bytes += send.buffered_size
            if send.on_buffered and self.unfinished_bytes <= self._unchecked_bytes:
                self._wakeups.wake(send.on_buffered)
                send.on_buffered = None
            self._arrivals = send.number = self._arrivals + 1
            if count := self._counts.known(send.topic, send.partition or 0):
                self._split(send, count)
            else:
                self._note_held_up(send)
                send.on_count = partial(self._split, send)
                self._counts.wait(send.topic, send.partition or 0, send.on_count)

    def _note_held_up(self, send: PendingSend) -> None:
        if not send.held_up:
            send.held_up, destination = True, (send.topic, send.partition)
            self._held_up[destination] = self._held_up.get(destination, 0) + 1

    def _partitioner(self, topic: str) -> Partitioner:
        if topic not in self._partitioners:  # one each, so that each topic's round-robin is even
            self._partitioners[topic] = Partitioner(self._log.settings.partitioner)
        return self._partitioners[topic]

    def _split(self, send: PendingSend, count: int | EventProcError) -> None:
        send.on_count = None
        topic, events, partition = send.topic, send.events, send.partition
        if not isinstance(count, int) or not events:
            self._finish_unplaced(send, None if isinstance(count, int) else count)
            return
        if partition is None:
            partitioner = send.partitioner or self._partitioners.get(topic) or self._partitioner(topic)
            try:
                if len(events) > 1:
                    self._offer_parts(send, partitioner.partitions(events, count))
                    return
                partition = partitioner.partition(events[0].key, count)
            except ConfigurationError as error:
                self._finish_unplaced(send, error)
                return
        # The usual case, one partition that has room, needs no parts.
        size = send.buffered_size or budget_size(events)
        if self._budget.take((topic, partition) if self._splits else topic, size):
            send.chosen, send.admitted_size = partition, size
            answered = MethodType(self._on_whole_answered, send)  # one object, where a partial is three
            try:
                self._log.submit(topic, partition, events, answered, send.link)
            except Exception as cause:
                self._fail_soon(send, [answered], cause)
            if send.on_buffered or self._flushes:
                self._submitted(send)
        else:
            self._offer_parts(send, [partition] * len(events))

    def _offer_parts(self, send: PendingSend, partitions: list[int]) -> None:
        topic, placed = send.topic, by_partition(send.events, partitions)
        if self._splits:
            parts = [Part(send, (topic, n), {n: events}, budget_size(events)) for n, events in placed.items()]
        else:
            parts = [Part(send, topic, placed, send.buffered_size or budget_size(send.events))]
        send.receipts = Receipts(topic, partitions, {})
        send.unsubmitted, send.unanswered = len(parts), len(placed)
        if admitted := [part for part in parts if self._budget.offer(part)]:
            self._submit(send, admitted)
        if send.unsubmitted:
            send.delayed = parts
            self._note_held_up(send)
            self._hurry_soon()  # what lingers holds the room that this send waits for

    def _submit(self, send: PendingSend, parts: list[Part]) -> None:
        submissions = [
            (partition, events, partial(self._part_answered, part, partition))
            for part in parts
            for partition, events in part.placed.items()
        ]
        try:
            self._log.submit_together(send.topic, submissions, send.link)
        except Exception as cause:
            self._fail_soon(send, [answered for _, _, answered in submissions], cause)
        send.unsubmitted -= len(parts)
        if send.delayed:
            self._hurry_soon()
        if not send.unsubmitted:
            self._submitted(send)

    def _submitted(self, send: PendingSend) -> None:
        if send.on_buffered:
            self._wakeups.wake(send.on_buffered)
            send.on_buffered = None
        if self._flushes and send.number <= self._flushes[-1].last:
            self._hurry_soon()

    def _fail_soon(self, send: PendingSend, callbacks: list[SendCallback], cause: Exception) -> None:
        """A bug in the log must not leave a send, and those behind it, waiting."""
        error = LogError(f"cannot write to topic {send.topic!r}: {summary(cause)}")
        error.__cause__ = cause
        if send.link:
            send.link.fail()
        for callback in callbacks:
            self._loop.call_soon(callback, (), error)

    def _whole_answered(self, send: PendingSend, offsets: _Offsets, error: EventProcError | None) -> None:
        partition = send.chosen
        self._budget.release((send.topic, partition) if self._splits else send.topic, send.admitted_size)
        send.receipts = Receipts(send.topic, (partition,) * len(send.events), {partition: offsets})
        if error:
            self._note_error(send, partition, error)
        self._finish(send)

    def _part_answered(
        self, part: Part, partition: int, offsets: _Offsets, error: EventProcError | None
    ) -> None:
        send = part.send
        send.receipts.offsets[partition] = offsets
        if error:
            self._note_error(send, partition, error)
        part.unanswered -= 1
        if not part.unanswered:
            self._budget.release(part.queue, part.size)
        send.unanswered -= 1
        if not send.unanswered:
            self._finish(send)

    def _note_error(self, send: PendingSend, partition: int, error: EventProcError) -> None:
        send.errors = send.errors or {}
        send.errors[partition] = error
        if isinstance(error, ConfigurationError):  # the topic is gone, or has fewer partitions
            self._counts.forget(send.topic)

    def _withdraw(self, send: PendingSend, error: EventProcError | None = None) -> None:
        self._drain()
        error = error or WithdrawnError("these events were not sent, because the call was cancelled")
        if send.on_count:
            self._counts.stop_waiting(send.topic, send.on_count)
            self._split(send, error)
        elif withdrawn := [n for part in send.delayed if self._budget.withdraw(part) for n in part.placed]:
            send.errors = (send.errors or {}) | dict.fromkeys(withdrawn, error)
            send.unanswered -= len(withdrawn)
            if not send.unanswered:
                self._finish(send)

    def _finish_unplaced(self, send: PendingSend, error: EventProcError | None) -> None:
        send.receipts = Receipts(send.topic, (), {})
        if error:
            send.error = error
            if send.link:
                send.link.fail()
            send.receipts.failures = [FailedSend(send.topic, None, event, error) for event in send.given]
        self._loop.call_soon(self._finish, send)

    def _finish(self, send: PendingSend) -> None:
        if send.errors:
            send.receipts.failures = failures = failures_of(send, send.errors)
            errors = [*(each.error for each in failures), *send.errors.values()]
            send.error = next((each for each in errors if not isinstance(each, WithdrawnError)), errors[0])
        send.delayed = ()  # they refer back to the send
        try:
            if send.done is not None:
                send.done(send.receipts, send.error)
        finally:
            self._release(send)

    def _release(self, send: PendingSend) -> None:
        self._finished_bytes += send.buffered_size
        self._unfinished.remove(send)
        if send.held_up:
            self._held_up[destination := (send.topic, send.partition)] -= 1
            if not self._held_up[destination]:
                del self._held_up[destination]
        if waiter := send.on_finished or send.on_buffered:
            self._wakeups.wake(waiter)
        if self._flushes:
            self._advance_flushes(send)

    def _flush(self, waiter: Waiter) -> None:
        self._drain()
        if self._unfinished:
            self._flushes.append(_Flush(self._arrivals, len(self._unfinished), waiter))
            self._log.hurry()
        else:
            self._wakeups.wake(waiter)

    def _advance_flushes(self, finished: PendingSend) -> None:
        for flush in self._flushes:
            flush.unfinished -= finished.number <= flush.last
        while self._flushes and not self._flushes[0].unfinished:
            self._wakeups.wake(self._flushes.pop(0).waiter)

    def _hurry_soon(self) -> None:
        if self._log.settings.linger and not self._hurry_due:
            self._hurry_due = True
            self._loop.call_soon(self._hurry)

    def _hurry(self) -> None:
        self._hurry_due = False
        self._log.hurry()


def _unchanged(events: list[EventData]) -> list[EventData]:
    return events
