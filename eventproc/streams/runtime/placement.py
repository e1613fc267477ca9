"""Decides, at a start, which partitioner places the keys of each co-partition group, and which topics move.

A group's *placement* lists the partitioners that put every key that it has processed where that key is. It is
empty if none does. `placement_check.py` keeps it true while the app runs.
"""

import asyncio
import math
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from eventproc.core.worker.start_positions import offset_ranges
from eventproc.logs.base import Log
from eventproc.logs.placement import (
    FUNCTION,
    PlacedKey,
    Respell,
    fitting,
    known_partitioners,
    matches,
    placed_keys,
)
from eventproc.logs.sampling import SAMPLE_OFFSETS, SAMPLE_TIMEOUT, sample, spread
from eventproc.model.connection import PartitionerChoice
from eventproc.model.errors import EventProcError
from eventproc.model.keys import KeyFormat
from eventproc.model.serde import schemas_of
from eventproc.model.serde_forms import format_name, respeller
from eventproc.streams.errors import START_AGAIN, PlacementError
from eventproc.streams.planning.graph import Source, StoreSpec
from eventproc.streams.planning.moves import stateful_sources
from eventproc.streams.planning.plan import CopartitionGroup, Plan
from eventproc.streams.runtime.records import AppRecords, Manifest

#: The share of its keys by which an old app's topic counts as a partitioner's, despite a stray record.
_MOST = 0.9


class Group:
    """A co-partition group, as far as the placing of its keys goes."""

    def __init__(self, plan: Plan, group: CopartitionGroup, count: int, form: KeyFormat) -> None:
        self.count, self.stores = count, group.stores
        #: The user's topics that it reads with no repartition.
        self.sources = {it.topic: it for it in stateful_sources(plan.nodes) if it.topic in group.topics}
        self.repartitions = [topic for topic in group.topics if topic not in self.sources]
        self.changelogs = [plan.changelogs[store] for store in group.stores]
        #: Whether its state goes by the records' keys. A Processor's need not.
        self.by_key = any(store.kind not in ("store", "timers") for store in group.stores)
        self.is_join = len(group.topics) > 1
        #: Those whose keys carry a schema's id, so that producers put equal keys in different partitions.
        self.framed = {
            topic
            for topic, source in self.sources.items()
            if source.has_framed_keys or schemas_of(source.key_serde)
        }
        #: By topic, what gives a key the bytes by which its state is placed.
        self.respell: dict[str, Respell | None] = {
            topic: None if topic in self.framed else source.respell or respeller(source.key_serde, form)
            for topic, source in self.sources.items()
        }

    async def sampled(self, log: Log, topic: str, before: Mapping[int, int] | None = None) -> set[PlacedKey]:
        """Some keys of all the topic, or the last `before` these offsets. What this misses is found later."""
        with suppress(EventProcError, TimeoutError):
            async with asyncio.timeout(SAMPLE_TIMEOUT):
                held = (await offset_ranges(log, topic, range(self.count))).items()
                if before is None:
                    spans = [span for number, offsets in held for span in spread(number, offsets)]
                else:
                    read = ((n, range(it.start, min(it.stop, before.get(n, 0)))) for n, it in held)
                    spans = [(number, offsets[-SAMPLE_OFFSETS:]) for number, offsets in read]
                return placed_keys(await sample(log, topic, spans, bodies=False), self.respell[topic])
        return set()

    def used(self, choices: Mapping[str, PartitionerChoice], keys: Collection[PlacedKey]) -> list[str]:
        """The partitioners that fit more of these keys than chance would, by five standard deviations."""
        chance = len(keys) / self.count + 2.5 * math.sqrt(len(keys))
        return [name for name, choice in choices.items() if matches(choice, keys, self.count) > chance]


def groups_of(plan: Plan, counts: Mapping[str, int], form: KeyFormat) -> list[Group]:
    """The groups in which a key can be in the wrong partition."""
    return [
        Group(plan, group, count, form)
        for group in plan.copartition_groups
        if not plan.transient and (count := counts[group.topics[0]]) > 1
    ]


