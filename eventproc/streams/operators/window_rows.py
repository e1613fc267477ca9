"""The format of window stores, and their read-only view.

A row's key is "w", the length of the record's key, that key, and a time. Its value is the timestamp of its
latest record, whether it has a total, and the total. A window whose total is None keeps its row, because
sliding windows and sessions still depend on its bounds.
"""

import struct
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any, Generic

from eventproc.model.plain_data import Windowed
from eventproc.model.serde import Serde
from eventproc.model.serde_forms import state_decoder
from eventproc.streams.engine.step import Step
from eventproc.streams.operators.number_rows import RowWriter, faster_reader, faster_writer
from eventproc.streams.records import K, V, as_timestamp
from eventproc.streams.state.timer_queue import TIME_BYTES, time_at, time_bytes
from eventproc.streams.state.views import CommittedStores
from eventproc.streams.windows import WindowShape

ROW_HEADER = struct.Struct(">q?")
#: The prefixes of two timer queues, both by closing time: windows to close, and closed ones to delete.
CLOSING, EXPIRING = b"c", b"e"
#: Sorts after every encoded time, and so ends the range of a key's rows.
RANGE_END = b"\xff"
_ROWS, _AFTER_ROWS = b"w", b"x"
_KEY_HEADER = struct.Struct(">cI")


def prefix_encoder(encode: Callable[[Any], bytes]) -> Callable[[Any], bytes]:
    """Return a function from a key to the prefix that all its rows share, and no other key's do."""
    pack = _KEY_HEADER.pack

    def prefix_of(key: Any) -> bytes:
        data = encode(key)
        return pack(_ROWS, len(data)) + data

    return prefix_of


def row_prefix(key: bytes) -> bytes:
    """The same prefix, for a key that is serialized already."""
    return _KEY_HEADER.pack(_ROWS, len(key)) + key


def record_key_of(row_key: bytes) -> bytes:
    """Return the serialized record key inside a row's key."""
    return row_key[_KEY_HEADER.size : _KEY_HEADER.size + _KEY_HEADER.unpack_from(row_key)[1]]


class WindowCodec:
    """Encodes a window store's rows. A time window's start ends the row's key, and a session's its value."""

    def __init__(self, shape: WindowShape, key_serde: Serde[Any], value_serde: Serde[Any]) -> None:
        self.shape, self.key_serde, self._value_serde = shape, key_serde, value_serde
        self._decode_key, self.decode_total = state_decoder(key_serde), state_decoder(value_serde)
        #: From a time window's row to the timestamp of its latest record, and its total.
        self.read_row = faster_reader(self._read_row, value_serde, flagged=True)

    def writers(self, step: Step) -> tuple[Callable[[Any], bytes], RowWriter]:
        """Return two functions: from a key to its prefix, and from a timestamp and a total to a row."""
        encode, pack = step.encoder(self._value_serde, "value"), ROW_HEADER.pack

        def write(latest: int, total: Any) -> bytes:
            return pack(latest, False) if total is None else pack(latest, True) + encode(total)

        prefix_of = prefix_encoder(step.encoder(self.key_serde, "key"))
        return prefix_of, faster_writer(write, self._value_serde, flagged=True)

    def read(self, row_key: bytes, row: bytes) -> tuple[Windowed[Any], Any, int]:
        """Return a row's window, its total, and the timestamp of its latest record."""
        key, (latest, has_total) = self._decode_key(record_key_of(row_key)), ROW_HEADER.unpack_from(row)
        if self.shape.kind == "session":
            window, row = Windowed(key, time_at(row[-TIME_BYTES:]), latest), row[:-TIME_BYTES]
        else:
            start = time_at(row_key[-TIME_BYTES:])
            window = Windowed(key, start, start + self.shape.size)
        return window, self.decode_total(row[ROW_HEADER.size :]) if has_total else None, latest

    def _read_row(self, row: bytes) -> tuple[int, Any]:
        latest, has_total = ROW_HEADER.unpack_from(row)
        return latest, self.decode_total(row[ROW_HEADER.size :]) if has_total else None


class WindowView(Generic[K, V]):
    """What `store(name)` returns for windows: the open ones, and the closed ones that are still retained."""

    def __init__(self, codec: WindowCodec, state: CommittedStores) -> None:
        self._codec = codec
        self._state = state
        self._prefix_of = prefix_encoder(state.key_encoder(codec.key_serde))

    def fetch(
        self, key: K, start: int | datetime | None = None, end: int | datetime | None = None
    ) -> list[tuple[Windowed[K], V]]:
        """Return `(window, total)` for the key's windows that start from `start` to `end`, earliest first.

        Both bounds are inclusive, in epoch milliseconds or as datetimes. Raises `StateUnavailableError` if
        the key's partition is on another worker, or not restored yet.
        """
        prefix = self._prefix_of(key)
        first = 0 if start is None else as_timestamp(start)
        last = 1 << 62 if end is None else as_timestamp(end)
        if self._codec.shape.kind == "session":
            low, high = prefix, prefix + RANGE_END
        else:
            low, high = prefix + time_bytes(first), prefix + time_bytes(last + 1)
        found = self._results(iter(self._state.find(key, low, high)))
        return sorted((each for each in found if first <= each[0].start <= last), key=lambda it: it[0][1:])

    def items(self) -> Iterator[tuple[Windowed[K], V]]:
        """Yield every `(window, total)` in the partitions that this worker has restored."""
        return self._results(self._state.scan(_ROWS, _AFTER_ROWS))

    def _results(self, rows: Iterator[tuple[bytes, bytes]]) -> Iterator[tuple[Windowed[K], V]]:
        for row_key, row in rows:
            window, total, _ = self._codec.read(row_key, row)
            if total is not None:
                yield window, total
