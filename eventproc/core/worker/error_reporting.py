"""Logs errors, and passes them to the user's error handler."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from eventproc.core.worker.partition_context import PartitionContext
from eventproc.core.worker.user_code import being_cancelled, resolve
from eventproc.model.errors import EventProcError
from eventproc.model.logger import Logger

ErrorHandler = Callable[[Exception, PartitionContext | None], object]

_MAX_BACKLOG = 10_000


class ErrorReporter:
    """Calls the error handler from a task of its own, so that a slow one delays no partition."""

    def __init__(self, handler: ErrorHandler | None, logger: Logger, *, several_topics: bool = False) -> None:
        #: How many errors of each class there have been.
        self.counts: Counter[str] = Counter()
        self._handler = handler
        self._logger = logger
        self._several_topics = several_topics
        self._queue: asyncio.Queue[tuple[Exception, PartitionContext | None]] = asyncio.Queue(_MAX_BACKLOG)

    @property
    def has_handler(self) -> bool:
        return self._handler is not None

    def report(
        self, error: Exception, context: PartitionContext | None, what: str, **details: object
    ) -> None:
        self.counts[type(error).__name__] += 1
        logger = self._logger.bind(partition=context.partition_id) if context else self._logger
        if context and self._several_topics:
            logger = logger.bind(topic=context.topic)
        if not isinstance(error, EventProcError):  # our own errors need no traceback
            details["exc_info"] = error
        logger.error(what, error=f"{type(error).__name__}: {error}", **details)
        if self._handler is not None:
            try:
                self._queue.put_nowait((error, context))
            except asyncio.QueueFull:
                logger.warning("error_handler is too far behind, and is not told of this error")

    async def deliver(self) -> None:
        while self._handler is not None:
            error, context = await self._queue.get()
            try:
                await resolve(self._handler(error, context))
            except SystemExit as request:  # on a thread, nothing else would say why the processor is gone
                self._logger.error("error_handler called sys.exit()", exc_info=request)
                self._retire_handler()
                raise
            except (Exception, asyncio.CancelledError) as failure:
                if isinstance(failure, asyncio.CancelledError) and being_cancelled():
                    raise
                self._logger.error("error_handler failed", exc_info=failure)
            self._queue.task_done()

    def _retire_handler(self) -> None:
        """Its task is ending, so `drain` must not wait for the error in hand or for those behind it."""
        self._handler = None
        for _ in range(1 + self._queue.qsize()):
            self._queue.task_done()

    async def drain(self, timeout: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._queue.join()
