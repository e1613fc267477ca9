"""A store in a directory. It takes no locks, so a frozen process holds up nobody.

A record is a directory with a body, `VERSION.json`, and an empty `head.VERSION` that says which body counts.
A writer adds its body and renames the head, which succeeds for only one of those that race.
"""

import errno
import os
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from eventproc.coordination.store import PartitionManager, key_segments
from eventproc.model.errors import ConfigurationError, DamagedRecordError, StoreError

_LAYOUT = "format-1"
_SUFFIX = "@record"  # no key holds "@", so the records "a" and "a/b" can both exist
_MAX_LISTINGS = 50


class FilePartitionManager(PartitionManager):
    """A checkpoint store in a local directory, shared by the processes of one machine.

    The first write creates `directory`, and every write is fsynced. Do not use NFS, which caches lookups.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        if not os.fspath(directory) or "://" in os.fspath(directory):
            raise ConfigurationError("pass a directory's path; for a URL, use PartitionManager.from_url()")
        self._directory = Path(directory).expanduser().absolute()
        self._root = self._directory / _LAYOUT
        self._tmp = self._directory / "tmp"
        self._exists = self._writable = False

    def __repr__(self) -> str:
        return f"FilePartitionManager({str(self._directory)!r})"

    def read(self, key: str) -> tuple[bytes, str] | None:
        """Return the record's data and version, or None if it does not exist."""
        record = self._path(key)
        for version in self._heads(record):
            with suppress(FileNotFoundError):  # replaced since the head was seen
                return (record / f"{version}.json").read_bytes(), version
        return None

    def list(self, prefix: str) -> dict[str, str]:
        """Return `{key: version}` for every key that starts with `prefix`."""
        self._check_format()
        parent = prefix.rpartition("/")[0]
        versions = {}
        top = self._root.joinpath(*key_segments(parent)) if parent else self._root
        depth = len(str(self._root).split(os.sep))
        for folder, names, _ in os.walk(top, onerror=self._check_missing):
            # Plain strings, since a Path for each record would cost more than all the system calls.
            segments = folder.split(os.sep)[depth:]
            for name in (name for name in names if name.endswith(_SUFFIX)):
                key, record = "/".join([*segments, name.removesuffix(_SUFFIX)]), folder + os.sep + name
                try:
                    if key.startswith(prefix) and (version := next(self._heads(record), None)):
                        versions[key] = version
                except DamagedRecordError:
                    versions[key] = "damaged"  # so that only its readers fail
            names[:] = [name for name in names if not name.endswith(_SUFFIX)]
        return versions

    def write(self, key: str, data: bytes, version: str | None) -> str | None:
        """Store `data` if the record is at `version` (None: absent). Return the new version, or None."""
        record, new = self._path(key), uuid.uuid4().hex
        self._prepare_to_write()
        outdated: Iterable[str] = ()
        if version is None:
            won = self._create(record, data, new)
        else:
            # If this write wins, every body that was here before it is outdated or belongs to a loser.
            outdated = _bodies(record)
            won = self._replace(record, data, version, new)
        # Also after a refusal: the caller may find its own earlier write there, whose sync had failed.
        with suppress(FileNotFoundError):
            _sync(record.parent if version is None else record)
        if not won:
            return None
        for body in outdated:
            with suppress(FileNotFoundError):
                os.unlink(body)
        return new

    def delete(self, key: str) -> None:
        """Delete the record, if it exists."""
        record, trash = self._path(key), self._tmp / uuid.uuid4().hex
        self._prepare_to_write()
        self._tmp.mkdir(exist_ok=True)
        with suppress(FileNotFoundError):
            record.rename(trash)
            _sync(record.parent)
        shutil.rmtree(trash, ignore_errors=True)

    def _create(self, record: Path, data: bytes, new: str) -> bool:
        self._check_missing(FileNotFoundError())  # a store that has vanished must not silently start empty
        _make_durably(record.parent)
        self._tmp.mkdir(exist_ok=True)
        draft = self._tmp / new
        draft.mkdir()
        try:
            _write_durably(draft / f"{new}.json", data)
            (draft / f"head.{new}").touch()
            _sync(draft)
            draft.rename(record)
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                return False
            raise
        return True

    def _replace(self, record: Path, data: bytes, old: str, new: str) -> bool:
        body = f"{record}/{new}.json"
        try:
            _write_durably(body, data)
            _sync(record)  # or a power cut could leave the new head without its body
            os.rename(f"{record}/head.{old}", f"{record}/head.{new}")
        except FileNotFoundError:
            Path(body).unlink(missing_ok=True)
            return False
        return True

    def _heads(self, record: Path | str) -> Iterator[str]:
        """Yield the current version, afresh each time. Ends if the record is absent."""
        for attempt in range(_MAX_LISTINGS):
            try:
                heads = [name for name in os.listdir(record) if name.startswith("head.")]
            except FileNotFoundError as error:
                self._check_missing(error)
                return
            except NotADirectoryError:
                if not Path(record).is_file():
                    raise
                break
            if len(heads) == 1:  # a listing during a rename can show none, or two
                yield heads[0].removeprefix("head.")
            time.sleep(0.0002 * attempt)
        raise DamagedRecordError(
            f"the store's record {record} is damaged: it needs exactly one head.VERSION file and its "
            "VERSION.json; restore it from a backup"
        )

    def _check_missing(self, error: OSError) -> None:
        """Raise unless `error` means that just one path is absent, and not the whole store."""
        if not isinstance(error, FileNotFoundError):
            raise error
        if self._exists and not self._root.is_dir():
            raise StoreError(f"the checkpoint directory {self._directory} has vanished; put it back")

    def _path(self, key: str) -> Path:
        self._check_format()
        *parents, name = key_segments(key)
        return self._root.joinpath(*parents, name + _SUFFIX)

    def _check_format(self) -> None:
        if self._exists:
            return
        if others := [path.name for path in self._directory.glob("format-*") if path.name != _LAYOUT]:
            raise ConfigurationError(
                f"{self._directory} holds {others[0]}, and this release reads {_LAYOUT}; upgrade eventproc"
            )
        self._exists = self._root.is_dir()

    def _prepare_to_write(self) -> None:
        """For writers only, so that reading a store needs no write permission and creates nothing."""
        if self._writable:
            return
        self._check_missing(FileNotFoundError())
        try:
            _make_durably(self._root)
            if not os.access(self._root, os.R_OK | os.W_OK | os.X_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        except OSError as error:
            raise ConfigurationError(
                f"cannot keep checkpoints in {self._directory}: {error.strerror}; "
                "choose a directory that this process may write"
            ) from error
        self._exists = self._writable = True


def open_url(url: str) -> FilePartitionManager:
    return FilePartitionManager(url.partition("://")[2])


def _bodies(record: Path) -> list[str]:
    try:
        return [f"{record}/{name}" for name in os.listdir(record) if name.endswith(".json")]
    except FileNotFoundError:
        return []


def _make_durably(directory: Path) -> None:
    if not directory.is_dir():
        _make_durably(directory.parent)
        directory.mkdir(exist_ok=True)
        _sync(directory.parent)


def _write_durably(path: Path | str, data: bytes) -> None:
    """Not with `open`, whose further system calls each wait for the GIL behind a busy handler."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), 0o666)
    try:
        while data:
            data = data[os.write(descriptor, data) :]
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _sync(directory: Path) -> None:
    if os.name == "nt":  # Windows cannot open a directory
        return
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
