"""The steps of a foreign-key join, in three stages. docs/internals/event-time.md explains them.

A left row is sent to its foreign key's partition as a request, and stays there as a subscription. That
partition replies with both rows, at once and whenever the right row changes. The left key's partition drops
the replies to outdated requests, and calls the joiner. In between, keys and rows are bytes.
"""

import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from eventproc.model.serde import Serde
from eventproc.model.serde_forms import state_decoder
from eventproc.streams.engine.step import Step
from eventproc.streams.operators.stateless import Function
from eventproc.streams.operators.table_history import ROW_TIME
from eventproc.streams.operators.window_rows import row_prefix
from eventproc.streams.planning.graph import StoreSpec
from eventproc.streams.records import END, Forward
from eventproc.streams.state.timer_queue import TimerQueue

#: What a request does: add or replace a subscription, end it silently, or end it and reply without a match.
SUBSCRIBE, MOVE, FINISH = range(3)

#: The first byte of a store's keys: bookkeeping, a row's entry, or a timer.
_OWN, _ROW, _TIMER = b"\0", b"r", b"t"
_NUMBER = struct.Struct(">q")
#: A subscription begins with its request's number and timestamp.
_SUBSCRIPTION = struct.Struct(">qq")
#: The number of a key's latest reply, and when that left it without a result, or END if it has one.
_LATEST = struct.Struct(">qq")
#: In milliseconds, what a key without a result is kept beyond need, in case the wall clock is set meanwhile.
_MARGIN = 60_000
_MAX_EXPIRED_AT_ONCE = 10_000


class Request(NamedTuple):
    action: int
    key: bytes
    #: It rises with each update of a left row.
    number: int
    row: bytes | None


class Reply(NamedTuple):
    number: int
    #: None if the key has no result, whatever the right row is.
    left: bytes | None
    right: bytes | None


class Side(NamedTuple):
    keys: Serde[Any]
    values: Serde[Any]


