"""Opens a task's stores and the global tables, and restores each from its topic."""

import asyncio
import heapq
import itertools
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from eventproc.core.worker.failure_policy import MAX_PAUSE, caused_by
from eventproc.core.worker.start_positions import offset_ranges
from eventproc.logs.base import TOMBSTONE_RETENTION
from eventproc.logs.buffers import PartitionReader, wait_for_event
from eventproc.logs.sampling import sample
from eventproc.model.errors import LogError, RegistryError, SchemaPendingError, UnknownSchemaError
from eventproc.model.events import EventData
from eventproc.model.serde import schemas_of
from eventproc.model.serde_forms import format_name, respeller
from eventproc.model.timing import doubling_pause
from eventproc.streams.planning.graph import LookUp, StoreSpec
from eventproc.streams.runtime.changelog_ends import ChangelogEnds
from eventproc.streams.runtime.run_context import StreamsRunContext
from eventproc.streams.runtime.schema_waits import fetch_failure
from eventproc.streams.state.file import StateFile, empty_old_copies
from eventproc.streams.state.store import Store

_CHUNK = 10_000
#: An older copy may have missed a deletion whose tombstone has since been compacted away.
_MAX_COPY_AGE = TOMBSTONE_RETENTION / 2
_FREE_EVERY = 3600
_FIRST_RETRY = 1.0
#: The header with which an operator withdraws a global table's key whose schema the registry lacks.
_SKIP_HEADER = "eventproc.skip"
#: About what a restore reads in a second, and the fewest bytes that an entry takes in a state file.
_RECORDS_PER_SECOND, _BYTES_PER_SECOND, _MIN_ENTRY = 100_000, 50e6, 32
#: A log is compacted once it has doubled, and never in its last segment, which holds about this many records.
_GROWTH, _UNCOMPACTED = 2, 1_000_000


async def free_expired_copies(run: StreamsRunContext, directory: Path) -> None:
    """Every hour, empty the local state files that are too old to use, such as those of moved tasks."""
    while True:
        await run.thread.run(empty_old_copies, directory, _MAX_COPY_AGE)
        await asyncio.sleep(_FREE_EVERY)


