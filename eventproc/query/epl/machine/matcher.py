"""Matches a pattern, as a tree of attempts: one for each sub-pattern that is in progress.

An attempt tells its parent when it has matched, and whether it is done or may match again. It fails if it can
no longer match. A match is a flat row with the values of every tagged event, null where there is none yet.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any

from eventproc.query.common.budget import bytes_of
from eventproc.query.common.errors import QueryLimitError
from eventproc.query.common.expressions import start_of, width_of
from eventproc.query.common.terms import Part
from eventproc.query.epl.machine.context import Context, Timer
from eventproc.query.epl.machine.memory import ENTRY
from eventproc.query.epl.plan import OnRow, Pattern, Row, as_lookup

#: Active copies of one EVERY's operand. If the operand can match more than once, they keep doubling.
MAX_COPIES = 10_000


@dataclass(eq=False, slots=True)
class _Attempt:
    node: Pattern
    parent: "_Attempt | None"
    #: Which of its parent's operands it is.
    index: int
    number: int
    #: What had matched when it began.
    match: Row
    alive: bool = True
    children: dict[int, "_Attempt"] = field(default_factory=dict)
    #: For "and": by place, what its operands have matched.
    found: dict[int, list[Row]] = field(default_factory=dict)
    timer: Timer | None = None
    key: Row | None = None
    #: Its bytes, with those of `found`.
    weight: int = 0


class _EventIndex:
    """The attempts that wait for one event of the pattern, indexed by the equalities in its filter."""

    def __init__(self, node: Pattern, tags: list[Part], context: Context) -> None:
        assert node.own
        lookup = as_lookup(node.filter, [node.own], tags)
        own, both = context.code.over(event=[node.own]), context.code.over(event=[node.own], match=tags)
        self.passes, self.fits = own.predicate(lookup.alone), both.predicate(lookup.rest)
        self.key_of_event = own.lookup_key(lookup.ours)
        self.key_of_match = context.code.over(match=tags).lookup_key(lookup.theirs)
        self.waiting: dict[Row | None, dict[int, _Attempt]] = {}


class Matcher:
    def __init__(self, pattern: Pattern, tags: list[Part], context: Context, emit: OnRow) -> None:
        self.size = 0
        self._pattern, self._context, self._emit = pattern, context, emit
        self._blank = (None,) * width_of(tags)
        self._spans = {tag: slice(start := start_of(tag, tags), start + len(tag.members)) for tag in tags}
        self._indexes = {
            node: _EventIndex(node, tags, context) for node in pattern.walk() if node.op == "event"
        }
        self._ranks = {"within": context.rank(), "interval": context.rank()}
        self._root: _Attempt | None = None
        self._steps = 0

    def begin(self) -> None:
        self._start(self._pattern, None, 0, self._blank)

    def offer(self, target: str, event: Row) -> None:
        """Pass an event to the attempts that wait for it. Those that it starts do not get it."""
        context = self._context
        for attempt in sorted(self._candidates(target, event), key=attrgetter("number")):
            node, match = attempt.node, attempt.match
            try:
                if not attempt.alive or ((fits := self._indexes[node].fits) and not fits(event, match)):
                    continue
            except Exception as error:
                context.counters.fail("pattern", error)
                continue
            if node.tag:
                span = self._spans[node.tag]
                match = match[: span.start] + event + match[span.stop :]
            self._matched(attempt, match, done=True)

    def dump(self) -> list[Any]:
        """Parents before their children."""
        attempts = [self._root] if self._root and self._root.alive else []
        for attempt in attempts:
            attempts += attempt.children.values()
        return [
            [
                each.parent and each.parent.number,
                each.index,
                each.number,
                None if each.parent and each.match is each.parent.match else each.match,
                list(each.found.items()),
                each.timer and each.timer[0],
            ]
            for each in attempts
        ]

    def load(self, state: list[Any]) -> None:
        known: dict[int | None, _Attempt] = {}
        for parent_number, index, number, match, found, due in state:
            parent = known.get(parent_number)
            node = parent.node.children[index] if parent else self._pattern
            match = parent.match if parent and match is None else tuple(match)
            attempt = known[number] = _Attempt(node, parent, index, number, match)
            attempt.found = {operand: list(map(tuple, matches)) for operand, matches in found}
            self.size += sum(map(len, attempt.found.values()))
            self._register(attempt, due)
            self._hold(attempt, sum(map(bytes_of, attempt.found.values())))

    def _candidates(self, target: str, event: Row) -> Iterator[_Attempt]:
        for node, index in self._indexes.items():
            if index.waiting and node.scan and node.scan.target == target:
                try:
                    key = index.key_of_event(event) if not index.passes or index.passes(event) else None
                except Exception as error:
                    self._context.counters.fail("pattern", error)
                    continue
                if key is not None and (waiting := index.waiting.get(key)):
                    self._context.charge(len(waiting))
                    yield from waiting.values()

    def _start(self, node: Pattern, parent: _Attempt | None, index: int, match: Row) -> None:
        context = self._context
        attempt = _Attempt(node, parent, index, context.number(), match)
        due = None
        if node.op in self._ranks:
            due = node.period.after(context.period_start(node.period, f"timer:{node.op}"))
        self._register(attempt, due)
        self._step()
        for number, child in enumerate(node.children if node.op in ("and", "or") else node.children[:1]):
            if attempt.alive:
                self._start(child, attempt, number, match)
        if node.op == "not":
            self._matched(attempt, match, done=False)

    def _step(self) -> None:
        """Check max_state periodically, since a single event can start or complete any number of attempts."""
        self._steps += 1
        if not self._steps % 1024:
            self._context.check_state()

    def _register(self, attempt: _Attempt, due: int | None) -> None:
        self.size += 1
        if attempt.parent:
            attempt.parent.children[attempt.number] = attempt
        else:
            self._root = attempt
        if due is not None:
            op = attempt.node.op
            action = partial(self._matched, attempt, attempt.match, True)
            if op == "within":
                action = partial(self._failed, attempt)
            attempt.timer = self._context.set((due, self._ranks[op], attempt.number), action)
        if index := self._indexes.get(attempt.node):
            try:
                attempt.key = index.key_of_match(attempt.match)
            except Exception as error:
                self._context.counters.fail("pattern", error)
            index.waiting.setdefault(attempt.key, {})[attempt.number] = attempt
        shared = attempt.parent and attempt.match is attempt.parent.match
        self._hold(attempt, 3 * ENTRY + bytes_of((() if shared else attempt.match) + (attempt.key or ())))

    def _hold(self, attempt: _Attempt, size: int) -> None:
        attempt.weight += size
        self._context.memory.hold(size)

    def _end(self, attempt: _Attempt) -> None:
        attempt.alive = False
        self._context.memory.held -= attempt.weight
        self.size -= 1 + sum(map(len, attempt.found.values()))
        for child in list(attempt.children.values()):
            self._end(child)
        if attempt.parent:
            del attempt.parent.children[attempt.number]
        if attempt.timer:
            self._context.cancel(attempt.timer)
        if index := self._indexes.get(attempt.node):
            del index.waiting[attempt.key][attempt.number]
            if not index.waiting[attempt.key]:
                del index.waiting[attempt.key]

    def _matched(self, attempt: _Attempt, match: Row, done: bool) -> None:
        if not attempt.alive:
            return None
        if done:
            self._end(attempt)
        if (parent := attempt.parent) is None:
            self._step()
            return self._emit(match)
        operands = parent.node.children
        match parent.node.op:
            case "every":
                if len(parent.children) >= MAX_COPIES:
                    raise QueryLimitError(
                        f"an EVERY has started more than {MAX_COPIES:,} copies of a pattern that repeats, "
                        "as each match of each copy starts another; take out the inner or the outer EVERY"
                    )
                self._start(operands[0], parent, 0, parent.match)
                self._matched(parent, match, done=False)
            case "then" if attempt.index + 1 < len(operands):
                self._start(operands[attempt.index + 1], parent, attempt.index + 1, match)
            case "then":
                self._matched(parent, match, done=not parent.children)
            case "and":
                self._combine(parent, attempt.index, match)
            case "not":
                if done:
                    self._failed(parent)
            case _:
                self._matched(parent, match, done)
        return None

    def _failed(self, attempt: _Attempt) -> None:
        self._end(attempt)
        if (parent := attempt.parent) is None or parent.node.op == "not":
            return
        if parent.node.op == "every":
            self._start(attempt.node, parent, 0, parent.match)
        elif parent.node.op in ("and", "within") or not parent.children:
            self._failed(parent)

    def _combine(self, both: _Attempt, index: int, match: Row) -> None:
        """One operand of an "and" has matched."""
        operands, active = both.node.children, {child.index for child in both.children.values()}
        others = [n for n in range(len(operands)) if n != index]
        # Kept only if another operand can still match, or `every A and not B` would keep every A.
        if any(n not in both.found or (n in active and operands[n].op != "not") for n in others):
            both.found.setdefault(index, []).append(match)
            self._hold(both, bytes_of((match,)))
            self.size += 1
        choices = [both.found.get(n, []) for n in others]
        left = math.prod(map(len, choices))
        self._context.charge(left)
        done = all(operands[n].op == "not" for n in active)
        for choice in itertools.product(*choices) if left else ():
            merged, left = list(match), left - 1
            for n, other in zip(others, choice, strict=True):
                for span in (self._spans[node.tag] for node in operands[n].walk() if node.tag):
                    if any(value is not None for value in other[span]):
                        merged[span] = other[span]
            self._matched(both, tuple(merged), done and not left)
