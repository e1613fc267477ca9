"""The state of one send while the producer has it: its size, its parts and its outcome."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence

from eventproc.core.worker.partition_counts import CountCallback
from eventproc.core.worker.wakeups import Waiter
from eventproc.logs.base import with_counts
from eventproc.logs.chain import ChainLink
from eventproc.logs.codec import size_of
from eventproc.logs.partitioner import Partitioner
from eventproc.model.errors import EventProcError, LogError
from eventproc.model.events import EventData
from eventproc.model.receipts import FailedSend, Receipts, SendError

#: Gets the receipts, whose `failures` are the events that were not acknowledged, and the first one's error.
Done = Callable[[Receipts, EventProcError | None], None]

#: What a call costs in memory, besides its events.
CALL_BYTES = 512


class WithdrawnError(LogError):
    """The caller was cancelled while these events waited for room, so they were not sent."""


class PendingSend:
    """One call. Once it is in the inbox, only the log's loop changes it.

    Thousands may be under way, and the garbage collector visits them all, so each has few objects of its own.
    """

    __slots__ = (
        *("admitted_size", "buffered_size", "chosen", "delayed", "done", "error", "errors", "events"),
        *("given", "held_up", "link", "number", "on_buffered", "on_count", "on_finished", "partition"),
        *("partitioner", "receipts", "topic", "unanswered", "unsubmitted"),
    )
    #: If it is submitted whole: its partition, and what it takes of the budget.
    chosen: int
    admitted_size: int
    #: Its place in the order of arrival.
    number: int
    #: Set by the time it finishes.
    receipts: Receipts
    #: How many parts are not yet submitted, and how many partitions are not yet answered.
    unsubmitted: int
    unanswered: int

    def __init__(
        self, topic: str, given: list[EventData], events: list[EventData], partition: int | None
    ) -> None:
        self.topic = topic
        #: As the caller gave them, and as they are sent.
        self.given, self.events = given, events
        self.partition = partition
        self.partitioner: Partitioner | None = None
        #: What it counts for in `Producer.unfinished_bytes`.
        self.buffered_size = 0
        self.done: Done | None = None
        self.link: ChainLink | None = None
        #: Who is woken: once no part waits for room, and once all are answered.
        self.on_buffered: Waiter | None = None
        self.on_finished: Waiter | None = None
        #: Whether it counts in `Producer._held_up`.
        self.held_up = False
        #: Set while it waits for the partition count.
        self.on_count: CountCallback | None = None
        #: Its parts, if any had to wait for room.
        self.delayed: Sequence[Part] = ()
        self.errors: dict[int, EventProcError] | None = None
        self.error: EventProcError | None = None


class Part:
    """The events of a send that are admitted together."""

    __slots__ = "placed", "queue", "send", "size", "unanswered"

    def __init__(
        self, send: PendingSend, queue: Hashable, placed: Mapping[int, list[EventData]], size: int
    ) -> None:
        self.send = send
        self.queue = queue
        self.placed = placed
        self.size = size
        self.unanswered = len(placed)


def budget_size(events: list[EventData]) -> int:
    return CALL_BYTES + size_of(events)


def failures_of(send: PendingSend, errors: Mapping[int, EventProcError]) -> list[FailedSend]:
    failures, seen = [], Counter[int]()
    for event, partition in zip(send.given, send.receipts.partitions, strict=True):
        if partition in errors:
            seen[partition] += 1
            if seen[partition] > len(send.receipts.offsets.get(partition, ())):
                failures.append(FailedSend(send.topic, str(partition), event, errors[partition]))
    return failures


def outcome_of(send: PendingSend) -> Receipts:
    if (error := send.error) is None:
        return send.receipts
    failures, message = send.receipts.failures, str(error)
    errors = error, *(send.errors or {}).values()
    if len(failures) == len(send.given) and not any(isinstance(each, LogError) for each in errors):
        raise copy_of(error)
    # Each partition has its own error, and what one says about storing does not hold for another.
    differing = {each for each in errors if str(each) != message}
    others = sum(failure.error in differing for failure in failures)
    if (concerned := len(failures) - others) < len(send.given):
        message = with_counts(error, len(send.given), len(send.given) - len(failures), concerned)
        message += ": see `failures`" if others else ""
    raise SendError(message, setting=error.setting, failures=failures) from error


def copy_of(error: EventProcError) -> EventProcError:
    """Many sends may share an error, and raising it in each would pile up their tracebacks."""
    copy = type(error)(*error.args, setting=error.setting)
    copy.__cause__ = error.__cause__
    return copy
