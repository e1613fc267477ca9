"""The KAFKA format, which is one column as Kafka's own serializers write it, and NONE, which is no key."""

from collections.abc import Sequence
from typing import Any

from eventproc.model.serde import Serde
from eventproc.model.serdes import Serdes
from eventproc.query.catalog.types import DataType
from eventproc.query.sql.formats.base import Format, Layout, Reader, Writer

_SERDES: dict[str, Serde[Any]] = {
    "STRING": Serdes.text,
    "INTEGER": Serdes.integer,
    "BIGINT": Serdes.long,
    "DOUBLE": Serdes.double,
    "BYTES": Serdes.bytes,
}


class Kafka(Format):
    unreadable = "not in the KAFKA format"

    def fault(self, kinds: Sequence[DataType]) -> str | None:
        if len(kinds) > 1:
            return "holds only one column"
        return next((f"cannot hold {it}" for it in kinds if it.base not in _SERDES), None)

    def reader(self, layout: Layout) -> Reader:
        if not layout.columns:
            return lambda _: ()
        read = _SERDES[layout.types[0].base].deserialize
        return lambda data: (read(data),)

    def writer(self, layout: Layout) -> Writer:
        if not layout.columns:
            return lambda _: b""  # a null would delete a table's row
        write = _SERDES[layout.types[0].base].serialize
        return lambda values: None if values[0] is None else write(values[0])


class Nothing(Kafka):
    wrappings = ()

    def fault(self, kinds: Sequence[DataType]) -> str | None:
        return "holds no columns" if kinds else None
