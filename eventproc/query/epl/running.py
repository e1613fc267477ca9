"""A query that is running in this process: its machine, its waiting rows and its error."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from eventproc.model.copies import copy_of
from eventproc.model.errors import EventProcError
from eventproc.model.logger import Logger
from eventproc.query.catalog.targets import Target
from eventproc.query.common.errors import QueryLimitError
from eventproc.query.epl.machine.field_reader import field_readers
from eventproc.query.epl.machine.machine import Machine
from eventproc.query.epl.machine.output import Output
from eventproc.query.epl.plan import QueryPlan
from eventproc.query.epl.status import QueryCounters, QueryStatus, log_causes, mismatch_watcher

#: The limits are checked after this many events.
_SLICE = 1000

DEFAULT_STATE = 1_000_000
DEFAULT_WAITING = 1_000_000


class RunningQuery:
    def __init__(
        self,
        name: str,
        group: str | None,
        plan: QueryPlan,
        targets: Mapping[str, Target],
        limits: tuple[int, int, int],
    ) -> None:
        """`limits` are max_state, max_waiting and max_state_bytes."""
        self.name, self.group, self.plan = name, group, plan
        self.error: Exception | None = None
        self._logger = Logger({"query": name})
        self._max_waiting = limits[1]
        self.counters, self._logged = QueryCounters(), 0
        #: Whether a row may have an array or a hash that a window or an aggregate still holds.
        self._shares_values = not plan.stateless and any(
            term.kind in ("array", "hash", "any") for _, term in plan.columns
        )
        self._machine: Machine | None = Machine(plan, self.counters, limits[0], self._check_output)
        self._machine.context.memory.limit = limits[2]
        self.waiting = self._machine.output
        self._watch_mismatches = mismatch_watcher(plan, targets, self.counters.causes)
        self._readers = field_readers(plan, targets, self.counters)
        for reader in self._readers.values():
            reader.check()
        self._senders = {name: self._machine.sender(each) for name, each in self._readers.items()}

    @property
    def next_due(self) -> float:
        return self._machine.context.next_due if self._machine else float("inf")

    def begin(self, now: int, origin: int) -> None:
        self._guarded(lambda machine: machine.begin(now, origin))

    def finish(self) -> None:
        self._guarded(Machine.finish)

    def advance(self, now: int) -> None:
        self._guarded(lambda machine: machine.advance(now))

    def learn(self, target: Target, events: Sequence[dict[str, Any]]) -> None:
        """Infer new fields' types. Call it before `send`, so that a store error changes nothing."""
        if (reader := self._readers.get(target.name)) and (types := reader.first_types(events)):
            target.learn(types)

    def send(self, target: str, events: Sequence[dict[str, Any]], now: int) -> None:
        def send(machine: Machine) -> None:
            machine.advance(now)
            for start in range(0, len(events), _SLICE):
                some = events[start : start + _SLICE] if len(events) > _SLICE else events
                self.counters.events_in += len(some)
                self._senders[target](some)
                self._check_output()
                machine.context.check_state()

        if target in self._senders:
            self._guarded(send)

    def take(self, max_count: int | None = None) -> Output:
        """Remove and return waiting rows. Once a stopped query has none, raise its error."""
        if self.error and not self.waiting:
            self.raise_error()
        if max_count is None:
            rows = list(self.waiting)
            self.waiting.clear()
        else:
            rows = [self.waiting.popleft() for _ in range(min(max_count, len(self.waiting)))]
        self.counters.rows_out += len(rows)
        return [(time, copy_of(row)) for time, row in rows] if self._shares_values else rows

    def raise_error(self) -> None:
        assert self.error
        advice = f"the query {self.name!r} has stopped, and has to be deregistered: {self.error}"
        raise type(self.error)(advice) from self.error

    def status(self) -> QueryStatus:
        counters = self.counters
        return QueryStatus(
            events_in=counters.events_in,
            rows_out=counters.rows_out + len(self.waiting),
            skipped=dict(counters.skipped),
            causes=dict(counters.causes),
            error=self.error,
        )

    def _check_output(self) -> None:
        if len(self.waiting) > self._max_waiting:
            while len(self.waiting) > self._max_waiting:
                self.waiting.pop()
            raise QueryLimitError(
                f"more than {self._max_waiting:,} rows were waiting; fetch them more often, or raise "
                "max_waiting"
            )

    def _guarded(self, work: Callable[[Machine], None]) -> None:
        """Any exception leaves the machine's state in doubt, so it stops this query, and no other."""
        if self._machine is None:
            return
        try:
            work(self._machine)
        except BaseException as error:
            self.error = EventProcError(f"it was cut short by {error!r}")
            if isinstance(error, EventProcError):
                self.error = error
            self._machine, self._senders = None, {}
            self._logger.error("the query has stopped", error=str(self.error))
            if self.error is not error:
                raise
        self._watch_mismatches()
        self._logged = log_causes(self._logger, self.counters.causes, self._logged)
