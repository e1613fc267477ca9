"""QueryEngine: runs queries in this process, on the events that it is sent."""

import asyncio
import difflib
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, Protocol, Self, final

from eventproc.coordination.memory import InMemoryPartitionManager
from eventproc.coordination.store import PartitionManager
from eventproc.core.worker.service import check_manager
from eventproc.logs.buffers import wait_for_event
from eventproc.model.checks import nearest, whole_number
from eventproc.model.endpoints import check_topic
from eventproc.model.errors import ConfigurationError
from eventproc.model.timing import wall_ms
from eventproc.query.catalog.catalog import Catalog
from eventproc.query.catalog.fields import declared_fields
from eventproc.query.catalog.targets import Target, check_target
from eventproc.query.common.budget import MAX_STATE_BYTES
from eventproc.query.common.errors import TextError, located
from eventproc.query.epl.analyser import analyse
from eventproc.query.epl.explain import explain
from eventproc.query.epl.machine.output import Output
from eventproc.query.epl.resolver import BUILT_IN
from eventproc.query.epl.running import DEFAULT_STATE, DEFAULT_WAITING, RunningQuery
from eventproc.query.epl.status import QueryStatus
from eventproc.query.epl.user_functions import Registered, checked_functions

#: The longest wait, in seconds, because the wall clock can be changed meanwhile.
_MAX_WAIT = 1.0

_Pair = tuple[int, dict[str, Any]]


class Clock(Protocol):
    def now_ms(self) -> int: ...


@final
class RowIterator:
    """What `QueryEngine.follow` returns. It removes one row at a time, so the rest can still be fetched."""

    def __init__(
        self,
        lock: AbstractContextManager[Any],
        wakers: set[Callable[[], None]],
        poll: Callable[[], _Pair | float | None],
    ) -> None:
        """`poll` returns a row, or the seconds until the next timer, or None at the end."""
        self._lock, self._wakers, self._poll = lock, wakers, poll

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> _Pair:
        news = threading.Event()
        try:
            while isinstance(found := self._try_next(news.set), float):
                news.wait(min(found, _MAX_WAIT))
                news.clear()
        finally:
            self._unsubscribe(news.set)
        if found is None:
            raise StopIteration
        return found

    async def __anext__(self) -> _Pair:
        loop, news = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has been closed
                loop.call_soon_threadsafe(news.set)

        try:
            while isinstance(found := self._try_next(wake), float):
                await wait_for_event(news, min(found, _MAX_WAIT))
        finally:
            self._unsubscribe(wake)
        if found is None:
            raise StopAsyncIteration
        return found

    def _try_next(self, wake: Callable[[], None]) -> _Pair | float | None:
        with self._lock:
            self._wakers.add(wake)
            return self._poll()

    def _unsubscribe(self, wake: Callable[[], None]) -> None:
        with self._lock:
            self._wakers.discard(wake)


