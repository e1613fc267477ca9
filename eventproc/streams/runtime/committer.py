"""Writes a task's output, state and positions, and knows which positions are safely stored."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from eventproc.coordination.claim import Claim
from eventproc.coordination.records import Checkpoint
from eventproc.core.worker.log_positions import Logged, from_log, take_over, to_log
from eventproc.logs.base import same_topic
from eventproc.logs.writer import TopicPartition
from eventproc.model.errors import RefusedError
from eventproc.model.events import EventData, make_event
from eventproc.streams.engine.dated_ahead import DATED_AHEAD
from eventproc.streams.engine.engine import Commit
from eventproc.streams.engine.stamps import with_frontier
from eventproc.streams.engine.watermarks import FORMAT, Handled, Times, Watermark
from eventproc.streams.operators.table_join import NEWER_ROW
from eventproc.streams.planning.graph import StoreSpec
from eventproc.streams.runtime.changelog_ends import ChangelogEnds
from eventproc.streams.runtime.counts import latest, with_commit
from eventproc.streams.runtime.partial_writes import PartialWrites
from eventproc.streams.runtime.records import check_unchanged
from eventproc.streams.runtime.run_context import Positions, StreamsRunContext
from eventproc.streams.runtime.watermarks import watermark_event

HandledAhead = Mapping[TopicPartition, list[Handled]]
_Writes = dict[str, dict[int, list[EventData]]]


class Committer:
    def __init__(self, run: StreamsRunContext, claim: Claim) -> None:
        settings = self._settings = run.settings
        #: Replaced whole, since the coordinator's thread reads it.
        self.positions: Positions = {}
        #: As of the same commit: the records past those positions that are processed, and the engine's times.
        self.handled: HandledAhead = {}
        self.times = Times()
        self.ends = ChangelogEnds(run, claim)
        #: Whether the log's positions have to be written even if nothing has been read.
        self.outdated = False
        self.commits = 0
        #: When each scheduled function is next due, as committed. This is not stored.
        self.schedules: dict[object, int] = {}
        #: The keys for which a refused commit has left values in the changelogs. The next must replace those.
        self.overwritten: dict[StoreSpec, set[bytes]] = {}
        self._partial = PartialWrites(has_state=bool(run.plan.local_stores))
        self._run = run
        self.claim = claim
        self._transactional = run.log.writer(settings.transactional_id(claim.task), settings.positions_group)
        self._writer = self._transactional if settings.exactly_once else run.log.writer()

    async def start(self) -> None:
        """Fence the previous writer, which may be this task, and load the positions that it committed."""
        run, claim = self._run, self.claim
        tps, logged = run.input_partitions(claim.task), {}
        if await self._log_has_positions():
            assert run.records is not None
            await take_over(self._transactional, claim, run.records.still_owned)
            logged = await logged_positions(run, [*tps, *self.ends.partitions])
        if self._writer is not self._transactional:
            await self._writer.start()

        counts = [each for at in logged.values() for each in at.counts]
        claim.report = replace(claim.report, counts=latest([*counts, *claim.report.counts]))
        for tp in logged.keys() & self.ends.partitions:
            self.ends.advance(tp[0], logged.pop(tp).checkpoint.offset)
        positions = {tp: self.positions.get(tp) or self._claimed(tp) for tp in tps}
        # A newer generation overrides the log for every input, so a reset has to give each a checkpoint.
        for tp, at in logged.items():
            if at.wins_over(claim.generation, positions[tp]):
                positions[tp] = at.checkpoint
        last = await run.watermarks.last_of(claim.task) if run.topics.ordering.topic else None
        if last and last.generation == claim.generation and not logged:  # Kafka may have expired them
            for tp, stored in positions.items():
                if (offset := last.positions.get(tp[0], 0)) > stored.offset:
                    positions[tp] = Checkpoint(offset, stored.identity)
        self.positions = positions
        self.outdated = bool(self._settings.exactly_once) and any(
            at.generation != claim.generation for at in logged.values()
        )
        if run.topics.ordering.topic:
            self._restore_watermark(last)
            # Other tasks wait for its first watermark, and for its position in a partition that was added.
            published = (last.generation, last.epoch, set(last.positions)) if last else None
            if published != (claim.generation, claim.epoch, {topic for topic, _ in tps}):
                self.outdated |= bool(run.topics.ordering.sinks)

    async def write(
        self, commit: Commit, positions: Positions, handled: HandledAhead
    ) -> dict[TopicPartition, int]:
        """Write one commit. Return the changelogs' new end offsets, where they are known.

        After a RefusedError it can write again.
        """
        writes, transactional = self._partitioned(commit), {}
        originals = self._add_frontiers(writes)
        if topic := self._run.topics.ordering.topic:
            # Last, so that even without a transaction it follows all that it tells of.
            writes[topic] = {
                0: [watermark_event(self.claim.task, self._watermark(commit, positions, handled))]
            }
        counts = with_commit(self.claim.report.counts, commit)
        if self._settings.exactly_once:
            reached = positions | self.ends.positions_for(writes)
            transactional = to_log(reached, self.claim.generation, counts=counts)
        try:
            ends = await self._writer.write(writes, transactional)
        except RefusedError as error:
            error.event = originals.get(error.event, error.event)
            self._note_stored(commit, positions, writes, originals)
            await self._writer.resume()
            raise
        self._partial.note_committed(commit.output, positions)
        self.overwritten = {}
        lost = self.ends.note_written(writes, ends)
        self.positions, self.handled, self.times, self.outdated = positions, handled, commit.times, False
        self.claim.report = replace(self.claim.report, counts=counts)
        self.commits += 1
        self.schedules.update(commit.schedules)
        for step, reason in commit.skipped.keys() - self._run.skipped.keys():
            what = "are joined with a newer row" if reason == NEWER_ROW else "are left out"
            self._run.logger.warning(f"records {what}, and counted in status", step=step, reason=reason)
        if DATED_AHEAD in commit.counted and DATED_AHEAD not in self._run.counted:
            self._run.logger.warning(
                "records are dated over a minute ahead, and advance no stream time; check the clocks of "
                "their producers and of this worker",
                partition=str(self.claim.task),
            )
        self._run.skipped.update(commit.skipped)
        self._run.counted.update(commit.counted)
        if lost:
            raise lost
        return ends

    def _watermark(self, commit: Commit, positions: Positions, handled: HandledAhead) -> Watermark:
        offsets = {topic: at.offset for (topic, _), at in positions.items()}
        ahead = {topic: found for (topic, _), found in handled.items() if found}
        return Watermark(FORMAT, self.claim.generation, self.claim.epoch, offsets, ahead, commit.times)

    def _restore_watermark(self, last: Watermark | None) -> None:
        self.times, self.handled = last.times if last else Times(), {}
        if last:
            # A reset gives a new generation, and what it has moved back is to be processed again.
            self.handled = {
                tp: last.handled.get(tp[0], [])
                for tp, at in self.positions.items()
                if last.generation == self.claim.generation or at.offset >= last.positions.get(tp[0], 0)
            }

    def _partitioned(self, commit: Commit) -> _Writes:
        """Output comes first. Without a transaction, state written ahead of it could suppress its repeat."""
        run = self._run
        addressed = {topic: step.key_serde for step, topic in run.plan.repartitions.items() if step.addressed}
        writes: _Writes = {}
        for topic, events in self._partial.unwritten(commit.output).items():
            if serde := addressed.get(topic):
                for event in events:
                    partition = serde.deserialize(event.key or b"")
                    writes.setdefault(topic, {}).setdefault(partition, []).append(event)
            else:
                writes[topic] = run.place(topic, events, self.claim.task)
        for spec, changes in commit.changes.items():
            if changelog := run.plan.changelogs.get(spec):
                events = [make_event(value, key, None, None, (), None) for key, value in changes.items()]
                writes[changelog] = {self.claim.task: events}
        return writes

    def _add_frontiers(self, writes: _Writes) -> dict[object, EventData]:
        """Let a reader of a backlog merge it without past watermarks. Return the events that are replaced."""
        originals: dict[object, EventData] = {}
        for topic in writes.keys() & self._run.topics.ordering.sinks.values():
            for placed in filter(None, writes[topic].values()):
                last = placed[-1]
                placed[-1] = with_frontier(last, self._run.watermarks.frontier(topic))
                originals[placed[-1]] = last
        return originals

    def _note_stored(
        self, commit: Commit, positions: Positions, writes: _Writes, originals: Mapping[object, EventData]
    ) -> None:
        """Without a transaction, the log may have taken part of a commit that it refused."""
        specs = {changelog: spec for spec, changelog in self._run.plan.changelogs.items()}
        output: set[EventData] = set()
        for (topic, number), count in self._writer.stored.items():
            stored = writes[topic][number][:count]
            if topic in specs:
                self.overwritten.setdefault(specs[topic], set()).update(event.key or b"" for event in stored)
            else:
                output.update(originals.get(event, event) for event in stored)
        self._partial.note_refused(commit.output, output, positions)

    def _claimed(self, tp: TopicPartition) -> Checkpoint:
        if self._run.plan.transient:
            return Checkpoint(self._run.starts.get(tp, 0), self._run.topics.info[tp[0]].identity)
        return self.claim.checkpoints[tp[0]]

    async def _log_has_positions(self) -> bool:
        records, ours = self._run.records, self._run.manifest
        if records is None or ours is None:
            return False
        stored = check_unchanged((await records.manifest())[0], ours)
        return stored.transactional and self._run.has_transactions


async def logged_positions(
    run: StreamsRunContext, tps: Collection[TopicPartition]
) -> dict[TopicPartition, Logged]:
    found = await from_log(run.log, run.settings.positions_group, tps)
    # Kafka takes a while to drop the positions of a deleted topic.
    return {
        tp: at
        for tp, at in found.items()
        if tp[0] in run.plan.sources or same_topic(at.checkpoint.identity, run.topics.info[tp[0]].identity)
    }