class Restorer:
    """Brings a store up to date with its topic: a changelog, or a global table's own."""

    def __init__(self, run: StreamsRunContext, topic: str, store: Store) -> None:
        self._run = run
        self._topic = topic
        self._store = store
        self._wake = asyncio.Event()
        self._readers: dict[int, PartitionReader] = {}
        self._missing: dict[int, range] = {}
        self._prepared_at = time.time()

    @property
    def total(self) -> int:
        """How many offsets there were to read at the start."""
        return sum(map(len, self._missing.values()))

    @property
    def left(self) -> int:
        return sum(
            max(0, span.stop - self._position(n)) if n in self._readers else len(span)
            for n, span in self._missing.items()
        )

    @property
    def read_error(self) -> Exception | None:
        return next(
            (reader.transient_error for reader in list(self._readers.values()) if reader.transient_error),
            None,
        )

    async def prepare(self, ranges: Mapping[int, range]) -> None:
        """Find which of these offsets the store lacks. Empty it first, unless it is a recent copy of them."""
        run, progress, identity = self._run, self._store.table.progress, self._identity()
        if not (
            progress.identity == identity
            and abs(time.time() - progress.current_at) < _MAX_COPY_AGE
            and all(
                n in ranges and ranges[n].start <= at <= ranges[n].stop for n, at in progress.offsets.items()
            )
            and all(n in ranges and at <= ranges[n].stop for n, at in progress.deleted_until.items())
        ):
            await run.thread.run(self._store.reset, identity)
        offsets = self._store.table.progress.offsets
        self._missing = {n: range(offsets.get(n, whole.start), whole.stop) for n, whole in ranges.items()}

    async def catch_up(self) -> None:
        for number, span in self._missing.items():
            if span:
                self._open(number, span.start)
        while self.left:
            await self._read_some()
        self._store.table.progress.current_at = self._prepared_at

    async def follow(self) -> None:
        """Keep reading for ever, including partitions that are added."""
        connected_at = time.time()
        while True:
            for number in range(self._run.topics.counts[self._topic]):
                if number not in self._readers:
                    self._open(number, self._missing[number].stop if number in self._missing else 0)
            await self._read_some()
            if (now := time.time()) - connected_at > _MAX_COPY_AGE:
                raise LogError(
                    f"the global table of {self._topic!r} has been out of touch for so long that it may have "
                    "missed deletions; start this worker again"
                )
            if not self.read_error:
                connected_at = now
                if all(reader.position == reader.end for reader in self._readers.values()):
                    self._store.table.progress.current_at = now

    def close(self) -> None:
        for reader in self._readers.values():
            reader.close()

    def _identity(self) -> str:
        """The incarnation stands in where a broker has no ids for its topics."""
        run = self._run
        return f"{run.topics.info[self._topic].identity} {run.manifest and run.manifest.incarnation}"

    def _position(self, partition: int) -> int:
        return self._readers[partition].position

    def _open(self, partition: int, offset: int) -> None:
        reader = self._readers[partition] = self._run.log.read(self._topic, partition, offset, self._wake)
        reader.expect(self._run.topics.info[self._topic].identity, None)

    async def _read_some(self) -> None:
        moved = False
        for number, reader in self._readers.items():
            before, events = reader.position, reader.take(_CHUNK)
            if reader.position > before:
                moved = True
                await self._run.thread.run(self._apply, events, number, reader.position)
            elif reader.failure:
                raise reader.failure
        if not moved:
            await wait_for_event(self._wake, self._run.settings.interval)

    def _apply(self, events: list[EventData], partition: int, position: int) -> None:
        self._store.apply_restored(
            {each.key: each.body for each in events if each.key is not None}, {partition: position}
        )


