"""What AVRO, PROTOBUF and JSON_SR share: each record starts with the id of its schema in a registry.

What goes wrong with the registry is a RegistryError. That is none of UNREADABLE, so no record is skipped
unless the operator has named its id.
"""

import importlib
import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, ClassVar, NoReturn, TypeVar

from eventproc.model.errors import ConfigurationError, RegistryError, SerdeError, UnknownSchemaError
from eventproc.model.registry.client import Catalog, catalog_of
from eventproc.model.registry.fetches import Fetches
from eventproc.model.registry.framing import HEADER_SIZE
from eventproc.model.registry.schema import Schema
from eventproc.model.serde import SCHEMA_PATIENCE
from eventproc.model.timing import clock
from eventproc.query.catalog.types import DataType, TypeMismatchError
from eventproc.query.sql.coercion import matched
from eventproc.query.sql.formats.base import ColumnTypeError, Format, Layout, Reader, Writer, column_coercer
from eventproc.query.sql.formats.json import NoColumnsError
from eventproc.query.sql.formats.registered.shapes import (
    Convert,
    Dialect,
    Shape,
    names_branches,
    reading,
    writing,
)

_T = TypeVar("_T")

NO_REGISTRY = "needs a schema registry; start the server with --registry URL, or set EVENTPROC_REGISTRY"
#: In seconds. Queries share threads, so one that needs a schema for longer than this waits without one.
PATIENCE = 0.02
#: In seconds, how long an id is skipped before the registry is asked again: a later schema may get that id.
_SKIP_RECHECK = 3.0


class Framed(Format):
    wrappings: ClassVar[tuple[bool, ...]] = True, False

    def __init__(self, name: str, kind: str, module: str, extra: str) -> None:
        #: Its name in SQL, and that of its schemas in the registry.
        self.name, self.kind = name, kind
        self._module, self._extra = module, extra

    def dialect(self) -> Dialect:
        try:
            module: Any = importlib.import_module(f"{__package__}.{self._module}")
        except ImportError as error:
            raise ConfigurationError(
                f"the format {self.name} needs {error.name}; install eventproc[{self._extra}] on the server"
            ) from None
        dialect: Dialect = module
        return dialect

    def is_bare(self, layout: Layout) -> bool:
        return layout.is_bare

    def type_in(self, layout: Layout) -> DataType:
        """The type of a whole key or value."""
        return layout.columns[0].type if self.is_bare(layout) else _struct_of(layout)

    def catalog(self, layout: Layout) -> Catalog:
        if layout.options.registry is None:
            raise RegistryError(f"the format {self.name} of topic {layout.topic!r} {NO_REGISTRY}")
        return catalog_of(layout.options.registry)

    def schema(self, layout: Layout, id: int | None) -> Schema:
        """The schema with this id, or else the subject's latest. Blocks."""
        catalog, serialized = self.catalog(layout), self.kind == "PROTOBUF"
        if id is None:
            return catalog.by_subject(subject_of(layout), serialized=serialized)
        return catalog.by_id(id, serialized=serialized)

    def written(self, layout: Layout) -> tuple[Schema, int]:
        """The schema to write with, and its id. One that is made from the columns is registered. Blocks."""
        if (id := layout.options.schema_id) is not None:
            return self.schema(layout, id), id
        schema = self.dialect().generated(layout, self.type_in(layout))
        return schema, self.catalog(layout).id_of(subject_of(layout), schema, register=True)

    def reader(self, layout: Layout) -> Reader:
        return _reader(self, layout)

    def writer(self, layout: Layout) -> Writer:
        return _writer(self, layout)


class Avro(Framed):
    unreadable = "not Avro"


class JsonSchema(Framed):
    unreadable = "not JSON with a schema id"


class Protobuf(Framed):
    wrappings = (True,)
    unreadable = "not Protobuf"

    def is_bare(self, layout: Layout) -> bool:
        return False

    def fault(self, kinds: Sequence[DataType]) -> str | None:
        for kind in kinds:
            if kind.base == "ARRAY" and kind.member and kind.member.member:
                return f"cannot hold an ARRAY of {kind.member.base}s, unless each is in a STRUCT"
            if found := self.fault(kind.inner):
                return found
        return None


FRAMED: dict[str, Framed] = {
    "AVRO": Avro("AVRO", "AVRO", "avro", "avro"),
    "PROTOBUF": Protobuf("PROTOBUF", "PROTOBUF", "protobuf", "protobuf"),
    "JSON_SR": JsonSchema("JSON_SR", "JSON", "json_schema", "registry"),
}


def subject_of(layout: Layout) -> str:
    return f"{layout.topic}-{'key' if layout.is_key else 'value'}"


def has_schema_id(data: bytes) -> bool:
    """Ids start at 1, unlike the bytes of a small binary number."""
    return len(data) >= HEADER_SIZE and data[0] == 0 and any(data[:HEADER_SIZE])


