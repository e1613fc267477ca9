"""The wrappings that producers put around JSON: Schema Registry's framing, and Kafka Connect's envelope."""

import base64
from collections.abc import Callable, Collection, Mapping
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

from eventproc.query.common.java.dates import OUT_OF_RANGE

ENVELOPE = frozenset(("schema", "payload"))

#: A zero byte, and the schema's id in four.
_FRAME_BYTES = 5
_NOT_JSON = "it has Schema Registry's framing around Avro or Protobuf, and only JSON can be read"
_MAX_DECIMAL_CHARACTERS, _MAX_SCALE = 1000, 1000

_CONNECT, _DEBEZIUM = "org.apache.kafka.connect.data.", "io.debezium.time."
_DAY = 86_400 * 10**9
#: By logical type: what it tells, and its unit in nanoseconds.
LOGICAL_TIMES = {
    f"{_CONNECT}Date": ("date", _DAY),
    f"{_CONNECT}Time": ("time", 10**6),
    f"{_CONNECT}Timestamp": ("timestamp", 10**6),
    f"{_DEBEZIUM}Date": ("date", _DAY),
    f"{_DEBEZIUM}Time": ("time", 10**6),
    f"{_DEBEZIUM}MicroTime": ("time", 1000),
    f"{_DEBEZIUM}NanoTime": ("time", 1),
    f"{_DEBEZIUM}Timestamp": ("timestamp", 10**6),
    f"{_DEBEZIUM}MicroTimestamp": ("timestamp", 1000),
    f"{_DEBEZIUM}NanoTimestamp": ("timestamp", 1),
}


class EnvelopeError(ValueError):
    """A payload does not fit the schema beside it."""


class LogicalTime:
    """A date or a time as Connect writes it: a count of units, which its schema names."""

    __slots__ = ("_unit", "kind", "number")

    def __init__(self, number: int, kind: str, unit: int) -> None:
        self.number, self.kind, self._unit = number, kind, unit

    @property
    def millis(self) -> int:
        return self.number * self._unit // 10**6

    def __str__(self) -> str:
        """ISO 8601, with all the digits of its unit."""
        seconds, nanos = divmod(self.number * self._unit, 10**9)
        try:
            day, clock = (datetime(1970, 1, 1) + timedelta(seconds=seconds)).isoformat().split("T")
        except OverflowError:
            raise EnvelopeError(OUT_OF_RANGE) from None
        clock += f".{nanos:09}"[: 11 - len(str(self._unit))]
        return {"date": day, "time": clock}.get(self.kind, f"{day}T{clock}Z")


def read_framed(read: Callable[[bytes], Any], data: bytes) -> Any:
    """Call a JSON reader on `data`, less any framing. Raises as the reader does."""
    # JSON in UTF-32 starts with zeros too, but has another after the frame's length.
    if data[:2] != b"\0\0" or len(data) <= _FRAME_BYTES or (data[3] and data[4:7] == b"\0\0\0"):
        return read(data)
    try:
        return read(data[_FRAME_BYTES:])
    except ValueError:
        raise ValueError(_NOT_JSON) from None


def is_envelope(value: Any) -> bool:
    if type(value) is not dict or value.keys() != ENVELOPE:
        return False
    return (schema := value["schema"]) is None or (type(schema) is dict and "type" in schema)


def wants_payload(envelope: Mapping[str, Any], names: Collection[str]) -> bool:
    """Whether a reader of these fields, in lower case, means the payload's and not the envelope's own."""
    if ENVELOPE.isdisjoint(names):
        return True
    payload = envelope["payload"]
    inner = {name.lower() for name in payload} if type(payload) is dict else set()
    return any(name in inner for name in names if name not in ENVELOPE)


def payload_of(envelope: Mapping[str, Any], *, exact: bool) -> Any:
    """Return the payload with its logical types decoded, or raise EnvelopeError.

    If `exact`, they become Decimals and LogicalTimes. If not, they become plain JSON numbers.
    """
    try:
        return _decoded(envelope["payload"], envelope["schema"], exact)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise EnvelopeError("the payload of its Kafka Connect envelope does not fit the schema") from None


def _decoded(value: Any, schema: Any, exact: bool) -> Any:
    if value is None or schema is None:
        return value
    name, kind = schema.get("name"), schema.get("type")
    if name in LOGICAL_TIMES and type(value) is int:
        return LogicalTime(value, *LOGICAL_TIMES[name]) if exact else value
    if name == f"{_CONNECT}Decimal" and type(value) is str:
        return connect_decimal(value, int(schema["parameters"]["scale"]), exact)
    if name == "io.debezium.data.VariableScaleDecimal":
        return connect_decimal(value["value"], value["scale"], exact)
    if kind == "struct":
        fields = {each["field"]: each for each in schema.get("fields", ())}
        return {field: _decoded(each, fields.get(field), exact) for field, each in value.items()}
    if kind == "array":
        return [_decoded(each, schema.get("items"), exact) for each in value]
    if kind == "map":  # one whose keys are not strings is written as pairs
        pairs = value.items() if type(value) is dict else value
        return {str(key): _decoded(each, schema.get("values"), exact) for key, each in pairs}
    return value


def connect_decimal(text: str, scale: int, exact: bool) -> Decimal | float:
    """Decode the base64 of an unscaled number. Raises ValueError."""
    if len(text) > _MAX_DECIMAL_CHARACTERS or abs(scale) > _MAX_SCALE:
        raise ValueError
    unscaled = int.from_bytes(base64.b64decode(text, validate=True), signed=True)
    number = Decimal(f"{unscaled}e{-scale}")
    return number if exact else float(number) if scale > 0 else int(number)
