"""Turns a query's text into a plan, or raises TextError for what is wrong with it."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from eventproc.query.common.budget import begin_record
from eventproc.query.common.errors import TextError
from eventproc.query.common.limits import MAX_FIELDS, MAX_PARTS, MAX_SOURCES, MAX_TERMS
from eventproc.query.common.terms import Part, Term, aggregates_in, all_of, parts_in, ungrouped
from eventproc.query.epl import type_checking as checks
from eventproc.query.epl.names import EplScope, FieldSource
from eventproc.query.epl.parser import parse
from eventproc.query.epl.plan import Pattern, QueryPlan, Scan, SourcePlan, Subquery
from eventproc.query.epl.resolver import EplResolver, restricted
from eventproc.query.epl.syntax import FilterSpec, SelectItem, SelectSpec, StreamSpec, ViewSpec
from eventproc.query.epl.user_functions import Registered
from eventproc.query.epl.views import add_views, period_of

_NEEDS_A_VIEW = (
    "needs a view, to say which events it keeps; add one, such as .win:time(1 min) or .std:latest(id)"
)

_Set = frozenset[int]
MAX_GROUPING_SETS = 256

_AT_ONCE = "this is true before anything has happened; put it with an event or a timer, as in (B and not A)"


def analyse(text: str, functions: Mapping[str, Registered]) -> QueryPlan:
    begin_record()  # for all the constants that are folded
    return _Analyser(functions).plan(*parse(text))


class _Analyser:
    def __init__(self, functions: Mapping[str, Registered]) -> None:
        self._resolver = EplResolver(functions, self._subquery)
        self._value = self._resolver.value
        self._scans: dict[str, Scan] = {}
        self._subqueries: dict[SelectSpec, Term] = {}
        self._sources = 0

    def plan(self, select: SelectSpec, digest: str) -> QueryPlan:
        sources, scope = self._from(select.sources)
        in_where = restricted(scope, "in WHERE", "aggregate")
        where = select.where and self._value(select.where, in_where, "boolean")
        keys, sets = _grouping_sets(select.group, lambda term: self._key(term, select, scope))
        scope = replace(scope, keys=keys)
        columns = self._columns(select, scope)
        named = {name: term for name, term in columns if name}
        aliases = {each.alias: named[each.alias] for each in select.columns if each.alias}
        aliased = replace(scope, aliases=aliases)
        if len(select.order) > MAX_PARTS:
            raise TextError(
                select.order[MAX_PARTS][0].at, f"ORDER BY can have at most {MAX_PARTS} expressions"
            )
        limit, offset = select.limit or (None, 0)
        plan = QueryPlan(
            scans=self._scans,
            sources=sources,
            where=where,
            columns=columns,
            keys=keys,
            sets=sets,
            having=select.having and self._value(select.having, aliased, "boolean"),
            order=[(self._sort_key(term, aliased), way == "desc") for term, way in select.order],
            subqueries=[term.value for term in self._subqueries.values()],
            distinct=select.distinct,
            offset=offset,
            limit=limit,
            rstream=select.rstream,
            fingerprint=digest,
        )
        if not select.group and not aggregates_in(plan.results):
            plan.sets = None
        _check(plan, select)
        return plan

    def _from(self, written: list[StreamSpec]) -> tuple[list[SourcePlan], EplScope]:
        sources, origins = list[SourcePlan](), list[FieldSource]()
        for each in written:
            source, origin = self._source(each, in_subquery=False)
            if len(written) > 1 and not (source.views or source.statistic):
                raise TextError(each.at, f"each side of a join {_NEEDS_A_VIEW}")
            if origin.names and any(other.names[:1] == origin.names[:1] for other in origins):
                raise TextError(
                    each.at, f"two sources are named {origin.names[0]}; give each its own alias, with AS"
                )
            sources.append(source)
            origins.append(origin)
            source.join = each.join
            if each.on:
                scope = restricted(EplScope(origins, None), "in ON", "aggregate", "subquery", "now")
                source.on = self._value(each.on, scope, "boolean")
        return sources, EplScope(origins, origins[0] if len(origins) == 1 else None)

    def _source(self, written: StreamSpec, in_subquery: bool) -> tuple[SourcePlan, FieldSource]:
        self._sources += 1
        if self._sources > MAX_SOURCES:
            raise TextError(
                written.at, f"a query can have at most {MAX_SOURCES} sources, with its subqueries"
            )
        what, names = written.what, [written.alias] if written.alias else []
        if isinstance(what, FilterSpec):
            scan = self._scan(what)
            origin = FieldSource([*names, what.target], scan, part := Part(scan.slots))
            source = SourcePlan(label=origin.names[0], scan=scan, events=[part])
        else:
            if in_subquery:
                raise TextError(written.at, "a subquery reads a target, and not a pattern")
            reader = _PatternAnalyser(self._resolver, self._scan)
            pattern, origin = reader.read(what), FieldSource(names, tags=reader.tags)
            events = [tag.part for tag in reader.tags.values() if tag.part]
            source = SourcePlan(label="pattern", pattern=pattern, events=events)
        for each in origin, *origin.tags.values():
            each.source = source
        scope = restricted(EplScope([origin], origin), "in a filter or a view", "aggregate", "lag")
        in_view = restricted(scope, "in a subquery or a view", "subquery")
        if isinstance(what, FilterSpec):
            in_filter = in_view if in_subquery else scope
            source.filter = all_of([self._value(each, in_filter, "boolean") for each in what.filters])
        add_views(source, origin, written.views, lambda term, kind: self._value(term, in_view, kind))
        return source, origin

    def _scan(self, events: FilterSpec) -> Scan:
        if events.target.startswith("_"):
            raise TextError(events.at, "a target's name starts with a letter")
        return self._scans.setdefault(events.target, Scan(events.target, events.at))

    def _key(self, term: Term, select: SelectSpec, scope: EplScope) -> Term:
        """A GROUP BY key may be a column's alias, unless that column uses a field of that name."""
        for column in select.columns if term.op == "name" else ():
            named = (each.value[-1] for each in column.term.walk() if each.op == "name")
            if (column.alias,) == term.value and column.alias not in named:
                term = column.term
                break
        return self._value(term, restricted(scope, "in GROUP BY", "aggregate", "subquery"))

    def _sort_key(self, term: Term, scope: EplScope) -> Term:
        if term.op == "literal":
            raise TextError(term.at, "a constant sorts nothing; write the expression or its alias")
        return self._value(term, scope)

    def _columns(self, select: SelectSpec, scope: EplScope) -> list[tuple[str | None, Term]]:
        columns: list[tuple[str | None, Term]] = []
        names: set[str | None] = set()
        for column in select.columns:
            for name, term in self._column(column, scope):
                if name and name in names:
                    raise TextError(column.term.at, f"two columns are named {name[:80]}; rename one with AS")
                names.add(name)
                columns.append((name, term))
        return columns

    def _column(self, column: SelectItem, scope: EplScope) -> list[tuple[str | None, Term]]:
        term = column.term
        if term.op == "name" and term.value == ("*",) and not scope.default:
            if column.alias:
                raise TextError(
                    term.at, "in a join, * is a column for each source; write a.* AS name for one"
                )
            return [
                (each.names[0] if each.names else None, each.field((), term.at)) for each in scope.origins
            ]
        spread = term.op == "name" and term.value[-1] == "*" and not column.alias
        found = self._value(term, scope, "hash" if spread else "any")
        return [(None if spread else column.alias or column.text, found)]

    def _subquery(self, term: Term, outer: EplScope, exists: bool) -> Term:
        select: SelectSpec = term.value
        if select in self._subqueries:  # MIN and MAX resolve their arguments twice
            return self._subqueries[select]
        clauses = {
            "a join": select.sources[1:],
            "GROUP BY": select.group,
            "HAVING": select.having,
            "ORDER BY": select.order,
            "LIMIT": select.limit,
            "RSTREAM": select.rstream,
            "more than one column": not exists and select.columns[1:],
        }
        if forbidden := next((name for name, there in clauses.items() if there), None):
            raise TextError(select.at, f"a subquery cannot have {forbidden}; use a join, or a second query")
        source, origin = self._source(select.sources[0], in_subquery=True)
        subquery = Subquery(gives="exists" if exists else "in" if term.args else "value", source=source)
        scope = restricted(EplScope([origin], None, outer, subquery), "in a subquery", "subquery", "lag")
        if select.where:
            subquery.where = self._value(select.where, restricted(scope, "in WHERE", "aggregate"), "boolean")
        sought, written = [self._value(each, outer) for each in term.args], select.columns[0].term
        if written.op == "name" and written.value == ("*",):
            value = None if exists else origin.field((), written.at)
        else:
            value = self._value(written, scope)
        if value and aggregates_in([value]):
            correlated = [each for each in value.walk() if parts_in(each) == {subquery.outer_part}]
            if exists or ungrouped(value, correlated):
                mixes = "mixes aggregates with a field of one event"
                what = "is always true of an aggregate" if exists else mixes
                raise TextError(written.at, f"this subquery {what}; select only aggregates, or none")
        if value and not exists:
            (*sought, subquery.value), _ = checks.unify([*sought, value])
        if not (source.views or source.statistic or subquery.incremental):
            raise TextError(select.sources[0].at, f"this subquery {_NEEDS_A_VIEW}")
        kind = subquery.value.kind if subquery.value and not sought else "boolean"
        self._subqueries[select] = Term("subquery", (*subquery.outer, *sought), subquery, kind, term.at)
        return self._subqueries[select]


