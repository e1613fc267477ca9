"""The reference codec's second half, which turns the records of a run into events."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, dropwhile, islice
from typing import Any, NamedTuple

from aiokafka.record.default_records import DefaultRecordBatch
from aiokafka.record.util import decode_varint

from eventproc.logs.buffers import HEADER_OVERHEAD, PartitionReader
from eventproc.logs.codec import layout
from eventproc.model.events import EventData, RawHeaders, make_event, make_lean_event

#: A lean event decodes its timestamp and headers on demand, so it keeps its whole run alive. Once users
#: hold this many bytes that way, events are built in full.
MAX_PINNED = 16 << 20
#: Lean events would save too little in a smaller run, or with larger events.
_LEAN_FROM, _MAX_LEAN = 2048, 4096
#: The memory that each lean event of a run takes once any one's timestamp or headers are read.
_DETAILS_BYTES = 250
#: A smaller record has too few headers to be worth counting.
_LARGE_RECORD = 4096
_MAX_VARINT_BITS = 70
_DAMAGED = "its records do not match their lengths"


class Records:
    """Builds events only as they are taken, since they are much larger than their bytes."""

    __slots__ = ("_count", "_details", "_from_offset", "_reader", "_records", "_run", "_taken")

    def __init__(self, run: bytes, count: int, from_offset: int, reader: PartitionReader) -> None:
        """`run` and its `count` of records are from `read_run`. Records before `from_offset` are skipped."""
        self._run, self._count, self._from_offset, self._reader = run, count, from_offset, reader
        self._records: Iterator[Any] | None = None
        self._details: _Details | None = None
        self._taken = 0

    def take(self, n: int) -> list[EventData]:
        """Return the next n events, and fewer once all are taken. Raises ValueError for a damaged record."""
        try:
            return self._build(self._records or self._open(), n)
        except Exception:
            # aiokafka also gives up on a header name that is not UTF-8, which would block the partition.
            return self._build(self._read_with(parse_records), n)

    def _open(self) -> Iterator[Any]:
        reader, run = self._reader, self._run
        size = len(run) + (_DETAILS_BYTES + HEADER_OVERHEAD * most_headers(run, 1)) * self._count
        if (
            not reader.wants_details
            and _LEAN_FROM <= len(run) <= self._count * _MAX_LEAN
            and reader.buffers.pinned + size <= MAX_PINNED
        ):
            self._details = _Details(reader, run, size)
        return self._read_with(DefaultRecordBatch)

    def _read_with(self, parse: Callable[[bytes], Iterable[Any]]) -> Iterator[Any]:
        from_offset = self._from_offset
        self._records = dropwhile(lambda r: r.offset < from_offset, _all_records(self._run, parse))
        self._records = islice(self._records, self._taken, None)
        return self._records

    def _build(self, records: Iterator[Any], n: int) -> list[EventData]:
        origin, details = self._reader.origin, self._details
        if details:
            events = [make_lean_event(r.value, r.key, r.offset, origin, details) for r in islice(records, n)]
        else:
            # The garbage collector stops tracking a tuple of headers, but would scan a list again and again.
            events = [
                make_event(
                    r.value, r.key, r.offset, r.timestamp, tuple(r.headers) if r.headers else (), origin
                )
                for r in islice(records, n)
            ]
        self._taken += len(events)
        return events


def _all_records(run: bytes, parse: Callable[[bytes], Iterable[Any]]) -> Iterator[Any]:
    return chain.from_iterable(map(parse, layout.batches_in(run)))


class _Details:
    """Decodes a run again on demand, for its lean events' timestamps and headers. Any thread may use it."""

    __slots__ = ("_found", "_reader", "_run", "_size")

    def __init__(self, reader: PartitionReader, run: bytes, size: int) -> None:
        self._reader, self._run, self._size = reader, run, size
        self._found: dict[int, tuple[int, RawHeaders]] | None = None
        reader.buffers.pinned += size

    def __del__(self) -> None:
        self._reader.buffers.pinned -= self._size

    def of(self, offset: int) -> tuple[int, RawHeaders]:
        if self._found is None:
            self._reader.wants_details = True  # so later runs are read once, in full
            try:
                self._found = self._all(DefaultRecordBatch)
            except UnicodeDecodeError:
                self._found = self._all(parse_records)
        return self._found[offset]

    def peek_timestamp(self, offset: int) -> int:
        try:
            records = _all_records(self._run, DefaultRecordBatch)
            return int(next(r.timestamp for r in records if r.offset == offset))
        except UnicodeDecodeError:
            return self.of(offset)[0]

    def _all(self, parse: Callable[[bytes], Iterable[Any]]) -> dict[int, tuple[int, RawHeaders]]:
        return {r.offset: (r.timestamp, r.headers) for r in _all_records(self._run, parse)}


def most_headers(batch: bytes, count: int) -> int:
    """Of the first record, and the large ones among the first `count`. It leaves damage to the parsers."""
    at, most = layout.RECORDS_AT, 0
    for index in range(count):
        if at >= len(batch):  # aiokafka's decode_varint does not check
            break
        length, field = decode_varint(batch, at)
        at = field + max(length, 0)
        if length > _LARGE_RECORD or not index:
            # The attributes, the timestamp, the offset, the key and the value come before the number.
            for has_bytes in False, False, False, True, True, False:
                if field >= min(at, len(batch)):
                    return most
                number, field = decode_varint(batch, field)
                field += max(number, 0) if has_bytes else 0
            most = max(most, min(number, length // 2))
    return most


class Record(NamedTuple):
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: RawHeaders


def parse_records(batch: bytes) -> Iterator[Record]:
    """Parse an uncompressed batch in Python. Bad bytes in header names become U+FFFD, as in Java."""
    base, _, _, flags, _, first_time, max_time, _, count = layout.HEADER.unpack_from(batch)
    at = layout.RECORDS_AT

    def number() -> int:
        nonlocal at
        value = 0
        for shift in range(0, min(_MAX_VARINT_BITS, 7 * (len(batch) - at)), 7):
            byte, at = batch[at], at + 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return _int64((value % 2**64 >> 1) ^ -(value & 1))
        raise ValueError(_DAMAGED)

    def blob() -> bytes | None:
        nonlocal at
        if (size := number()) < 0:
            return None
        if (at := at + size) > len(batch):
            raise ValueError(_DAMAGED)
        return batch[at - size : at]

    def header() -> tuple[str, bytes | None]:
        if (name := blob()) is None:
            raise ValueError(_DAMAGED)
        return name.decode(errors="replace"), blob()

    for _ in range(count):
        end = number() + at
        number()  # the record's attributes, which are not in use
        created, offset = _int64(first_time + number()), _int64(base + number())
        key, value, header_count = blob(), blob(), number()
        headers = [header() for _ in range(header_count)]
        if header_count < 0 or at != end:
            raise ValueError(_DAMAGED)
        yield Record(offset, max_time if flags & layout.APPEND_TIME else created, key, value, headers)
    if at != len(batch):
        raise ValueError(_DAMAGED)


def _int64(number: int) -> int:
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)
