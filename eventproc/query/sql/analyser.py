"""Checks a SELECT against the catalog, and makes its plan."""

from collections.abc import Callable
from dataclasses import replace

from eventproc.query.catalog import types
from eventproc.query.catalog.relations import BOUNDS, Relation
from eventproc.query.catalog.types import INTEGER, NULL
from eventproc.query.common.errors import TextError
from eventproc.query.common.limits import MAX_FIELDS, MAX_PARTS, MAX_SOURCES
from eventproc.query.common.terms import Column, Term, aggregates_in, literal, parts_in, ungrouped
from eventproc.query.sql.exploding import check_table_functions
from eventproc.query.sql.expression_parser import distinct_names
from eventproc.query.sql.formats import KeyCodec, codec_of, key_format_for
from eventproc.query.sql.names import FromItem, SqlScope, TypedTerm
from eventproc.query.sql.naming import ColumnNamer, repartitioned_star, with_keys
from eventproc.query.sql.plan import QUERY_VERSION, WINDOW_PART, Grouping, Join, Partitioning, SelectPlan
from eventproc.query.sql.resolver import SqlResolver
from eventproc.query.sql.syntax import From, Name, Select
from eventproc.query.sql.windowed import bounds_width, described, key_window

#: Raises TextError if there is no such stream or table.
Finder = Callable[[Name], Relation]
_NOT_COPARTITIONED = (
    "two tables need the same number of partitions to be joined on both their primary keys; copy one with "
    "CREATE TABLE ... WITH (PARTITIONS = ...) AS SELECT"
)


def analyse(select: Select, find: Finder, version: int = QUERY_VERSION) -> SelectPlan:
    inputs = _inputs(select, find)
    check_table_functions(select, inputs[0].relation.kind == "TABLE")
    resolver = SqlResolver(scope := SqlScope(inputs[:1]), version)
    partitioning, joins = _partitioning_of(inputs[0]), []
    for written, new in zip(select.sources[1:], inputs[1:], strict=True):
        scope.inputs.append(new)
        _check_windows(resolver, written, new, partitioning)
        window = partitioning.window
        join, partitioning = _plan_join(resolver, written, new, partitioning)
        joins.append(join)
        partitioning = replace(partitioning, window=window)
    where = select.where and resolver.condition(select.where, "WHERE")
    clause = "GROUP BY" if select.group_by else "PARTITION BY"
    written_keys = select.group_by or select.partition_by
    keys = _keys(resolver, clause, written_keys)
    bounds = [Term("column", value=Column(WINDOW_PART, index)) for index in range(len(BOUNDS))]
    if select.window:
        for each, term in zip(BOUNDS, bounds, strict=True):
            scope.made[each.name] = TypedTerm(term, each.type)
    columns = _columns(resolver, select, keys, former_names=version < 3)
    having = select.having and resolver.condition(select.having)
    results = [*(each.term for _, each in columns), *filter(None, [having])]
    aggregates, grouping = aggregates_in(results), None
    _check_clauses(select, inputs, aggregates)
    if aggregates and not keys:
        keys = [TypedTerm(literal(1), INTEGER)]
    if written_keys or aggregates:
        first = inputs[0].relation
        in_place = partitioning.keyed_by(*keys) and first.kind == "STREAM" and not first.has_foreign_json_keys
        in_place = in_place and not (aggregates and first.window)
        kinds = tuple(each.type for each in keys)
        names = tuple(f"K{index}" for index in range(len(keys))) if keys[1:] else ()
        codec = partitioning.codec
        if not in_place:
            codec = KeyCodec(key_format_for(kinds, codec.format), kinds, names)
        window = partitioning.window if keys and not aggregates else None
        partitioning = Partitioning([[each] for each in keys], codec, None, window=window)
        if aggregates:
            terms = [each.term for each in keys]
            _check_grouped(results, [*terms, *bounds])
            final = select.emit is not None and select.emit.text == "FINAL"
            grouping = Grouping(terms, codec, in_place, select.window, final, having)
    return SelectPlan(
        inputs=inputs,
        joins=joins,
        where=where,
        grouping=grouping,
        columns=columns,
        partitioning=partitioning,
        rekeyed=bool(select.partition_by),
        limit=select.limit,
        version=version,
        starred_bounds=_starred_bounds(select, inputs),
    )


def _starred_bounds(select: Select, inputs: list[FromItem]) -> frozenset[str]:
    is_starred = (
        inputs[0].relation.window and not inputs[1:] and any(it.op == "all" for it, _ in select.columns)
    )
    return frozenset(each.name for each in BOUNDS if is_starred)


