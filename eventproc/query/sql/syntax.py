"""SQL statements as parsed. Their expressions are terms whose names are not resolved yet."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from eventproc.query.catalog.relations import ColumnDef, RelationKind, Window
from eventproc.query.catalog.types import DataType
from eventproc.query.common.terms import Term

JoinKind = Literal["inner", "left", "right", "full"]


class Name(NamedTuple):
    text: str
    at: int


class Within(NamedTuple):
    """In milliseconds."""

    before: int
    after: int
    grace: int | None


@dataclass(frozen=True)
class From:
    name: Name
    alias: Name | None
    #: How it is joined to those before it.
    join: JoinKind = "inner"
    within: Within | None = None
    on: Term | None = None


@dataclass(frozen=True)
class Select:
    #: A term "all" is a star, and its value is the alias before it.
    columns: list[tuple[Term, Name | None]]
    sources: list[From]
    window: Window | None
    where: Term | None
    group_by: list[Term]
    partition_by: list[Term]
    having: Term | None
    #: CHANGES or FINAL.
    emit: Name | None
    limit: int | None
    #: Whether it is that of a CREATE, whose stream or table gets its columns.
    creates: bool = False


@dataclass(frozen=True)
class Create:
    kind: RelationKind
    if_absent: bool
    name: Name
    columns: list[ColumnDef] | None
    properties: list[tuple[Name, Term]]
    select: Select | None
    or_replace: bool = False
    #: CREATE SOURCE.
    read_only: bool = False


@dataclass(frozen=True)
class Alter:
    kind: RelationKind
    name: Name
    added: list[ColumnDef]


@dataclass(frozen=True)
class InsertSelect:
    name: Name
    select: Select


@dataclass(frozen=True)
class InsertValues:
    name: Name
    columns: list[Name] | None
    rows: list[list[Term]]


@dataclass(frozen=True)
class Drop:
    kind: RelationKind
    if_present: bool
    name: Name
    delete_topic: bool


@dataclass(frozen=True)
class DefineType:
    """CREATE TYPE or, with no type, DROP TYPE."""

    name: Name
    type: DataType | None
    #: IF NOT EXISTS, or IF EXISTS.
    conditional: bool


@dataclass(frozen=True)
class Terminate:
    query: Name
    everything: bool


@dataclass(frozen=True)
class Pause:
    """PAUSE, or RESUME."""

    query: Name
    everything: bool
    paused: bool


@dataclass(frozen=True)
class Print:
    topic: Name
    from_beginning: bool
    #: Every so many records are shown.
    interval: int
    limit: int | None


@dataclass(frozen=True)
class Show:
    #: Its words, such as "ALL TOPICS".
    what: Name


@dataclass(frozen=True)
class Describe:
    name: Name
    extended: bool


@dataclass(frozen=True)
class DescribeFunction:
    name: Name


@dataclass(frozen=True)
class Explain:
    query: Name | Select


@dataclass(frozen=True)
class Assign:
    """SET and DEFINE or, with no value, UNSET and UNDEFINE."""

    variable: bool
    name: str
    value: str | None


Statement = (
    Select
    | DefineType
    | Create
    | InsertSelect
    | InsertValues
    | Alter
    | Drop
    | Terminate
    | Pause
    | Print
    | Show
    | Describe
    | DescribeFunction
    | Explain
    | Assign
)
