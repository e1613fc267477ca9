"""Creates a partition's PartitionProcessor, and replaces it while the partition is parked.

What an instance has opened can break for good, as a database connection does when its server restarts.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from functools import partial

from eventproc.core.processor.dispatch import Hook, HookCaller, Outcome
from eventproc.core.processor.marks import Marks
from eventproc.core.processor.middleware import with_late_flush, with_middleware
from eventproc.core.processor.partition_processor import (
    PartitionProcessor,
    check_class,
    has_plain_handler,
    has_plain_hook,
    overrides,
)
from eventproc.core.processor.read_position import ReadPosition
from eventproc.core.processor.run_context import ProcessorRunContext
from eventproc.core.worker.deferred import with_restored_events
from eventproc.core.worker.failure_policy import MAX_PAUSE
from eventproc.core.worker.lease_guard import HaltedError
from eventproc.core.worker.user_code import refuse_lazy, resolve
from eventproc.model.errors import ConfigurationError, StallError
from eventproc.model.positions import CloseReason, EventPosition
from eventproc.model.timing import clock

_POLL = 0.1
_LATEST = EventPosition.latest()


class PositionChanged(Exception):
    """A fresh instance's `initialize` wants to start elsewhere than at the parked event."""

    def __init__(self, position: EventPosition) -> None:
        super().__init__(position)
        self.position = position


class Instances:
    #: The current instance's handler, wrapped for the time-out, middleware and tracing if they are set.
    handler: Hook

    def __init__(
        self, run: ProcessorRunContext, marks: Marks, callers: list[HookCaller], reading: ReadPosition
    ) -> None:
        self.batched = False
        #: How many events or batches are in a call, or waiting for a retry.
        self.in_flight: Callable[[], int] = lambda: 1
        self._run = run
        self._context = callers[0].context
        self._marks = marks
        self._callers = callers
        self._reading = reading
        self._caller = callers[0]
        self._guard = callers[0].guard
        self._kind: tuple[bool, bool] | None = None
        self._made = self._awaiting_retry = 0
        self._replacing = self._timed = False
        #: Whether the instance may have built its state from events that a fresh one would not get.
        self._irreplaceable = False

    async def start(self) -> EventPosition | None:
        """Create an instance, and return what its `initialize` returned. Raises HaltedError."""
        caller = self._caller
        processor = await caller.until_done("factory", self._make)
        if has_plain_hook(type(processor)):
            caller.dispatcher.prepare_thread()
        position: EventPosition | None = await caller.until_done(
            "initialize", partial(caller.call_hook, processor, "initialize")
        )
        if self._run.retry:  # the user's offsets are those of the original topic
            position = None
        self._made += 1
        # Under key_concurrency the partition cannot go back, as later events are in flight.
        self._irreplaceable = bool(self._run.settings.key_concurrency) and position not in (None, _LATEST)
        self._set_instance(processor)
        self.handler = self._handler_of(processor)
        return position

    def keep_timings(self) -> None:
        """Called for each batch, since metrics can be switched on while the partition runs."""
        if self._timed:
            self._run.timings.fold()
        elif self._run.settings.metrics_on.is_set() and (processor := self._caller.processor) is not None:
            self.handler = self._handler_of(processor)

    async def before_retry(
        self, pause: float, offset: int, *, parked: bool, unless: Callable[[], bool]
    ) -> None:
        """Wait, and if `offset` is parked give it a fresh instance. Raises HaltedError or PositionChanged."""
        guard, made = self._guard, self._made
        self._awaiting_retry += 1
        try:
            await guard.sleep(pause, unless)
            if unless():
                return
            while self._replacing:
                await guard.wait_for(asyncio.Event())
                guard.check()
            if parked and made == self._made:  # under key_concurrency, another event may have replaced it
                self._replacing = True
                try:
                    if await self._can_replace():
                        await self._replace(offset)
                finally:
                    self._replacing = False
                    guard.wake_all()
        finally:
            self._awaiting_retry -= 1

    async def _can_replace(self) -> bool:
        """Not while other calls run, as `close` must run alone, nor while unmarked events may be buffered."""
        if self._irreplaceable:
            return False
        give_up_at = self._guard.now() + MAX_PAUSE
        while self._awaiting_retry < self.in_flight():
            if self._marks.waiting_flushes or self._guard.now() >= give_up_at:
                return False
            await self._guard.sleep(_POLL)
        return self._marks.all_marked()

    async def _replace(self, offset: int) -> None:
        old = self._caller.processor
        self._set_instance(None)
        outcome = await self._caller.call_hook(old, "close", CloseReason.REBALANCE)
        if not outcome.called:
            self._set_instance(old)  # to be closed with the partition
            raise HaltedError
        if outcome.error is not None:
            self._run.reporter.report(outcome.error, self._context, "close failed")
        self._marks.forget_unhandled()
        self._run.logger.info("replacing the instance", partition=self._context.partition_id, offset=offset)
        position = await self.start()
        if position is None or self._run.settings.key_concurrency:
            return
        start = await self._reading.offset_of(position)
        # Only an explicit offset can say that the parked event is done. `latest()` would just skip it.
        skips_event = start > offset and position._kind == "offset"  # noqa: SLF001
        if skips_event or not self._marks.none_handled_from(start):
            raise PositionChanged(position)

    def _set_instance(self, processor: PartitionProcessor | None) -> None:
        for caller in self._callers:
            caller.processor = processor

    async def _make(self) -> Outcome:
        settings = self._run.settings

        def make() -> PartitionProcessor:
            processor = settings.factory(self._context)
            check_class(type(processor), concurrent=bool(settings.key_concurrency))
            self._check_kind(processor)
            PartitionProcessor.__init__(processor, self._context)  # in case the subclass did not
            return processor

        return await self._caller.dispatcher.call(make, on_loop=not has_plain_handler(settings.factory))

    def _check_kind(self, processor: PartitionProcessor) -> None:
        batched = overrides(type(processor), "process_events")
        handler = processor.process_events if batched else processor.process_event
        kind = batched, inspect.iscoroutinefunction(handler)
        if self._kind not in (None, kind):
            raise ConfigurationError(
                f"the factory gave a {type(processor).__name__} in place of a parked instance with another "
                "kind of handler; keep to process_event or process_events, and to async or plain"
            )
        self._kind, self.batched = kind, batched

    def _handler_of(self, processor: PartitionProcessor) -> Hook:
        settings = self._run.settings
        hook: Hook = processor.process_events if self.batched else processor.process_event
        timeout = settings.on_failure.timeout
        if timeout is not None:
            hook = with_timeout(with_result_check(hook), timeout)
        factories = settings.middleware
        if settings.tracing:
            from eventproc.core.processor.tracing import span_middleware  # which needs an extra

            factories = span_middleware(settings.tracing, self._context, batched=self.batched), *factories
        if factories:
            hook = with_middleware(hook, factories, self._context, self._caller.dispatcher)
        if settings.middleware:
            hook = with_late_flush(hook, processor)
        self._timed = settings.metrics_on.is_set()
        if self._timed:
            hook = self._run.timings.timed(hook, batched=self.batched)
        return with_restored_events(hook, batched=self.batched) if self._run.retry else hook