def _inputs(select: Select, find: Finder) -> list[FromItem]:
    if len(select.sources) > MAX_SOURCES:
        raise TextError(select.sources[MAX_SOURCES].name.at, f"a query joins at most {MAX_SOURCES}; split it")
    aliases = distinct_names([each.alias or each.name for each in select.sources])
    return [FromItem(find(each.name), alias) for each, alias in zip(select.sources, aliases, strict=True)]


def _keys(resolver: SqlResolver, clause: str, written: list[Term]) -> list[TypedTerm]:
    if len(written) > MAX_PARTS:
        raise TextError(written[MAX_PARTS].at, f"{clause} takes at most {MAX_PARTS} expressions")
    keys = [resolver.value(each, clause) for each in written]
    if clause == "PARTITION BY" and [each.type for each in keys] == [NULL]:
        return []
    for index, (key, term) in enumerate(zip(keys, written, strict=True)):
        if key.type.holds("MAP") or not key.type.is_known:
            raise TextError(term.at, f"{key.type} cannot be a key; use one of its values, or CAST it")
        if key in keys[:index]:
            raise TextError(term.at, f"this is in {clause} twice; leave one out")
    return keys


def _columns(
    resolver: SqlResolver, select: Select, keys: list[TypedTerm], former_names: bool
) -> list[tuple[str, TypedTerm]]:
    scope, found = resolver.scope, list[tuple[Name, TypedTerm]]()
    namer, stars = ColumnNamer(scope, select, former_names), list[tuple[Name, TypedTerm]]()
    rekeys = select.creates and bool(select.partition_by) and not former_names
    for term, alias in select.columns:
        if term.op == "all":
            stars = [(Name(name, term.at), value) for name, value in scope.starred(term.value, term.at)]
            found += repartitioned_star(scope, select, term, stars) if rekeys else stars
        elif term.op == "all fields":
            found += [(Name(name, term.at), _known(value, term)) for name, value in resolver.fields(term)]
        else:
            value = _known(resolver.value(term), term)
            if term.op == "name":
                alias = alias or Name(scope.output_name(term.value[0], term.value[1], term.at), term.at)
            found.append((alias or namer.name(term, found), value))
        if len(found) > MAX_FIELDS:
            raise TextError(term.at, f"a result has at most {MAX_FIELDS:,} columns; select fewer")
    if rekeys and stars:
        found = with_keys(found, list(zip(select.partition_by, keys, strict=False)), namer)
    distinct_names([name for name, _ in found])
    return [(name.text, value) for name, value in found]


def _known(value: TypedTerm, written: Term) -> TypedTerm:
    if not value.type.is_known:
        raise TextError(written.at, "the type of this is not known; write CAST(NULL AS STRING), say")
    return value


def _check_clauses(select: Select, inputs: list[FromItem], aggregates: list[Term]) -> None:
    at, of_table = select.sources[0].name.at, inputs[0].relation.kind == "TABLE"
    if select.partition_by and (aggregates or select.group_by or of_table):
        raise TextError(select.partition_by[0].at, "PARTITION BY is for a stream that is not grouped")
    if select.group_by and not aggregates:
        raise TextError(select.group_by[0].at, "GROUP BY needs an aggregate, such as COUNT(*), in SELECT")
    if not aggregates and (select.having or select.window):
        raise TextError(at, f"{'HAVING' if select.having else 'WINDOW'} needs GROUP BY and an aggregate")
    if select.window and of_table:
        raise TextError(at, "WINDOW on a table is not supported; it is for a stream")
    if select.emit and select.emit.text == "FINAL" and not select.window:
        raise TextError(select.emit.at, "EMIT FINAL needs a WINDOW; write EMIT CHANGES")
    for each in aggregates:
        if WINDOW_PART in parts_in(each):
            raise TextError(
                each.at,
                "WINDOWSTART and WINDOWEND cannot be in an aggregate, as all of a window's rows share them; "
                "use them outside it",
            )
        if of_table and not each.value.reversible:
            raise TextError(
                each.at, f"{each.value.name} on a table is not supported, as it cannot take a row back"
            )


def _check_grouped(results: list[Term], keys: list[Term]) -> None:
    for term in results:
        if column := ungrouped(term, keys):
            raise TextError(
                column.at, "this has to be in GROUP BY, or within an aggregate such as LATEST_BY_OFFSET"
            )


def _partitioning_of(source: FromItem) -> Partitioning:
    relation = source.relation
    keys = [[source.column(each.name)] for each in relation.keys]
    return Partitioning(keys, codec_of(relation), relation.partitions, window=key_window(relation.window))


def _check_windows(resolver: SqlResolver, written: From, new: FromItem, before: Partitioning) -> None:
    """Windowed rows meet if their keys and their windows are equal."""
    own = _partitioning_of(new)
    if bounds_width(before.window) != bounds_width(own.window):
        raise TextError(
            written.name.at,
            f"{new.relation} has {described(own.window)}, and what it is joined with has "
            f"{described(before.window)}; windows are joined with windows, and sessions with sessions",
        )
    if own.window:
        left, right = _sides(resolver, written, new)
        if not (before.keyed_by(left) and own.keyed_by(right)):
            raise TextError(
                left.term.at, "windowed streams and tables are joined on their keys, of one column"
            )


