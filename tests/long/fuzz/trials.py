"""One seed's inputs for the codecs. Each function returns what a codec makes of them."""

import asyncio
import ctypes
import random
import zlib
from contextlib import suppress
from functools import partial

from eventproc.logs.buffers import Buffers
from eventproc.logs.kafka.decompression import TooLargeError, decompress
from eventproc.model.events import make_event
from tests.support import batches

READER = Buffers(1 << 20).open("t", 0, 0, asyncio.Event())
DECOMPRESS = partial(decompress, 2 << 20)
_EXTREMES = [0, 1, -1, -2, 127, 2**31 - 1, 2**31, -(2**31), 2**32, 2**62, 2**63 - 1, -(2**63)]
#: Where a header's numbers are, and their sizes.
_NUMBERS = [(0, 8), (8, 4), (12, 4), (16, 1), (22, 1), (23, 4), (27, 8), (35, 8), (43, 8), (57, 4)]


def damaged(rng, batch):
    """Mostly with a right CRC, or nothing behind that check would be tested."""
    data = bytearray(batch)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randint(61, max(61, len(data) - 1))
        match rng.randrange(8):
            case 0:
                at, size = rng.choice(_NUMBERS)
                data[at : at + size] = (rng.choice(_EXTREMES) % 256**size).to_bytes(size)
            case 1:
                data[at : at + 1] = batches.varint(rng.choice(_EXTREMES))
            case 2:
                data[at:at] = b"\xff" * rng.randint(1, 12)
            case 3:
                del data[at : at + rng.choice([1, 3, 1000])]
            case 4:
                del data[rng.randint(21, len(data)) :]
            case 5:  # a marker whose key may be too short to have a type
                marker = batches.record(0, key=bytes(rng.randrange(5)), value=rng.choice([None, b""]))
                data[22:23], data[57:] = b"\x30", (1).to_bytes(4) + marker
            case _:
                data[at : at + 1] = rng.randbytes(1)
    return batches.sealed(data) if rng.random() < 0.9 else bytes(data)


def reply(seed):
    rng = random.Random(seed)
    log = batches.RandomLog(rng, rng.randint(1, 6))
    data = [batch for batch, _ in log.batches]
    if rng.random() < 0.9:
        data[n] = damaged(rng, data[n := rng.randrange(len(data))])
    joined = b"".join(data)
    if rng.random() < 0.1:
        joined = joined[: rng.randrange(len(joined))]
    aborted = sorted(log.fetch(0, 0)[1], key=lambda transaction: -transaction[1])
    return joined, aborted, max(0, log.end - rng.choice([3, 1000]))


def read(codec, data, aborted, offset, max_bytes, decompress=DECOMPRESS):
    """Each run with its events, and "damaged" at the end if the codec refuses a batch."""
    found, at, aborted, aborting = [], 0, list(aborted), set()
    try:
        while True:
            run = codec.read_run(data, at, offset, max_bytes, aborted, aborting, decompress)
            kept, _, end, next_offset, _, count, _, _, _ = run
            if end == at:
                return found
            records, events = codec.Records(kept, count, offset, READER), []
            while more := records.take(3):
                events += map(batches.fields, more)
            found.append((run[:6], run[7:], sorted(aborting), events))  # not the number of headers
            at, offset = end, next_offset
    except (ValueError, TooLargeError):
        return [*found, "damaged"]


def read_unchecked(codec, data):
    """The compiled `Records` must be safe by itself, with bytes that `read_run` has not seen."""
    with suppress(ValueError):
        codec.Records(data, 1, 0, READER).take(1000)


def outgoing(seed):
    rng = random.Random(seed)

    def event():
        names = rng.choices(["a", "", "né", "n" * 70], k=rng.choice([0, 0, 1, 3]))
        headers = rng.choice([list, tuple])((name, batches.random_bytes(rng)) for name in names)
        timestamp = rng.choice([None, None, 0, 1_700_000_000_000, rng.randrange(2**47)])
        body = rng.choice([batches.random_bytes(rng)] * 20 + [bytes(20_000), bytearray(b"x")])
        return make_event(body, batches.random_bytes(rng), None, timestamp, headers, None)

    sends = [[event() for _ in range(rng.choice([1, 2, 20]))] for _ in range(rng.randint(1, 3))]
    parts = [(events, rng.randrange(len(events)), rng.randrange(2**41)) for events in sends]
    identity = rng.choice([-1, 2**62]), rng.choice([0, 32767]), rng.choice([0, 2**31 - 1])
    return parts, rng.choice([1, rng.randrange(70, 600), 1 << 20]), *identity, rng.random() < 0.5


def place(codec, arguments):
    events, _, now = arguments[0][0]
    hash_of = codec.murmur2 if now % 3 else zlib.crc32
    numbers = codec.partitions(events, now % 1000 + 1, hash_of, lambda key: 300 if key is None else -7)
    return numbers, codec.by_partition(events, numbers), codec.size_of(events)


def compare(reference, compiled, seed):
    """Raises AssertionError if the codecs differ. Returns whether they found the reply damaged."""
    data, aborted, offset = reply(seed)
    # Bytes have a spare byte at their end, in which AddressSanitizer would see no overrun.
    exact = (ctypes.c_ubyte * len(data)).from_buffer_copy(data)
    # One batch at a time, as the compiled codec finds a damaged record before the reference does.
    outcome = read(compiled, exact, aborted, offset, 0)
    assert outcome == read(reference, data, aborted, offset, 0), f"seed {seed} is read differently"
    joined = read(compiled, exact, aborted, offset, 1 << 20)
    assert _events(joined) >= _events(outcome), f"seed {seed} loses events in one run"
    if "damaged" not in outcome:
        assert joined == read(reference, data, aborted, offset, 1 << 20), f"seed {seed} is joined differently"
    read_unchecked(compiled, data)
    arguments = outgoing(seed)
    assert compiled.encode_batch(*arguments) == reference.encode_batch(*arguments), f"seed {seed}: encoding"
    assert place(compiled, arguments) == place(reference, arguments), f"seed {seed}: partitions"
    assert compiled.murmur2(key := data[-(seed % 80) :]) == reference.murmur2(key), f"seed {seed}: hash"
    return "damaged" in outcome


def _events(outcome):
    return {event for run in outcome for event in ([run] if run == "damaged" else run[-1])}
