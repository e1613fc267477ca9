"""The fetch loop, which fills readers from the partitions' leaders.

It uses two connections to each broker, with at most one request on each. The "tail" connection long-polls for
the readers that have caught up. The "catch-up" connection serves all others, so that a reader that is new or
has just drained its buffer never waits for a long poll to end. If a reader is in both requests, the later
reply is dropped.

A former leader that is cut off from the controller looks just like a quiet partition, so the leaders of the
topics being read are looked up again every few seconds.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection
from operator import attrgetter

from eventproc.logs.base import EARLIEST, LATEST, check_identity
from eventproc.logs.buffers import Buffers, PartitionReader
from eventproc.logs.errors import out_of_range, truncated
from eventproc.logs.kafka.cluster import Cluster
from eventproc.logs.kafka.connection import Address
from eventproc.logs.kafka.decoding import decode_batches
from eventproc.logs.kafka.errors import OUT_OF_RANGE, TransientError, check
from eventproc.logs.kafka.leaders import no_leader, unconfirmed_leader
from eventproc.logs.kafka.protocol import Fetch, FetchPartition, PartitionData
from eventproc.model.errors import EventProcError
from eventproc.model.timing import clock

_WAIT_MS = {"tail": 2000, "catch-up": 50}
_MIN_EMPTY_FETCH = 0.05
_PARTITION_BYTES = 1 << 20
_REPLY_BYTES = 4 << 20
#: A change of leader or a dropped connection is routine, so the first failures in a row are not reported.
_UNREPORTED_FAILURES = 2
#: In seconds.
_LEADERS_MAX_AGE = 2.0

OffsetsAt = Callable[[str, Collection[int], int], Awaitable[dict[int, int]]]
#: For each topic and partition in a request, the readers that share the answer, and the offset asked for.
_Requested = dict[tuple[str, int], tuple[list[PartitionReader], int]]


class Fetcher:
    def __init__(self, cluster: Cluster, buffers: Buffers, offsets_at: OffsetsAt) -> None:
        self._cluster = cluster
        self._buffers = buffers
        self._offsets_at = offsets_at
        self._in_flight: dict[tuple[Address, str], set[PartitionReader]] = {}
        self._refreshing: set[str] = set()
        #: After a full reply, how many readers with a backlog are worth asking for. More would get nothing.
        self._max_partitions: dict[Address, int | None] = {}
        #: For each failing reader, its failures in a row and when to try again.
        self._failing: dict[PartitionReader, tuple[int, float]] = {}

    async def run(self) -> None:
        _keep_freed_memory()
        async with asyncio.TaskGroup() as requests:
            requests.create_task(self._watch_leaders(requests))
            while True:
                self._send_requests(requests)
                await self._buffers.wait_for_demand(0.05 if self._failing else 1.0)

    async def _watch_leaders(self, requests: asyncio.TaskGroup) -> None:
        cluster = self._cluster
        while True:
            await asyncio.sleep(_LEADERS_MAX_AGE / 4)
            if cluster.brokers.may_be_several:
                read = {reader.topic for reader in self._buffers.readers} & cluster.views.keys()
                topics, oldest = read - self._refreshing, clock() - _LEADERS_MAX_AGE
                if any(cluster.views[topic].surveyed_at < oldest for topic in topics):
                    self._refreshing |= topics
                    for topic in topics:  # all together, so that they share one survey
                        # No readers are passed, since their own fetches report their errors.
                        requests.create_task(self._refresh_leaders(topic, []))

    def _send_requests(self, requests: asyncio.TaskGroup) -> None:
        now = clock()
        self._failing = {r: state for r, state in self._failing.items() if r in self._buffers.readers}
        behind: defaultdict[Address, list[PartitionReader]] = defaultdict(list)
        caught_up: defaultdict[Address, list[PartitionReader]] = defaultdict(list)
        leaderless: defaultdict[str, list[PartitionReader]] = defaultdict(list)
        # This runs for every reader at every reply, so the usual cases do as little as they can.
        known_leader = self._cluster.known_leader
        for reader in self._buffers.readers_to_fetch():
            if reader in self._failing and self._failing[reader][1] > now:
                continue
            if not (leader := known_leader(reader.topic, reader.partition)):
                leaderless[reader.topic].append(reader)
            elif reader.behind:
                behind[leader].append(reader)
            elif reader not in self._in_flight.get((leader, "tail"), ()):  # as most of a quiet topic's are
                caught_up[leader].append(reader)

        for topic in leaderless.keys() - self._refreshing:
            self._refreshing.add(topic)
            requests.create_task(self._refresh_leaders(topic, leaderless[topic]))
        for leader in behind | caught_up:
            self._start(requests, leader, "tail", caught_up[leader])
            if (leader, "catch-up") in self._in_flight:
                continue
            tail = self._in_flight.get((leader, "tail"), ())
            backlog = behind[leader][: self._max_partitions.get(leader)]
            quiet = [reader for reader in caught_up[leader] if reader not in tail]
            if backlog and quiet:  # or a quiet reader, never being filled, would always go first
                wanted = {(reader.topic, reader.partition) for reader in backlog}
                quiet = [reader for reader in quiet if (reader.topic, reader.partition) not in wanted]
            self._start(requests, leader, "catch-up", sorted(backlog + quiet, key=attrgetter("filled_at")))

    def _start(
        self, requests: asyncio.TaskGroup, leader: Address, slot: str, readers: list[PartitionReader]
    ) -> None:
        # A request names a partition once, so a reader that is elsewhere in it waits for the next.
        asked: _Requested = {}
        if (leader, slot) in self._in_flight:
            return
        for reader in readers:
            if check_identity(reader, self._cluster.views[reader.topic].identity):
                sharing, at = asked.setdefault((reader.topic, reader.partition), ([], reader.fetch_offset))
                if not sharing or (
                    reader.fetch_offset == at and reader.epoch_before(at) == sharing[0].epoch_before(at)
                ):
                    sharing.append(reader)
        if asked:
            self._in_flight[leader, slot] = {reader for sharing, _ in asked.values() for reader in sharing}
            # Made here, so that it has the topic ids against which the readers were just checked.
            requests.create_task(self._fetch(leader, slot, asked, self._request(slot, asked)))

    def _request(self, slot: str, asked: _Requested) -> Fetch:
        topics: defaultdict[str, list[FetchPartition]] = defaultdict(list)
        for (reader, *_), offset in asked.values():
            size = _bytes_to_ask_for(reader)
            epoch = self._cluster.epoch(reader.topic, reader.partition)
            topics[reader.topic].append((reader.partition, epoch, offset, reader.epoch_before(offset), size))
        ids = {topic: self._cluster.views[topic].topic_id for topic in topics}
        return Fetch(topics, ids, self._wait_ms(slot), max(1, min(self._buffers.free, _REPLY_BYTES)))

    def _wait_ms(self, slot: str) -> int:
        return min(_WAIT_MS[slot], self._cluster.broker_wait_ms)

    async def _refresh_leaders(self, topic: str, readers: list[PartitionReader]) -> None:
        failure = None
        try:
            await self._cluster.refresh(topic)
        except EventProcError as error:
            failure = error
        for reader in readers:
            if failure:
                self._failed(reader, failure)
            elif not check_identity(reader, self._cluster.views[topic].identity):
                continue  # a new topic may well lack the partition
            elif not self._cluster.known_leader(topic, reader.partition):
                self._failed(reader, no_leader(topic, reader.partition))
        self._refreshing.remove(topic)
        self._buffers.changed()

    async def _fetch(self, leader: Address, slot: str, asked: _Requested, request: Fetch) -> None:
        sent = clock()
        try:
            code, answers, _ = Fetch.normalize_reply(await self._cluster.pool.send(leader, request, slot))
            check(code, "fetch")
        except EventProcError as error:
            for reader in self._in_flight[leader, slot]:
                # A frozen broker times out long after its partitions have moved to other leaders.
                now_led = self._cluster.views[reader.topic].leaders.get(reader.partition)
                if not now_led or now_led.address in (None, leader):
                    self._failed(reader, error)
                    self._cluster.forget(reader.topic)
        else:
            sizes = [len(answer.data) for answer in answers if answer.data]
            # Not just the time of its arrival: this process may have been frozen with the reply waiting.
            at = sent if sizes else min(clock(), sent + self._wait_ms(slot) / 1000)
            for answer in answers:
                sharing, offset = asked[answer.topic, answer.partition]
                for reader in sharing:
                    if reader.fetch_offset != offset or reader.failure:
                        continue
                    if answer.data or answer.code or answer.epoch_ends_at is not None:
                        await self._accept(leader, reader, answer, at)
                    else:
                        self._answered(leader, reader, answer, at)
            full = sum(sizes) > _REPLY_BYTES // 2
            self._max_partitions[leader] = len(sizes) + max(len(sizes) // 4, 4) if full else None
            # Event Hubs may answer a throttled fetch empty and at once, with no throttle time.
            if not sizes:
                await asyncio.sleep(sent + _MIN_EMPTY_FETCH - clock())
        del self._in_flight[leader, slot]
        self._buffers.changed()

    async def _accept(
        self, leader: Address, reader: PartitionReader, answer: PartitionData, at: float
    ) -> None:
        try:
            if answer.code == OUT_OF_RANGE:
                await self._fail_out_of_range(leader, reader)
                return
            if answer.code:
                check(answer.code, f"read topic {reader.topic!r} partition {reader.partition}")
            if answer.epoch_ends_at is not None:
                self._diverged(reader, answer.epoch_ends_at)
            decode_batches(reader, answer.data, answer.aborted)
        except EventProcError as error:
            self._failed(reader, error)
            self._cluster.forget(reader.topic)
        else:
            self._answered(leader, reader, answer, at)

    def _answered(self, address: Address, reader: PartitionReader, answer: PartitionData, at: float) -> None:
        self._failing.pop(reader, None)
        view = self._cluster.views[reader.topic]
        leader = view.leaders.get(reader.partition)
        if leader is None or leader.address != address:
            return  # it was replaced while it held the request, so its end offset may be stale
        # Allow a call's whole time-out, since a dead broker stays listed until it is fenced.
        if (
            not answer.data
            and view.surveyed_at - leader.confirmed_at > self._cluster.settings.retries.timeout
        ):
            reader.end = None
            reader.report_transient(unconfirmed_leader(address, reader.topic, reader.partition))
            self._failing[reader] = 0, clock() + _LEADERS_MAX_AGE
        else:
            end = answer.last_stable if answer.last_stable >= 0 else reader.end
            reader.note_end(end, min(at, leader.confirmed_at))

    def _diverged(self, reader: PartitionReader, epoch_ends_at: int) -> None:
        if epoch_ends_at < reader.fetch_offset:
            reader.fail(truncated(reader.topic, reader.partition, reader.fetch_offset, epoch_ends_at))
        else:  # a replica that was built after compaction removed all of an epoch has never heard of it
            reader.expect(reader.identity, None)

    async def _fail_out_of_range(self, leader: Address, reader: PartitionReader) -> None:
        topic, partition, offset = reader.topic, reader.partition, reader.fetch_offset
        await self._cluster.require_leader(topic, partition, leader)  # a former leader's log can be short
        first = (await self._offsets_at(topic, [partition], EARLIEST))[partition]
        end = (await self._offsets_at(topic, [partition], LATEST))[partition]
        if reader.fetch_offset != offset:
            return  # the other connection's reply came first, and the reader has moved on
        # Final even if the log has since grown past the offset: what lies there now is other events.
        reader.fail(out_of_range(topic, partition, offset, first, end))

    def _failed(self, reader: PartitionReader, error: EventProcError) -> None:
        failures = self._failing.get(reader, (0, 0.0))[0] + 1
        self._failing[reader] = (failures, clock() + self._cluster.settings.retries.pause(failures))
        slow = isinstance(error.__cause__, TimeoutError)
        if failures > _UNREPORTED_FAILURES or slow or not isinstance(error, TransientError):
            reader.report_transient(error)


def _keep_freed_memory() -> None:
    """glibc gives free memory back to the system once it exceeds twice the largest block ever freed.

    Every reply would then be copied to new pages, which takes a fifth of the time of reading. So a block
    that is larger than a reply is freed here. Its pages are never touched.
    """
    bytes(2 * _REPLY_BYTES)


def _bytes_to_ask_for(reader: PartitionReader) -> int:
    """The broker sends the first partition's first batch whatever its size. Readers take turns at being
    first, so one whose batches exceed its room still moves."""
    size, batch = int(reader.room / reader.inflation), reader.batch_bytes
    if 0 < batch <= size:  # the last batch may go over the room, and a part of it would be thrown away
        size += -size % batch + batch // 8
    return max(1, min(size, _PARTITION_BYTES))
