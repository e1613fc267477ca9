"""`rate_limit`: one token bucket for a worker, and a fair queue of the partitions that wait for it.

Of the waiting partitions, the one that has had the fewest events goes next. Within a partition the lowest
offset does, so that `key_concurrency` leaves few gaps to fill before a handoff. All of this runs on the loop.
"""

import asyncio
import heapq
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from weakref import WeakKeyDictionary

from eventproc.core.worker.lease_guard import Gate, LeaseGuard

#: The bucket holds this many seconds of events. That makes up for late timers, and is the largest burst.
_BURST = 0.1
#: One turn of `process_event` calls covers at most this many seconds of events.
_TURN = 0.01
#: A lack of fewer tokens than this is a rounding error.
_ROUNDING = 1e-6
_SERVED = attrgetter("served")


@dataclass(order=True)
class _Turn:
    offset: int
    count: int = field(compare=False)
    wake: asyncio.Event = field(default_factory=asyncio.Event, compare=False)
    waiting: bool = field(default=True, compare=False)


@dataclass(eq=False)
class _Share:
    """One claim of a partition."""

    #: How many events it has had. Time in which it asked for none earns it nothing.
    served: int = 0
    #: How many its next turn may cover. A slow handler must not hold tokens that others could use.
    appetite: int = 1
    #: A heap. A turn that has ended stays until it is the first.
    turns: list[_Turn] = field(default_factory=list)


class RateLimiter:
    def __init__(self, rate: float, now: Callable[[], float]) -> None:
        self._rate = rate
        self._now = now
        self._capacity = self._tokens = max(1.0, rate * _BURST)
        self._filled_at = now()
        self._longest_turn = max(1, int(rate * _TURN))
        self._shares: WeakKeyDictionary[LeaseGuard, _Share] = WeakKeyDictionary()
        #: The shares that have turns, in order of arrival.
        self._queue: dict[_Share, None] = {}
        #: What the last share to get a turn had been served before it.
        self._level = 0

    async def take(self, guard: LeaseGuard, offset: int, count: int) -> None:
        """Wait until `count` events may be handled, or until a halt. The caller then checks the lease."""
        share, turn = self._share(guard), _Turn(offset, count)
        share.served = max(share.served, self._level)
        heapq.heappush(share.turns, turn)
        self._queue[share] = None
        try:
            while True:
                first, delay = self._grant()
                if not turn.waiting:
                    return
                if not guard.allows(Gate.WORK):
                    self._charge(share, count)  # key_concurrency may still make the call, to close a gap
                    return
                turn.wake.clear()
                await guard.wait_for(turn.wake, delay if first is turn else None)
        finally:
            if turn.waiting:
                turn.waiting = False
                self._grant()

    async def take_some(self, guard: LeaseGuard, offset: int, most: int) -> int:
        """Like `take`, for a run of single calls. Return how many may be made."""
        share = self._share(guard)
        await self.take(guard, offset, count := min(most, share.appetite))
        share.appetite = min(2 * share.appetite, self._longest_turn)
        return count

    def settle(self, guard: LeaseGuard, taken: int, used: int) -> None:
        """Give back what was taken for events that the handler did not get."""
        if used < taken:
            share = self._share(guard)
            share.appetite = max(1, used)
            self._charge(share, used - taken)
            self._grant()

    def holds_up(self, guard: LeaseGuard) -> bool:
        return any(turn.waiting for turn in self._share(guard).turns)

    def _share(self, guard: LeaseGuard) -> _Share:
        return self._shares.get(guard) or self._shares.setdefault(guard, _Share())

    def _charge(self, share: _Share, count: int) -> None:
        share.served += count
        self._tokens -= count

    def _grant(self) -> tuple[_Turn | None, float]:
        """Start the turns that are due. Wake the next, which keeps the timer, and return it and its delay."""
        now = self._now()
        self._tokens = min(self._capacity, self._tokens + (now - self._filled_at) * self._rate)
        self._filled_at = now
        while self._queue:
            share = min(self._queue, key=_SERVED)
            if (turn := share.turns[0]).waiting:
                turn.wake.set()
                # A batch that is larger than the bucket leaves a debt, which the next turn waits for.
                lacking = min(turn.count, self._capacity) - self._tokens
                if lacking > _ROUNDING and now + lacking / self._rate > now:
                    return turn, lacking / self._rate
                turn.waiting = False
                self._level = max(self._level, share.served)
                self._charge(share, turn.count)
            heapq.heappop(share.turns)
            if not share.turns:
                del self._queue[share]
        return None, 0.0