class _PatternAnalyser:
    def __init__(self, resolver: EplResolver, scan_of: Callable[[FilterSpec], Scan]) -> None:
        self.tags: dict[str, FieldSource] = {}
        self._resolver, self._scan_of = resolver, scan_of

    def read(self, term: Term) -> Pattern:
        if term.size > MAX_PARTS:
            raise TextError(term.at, f"a pattern can have at most {MAX_PARTS} events, timers and operators")
        if _true_at_once(pattern := self._read(term)):
            raise TextError(term.at, _AT_ONCE)
        return pattern

    def _read(self, term: Term) -> Pattern:
        if term.op == "event":
            return self._event(*term.value)
        children = tuple(map(self._read, term.args))
        if term.op == "timer":
            return self._timer(term.value, children)
        if term.op in ("every", "not") and _true_at_once(children[0]):
            raise TextError(term.args[0].at, _AT_ONCE)
        op: Any = term.op
        return Pattern(op=op, children=children)

    def _event(self, tag: str | None, events: FilterSpec) -> Pattern:
        scan = self._scan_of(events)
        own = FieldSource([tag or events.target, events.target], scan, Part(scan.slots))
        others = [origin for name, origin in self.tags.items() if name != own.names[0]]
        scope = restricted(EplScope([own, *others], own), "in a pattern's filter", "aggregate", "lag")
        condition = all_of([self._resolver.value(each, scope, "boolean") for each in events.filters])
        kept = tag and self.tags.setdefault(tag, FieldSource([tag], scan, Part(scan.slots)))
        if kept and kept.scan is not scan:
            raise TextError(events.at, f"the tag {tag} already stands for another target; choose another")
        return Pattern(op="event", scan=scan, own=own.part, filter=condition, tag=kept.part if kept else None)

    def _timer(self, timer: ViewSpec, children: tuple[Pattern, ...]) -> Pattern:
        if timer.name != ("timer:within" if children else "timer:interval") or len(timer.settings) != 1:
            raise TextError(
                timer.at,
                f"{timer.name} is not supported like this; write timer:interval(1 min) to wait, or "
                "A where timer:within(1 min) to give up",
            )
        scope = restricted(EplScope([], None), "in a timer", "aggregate", "lag", "subquery", "now")
        period = period_of(timer.settings[0][0], lambda term, kind: self._resolver.value(term, scope, kind))
        return Pattern(op="within" if children else "interval", children=children, period=period)


