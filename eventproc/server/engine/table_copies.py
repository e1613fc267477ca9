"""Answers pull queries on tables.

A server keeps a copy of a table's topic in its state directory, and reads what the copy lacks before each
answer. So any server gives all that was committed before the request, and none needs another to be alive.

A scan waits until the copy has caught up. A look-up never does: it takes its keys' rows from the copy, and
searches the rest of the topic for those keys alone, which is many times faster than copying it.
"""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from eventproc.model.errors import EventProcError, PositionError, summary
from eventproc.model.registry.client import catalog_of
from eventproc.model.timing import clock, wall_ms
from eventproc.query.catalog.relations import Relation
from eventproc.server.engine.backend import Backend
from eventproc.server.engine.lookup_keys import sieve
from eventproc.server.engine.open_queries import OpenQuery
from eventproc.server.engine.schema_waits import with_schemas
from eventproc.server.engine.table_file import FORMAT, Row, TableFile
from eventproc.server.engine.transient import Batches, Pipeline
from eventproc.server.engine.turns import Share
from eventproc.streams.errors import LocalStateError
from eventproc.streams.state.file import SUFFIX, StateFile

#: In seconds. A copy that has lagged for longer is built again, well within the day for which a compacted
#: topic keeps a tombstone. The copy of a small table is closed after as long without use.
_MAX_AGE, _REFRESH = 3600.0, 600.0
#: A table is copied before anyone asks once its topic has this many offsets. A look-up searches fewer itself.
_LARGE = 50_000
#: The lag, in offsets, at which a copy catches up: after a look-up, and with none.
_LAG_IN_USE, _LAG = 200, 20_000
_WRITE_ROWS, _WRITE_BYTES = 10_000, 4 << 20
#: For how many seconds in all one catch-up stands back for look-ups that search far.
_COURTESY = 3.0


@dataclass
class _Shared:
    """What a server's copies know of each other."""

    #: The long searches that are under way.
    searches: set[object] = field(default_factory=set)
    #: By table, when to try again after its copy could not be written. It would keep the disk full.
    retry_at: dict[str, float] = field(default_factory=dict)


