"""Decompresses a batch's records within a limit, since a megabyte of zstd can stand for gigabytes."""

import mmap
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cramjam

#: A batch may be as large as the memory budget. A small budget still allows this much.
MIN_LIMIT = 64 << 20
#: Nearly every batch fits a buffer of this size, which each thread keeps.
_USUAL_BYTES = 1 << 20
#: Java's snappy puts this and two version numbers before its blocks, and a length before each.
_SNAPPY_MAGIC, _SNAPPY_BLOCKS_AT = b"\x82SNAPPY\x00", 16
#: What cramjam says when its output does not fit.
_FULL = "failed to write whole buffer"


class TooLargeError(Exception):
    pass


class _Usual(threading.local):
    def __init__(self) -> None:
        self.buffer = memoryview(mmap.mmap(-1, _USUAL_BYTES, access=mmap.ACCESS_COPY))


_usual = _Usual()


def decompress(limit: int, compression: int, data: bytes) -> memoryview:
    """The result is valid until this thread's next call. Raises TooLargeError beyond `limit` bytes."""
    if not (into := _DECOMPRESS_INTO.get(compression)):
        raise ValueError(f"its compression has the unknown number {compression}")
    with suppress(TooLargeError):
        return _fill(_usual.buffer, into, data)
    # Mapped pages take memory only once they are written.
    return _fill(memoryview(mmap.mmap(-1, limit, access=mmap.ACCESS_COPY)), into, data)


def _fill(buffer: memoryview, into: Callable[[bytes, Any], int], data: bytes) -> memoryview:
    try:
        return buffer[: into(data, buffer)]
    except cramjam.DecompressionError as error:
        raise (TooLargeError if _FULL in str(error) else ValueError)(str(error)) from None


def _snappy_into(data: bytes, buffer: memoryview) -> int:
    if not data.startswith(_SNAPPY_MAGIC):
        return _snappy_block_into(data, buffer)
    at, size = _SNAPPY_BLOCKS_AT, 0
    while at < len(data):
        start, at = at + 4, at + 4 + int.from_bytes(data[at : at + 4])
        size += _snappy_block_into(data[start:at], buffer[size:])
    return size


def _snappy_block_into(block: bytes, buffer: memoryview) -> int:
    if cramjam.snappy.decompress_raw_len(block) > len(buffer):
        raise TooLargeError
    return cramjam.snappy.decompress_raw_into(block, buffer)


_DECOMPRESS_INTO: dict[int, Callable[[bytes, Any], int]] = {
    1: cramjam.gzip.decompress_into,
    2: _snappy_into,
    3: cramjam.lz4.decompress_into,
    4: cramjam.zstd.decompress_into,
}
