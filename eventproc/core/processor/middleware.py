"""Context managers around each call of a handler: the user's middleware, and the span of tracing.

They wrap the handler, so to the dispatcher they are part of its call. That is why a mark counts only once
they have been left, and why their errors are the call's.
"""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from eventproc.core.processor.dispatch import Dispatcher, Hook
from eventproc.core.processor.marks import current_call
from eventproc.core.processor.partition_processor import PartitionProcessor
from eventproc.core.worker.context_managers import (
    Middleware,
    add_note,
    name_of,
    needs_async_handler,
    no_manager,
)
from eventproc.core.worker.failure_policy import includes
from eventproc.core.worker.lease_guard import Gate, TooLateError
from eventproc.core.worker.partition_context import PartitionContext
from eventproc.core.worker.user_code import end_child, resolve
from eventproc.model.errors import ConfigurationError, OwnershipLostError, summary


def with_middleware(
    hook: Hook, factories: Sequence[Middleware], context: PartitionContext, dispatcher: Dispatcher
) -> Hook:
    """The first factory is the outermost."""
    hook = _to_its_end(hook, dispatcher)
    for factory in reversed(factories):
        hook = _inside(factory, context, hook)
    return hook


def with_late_flush(hook: Hook, processor: PartitionProcessor) -> Hook:
    """A middleware's commit may yet fail, so a flush stores the call's own marks only after it."""

    async def on_loop(given: object) -> None:
        call = current_call()
        call.in_middleware, call.owes_flush = True, False
        await hook(given)
        call.in_middleware = False
        if call.owes_flush:
            await PartitionProcessor.flush_checkpoint(processor)

    def on_thread(given: object) -> None:
        call = current_call()
        call.in_middleware, call.owes_flush = True, False
        hook(given)
        call.in_middleware = False
        if call.owes_flush:
            PartitionProcessor.flush_checkpoint_blocking(processor)

    return on_loop if inspect.iscoroutinefunction(hook) else on_thread


def _to_its_end(hook: Hook, dispatcher: Dispatcher) -> Hook:
    """Check the lease again, and finish whatever work the handler returns while the middleware is open.

    A child that the handler has forked ends here, or it would commit its parent's transaction.
    """
    guard = dispatcher.guard

    def check_lease() -> None:
        if not guard.allows(Gate.CLOSE):
            raise TooLateError("the lease ended while middleware was entered, so the handler was not called")

    async def on_loop(given: object) -> None:
        check_lease()
        try:
            if (result := await hook(given)) is not None:
                await resolve(result)
        except BaseException as error:
            if guard.forked:
                end_child(error)
            raise
        if guard.forked:
            end_child(None)

    def on_thread(given: object) -> None:
        check_lease()
        try:
            dispatcher.await_from_thread(hook(given), Gate.CLOSE)
        except BaseException as error:
            if guard.forked:
                end_child(error)
            raise
        if guard.forked:
            end_child(None)

    return on_loop if inspect.iscoroutinefunction(hook) else on_thread


def _inside(factory: Middleware, context: PartitionContext, hook: Hook) -> Hook:
    """As `with` does, except that no error is swallowed.

    Otherwise an outer transaction would commit half a call, and the next mark would pass the failed event.
    """

    async def on_loop(given: object) -> None:
        manager: Any = factory(context, given)
        if is_async := hasattr(manager, "__aexit__"):
            await manager.__aenter__()
        elif hasattr(manager, "__exit__"):
            manager.__enter__()
        else:
            raise no_manager("middleware", factory, manager)
        try:
            await hook(given)
        except BaseException as error:
            details = type(error), error, error.__traceback__
            with _keeping_blameless(error, factory):
                if await manager.__aexit__(*details) if is_async else manager.__exit__(*details):
                    _note_swallowed(error, factory)
            raise
        if is_async:
            await manager.__aexit__(None, None, None)
        else:
            manager.__exit__(None, None, None)

    def on_thread(given: object) -> None:
        manager: Any = factory(context, given)
        if not hasattr(manager, "__exit__"):
            if hasattr(manager, "__aexit__"):
                raise needs_async_handler(factory)
            raise no_manager("middleware", factory, manager)
        manager.__enter__()
        try:
            hook(given)
        except BaseException as error:
            with _keeping_blameless(error, factory):
                if manager.__exit__(type(error), error, error.__traceback__):
                    _note_swallowed(error, factory)
            raise
        manager.__exit__(None, None, None)

    return on_loop if inspect.iscoroutinefunction(hook) else on_thread


@contextmanager
def _keeping_blameless(error: BaseException, factory: Middleware) -> Iterator[None]:
    """An error that always parks stays the call's. In its place, another could give up every event."""
    try:
        yield
    except Exception as other:
        kinds = ConfigurationError, OwnershipLostError
        if not (isinstance(error, Exception) and any(includes(error, kind) for kind in kinds)):
            raise
        if other is not error:
            add_note(error, f"middleware {name_of(factory)} raised {summary(other)} in its place")


def _note_swallowed(error: BaseException, factory: Middleware) -> None:
    add_note(
        error,
        f"middleware {name_of(factory)} swallowed this error, but the call has failed all the same. To pass "
        "such events, use a FailurePolicy with then='skip' or 'dead_letter'",
    )
