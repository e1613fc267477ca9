"""Makes the function that writes values with one schema.

fastavro alone would write 1.5 as the long 1 and "no" as true, and drop a misspelt field. So each value is
first checked, and reduced to the plain types that it writes as they are.
"""

import dataclasses
import decimal
import enum
import numbers
import struct
from collections.abc import Callable, Mapping
from datetime import date, datetime, time, timedelta
from io import BytesIO
from typing import Any
from uuid import UUID

import msgspec
from fastavro import schemaless_writer
from fastavro.write import LOGICAL_WRITERS

from eventproc.model.checks import nearest
from eventproc.model.errors import SerdeError
from eventproc.model.registry.avro.faults import FieldError
from eventproc.model.registry.avro.types import DECIMAL, NAMED, Types, as_record, kind_of, logical_type, title

_Check = Callable[[Any], Any]

#: The types for which a union tries a branch before the others.
_NATURAL: dict[str, tuple[type, ...]] = {
    "null": (type(None),),
    "boolean": (bool,),
    "int": (int,),
    "long": (int,),
    "double": (float,),
    "string": (str,),
    "enum": (str, enum.Enum),
    "bytes": (bytes, bytearray, memoryview),
    "fixed": (bytes, bytearray, memoryview),
    "array": (list, tuple, set, frozenset),
}
#: By a word in the logical type's name: its Python type, and how to get that from text.
_LOGICAL: dict[str, tuple[type, _Check | None]] = {
    "timestamp": (datetime, datetime.fromisoformat),
    "date": (date, date.fromisoformat),
    "time": (time, time.fromisoformat),
    "uuid": (UUID, UUID),
    "decimal": (decimal.Decimal, decimal.Decimal),
    "duration": (timedelta, None),
}


def make_writer(types: Types, header: bytes, *, key: bool) -> Callable[[Any], bytes]:
    check, parsed = _Checks(types).of(types.root), as_record(types.bare(logical=False))
    only_bytes = kind_of(types.root) == "bytes"

    def write(value: Any) -> bytes:
        stream = BytesIO()
        try:
            plain = _alike(check(value)) if key else check(value)
            if only_bytes:  # Confluent's serializers leave out the length then
                return header + bytes(plain)
            schemaless_writer(stream, parsed, {"value": plain})
        except (FieldError, RecursionError) as error:
            fault = error if isinstance(error, FieldError) else "it is nested too deep, or holds itself"
            raise SerdeError(f"this does not fit the Avro schema {title(types.root)}: {fault}") from None
        return header + stream.getvalue()

    return write


def _alike(plain: Any) -> Any:
    """Give equal keys equal bytes: sort the maps, and drop the sign of a zero."""
    kind = type(plain)
    if kind is dict:
        return {name: _alike(plain[name]) for name in sorted(plain)}
    if kind is list or kind is tuple:
        return kind(map(_alike, plain))
    return plain + 0.0 if kind is float else plain


class _WrongTypeError(FieldError):
    def __init__(self, schema: Any, value: object) -> None:
        super().__init__(f"expected {title(schema)}, not {'None' if value is None else type(value).__name__}")


