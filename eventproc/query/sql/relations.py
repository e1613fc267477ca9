"""Streams and tables, as the catalog stores them."""

from typing import Literal

import msgspec

from eventproc.query.sql.types import BIGINT, INTEGER, SqlType

RelationKind = Literal["STREAM", "TABLE"]
KeyFormat = Literal["KAFKA", "JSON", "NONE"]


class ColumnDef(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    type: SqlType
    key: bool = False


#: In a row, these follow the columns. Only a windowed table has the last two.
PSEUDO = ColumnDef("ROWTIME", BIGINT), ColumnDef("ROWPARTITION", INTEGER), ColumnDef("ROWOFFSET", BIGINT)
BOUNDS = ColumnDef("WINDOWSTART", BIGINT), ColumnDef("WINDOWEND", BIGINT)


class Window(msgspec.Struct, frozen=True):
    """In milliseconds. A session's `size` is its gap."""

    kind: Literal["TUMBLING", "HOPPING", "SESSION"]
    size: int
    advance: int | None = None
    grace: int | None = None
    retention: int | None = None


class Relation(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    kind: RelationKind
    topic: str
    #: As it was created. Joins are planned by this, so that every server plans them alike.
    partitions: int
    #: The catalog stores these apart, in the version of the topic's schema that has this checksum.
    columns: tuple[ColumnDef, ...] = ()
    checksum: str = ""
    key_format: KeyFormat
    #: The column that has each row's time, in place of its record's timestamp.
    timestamp: str | None = None
    #: If that column is text.
    timestamp_format: str | None = None
    window: Window | None = None
    statement: str = ""
    #: The query that it was created with, if any.
    query: str | None = None

    @property
    def keys(self) -> tuple[ColumnDef, ...]:
        return tuple(each for each in self.columns if each.key)

    @property
    def values(self) -> tuple[ColumnDef, ...]:
        return tuple(each for each in self.columns if not each.key)

    @property
    def keyed_by_others(self) -> bool:
        """Whether equal keys may be written differently, and so lie in different partitions."""
        return self.key_format == "JSON" and self.query is None

    @property
    def row(self) -> tuple[ColumnDef, ...]:
        return *self.columns, *PSEUDO, *(BOUNDS if self.window else ())

    def __str__(self) -> str:
        return f"{self.kind.lower()} {self.name}"
