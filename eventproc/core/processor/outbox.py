"""A partition's sends, from `self.send` until the log has acknowledged them.

Each send notes the checkpoint that was marked when it was made, its `hold`. The checkpoint stays at or below
the hold of the oldest open send. So it is always one that the handler has marked, with every earlier send
stored, even if the handler collects many events into one send. A failed send stays open, and halts the
partition, which then goes back to that checkpoint: see send_failures.py.

at_least_once.py and exactly_once.py have the two ways of storing the sends. in_database.py extends one.
"""

import asyncio
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple

from eventproc.coordination.claim import Claim
from eventproc.coordination.messages import Offsets
from eventproc.coordination.records import Checkpoint
from eventproc.core.processor.late_encoding import LateEncoding
from eventproc.core.processor.marks import Call, Marks, Send, copy_result
from eventproc.core.processor.run_context import ProcessorRunContext
from eventproc.core.worker.lease_guard import Gate, LeaseGuard, TooLateError
from eventproc.logs.codec import size_of
from eventproc.model.checks import partition_number
from eventproc.model.endpoints import check_topic
from eventproc.model.errors import CheckpointError, ConfigurationError, SchemaPendingError
from eventproc.model.event_serdes import snapshot
from eventproc.model.events import EventData, SomeUnencoded, Unencoded, event_list

#: The memory that a send's own objects take, in bytes.
SEND_OVERHEAD = 200


class Failure(NamedTuple):
    send: Send
    error: Exception
    #: False if the error is that of several sends together, of which this is the first.
    certain: bool = True
    #: Set if it is the call that has failed and not the log: whether its events may be the cause.
    own: bool | None = None


