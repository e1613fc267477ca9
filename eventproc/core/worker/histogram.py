"""A histogram that costs one `list.append` for each value, on any thread."""

import math
import threading
from bisect import bisect_right

#: The buckets' upper bounds, in seconds.
DURATIONS = 0.0001, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300
DELAYS = 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600, 21600, 86400


class Histogram:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        #: Writers append here, and call `fold` for each batch. A value below 0 counts as 0.
        self.pending: list[float] = []
        self._counts = dict.fromkeys([*map(float, bounds), math.inf], 0)
        self._sum = 0.0
        self._lock = threading.Lock()

    def fold(self) -> None:
        """Sorting a batch is much cheaper than finding the bucket of each value."""
        if not self.pending:
            return
        with self._lock:
            values = self.pending.copy()
            del self.pending[: len(values)]  # others may have appended meanwhile
            values.sort()
            for bound in self._counts:
                self._counts[bound] += bisect_right(values, bound)
            self._sum += sum(values[bisect_right(values, 0) :])

    def totals(self) -> tuple[dict[float, int], float]:
        """How many values were at most each bound, and their sum."""
        self.fold()
        with self._lock:
            return self._counts.copy(), self._sum
