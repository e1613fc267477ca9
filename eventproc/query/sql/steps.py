"""The steps that decode, filter and project rows. None raises for a bad record: it is skipped and counted."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from eventproc.query.catalog.types import TypeMismatchError
from eventproc.query.common.budget import begin_row
from eventproc.query.common.expressions import Compiler
from eventproc.query.common.producers import EnvelopeError
from eventproc.query.common.status import EVENTS_IN
from eventproc.query.common.terms import Term
from eventproc.query.sql import formats
from eventproc.query.sql.headers import header_reader
from eventproc.query.sql.keys import respeller
from eventproc.query.sql.names import FromItem
from eventproc.streams.engine.step import Step
from eventproc.streams.records import LOG_TIME, Forward

#: By the column, clause or topic that it concerns, and the reason: what was wrong the first time.
Causes = dict[tuple[str, str], str]
#: Expressions, each with the name under which its failures are counted.
_Named = Sequence[tuple[str, Term]]
Skip = Callable[[str, str, object], None]


def skipper(step: Step, causes: Causes) -> Skip:
    def skip(subject: str, reason: str, cause: object) -> None:
        step.context.skipped[subject, reason] += 1
        if (subject, reason) not in causes:
            causes[subject, reason] = str(cause)[:300]

    return skip


class UnreadableRecord(NamedTuple):
    subject: str
    reason: str
    cause: str


class RecordReader:
    """Turns an input's records into rows."""

    def __init__(self, source: FromItem) -> None:
        relation = self._relation = source.relation
        self._used, self._keeps_nulls = source.used, source.keeps_nulls
        self._read_values = formats.value_reader(relation)
        self._respell = respeller(relation)
        self._read_key, self._windows = formats.codec_of(relation).reader(), formats.window_serde(relation)
        self._time, self._key_time = (
            next((index for index, each in enumerate(part) if each.name == relation.timestamp), None)
            for part in (relation.values, relation.keys)
        )
        self._read_time = formats.time_reader(relation.timestamp_format)

    def decode(self, body: bytes) -> Any:
        """Return a tuple of the values, an UnreadableRecord, or None for a tombstone in an envelope.

        The row's time follows the values if one of them is the TIMESTAMP column.
        """
        name = self._relation.name
        try:
            values = self._read_values(body)
        except formats.ColumnTypeError as error:
            return UnreadableRecord(f"{name}.{error.column}", "wrong type", str(error))
        except formats.NoColumnsError as error:
            return UnreadableRecord(name, "no declared column", str(error))
        except EnvelopeError as error:
            return UnreadableRecord(name, "wrong type", str(error))
        except formats.UNREADABLE as error:
            return UnreadableRecord(name, formats.FORMATS[self._relation.value_format].unreadable, str(error))
        if self._time is None or values is None:
            return values
        try:
            return *values, self._read_time(values[self._time])
        except TypeMismatchError as error:
            return UnreadableRecord(f"{name}.{self._relation.timestamp}", "no timestamp", str(error))

    @property
    def timestamp_of(self) -> Callable[[Any, Any], Any] | None:
        """The timestamp extractor, which decides the order in which partitions are merged."""
        if not self._relation.timestamp:
            return None
        # A tombstone has no column to tell its time. What cannot be read must not hold up what follows it.
        of_null = LOG_TIME if self._relation.kind == "TABLE" else 0
        if (index := self._key_time) is None:
            return lambda _, values: values[-1] if type(values) is tuple else of_null if values is None else 0

        def of_key(key: Any, values: Any) -> Any:
            if type(values) is tuple and key is not None:
                with suppress(*formats.UNREADABLE):
                    return self._read_time(self.key_of(key)[0][index])
            return of_null if values is None else 0

        return of_key

    def key_of(self, key: bytes) -> tuple[Sequence[Any], Sequence[int]]:
        """The key's columns, and its window. Raises one of UNREADABLE."""
        own = self._respell(key) if self._respell else key
        return ((None,) * len(self._relation.keys), ()) if own is None else self.own_key_of(own)

    def own_key_of(self, key: bytes) -> tuple[Sequence[Any], Sequence[int]]:
        if self._windows is None:
            return self._read_key(key), ()
        inner, *bounds = self._windows.deserialize(key)
        return self._read_key(inner), bounds

    def step(self, causes: Causes, step: Step, forward: Forward) -> Forward:
        relation, context, skip = self._relation, step.context, skipper(step, causes)
        is_table, key_of, timed = relation.kind == "TABLE", self.own_key_of, self._time is not None
        no_key, no_bounds = (None,) * len(relation.keys), (None, None) if relation.window else ()
        placed = not self._used.isdisjoint({"ROWPARTITION", "ROWOFFSET"})
        respell = self._respell
        stored = [*relation.keys, *relation.values, *relation.headers]
        headers_of = header_reader(relation.headers) if relation.headers else None
        key_time, keeps_nulls = self._key_time, is_table or self._keeps_nulls
        order = None if tuple(stored) == relation.columns else list(map(stored.index, relation.columns))

        def read(key: bytes | None, values: Any, timestamp: int) -> None:
            context.counted[EVENTS_IN] += 1
            if type(values) is not tuple:
                if values is not None:
                    return skip(*values)
                if not keeps_nulls:
                    return skip(relation.name, "null value", "a stream's record has no value")
            try:
                if respell and key is not None:  # one key has many spellings, and stores go by the bytes
                    key = respell(key)
                keys, bounds = (no_key, no_bounds) if key is None or not no_key else key_of(key)
            except TypeMismatchError as error:
                return skip(relation.name, "wrong key", error)
            except formats.UNREADABLE:
                return skip(relation.name, "wrong key", f"it is not in the {relation.key_format} format")
            if key is None and is_table:
                return skip(relation.name, "null key", "a table's record has no key")
            event: Any = context.event
            if values is None:
                return forward(key, None, timestamp)
            if key_time is not None:
                try:
                    self._read_time(keys[key_time])
                except TypeMismatchError as error:
                    return skip(f"{relation.name}.{relation.timestamp}", "no timestamp", error)
            row = [*keys, *(values[:-1] if timed else values)]
            if headers_of:
                row += headers_of(event)
            if order:
                row = [row[index] for index in order]
            row += (timestamp, int(event.partition_id), event.offset) if placed else (timestamp, None, None)
            row += bounds
            return forward(key, row, timestamp)

        return read


