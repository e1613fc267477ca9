"""What a CREATE asks of the schema registry: the columns that it leaves out, and a place for its own schema.

All of it blocks. The answers go into the stored command, so that a replay asks nothing.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from eventproc.model.errors import ConfigurationError, UnknownSchemaError
from eventproc.model.registry.client import SchemaRegistry
from eventproc.query.catalog.relations import ColumnDef, FormatOptions, Relation
from eventproc.query.catalog.types import DataType, TypeMismatchError, common
from eventproc.query.sql.formats.base import Layout
from eventproc.query.sql.formats.codecs import key_layout, value_layout
from eventproc.query.sql.formats.registered.framed import FRAMED, NO_REGISTRY, Framed, subject_of
from eventproc.query.sql.formats.registered.shapes import Shape, branch_for, spellings, type_of

_FIELD = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def with_registered_columns(
    columns: Sequence[ColumnDef], given: dict[str, Any], topic: str, registry: SchemaRegistry | None
) -> tuple[list[ColumnDef], dict[str, Any]]:
    """Add the key's columns, or the value's, if none is listed. The properties gain their schema's id."""
    found, given = list(columns), dict(given)
    for part in "KEY", "VALUE":
        if not (format := FRAMED.get(given.get(f"{part}_FORMAT") or given.get("FORMAT", ""))):
            continue
        _check_available(format, registry)
        is_key, id = part == "KEY", given.get(f"{part}_SCHEMA_ID")
        if any(each.key == is_key and each.header is None for each in columns):
            if id is not None:
                raise TypeMismatchError(
                    f"{part}_SCHEMA_ID gives the {part.lower()}'s columns; leave those out"
                )
            continue
        options = FormatOptions(registry=registry, full_name=given.get(f"{part}_SCHEMA_FULL_NAME"))
        layout = Layout((), options, is_key, topic)
        try:
            shape, given[f"{part}_SCHEMA_ID"] = _shape(format, layout, id)
        except UnknownSchemaError:
            if is_key:
                continue
            raise TypeMismatchError(
                f"the registry has no subject {subject_of(layout)!r} to take the columns from; register a "
                "schema there, give VALUE_SCHEMA_ID, or list the columns after the name"
            ) from None
        try:
            kind = type_of(shape, keeps_case=id is not None)
        except TypeMismatchError as error:
            raise TypeMismatchError(
                f"the {part.lower()}'s schema gives no columns, as {error}; list them after the name"
            ) from None
        if format.name != "PROTOBUF" and (is_key or given.get("WRAP_SINGLE_VALUE") is False):
            added = [ColumnDef("ROWKEY" if is_key else "ROWVAL", kind, is_key)]
        elif kind.base == "STRUCT":
            added = [ColumnDef(name, each, is_key) for name, each in kind.fields]
        else:
            raise TypeMismatchError(f"the value's schema is a bare {kind}; add WRAP_SINGLE_VALUE = false")
        for name in {each.name for each in added} & {each.name for each in found}:
            raise TypeMismatchError(
                f"the {part.lower()}'s schema has a field {name}, and so has another column; list the key's "
                "column under another name, or list all the columns"
            )
        found = [*added, *found] if is_key else [*found, *added]
    return found, given


def check_writable(relation: Relation) -> None:
    """Raise unless its columns can be written: with the schema that it names, or with one made for them."""
    for format, layout in _parts(relation):
        _check_available(format, layout.options.registry)
        kind, id = format.type_in(layout), layout.options.schema_id
        if id is not None:
            if fault := _misfit(
                _shape(format, layout, id)[0], kind, "the key" if layout.is_key else "the value"
            ):
                raise TypeMismatchError(f"schema {id} {fault}; CAST or rename it, or name another schema")
        elif format.name != "JSON_SR":
            _check_names(format, kind)


def register_schemas(relation: Relation) -> None:
    """A subject that other producers have filled is left as it is, until something is inserted."""
    for format, layout in () if relation.read_only else _parts(relation):
        if not relation.query:
            with suppress(UnknownSchemaError):
                format.schema(layout, None)
                continue
        schema, _ = format.written(layout)
        if (id := layout.options.schema_id) is not None:
            catalog = format.catalog(layout)
            schema = catalog.by_id(id)  # as its own text
            catalog.id_of(subject_of(layout), schema, register=True)


def _parts(relation: Relation) -> Iterator[tuple[Framed, Layout]]:
    if relation.keys and relation.key_format in FRAMED:
        yield FRAMED[relation.key_format], key_layout(relation)
    if relation.value_format in FRAMED:
        yield FRAMED[relation.value_format], value_layout(relation)


def _check_available(format: Framed, registry: object) -> None:
    if registry is None:
        raise ConfigurationError(f"the format {format.name} {NO_REGISTRY}")
    format.dialect()


def _shape(format: Framed, layout: Layout, id: int | None) -> tuple[Shape, int | None]:
    try:
        schema = format.schema(layout, id)
    except UnknownSchemaError:
        if id is None:
            raise
        raise TypeMismatchError(f"the registry has no schema with id {id}") from None
    if schema.kind != format.kind:
        other = next((each.name for each in FRAMED.values() if each.kind == schema.kind), schema.kind)
        part = "KEY" if layout.is_key else "VALUE"
        raise TypeMismatchError(f"schema {schema.id} is not {format.name}; write {part}_FORMAT = '{other}'")
    try:
        return format.dialect().shape_of(schema, layout.options.full_name), schema.id
    except TypeMismatchError as error:
        raise TypeMismatchError(f"schema {schema.id} cannot be used: {error}") from None


def _misfit(shape: Shape, kind: DataType, name: str) -> str | None:
    if shape.base == kind.base == "STRUCT":
        for spelled, (field, each) in zip(spellings(shape, kind), kind.fields, strict=True):
            if spelled is None:
                return f"has no field {field}"
            if fault := _misfit(shape.parts()[spelled], each, field):
                return fault
        return None
    if shape.base == kind.base and kind.member:
        return _misfit(shape.parts()[""], kind.member, name)
    if shape.is_union:
        if not (branch := branch_for(shape, kind)):
            return f"has a union with no {kind.base} for {name}"
        return _misfit(shape.parts()[branch], kind, name)
    if shape.base == kind.base and not shape.precision:
        return None
    held = DataType("STRING" if shape.base == "NULL" else shape.base, shape.precision, shape.scale)
    is_whole = shape.precision or not (held.nested or held.base == "DECIMAL")
    if is_whole and common(held, kind) == held:
        return None
    return f"has {held if shape.precision else shape.base} for {name}, which is {kind}"


def _check_names(format: Framed, kind: DataType) -> None:
    for name, _ in kind.fields:
        if not _FIELD.fullmatch(name):
            raise TypeMismatchError(
                f"{format.name} cannot have a field called {name!r}; use letters, _ and later digits"
            )
    for each in kind.inner:
        _check_names(format, each)
