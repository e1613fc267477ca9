"""Finds the field at which a body cannot be read, which fastavro does not tell. This is the slow path."""

from io import BytesIO
from typing import Any

from fastavro import schemaless_reader
from fastavro.read import LOGICAL_READERS

from eventproc.model.registry.avro.types import CONTENTS, NAMED, Types, kind_of, logical_type, title

MAX_EMPTY_ITEMS = 10_000
_MAX_DEPTH = 200
_MAX_VALUES = 200_000
_PROMOTIONS = {
    "int": ("long", "float", "double"),
    "long": ("float", "double"),
    "float": ("double",),
    "string": ("bytes",),
    "bytes": ("string",),
}


class FieldError(Exception):
    """Its path grows as it passes up through the records, arrays and maps."""

    path = ""

    def within(self, step: str) -> "FieldError":
        self.path = step + self.path
        return self

    def __str__(self) -> str:
        path = self.path.removeprefix(".")
        path = path if len(path) < 200 else f"{path[:100]}...{path[-100:]}"
        return f"field {path}: {self.args[0]}" if path else str(self.args[0])


def fault_in(body: bytes, writer: Types, reader: Types | None, *, whole: bool = False) -> str | None:
    """Unless `whole`, give up on a long body."""
    walk = _Walk(body, writer, reader or writer, None if whole else _MAX_VALUES)
    try:
        walk.value(writer.root, (reader or writer).root, 0)
    except FieldError as error:
        return str(error)
    except RecursionError:
        return "it is nested too deep"
    return None


def counterpart(written: Any, wanted: Any, reader: Types) -> Any:
    """The type, or the union's branch, as which the reader takes what was written. None if there is none."""
    kind = kind_of(written)
    branches = [*map(reader.defined, wanted if isinstance(wanted, list) else [wanted])]
    same = [each for each in branches if kind_of(each) == kind]
    if kind in NAMED:
        short = written["name"].rpartition(".")[2]
        same = [
            each
            for each in sorted(same, key=lambda each: each["name"] != written["name"])
            if any(name.rpartition(".")[2] == short for name in (each["name"], *each.get("aliases", ())))
            and each.get("size") == written.get("size")
        ]
    return next(iter(same or [each for each in branches if kind_of(each) in _PROMOTIONS.get(kind, ())]), None)


def fields_by_name(record: dict[str, Any]) -> dict[str, Any]:
    """Each field under its name and its aliases."""
    aliased = {alias: field for field in record["fields"] for alias in field.get("aliases", ())}
    return aliased | {field["name"]: field for field in record["fields"]}


class _Walk:
    def __init__(self, body: bytes, writer: Types, reader: Types, limit: int | None) -> None:
        self._stream, self._writer, self._reader, self._limit = BytesIO(body), writer, reader, limit
        self._values = self._empty_items = 0

    def value(self, written: Any, wanted: Any, depth: int) -> None:
        """`wanted` is None within a field that the reader drops."""
        self._values += 1
        if self._values == self._limit:
            raise FieldError("the fault is here or later, in a body too long to search")
        if depth > _MAX_DEPTH:
            raise FieldError("it is nested too deep")
        if isinstance(written, list):
            return self.value(self._choice(written, "the union has no branch"), wanted, depth + 1)
        kind = kind_of(written := self._writer.defined(written))
        match = wanted and counterpart(written, wanted, self._reader)
        if wanted and not match:
            raise FieldError(
                f"it was written as {title(written)}, but the reader's schema has {title(wanted)}"
            )
        if kind == "record":
            self._record(written, match, depth)
        elif kind in CONTENTS:
            self._contents(kind, written[CONTENTS[kind]], match and match[CONTENTS[kind]], depth)
        elif kind == "enum":
            symbol = self._choice(written["symbols"], "the enum has no symbol")
            if match and symbol not in match["symbols"] and "default" not in match:
                raise FieldError(f"the reader's enum has no symbol {symbol}, and no default")
        else:
            self._leaf(written, match)
        return None

    def _record(self, written: Any, wanted: Any, depth: int) -> None:
        known = fields_by_name(wanted) if wanted else {}
        filled = {known[each["name"]]["name"] for each in written["fields"] if each["name"] in known}
        for field in written["fields"]:
            try:
                self.value(field["type"], known.get(field["name"], {}).get("type"), depth + 1)
            except FieldError as error:
                raise error.within(f".{field['name']}") from None
        for field in known.values():
            if field["name"] not in filled and "default" not in field:
                fault = FieldError("the writer's schema lacks it, and the reader's gives it no default")
                raise fault.within(f".{field['name']}")

    def _contents(self, kind: str, written: Any, wanted: Any, depth: int) -> None:
        at = 0
        while count := self._leaf("long"):
            if count < 0:
                self._leaf("long")  # the block's size
            for _ in range(abs(count)):
                start = self._stream.tell()
                step = repr(self._leaf("string")[:50]) if kind == "map" else at
                try:
                    self.value(written, wanted, depth + 1)
                except FieldError as error:
                    raise error.within(f"[{step}]") from None
                at += 1
                self._empty_items += self._stream.tell() == start
                if self._empty_items > MAX_EMPTY_ITEMS:
                    raise FieldError(f"there are over {MAX_EMPTY_ITEMS:,} items that take no bytes")

    def _choice(self, among: list[Any], fault: str) -> Any:
        if not 0 <= (index := self._leaf("long")) < len(among):
            raise FieldError(f"{fault} number {index}")
        return among[index]

    def _leaf(self, written: Any, wanted: Any = None) -> Any:
        kind = kind_of(written)
        plain: Any = {"type": kind, "name": "fixed_", "size": written["size"]} if kind == "fixed" else kind
        try:
            value = schemaless_reader(self._stream, "string" if wanted == "string" else plain, None)
            if wanted and (logical := logical_type(written)):
                LOGICAL_READERS[logical](value, written, None)
        except EOFError:
            raise FieldError(f"the body ends before this {title(written)} does") from None
        except (ValueError, ArithmeticError) as error:
            raise FieldError(f"it is no valid {title(written)} ({error})") from None
        return value
