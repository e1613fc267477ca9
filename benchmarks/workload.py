"""The events that every suite uses. Peers' virtualenvs import this, so it needs only the standard library."""

import random
from functools import cache

PARTITIONS = 8
KEYS = 10_000
BODY_BYTES = 100

_ORDER = b'{"id":%9d,"customer":"customer-%05d","amount":%5d,"currency":"EUR","status":"payment-made"}'


def key(number: int) -> bytes:
    return b"customer-%05d" % number


def unique_key(number: int) -> bytes:
    """In no order, since ascending keys would flatter a store on disk. An odd factor keeps them distinct."""
    return b"customer-%016x" % (number * 0x9E3779B97F4A7C15 % (1 << 64))


def body(number: int, keys: int = KEYS) -> bytes:
    """An order in JSON, of exactly BODY_BYTES."""
    return (_ORDER % (number, number % keys, number * 7919 % 100_000)).ljust(BODY_BYTES)


def itemized(number: int, size: int) -> bytes:
    """An order with as many items as fit in `size`. It compresses as JSON does, which padding would not."""
    return (body(number).rstrip()[:-1] + _items(number % 1009, size - BODY_BYTES)).ljust(size)


@cache
def _items(seed: int, room: int) -> bytes:
    rng, item = random.Random(seed), b'{"sku":"%08x","quantity":%d,"cents":%5d,"warehouse":"depot-%02d"}'
    count = (room - 12) // (len(item % (0, 0, 0, 0)) + 1)
    items = [item % tuple(map(rng.randrange, (1 << 32, 10, 100_000, 20))) for _ in range(count)]
    return b',"items":[%s]}' % b",".join(items)


def headers(number: int) -> list[tuple[str, bytes]]:
    """Five, always of the same sizes. Two differ from event to event."""
    return [
        ("traceparent", b"00-%032x-%016x-01" % (number * 7919, number)),
        ("message-id", b"%016x" % number),
        ("content-type", b"application/json"),
        ("event-type", b"payment-made"),
        ("source", b"checkout"),
    ]
