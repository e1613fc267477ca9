"""Applies the failure policy to a commit that the log refuses, for an event that is too large, for example.

The task rolls back, and makes smaller commits until one is refused that has at most one input record. Then:

    what was refused                          what follows
    that record's output or state             it is the record's failure, and the task rolls back
    the result of a timer or closing window   the commit is kept and tried again; giving up drops the result
    other state                               the commit is kept and tried again, for as long as it takes
    a record's dead letter                    the task rolls back, and parks at that record
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from eventproc.core.worker.dead_letters import dead_letter, unwritten_letter
from eventproc.core.worker.failure_policy import MAX_PAUSE, FailurePolicies, FailurePolicy, RetryState
from eventproc.core.worker.lease_guard import LeaseGuard
from eventproc.logs.base import NOT_STORED
from eventproc.logs.writer import TopicPartition
from eventproc.model.errors import RefusedError
from eventproc.model.events import EventData, make_event
from eventproc.streams.engine.engine import Commit, Engine
from eventproc.streams.engine.stamps import own_headers
from eventproc.streams.engine.trace import Trace
from eventproc.streams.runtime.committer import Committer, HandledAhead
from eventproc.streams.runtime.input_reader import InputReader
from eventproc.streams.runtime.retries import TaskRetries
from eventproc.streams.runtime.run_context import Positions, StreamsRunContext

#: The reason under which a dropped result, or an EPL query's event, is counted.
REFUSED = "refused"
_SKIP = FailurePolicies((FailurePolicy(retries=0, then="skip"),))


class RollBackError(Exception):
    """A refusal has been dealt with, and the task has to go back to its last commit."""


class _LetterRefusedError(RefusedError):
    pass


@dataclass
class Work:
    """What has led to one commit."""

    records: int = 0
    #: Set if the records were processed in one traced run, and nothing else was done.
    trace: Trace | None = None
    #: Each record's dead letter, with that record and its failure.
    letters: dict[EventData, tuple[EventData, RetryState]] = field(default_factory=dict)
    #: Each dropped result's dead letter, with a shorter one to try next, if there is one.
    result_letters: dict[EventData, EventData | None] = field(default_factory=dict)


class Refusals:
    """Each TaskLoop has its own."""

    def __init__(
        self, run: StreamsRunContext, guard: LeaseGuard, committer: Committer, retries: TaskRetries
    ) -> None:
        self._run, self._guard, self._committer, self._retries = run, guard, committer, retries
        self._causes = run.settings.refusal_causes
        self._policies = run.settings.on_failure if self._causes is None else _SKIP
        #: Since the last commit began.
        self.work = Work()

    def limit(self, inputs: Iterable[InputReader]) -> int:
        """The most records for the next commit, or 0 for no limit. A refused record is retried alone."""
        heads = (each.retries.get(each.input.events[0].offset) for each in inputs if each.input.events)
        retrying = any(retry and isinstance(retry.error, RefusedError) for retry in heads)
        return 1 if retrying else self._retries.search.limit

    def give_up(self, engine: Engine, event: EventData, retry: RetryState) -> None:
        """The dead letter commits with the position, and if that is rolled back, this is done again."""
        error, what = retry.error, (event.topic, "failed")
        topic = self._policies.dead_letter_topic(retry.policy)
        # Only an operator gives up a record whose dead letter is refused.
        if topic and not isinstance(error, _LetterRefusedError):
            engine.send(topic, letter := dead_letter(event, self._run.settings.consumer_group, error))
            what, self.work.letters[letter] = (event.topic, "dead-lettered"), (event, retry)
        elif self._causes is not None and isinstance(error, RefusedError):
            what = self._counted_as(error)
        engine.context.skipped[what] += 1

    def seal(self) -> Work:
        work, self.work = self.work, Work()
        return work

    async def write(
        self, commit: Commit, positions: Positions, handled: HandledAhead, work: Work
    ) -> dict[TopicPartition, int]:
        """Like `Committer.write`, but it may drop results from the commit, or raise RollBackError."""
        try:
            while True:
                try:
                    ends = await self._committer.write(commit, positions, handled)
                except RefusedError as refusal:
                    error = self._explained(refusal)
                else:
                    self._retries.search.note_committed(work.records)
                    return ends
                if self._run.plan.transient and not self._policies.blames_event(error):
                    raise error  # nobody could make it go on
                if error.event not in work.result_letters and self._blame(error, work):
                    raise RollBackError
                await self._hold(commit, error, work)
                self._guard.check()
        finally:
            self._retries.held = None

    def _blame(self, error: RefusedError, work: Work) -> bool:
        """Return whether the task has to roll back: for a record's failure, or to find the record."""
        if isinstance(error.event, EventData) and (failed := work.letters.get(error.event)):
            self._park_for_letter(*failed, error)
            return True
        if not work.records:
            return False
        if not (work.trace and work.records == len(work.trace.records) == 1):
            self._retries.search.note_refused(work.records)
            return True
        if not self._is_records_own(error, work.trace):
            return False
        (event,) = work.trace.records
        error.add_note(f"at offset {event.offset} of topic {event.topic!r} partition {event.partition_id}")
        retry = self._retries[event.topic, int(event.partition_id)].setdefault(
            event.offset, RetryState(error)
        )
        self._record(retry, error, "the log refuses the output of an event", event)
        self._retries.search.start_slowly()
        return True

    def _is_records_own(self, error: RefusedError, trace: Trace) -> bool:
        for spec, changelog in self._run.plan.changelogs.items():
            if changelog == error.topic:
                return isinstance(error.event, EventData) and (spec, error.event.key) in trace.changed
        return error.topic != self._run.topics.ordering.topic and error.event not in trace.fired

    def _park_for_letter(self, event: EventData, retry: RetryState, refusal: RefusedError) -> None:
        retry.error = error = _LetterRefusedError(
            f"an event's dead letter cannot be written: {refusal}. To pass the event without one, use "
            f"`eventproc checkpoints skip`. The event failed with {type(retry.error).__name__}",
            topic=refusal.topic,
        )
        retry.given_up, retry.parked, retry.retry_at = False, True, self._guard.now() + MAX_PAUSE
        self._run.report(self._committer.claim, error, "cannot write a dead letter", event.topic, event)

    async def _hold(self, commit: Commit, error: RefusedError, work: Work) -> None:
        """Return when the commit is to be tried again, with or without the refused result."""
        event, events = error.event, commit.output.get(error.topic or "", [])
        result = event if isinstance(event, EventData) and event in events else None
        if result and (shorter := work.result_letters.get(result)):
            events[events.index(result)], work.result_letters[shorter] = shorter, None
            return
        retry = self._retries.held = self._retries.held or RetryState(error)
        needed = result is None or result in work.result_letters
        self._record(retry, error, "the log refuses what a timer or window made", None, blameless=needed)
        if not (result and retry.given_up):
            await self._guard.sleep(retry.pause)
            return
        events.remove(result)
        self._retries.held = None
        commit.skipped[self._counted_as(error)] += 1
        if topic := self._policies.dead_letter_topic(retry.policy):
            whole, shorter = self._letters_for(result, error)
            commit.output.setdefault(topic, []).append(whole)
            work.result_letters[whole] = shorter

    def _letters_for(self, result: EventData, error: RefusedError) -> tuple[EventData, EventData]:
        """A dead letter with the result, and one that only tells of it, in case the first is refused too."""
        plain = make_event(result.body, result.key, None, result.timestamp, own_headers(result), None)
        about = error.topic or "", self._run.settings.consumer_group, error
        return unwritten_letter(plain, *about), unwritten_letter(plain, *about, with_body=False)

    def _counted_as(self, error: RefusedError) -> tuple[str, str]:
        what = error.topic or "", REFUSED
        if self._causes is not None:
            self._causes.setdefault(what, str(error))
        return what

    def _record(
        self,
        retry: RetryState,
        error: Exception,
        what: str,
        event: EventData | None,
        *,
        blameless: bool = False,
    ) -> None:
        retry.record(error, self._policies, blameless=blameless)
        retry.retry_at = self._guard.now() + retry.pause
        outcome = "given up" if retry.given_up else "tried again"
        self._run.report(
            self._committer.claim,
            error,
            f"{what}, and it is {outcome}",
            event.topic if event else None,
            event,
        )

    def _explained(self, refusal: RefusedError) -> RefusedError:
        """The log's message names the topic and its setting. This adds what an internal topic is for."""
        plan, message = self._run.plan, str(refusal).removesuffix(f". {NOT_STORED}")
        for spec, changelog in plan.changelogs.items():
            if changelog == refusal.topic:
                message += f". It is one key's state in the store {plan.store_names[spec]!r}"
        if refusal.topic in plan.repartitions.values():
            message += ". It is a record that the app repartitions"
        return RefusedError(message, topic=refusal.topic, event=refusal.event)
