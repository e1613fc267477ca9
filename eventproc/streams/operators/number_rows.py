"""Shortcuts for the rows of counts and sums: one `struct` call reads or writes the whole row.

A row is a timestamp, the byte 1 if it is `flagged`, and a value. Each function here is given the general
reader or writer, and returns a faster one if the values are numbers of a fixed size. What does not fit still
goes to the general one, which has the errors for it.
"""

import struct
from collections.abc import Callable
from typing import Any

from eventproc.model.serde import Serde
from eventproc.model.serde_forms import number_format

#: From a row to its timestamp and its value, and back.
RowReader = Callable[[bytes], tuple[int, Any]]
RowWriter = Callable[[int, Any], bytes]


def faster_reader(read: RowReader, values: Serde[Any], *, flagged: bool = False) -> RowReader:
    if (number := number_format(values)) is None:
        return read
    unpack = struct.Struct(f">qx{number}" if flagged else f">q{number}").unpack

    def read_number(row: bytes) -> tuple[int, Any]:
        try:
            return unpack(row)
        except struct.error:
            return read(row)

    return read_number


def faster_writer(write: RowWriter, values: Serde[Any], *, flagged: bool = False) -> RowWriter:
    if (number := number_format(values)) is None:
        return write
    pack = struct.Struct(f">q?{number}" if flagged else f">q{number}").pack

    def write_number(timestamp: int, value: Any) -> bytes:
        try:
            return pack(timestamp, True, value) if flagged else pack(timestamp, value)
        except Exception:
            return write(timestamp, value)

    return write_number
