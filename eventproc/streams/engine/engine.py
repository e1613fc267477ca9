"""One task's running instance of a topology. It does no I/O: events go in, and commits come out."""

import math
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from eventproc.model.events import EventData
from eventproc.model.keys import CANONICAL, KeyFormat
from eventproc.streams.engine.inputs import Deadline, Failure
from eventproc.streams.engine.stamps import sender_number
from eventproc.streams.engine.step import StepContext
from eventproc.streams.engine.watermarks import Times
from eventproc.streams.engine.wiring import Wiring
from eventproc.streams.planning.graph import StoreSpec
from eventproc.streams.planning.ordering import Ordering
from eventproc.streams.planning.plan import Plan
from eventproc.streams.records import MAX_AHEAD_MS
from eventproc.streams.state.file import Changes
from eventproc.streams.state.store import Store

#: Once the output has this many bytes, it is committed before more is made. Each event adds an overhead.
_MAX_OUTPUT, _EVENT_OVERHEAD = 4 << 20, 150


@dataclass(frozen=True)
class Commit:
    """Everything that the steps have done since the last commit."""

    output: dict[str, list[EventData]]
    #: Downstream stores first. If a write stops halfway, no step remembers a record that a later step lost.
    changes: dict[StoreSpec, Changes]
    skipped: Counter[tuple[str, str]]
    counted: Counter[str]
    schedules: dict[object, int]
    times: Times


