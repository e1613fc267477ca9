"""The `kafka://` log."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from aiokafka.protocol.admin import CreateTopicsRequest
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.offset import OffsetRequest

from eventproc.logs.base import LATEST, Keeping, Log, TopicInfo, topic_exists
from eventproc.logs.kafka.cluster import Cluster
from eventproc.logs.kafka.connection import Address
from eventproc.logs.kafka.errors import TransientError, check
from eventproc.logs.kafka.fetcher import Fetcher
from eventproc.logs.kafka.groups import Groups
from eventproc.logs.kafka.producer import Producer
from eventproc.logs.kafka.protocol import READ_COMMITTED
from eventproc.model.connection import ConnectionSettings
from eventproc.model.errors import TopicNotFoundError
from eventproc.model.events import EventData

_TOPIC_EXISTS = 36
_BROKER_DEFAULT = -1


class KafkaLog(Log):
    has_groups = True

    def __init__(self, settings: ConnectionSettings, max_buffered_bytes: int) -> None:
        super().__init__(settings, max_buffered_bytes)
        self._cluster = Cluster(settings)
        self._producer = Producer(self._cluster)
        self._groups = Groups(self._cluster)

    async def describe(self, topic: str) -> TopicInfo:
        return await self._cluster.retrying(lambda: self._cluster.refresh(topic))

    async def topics(self) -> dict[str, int]:
        request = MetadataRequest(None, allow_auto_topic_creation=False)
        reply = await self._cluster.retrying(lambda: self._cluster.send_to_any(request))
        return {name: len(partitions) for _, name, internal, partitions in reply.topics if not internal}

    async def create_topic(self, topic: str, partitions: int, keeping: Keeping = "default") -> None:
        async def create() -> int:
            wait_ms = self._cluster.broker_wait_ms
            request = CreateTopicsRequest([(topic, partitions, _BROKER_DEFAULT, [], [])], wait_ms, False)
            _, code, *detail = (await self._cluster.send_to_controller(request)).topic_errors[0]
            if code != _TOPIC_EXISTS:
                check(code, f"create topic {topic!r}", *detail)
            return int(code)

        async def leaders_serve() -> None:
            try:
                info = await self._cluster.refresh(topic)
                await self._list_offsets(topic, range(info.partition_count), LATEST)
            except TopicNotFoundError as error:
                raise TransientError(f"the brokers have not yet heard of the new topic {topic!r}") from error

        code = await self._cluster.retrying(create)
        # Also if it exists: whoever won a race to create it may have done so only just now.
        await self._cluster.retrying(leaders_serve)
        if code == _TOPIC_EXISTS:
            raise topic_exists(topic, self.settings.namespace)

    async def append(self, topic: str, events: Mapping[int, Sequence[EventData]]) -> None:
        await self._producer.append(topic, events)

    async def commit(self, group: str, topic: str, offsets: Mapping[int, int]) -> None:
        await self._groups.commit(group, topic, offsets)

    async def committed(
        self, group: str, topic: str, partitions: Collection[int], *, mirrored: bool = True
    ) -> dict[int, int]:
        return await self._groups.committed(group, topic, partitions, mirrored=mirrored)

    async def _offsets_at(self, topic: str, partitions: Collection[int], timestamp: int) -> dict[int, int]:
        async def attempt() -> dict[int, int]:
            # The end is read first. Read afterwards, it could lie past an event that arrived in between.
            ends = await self._list_offsets(topic, partitions, LATEST) if timestamp >= 0 else {}
            found = await self._list_offsets(topic, partitions, timestamp)
            return {number: ends[number] if offset < 0 else offset for number, offset in found.items()}

        return await self._cluster.retrying(attempt)

    async def _list_offsets(self, topic: str, partitions: Collection[int], timestamp: int) -> dict[int, int]:
        by_leader: defaultdict[Address, list[tuple[int, int]]] = defaultdict(list)
        offsets = {}
        try:
            for partition in partitions:
                by_leader[await self._cluster.leader(topic, partition)].append((partition, timestamp))
            for leader, wanted in by_leader.items():
                reply = await self._cluster.send(leader, OffsetRequest(-1, READ_COMMITTED, [(topic, wanted)]))
                for partition, code, _, offset in reply.topics[0][1]:
                    check(code, f"list the offsets of topic {topic!r} partition {partition}")
                    offsets[partition] = offset
        except TransientError:
            self._cluster.forget(topic)
            raise
        return offsets

    async def _fill_buffers(self) -> None:
        await Fetcher(self._cluster, self.buffers, self._offsets_at).run()

    async def _disconnect(self) -> None:
        await self._cluster.close()
