"""What the partitions of a processor's run share."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field, replace
from typing import Any, Self

from eventproc.coordination.claim import Claim
from eventproc.core.processor.pacing import FirstCalls, LoopPacer
from eventproc.core.processor.position_store import PositionStore
from eventproc.core.processor.rate_limit import RateLimiter
from eventproc.core.processor.retry_names import RetryTopic
from eventproc.core.processor.settings import ProcessorSettings
from eventproc.core.processor.timings import Timings
from eventproc.core.worker.log_positions import OwnershipCheck
from eventproc.core.worker.partition_context import PartitionContext
from eventproc.core.worker.producer import Producer
from eventproc.core.worker.run import RunContext
from eventproc.model.events import EventData
from eventproc.model.timing import wall_ms


@dataclass
class PartitionCounters:
    """One partition's totals in this run, over all its claims."""

    claims: int = 0
    handled: int = 0
    failures: int = 0
    dead_lettered: int = 0
    skipped: int = 0
    deferred: int = 0
    #: The highest offset among those.
    last_deferred: int = -1
    handler_seconds: float = 0.0
    #: Since the last estimate: the CPU time of the calls that were timed and succeeded, how much longer they
    #: held the event loop, and how many events they handled.
    cpu_seconds: float = 0.0
    blocked_seconds: float = 0.0
    timed: int = 0
    #: At the last estimate: `handled`, and the CPU time of an event.
    _counted: int = 0
    _each: float = 0.0
    #: For how long the handler has computed or blocked the loop, and the second part alone.
    work_seconds: float = 0.0
    work_blocked: float = 0.0

    def estimate_work(self, slowdown: float) -> None:
        """Update the last two. The loop's waits for a CPU are left out, as they depend on the machine."""
        if self.timed:
            self._each = self.cpu_seconds / self.timed
        untimed = self.handled - self._counted - self.timed  # such as fast calls under key_concurrency
        blocked = max(0.0, self.blocked_seconds - self.cpu_seconds * (slowdown - 1))
        self.work_seconds += self.cpu_seconds + self._each * untimed + blocked
        self.work_blocked += blocked
        self.cpu_seconds, self.blocked_seconds, self.timed, self._counted = 0.0, 0.0, 0, self.handled


@dataclass
class ProcessorRunContext(RunContext):
    settings: ProcessorSettings
    #: Whether there is a partition manager.
    durable: bool
    #: It adds no trace headers, since it gets the sends after their handlers have returned.
    producer: Producer
    still_owned: OwnershipCheck
    #: Starts a task that the run waits for, and whose failure ends the run.
    spawn: Callable[[Coroutine[None, None, None]], asyncio.Task[None]]
    #: Under `exactly_once`, the least time from the start of one commit to that of the next.
    commit_interval: float = 0.1
    counters: defaultdict[int, PartitionCounters] = field(
        default_factory=lambda: defaultdict(PartitionCounters)
    )
    timings: Timings = field(default_factory=Timings)
    first_calls: FirstCalls = field(default_factory=FirstCalls)
    #: A harness has none, so that the order of its calls does not depend on the CPU.
    loop_pacer: LoopPacer | None = None
    #: Makes a claim's store for `checkpoint_in`, if the partition manager is in a database.
    position_store: Callable[[Claim], PositionStore] | None = None
    #: Set when the stop's deadline has come, so that the next cancellation is final.
    deadline_passed: asyncio.Event = field(default_factory=asyncio.Event)
    #: Made here if `rate_limit` is set, and shared by the copies for each topic.
    rate_limiter: RateLimiter | None = None
    #: Every retry topic that the run has served, by name.
    retry_topics: dict[str, RetryTopic] = field(default_factory=dict)
    #: The wall clock.
    now_ms: Callable[[], int] = wall_ms

    def __post_init__(self) -> None:
        if self.settings.rate_limit and not self.rate_limiter:
            self.rate_limiter = RateLimiter(self.settings.rate_limit, self.runtime.now)

    @property
    def retry(self) -> RetryTopic | None:
        """Set if this is the context of a retry topic."""
        return self.retry_topics.get(self.settings.connection.topic)

    def partition_context(
        self, task: int, epoch: int, topic: str | None = None, marks: object = None
    ) -> PartitionContext:
        context = super().partition_context(task, epoch, topic, marks)
        if retry := self.retry_topics.get(context.topic):
            return replace(context, topic=retry.source, partition_id=retry.partition_id(task), _retries=True)
        return context

    def for_topic(self, topic: str) -> Self:
        """What a task gets. It has settings, logs and counters as if the run read only this topic."""
        settings = replace(self.settings, connection=replace(self.settings.connection, topic=topic))
        if topic in self.retry_topics:  # nothing that waits there may be passed over
            losses = "deleted", "truncated", "recreated"
            resume: dict[str, Any] = {it: "earliest" for it in losses if getattr(settings, it) == "latest"}
            settings = replace(settings, **resume)
        counters = defaultdict[int, PartitionCounters](PartitionCounters)
        return replace(
            self,
            settings=settings,
            logger=self.logger.bind(topic=topic),
            counters=counters,
            timings=Timings(),
        )

    def traced(self, events: list[EventData]) -> list[EventData]:
        """With tracing on, copy the events with the headers of the current trace."""
        if not self.settings.tracing:
            return events
        from eventproc.core.worker.trace_headers import with_current_trace  # which needs an extra

        return with_current_trace(events)