def _true_at_once(pattern: Pattern) -> bool:
    if pattern.op in ("event", "interval", "not"):
        return pattern.op == "not"
    return (any if pattern.op == "or" else all)(map(_true_at_once, pattern.children))


def _check(plan: QueryPlan, select: SelectSpec) -> None:
    if sum(term.size for term in plan.results) > MAX_TERMS:
        raise TextError(
            select.at, f"this query has more than {MAX_TERMS:,} terms, with its aliases written out"
        )
    for scan in plan.scans.values():
        if len(scan.slots) > MAX_FIELDS:
            raise TextError(scan.at, f"a query can use at most {MAX_FIELDS:,} fields of a target")
    if plan.sets and len(plan.sets) > 1 and not plan.per_group:
        stray = next(filter(None, (ungrouped(term, plan.keys) for term in plan.results)))
        raise TextError(
            stray.at, "with ROLLUP, CUBE or GROUPING SETS, a field is in GROUP BY or in an aggregate"
        )
    if plan.rstream:
        source = plan.sources[0]
        if plan.sets is not None or len(plan.sources) > 1 or source.lags or not source.removes:
            raise TextError(
                select.at,
                "RSTREAM selects the events that leave one source's views, so it needs a view that they "
                "leave, and takes no join, aggregate, PREV or PRIOR",
            )


def _grouping_sets(written: list[Term], resolve: Callable[[Term], Term]) -> tuple[list[Term], list[_Set]]:
    """Expand GROUP BY, with ROLLUP, CUBE and GROUPING SETS. Return the keys, and each set's key indexes."""
    keys: list[Term] = []

    def indexes(term: Term) -> _Set:
        members = [resolve(each) for each in (term.args if term.op == "together" else [term])]
        for member in members:
            if member.op == "literal":
                raise TextError(
                    member.at, "grouping by a constant makes one group; write the field or its alias"
                )
            if member not in keys:
                keys.append(member)
            if len(keys) > MAX_PARTS:
                raise TextError(member.at, f"GROUP BY can have at most {MAX_PARTS} expressions")
        return frozenset(map(keys.index, members))

    def sets_of(term: Term) -> list[_Set]:
        if term.op != "sets":
            return [indexes(term)]
        if term.value == "GROUPING_SETS":
            return _listed((each for member in term.args for each in sets_of(member)), term.at)
        members = list(map(indexes, term.args))
        if term.value == "ROLLUP":
            return _listed((_joined(members[:count]) for count in range(len(members), -1, -1)), term.at)
        return _crossed([[member, frozenset()] for member in members], term.at)

    return keys, list(dict.fromkeys(_crossed(list(map(sets_of, written)), written[0].at if written else 0)))


def _joined(sets: Iterable[_Set]) -> _Set:
    return frozenset().union(*sets)


def _crossed(choices: list[list[_Set]], at: int) -> list[_Set]:
    return _listed(map(_joined, itertools.product(*choices)), at)


def _listed(sets: Iterator[_Set], at: int) -> list[_Set]:
    found = list(itertools.islice(sets, MAX_GROUPING_SETS + 1))
    if len(found) > MAX_GROUPING_SETS:
        raise TextError(
            at, f"this makes more than {MAX_GROUPING_SETS} grouping sets; list those that are needed"
        )
    return found
