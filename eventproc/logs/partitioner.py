"""Chooses each event's partition."""

import operator
import random
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from eventproc.logs.codec import codec
from eventproc.model.connection import PartitionerChoice
from eventproc.model.errors import ConfigurationError
from eventproc.model.events import EventData

#: Groups events, given the partition of each.
by_partition = codec.by_partition


class Partitioner:
    """Partitions keys as Java's producer or librdkafka does, or by the user's function, on every log.

    With a hash, events without a key go round-robin. librdkafka also treats an empty key as none, and so does
    "crc32" unless `pin_empty_key` is set.
    """

    def __init__(
        self,
        choice: PartitionerChoice = "murmur2",
        *,
        first_turn: int | None = None,
        pin_empty_key: bool = False,
    ) -> None:
        self._choice = choice
        self._spreads_empty_key = choice == "crc32" and not pin_empty_key
        # A random start, so that many short-lived clients do not all fill partition 0.
        self._round_robin = random.randrange(1 << 30) if first_turn is None else first_turn
        self._hash: Callable[[bytes], int] = zlib.crc32 if choice == "crc32" else codec.murmur2

    def place(
        self, events: Sequence[EventData], partition_count: int, task: int | None = None
    ) -> dict[int, list[EventData]]:
        """With a hash, a `task`'s events without a key all go to one partition, and so stay in order."""
        if task is None or callable(self._choice):
            return by_partition(events, self.partitions(events, partition_count))

        def without_key(key: bytes | None) -> int:
            return task if key is None else self._without_key(key)

        return by_partition(events, codec.partitions(events, partition_count, self._hash, without_key))

    def partitions(self, events: Iterable[EventData], count: int) -> list[int]:
        """Each event's partition. Raises ConfigurationError if the user's function fails."""
        if callable(function := self._choice):
            return [_ask(function, event.key, count) for event in events]
        return codec.partitions(events, count, self._hash, self._without_key)

    def partition(self, key: bytes | None, count: int) -> int:
        if callable(self._choice):
            return _ask(self._choice, key, count)
        return (self._hash(key) if key else self._without_key(key)) % count

    def _without_key(self, key: bytes | None) -> int:
        """For a key that is None or empty."""
        if key is None or self._spreads_empty_key:
            self._round_robin += 1
            return self._round_robin - 1
        return self._hash(key)


def _ask(function: Callable[[bytes | None, int], Any], key: bytes | None, count: int) -> int:
    """The errors get logged, so they show neither the key nor any text that may quote it."""
    try:
        result = function(key, count)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # SystemExit would end the loop that serves every other send
        given = "an event without a key" if key is None else f"a key of {len(key)} bytes"
        raise ConfigurationError(
            f"the partitioner raised {type(error).__name__} for {given}: it must return a partition for "
            "every key, which is bytes or None",
            setting="partitioner",
        ) from error
    is_number = hasattr(type(result), "__index__") and not isinstance(result, bool)
    if is_number and 0 <= (partition := operator.index(result)) < count:
        return partition
    shown = result if is_number or result is None else f"a {type(result).__name__}"
    raise ConfigurationError(
        f"the partitioner returned {shown}: it must return an int from 0 to {count - 1}, as the topic has "
        f"{count} partition{'s' * (count > 1)}",
        setting="partitioner",
    )
