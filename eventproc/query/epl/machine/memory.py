"""Counts the bytes that a machine's state takes, and stops the query at its limit.

Each part holds what it keeps and releases what it drops, also as it loads. So the count follows from the
state alone, and a query stops at the same event whenever it was restored. A value counts in each part that
keeps it, since after a restore each has a copy.
"""

import gc
import math
from collections.abc import Callable

from eventproc.query.common.errors import QueryLimitError

#: The bytes of an entry apart from its values: of a row in one view, of a group, or of one of its aggregates.
ENTRY = 150
#: Discarded machines are freed each time that all the machines of a process have grown by this many bytes.
_COLLECT_EVERY = 128 << 20


class Memory:
    __slots__ = ("_peak", "held", "limit", "settle")
    _uncollected = 0

    def __init__(self, limit: float = math.inf) -> None:
        self.held, self.limit, self._peak = 0, limit, 0
        #: For a part that holds more than it may need: makes the count exact.
        self.settle: Callable[[], None] = lambda: None

    def hold(self, size: int) -> None:
        self.held += size
        if self.held > self.limit:
            self.check()

    def check(self, more: int = 0) -> None:
        if self.held + more > self.limit:
            self.settle()
        if self.held + more > self.limit:
            raise QueryLimitError(
                f"the query's state has grown past {self.limit:,} bytes; keep fewer or smaller values in its "
                "views, groups, aggregates and patterns, or raise max_state_bytes",
                setting="max_state_bytes",
            )

    def collect_garbage(self, more: int = 0) -> None:
        """A machine has reference cycles, and Python's collector counts objects and not bytes.

        So a query that is restored again and again would otherwise leave a copy of its state each time.
        `more` is the bytes that are about to be loaded.
        """
        if (size := self.held + more) > self._peak:
            Memory._uncollected += size - self._peak
            self._peak = size
            if Memory._uncollected > _COLLECT_EVERY:
                Memory._uncollected = 0
                gc.collect()
