"""The formats by name, and the readers and writers of a stream's or a table's keys and values."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from eventproc.model.plain_data import Windowed
from eventproc.model.serde import Serde
from eventproc.model.serdes import Serdes
from eventproc.query.catalog.relations import NO_OPTIONS, ColumnDef, FormatName, FormatOptions, Relation
from eventproc.query.catalog.types import DataType
from eventproc.query.common.values import one_zero
from eventproc.query.sql.formats.base import Format, Layout, Reader, Writer
from eventproc.query.sql.formats.delimited import Delimited
from eventproc.query.sql.formats.json import Json
from eventproc.query.sql.formats.kafka import Kafka, Nothing
from eventproc.query.sql.formats.registered.framed import FRAMED

FORMATS: dict[str, Format] = {
    "JSON": Json(),
    "DELIMITED": Delimited(),
    "KAFKA": Kafka(),
    "NONE": Nothing(),
    **FRAMED,
}


def value_layout(relation: Relation) -> Layout:
    names = tuple(each.name for each in relation.keys)
    return Layout(relation.values, relation.value_options, False, relation.topic, names, relation.timestamp)


def key_layout(relation: Relation) -> Layout:
    """For a key as it is in the topic."""
    return Layout(relation.keys, relation.key_options, True, relation.topic)


def value_reader(relation: Relation) -> Reader:
    return FORMATS[relation.value_format].reader(value_layout(relation))


def value_writer(relation: Relation) -> Writer:
    return FORMATS[relation.value_format].writer(value_layout(relation))


def key_format_for(kinds: Sequence[DataType], wanted: FormatName) -> FormatName:
    """Return the wanted format, or JSON if that cannot hold such a key. NONE gives way to KAFKA."""
    if kinds and wanted == "NONE":
        wanted = "KAFKA"
    return "JSON" if FORMATS[wanted].fault(kinds) else wanted


@dataclass(frozen=True)
class KeyCodec:
    """Equal codecs encode equal keys alike. Only a key of several columns has `names`."""

    format: FormatName
    types: tuple[DataType, ...]
    names: tuple[str, ...] = ()
    options: FormatOptions = NO_OPTIONS
    topic: str = field(default="", compare=False)

    @property
    def layout(self) -> Layout:
        columns = tuple(map(ColumnDef, self.names or ("ROWKEY",), self.types))
        return Layout(columns, self.options, True, self.topic)

    def writer(self, *, spells_nulls: bool = False) -> Writer:
        """A key whose columns are all null is no key, unless it has several and `spells_nulls` is set."""
        if not self.types:
            return lambda _: None
        write = FORMATS[self.format].writer(self.layout)
        if self.names and spells_nulls:
            return lambda it: write(list(map(one_zero, it)))
        if self.names:
            return lambda it: None if all(each is None for each in it) else write(list(map(one_zero, it)))
        return lambda values: None if values[0] is None else write((one_zero(values[0]),))

    def reader(self) -> Reader:
        return FORMATS[self.format].reader(self.layout) if self.types else lambda _: ()


def codec_of(relation: Relation) -> KeyCodec:
    keys = relation.keys
    names = tuple(each.name for each in keys) if len(keys) > 1 else ()
    kinds = tuple(each.type for each in keys)
    if relation.key_format in FRAMED:  # whose bytes depend on a schema's id, and on the columns' names
        return KeyCodec("JSON", kinds, names)
    return KeyCodec(relation.key_format, kinds, names, relation.key_options, relation.topic)


def window_serde(relation: Relation) -> Serde[Windowed[bytes]] | None:
    if not (window := relation.window):
        return None
    return Serdes.windowed(Serdes.bytes, None if window.kind == "SESSION" else window.size / 1000)
