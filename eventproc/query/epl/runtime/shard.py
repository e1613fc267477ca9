"""The second step: runs one shard's machine on its events in time order, and keeps its journal."""

import itertools
import time
from collections.abc import Callable, Iterable
from functools import partial

from msgspec.structs import astuple

from eventproc.query.common.budget import bytes_of
from eventproc.query.common.errors import QueryLimitError
from eventproc.query.epl.machine.machine import Machine
from eventproc.query.epl.runtime import version_1
from eventproc.query.epl.runtime.batches import Batch, Batch1, Event
from eventproc.query.epl.runtime.deployment import DELAYED, Deployment
from eventproc.query.epl.runtime.journal import Journal
from eventproc.query.epl.runtime.shard_clock import Bounds, ShardClock
from eventproc.query.epl.runtime.timing import starts_by_itself
from eventproc.query.epl.runtime.waiting import WaitingEvents
from eventproc.streams.engine.step import Step
from eventproc.streams.planning.graph import StoreSpec
from eventproc.streams.records import END, NEVER, Forward

#: A snapshot starts with this.
_VERSION = 2
#: The kinds of journal entry: a batch that arrived, and how far the machine ran in one tick.
_BATCH, _PROGRESS = 2, 3
#: A tick ends after this many seconds or output rows, so that other tasks and commits are not starved.
_MAX_SECONDS, _MAX_ROWS = 0.05, 10_000
#: Or once its rows have this many bytes: they may all share one kept value, which is copied to write each.
_MAX_BYTES = 16 << 20
_CHECK_EVERY = 256
#: How many events may wait for a quiet partition: in all shards, and at least in each.
_MAX_WAITING, _MIN_SHARE = 400_000, 10_000