class Outbox(ABC):
    """Any thread may send or flush. A task on the loop, the writer, passes the sends to the log."""

    def __init__(self, run: ProcessorRunContext, claim: Claim, marks: Marks, guard: LeaseGuard) -> None:
        #: The sends that have failed for good, in the order in which that became known.
        self.failures: list[Failure] = []
        #: Why sends cannot be stored right now, while that is being retried.
        self.error: Exception | None = None
        #: When a send last waited for so long that it could make its handler time out.
        self._congested_at = -math.inf
        #: When each wait that is still going on began.
        self._waits: dict[object, float] = {}
        self._run = run
        self._claim = claim
        self._marks = marks
        self._guard = guard
        self._topic = run.settings.connection.topic
        self._checked_topic: str | None = None
        timeout = run.settings.on_failure.timeout
        self._long_wait = math.inf if timeout is None else timeout / 4
        #: Whether the task's main loop waits for progress here.
        self._awaited = False
        self._writing: asyncio.Task[None] | None = None
        self._wake = asyncio.Event()
        #: Whether somebody waits for the writer, so that it should not wait for more sends.
        self._hurried = False
        # These four are under the marks' lock.
        #: Whether the writer has found nothing to do, and has to be woken.
        self._asleep = False
        #: Each flush that waits, with the last send before it.
        self._flushes: deque[tuple[Send, Offsets, Future[None]]] = deque()
        #: The size of the sends whose events are kept here.
        self._bytes = 0
        self._waiting_for_room: list[Future[None]] = []
        #: The failure that stands for a handler's error, until `take_failure` is given that error.
        self._undone: Failure | None = None
        self._late = LateEncoding(run, self._fill, self._fail)
        marks.outbox = self

    @abstractmethod
    async def start(self) -> Checkpoint | None:
        """Start the writer. Return where the partition has to start, if the log has a say in that."""

    @abstractmethod
    async def divert(self, offset: int, copy: EventData, topic: str, partition: int | None) -> None:
        """Send the dead letter or retry copy of the event at `offset`. Return once that may be passed."""

    @property
    @abstractmethod
    def busy(self) -> bool:
        """Whether the log has yet to answer for some sends."""

    @property
    @abstractmethod
    def full(self) -> bool:
        """Whether the partition should take no more events until some sends are stored."""

    @abstractmethod
    def unrepeatable(self) -> list[Send]:
        """After a failure, the sends that are not stored, and that going back would not make again."""

    @abstractmethod
    def _fill(self, send: Send, events: list[EventData]) -> None:
        """Replace the events of a send that has waited for a schema: see late_encoding.py."""

    # The caller of these three holds the marks' lock.

    @abstractmethod
    def _add(self, send: Send, events: list[EventData]) -> None: ...

    @abstractmethod
    def _add_again(self, send: Send) -> None: ...

    @abstractmethod
    def _must_wait(self) -> bool:
        """Whether senders have to wait for room."""

    def send(
        self, events: EventData | Iterable[EventData], topic: object, partition_id: object
    ) -> Coroutine[Any, Any, None]:
        """Takes the events at the call, so that they are not lost if the result is awaited late, or never."""
        taken = self._take(events, topic, partition_id)
        if isinstance(taken, Send):
            return self._wait_for_schema(taken, asyncio.current_task())
        return self._wait_for_room(taken)

    def send_blocking(
        self, events: EventData | Iterable[EventData], topic: object, partition_id: object
    ) -> None:
        if asyncio._get_running_loop():  # noqa: SLF001 (the public one raises, which is slow)
            raise ConfigurationError("send_blocking would block the event loop: use `await self.send(...)`")
        full = self._take(events, topic, partition_id)
        while full and (room := self._room()):
            with self._noting_congestion():
                self.wait_blocking(room)

    async def checkpoint_in(self, connection: object, event: EventData) -> None:
        raise self._no_database()

    def checkpoint_in_blocking(self, connection: object, event: EventData) -> None:
        raise self._no_database()

    def send_again(self, sends: list[Send]) -> None:
        """Take over the unrepeatable sends of the former instance."""
        with self._marks.lock:
            for send in sends:
                send.hold = self._marks.marked()
                self._add_again(send)
                if Unencoded in map(type, send.events):
                    self._late.start(send, send.events)

    def flush(self, offsets: Offsets) -> Future[None]:
        """Store `offsets` once all that has been sent so far is stored. The caller holds the marks' lock."""
        if not (self._marks.sends or self.failures):
            return self._claim.flush(offsets)
        future: Future[None] = Future()
        future.set_running_or_notify_cancel()
        if self.failures:
            future.set_exception(self._flush_error())
        else:
            self._flushes.append((self._marks.sends[-1], offsets, future))
            self._call_soon(self._hurry)
        return future

    def wait_blocking(self, future: Future[None]) -> None:
        async def wait() -> None:
            await asyncio.wrap_future(future)

        if self._guard.runtime.shares_thread and not future.done():
            self._guard.runtime.block_on(wait())
        future.result()

    def call_ended(self, call: Call, *, failed: bool, flushed: bool) -> None:  # noqa: B027
        """`flushed`: it has flushed marks that did not count yet. The caller holds the marks' lock."""

    def take_failure(self, error: Exception, *, blameless: bool) -> bool:
        """Whether the handler's error makes the partition go back, and is counted as a failed send is."""
        undone, self._undone = self._undone, None
        if undone is None or undone.send.first is None:
            return False
        self.failures[self.failures.index(undone)] = Failure(undone.send, error, own=not blameless)
        return True

    def held_up_a_call(self, within: float) -> bool:
        """Whether a send has waited long, for room or a schema, in the last `within` seconds."""
        now = self._guard.now()
        # A wait on a thread outlasts the call that has timed out.
        began = min(self._waits.copy().values(), default=math.inf)
        return now >= began + self._long_wait or self._congested_at >= now - within

    def report_unmarked(self, *, finished: bool) -> None:  # noqa: B027
        """The partition closes. Report the sends that are dropped for lack of a mark."""

    async def wait(self) -> None:
        """Wait for progress here, or for any other change. Only for the task's main loop."""
        self._awaited = True
        self._hurry()
        try:
            await self._guard.wait()
        finally:
            self._awaited = False

    async def drain(self) -> None:
        """Wait until the log has answered for every send, unless the partition is lost first."""
        while self.busy and self._guard.allows(Gate.CLOSE):
            await self.wait()

    def abandon(self) -> None:
        """End the waits of flushes and sends, after a failure or a seal. Any thread may call this."""
        with self._marks.lock:
            flushes, self._flushes = self._flushes, deque()
        for _, _, future in flushes:
            future.set_exception(self._flush_error())
        self._release_senders()

    def close(self) -> None:
        self.abandon()
        self._late.cancel()
        if self._writing:
            self._writing.cancel()
            self._writing = None
        for send in self._marks.sends:  # the collector does not track sends, so it would miss this cycle
            send.call = None

    def _take(
        self, events: EventData | Iterable[EventData], topic: object, partition_id: object
    ) -> bool | Send:
        """Return whether the sender has to wait for room, or the send if it has to wait for a schema."""
        if topic is None:
            raise ConfigurationError(
                "send needs topic=. There is no default, since a handler that sends to the topic it reads "
                "gets its own events back for ever"
            )
        if topic != self._checked_topic:
            self._run.settings.subscription.check_output(name := check_topic(topic))
            self._checked_topic = name
        partition = None if partition_id is None else partition_number(partition_id)
        batch, late = event_list(events), False
        if type(batch) is SomeUnencoded:
            batch, late = self._encode(batch, str(topic))
        if not late:
            batch = self._run.traced(batch)
        if not self._guard.allows(Gate.CLOSE):
            if self._guard.forked:
                raise ConfigurationError(
                    "a forked child cannot send for its parent's partition; send from the hook, once the "
                    "child has done its work"
                )
            raise self._refusal()
        if not batch:
            return False
        send = Send(str(topic), partition, (0 if late else size_of(batch)) + SEND_OVERHEAD)
        with self._marks.lock:
            if self._marks.sealed:
                raise self._refusal()
            self._marks.locate(send)
            self._add(send, batch)
            if not late:
                return self._must_wait()
        self._late.start(send, batch)
        return send

    def _encode(self, events: list[EventData], topic: str) -> tuple[list[EventData], bool]:
        """Return the events, and whether they are still to be encoded."""
        serdes = self._run.settings.serdes
        if asyncio._get_running_loop() is not self._guard.runtime.loop:  # noqa: SLF001
            with self._noting_congestion() if self._long_wait < math.inf else nullcontext():
                return serdes.encode_blocking(events, topic), False
        try:
            return serdes.encode(events, topic), False
        except SchemaPendingError:
            return SomeUnencoded(snapshot(events)), True

    async def _wait_for_schema(self, send: Send, sender: object) -> None:
        with self._noting_congestion():
            await self._late.result(send, sender)

    async def _wait_for_room(self, full: bool) -> None:
        while full and (room := self._room()):
            with self._noting_congestion():
                await asyncio.wrap_future(room)

    def _room(self) -> Future[None] | None:
        """What to wait for, if there is still no room."""
        with self._marks.lock:
            if self._marks.sealed or not self._must_wait():
                return None
            self._waiting_for_room.append(room := Future[None]())
            room.set_running_or_notify_cancel()
            return room

    def _release_senders(self) -> None:
        with self._marks.lock:
            waiting, self._waiting_for_room = self._waiting_for_room, []
        for room in waiting:
            room.set_result(None)

    @contextmanager
    def _noting_congestion(self) -> Iterator[None]:
        self._waits[this := object()] = self._guard.now()
        try:
            yield
        finally:
            if (now := self._guard.now()) >= self._waits.pop(this) + self._long_wait:
                self._congested_at = now

    def _wake_writer(self) -> None:
        if self._asleep:
            self._asleep = False
            self._call_soon(self._wake.set)

    def _store(self, offsets: Offsets, future: Future[None]) -> None:
        self._claim.flush(offsets).add_done_callback(partial(copy_result, future))

    def _fail(self, send: Send, error: Exception, *, certain: bool = True) -> None:
        self.failures.append(Failure(send, error, certain))
        if len(self.failures) == 1:
            self._halt()

    def _undo(self, send: Send, after: str) -> Failure:
        """A hook has failed, and a plain retry would be wrong. The caller holds the marks' lock."""
        error = CheckpointError(f"a hook failed after {after}, so the partition goes back to its last commit")
        self.failures.append(failure := Failure(send, error))
        self._guard.halt()
        self._call_soon(self._halt)
        return failure

    def _report(self, error: Exception, what: str, **details: object) -> None:
        context = self._run.partition_context(self._claim.task, self._claim.epoch, self._topic)
        self._run.reporter.report(error, context, what, **details)

    def _halt(self) -> None:
        if not self._marks.sealed:  # or the guard may already serve the instance that follows
            self._guard.halt()
            self._guard.wake_all()
        self.abandon()

    def _hurry(self) -> None:
        self._hurried = True
        self._wake.set()

    def _call_soon(self, call: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # the loop is closed, so the call no longer matters
            self._guard.runtime.loop.call_soon_threadsafe(call)

    def _flush_error(self) -> Exception:
        if not self.failures:
            return self._claim.lost()
        error = CheckpointError(f"the checkpoint is held back by a failed send: {self.failures[0].error}")
        error.__cause__ = self.failures[0].error
        return error

    def _no_database(self) -> ConfigurationError:
        if self._run.settings.exactly_once:
            return ConfigurationError(
                "checkpoint_in cannot be used with exactly_once, as the log's transaction and the database's "
                "cannot commit together: leave exactly_once out, and sends are stored at least once"
            )
        if self._run.settings.key_concurrency:
            return ConfigurationError(
                "checkpoint_in cannot be used with key_concurrency, as one position cannot say which events "
                "have committed out of order: leave key_concurrency out, and write batches in process_events"
            )
        return ConfigurationError(
            "checkpoint_in needs the checkpoints to be in the connection's database: start the processor "
            "with a PostgresPartitionManager for that database"
        )

    def _refusal(self) -> TooLateError:
        return TooLateError(
            f"nothing was sent: this instance no longer serves partition {self._claim.task}, because it has "
            "been closed or the lease has ended"
        )
