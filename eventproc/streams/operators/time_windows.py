"""Aggregates over windows of a fixed size: tumbling and hopping, and what sliding windows share with them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from eventproc.model.plain_data import Windowed
from eventproc.streams.engine.step import Step
from eventproc.streams.operators.late import LateChannel, reporter
from eventproc.streams.operators.tables import Adder
from eventproc.streams.operators.window_clock import Hold, TimerAction, WindowClock
from eventproc.streams.operators.window_rows import CLOSING, EXPIRING, WindowCodec
from eventproc.streams.planning.graph import StoreSpec
from eventproc.streams.records import Forward
from eventproc.streams.state.timer_queue import time_bytes
from eventproc.streams.windows import WindowTimeouts


@dataclass(frozen=True)
class WindowAggregation:
    store: StoreSpec
    codec: WindowCodec
    timeouts: WindowTimeouts
    add: Adder
    #: For windows that overlap: takes a value, and returns a function that gives it to each of them.
    copier: Callable[[Any], Callable[[], Any]]
    #: Whether a window is emitted once, when it closes, instead of on every update.
    final: bool
    late: LateChannel | None


def tumbling(spec: WindowAggregation, step: Step, forward: Forward) -> Forward:
    """Like `hopping` with one window per record, inlined for speed."""
    store, (prefix_of, write) = step.store(spec.store), spec.codec.writers(step)
    clock, close_at = closing_clock(spec, step, forward, store.get, lambda _, row_key: store.delete(row_key))
    report = reporter(spec.late, step)
    get, put, advance, read = store.get, store.put, clock.advance, spec.codec.read_row
    size, add, final = spec.codec.shape.size, spec.add, spec.final
    new = tuple.__new__  # which skips Windowed's slower constructor
    start, end, suffix = 0, 0, b""

    def process(key: Any, value: Any, timestamp: int) -> None:
        nonlocal start, end, suffix
        if key is None or value is None:
            return step.skip("null key" if key is None else "null value")
        if not start <= timestamp < end:
            start = timestamp - timestamp % size
            end, suffix = start + size, time_bytes(start)
        if end <= advance(timestamp):
            return report("late", key, value, timestamp)
        if (row := get(row_key := prefix_of(key) + suffix)) is None:
            close_at(end, row_key)
            total = add(key, value, None)
        else:
            latest, total = read(row)
            total = add(key, value, total)
            if latest > timestamp:
                timestamp = latest
        put(row_key, write(timestamp, total))
        return None if final else forward(new(Windowed, (key, start, end)), total, timestamp)

    return process


def hopping(spec: WindowAggregation, step: Step, forward: Forward) -> Forward:
    store, (prefix_of, write) = step.store(spec.store), spec.codec.writers(step)
    clock, close_at = closing_clock(spec, step, forward, store.get, lambda _, row_key: store.delete(row_key))
    report = reporter(spec.late, step)
    size, hop = spec.codec.shape.size, spec.codec.shape.advance or spec.codec.shape.size

    def first_open(time: int) -> int:
        """Return the start of the earliest window that ends after `time`, but not before the epoch."""
        return max(0, time - size + hop) // hop * hop

    def process(key: Any, value: Any, timestamp: int) -> None:
        if key is None or value is None:
            return step.skip("null key" if key is None else "null value")
        prefix, first = prefix_of(key), first_open(max(timestamp, clock.advance(timestamp)))
        if first > timestamp:
            return report("late", key, value, timestamp)
        if first > first_open(timestamp):
            report("partly late", key, value, timestamp)
        own_value = spec.copier(value)
        for start in range(first, timestamp + 1, hop):
            if (row := store.get(row_key := prefix + time_bytes(start))) is None:
                close_at(start + size, row_key)
            latest, total = (timestamp, None) if row is None else spec.codec.read_row(row)
            latest, total = max(latest, timestamp), spec.add(key, own_value(), total)
            store.put(row_key, write(latest, total))
            if not spec.final:
                forward(Windowed(key, start, start + size), total, latest)
        return None

    return process


def closing_clock(
    spec: WindowAggregation,
    step: Step,
    forward: Forward,
    get: Callable[[bytes], bytes | None],
    delete: TimerAction,
    min_retention: int = 0,
) -> tuple[WindowClock, TimerAction]:
    """Return the step's clock, and a function that schedules a row's window to close at a time.

    `get` reads a row. `delete` takes the time at which a row's window has closed, and the row's key.
    """
    retention = max(spec.timeouts.retention, min_retention)

    def close(time: int, row_key: bytes) -> None:
        if spec.final and (row := get(row_key)) is not None:
            window, total, latest = spec.codec.read(row_key, row)
            if total is not None:
                forward(window, total, latest)
        (expire if retention else delete)(time, row_key)

    shape = spec.codec.shape
    hold = Hold(shape.size + 1) if shape.kind == "sliding" else Hold(shape.size, shape.advance or shape.size)
    clock = WindowClock(step, step.store(spec.store), spec.timeouts, hold=hold if spec.final else None)
    if spec.final or spec.timeouts.idle_timeout is not None:
        close_at = clock.new_queue(CLOSING, close)
    else:  # closing would only set a second timer, so the first waits out the retention instead
        # Other kinds of window are readable for exactly their retention.
        new_queue = clock.new_expiry_queue if shape.kind == "sliding" else clock.new_queue
        close_at = new_queue(CLOSING, delete, retention)
    expire = clock.new_queue(EXPIRING, delete, retention)
    return clock, close_at
