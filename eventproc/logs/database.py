"""The embedded log's SQLite database. Every call blocks."""

import os
import sqlite3
import threading
import time
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager

import msgspec

from eventproc.logs.base import EARLIEST, LATEST, TopicInfo, no_such_partition, topic_exists, topic_not_found
from eventproc.model.errors import ConfigurationError, LogError
from eventproc.model.events import EventData, Origin, make_event

FILE_NAME = "log.sqlite3"
_FORMAT = 1
_APPLICATION_ID = 0x45565450  # "EVTP"
_SCHEMA = (
    "CREATE TABLE topics (id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE,"
    " identity TEXT NOT NULL)",
    "CREATE TABLE partitions (topic INTEGER NOT NULL, number INTEGER NOT NULL, first_offset INTEGER NOT NULL,"
    " next_offset INTEGER NOT NULL, PRIMARY KEY (topic, number)) WITHOUT ROWID",
    "CREATE TABLE events (topic INTEGER NOT NULL, number INTEGER NOT NULL, position INTEGER NOT NULL,"
    " timestamp INTEGER NOT NULL, key BLOB, body BLOB, headers BLOB, PRIMARY KEY (topic, number, position))",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {_FORMAT}",
)
_EVENT_OVERHEAD = 250  # the Python objects of one event, in bytes
_HEADER_OVERHEAD = 4  # how many times larger headers are as objects than as stored
_decode_headers = msgspec.msgpack.Decoder(list[tuple[str, bytes | None]]).decode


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
                rows = (
                    (
                        topic_id,
                        number,
                        offset,
                        now if event.timestamp is None else event.timestamp,
                        event.key,
                        event.body,
                        msgspec.msgpack.encode(event._headers) if event._headers else None,
                    )
                    for offset, event in enumerate(batch, end)
                )
                db.executemany("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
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
                    "SELECT position FROM events WHERE topic = ? AND number = ? AND timestamp >= ?"
                    " ORDER BY position LIMIT 1",
                    (topic_id, number, timestamp),
                ).fetchone()
                offsets[number] = found[0] if found else end
            return offsets

    def all_bounds(self, topic: str) -> tuple[str, dict[int, tuple[int, int]]]:
        """The topic's identity, and the first offset and the end of every partition."""
        with self._transaction(topic) as db:
            topic_id, identity = self._topic(db, topic)
            rows = db.execute(
                "SELECT number, first_offset, next_offset FROM partitions WHERE topic = ?", (topic_id,)
            )
            return identity, {number: (first, end) for number, first, end in rows}

    def read(
        self, origin: Origin, identity: str | None, offset: int, max_bytes: int
    ) -> tuple[list[EventData], int]:
        """Events from `offset`, up to the one that reaches `max_bytes`, and the memory that they take."""
        events, size = [], 0
        with self._transaction(origin.topic) as db:
            topic_id, found = self._topic(db, origin.topic)
            if found != identity:
                return [], 0
            cursor = db.execute(
                "SELECT body, key, position, timestamp, headers FROM events"
                " WHERE topic = ? AND number = ? AND position >= ? ORDER BY position",
                (topic_id, int(origin.partition_id), offset),
            )
            with closing(cursor):
                for body, key, position, timestamp, headers in cursor:
                    size += _EVENT_OVERHEAD + len(body or b"") + len(key or b"")
                    if headers:
                        size += _HEADER_OVERHEAD * len(headers)
                        headers = _decode_headers(headers)
                    events.append(make_event(body, key, position, timestamp, headers or (), origin))
                    if size >= max_bytes:
                        break
        return events, size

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
                hint = "; is another process frozen in the middle of a write?" if _busy(error) else ""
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
            if self._is_blank(db):
                self._lay_out(db)
        except BaseException:
            db.close()
            raise
        return db

    def _is_blank(self, db: sqlite3.Connection) -> bool:
        """Whether the database is new. Raises if it is neither that nor a log that this release can read."""
        application, version, tables = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if (application, version, tables) == (0, 0, 0):
            return True
        if application != _APPLICATION_ID:
            raise ConfigurationError(f"{FILE_NAME} in {self._name} is not an eventproc log; use another path")
        if version != _FORMAT:
            raise ConfigurationError(
                f"the log at {self._name} has format {version}, and this release reads format {_FORMAT}; "
                "upgrade eventproc"
            )
        return False

    def _lay_out(self, db: sqlite3.Connection) -> None:
        # SQLite does not wait for the lock that a change of journal mode needs.
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                db.execute("PRAGMA journal_mode = WAL")
                break
            except sqlite3.OperationalError as error:
                if not _busy(error) or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        db.execute("BEGIN IMMEDIATE")
        with db:
            if self._is_blank(db):  # another process may have been faster
                for statement in _SCHEMA:
                    db.execute(statement)


def _busy(error: Exception) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
