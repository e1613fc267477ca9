"""One task's local copy of its state, in SQLite, on disk or in memory.

It holds only what the changelogs hold, and each table records the changelog offsets that it has reached. So
it is valid after any crash, and can be deleted at any time.
"""

import itertools
import os
import sqlite3
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from eventproc.model import forks
from eventproc.model.errors import ConfigurationError
from eventproc.streams.errors import LocalStateError

#: By key, the new value, or None for a deletion.
Changes = Mapping[bytes, bytes | None]

SUFFIX = ".sqlite3"
_FORMAT = 1
_BULK_ROWS = 64
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_SIZE = (
    "SELECT (page_count - freelist_count) * page_size "
    "FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
)
_PRAGMAS = (
    # For a new file. With the default of 4 KiB, a flush spends half its time in system calls.
    "page_size = 16384",
    "locking_mode = EXCLUSIVE",
    "journal_mode = WAL",
    # With WAL, a power cut can then lose the last transactions, but never half of one.
    "synchronous = NORMAL",
    # Otherwise each task's WAL would stay as large as its largest flush.
    f"journal_size_limit = {16 << 20}",
)


class TableProgress(msgspec.Struct):
    """How much of its changelog (or global topic) a table holds. It is stored as JSON."""

    #: Tells the topic apart from an earlier one of the same name.
    identity: str | None = None
    #: By partition, the offset to resume restoring from. Resuming earlier is harmless.
    offsets: dict[int, int] = {}
    #: When the table was last known to be up to date, in epoch seconds.
    current_at: float = 0.0
    #: By partition, the offset up to which deletions may be written, ahead of the other changes.
    deleted_until: dict[int, int] = {}


