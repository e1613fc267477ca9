"""Whether a topic's new schema would break those who read it."""

from collections.abc import Iterable, Sequence

from eventproc.model.errors import ConfigurationError
from eventproc.query.sql.relations import ColumnDef, Relation
from eventproc.query.sql.types import SqlType, common


def check_readers(columns: Sequence[ColumnDef], readers: Iterable[Relation]) -> None:
    """Each reader must be able to read what would be written under these columns."""
    written = {each.name: each.type for each in columns if not each.key}
    for reader in readers:
        for column in reader.values:
            if column.name in written and (fault := misread(column.name, written[column.name], column.type)):
                field, kind, wanted = fault
                raise ConfigurationError(
                    f"the field {field} cannot become {kind}, since {reader} reads it from topic "
                    f"{reader.topic!r} as {wanted}; keep its type and CAST it in queries, or DROP that first"
                )


def misread(field: str, written: SqlType, read: SqlType) -> tuple[str, SqlType, SqlType] | None:
    """The first field whose values would not all fit, with both its types."""
    if written.base == read.base == "STRUCT":
        fields = dict(written.fields)
        faults = (misread(f"{field}->{name}", fields[name], it) for name, it in read.fields if name in fields)
        return next(filter(None, faults), None)
    if written.base == read.base and written.member and read.member:
        return misread(f"{field}[]", written.member, read.member)
    try:
        return None if common(written, read) == read else (field, written, read)
    except ValueError:  # no DECIMAL holds both
        return field, written, read
