"""PartitionProcessor, the class that users subclass, and the checks of their subclasses."""

import asyncio
import inspect
from collections.abc import Awaitable, Coroutine, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any, final

from eventproc.core.processor.marks import Marks
from eventproc.core.processor.pacing import pacer
from eventproc.core.worker.deferred import record_of
from eventproc.core.worker.partition_context import PartitionContext
from eventproc.model.errors import ConfigurationError
from eventproc.model.events import EventData
from eventproc.model.positions import CloseReason, EventPosition
from eventproc.model.threads import has_running_loop

_HOOKS = ("initialize", "process_event", "process_events", "process_idle", "process_error", "close")


class PartitionProcessor:
    """Subclass this to handle one partition's events, in order. Each claim of a partition gets an instance.

    Override `process_event` or `process_events`, and any other hook, as `async def` or plain `def`. Async
    hooks run on the event loop, and plain ones on the partition's own thread. One instance's hooks never
    overlap, except under `key_concurrency`.
    """

    def __init__(self, context: PartitionContext) -> None:
        self.context = context
        self.partition_id = context.partition_id
        self.__marks: Marks | None = context._marks  # noqa: SLF001

    def initialize(self) -> Awaitable[EventPosition | None] | EventPosition | None:
        """Called first. Return an `EventPosition` to start there, whatever the checkpoint says."""
        return None

    def process_event(self, event: EventData) -> Awaitable[None] | None:
        """Handle one event. If this raises, the `FailurePolicy` applies: by default the event is retried."""
        raise NotImplementedError

    def process_events(self, events: list[EventData]) -> Awaitable[None] | None:
        """Handle a batch, which is never empty. If overridden, `process_event` is not called."""
        raise NotImplementedError

    def process_idle(self) -> Awaitable[None] | None:
        """Called each time the partition has been quiet for `idle_timeout`."""
        return None

    def process_error(self, error: Exception) -> Awaitable[None] | None:
        """Called when a hook other than `initialize` or `close` fails, or the partition cannot be read."""
        return None

    def close(self, reason: CloseReason) -> Awaitable[None] | None:
        """Called last, if `initialize` returned. It may mark events, unless `reason` is `OWNERSHIP_LOST`."""
        return None

    @final
    def update_checkpoint(self, event: EventData) -> None:
        """Mark `event` and all before it as done; under `key_concurrency`, mark that event alone.

        This does no I/O. The mark counts once the hook returns, and is stored every `checkpoint_interval`.
        Raises `OwnershipLostError` once the partition is lost, and `ConfigurationError` if there is no
        partition manager or this instance did not receive `event`.
        """
        marks = self.__marks
        try:
            if marks is not None and event._origin is marks.origin is not None:  # noqa: SLF001
                if event.offset > marks.last:
                    marks.last = event.offset
                return
        except AttributeError:
            pass  # not an event
        if (record := record_of(event)) is not event:
            self.update_checkpoint(record)
        else:
            self.__bound_marks().add(event)

    @final
    async def flush_checkpoint(self) -> None:
        """Wait until the sends and the marks so far are durable.

        Inside `middleware`, the call's own marks are flushed only once that has been left.
        Raises as `update_checkpoint` does, and `CheckpointError` if one of those sends fails.
        """
        await asyncio.wrap_future(self.__bound_marks().flush())

    @final
    def flush_checkpoint_blocking(self) -> None:
        """Like `flush_checkpoint`, for plain `def` hooks."""
        marks = self.__bound_marks()
        flush = marks.flush()
        with pacer.suspended() if marks.waiting_flushes else nullcontext():
            marks.outbox.wait_blocking(flush)

    # Not final, and never called through `self`: a subclass may have methods of these names.

    def send(
        self,
        events: EventData | Iterable[EventData],
        *,
        topic: str | None = None,
        partition_id: str | int | None = None,
    ) -> Coroutine[Any, Any, None]:
        """Send events to `topic`, which must be given, on the log being read. Await it, to wait for room.

        ```python
        await self.send(EventData(result, key=event.key), topic="results")
        self.update_checkpoint(event)  # stored only once the send is acknowledged
        ```

        If the send fails later, that counts as a failure of the event or batch being handled. Raises
        `OwnershipLostError` once the partition is lost or this instance is closed.
        """
        return self.__bound_marks().outbox.send(events, topic, partition_id)

    def send_blocking(
        self,
        events: EventData | Iterable[EventData],
        *,
        topic: str | None = None,
        partition_id: str | int | None = None,
    ) -> None:
        """Like `send`, for plain `def` hooks."""
        self.__bound_marks().outbox.send_blocking(events, topic, partition_id)

    def checkpoint_in(self, connection: object, event: EventData) -> Coroutine[Any, Any, None]:
        """Checkpoint `event` and all before it in the open transaction of `connection`, with your rows.

        ```python
        async with self.connection.transaction():
            await self.checkpoint_in(self.connection, events[-1])
            await write_rows(self.connection, events)
        ```

        `connection` is one of psycopg 3 or Django, or a connection or session of SQLAlchemy, to the database
        of the `PostgresPartitionManager`. Commit before the hook returns. If the hook raises instead, a fresh
        instance goes on from what the database has committed. A former owner gets `OwnershipLostError`, and
        its transaction fails.
        """
        if not has_running_loop():  # nothing would await it, and the rows would commit alone
            raise ConfigurationError("checkpoint_in is async: in a plain `def`, call checkpoint_in_blocking")
        return self.__bound_marks().outbox.checkpoint_in(connection, record_of(event))

    def checkpoint_in_blocking(self, connection: object, event: EventData) -> None:
        """Like `checkpoint_in`, for plain `def` hooks."""
        self.__bound_marks().outbox.checkpoint_in_blocking(connection, record_of(event))

    def __bound_marks(self) -> Marks:
        if self.__marks is None:
            raise ConfigurationError(
                "only an instance that a running EventProcessor made can checkpoint or send"
            )
        return self.__marks

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if cls.update_checkpoint is not PartitionProcessor.update_checkpoint:
            raise ConfigurationError(
                f"{cls.__name__} overrides update_checkpoint, which would lose its checkpoints; "
                "to store them elsewhere, write a PartitionManager"
            )
        # A base class that is listed after PartitionProcessor keeps its methods of these names too.
        for name in "send", "send_blocking", "checkpoint_in", "checkpoint_in_blocking":
            first, *later = (base for base in cls.__mro__ if name in vars(base))
            if first is PartitionProcessor and later:
                setattr(cls, name, vars(later[0])[name])


