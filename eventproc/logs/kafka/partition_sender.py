"""Decides when a partition sends, and what it does after a failure.

Several batches are in flight only while the broker is known to have this producer's state. Without it, a
broker takes any sequence number, so it could store the second batch after refusing the first. Until a batch
is acknowledged, and again after a failure or an idle spell, there is only one.

After a failure, the partition waits for the answers to its other batches. Then the oldest batch decides:

    its answer                            what follows
    none, or a transient error            back off, find the leader, and send the same batches again
    too large                             halve the batch, down to one event, which fails its submission
    an invalid event                      halve it, down to one submission or writer's event, which fails
    out of order, behind another batch    send it again, now that it is first
    the broker has lost track of us       fail what is in doubt, and send the rest under the next epoch
    any other error                       fail the window's submissions

The time-out runs from the submission or from the partition's last progress, whichever is later. So a long
queue that is moving never times out.
"""

import asyncio
import math
from collections.abc import Coroutine
from typing import Protocol

from eventproc.logs.codec import size_of
from eventproc.logs.kafka import produce
from eventproc.logs.kafka.broker_sender import BrokerSender
from eventproc.logs.kafka.cluster import Cluster
from eventproc.logs.kafka.connection import Address
from eventproc.logs.kafka.encoding import BATCH_BYTES, Batch, ProducerId, State, Submission, take_batch
from eventproc.logs.kafka.errors import FENCED, TransientError, lost_transaction
from eventproc.logs.kafka.partition_queue import MAX_WINDOW, PartitionQueue
from eventproc.logs.writer import TopicPartition
from eventproc.model.errors import EventProcError, LogError, RefusedError, summary
from eventproc.model.events import is_compressible
from eventproc.model.logger import Logger
from eventproc.model.timing import clock

#: For how many seconds after an acknowledgement the broker is trusted to remember this producer.
_REMEMBERED = 60.0
#: Every broker and consumer that has compression has gzip. zstd also finds repeats that are far apart.
_CODECS_TO_FIT = "gzip", "zstd"
_MIN_TIMER = 0.01


class Owner(Protocol):
    """What the partitions of one producer share."""

    cluster: Cluster
    transactional_id: str | None
    identity: ProducerId | None
    #: Whether its caller needs to know which event is invalid, even if the events before it are then stored.
    finds_invalid_event: bool

    async def identity_other_than(self, spent_id: int | None) -> ProducerId: ...
    def sender(self, address: Address, *, slow: bool) -> BrokerSender: ...
    def spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]: ...
    def report(self, submission: Submission, error: EventProcError | None, in_doubt: bool) -> None: ...


