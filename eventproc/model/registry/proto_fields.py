"""Finds the field at fault in a Protobuf message, which Protobuf's own parser does not tell.

That parser also passes over a field whose type has changed, and cuts a number that is too large. The reader
would get a wrong value and no error, so such a writer's messages are compared with what was read.
"""

from collections.abc import Iterator
from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from eventproc.model.registry.proto_files import MAX_DEPTH, varint

_TYPE_NAMES = {
    number: name[5:].lower() for name, number in vars(FieldDescriptor).items() if name.startswith("TYPE_")
}


def is_repeated(field: Any) -> bool:
    # Protobuf 7 has only the first, and 5 only the second.
    return bool(field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED)


def _required(field: Any) -> bool:
    return bool(field.is_required if hasattr(field, "is_required") else field.label == field.LABEL_REQUIRED)


def is_map(field: Any) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def _type_name(field: Any) -> str:
    if is_map(field):
        return "map<{}, {}>".format(*map(_type_name, field.message_type.fields))
    named = field.message_type or field.enum_type
    return "repeated " * is_repeated(field) + str(named.full_name if named else _TYPE_NAMES[field.type])


def _field_pairs(writer: Descriptor, reader: Descriptor) -> Iterator[tuple[Any, Any]]:
    """Each two fields with the same number, at any depth."""
    waiting, seen = [(writer, reader)], {(writer.full_name, reader.full_name)}
    while waiting:
        theirs, ours = waiting.pop()
        for field in theirs.fields:
            if (own := ours.fields_by_number.get(field.number)) is None:
                continue
            yield field, own
            if field.message_type and own.message_type:
                names = field.message_type.full_name, own.message_type.full_name
                if names not in seen:
                    seen.add(names)
                    waiting.append((field.message_type, own.message_type))


def has_required(message: Descriptor) -> bool:
    return any(_required(field) for field, _ in _field_pairs(message, message))


def may_misread(writer: Descriptor, reader: Descriptor) -> bool:
    """Whether the reader could get another value than was written, for a field that both have."""

    def rivals(field: Any) -> set[int]:
        return {each.number for each in field.containing_oneof.fields} if field.containing_oneof else set()

    for theirs, ours in _field_pairs(writer, reader):
        if (theirs.type, is_repeated(theirs), is_map(theirs)) != (ours.type, is_repeated(ours), is_map(ours)):
            return True
        if ours.enum_type and ours.enum_type.is_closed:  # which reads an unknown value as the default
            known = set(ours.enum_type.values_by_number)
            if not (theirs.enum_type.is_closed and known.issuperset(theirs.enum_type.values_by_number)):
                return True
        # Of the fields in a oneof, only the last is kept.
        if (rivals(ours) - rivals(theirs) - {ours.number}) & set(theirs.containing_type.fields_by_number):
            return True
    return False


def misread_field(written: Message, read: Message, path: str = "") -> str | None:
    """Describe the first field that the writer's class and the reader's read differently."""
    for theirs, value in written.ListFields():
        if (ours := read.DESCRIPTOR.fields_by_number.get(theirs.number)) is None:
            continue
        sent, got = _items(theirs, value), _items(ours, getattr(read, ours.name))
        if ours.has_presence and not read.HasField(ours.name):
            got = []
        same = len(sent) == len(got) and is_map(theirs) == is_map(ours)
        for one, other in zip(sent, got, strict=False):
            if not (isinstance(one, Message) and isinstance(other, Message)):
                same = same and _same(one, other)
            elif same and (fault := misread_field(one, other, f"{path}{ours.name}.")):
                return fault
        if not same:
            return (
                f"field `{path}{ours.name}` was written as {_type_name(theirs)}, with a value that this "
                f"class's {_type_name(ours)} would lose or change"
            )
    return None


def _items(field: Any, value: Any) -> list[Any]:
    if is_map(field):
        return [part for key in sorted(value) for part in (key, value[key])]
    return list(value) if is_repeated(field) else [value]


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, Message) or isinstance(other, Message):
        return isinstance(one, bytes) or isinstance(other, bytes)
    one, other = (each.encode() if isinstance(each, str) else each for each in (one, other))
    return bool(one == other or (one != one and other != other))


def damaged_field(message: Descriptor, data: bytes) -> str:
    """Say where bytes that the message's class cannot parse go wrong."""
    path: list[str] = []
    while len(path) < MAX_DEPTH:
        field, inner, fault = _first_damage(message, data)
        if field is not None:
            path.append(field.name)
        if inner is None:
            break
        message, data = field.message_type, inner
    else:
        return f"field `{path[0]}` is nested more than {MAX_DEPTH} deep"
    return f"field `{'.'.join(path)}` {fault}" if path else f"the message {fault}"


def _first_damage(message: Descriptor, data: bytes) -> tuple[Any, bytes | None, str]:
    """Return the field if it is known, its bytes if it is a whole message, and what is wrong."""
    parse, at = GetMessageClass(message).FromString, 0
    while (start := at) < len(data):
        field = None
        try:
            tag, at = varint(data, at)
            field, wire_type, body = message.fields_by_number.get(tag >> 3), tag & 7, at
            if wire_type == 0:
                at = varint(data, at)[1]
            elif wire_type == 2:
                size, body = varint(data, at)
                at = body + size
            elif wire_type in (1, 5):
                at += 8 if wire_type == 1 else 4
            else:
                return field, None, "is malformed"
            if at > len(data):
                raise IndexError
            parse(data[start:at])
        except IndexError:
            return field, None, "is cut off"
        except (DecodeError, UnicodeDecodeError):
            if field and field.message_type:
                return field, data[body:at], ""
            is_text = field and field.type == FieldDescriptor.TYPE_STRING
            return field, None, "is not UTF-8" if is_text else "is malformed"
    return None, None, f"is malformed, or nested more than {MAX_DEPTH} deep"
