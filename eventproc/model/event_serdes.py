"""The `key_serde` and `value_serde` of a client or a processor, applied to what it reads and sends."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from eventproc.model.copies import copy_of
from eventproc.model.decoders import JSON_VALUES, TEXT_KEYS, Decoder, is_fault_of_data
from eventproc.model.errors import RegistryError, SchemaPendingError, SerdeError, summary
from eventproc.model.events import EventData, Origin, Unencoded, make_event
from eventproc.model.json_codec import encode_json
from eventproc.model.keys import CANONICAL
from eventproc.model.pydantic_json import encode_with_models
from eventproc.model.registry.fetches import result_of
from eventproc.model.serde import Serde, built_in, for_topic, only_bytes, schemas_of
from eventproc.model.serde_forms import for_keys, format_name
from eventproc.model.text import encode_text

_MAX_WRITERS = 10_000
_Writer = Callable[[Any], bytes]


@dataclass(unsafe_hash=True)
class EventSerdes:
    """Any thread may use it."""

    _key_serde: Serde[Any] | None = None
    _value_serde: Serde[Any] | None = None

    def __post_init__(self) -> None:
        key_serde, value_serde = self._key_serde, self._value_serde
        self._keys = Decoder("key", key_serde) if key_serde else TEXT_KEYS
        self._values = Decoder("value", value_serde) if value_serde else JSON_VALUES
        self._key_schemas = schemas_of(key_serde) if key_serde else None
        self._value_schemas = schemas_of(value_serde) if value_serde else None
        #: Whether reading needs `readable`.
        self.uses_registry = bool(self._key_schemas or self._value_schemas)
        self._writers: dict[tuple[Serde[Any], str, str], _Writer] = {}

    def for_output(self, topic: str) -> "EventSerdes":
        """Return the serdes that read what was sent to `topic`, which `EventData.of` may have chosen."""
        used = {part: serde for serde, to, part in list(self._writers) if to == topic}
        keys, values = used.get("key", _TEXT), used.get("value", _JSON)
        return EventSerdes(
            self._key_serde if keys is _TEXT else keys, self._value_serde if values is _JSON else values
        )

    def bind(self, origin: Origin) -> Origin:
        """Return the origin of events that these serdes decode."""
        return origin._replace(keys=self._keys, values=self._values)

    async def readable(
        self, events: Sequence[EventData], wait: Callable[[Future[object]], Awaitable[None]]
    ) -> tuple[int, Exception | None]:
        """Fetch the events' schemas. Return how many can be read from the first on, and why no more can."""
        if not self._prefetch(events):
            return len(events), None
        for count, event in enumerate(events):
            for fetch in self._prefetch([event]):
                await wait(fetch)
                if isinstance(error := fetch.exception(), Exception):
                    return count, error
        return len(events), None

    def _prefetch(self, events: Sequence[EventData]) -> list[Future[object]]:
        keys, values, fetches = self._key_schemas, self._value_schemas, []
        if keys:
            fetches += keys.prefetch([it.key for it in events], failed=True)
        if values:
            fetches += values.prefetch([it.body for it in events], failed=True)
        return fetches

    def encode(self, events: Sequence[EventData], topic: str) -> list[EventData]:
        """Encode those of `EventData.of`. On an event loop, this can raise SchemaPendingError."""
        encoded: list[EventData] = []
        event: Any
        for event in events:
            if type(event) is Unencoded:
                key, body = event.decoded_key, event.value
                if key is not None:
                    key = self._write(event.key_serde or self._key_serde or _TEXT, topic, "key", key)
                if body is not None:
                    body = self._write(event.value_serde or self._value_serde or _JSON, topic, "value", body)
                event = make_event(body, key, None, event.timestamp, event.raw_headers, None)
            encoded.append(event)
        return encoded

    def encode_blocking(self, events: Sequence[EventData], topic: str) -> list[EventData]:
        while True:
            try:
                return self.encode(events, topic)
            except SchemaPendingError as pending:
                fetch = pending.fetch
            result_of(fetch)  # raises if it failed

    async def encode_async(self, events: Sequence[EventData], topic: str) -> list[EventData]:
        """Pass a `snapshot`, since the values can change while this waits."""
        while True:
            try:
                return self.encode(events, topic)
            except SchemaPendingError as pending:
                fetch = pending.fetch
            await ended(fetch)
            result_of(fetch)  # raises if it failed

    def _write(self, serde: Serde[Any], topic: str, part: str, given: object) -> bytes:
        if (write := self._writers.get((serde, topic, part))) is None:
            if len(self._writers) >= _MAX_WRITERS:  # as when each event brings a new serde
                self._writers.clear()
            bound = for_topic(serde, topic, key=part == "key")
            # As streams write them, so that equal keys meet in one partition.
            bound = for_keys(bound, CANONICAL) if part == "key" else bound
            write = self._writers[serde, topic, part] = bound.serialize
        try:
            if type(given) is bytes and part == "key" and format_name(serde) in ("json", "json_schema"):
                raise SerdeError("JSON would hold it as base64")
            return write(given)
        except Exception as error:
            if not is_fault_of_data(error):
                raise
            reason = str(error) if isinstance(error, SerdeError) else summary(error)
            if part == "key" and type(given) is bytes:
                reason += ". The key_serde encodes it, so pass event.decoded_key and not event.key"
            elif serde is not _TEXT and serde is not _JSON:
                reason += f". If this topic needs another serde, pass EventData.of(..., {part}_serde=...)"
            raise SerdeError(
                f"cannot write a {part} of type {type(given).__name__} to topic {topic!r}: {reason}"
            ) from error


def snapshot(events: Sequence[Any]) -> list[Any]:
    """Copy the keys and values that are still to be encoded."""
    return [
        it.holding(copy_of(it.value), copy_of(it.decoded_key)) if type(it) is Unencoded else it
        for it in events
    ]


async def ended(fetch: Future[object]) -> None:
    """Wait for a schema. Others may wait for it too, so a cancellation does not reach the fetch."""
    done = asyncio.Event()
    when_done(fetch, done)
    with blaming_the_registry():
        await done.wait()


@contextmanager
def blaming_the_registry() -> Iterator[None]:
    """Around a wait for a schema, so that no failure policy blames the event for a time-out in it."""
    try:
        yield
    except asyncio.CancelledError as cancelled:
        cancelled.__context__ = RegistryError("the schema registry has not answered yet")
        raise


def when_done(fetch: Future[object], event: asyncio.Event) -> None:
    loop = asyncio.get_running_loop()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(event.set)

    fetch.add_done_callback(wake)


def _text_key(key: object) -> bytes:
    if not isinstance(key, str | bytes | bytearray | memoryview):
        raise SerdeError("with no key_serde, a key must be str or bytes")
    return encode_text(key) if isinstance(key, str) else only_bytes(key)


def _json_value(value: object) -> bytes:
    if type(value) is bytes:
        raise SerdeError("with no value_serde it would become JSON; to send bytes, use EventData(body)")
    try:
        return encode_json(value)
    except TypeError:
        pass
    return encode_with_models(value)


_TEXT: Serde[Any] = built_in("text", _text_key, bytes)
_JSON: Serde[Any] = built_in("json", _json_value, bytes)
