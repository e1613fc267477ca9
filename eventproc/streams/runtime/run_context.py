"""What all the tasks of an app's run share."""

import asyncio
import contextvars
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from eventproc.coordination.claim import Claim
from eventproc.coordination.records import Checkpoint
from eventproc.core.worker.histogram import DELAYS, Histogram
from eventproc.core.worker.partition_context import failed_at
from eventproc.core.worker.run import RunContext
from eventproc.core.worker.user_code import HookExit, end_child
from eventproc.logs.partitioner import Partitioner
from eventproc.logs.writer import TopicPartition
from eventproc.model import forks
from eventproc.model.events import EventData
from eventproc.model.serde import SCHEMA_PATIENCE
from eventproc.model.threads import DaemonThreads
from eventproc.model.timing import clock
from eventproc.streams.engine.inputs import Failure
from eventproc.streams.planning.graph import Source, StoreSpec
from eventproc.streams.planning.plan import Plan
from eventproc.streams.runtime.head_reader import HeadReader
from eventproc.streams.runtime.job import Job
from eventproc.streams.runtime.placement_check import PlacementCheck
from eventproc.streams.runtime.records import AppRecords, Manifest
from eventproc.streams.runtime.settings import StreamsSettings
from eventproc.streams.runtime.topics import Topics
from eventproc.streams.runtime.watermarks import Watermarks
from eventproc.streams.state.store import CacheBudget, Store

_T = TypeVar("_T")
Positions = dict[TopicPartition, Checkpoint]
#: In seconds. A slower registry must not hold up the other tasks, or a stop.
_SCHEMA_PATIENCE = 1.0


class WorkThread:
    """Runs the user's functions and all work on state, in order, and keeps both off the event loop.

    There is one for all tasks, since threads that compete for the GIL would slow every call into SQLite.
    """

    def __init__(self, thread: Executor | None = None) -> None:
        """A `thread` that is given has to make its calls one at a time, and in order."""
        self.busy_since: float | None = None
        self._thread = thread or DaemonThreads("eventproc-streams")
        self._variables: contextvars.Context | None = None
        self._forked = False
        forks.in_child(self._after_fork)

    async def run(self, function: Callable[..., _T], *args: Any) -> _T:
        """The call is made even if this is cancelled, so that what was opened is also closed."""
        if self._variables is None:
            self._variables = contextvars.copy_context()
            self._variables.run(SCHEMA_PATIENCE.set, _SCHEMA_PATIENCE)
        done = asyncio.wrap_future(self._thread.submit(self._variables.run, self._timed, function, *args))
        done.add_done_callback(lambda it: it.cancelled() or it.exception())  # marks it as retrieved
        await asyncio.wait([done])  # from Python 3.14, `shield` prints a failure that nobody waits for
        result: _T = done.result()
        return result

    def close(self) -> None:
        self._thread.shutdown()

    def _timed(self, function: Callable[..., Any], *args: Any) -> Any:
        self.busy_since = clock()
        try:
            result = function(*args)
        except BaseException as error:
            if self._forked:
                end_child(error)
            if isinstance(error, StopIteration):  # which a future cannot carry
                raise RuntimeError("a function raised StopIteration") from error
            if isinstance(error, SystemExit):
                raise HookExit(error) from None
            raise
        finally:
            self.busy_since = None
        if self._forked:
            end_child(result.error if isinstance(result, Failure) else None)
        return result

    def _after_fork(self) -> None:
        """If one of the user's functions has forked, the child ends once it is done with that record."""
        self._forked = True


@dataclass
class StreamsRunContext(RunContext):
    settings: StreamsSettings
    plan: Plan
    stop_run: Callable[[], None]
    topics: Topics
    budget: CacheBudget
    #: Both None in a transient run.
    records: AppRecords | None
    manifest: Manifest | None = None
    placement: PlacementCheck | None = None
    #: For a run with `stop_at` and a manager.
    job: Job | None = None
    #: False if it is at-least-once, and cannot reach the positions that its earlier transactions stored.
    has_transactions: bool = True
    #: In a transient run, or after a reset, where each partition starts.
    starts: dict[TopicPartition, int] = field(default_factory=dict)
    #: In a transient run with `stop_at`, where each ends.
    stops: dict[TopicPartition, int] | None = None
    thread: WorkThread = field(default_factory=WorkThread)
    global_stores: dict[StoreSpec, Store] = field(default_factory=dict)
    globals_ready: asyncio.Event = field(default_factory=asyncio.Event)
    skipped: Counter[tuple[str, str]] = field(default_factory=Counter)
    #: By input topic, while metrics are on: the time from each record's timestamp until it was processed.
    delays: defaultdict[str, Histogram] = field(
        default_factory=lambda: defaultdict(lambda: Histogram(DELAYS))
    )
    counted: Counter[str] = field(default_factory=Counter)
    _partitioners: dict[str, Partitioner] = field(default_factory=dict, init=False)

    @property
    def inputs(self) -> list[str]:
        return [topic for stage in self.plan.stages for topic in stage.inputs]

    @cached_property
    def watermarks(self) -> Watermarks:
        """Use it only once the topics are prepared."""
        return Watermarks(self.log, self.topics.ordering, self.plan.application_id)

    @cached_property
    def table_heads(self) -> dict[Source, HeadReader]:
        """Use it only once the topics are prepared. A transient run's one task reads every partition."""
        tables = {} if self.plan.transient else self.topics.ordering.loaded_tables
        return {source: HeadReader(self.log, source, inputs) for source, inputs in tables.items()}

    def place(self, topic: str, events: list[EventData], task: int) -> dict[int, list[EventData]]:
        """Group a task's output to a topic by partition."""
        if topic not in self._partitioners:
            placed = self.placement.writers() if self.placement else {}
            choice = placed.get(topic, self.settings.connection.partitioner)
            if topic in self.settings.on_failure.dead_letter_topics and topic not in self.plan.sinks:
                choice = "murmur2"  # the user's function may fail on the key of a bad record
            # State and tables need every key, even an empty one, to stay in one partition.
            self._partitioners[topic] = Partitioner(choice, pin_empty_key=True)
        return self._partitioners[topic].place(events, self.topics.counts[topic], task)

    def input_partitions(self, task: int) -> list[TopicPartition]:
        counts = self.topics.counts
        if self.plan.transient:
            return [(topic, number) for topic in self.inputs for number in range(counts[topic])]
        return [(topic, task) for topic in self.inputs if task < counts[topic]]

    def report(
        self,
        claim: Claim,
        error: Exception,
        what: str,
        topic: str | None = None,
        event: EventData | None = None,
    ) -> None:
        context = self.partition_context(claim.task, claim.epoch, topic)
        self.reporter.report(error, failed_at(context, event.offset, event) if event else context, what)
