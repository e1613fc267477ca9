"""An incremental hash join of several sources, from left to right."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

from eventproc.query.common.budget import bytes_of
from eventproc.query.common.expressions import width_of
from eventproc.query.common.terms import Term, all_of, conjuncts, parts_in
from eventproc.query.epl.machine.context import MAX_WORK, Context
from eventproc.query.epl.machine.memory import ENTRY
from eventproc.query.epl.machine.rows import id_getter, parts_of
from eventproc.query.epl.plan import QueryPlan, Row, Rows, SourcePlan, as_lookup

#: Takes a joined row, and 1 for an insertion or -1 for a retraction.
_Downstream = Callable[[Row, int], None]
#: A source's index, its inserted and retracted rows, and whether to force output.
_Update = tuple[int, Rows, Rows, bool]
#: The bytes for each value of a row that shares them with others.
_POINTER = 8


@dataclass(eq=False, slots=True)
class _JoinRow:
    row: Row
    key: Row | None
    partners: int = 0
    weight: int = 0


_UNKNOWN = _JoinRow((), None)


class _Side:
    def __init__(self, sources: list[SourcePlan], keys: list[Term], outer: bool, context: Context) -> None:
        parts = parts_of(sources)
        #: Whether its rows are output even with no partner.
        self.outer = outer
        self.blank = (None,) * width_of(parts)
        self.id_of = id_getter(sources)
        self.key_of = context.code.over(row=parts).lookup_key(keys)
        self.rows: dict[Any, _JoinRow] = {}
        self.index: dict[Row | None, dict[_JoinRow, None]] = {}

    def reorder(self, ids: list[Any]) -> None:
        """Restore the order of these rows, which decides the order in which they join a new partner."""
        for row_id in map(tuple, ids):
            if entry := self.rows.pop(row_id, None):
                self.rows[row_id] = entry
                self.index[entry.key][entry] = self.index[entry.key].pop(entry)


class _JoinStage:
    """Joins one more source to those before it."""

    def __init__(
        self, sources: list[SourcePlan], where: list[Term], context: Context, downstream: _Downstream
    ) -> None:
        *before, last = sources
        early = [each for each in where if parts_in(each) <= set(parts_of(sources))]
        lookup = as_lookup(all_of([*conjuncts(last.on), *early]), parts_of(before), last.parts)
        self.sides = (
            _Side(before, lookup.ours, last.join in ("left", "full"), context),
            _Side([last], lookup.theirs, last.join in ("right", "full"), context),
        )
        self._condition = context.code.over(row=parts_of(sources)).predicate(lookup.alone + lookup.rest)
        self._context, self._downstream = context, downstream

    def change(self, right: bool, row: Row, sign: int) -> None:
        own, other = self.sides[right], self.sides[not right]
        if sign > 0:
            entry = own.rows[own.id_of(row)] = _JoinRow(row, self._guarded(own.key_of, row))
            own.index.setdefault(entry.key, {})[entry] = None
            entry.weight = 2 * ENTRY + bytes_of(row + (entry.key or ()))
            self._context.memory.hold(entry.weight)
            if not len(own.rows) % 1024:
                self._context.check_state()
        elif (entry := own.rows.pop(own.id_of(row), _UNKNOWN)) is _UNKNOWN:
            return  # a user's function was not deterministic
        else:
            self._context.memory.held -= entry.weight
            del own.index[entry.key][entry]
            if not own.index[entry.key]:
                del own.index[entry.key]
        alone = True
        for partner, joined in self._partners(right, entry):
            alone, partner.partners, entry.partners = False, partner.partners + sign, entry.partners + sign
            if other.outer and partner.partners == (sign > 0):
                self._downstream(partner.row + own.blank if right else own.blank + partner.row, -sign)
            self._downstream(joined, sign)
        if alone and own.outer:
            self._downstream(other.blank + entry.row if right else entry.row + other.blank, sign)

    def _partners(self, right: bool, entry: _JoinRow) -> Iterator[tuple[_JoinRow, Row]]:
        if entry.key is not None and (partners := self.sides[not right].index.get(entry.key)):
            self._context.charge(len(partners))
            for partner in partners:
                joined = partner.row + entry.row if right else entry.row + partner.row
                if not self._condition or self._guarded(self._condition, joined):
                    yield partner, joined

    def _guarded(self, function: Callable[[Row], Any], row: Row) -> Any:
        try:
            return function(row)
        except Exception as error:
            self._context.counters.fail("join", error)
            return None


class JoinProcessor:
    """Buffers its sources' changes of one instant, so that `flush` gives one output for them all."""

    def __init__(self, plan: QueryPlan, context: Context, emit: Callable[..., None]) -> None:
        sources, self._context, self._emit = plan.sources, context, emit
        # WHERE is still applied to the joined rows. Pushing it down only avoids building the others.
        inner = all(source.join == "inner" for source in sources)
        where = [each for each in conjuncts(plan.where) if inner and each.deterministic]
        self._stages: list[_JoinStage] = []
        downstream: _Downstream = self._record
        for count in range(len(sources), 1, -1):
            self._stages.insert(0, stage := _JoinStage(sources[:count], where, context, downstream))
            downstream = partial(stage.change, False)
        self._id_of = id_getter(sources)
        self._waiting: dict[int, list[_Update]] = {}
        self._changes: dict[Any, tuple[Row, int]] = {}

    @property
    def size(self) -> int:
        return sum(len(side.rows) for stage in self._stages for side in stage.sides)

    def update(self, source: int, new: Rows, old: Rows, force: bool = False, silent: bool = False) -> None:
        self._waiting.setdefault(source, []).append((source, new, old, force))
        if silent:  # silent changes come first in their instant
            self.flush(silent=True)

    def flush(self, silent: bool = False) -> None:
        """If a source changed several times, as when one event ends several batches, each is an output."""
        if self._waiting:
            waiting, self._waiting = self._waiting, {}
            for together in zip_longest(*waiting.values()):
                self._apply(list(filter(None, together)), silent)

    def _apply(self, waiting: list[_Update], silent: bool) -> None:
        inserted = {row[0] for _, new, _, _ in waiting for row in new}
        deleted = {row[0] for _, _, old, _ in waiting for row in old}
        for source, _, old, _ in waiting:
            for row in old:
                if row[0] not in inserted:
                    self._change(source, row, -1)
        for source, new, _, _ in waiting:
            for row in new:
                self._change(source, row, 1)
        # A joined row with no new event in it appeared only because a partner left.
        fresh = {each: row for each, (row, _) in self._changes.items() if not inserted.isdisjoint(each)}
        for source, new, _, _ in waiting if inserted & deleted else ():
            for row in new:
                if row[0] in deleted:  # inserted and evicted at once, as in ext:sort
                    self._change(source, row, -1)
        passing = [row for each, row in fresh.items() if each not in self._changes]
        added, removed = self._taken(1) + passing, self._taken(-1) + passing
        self._changes.clear()
        self._emit(added, removed, any(force for *_, force in waiting), silent, fresh)

    def dump(self) -> list[Any]:
        sides = [self._stages[0].sides[0], *(stage.sides[1] for stage in self._stages)]
        # Rows of several sources are joined again on loading, but not in the order in which they first were.
        orders = [list(stage.sides[0].rows) for stage in self._stages[1:]]
        return [[[entry.row for entry in side.rows.values()] for side in sides], orders]

    def load(self, state: list[Any]) -> None:
        for source, rows in enumerate(state[0]):
            for row in rows:
                self._context.work = MAX_WORK
                self._change(source, tuple(row), 1)
                self._changes.clear()
        for stage, ids in zip(self._stages[1:], state[1], strict=True):
            stage.sides[0].reorder(ids)

    def _change(self, source: int, row: Row, sign: int) -> None:
        self._stages[max(0, source - 1)].change(source > 0, row, sign)

    def _taken(self, wanted: int) -> list[Row]:
        return [row for row, sign in self._changes.values() if sign == wanted]

    def _record(self, row: Row, sign: int) -> None:
        if self._changes.pop(row_id := self._id_of(row), None) is None:  # or else the two cancel out
            self._changes[row_id] = row, sign
            if sign > 0 and not len(self._changes) % 1024:
                self._context.check_state(len(self._changes) // 2)  # up to half may be retractions
                self._context.memory.check(len(self._changes) * len(row) * _POINTER)
