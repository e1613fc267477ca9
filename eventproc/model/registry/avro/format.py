"""Avro as a format of the schema registry."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import msgspec

from eventproc.model.errors import ConfigurationError, SerdeError
from eventproc.model.pydantic_json import ModelJson, needs_pydantic
from eventproc.model.registry.avro import source
from eventproc.model.registry.avro.reading import make_reader
from eventproc.model.registry.avro.stored import stored_keys, stored_values
from eventproc.model.registry.avro.types import NAMED, Types, as_record, kind_of
from eventproc.model.registry.avro.writing import make_writer
from eventproc.model.registry.client import SchemaRegistry, catalog_of
from eventproc.model.registry.fetches import Fetches
from eventproc.model.registry.schema import Reference, Schema, dependencies
from eventproc.model.serde import Serde


class Avro:
    kind = "AVRO"

    def __init__(
        self,
        registry: SchemaRegistry,
        schema: object,
        type: Any,
        references: Mapping[str, str | tuple[str, int]] | None,
    ) -> None:
        self._catalog = catalog_of(registry)
        self._class, self._convert = type, None if type is None else _converter(type)
        self._references = _places({} if references is None else references)
        self._given: Any = None
        self._own: Fetches[None, Schema] = Fetches()
        self._fetched = schema if isinstance(schema, Schema) else None
        self.record_name: str | None = None
        #: The user's schema, without its references.
        self._types: Types | None = None
        if self._references and (schema is None or self._fetched):
            raise ConfigurationError("references are those of your own schema: give that too")
        if self._fetched:
            types = types_of(self._fetched)
        elif schema is not None:
            self._given, outside = source.load(schema)
            types = Types(self._given, {k: v for k, v in outside.items() if k not in self._references})
            if outside:  # the registry does not have the other files
                self._given = types.root
            if not self._references:
                _check(types)
        else:
            return
        self._types = types
        if kind_of(types.root) in NAMED:
            self.record_name = types.root["name"]

    def own_schema(self) -> Schema | None:
        if self._given is None:
            return self._fetched
        return self._own.wait(None, self._with_references)

    def _with_references(self) -> Schema:
        references = []
        for name, (subject, version) in self._references.items():
            found = self._catalog.by_subject(subject, version)
            references.append(Reference(name, subject, found, found.version))
        schema = Schema(self.kind, json.dumps(self._given, separators=(",", ":")), tuple(references))
        _check(types_of(schema))
        return schema

    def stored(self, plain: Serde[Any], *, key: bool) -> Serde[Any]:
        if key:
            return stored_keys(plain, self._types, self._references, self._class, self._convert)
        return stored_values(self._whole_types, self._convert)

    def _whole_types(self) -> Types | None:
        return types_of(self._own.get(None, self._with_references)) if self._references else self._types

    def reader(self, schema: Schema) -> Callable[[bytes], Any]:
        own = self.own_schema()
        read = make_reader(types_of(schema), types_of(own) if own else None, schema.id)
        convert = self._convert
        return (lambda data: convert(read(data))) if convert else read

    def writer(self, schema: Schema, header: bytes, *, key: bool = False) -> Callable[[Any], bytes]:
        return make_writer(types_of(schema), header, key=key)


def types_of(schema: Schema) -> Types:
    outside: dict[str, Any] = {}
    for each in (*(reference.schema for reference in dependencies(schema)), schema):
        if each.kind != "AVRO":
            raise ConfigurationError(f"schema {each.id} is {each.kind}, and not Avro")
        types = Types(source.parse(each.text, f"schema {each.id}"), outside)
        outside = outside | types.named
    _check_names(types)
    return types


def _check_names(types: Types) -> None:
    if types.missing:
        raise ConfigurationError(
            f"the Avro schema uses the type {types.missing[0]!r}, but does not define it: define it there or "
            "in one .avsc file beside it, or give its subject in references"
        )


def _check(types: Types) -> None:
    _check_names(types)
    try:
        as_record(types.root)
    except Exception as error:  # fastavro raises many kinds
        raise ConfigurationError(f"the Avro schema is not valid: {error}") from None


def _places(references: object) -> dict[str, tuple[str, int | None]]:
    places: dict[str, tuple[str, int | None]] = {}
    for name, place in references.items() if isinstance(references, Mapping) else [(None, None)]:
        match name, place:
            case str(), str():
                places[name] = place, None
            case str(), (str(subject), int(version)) if version > 0:
                places[name] = subject, version
            case _:
                raise ConfigurationError(
                    "references must map each type's full name to a subject, or to (subject, version)"
                )
    return places


def _converter(kind: Any) -> Callable[[Any], Any]:
    name = getattr(kind, "__name__", repr(kind))

    if needs_pydantic(kind):
        change = ModelJson(kind).convert
    else:
        change = partial(msgspec.convert, type=kind)
        try:
            if isinstance(msgspec.inspect.type_info(kind), msgspec.inspect.CustomType):
                raise TypeError("it is no dataclass, msgspec Struct or pydantic model")
        except (TypeError, NameError) as error:
            raise ConfigurationError(f"Serdes.avro cannot read into {kind!r}: {error}") from None

    def convert(value: Any) -> Any:
        try:
            return change(value)
        except ValueError as error:
            raise SerdeError(f"this is no valid {name}: {error}") from None

    return convert
