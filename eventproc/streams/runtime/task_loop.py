"""The processing loop of one task. It runs from the last commit until the task stops or rolls back.

The event loop fills the inputs, and the work thread processes them in time slices. One commit at a time is
written while later slices run. Only a finished write moves the positions, and the state on disk.
"""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from eventproc.core.worker.failure_policy import MAX_PAUSE, RetryState, caused_by, includes
from eventproc.core.worker.lease_guard import Gate, HaltedError, LeaseGuard
from eventproc.logs.writer import TopicPartition
from eventproc.model.errors import SchemaPendingError
from eventproc.model.events import EventData
from eventproc.model.timing import wall_ms
from eventproc.streams.engine.engine import Commit, Engine
from eventproc.streams.engine.inputs import Failure, StageInput
from eventproc.streams.engine.trace import Trace
from eventproc.streams.errors import LocalStateError
from eventproc.streams.runtime.async_calls import AsyncCalls
from eventproc.streams.runtime.committer import Committer, HandledAhead
from eventproc.streams.runtime.input_reader import InputReader
from eventproc.streams.runtime.job import Goal
from eventproc.streams.runtime.refusals import Refusals, RollBackError
from eventproc.streams.runtime.restorer import TaskState
from eventproc.streams.runtime.retries import TaskRetries
from eventproc.streams.runtime.run_context import Positions, StreamsRunContext
from eventproc.streams.runtime.schema_waits import fetch_failure
from eventproc.streams.runtime.task_inputs import TaskInputs

#: How long one task keeps the work thread, and how often its steps get a wall-clock tick.
_SLICE, _TICK = 0.05, 0.1
#: In seconds: how often a task whose steps need no ticks checks whether the wall clock has jumped.
_MAX_QUIET = 5.0
#: In seconds, the longest that a task puts off a watermark in which only the time has moved.
_PUBLISH_EVERY = 1.0
#: The least output that a task may have past the slowest one, in bytes.
_MIN_LEAD = 256 << 10
#: In seconds: how long a task that has to close waits for its calls, before it leaves them to the next owner.
_CALLS_GRACE = 1.0


class _Written(NamedTuple):
    commit: Commit
    ends: dict[TopicPartition, int]
    #: By the wall clock, when the task last knew that it owned the changelogs.
    began: float


class _Until:
    def __init__(self, until: float, now: Callable[[], float]) -> None:
        self.until, self.now = until, now


