"""Where the fields of a record batch are: https://kafka.apache.org/documentation/#recordbatch"""

from collections.abc import Iterator
from struct import Struct

#: The base offset, and the length of the rest.
FRAME = Struct(">qi")
#: Base offset, leader epoch, CRC, attributes, last offset delta, first and highest timestamp, producer id,
#: and the number of records.
HEADER = Struct(">q4xixIhiqqq6xi")
#: The length counts from the leader epoch, and the CRC from the attributes.
LENGTH_AT, EPOCH_AT, MAGIC_AT, CRC_AT, ATTRIBUTES_AT, COUNT_AT, RECORDS_AT = 8, 12, 16, 17, 21, 57, 61
#: Bits of the attributes.
COMPRESSION, APPEND_TIME, TRANSACTIONAL, CONTROL = 0x07, 0x08, 0x10, 0x20


def batches_in(run: bytes) -> Iterator[bytes]:
    at = 0
    while at < len(run):
        start, at = at, at + FRAME.size + FRAME.unpack_from(run, at)[1]
        yield run[start:at]


def timestamp_of(flags: int, first_time: int, max_time: int) -> int:
    """The timestamp of a batch's first record, given those fields of its header."""
    return max_time if flags & APPEND_TIME else first_time


def with_records(header: bytes | bytearray, records: bytes | memoryview, compression: int = 0) -> bytes:
    """A batch with other records, which have this compression. Its CRC is not brought up to date."""
    head = bytearray(header[:RECORDS_AT])
    head[LENGTH_AT:EPOCH_AT] = (RECORDS_AT - EPOCH_AT + len(records)).to_bytes(4)
    head[ATTRIBUTES_AT + 1] = head[ATTRIBUTES_AT + 1] & ~COMPRESSION | compression
    return b"".join((head, records))
