"""Record batches as a broker would send them, written without either codec."""

import gzip
import struct
from functools import partial

import google_crc32c
from aiokafka import codec

APPEND_TIME, TRANSACTIONAL, CONTROL = 0x08, 0x10, 0x20
#: Each one's number in a batch's attributes, and its function. Java and librdkafka frame snappy differently.
COMPRESSORS = {
    "gzip": (1, partial(gzip.compress, compresslevel=1, mtime=0)),
    "snappy": (2, codec.snappy_encode),
    "raw snappy": (2, partial(codec.snappy_encode, xerial_compatible=False)),
    "lz4": (3, partial(codec.lz4_encode, level=0)),
    "zstd": (4, codec.zstd_encode),
}
_HEADER = struct.Struct(">q4xib4xhiqqq6xi")


def varint(number):
    value, out = (number << 1 ^ number >> 63) % 2**64, bytearray()
    while value >= 0x80:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*out, value])


def blob(data):
    return varint(-1) if data is None else varint(len(data)) + data


def record(offset_delta, time_delta=0, key=None, value=None, headers=()):
    fields = [b"\0", varint(time_delta), varint(offset_delta), blob(key), blob(value), varint(len(headers))]
    return blob(b"".join(fields + [blob(name) + blob(data) for name, data in headers]))


def record_of_headers(offset_delta, count):
    """Each has an empty name and no value, and so takes two bytes."""
    return blob(b"\0\0" + varint(offset_delta) + blob(None) * 2 + varint(count) + b"\0\1" * count)


def batch(base, records, *, span=None, epoch=0, flags=0, time=0, max_time=0, producer=-1, compression=None):
    number, compress = COMPRESSORS[compression] if compression else (0, bytes)
    last_delta = (span or len(records)) - 1
    header = _HEADER.pack(base, epoch, 2, flags | number, last_delta, time, max_time, producer, len(records))
    return sealed(header + bytes(compress(b"".join(records))))


def sealed(data):
    """The batch with its length and CRC made right."""
    crc = google_crc32c.value(bytes(data[21:]))
    return bytes(data[:8] + (len(data) - 12).to_bytes(4) + data[12:17] + crc.to_bytes(4) + data[21:])


def fields(event):
    return event.offset, event.timestamp, event.key, event.body, event.raw_headers


def random_bytes(rng):
    return rng.choice([None, b"", rng.randbytes(rng.choice([1, 5, 63, 64, 200]))])


class RandomLog:
    """A partition with interleaved transactions, compaction's gaps, changes of leader and compression."""

    def __init__(self, rng, batch_count=None):
        self._rng = rng
        #: Each batch, with the offset after it.
        self.batches = []
        self.end = rng.choice([0, 5, 2**40])
        #: The leader epoch at each offset.
        self.epochs = {}
        #: Each aborted transaction's producer, first offset and marker's offset.
        self.aborted = []
        self.committed = []
        self._epoch = rng.choice([-1, 0])
        self._open = {}
        for _ in range(batch_count or rng.randint(1, 40)):
            self._epoch += rng.random() < 0.1
            self.end += rng.choice([0, 0, 0, 3])
            producer = rng.choice([None, None, 1, 2, 2**50])
            if producer in self._open and rng.random() < 0.5:
                self._end_transaction(producer)
            else:
                self._write(producer)
        for producer in list(self._open):
            self._end_transaction(producer)
        self.committed.sort(key=lambda event: event[0])

    def fetch(self, offset, max_bytes):
        """The data and the aborted transactions of a reply. Only the first batch is sure to be whole."""
        left = [data for data, end in self.batches if end > offset] or [b""]
        aborted = [(producer, first) for producer, first, marker in self.aborted if marker >= offset]
        return b"".join(left)[: max(max_bytes, len(left[0]))], aborted

    def _write(self, producer):
        rng, span = self._rng, self._rng.choice([1, 1, 2, 12])
        flags = rng.choice([0, 0, APPEND_TIME]) | (TRANSACTIONAL if producer else 0)
        time, max_time = rng.choice([-1, 0, 1_700_000_000_000]), rng.randrange(2**41)
        records, events = [], []
        for delta in [n for n in range(span) if rng.random() < 0.9]:
            late, key, value = rng.choice([0, 0, 1, -70, 2**40]), random_bytes(rng), random_bytes(rng)
            names = rng.choices([b"a", b"b", b"", "né".encode(), b"\xff!"], k=rng.choice([0, 0, 0, 2, 20]))
            headers = [(name, rng.choice([None, b"", b"v%d" % delta])) for name in names]
            records.append(record(delta, late, key, value, headers))
            read = tuple((name.decode(errors="replace"), data) for name, data in headers)
            events.append(
                (self.end + delta, max_time if flags & APPEND_TIME else time + late, key, value, read)
            )
            self.epochs[self.end + delta] = self._epoch if self._epoch >= 0 else None
        (self._open.setdefault(producer, (self.end, []))[1] if producer else self.committed).extend(events)
        compression = rng.choice([None] * 10 + list(COMPRESSORS)) if records else None
        times = {"time": time, "max_time": max_time}
        self._add(records, span, flags=flags, producer=producer or -1, compression=compression, **times)

    def _end_transaction(self, producer):
        first, events = self._open.pop(producer)
        if commits := self._rng.random() < 0.6:
            self.committed += events
        else:
            self.aborted.append((producer, first, self.end))
        marker = record(0, key=struct.pack(">hh", 0, commits), value=bytes(6))
        compression = self._rng.choice([None] * 10 + ["lz4"])
        self._add([marker], 1, flags=TRANSACTIONAL | CONTROL, producer=producer, compression=compression)

    def _add(self, records, span, **options):
        data = batch(self.end, records, span=span, epoch=self._epoch, **options)
        self.end += span
        self.batches.append((data, self.end))
