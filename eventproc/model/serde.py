"""How keys and values become bytes, and back. None is never passed to a serde: it stays a null."""

# Serde is public, so the rest of eventproc reaches its private fields through functions.
# ruff: noqa: SLF001

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, final

from eventproc.model.errors import ConfigurationError, SerdeError
from eventproc.model.fidelity import change_in
from eventproc.model.keys import Speller

T = TypeVar("T")

CUSTOM = "custom"
#: If set, the seconds for which a serde blocks on a fetch, on any thread. Then it raises SchemaPendingError.
SCHEMA_PATIENCE: ContextVar[float | None] = ContextVar("schema_patience", default=None)


class Schemas(Protocol[T]):
    """What a serde that uses a schema registry adds to its two functions."""

    def for_topic(self, topic: str, *, key: bool) -> "Serde[T]":
        """Return the serde that writes under this topic's subject."""

    def prefetch(self, payloads: Iterable[bytes | None], *, failed: bool = False) -> list[Future[object]]:
        """Start to fetch the schemas that reading these needs and that are not cached. Never blocks.

        With `failed`, the result also has the fetches that have only just failed, and are not repeated yet.
        """

    def stored(self, plain: "Serde[Any]", *, key: bool) -> "Serde[T]":
        """Return the serde for a streams app's own topics. It needs no registry, and may build on `plain`."""


class FastPath(NamedTuple, Generic[T]):
    """A serde's functions for the common case. Per-event code tries these first, which saves it a call."""

    write: Callable[[T], bytes]
    read: Callable[[bytes], T]
    #: After one of these errors, try again with the serde's full `serialize` or `deserialize`.
    fallback_errors: tuple[type[Exception], ...] = ()
    #: Whether `write` turns a NaN into null. Then a result with a null needs `may_hold_non_finite`.
    loses_nan: bool = False
    #: Whether `bytes` are read and written as they are, so that they need no call at all.
    raw: bool = False


@final
class Serde(Generic[T]):
    """A serializer and a deserializer for keys or values. Neither is ever called for a null.

    `Serdes` has the built-in ones. A plain `(serialize, deserialize)` tuple works wherever a `Serde` does.
    Example: `Serde(lambda id: id.bytes, lambda data: uuid.UUID(bytes=data))`

    Attributes:
        serialize: Turns a value into bytes.
        deserialize: Turns bytes into a value.
    """

    def __init__(self, serialize: Callable[[T], bytes], deserialize: Callable[[bytes], T]) -> None:
        if not (callable(serialize) and callable(deserialize)):
            raise ConfigurationError("a Serde takes two functions: one to bytes, and one from bytes")
        self.serialize: Callable[[T], bytes] = lambda value: only_bytes(serialize(value))
        self.deserialize = deserialize
        #: The name of the byte format, which is stored in each store's layout.
        self._format = CUSTOM
        #: The only way to tell two custom formats apart.
        self._user_function: object = serialize
        self._fast: FastPath[T] = FastPath(self.serialize, deserialize)
        #: If equal keys can have different bytes, makes the function that writes them alike.
        self._write_key: Callable[[Speller], Callable[[T], bytes]] | None = None
        #: If a value can come back changed, the serde that takes its place in state.
        self._exact: Serde[T] | None = None
        #: For such a serde, the one whose place it takes.
        self._inexact: Serde[T] | None = None
        #: For a number of fixed size, its character in the formats of `struct`. It is big-endian.
        self._number: str | None = None
        #: Set if the serde uses a schema registry.
        self._schemas: Schemas[T] | None = None

    def __repr__(self) -> str:
        return f"<Serde {self._format}>"


SerdeLike = Serde[T] | tuple[Callable[[T], bytes], Callable[[bytes], T]]


def built_in(
    name: str,
    serialize: Callable[[T], bytes],
    deserialize: Callable[[bytes], T],
    fast: FastPath[T] | None = None,
) -> Serde[T]:
    """Make a serde with a named format, whose `serialize` is trusted to return bytes."""
    serde = Serde(serialize, deserialize)
    serde.serialize, serde._format = serialize, name
    serde._fast = fast or FastPath(serialize, deserialize)
    return serde


def checked(serde: Serde[T], write: Callable[[T], bytes]) -> Serde[T]:
    """Return a serde that reads back all that it writes, and refuses what has changed."""

    def write_checked(value: T) -> bytes:
        if change := change_in(value, serde.deserialize(data := write(value))):
            raise SerdeError(
                f"with this serde, {change}; convert it first, or pass this step a value_serde that keeps it"
            )
        return data

    fast = serde._fast._replace(write=write_checked, loses_nan=False)
    result = built_in(serde._format, write_checked, serde.deserialize, fast)
    result._user_function = serde._user_function
    return result


def adapted(
    inner: Serde[Any], detail: str, to_inner: Callable[[T], Any], back: Callable[[Any], T]
) -> Serde[T]:
    """Return a serde for keys that `inner` writes once they are converted. `detail` follows its format."""

    def converting(write: Callable[[Any], bytes]) -> Callable[[T], bytes]:
        return lambda key: write(to_inner(key))

    serde = built_in(
        inner._format + detail, converting(inner.serialize), lambda data: back(inner.deserialize(data))
    )
    if key_writer := inner._write_key:
        serde._write_key = lambda speller: converting(key_writer(speller))
    return serde


@contextmanager
def waiting_for_schemas() -> Iterator[None]:
    """For test drivers, which block even in an async test."""
    token = SCHEMA_PATIENCE.set(math.inf)
    try:
        yield
    finally:
        SCHEMA_PATIENCE.reset(token)


def only_bytes(data: object) -> bytes:
    if type(data) is bytes:
        return data
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    raise TypeError(f"expected bytes, not {type(data).__name__}")


def for_topic(serde: Serde[T], topic: str, *, key: bool) -> Serde[T]:
    """Return the serde that writes a topic's keys or values."""
    return serde._schemas.for_topic(topic, key=key) if serde._schemas else serde


def schemas_of(serde: Serde[T]) -> Schemas[T] | None:
    return serde._schemas