def _plan_join(
    resolver: SqlResolver, written: From, new: FromItem, before: Partitioning
) -> tuple[Join, Partitioning]:
    """Choose the key for joining `new`, the resolver's last input, and the sides to repartition by it."""
    scope, own = resolver.scope, _partitioning_of(new)
    _check_sides(scope, written, new)
    left, right = _sides(resolver, written, new)
    kind = types.common(left.type, right.type)
    if not kind or not kind.is_known or (new.relation.kind == "TABLE" and kind != right.type):
        raise TextError(
            left.term.at, f"{left.type} cannot be joined with {right.type}; CAST the stream's side to match"
        )
    fit = [each for each, key in ((own, right), (before, left)) if each.keyed_by(key) and key.type == kind]
    if new.relation.kind == "TABLE" and not own.keyed_by(right):
        keys = ", ".join(each.name for each in new.relation.keys)
        raise TextError(
            right.term.at,
            f"a table is joined on its primary key, which must be one column; that of {new.alias} is {keys}",
        )
    codec = fit[0].codec if fit else KeyCodec(key_format_for([kind], before.codec.format), (kind,))
    partitions = fit[0].partitions if fit else None
    left_key, right_key = resolver.widened(left, kind), resolver.widened(right, kind)
    if scope.inputs[0].relation.kind == "TABLE":
        if not (before.keyed_by(left) and left.type == kind):
            _check_foreign_key(scope, written, left, own)
            return Join(new, written.join, None, codec, None, None, foreign_key=left_key.term), before
        if before.partitions not in (partitions, None):
            raise TextError(left.term.at, _NOT_COPARTITIONED)
        codec = before.codec
    left_stays = before in fit and before.codec == codec and before.partitions in (partitions, None)
    new_keys = None if left_stays else left_key.term, None if own in fit else right_key.term
    join = Join(new, written.join, written.within, codec, *new_keys)
    lefts = before.parts[0] if before in fit else [left_key]
    keys_left = {"inner": [*lefts, right_key], "left": lefts, "right": [right_key], "full": []}[written.join]
    scope.made.pop("ROWKEY", None)
    if not any(each.term.op == "column" for each in keys_left):
        either = TypedTerm(Term("coalesce", (left_key.term, right_key.term)), kind)
        scope.made["ROWKEY"], keys_left = either, [either, *keys_left]
    outer_keys = (*lefts, right_key, *(before.outer_keys if before in fit else ())) * (written.join != "full")
    return join, Partitioning([keys_left], codec, partitions, outer_keys)


def _check_foreign_key(scope: SqlScope, written: From, key: TypedTerm, right: Partitioning) -> None:
    if right.window:
        problem = "windowed tables need the same key type to be joined"
    elif written.join in ("right", "full"):
        problem = f"a {written.join.upper()} JOIN on a foreign key is not supported; use JOIN or LEFT JOIN"
    elif scope.inputs[2:]:
        problem = (
            "only a query's first join can be on a foreign key; put it first, or make a table of the joins "
            "before it with CREATE TABLE ... AS SELECT"
        )
    else:
        return
    raise TextError(key.term.at, problem)


def _check_sides(scope: SqlScope, written: From, new: FromItem) -> None:
    at, kinds = written.name.at, (scope.inputs[0].relation.kind, new.relation.kind)
    if kinds == ("TABLE", "STREAM"):
        raise TextError(at, "a table joined with a stream is not supported; put the stream first")
    if kinds == ("STREAM", "STREAM") and not written.within:
        raise TextError(at, "two streams are joined within a time: write, say, WITHIN 1 HOUR before ON")
    if kinds != ("STREAM", "STREAM") and written.within:
        raise TextError(at, "WITHIN is for two streams; leave it out to join a table")
    if kinds == ("STREAM", "TABLE") and written.join in ("right", "full"):
        name = written.join.upper()
        raise TextError(at, f"a {name} JOIN of a stream with a table is not supported; use JOIN or LEFT JOIN")


def _sides(resolver: SqlResolver, written: From, new: FromItem) -> tuple[TypedTerm, TypedTerm]:
    on = written.on
    assert on is not None
    if on.op == "compare" and on.value == "=":
        pair = [resolver.value(each, "ON") for each in on.args]
        for left, right in pair, pair[::-1]:
            if parts_in(right.term) == {new.part} and new.part not in (parts_in(left.term) or {new.part}):
                return left, right
    raise TextError(
        on.at,
        "ON supports one equality, between an expression of each side; move any other condition to WHERE",
    )