# Cached, since each pull query and each insert asks for its own.
@lru_cache(1024)
def _reader(format: Framed, layout: Layout) -> Reader:
    readers: Fetches[bytes, Reader] = Fetches()
    prepare = partial(_bare_row if format.is_bare(layout) else _row, layout)

    def make(id: int) -> Reader:
        try:
            schema = format.schema(layout, id)
        except UnknownSchemaError:
            if id not in format.catalog(layout).skipped_ids:
                raise
            return partial(skip, id, clock() + _SKIP_RECHECK)
        if schema.kind != format.kind:
            return partial(_refuse, f"it was written with schema {id}, which is {schema.kind}")
        return format.dialect().decoder(schema, prepare)

    def skip(id: int, until: float, data: bytes) -> Any:
        if clock() < until:
            _refuse(f"the registry has no schema {id}, and the server has --skip-schema-id {id}")
        readers.forget(data[:HEADER_SIZE])
        return read(data)

    def read(data: bytes) -> Any:
        if (reader := readers.ready.get(header := data[:HEADER_SIZE])) is None:
            if not has_schema_id(header):
                _refuse("it does not start with a zero byte and the id of a schema")
            reader = _fetched(readers, header, partial(make, int.from_bytes(header)))
        try:
            return reader(data)
        except SerdeError as error:
            raise ValueError(str(error)) from None

    return read


@lru_cache(1024)
def _writer(format: Framed, layout: Layout) -> Writer:
    writers: Fetches[None, Convert] = Fetches()
    names, is_bare = [each.name for each in layout.columns], format.is_bare(layout)

    def make() -> Convert:
        dialect, (schema, id) = format.dialect(), format.written(layout)
        convert = writing(dialect.shape_of(schema, layout.options.full_name), format.type_in(layout))
        encode = dialect.encoder(schema, id.to_bytes(HEADER_SIZE), layout)
        return lambda value: encode(convert(value))

    def write(values: Sequence[Any]) -> Any:
        if is_bare and values[0] is None:
            return None
        writer = writers.ready.get(None) or _fetched(writers, None, make)
        try:
            return writer(values[0] if is_bare else dict(zip(names, values, strict=True)))
        except SerdeError as error:
            raise TypeMismatchError(str(error)) from None

    return write


def _fetched(fetches: Fetches[Any, _T], key: Any, make: Callable[[], _T]) -> _T:
    token = SCHEMA_PATIENCE.set(given if (given := SCHEMA_PATIENCE.get()) in (None, math.inf) else PATIENCE)
    try:
        return fetches.get(key, make)
    except ConfigurationError as error:  # of the schema or the server, and not of the record
        raise RegistryError(str(error)) from None
    finally:
        SCHEMA_PATIENCE.reset(token)


def _converters(layout: Layout, shapes: Sequence[Shape | None]) -> list[Convert]:
    def chained(name: str, first: Convert, coerce: Convert) -> Convert:
        def convert(value: Any) -> Any:
            try:
                value = first(value)
            except TypeMismatchError as error:
                raise ColumnTypeError(name, error) from None
            return coerce(value)

        return convert

    found = []
    for column, shape in zip(layout.columns, shapes, strict=True):
        first, coerce = shape and reading(shape, column.type), column_coercer(column)
        found.append(chained(column.name, first, coerce) if first else coerce)
    return found


def _bare_row(layout: Layout, shape: Shape) -> Convert:
    (column,) = layout.columns
    is_record = shape.base == "STRUCT" and not shape.is_union
    if layout.is_key and is_record and not column.type.nested and len(shape.parts()) == 1:
        ((name, field),) = shape.parts().items()  # as Kafka Connect writes a primary key
        (inner,) = _converters(layout, [field])
        return lambda found: (inner(found.get(name) if type(found) is dict else found),)
    (convert,) = _converters(layout, [shape])
    return lambda found: None if found is None and not layout.is_key else (convert(found),)


def _struct_of(layout: Layout) -> DataType:
    return DataType("STRUCT", fields=tuple((each.name, each.type) for each in layout.columns))


def _row(layout: Layout, shape: Shape) -> Convert:
    null = (None,) * len(layout.columns) if layout.is_key else None
    # A union of records, as in a topic with several types of event.
    if shape.is_union and not names_branches(shape, _struct_of(layout)):
        rows = {name: _row(layout, each) for name, each in shape.parts().items()}
        return lambda found: next(rows[name](each) for name, each in found.items()) if found else null
    names, parts = [each.name for each in layout.columns], shape.parts() if shape.base == "STRUCT" else {}
    known = matched(names, parts)
    converters = _converters(layout, [parts.get(each) for each in known])
    is_known = all(each in parts for each in known)

    def row(found: Any) -> Any:
        if type(found) is not dict:
            if found is None:
                return null
            _refuse("it has no fields; for a bare value, declare one column with WRAP_SINGLE_VALUE = false")
        spelled = known if is_known else matched(names, found)  # JSON may have more than its schema names
        if not is_known and found and found.keys().isdisjoint([*spelled, *matched(layout.key_names, found)]):
            raise NoColumnsError(names, list(found))
        return tuple([convert(found.get(name)) for convert, name in zip(converters, spelled, strict=True)])

    return row


def _refuse(message: str, *_: object) -> NoReturn:
    raise ValueError(message)
