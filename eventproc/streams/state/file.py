"""One task's copy of its state, in SQLite: on disk, or in memory.

It only ever holds what the changelogs hold, each table with the offsets that it has reached. So it is valid
after any crash, and can be thrown away at any time.
"""

import itertools
import sqlite3
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from eventproc.model.errors import ConfigurationError
from eventproc.streams.errors import LocalStateError

Changes = Mapping[bytes, bytes | None]

SUFFIX = ".sqlite3"
#: The Python objects of one entry, in bytes.
ENTRY_OVERHEAD = 150
_FORMAT = 1
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class Progress(msgspec.Struct):
    """How much of its topic a table holds."""

    identity: str | None = None
    #: By partition, where to go on reading. Reading from earlier does no harm.
    offsets: dict[int, int] = {}
    #: When it was last known to lack nothing, in epoch seconds.
    current_at: float = 0.0


class StateFile:
    """Any thread may use it."""

    def __init__(self, directory: Path | None = None, name: str = "", *, spills: bool = False) -> None:
        """With no directory it is in memory, or if it `spills`, in a nameless temporary file."""
        self.lock = threading.RLock()
        self._tables: list[Table] = []
        self._damaged = False
        self._path: Path | None = None
        self._db = sqlite3.connect(
            "" if spills else ":memory:", isolation_level=None, check_same_thread=False
        )
        with self._explained():
            if directory is None:
                self._prepare()
                return
            directory.mkdir(parents=True, exist_ok=True)
            # A frozen former owner may hold a copy for ever, so nobody waits for one.
            for copy in itertools.count():
                if self._try(directory / f"{name}.{copy}{SUFFIX}"):
                    return

    def table(self, name: str) -> "Table":
        with self.transaction() as db:
            db.execute("INSERT OR IGNORE INTO stores (name, progress) VALUES (?, '{}')", (name,))
            number, progress = db.execute(
                "SELECT id, progress FROM stores WHERE name = ?", (name,)
            ).fetchone()
            db.execute(
                f"CREATE TABLE IF NOT EXISTS s{number:d} (key BLOB PRIMARY KEY, value BLOB) WITHOUT ROWID"
            )
        self._tables.append(table := Table(self, number, msgspec.json.decode(progress, type=Progress)))
        return table

    def rows(self, query: str, values: tuple[object, ...] = ()) -> list[Any]:
        with self.lock:
            try:
                return self._db.execute(query, values).fetchall()
            except sqlite3.Error:
                with self._explained():
                    raise

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self.lock, self._explained():
            self._db.execute("BEGIN")
            with self._db:
                yield self._db

    def close(self) -> None:
        with self.lock:
            try:
                if self._path and not self._damaged:
                    for table in self._tables:
                        table.flush()
            finally:
                self._tables = []
                self._disconnect()

    def _disconnect(self) -> None:
        if self._damaged and self._path:  # while it is still ours
            for suffix in "-wal", "":
                Path(f"{self._path}{suffix}").unlink(missing_ok=True)
        self._db.close()
        self._path, self._damaged = None, False

    def _try(self, path: Path) -> bool:
        self._disconnect()
        self._db = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
        self._path = path
        try:
            # WAL with NORMAL can lose the last transactions in a power cut, and never half of one.
            for pragma in "locking_mode = EXCLUSIVE", "journal_mode = WAL", "synchronous = NORMAL":
                self._db.execute(f"PRAGMA {pragma}")
            return self._prepare()
        except sqlite3.Error as error:
            if _code(error) in _DAMAGED:
                self._damaged = True
                return self._try(path)
            if _code(error) == sqlite3.SQLITE_BUSY:
                return False
            raise

    def _prepare(self) -> bool:
        """Return False if a newer release wrote it."""
        if self._db.execute("PRAGMA user_version").fetchone()[0] > _FORMAT:
            return False
        self._db.execute(f"PRAGMA user_version = {_FORMAT}")
        self._db.execute("CREATE TABLE IF NOT EXISTS stores (id INTEGER PRIMARY KEY, name UNIQUE, progress)")
        return True

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            self._damaged |= _code(error) in _DAMAGED
            fix = "it will be restored afresh" if self._damaged else "check state_dir's rights and free space"
            raise LocalStateError(
                f"the local state in {self._path or 'state_dir'} failed: {error}; {fix}"
            ) from error


class Table:
    """One store's committed entries. They gather in `pending`, since SQLite writes a page for each key."""

    def __init__(self, file: StateFile, number: int, progress: Progress) -> None:
        self.progress = progress
        self.pending: dict[bytes, bytes | None] = {}
        self.flushed_at = time.monotonic()
        self._file = file
        self._number = number
        self._name = f"s{number:d}"
        self._select = f"SELECT value FROM {self._name} WHERE key = ?"

    def get(self, key: bytes) -> bytes | None:
        with self._file.lock:
            if key in self.pending:
                return self.pending[key]
            found = self._file.rows(self._select, (key,))
            return found[0][0] if found else None

    def written(self, low: bytes, high: bytes | None, limit: int) -> list[tuple[bytes, bytes]]:
        """In order, from `low` and before `high`, leaving `pending` aside."""
        below, values = ("", (low, limit)) if high is None else ("AND key < ?", (low, high, limit))
        return self._file.rows(
            f"SELECT * FROM {self._name} WHERE key >= ? {below} ORDER BY key LIMIT ?", values
        )

    def page(
        self, low: bytes, high: bytes | None, limit: int
    ) -> tuple[list[tuple[bytes, bytes]], bytes | None]:
        """For other threads: the next entries, and where to go on if there may be more."""
        with self._file.lock:
            rows = self.written(low, high, limit)
            rest = rows[-1][0] + b"\0" if len(rows) == limit else None
            end = rest or high
            later = {
                key: value for key, value in self.pending.items() if low <= key and (not end or key < end)
            }
        return sorted((key, value) for key, value in (dict(rows) | later).items() if value is not None), rest

    def is_empty(self) -> bool:
        return not self.pending and not self.written(b"", None, 1)

    def apply(self, changes: Changes, offsets: Mapping[int, int]) -> None:
        with self._file.lock:
            self.pending.update(changes)
            self.progress.offsets.update(offsets)

    def flush(self) -> None:
        with self._file.lock:
            keys, pending = sorted(self.pending), self.pending
            with self._file.transaction() as db:
                db.executemany(
                    f"INSERT OR REPLACE INTO {self._name} VALUES (?, ?)",
                    [(key, value) for key in keys if (value := pending[key]) is not None],
                )
                db.executemany(
                    f"DELETE FROM {self._name} WHERE key = ?",
                    [(key,) for key in keys if pending[key] is None],
                )
                self._note_progress(db)
            self.pending, self.flushed_at = {}, time.monotonic()

    def start_afresh(self, identity: str | None) -> None:
        with self._file.transaction() as db:
            self.pending, self.progress = {}, Progress(identity, {}, time.time())
            db.execute(f"DELETE FROM {self._name}")
            self._note_progress(db)

    def _note_progress(self, db: sqlite3.Connection) -> None:
        progress = msgspec.json.encode(self.progress).decode()
        db.execute("UPDATE stores SET progress = ? WHERE id = ?", (progress, self._number))


def check_directory(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise ConfigurationError(
            f"cannot keep state in {directory}: {error.strerror}; choose a state_dir that this process may "
            "write"
        ) from error


def _code(error: Exception) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF
