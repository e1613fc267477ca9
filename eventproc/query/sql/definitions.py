"""Defines the stream or table that a CREATE makes, and checks an INSERT INTO ... SELECT against its sink."""

import re
from collections.abc import Sequence
from typing import Any

from eventproc.logs.base import MAX_PARTITIONS
from eventproc.model.endpoints import check_topic
from eventproc.model.errors import ConfigurationError
from eventproc.query.catalog.relations import BOUNDS, PSEUDO, ColumnDef, FormatName, Relation, Window
from eventproc.query.catalog.types import BIGINT, INTEGER, STRING, TIMESTAMP, TypeMismatchError
from eventproc.query.common.errors import TextError, suggestion
from eventproc.query.common.limits import MAX_FIELDS
from eventproc.query.sql.formats import time_reader
from eventproc.query.sql.formats.choosing import FORMAT_PROPERTIES, format_property, with_formats
from eventproc.query.sql.headers import check_headers
from eventproc.query.sql.names import TypedTerm
from eventproc.query.sql.plan import SelectPlan
from eventproc.query.sql.syntax import Create, Name
from eventproc.query.sql.windowed import declared_window, described, key_window

_NAME = re.compile(r"[A-Za-z0-9_-]{1,200}")
_TEXTS = "KAFKA_TOPIC", "TIMESTAMP", "TIMESTAMP_FORMAT", "WINDOW_TYPE", "WINDOW_SIZE"
_NUMBERS = {"PARTITIONS": MAX_PARTITIONS, "REPLICAS": 32_767}


def properties_of(create: Create) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for (name, at), term in create.properties:
        value = term.value if term.op == "literal" else None
        if name in _NUMBERS:
            value = int(value) if type(value) is str and re.fullmatch("[0-9]{1,9}", value) else value
            if type(value) is not int or not 0 < value <= _NUMBERS[name]:
                raise TextError(term.at, f"{name} is a whole number from 1 to {_NUMBERS[name]:,}")
        elif name in FORMAT_PROPERTIES:
            try:
                value = format_property(name, value)
            except TypeMismatchError as error:
                raise TextError(term.at, str(error)) from None
        elif name not in _TEXTS:
            known = [*_TEXTS, *FORMAT_PROPERTIES, *_NUMBERS]
            hint = suggestion(name, known, f"there are {', '.join(known)}")
            raise TextError(at, f"the property {name} is not supported; {hint}")
        elif type(value) is not str:
            raise TextError(term.at, f"{name} is a string: write it between single quotes")
        elif name == "KAFKA_TOPIC":
            try:
                check_topic(value)
            except ConfigurationError as error:
                raise TextError(term.at, str(error)) from None
        found[name] = value
    if not _NAME.fullmatch(create.name.text):
        raise TextError(create.name.at, "a stream's or a table's name has up to 200 letters, digits, _ and -")
    return found


def declared(
    create: Create, given: dict[str, Any], columns: Sequence[ColumnDef], partitions: int
) -> Relation:
    if create.kind == "TABLE" and not any(each.key for each in columns):
        raise TextError(create.name.at, "a table needs a key: write PRIMARY KEY after a column's type")
    named = given.get("VALUE_FORMAT") or given.get("FORMAT")
    if named in ("KAFKA", "DELIMITED") and not create.columns:
        raise TextError(
            create.name.at, f"{named} records do not name their columns; list them after the name"
        )
    try:
        window = declared_window(given, any(each.key for each in columns))
    except TypeMismatchError as error:
        raise TextError(create.name.at, str(error)) from None
    return _relation(create, given, columns, partitions, "KAFKA", window)


def derived(create: Create, given: dict[str, Any], plan: SelectPlan, partitions: int) -> Relation:
    at = create.name.at
    if create.columns:
        raise TextError(at, "the SELECT gives the columns; leave out their list")
    for name in given.keys() & {"WINDOW_TYPE", "WINDOW_SIZE"}:
        raise TextError(at, f"the SELECT gives the window; leave out {name}")
    if (kind := "TABLE" if plan.gives_table else "STREAM") != create.kind:
        raise TextError(at, f"this SELECT gives a {kind.lower()}; write CREATE {kind}")
    check_persistent(plan, at)
    indexes = plan.key_places
    if None in indexes:
        raise TextError(at, _key_missing(plan, plan.partitioning.parts[indexes.index(None)]))
    for index in indexes if plan.version >= 3 else ():
        name, key = plan.columns[index or 0]
        for again in [other for other, value in plan.columns if value == key and other != name]:
            raise TextError(at, f"{name} and {again} are both the key; write AS_VALUE(...) for a copy of it")
    columns = [ColumnDef(name, value.type, n in indexes) for n, (name, value) in enumerate(plan.columns)]
    columns = [*(columns[index or 0] for index in indexes), *(each for each in columns if not each.key)]
    columns = [each for each in columns if each.key or each.name not in plan.starred_bounds]
    usual, first = plan.partitioning.codec.format, plan.inputs[0].relation
    if plan.joins and first.key_format != "NONE":  # whichever side's format the join itself uses
        usual = first.key_format
    return _relation(create, given, columns, partitions, usual, plan.window, plan.inputs[0].relation)


