"""Makes the calls of `map_values_async` for the test driver, which blocks until they have ended."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from eventproc.streams.engine.call_queue import AsyncStep


class BlockingCalls:
    """All calls share one event loop, so a function can keep its connections."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None

    def make(self, steps: Sequence[AsyncStep]) -> None:
        async def work(step: AsyncStep) -> None:
            while step.unstarted:
                await step.unstarted.popleft().make()

        async def make_all() -> None:
            counts = [(step, min(step.concurrency, len(step.unstarted))) for step in steps]
            await asyncio.gather(*(work(step) for step, count in counts for _ in range(count)))

        loop = self._loop = self._loop or asyncio.new_event_loop()
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:  # the test is async, and a thread can run only one loop
            with ThreadPoolExecutor(1, "eventproc-driver") as thread:
                return thread.submit(loop.run_until_complete, make_all()).result()
        return loop.run_until_complete(make_all())

    def close(self) -> None:
        if self._loop:
            self._loop.close()
