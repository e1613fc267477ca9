"""Exactly once: a partition's sends wait in memory, and commit in one transaction with the checkpoint.

A send commits with the first checkpoint that is above its `due`. That is its hold, so that a mark commits all
that was sent before it. Under `key_concurrency` it is the offset of the send's event. One commit is written
at a time, while the handler goes on. A mark that would commit a send without its event is refused.

With no send open there is nothing to commit, and the checkpoint moves in the store alone. So a partition
starts at the later of the two.
"""

import math
import secrets
from collections import deque
from collections.abc import Callable, Mapping
from itertools import groupby, pairwise
from operator import attrgetter
from typing import NoReturn

from eventproc.coordination.claim import Claim
from eventproc.coordination.records import Checkpoint
from eventproc.core.processor.marks import Call, KeyedMarks, Marks, Send
from eventproc.core.processor.outbox import SEND_OVERHEAD, Failure, Outbox
from eventproc.core.processor.run_context import ProcessorRunContext
from eventproc.core.worker.failure_policy import MAX_PAUSE
from eventproc.core.worker.lease_guard import Gate, HaltedError, LeaseGuard
from eventproc.core.worker.log_positions import (
    Logged,
    from_log,
    processor_group,
    processor_id,
    take_over,
    to_log,
)
from eventproc.logs.base import same_topic
from eventproc.logs.codec import size_of
from eventproc.logs.writer import Writes
from eventproc.model.errors import (
    ConfigurationError,
    LogError,
    OwnershipLostError,
    RefusedError,
)
from eventproc.model.events import EventData
from eventproc.model.timing import doubling_pause

#: Marks are polled for while sends wait, because one from the user's own task sends no signal.
_MARK_POLL = 0.1
_FIRST_RETRY = 0.1
#: After this many seconds, sends that wait for a mark are reported.
_MARK_OVERDUE = 60.0
#: However small the budget, this much may wait for one mark.
_MIN_UNMARKED_BYTES = 32 << 20
_DESTINATION = attrgetter("topic", "partition")


