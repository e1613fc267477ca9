"""PROTOBUF: the types of a registered message, and its values as plain data."""

from collections.abc import Callable
from dataclasses import replace
from datetime import date
from decimal import Decimal
from functools import cache
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, EncodeError
from google.protobuf.message_factory import GetMessageClass

from eventproc.model.registry.framing import HEADER_SIZE
from eventproc.model.registry.proto_files import (
    indexes_of,
    load_pool,
    message_names,
    read_indexes,
    written_indexes,
)
from eventproc.model.registry.schema import Schema
from eventproc.query.catalog.types import Base, TypeMismatchError
from eventproc.query.sql.formats.base import Layout
from eventproc.query.sql.formats.registered.proto_schemas import MESSAGES, generated, parameters_of
from eventproc.query.sql.formats.registered.shapes import Convert, Shape

__all__ = ["decoder", "encoder", "generated", "shape_of"]

_BASES: dict[int, Base] = {
    FieldDescriptor.CPPTYPE_INT32: "INTEGER",
    FieldDescriptor.CPPTYPE_UINT32: "BIGINT",
    FieldDescriptor.CPPTYPE_INT64: "BIGINT",
    FieldDescriptor.CPPTYPE_UINT64: "BIGINT",
    FieldDescriptor.CPPTYPE_FLOAT: "DOUBLE",
    FieldDescriptor.CPPTYPE_DOUBLE: "DOUBLE",
    FieldDescriptor.CPPTYPE_BOOL: "BOOLEAN",
}
_LOGICAL: dict[str, Any] = {name: base for base, (name, _) in MESSAGES.items()}
_EPOCH = date(1970, 1, 1).toordinal()
_MAX_DECIMAL_BYTES = 200


def shape_of(schema: Schema, name: str | None) -> Shape:
    return _message_shape(load_pool(schema).FindMessageTypeByName(_chosen(schema, name)))


def decoder(schema: Schema, prepare: Callable[[Shape], Convert]) -> Convert:
    names, pool, readers = message_names(schema), load_pool(schema), _Readers()

    @cache
    def reader(name: str) -> Convert:
        descriptor = pool.FindMessageTypeByName(name)
        parse, plain = GetMessageClass(descriptor).FromString, readers.of(descriptor)
        convert = prepare(_message_shape(descriptor))
        return lambda body: convert(plain(parse(body)))

    def read(data: bytes) -> Any:
        indexes, end = read_indexes(data, HEADER_SIZE)
        if (name := names.get(indexes)) is None:
            raise ValueError(f"schema {schema.id} has no message at the indexes {list(indexes)}")
        try:
            return reader(name)(data[end:])
        except DecodeError:
            raise ValueError(f"it is not a valid {name} of schema {schema.id}") from None

    return read


def encoder(schema: Schema, header: bytes, layout: Layout) -> Callable[[Any], bytes]:
    name = _chosen(schema, layout.options.full_name)
    make = GetMessageClass(load_pool(schema).FindMessageTypeByName(name))
    start = header + written_indexes(indexes_of(name, message_names(schema)) or (0,))

    def write(value: Any) -> bytes:
        try:
            return start + make(**_arguments(make.DESCRIPTOR, value)).SerializeToString(deterministic=True)
        except (TypeError, ValueError, OverflowError, EncodeError) as error:
            raise TypeMismatchError(f"it does not fit the message {name}: {error}") from None

    return write


def _chosen(schema: Schema, name: str | None) -> str:
    names = message_names(schema)
    if name and name not in names.values():
        raise TypeMismatchError(f"it has no message {name}, only {', '.join(names.values()):.300}")
    return name or names[0,]


def _is_repeated(field: Any) -> bool:
    return bool(field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED)


def _is_wrapper(message: Any) -> bool:
    return bool(message.file.name == "google/protobuf/wrappers.proto")


def _is_map(field: Any) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def _oneofs(message: Any) -> dict[str, list[Any]]:
    """Each is a STRUCT, which is named as Connect's converter names it. An `optional` field is none."""
    real = [
        it for it in message.oneofs if len(it.fields) > 1 or not it.name.endswith(f"_{it.fields[0].name}")
    ]
    return {f"{each.name}_{number}": list(each.fields) for number, each in enumerate(real)}


def _message_shape(message: Any) -> Shape:
    def struct(fields: list[Any]) -> Shape:
        return Shape("STRUCT", lambda: {each.name: _field_shape(each) for each in fields})

    def parts() -> dict[str, Shape]:
        oneofs = _oneofs(message)
        inside = {each.name for fields in oneofs.values() for each in fields}
        own = {it.name: replace(_field_shape(it), is_spare=it.name in inside) for it in message.fields}
        return {name: struct(fields) for name, fields in oneofs.items()} | own

    return Shape("STRUCT", parts)


def _field_shape(field: Any) -> Shape:
    if not _is_repeated(field):
        return _single_shape(field)
    entry, listed = field.message_type, Shape("ARRAY", lambda: {"": _single_shape(field)})
    if entry and entry.name.endswith("Entry") and [each.name for each in entry.fields] == ["key", "value"]:
        return Shape("MAP", lambda: {"": _field_shape(entry.fields[1])}, entries=listed)
    return listed


