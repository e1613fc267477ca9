"""The work that contenders share, and the checks on it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks import workload
from benchmarks.meter import Figures, Meter, verify


@dataclass(frozen=True)
class Source:
    """A filled topic."""

    address: str
    topic: str
    partitions: int
    per_partition: int
    #: With the values of the headers, if there are any.
    body_bytes: int
    #: Each partition's end offset.
    end: int

    @property
    def events(self) -> int:
        return self.partitions * self.per_partition

    @property
    def size(self) -> int:
        return self.events * self.body_bytes

    def verify(self, size: int, positions: list[int | None]) -> None:
        verify("bytes of bodies", size, self.size)
        verify("final positions", positions, [self.end] * self.partitions)


class Orders:
    """Counts decoded orders. Timing runs from the first order to the last, so it leaves out a group join."""

    def __init__(self, source: Source, wanted: int, done: Callable[[], object]) -> None:
        self._seen = bytearray(source.events)
        self._wanted, self._done = wanted, done
        self._count, self._next_lap = 0, 1
        self._meter = Meter()

    def handle(self, order: dict[str, Any]) -> None:
        self._seen[order["id"]] += 1
        self._count += 1
        if self._count == self._next_lap:
            self._lap()

    def note(self, id: int) -> None:
        """`handle`, for an order that is no dict. It is repeated to save a call."""
        self._seen[id] += 1
        self._count += 1
        if self._count == self._next_lap:
            self._lap()

    def _lap(self) -> None:
        if self._count == 1:
            self._next_lap = self._wanted
            self._meter.start()
        else:
            self._meter.stop()
            self._done()

    def figures(self) -> Figures:
        verify("orders that came once", self._seen.count(1), max(self._count, self._wanted))
        return self._meter.rates(self._wanted - 1) | {"events": self._wanted}


class Outbox:
    """Keys and bodies to send, made before timing starts."""

    def __init__(self, events: int, distinct_keys: int, list_size: int) -> None:
        keys = [workload.key(number) for number in range(distinct_keys)]
        self._keys = [keys[number % distinct_keys] for number in range(events)]
        self._bodies = [workload.body(number) for number in range(list_size)]

    def lists(self) -> Iterator[Iterator[tuple[bytes, bytes]]]:
        size = len(self._bodies)
        for first in range(0, len(self._keys), size):
            yield zip(self._keys[first : first + size], self._bodies, strict=False)
