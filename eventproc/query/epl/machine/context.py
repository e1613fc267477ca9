"""What the parts of one machine share: its clock, timers, limits and counters."""

import itertools
import math
from collections.abc import Callable
from functools import partial

from sortedcontainers import SortedDict

from eventproc.query.common.budget import next_row, pause
from eventproc.query.common.errors import QueryLimitError
from eventproc.query.common.expressions import Code, Compiler, indented
from eventproc.query.common.terms import Term
from eventproc.query.epl.machine.memory import Memory
from eventproc.query.epl.plan import Period
from eventproc.query.epl.status import QueryCounters

#: When it is due, its owner's rank, and an id that its owner chooses.
Timer = tuple[int, int, int]
#: Rows that joins, subqueries and patterns may scan for one event, or for one instant's timers.
MAX_WORK = 10_000_000
#: Empty periods that are processed one by one when time jumps.
MAX_EMPTY_PERIODS = 100_000


class Context:
    def __init__(
        self,
        counters: QueryCounters,
        max_state: int,
        size: Callable[[], int],
        check_output: Callable[[], None],
    ) -> None:
        self.counters, self.check_output = counters, check_output
        self.code = Code(next_row)
        self.code.now = f"{self.code.bind(self)}.now"
        self.memory = Memory()
        self.now = 0
        #: When the query began, and the time from which its batches are counted.
        self.began = self.origin = 0
        #: The last number given to a row or a partial match.
        self.serial = 0
        self.next_due = math.inf
        #: The time that the clock is advancing to, and how many more periods may start on the way.
        self.horizon = 0
        self.repeats = MAX_EMPTY_PERIODS
        self.work = MAX_WORK
        self._timers: SortedDict = SortedDict()
        self._ranks = itertools.count(1)
        self._max_state, self._size = max_state, size

    def guarded(self, clause: str, statements: list[str], *then: str) -> list[str]:
        """Generate source for a per-event loop: an error in `statements` is counted, and skips the event."""
        handling = [f"{self.code.bind(partial(self.counters.fail, clause))}(error)", *then, "continue"]
        statements = [*self.code.budgeted(statements), *statements]
        return ["try:", *indented(statements), "except Exception as error:", *indented(handling)]

    def filter_lines(self, compiler: Compiler, clause: str, condition: Term | None, *then: str) -> list[str]:
        """Generate source for a per-event loop that skips the event unless the condition holds."""
        if condition is None:
            return []
        skip = indented([*then, "continue"])
        return self.guarded(clause, [f"if not {compiler.test(condition)}:", *skip], *then)

    def number(self) -> int:
        self.serial += 1
        return self.serial

    def rank(self, early: bool = False) -> int:
        """Order timers that are due together: `early` ones first, then in the order of these calls."""
        return next(self._ranks) - (early << 32)

    def set(self, timer: Timer, action: Callable[[], None]) -> Timer:
        self._timers[timer] = action
        if timer[0] < self.next_due:
            self.next_due = timer[0]
        return timer

    def cancel(self, timer: Timer | None) -> None:
        if self._timers.pop(timer, None) and timer and timer[0] == self.next_due:
            self._update_next_due()

    def fire(self) -> None:
        """Fire all the timers of the next instant at which any is due."""
        timers, due = self._timers, self.next_due
        while timers and (timer := timers.peekitem(0)[0])[0] <= due:
            self.now = max(self.now, timer[0])
            timers.pop(timer)()
        self._update_next_due()

    def _update_next_due(self) -> None:
        self.next_due = self._timers.peekitem(0)[0][0] if self._timers else math.inf

    def period_start(self, period: Period, subject: str) -> int:
        """When the next of a series of periods starts: now, or at the horizon if time has jumped too far."""
        if period.after(self.now) > self.horizon:
            return self.now
        self.repeats -= 1
        if self.repeats >= 0:
            return self.now
        self.skip_periods(subject)
        return self.horizon

    def skip_periods(self, subject: str) -> None:
        cause = (
            f"time jumped by more than {MAX_EMPTY_PERIODS:,} periods, and the rest of them were passed over"
        )
        self.counters.skip("empty periods", subject, lambda: cause)

    def charge(self, rows: int) -> None:
        self.work -= rows
        pause()
        if self.work < 0:
            raise QueryLimitError(
                f"the query had to look at more than {MAX_WORK:,} rows at once; add an equality, such as "
                "a.id = b.id, to its join, subquery or pattern, or make its views smaller"
            )

    def check_state(self, more: int = 0) -> None:
        if self._size() + more > self._max_state:
            raise QueryLimitError(
                f"the query holds more than {self._max_state:,} events, groups, values and partial matches; "
                "bound them with a smaller view or with timer:within, or raise max_state",
                setting="max_state",
            )