class GlobalRestorer(Restorer):
    """Merges a global table's partitions by timestamp, so that each key ends up with its latest row.

    A key is in several partitions if its producers differ in their partitioners, or in how they spell it.
    """

    def __init__(self, run: StreamsRunContext, spec: StoreSpec) -> None:
        assert spec.global_topic and spec.global_keys and spec.global_values
        super().__init__(run, spec.global_topic, run.global_stores[spec])
        self._respell = respeller(spec.global_keys, run.topics.keys)
        self._stored_as = f" as {format_name(spec.partitioned_by)}" if schemas_of(spec.global_keys) else ""
        self._value_schemas = schemas_of(spec.global_values)
        self._registry_error: Exception | None = None
        #: The record whose key was last being read, and the keys of its batch that an operator has withdrawn.
        self._reading: EventData | None = None
        self._withdrawn: set[bytes | None] = set()
        self._taken: defaultdict[int, deque[EventData]] = defaultdict(deque)

    @property
    def read_error(self) -> Exception | None:
        return self._registry_error or super().read_error

    def _identity(self) -> str:
        """A copy from the first release has the keys as their producers spelled them."""
        return super()._identity() + " respelled" * bool(self._respell) + self._stored_as

    def _position(self, partition: int) -> int:
        with suppress(IndexError):  # `status()` asks from any thread
            return self._taken.get(partition, deque())[0].offset
        return super()._position(partition)

    async def _read_some(self) -> None:
        before = {number: self._position(number) for number in self._readers}
        for number, reader in self._readers.items():
            if not (taken := self._taken[number]):
                taken.extend(reader.take(_CHUNK))
                if reader.failure and reader.position == before[number]:
                    raise reader.failure
        events = self._in_time_order()
        if (after := {number: self._position(number) for number in self._readers}) != before:
            if self._value_schemas:  # ahead of the lookups, which decode the values
                self._value_schemas.prefetch(each.body for each in events)
            await self._apply_patiently(events, after)
        else:
            await wait_for_event(self._wake, self._run.settings.interval)

    async def _apply_patiently(self, events: list[EventData], positions: Mapping[int, int]) -> None:
        """Wait for the registry, since a row whose key cannot be read yet would be missing from joins."""
        attempts = itertools.count(1)
        while True:
            try:
                await self._run.thread.run(self._apply_merged, events, positions)
            except RegistryError as error:
                pending = caused_by(error, SchemaPendingError)
                if failure := await fetch_failure(pending) if pending else error:
                    if isinstance(failure, UnknownSchemaError) and (event := self._reading):
                        if await self._is_withdrawn(event):
                            self._withdrawn.add(event.key)
                            continue
                        failure.add_note(
                            f"at offset {event.offset} of topic {self._topic!r} partition "
                            f"{event.partition_id}. To pass the key {(event.key or b'').hex()} (in hex), "
                            f"send it to that partition with a null body and the header {_SKIP_HEADER!r}"
                        )
                    self._registry_error = failure
                    what = f"cannot read a key of the global table of {self._topic!r}, and it is tried again"
                    self._run.reporter.report(failure, None, what)
                    await asyncio.sleep(doubling_pause(_FIRST_RETRY, next(attempts), MAX_PAUSE))
            else:
                self._registry_error, self._withdrawn = None, set()
                return

    async def _is_withdrawn(self, event: EventData) -> bool:
        """A plain tombstone is not enough: it may delete a row that was written under another id."""
        log, number = self._run.log, int(event.partition_id)
        with suppress(LogError):  # it is tried again
            end = (await offset_ranges(log, self._topic, [number]))[number].stop
            for stop in range(end, event.offset, -_CHUNK):
                found = await sample(
                    log, self._topic, [(number, range(max(event.offset, stop - _CHUNK), stop))]
                )
                if any(
                    it.key == event.key and it.body is None and _SKIP_HEADER in it.headers for it in found
                ):
                    return True
        return False

    def _in_time_order(self) -> list[EventData]:
        """Remove the events before which no partition can have an earlier one."""
        taken, events = self._taken, list[EventData]()
        unread = {
            number
            for number, reader in self._readers.items()
            if reader.position < max(reader.end or 0, self._missing.get(number, range(0)).stop)
        }
        heads = sorted((each[0].timestamp, number) for number, each in taken.items() if each)
        if not all(taken[number] for number in unread):
            return events
        while heads:
            number = heapq.heappop(heads)[1]
            events.append(taken[number].popleft())
            if taken[number]:
                heapq.heappush(heads, (taken[number][0].timestamp, number))
            elif number in unread:
                break
        return events

    def _apply_merged(self, events: list[EventData], positions: Mapping[int, int]) -> None:
        latest, respell = dict[bytes, EventData](), self._respell
        for each in events:
            if each.key is not None and each.key not in self._withdrawn:
                self._reading = each
                known = latest.setdefault(key := respell(each.key) if respell else each.key, each)
                if known.partition_id == each.partition_id or known.timestamp <= each.timestamp:
                    latest[key] = each
        self._store.apply_restored({key: each.body for key, each in latest.items()}, positions)


class GlobalTables:
    """This worker's copies of the global tables."""

    def __init__(self, run: StreamsRunContext) -> None:
        self.restorers: list[Restorer] = []
        self._run = run
        self._file: StateFile | None = None

    async def open(self) -> None:
        run = self._run
        if run.plan.globals:
            await run.thread.run(self._open)
        for spec, topic in run.plan.globals.items():
            self.restorers.append(restorer := GlobalRestorer(run, spec))
            await restorer.prepare(await offset_ranges(run.log, topic, range(run.topics.counts[topic])))

    async def keep_current(self) -> None:
        """Raises if a topic can no longer be followed, since joins with a stale table would be wrong."""
        following: list[asyncio.Task[None]] = []
        try:
            for restorer in self.restorers:
                await restorer.catch_up()
                following.append(asyncio.create_task(restorer.follow(), name="eventproc"))
            self._run.globals_ready.set()
            await asyncio.gather(*following)
        finally:
            for task in following:
                task.cancel()
            await asyncio.gather(*following, return_exceptions=True)

    async def close(self) -> None:
        if self._file:
            await self._run.thread.run(self._file.close)

    def _open(self) -> None:
        run = self._run
        self._file = StateFile(None if run.plan.transient else run.settings.state_dir, "global")
        for spec in run.plan.globals:
            run.global_stores[spec] = Store(self._file.table(run.plan.store_names[spec]), run.budget)
        run.budget.stores += len(run.global_stores)
        self._file.drop_other_tables()