def _single_shape(field: Any) -> Shape:
    if not (message := field.message_type):
        return Shape("BYTES" if field.type == field.TYPE_BYTES else _BASES.get(field.cpp_type, "STRING"))
    if _is_wrapper(message):
        return _single_shape(message.fields[0])
    if (base := _LOGICAL.get(message.full_name)) != "DECIMAL":
        return Shape(base) if base else _message_shape(message)
    given = {name: int(each) for name, each in parameters_of(field).items() if each.isdecimal()}
    return Shape(
        "DECIMAL", precision=given.get("precision", 64 * ("scale" in given)), scale=given.get("scale", 0)
    )


class _Readers:
    """Makes the functions that turn messages into plain data, each when it is first needed."""

    def __init__(self) -> None:
        self.of: Callable[[Any], Convert] = cache(self._message)

    def _message(self, message: Any) -> Convert:
        if _is_wrapper(message):
            return lambda it: it.value
        if base := _LOGICAL.get(message.full_name):
            return _FROM_MESSAGE[base]
        fields, oneofs = [(each.name, self._field(each)) for each in message.fields], _oneofs(message)

        def read(value: Any) -> dict[str, Any]:
            found = {name: get(value) for name, get in fields}
            for name, members in oneofs.items():
                found[name] = {it.name: found[it.name] for it in members if value.HasField(it.name)} or None
            return found

        return read

    def _field(self, field: Any) -> Convert:
        name, one = field.name, self._single(field.message_type.fields[1] if _is_map(field) else field)
        if _is_map(field):
            return lambda it: [{"key": k, "value": one(v)} for k, v in sorted(getattr(it, name).items())]
        if _is_repeated(field):
            return lambda it: list(map(one, getattr(it, name)))
        if field.has_presence and not field.has_default_value:
            return lambda it: one(getattr(it, name)) if it.HasField(name) else None
        return lambda it: one(getattr(it, name))

    def _single(self, field: Any) -> Convert:
        if message := field.message_type:
            return lambda it: self.of(message)(it)
        if field.enum_type:
            names = {each.number: each.name for each in reversed(field.enum_type.values)}
            return lambda it: names.get(it) or str(it)
        return lambda it: it


def _decimal(message: Any) -> Decimal:
    if len(message.value) > _MAX_DECIMAL_BYTES:
        raise ValueError(f"{len(message.value)} bytes are too many for a decimal")
    return Decimal(f"{int.from_bytes(message.value, signed=True)}e{-message.scale}")


_FROM_MESSAGE: dict[str, Convert] = {
    "TIMESTAMP": lambda it: it.seconds * 1000 + it.nanos // 1_000_000,
    "DATE": lambda it: date(it.year, it.month, it.day).toordinal() - _EPOCH if it.ByteSize() else None,
    "TIME": lambda it: ((it.hours * 60 + it.minutes) * 60 + it.seconds) * 1000 + it.nanos // 1_000_000,
    "DECIMAL": _decimal,
}


def _arguments(message: Any, value: Any) -> dict[str, Any]:
    """The keywords that make the message. A null is left unset."""
    if _is_wrapper(message):
        return {"value": value}
    if base := _LOGICAL.get(message.full_name):
        return _logical_arguments(base, value)
    fields, made = message.fields_by_name, dict[str, Any]()
    for name, each in value.items():
        if each is None:
            continue
        if (field := fields.get(name)) is None:  # a oneof
            made |= _arguments(message, each)
        elif _is_map(field):
            keys, values = field.message_type.fields
            made[name] = {_map_key(keys, it["key"]): _argument(values, it["value"]) for it in each}
        else:
            made[name] = (
                [_argument(field, it) for it in each] if _is_repeated(field) else _argument(field, each)
            )
    for oneof in message.oneofs:
        if sum(each.name in made for each in oneof.fields) > 1:
            raise ValueError(f"only one field of {oneof.name} can have a value")
    return made


def _argument(field: Any, value: Any) -> Any:
    """A list or a map cannot hold a null, so there it is the type's default."""
    if message := field.message_type:
        return GetMessageClass(message)(**({} if value is None else _arguments(message, value)))
    if value is not None:
        return value
    if field.enum_type:
        return field.enum_type.values[0].number
    return {field.TYPE_STRING: "", field.TYPE_BYTES: b"", field.TYPE_BOOL: False}.get(field.type, 0)


def _map_key(field: Any, key: str) -> Any:
    if field.type == field.TYPE_BOOL:
        return bool(("false", "true").index(key))
    return key if field.type == field.TYPE_STRING else int(key)


def _logical_arguments(base: str, value: Any) -> dict[str, Any]:
    if base == "DATE":
        day = date.fromordinal(value + _EPOCH)
        return {"year": day.year, "month": day.month, "day": day.day}
    if base == "DECIMAL":
        whole, _, fraction = f"{Decimal(value):f}".partition(".")
        number = int(whole + fraction)
        data = number.to_bytes(max(number, ~number).bit_length() // 8 + 1, signed=True)
        return {"value": data, "precision": len(str(abs(number))), "scale": len(fraction)}
    seconds, nanos = value // 1000, value % 1000 * 1_000_000
    if base == "TIMESTAMP":
        return {"seconds": seconds, "nanos": nanos}
    return {"hours": seconds // 3600, "minutes": seconds // 60 % 60, "seconds": seconds % 60, "nanos": nanos}
