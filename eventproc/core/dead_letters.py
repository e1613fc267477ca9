"""Writes the events that a handler could not take to the dead-letter topic."""

from eventproc.logs.base import Log
from eventproc.logs.partitioner import Partitioner
from eventproc.model.errors import summary
from eventproc.model.events import EventData

_PREFIX = "eventproc.dead_letter."
_FORMAT = 1


async def send_dead_letter(log: Log, topic: str, event: EventData, group: str, error: Exception) -> None:
    """Returns once it is durable."""
    added = {
        "format": _FORMAT,
        "topic": event.topic,
        "partition": event.partition_id,
        "offset": event.offset,
        "timestamp": event.timestamp,
        "group": group,
        "error": summary(error),
    }
    headers = [(_PREFIX + name, str(value).encode()) for name, value in added.items()]
    # Stamped now, since retention could delete an old event's letter as soon as it is written.
    letter = EventData(event.body, event.key, [*event.raw_headers, *headers])
    count = (await log.describe(topic)).partition_count
    await log.append(topic, Partitioner().place([letter], count))
