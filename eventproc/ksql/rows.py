"""A result's rows, maps, structs and arrays, and the typed getters that they share."""

import base64
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any, Generic, Self, TypeVar

from eventproc.ksql.columns import Columns, ColumnType
from eventproc.ksql.wire import to_json
from eventproc.model.checks import nearest
from eventproc.model.errors import ConfigurationError

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")
_NUMBER = int, float, Decimal


class Getters(Generic[_Key]):
    """Typed getters on top of `get_value`. Each raises ConfigurationError for a value of another type."""

    __slots__ = ()

    def get_value(self, key: _Key, /) -> Any:
        raise NotImplementedError

    def is_null(self, key: _Key, /) -> bool:
        """Return whether the value is null."""
        return self.get_value(key) is None

    def get_string(self, key: _Key, /) -> str | None:
        """Return a string, or `None` for a null."""
        value: str | None = self._typed(key, "a string", (str,))
        return value

    def get_boolean(self, key: _Key, /) -> bool | None:
        """Return a boolean, or `None` for a null."""
        value: bool | None = self._typed(key, "a boolean", (bool,))
        return value

    def get_integer(self, key: _Key, /) -> int | None:
        """Return any finite number as an `int`, without its fraction, or `None` for a null."""
        value = self._typed(key, "a number", _NUMBER)
        try:
            return None if value is None else int(value)
        except (ValueError, OverflowError):
            raise ConfigurationError(f"{key!r} is {value}, which no integer holds: use get_double") from None

    def get_long(self, key: _Key, /) -> int | None:
        """The same as `get_integer`, since Python's integers have no size limit."""
        return self.get_integer(key)

    def get_double(self, key: _Key, /) -> float | None:
        """Return any number as a `float`, which may be NaN or infinite, or `None` for a null."""
        value = self._typed(key, "a number", _NUMBER)
        return None if value is None else float(value)

    def get_decimal(self, key: _Key, /) -> Decimal | None:
        """Return any number as a `Decimal`, or `None` for a null. A DECIMAL keeps all its digits."""
        value = self._typed(key, "a number", _NUMBER)
        # Through str, so that 0.1 becomes Decimal("0.1") and not its exact binary value.
        return None if value is None else Decimal(str(value) if isinstance(value, float) else value)

    def get_timestamp(self, key: _Key, /) -> datetime | None:
        """Return a TIMESTAMP as an aware `datetime`, or `None` for a null. `get_value` gives its text."""
        value = self._parsed(key, "a timestamp", datetime, datetime.fromisoformat)
        return value and value.replace(tzinfo=value.tzinfo or UTC)

    def get_date(self, key: _Key, /) -> date | None:
        """Return a DATE as a `date`, or `None` for a null. `get_value` gives its text."""
        return self._parsed(key, "a date", date, date.fromisoformat)

    def get_time(self, key: _Key, /) -> time | None:
        """Return a TIME as a `time`, or `None` for a null. `get_value` gives its text."""
        return self._parsed(key, "a time", time, time.fromisoformat)

    def get_bytes(self, key: _Key, /) -> bytes | None:
        """Return BYTES as `bytes`, or `None` for a null. `get_value` gives them in base64."""
        return self._parsed(key, "bytes", bytes, lambda text: base64.b64decode(text, validate=True))

    def get_ksql_object(self, key: _Key, /) -> "KsqlObject | None":
        """Return a MAP or a STRUCT as a `KsqlObject`, or `None` for a null."""
        value = self._typed(key, "a map or a struct", (Mapping,))
        return value if value is None or isinstance(value, KsqlObject) else KsqlObject(value)

    def get_ksql_array(self, key: _Key, /) -> "KsqlArray | None":
        """Return an ARRAY as a `KsqlArray`, or `None` for a null."""
        value = self._typed(key, "an array", (list, tuple))
        return value if value is None or isinstance(value, KsqlArray) else KsqlArray(value)

    def _parsed(
        self, key: _Key, wanted: str, kind: type[_Value], parse: Callable[[str], _Value]
    ) -> _Value | None:
        value: _Value | str | None = self._typed(key, wanted, (str, kind))
        try:
            return parse(value) if isinstance(value, str) else value
        except ValueError:
            raise ConfigurationError(
                f"{key!r} is text that Python cannot read as {wanted}: use get_string"
            ) from None

    def _typed(self, key: _Key, wanted: str, kinds: tuple[type, ...]) -> Any:
        value = self.get_value(key)
        if value is None or (bool in kinds if isinstance(value, bool) else isinstance(value, kinds)):
            return value
        raise ConfigurationError(
            f"{key!r} is of type {type(value).__name__}, not {wanted}: use that type's getter, or get_value"
        )


