"""Times each call of a handler, and each event's delay. A handler is wrapped only once metrics are on."""

import inspect
from collections.abc import Awaitable, Callable
from time import perf_counter, time
from typing import Any

from eventproc.core.worker.histogram import DELAYS, DURATIONS, Histogram
from eventproc.core.worker.user_code import refuse_lazy, resolve


class Timings:
    """Of all the partitions of one topic."""

    def __init__(self) -> None:
        self.durations, self.delays = Histogram(DURATIONS), Histogram(DELAYS)

    def fold(self) -> None:
        self.durations.fold()
        self.delays.fold()

    def timed(self, hook: Callable[[Any], Any], *, batched: bool) -> Callable[[Any], Any]:
        """A call that fails has a duration, but its events have no delay until one returns."""
        durations, delays = self.durations.pending, self.delays.pending

        def note_delays(timestamps: list[int]) -> None:
            now = time()
            # Kafka gives -1 for an event with no timestamp.
            delays.extend([now - timestamp / 1000 for timestamp in timestamps if timestamp >= 0])

        def timestamps_of(given: Any) -> list[int]:
            return [event.timestamp for event in given] if batched else [given.timestamp]

        async def finish(pending: Awaitable[object], began: float, timestamps: list[int]) -> None:
            try:
                await resolve(pending)
            finally:
                durations.append(perf_counter() - began)
            note_delays(timestamps)

        async def batch_on_loop(events: Any) -> None:
            timestamps, began = timestamps_of(events), perf_counter()  # first, as the handler may empty it
            await finish(hook(events), began, timestamps)

        # The next two are on the per-event path, so they call nothing that they need not.

        async def on_loop(event: Any) -> None:
            began = perf_counter()
            try:
                if (result := await hook(event)) is not None:
                    await resolve(result)
            finally:
                durations.append(perf_counter() - began)
            if (timestamp := event.timestamp) >= 0:
                delays.append(time() - timestamp / 1000)

        def on_thread(given: Any) -> object:
            timestamps = timestamps_of(given) if batched else None
            began = perf_counter()
            try:
                if (result := hook(given)) is not None:
                    if inspect.isawaitable(result):
                        return finish(result, began, timestamps or timestamps_of(given))
                    refuse_lazy(result)
            except BaseException:
                durations.append(perf_counter() - began)
                raise
            durations.append(perf_counter() - began)
            if timestamps:
                note_delays(timestamps)
            elif (timestamp := given.timestamp) >= 0:
                delays.append(time() - timestamp / 1000)
            return None

        if inspect.iscoroutinefunction(hook):
            return batch_on_loop if batched else on_loop
        return on_thread
