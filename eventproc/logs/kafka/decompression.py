"""Decompresses a batch's records within a limit, since a megabyte of zstd can stand for gigabytes."""

import mmap
import threading
from collections.abc import Callable
from typing import Any

import cramjam
import zstandard

#: A batch may be as large as the memory budget. A small budget still allows this much.
MIN_LIMIT = 64 << 20
#: Nearly every batch fits a buffer of this size, which each thread keeps.
_USUAL_BYTES = 1 << 20
#: Other batches get one this many times as large, until they fit. The limit may be more than can be mapped.
_GROWTH = 16
#: Java's snappy puts this and two version numbers before its blocks, and a length before each.
_SNAPPY_MAGIC, _SNAPPY_BLOCKS_AT = b"\x82SNAPPY\x00", 16
#: What cramjam says when its output does not fit.
_FULL = "failed to write whole buffer"


class TooLargeError(Exception):
    pass


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.buffer = _mapped(_USUAL_BYTES)
        #: Unlike cramjam's, it keeps its tables from batch to batch, which saves a fifth of the time.
        self.zstd = zstandard.ZstdDecompressor()


def _mapped(size: int) -> memoryview:
    """Mapped pages take memory only once they are written."""
    return memoryview(mmap.mmap(-1, size, access=mmap.ACCESS_COPY))


_own = _PerThread()


def decompress(limit: int, compression: int, data: bytes) -> memoryview:
    """The result is valid until this thread's next call. Raises TooLargeError from `limit` bytes on."""
    if not (into := _DECOMPRESS_INTO.get(compression)):
        raise ValueError(f"its compression has the unknown number {compression}")
    buffer = _own.buffer
    while True:
        try:
            if (size := into(data, buffer)) < len(buffer):
                return buffer[:size]
        except (cramjam.DecompressionError, zstandard.ZstdError) as error:
            if _FULL not in str(error):
                raise ValueError(str(error)) from None
        if len(buffer) >= limit:
            raise TooLargeError
        buffer = _mapped(min(limit, _GROWTH * len(buffer)))


def _zstd_into(data: bytes, buffer: memoryview) -> int:
    return _own.zstd.stream_reader(data, read_across_frames=True).readinto(buffer)


def _snappy_into(data: bytes, buffer: memoryview) -> int:
    if not data.startswith(_SNAPPY_MAGIC):
        return _snappy_block_into(data, buffer)
    at, size = _SNAPPY_BLOCKS_AT, 0
    while at < len(data) and size < len(buffer):
        start, at = at + 4, at + 4 + int.from_bytes(data[at : at + 4])
        size += _snappy_block_into(data[start:at], buffer[size:])
    return size


def _snappy_block_into(block: bytes, buffer: memoryview) -> int:
    if cramjam.snappy.decompress_raw_len(block) > len(buffer):
        return len(buffer)
    return cramjam.snappy.decompress_raw_into(block, buffer)


#: Each returns how many bytes it has written, or the buffer's size if that is too small.
_DECOMPRESS_INTO: dict[int, Callable[[bytes, Any], int]] = {
    1: cramjam.gzip.decompress_into,
    2: _snappy_into,
    3: cramjam.lz4.decompress_into,
    4: _zstd_into,
}
