"""Lets many workers on one event loop share a log's connections, threads and buffers."""

import asyncio
from typing import Any, cast

from eventproc.logs.base import Log
from eventproc.logs.buffers import PartitionReader


class _BorrowedLog:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._readers: set[PartitionReader] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._log, name)

    @property
    def readers(self) -> set[PartitionReader]:
        return self._readers & self._log.readers

    def read(self, topic: str, partition: int, offset: int, wake: asyncio.Event) -> PartitionReader:
        reader = self._log.read(topic, partition, offset, wake)
        self._readers = self.readers | {reader}
        return reader

    async def close(self) -> None:
        for reader in self.readers:
            reader.close()


def borrow(log: Log) -> Log:
    """The same log, except that `readers` and `close` cover only the readers that were opened through it."""
    return cast(Log, _BorrowedLog(log))
