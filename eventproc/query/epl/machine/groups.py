"""The groups of a query, each with its aggregates."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from eventproc.query.common.aggregates import Accumulator, Report
from eventproc.query.common.budget import bytes_of
from eventproc.query.common.terms import Term
from eventproc.query.common.values import key as hashable
from eventproc.query.epl.machine.memory import ENTRY, Memory
from eventproc.query.epl.machine.rows import as_key
from eventproc.query.epl.plan import AggregateCall

#: What a row contributes: the key of each group that it is in, and the argument of each aggregate.
Contribution = tuple[Sequence[Any], Sequence[Any]]
#: With its number, and its bytes.
_Numbered = tuple[Sequence[Any], Sequence[Any], int, int]


class Distinct(Accumulator):
    """Passes each distinct value to `inner` once, and retracts it when its last duplicate leaves."""

    def __init__(self, inner: Accumulator) -> None:
        self._inner = inner
        #: By key: the number of duplicates, and the first value with its number.
        self._seen: dict[Any, list[Any]] = {}
        self._weight = 0

    def weight(self) -> int:
        return self._weight + self._inner.weight()

    def add(self, value: Any, number: int) -> None:
        seen = self._seen.setdefault(hashable(value), [0, value, number])
        seen[0] += 1
        if seen[0] == 1:
            self._inner.add(value, number)
            self.size += 1
            self._weight += ENTRY + bytes_of((value,))

    def remove(self, value: Any, number: int) -> None:
        seen = self._seen[hashable(value)]
        seen[0] -= 1
        if not seen[0]:
            self._inner.remove(*self._seen.pop(hashable(value))[1:])
            self.size -= 1

    def result(self) -> Any:
        return self._inner.result()

    def dump(self) -> Any:
        return [value for _, value, _ in self._seen.values()]

    def load(self, state: Any) -> None:
        self.extend(state)


class Group:
    __slots__ = ("accumulators", "rows", "weight")

    def __init__(self, accumulators: list[Accumulator]) -> None:
        self.accumulators, self.rows = accumulators, 0
        #: If rows are not retracted: the bytes of what the accumulators hold.
        self.weight = 0


class GroupTable:
    def __init__(
        self,
        aggregates: list[Term],
        retracts: bool,
        in_order: bool,
        report: Report,
        memory: Memory,
        keyed: bool = True,
    ) -> None:
        self.groups: dict[Any, Group] = {}
        self.makers = [_maker(each.value, retracts, in_order, report) for each in aggregates]
        #: If rows are retracted: each one's contribution and number, by row id. Evaluating its expressions
        #: again on retraction could give other values.
        self._contributions: dict[Any, _Numbered] | None = {} if retracts else None
        self._number = 0
        #: If they are not: how many values the accumulators hold.
        self._values = 0
        #: The bytes of a group, apart from its key and its values.
        self.overhead = ENTRY * (1 + len(aggregates))
        self._memory, self._keyed = memory, keyed

    @property
    def size(self) -> int:
        return len(self.groups) + (self._values if self._contributions is None else len(self._contributions))

    def add(self, row_id: Any, contribution: Contribution) -> None:
        number = self._number = self._number + 1
        (keys, values), weight = contribution, 0
        if self._contributions is not None:
            weight = ENTRY + len(keys) * bytes_of(values) + (bytes_of(keys) if self._keyed else 0)
            self._contributions[row_id] = keys, values, number, weight
        for key in keys:
            group = self.groups.get(key) or self._new(key)
            group.rows += 1
            for accumulator, value in zip(group.accumulators, values, strict=True):
                if value is not None:
                    before = accumulator.size
                    accumulator.add(value, number)
                    self._values += accumulator.size - before
            if self._contributions is None:
                self._weigh(group)
        self._memory.hold(weight)

    def extend(self, key: Any, columns: Sequence[Sequence[Any]]) -> None:
        """Add many rows to one group, given as a list of values for each aggregate.

        The caller checks the limit on memory.
        """
        group = self.groups.get(key) or self._new(key)
        for accumulator, values in zip(group.accumulators, columns, strict=True):
            if values:
                before = accumulator.size
                accumulator.extend(values)
                self._values += accumulator.size - before
        self._weigh(group)

    def remove(self, row_id: Any) -> Sequence[Any]:
        """Return the keys of the groups that it was in."""
        if not self._contributions or (found := self._contributions.pop(row_id, None)) is None:
            return ()
        keys, values, number, weight = found
        self._memory.held -= weight
        for key in keys:
            group = self.groups[key]
            group.rows -= 1
            if not group.rows:
                del self.groups[key]
                self._memory.held -= self.overhead
                continue
            for accumulator, value in zip(group.accumulators, values, strict=True):
                if value is not None:
                    accumulator.remove(value, number)
        return keys

    def results(self, key: Any) -> list[Any]:
        group = self.groups.get(key)
        return [each.result() for each in (group.accumulators if group else self._accumulators())]

    def clear(self) -> None:
        weights = (self.overhead + group.weight for group in self.groups.values())
        self._memory.held -= bytes_of(self.groups) + sum(weights)
        self.groups, self._values = {}, 0

    def dump(self) -> list[Any]:
        if self._contributions is not None:
            return [[row_id, keys, values] for row_id, (keys, values, *_) in self._contributions.items()]
        return [[key, [each.dump() for each in group.accumulators]] for key, group in self.groups.items()]

    def load(self, state: list[Any]) -> None:
        if self._contributions is not None:
            for row_id, keys, values in state:
                self.add(as_key(row_id), (list(map(as_key, keys)), values))
            return
        for key, dumps in state:
            group = self._new(as_key(key))
            for accumulator, dumped in zip(group.accumulators, dumps, strict=True):
                accumulator.load(dumped)
                self._values += accumulator.size
            self._weigh(group)

    def _new(self, key: Any) -> Group:
        group = self.groups[key] = Group(self._accumulators())
        # Contributions count their own keys.
        self._memory.held += self.overhead + (bytes_of((key,)) if self._contributions is None else 0)
        return group

    def _weigh(self, group: Group) -> None:
        weight = 0
        for accumulator in group.accumulators:
            weight += accumulator.weight()
        self._memory.held += weight - group.weight
        group.weight = weight

    def _accumulators(self) -> list[Accumulator]:
        return [make() for make in self.makers]


def _maker(how: AggregateCall, *arguments: Any) -> Callable[[], Accumulator]:
    make = partial(how.make, *arguments)
    return (lambda: Distinct(make())) if how.distinct else make
