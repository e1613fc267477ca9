"""Opens and reads the log that --log and --configuration name, from blocking code."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from eventproc.cli.arguments import Args, UsageError, required_url, setting
from eventproc.core.client.io_thread import IOThread
from eventproc.core.processor.environment import DEFAULT_PREFIX, Environment, buffer_bytes
from eventproc.logs import open_log
from eventproc.logs.base import Log, OffsetRange, offset_range
from eventproc.logs.buffers import PartitionReader, wait_for_event
from eventproc.model.configuration_file import read_configuration, read_registry_options
from eventproc.model.connection import parse_connection
from eventproc.model.endpoints import check_topic, parse_endpoint
from eventproc.model.events import EventData
from eventproc.model.positions import EventPosition

_T = TypeVar("_T")

_BUFFER_BYTES = 16 << 20
_BATCH = 1000


class LogAccess:
    """The log runs on its own thread, so a slow pipe holds up no broker, and Ctrl-C lands in plain code."""

    def __init__(self, io: IOThread) -> None:
        self.io = io

    def call(self, call: Callable[[Log], Awaitable[_T]]) -> _T:
        future = self.io.submit(call)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, closing would wait for it

    def resolve(self, topic: str, partitions: Collection[int], position: EventPosition) -> dict[int, int]:
        return self.call(lambda log: log.resolve(topic, partitions, position))

    def extent(self, topic: str) -> OffsetRange:
        return self.call(lambda log: offset_range(log, topic))


class TopicReader:
    """Reads several partitions, each in order, and up to `ends` if those are given."""

    def __init__(self, log: LogAccess, topic: str, ends: Mapping[int, int] | None) -> None:
        self._log, self._topic, self._ends = log, topic, ends
        self._readers: list[PartitionReader] = []
        self._wake = asyncio.Event()
        self._failure: Exception | None = None
        #: The error that is being retried. With `ends`, that error is raised instead.
        self.transient_error: Exception | None = None

    def start(self, offsets: Mapping[int, int]) -> None:
        async def start(log: Log) -> None:
            self._readers += [log.read(self._topic, *place, self._wake) for place in sorted(offsets.items())]

        self._log.call(start)

    def __iter__(self) -> Iterator[list[EventData]]:
        """Yields a batch at least every second, which is empty if no event has come."""
        while self._readers:
            yield self._log.call(self._take)

    async def _take(self, _: Log) -> list[EventData]:
        events: list[EventData] = []
        if self._failure:
            raise self._failure
        self.transient_error = None
        for reader in list(self._readers):
            taken = reader.take(_BATCH)
            if self._ends is not None and reader.position >= (end := self._ends[reader.partition]):
                taken = [event for event in taken if event.offset < end]
                reader.close()
                self._readers.remove(reader)
            elif not taken and (error := reader.failure or reader.transient_error):
                if reader.failure or self._ends is not None:
                    self._failure = error  # for the next call, so that what was taken is passed on
                else:
                    self.transient_error = error
            events += taken
        if not events and self._readers and not self._failure:
            await wait_for_event(self._wake, 1)
        return events


@contextmanager
def opened_log(args: Args, topic: str | None, **options: object) -> Iterator[LogAccess]:
    # Settings always name a topic, although a log serves them all.
    settings = parse_connection(
        required_url(args, "log"), topic or topic_in_url(args) or "any", connection_options(args) | options
    )
    budget = buffer_bytes(_BUFFER_BYTES)
    io = IOThread(lambda: open_log(settings, budget))
    try:
        yield LogAccess(io)
    finally:
        io.close()
        io.join()


def topic_in_url(args: Args) -> str | None:
    url = setting(args, "log") if "log" in args else None
    return parse_endpoint(url, has_credential=False).topic if url else None


def named_topic(args: Args) -> str | None:
    return topic_in_url(args) if args.topic is None else check_topic(args.topic)


def required_topic(args: Args) -> str:
    if not (topic := named_topic(args)):
        raise UsageError("the topic is missing: pass --topic NAME")
    return topic


def environment_of(args: Args) -> Environment:
    """The file that --configuration names takes the place of the variable's.

    It is not strict, since a command line may take its flags from variables such as EVENTPROC_CONSUMER_GROUP.
    """
    return Environment(DEFAULT_PREFIX, ["configuration"] if args.configuration else [], strict=False)


def connection_options(args: Args) -> dict[str, Any]:
    """Those of the --configuration file and of the variables, which keep passwords off the command line."""
    name = args.configuration
    if name == "":
        raise UsageError("--configuration is empty")
    flagged = read_configuration(name, f"the configuration {name}") if name else {}
    flagged = {option: value for option, value in flagged.items() if value is not None}
    return environment_of(args).broker_options(setting(args, "log"), flagged)


def registry_options(args: Args) -> dict[str, Any]:
    """The options in that file's [registry] table."""
    name = setting(args, "configuration")
    return read_registry_options(name, f"the configuration {name}") if name else {}