class Shard:
    """The machine runs in ticks, so that a failure is retried, and is never blamed on an input record."""

    def __init__(
        self,
        deployment: Deployment,
        spec: StoreSpec,
        shards: Callable[[], int],
        max_bytes: Callable[[], int],
        step: Step,
        forward: Forward,
    ) -> None:
        self._max_bytes = max_bytes
        self._deployment, self._context, self._forward = deployment, step.context, forward
        self._count_shards, self._by_view = shards, bool(deployment.timing.view_times)
        self._counters = deployment.counters(step)
        self._journal = Journal(step.store(spec))
        self._waiting = WaitingEvents(self._journal)
        self._version_1 = version_1.Version1(deployment.timing, step.store(spec), step.context)
        self._clock = ShardClock(deployment.timing, step.context.now_ms())
        self._new_machine = partial(
            Machine, deployment.plan, self._counters, deployment.max_state, keys=step.context.keys
        )
        self._machine = self._new_machine()
        self._begun = self._finished = False
        #: The highest view time that has run.
        self._view_time = NEVER
        self._self_starting = step.context.partition == 0 and starts_by_itself(deployment.plan)
        self._key = str(step.context.partition)
        self._input, self._output = step.stream_time(None), step.output_time
        self._output.pending = self._pending
        self._restore()
        step.ticks.append(self._tick)

    def __call__(self, _: int, batch: Batch | Batch1, __: int) -> None:
        for each in self._version_1.converted(batch):
            self._add(each)
        self._clock.note_batch(self._context.now_ms())
        self._context.behind = True

    def _add(self, batch: Batch) -> None:
        self._waiting.add(self._journal.add((_BATCH, *astuple(batch))), batch, self._context.horizon)

    def _restore(self) -> None:
        state, entries = self._journal.restore(self._machine.context.memory.collect_garbage)
        first = list(itertools.islice(entries, 1))
        is_former = state[0] != _VERSION if state else any(entry[0] in version_1.KINDS for _, entry in first)
        entries = itertools.chain(first, entries)
        if state and state[-1]:
            self._machine.load(state[-1])
            self._begun = True
        if is_former:
            queues = state[0] if state else []
            for batch in self._version_1.replay(self._journal, queues, entries, self._replay):
                self._add(batch)
            self._snapshot()
        else:
            if state:
                self._waiting.load(state[1])
                self._view_time = state[2]
            for number, (kind, *entry) in entries:
                if kind == _BATCH:
                    self._waiting.add(number, Batch(*entry), self._context.horizon)
                else:
                    self._replay(self._waiting.take(END, entry[0]), entry[1])
        self._counters.skipped.clear()  # all of this was counted the first time
        self._context.counted.pop(DELAYED, None)

    def _replay(self, events: Iterable[Event], until: int) -> None:
        self._run(events, None)
        self._advance_timers(until)
        self._journal.count_replay_cost(0)
        self._machine.output.clear()

    def _snapshot(self) -> None:
        machine = self._machine.dump() if self._begun else None
        state = [_VERSION, self._waiting.dump(), self._view_time, machine]
        self._journal.snapshot(state, self._waiting.numbers())

    def _tick(self, now: int, _: int) -> float:
        try:
            return self._work(now)
        except QueryLimitError as error:
            # The error is kept while the task restores a new shard, so it must not keep this one's state.
            self._machine = self._new_machine()
            raise error.with_traceback(None) from None

    def _work(self, now: int) -> float:
        context, waiting, bounds = self._context, self._waiting, self._bounds(now)
        before, until = waiting.count, bounds.timers
        self._machine.context.memory.limit = self._max_bytes()  # not before, so that any stored state opens
        more = self._run(self._due_events(bounds), time.monotonic() + _MAX_SECONDS)
        context.behind |= more
        context.busy |= more
        if more or (until < END and (self._by_view or (waiting.count and not self._begun))):
            until = NEVER
        if self._advance_timers(until) or waiting.count < before:
            self._journal.add((_PROGRESS, before - waiting.count, until))
            self._journal.count_replay_cost(0)
        self._emit(until)
        if self._journal.snapshot_due:
            self._snapshot()
        unstarted = self._self_starting and not (self._begun or self._by_view or waiting.count)
        due = self._clock.next_due(waiting.first, NEVER + 1 if unstarted else self._machine.context.next_due)
        context.awaits_idle |= due <= now
        return due

    def _bounds(self, now: int) -> Bounds:
        counts = self._context.partition_counts()
        partitions = sum(counts[topic] for topic in set(self._deployment.topics.values()))
        former = self._version_1.slowest(partitions)
        slowest = max(self._input.advance(), former)
        self._clock.note_times(now, max(self._input.order, former), self._waiting.latest)
        return self._clock.bounds(slowest, self._context.complete_until, alone=partitions == 1)

    def _due_events(self, bounds: Bounds) -> Iterable[Event]:
        waiting = self._waiting
        yield from waiting.take(bounds.events, waiting.count)
        # So that a backlog does not pile up here. The engine has merged the batches up to the order time.
        if (excess := waiting.count - max(_MIN_SHARE, _MAX_WAITING // self._count_shards())) > 0:
            yield from waiting.take(self._clock.order - self._deployment.timing.grace, excess)

    def _run(self, events: Iterable[Event], deadline: float | None) -> bool:
        """Feed the events to the machine. Return whether it stopped early, which it may with a deadline."""
        machine, context = self._machine, self._machine.context
        context.memory.collect_garbage()
        output, rows, size = machine.output, 0, 0
        for count, event in enumerate(events, 1):
            if len(event) == 3:
                at = event[0]
                delayed = at < context.now
            elif self._by_view:
                at, delayed = event[3], event[0] < self._view_time
                self._view_time = max(self._view_time, event[0])
            else:  # it was later than the grace
                at, delayed = event[0], True
            if not self._begun:
                self._begin(at)
            if at > context.now:
                machine.advance(at)
            if delayed:
                self._context.counted[DELAYED] += 1
            machine.feed(event[1], tuple(event[2]))
            if not count % _CHECK_EVERY:
                context.check_state()
            if deadline:
                if new := len(output) - rows:
                    rows += new
                    for _, row in itertools.islice(reversed(output), new):
                        size += bytes_of(row.values())
                if rows > _MAX_ROWS or size > _MAX_BYTES or time.monotonic() > deadline:
                    return True
        context.check_state()
        return False

    def _advance_timers(self, until: int) -> bool:
        """Return whether any timer was due."""
        if until == END:
            if due := self._begun and not self._finished:
                if not self._by_view:
                    self._machine.advance(self._clock.order)
                self._machine.finish()
            self._finished = True
            return due
        if not self._begun and self._self_starting and until > NEVER:
            self._begin(until)
            return True
        if due := self._machine.context.next_due <= until:
            self._machine.fire_until(until)
        return due

    def _begin(self, at: int) -> None:
        # Batches count from the epoch, so that they are the same wherever a run starts.
        self._machine.begin(at, origin=0)
        self._begun = True

    def _emit(self, until: int) -> None:
        rows, output = self._machine.output, self._output
        self._counters.rows_out += len(rows)
        while rows:
            at, row = rows.popleft()
            if at > output.order:
                output.advance(at, at)
            self._forward(self._key, row, max(at, 0))
        # The wall clock alone must not move it, or a quiet query would keep publishing watermarks.
        reached = max(self._machine.context.now if self._begun else NEVER, min(until, self._clock.order))
        output.advance(reached, reached)

    def _pending(self) -> int:
        """The earliest time of a row that may come without new input."""
        context = self._machine.context
        if self._by_view:
            return max(context.now, self._waiting.earliest_arrival(self._context.horizon))
        return int(max(context.now, min(self._waiting.first, context.next_due)))
