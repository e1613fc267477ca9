"""A wall clock that moves only when a test says so."""

from collections.abc import Callable
from typing import final

from eventproc.model.checks import whole_number


@final
class ManualClock:
    """It starts at 0. Whatever runs on it does what is due as it moves."""

    def __init__(self) -> None:
        self._now = 0
        self._listeners: list[Callable[[], None]] = []

    def now_ms(self) -> int:
        return self._now

    def advance_to(self, ms: int) -> None:
        self._now = whole_number("the time to advance to, in milliseconds,", ms, self._now)
        for listener in self._listeners:
            listener()
