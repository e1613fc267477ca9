"""Checks that a topic's new schema does not break its readers."""

from collections.abc import Iterable, Mapping, Sequence

from eventproc.model.errors import ConfigurationError
from eventproc.query.catalog.changes import SchemaField
from eventproc.query.catalog.relations import ColumnDef, Relation
from eventproc.query.catalog.types import TIME_RANGES, DataType, common

_NUMBERS = "INTEGER", "BIGINT", "DECIMAL", "DOUBLE"
#: Written and read types that have the same numbers in a record.
_SAME_NUMBERS = {("BIGINT", "TIMESTAMP"), ("TIMESTAMP", "BIGINT"), ("INTEGER", "DATE"), ("DATE", "INTEGER")}
#: For each of EPL's types, the columns that it can read.
_READ_AS = {
    "string": ("STRING", "BOOLEAN", "BYTES", *_NUMBERS, *TIME_RANGES),
    "boolean": ("BOOLEAN",),
    "integer": (*_NUMBERS[:2], *TIME_RANGES),
    "float": (*_NUMBERS, *TIME_RANGES),
    "hash": ("MAP", "STRUCT"),
    "array": ("ARRAY",),
}


def check_readers(columns: Sequence[ColumnDef], readers: Iterable[Relation]) -> None:
    """Each reader must be able to read what would be written under these columns."""
    written = {each.name: each.type for each in columns if not each.key and each.header is None}
    for reader in readers:
        for column in reader.values:
            if column.name in written and (
                found := _mismatch(column.name, written[column.name], column.type)
            ):
                field, kind, wanted = found
                raise ConfigurationError(
                    f"the field {field} cannot become {kind}, since {reader} reads it from topic "
                    f"{reader.topic!r} as {wanted}; keep its type and CAST it in queries, or DROP that first"
                )


def check_fields(columns: Sequence[ColumnDef], fields: Mapping[str, SchemaField]) -> None:
    """EPL must be able to read these columns as the field types that were declared for it."""
    for column in columns:
        field = None if column.key or column.header is not None else fields.get(column.name)
        if field and field.declared and column.type.base not in _READ_AS[field.type]:
            raise ConfigurationError(
                f"the field {column.name} cannot be both {column.type} and, for EPL, {field.type}; give it "
                "one type, and CAST it in queries"
            )


def check_successor(columns: Sequence[ColumnDef], former: Sequence[ColumnDef]) -> None:
    """A new schema version may only add columns outside the key, and widen them."""
    now = {each.name: each for each in columns}
    for old in former:
        if not (new := now.get(old.name)):
            raise ConfigurationError(f"the field {old.name} is left out, and readers rely on it; keep it")
        if (new.key or old.key) and new != old:
            raise ConfigurationError(f"the field {old.name} would change the key, which cannot be; keep it")
        if new.header != old.header:
            raise ConfigurationError(f"the field {old.name} would change its header; keep it as it is")
        if found := _mismatch(old.name, old.type, new.type, whole=True):
            raise ConfigurationError(
                f"the field {found[0]} is {found[1]}, and the records so far could not be read as "
                f"{found[2]}; keep it as it is, or widen it"
            )
    for added in [each.name for each in columns if each.key and each not in former] if former else ():
        raise ConfigurationError(f"the field {added} would change the key, which cannot be; leave it out")


def _mismatch(
    field: str, written: DataType, read: DataType, whole: bool = False
) -> tuple[str, DataType, DataType] | None:
    """Return the first field whose values may not fit, with both types. With `whole`, none may be dropped."""
    if written.base == read.base == "STRUCT":
        fields = dict(written.fields)
        if whole and fields.keys() - dict(read.fields).keys():
            return field, written, read
        shared = [(f"{field}->{name}", fields[name], kind) for name, kind in read.fields if name in fields]
        return next(filter(None, (_mismatch(*each, whole) for each in shared)), None)
    if written.base == read.base and written.member and read.member:
        return _mismatch(f"{field}[]", written.member, read.member, whole)
    if (written.base, read.base) in _SAME_NUMBERS:
        return None
    try:
        return None if common(written, read) == read else (field, written, read)
    except ValueError:  # no DECIMAL holds both
        return field, written, read
