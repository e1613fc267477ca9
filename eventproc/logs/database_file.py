"""A connection to the embedded log's SQLite database."""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from eventproc.logs.base import topic_not_found
from eventproc.logs.layout import FILE_NAME, busy, prepare
from eventproc.model.errors import ConfigurationError, LogError


class DatabaseFile:
    """Opened on first use, and shared by threads in turn. With no directory, the data lives in memory."""

    def __init__(self, name: str, directory: str | None, timeout: float) -> None:
        self._name = name
        self._directory = directory
        self._timeout = timeout
        self._lock = threading.Lock()
        self._connection: sqlite3.Connection | None = None

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
                self._connection = None

    def establish(self) -> None:
        with self._transaction(create=True):
            pass

    @contextmanager
    def _transaction(
        self, topic: str = "", *, write: bool = False, create: bool = False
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
                if topic:
                    raise topic_not_found(topic, self._name)
                raise ConfigurationError(
                    f"there is no log at {self._name}: check the path, or create a topic there"
                )
        db = sqlite3.connect(path, timeout=self._timeout, isolation_level=None, check_same_thread=False)
        try:
            db.execute("PRAGMA synchronous = FULL")
            prepare(db, self._name, self._timeout)
        except BaseException:
            db.close()
            raise
        return db