@final
class QueryEngine:
    """Runs EPL queries in this process, on the events that you send it. Their state is in memory only.

    Any thread may call it. It has no thread of its own: a call first fires the timers that are due, and each
    row carries the time at which it was due.

    ```python
    engine = QueryEngine()
    engine.register("errors", "SELECT path FROM hits WHERE status >= 500")
    engine.send("hits", [{"path": "/", "status": 503}])
    rows = engine.fetch("errors")
    ```

    Args:
        clock: An object with `now_ms()`, such as `eventproc.testing.ManualClock`. By default, the wall clock.
        partition_manager: Stores the catalog of targets and field types, which all engines and workers on
            that store then share. By default the catalog is in memory.
        max_state: A query stops once it holds more events, groups, values and partial matches than this.
        max_state_bytes: A query stops once these take more bytes than this.
        max_waiting: A query stops once more rows than this are waiting to be fetched.
    """

    def __init__(
        self,
        *,
        clock: Clock | None = None,
        partition_manager: PartitionManager | None = None,
        max_state: int = DEFAULT_STATE,
        max_state_bytes: int = MAX_STATE_BYTES,
        max_waiting: int = DEFAULT_WAITING,
    ) -> None:
        if clock is not None and not callable(getattr(clock, "now_ms", None)):
            raise ConfigurationError("clock must have now_ms(), as eventproc.testing.ManualClock has")
        if partition_manager is not None:
            check_manager(partition_manager)
        self._now: Callable[[], int] = clock.now_ms if clock else wall_ms
        self._catalog = Catalog(partition_manager or InMemoryPartitionManager())
        self._limits = (
            whole_number("max_state", max_state, 1),
            whole_number("max_waiting", max_waiting, 1),
            whole_number("max_state_bytes", max_state_bytes, 1),
        )
        self._functions: dict[str, Registered] = {}
        self._targets: dict[str, Target] = {}
        self._queries: dict[str, RunningQuery] = {}
        self._lock = threading.RLock()
        #: Called whenever there may be new output.
        self._wakers: set[Callable[[], None]] = set()
        listeners = getattr(clock, "_listeners", None)  # which a ManualClock calls when it is advanced
        self._real_time = listeners is None
        if listeners is not None:
            catch_up = weakref.WeakMethod(self._catch_up)
            listeners.append(lambda: (method := catch_up()) and method())

    def open_target(
        self, name: str, fields: Mapping[str, str] | None = None, *, topic: str | None = None
    ) -> None:
        """Open a target, the named stream of events that FROM reads, or declare more of its fields.

        This blocks while it reads and writes the catalog.

        Args:
            name: Up to 200 letters, digits and `_`, starting with a letter.
            fields: Maps field names, written as in a query, to `string`, `boolean`, `integer`, `float`,
                `hash` or `array`. A declared field is null in an event that lacks it. Any other field gets
                the type of its first value.
            topic: The topic that backs the target. A new target's is by default its own name.

        Raises:
            ConfigurationError: The catalog has the target on another topic, or a field declared with another
                type. Only `integer` can become `float`.
        """
        types = declared_fields(fields)
        with self._lock:
            opened = Target(self._catalog, check_target(name), None if topic is None else check_topic(topic))
            self._targets.setdefault(name, opened).declare(types)

    def fields(self, target: str) -> dict[str, str]:
        """Return the type of each field of an open target that has been declared or seen, by name."""
        with self._lock:
            return {name: field.type for name, field in self._target(target).fields.items()}

    def register_function(self, name: str, function: Registered) -> None:
        """Add a function or an `Aggregate`, for the queries that are registered from now on.

        The name ignores case, and cannot be a built-in one. A function gets None for null, and returns JSON's
        types, a `Decimal` or an aware `datetime`. If it raises, `status().skipped` counts an `error`.
        """
        with self._lock:
            self._functions |= checked_functions({name: function}, BUILT_IN)

    def register(self, name: str, text: str, group: str | None = None) -> None:
        """Start the EPL query `text` under `name`. It sees the events that are sent from now on.

        A target that is not open yet is opened, unless its name looks like a misspelling of an open one.
        `group` is a label by which `sweep` fetches several queries at once.

        Raises:
            QueryError: The text is wrong.
            ConfigurationError: The name is in use.
        """
        if not isinstance(name, str) or not (group is None or isinstance(group, str)):
            raise ConfigurationError("a query's name and its group are strings")
        with self._lock, located(text):
            if name in self._queries:
                raise ConfigurationError(f"there already is a query named {name!r}; deregister it first")
            plan = analyse(text, self._functions)
            targets = {each: self._target_for(each, scan.at) for each, scan in plan.scans.items()}
            query = RunningQuery(name, group, plan, targets, self._limits)
            query.begin(now := self._now(), now)
            self._targets |= targets
            self._queries[name] = query

    def deregister(self, name: str) -> None:
        """Remove a query, and discard the rows that have not been fetched."""
        with self._lock:
            del self._queries[self._query(name).name]
            self._wake()

    def send(self, target: str, events: Iterable[Mapping[str, Any]]) -> None:
        """Pass a list of dicts to the queries that read an open target. They all arrive at the current time.

        The engine copies what it keeps, so you may reuse the events. An event that a query cannot use is
        skipped and counted in `status`. An event with a new field makes the call block on the catalog; if
        the store fails, the call raises and no query has seen these events.
        """
        listed = _listed(events)
        with self._lock:
            opened = self._target(target)
            for query in self._queries.values():
                query.learn(opened, listed)
            opened.survey(listed)
            now = self._now()
            for query in list(self._queries.values()):
                query.send(target, listed, now)
            self._wake()

    def fetch(self, name: str) -> Output:
        """Remove and return the query's waiting rows, as `(time_ms, row)` pairs.

        Raises:
            QueryLimitError: The query has stopped at a limit, and all its rows have been fetched. Every call
                raises this until you deregister the query.
        """
        with self._lock:
            (query := self._query(name)).advance(self._now())
            return query.take()

    def sweep(self, group: str | None = None) -> dict[str, Output]:
        """`fetch` from every query of the group, and return the rows by query name.

        None means the queries that have no group. If one of them would raise, no rows are removed.
        """
        with self._lock:
            self._catch_up()
            queries = [query for query in self._queries.values() if query.group == group]
            for query in queries:
                if query.error and not query.waiting:  # before any rows are taken
                    query.raise_error()
            return {query.name: query.take() for query in queries}

    def follow(self, name: str) -> RowIterator:
        """Iterate over `(time_ms, row)` pairs as they come, with `for` or `async for`.

        The iteration ends when the query is deregistered, and raises as `fetch` does. It removes one row at a
        time, so the rows that a loop leaves behind can still be fetched.
        """
        with self._lock:
            return RowIterator(self._lock, self._wakers, partial(self._poll, self._query(name)))

    def status(self, name: str) -> QueryStatus:
        """Return the query's counters, and the error that stopped it, if any.

        `events_in` and `rows_out` count events and rows. `skipped` counts the events that it could not use,
        by `(subject, reason)`, and `causes` says what was wrong the first time. `error` is the exception.
        """
        with self._lock:
            (query := self._query(name)).advance(self._now())
            return query.status()

    def explain(self, name: str) -> str:
        """Describe what the query reads and keeps, and whether a `QueryApp` could spread it over workers."""
        with self._lock:
            return explain(self._query(name).plan)

    def _poll(self, query: RunningQuery) -> _Pair | float | None:
        registered, now = self._queries.get(query.name) is query, self._now()
        if registered and not query.waiting:
            query.advance(now)
        if rows := query.take(1):
            return rows[0]
        return ((query.next_due - now) / 1000 if self._real_time else math.inf) if registered else None

    def _catch_up(self) -> None:
        with self._lock:
            now = self._now()
            for query in list(self._queries.values()):
                query.advance(now)
            self._wake()

    def _wake(self) -> None:
        for wake in self._wakers:
            wake()

    def _query(self, name: str) -> RunningQuery:
        if not isinstance(name, str) or name not in self._queries:
            hint = nearest(str(name), self._queries) if self._queries else "register it first"
            raise ConfigurationError(f"there is no query named {name!r:.80}; {hint}")
        return self._queries[name]

    def _target(self, name: str) -> Target:
        if check_target(name) not in self._targets:
            hint = f" ({nearest(name, self._targets)})" if self._targets else ""
            raise ConfigurationError(f"the target {name} is not open{hint}; call open_target({name!r}) first")
        return self._targets[name]

    def _target_for(self, name: str, at: int) -> Target:
        if name in self._targets:
            return self._targets[name]
        by_case = {each.lower(): each for each in self._targets}
        for close in difflib.get_close_matches(name.lower(), by_case, n=1, cutoff=0.8):
            hint = f"did you mean {by_case[close]}? If not, open it first"
            raise TextError(at, f"there is no target {name}; {hint}")
        return Target(self._catalog, check_target(name), None)


def _listed(events: Any) -> list[dict[str, Any]]:
    if isinstance(events, Mapping | str | bytes) or not isinstance(events, Iterable):
        raise ConfigurationError(
            f"send takes a list of dicts, and not a {type(events).__name__}: pass [event]"
        )
    listed = events if type(events) is list else list(events)
    # Checking every event would slow a simple query by a tenth. The queries count any later non-dict.
    if listed and not isinstance(listed[0], Mapping):
        raise ConfigurationError(
            f"an event is a dict, and not a {type(listed[0]).__name__}; decode JSON first"
        )
    return listed
