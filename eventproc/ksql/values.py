"""Maps, structs and arrays, and the typed getters that they share with rows."""

from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any, Generic, Self, TypeVar

from eventproc.ksql.wire import encoded
from eventproc.model.errors import ConfigurationError

_Key = TypeVar("_Key")
_NUMBER = int, float, Decimal


class Getters(Generic[_Key]):
    """Each gives None for a null, and raises ConfigurationError for a value of another type."""

    __slots__ = ()

    def get_value(self, key: _Key, /) -> Any:
        raise NotImplementedError

    def is_null(self, key: _Key, /) -> bool:
        return self.get_value(key) is None

    def get_string(self, key: _Key, /) -> str | None:
        value: str | None = self._typed(key, "a string", (str,))
        return value

    def get_boolean(self, key: _Key, /) -> bool | None:
        value: bool | None = self._typed(key, "a boolean", (bool,))
        return value

    def get_integer(self, key: _Key, /) -> int | None:
        """Drops a fraction."""
        value = self._typed(key, "a number", _NUMBER)
        try:
            return None if value is None else int(value)
        except (ValueError, OverflowError):
            raise ConfigurationError(f"{key!r} is {value}, which no integer holds: use get_double") from None

    def get_long(self, key: _Key, /) -> int | None:
        return self.get_integer(key)

    def get_double(self, key: _Key, /) -> float | None:
        value = self._typed(key, "a number", _NUMBER)
        return None if value is None else float(value)

    def get_decimal(self, key: _Key, /) -> Decimal | None:
        value = self._typed(key, "a number", _NUMBER)
        # By way of its text, so that 0.1 does not bring its binary tail.
        return None if value is None else Decimal(str(value) if isinstance(value, float) else value)

    def get_ksql_object(self, key: _Key, /) -> "KsqlObject | None":
        value = self._typed(key, "a map or a struct", (Mapping,))
        return value if value is None or isinstance(value, KsqlObject) else KsqlObject(value)

    def get_ksql_array(self, key: _Key, /) -> "KsqlArray | None":
        value = self._typed(key, "an array", (list, tuple))
        return value if value is None or isinstance(value, KsqlArray) else KsqlArray(value)

    def _typed(self, key: _Key, wanted: str, kinds: tuple[type, ...]) -> Any:
        value = self.get_value(key)
        if value is None or (bool in kinds if isinstance(value, bool) else isinstance(value, kinds)):
            return value
        raise ConfigurationError(
            f"{key!r} is of type {type(value).__name__}, not {wanted}: use that type's getter, or get_value"
        )


class KsqlObject(dict[str, Any], Getters[str]):
    """A map, a struct or a row to insert. The getters give None for an absent key."""

    __slots__ = ()

    def get_value(self, key: str, /) -> Any:
        return self.get(key)

    def field_names(self) -> list[str]:
        return list(self)

    def put(self, key: str, value: object) -> Self:
        self[key] = value
        return self

    def put_null(self, key: str) -> Self:
        return self.put(key, None)

    def merge_in(self, other: Mapping[str, Any]) -> Self:
        self.update(other)
        return self

    def copy(self) -> Self:
        """Shallow, as a dict's is."""
        return type(self)(self)

    def to_json_string(self) -> str:
        return encoded(self).decode()


class KsqlArray(list[Any], Getters[int]):
    """An array. Its getters count from 0."""

    __slots__ = ()

    def get_value(self, index: int, /) -> Any:
        if isinstance(index, bool) or not isinstance(index, int) or not 0 <= index < len(self):
            raise ConfigurationError(f"an array of {len(self)} has no element {index!r}: they count from 0")
        return self[index]

    def add(self, value: object) -> Self:
        self.append(value)
        return self

    def add_null(self) -> Self:
        return self.add(None)

    def add_all(self, values: Iterable[Any]) -> Self:
        self.extend(values)
        return self

    def copy(self) -> Self:
        """Shallow, as a list's is."""
        return type(self)(self)

    def to_json_string(self) -> str:
        return encoded(self).decode()
