"""What an engine's caller works with: the inputs that it fills, its deadline, and the failures it gets."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from eventproc.model.events import EventData
from eventproc.model.serde import FastPath, Serde
from eventproc.model.serde_forms import fast_path
from eventproc.streams.engine.dated_ahead import DatedAhead
from eventproc.streams.engine.stream_time import TimeSource
from eventproc.streams.records import END, NEVER, Forward


class Deadline(Protocol):
    """The engine works while `now()` is before `until`. This is how the lease is checked for each event."""

    until: float
    now: Callable[[], float]


@dataclass(slots=True)
class SourceStep:
    """How a source decodes an event, and where it forwards the record."""

    key_serde: Serde[Any]
    value_serde: Serde[Any]
    timestamp_of: Callable[[Any, Any], Any] | None
    forward: Forward
    #: Whether its records take their stream time from an ordered input, and not from their timestamps.
    follows: bool
    #: The highest timestamp of the partition so far, apart from those that were dated ahead.
    stream_time: int = NEVER
    ahead: DatedAhead = field(default_factory=DatedAhead)
    has_raw_keys: bool = field(init=False)
    fast_values: FastPath[Any] = field(init=False)

    def __post_init__(self) -> None:
        self.has_raw_keys, self.fast_values = fast_path(self.key_serde).raw, fast_path(self.value_serde)


#: A source, the key, value and timestamp that it has read from an event, and its stream time after that.
Decoded = tuple[SourceStep, Any, Any, int, int]


@dataclass(eq=False)
class StageInput:
    """One partition of a topic that a stage reads. The engine's caller fills it."""

    topic: str
    partition: int
    sources: Sequence[SourceStep]
    is_table: bool
    #: By how many milliseconds it is processed ahead of the stage's other inputs.
    lead: int = 0
    events: list[EventData] = field(default_factory=list)
    #: Whether more events are known to follow. The stage's other inputs wait for them, to keep time order.
    expects_more: bool = False
    #: The wall-clock time up to which the log has confirmed that no more came. Our own stall is not idleness.
    idle_until: float = math.inf
    #: The wall-clock time up to which all that came has been processed. See `note_complete`.
    complete_until: float = NEVER
    #: Whether the run stops after these events.
    ended: bool = False
    #: The first event, as each source has decoded it.
    head: tuple[Decoded, ...] = ()
    #: For a table: the offset at which reading began, and the partition's end.
    opened_at: int = 0
    end: int = 0
    #: For a table: compaction may have removed the predecessors of the events before this offset.
    compacted_before: int = 0

    # The rest is for an ordered input, whose events are in the order of the merge, and not of their offsets.

    #: The time of its topic. None for a plain input.
    time: TimeSource | None = None
    #: Whether it depends on its own stage, whose other inputs therefore do not wait for it.
    feedback: bool = False
    #: Whether it is feedback whose records have to wait until a table has caught up.
    awaits_table: bool = False
    #: Whether it is merged only with tables.
    waits_by_timestamp: bool = False
    #: The order time of each event, by offset.
    orders: Mapping[int, int] = field(default_factory=dict)
    #: The order time that it reaches after these events.
    bound: int = NEVER
    #: Its stream time stops here, since a sender may still emit results of this time.
    hold: int = END
    #: Whether the engine has yet to apply `bound` and `hold`.
    advances: bool = False

    @property
    def has_work(self) -> bool:
        return bool(self.events) or self.advances

    @property
    def order(self) -> int:
        return self.time.order if self.time else self.sources[0].stream_time

    @property
    def stream_time(self) -> int:
        first = self.sources[0]
        return self.time.time if self.time and first.follows else first.stream_time

    def note_complete(self, now: int) -> None:
        if self.ended and not self.has_work:
            self.complete_until = math.inf
        elif self.time or not (self.events or self.expects_more):
            self.complete_until = min(now, self.idle_until)

    def advance(self, order: int) -> None:
        assert self.time
        order = max(order, self.time.order)
        self.time.advance(order, min(order, self.hold))

    def reach_bound(self) -> None:
        self.advance(self.bound)
        self.advances = False


class Failure(NamedTuple):
    error: Exception
    #: The input and the event are None if a tick failed.
    input: StageInput | None = None
    event: EventData | None = None
    #: Whether it failed before any step saw the event, so that there is nothing to roll back.
    undecodable: bool = False
    #: Whether a timer or a closing window failed. Skipping the event would only make the next one fail.
    blameless: bool = False
