"""Measures how much of the time the process wants a CPU, whether or not it gets one."""

import time
from contextlib import suppress
from pathlib import Path

from eventproc.model.timing import clock


class Slowdown:
    """The factor by which waiting for a CPU has stretched a thread's work. Only Linux tells."""

    def __init__(self) -> None:
        #: A thread, and the nanoseconds for which it had run and waited for a CPU at the last reading.
        self._last: tuple[int | None, int, int] = None, 0, 0

    def read(self, thread: int | None) -> float:
        """Return the factor since the last call. `thread` is the system's id."""
        if thread is None:
            return 1.0
        with suppress(OSError, ValueError, ZeroDivisionError):
            ran, waited = map(int, Path(f"/proc/self/task/{thread}/schedstat").read_text().split()[:2])
            last, self._last = self._last, (thread, ran, waited)
            if last[0] == thread:
                ran, waited = ran - last[1], waited - last[2]
            return 1 + waited / ran
        return 1.0


class CpuDemand:
    """Under a CPU limit, or beside other processes, a worker is saturated before it uses a whole core."""

    def __init__(self) -> None:
        self._read_at, self._used = clock(), time.process_time()
        self._slowdown = Slowdown()

    def read(self, thread: int | None) -> float:
        """Return the share of the time since the last call. `thread` is the system's id of a busy thread."""
        now, used = clock(), time.process_time()
        share = (used - self._used) / (now - self._read_at)
        self._read_at, self._used = now, used
        return min(1.0, share * self._slowdown.read(thread))
