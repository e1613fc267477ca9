"""Shares a server's processor time among its queries and requests.

Threads that compute at once only fight over the GIL, and each one slows the event loop and every call into
SQLite. So calls take turns, and whoever has used the least time lately goes next. There are two lanes, each
with one call at a time: one for brief requests that have used next to nothing, and one for the rest.
Among the brief ones the shortest text goes next, or a look-up under way would wait for each new request.

A long call gives up its turn wherever it charges its budget, and waits on its own thread for the next one.

A look-up needs the GIL anew after each of its system calls, and each time one call into C can keep it waiting
for many milliseconds. So the slow lane rests after each turn while a brief request is open, and while the
event loop is behind, since it may have one yet to read.
"""

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ParamSpec, TypeVar

from eventproc.model.threads import DaemonThreads
from eventproc.model.timing import clock
from eventproc.query.common.budget import meter

_P = ParamSpec("_P")
_T = TypeVar("_T")

#: In seconds: the length of a turn, the most that the quick lane's users have used, and how fast use fades.
_TURN, _QUICK, _HALF_LIFE = 0.01, 0.025, 5.0
#: Only a few calls at a time may be past this many units of a row's budget, which bounds their memory.
_LARGE, _MAX_LARGE = 4_000_000, 2
#: A step of more units than this is no quick one.
_COSTLY = 1_000_000
#: After this many seconds, a call that has not given up its turn is waiting for a store or a registry.
_STUCK = 5.0
#: One turn in so many goes to the longest wait. Or new queries would halt a busy one until its use had faded.
_SENIORITY = 4
#: A rest is idle time if the request waits for its store or broker. So a turn earns only this part of its
#: length, at most so many seconds are saved up, and a rest is at most so many times as long as the turn.
_REST_EARNED, _REST_SAVED, _REST_RATIO = 0.25, 0.5, 8
#: About the seconds that it takes to plan one character. A long text does not queue among the quick requests.
_PLANNING = 5e-6
_MAX_THREADS = 100_000


class Abandoned(BaseException):
    """Unwinds a call whose result nobody waits for. Steps catch Exception, and would go on."""


@dataclass(eq=False)
class _Call:
    share: "Share"
    function: Callable[[], Any]
    future: Future[Any] = field(default_factory=Future)
    #: Set while it waits on its own thread.
    resume: threading.Event | None = None
    wants_room: bool = False
    #: Settled when it begins to wait, or a long wait would make a costly query look like a quick one.
    is_quick: bool = False
    #: When its turn began, by the clock and by its thread's processor time.
    began: float = 0.0
    billed: float = 0.0


@dataclass(eq=False)
class _Lane:
    #: After this many seconds a call is taken to be blocked, and the next one starts beside it.
    patience: float
    max_running: int
    running: list[_Call] = field(default_factory=list)
    turns: int = 0
    resting: int = 0

    def is_free(self, now: float) -> bool:
        ages = [now - it.began for it in self.running if now < it.began + _STUCK]
        return not self.resting and len(ages) < self.max_running and all(age > self.patience for age in ages)


class Share(Executor):
    """One query's or request's claim to time. Its calls run in order. Use it on the event loop."""

    def __init__(self, turns: "Turns", can_abandon: bool, is_brief: bool) -> None:
        #: Whether it may use the quick lane. Many idle queries that wake at once would crowd that.
        self.is_brief = is_brief
        #: The length of its request's text.
        self.size = 0
        self.calls: deque[_Call] = deque()
        self.abandoned, self._can_abandon = False, can_abandon
        self._turns, self._used, self._used_at = turns, 0.0, clock()

    def used(self, now: float) -> float:
        return self._used * math.exp2((self._used_at - now) / _HALF_LIFE)

    def bill(self, seconds: float) -> None:
        """Also for work that is known to lie ahead, so that it does not queue among the quick calls."""
        now = clock()
        self._used, self._used_at = self.used(now) + seconds, now

    def leave_quick_lane(self) -> None:
        self.is_brief = False
        self._turns.end_hurry(self)

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> Future[_T]:
        self._turns.add(call := _Call(self, partial(fn, *args, **kwargs)))
        return call.future

    async def run(self, function: Callable[..., _T], *args: Any) -> _T:
        """If this is cancelled the call still starts, so that what was opened is closed, but is cut short."""
        done = asyncio.wrap_future(self.submit(function, *args))
        done.add_done_callback(lambda it: it.cancelled() or it.exception())  # marks it as retrieved
        try:
            await asyncio.wait([done])
        except asyncio.CancelledError:
            if self._can_abandon:
                self._turns.abandon(self)
            raise
        return done.result()


