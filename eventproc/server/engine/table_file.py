"""The last record of each key and window of a table, in SQLite, with the offsets up to which it has them.

It holds only what the topic holds, so it can be deleted at any time.
"""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Any

import msgspec

from eventproc.model.events import EventData, Origin, make_event
from eventproc.model.timing import wall_ms
from eventproc.query.catalog.relations import Relation
from eventproc.query.common.budget import pause
from eventproc.query.sql.formats import UNREADABLE, codec_of
from eventproc.query.sql.names import FromItem
from eventproc.query.sql.steps import RecordReader, UnreadableRecord
from eventproc.streams.records import MAX_AHEAD_MS
from eventproc.streams.state.file import StateFile

#: It is part of a file's name, so a file of another format is never opened.
FORMAT = 1
PAGE_ROWS, _PAGE_BYTES = 500, 4 << 20
#: SQLite gives up the GIL for each statement, and getting it back is slow. It takes at least 999 values.
_ROWS_PER_STATEMENT = 110
#: Producers with different partitioners put a key in two partitions, between which only the time can decide.
_UPSERT = """INSERT INTO rows VALUES {} ON CONFLICT (key, start, end) DO UPDATE SET
    body = excluded.body, raw_key = excluded.raw_key, offset = excluded.offset,
    timestamp = excluded.timestamp, partition = excluded.partition, headers = excluded.headers
    WHERE partition = excluded.partition
    OR (timestamp, partition) < (excluded.timestamp, excluded.partition)"""

#: The key, the window's start and end, and the record's body, key, offset, timestamp, partition and headers.
Row = tuple[Any, ...]


class Progress(msgspec.Struct, frozen=True):
    #: By partition, the next offset to read.
    positions: tuple[int, ...] = ()
    #: When it last had all of the topic, or was empty, in epoch milliseconds.
    current_at: int = 0
    #: The latest timestamp, by which windows expire.
    newest: int = 0
    #: By partition, the offset and timestamp of the last record read. A restored log has another there.
    lasts: dict[int, tuple[int, int]] = {}


