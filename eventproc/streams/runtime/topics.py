"""Describes an app's topics, creates its internal ones, and refuses state from another topology."""

import asyncio
import secrets
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from eventproc.logs.base import COMPACTED, TOMBSTONE_RETENTION, Log, Retention, TopicMetadata, same_topic
from eventproc.logs.placement import name_of
from eventproc.model.errors import ConfigurationError, StoreError, TopicExistsError, TopicNotFoundError
from eventproc.model.keys import CANONICAL
from eventproc.model.positions import EventPosition
from eventproc.model.serde_forms import layout_of
from eventproc.streams.engine.watermarks import FORMAT
from eventproc.streams.errors import START_AGAIN
from eventproc.streams.planning.ordering import Ordering, watermark_topic
from eventproc.streams.planning.partitioning import partition_counts
from eventproc.streams.planning.plan import Plan, connected
from eventproc.streams.runtime.key_survey import surveyed
from eventproc.streams.runtime.placement import PlacementSurvey, groups_of
from eventproc.streams.runtime.records import AppRecords, InternalTopic, Manifest
from eventproc.streams.runtime.settings import StreamsSettings

_ATTEMPTS = 20
_PARTITIONED_BY = ", partitioned by "


class Topics:
    def __init__(self, log: Log, plan: Plan, settings: StreamsSettings) -> None:
        self.info: dict[str, TopicMetadata] = {}
        #: Replaced whole, since other threads read it.
        self.counts: dict[str, int] = {}
        self.keys = CANONICAL
        self._log = log
        #: Whether the last `watch` found nothing wrong.
        self._fits = False
        self._settings = settings
        #: The topology's own plan, and the one to run, in which topics may have been moved.
        self._given = self.plan = plan
        dead_letters = settings.on_failure.dead_letter_topics
        self._user_topics = sorted({*plan.sources, *plan.sinks, *plan.globals.values(), *dead_letters})
        self.ordering = Ordering(plan, exactly_once=bool(settings.exactly_once))
        self._internal = self._given_internal = internal_topics(plan)
        self._direct = _direct_sources(plan)
        # The default adds nothing to a layout, so that manifests from before there was a choice still match.
        if (choice := settings.connection.partitioner) != "murmur2":
            suffix = _PARTITIONED_BY + name_of(choice)
            for topic, (retention, layout) in self._internal.items():
                if retention == "until trimmed" or not all(self._direct.get(topic, {}).values()):
                    self._internal[topic] = retention, layout + suffix

    async def refresh(self) -> None:
        """Refresh the user's topics. Raises ConfigurationError if they do not fit the topology or state."""
        self.info |= {topic: await self._log.describe(topic) for topic in self._user_topics}
        counts = {topic: info.partition_count for topic, info in self.info.items()}
        if self.ordering.topic:
            counts.setdefault(self.ordering.topic, 1)
        self.counts = counts if self.plan.transient else partition_counts(self.plan, counts)

    async def watch(self) -> None:
        """Like `refresh`, for each interval. A host asks once for all its workers."""
        host, known = self._settings.host, {topic: self.info[topic] for topic in self._user_topics}
        if not (host and self._fits and await host.topics.are(known, self._settings.interval)):
            self._fits = False
            await self.refresh()
            self._fits = True

    async def prepare(self, records: AppRecords) -> Manifest:
        """Check and create the internal topics, and store the manifest. Workers may do this concurrently."""
        for _ in range(_ATTEMPTS):
            former, version = await records.manifest()
            moved = former.moved if former else await self._moved_before()
            self._plan_with(moved, former)
            found = await self._existing(self._internal)
            if former:
                await self._check_against(former, found)
            if used := await self._used_by_others(former, found):
                if (await records.manifest())[1] != version:  # a worker that was faster is already writing
                    continue
                raise ConfigurationError(
                    f"topic {used!r} already holds records, and this partition manager knows nothing of "
                    "them. Pass the manager that the app ran with, or check that no other app uses the "
                    f"name. {START_AGAIN}"
                )
            layouts = {topic: self._internal[topic][1] for topic in found}
            self.info = found
            await self.refresh()
            if former:
                layouts = {topic: known.layout for topic, known in former.topics.items()}
            self.keys = (former and former.keys) or await surveyed(
                self._log, self.plan, layouts, self.info, released=former is not None
            )
            own = self._settings.connection.partitioner
            survey = PlacementSurvey(self._log, self._given, records, former, moved, own)
            for group in groups_of(self._given, self.counts, self.keys):
                await survey.add(group)
            self._plan_with(survey.moved, former)
            await self.refresh()
            await self._create(found)
            placed_by = survey.by_topic(self.plan)
            manifest = Manifest(
                incarnation=former.incarnation if former else secrets.token_hex(8),
                topics={
                    topic: InternalTopic(
                        layout, self.info[topic].identity, self._direct.get(topic, {}), placed_by.get(topic)
                    )
                    for topic, (_, layout) in self._internal.items()
                },
                sources=sorted({*self.plan.sources, *(former.sources if former else ())}),
                transactional=self._settings.exactly_once or bool(former and former.transactional),
                global_tables={topic: self.info[topic].identity for topic in self.plan.globals.values()},
                ordered=sorted(self.ordering.inputs),
                keys=self.keys,
                moved=sorted(survey.moved),
            )
            if (former and replace(former, token="") == manifest) or await records.save(
                records.manifest_key, manifest, version
            ):
                return manifest
        raise StoreError(
            f"the record {records.manifest_key!r} keeps changing; do the workers run one topology?"
        )

    def _plan_with(self, moved: Collection[str], former: Manifest | None) -> None:
        given = self._given
        self.plan = Plan(given.nodes, given.application_id, moved=moved) if moved else given
        once_ordered = former.ordered if former else ()
        self.ordering = Ordering(self.plan, once_ordered, exactly_once=bool(self._settings.exactly_once))
        self._internal = internal_topics(self.plan) | self._given_internal
        watermarks = watermark_topic(given.application_id)
        if self.ordering.topic or (former and watermarks in former.topics):
            self._internal[watermarks] = "latest", f"watermarks {FORMAT}"

    async def _moved_before(self) -> set[str]:
        """For an app that has lost its manifest, and goes on from the positions in the log."""
        plan = Plan(self._given.nodes, self._given.application_id, moved=self._given.sources)
        sources = {topic: node.moves.topic for node, topic in plan.repartitions.items() if node.moves}
        return {sources[topic] for topic in await self._existing(sources)}

    async def _existing(self, topics: Iterable[str]) -> dict[str, TopicMetadata]:
        found = {}
        for topic in topics:
            with suppress(TopicNotFoundError):
                found[topic] = await self._log.describe(topic)
        return found

    async def _create(self, found: Mapping[str, TopicMetadata]) -> None:
        for topic, (retention, _) in self._internal.items():
            if topic not in found:
                with suppress(TopicExistsError):
                    await self._log.create_topic(topic, self.counts[topic], retention)
                self.info[topic] = await self._log.describe(topic)
            if not await self._log.retains(topic, retention):
                wanted = (
                    f"cleanup.policy=compact, and delete.retention.ms={TOMBSTONE_RETENTION * 1000} or more"
                    if retention in COMPACTED
                    else "retention.ms=-1, retention.bytes=-1, CreateTime, no compaction"
                )
                raise ConfigurationError(
                    f"the settings of topic {topic!r} would lose what the app needs: set {wanted}"
                )
        await self.refresh()  # whoever won a race to create one may have chosen another count

    async def _check_against(self, former: Manifest, found: dict[str, TopicMetadata]) -> None:
        if dropped := sorted(former.topics.keys() - self._internal.keys()):
            prefix = f"{self._settings.consumer_group}-"
            name = dropped[0].removeprefix(prefix).rpartition("-")[0]
            raise ConfigurationError(
                f"this topology has no step for {', '.join(map(repr, dropped))}, in which the app has kept "
                "state or records. If the step is still there, keep its topic by naming it, as in "
                f"name={name!r}. If it is gone on purpose, call StreamsApp.delete_unused(manager)"
            )
        for topic, known in former.topics.items():
            if topic not in found:
                found |= await self._created_just_now(topic)
            if topic not in found or not same_topic(found[topic].identity, known.identity):
                raise ConfigurationError(
                    f"topic {topic!r} has been deleted or replaced, or this is another log, so the app's "
                    f"state is not there. {START_AGAIN}"
                )
            was, _, former_partitioner = known.layout.partition(_PARTITIONED_BY)
            layout, _, partitioner = self._internal[topic][1].partition(_PARTITIONED_BY)
            if was != layout:
                raise ConfigurationError(
                    f"topic {topic!r} holds a {was}, and this topology would read it as a "
                    f"{layout}. Change the step back, or give it a new name and call "
                    "StreamsApp.delete_unused(manager)"
                )
            for source, direct in self._direct.get(topic, {}).items():
                if known.direct.get(source, direct) != direct:
                    raise ConfigurationError(
                        f"a repartition has been {'removed' if direct else 'added'} between {source!r} and "
                        f"the state in {topic!r}, so keys may no longer arrive where their state is. Change "
                        "that back, or give the step a new name and call StreamsApp.delete_unused(manager)"
                    )
            if former_partitioner != partitioner:
                raise ConfigurationError(
                    f"the keys in {topic!r} were partitioned by {former_partitioner or 'murmur2'}, and this "
                    f"app would use {partitioner or 'murmur2'}, so they would no longer arrive where their "
                    f"state is. Set partitioner back. {START_AGAIN}",
                    setting="partitioner",
                )
        for store, topic in self.plan.changelogs.items():
            passed = self.plan.source_topics[self.plan.owners[store]].intersection(former.sources)
            if store.mirrors_table and topic not in former.topics and passed:
                raise ConfigurationError(
                    f"the new store {self.plan.store_names[store]!r} would lack the rows that the app has "
                    f"already read from {min(passed)!r}. {START_AGAIN}"
                )

    async def _created_just_now(self, topic: str) -> dict[str, TopicMetadata]:
        """Look for the topic again, since a broker can be slow to hear that another worker created it."""
        for _ in range(4):
            await asyncio.sleep(0.25)
            if found := await self._existing([topic]):
                return found
        return {}

    async def _used_by_others(
        self, former: Manifest | None, found: Mapping[str, TopicMetadata]
    ) -> str | None:
        """An internal topic with records that the stored positions do not account for."""
        unknown = [topic for topic in found if not former or topic not in former.topics]
        if unknown and not former and self._settings.exactly_once:
            info = await self._existing(self.plan.sources)
            tps = [(topic, n) for topic, each in info.items() for n in range(each.partition_count)]
            if await self._log.positions(self._settings.positions_group, tps):
                return None  # the log has the positions too, so the manager was not needed for them
        for topic in unknown:
            partitions = range(found[topic].partition_count)
            if any((await self._log.resolve(topic, partitions, EventPosition.latest())).values()):
                return topic
        return None


def _direct_sources(plan: Plan) -> dict[str, dict[str, bool]]:
    """For each changelog, whether each of its sources comes with no repartition. A detour moves no key."""
    detours = (
        [topic, *plan.input_topics[node.parents[0]]]
        for node, topic in plan.repartitions.items()
        if node.waits_for
    )
    groups = connected([*(group.topics for group in plan.copartition_groups), *detours])
    return {
        changelog: {source: source in group for source in plan.source_topics[plan.owners[store]]}
        for store, changelog in plan.changelogs.items()
        for group in groups
        if plan.input_topics[plan.owners[store]] <= group
    }


def internal_topics(plan: Plan) -> dict[str, tuple[Retention, str]]:
    """The retention and layout of each changelog and repartition topic."""
    topics: dict[str, tuple[Retention, str]] = {}
    for store, topic in plan.changelogs.items():
        topics[topic] = "compacted", store.layout
    for step, topic in plan.repartitions.items():
        topics[topic] = "until trimmed", layout_of("stream", step.key_serde, step.value_serde)
    return topics