class Evaluator:
    """Evaluates several expressions in one call. One that fails is null, as in ksqlDB."""

    def __init__(self, compiler: Compiler, named: _Named) -> None:
        self._sources = compiler.results([term for _, term in named])
        self._all = compiler.function(f"[{', '.join(self._sources)}]")
        self._compiler, self._named = compiler, named
        self._each: list[Callable[..., Any]] = []

    def bound_to(self, skip: Skip) -> Callable[[Any], list[Any]]:
        at_once = self._all

        def evaluate(row: Any) -> Any:
            begin_row()
            try:
                return at_once(row)
            except Exception:
                return self._one_by_one(row, skip)

        return evaluate

    def _one_by_one(self, row: Any, skip: Skip) -> list[Any]:
        self._each = self._each or list(map(self._compiler.function, self._sources))
        values = []
        begin_row()
        for (name, _), function in zip(self._named, self._each, strict=True):
            try:
                values.append(function(row))
            except Exception as error:
                skip(name, "cannot be worked out", error)
                values.append(None)
        return values


class Selection:
    """A filter followed by a projection. Either may be left out."""

    def __init__(self, compiler: Compiler, clause: str, condition: Term | None, named: _Named | None) -> None:
        self._clause, self._test = clause, compiler.predicate([condition])
        self._columns = None if named is None else Evaluator(compiler, named)

    def step(self, is_table: bool, causes: Causes, step: Step, forward: Forward) -> Forward:
        """A table's row that does not pass is a deletion, since its former row may have passed."""
        skip, test = skipper(step, causes), self._test
        evaluate = self._columns and self._columns.bound_to(skip)

        def select(key: Any, row: Any, timestamp: int) -> None:
            if test and row is not None:
                begin_row()
                try:
                    if not test(row):
                        row = None
                except Exception as error:
                    skip(self._clause, "cannot be worked out", error)
                    row = None
            if row is not None:
                forward(key, evaluate(row) if evaluate else row, timestamp)
            elif is_table:
                forward(key, None, timestamp)

        return select