class _Checks:
    """Builds, for each type, the function that checks a value and returns it in plain types."""

    def __init__(self, types: Types) -> None:
        self._types = types
        self._records: dict[str, _Check] = {}

    def of(self, schema: Any) -> _Check:
        kind = kind_of(schema := self._types.defined(schema))
        if kind == "union":
            return self._union([*map(self._types.defined, schema)])
        if kind == "record":
            return self._records.get(schema["name"]) or self._record(schema)
        if kind == "array":
            return _array(self.of(schema["items"]))
        if kind == "map":
            return _map(self.of(schema["values"]))
        plain = _LEAVES[kind](schema)
        return _logical(schema, name, plain) if (name := logical_type(schema)) else plain

    def _record(self, schema: dict[str, Any]) -> _Check:
        checks: dict[str, _Check] = {}
        fields = {field["name"]: field for field in schema["fields"]}

        def absent(name: str) -> Any:
            field = fields[name]
            if "default" not in field:
                if isinstance(field["type"], list) and "null" in map(kind_of, field["type"]):
                    return None
                raise FieldError("it is missing, and has no default")
            try:
                return self._types.default(field["type"], field["default"])
            except (TypeError, ValueError, AttributeError, ArithmeticError):
                raise FieldError("it is missing, and its default is not valid") from None

        def check(value: Any) -> Any:
            given = value if type(value) is dict else members(value, schema)
            if not given.keys() <= checks.keys():
                name = next(str(each) for each in given if each not in checks)
                raise FieldError(f"the schema has no such field; {nearest(name, checks)}").within(f".{name}")
            plain = {}
            try:
                for name, each in checks.items():
                    plain[name] = each(given[name] if name in given else absent(name))
            except FieldError as error:
                raise error.within(f".{name}") from None
            return plain

        self._records[schema["name"]] = check  # first, as a field may refer to it
        checks.update({name: self.of(field["type"]) for name, field in fields.items()})
        return check

    def _union(self, branches: list[Any]) -> _Check:
        """Gives fastavro the branch's name with the value, so that it does not choose again."""
        checks = {_branch_name(each): self.of(each) for each in branches}
        orders: dict[type, list[str]] = {}

        def check(value: Any) -> Any:
            if type(value) is tuple and len(value) == 2 and type(value[0]) is str and value[0] in checks:
                return value[0], checks[value[0]](value[1])
            if (order := orders.get(cls := type(value))) is None:
                ranked = sorted(branches, key=lambda each: _rank(each, cls))
                order = orders[cls] = [*map(_branch_name, ranked)]
            closest = None
            for name in order:
                try:
                    return name, checks[name](value)
                except FieldError as error:
                    if closest is None and (error.path or not isinstance(error, _WrongTypeError)):
                        closest = error
            raise closest or _WrongTypeError(branches, value)

        return check


def _branch_name(schema: Any) -> str:
    return str(schema["name"]) if kind_of(schema) in NAMED else kind_of(schema)


def _rank(schema: Any, cls: type) -> int:
    """A union tries its branches from the lowest rank: those that keep the value best."""
    kind = kind_of(schema)
    if kind in NAMED and schema["name"].rpartition(".")[2] == cls.__name__:
        return 0
    name = logical_type(schema)
    if issubclass(cls, _python_type(name)[0] if name else _NATURAL.get(kind, ())):
        return 1
    return 3 if kind in ("float", "map") else 2


def members(value: Any, schema: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, msgspec.Struct):
        return dict(zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True))
    if not isinstance(value, type):
        if dataclasses.is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if hasattr(value, "model_dump"):
            return dict(value.model_dump(by_alias=True, round_trip=True))
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return dict(value._asdict())
    raise _WrongTypeError(schema, value)


def _array(each: _Check) -> _Check:
    def check(value: Any) -> Any:
        if not isinstance(value, _NATURAL["array"]):
            raise _WrongTypeError("array", value)
        plain = []
        try:
            for item in value:  # type: ignore[attr-defined]
                plain.append(each(item))
        except FieldError as error:
            raise error.within(f"[{len(plain)}]") from None
        if isinstance(value, set | frozenset):  # whose order differs from one process to the next
            plain.sort(key=lambda item: (item, "") if type(item) in (int, float) else (0, repr(item)))
        return plain

    return check


def _map(each: _Check) -> _Check:
    text = _string("a string as its key")

    def check(value: Any) -> Any:
        if not isinstance(value, Mapping):
            raise _WrongTypeError("map", value)
        plain = {}
        try:
            for key, item in value.items():
                plain[text(key)] = each(item)
        except FieldError as error:
            raise error.within(f"[{key!r:.50}]") from None
        return plain

    return check


def _null_or_boolean(schema: Any) -> _Check:
    (wanted,) = _NATURAL[kind_of(schema)]

    def check(value: Any) -> Any:
        if type(value) is not wanted:
            raise _WrongTypeError(schema, value)
        return value

    return check


def _whole(schema: Any) -> _Check:
    bits = 32 if kind_of(schema) == "int" else 64
    limit = 1 << bits - 1

    def check(value: Any) -> Any:
        if type(value) is not int:
            value = value.value if isinstance(value, enum.Enum) else value
            if isinstance(value, bool) or not isinstance(value, numbers.Integral):
                raise _WrongTypeError(schema, value)
            value = int(value)
        if not -limit <= value < limit:
            raise FieldError(f"the number does not fit in {bits} bits")
        return value

    return check