@dataclass(frozen=True)
class ForeignJoin:
    left: Side
    right: Side
    #: Whether a left row without a match has a result.
    keeps_left: bool
    #: By left key, the foreign key. By foreign key, the subscriptions and the right row.
    foreign_keys: StoreSpec
    subscriptions: StoreSpec
    right_rows: StoreSpec
    #: By left key, the number of its latest reply.
    latest: StoreSpec

    def request(self, finder: Callable[[Step], Function], step: Step, forward: Forward) -> Forward:
        """`finder` makes the function from a left key and row to the foreign key."""
        store, context, find = step.store(self.foreign_keys), step.context, finder(step)
        encode_key, encode = step.encoder(self.left.keys, "key"), step.encoder(self.left.values, "value")
        encode_foreign = step.encoder(self.right.keys, "key")
        number = _NUMBER.unpack(found)[0] if (found := store.get(_OWN)) else 0

        def process(key: Any, value: Any, timestamp: int) -> None:
            nonlocal number
            if key is None:
                return step.skip("null key")
            own = encode_key(key)
            entry, row, new = store.get(_ROW + own), None, None
            if value is not None:
                row = encode(value)  # first, as the function may change it
                new = None if (foreign := find(key, value)) is None else encode_foreign(foreign)
            elif entry is None:
                return None
            old = entry[1:] if entry else None
            # At least once, a crash can lose the counter but not its requests. The clock still passes them.
            number = max(number + 1, context.now_ms() << 16)
            store.put(_OWN, _NUMBER.pack(number))
            if row is None:
                store.delete(_ROW + own)
            elif entry is None or new != old:
                store.put(_ROW + own, b"" if new is None else b"\1" + new)
            if new is None:
                if row is not None and not self.keeps_left:
                    step.skip("null foreign key")
                last = Request(FINISH, own, number, row if self.keeps_left else None)
                return forward(own if old is None else old, last, timestamp)
            if old not in (None, new):
                forward(old, Request(MOVE, own, number, None), timestamp)
            return forward(new, Request(SUBSCRIBE, own, number, row), timestamp)

        return process

    def serialize_right(self, step: Step, forward: Forward) -> Forward:
        encode_key, encode = step.encoder(self.right.keys, "key"), step.encoder(self.right.values, "value")

        def process(key: Any, value: Any, timestamp: int) -> None:
            if key is None:
                return step.skip("null key")
            return forward(encode_key(key), None if value is None else encode(value), timestamp)

        return process

    def subscribe(self, step: Step, forward: Forward) -> Forward:
        store = step.store(self.subscriptions)

        def process(foreign: bytes, request: Request, timestamp: int) -> None:
            action, key, number, row = request
            if action == SUBSCRIBE:
                store.put(row_prefix(foreign) + key, _SUBSCRIPTION.pack(number, timestamp) + (row or b""))
            elif store.get(entry := row_prefix(foreign) + key) is not None:
                store.delete(entry)
            if action != MOVE:
                forward(foreign, request, timestamp)

        return process

    def reply(self, step: Step, forward: Forward) -> Forward:
        rows, context = step.store(self.right_rows), step.context

        def process(foreign: bytes, request: Request, timestamp: int) -> None:
            action, key, number, row = request
            if action == FINISH or (found := rows.get(_ROW + foreign)) is None:
                return forward(key, Reply(number, row, None), timestamp)
            if timestamp < (since := ROW_TIME.unpack_from(found)[0]) <= context.horizon:
                timestamp = since
            return forward(key, Reply(number, row, found[ROW_TIME.size :]), timestamp)

        return process

    def update_right(self, step: Step, forward: Forward) -> Forward:
        """Store a right row, and reply to its subscriptions, over as many commits as that takes."""
        rows, subscriptions, context = (
            step.store(self.right_rows),
            step.store(self.subscriptions),
            step.context,
        )

        def reply_to_all(
            prefix: bytes, start: bytes, row: bytes | None, at: int, mark: bytes
        ) -> Iterator[None]:
            for number, (entry, stored) in enumerate(subscriptions.scan(start, _after(prefix))):
                if number:
                    rows.put(_OWN + prefix, mark + entry)
                    yield
                request, since = _SUBSCRIPTION.unpack_from(stored)
                reply = Reply(request, stored[_SUBSCRIPTION.size :], row)
                # If the log refuses a reply, the failure policy applies to it alone, as to a timer's output.
                rows.firing = context.on_output is not None
                forward(entry[len(prefix) :], reply, since if at < since <= context.horizon else at)
                rows.firing = False
            if rows.get(_OWN + prefix) is not None:
                rows.delete(_OWN + prefix)

        def process(foreign: bytes, row: bytes | None, timestamp: int) -> None:
            prefix, mark = row_prefix(foreign), _NUMBER.pack(context.event.offset if context.event else -1)
            # The record comes again if the task is restarted before all its replies are committed. Other
            # senders' records may then come first, so each key has its own entry.
            progress = rows.get(_OWN + prefix)
            start = progress[len(mark) :] if progress and progress.startswith(mark) else prefix
            if row is not None:
                rows.put(_ROW + foreign, ROW_TIME.pack(timestamp) + row)
            elif rows.get(_ROW + foreign) is not None:
                rows.delete(_ROW + foreign)
            elif not progress:
                return
            step.unfinished.append(reply_to_all(prefix, start, row, timestamp, mark))

        return process

    def resolve(self, joiner: Function, step: Step, forward: Forward) -> Forward:
        store, context = step.store(self.latest), step.context
        timers, started = TimerQueue(store, _TIMER), context.now_ms()
        decode_key, decode_left, decode_right = map(state_decoder, (*self.left, self.right.values))

        def process(key: bytes, reply: Reply, timestamp: int) -> None:
            number, left, right = reply
            found = store.get(_ROW + key)
            latest, absent_since = _LATEST.unpack(found) if found else (number, None)
            if number < latest:
                return
            result = None
            if left is not None and (right is not None or self.keeps_left):
                result = joiner(decode_left(left), None if right is None else decode_right(right))
            since = context.now_ms() if result is None else END
            if absent_since not in (None, END):
                timers.remove(absent_since, key)
            if result is None:
                timers.add(since, key)
            store.put(_ROW + key, _LATEST.pack(number, since))
            if result is not None or absent_since == END:
                forward(decode_key(key), result, timestamp)

        def expire(now: int, _: int) -> float:
            """Forget the keys without a result, once the log has confirmed that no older reply can come."""
            # The end of a run confirms nothing, and an earlier owner's clock may have been behind.
            confirmed = context.complete_until - _MARGIN
            until = int(confirmed) if started <= confirmed < math.inf else -1
            for done, (time, key) in enumerate(timers.peek_due(until), 1):
                store.delete(_ROW + key)
                timers.remove(time, key)
                if done == _MAX_EXPIRED_AT_ONCE:
                    context.behind, store.firing = True, False
                    break
            due = max(timers.next_due, started) + _MARGIN
            context.awaits_idle |= now >= due
            return due

        step.ticks.append(expire)
        return process


def _after(prefix: bytes) -> bytes:
    """The least key after all those that begin with `prefix`."""
    kept = prefix.rstrip(b"\xff")
    return kept[:-1] + bytes([kept[-1] + 1])
