"""Runs one stage of a task: takes its inputs' records in time order, and passes them to its steps."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from heapq import heappop, heappush, heappushpop

from eventproc.model.events import EventData
from eventproc.model.serde_forms import fast_path
from eventproc.streams.engine.call_queue import CallQueue, WhileRoom
from eventproc.streams.engine.dated_ahead import DATED_AHEAD
from eventproc.streams.engine.inputs import Deadline, Decoded, Failure, SourceStep, StageInput
from eventproc.streams.engine.step import StepContext, Tick
from eventproc.streams.engine.stream_time import StreamTime
from eventproc.streams.records import LOG_TIME, MAX_AHEAD_MS, MAX_TIMESTAMP, NEVER, as_timestamp

#: After this many input records, the order time of a step that got none of them catches up.
_CATCH_UP_EVERY = 10_000
#: Unfinished work stops once the output has this many bytes, and looks at the time after this many parts.
_MAX_OUTPUT, _PARTS_AT_ONCE = 4 << 20, 100


@dataclass(eq=False)
class RunningStage:
    context: StepContext
    idle_since: int
    inputs: list[StageInput] = field(default_factory=list)
    ticks: list[Tick] = field(default_factory=list)
    flushes: list[Callable[[], None]] = field(default_factory=list)
    #: See `Step.unfinished`. While there is any, `held` is the input whose first event it belongs to.
    unfinished: list[Iterator[None]] = field(default_factory=list)
    resumes: bool = False
    held: StageInput | None = None
    #: Where records wait for the calls of `map_values_async`, upstream first.
    queues: list[CallQueue] = field(default_factory=list)
    #: Whether its last tick left so much to do that it takes no records.
    busy: bool = False
    #: The views of time of its steps.
    times: list[StreamTime] = field(default_factory=list)
    #: If it writes an ordered topic, its name in watermarks.
    name: str | None = None
    #: Whether it is so far ahead of the same stage in another task that it has to wait.
    paused: bool = False
    #: The order time and output size of each run that some other task has not reached.
    _ahead: deque[tuple[int, int]] = field(default_factory=deque)
    #: The ordered input for which the last run had to stop, and its bound at the time.
    _blocked_by: tuple[StageInput, int] | None = None
    _processed: int = 0

    @property
    def order(self) -> int:
        return max((each.order - each.lead for each in self.inputs if not each.feedback), default=NEVER)

    @property
    def ready(self) -> bool:
        """Whether it has work, and none of its inputs is still waiting for records."""
        if self.busy or self.crowded:
            return False
        active = self._active()
        if self.held:
            return self.held.feedback or not self.paused
        if any(each.feedback and each.has_work for each in active):
            return True
        if self._blocked_by:
            source, bound = self._blocked_by
            if source.expects_more and source.bound == bound and not source.has_work:
                return False
        return any(each.has_work for each in active) and not any(map(_lacks_records, active))

    @property
    def crowded(self) -> bool:
        return any(queue.full for queue in self.queues)

    @property
    def can_release(self) -> bool:
        # The last queue with entries always has room behind it, so they cannot all wait for each other.
        return any(
            queue.has_result and not any(later.full for later in self.queues[number:])
            for number, queue in enumerate(self.queues, 1)
        )

    def release(self, deadline: Deadline) -> Failure | None:
        """Pass the results of finished calls on, in order."""
        for number, queue in enumerate(self.queues, 1):
            if failure := queue.release(WhileRoom(deadline, self.queues[number:])):
                return failure
        self._catch_up()
        return None

    def note_output(self, size: int) -> None:
        if self.name and size:
            self._ahead.append((self.order, size))

    def resume_lead(self, former: Iterable[tuple[int, int]]) -> deque[tuple[int, int]]:
        """Take over what is left of the lead before a rollback. Return the lead, which it keeps current."""
        self._ahead = deque(run for run in former if run[0] <= self.order)
        return self._ahead

    def limit_lead(self, reached: int, budget: int) -> None:
        """Pause while more than `budget` bytes of output are past the order time that all have `reached`."""
        while self._ahead and self._ahead[0][0] <= reached:
            self._ahead.popleft()
        self.paused = sum(size for _, size in self._ahead) > budget

    def run(self, deadline: Deadline) -> Failure | None:
        """Process what can be, and leave the rest in the inputs. An event that fails stays there too."""
        inputs, waiting = self._active(), sum(len(each.events) for each in self.inputs)
        self._blocked_by = None
        if self.queues:
            deadline = WhileRoom(deadline, self.queues)
        if self.held and ((failure := self._resume(self.held, deadline)) or self.held):
            return failure
        first = self.inputs[0]
        is_single = len(self.inputs) == len(first.sources) == 1 and not self.resumes
        if is_single and (first.sources[0].follows or not first.time):
            failure = _run_single(first, self.context, deadline)
        else:
            done = dict.fromkeys(inputs, 0)
            try:
                failure = self._run_merged([each for each in inputs if each.feedback], done, deadline)
                others = [each for each in inputs if not each.feedback]
                if not (failure or self.held or any(map(_lacks_records, others))):
                    failure = self._run_merged(others, done, deadline)
            finally:
                for each, count in done.items():
                    del each.events[:count]
        self._processed += waiting - sum(len(each.events) for each in self.inputs)
        if not failure:
            self._catch_up()
        return failure

    def flush(self) -> Failure | None:
        try:
            for flush in self.flushes:
                flush()
        except Exception as error:
            return Failure(error, blameless=True)
        return None

    def note_complete(self, now: int) -> float:
        """Return the wall-clock time up to which it has processed all its input."""
        for each in self.inputs:
            each.note_complete(now)
        return min(each.complete_until for each in self.inputs)

    def _catch_up(self) -> None:
        if self._processed >= _CATCH_UP_EVERY and not any(queue.entries for queue in self.queues):
            self._processed = 0
            for time in self.times:
                time.catch_up()

    def _active(self) -> list[StageInput]:
        return [each for each in self.inputs if not (each.awaits_table if each.feedback else self.paused)]

    def _resume(self, source: StageInput, deadline: Deadline) -> Failure | None:
        self.context.event, self.context.limit = source.events[0], source.stream_time
        try:
            if self._finish(deadline):
                self.held = None
                del source.events[0]
        except Exception as error:
            return Failure(error, source, source.events[0])
        return None

    def _finish(self, deadline: Deadline) -> bool:
        """Do some of the unfinished work, and return whether that was all."""
        work, parts = self.unfinished, 0
        while work:
            place, parts = len(work) - 1, parts + 1
            if next(work[place], True):
                del work[place]
            is_late = not parts % _PARTS_AT_ONCE and deadline.now() >= deadline.until
            if is_late or self.context.outbox_bytes > _MAX_OUTPUT:
                break
        return not work

    def _run_merged(
        self, inputs: list[StageInput], done: dict[StageInput, int], deadline: Deadline
    ) -> Failure | None:
        """The loop for several inputs. It takes the earliest event next, and on a tie a table's event.

        An ordered input with no events left takes part with its bound, as if that were an event.
        """
        context, now, heap = self.context, deadline.now, list[tuple[int, bool, int]]()
        unplaced = [number for number, each in enumerate(inputs) if each.events or each.time]
        while now() < deadline.until:
            if unplaced:
                source = inputs[number := unplaced.pop()]
                time = source.bound
                if (at := done[source]) < len(source.events):
                    try:
                        time = _decode_head(source, source.events[at], context)
                    except Exception as error:
                        return Failure(error, source, source.events[at], undecodable=True)
                if unplaced:
                    heappush(heap, (time - source.lead, not source.is_table, number))
                    continue
                number = heappushpop(heap, (time - source.lead, not source.is_table, number))[2]
            elif heap:
                number = heappop(heap)[2]
            else:
                break
            source = inputs[number]
            if (at := done[source]) == len(source.events):
                source.reach_bound()
                if source.expects_more and not source.feedback:
                    self._blocked_by = source, source.bound
                    break
                continue
            context.event = event = source.events[at]
            records, source.head = source.head, ()
            if source.time:
                source.advance(source.orders[event.offset])
            try:
                for step, key, value, timestamp, stream_time in records:
                    step.stream_time = stream_time
                    context.limit = source.time.time if source.time and step.follows else stream_time
                    step.forward(key, value, timestamp)
                if self.unfinished and not self._finish(deadline):
                    self.held = source
                    break
            except Exception as error:
                return Failure(error, source, event)
            done[source] = at = at + 1
            if at < len(source.events) or source.time:
                unplaced.append(number)
            elif source.expects_more:
                break
        return None


def _lacks_records(source: StageInput) -> bool:
    """Whether it is a plain input with records still to fetch, which may be earlier than any others."""
    return source.expects_more and not source.events and not source.time


def _run_single(source: StageInput, context: StepContext, deadline: Deadline) -> Failure | None:
    """The loop for the usual case of one input with one source, inlined for speed."""
    step, ordered, orders, hold = source.sources[0], source.time, source.orders, source.hold
    keys, values, timestamp_of, forward = step.key_serde, step.value_serde, step.timestamp_of, step.forward
    _, read_key, key_fallback, _, raw_keys = fast_path(keys)
    _, read_value, value_fallback, _, raw_values = fast_path(values)
    now, horizon, stream_time = deadline.now, context.horizon, step.stream_time
    context.limit = ordered.time if ordered else stream_time
    events, event = source.events, None
    try:
        for event in events:
            if now() >= deadline.until:
                return None
            key, value = event.key, event.body
            try:
                try:
                    if key is not None and not raw_keys:
                        key = read_key(key)
                except key_fallback:
                    key = keys.deserialize(event.key or b"")
                try:
                    if value is not None and not raw_values:
                        value = read_value(value)
                except value_fallback:
                    value = values.deserialize(event.body or b"")
                if timestamp_of is None:
                    timestamp = event.timestamp
                elif type(found := timestamp_of(key, value)) is int and 0 <= found <= MAX_TIMESTAMP:
                    timestamp = found
                else:
                    timestamp = event.timestamp if found is LOG_TIME else as_timestamp(found)
            except Exception as error:
                return Failure(error, source, event, undecodable=True)
            if timestamp < 0:
                timestamp = _missing_timestamp(context.limit, context)
            elif ordered is None and timestamp > stream_time:
                if timestamp <= horizon and timestamp <= event.timestamp + MAX_AHEAD_MS:
                    context.limit = stream_time = timestamp
                else:
                    context.limit = stream_time = _doubted(step, stream_time, timestamp, event, context)
            if ordered is not None and (order := orders[event.offset]) > ordered.order:
                ordered.order = order
                if (time := order if order < hold else hold) > ordered.time:
                    context.limit = ordered.time = time
            context.event = event
            try:
                forward(key, value, timestamp)
            except Exception as error:
                return Failure(error, source, event)
        event = None
    finally:
        step.stream_time = stream_time
        del events[: len(events) if event is None else events.index(event)]  # all before the one in hand
    if ordered:
        source.reach_bound()
    return None


def _doubted(step: SourceStep, time: int, timestamp: int, event: EventData, context: StepContext) -> int:
    """Return the stream time after a record that may be dated ahead."""
    if timestamp > (latest := context.latest_plausible(event)):
        context.counted[DATED_AHEAD] += 1
    return step.ahead.advance(time, timestamp, latest)


def _missing_timestamp(stream_time: int, context: StepContext) -> int:
    return stream_time if stream_time >= 0 else context.now_ms()


def _decode_head(source: StageInput, event: EventData, context: StepContext) -> int:
    """Decode the input's next event, unless an earlier run has. Return the time by which it is merged."""
    if not (head := source.head):
        for step in source.sources:
            head += (_decoded(step, source, event, context),)
        source.head = head
    _, _, _, timestamp, stream_time = head[0]
    # A record that is dated ahead takes its partition's stream time, so that it holds up no others.
    time = timestamp if timestamp < stream_time else stream_time
    if source.time is None:
        return time
    order = source.orders[event.offset]
    # A result that was held back can be dated after its order time, and needs the table as it was then.
    return time if source.waits_by_timestamp and time > order else order


