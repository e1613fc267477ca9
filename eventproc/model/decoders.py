"""Turns a received event's bytes into `event.value` and `event.decoded_key`."""

from collections.abc import Callable
from typing import Any, NoReturn

from eventproc.model.errors import EventProcError, RegistryError, SerdeError, summary
from eventproc.model.json_codec import ANY_JSON
from eventproc.model.serde import FastPath, Serde, built_in
from eventproc.model.text import decode_text


def is_fault_of_data(error: Exception) -> bool:
    """False if the serde's error says nothing about the key or value, so that no policy may take it so."""
    outside = EventProcError, ConnectionError, TimeoutError, MemoryError, ImportError
    return isinstance(error, SerdeError) or not isinstance(error, outside)


class Decoder:
    """Reads the keys or the values of events. Callers try `read`, and call `recover` if it raises."""

    __slots__ = ("_default", "_part", "_serde", "read")

    def __init__(self, part: str, serde: Serde[Any] | None) -> None:
        self._part, self._default = part, serde is None
        self._serde = serde or (_TEXT if part == "key" else _JSON)
        self.read: Callable[[bytes], Any] = self._serde._fast.read  # noqa: SLF001

    def recover(self, data: bytes, error: Exception, place: str) -> Any:
        if isinstance(error, self._serde._fast.fallback_errors):  # noqa: SLF001
            try:
                return self._serde.deserialize(data)
            except Exception as second:
                error = second
        if not is_fault_of_data(error):
            raise error
        reason = str(error) if isinstance(error, SerdeError) else summary(error)
        if isinstance(error, UnicodeDecodeError):
            reason = "it is not UTF-8"
        if self._default:
            reason += f". With no {self._part}_serde, it must be {'text' if self._part == 'key' else 'JSON'}"
        raise _unreadable(f"cannot read the {self._part}{place}: {reason}", place) from error


def _unreadable(message: str, place: str) -> SerdeError:
    error = SerdeError(message)
    error._place = place  # noqa: SLF001
    return error


class Failed:
    """Stands in for the Decoder of a pickled event whose key or value could not be read."""

    def __init__(self, error: Exception) -> None:
        # Not the error itself, which may not survive pickling.
        kinds = SerdeError, RegistryError, EventProcError
        self._kind = next((kind for kind in kinds if isinstance(error, kind)), EventProcError)
        self._message = str(error)

    def read(self, *_: object) -> NoReturn:
        raise self._kind(self._message) from None

    recover = read


_JSON = built_in("json", bytes, ANY_JSON.read, FastPath(bytes, ANY_JSON.strict, (ValueError,)))
_TEXT: Serde[Any] = built_in("text", str.encode, decode_text)
JSON_VALUES, TEXT_KEYS = Decoder("value", None), Decoder("key", None)
