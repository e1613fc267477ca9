"""The thread that drives coordinators: one worker's, or those of all a host's workers."""

import math
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from eventproc.coordination.shared_heartbeat import BEAT_EVERY, Reply, SharedHeartbeat
from eventproc.coordination.store import PartitionManager
from eventproc.coordination.worker import Worker
from eventproc.model.threads import DaemonThreads
from eventproc.model.timing import clock


class Driven(Protocol):
    @property
    def worker(self) -> Worker: ...

    def turn(self) -> float | None:
        """Do what is due. Return when the next turn is, or None once it has ended. It does not raise."""


class LeaseThread:
    """The thread runs only while it has a coordinator."""

    def __init__(self, interval: float) -> None:
        #: Set if it is a host's.
        self.heartbeat: SharedHeartbeat | None = None
        self._interval = interval
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._due_at: dict[Driven, float] = {}
        self._lock = threading.Lock()
        self._count = 0
        self._thread: threading.Thread | None = None

    @staticmethod
    def for_host(manager: PartitionManager, host: str, prefix: str, interval: float) -> "LeaseThread":
        """For workers with this store and interval, whose groups' keys start with `prefix`."""

        def call(function: Callable[[], Any], reply: Reply) -> None:
            try:
                result = function()
            except Exception as error:
                result = error
            thread.post(partial(reply, result))

        def run(function: Callable[[], Any], reply: Reply) -> None:
            try:
                calls.submit(call, function, reply)
            except RuntimeError as error:  # no thread can be started
                thread.post(partial(reply, error))

        thread, calls = LeaseThread(interval), DaemonThreads("eventproc-store", 2, keep_idle=False)
        thread.heartbeat = SharedHeartbeat(manager, host, prefix, run)
        return thread

    def add(self, driven: Driven) -> None:
        def begin() -> None:
            self._due_at[driven] = -math.inf
            if self.heartbeat:
                self.heartbeat.add(driven.worker)

        with self._lock:
            if not self._count:
                self._thread = threading.Thread(target=self._run, name="eventproc-leases", daemon=True)
                self._thread.start()
            self._count += 1
            self.post(begin)

    def post(self, call: Callable[[], None]) -> None:
        """Safe from any thread and from a signal handler, as is `wake`."""
        self._inbox.put(call)

    def wake(self, driven: Driven) -> None:
        self.post(partial(self._make_due, driven))

    def join(self) -> None:
        if self._thread:
            self._thread.join()

    def _make_due(self, driven: Driven) -> None:
        if driven in self._due_at:
            self._due_at[driven] = -math.inf

    def _run(self) -> None:
        heartbeat, period = self.heartbeat, self._interval * BEAT_EVERY
        beat_at = clock() + period if heartbeat else math.inf
        while True:
            wake_at = min([beat_at, *self._due_at.values()])
            with suppress(queue.Empty):
                # The queue's time-out ignores suspend, hence the cap.
                self._inbox.get(timeout=max(0.0, min(wake_at - clock(), self._interval)))()
            for _ in range(self._inbox.qsize()):
                self._inbox.get()()
            beating = (now := clock()) >= beat_at
            if heartbeat and beating:
                beat_at = now + period
                heartbeat.begin_beat()
            ended = [it for it, at in self._due_at.items() if (beating or at <= now) and not self._turn(it)]
            if heartbeat and beating:
                heartbeat.end_beat()
            if ended and not self._remove(ended):
                return

    def _turn(self, driven: Driven) -> bool:
        if (due_at := driven.turn()) is not None:
            self._due_at[driven] = due_at
        return due_at is not None

    def _remove(self, ended: list[Driven]) -> int:
        """Return how many are left."""
        for driven in ended:
            del self._due_at[driven]
            if self.heartbeat:
                self.heartbeat.remove(driven.worker)
        with self._lock:
            self._count -= len(ended)
            return self._count
