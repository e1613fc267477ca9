"""Runs a query over a file or a pipe. Each of its targets gets every event."""

import itertools
import logging
import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from io import BufferedIOBase
from typing import Any

from eventproc.cli.arguments import Args, opened_input
from eventproc.cli.commands.query.json_files import objects
from eventproc.cli.commands.query.printing import RowPrinter
from eventproc.cli.commands.query.time_field import TimeField
from eventproc.cli.json_lines import BadLineError, Objects
from eventproc.cli.output import log_to_stderr, note
from eventproc.coordination.memory import InMemoryPartitionManager
from eventproc.model.errors import EventProcError
from eventproc.model.timing import wall_ms
from eventproc.query.catalog.catalog import Catalog
from eventproc.query.catalog.fields import FieldType
from eventproc.query.catalog.targets import Target
from eventproc.query.common.budget import MAX_STATE_BYTES
from eventproc.query.common.errors import located
from eventproc.query.epl.plan import QueryPlan
from eventproc.query.epl.running import DEFAULT_STATE, DEFAULT_WAITING, RunningQuery

_PAUSE = 0.05
#: Once this many rows are waiting, they are printed before the rest of the chunk is fed.
_ENOUGH_ROWS = 10_000


class _LineFeeder:
    def __init__(
        self, args: Args, plan: QueryPlan, fields: Mapping[str, FieldType], printer: RowPrinter
    ) -> None:
        catalog = Catalog(InMemoryPartitionManager())
        self._targets = {name: Target(catalog, name, None) for name in plan.scans}
        for target in self._targets.values():
            target.declare(fields)
        max_state = args.max_state or DEFAULT_STATE
        with located(args.text):
            # A batch view can emit one row for each item of its state.
            limits = max_state, max(max_state, DEFAULT_WAITING), args.max_state_bytes or MAX_STATE_BYTES
            self.query = RunningQuery("query", None, plan, self._targets, limits)
        self._printer = printer
        # Several targets have to take turns, and a join or a pattern can give many rows for one event.
        self._one_at_a_time = len(self._targets) > 1 or len(plan.sources) > 1 or bool(plan.sources[0].pattern)
        self._time_field = TimeField(args.time_field, args.time_unit) if args.time_field else None
        self._latest: int | None = None
        self.started_at, self.lines, self.used, self.delayed, self.first_error = wall_ms(), 0, 0, 0, ""
        if not self._time_field:
            self.query.begin(self.started_at, self.started_at)

    def feed(self, lines: Objects, now: int) -> None:
        """`now` is the lines' arrival time, unless --time-field gives each its own."""
        self.lines += len(lines)
        timed = [pair for line in lines if (pair := self._timed(*line, now))]
        for time, pairs in itertools.groupby(timed, key=lambda pair: pair[0]):
            events = [event for _, event in pairs]
            if self._time_field and not self.used:
                self.query.begin(time, 0)  # as over a log
            self.used += len(events)
            for target in self._targets.values():
                self.query.learn(target, events)
                target.survey(events)
            for some in ([event] for event in events) if self._one_at_a_time else [events]:
                for name in self._targets:
                    self.query.send(name, some, time)
                if len(self.query.waiting) >= _ENOUGH_ROWS:
                    self.print()
                    if self._printer.done:
                        return
        if not self._time_field:
            self.query.advance(now)
        self.print()

    def print(self) -> None:
        if self.query.waiting:
            self._printer.rows(self.query.take())
        self._printer.causes(self.query.counters.causes)
        if self.query.error and not self._printer.done:
            raise self.query.error

    def _timed(self, number: int, event: Any, now: int) -> tuple[int, dict[str, Any]] | None:
        if isinstance(event, BadLineError):
            self._skip("not a JSON object", "input", lambda: str(event))
            return None
        if not (field := self._time_field):
            return now, event
        if (time := field.read(number, event)) is None:
            self._skip("no time", field.name, lambda: field.fault(number, event))
            return None
        if self._latest is None or time >= self._latest:
            self._latest = time
        elif not self.query.plan.stateless:
            self.delayed += 1
            if self.delayed == 1:
                note(
                    f"eventproc: line {number} is {(self._latest - time) / 1000:,} s older than one before "
                    f"it, and such lines arrive at the newest time so far; sort the input by {field.name}"
                )
        return time, event

    def _skip(self, reason: str, subject: str, cause: Callable[[], str]) -> None:
        self.first_error = self.first_error or cause()
        self.query.counters.skip(reason, subject, cause)


def query_lines(args: Args, plan: QueryPlan, fields: Mapping[str, FieldType], printer: RowPrinter) -> None:
    log_to_stderr(logging.CRITICAL)
    feeder = _LineFeeder(args, plan, fields, printer)
    with opened_input(args.file or "-") as source:
        # A file's events all arrive at one moment, so that the answer does not depend on the machine.
        live = source.isatty() or not source.seekable()
        if source.isatty():
            note("eventproc: reading JSON Lines from the terminal; for topics, pass --log URL")
        elif not (live or args.time_field) and _uses_time(plan):
            note(
                "eventproc: all lines of a file arrive at one moment; for their own times, pass --time-field"
            )
        try:
            for lines in _read_pipe(source) if live else objects(source):
                feeder.feed(lines, wall_ms() if live else feeder.started_at)
                if printer.done:
                    return
            if feeder.first_error and not feeder.used:
                raise EventProcError(f"no line could be used: {feeder.first_error}")
            feeder.query.finish()
            feeder.print()
        finally:
            # The query counts a line once for each target.
            printer.summary(replace(feeder.query.status(), events_in=feeder.lines), feeder.delayed)


def _uses_time(plan: QueryPlan) -> bool:
    sources = [*plan.sources, *(each.source for each in plan.subqueries)]
    views = [view.name for source in sources for view in source.views]
    steps = [step.op for source in sources if source.pattern for step in source.pattern.walk()]
    return any(name.startswith(("time", "firsttime", "interval", "within")) for name in views + steps)


def _read_pipe(source: BufferedIOBase) -> Iterator[Objects]:
    """While the pipe is quiet, this yields an empty list at intervals, so that timers can fire."""
    pending: queue.Queue[Objects | Exception | None] = queue.Queue(maxsize=4)

    def read() -> None:
        try:
            # Unbuffered, since Python cannot exit while a thread is waiting in a buffered read.
            with open(source.fileno(), "rb", buffering=0, closefd=False) as raw:
                for lines in objects(raw):
                    pending.put(lines)
            pending.put(None)
        except Exception as error:
            pending.put(error)

    threading.Thread(target=read, name="eventproc-stdin", daemon=True).start()
    while True:
        try:
            found = pending.get(timeout=_PAUSE)
        except queue.Empty:
            found = []
        if found is None:
            return
        if isinstance(found, Exception):
            raise found
        yield found