def _real(schema: Any) -> _Check:
    pack = struct.Struct("<f" if kind_of(schema) == "float" else "<d").pack

    def check(value: Any) -> Any:
        if type(value) is not float and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
            raise _WrongTypeError(schema, value)
        try:
            pack(value := float(value))
        except OverflowError:
            raise FieldError(f"the number is too large for a {kind_of(schema)}") from None
        return value

    return check


def _string(schema: Any) -> _Check:
    def check(value: Any) -> Any:
        if type(value) is not str:
            value = value.value if isinstance(value, enum.Enum) else value
            if not isinstance(value, str | UUID):
                raise _WrongTypeError(schema, value)
            value = str(value)
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise FieldError("the text holds half a surrogate pair, which UTF-8 cannot") from None
        return value

    return check


def _enum(schema: Any) -> _Check:
    symbols = dict.fromkeys(schema["symbols"])

    def check(value: Any) -> Any:
        if isinstance(value, enum.Enum):
            value = value.value if isinstance(value.value, str) and value.value in symbols else value.name
        if not isinstance(value, str):
            raise _WrongTypeError(schema, value)
        if value not in symbols:
            raise FieldError(
                f"{value!r:.50} is no symbol of {schema['name']}; {nearest(value[:50], symbols)}"
            )
        return str(value)

    return check


def _bytes(schema: Any) -> _Check:
    size = schema["size"] if kind_of(schema) == "fixed" else None

    def check(value: Any) -> Any:
        if not isinstance(value, bytes | bytearray | memoryview):
            raise _WrongTypeError(schema, value)
        if size not in (None, len(value := bytes(value))):
            raise FieldError(f"expected {size} bytes, not {len(value)}")
        return value

    return check


_LEAVES: dict[str, Callable[[Any], _Check]] = {
    **dict.fromkeys(("null", "boolean"), _null_or_boolean),
    **dict.fromkeys(("int", "long"), _whole),
    **dict.fromkeys(("float", "double"), _real),
    **dict.fromkeys(("bytes", "fixed"), _bytes),
    "string": _string,
    "enum": _enum,
}


def _python_type(logical: str) -> tuple[type, _Check | None]:
    """The application may have taught fastavro logical types of its own."""
    return next((_LOGICAL[word] for word in logical.split("-") if word in _LOGICAL), (object, None))


def _logical(schema: dict[str, Any], name: str, plain: _Check) -> _Check:
    """Takes the Python type, its text, or the underlying type."""
    cls, from_text = _python_type(name)
    is_instant = cls is datetime and "local" not in name
    scaled = _scaler(schema["precision"], schema.get("scale", 0)) if name.endswith(DECIMAL) else None
    reduce: Callable[[Any, Any], Any] = LOGICAL_WRITERS.get(
        name.replace(DECIMAL, "decimal"), lambda value, _: value
    )

    def check(value: Any) -> Any:
        try:
            if from_text and isinstance(value, str):
                parsed = from_text(value)
                value = value if name == "string-uuid" else parsed
            # fastavro would assume the machine's time zone, or drop the value's.
            if cls in (datetime, time) and isinstance(value, cls) and _has_zone(value) != is_instant:
                zone = "a time zone, such as UTC" if is_instant else "no time zone"
                raise FieldError(f"a {title(schema)} must have {zone}")
            if scaled and isinstance(value, cls):
                value = scaled(value)
            elif scaled and type(value) in (int, float):
                value = scaled(decimal.Decimal(str(value)))
            elif cls is date and isinstance(value, datetime):  # it would lose its time
                raise _WrongTypeError(schema, value)
            return plain(reduce(value, schema))
        except (ValueError, ArithmeticError, struct.error):
            raise FieldError(f"this {type(value).__name__} is no valid {title(schema)}") from None

    return check


def _has_zone(value: Any) -> bool:
    return value.tzinfo is not None


def _scaler(precision: int, scale: int) -> _Check:
    context = decimal.Context(prec=precision, traps=[decimal.Inexact, decimal.InvalidOperation])
    unit = decimal.Decimal((0, (1,), -scale))
    fault = f"the number does not fit a decimal of {precision} digits, {scale} of them after the point"

    def scaled(value: decimal.Decimal) -> decimal.Decimal:
        try:
            if value.is_finite():
                return context.quantize(value, unit)
        except ArithmeticError:
            pass
        raise FieldError(fault)

    return scaled
