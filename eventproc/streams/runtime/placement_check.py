"""Checks that each key is in its group's partition, before any step sees the record.

So all state fits the recorded placement, and a topic that turns out to differ can be moved from there on.
"""

import asyncio
from collections.abc import Mapping
from operator import attrgetter

from msgspec.structs import replace

from eventproc.core.worker.host import WorkerHost
from eventproc.logs.base import Log
from eventproc.logs.placement import PlacedKey, fitting, known_partitioners
from eventproc.model.connection import PartitionerChoice
from eventproc.model.errors import EventProcError
from eventproc.model.events import EventData
from eventproc.streams.errors import START_AGAIN, PlacementError
from eventproc.streams.planning.graph import StoreSpec
from eventproc.streams.runtime.placement import Group, described
from eventproc.streams.runtime.records import AppRecords, Manifest, check_unchanged

_KEY_OF = attrgetter("key")
#: A group's checked keys are forgotten when they take this many bytes. Each adds an overhead.
_MAX_BYTES, _KEY_OVERHEAD = 16 << 20, 100
#: The intervals between reads of the manifest, once no group has several partitioners left. Nothing is lost
#: meanwhile: each worker checks its own keys, and reads the manifest before it starts a task.
_SETTLED_READ_EVERY = 10


class _Watched:
    def __init__(self, group: Group, names: list[str]) -> None:
        self.group, self.names = group, names
        #: The partition of each key that has been checked, as its producer spelled it.
        self.seen: dict[bytes | None, int] = {}
        self._size = 0

    def remember(self, keys: list[bytes], partition: int) -> None:
        self._size += (size := sum(map(len, keys)) + _KEY_OVERHEAD * len(keys))
        if self._size > _MAX_BYTES:
            self.seen, self._size = {}, size
        self.seen.update(dict.fromkeys(keys, partition))


class PlacementCheck:
    """A worker has one. It follows the placements in the manifest, which only ever get narrower."""

    def __init__(
        self, log: Log, records: AppRecords, manifest: Manifest, groups: list[Group], own: PartitionerChoice
    ) -> None:
        self._log, self._records, self._manifest = log, records, manifest
        self._choices = known_partitioners(own)
        self._groups = [
            _Watched(group, names)
            for group in groups
            if (names := manifest.topics[group.changelogs[0]].placed_by) is not None
        ]
        self._by_source = {topic: each for each in self._groups for topic in each.group.sources}
        self._lock = asyncio.Lock()
        self._error: PlacementError | None = None

    def writers(self) -> dict[str, PartitionerChoice]:
        """The partitioner of each repartition topic that has to match the user's topics."""
        placed = (each for each in self._groups if each.names)
        return {topic: self._choices[it.names[0]] for it in placed for topic in it.group.repartitions}

    def of_store(self, store: StoreSpec) -> PartitionerChoice | None:
        """None if there is no telling in which partition a key is. Any thread may call it."""
        names = next((it.names for it in self._groups if store in it.group.stores), [*self._choices])
        return self._choices[names[0]] if names else None

    async def follow(self, interval: float, host: WorkerHost | None = None) -> None:
        """Learn what other workers find. Raises PlacementError if that needs a new start."""
        version = None
        while self._by_source:
            undecided = any(len(each.names) > 1 and each.group.count > 1 for each in self._groups)
            await asyncio.sleep(interval if undecided else interval * _SETTLED_READ_EVERY)
            if version and host and host.listed_version(self._records.manifest_key) == version:
                continue
            try:
                async with self._lock:
                    _, version = await self._stored()
            except PlacementError:
                raise
            except EventProcError:  # the coordinator reports the store's failures, and a task a changed app
                continue

    async def check(self, topic: str, partition: int, events: list[EventData]) -> None:
        """Raises PlacementError if these events, or any that another task has, cannot be processed."""
        if self._error:
            raise self._error
        watched = self._by_source.get(topic)
        if watched is None or not (watched.names or watched.group.by_key):
            return
        group, seen = watched.group, watched.seen.get
        seen_in = set(map(seen, map(_KEY_OF, events)))
        if seen_in == {partition}:  # the usual case, with no loop in Python
            return
        new = [key for key in set(map(_KEY_OF, events)) if seen(key) != partition and key is not None]
        if not new:
            return
        is_split, respell = bool(seen_in - {partition, None}), group.respell[topic]
        keys = {(key, partition) for key in (map(respell, new) if respell else new) if key is not None}
        if fitting(self._named(watched.names), keys, group.count) != watched.names:
            async with self._lock:
                await self._narrow(watched, topic, keys, is_split)
        elif is_split and not watched.names:
            self._error = PlacementError(
                f"a key in partition {partition} of topic {topic!r} has also been in another partition, so "
                f"its state is split: its producers do not place keys alike. {START_AGAIN}. The app then "
                "repartitions the topic"
            )
            raise self._error
        watched.remember(new, partition)

    async def _narrow(self, watched: _Watched, topic: str, keys: set[PlacedKey], is_split: bool) -> None:
        """Record which partitioners are left, or else that the topic has to move."""
        group = watched.group
        while True:
            stored, version = await self._stored()
            names = fitting(self._named(watched.names), keys, group.count)
            if names == watched.names:
                return
            if not names and await self._has_to_move(watched, topic, keys, is_split):
                changed = replace(stored, moved=sorted({*stored.moved, topic}))
            else:
                own = *group.changelogs, *group.repartitions
                placed = {each: replace(stored.topics[each], placed_by=names) for each in own}
                changed = replace(stored, topics=stored.topics | placed)
            await self._records.save(self._records.manifest_key, changed, version)

    async def _has_to_move(self, watched: _Watched, topic: str, keys: set[PlacedKey], is_split: bool) -> bool:
        """A topic that meets no other can stay, if all that shows is a partitioner that we do not know."""
        group = watched.group
        if group.is_join and (group.by_key or group.repartitions):
            return True
        if not (group.by_key or group.is_join):
            return False
        if is_split and group.by_key:
            return True
        for each in group.sources:
            found = await group.sampled(self._log, each) | (keys if each == topic else set())
            if group.used(self._named(watched.names), found):
                return True
            if group.by_key and len(dict(found)) < len(found):
                return True
        return False

    async def _stored(self) -> tuple[Manifest, str | None]:
        stored, version = await self._records.manifest()
        for topic in self._by_source.keys() & (stored.moved if stored else ()):
            self._error = PlacementError(
                f"topic {topic!r} now has keys that are not placed by "
                f"{described(self._by_source[topic].names)}, as the app's state is: one of its producers "
                "uses another partitioner, or spells keys in another way. Those records are still unread. "
                "Start the app again: it then repartitions the topic, and goes on from its state"
            )
            raise self._error
        stored = check_unchanged(stored, self._manifest)
        for each in self._groups:
            if (names := stored.topics[each.group.changelogs[0]].placed_by) is not None:
                each.names = [name for name in each.names if name in names]
        return stored, version

    def _named(self, names: list[str]) -> Mapping[str, PartitionerChoice]:
        return {name: self._choices[name] for name in names}
