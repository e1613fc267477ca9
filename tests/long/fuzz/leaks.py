"""Runs the compiled codec again and again, through its errors too, and measures what it keeps."""

import gc
import sys
import tracemalloc
from contextlib import suppress

from eventproc import ConfigurationError, EventData
from eventproc.model.events import make_event
from tests.long.fuzz import trials

_clear_caches = getattr(sys, "_clear_internal_caches", sys._clear_type_cache)
#: Each is refused at another point of the encoding.
WRONG_EVENTS = [
    object(),
    make_event(b"", b"", None, "noon", (), None),
    make_event(b"", b"", None, 2**70, (), None),
    make_event("text", b"", None, None, (), None),
    make_event(b"", 5, None, None, (), None),
    make_event(b"", b"", None, None, 5, None),
    make_event(b"", b"", None, None, [("name", 5)], None),
    make_event(b"", b"", None, None, [("\ud800", b"")], None),
]


def use(codec, seed):
    reply, outgoing = trials.reply(seed), trials.outgoing(seed)
    wrong_event = WRONG_EVENTS[seed % len(WRONG_EVENTS)]
    trials.read(codec, *reply, 1 << 20)
    trials.read_unchecked(codec, reply[0])
    codec.encode_batch(*outgoing)
    trials.place(codec, outgoing)
    with suppress(TypeError, AttributeError):
        codec.partitions([wrong_event], 3, codec.murmur2, str)
    with suppress(TypeError, AttributeError):
        codec.size_of([wrong_event])
    key = [reply[0], None, "text", 5][seed % 4]
    for unnamed, named in ([key], {}), ([], {"key": key}), ([], {"timestamp": key}):
        with suppress(ConfigurationError):
            EventData(reply[0], *unnamed, **named)
    with suppress(TypeError, ValueError):
        codec.by_partition(outgoing[0], [1000, []])
    with suppress(TypeError, ValueError, AttributeError, OverflowError):
        codec.encode_batch([([wrong_event], 0, 0)], *outgoing[1:])


def growth(codec, seeds, use=use):
    """The bytes that stay allocated, and the references to shared objects that are gained or lost."""

    def state(seeds):
        for seed in seeds:
            use(codec, seed)  # new inputs, so that a leaked reference to one keeps memory
        gc.collect()
        _clear_caches()  # they keep the names that C code has looked up
        return tracemalloc.get_traced_memory()[0], list(map(sys.getrefcount, shared))

    shared = [None, (), b"", make_event, trials.READER.origin, *WRONG_EVENTS]
    tracemalloc.start()
    try:
        before = state(seeds[:50])
        after = state(seeds)
    finally:
        tracemalloc.stop()
    return after[0] - before[0], max(abs(a - b) for a, b in zip(after[1], before[1], strict=True))


def is_noise(kept_bytes, references):
    """Python's own caches vary by this much, however long the run."""
    return kept_bytes < 3000 and references < 30
