"""At least once: a partition's sends go to the producer without waiting for a mark.

Those that are made before the loop's next turn go as one, since the producer's cost for each call is several
times that of a handler which copies an event. An instance's sends form a chain, so that the log drops those
behind one that fails. They stay open, and their events come again.
"""

from collections import deque
from dataclasses import dataclass, field
from functools import partial

from eventproc.coordination.claim import Claim
from eventproc.coordination.records import Checkpoint
from eventproc.core.processor.marks import Marks, Send
from eventproc.core.processor.outbox import Outbox
from eventproc.core.processor.run_context import ProcessorRunContext
from eventproc.core.worker.lease_guard import LeaseGuard
from eventproc.logs.chain import Chain, ChainLink, DroppedError
from eventproc.logs.codec import size_of
from eventproc.model.errors import EventProcError, RefusedError
from eventproc.model.events import EventData, SomeUnencoded, event_list
from eventproc.model.receipts import Receipts

#: The most sends that are remembered behind one that is slow. If it fails, their events are all repeated.
MAX_OPEN_SENDS = 50_000
#: The most that waits here for the producer, which has the budget.
_MAX_QUEUED_BYTES = 256 << 10


@dataclass
class _Group:
    """Sends that the producer gets as one."""

    topic: str
    partition: int | None
    events: list[EventData] = field(default_factory=list)
    #: For each event, the send that it is from.
    senders: list[Send] = field(default_factory=list)
    size: int = 0


class DirectOutbox(Outbox):
    def __init__(
        self, run: ProcessorRunContext, claim: Claim, marks: Marks, guard: LeaseGuard, combine_from: int
    ) -> None:
        """The sends of events before `combine_from` go one by one, so that a failure names the right one."""
        super().__init__(run, claim, marks, guard)
        self._combine_from = combine_from
        self._chain = Chain()
        # These four are under the marks' lock.
        self._queue: deque[_Group] = deque()
        #: For each topic, its last group in the queue, if more may join it.
        self._joinable: dict[str, _Group] = {}
        self._unanswered = 0
        #: The group of each send that waits for a schema. It is alone there, so filling it needs no search.
        self._unfilled: dict[Send, _Group] = {}

    async def start(self) -> Checkpoint | None:
        self._writing = self._run.spawn(self._hand_over())
        return None

    async def divert(self, offset: int, copy: EventData, topic: str, partition: int | None) -> None:
        await self._run.producer.send(topic, [copy], partition=partition, dead_letters=True)

    @property
    def busy(self) -> bool:
        return self._unanswered > 0

    @property
    def full(self) -> bool:
        return len(self._marks.sends) >= MAX_OPEN_SENDS

    def unrepeatable(self) -> list[Send]:
        return [send for send in self._marks.sends if send.unrepeatable and not send.stored]

    def _must_wait(self) -> bool:
        return self._bytes >= _MAX_QUEUED_BYTES or self._bytes >= self._run.log.buffers.share

    def _add_again(self, send: Send) -> None:
        self._add(send, event_list(send.events))

    def _add(self, send: Send, events: list[EventData]) -> None:
        send.call = None
        if send.unrepeatable:
            send.events = tuple(events)
        self._marks.sends.append(send)
        late = type(events) is SomeUnencoded
        combines = not late and send.first is not None and send.first >= self._combine_from
        group = self._joinable.get(send.topic)
        if group is None or group.partition != send.partition or not combines:
            self._queue.append(group := _Group(send.topic, send.partition))
            self._unanswered += 1
            self._wake_writer()
            if combines:
                self._joinable[send.topic] = group
            else:
                self._joinable.pop(send.topic, None)
            if late:
                self._unfilled[send] = group
        group.events += events
        group.senders += [send] * len(events)
        group.size += send.size
        self._bytes += send.size

    # On the loop.

    def _fill(self, send: Send, events: list[EventData]) -> None:
        with self._marks.lock:
            group = self._unfilled.pop(send)
            group.events, group.senders = events, [send] * len(events)
            group.size += (size := size_of(events))
            self._bytes += size
            if events and send.unrepeatable:
                send.events = tuple(events)

    async def _hand_over(self) -> None:
        while True:
            await self._late.settled()
            with self._marks.lock:
                group = self._queue.popleft() if self._queue else None
                self._asleep = group is None
                if group and self._joinable.get(group.topic) is group:
                    del self._joinable[group.topic]
            if group is None:
                if self._hurried and self._run.settings.connection.linger:
                    self._run.spawn(self._run.producer.flush())  # which ends the linger
                self._hurried = False
                await self._guard.runtime.wait(self._wake, None)
                continue
            # Only an event's sends are sure to be made again.
            link = ChainLink(self._chain, droppable=not group.senders or group.senders[0].first is not None)
            if link.dropped or (self.failures and link.droppable) or not group.events:
                self._count_answer()
                self._close_stored()
            else:
                answered = partial(self._answered, group)
                await self._run.producer.buffer(
                    group.topic, group.events, answered, partition=group.partition, link=link
                )
            with self._marks.lock:
                self._bytes -= group.size
            self._release_senders()

    def _answered(self, group: _Group, receipts: Receipts, error: EventProcError | None) -> None:
        self._count_answer()
        if error is None:
            for send in group.senders:
                send.stored = True
        else:
            self._note_failures(group, receipts, error)
        self._close_stored()

    def _close_stored(self) -> None:
        with self._marks.lock:
            sends = self._marks.sends
            while sends and sends[0].stored:
                closed = sends.popleft()
                while self._flushes and self._flushes[0][0] is closed:
                    self._store(*self._flushes.popleft()[1:])

    def _note_failures(self, group: _Group, receipts: Receipts, first_error: EventProcError) -> None:
        """An error fails the events behind the one that caused it too. Only that one's send is reported."""
        errors = {id(each.event): each.error for each in receipts.failures}
        pairs = list(zip(group.events, group.senders, strict=True))
        failed = [(event, send) for event, send in pairs if id(event) in errors] or pairs
        unstored = {send for _, send in failed}
        for send in group.senders:
            send.stored = send not in unstored
        alone = group.senders[0] is group.senders[-1]
        for error in {id(each): each for each in [first_error, *errors.values()]}.values():
            if isinstance(error, DroppedError):  # the send that it was behind is reported
                continue
            cause = error.event if isinstance(error, RefusedError) else None
            culprit = next((send for event, send in failed if event is cause), None)
            first = next((send for event, send in failed if errors.get(id(event)) is error), failed[0][1])
            self._fail(culprit or first, error, certain=alone or culprit is not None)

    def _count_answer(self) -> None:
        with self._marks.lock:
            self._unanswered -= 1
        if self._awaited:
            self._guard.wake.set()
