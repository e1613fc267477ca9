"""The logical plan of a SELECT, which the analyser builds and `topology` compiles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from msgspec import structs

from eventproc.query.catalog.relations import BOUNDS, Window
from eventproc.query.common.terms import Part, Term, aggregates_in
from eventproc.query.sql.formats import KeyCodec
from eventproc.query.sql.names import FromItem, TypedTerm
from eventproc.query.sql.syntax import JoinKind, Within
from eventproc.streams.planning.graph import Writers

#: For new queries. From 3 on, a projection passes on null values, and a table gets its TIMESTAMP's time.
QUERY_VERSION = 3
#: The part of a group's row that has its window.
WINDOW_PART = Part(BOUNDS)


@dataclass(frozen=True)
class Partitioning:
    """How the records are keyed and partitioned at some step."""

    #: For each of the key's columns, the expressions that have its value.
    parts: list[list[TypedTerm]]
    codec: KeyCodec
    #: None after a repartition, whose topic gets the partition count of what it is joined with.
    partitions: int | None
    #: After an outer join, the other side's expressions. A sink's key may be selected by one of them.
    outer_keys: tuple[TypedTerm, ...] = ()
    #: The window whose bytes end each key, if that comes from a windowed stream or table.
    window: Window | None = None

    def keyed_by(self, *values: TypedTerm) -> bool:
        return len(values) == len(self.parts) and all(map(list.__contains__, self.parts, values))


@dataclass(frozen=True)
class Join:
    """Joins `input` to all the inputs before it."""

    input: FromItem
    kind: JoinKind
    within: Within | None
    codec: KeyCodec
    #: The new key of each side that must be repartitioned.
    left_key: Term | None
    right_key: Term | None
    #: For two tables, if each left row keeps its key and joins the right row that this gives the key of.
    foreign_key: Term | None = None


@dataclass(frozen=True)
class Grouping:
    keys: list[Term]
    codec: KeyCodec
    #: Whether the records already have that key, and so need no repartition.
    in_place: bool
    window: Window | None
    final: bool
    having: Term | None


@dataclass(kw_only=True)
class SelectPlan:
    inputs: list[FromItem]
    joins: list[Join] = field(default_factory=list)
    where: Term | None
    grouping: Grouping | None
    columns: list[tuple[str, TypedTerm]]
    #: The result's partitioning, and whether PARTITION BY set it.
    partitioning: Partitioning
    rekeyed: bool
    limit: int | None
    #: The window's bounds, if only a star selects them. A sink has them in its key, and not as columns.
    starred_bounds: frozenset[str] = frozenset()
    #: That of the stored query, whose steps have to stay as they were.
    version: int = QUERY_VERSION

    @property
    def topics(self) -> set[str]:
        return {each.relation.topic for each in self.inputs}

    def set_upstream(self, upstream: Mapping[str, Writers]) -> None:
        """Have the topologies that are built from now on merge their inputs by these writers' watermarks."""
        for each in self.inputs:
            each.upstream = upstream

    def start_streams_at(self, offsets: Mapping[str, Sequence[int]]) -> None:
        """Have a stream skip what is before these offsets, where a table reads its topic from the start."""
        tables = {each.relation.topic for each in self.inputs if each.relation.kind == "TABLE"}
        for each in self.inputs:
            if each.relation.kind == "STREAM" and each.relation.topic in tables:
                each.starts = offsets.get(each.relation.topic, each.starts)

    def set_final_grace(self, grace: int) -> None:
        """Give this grace to each EMIT FINAL window and outer join that names none."""
        if (by := self.grouping) and by.final and by.window and by.window.grace is None:
            self.grouping = replace(by, window=structs.replace(by.window, grace=grace))
        for index, join in enumerate(self.joins):
            if join.kind != "inner" and join.within and join.within.grace is None:
                self.joins[index] = replace(join, within=join.within._replace(grace=grace))

    @property
    def reads_table(self) -> bool:
        return self.inputs[0].relation.kind == "TABLE"

    @property
    def gives_table(self) -> bool:
        return self.reads_table or self.grouping is not None

    @property
    def window(self) -> Window | None:
        """That of the result's keys."""
        return self.grouping.window if self.grouping else self.partitioning.window

    @property
    def aggregates(self) -> list[Term]:
        having = self.grouping.having if self.grouping else None
        return aggregates_in([*(each.term for _, each in self.columns), *filter(None, [having])])

    @property
    def key_places(self) -> list[int | None]:
        """For each key column, the index of a result column that has its value."""
        values = [each for _, each in self.columns]

        def first(choices: Sequence[TypedTerm]) -> int | None:
            return next((index for index, each in enumerate(values) if each in choices), None)

        parts, sides = self.partitioning.parts, self.partitioning.outer_keys
        if self.version >= 3 and sides and parts[0][0] in sides:  # as in ksqlDB, the leftmost source's column
            for each in sides:
                if each.term.op == "column" and each in values:
                    return [values.index(each)]
        return [first(sides) if index is None else index for index in map(first, parts)]
