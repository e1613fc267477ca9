"""One row of a query's result."""

from typing import Any

from eventproc.ksql.columns import Columns, ColumnType
from eventproc.ksql.values import Getters, KsqlArray, KsqlObject
from eventproc.model.checks import nearest
from eventproc.model.errors import ConfigurationError


class Row(Getters[str | int]):
    """The getters take a column's exact name, or its place counted from 1."""

    __slots__ = ("_columns", "_values")

    def __init__(self, columns: Columns, values: list[Any]) -> None:
        self._columns = columns
        self._values = values

    @property
    def column_names(self) -> list[str]:
        return list(self._columns.names)

    @property
    def column_types(self) -> list[ColumnType]:
        return list(self._columns.types)

    @property
    def values(self) -> KsqlArray:
        return KsqlArray(self._values)

    def as_object(self) -> KsqlObject:
        return KsqlObject(zip(self._columns.names, self._values, strict=True))

    def get_value(self, column: str | int, /) -> Any:
        if isinstance(column, str):
            places = self._columns.places
            if column in places:
                return self._values[places[column]]
            raise ConfigurationError(f"there is no column {column!r}; {nearest(column.upper(), places)}")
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
