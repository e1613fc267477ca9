"""The embedded log's SQLite database. Every call blocks."""

import os
import sqlite3
import threading
import time
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple

import msgspec

from eventproc.logs.base import EARLIEST, LATEST, TopicInfo, no_such_partition, topic_exists, topic_not_found
from eventproc.logs.layout import ADD_BATCH, FILE_NAME, busy, prepare
from eventproc.logs.packing import ROW_OVERHEAD, Row, first_at, pack
from eventproc.model.errors import ConfigurationError, LogError
from eventproc.model.events import EventData

_ROWS = "SELECT first_offset, next_offset, max_timestamp, data FROM batches WHERE topic = ? AND number = ?"


class Look(NamedTuple):
    identity: str
    #: The first offset and the end of every partition.
    bounds: dict[int, tuple[int, int]]
    rows: list[list[Row]]


class Database:
    """One connection, opened on first use. With no directory, the data lives in memory."""

    def __init__(self, name: str, directory: str | None, timeout: float) -> None:
        self._name = name
        self._directory = directory
        self._timeout = timeout
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None

    def describe(self, topic: str) -> TopicInfo:
        with self._transaction(topic) as db:
            topic_id, identity = self._topic(db, topic)
            return TopicInfo(self._count(db, topic_id), identity)

    def topics(self) -> dict[str, int]:
        if self._directory is not None and not os.path.exists(os.path.join(self._directory, FILE_NAME)):
            raise ConfigurationError(
                f"there is no log at {self._name}: check the path, or create a topic there"
            )
        with self._transaction("") as db:
            return dict(
                db.execute("SELECT name, count(*) FROM topics JOIN partitions ON topic = id GROUP BY id")
            )

    def create_topic(self, topic: str, partitions: int) -> None:
        with self._transaction(topic, write=True, create=True) as db:
            added = db.execute(
                "INSERT OR IGNORE INTO topics (name, identity) VALUES (?, ?)", (topic, uuid.uuid4().hex)
            )
            if not added.rowcount:
                raise topic_exists(topic, self._name)
            rows = ((added.lastrowid, number) for number in range(partitions))
            db.executemany("INSERT INTO partitions VALUES (?, ?, 0, 0)", rows)

    def append(self, topic: str, events: Mapping[int, Sequence[EventData]]) -> None:
        with self._transaction(topic, write=True) as db:
            topic_id, _ = self._topic(db, topic)
            now = time.time_ns() // 1_000_000
            for number, batch in events.items():
                _, end = self._bounds(db, topic, topic_id, number)
                db.executemany(ADD_BATCH, ((topic_id, number, *row) for row in pack(batch, end, now)))
                db.execute(
                    "UPDATE partitions SET next_offset = ? WHERE topic = ? AND number = ?",
                    (end + len(batch), topic_id, number),
                )

    def offsets_at(self, topic: str, partitions: Collection[int], timestamp: int) -> dict[int, int]:
        with self._transaction(topic) as db:
            topic_id, _ = self._topic(db, topic)
            offsets = {}
            for number in partitions:
                first, end = self._bounds(db, topic, topic_id, number)
                if timestamp in (EARLIEST, LATEST):
                    offsets[number] = first if timestamp == EARLIEST else end
                    continue
                found = db.execute(
                    f"{_ROWS} AND max_timestamp >= ? ORDER BY next_offset LIMIT 1",
                    (topic_id, number, timestamp),
                ).fetchone()
                offsets[number] = first_at(Row(*found), timestamp) if found else end
            return offsets

    def version(self) -> object:
        """Changes whenever anything is written."""
        with self._transaction("") as db:
            return db.execute("PRAGMA data_version").fetchone(), db.total_changes

    def look(self, topic: str, wanted: Sequence[tuple[int, int, int]], max_bytes: int) -> Look:
        """For each (partition, offset, bytes): the rows from there, up to the one that reaches that size."""
        with self._transaction(topic) as db:
            topic_id, identity = self._topic(db, topic)
            found = db.execute(
                "SELECT number, first_offset, next_offset FROM partitions WHERE topic = ?", (topic_id,)
            )
            look = Look(identity, {number: (first, end) for number, first, end in found}, [])
            for number, offset, room in wanted:
                look.rows.append(rows := [])
                if max_bytes <= 0 or offset >= look.bounds.get(number, (0, 0))[1]:
                    continue
                cursor = db.execute(
                    f"{_ROWS} AND next_offset > ? ORDER BY next_offset", (topic_id, number, offset)
                )
                with closing(cursor):
                    for row in map(Row._make, cursor):
                        rows.append(row)
                        size = len(row.data) + ROW_OVERHEAD
                        room, max_bytes = room - size, max_bytes - size
                        if min(room, max_bytes) <= 0:
                            break
            return look

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
                self._connection = None

    def _topic(self, db: sqlite3.Connection, topic: str) -> tuple[int, str]:
        row = db.execute("SELECT id, identity FROM topics WHERE name = ?", (topic,)).fetchone()
        if row is None:
            raise topic_not_found(topic, self._name)
        return row[0], row[1]

    def _count(self, db: sqlite3.Connection, topic_id: int) -> int:
        return int(db.execute("SELECT count(*) FROM partitions WHERE topic = ?", (topic_id,)).fetchone()[0])

    def _bounds(self, db: sqlite3.Connection, topic: str, topic_id: int, number: int) -> tuple[int, int]:
        row = db.execute(
            "SELECT first_offset, next_offset FROM partitions WHERE topic = ? AND number = ?",
            (topic_id, number),
        ).fetchone()
        if row is None:
            raise no_such_partition(topic, number, self._count(db, topic_id))
        return row[0], row[1]

    @contextmanager
    def _transaction(
        self, topic: str, *, write: bool = False, create: bool = False
    ) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                db = self._connection = self._connection or self._connect(topic, create)
                db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                with db:
                    yield db
            except (sqlite3.Error, OSError, msgspec.DecodeError) as error:
                hint = "; is another process frozen in the middle of a write?" if busy(error) else ""
                raise LogError(f"the log at {self._name} failed: {error}{hint}") from error

    def _connect(self, topic: str, create: bool) -> sqlite3.Connection:
        path = ":memory:"
        if self._directory is not None:
            path = os.path.join(self._directory, FILE_NAME)
            if create:
                os.makedirs(self._directory, exist_ok=True)
            elif not os.path.exists(path):  # a mistyped directory is not created
                raise topic_not_found(topic, self._name)
        db = sqlite3.connect(path, timeout=self._timeout, isolation_level=None, check_same_thread=False)
        try:
            db.execute("PRAGMA synchronous = FULL")
            prepare(db, self._name, self._timeout)
        except BaseException:
            db.close()
            raise
        return db
