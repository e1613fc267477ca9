"""A bounded cache of what takes a request to make. However many want a value at once, it is made once."""

import math
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from typing import Generic, TypeVar

from eventproc.model.errors import ConfigurationError, RegistryError, SchemaPendingError, summary
from eventproc.model.forks import in_child
from eventproc.model.serde import SCHEMA_PATIENCE
from eventproc.model.threads import DaemonThreads, has_running_loop
from eventproc.model.timing import clock

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

MAX_CACHED = 1000
#: For this many seconds a failure is the answer to all who ask again.
FAILURE_KEPT = 1.0
_THREADS = 4
_forgotten_at = -math.inf


def is_recent(failed_at: float) -> bool:
    return failed_at > _forgotten_at and clock() < failed_at + FAILURE_KEPT


def forget_failures() -> None:
    """For a harness, whose clock moves while the real one all but stands still."""
    global _forgotten_at
    _forgotten_at = clock()


class _Fetch(Generic[V]):
    def __init__(self, make: Callable[[], V]) -> None:
        self.make, self.began = make, clock()
        self.future: Future[V] = Future()
        # Many share the future, so none of them may cancel it.
        self.future.set_running_or_notify_cancel()
        #: Taken by the thread that makes the value.
        self.taken = threading.Lock()
        self.failed_at: float | None = None


class Fetches(Generic[K, V]):
    def __init__(self) -> None:
        #: Per-event code reads this without the lock. The oldest entry goes first.
        self.ready: dict[K, V] = {}
        self._reset()
        in_child(self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._fetches: dict[K, _Fetch[V]] = {}
        self._threads = DaemonThreads("eventproc-registry", _THREADS, keep_idle=False)

    def get(self, key: K, make: Callable[[], V]) -> V:
        """Return the value. Rather than block an event loop, raise SchemaPendingError."""
        if (patience := SCHEMA_PATIENCE.get()) is not None:
            fetch = self._started(key, make)
            # From the fetch's start, so that many callers do not each wait that long.
            left = max(0.0, fetch.began + patience - clock())
            if not wait([fetch.future], None if left == math.inf else left).done:
                raise SchemaPendingError("the schema registry has not answered yet", fetch=fetch.future)  # type: ignore[arg-type]
            return result_of(fetch.future)
        if not has_running_loop():
            return self.wait(key, make)
        if not (future := self.start(key, make)).done():
            raise SchemaPendingError(
                "a schema is being fetched from the registry, which must not block the event loop: await "
                "asyncio.wrap_future(error.fetch) and try again, or make this call in asyncio.to_thread",
                fetch=future,  # type: ignore[arg-type]
            )
        return result_of(future)

    def wait(self, key: K, make: Callable[[], V]) -> V:
        fetch, _ = self._find(key, make)
        self._run(key, fetch)  # also if it is queued: all the threads may be waiting for it
        return result_of(fetch.future)

    def start(self, key: K, make: Callable[[], V]) -> Future[V]:
        return self._started(key, make).future

    def forget(self, key: K) -> None:
        with self._lock:
            self.ready.pop(key, None)

    def _started(self, key: K, make: Callable[[], V]) -> _Fetch[V]:
        fetch, new = self._find(key, make)
        if new:
            try:
                self._threads.submit(self._run, key, fetch)
            except RuntimeError as error:
                if fetch.taken.acquire(blocking=False):
                    self._fail(fetch, RegistryError(f"no thread could be started to fetch a schema: {error}"))
        return fetch

    def _find(self, key: K, make: Callable[[], V]) -> tuple[_Fetch[V], bool]:
        with self._lock:
            if key in self.ready:
                done = _Fetch(make)
                done.taken.acquire()
                done.future.set_result(self.ready[key])
                return done, False
            fetch = self._fetches.get(key)
            if fetch and (fetch.failed_at is None or is_recent(fetch.failed_at)):
                return fetch, False
            if len(self._fetches) >= MAX_CACHED:
                self._fetches = {key: each for key, each in self._fetches.items() if each.failed_at is None}
            fetch = self._fetches[key] = _Fetch(make)
            return fetch, True

    def _run(self, key: K, fetch: _Fetch[V]) -> None:
        if not fetch.taken.acquire(blocking=False):
            return
        try:
            value = fetch.make()
        except (RegistryError, ConfigurationError) as error:
            self._fail(fetch, error)
        except BaseException as error:
            self._fail(fetch, RegistryError(f"a schema from the registry cannot be used: {summary(error)}"))
            if not isinstance(error, Exception):
                raise
        else:
            with self._lock:
                if len(self.ready) >= MAX_CACHED:
                    del self.ready[next(iter(self.ready))]
                self.ready[key] = value
                self._fetches.pop(key, None)
            fetch.future.set_result(value)

    def _fail(self, fetch: _Fetch[V], error: Exception) -> None:
        fetch.failed_at = clock()
        fetch.future.set_exception(error)


def result_of(future: Future[V]) -> V:
    if error := future.exception():
        raise type(error)(*error.args)  # a shared error would collect every caller's traceback
    return future.result()