class PartitionSender:
    def __init__(self, owner: Owner, place: TopicPartition, linger: float) -> None:
        self.place = place
        self.queue = PartitionQueue(owner.report)
        self.queue.identity = owner.identity
        self._owner, self._cluster = owner, owner.cluster
        self._leader: Address | None = None
        self._broker: BrokerSender | None = None
        #: A back-off or a look-up, during which nothing is sent.
        self._pause: asyncio.Task[None] | None = None
        self._linger = linger
        self._linger_timer: asyncio.TimerHandle | None = None
        self._lingering_bytes = 0
        self._expiry_timer: asyncio.TimerHandle | None = None
        self._progress_at = self._remembered_until = self._failing_since = -math.inf
        self._failures = 0
        self._cause: TransientError | None = None
        #: Whether its replicas are so slow that a request has timed out.
        self._slow = False
        #: What a batch may hold. These are lowered to find an invalid event.
        self._max_submissions, self._max_bytes = math.inf, BATCH_BYTES

    def submit(self, submission: Submission) -> None:
        first = not self.queue.waiting
        self.queue.waiting.append(submission)
        if not self._expiry_timer:
            self._check_expiry_in(self._linger + self._cluster.settings.retries.timeout)
        if self._linger and first:
            self._linger_timer = asyncio.get_running_loop().call_later(self._linger, self.hurry)
            self._lingering_bytes = 0
        if self._linger_timer:
            self._lingering_bytes += size_of(submission.events)
            if self._lingering_bytes >= BATCH_BYTES:
                self.hurry()
        elif first:
            self._advance()

    def hurry(self) -> None:
        if self._linger_timer:
            self._end_linger()
            self._advance()

    def close(self, error: EventProcError) -> None:
        self.queue.fail(error, math.inf)
        self._advance()
        if self._expiry_timer:
            self._expiry_timer.cancel()

    # What the broker's sender calls.

    def next_batch(self) -> Batch | None:
        queue, settings = self.queue, self._cluster.settings
        if self._pause or not queue.identity or not self._can_send():
            return None
        for batch in queue.window:
            if batch.state is State.READY:
                return batch
        queue.drop()
        if not queue.waiting:
            self._advance()
            return None
        try:
            batch = take_batch(
                queue.waiting,
                queue.identity,
                queue.sequence,
                transactional=bool(self._owner.transactional_id),
                max_bytes=min(self._max_bytes, self._cluster.batch_limits.get(self.place[0], BATCH_BYTES)),
                max_submissions=self._max_submissions,
            )
        except Exception as error:
            self.on_error(error)
            return None
        if settings.compression:
            batch.use_codec(settings.compression)
        queue.add(batch)
        return batch

    def on_sent(self, batch: Batch) -> None:
        batch.state, batch.sent_first = State.IN_FLIGHT, batch is self.queue.window[0]
        self._advance()

    def on_answer(self, batch: Batch, outcome: int | Exception, offset: int = -1) -> None:
        if batch not in self.queue.window:  # it has been given up
            return
        batch.outcome, batch.offset = outcome, offset
        batch.state = State.STORED if outcome in produce.STORED else State.FAILED
        if batch.state is State.FAILED and outcome not in produce.NOT_STORED:
            self.queue.doubt(batch)
        if self.queue.acknowledge():
            self._note_progress()
            self._remembered_until = self._progress_at + _REMEMBERED
            self._max_submissions *= 2
        if self.queue.window and self.queue.window[0].state is State.FAILED and not self._in_flight():
            self._recover(self.queue.window[0])
        self._advance()

    def on_error(self, error: Exception) -> None:
        """A look-up or a connection has failed, so the cause is that of all that is queued."""
        if not self._in_flight():  # or else their answers decide
            self._retry_or_fail(error, math.inf)
            self._advance()

    # Sending.

    def _in_flight(self) -> bool:
        return bool(window := self.queue.window) and any(batch.state is State.IN_FLIGHT for batch in window)

    def _can_send(self) -> bool:
        has_more = bool(self.queue.waiting) and not self._linger_timer
        if not self.queue.window:
            return has_more
        states = [batch.state for batch in self.queue.window]
        if State.FAILED in states:
            return False
        if states and states[0] is not State.READY and clock() > self._remembered_until:
            return False
        return State.READY in states or (has_more and len(states) < MAX_WINDOW)

    def _advance(self) -> None:
        """Offer a batch to the leader, if one can be sent. Every change of state ends with this."""
        queue = self.queue
        if not queue.waiting:
            self._end_linger()
            if not queue.window:
                self._end_pause()
                self._failures, self._cause = 0, None
                return
        if self._pause or not self._can_send():
            return
        if not (self._broker and self._in_flight()):  # batches in flight share one connection
            self._leader = self._cluster.known_leader(*self.place) or self._leader
            if not (self._leader and queue.identity):
                self._start_pause(self._look_up(0))
                return
            if (broker := self._owner.sender(self._leader, slow=self._slow)) is not self._broker:
                self._withdraw()
                self._broker = broker
        assert self._broker
        self._broker.offer(self)

    def _withdraw(self) -> None:
        if self._broker:
            self._broker.offers.pop(self, None)

    def _end_linger(self) -> None:
        if self._linger_timer:
            self._linger_timer.cancel()
            self._linger_timer = None

    def _note_progress(self) -> None:
        self._progress_at, self._failures, self._cause, self._slow = clock(), 0, None, False

    # Failures.

    def _recover(self, batch: Batch) -> None:
        """`batch` is the oldest, it has failed, and none is in flight."""
        code = batch.outcome
        self._end_linger()
        if isinstance(code, Exception):
            self._retry_or_fail(code, math.inf)
            return
        error = produce.refusal(code, self.place, batch, self._cluster.settings)
        if code in produce.PRODUCER_STATE:
            self._remembered_until = -math.inf
            if batch.sent_first:
                self._start_pause(self._start_over(batch, code, error))
            else:
                self.queue.resend()
        elif isinstance(error, RefusedError) and self.queue.overtaken:
            self._fail(
                LogError(f"{error}; and it stored later events first, so these are not resent"), -math.inf
            )
        elif isinstance(error, RefusedError):
            self._note_progress()
            self._take_apart(batch, error, too_large=code not in produce.INVALID_EVENT)
        else:
            self._slow = code == produce.REQUEST_TIMED_OUT
            self._retry_or_fail(error, self.queue.window[-1].parts[-1][0].at)

    def _take_apart(self, batch: Batch, error: EventProcError, *, too_large: bool) -> None:
        limits, topic = self._cluster.batch_limits, self.place[0]
        codecs = [each for each in _CODECS_TO_FIT if each not in (*batch.tried, batch.codec)]
        if too_large and batch.count > 1:
            limits[topic] = min(len(batch.plain) // 2, limits.get(topic, BATCH_BYTES))
            self.queue.rewind()
        elif too_large and codecs and is_compressible(batch.first_event):
            batch.use_codec(codecs[0])
            self.queue.resend()
        elif len(batch.parts) > 1:
            self._max_submissions = float(len(batch.parts) // 2)
            self.queue.rewind()
        elif self._owner.finds_invalid_event and batch.count > 1:
            self._max_bytes = len(batch.plain) // 2
            self.queue.rewind()
        elif self._owner.transactional_id:
            self._fail(error, math.inf)
        else:
            self.queue.refuse_first(error)
            self._remembered_until = -math.inf

    def _retry_or_fail(self, error: Exception, until: float) -> None:
        self._remembered_until, self._leader = -math.inf, None
        self._cluster.forget(self.place[0])
        if not isinstance(error, TransientError):
            self._fail(_as_ours(error, self.place), until)
            return
        self._failures, self._cause = self._failures + 1, error
        if self._failures == 1:
            self._failing_since = clock()
        delay = self._cluster.settings.retries.pause(self._failures)
        if not self._cluster.may_retry(self._failures):
            self._expire(self._cluster.gave_up(error, self._failures), self._failing_since)
            self._failures = 0
        self.queue.resend()
        self._start_pause(self._look_up(delay))

    def _fail(self, error: EventProcError, until: float) -> None:
        self._remembered_until = -math.inf
        self.queue.fail(error, math.inf if self._owner.transactional_id else until)

    def _expire(self, error: EventProcError, until: float) -> None:
        self._remembered_until = -math.inf
        self.queue.expire(error, math.inf if self._owner.transactional_id else until)

    def _check_expiry_in(self, delay: float) -> None:
        self._expiry_timer = asyncio.get_running_loop().call_later(max(delay, _MIN_TIMER), self._check_expiry)

    def _check_expiry(self) -> None:
        self._expiry_timer = None
        until = clock() - self._cluster.settings.retries.timeout
        if (oldest := self.queue.oldest()) and max(oldest.at + self._linger, self._progress_at) <= until:
            self._expire(self._cluster.gave_up(self._cause), until - self._linger)
            self._advance()
        if oldest := self.queue.oldest():
            self._check_expiry_in(max(oldest.at + self._linger, self._progress_at) - until)

    # Pauses.

    def _start_pause(self, work: Coroutine[None, None, None]) -> None:
        async def run() -> None:
            try:
                await work
            except Exception as error:
                self._pause = None
                self.on_error(error)
            else:
                self._pause = None
                self._advance()

        self._end_pause()
        self._withdraw()
        self._pause = self._owner.spawn(run())
        self._pause.add_done_callback(lambda _: work.close())  # in case it is cancelled before it starts

    def _end_pause(self) -> None:
        if self._pause:
            self._pause.cancel()
            self._pause = None

    async def _look_up(self, delay: float) -> None:
        await asyncio.sleep(delay)
        self._leader = await self._cluster.leader(*self.place)
        if not self.queue.identity:
            self.queue.identity = await self._owner.identity_other_than(self.queue.spent_id)

    async def _start_over(self, batch: Batch, code: int, error: EventProcError) -> None:
        assert self._broker
        transactional_id = self._owner.transactional_id
        await self._cluster.require_leader(*self.place, self._broker.address)
        if batch not in self.queue.window:  # it has timed out meanwhile
            return
        if transactional_id:
            self._fail(lost_transaction(transactional_id) if code in FENCED else error, math.inf)
            return
        self._fail(error, -math.inf)
        self.queue.next_epoch()
        if self._failures or self._cause:  # so that a broker that always answers thus is not flooded
            raise TransientError(str(error))
        self._cause = TransientError(str(error))
        Logger({"topic": self.place[0], "partition": self.place[1]}).warning(
            "the broker has lost track of this producer, which starts a new epoch", code=code
        )


def _as_ours(error: Exception, place: TopicPartition) -> EventProcError:
    if isinstance(error, EventProcError):
        return error
    ours = LogError(f"cannot write to topic {place[0]!r} partition {place[1]}: {summary(error)}")
    ours.__cause__ = error
    return ours