class TaskLoop:
    def __init__(
        self,
        run: StreamsRunContext,
        guard: LeaseGuard,
        state: TaskState,
        committer: Committer,
        retries: TaskRetries,
    ) -> None:
        self.inputs = TaskInputs(run.log, run.topics.ordering, run.watermarks, guard.wake, run.table_heads)
        self._run = run
        self._task = committer.claim.task
        self._guard = guard
        self._state = state
        self._committer = committer
        self._retries = retries
        self._refusals = Refusals(run, guard, committer, retries)
        self._report = partial(run.report, committer.claim)
        self._writing: asyncio.Task[_Written] | None = None
        self._committing, self._handled = committer.positions, committer.handled
        #: The failed events that the commit in flight settles.
        self._settling: dict[TopicPartition, list[int]] = {}
        #: The committed positions whose changes the stores already show.
        self.applied = committer.positions
        self._ending = False
        self.calls = AsyncCalls((), guard)
        #: While records are in flight, more are taken until this time. Then they have to land, for a commit.
        self._intake_until = -math.inf
        #: Whether a tick has run whose results may still be in flight.
        self._ticked = False
        #: With `stop_at` and a manager: the last goal whose input it has read, and the last that it reached.
        self._read_goal: Goal | None = None
        self._reached_goal: Goal | None = None
        #: The names of the stages that wait for a slower task. Replaced whole, for other threads.
        self._paused: list[str] = []
        self._reported: dict[InputReader, Exception | None] = {}
        #: By topic, the last list of events whose keys were found to be in the right partition.
        self._checked: dict[str, list[EventData]] = {}
        # The first commit comes at once, so that a failure further on does not repeat this work again.
        self._commit_at = -math.inf
        self._tick_at = retries.ticks.retry_at if retries.ticks else -math.inf

    async def run(self) -> bool:
        """Return True once all is committed, after a halt or at the stop position, or False for a new loop.

        Raises if a write fails, or if an input cannot be read further.
        """
        try:
            self._engine = await self._run.thread.run(self._new_engine)
            self.calls = AsyncCalls(self._engine.async_steps, self._guard)
            # Tick at once, since due work may have been pending before a rollback.
            self._engine.context.behind = self._engine.has_ticks
            self._engine.context.partition_counts = lambda: self._run.topics.counts
            leads = self._retries.leads
            for stage in self._engine.stages:
                leads[stage.name] = stage.resume_lead(leads.get(stage.name, ()))
            for tp, at in self._committing.items():
                self._park_overruns(tp, at.offset)
            job, starts = self._run.job, self._committing
            stops = {tp: max(job.stop_of(tp), at.offset) for tp, at in starts.items()} if job else None
            self.inputs.open(
                self._engine,
                starts,
                self._handled,
                self._retries,
                stops or self._run.stops,
                resumes=bool(job),
            )
            return await self._work()
        except RollBackError:
            return False
        finally:
            self.inputs.close()
            if self._writing:
                self._writing.cancel()
                await asyncio.gather(self._writing, return_exceptions=True)
            await self.calls.cancel()

    def end(self) -> None:
        """Ask the loop to commit and return, so that a new one starts."""
        self._ending = True
        self._guard.wake.set()

    def waiting_for(self) -> set[tuple[str, int]]:
        """The application ids and tasks that hold this one back. Any thread may call it."""
        slowest = filter(None, map(self._run.watermarks.slowest, self._paused))
        return self.inputs.waiting_for().union(slowest) - {(self._run.plan.application_id, self._task)}

    def _new_engine(self) -> Engine:
        run, partitions = self._run, defaultdict(list)
        for topic, number in self._committing:
            partitions[topic].append(number)
        self._state.roll_back()
        for spec, keys in self._committer.overwritten.items():
            for key in keys:
                self._state.stores[spec].rewrite(key)
        if not self._guard.allows(Gate.WORK):  # creating an engine runs the user's code
            raise HaltedError
        stores = run.global_stores | self._state.stores
        saved = self._committer.schedules, run.topics.ordering, self._committer.times
        return Engine(run.plan, self._task, partitions, stores, wall_ms, *saved, keys=run.topics.keys)

    def _park_overruns(self, tp: TopicPartition, position: int) -> None:
        """Park at an event that has cost a lease, so that it is visible and the other tasks run."""
        calls = self._run.overruns.calls[tp[0], str(tp[1])]
        for offset, call in list(calls.items()):
            if offset < position:
                del calls[offset]
            elif call.error:
                retry = RetryState(call.error, retry_at=self._guard.now() + MAX_PAUSE, parked=True)
                self._retries[tp].setdefault(offset, retry)

    async def _work(self) -> bool:
        guard, engine, told_of_stop = self._guard, self._engine, False
        while guard.allows(Gate.WORK):
            if self._writing and self._writing.done():
                await self._finish_commit()
            if engine.in_flight:
                await self._release()
                self._commit_if_due()
                if engine.in_flight and not self._takes_more():
                    if not engine.can_release:
                        await guard.wait()
                    continue
            if not engine.in_flight:
                self._intake_until = guard.now() + self._run.settings.commit_interval
            self._fill()
            await self._check_placement()
            if await self.inputs.confirm_idleness():
                self._commit_if_due()
                continue
            self._limit_lead()
            if self._at_stop() and not told_of_stop:
                engine.context.behind, told_of_stop = engine.has_ticks, True
            behind = engine.context.behind and not self._retries.ticks
            if self._at_stop() and not engine.context.behind:
                await self._land()
                if not engine.context.behind:
                    break
            if (lost := next((each.failure for each in self.inputs if each.failure), None)) or self._ending:
                await self._commit_all()
                if lost:
                    raise lost
                return False
            if self._run.job and await self._pursue_goal():
                continue
            now = guard.now()
            ticking = engine.has_ticks and (behind or now >= self._tick_due_at(now)) and not engine.full
            if ticking or (engine.ready and not engine.full):
                if limit := self._refusals.limit(self.inputs):
                    failure = await self._process_apart(ticking, limit)
                else:
                    failure = await self._run.thread.run(self._process_slice, ticking)
                if failure and not await self._recover(failure):
                    await self._finish_commit()
                    return False
                self._commit_if_due()
            else:
                self._commit_if_due()
                if (not engine.ready or engine.full) and not engine.can_release:
                    await guard.wait(self._time_to_wait())
        await self._commit_all()
        return True

    def _takes_more(self) -> bool:
        """The first commit comes at once here too, so that a failure further on does not repeat its calls."""
        engine, is_first = self._engine, self._commit_at == -math.inf
        return not (is_first or engine.full or engine.crowded) and self._guard.now() < self._intake_until

    async def _release(self) -> None:
        """Start calls, and pass on the results of those that have ended. Raises RollBackError."""
        self.calls.start()
        if self._engine.can_release:
            if failure := await self._run.thread.run(self._release_slice):
                await self._recover(failure)
                await self._finish_commit()
                raise RollBackError
            self.calls.start()

    async def _land(self) -> None:
        """Return once no record is in flight. Raises HaltedError if the task cannot wait for that."""
        guard, engine, give_up_at = self._guard, self._engine, math.inf
        while engine.in_flight:
            if guard.halted:
                give_up_at = min(give_up_at, guard.now() + _CALLS_GRACE)
            if guard.now() >= give_up_at or not guard.allows(Gate.CLOSE):
                raise HaltedError
            await self._release()
            if engine.in_flight and not engine.can_release:
                await guard.wait(min(_CALLS_GRACE, give_up_at - guard.now()))

    def _fill(self) -> None:
        now = self._guard.now()
        for span in self._committer.claim.skips:
            retry = self._retries.get((span.topic, span.partition), {}).get(span.first)
            if retry and retry.parked and not retry.blameless:
                retry.given_up = True
        for each in self.inputs:
            for event, retry in each.fill(now):
                self._refusals.give_up(self._engine, event, retry)
            if (read_error := each.transient_error) is not self._reported.get(each):
                self._reported[each] = read_error
                if read_error:
                    self._report(read_error, "cannot read the partition", each.input.topic)

    async def _check_placement(self) -> None:
        placement = self._run.placement
        for source in (each.input for each in self.inputs):
            if placement and source.events and source.events is not self._checked.get(source.topic):
                await placement.check(source.topic, source.partition, source.events)
                self._checked[source.topic] = source.events

    def _limit_lead(self) -> None:
        """Waiting records are in the receivers' memory, so all senders share one budget for them."""
        run = self._run
        if run.topics.ordering.sinks:
            tasks = max(run.topics.counts[topic] for topic in run.inputs)
            budget = max(_MIN_LEAD, run.settings.max_buffered_bytes // 4 // tasks)
            self._paused = self._engine.limit_lead(lambda name: run.watermarks.frontier(name)[:2], budget)

    def _at_stop(self) -> bool:
        return self._run.stops is not None and all(each.position >= each.stop_at for each in self.inputs)

    async def _pursue_goal(self) -> bool:
        """Once the job's goal is read: tick, commit and report it. Return whether it did any of that."""
        job, engine = self._run.job, self._engine
        if not job or not (goal := job.goal) or goal is self._reached_goal:
            return False
        if goal is not self._read_goal:
            if not self.inputs.have_read(goal.ends, goal.since):
                return False
            self._read_goal, engine.context.behind = goal, engine.has_ticks
            return True
        if engine.context.behind:
            return False
        await self._commit_all()
        if self._commit_due_at() < math.inf:  # only its time has moved, which closes windows further on
            self._begin_commit()
            await self._finish_commit()
        if not engine.context.behind:
            self._reached_goal = goal
            job.note_reached(self._task, goal)
        return True

    async def _process_apart(self, ticking: bool, limit: int) -> Failure | None:
        """A slice whose tick and whose few records each get a commit, to find what the log refuses."""
        if ticking:
            await self._commit_all()
            if failure := await self._run.thread.run(self._tick):
                return failure
        await self._commit_all()
        if failure := await self._run.thread.run(self._process_records, limit):
            return failure
        await self._commit_all()
        return None

    # These run on the work thread.

    def _process_slice(self, ticking: bool) -> Failure | None:
        began, cpu = self._guard.now(), time.thread_time()
        if not (failure := (self._tick() if ticking else None) or self._process_records(0)):
            self._state.work_seconds += (elapsed := self._guard.now() - began)
            self._state.blocked_seconds += elapsed - (time.thread_time() - cpu)
        return failure

    def _tick(self) -> Failure | None:
        self._refusals.work.trace = None
        self._guard.allow_for(math.inf)
        if not (failure := self._engine.tick(self._guard)):
            self._tick_at, self._ticked = self._guard.now() + _TICK, True
            self._note_landed()
        return failure

    def _note_landed(self) -> None:
        """A tick has worked only once the calls for its results have."""
        if self._ticked and not self._engine.in_flight:
            self._ticked, self._retries.ticks = False, None

    def _release_slice(self) -> Failure | None:
        guard, began, cpu = self._guard, self._guard.now(), time.thread_time()
        guard.allow_for(_SLICE)
        closing = guard.halted and not guard.sealed
        deadline = _Until(min(began + _SLICE, guard.lease.until), guard.now) if closing else guard
        if not (failure := self._engine.release(deadline)):
            self._note_landed()
            self._state.work_seconds += guard.now() - began
        self._note_overrun(failure, began, cpu)
        return failure

    def _process_records(self, limit: int) -> Failure | None:
        guard, engine, work = self._guard, self._engine, self._refusals.work
        guard.allow_for(_SLICE)
        began, cpu, waiting = guard.now(), time.thread_time(), engine.waiting
        work.trace = Trace(engine) if limit else None
        timed = self._run.settings.metrics_on.is_set()
        before = [(each, each.events.copy()) for each in engine.inputs if each.events] if timed else []
        failure = work.trace.run(guard, limit) if work.trace else engine.run(guard)
        if before and (not failure or failure.undecodable):  # or else the slice is rolled back
            self._note_delays(before)
        work.records += waiting - engine.waiting
        self._note_overrun(failure, began, cpu)
        return failure

    def _note_overrun(self, failure: Failure | None, began: float, cpu: float) -> None:
        if not self._guard.leased and (event := (failure and failure.event) or self._engine.last_event):
            # From here, because the loss of the lease cancels whoever awaits this slice.
            run, cpu = self._run, time.thread_time() - cpu
            context = run.partition_context(int(event.partition_id), self._committer.claim.epoch, event.topic)
            run.on_loop(partial(run.overruns.record, context, [event], began, cpu))

    def _note_delays(self, before: list[tuple[StageInput, list[EventData]]]) -> None:
        now = time.time()
        for source, events in before:
            done, delays = events[: len(events) - len(source.events)], self._run.delays[source.topic]
            delays.pending += [now - event.timestamp / 1000 for event in done if event.timestamp >= 0]
            delays.fold()

    async def _recover(self, failure: Failure) -> bool:
        """Return whether the engine can continue without a rollback. A wait for a schema is no failure."""
        if pending := caused_by(failure.error, SchemaPendingError):
            if failure.undecodable:
                await self._commit_all()
            if not (error := await fetch_failure(pending, self._guard)):
                return failure.undecodable
            failure = failure._replace(error=error)
        return self._handle_failure(failure)

    def _handle_failure(self, failure: Failure) -> bool:
        """Apply the failure policy. Return the same as `_recover`."""
        error, retries = failure.error, self._retries
        if isinstance(error, LocalStateError):
            raise error
        if failure.input is None or failure.event is None:
            retry = retries.ticks = retries.ticks or RetryState(error)
            what, topic = "a timer or other due work failed", None
        else:
            topic, offset = failure.input.topic, failure.event.offset
            retry = retries[topic, failure.input.partition].setdefault(offset, RetryState(error))
            what = f"cannot {'decode' if failure.undecodable else 'process'} an event"
            error.add_note(f"at offset {offset} of topic {topic!r} partition {failure.input.partition}")
        blameless = failure.blameless or includes(error, LocalStateError)
        retry.record(error, self._run.settings.on_failure, blameless=blameless)
        retry.retry_at = self._guard.now() + retry.pause
        outcome = "given up" if retry.given_up else "tried again"
        self._report(error, f"{what}, and it is {outcome}", topic, failure.event)
        for each in self.inputs:
            if failure.undecodable and each.input is failure.input:
                each.put_back()
        return failure.undecodable

    def _tick_due_at(self, now: float) -> float:
        quiet = (self._engine.quiet_until - wall_ms()) / 1000
        if quiet == math.inf:  # so a jump of the wall clock changes nothing
            return quiet
        return max(self._tick_at, now + min(quiet, _MAX_QUIET)) if quiet > 0 else self._tick_at

    def _time_to_wait(self) -> float:
        times = [retry.retry_at for each in self.inputs if (retry := each.blocked_by)]
        if self._engine.has_ticks:
            times.append(self._tick_due_at(self._guard.now()))
        if self._engine.full:
            times.clear()  # only the end of the write can help
        if not self._writing:
            times.append(self._commit_due_at())
        return max(0.0, min(times, default=math.inf) - self._guard.now())

    def _uncommitted(self) -> bool:
        moved = any(each.position != self._committing[each.topic_partition].offset for each in self.inputs)
        handled = any(each.handled() != self._handled.get(each.topic_partition, []) for each in self.inputs)
        return moved or handled or self._engine.dirty or self._committer.outdated

    def _commit_due_at(self) -> float:
        """When the next commit is due, or infinity if there is nothing to commit."""
        engine, committer = self._engine, self._committer
        if engine.in_flight:
            return math.inf
        if self._uncommitted():
            # A paused stage goes on only once the others can see how far it has come.
            return -math.inf if engine.full or engine.paused else self._commit_at
        if not self._run.topics.ordering.topic:
            return math.inf
        flows, published = engine.times().flows, committer.times.flows
        if flows == published:
            # Without transactions, a former owner's last write may have replaced this task's watermark.
            latest = self._run.watermarks.latest(self._task)
            replaced = latest and latest.epoch != committer.claim.epoch
            return self._commit_at + _PUBLISH_EVERY if replaced else math.inf
        # While the senders keep up, others soon find this task idle, and need not hear of each step in time.
        live = all(each.complete_at > self._guard.now() - _PUBLISH_EVERY for each in self.inputs.ordered)
        same_holds = [it.pending for it in flows.values()] == [it.pending for it in published.values()]
        return self._commit_at + _PUBLISH_EVERY * (live and same_holds)

    def _commit_if_due(self) -> None:
        now, engine = self._guard.now(), self._engine
        may_be_due = not self._writing and (now >= self._commit_at or engine.full or engine.paused)
        if may_be_due and now >= self._commit_due_at():
            self._begin_commit()

    async def _commit_all(self) -> None:
        await self._finish_commit()
        await self._land()
        if self._uncommitted():
            self._begin_commit()
            await self._finish_commit()

    def _begin_commit(self) -> None:
        async def write(commit: Commit, positions: Positions, handled: HandledAhead) -> _Written:
            began = time.time()
            if not self._guard.allows(Gate.CLOSE):
                raise HaltedError
            return _Written(commit, await self._refusals.write(commit, positions, handled, work), began)

        # No slice is running, so this may use the engine although it is not on the work thread.
        commit, work = self._engine.seal(), self._refusals.seal()
        self._committing = {each.topic_partition: each.checkpoint for each in self.inputs}
        self._handled = {each.topic_partition: each.handled() for each in self.inputs}
        self._settling = {each.topic_partition: each.settled_retries() for each in self.inputs}
        self._commit_at = self._guard.now() + self._run.settings.commit_interval
        self._writing = asyncio.create_task(write(commit, self._committing, self._handled), name="eventproc")
        self._writing.add_done_callback(lambda _: self._guard.wake.set())

    async def _finish_commit(self) -> None:
        """Wait for the write in flight, if there is one, and apply its changes to the stores."""
        if self._writing:
            written, self._writing = await self._writing, None
            for tp, offsets in self._settling.items():
                for offset in offsets:
                    del self._retries[tp][offset]
            if written.commit.changes:
                await self._run.thread.run(self._store, written)
            self.applied = self._committing

    def _store(self, written: _Written) -> None:
        began = self._guard.now()
        for spec in written.commit.changes:
            end = written.ends.get((self._run.plan.changelogs.get(spec, ""), self._task))
            self._state.stores[spec].table.progress.current_at = written.began
            self._state.stores[spec].committed({} if end is None else {self._task: end})
        self._state.work_seconds += self._guard.now() - began
