"""The events that every suite uses. Peers' virtualenvs import this, so it needs only the standard library."""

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
