"""Which keys a pull query asks for, and which records can have them."""

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from eventproc.logs.base import Sieve
from eventproc.model.timing import wall_ms
from eventproc.query.catalog.relations import NO_OPTIONS, Relation
from eventproc.query.catalog.types import TypeMismatchError
from eventproc.query.common.terms import Term, conjuncts
from eventproc.query.sql.coercion import coercer
from eventproc.query.sql.formats import codec_of
from eventproc.query.sql.keys import respeller
from eventproc.query.sql.plan import SelectPlan

_MAX_LOOKUPS = 10_000
_WHOLE = rb"(?:0|-?[1-9][0-9]{0,17})"
#: The usual spellings of a key, which are read as what they seem to be. Any other key has to be decoded.
_JSON = {"STRING": rb'"[ !#-\[\]-~]*"', "INTEGER": _WHOLE, "BIGINT": _WHOLE}
_KAFKA = {
    "STRING": rb'(?!["{\0]|Struct\{)[ -~]*',
    "INTEGER": rb"\0...|" + _WHOLE,
    "BIGINT": rb"\0.{7}|" + _WHOLE,
}
#: It parts keys that are checked in one match. No usual spelling can hold it, nor can it overlap itself.
_GAP = b"\xff" + b"\n" * 7


def lookup_keys(select: SelectPlan) -> list[bytes] | None:
    """Return the keys that WHERE allows, or None for a full scan. WHERE still filters the rows."""
    relation, choices = select.inputs[0].relation, []
    for column in relation.keys:
        term = select.inputs[0].column(column.name).term
        found = (_allowed_values(term, each) for each in conjuncts(select.where))
        if (values := next((each for each in found if each is not None), None)) is None:
            return None
        choices.append(coerced := list[Any]())
        for value in values:
            with suppress(TypeMismatchError):
                coerced.append(coercer(column.type)(value))
    if math.prod(map(len, choices)) > _MAX_LOOKUPS:
        return None
    keys = map(codec_of(relation).writer(), itertools.product(*choices))
    return sorted({key for key in keys if key is not None})


def sieve(relation: Relation, keys: list[bytes]) -> Sieve:
    """Return a filter that drops most records of other keys without decoding them, and none of these keys."""
    codec, wanted = codec_of(relation), set(keys)
    patterns = [
        {"JSON": _JSON, "KAFKA": _KAFKA}.get(codec.format, {}).get(it.base, b"") for it in codec.types
    ]
    if not all(patterns) or codec.options != NO_OPTIONS:
        return lambda raw_keys, _: range(len(raw_keys))
    pattern = patterns[0]
    if codec.names:
        fields = (
            b'"%b":%b' % (re.escape(it.encode()), each)
            for it, each in zip(codec.names, patterns, strict=True)
        )
        pattern = rb"\{%b\}" % b",".join(fields)
    elif codec.format == "KAFKA" and codec.types[0].numeric and respeller(relation):
        wanted |= {b"%d" % int.from_bytes(key, signed=True) for key in keys}
    is_usual = re.compile(pattern, re.DOTALL).fullmatch
    are_usual = re.compile(b"(?:(?:%b)%b)*+" % (pattern, _GAP), re.DOTALL).fullmatch
    end = None if not relation.window else -16 if relation.window.kind == "SESSION" else -8
    expires, began = relation.window and relation.window.retention, wall_ms()

    def sift(raw_keys: list[Any], timestamps: Iterable[int]) -> Sequence[int]:
        found = [(key or b"")[:end] for key in raw_keys] if end or not all(raw_keys) else raw_keys
        joined, kept = _GAP.join([*found, b""]), []
        if not (joined.count(_GAP) == len(found) and are_usual(joined)):
            kept = [n for n, key in enumerate(found) if key in wanted or not is_usual(key)]
        elif not wanted.isdisjoint(found):
            kept = [n for n, key in enumerate(found) if key in wanted]
        if expires and found:  # the latest record of any key decides which windows expire
            latest = max(times := list(timestamps))
            return range(len(found)) if latest > began else sorted({*kept, times.index(latest)})
        return kept

    return sift


def _allowed_values(column: Term, condition: Term) -> list[Any] | None:
    """Return the constants to which the condition limits the column, or None if it does not."""
    if condition.op == "or":
        parts = [_allowed_values(column, each) for each in condition.args]
        return None if None in parts else [value for part in parts for value in part or ()]
    # The analyser writes a comparison in WHERE as coalesce(comparison, false).
    if condition.op != "coalesce" or condition.args[-1].value is not False or len(condition.args) != 2:
        return None
    test = condition.args[0]
    for args in {"=": [test.args, test.args[::-1]], "in": [test.args]}.get(test.op, []):
        if args[0] == column and all(each.op == "literal" for each in args[1:]):
            return [each.value for each in args[1:]]
    return None