class StateFile:
    """A SQLite database with a table per store. Any thread may use it, but a forked child may not."""

    def __init__(self, directory: Path | None = None, name: str = "", *, spills: bool = False) -> None:
        """Without a directory it is in memory, or with `spills` in an anonymous temporary file."""
        self.lock = threading.RLock()
        #: The bytes in use after the last transaction. Reading it waits for no lock.
        self.size = 0
        self._tables: list[Table] = []
        self._damaged = False
        self._path: Path | None = None
        self._connection: sqlite3.Connection | None = None
        forks.during_fork(self._fork_lock)
        if directory or spills:
            forks.in_child(self._forget_in_child)
        with self.lock:
            try:
                with self._translate_errors():
                    self._open(directory, name, spills)
            except BaseException:
                # The traceback would keep the file locked, so that each retry made another copy.
                self._disconnect()
                raise

    def table(self, name: str) -> "Table":
        with self.transaction() as db:
            db.execute("INSERT OR IGNORE INTO stores (name, progress) VALUES (?, '{}')", (name,))
            number, progress = db.execute(
                "SELECT id, progress FROM stores WHERE name = ?", (name,)
            ).fetchone()
            db.execute(
                f"CREATE TABLE IF NOT EXISTS s{number:d} (key BLOB PRIMARY KEY, value BLOB) WITHOUT ROWID"
            )
        self._tables.append(table := Table(self, number, msgspec.json.decode(progress, type=TableProgress)))
        return table

    def drop_other_tables(self) -> None:
        """Drop the tables that `table()` was not asked for, whose stores the topology no longer has."""
        with self.transaction() as db:
            used = {table.number for table in self._tables}
            for (number,) in db.execute("SELECT id FROM stores").fetchall():
                if number not in used:
                    db.execute(f"DROP TABLE s{number:d}")
                    db.execute("DELETE FROM stores WHERE id = ?", (number,))

    def truncate(self, path: Path) -> None:
        """Switch to the file at `path` and empty it, even on a full disk. Raises if it is in use.

        It is not deleted, because a process that is just opening it could then pair it with the WAL of the
        next file of that name.
        """
        with self.lock, self._translate_errors():
            self._disconnect()
            self._connect(path)
            self._db.execute("PRAGMA locking_mode = EXCLUSIVE")
            if not self._is_newer():
                self._db.execute("PRAGMA journal_mode = OFF")  # or closing would write the WAL back
                self._db.execute("BEGIN EXCLUSIVE")
                os.truncate(path, 0)

    def rows(self, query: str, values: tuple[object, ...] = ()) -> list[Any]:
        with self.lock:
            try:
                return self._db.execute(query, values).fetchall()
            except sqlite3.Error:
                with self._translate_errors():
                    raise

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self.lock, self._translate_errors():
            self._db.execute("BEGIN")
            with self._db:
                yield self._db
                (self.size,) = self._db.execute(_SIZE).fetchone()

    def close(self) -> None:
        with self.lock:
            try:
                if self._path and not self._damaged:
                    for table in self._tables:
                        table.flush()
            finally:
                self._tables = []
                self._disconnect()

    @property
    def _db(self) -> sqlite3.Connection:
        if self._connection is None:
            raise LocalStateError(
                "this state has been closed, or belongs to the process that this one was forked from"
            )
        return self._connection

    def _fork_lock(self) -> AbstractContextManager[object]:
        """Held during a fork, since a fork inside SQLite could leave its mutexes locked in the child."""
        return self.lock

    def _forget_in_child(self) -> None:
        """Forget the connection. Closing it, even at exit, would checkpoint and delete the parent's WAL."""
        for table in self._tables:
            table.pending = {}
        self._connection, self._path, self._tables = None, None, []

    def _open(self, directory: Path | None, name: str, spills: bool) -> None:
        if directory is None:
            self._connect("" if spills and _has_temporary_directory() else ":memory:")
            self._prepare()
            return
        directory.mkdir(parents=True, exist_ok=True)
        # A frozen former owner may keep its copy locked for ever, so take the next copy instead of waiting.
        for copy in itertools.count():
            if self._try_copy(directory / f"{name}.{copy}{SUFFIX}"):
                return

    def _connect(self, path: Path | str) -> None:
        self._connection = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)

    def _disconnect(self) -> None:
        connection, path, damaged = self._connection, self._path, self._damaged
        self._connection, self._path, self._damaged = None, None, False
        if connection:
            with closing(connection):
                if damaged and path:  # delete it while we still hold its lock
                    for suffix in "-wal", "":
                        Path(f"{path}{suffix}").unlink(missing_ok=True)

    def _try_copy(self, path: Path) -> bool:
        """Open and lock a copy, replacing it if it is damaged. Return False if it is locked or too new."""
        self._disconnect()
        self._connect(path)
        self._path = path
        try:
            for pragma in _PRAGMAS:
                self._db.execute(f"PRAGMA {pragma}")
            return self._prepare()
        except sqlite3.Error as error:
            if _code(error) in _DAMAGED:
                self._damaged = True
                return self._try_copy(path)
            if _code(error) == sqlite3.SQLITE_BUSY:
                return False
            raise

    def _prepare(self) -> bool:
        """Create the schema. Return False if a newer release wrote the file."""
        if self._is_newer():
            return False
        self._db.execute(f"PRAGMA user_version = {_FORMAT}")
        self._db.execute("CREATE TABLE IF NOT EXISTS stores (id INTEGER PRIMARY KEY, name UNIQUE, progress)")
        return True

    def _is_newer(self) -> bool:
        return bool(self._db.execute("PRAGMA user_version").fetchone()[0] > _FORMAT)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Raise SQLite's and the system's errors as LocalStateError, and note whether the file is damaged."""
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            self._damaged |= _code(error) in _DAMAGED
            fix = "it will be restored afresh" if self._damaged else "check state_dir's rights and free space"
            raise LocalStateError(
                f"the local state in {self._path or 'state_dir'} failed: {error}; {fix}"
            ) from error


class Table:
    """One store's committed entries. Writes are buffered in `pending`, as SQLite writes a page per key.

    Parameters are passed as bytearrays, since `sqlite3` looks for an adapter for each `bytes`, which is slow.
    """

    def __init__(self, file: StateFile, number: int, progress: TableProgress) -> None:
        self.number = number
        self.progress = progress
        self.pending: dict[bytes, bytes | None] = {}
        self.flushed_at = time.monotonic()
        self._file = file
        self._name = f"s{number:d}"
        self._select = f"SELECT value FROM {self._name} WHERE key = ?"
        self._select_from = f"SELECT * FROM {self._name} WHERE key >= ? ORDER BY key LIMIT ?"
        self._select_range = f"SELECT * FROM {self._name} WHERE key >= ? AND key < ? ORDER BY key LIMIT ?"

    def get(self, key: bytes) -> bytes | None:
        with self._file.lock:
            if key in self.pending:
                return self.pending[key]
            found = self._file.rows(self._select, (bytearray(key),))
            return found[0][0] if found else None

    def written(self, low: bytes, high: bytes | None, limit: int) -> list[tuple[bytes, bytes]]:
        """Return the entries in SQLite from `low` and before `high`, in order, ignoring `pending`."""
        if high is None:
            return self._file.rows(self._select_from, (bytearray(low), limit))
        return self._file.rows(self._select_range, (bytearray(low), bytearray(high), limit))

    def written_keys(self, low: bytes, high: bytes, limit: int) -> list[bytes]:
        query = f"SELECT key FROM {self._name} WHERE key >= ? AND key < ? ORDER BY key LIMIT ?"
        return [key for (key,) in self._file.rows(query, (bytearray(low), bytearray(high), limit))]

    def page(
        self, low: bytes, high: bytes | None, limit: int
    ) -> tuple[list[tuple[bytes, bytes]], bytes | None]:
        """For other threads: return the next entries, and the key to continue from if there may be more."""
        with self._file.lock:
            rows = self.written(low, high, limit)
            next_key = rows[-1][0] + b"\0" if len(rows) == limit else None
            end = next_key or high
            unflushed = {
                key: value for key, value in self.pending.items() if low <= key and (not end or key < end)
            }
        return sorted(
            (key, value) for key, value in (dict(rows) | unflushed).items() if value is not None
        ), next_key

    def is_empty(self) -> bool:
        return not self.pending and not self.written(b"", None, 1)

    def apply(self, changes: Changes, offsets: Mapping[int, int]) -> None:
        with self._file.lock:
            self.pending.update(changes)
            self.progress.offsets.update(offsets)

    def flush(self, keep: int = 0) -> None:
        """Write `pending`, or only its deletions if fewer than `keep` other entries are left.

        So entries that are soon deleted never reach SQLite. The stored offsets then stay as they were, and a
        restore from there repeats those deletions.
        """
        with self._file.lock:
            deleted = sorted([key for key, value in self.pending.items() if value is None])
            left: dict[bytes, Any] = {key: value for key, value in self.pending.items() if value is not None}
            delete = f"DELETE FROM {self._name} WHERE key IN ({{}})"
            if len(left) < keep:
                with self._file.transaction() as db:
                    _execute_in_bulk(db, delete, "?", deleted)
                    self._save_deleted_until(db)
                self.pending = left
                return
            keys = sorted(left)
            entries: list[Any] = keys * 2
            entries[::2], entries[1::2] = keys, map(left.get, keys)
            with self._file.transaction() as db:
                _execute_in_bulk(db, delete, "?", deleted)
                _execute_in_bulk(db, f"INSERT OR REPLACE INTO {self._name} VALUES {{}}", "(?, ?)", entries)
                self._save_progress(db, self.progress)
            self.pending, self.flushed_at = {}, time.monotonic()

    def reset(self, identity: str | None) -> None:
        """Delete all entries, to restore from the start of the topic with this `identity`."""
        progress = TableProgress(identity, {}, time.time())
        with self._file.lock:
            with self._file.transaction() as db:
                db.execute(f"DELETE FROM {self._name}")
                self._save_progress(db, progress)
            # Not sooner: after a failed commit, the next flush would label the old entries as restored.
            self.pending, self.progress = {}, progress

    def _save_deleted_until(self, db: sqlite3.Connection) -> None:
        """A log that has lost its tail may end before that, and a restore would then not undo them."""
        until = self.progress.deleted_until
        until |= {n: at for n, at in self.progress.offsets.items() if at > until.get(n, 0)}
        (text,) = db.execute("SELECT progress FROM stores WHERE id = ?", (self.number,)).fetchone()
        stored = msgspec.json.decode(text, type=TableProgress)
        self._save_progress(db, msgspec.structs.replace(stored, deleted_until=until))

    def _save_progress(self, db: sqlite3.Connection, progress: TableProgress) -> None:
        text = msgspec.json.encode(progress).decode()
        db.execute("UPDATE stores SET progress = ? WHERE id = ?", (text, self.number))


def empty_old_copies(directory: Path, age: float) -> None:
    """Truncate the state files that are unlocked and have not been written for `age` seconds."""
    cutoff = time.time() - age
    for path in directory.glob(f"*{SUFFIX}"):
        with suppress(OSError, LocalStateError):  # the next pass tries again
            files = [each.stat() for each in (path, Path(f"{path}-wal")) if each.exists()]
            if any(each.st_size for each in files) and all(each.st_mtime < cutoff for each in files):
                with closing(StateFile()) as file:
                    file.truncate(path)


def check_directory(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise ConfigurationError(
            f"cannot keep state in {directory}: {error.strerror}; choose a state_dir that this process may "
            "write"
        ) from error


def _execute_in_bulk(db: sqlite3.Connection, statement: str, row: str, values: list[bytes]) -> None:
    """Run `statement` for many rows at a time. Its `{}` stands for a list of `row`, which takes `values`."""
    width, done = row.count("?"), 0
    for rows in _BULK_ROWS, 1:  # only two sizes, since the connection keeps each statement that it has seen
        text, count = statement.format(", ".join([row] * rows)), rows * width
        while done + count <= len(values):
            db.execute(text, list(map(bytearray, values[done : done + count])))
            done += count


def _has_temporary_directory() -> bool:
    """A container with a read-only file system may have none."""
    try:
        tempfile.gettempdir()
    except OSError:
        return False
    return True


def _code(error: Exception) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF
