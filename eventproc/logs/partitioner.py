"""Chooses each event's partition."""

import random
from collections import defaultdict
from collections.abc import Iterable

from aiokafka.partitioner import murmur2

from eventproc.model.events import EventData


class Partitioner:
    """Places keys as Java's producer does, on every log. Events with no key take turns."""

    def __init__(self, first_turn: int | None = None) -> None:
        # A random start, so that many short-lived clients do not all fill partition 0.
        self._turn = random.randrange(1 << 30) if first_turn is None else first_turn

    def place(self, events: Iterable[EventData], partition_count: int) -> dict[int, list[EventData]]:
        placed: defaultdict[int, list[EventData]] = defaultdict(list)
        for event in events:
            if event.key is None:
                number, self._turn = self._turn, self._turn + 1
            else:
                number = murmur2(event.key) & 0x7FFFFFFF
            placed[number % partition_count].append(event)
        return placed
