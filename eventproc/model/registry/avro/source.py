"""Turns a schema, in whichever form the user has it, into JSON values."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from eventproc.model.errors import ConfigurationError
from eventproc.model.registry.avro.types import PRIMITIVES, Types

#: Java's parser allows comments, and many schemas start with a licence in one.
_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\]|\\.)*")|/\*.*?\*/|//[^\n\r]*', re.DOTALL)
_FASTAVRO_MARKS = "__fastavro_parsed", "__named_schemas"


def load(given: object) -> tuple[Any, dict[str, Any]]:
    """Return the schema, and the definitions of named types that came with it."""
    if isinstance(given, str) and given.strip() in PRIMITIVES:
        return given.strip(), {}
    if isinstance(given, os.PathLike) or (isinstance(given, str) and not re.search(r'["{\[\n]', given)):
        schema = _from_file(path := Path(given))
        return schema, _beside(path) if Types(schema).missing else {}
    if isinstance(given, str | bytes):
        return parse(given, "the Avro schema"), {}
    if isinstance(given, Mapping | list):
        try:
            text = json.dumps(dict(given) if isinstance(given, Mapping) else given)
        except (TypeError, ValueError) as error:
            raise ConfigurationError(f"the Avro schema is not JSON: {error}") from None
        named = given.get("__named_schemas", {}) if isinstance(given, Mapping) else {}
        return parse(text, "the Avro schema"), json.loads(json.dumps(named), object_hook=_unmarked)
    fix = f"; to read into that class, pass type={given.__name__}" if isinstance(given, type) else ""
    raise ConfigurationError(
        f"an Avro schema is JSON text, a dict or a path, not {type(given).__name__}{fix}"
    )


def parse(text: str | bytes, what: str) -> Any:
    try:
        if isinstance(text, bytes):
            text = text.decode(json.detect_encoding(text))
        # A comment leaves its line breaks, so that an error gives the right line.
        text = _STRING_OR_COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)
        schema = json.loads(text.removeprefix("\ufeff"), object_hook=_unmarked, strict=False)
    except UnicodeError as error:
        raise ConfigurationError(f"{what} is not text in UTF-8 ({error}): save it as that") from None
    except ValueError as error:
        raise ConfigurationError(f"{what} is not JSON, as an .avsc file is: {error}") from None
    if isinstance(schema, dict) and "type" not in schema and isinstance(schema.get("schema"), str):
        return parse(schema["schema"], what)  # as saved from the registry's API
    return schema


def _unmarked(members: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in members.items() if name not in _FASTAVRO_MARKS}


def _from_file(path: Path) -> Any:
    try:
        return parse(path.expanduser().read_bytes(), str(path))
    except OSError as error:
        raise ConfigurationError(f"cannot read the Avro schema {str(path)!r}: {error.strerror}") from None


def _beside(path: Path) -> dict[str, Any]:
    """The types of the folder's other files. None stands for a name that has different definitions."""
    found: dict[str, Any] = {}
    for each in sorted(path.expanduser().parent.glob("*.avsc")):
        with suppress(ConfigurationError):  # a file that this schema does not need may be broken
            for name, definition in Types(_from_file(each)).named.items():
                found[name] = definition if found.get(name, definition) == definition else None
    return found