class Engine:
    def __init__(
        self,
        plan: Plan,
        partition: int,
        partitions: Mapping[str, Iterable[int]],
        stores: Mapping[StoreSpec, Store],
        now_ms: Callable[[], int],
        schedules: dict[object, int],
        ordering: Ordering | None = None,
        times: Times | None = None,
        present_ms: Callable[[], int] | None = None,
        *,
        keys: KeyFormat = CANONICAL,
    ) -> None:
        """`partitions` has the partitions to read of each topic. Steps with no input are not created.

        `times` are those of the last commit. Timestamps are dated ahead against `present_ms`, or `now_ms`.
        """
        self.context = StepContext(partition, stores, now_ms, keys, schedules=ChainMap({}, schedules))
        #: The last event that `run` has given to the steps.
        self.last_event: EventData | None = None
        self._present_ms = present_ms or now_ms
        self.context.horizon = self._present_ms() + MAX_AHEAD_MS
        self.stores = {spec: stores[spec] for spec in reversed(plan.local_stores) if spec in stores}
        self._sender = sender_number(plan.application_id, partition)
        self._wiring = Wiring(plan, ordering or Ordering(plan), self.context, partitions, times or Times())
        self.stages = list(self._wiring.stages)
        self.inputs = self.context.inputs = [each for stage in self.stages for each in stage.inputs]
        self.has_ticks = any(stage.ticks for stage in self.stages)
        self._queues = [queue for stage in self.stages for queue in stage.queues]
        self.async_steps = [step for queue in self._queues for step in queue.steps]
        #: No step needs a tick before this wall-clock time.
        self.quiet_until = -math.inf

    def run(self, deadline: Deadline) -> Failure | None:
        """Process events from the inputs until they run out, the deadline passes, or one fails.

        After a failure that is not `undecodable`, discard the engine and roll its stores back.
        """
        context = self.context
        context.horizon = self._present_ms() + MAX_AHEAD_MS
        self.stages.append(self.stages.pop(0))  # rotate, so that a slow stage cannot starve the others
        for stage in self.stages:
            if stage.ready:
                size = self._output_size()
                failure = stage.run(deadline)
                self.last_event, self.quiet_until = context.event, -math.inf
                context.event, stage.idle_since = None, context.now_ms()
                if not failure or failure.undecodable:
                    failure = stage.flush() or failure
                stage.note_output(self._output_size() - size)
                stage.note_complete(stage.idle_since)
                if failure:
                    blameless = failure.blameless or (self.firing and not failure.undecodable)
                    return failure._replace(blameless=blameless)
        return None

    def tick(self, deadline: Deadline) -> Failure | None:
        """Tell the steps the time, so that they fire due timers and close due windows."""
        context = self.context
        now, context.behind, context.awaits_idle = context.now_ms(), False, False
        context.horizon = self._present_ms() + MAX_AHEAD_MS
        self.quiet_until, quiet_until = -math.inf, math.inf
        for stage in self.stages:
            if not stage.ticks:
                continue
            if any(each.has_work or each.expects_more for each in stage.inputs):
                stage.idle_since = now
            confirmed = min([now, *(each.idle_until for each in stage.inputs)])
            idle_ms, size = int(max(0, confirmed - stage.idle_since)), self._output_size()
            context.limit = max(each.time.time if each.time else each.order for each in stage.inputs)
            context.complete_until, context.busy = stage.note_complete(now), False
            for tick in stage.ticks:
                if deadline.now() >= deadline.until:
                    context.behind = True
                    return None
                try:
                    quiet_until = min(quiet_until, tick(now, idle_ms) or now)
                except Exception as error:
                    return Failure(error, blameless=True)
            stage.busy = context.busy
            stage.note_output(self._output_size() - size)
        self.quiet_until = quiet_until
        return None

    def release(self, deadline: Deadline) -> Failure | None:
        """Pass on the results of the `async_steps`' finished calls. A failure is as one of `run`."""
        context = self.context
        context.horizon = self._present_ms() + MAX_AHEAD_MS
        for stage in self.stages:
            if stage.can_release:
                size = self._output_size()
                failure = stage.release(deadline)
                self.last_event, self.quiet_until, context.event = context.event, -math.inf, None
                stage.note_output(self._output_size() - size)
                if failure:
                    return failure
        return None

    def times(self) -> Times:
        return self._wiring.times()

    def limit_lead(self, reached: Callable[[str], tuple[int, int]], budget: int) -> list[str]:
        """Pause just the stages that have sent over `budget` bytes past the slowest task, and name them.

        `reached` returns the order time and sender up to which all tasks have run the stage of a given name.
        """
        for stage in self.stages:
            if stage.name:
                order, sender = reached(stage.name)
                stage.limit_lead(order if self._sender <= sender else order - 1, budget)
        return [stage.name for stage in self.stages if stage.name and stage.paused]

    def send(self, topic: str, event: EventData) -> None:
        """Add an event to the next commit's output."""
        self.context.outbox.setdefault(topic, []).append(event)

    @property
    def ready(self) -> bool:
        """Whether `run` has anything to do."""
        return any(stage.ready for stage in self.stages)

    @property
    def in_flight(self) -> bool:
        """Whether records wait for calls. They have left the inputs, so nothing may be committed."""
        return any(queue.entries for queue in self._queues)

    @property
    def can_release(self) -> bool:
        return self.in_flight and any(stage.can_release for stage in self.stages)

    @property
    def crowded(self) -> bool:
        """Whether so many records wait for calls that no timer should add to them."""
        return any(queue.full for queue in self._queues)

    @property
    def waiting(self) -> int:
        """How many events its inputs have."""
        return sum(len(each.events) for each in self.inputs)

    @property
    def firing(self) -> bool:
        """Whether a timer or a closing window is at work, and not the current event."""
        return self.context.firing or any(store.firing for store in self.stores.values())

    @property
    def paused(self) -> bool:
        return any(stage.paused for stage in self.stages)

    @property
    def dirty(self) -> bool:
        return any(self.context.outbox.values()) or any(store.dirty for store in self.stores.values())

    @property
    def full(self) -> bool:
        """Whether the uncommitted output or state is so large that the caller has to commit."""
        return self._output_size() > _MAX_OUTPUT or any(store.full for store in self.stores.values())

    def seal(self) -> Commit:
        """Begin a commit. Call `committed` on each store that has changes before the next `seal`."""
        assert not self.in_flight
        context = self.context
        for save in context.before_commit:
            save()
        output = {topic: events.copy() for topic, events in context.outbox.items() if events}
        for events in context.outbox.values():
            events.clear()  # in place, as the sinks hold them
        skipped, context.skipped, context.outbox_bytes = context.skipped, Counter(), 0
        counted, context.counted = context.counted, Counter()
        changes = {spec: store.seal() for spec, store in self.stores.items() if store.dirty}
        return Commit(output, changes, skipped, counted, dict(context.schedules.maps[0]), self.times())

    def _output_size(self) -> int:
        return self.context.outbox_bytes + _EVENT_OVERHEAD * sum(map(len, self.context.outbox.values()))
