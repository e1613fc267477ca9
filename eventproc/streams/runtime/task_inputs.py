"""Opens the readers of an engine's inputs, and makes the inputs of each stage wait for each other."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from eventproc.coordination.records import Checkpoint
from eventproc.core.worker.failure_policy import RetryState
from eventproc.logs.base import Log
from eventproc.logs.writer import TopicPartition
from eventproc.model.errors import EventProcError
from eventproc.model.positions import EventPosition
from eventproc.model.timing import clock
from eventproc.streams.engine.engine import Engine
from eventproc.streams.engine.table_heads import TableHeads
from eventproc.streams.engine.watermarks import Handled
from eventproc.streams.planning.graph import Source
from eventproc.streams.planning.ordering import Ordering
from eventproc.streams.runtime.head_reader import HeadReader
from eventproc.streams.runtime.input_reader import InputReader
from eventproc.streams.runtime.ordered_reader import OrderedReader
from eventproc.streams.runtime.watermarks import Watermarks
from eventproc.streams.windows import DEFAULT_GRACE_MS

#: In seconds: the pause after a failed request, and how often idleness is confirmed for an idle time-out.
_PAUSE, _IDLE_CHECK = 0.2, 0.2


class TaskInputs:
    def __init__(
        self,
        log: Log,
        ordering: Ordering,
        watermarks: Watermarks,
        wake: asyncio.Event,
        heads: Mapping[Source, HeadReader] | None = None,
    ) -> None:
        """`heads` is for an engine that does not read every partition of the tables that it looks up."""
        self._heads = heads or {}
        self._log, self._ordering, self._watermarks, self._wake = log, ordering, watermarks, wake
        self._stages: list[list[InputReader]] = []

    def __iter__(self) -> Iterator[InputReader]:
        return (each for stage in self._stages for each in stage)

    @property
    def ordered(self) -> list[OrderedReader]:
        return [each for each in self if isinstance(each, OrderedReader)]

    def open(
        self,
        engine: Engine,
        starts: Mapping[TopicPartition, Checkpoint],
        handled: Mapping[TopicPartition, Sequence[Handled]],
        retries: Mapping[TopicPartition, dict[int, RetryState]],
        stops: Mapping[TopicPartition, float] | None,
        *,
        resumes: bool = False,
    ) -> None:
        """With `resumes`, a later run goes on from the `stops`."""
        self._context, stages = engine.context, list[list[InputReader]]()
        self._context.table_heads = {
            source: self._heads[source].heads if self._heads else TableHeads(source)
            for source in self._ordering.loaded_tables
        }
        self._watermarks.listeners.add(self._wake)
        for stage in engine.stages:
            stages.append([])
            for source in stage.inputs:
                at = starts[tp := (source.topic, source.partition)]
                writers = self._ordering.writers[source.topic] if source.time else None
                count = max(1, len(writers.running + writers.ended)) if writers else 1
                readers = [self._log.read(*tp, at.offset, self._wake) for _ in range(count)]
                for reader in readers:
                    reader.expect(at.identity, at.leader_epoch)
                common = source, readers, retries[tp], math.inf if stops is None else stops.get(tp, 0)
                stages[-1].append(
                    OrderedReader(*common, writers, self._watermarks, handled.get(tp, ()))
                    if writers
                    else InputReader(*common)
                )
                stages[-1][-1].resumes = resumes
        self._stages = stages

    def close(self) -> None:
        self._watermarks.listeners.discard(self._wake)
        for each in self:
            each.close()

    async def confirm_idleness(self) -> bool:
        """Call it after filling the inputs. Return whether they have to be filled again.

        A record must not overtake one of another input that was written before it, and is fetched later.
        """
        unconfirmed: defaultdict[str, dict[int, InputReader]] = defaultdict(dict)
        for stage in self._stages:
            working = [each for each in stage if each.input.has_work] if len(stage) > 1 else []
            # A stream need not be confirmed for a table that is read ahead of it.
            waiting = {(each.input.topic, each.input.lead): -math.inf for each in working}
            for each in working:
                key = each.input.topic, each.input.lead
                waiting[key] = max(waiting[key], each.written_at)
            for each in stage:
                topic, lead = each.input.topic, each.input.lead
                if isinstance(each, OrderedReader):
                    times = [it.written_at for it in stage] if each.input.feedback else waiting.values()
                    each.wait_for_input_of(max(times, default=-math.inf))
                elif not (each.read_failure or each.transient_error):  # the others wait for those anyway
                    since = (at for key, at in waiting.items() if key != (topic, lead) and key[1] <= lead)
                    if max(since, default=-math.inf) > each.asked_at:
                        unconfirmed[topic][each.input.partition] = each
            for each in stage:
                if tables := self._ordering.awaited.get(each.input.topic):
                    behind = (it for it in stage if not _has_processed(it, each.written_at))
                    each.input.awaits_table = any(it.input.topic in tables for it in behind)
                    each.input.expects_more |= each.input.awaits_table and each.input.has_work
        if self._context.awaits_idle and self._ordering.inputs:
            self._watermarks.confirm_since(clock() - _IDLE_CHECK)
        if unconfirmed:
            await self._ask_for_ends(unconfirmed)
        return bool(unconfirmed) or await self._read_heads()

    def have_read(self, ends: Mapping[TopicPartition, int], since: float) -> bool:
        """Whether the inputs in `ends` are processed to there, with what their senders told by `since`."""
        wanted = [each for each in self if each.topic_partition in ends]
        if any(each.position < ends[each.topic_partition] for each in wanted):
            return False
        ordered = [each for each in wanted if isinstance(each, OrderedReader)]
        if any(each.complete_at < since for each in ordered):
            self._watermarks.confirm_since(since)
            return False
        return not any(each.input.advances for each in ordered)

    def waiting_for(self) -> set[tuple[str, int]]:
        """The application ids and tasks that the ordered inputs are waiting for."""
        waiting = (each for each in self.ordered if each.is_waiting or each.input.expects_more)
        return set(filter(None, (self._watermarks.slowest(each.input.topic) for each in waiting)))

    async def _read_heads(self) -> bool:
        """While a stream may be older than a table, find out when that begins. Return whether it had to."""
        for reader in self._heads.values():
            for stage in self._stages:
                lead = max((it.input.lead for it in stage if it.input.topic in reader.inputs), default=0)
                if not any(
                    each.input.events
                    and each.input.lead < lead
                    and each.input.order - DEFAULT_GRACE_MS < reader.heads.known
                    for each in stage
                ):
                    continue
                if (since := max(each.written_at for each in stage)) > reader.complete_at:
                    try:
                        async with asyncio.timeout(self._log.settings.retries.request_timeout):
                            await reader.catch_up(since)
                    except (EventProcError, TimeoutError):  # if it lasts, that partition's task reports it
                        await asyncio.sleep(_PAUSE)
                    return True
        return False

    async def _ask_for_ends(self, inputs: Mapping[str, Mapping[int, InputReader]]) -> None:
        try:
            async with asyncio.timeout(self._log.settings.retries.request_timeout):
                for topic, partitions in inputs.items():
                    now, ends = clock(), await self._log.resolve(topic, partitions, EventPosition.latest())
                    for number, each in partitions.items():
                        each.asked_at, each.known_end = now, ends[number]
        except (EventProcError, TimeoutError):  # if it lasts, the input's reader reports it
            await asyncio.sleep(_PAUSE)


def _has_processed(reader: InputReader, time: float) -> bool:
    """Whether it is done with all that was written before `time`."""
    if isinstance(reader, OrderedReader):
        return reader.complete_at >= time or reader.input.ended
    return reader.asked_at >= time and reader.position >= min(reader.known_end, reader.stop_at)
