"""Shows a whole key or value as JSON, by its writer's schema and without any declared columns."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache

from eventproc.model.errors import EventProcError, SchemaPendingError
from eventproc.model.registry.client import SchemaRegistry, catalog_of
from eventproc.model.registry.framing import HEADER_SIZE
from eventproc.query.sql.coercion import coercer
from eventproc.query.sql.formats.base import UNREADABLE
from eventproc.query.sql.formats.json import json_writer
from eventproc.query.sql.formats.registered.framed import FRAMED, has_schema_id
from eventproc.query.sql.formats.registered.shapes import Convert, Shape, reading, type_of

_OF_KIND = {each.kind: each for each in FRAMED.values()}


@contextmanager
def unless_unreadable() -> Iterator[None]:
    """Suppress every failure to decode. A schema that is still being fetched is not one."""
    try:
        yield
    except SchemaPendingError:
        raise
    except (EventProcError, KeyError, *UNREADABLE):
        pass


def whole_reader(registry: SchemaRegistry) -> Callable[[bytes], str | None]:
    """The function blocks. It gives None for data that it cannot decode, whatever the reason."""
    catalog = catalog_of(registry)

    @lru_cache(256)
    def decoder(id: int) -> Convert:
        if (schema := catalog.by_id(id)).kind == "JSON":
            return lambda data: data[HEADER_SIZE:].decode()
        if schema.kind == "PROTOBUF":
            schema = catalog.by_id(id, serialized=True)
        return _OF_KIND[schema.kind].dialect().decoder(schema, _as_text)

    def read(data: bytes) -> str | None:
        if has_schema_id(data):
            with unless_unreadable():
                text: str = decoder(int.from_bytes(data[:HEADER_SIZE]))(data)
                return text
        return None

    return read


def _as_text(shape: Shape) -> Convert:
    kind = type_of(shape, keeps_case=True)
    first, coerce, write = reading(shape, kind), coercer(kind, False), json_writer([kind])
    return lambda found: write(coerce(first(found) if first else found)).decode()