class PlacementSurvey:
    def __init__(
        self,
        log: Log,
        plan: Plan,
        records: AppRecords,
        former: Manifest | None,
        moved: Iterable[str],
        own: PartitionerChoice,
    ) -> None:
        """`plan` is the topology's own, without the topics that earlier starts have `moved`."""
        #: The user's topics to repartition.
        self.moved = set(moved).intersection(plan.sources)
        self._placed_by: dict[StoreSpec, list[str]] = {}
        self._log, self._plan, self._records = log, plan, records
        self._known = former.topics if former else {}
        self._choices = known_partitioners(own)
        self._own = next(iter(self._choices))

    async def add(self, group: Group) -> None:
        """Raises PlacementError if the group's state is already placed in two ways."""
        bound, read = await self._bound(group)
        if group.by_key or not bound:  # a Processor's existing state stays with the partitions that it has
            self.moved |= group.framed
        if FUNCTION not in self._choices and [FUNCTION] in bound.values():
            if not self.moved.isdisjoint(group.sources):
                raise PlacementError(
                    f"the keys in {group.changelogs[0]!r} were placed by a function, which the app needs in "
                    f"order to repartition its input. Set partitioner back. {START_AGAIN}",
                    setting="partitioner",
                )
            bound = {topic: [name for name in names if name != FUNCTION] for topic, names in bound.items()}
        names = [name for name in self._choices if all(name in each for each in bound.values())]
        if not group.sources and names in ([self._own], [*self._choices]):
            return
        is_recorded = all(self._recorded(topic) is not None for topic in group.changelogs)
        free = [] if is_recorded else sorted(group.sources.keys() - bound.keys() - self.moved)
        samples = {topic: await group.sampled(self._log, topic) for topic in free}
        if names:
            names = self._choose(group, names, samples, is_new=not bound)
        else:
            self._check_alike(group, bound, read | samples)
        if group.repartitions or not self.moved.isdisjoint(group.sources):
            names = names[:1]  # the app now writes by one of them
        self._placed_by |= dict.fromkeys(group.stores, names)

    def by_topic(self, plan: Plan) -> dict[str, list[str]]:
        """The placement of the topics of each group of the plan that is run."""
        return {
            topic: self._placed_by[store]
            for group in plan.copartition_groups
            for store in self._placed_by.keys() & group.stores
            for topic in (*group.topics, plan.changelogs[store])
        }

    def _recorded(self, topic: str) -> list[str] | None:
        return known.placed_by if (known := self._known.get(topic)) else None

    async def _bound(self, group: Group) -> tuple[dict[str, list[str]], dict[str, set[PlacedKey]]]:
        """By topic, the partitioners that fit what the app has stored, and any keys that told so."""
        plan, bound, read = self._plan, dict[str, list[str]](), dict[str, set[PlacedKey]]()
        for topic in group.repartitions:
            if topic in self._known:
                bound[topic] = self._recorded(topic) or [self._own]
        unrecorded: set[str] = set()
        for store, topic in zip(group.stores, group.changelogs, strict=True):
            if (names := self._recorded(topic)) is not None:
                bound[topic] = names
            elif topic in self._known:
                unrecorded |= plan.input_topics[plan.owners[store]].intersection(group.sources)
        for topic in group.sources if unrecorded else ():  # the first release kept no placement
            offsets = await self._records.offsets(topic)
            if any(offsets.values()):
                read[topic] = await group.sampled(self._log, topic, offsets)
        # If a topic no longer shows the keys of its state, those that they have met stand in for them.
        if all(keys for topic, keys in read.items() if topic in unrecorded):
            read = {topic: read.get(topic, set()) for topic in unrecorded}
        for topic, keys in read.items():
            fits = {name: matches(choice, keys, group.count) for name, choice in self._choices.items()}
            best = max(*fits.values(), _MOST * len(keys))
            bound[topic] = [name for name, count in fits.items() if count >= best]
        return bound, read

    def _choose(
        self, group: Group, names: list[str], samples: Mapping[str, set[PlacedKey]], *, is_new: bool
    ) -> list[str]:
        """Keep tables where they are if that can be, and then the most keys. Move the other topics."""
        fits = {topic: self._fitting(group, topic, keys, is_new) for topic, keys in samples.items()}
        if not group.by_key and not all(fits.values()):
            return []  # a Processor may rely on partitions that its producers have chosen

        def weight(name: str) -> tuple[int, int]:
            stay = [topic for topic in fits if name in fits[topic]]
            tables = sum(group.sources[topic].is_table for topic in stay)
            return tables, sum(len(samples[topic]) for topic in stay)

        best = max(names, key=weight)
        self.moved |= {topic for topic in fits if best not in fits[topic]}
        staying = [each for each in fits.values() if best in each]
        return [best, *(name for name in names if name != best and all(name in each for each in staying))]

    def _fitting(self, group: Group, topic: str, keys: set[PlacedKey], is_new: bool) -> list[str]:
        source, names = group.sources[topic], fitting(self._choices, keys, group.count)
        if topic in self._plan.sinks or (topic in source.upstream and source.upstream[topic].running):
            return [name for name in names if name == self._own]
        return [] if is_new and group.by_key and _may_be_respelled(source, keys) else names

    def _check_alike(
        self, group: Group, bound: Mapping[str, list[str]], samples: Mapping[str, set[PlacedKey]]
    ) -> None:
        """State that no known partitioner explains can go on, unless another part of the group has one."""
        found = {**bound, **{topic: group.used(self._choices, keys) for topic, keys in samples.items()}}
        written = [*group.repartitions, *self.moved.intersection(group.sources)]
        found |= {topic: [self._own] for topic in written if topic not in bound}
        if group.by_key and group.is_join and any(found.values()):
            shown = ", ".join(f"{topic!r} by {described(names)}" for topic, names in sorted(found.items()))
            raise PlacementError(
                f"the keys of a join are placed in different partitions ({shown}), and the app's state was "
                f"built that way, so matches are missed. {START_AGAIN}. It then repartitions what differs"
            )


def described(names: Iterable[str]) -> str:
    return " or ".join(names) or "an unknown partitioner"


def _may_be_respelled(source: Source, keys: set[PlacedKey]) -> bool:
    """Producers write one JSON object in several ways, and each spelling has its own partition."""
    is_json = "json" in format_name(source.key_serde)
    return is_json and (not keys or any(key[:1] in (b"{", b"[") for key, _ in keys))
