"""Joins two streams within a window.

Each side has a store with a row per record, keyed by the record's key, its timestamp and a serial number. A
row's first byte says whether the record is still to be emitted as unmatched when its window closes.
"""

import struct
from dataclasses import dataclass
from functools import partial
from typing import Any

from eventproc.model.copies import copier, sharer
from eventproc.model.serde import Serde
from eventproc.model.serde_forms import state_decoder
from eventproc.streams.engine.step import Step
from eventproc.streams.operators.late import LateChannel, reporter
from eventproc.streams.operators.stateless import Function
from eventproc.streams.operators.window_clock import Hold, WindowClock
from eventproc.streams.operators.window_rows import CLOSING, EXPIRING, prefix_encoder, record_key_of
from eventproc.streams.planning.graph import StoreSpec
from eventproc.streams.planning.sharing import needs_copies
from eventproc.streams.records import Forward
from eventproc.streams.state.recent_rows import RecentRows
from eventproc.streams.state.store import Store
from eventproc.streams.state.timer_groups import members_from
from eventproc.streams.state.timer_queue import TIME_BIAS, time_at, time_bytes
from eventproc.streams.windows import WindowTimeouts

_UNMATCHED, _EMITTED = b"?", b"."
#: A row's key ends with the timestamp and the serial.
_SUFFIX = struct.Struct(">QQ")
_SUFFIX_BYTES, _pack_suffix = _SUFFIX.size, _SUFFIX.pack
#: Each store holds its side's clock. The left one also holds the clock of both sides, and the last serial.
_SHARED_CLOCK, _SERIAL = b"\1", b"\2"


@dataclass(frozen=True)
class JoinSide:
    spec: StoreSpec
    value_serde: Serde[Any]
    #: How many milliseconds later than a record of this side its match may be.
    after: int
    #: Whether a record with no match has a result.
    keeps_unmatched: bool
    late: LateChannel


def tag_side(side: int, _: Step, forward: Forward) -> Forward:
    """Tag each value with its side, so that the join can tell its inputs apart even in a self-join."""
    if isinstance(forward, StreamJoin):  # nothing is in between, so it needs no tag
        return forward.inputs[side]
    return lambda key, value, timestamp: forward(key, (side, value), timestamp)