class TaskState:
    """One task's stores."""

    def __init__(self, run: StreamsRunContext, task: int) -> None:
        self.stores: dict[StoreSpec, Store] = {}
        #: Those of the last restore.
        self.restorers: list[Restorer] = []
        #: Whether the stores hold all that has been committed.
        self.ready = False
        #: For how long the task's records, ticks and writes of state have kept the work thread.
        self.work_seconds = 0.0
        #: The part of that in which its records and ticks used no CPU.
        self.blocked_seconds = 0.0
        self._run = run
        self._task = task
        self._file: StateFile | None = None

    async def restore(self, ends: ChangelogEnds) -> None:
        run = self._run
        self.ready, self.restorers = False, []
        if run.plan.local_stores:
            await run.thread.run(self._open)
        restorers = []
        for spec, topic in run.plan.changelogs.items():
            if store := self.stores.get(spec):
                restorers.append(restorer := Restorer(run, topic, store))
                # Before `prepare`, which would discard a local copy that reaches past a short changelog.
                offsets = await ends.offsets_to_restore(topic)
                await restorer.prepare({self._task: offsets})
                if not store.table.progress.offsets:
                    ends.check_start(topic, offsets.start)
                # The next commits build on all of it, also on what a former owner wrote and did not record.
                ends.advance(topic, offsets.stop)
        self.restorers = restorers
        for restorer in restorers:
            try:
                await restorer.catch_up()
            finally:
                restorer.close()
        self.ready = True

    def restore_seconds(self) -> float:
        """Estimate how long a worker without a copy would restore. Offsets alone would ignore compaction."""
        file, stores = self._file, self.stores
        size = _GROWTH * file.size if file else 0
        ends = [each.table.progress.offsets.get(self._task, 0) for each in stores.values()]
        records = min(sum(ends), sum(min(end, _UNCOMPACTED) for end in ends) + size / _MIN_ENTRY)
        return max(records / _RECORDS_PER_SECOND, size / _BYTES_PER_SECOND)

    async def close(self, current_at: float = 0.0) -> None:
        """`current_at` is a time at which the stores were known to be up to date."""
        self.ready = False
        if self._run.plan.local_stores:
            await self._run.thread.run(self._close, current_at)

    # The rest is for the work thread.

    def roll_back(self) -> None:
        for store in self.stores.values():
            store.roll_back()

    def _open(self) -> None:
        run, plan = self._run, self._run.plan
        if self._file is None:
            specs = [
                spec
                for spec in plan.local_stores
                if plan.transient or self._task < run.topics.counts[plan.changelogs[spec]]
            ]
            # A table is read ahead of the stream that joins it, so its versions grow with its backlog.
            spills = any(isinstance(node, LookUp) for node in plan.nodes)
            directory = None if plan.transient else run.settings.state_dir
            self._file = StateFile(directory, f"task-{self._task}", spills=spills)
            self.stores = {
                spec: Store(self._file.table(plan.store_names[spec]), run.budget) for spec in specs
            }
            run.budget.stores += len(specs)
            self._file.drop_other_tables()
        self.roll_back()

    def _close(self, current_at: float) -> None:
        file, stores, self._file, self.stores = self._file, self.stores, None, {}
        self._run.budget.stores -= len(stores)
        for progress in (store.table.progress for store in stores.values()):
            progress.current_at = max(progress.current_at, current_at)
        if file:
            file.close()