class TableCopy:
    def __init__(self, backend: Backend, relation: Relation, identity: str | None, shared: _Shared) -> None:
        self.relation, self.identity, self.users, self.used_at = relation, identity, 0, -_MAX_AGE
        self.opened_at, self.is_lost, self.is_large = clock(), False, False
        # A copy that has left out records is not used once they are wanted.
        registry = relation.value_options.registry or relation.key_options.registry
        skipped = sorted(catalog_of(registry).skipped_ids) if registry else []
        contents = FORMAT, relation.with_registry(None), identity, *skipped
        self.name = f"{_digest(relation.name)}-{_digest(contents)}"
        self._backend, self._share = backend, backend.turns.share(can_abandon=False)
        #: Rows before these offsets had been deleted from the topic when it came into use.
        self._floors: Sequence[int] = ()
        self._dropped: Sequence[int] = ()
        self._lock, self._opening = asyncio.Lock(), asyncio.Lock()
        self._searches, self._retry_at = shared.searches, shared.retry_at
        self._is_verified = False
        self._file: TableFile | None = None
        self._task: asyncio.Task[None] | None = None

    @property
    def file(self) -> TableFile:
        assert self._file
        return self._file

    async def check(self, ends: Sequence[int]) -> None:
        """Open it, and raise PositionError if it cannot be brought up to these ends."""
        async with self._opening:
            if not self._file:
                await self._share.run(self._open)
            if not self._is_verified:
                await self._verify(ends)
                self._is_verified = True
        positions, age = self.file.progress.positions, (wall_ms() - self.file.progress.current_at) / 1000
        if self._lock.locked():
            return
        if any(at > end for at, end in zip(positions, ends, strict=False)):
            # Either it has caught up since `ends` were read, or the log has been restored from a backup.
            ends = await self._backend.offsets(self.relation.topic, latest=True)
            if any(at > end for at, end in zip(positions, ends, strict=False)):
                raise PositionError("the copy of the table is ahead of its topic")
        if positions and self.lag(ends) and not 0 <= age + _REFRESH <= _MAX_AGE + _REFRESH:
            raise PositionError("the copy of the table may lack a deletion")

    def lag(self, ends: Sequence[int]) -> int:
        positions = self.file.progress.positions
        return sum(max(0, end - at) for at, end in zip(positions, ends, strict=False)) + sum(
            ends[len(positions) :]
        )

    async def prepare(self, keys: list[bytes] | None, share: Share) -> TableFile:
        """Return a file that has caught up, at least for `keys`. Close it unless it is `self.file`."""
        backend, topic = self._backend, self.relation.topic
        await self.check(ends := await backend.offsets(topic, latest=True))
        if clock() > self.used_at + _MAX_AGE or self.used_at < self.opened_at:
            self._floors = await backend.offsets(topic, latest=False)
        self.used_at = clock()
        if not (lag := self.lag(ends)):
            return self.file
        if keys is None:
            await self.catch_up(ends)
            return self.file
        excerpt = await share.run(self.file.excerpt, keys)
        if lag > _LARGE:
            self._searches.add(excerpt)
        try:
            await self._read(excerpt, ends, share, keys)
        except BaseException:
            share.submit(excerpt.close)
            raise
        finally:
            self._searches.discard(excerpt)
        if lag > _LAG_IN_USE:
            self.catch_up_soon()
        return excerpt

    async def batches(
        self, file: TableFile, keys: list[bytes] | None, pipeline: Pipeline, query: OpenQuery
    ) -> Batches:
        await pipeline.assign({self.relation.topic: [0]})
        for key in [None] if keys is None else keys:
            after: Sequence[Any] = (key or b"", -1, -1)
            while after and not query.ended:
                pipeline.engine.inputs[0].events, after = await pipeline.share.run(
                    file.page, key, after, self._floors
                )
                while pipeline.ready:
                    if rows := await pipeline.process():
                        yield rows

    async def catch_up(self, ends: Sequence[int]) -> None:
        async with self._lock:
            await self._read(self.file, ends, self._share)

    def catch_up_soon(self) -> None:
        is_running = self._task and not self._task.done()
        if not (is_running or self.is_lost or clock() < self._retry_at.get(self.relation.name, 0)):
            self._task = asyncio.create_task(self._keep_up(), name="eventproc-table")

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        await self._share.run(self._close)

    def _open(self) -> None:
        # On a broker without topic ids, a topic that was made again could not be told from the first.
        has_id = "/" in (self.identity or "") or not self._backend.log.has_groups
        directory = _directory(self._backend) if has_id else None
        self._file = self._file or TableFile(self.relation, directory, self.name)

    def _close(self) -> None:
        if self._file:
            self._file.close()
        if self.is_lost and (directory := _directory(self._backend)):
            for path in directory.glob(f"{self.name}.*{SUFFIX}"):
                _empty(path)

    async def _verify(self, ends: Sequence[int]) -> None:
        """A log that was restored from a backup keeps its identity, and can grow past the copy again."""
        if not (lasts := self.file.progress.lasts):
            return
        starts = await self._backend.offsets(self.relation.topic, latest=False)
        stops = list(starts)
        for number, (first, end) in enumerate(zip(stops, ends, strict=False)):
            if number in lasts and first <= (offset := lasts[number][0]) < end:
                starts[number], stops[number] = offset, offset + 1
        async with aclosing(self._backend.read_range(self.relation.topic, starts, stops)) as batches:
            async for number, events, _ in batches:  # there is none if compaction has removed it
                if events and events[0].timestamp != lasts[number][1]:
                    raise PositionError("the copy of the table has records that its topic has lost")

    async def _keep_up(self) -> None:
        backend, topic = self._backend, self.relation.topic
        try:
            await self.catch_up(await backend.offsets(topic, latest=True))
            if clock() > max(self.used_at, self.opened_at) + _MAX_AGE:
                firsts = await backend.offsets(topic, latest=False)
                if any(firsts) and firsts != self._dropped:
                    await self._share.run(self.file.drop_before, firsts)
                    self._dropped = firsts
        except PositionError:
            self.is_lost = True
        except LocalStateError as error:
            self.is_lost, self._retry_at[self.relation.name] = True, clock() + _REFRESH
            backend.logger.warning("cannot copy a table", table=self.relation.name, error=summary(error))
        except EventProcError:  # it is tried again, and a query on the table says what is wrong
            pass

    async def _read(
        self, file: TableFile, ends: Sequence[int], share: Share, keys: list[bytes] | None = None
    ) -> None:
        """Bring the file up to `ends`, with all records or with those of `keys`."""
        backend, relation, began = self._backend, self.relation, wall_ms()
        # By a call, which comes after any write of a catch-up that was cancelled.
        progress = await share.run(lambda: file.progress) if keys is None else file.progress
        positions, rows, size, courtesy = list(progress.positions), list[Row](), 0, _COURTESY
        if len(positions) < len(ends):
            positions += (await backend.offsets(relation.topic, latest=False))[len(positions) :]
        only, sift = (None, None) if keys is None else (set(keys), sieve(relation, keys))
        starts = positions[: len(ends)]
        async with aclosing(backend.read_range(relation.topic, starts, ends, sift)) as batches:
            async for partition, events, position in batches:
                if events:
                    rows += (added := await with_schemas(share, file.rows_of, partition, events, only))
                    size += sum(len(row[3] or b"") for row in added)
                else:
                    await asyncio.sleep(0)
                positions[partition] = position
                if len(rows) >= _WRITE_ROWS or size > _WRITE_BYTES:
                    await share.run(file.write, rows, tuple(positions), progress.current_at)
                    rows, size = [], 0
                while keys is None and self._searches and (courtesy := courtesy - 0.05) > 0:
                    await asyncio.sleep(0.05)
        # A very large table would be too old as soon as it was copied.
        await share.run(file.write, rows, positions, max(began, wall_ms() - int(_MAX_AGE * 500)))


