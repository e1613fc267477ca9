"""Streams and tables, as the catalog stores them."""

from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from eventproc.query.catalog.types import BIGINT, INTEGER, DataType

RelationKind = Literal["STREAM", "TABLE"]
FormatName = Literal["JSON", "DELIMITED", "KAFKA", "NONE", "AVRO", "PROTOBUF", "JSON_SR"]
#: Their records carry the id of a schema in a registry.
REGISTRY_FORMATS = "AVRO", "PROTOBUF", "JSON_SR"


class FormatOptions(msgspec.Struct, frozen=True, omit_defaults=True):
    """The properties of a key's format, or of a value's."""

    delimiter: str = ","
    #: WRAP_SINGLE_VALUE, if it was given.
    wrapped: bool | None = None
    #: The registered schema to write with. Without one, a schema is made from the columns.
    schema_id: int | None = None
    #: The name of the record or the message.
    full_name: str | None = None
    #: How Protobuf tells a null from a default: "OPTIONAL" or "WRAPPER".
    nullable: str | None = None
    #: The server's SchemaRegistry. It is never stored: see `Relation.with_registry`.
    registry: Any = None


NO_OPTIONS = FormatOptions()


class ColumnDef(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    type: DataType
    key: bool = False
    #: The key of the header that it is read from, or "" if it has all of a record's headers.
    header: str | None = None


#: In a row, these follow the columns. Only a windowed stream or table has the last two.
PSEUDO = ColumnDef("ROWTIME", BIGINT), ColumnDef("ROWPARTITION", INTEGER), ColumnDef("ROWOFFSET", BIGINT)
BOUNDS = ColumnDef("WINDOWSTART", BIGINT), ColumnDef("WINDOWEND", BIGINT)


class Window(msgspec.Struct, frozen=True):
    """In milliseconds. A session's `size` is its gap, or 0 if that is not known."""

    kind: Literal["TUMBLING", "HOPPING", "SESSION"]
    size: int
    advance: int | None = None
    grace: int | None = None
    retention: int | None = None


class Relation(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    kind: RelationKind
    topic: str
    #: The count when it was created. Joins are planned with this, so that every server plans them alike.
    partitions: int
    #: The columns are stored separately, in the version of the topic's schema that has this checksum.
    columns: tuple[ColumnDef, ...] = ()
    checksum: str = ""
    key_format: FormatName
    key_options: FormatOptions = NO_OPTIONS
    value_format: FormatName = "JSON"
    value_options: FormatOptions = NO_OPTIONS
    #: Whether a key such as {"id": 7} or "7" is read as the value inside. Queries keep their state by key,
    #: so this never changes for a stream or table.
    unwraps_keys: bool = False
    #: The column that has each row's time, in place of its record's timestamp.
    timestamp: str | None = None
    #: That column's date pattern, if it is a STRING.
    timestamp_format: str | None = None
    window: Window | None = None
    #: Whether it was created as a SOURCE, so that no statement may write to it or delete its topic.
    read_only: bool = False
    statement: str = ""
    #: The id of the query that fills it, if it was created AS SELECT.
    query: str | None = None

    @property
    def keys(self) -> tuple[ColumnDef, ...]:
        return tuple(each for each in self.columns if each.key)

    @property
    def values(self) -> tuple[ColumnDef, ...]:
        return tuple(each for each in self.columns if not each.key and each.header is None)

    @property
    def headers(self) -> tuple[ColumnDef, ...]:
        return tuple(each for each in self.columns if each.header is not None)

    @property
    def has_foreign_json_keys(self) -> bool:
        """Whether other producers write its keys as text, so equal keys may differ in bytes and partition."""
        is_text = self.key_format in ("JSON", "DELIMITED")
        return (is_text and self.query is None) or self.has_framed_keys

    @property
    def has_framed_keys(self) -> bool:
        """Whether its keys carry a schema's id, which differs among producers. Queries keep them as JSON."""
        return self.key_format in REGISTRY_FORMATS and bool(self.keys)

    def with_registry(self, registry: Any) -> "Relation":
        """Give its formats the registry that they ask, or with None take it away, as it cannot be stored."""
        changes = {
            f"{part}_options": replace(options, registry=registry)
            for part, name, options in (
                ("key", self.key_format, self.key_options),
                ("value", self.value_format, self.value_options),
            )
            if name in REGISTRY_FORMATS
        }
        return replace(self, **changes) if changes else self

    @property
    def fits_format_1(self) -> bool:
        """Whether a server that knows only the command log's first format would read it as it is meant."""
        kinds = [each.type for each in self.columns]
        return (
            (self.value_format, self.value_options) == ("JSON", NO_OPTIONS)
            and self.key_format in ("KAFKA", "JSON", "NONE")
            and not self.headers
            and not any(each.holds(base) for each in kinds for base in ("TIMESTAMP", "DATE", "TIME", "BYTES"))
            and all(each.name != self.timestamp for each in self.keys)
        )

    @property
    def row(self) -> tuple[ColumnDef, ...]:
        return *self.columns, *PSEUDO, *(BOUNDS if self.window else ())

    def __str__(self) -> str:
        return f"{self.kind.lower()} {self.name}"
