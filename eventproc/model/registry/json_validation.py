"""Checks a value against a JSON Schema that somebody else may have written.

Such a schema must not hang or crash the worker, nor make it fetch a URL. So patterns run in RE2, `$ref` finds
only the schema's own references, and depth and work have limits.
"""

import functools
import math
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Any
from urllib.parse import urljoin

import jsonschema
import re2
from jsonschema.exceptions import SchemaError, ValidationError, best_match
from jsonschema.validators import extend, validator_for
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from eventproc.model.errors import RegistryError, SerdeError
from eventproc.model.text import encode_text

MAX_DEPTH = 64
#: How many parts of the schema a check may visit: for any value, and for each of its bytes.
_STEPS, _STEPS_PER_BYTE = 100_000, 20
_SPARE_FRAMES = 100
_PATTERN_PART = re.compile(r"\\u[0-9a-fA-F]{4}|\\.|\[(?:\\.|[^\]\\])*\]?|.", re.DOTALL)
_UNICODE_ESCAPE = re.compile(r"\\u([0-9a-fA-F]{4})|\\.", re.DOTALL)

_work = threading.local()


class _TooDeep(Exception):
    pass


class _Unusable(Exception):
    """The fault is the schema's."""


class Validator:
    """`references` has each schema that this one refers to, by name. `what` names the schema in errors.

    A `typed` schema describes the program's own type, which checks the patterns itself, in its own dialect.
    """

    def __init__(self, schema: Any, references: Mapping[str, Any], what: str, *, typed: bool = False) -> None:
        self._what, self._steps = what, math.inf if typed else _STEPS
        try:
            self._errors = _validator(schema, references, typed).iter_errors
        except _Unusable as error:
            raise self._unusable(error) from None

    def _unusable(self, why: object) -> RegistryError:
        return RegistryError(
            f"{self._what} cannot be used to validate: {why}. Register a version without that, or pass "
            "Serdes.json_schema a type"
        )

    def check(self, value: Any, size: int) -> None:
        """Raise SerdeError if the value, whose JSON has `size` bytes, does not fit."""
        _work.left = self._steps + _STEPS_PER_BYTE * size
        try:
            error = next(self._errors(value), None)
        except Unresolvable as missing:
            why = f"its $ref {missing.ref!r} is not in it or among its references, and URLs are never fetched"
            raise self._unusable(why) from None
        except (_TooDeep, RecursionError):
            if _deeper_than(MAX_DEPTH // 4, value):
                raise SerdeError(f"the value is nested too deeply to check against {self._what}") from None
            raise self._unusable("its $refs form a loop, or too long a chain") from None
        except Exception as fault:  # a $ref can lead to a part that is no schema
            raise self._unusable(fault) from None
        if error is not None:
            raise SerdeError(f"the value does not fit {self._what}: {_describe(best_match([error]))}")


def _describe(error: Any) -> str:
    if error.validator in ("required", "additionalProperties", "unevaluatedProperties", "dependentRequired"):
        return f"{error.message[:300]} - at `{error.json_path}`"
    # The other messages quote the value, which may be private, and errors are logged.
    rule = f"{error.validator}: {error.validator_value!r}" if error.validator else "false"
    return f"`{error.json_path}` breaks the rule `{rule[:300]}`"


def _validator(schema: Any, references: Mapping[str, Any], typed: bool) -> Any:
    documents = [schema, *references.values()]
    if any(_deeper_than(MAX_DEPTH, each) for each in documents):
        raise _Unusable(f"it is nested more than {MAX_DEPTH} deep")
    keys = {key for each in documents for level in _levels(each) for key in _keys(level)}
    if not typed and {"patternProperties", "unevaluatedProperties"} <= keys:
        # jsonschema would match those patterns with `re`, which can take forever.
        raise _Unusable("it has both patternProperties and unevaluatedProperties")
    kind = _dialect(schema, jsonschema.Draft7Validator)  # Confluent's default
    base = kind.ID_OF(schema) or ""
    known: Registry[Any] = Registry()
    for name, each in references.items():
        dialect = _dialect(each, kind)
        resource = Resource(each, specification_with(dialect.ID_OF(dialect.META_SCHEMA)))  # type: ignore[call-arg]
        known = known.with_resources([(name, resource), (urljoin(base, name), resource)])
    return _guarded(kind, typed)(schema, registry=known.crawl())


def _dialect(schema: Any, default: Any) -> Any:
    try:
        kind: Any = validator_for(schema, default=default)
        kind.check_schema(schema, format_checker=None)
    except (SchemaError, TypeError, AttributeError, ValueError) as error:
        raise _Unusable(f"it is not a valid schema ({str(error).splitlines()[0][:300]})") from None
    return kind


def _keys(level: list[Any]) -> Iterator[str]:
    return (key for each in level if isinstance(each, dict) for key in each)


def _levels(value: Any) -> Iterator[list[Any]]:
    level = [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        yield level
        level = [inner for each in level for inner in (each.values() if isinstance(each, dict) else each)]


def _deeper_than(depth: int, value: Any) -> bool:
    return sum(1 for _ in _levels(value)) > depth


@functools.cache
def _guarded(stock: Any, typed: bool) -> Any:
    keywords: dict[str, Callable[..., Any]] = {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": functools.partial(_additional, stock.VALIDATORS["additionalProperties"]),
        "multipleOf": _multiple_of,
        "uniqueItems": _unique_items,
    }
    if typed:
        keywords = dict.fromkeys(["pattern", "patternProperties", "multipleOf"], lambda *_: ())
    guarded: Any = extend(stock, keywords)  # type: ignore[no-untyped-call]
    evolve = guarded.evolve

    def enter(self: Any, **changes: Any) -> Any:
        """jsonschema calls this for each part of a schema that it visits."""
        _count_step()
        dialect: Any = type(new := evolve(self, **changes))
        if dialect is guarded:
            return new
        # The part has its own `$schema`, for which jsonschema has gone back to a stock class.
        return _guarded(dialect, typed)(new.schema, _resolver=new._resolver)  # noqa: SLF001

    guarded.evolve = enter
    return guarded


def _count_step() -> None:
    _work.left -= 1
    if _work.left < 0:
        raise _Unusable("its parts multiply into too much work")
    try:
        # Stop early: a RecursionError inside the resolver's Rust code becomes a panic.
        sys._getframe(sys.getrecursionlimit() - _SPARE_FRAMES)  # noqa: SLF001
    except ValueError:
        return
    raise _TooDeep


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> Iterator[ValidationError]:
    # jsonschema divides floats, by which 19.99 is no multiple of 0.01.
    if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(step)):
        yield ValidationError("is no multiple")


def _unique_items(validator: Any, unique: bool, value: Any, schema: Any) -> Iterator[ValidationError]:
    # jsonschema compares each object with every other.
    if unique and isinstance(value, list) and len(set(map(_hashable, value))) < len(value):
        yield ValidationError("has an item twice")


def _hashable(value: Any) -> object:
    if isinstance(value, dict):
        return frozenset(zip(value, map(_hashable, value.values()), strict=True))
    return tuple(map(_hashable, value)) if isinstance(value, list) else (isinstance(value, bool), value)


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError("does not match")


def _pattern_properties(validator: Any, patterns: Any, value: Any, schema: Any) -> Iterator[ValidationError]:
    if isinstance(value, dict):
        for pattern, inner in patterns.items():
            for name in value:
                if _matches(pattern, name):
                    yield from validator.descend(value[name], inner, path=name, schema_path=pattern)


def _additional(stock: Callable[..., Any], validator: Any, rule: Any, value: Any, schema: Any) -> Any:
    if isinstance(value, dict) and (patterns := schema.get("patternProperties")):
        value = {name: each for name, each in value.items() if not any(_matches(p, name) for p in patterns)}
    return stock(validator, rule, value, {"properties": schema.get("properties", {})})


def _matches(pattern: str, text: str) -> bool:
    data = encode_text(text)
    return all((search(data) is not None) is wanted for search, wanted in _compiled(pattern))


@functools.lru_cache(maxsize=256)
def _compiled(pattern: str) -> list[tuple[Callable[[bytes], object], bool]]:
    options = re2.Options()
    options.log_errors, options.never_capture = False, True
    spelled = _UNICODE_ESCAPE.sub(lambda found: rf"\x{{{found[1]}}}" if found[1] else found[0], pattern)
    try:
        return [(re2.compile(encode_text(part), options).search, wanted) for part, wanted in _split(spelled)]
    except re2.error:
        raise _Unusable(
            f"RE2, which matches in linear time, cannot run its pattern {pattern[:200]!r}"
        ) from None


def _split(pattern: str) -> list[tuple[str, bool]]:
    """Turn `^(?!a)(?=b)c` into three patterns, each with whether it must match.

    RE2 has no lookahead, and this use of it is common: pydantic describes a Decimal so.
    """
    parts: list[tuple[str, bool]] = []
    depth, start = 0, 1
    for token in _PATTERN_PART.finditer(pattern):
        depth += (token[0] == "(") - (token[0] == ")")
        if depth == 0 and token[0] == "|":
            return [(pattern, True)]
        if depth == 0 and token[0] == ")" and pattern[0] == "^" and pattern.startswith(("(?!", "(?="), start):
            parts.append((f"^(?:{pattern[start + 3 : token.start()]})", pattern[start + 2] == "="))
            start = token.end()
    return [*parts, (f"^(?:{pattern[start:]})" if parts else pattern, True)]
