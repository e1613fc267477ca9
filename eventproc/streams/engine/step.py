"""What a running step may use: its stores, its children, the clock, and the counts of skipped records."""

from collections import ChainMap, Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from eventproc.model.events import EventData
from eventproc.model.keys import CANONICAL, KeyFormat
from eventproc.model.serde import Serde
from eventproc.model.serde_forms import encoder, for_keys
from eventproc.streams.engine.inputs import StageInput
from eventproc.streams.engine.stream_time import StreamTime, TimeSource
from eventproc.streams.engine.table_heads import TableHeads
from eventproc.streams.planning.graph import Source, StoreSpec
from eventproc.streams.records import END, MAX_AHEAD_MS, NEVER, Forward
from eventproc.streams.state.store import Store

#: Takes the wall-clock time, and how long the step's inputs have been idle, both in milliseconds.
#: It may return a wall-clock time, before which it needs no other tick unless records come.
Tick = Callable[[int, int], float | None]


@dataclass(slots=True)
class StepContext:
    """The state that all the steps of one engine share."""

    partition: int
    stores: Mapping[StoreSpec, Store]
    now_ms: Callable[[], int]
    keys: KeyFormat = CANONICAL
    #: The input event that is being processed. None during a tick.
    event: EventData | None = None
    #: No step's stream time may pass this for the current record, whose timestamp may be dated ahead.
    limit: int = NEVER
    #: A later timestamp than this is dated ahead.
    horizon: int = END
    #: False if the events' own timestamps are made up, and so say nothing about those in their payloads.
    has_log_time: bool = True
    #: Whether a scheduled function is running. A failure then is not the current event's fault.
    firing: bool = False
    #: Since the last commit: the output by topic, its size, and the skipped records by step and reason.
    outbox: dict[str, list[EventData]] = field(default_factory=dict)
    outbox_bytes: int = 0
    skipped: Counter[tuple[str, str]] = field(default_factory=Counter)
    #: During a traced run, it is told of each output.
    on_output: Callable[[EventData], None] | None = None
    #: The steps' other counters, also since the last commit.
    counted: Counter[str] = field(default_factory=Counter)
    #: When each scheduled function is next due: the uncommitted changes, over the committed times.
    schedules: ChainMap[object, int] = field(default_factory=ChainMap)
    #: By channel, the steps to which another step passes records though they are not its children.
    side_outputs: defaultdict[object, list[Forward]] = field(default_factory=lambda: defaultdict(list))
    before_commit: list[Callable[[], None]] = field(default_factory=list)
    #: Set by a step that has put off due work to its next tick, to keep each commit small.
    behind: bool = False
    #: Set at a tick, with `behind`, by a step whose stage must take no records until it has caught up.
    busy: bool = False
    #: During a tick: the stage has processed all that reached the app's sources before this wall-clock time.
    #: It is infinity once its inputs have ended.
    complete_until: float = NEVER
    #: Set at each tick by a step that has work to do once its inputs have been idle for long enough.
    awaits_idle: bool = False
    #: For steps that derive a watermark from the inputs: those inputs, and each topic's partition count.
    inputs: list[StageInput] = field(default_factory=list)
    partition_counts: Callable[[], Mapping[str, int]] = dict
    #: The history of each table that is looked up, by the store of its current rows.
    histories: dict[StoreSpec, Any] = field(default_factory=dict)
    #: The first records of those tables, if other tasks read some of their partitions.
    table_heads: Mapping[Source, TableHeads] = field(default_factory=dict)

    def latest_plausible(self, event: EventData | None) -> int:
        """A later time that is taken from `event` is dated ahead, of the clock or of the log's timestamp."""
        if event is None or event.timestamp < 0 or not self.has_log_time:
            return self.horizon
        return min(self.horizon, event.timestamp + MAX_AHEAD_MS)

    def is_far_ahead(self, stored_time: int) -> bool:
        """Whether a stored time came from a wrong clock. Workers' clocks may differ by a little."""
        return stored_time > self.horizon + MAX_AHEAD_MS


@dataclass(frozen=True)
class Step:
    """What an Operator's `make` is given, to create one running step."""

    name: str
    context: StepContext
    #: Each child by its name, in the order in which they were added.
    children: Mapping[str, Forward]
    #: Functions that are added here are called about ten times a second.
    ticks: list[Tick]
    #: Makes a view of the time of its input. Given a parent's index, of that parent's records only.
    stream_time: Callable[[int | None], StreamTime]
    #: The time of its output, which it has to keep up to date if its node `holds_back`.
    output_time: TimeSource
    #: Functions that are added here are called after each run of records, to forward what they have buffered.
    flushes: list[Callable[[], None]]
    #: Work on the current record that may need several commits. The record counts as processed, and the stage
    #: takes the next, only once these are exhausted, the last first. Its node has to set `resumes`.
    unfinished: list[Iterator[None]]

    def store(self, spec: StoreSpec) -> Store:
        return self.context.stores[spec]

    def skip(self, reason: str) -> None:
        """Count a record that this step drops."""
        self.context.skipped[self.name, reason] += 1

    def encoder(self, serde: Serde[Any], part: str) -> Callable[[Any], bytes]:
        """Return a serializer whose errors name this step, and the `part` of the record: key or value."""
        return encoder(self.key_serde(serde) if part == "key" else serde, f"a {part} in step {self.name!r}")

    def key_serde(self, serde: Serde[Any]) -> Serde[Any]:
        """Return the form of `serde` that gives equal keys equal bytes."""
        return for_keys(serde, self.context.keys)