class TransactionalOutbox(Outbox):
    def __init__(
        self,
        run: ProcessorRunContext,
        claim: Claim,
        marks: Marks,
        guard: LeaseGuard,
        checkpoint: Callable[[int], Checkpoint],
    ) -> None:
        """`checkpoint` says what to store for an offset."""
        super().__init__(run, claim, marks, guard)
        settings = run.settings
        self._checkpoint = checkpoint
        self._keyed = isinstance(marks, KeyedMarks)
        self._group = processor_group(settings.consumer_group, self._topic)
        self._writer = run.log.writer(
            processor_id(settings.consumer_group, self._topic, claim.task), self._group
        )
        #: The token of the latest commit in the log.
        self._token: str | None = None
        #: Whether the log's position has another generation, and so has to be written even with no sends.
        self._outdated = False
        self._committing = False
        #: No more than the lowest `due` of the sends that are not being committed. Under the marks' lock.
        self._lowest_due = math.inf

    async def start(self) -> Checkpoint | None:
        """Fence the former owner, and find out how far it has committed. Raises HaltedError."""
        logged, start = await self._take_over(), self._checkpoint(self._marks.position)
        if logged and logged.wins_over(self._claim.generation, start):
            start = logged.checkpoint
        self._token = logged.token if logged else None
        self._outdated = logged is not None and logged.generation != self._claim.generation
        self._marks.committed = start.offset
        self._writing = self._run.spawn(self._commit_until_failure())
        return start

    async def divert(self, offset: int, copy: EventData, topic: str, partition: int | None) -> None:
        send = Send(topic, partition, size_of([copy]) + SEND_OVERHEAD, events=(copy,))
        with self._marks.lock:
            if self._marks.sealed:
                raise self._refusal()
            send.hold = self._marks.marked()
            self._check_size(send)
            self._append(send, offset)

    def call_ended(self, call: Call, *, failed: bool, flushed: bool) -> None:
        sends = self._marks.sends
        if failed and call.sent and flushed:
            # Its sends may be in the log by now, so a plain retry could repeat them.
            self._go_back(Send("", None, 0, self._marks.marked()), "flush_checkpoint()")
        elif failed and call.sent:
            # In a run of single events, those that came before the failing one keep their sends.
            handled = -1 if self._keyed else self._marks.handled
            kept = [s for s in sends if s.call is not call or (s.last is not None and s.last <= handled)]
            if len(kept) < len(sends) and not self._keyed and self._marks.has_unmarked():
                # The instance may have let go of the events that it had collected for those sends.
                self._undone = self._go_back(sends[-1], "a send, with earlier events unmarked")
                return
            for send in set(sends).difference(kept):
                send.events = ()
            self._bytes = sum(send.size for send in kept)
            sends.clear()
            sends.extend(kept)
        elif call.sent and call.offset is None and (self._keyed or self._marks.covers_handled()):
            # No event that could be repeated has caused these, so they need no further mark.
            for send in sends:
                if send.call is call:
                    send.due = self._lowest_due = -1
        self._wake_writer()

    def unrepeatable(self) -> list[Send]:
        # If events come again, so may what a later hook has made of them.
        start = self._marks.safe_offset()
        return [s for s in self._marks.sends if s.unrepeatable and s.due < 0 and s.hold <= start]

    @property
    def busy(self) -> bool:
        with self._marks.lock:
            return self._committing or self._has_work()

    @property
    def full(self) -> bool:
        return self._bytes >= self._run.log.buffers.share

    def report_unmarked(self, *, finished: bool) -> None:
        count = sum(len(send.events) for send in self._marks.sends)
        if not count or self.failures or self._guard.sealed:
            return
        if finished:
            self._report_waiting("were dropped at the stop position")
        else:
            self._run.logger.warning(
                "sends were not committed, as their events were not marked; the next owner repeats them",
                partition=str(self._claim.task),
                events=count,
            )

    # The caller of these holds the marks' lock.

    def _go_back(self, send: Send, after: str) -> Failure | None:
        if not self._guard.allows(Gate.CLOSE):  # then nothing more is committed
            return None
        return self._undo(send, after)

    def _must_wait(self) -> bool:
        # Only a commit is waited for. A mark could be stuck behind this very call.
        if wait := self.full and (self._committing or self._has_work()):
            self._call_soon(self._hurry)
        return wait

    def _add_again(self, send: Send) -> None:
        self._append(send, -1)

    def _add(self, send: Send, events: list[EventData]) -> None:
        if (call := send.call) is None:
            raise ConfigurationError(
                "under exactly_once a send belongs to a call of a hook, and this one is from a task or "
                "thread that no running hook waits for. Send from process_idle, or start the thread "
                "with asyncio.to_thread or contextvars.copy_context().run"
            )
        if send.last is not None and send.last < call.flushed:
            raise ConfigurationError(
                "under exactly_once, flush_checkpoint() has committed this event, so nothing more can be "
                "sent for it: send first, and flush afterwards"
            )
        if self.full:
            self._check_size(send)
        call.sent, send.events = True, tuple(events)  # the collector stops tracking a tuple of events
        if self._keyed:
            self._append(send, math.inf if send.last is None else send.last)
        else:
            send.hold = max(send.hold, call.flushed)
            self._append(send, send.hold)

    def _check_size(self, send: Send) -> None:
        limit = max(self._run.settings.max_buffered_bytes, _MIN_UNMARKED_BYTES)
        # Under key_concurrency, what waits for a slow call is limited by taking no more events.
        waits_for_mark = not isinstance(self._marks, KeyedMarks) or self._marks.unmarked
        if self._bytes + send.size > limit and waits_for_mark and not (self._committing or self._has_work()):
            raise ConfigurationError(
                f"under exactly_once, sends wait in memory for a mark, and over {limit:,} bytes are waiting: "
                "call update_checkpoint more often, use auto_checkpoint, or raise max_buffered_bytes"
            )

    def _append(self, send: Send, due: float) -> None:
        send.due = due
        self._marks.sends.append(send)
        self._bytes += send.size
        if due < self._lowest_due:
            self._lowest_due = due
            self._wake_writer()

    def _has_work(self) -> bool:
        if self.failures or self._writing is None or self._writing.done():
            return False
        return self._outdated or bool(self._flushes) or self._lowest_due < self._marks.marked()

    # On the loop.

    def _fill(self, send: Send, events: list[EventData]) -> None:
        with self._marks.lock:
            if not send.events:  # its call has failed
                return
            if send.stored:  # withdrawn
                self._marks.sends.remove(send)
                self._bytes -= send.size
            elif events:
                send.events = tuple(events)
                send.size += (size := size_of(events))
                self._bytes += size

    async def _commit_until_failure(self) -> None:
        guard, marks, commit_at = self._guard, self._marks, -math.inf
        overdue_at: float | None = None
        try:
            while not self.failures:
                if (early := commit_at - guard.now()) > 0 and not self._hurried:
                    await guard.runtime.wait(self._wake, early)
                    continue
                with marks.lock:
                    self._hurried, self._committing = False, self._has_work()
                    self._asleep = not self._committing
                if self._committing or not (marks.sends and marks.has_unmarked()):
                    overdue_at = None
                elif overdue_at is None:
                    overdue_at = guard.now() + _MARK_OVERDUE
                elif guard.now() >= overdue_at:
                    overdue_at = math.inf
                    self._report_waiting(f"have waited for over {_MARK_OVERDUE:g} s")
                if self._committing:
                    commit_at = guard.now() + self._run.commit_interval
                    await self._commit()
                    self._committing = False
                    guard.wake.set()
                self._release_senders()
                if self._asleep:
                    await guard.runtime.wait(self._wake, _MARK_POLL if marks.sends else None)
        except HaltedError:
            pass
        finally:
            self._committing = False
            self._release_senders()
            guard.wake.set()

    async def _commit(self) -> None:
        await self._late.settled()
        marks = self._marks
        with marks.lock:
            if self.failures:
                return
            flushes = len(self._flushes)
            position = max([marks.marked(), *(offsets[self._topic] for _, offsets, _ in self._flushes)])
            due = [send for send in marks.sends if send.due < position]
            self._lowest_due = min((s.due for s in marks.sends if s.due >= position), default=math.inf)
        if not self._keyed and (ahead := _ahead_of_mark(due, position)):
            self._fail(Send("", None, 0, due[0].hold), _lagging_mark(position, ahead))
            return
        position = max(position, marks.committed)
        if (due or self._outdated) and not await self._write(due, position):
            return
        self._outdated = False
        for send in due:
            send.stored = True
        with marks.lock:
            marks.committed = position
            marks.sends = deque(send for send in marks.sends if not send.stored)
            self._bytes -= sum(send.size for send in due)
            for _ in range(min(flushes, len(self._flushes))):
                self._store(*self._flushes.popleft()[1:])

    async def _write(self, sends: list[Send], position: int) -> bool:
        """Retry until the transaction is committed, and return False if a send fails. Raises HaltedError."""
        token, failures = secrets.token_hex(8), 0
        while True:
            try:
                if failures:
                    # The outcome is unknown. A new start ends that transaction one way or the other.
                    logged = await self._take_over()
                    if (found := logged.token if logged else None) == token:
                        break
                    if found not in (self._token, None):
                        self._fail(Send("", None, 0, position), self._foreign_commit())
                        return False
                if (writes := await self._place(sends)) is None:
                    return False
                if not self._guard.allows(Gate.CLOSE):
                    self._lose()
                at = {(self._topic, self._claim.task): self._checkpoint(position)}
                await self._writer.write(writes, to_log(at, self._claim.generation, token))
                break
            except HaltedError:
                raise
            except Exception as error:
                if isinstance(error, RefusedError) and (send := _sender_of(error, sends)):
                    self._fail(send, error)
                    return False
                failures += 1
                self.error = error
                self._report(error, "commit failed", attempt=failures)
                retry_at = self._guard.now() + doubling_pause(_FIRST_RETRY, failures, MAX_PAUSE)
                while (left := retry_at - self._guard.now()) > 0:
                    await self._guard.runtime.wait(self._wake, left)
        self._token, self.error = token, None
        return True

    async def _place(self, sends: list[Send]) -> Writes | None:
        """Choose the partitions. Return None, and fail the send, if one names what does not exist."""
        writes: dict[str, dict[int, list[EventData]]] = {}
        # A sort that keeps the order within each topic, and puts its sends side by side.
        for (topic, partition), run in groupby(sorted(sends, key=attrgetter("topic")), _DESTINATION):
            alike = list(run)
            try:
                placed = await self._partitions(topic, [e for send in alike for e in send.events], partition)
            except ConfigurationError:
                for send in alike:  # a partitioner may fail on one key alone
                    try:
                        await self._partitions(topic, list(send.events), partition)
                    except ConfigurationError as error:
                        self._fail(send, error)
                        return None
                raise
            for number, events in placed.items():
                writes.setdefault(topic, {}).setdefault(number, []).extend(events)
        return writes

    async def _partitions(
        self, topic: str, events: list[EventData], partition: int | None
    ) -> Mapping[int, list[EventData]]:
        letters = topic in self._run.settings.on_failure.dead_letter_topics
        return await self._run.producer.place(topic, events, partition, dead_letters=letters)

    async def _take_over(self) -> Logged | None:
        if not self._guard.allows(Gate.CLOSE):
            self._lose()
        try:
            await take_over(self._writer, self._claim, self._run.still_owned)
        except OwnershipLostError as error:
            self._report(error, "partition lost")
            self._lose()
        place = self._topic, self._claim.task
        logged = (await from_log(self._run.log, self._group, [place])).get(place)
        # Kafka takes a while to drop the positions of a deleted topic.
        ours = logged and same_topic(
            logged.checkpoint.identity, self._checkpoint(self._marks.committed).identity
        )
        return logged if ours else None

    def _report_waiting(self, what: str) -> None:
        with self._marks.lock:
            count = sum(len(send.events) for send in self._marks.sends)
        error = ConfigurationError(
            f"{count:,} sent events {what}, because under exactly_once only a mark commits them. Call "
            "update_checkpoint for each event, or also from process_idle and close, or use auto_checkpoint"
        )
        self._report(error, "sends are not committed")

    def _lose(self) -> NoReturn:
        """End the claim, since the coordinator may not know yet that it is lost."""
        self._guard.seal()
        self._marks.seal()
        self._guard.wake_all()
        self.abandon()
        raise HaltedError

    def _foreign_commit(self) -> LogError:
        return LogError(
            f"another worker has committed for partition {self._claim.task} of group "
            f"{self._run.settings.consumer_group!r}, while this one owns it. Give all the workers of a group "
            "the same checkpoint store"
        )


def _ahead_of_mark(due: list[Send], position: int) -> Send | None:
    """A send that would commit now, and be made again when its event comes again.

    A handler that collects events may send them when the next one comes, and mark the one before that. So
    that is allowed, unless the marked event had a send of its own waiting for the same mark.
    """
    ahead = next((send for send in due if send.last is not None and send.last >= position), None)
    if ahead is None or ahead.position > position:
        return ahead
    lagging = False
    for before, send in pairwise(send for send in due if send.last is not None):
        if send.hold >= send.position:  # the marks had caught up
            lagging = False
        elif send.hold == before.hold and send.last != before.last and not send.collected:
            lagging = True
    return ahead if lagging else None


def _lagging_mark(position: int, ahead: Send) -> ConfigurationError:
    return ConfigurationError(
        f"the mark is at offset {position - 1}, and the call for offset {ahead.last} has sent already. Under "
        "exactly_once, committing that would double its output after a restart: mark the latest event that "
        "has been handled, from a hook, or use auto_checkpoint"
    )


def _sender_of(error: RefusedError, sends: list[Send]) -> Send | None:
    for send in sends:
        if error.topic in (None, send.topic) and any(event is error.event for event in send.events):
            return send
    return None
