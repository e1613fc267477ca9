"""What an app keeps in the partition manager's store, beside its leases."""

import secrets

import msgspec

from eventproc.coordination.groups import GroupReader
from eventproc.coordination.records import Keys, Record, encode
from eventproc.coordination.store import PartitionManager
from eventproc.core.worker.group_records import GroupRecords
from eventproc.model.errors import ConfigurationError
from eventproc.model.keys import KeyFormat
from eventproc.streams.runtime.restart import Restart, restart_key
from eventproc.streams.runtime.settings import GROUP_TOPIC, StreamsSettings


class InternalTopic(msgspec.Struct, frozen=True):
    #: How its keys and values are written.
    layout: str
    identity: str | None
    #: For a changelog, the user's topics that it descends from, and whether each comes with no repartition.
    direct: dict[str, bool] = {}
    #: The partitioners that fit its keys, if those follow the user's topics. Empty if none that we know does.
    placed_by: list[str] | None = None


class Manifest(Record, frozen=True, kw_only=True):
    """What the stored state means. Its format is also that of the internal topics' contents."""

    #: New whenever the app begins from nothing.
    incarnation: str
    topics: dict[str, InternalTopic]
    #: Every one of the user's topics that the app has read.
    sources: list[str]
    #: Whether it has ever run exactly-once, so that there may be positions and writers in the log.
    transactional: bool
    #: The topics of its global tables, with their identities. No checkpoint shows that it reads them.
    global_tables: dict[str, str | None] = msgspec.field(default_factory=dict)
    #: The inputs that it has merged by order time.
    ordered: list[str] = msgspec.field(default_factory=list)
    #: How its keys are spelled. The first release did not record that.
    keys: KeyFormat | None = None
    #: The user's topics that it repartitions as it reads them, since their keys are placed in another way.
    moved: list[str] = msgspec.field(default_factory=list)


def check_unchanged(stored: Manifest | None, ours: Manifest) -> Manifest:
    if not stored or stored.incarnation != ours.incarnation or stored.topics.keys() != ours.topics.keys():
        raise ConfigurationError(
            "since this worker started, the app has been deleted, or started with a topology that has "
            "other state. Its tasks would leave that state behind, so stop this worker"
        )
    return stored


def manifest_key(keys: Keys) -> str:
    return f"{keys.root}manifest"


class AppRecords(GroupRecords):
    def __init__(self, manager: PartitionManager, settings: StreamsSettings) -> None:
        super().__init__(manager, GROUP_TOPIC, settings)
        self.group = settings.consumer_group
        self.manifest_key = manifest_key(self.keys)

    async def manifest(self) -> tuple[Manifest | None, str | None]:
        return await self.read(Manifest, self.manifest_key)

    async def restart(self) -> Restart | None:
        """What the last reset has left. Raises if that has not finished."""
        restart, _ = await self.read(Restart, restart_key(self.keys))
        if restart and not restart.complete:
            raise ConfigurationError(
                f"app {self.group!r} is being reset, or its reset was interrupted: wait for it, or repeat "
                f"`eventproc streams reset {self.group}`"
            )
        return restart

    async def offsets(self, topic: str) -> dict[int, int]:
        """The checkpoints that a topic's partitions have."""
        reader = GroupReader(self.manager, GROUP_TOPIC, self._group)
        view = await self.call(lambda _: reader.read(), self.keys.plan)
        view.check_partitions()
        return {
            n: each.record.checkpoints[topic].offset
            for n, each in view.partitions.items()
            if each.record and topic in each.record.checkpoints
        }

    async def save(self, key: str, record: Record, version: str | None) -> bool:
        """False if it may not have been stored, as when another worker was first."""
        data = encode(record, secrets.token_hex(12))
        return await self.call(lambda key: self.manager.write(key, data, version), key) is not None
