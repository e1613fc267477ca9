"""Opens and reads the log that --log and --configuration name, from blocking code."""

import asyncio
import ssl
import tomllib
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from eventproc.cli.arguments import Args, UsageError, required_url, setting
from eventproc.core.client.io_thread import IOThread
from eventproc.logs import open_log
from eventproc.logs.base import Log, OffsetRange, offset_range
from eventproc.logs.buffers import PartitionReader, wait_for_event
from eventproc.model.connection import parse_connection
from eventproc.model.endpoints import check_topic, parse_endpoint
from eventproc.model.errors import ConfigurationError
from eventproc.model.events import EventData
from eventproc.model.positions import EventPosition

_T = TypeVar("_T")

_BUFFER_BYTES = 16 << 20
_BATCH = 1000
#: These stand in for `ssl_context`, which a file cannot hold.
_TLS = "ssl_cafile", "ssl_certfile", "ssl_keyfile", "ssl_password"
_REGISTRY = "username", "password", "token", "headers", "timeout"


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
    io = IOThread(lambda: open_log(settings, _BUFFER_BYTES))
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


def connection_options(args: Args) -> dict[str, Any]:
    """The options in the --configuration file, which keeps passwords off the command line."""
    # The variable is set for a broker, and should not get in the way of a look at an embedded log.
    embedded = (setting(args, "log") or "").lower().startswith(("local://", "memory://"))
    if not (name := args.configuration if embedded else setting(args, "configuration")):
        return {}
    values = _read_configuration(name)
    if values.pop("registry", None) is not None and not values:
        return {}
    _add_ssl_context(values, name)
    return {"proxy_configuration": values.pop("proxy_configuration", None), "configuration": values}


def registry_options(args: Args) -> dict[str, Any]:
    """The options in that file's [registry] table."""
    if not (name := setting(args, "configuration")):
        return {}
    values = _read_configuration(name).get("registry", {})
    if not isinstance(values, dict) or values.keys() - {*_REGISTRY, *_TLS}:
        raise ConfigurationError(f"[registry] in {name} is a table that takes {', '.join(_REGISTRY + _TLS)}")
    _add_ssl_context(values, name)
    return values


def _read_configuration(name: str) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(name).expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigurationError(f"cannot read the configuration {name}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigurationError(f"the configuration {name} is not UTF-8 text") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigurationError(f'{name} is not TOML: {error}; write each line as name = "value"') from None


def _add_ssl_context(values: dict[str, Any], name: str) -> None:
    if tls := {option: values.pop(option) for option in _TLS if option in values}:
        values["ssl_context"] = _ssl_context(tls, Path(name).expanduser().parent)
    if unknown := [option for option in values if option.startswith("ssl") and option != "ssl_context"]:
        raise ConfigurationError(f"{name} has no option {unknown[0]!r}; those for TLS are {', '.join(_TLS)}")


def _ssl_context(tls: dict[str, Any], folder: Path) -> ssl.SSLContext:
    if not all(isinstance(value, str) for value in tls.values()):
        raise ConfigurationError(f"the configuration's {', '.join(tls)} must be in quotes")
    authority, certificate, key = (
        folder / Path(tls[option]).expanduser() if option in tls else None for option in _TLS[:3]
    )
    if not certificate and tls.keys() - {"ssl_cafile"}:
        raise ConfigurationError("the configuration's ssl_keyfile and ssl_password need an ssl_certfile")
    loading = f"ssl_cafile {authority}"
    try:
        context = ssl.create_default_context(cafile=authority)
        if certificate:
            loading = f"ssl_certfile {certificate} with its key"
            # With no password at all, OpenSSL would ask the terminal for one.
            context.load_cert_chain(certificate, key, tls.get("ssl_password", ""))
    except OSError as error:
        raise ConfigurationError(f"cannot load {loading}: {error.strerror}") from None
    return context
