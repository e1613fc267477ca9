"""Makes the function that reads the events of one writer's schema."""

from collections.abc import Callable
from io import BytesIO
from typing import Any

from fastavro import schemaless_reader, schemaless_writer

from eventproc.model.errors import SerdeError, summary
from eventproc.model.registry.avro.faults import counterpart, fault_in, fields_by_name
from eventproc.model.registry.avro.types import CONTENTS, Types, as_record, kind_of, logical_type, nodes
from eventproc.model.registry.framing import HEADER_SIZE

#: As many as the negative numbers that one byte can hold.
_NO_BRANCHES = ["no such branch"] * 64


def make_reader(writer: Types, reader: Types | None, id: int | None) -> Callable[[bytes], Any]:
    """May change `writer`."""
    if reader:
        _take_logical_types(writer.root, reader.root, writer, reader, set())
    bare = writer.bare(logical=True)
    # Resolving takes as long again as reading.
    wanted = _for_resolving(reader) if reader and reader.bare(logical=True) != bare else None
    written = _refusing_negatives(as_record(bare))

    def refusal(fault: str) -> SerdeError:
        return SerdeError(f"cannot read this as Avro of schema {id}: {fault}")

    def read(data: bytes) -> Any:
        stream = BytesIO(data)
        stream.seek(HEADER_SIZE)
        try:
            record: Any = schemaless_reader(stream, written, wanted)
        except Exception as error:
            raise refusal(fault_in(data[HEADER_SIZE:], writer, reader) or summary(error)[:200]) from None
        if rest := stream.read():
            raise refusal(f"{len(rest)} bytes are left after the value")
        return record["value"]

    def read_checked(data: bytes) -> Any:
        if fault := fault_in(data[HEADER_SIZE:], writer, reader, whole=True):
            raise refusal(fault)
        return read(data)

    def read_bytes(data: bytes) -> Any:
        """Confluent's serializers leave out the length when the whole schema is bytes."""
        stream = BytesIO()
        stream.write(data[:HEADER_SIZE])
        schemaless_writer(stream, "bytes", data[HEADER_SIZE:])
        return read(stream.getvalue())

    if kind_of(bare) == "bytes":
        return read_bytes
    # A few bytes can announce millions of items that take none.
    arrays = [each for each in nodes(writer.root) if kind_of(each) == "array"]
    return read_checked if any(_takes_no_bytes(each["items"], writer, set()) for each in arrays) else read


def _takes_no_bytes(schema: Any, types: Types, seen: set[str]) -> bool:
    kind = kind_of(schema := types.defined(schema))
    if kind != "record":
        return kind == "null" or (kind == "fixed" and schema["size"] == 0)
    if schema["name"] in seen:
        return True
    seen.add(schema["name"])
    return all(_takes_no_bytes(field["type"], types, seen) for field in schema["fields"])


def _refusing_negatives(parsed: Any) -> Any:
    """fastavro would take a negative number of a branch or a symbol as Python does, from the end."""
    for each in list(nodes(parsed)):
        if isinstance(each, list):
            each += _NO_BRANCHES
        elif kind_of(each) == "enum":
            each["symbols"] = dict(enumerate(each["symbols"]))
    return parsed


def _for_resolving(reader: Types) -> Any:
    """fastavro would give a default without its logical type: 0, say, where other events have a datetime."""
    parsed = as_record(reader.root)
    for each in nodes(parsed):
        for field in each["fields"] if kind_of(each) == "record" else ():
            if field.get("default") is not None:
                field["default"] = reader.default(field["type"], field["default"])
    return parsed


def _take_logical_types(written: Any, wanted: Any, writer: Types, reader: Types, seen: set[str]) -> Any:
    """Where only the reader has a logical type, give it to the writer. fastavro looks only at that one."""
    if isinstance(written, list):
        written[:] = [_take_logical_types(each, wanted, writer, reader, seen) for each in written]
        return written
    kind = kind_of(defined := writer.defined(written))
    if not (match := counterpart(defined, wanted, reader)):
        return written
    if kind == "record" and defined["name"] not in seen:
        seen.add(defined["name"])
        known = fields_by_name(match)
        for field in defined["fields"]:
            if other := known.get(field["name"]):
                field["type"] = _take_logical_types(field["type"], other["type"], writer, reader, seen)
    elif part := CONTENTS.get(kind):
        defined[part] = _take_logical_types(defined[part], match[part], writer, reader, seen)
    elif kind == kind_of(match) in ("int", "long", "string") and logical_type(match):
        # Not for bytes, which do not say what scale they had.
        return written if isinstance(defined, dict) and "logicalType" in defined else match
    return written
