"""Dead letters: writing the events that a handler failed on, and replaying them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from eventproc.logs.base import Log
from eventproc.logs.partitioner import Partitioner
from eventproc.model.errors import ConfigurationError, summary
from eventproc.model.events import EventData, compressible

_PREFIX = "eventproc.dead_letter."
_FORMAT = 1


class DeadLetter(NamedTuple):
    """A parsed dead letter: where its event came from, the group that gave it up, and the original event."""

    topic: str
    partition: int
    group: str
    event: EventData


def dead_letter(event: EventData, group: str, error: Exception) -> EventData:
    place = {"topic": event.topic, "partition": event.partition_id, "offset": event.offset}
    return _letter(event, event.body, place, group, error)


def unwritten_letter(
    event: EventData, topic: str, group: str, error: Exception, *, with_body: bool = True
) -> EventData:
    """For an event that could not be written to `topic`, which is where a replay sends it.

    One without its body has no partition, so it is not replayed: it would be a tombstone.
    """
    place = {"topic": topic, "partition": -1, "offset": -1} if with_body else {"topic": topic}
    return _letter(event, event.body if with_body else None, place, group, error)


def _letter(
    event: EventData, body: bytes | None, place: Mapping[str, object], group: str, error: Exception
) -> EventData:
    added = {
        "format": _FORMAT,
        **place,
        "timestamp": event.timestamp,
        "group": group,
        "error": summary(error),
    }
    headers = [(_PREFIX + name, str(value).encode()) for name, value in added.items()]
    # With a new timestamp, or retention could delete an old event's dead letter at once.
    return compressible(EventData(body, event.key, [*event.raw_headers, *headers]))


def parse_dead_letter(letter: EventData) -> DeadLetter | None:
    """None if this is no dead letter. Raises ConfigurationError if it is one of another format."""
    headers = letter.raw_headers
    # An event that was given up more than once has a set of headers for each time, the latest last.
    starts = [index for index, (name, _) in enumerate(headers) if name == f"{_PREFIX}format"]
    if not starts:
        return None
    earlier, last = headers[: starts[-1]], headers[starts[-1] :]
    added = {name: (value or b"").decode(errors="replace") for name, value in last}
    if (version := added[f"{_PREFIX}format"]) != str(_FORMAT):
        raise ConfigurationError(
            f"the dead letter at partition {letter.partition_id} offset {letter.offset} has format "
            f"{version[:20]!r}, and this release reads format {_FORMAT}; upgrade eventproc"
        )
    kept = [*earlier, *(header for header in last if not header[0].startswith(_PREFIX))]
    try:
        topic, partition, group = (added[_PREFIX + name] for name in ("topic", "partition", "group"))
        # With a new timestamp, for the same reason as in `dead_letter`.
        return DeadLetter(topic, int(partition), group, EventData(letter.body, letter.key, kept))
    except (KeyError, ValueError):
        return None


async def replay_dead_letters(log: Log, letters: Iterable[DeadLetter], to_topic: str | None) -> None:
    """Return once each event is durable in its own topic, or else in `to_topic`."""
    by_topic: defaultdict[str, list[DeadLetter]] = defaultdict(list)
    for letter in letters:
        by_topic[to_topic or letter.topic].append(letter)
    for topic, of_topic in by_topic.items():
        count, partitioner = (
            (await log.describe(topic)).partition_count,
            Partitioner(log.settings.partitioner),
        )
        placed: defaultdict[int, list[EventData]] = defaultdict(list)
        for letter in of_topic:
            # Its first producer may have chosen the partition, or hashed the key in another way.
            keeps_partition = topic == letter.topic and 0 <= letter.partition < count
            (partition,) = [letter.partition] if keeps_partition else partitioner.place([letter.event], count)
            placed[partition].append(compressible(letter.event))
        await log.append(topic, placed)
