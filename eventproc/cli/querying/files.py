"""Runs a query over JSON Lines. Each of its targets gets every line."""

import itertools
import logging
import math
import queue
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from io import BufferedIOBase
from typing import Any

from eventproc.cli.arguments import Args, UsageError
from eventproc.cli.inputs import opened_input
from eventproc.cli.json_lines import BadLineError, objects
from eventproc.cli.output import log_to_stderr, note
from eventproc.cli.querying.printing import RowPrinter
from eventproc.coordination.memory import InMemoryPartitionManager
from eventproc.model.errors import EventProcError
from eventproc.model.events import epoch_ms
from eventproc.query.catalog import Catalog
from eventproc.query.errors import located
from eventproc.query.fields import ABSENT, FieldType, converted, path_of, reach
from eventproc.query.limits import DEFAULT_STATE, DEFAULT_WAITING
from eventproc.query.plan import QueryPlan
from eventproc.query.running import RunningQuery
from eventproc.query.targets import Target
from eventproc.streams.runtime.shared import wall_ms

#: Each line's number, and its event or what is wrong with it.
_Lines = list[tuple[int, dict[str, Any] | BadLineError]]

_PAUSE = 0.05
#: As milliseconds these lie in the first months of 1970, and as seconds from 2001 on.
_LIKE_SECONDS = range(10**9, 10**10)
_LAST_MS = 253_402_300_799_999


class _Feeder:
    def __init__(
        self, args: Args, plan: QueryPlan, fields: Mapping[str, FieldType], printer: RowPrinter
    ) -> None:
        catalog = Catalog(InMemoryPartitionManager())
        self._targets = {name: Target(catalog, name, None) for name in plan.readings}
        for target in self._targets.values():
            target.declare(fields)
        with located(args.text):
            limits = args.max_state or DEFAULT_STATE, DEFAULT_WAITING
            self.query = RunningQuery("query", None, plan, self._targets, limits)
        self._args, self._printer = args, printer
        self._time_path = path_of(args.time_field) if args.time_field else None
        self.began, self.used, self.first_fault = wall_ms(), 0, ""
        if not self._time_path:
            self.query.begin(self.began, self.began)

    def feed(self, lines: _Lines, now: int) -> None:
        """With a time field, `now` does not count."""
        timed = [pair for line in lines if (pair := self._timed(*line, now))]
        for time, pairs in itertools.groupby(timed, key=lambda pair: pair[0]):
            events = [event for _, event in pairs]
            if self._time_path and not self.used:
                self.query.begin(time, 0)  # as over a log
            self.used += len(events)
            for target in self._targets.values():
                target.survey(events)
            for some in [events] if len(self._targets) == 1 else ([event] for event in events):
                for name in self._targets:
                    self.query.send(name, some, time)
        if not self._time_path:
            self.query.advance(now)
        self.print()

    def print(self) -> None:
        if self.query.waiting:
            self._printer.rows(self.query.take())
        self._printer.causes(self.query.tally.causes)
        if self.query.error and not self._printer.done:
            raise self.query.error

    def _timed(self, number: int, event: Any, now: int) -> tuple[int, dict[str, Any]] | None:
        if isinstance(event, BadLineError):
            self._skip("not a JSON object", "input", str(event))
        elif not self._time_path:
            return now, event
        elif (value := reach(event, self._time_path)) is ABSENT or value is None:
            self._skip("no time", self._args.time_field, f"line {number} has no {self._args.time_field}")
        elif (time := self._time_in(value, number)) is None:
            fault = (
                "is neither a time since 1970 nor one in ISO 8601 with a zone, such as 2025-01-31T09:00:00Z"
            )
            self._skip("no time", self._args.time_field, f"line {number}: {self._args.time_field} {fault}")
        else:
            return time, event
        return None

    def _time_in(self, value: Any, number: int) -> int | None:
        name = self._args.time_field
        if (count := converted(value, "float", True)) is not ABSENT and math.isfinite(count):
            if not (self.used or self._args.time_unit) and int(count) in _LIKE_SECONDS:
                raise UsageError(
                    f"line {number} has {name} {value}, which looks like seconds: pass --time-unit s, or ms"
                )
            if 0 <= (time := round(count * (1000 if self._args.time_unit == "s" else 1), 0)) <= _LAST_MS:
                return int(time)
        with suppress(TypeError, ValueError, OverflowError):
            if (moment := datetime.fromisoformat(value)).tzinfo:
                return epoch_ms(moment)
        return None

    def _skip(self, reason: str, subject: str, cause: str) -> None:
        self.first_fault = self.first_fault or cause
        self.query.tally.events_in += 1
        self.query.tally.skip(reason, subject, lambda: cause)


def query_lines(args: Args, plan: QueryPlan, fields: Mapping[str, FieldType], printer: RowPrinter) -> None:
    log_to_stderr(logging.CRITICAL)
    feeder = _Feeder(args, plan, fields, printer)
    with opened_input(args.file or "-") as source:
        if source.isatty():
            note("eventproc: reading JSON Lines from the terminal; for topics, pass --log URL")
        # A file's events all arrive at one moment, so that the answer does not depend on the machine.
        live = source.isatty() or not source.seekable()
        try:
            for lines in _as_they_come(source) if live else objects(source):
                feeder.feed(lines, wall_ms() if live else feeder.began)
                if printer.done:
                    return
            if feeder.first_fault and not feeder.used:
                raise EventProcError(f"no line could be used: {feeder.first_fault}")
            feeder.query.finish()
            feeder.print()
        finally:
            printer.summary(feeder.query.status())


def _as_they_come(source: BufferedIOBase) -> Iterator[_Lines]:
    """While the pipe is quiet, it gives no lines now and then, so that timers can fire."""
    handed: queue.Queue[_Lines | Exception | None] = queue.Queue(maxsize=4)

    def read() -> None:
        try:
            # Unbuffered, since Python cannot exit while a thread is waiting in a buffered read.
            with open(source.fileno(), "rb", buffering=0, closefd=False) as raw:
                for lines in objects(raw):
                    handed.put(lines)
            handed.put(None)
        except Exception as error:
            handed.put(error)

    threading.Thread(target=read, name="eventproc-stdin", daemon=True).start()
    while True:
        try:
            found = handed.get(timeout=_PAUSE)
        except queue.Empty:
            found = []
        if found is None:
            return
        if isinstance(found, Exception):
            raise found
        yield found
