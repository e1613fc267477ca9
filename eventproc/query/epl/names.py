"""Name resolution: which source or tagged event each field in an expression comes from."""

from dataclasses import dataclass, field, replace

from eventproc.query.catalog.fields import ABSENT, Path, name_of, reach
from eventproc.query.common.errors import TextError, suggestion
from eventproc.query.common.terms import Column, Function, Part, Term, literal, parts_in
from eventproc.query.epl.plan import Scan, SourcePlan, Subquery

_REACH = Function(
    lambda value, path: None if (found := reach(value, path)) is ABSENT else found,
    ("any",) * 2,
    "any",
    metered=False,
)


@dataclass(eq=False)
class FieldSource:
    """Something that has fields: an event, a pattern's match, or a row of statistics."""

    #: The names that can qualify its fields. Messages show the first.
    names: list[str]
    scan: Scan | None = None
    part: Part | None = None
    #: For a match, its tagged events. For statistics, their columns.
    tags: dict[str, "FieldSource"] = field(default_factory=dict)
    stats: dict[str, Term] = field(default_factory=dict)
    source: SourcePlan | None = None

    def field(self, path: Path, at: int, presence: bool = False) -> Term:
        """Resolve a field. An empty path means the whole event."""
        if "*" in path[:-1]:
            raise TextError(at, "nothing can follow a *")
        path = path[:-1] if path[-1:] == ("*",) else path
        if self.scan and self.part:
            index = self.scan.index(path, presence)
            plain = path and not presence
            column = Column(self.part, index, self.scan.slots[index] if plain else None)
            return Term("column", (), column, "any" if plain else "boolean" if presence else "hash", at)
        members = self.tags or self.stats
        if not path:
            names, terms = list(members), tuple(self.field((name,), at) for name in members)
            gather = Function(lambda *found: dict(zip(names, found, strict=True)), (), "hash", sees_null=True)
            return Term("apply", terms, gather, "hash", at)
        if path[0] in self.tags:
            return self.tags[str(path[0])].field(path[1:], at, presence)
        if path[0] in self.stats:
            found = self.stats[str(path[0])]
            return literal(True, at) if presence else at_path(replace(found, at=at), path[1:])
        name = name_of(path[:1])
        if self.stats:
            hint = suggestion(
                name, members, f"it has {', '.join(members)}; to keep a field, pass it to the view"
            )
            raise TextError(at, f"a view of statistics has no field {name}; {hint}")
        hint = f"write {next(iter(members))}.{name}" if members else "tag one, as in a=A"
        raise TextError(at, f"a pattern's fields are those of its tagged events; {hint}")


def at_path(term: Term, path: Path) -> Term:
    """Return a term for `path` inside a computed value. A missing member is null."""
    path = tuple(step for step in path if step != "*")
    return Term("apply", (term, literal(path)), _REACH, at=term.at) if path else term


@dataclass
class EplScope:
    origins: list[FieldSource]
    #: The source whose fields need no qualifier.
    default: FieldSource | None
    #: Within a subquery: the query around it.
    outer: "EplScope | None" = None
    subquery: Subquery | None = None
    #: What may not appear here ("aggregate", "subquery", "lag", "now"), with the clause that forbids it.
    forbidden: dict[str, str] = field(default_factory=dict)
    aliases: dict[str, Term] = field(default_factory=dict)
    keys: list[Term] = field(default_factory=list)

    def field(self, path: Path, at: int, presence: bool = False) -> Term:
        if origin := self.qualified(path[0], at):
            return origin.field(path[1:], at, presence)
        if self.outer and self.subquery and self.outer.qualified(path[0], at):
            outer, term = self.subquery.outer, self.outer.field(path, at, presence)
            if term not in outer:
                outer.append(term)
            slot = term.value.slot if term.op == "column" else None
            return Term(
                "column", (), Column(self.subquery.outer_part, outer.index(term), slot), term.kind, at
            )
        if self.default:
            return self.default.field(path, at, presence)
        if not self.origins:
            raise TextError(at, "this has to be a constant")
        known = [name for each in self.visible() for name in each.names]
        known += [name for each in (self.outer.visible() if self.outer else ()) for name in each.names]
        example = f"as in {known[0]}.{name_of(path)}" if known else "with AS"
        hint = suggestion(str(path[0]), known, "") if len(path) > 1 else ""
        where = "a subquery" if self.outer else "a join"
        raise TextError(
            at, f"in {where}, a field needs its target or alias first; {hint or f'name it, {example}'}"
        )

    def qualified(self, name: str | int, at: int) -> FieldSource | None:
        found = [each for each in self.visible() if name in each.names[:1]]
        found = found or [each for each in self.visible() if name in each.names]
        if len(found) > 1:
            raise TextError(at, f"{name} is read more than once here; give each an alias, and use that")
        return found[0] if found else None

    def origin_of(self, term: Term) -> FieldSource | None:
        """Return the one source that all the term's fields come from, or None."""
        found = [each for each in self.visible() if each.part in parts_in(term)] or self.origins
        return found[0] if len(found) == 1 else None

    def visible(self) -> list[FieldSource]:
        return [each for origin in self.origins for each in (origin, *origin.tags.values())]