class TableCopies:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._copies: dict[Relation, TableCopy] = {}
        self._outdated: list[TableCopy] = []
        self._shared = _Shared()
        #: The names of the tables and the copies for which old files were last emptied.
        self._swept: object = None

    @asynccontextmanager
    async def reading(
        self, relation: Relation, keys: list[bytes] | None, pipeline: Pipeline, query: OpenQuery
    ) -> AsyncIterator[Batches]:
        """Give the query's rows, from all that the topic has now."""
        for is_retry in False, True:
            copy = await self._copy_of(relation)
            copy.users += 1
            try:
                try:
                    file = await copy.prepare(keys, pipeline.share)
                except (PositionError, LocalStateError):  # the log no longer has its offsets, so rebuild it
                    copy.is_lost = True
                    if is_retry:
                        raise
                    continue
                try:
                    yield copy.batches(file, keys, pipeline, query)
                    return
                except LocalStateError:
                    copy.is_lost = True
                    raise
                finally:
                    if file is not copy.file:
                        pipeline.share.submit(file.close)
            finally:
                copy.users -= 1

    async def keep_up(self) -> None:
        """Copy the large tables before they are asked for, and drop the copies that are no longer needed."""
        backend = self._backend
        relations = backend.commands.state.relations
        for relation, copy in list(self._copies.items()):
            is_unused = not copy.users and clock() > max(copy.used_at, copy.opened_at) + _MAX_AGE
            stored = relations.get(relation.name)
            is_changed = not stored or msgspec.structs.replace(
                stored, columns=relation.columns
            ) != relation.with_registry(None)
            copy.is_lost |= is_changed
            if copy.is_lost or (is_unused and not copy.is_large):
                self._outdated.append(self._copies.pop(relation))
        await self._close_outdated()
        await self._sweep({_digest(name) for name in relations})
        if not (tables := [each for each in relations.values() if each.kind == "TABLE"]):
            return
        counts = await backend.log.topics()
        found = await backend.log.ends(
            {it.topic: range(counts[it.topic]) for it in tables if it.topic in counts}
        )
        copies = {relation.name: copy for relation, copy in self._copies.items()}
        for table in tables:
            ends = [end for _, end in sorted(found.get(table.topic, {}).items())]
            if table.name in copies or sum(ends) >= _LARGE:
                with suppress(EventProcError):  # a query on it will say what is wrong
                    await self._keep_one_up(copies.get(table.name), table, ends)

    async def close(self) -> None:
        copies, self._outdated, self._copies = [*self._outdated, *self._copies.values()], [], {}
        for copy in copies:
            await copy.close()

    async def _keep_one_up(self, copy: TableCopy | None, table: Relation, ends: list[int]) -> None:
        backend = self._backend
        copy = copy or await self._copy_of(await backend.blocking(backend.with_columns, table))
        copy.is_large, copy.users = sum(ends) >= _LARGE, copy.users + 1
        try:
            await copy.check(ends)
            is_due = copy.lag(ends) > _LAG or wall_ms() > copy.file.progress.current_at + _REFRESH * 1000
            if is_due and await self._copy_of(copy.relation) is copy:  # the topic may have been made again
                copy.catch_up_soon()
        except PositionError:
            copy.is_lost = True
        finally:
            copy.users -= 1

    async def _copy_of(self, relation: Relation) -> TableCopy:
        identity = (await self._backend.log.describe(relation.topic)).identity
        if (old := self._copies.get(relation)) and (old.identity != identity or old.is_lost):
            old.is_lost = True
            self._outdated.append(self._copies.pop(relation))
            await self._close_outdated()  # so that the new copy can have its file
        if relation not in self._copies:
            self._copies[relation] = TableCopy(self._backend, relation, identity, self._shared)
        return self._copies[relation]

    async def _close_outdated(self) -> None:
        while copy := next((each for each in self._outdated if not each.users), None):
            self._outdated.remove(copy)
            await copy.close()

    async def _sweep(self, tables: set[str]) -> None:
        names = {copy.name for copy in self._copies.values()}
        wanted = tables, names, len(self._outdated)
        if (directory := _directory(self._backend)) and wanted != self._swept:
            await self._backend.blocking(_empty_old_files, directory, tables, names)
            self._swept = wanted


def _empty_old_files(directory: Path, tables: set[str], names: set[str]) -> None:
    """Those of tables that are gone, and those that another copy has replaced."""
    replaced = {name.partition("-")[0] for name in names}
    for path in directory.glob(f"*{SUFFIX}"):
        table, name = path.name.partition("-")[0], path.name.partition(".")[0]
        if table not in tables or (table in replaced and name not in names):
            _empty(path)


def _empty(path: Path) -> None:
    """A file that is in use is locked, and stays as it is."""
    with suppress(OSError, LocalStateError), closing(StateFile()) as file:
        if path.stat().st_size:
            file.truncate(path)


def _directory(backend: Backend) -> Path | None:
    return backend.settings.state_dir / "eventproc-tables" if backend.settings.state_dir else None


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:16]
