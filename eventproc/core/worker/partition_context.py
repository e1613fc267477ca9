"""PartitionContext, which handlers, error handlers and `initial_position` functions are given."""

from dataclasses import dataclass, field, replace
from typing import Any, final

from eventproc.core.worker.deferred import restored
from eventproc.model.events import EventData


@final
@dataclass(frozen=True, kw_only=True)
class PartitionContext:
    """Identifies the partition that a `PartitionProcessor` serves, and this claim of it."""

    partition_id: str
    topic: str
    namespace: str
    """The brokers' addresses, or the embedded log's directory or name."""
    consumer_group: str
    epoch: int
    """Rises with each claim of the partition, so your own sinks can use it as a fencing token."""
    event: EventData | None = field(default=None, compare=False)
    """In the error handler, the event that failed. None for a batch of several, or an error of no event."""
    offset: int | None = field(default=None, compare=False)
    """In the error handler, the offset of that event, or the first of the batch. Otherwise None."""
    state: Any = field(default=None, repr=False, compare=False)
    """What the processor's `lifespan` has yielded, or None. All partitions of a run share it."""
    #: In a processor, the claim's Marks.
    _marks: Any = field(default=None, repr=False, compare=False)
    #: Whether it is a retry partition's.
    _retries: bool = field(default=False, repr=False, compare=False)

    @property
    def event_hub_name(self) -> str:
        """The same as `topic`."""
        return self.topic


def failed_at(context: PartitionContext, offset: int | None, event: EventData | None) -> PartitionContext:
    """A copy for the error handler, which runs later, while other events fail too."""
    if context._retries:  # noqa: SLF001
        event = event and restored(event)
        offset = event.offset if event else None
    return replace(context, offset=offset, event=event)
