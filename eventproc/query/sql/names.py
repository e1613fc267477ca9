"""Name resolution: which stream or table each column in a query comes from."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from eventproc.query.catalog.relations import BOUNDS, PSEUDO, Relation
from eventproc.query.catalog.types import DataType, quoted
from eventproc.query.common.errors import TextError, suggestion
from eventproc.query.common.terms import Column, Part, Term
from eventproc.streams.planning.graph import Writers


class TypedTerm(NamedTuple):
    term: Term
    type: DataType


@dataclass(eq=False)
class FromItem:
    """A stream or a table, in FROM. Its part of a row has all that `Relation.row` lists."""

    relation: Relation
    alias: str
    #: The names of the columns that the query uses.
    used: set[str] = field(default_factory=set)
    #: The queries that write its topic, as for `Source.upstream`.
    upstream: Mapping[str, Writers] = field(default_factory=dict)
    #: For a stream whose topic is read from the start for a table's sake, its own first offsets.
    starts: Sequence[int] = ()
    #: Whether a stream's records with a null value go on, as None.
    keeps_nulls: bool = False
    #: Whether the query's repartition topics may hold rows from before the relation gained columns.
    may_have_grown: bool = False

    def __post_init__(self) -> None:
        self.part = Part(self.relation.row)
        self.indexes = {each.name: index for index, each in enumerate(self.relation.row)}
        self._types = [each.type for each in self.relation.row]

    def column(self, name: str, at: int = 0) -> TypedTerm:
        self.used.add(name)
        index = self.indexes[name]
        return TypedTerm(Term("column", value=Column(self.part, index), at=at), self._types[index])

    @property
    def starred(self) -> list[str]:
        relation = self.relation
        columns = (
            (*relation.keys, *BOUNDS, *relation.values, *relation.headers)
            if relation.window
            else relation.columns
        )
        return [each.name for each in columns]


@dataclass
class SqlScope:
    inputs: list[FromItem]
    #: Columns that the query itself makes: a window's bounds, or the key of a join.
    made: dict[str, TypedTerm] = field(default_factory=dict)

    def find(self, alias: str | None, name: str, at: int) -> TypedTerm:
        if name in self.made and (alias is None or name not in self.input_named(alias, at).indexes):
            return self.made[name]
        inputs = [self.input_named(alias, at)] if alias else self.inputs
        having = [each for each in inputs if name in each.indexes]
        if len(having) > 1:
            choices = " or ".join(f"{each.alias}.{name}" for each in having)
            raise TextError(at, f"several of the joined have a column {name}; write {choices}")
        if not having:
            raise TextError(at, self._missing(inputs, name))
        return having[0].column(name, at)

    def input_named(self, alias: str, at: int) -> FromItem:
        by_name = [each for each in self.inputs if each.relation.name == alias]
        for each in [*(each for each in self.inputs if each.alias == alias), *by_name[: len(by_name) == 1]]:
            return each
        if any(alias in each.indexes for each in self.inputs):
            raise TextError(at, f"{alias} is a column; write {alias}->field for a field of a STRUCT")
        aliases = [each.alias for each in self.inputs]
        raise TextError(
            at, f"FROM has no {alias}; {suggestion(alias, aliases, 'it has ' + ', '.join(aliases))}"
        )

    def output_name(self, alias: str | None, name: str, at: int) -> str:
        """Name a plain column in the result. If several sides have that column, its alias is the prefix."""
        if alias and sum(name in each.indexes for each in self.inputs) > 1:
            return f"{self.input_named(alias, at).alias}_{name}"
        return name

    def starred(self, alias: str | None, at: int) -> Iterator[tuple[str, TypedTerm]]:
        if not alias and "ROWKEY" in self.made:
            yield "ROWKEY", self.made["ROWKEY"]
        for each in [self.input_named(alias, at)] if alias else self.inputs:
            for name in each.starred:
                yield f"{each.alias}_{name}" if len(self.inputs) > 1 else name, each.column(name, at)

    def _missing(self, inputs: list[FromItem], name: str) -> str:
        if not inputs:
            return f"a constant is needed here, and {name} is a name; a string goes between single quotes"
        if name in (each.name for each in BOUNDS):
            return f"{name} is known only once the rows are in a WINDOW: in SELECT, and in HAVING"
        names = [each.name for source in inputs for each in (*source.relation.columns, *PSEUDO)]
        spelled = [each if each == each.upper() and each.isidentifier() else quoted(each) for each in names]
        where = " or ".join(str(each.relation) for each in inputs)
        return f"there is no column {name} in {where}; {suggestion(name, spelled, 'DESCRIBE lists them')}"
