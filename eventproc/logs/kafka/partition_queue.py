"""One partition's submissions and sequence numbers. It does no I/O and keeps no time.

A submission waits, then its events are in the batches of the *window*, and then it is reported. A broker
stores a batch only if its sequence number follows the last one stored, and it recognizes a repeat of any of
the last five. So a batch can always be sent again unchanged, if the window holds no more than five.

An event is *in doubt* if it was sent and no answer has said whether it was stored. The broker may have it,
or may yet get it from a connection that was given up. Its sequence number must never go to another event,
which the broker would acknowledge as a repeat without storing it. So when events in doubt are dropped, the
partition moves on to the next epoch of the producer id, and starts again from 0. A broker keeps the epoch for
each partition, so no other partition is affected, and it refuses what arrives late with the old epoch.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator

from eventproc.logs.chain import dropped
from eventproc.logs.kafka.encoding import Batch, ProducerId, State, Submission
from eventproc.model.errors import EventProcError, LogError

MAX_WINDOW = 5
_LAST_EPOCH = (1 << 15) - 1

#: Takes a submission, its error if it has failed, and whether the events that failed may have been stored.
Report = Callable[[Submission, EventProcError | None, bool], None]


class PartitionQueue:
    def __init__(self, report: Report) -> None:
        #: The submissions with events that are in no batch.
        self.waiting: deque[Submission] = deque()
        #: From the oldest batch that is not known to be stored.
        self.window: deque[Batch] = deque()
        #: None while a producer id is needed, which has to be another than `spent_id`.
        self.identity: ProducerId | None = None
        self.spent_id: int | None = None
        #: For the next batch, not wrapped.
        self.sequence = 0
        #: The events with lower sequence numbers are stored or in doubt.
        self._doubt_end = 0
        self._report = report

    @property
    def overtaken(self) -> bool:
        """Whether a batch is stored behind one that is not known to be."""
        return any(batch.state is State.STORED for batch in self.window)

    def oldest(self) -> Submission | None:
        """The first that has not been reported."""
        return next((each for each, _ in self._unstored() if each.done), None)

    def add(self, batch: Batch) -> None:
        self.window.append(batch)
        self.sequence = batch.end

    def doubt(self, batch: Batch) -> None:
        self._doubt_end = max(self._doubt_end, batch.end)

    def acknowledge(self) -> bool:
        """Take the stored batches off the front of the window. Return whether there were any."""
        before = len(self.window)
        while self.window and self.window[0].state is State.STORED:
            batch = self.window.popleft()
            offset = batch.offset
            for submission, count in batch.parts:
                if submission.done:
                    known = batch.offset >= 0
                    submission.add_offsets(range(offset, offset + count) if known else [None] * count)
                    if len(submission.offsets) == len(submission.events):
                        self._report(submission, None, False)
                offset += count
        return len(self.window) < before

    def resend(self) -> None:
        for batch in self.window:
            if batch.state is State.FAILED:
                batch.state = State.READY

    def rewind(self) -> None:
        """Undo the window's batches, so that others can be made. Each event keeps its sequence number."""
        while self.window:
            batch = self.window.pop()
            self.sequence -= batch.count
            for submission, count in reversed(batch.parts):
                if submission.batched == len(submission.events):
                    self.waiting.appendleft(submission)
                submission.batched -= count

    def refuse_first(self, error: EventProcError) -> None:
        """Fail the first submission, whose content the broker refuses.

        An unanswered attempt may have been stored all the same, as the broker's rules or clock have changed
        since. So the events in doubt behind it fail too: under the next epoch they could be stored twice.
        """
        self.rewind()
        in_doubt = self.sequence < self._doubt_end
        self._report(self.waiting[0], error, in_doubt)
        if in_doubt:
            self.fail(LogError("Kafka did not answer a write behind an event that was refused"), -math.inf)
        else:
            self.waiting.popleft()

    def drop(self) -> None:
        """If the next submission is behind a failed one of its chain, fail all such that wait.

        One that is in doubt has to keep its sequence numbers, and one that is partly in the window has no
        outcome yet. They stay. Neither overtakes a failed one here: it would fail with it, or be rewound.
        """
        if not ((link := self.waiting[0].link) and link.dropped):
            return
        sequence, kept, error = self.sequence, deque[Submission](), dropped()
        for each in self.waiting:
            unsent = sequence >= self._doubt_end and each.batched == len(each.offsets)
            if unsent and each.link and each.link.dropped:
                self._report(each, error, False)
            else:
                kept.append(each)
                sequence += len(each.events) - each.batched
        self.waiting = kept

    def expire(self, error: EventProcError, until: float) -> None:
        """Fail what was submitted up to this time."""
        doubt_end = self._doubt_end_with_flights()
        doubted = [each for each, _ in itertools.takewhile(lambda it: it[1] < doubt_end, self._unstored())]
        if doubted and doubted[-1].at > until:
            # The later ones still have time, and can only be sent again as they were: behind these.
            for submission in doubted:
                if submission.at <= until:
                    self._report(submission, error, True)
        else:
            self.fail(error, until)

    def fail(self, error: EventProcError, until: float) -> None:
        """Fail what was submitted up to this time, and whatever is in doubt or has been overtaken."""
        doubt_end, overtaken = self._doubt_end_with_flights(), self.overtaken
        while self.overtaken:
            for submission, _ in self.window.popleft().parts:
                self._report(submission, error, True)
            self.acknowledge()
        self.rewind()
        sequence, waiting = self.sequence, self.waiting
        while waiting and (sequence < doubt_end or waiting[0].at <= until or not waiting[0].done):
            submission = waiting.popleft()
            self._report(submission, error, sequence < doubt_end)
            sequence += len(submission.events) - submission.batched
        if overtaken or self.sequence < doubt_end:
            self.next_epoch()

    def next_epoch(self) -> None:
        """The window has to be empty. A transaction's epoch is not ours to change: it ends on any failure."""
        self.sequence = self._doubt_end = 0
        if self.identity:
            self.spent_id, epoch = self.identity
            self.identity = (self.spent_id, epoch + 1) if epoch < _LAST_EPOCH else None

    def _doubt_end_with_flights(self) -> int:
        return max([self._doubt_end, *(each.end for each in self.window if each.state is State.IN_FLIGHT)])

    def _unstored(self) -> Iterator[tuple[Submission, int]]:
        """Each part of a submission that is in the window or waits, with its first sequence number."""
        sequence = self.sequence - sum(batch.count for batch in self.window)
        waiting = ((each, len(each.events) - each.batched) for each in self.waiting)
        for submission, count in itertools.chain(*(batch.parts for batch in self.window), waiting):
            yield submission, sequence
            sequence += count