def overrides(cls: type[PartitionProcessor], hook: str) -> bool:
    return getattr(cls, hook) is not getattr(PartitionProcessor, hook)


def check_class(cls: type, *, concurrent: bool) -> None:
    if not issubclass(cls, PartitionProcessor):
        raise ConfigurationError(f"the factory must give a PartitionProcessor, not a {cls.__name__}")
    if not overrides(cls, "process_event") and not overrides(cls, "process_events"):
        raise ConfigurationError(f"{cls.__name__} must define process_event or process_events")
    if concurrent and overrides(cls, "process_events"):
        raise ConfigurationError(
            f"key_concurrency hands over single events, and {cls.__name__} defines process_events: "
            "define process_event in its place, or leave key_concurrency out"
        )
    for name in _HOOKS:
        hook = getattr(cls, name)
        if inspect.isgeneratorfunction(hook) or inspect.isasyncgenfunction(hook):
            raise ConfigurationError(f"{cls.__name__}.{name} would never run, because it yields; remove that")


def has_plain_hook(cls: type[PartitionProcessor]) -> bool:
    return any(
        overrides(cls, name) and not inspect.iscoroutinefunction(getattr(cls, name)) for name in _HOOKS
    )


def has_plain_handler(factory: object) -> bool:
    """If so, `__init__` runs on the partition's thread too, where what it opens will be used."""
    cls = factory.func if isinstance(factory, partial) else factory
    if not (isinstance(cls, type) and issubclass(cls, PartitionProcessor)):
        return False
    handler = cls.process_events if overrides(cls, "process_events") else cls.process_event
    return not inspect.iscoroutinefunction(inspect.unwrap(handler))