class HandlerTimeoutError(StallError, TimeoutError):
    def __init__(self, limit: float) -> None:
        super().__init__(f"the handler took longer than the FailurePolicy's timeout of {limit:g} s")


def with_result_check(hook: Hook) -> Hook:
    """Check the handler's result here, because the time-out around it hides that from the dispatcher."""

    async def on_loop(argument: object) -> None:
        if (result := await hook(argument)) is not None:
            await resolve(result)

    def on_thread(argument: object) -> object:
        if (result := hook(argument)) is None:
            return None
        return resolve(result) if inspect.isawaitable(result) else refuse_lazy(result)

    return on_loop if inspect.iscoroutinefunction(hook) else on_thread


def with_timeout(hook: Hook, limit: float) -> Hook:
    """An async hook is cancelled at the limit. A plain one cannot be, so it fails when it returns late."""

    async def finish(pending: Awaitable[object], left: float) -> None:
        timeout = asyncio.timeout(left)
        try:
            async with timeout:
                await pending
        except Exception as error:  # a hook may turn its cancellation into any error
            if not timeout.expired():
                raise
            raise HandlerTimeoutError(limit) from error
        if timeout.expired():  # or swallow it, with its work half done
            raise HandlerTimeoutError(limit)

    async def on_loop(argument: object) -> None:
        await finish(hook(argument), limit)

    def on_thread(argument: object) -> Awaitable[None] | None:
        deadline = clock() + limit
        if inspect.isawaitable(result := hook(argument)):
            return finish(result, deadline - clock())
        if clock() > deadline:
            raise HandlerTimeoutError(limit)
        return None

    return on_loop if inspect.iscoroutinefunction(hook) else on_thread
