"""The events that every suite uses. Peers' virtualenvs import this, so it needs only the standard library."""

PARTITIONS = 8
KEYS = 10_000
BODY_BYTES = 100

_ORDER = b'{"id":%9d,"customer":"customer-%05d","amount":%5d,"currency":"EUR","status":"payment-made"}'


def key(number: int) -> bytes:
    return b"customer-%05d" % number


def body(number: int) -> bytes:
    """An order in JSON, of exactly BODY_BYTES."""
    return (_ORDER % (number, number % KEYS, number * 7919 % 100_000)).ljust(BODY_BYTES)