def check_columns(columns: Sequence[ColumnDef]) -> None:
    if len(columns) > MAX_FIELDS:
        raise TypeMismatchError(f"there can be at most {MAX_FIELDS:,} columns")
    for reserved in {each.name for each in columns} & {each.name for each in (*PSEUDO, *BOUNDS)}:
        raise TypeMismatchError(f"no column can be called {reserved}; give it another name, as with AS")
    if any(each.key and each.type.holds("MAP") for each in columns):
        raise TypeMismatchError("a MAP cannot be a key, as its entries have no order; use a STRUCT")
    check_headers(columns)


def check_persistent(plan: SelectPlan, at: int) -> None:
    if plan.limit is not None:
        raise TextError(at, "LIMIT in a persistent query is not supported, as that never ends; leave it out")


def check_insert(plan: SelectPlan, sink: Relation, name: Name) -> None:
    if sink.kind == "TABLE" or plan.gives_table:
        raise TextError(name.at, "INSERT INTO ... SELECT is for streams; use CREATE TABLE ... AS SELECT")
    if sink.headers:
        raise TextError(
            name.at, f"{sink} has header columns; insert into a stream on its topic that has none"
        )
    check_persistent(plan, name.at)
    if sink.read_only:
        raise TextError(name.at, f"{sink} was created as a SOURCE, so it is read-only")
    if key_window(sink.window) != plan.window:
        raise TextError(
            name.at, f"{sink} has {described(sink.window)}, and the SELECT gives {described(plan.window)}"
        )
    given = {column: value.type for column, value in plan.columns if column not in plan.starred_bounds}
    for column in sink.columns:
        found = given.pop(column.name, None)
        if found != column.type and (found, column.type) != (INTEGER, BIGINT):
            fix = f"CAST it, as the SELECT gives {found}" if found else "select it, or name it with AS"
            raise TextError(name.at, f"{sink} has the column {column.name} {column.type}; {fix}")
    for extra in given:
        raise TextError(name.at, f"{sink} has no column {extra}; leave it out, or name it with AS")


def _key_missing(plan: SelectPlan, part: list[TypedTerm]) -> str:
    names = [
        f"{source.alias}.{source.relation.row[each.term.value.position].name}"
        for each in part
        for source in plan.inputs
        if each.term.op == "column" and each.term.value.part is source.part
    ]
    if not names and (plan.grouping or plan.rekeyed):
        return (
            "the result needs its key: have GROUP BY or PARTITION BY, and each of its expressions in SELECT"
        )
    return f"the result needs its key: add {' or '.join(names) or 'ROWKEY'} to SELECT"


def _relation(
    create: Create,
    given: dict[str, Any],
    columns: Sequence[ColumnDef],
    partitions: int,
    usual: FormatName,
    window: Window | None,
    source: Relation | None = None,
) -> Relation:
    at = create.name.at
    try:
        check_columns(columns)
    except TypeMismatchError as error:
        raise TextError(at, str(error)) from None
    if (timestamp := given.get("TIMESTAMP")) is not None:
        timestamp = timestamp[1:-1] if timestamp.startswith("`") else timestamp.upper()
    pattern = given.get("TIMESTAMP_FORMAT")
    suitable = (STRING, BIGINT, TIMESTAMP) if pattern is None else (STRING,)
    if (timestamp, pattern) != (None, None) and not any(
        each.name == timestamp and each.type in suitable for each in columns
    ):
        raise TextError(
            at,
            "TIMESTAMP names a TIMESTAMP column, a BIGINT one of epoch milliseconds, or a STRING one in ISO "
            "8601 or the TIMESTAMP_FORMAT",
        )
    try:
        time_reader(pattern)
    except TypeMismatchError as error:
        raise TextError(at, f"TIMESTAMP_FORMAT: {error}") from None
    relation = Relation(
        name=create.name.text,
        kind=create.kind,
        topic=given.get("KAFKA_TOPIC", create.name.text),
        partitions=partitions,
        columns=tuple(columns),
        key_format=usual,
        unwraps_keys=create.select is None,
        timestamp=timestamp,
        timestamp_format=pattern,
        window=window,
        read_only=create.read_only,
    )
    try:
        return with_formats(relation, given, source)
    except TypeMismatchError as error:
        raise TextError(at, str(error)) from None