class TableFile:
    """Its methods block. Only one thread at a time may write."""

    def __init__(self, relation: Relation, directory: Path | None = None, name: str = "") -> None:
        self._relation, self._file = relation, StateFile(directory, name, spills=True)
        self._reader, self._write_key = RecordReader(FromItem(relation, "")), codec_of(relation).writer()
        self._retention = relation.window.retention if relation.window else None
        self._newest, self._lasts = 0, dict[int, tuple[int, int]]()
        with self._file.transaction() as db:
            db.execute("CREATE TABLE IF NOT EXISTS progress (json)")
            db.execute(
                "CREATE TABLE IF NOT EXISTS rows (key, start, end, body, raw_key, offset, timestamp, "
                "partition, headers, UNIQUE (key, start, end))"
            )
            if self._retention:
                db.execute("CREATE INDEX IF NOT EXISTS ends ON rows (end)")
        found = self._file.rows("SELECT json FROM progress")
        self.progress = msgspec.json.decode(found[0][0], type=Progress) if found else Progress((), wall_ms())
        # Whether a key of four digits is text or a binary number depends on the keys that came before it.
        for (key,) in self._file.rows(
            "SELECT raw_key FROM rows WHERE key < x'ff' ORDER BY key DESC LIMIT 20"
        ):
            with suppress(*UNREADABLE):
                self._reader.key_of(key)

    def rows_of(self, partition: int, events: list[EventData], only: set[bytes] | None = None) -> list[Row]:
        """What a push query would skip is skipped here too."""
        rows, horizon = {}, wall_ms() + MAX_AHEAD_MS
        for number, event in enumerate(events):
            if not number % 100:
                pause()
            if event.key is None:
                continue
            try:
                keys, bounds = self._reader.key_of(event.key)
                primary_key = self._write_key(keys) or b"", *(bounds or (0, 0))
            except UNREADABLE:
                continue
            is_wanted = only is None or primary_key[0] in only
            if not (is_wanted or (self._retention and event.timestamp > self._newest)):
                continue
            values = None if event.body is None else self._reader.decode(event.body)
            if type(values) is UnreadableRecord:
                continue
            if is_wanted:
                body = None if values is None else event.body
                headers = _pack(event.raw_headers) if event.raw_headers else None
                rows[primary_key] = body, event.key, event.offset, event.timestamp, partition, headers
            # A row from a wrong clock must not expire all the others.
            if self._retention and max(event.timestamp, bounds[0] if bounds else 0) <= horizon:
                self._newest = max(self._newest, event.timestamp)
        self._lasts[partition] = events[-1].offset, events[-1].timestamp
        return [(*primary_key, *row) for primary_key, row in rows.items()]

    def write(self, rows: list[Row], positions: Sequence[int], current_at: int) -> None:
        newest, lasts = max(self._newest, self.progress.newest), self.progress.lasts | self._lasts
        progress = Progress(tuple(positions), current_at, newest, lasts)
        rows.sort(key=itemgetter(0))  # which keeps the order of each key's rows
        with self._file.lock:
            with self._file.transaction() as db:
                for at in range(0, len(rows), _ROWS_PER_STATEMENT):
                    some = rows[at : at + _ROWS_PER_STATEMENT]
                    marks = ", ".join(["(?, ?, ?, ?, ?, ?, ?, ?, ?)"] * len(some))
                    db.execute(_UPSERT.format(marks), [*itertools.chain.from_iterable(some)])
                    # A deletion has to outlast a row in another partition. Windows are all placed alike.
                    deleted = [row[0] for row in some if row[3] is None]
                    if deleted and (self._relation.window or len(positions) == 1):
                        marks = ", ".join("?" * len(deleted))
                        db.execute(f"DELETE FROM rows WHERE key IN ({marks}) AND body IS NULL", deleted)
                if self._retention:
                    db.execute("DELETE FROM rows WHERE end < ?", (progress.newest - self._retention,))
                db.execute("DELETE FROM progress")
                db.execute("INSERT INTO progress VALUES (?)", (msgspec.json.encode(progress),))
            self.progress = progress

    def excerpt(self, keys: list[bytes]) -> "TableFile":
        """Return a temporary file with the rows of these keys, and the same progress."""
        excerpt = TableFile(self._relation)
        excerpt._reader = self._reader
        with self._file.lock:
            excerpt.progress = progress = self.progress
            for at in range(0, len(keys), _ROWS_PER_STATEMENT):
                some = tuple(keys[at : at + _ROWS_PER_STATEMENT])
                rows = self._file.rows(
                    f"SELECT * FROM rows WHERE key IN ({', '.join('?' * len(some))})", some
                )
                excerpt.write(rows, progress.positions, progress.current_at)
        return excerpt

    def page(
        self, key: bytes | None, after: Sequence[Any], floors: Sequence[int]
    ) -> tuple[list[EventData], Sequence[Any]]:
        """Return the next records, from each partition's floor on, and where to go on if there are more."""
        only, values = ("", ()) if key is None else ("AND key <= ?", (key,))
        events, size, topic = [], 0, self._relation.topic
        with self._file.transaction() as db:
            query = f"SELECT * FROM rows WHERE (key, start, end) > (?, ?, ?) {only} ORDER BY 1, 2, 3"
            for count, row in enumerate(cursor := db.execute(query, (*after, *values)), 1):
                body, raw_key, offset, timestamp, partition, headers = row[3:]
                if body is not None and (partition >= len(floors) or offset >= floors[partition]):
                    origin = Origin(topic, str(partition))
                    events.append(make_event(body, raw_key, offset, timestamp, _unpack(headers), origin))
                    size += len(body)
                if count == PAGE_ROWS or size > _PAGE_BYTES:
                    cursor.close()
                    return events, row[:3]
        return events, ()

    def drop_before(self, floors: Sequence[int]) -> None:
        cases = " ".join(f"WHEN {number:d} THEN {floor:d}" for number, floor in enumerate(floors))
        self._file.rows(f"DELETE FROM rows WHERE offset < CASE partition {cases} END")

    def close(self) -> None:
        self._file.close()


_pack = msgspec.msgpack.encode


def _unpack(headers: bytes | None) -> Any:
    return tuple(map(tuple, msgspec.msgpack.decode(headers))) if headers else ()
