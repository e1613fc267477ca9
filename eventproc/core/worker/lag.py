"""Lag in seconds: the age of the next event to handle."""

import math
from collections.abc import Callable, Iterable
from operator import attrgetter

from eventproc.logs.buffers import PartitionReader
from eventproc.model.events import EventData, peek_timestamp


class LagClock:
    """For one claim. Any thread may use it, and it is used only for each check and each `status`."""

    def __init__(self, now: Callable[[], float], wall_ms: Callable[[], int]) -> None:
        self._now = now
        self._wall_ms = wall_ms
        #: The furthest position at which it was seen to be behind, and since when.
        self._standing: tuple[int, float] | None = None
        self._caught_up_ms = -math.inf

    def note(self, position: int, *, behind: bool) -> float:
        """Return for how long it has been behind at `position`."""
        if not behind:
            self._standing, self._caught_up_ms = None, self._wall_ms()
            return 0.0
        if (standing := self._standing) is None or position > standing[0]:
            standing = self._standing = position, self._now()
        return self._now() - standing[1]

    def age(self, reader: PartitionReader, in_hand: Iterable[EventData]) -> float:
        """For a reader that is behind. It is 0 if the timestamp is unknown or in the future."""
        first = min(in_hand, key=attrgetter("offset"), default=None)
        timestamp: float = peek_timestamp(first) if first else reader.next_timestamp
        if timestamp < 0 <= reader.last_timestamp:
            # Not fetched yet. It was written after the last one, and after the last time that none waited.
            timestamp = max(reader.last_timestamp, self._caught_up_ms)
        return 0.0 if timestamp < 0 else max(0.0, (self._wall_ms() - timestamp) / 1000)
