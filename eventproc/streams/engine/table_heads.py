"""Finds the time of a table's first record, over all its partitions, since no task reads them all."""

from collections import Counter, deque
from collections.abc import Sequence

from eventproc.model.errors import RegistryError, UnknownSchemaError
from eventproc.model.events import EventData
from eventproc.streams.planning.graph import Source
from eventproc.streams.records import END, LOG_TIME, as_timestamp

#: How many of each partition's first records count. More than one, as they may be out of order.
HEAD = 1000


class TableHeads:
    def __init__(self, source: Source) -> None:
        #: The result of `earliest` so far, for the event loop, which must not run the user's functions.
        self.known = END
        #: Whether the topic has lost records, which a join that reads it through a repartition cannot see.
        self.hides_gaps = False
        self._source = source
        self._counts: Counter[int] = Counter()
        self._undecoded: deque[EventData] = deque()

    def lacks(self, partition: int) -> int:
        return HEAD - self._counts[partition]

    def add(self, partition: int, events: Sequence[EventData]) -> None:
        events = events[: self.lacks(partition)]
        self._counts[partition] += len(events)
        self._undecoded.extend(events)

    def earliest(self) -> int:
        while self._undecoded:
            try:
                self._note(self._undecoded[0])
            except Exception as error:  # the task that reads the record reports it, and may skip it
                if isinstance(error, RegistryError) and not isinstance(error, UnknownSchemaError):
                    raise
            self._undecoded.popleft()
        return self.known

    def _note(self, event: EventData) -> None:
        source = self._source
        if event.key is None:
            return
        key = source.key_serde.deserialize(event.key)
        value = None if event.body is None else source.value_serde.deserialize(event.body)
        if source.is_readable is None or source.is_readable(value):
            found = LOG_TIME if source.timestamp is None else source.timestamp(key, value)
            self.known = min(self.known, as_timestamp(event.timestamp if found is LOG_TIME else found))
