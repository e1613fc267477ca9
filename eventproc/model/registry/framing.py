"""What Avro, Protobuf and JSON Schema share: Confluent's wire format, subjects, and when schemas are fetched.

A key or a value is a zero byte, the schema's id in four big-endian bytes, and then the body.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any, Generic, Literal, NoReturn, Protocol, TypeVar, get_args

from eventproc.model.checks import nearest
from eventproc.model.errors import ConfigurationError, SerdeError
from eventproc.model.registry.client import SchemaRegistry, catalog_of
from eventproc.model.registry.fetches import Fetches
from eventproc.model.registry.schema import Schema
from eventproc.model.serde import Serde, built_in

T = TypeVar("T")

HEADER_SIZE = 5
SubjectStrategy = Literal["topic", "record", "topic_record"]

_SERDES = {"AVRO": "avro", "PROTOBUF": "protobuf", "JSON": "json_schema"}


class Format(Protocol[T]):
    """One of the three formats. Its methods run off the event loop, and may ask the registry."""

    #: "AVRO", "PROTOBUF" or "JSON".
    kind: str
    #: The full name of the user's record, for the strategies that name subjects by it.
    record_name: str | None

    def own_schema(self) -> Schema | None:
        """The schema to write with. None means the subject's latest."""

    def reader(self, schema: Schema) -> Callable[[bytes], T]:
        """Return what reads the events written with `schema`, header included, or raises SerdeError.

        If this call itself raises SerdeError, each of those events gets that error.
        """

    def writer(self, schema: Schema, header: bytes, *, key: bool = False) -> Callable[[T], bytes]:
        """Return what writes `header` and a value, or raises SerdeError. Equal keys must get equal bytes."""

    def stored(self, plain: Serde[Any], *, key: bool) -> Serde[T]:
        """See `Schemas.stored`. This one never asks the registry."""


def registry_serde(
    registry: SchemaRegistry,
    format: Format[T],
    *,
    subject_strategy: SubjectStrategy = "topic",
    subject: str | None = None,
    auto_register: bool = True,
) -> Serde[T]:
    if subject_strategy not in (strategies := get_args(SubjectStrategy)):
        raise ConfigurationError(
            f"subject_strategy cannot be {subject_strategy!r}; {nearest(str(subject_strategy), strategies)}"
        )
    if subject is not None and (not isinstance(subject, str) or not subject or subject_strategy != "topic"):
        raise ConfigurationError("subject must be a name, and takes the place of subject_strategy")
    if subject_strategy != "topic" and not format.record_name:
        raise ConfigurationError(
            f"subject_strategy={subject_strategy!r} needs a schema with a name: give one, or give subject="
        )
    if not isinstance(auto_register, bool):
        raise ConfigurationError(f"auto_register must be True or False, not {auto_register!r}")
    if subject_strategy == "record":
        subject = format.record_name
    return _Schemas(registry, format, subject_strategy, subject, auto_register).serde(subject)


class _Schemas(Generic[T]):
    def __init__(
        self, registry: SchemaRegistry, format: Format[T], strategy: str, subject: str | None, register: bool
    ) -> None:
        self._catalog = catalog_of(registry)
        self._format, self._strategy, self._subject, self._register = format, strategy, subject, register
        # eventproc has no parser for .proto files.
        self._serialized = format.kind == "PROTOBUF"
        self._readers: Fetches[bytes, Callable[[bytes], T]] = Fetches()
        self._writers: Fetches[tuple[str, bool], Callable[[T], bytes]] = Fetches()

    def for_topic(self, topic: str, *, key: bool) -> Serde[T]:
        suffix = self._format.record_name if self._strategy == "topic_record" else "key" if key else "value"
        return self.serde(self._subject or f"{topic}-{suffix}", key=key)

    def stored(self, plain: Serde[Any], *, key: bool) -> Serde[T]:
        return self._format.stored(plain, key=key)

    def prefetch(self, payloads: Iterable[bytes | None], *, failed: bool = False) -> list[Future[Any]]:
        ready, start = self._readers.ready, self._readers.start
        present = list(filter(None, payloads))
        # Bytes sort by their start, so if the least and the greatest share a header, all do.
        if present and min(present)[:HEADER_SIZE] == max(present)[:HEADER_SIZE]:
            del present[1:]
        # In the events' order, so that the first event's schema comes first.
        headers = {data[:HEADER_SIZE]: None for data in present}
        wanted = [each for each in headers if each not in ready and _is_header(each)]
        futures = [start(each, partial(self._reader, each)) for each in wanted]
        return [each for each in futures if not each.done() or (failed and each.exception())]

    def serde(self, subject: str | None, *, key: bool = False) -> Serde[T]:
        readers, writers = self._readers.ready, self._writers.ready
        use = subject or "", key

        def read(data: bytes) -> T:
            try:
                reader = readers[data[:HEADER_SIZE]]
            except (KeyError, TypeError, ValueError):  # the last two for a bytearray, or a view of one
                reader = None
            return reader(data) if reader else self._read_first(bytes(data))

        def write(value: T) -> bytes:
            if subject is None:
                raise ConfigurationError(
                    "this serde names its subject after the topic, and here it has none: pass it as a "
                    "value_serde or key_serde, or make it with subject='...'"
                )
            return (writers.get(use) or self._writers.get(use, partial(self._writer, *use)))(value)

        serde = built_in(_SERDES[self._format.kind], write, read)
        serde._schemas = self  # noqa: SLF001
        return serde

    def _read_first(self, data: bytes) -> T:
        if not _is_header(header := data[:HEADER_SIZE]):
            found = f"it starts with 0x{data[0]:02x}" if data and data[0] else f"it has {len(data)} bytes"
            hint = "; it looks like plain JSON, which Serdes.json reads" * (data.lstrip()[:1] in (b"{", b"["))
            raise SerdeError(
                f"this is not in the schema registry's format, a zero byte and a 4-byte id: {found}{hint}"
            )
        return self._readers.get(header, partial(self._reader, header))(data)

    def _reader(self, header: bytes) -> Callable[[bytes], T]:
        schema = self._catalog.by_id(int.from_bytes(header), serialized=self._serialized)
        if schema.kind != self._format.kind:
            return partial(_refuse, f"this was written with schema {schema.id}, which {self._other(schema)}")
        try:
            return self._format.reader(schema)
        except SerdeError as error:
            return partial(_refuse, str(error))

    def _writer(self, subject: str, key: bool) -> Callable[[T], bytes]:
        if schema := self._format.own_schema():
            id = self._catalog.id_of(subject, schema, register=self._register)
        else:
            schema = self._catalog.by_subject(subject, serialized=self._serialized)
            if schema.kind != self._format.kind:
                raise ConfigurationError(f"the latest schema of {subject!r} {self._other(schema)}")
            id = schema.id or 0
        return self._format.writer(schema, id.to_bytes(HEADER_SIZE), key=key)

    def _other(self, schema: Schema) -> str:
        fix = f": use Serdes.{_SERDES[schema.kind]}" if schema.kind in _SERDES else ""
        return f"is {schema.kind} and not {self._format.kind}{fix}"


def _is_header(start: bytes) -> bool:
    return len(start) == HEADER_SIZE and start[0] == 0


def _refuse(message: str, data: bytes) -> NoReturn:
    raise SerdeError(message)