class KsqlObject(dict[str, Any], Getters[str]):
    """A MAP, a STRUCT or a row to insert: a `dict` with `Row`'s getters. An absent key reads as null."""

    __slots__ = ()

    def get_value(self, key: str, /) -> Any:
        """Return the key's value, of any type, or `None` if the key is absent."""
        return self.get(key)

    def field_names(self) -> list[str]:
        """Return the keys, in order."""
        return list(self)

    def put(self, key: str, value: object) -> Self:
        """Set the key's value, and return this object for chaining."""
        self[key] = value
        return self

    def put_null(self, key: str) -> Self:
        """Set the key's value to null, and return this object."""
        return self.put(key, None)

    def merge_in(self, other: Mapping[str, Any]) -> Self:
        """Copy in the entries of `other`, which replace those with the same key, and return this object."""
        self.update(other)
        return self

    def copy(self) -> Self:
        """Return a shallow copy."""
        return type(self)(self)

    def to_json_string(self) -> str:
        """Return the object as JSON. Decimals keep every digit, and NaN and infinities become strings."""
        return to_json(self).decode()


class KsqlArray(list[Any], Getters[int]):
    """An ARRAY: a `list` with `Row`'s getters. Unlike a row's, its positions count from 0."""

    __slots__ = ()

    def get_value(self, index: int, /) -> Any:
        """Return the element at `index`, of any type. Raises `ConfigurationError` if there is none."""
        if isinstance(index, bool) or not isinstance(index, int) or not 0 <= index < len(self):
            raise ConfigurationError(f"an array of {len(self)} has no element {index!r}: they count from 0")
        return self[index]

    def add(self, value: object) -> Self:
        """Append a value, and return this array for chaining."""
        self.append(value)
        return self

    def add_null(self) -> Self:
        """Append a null, and return this array."""
        return self.add(None)

    def add_all(self, values: Iterable[Any]) -> Self:
        """Append all of `values`, and return this array."""
        self.extend(values)
        return self

    def copy(self) -> Self:
        """Return a shallow copy."""
        return type(self)(self)

    def to_json_string(self) -> str:
        """Return the array as JSON. Decimals keep every digit, and NaN and infinities become strings."""
        return to_json(self).decode()


class Row(Getters[str | int]):
    """One row of a query's result.

    The getters take a column's exact name, or its position **counted from 1**, and return `None` for a null.
    They raise `ConfigurationError` for an unknown column or a value of another type.
    """

    __slots__ = ("_columns", "_values")

    def __init__(self, columns: Columns, values: list[Any]) -> None:
        self._columns = columns
        self._values = values

    @property
    def column_names(self) -> list[str]:
        """The names of the columns, in order."""
        return list(self._columns.names)

    @property
    def column_types(self) -> list[ColumnType]:
        """The types of the columns, in order."""
        return list(self._columns.types)

    @property
    def values(self) -> KsqlArray:
        """A list of the row's values, in column order."""
        return KsqlArray(self._values)

    def as_object(self) -> KsqlObject:
        """Return the row as a dict from column names to values."""
        return KsqlObject(zip(self._columns.names, self._values, strict=True))

    def get_value(self, column: str | int, /) -> Any:
        """Return the value of a column of any type, by its name or its position from 1."""
        if isinstance(column, str):
            positions = self._columns.positions
            if column in positions:
                return self._values[positions[column]]
            raise ConfigurationError(f"there is no column {column!r}; {nearest(column.upper(), positions)}")
        if isinstance(column, bool) or not isinstance(column, int) or not 0 < column <= len(self._values):
            raise ConfigurationError(
                f"there is no column {column!r}: they count from 1 to {len(self._values)}"
            )
        return self._values[column - 1]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Row):
            return NotImplemented
        mine, theirs = self._columns, other._columns
        return (self._values, mine.names, mine.types) == (other._values, theirs.names, theirs.types)

    def __repr__(self) -> str:
        return f"Row({self.as_object()!r})"