class StreamJoin:
    def __init__(
        self,
        sides: tuple[JoinSide, JoinSide],
        key_serde: Serde[Any],
        timeouts: WindowTimeouts,
        joiner: Function,
        step: Step,
        forward: Forward,
    ) -> None:
        self._sides, self._joiner, self._step, self._forward = sides, joiner, step, forward
        self._prefix_of = prefix_encoder(step.encoder(key_serde, "key"))
        self._encoders = [step.encoder(each.value_serde, "value") for each in sides]
        self._copier = copier if needs_copies(joiner) else sharer
        self._reporters = [reporter(each.late, step) for each in sides]
        self._decode_key = state_decoder(key_serde)
        self._decoders = [state_decoder(each.value_serde) for each in sides]
        self._stores = stores = [step.store(each.spec) for each in sides]
        waits = [each.after + 1 for each in sides if each.keeps_unmatched]
        hold = Hold(max(waits)) if waits else None
        self._clock = WindowClock(step, stores[0], timeouts, _SHARED_CLOCK, hold=hold)
        self._close_at = self._clock.new_queue(
            CLOSING, lambda _, item: self._emit_unmatched(item[0], item[1:])
        )
        # As in Kafka Streams, a side's records expire by that side's own watermark, a whole window after
        # their timestamp. But they never expire while a match can still arrive on time.
        self._retention = [max(sides[0].after + sides[1].after, each.after + 1) for each in sides]
        # Expiry waits for closing. Otherwise it would emit unmatched records, in the order of their groups.
        self._clocks = [WindowClock(step, stores[n], timeouts, parent=n, after=self._clock) for n in (0, 1)]
        self._rows = [_recent_rows(*each) for each in zip(stores, self._clocks, strict=True)]
        self._expire = [
            self._clocks[n].new_expiry_queue(
                EXPIRING,
                partial(self._delete, n) if sides[n].keeps_unmatched else rows.expire,
                self._retention[n],
            )
            for n, rows in enumerate(self._rows)
        ]
        step.context.before_commit += [rows.trim for rows in self._rows]
        self._serial = self._saved = time_at(stores[0].get(_SERIAL) or time_bytes(0))
        step.context.before_commit.append(self._save)
        self.inputs = self._input(0), self._input(1)

    def __call__(self, key: Any, tagged: tuple[int, Any], timestamp: int) -> None:
        self.inputs[tagged[0]](key, tagged[1], timestamp)

    def _input(self, side: int) -> Forward:
        """Return the function for one side's records. It has at hand all that depends on the side."""
        after, before = self._sides[side].after, self._sides[1 - side].after
        keeps_unmatched = self._sides[side].keeps_unmatched
        rows, other_rows = self._rows[side], self._rows[1 - side]
        clock, own_clock, other_clock = self._clock, self._clocks[side], self._clocks[1 - side]
        retention, other_retention = self._retention[side], self._retention[1 - side]
        prefix_of, encode, decode = self._prefix_of, self._encoders[side], self._decoders[1 - side]
        expire, copier, joiner, forward = self._expire[side], self._copier, self._joiner, self._forward

        def process(key: Any, value: Any, timestamp: int) -> None:
            if value is None:
                return self._step.skip("null value")
            if key is None:
                if keeps_unmatched:
                    return self._emit_alone(side, None, value, timestamp)
                return self._step.skip("null key")
            is_open = timestamp + after >= clock.advance(timestamp)
            is_kept = timestamp + retention > own_clock.advance(timestamp)
            prefix, data = prefix_of(key), encode(value)
            first, oldest_kept = timestamp - before, other_clock.watermark - other_retention + 1
            if not (is_open and is_kept) or first < oldest_kept:
                self._reporters[side]("late", key, value, timestamp)

            unmatched, own_value = keeps_unmatched, None
            low = first if first > oldest_kept else oldest_kept
            for time, row_key, row in other_rows.between(prefix, low, timestamp + after + 1):
                unmatched, own_value = False, own_value or copier(value)
                if row[:1] == _UNMATCHED:
                    other_rows.replace(row_key, _EMITTED + row[1:])
                match = decode(row[1:])
                result = joiner(match, own_value()) if side else joiner(own_value(), match)
                forward(key, result, time if time > timestamp else timestamp)
            if unmatched and not (is_open and is_kept):
                unmatched = False
                self._emit_alone(side, key, value, timestamp)
            if is_kept:
                self._serial += 1
                row_key = prefix + _pack_suffix(timestamp + TIME_BIAS, self._serial + TIME_BIAS)
                expire(timestamp, row_key)
                if unmatched:
                    self._close_at(timestamp + after + 1, bytes([side]) + row_key)
                rows.add(prefix, timestamp, row_key, (_UNMATCHED if unmatched else _EMITTED) + data)
            return None

        return process

    def _emit_alone(self, side: int, key: Any, value: Any, timestamp: int) -> None:
        self._forward(key, self._joiner(None, value) if side else self._joiner(value, None), timestamp)

    def _emit_unmatched(self, side: int, row_key: bytes) -> None:
        """Emit a record with None, unless it has had a result already."""
        row = self._rows[side].get(row_key)
        if row is not None and row[:1] == _UNMATCHED:
            self._rows[side].replace(row_key, _EMITTED + row[1:])
            key, value = self._decode_key(record_key_of(row_key)), self._decoders[side](row[1:])
            self._emit_alone(side, key, value, time_at(row_key, -_SUFFIX_BYTES))

    def _delete(self, side: int, timestamp: int, row_key: bytes) -> None:
        # Its closing timer may be lagging, since that follows the clock of both sides.
        if self._clock.next_close <= timestamp + self._sides[side].after + 1:
            self._emit_unmatched(side, row_key)
        self._rows[side].expire(timestamp, row_key)

    def _save(self) -> None:
        if self._serial != self._saved:
            self._saved = self._serial
            self._stores[0].put(_SERIAL, time_bytes(self._serial))


def _recent_rows(store: Store, clock: WindowClock) -> RecentRows:
    since = clock.stored_until + 1
    return RecentRows(store, _SUFFIX_BYTES, since, members_from(store, EXPIRING, since))