def _decoded(step: SourceStep, source: StageInput, event: EventData, context: StepContext) -> Decoded:
    key = event.key if step.has_raw_keys or event.key is None else step.key_serde.deserialize(event.key)
    body, stream_time = event.body, step.stream_time
    try:
        value = None if body is None else step.fast_values.read(body)
    except step.fast_values.fallback_errors:
        value = step.value_serde.deserialize(body or b"")
    if step.timestamp_of is None:
        timestamp = event.timestamp
    elif type(found := step.timestamp_of(key, value)) is int and 0 <= found <= MAX_TIMESTAMP:
        timestamp = found
    else:
        timestamp = event.timestamp if found is LOG_TIME else as_timestamp(found)
    if timestamp < 0:
        timestamp = _missing_timestamp(max(stream_time, source.order), context)
    elif timestamp > stream_time:
        if source.time and not step.follows and context.has_log_time and source.orders[event.offset] >= 0:
            # Here the log's timestamp is the sender's event time, which may be dated ahead as well.
            latest = min(context.latest_plausible(event), source.orders[event.offset] + MAX_AHEAD_MS)
            stream_time = step.ahead.advance(stream_time, timestamp, latest)
        elif timestamp <= context.horizon and timestamp <= event.timestamp + MAX_AHEAD_MS:
            stream_time = timestamp
        else:
            stream_time = _doubted(step, stream_time, timestamp, event, context)
    return step, key, value, timestamp, stream_time
