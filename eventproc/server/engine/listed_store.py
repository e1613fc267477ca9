"""Spares repeated looks at a store all the requests that one listing can answer."""

from bisect import bisect_left
from itertools import islice, takewhile

from eventproc.coordination.store import PartitionManager, with_retries


class ListedStore(PartitionManager):
    """Under `prefix` it shows the store as of the last `refresh`, so it is only for reports."""

    def __init__(self, manager: PartitionManager, prefix: str) -> None:
        self._manager, self._prefix = manager, prefix
        self._listed: tuple[dict[str, str], tuple[str, ...]] | None = None
        self._read: dict[str, tuple[bytes, str]] = {}

    def refresh(self) -> None:
        versions = with_retries(self._manager.list, self._prefix)
        self._read = {key: it for key, it in self._read.copy().items() if versions.get(key) == it[1]}
        self._listed = versions, tuple(sorted(versions))

    def pass_through(self) -> None:
        """Ask the store for everything, until the next `refresh`."""
        self._listed = None

    def read(self, key: str) -> tuple[bytes, str] | None:
        if self._listed and (known := self._read.get(key)):
            return known
        if (found := self._manager.read(key)) and key.startswith(self._prefix):
            self._read[key] = found
        return found

    def list(self, prefix: str) -> dict[str, str]:
        if not ((listed := self._listed) and prefix.startswith(self._prefix)):
            return self._manager.list(prefix)
        versions, keys = listed
        following = islice(keys, bisect_left(keys, prefix), None)
        return {key: versions[key] for key in takewhile(lambda key: key.startswith(prefix), following)}

    def write(self, key: str, data: bytes, version: str | None) -> str | None:
        return self._manager.write(key, data, version)

    def delete(self, key: str) -> None:
        self._manager.delete(key)