class Turns:
    """It has no thread or timer while there is no call."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads = DaemonThreads("eventproc-queries", _MAX_THREADS, keep_idle=False)
        self._quick, self._slow = _Lane(0.05, 8), _Lane(0.25, 3)
        #: The first call of each share that has one, unless it is running.
        self._waiting: list[_Call] = []
        self._large: set[_Call] = set()
        #: When the event loop should next call `_watch`.
        self._watch_at = math.inf
        #: The open requests for which the slow lane rests.
        self._hurried: set[Share] = set()
        self._calm = threading.Condition(self._lock)
        self._rest_saved = _REST_SAVED

    def share(self, *, can_abandon: bool = True, is_brief: bool = True) -> Share:
        """Without `can_abandon`, its calls run to their end even if a caller is cancelled."""
        return Share(self, can_abandon, is_brief)

    @contextmanager
    def request(self, text: str) -> Iterator[Share]:
        """One share for all of a request's calls. The slow lane makes way until it proves not to be brief."""
        share = self.share()
        share.size = len(text)
        share.bill(share.size * _PLANNING)
        with self._lock:
            self._hurried.add(share)
        try:
            yield share
        finally:
            self.end_hurry(share)

    def end_hurry(self, share: Share) -> None:
        with self._lock:
            self._end_hurry(share)

    def add(self, call: _Call) -> None:
        with self._lock:
            call.share.calls.append(call)
            if len(call.share.calls) == 1:
                self._enqueue(call)
                self._dispatch()
        if self._watch_at == math.inf:
            self._watch()

    def abandon(self, share: Share) -> None:
        with self._lock:
            share.abandoned = True
            self._dispatch()

    def _enqueue(self, call: _Call) -> None:
        call.is_quick = call.share.is_brief and call.share.used(clock()) < _QUICK
        self._waiting.append(call)
        if not call.is_quick:
            self._end_hurry(call.share)

    def _end_hurry(self, share: Share) -> None:
        self._hurried.discard(share)
        if not self._hurried:
            self._calm.notify_all()

    def _is_calm(self) -> bool:
        return not self._hurried and clock() < self._watch_at + _TURN

    def _rest(self, turn: float) -> None:
        """After a turn of the slow lane, of so many seconds."""
        self._rest_saved = min(_REST_SAVED, self._rest_saved + turn * _REST_EARNED)
        if not self._is_calm() and (seconds := min(self._rest_saved, turn * _REST_RATIO)) > 0:
            began = clock()
            self._slow.resting += 1
            self._dispatch()
            self._calm.wait_for(self._is_calm, seconds)
            self._slow.resting -= 1
            self._rest_saved -= min(seconds, clock() - began)

    def _watch(self) -> None:
        with self._lock:
            self._dispatch()
            is_busy = self._waiting or self._quick.running or self._slow.running
            self._watch_at = clock() + self._quick.patience if is_busy else math.inf
            self._calm.notify_all()
        if is_busy:
            asyncio.get_running_loop().call_later(self._quick.patience, self._watch)

    def _dispatch(self, *, has_thread: bool = False) -> _Call | None:
        """Start the calls whose turn it is. With `has_thread`, return one for the caller to make."""
        now, kept = clock(), None
        for lane in self._quick, self._slow:
            if not (self._waiting and lane.is_free(now)):
                continue
            has_room = len(self._large) < _MAX_LARGE
            ready = [
                (0 if it.share.abandoned else it.share.size if it.is_quick else it.share.used(now), number)
                for number, it in enumerate(self._waiting)
                if it.is_quick == (lane is self._quick)
                and (has_room or not it.wants_room or it.share.abandoned)
            ]
            if not ready:
                continue
            lane.turns += 1
            call = self._waiting.pop((min(ready) if lane.turns % _SENIORITY else ready[0])[1])
            call.began = now
            lane.running.append(call)
            if call.wants_room:
                call.wants_room = False
                self._large.add(call)
            if call.resume:
                call.resume.set()
            elif has_thread and not kept:
                kept = call
            else:
                self._threads.submit(self._work, call)
        return kept

    def _work(self, first: _Call) -> None:
        call: _Call | None = first
        while call:
            call.billed, meter.on_charge = time.thread_time(), partial(self._on_charge, call)
            meter.spent = meter.earlier = 0
            try:
                settle = partial(call.future.set_result, call.function())
            except BaseException as error:
                settle = partial(call.future.set_exception, error)
            meter.on_charge = None
            with self._lock:
                turn = self._end_turn(call)
                self._large.discard(call)
                call.share.calls.popleft()
                if call.share.calls:
                    self._enqueue(call.share.calls[0])
                settle()
                self._rest(turn)
                call = self._dispatch(has_thread=True)

    def _end_turn(self, call: _Call) -> float:
        """Return its length, if it was one of the slow lane."""
        seconds = time.thread_time() - call.billed
        # A garbage collection can fall on any call, and must not send a look-up to the slow lane.
        call.share.bill(min(seconds, _TURN) if call.is_quick else seconds)
        (self._quick if call in self._quick.running else self._slow).running.remove(call)
        return 0.0 if call.is_quick else clock() - call.began

    def _on_charge(self, call: _Call, units: int) -> None:
        wants_room = units > _LARGE and call not in self._large
        outgrown = units > _COSTLY and call.is_quick
        if not call.share.abandoned and (wants_room or outgrown or clock() > call.began + _TURN):
            with self._lock:
                call.share.bill(2 * _QUICK * outgrown)
                turn = self._end_turn(call)
                call.wants_room = wants_room
                call.resume = resume = threading.Event()
                self._enqueue(call)
                self._rest(turn)
                self._dispatch()
            resume.wait()
            call.billed = time.thread_time()
        if call.share.abandoned:
            raise Abandoned
