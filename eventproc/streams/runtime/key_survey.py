"""Works out the key format of an app that has state and no record of one, as the first release left it.

That release wrote a key as it was given. Other bytes would look for a row in another place, and even in
another partition. So the app keeps the field orders that its stored keys have, and no row has to move.
"""

import asyncio
import re
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import closing, suppress
from datetime import datetime
from typing import Any

from eventproc.core.worker.start_positions import offset_ranges
from eventproc.logs.base import Log, TopicMetadata
from eventproc.logs.buffers import wait_for_event
from eventproc.model.errors import EventProcError, PositionError
from eventproc.model.keys import KeyFormat
from eventproc.model.serde import Serde
from eventproc.model.serde_forms import PLAIN_DATA, for_keys, format_name
from eventproc.model.serdes import Serdes
from eventproc.streams.planning.graph import Sink
from eventproc.streams.planning.plan import Plan

#: Of the stores and repartition topics of the first release: the kind, and the format of the keys.
_LAYOUT = re.compile(r"(\S+) of (.+?) to .*")
_WINDOWED = re.compile(r"windowed (.+) (\S+)")
#: The kinds whose entries have just the record's key as their key.
_BARE = {"stream", "store", "table", "group_by", "count", "reduce", "aggregate"}
_SERDES: dict[str, Serde[Any]] = {
    "plain data": PLAIN_DATA,
    "json": Serdes.json,
    "readable": Serdes.json,
    "float": Serdes.float,
    "double": Serdes.double,
}
#: JSON text that a Decimal or a datetime may have given, and would not give now.
_RESPELLED_TEXT = re.compile(r"-?\d+\.\d*0|-0|-?[\d.]+E[-+]\d+|\d{4}-\d\d-\d\dT[\d:.]+[-+][\d:]+")
_MAX_ORDERS, _OUTPUT_SAMPLE, _CHUNK = 1000, 1000, 5000


class KeySurvey:
    def __init__(self, released: bool) -> None:
        """Unless the state is known to be `released`, it may be canonical, and only proof counts."""
        self._released = released
        self._normalizes = self._sorts = True
        self._orders: dict[tuple[str, ...], None] = {}
        self._normal = {it: for_keys(it, KeyFormat(sorts=False)).serialize for it in _SERDES.values()}

    @property
    def result(self) -> KeyFormat:
        odd = {frozenset(order) for order in self._orders if list(order) != sorted(order)}
        orders = [order for order in self._orders if frozenset(order) in odd]
        return KeyFormat(self._normalizes, tuple(sorted(orders)), self._sorts)

    def add_stored(self, serde: Serde[Any], data: bytes) -> None:
        for part in _parts(key := serde.deserialize(data)):
            if type(part) is dict:
                self._add_order(tuple(part))
            elif self._released and self._normalizes and _may_change(part, serde is Serdes.json):
                self._normalizes = False
        self._normalizes = self._normalizes and self._normal[serde](key) == data

    def add_output(self, serde: Serde[Any], data: bytes) -> None:
        """An output's key only adds what the state leaves open, since others may write that topic too."""
        for part in _parts(serde.deserialize(data)):
            if (type(part) is float and part.is_integer()) or _may_change(part, in_json=True):
                self._normalizes = False
            elif type(part) is dict and tuple(part) not in self._orders:
                is_new = all(part.keys() != set(order) for order in self._orders)
                if is_new and len(self._orders) < _MAX_ORDERS:
                    self._add_order(tuple(part))

    def _add_order(self, order: tuple[Any, ...]) -> None:
        if len(order) < 2 or order in self._orders or not self._sorts:
            return
        if not all(type(name) is str for name in order):
            self._normalizes = self._normalizes and not self._released
        elif len(self._orders) < _MAX_ORDERS:
            self._orders[order] = None
        else:  # a later key may have one of these orders' fields in another order
            self._orders, self._sorts = {}, False


async def surveyed(
    log: Log, plan: Plan, layouts: Mapping[str, str], info: Mapping[str, TopicMetadata], *, released: bool
) -> KeyFormat:
    """Read all keys of the internal topics, which have these `layouts`, and the outputs' latest."""
    if released and any(layout.startswith("journal ") for layout in layouts.values()):
        return KeyFormat(normalizes=False)  # an EPL query, whose keys are inside its snapshots
    survey = KeySurvey(released)
    for topic, layout in layouts.items():
        found = _LAYOUT.fullmatch(layout)
        kind, name = found.groups() if found else (layout, "plain data" if layout == "timers" else "")
        serde, end = _serde_named(name)
        if serde:
            async for key in _keys(log, topic, info[topic].partition_count, None):
                data = _record_key(kind, key)[:end]
                if data and (serde is not PLAIN_DATA or data[0] == 0xFF):  # the rest is text
                    with suppress(ValueError):  # a task that meets it reports it
                        survey.add_stored(serde, data)
    for sink in (node for node in plan.nodes if isinstance(node, Sink) and released):
        serde, end = _serde_named(format_name(sink.key_serde))
        if serde is Serdes.json:
            with suppress(EventProcError):  # the app may have no right to read it
                async for key in _keys(log, sink.topic, info[sink.topic].partition_count, _OUTPUT_SAMPLE):
                    with suppress(ValueError, RecursionError):
                        survey.add_output(serde, key[:end])
    return survey.result


def _serde_named(name: str) -> tuple[Serde[Any] | None, int | None]:
    """Return the serde if its keys have several spellings, and where a key ends, before any window."""
    end = 0
    while found := _WINDOWED.fullmatch(name):
        name, end = found[1], end - (16 if found[2] == "None" else 8)
    return _SERDES.get(name), end or None


def _record_key(kind: str, entry: bytes) -> bytes:
    """Return the record's key inside the key of an entry, or nothing if the entry is the step's own."""
    if kind in _BARE:
        return entry
    if kind == "timers":
        return entry[1:] if entry[:1] in (b"e", b"w") else b""
    return entry[5 : 5 + int.from_bytes(entry[1:5])] if entry[:1] == b"w" else b""


async def _keys(log: Log, topic: str, partitions: int, last: int | None) -> AsyncIterator[bytes]:
    for number, whole in (await offset_ranges(log, topic, range(partitions))).items():
        offsets = whole[-last:] if last else whole
        while offsets:
            try:
                async for key in _keys_at(log, topic, number, offsets):
                    yield key
                break
            except PositionError:
                # A worker that already runs deletes what it has read of a repartition topic.
                start = (await offset_ranges(log, topic, [number]))[number].start
                if start <= offsets.start:
                    raise
                offsets = range(start, offsets.stop)


async def _keys_at(log: Log, topic: str, partition: int, offsets: range) -> AsyncIterator[bytes]:
    wake = asyncio.Event()
    with closing(log.read(topic, partition, offsets.start, wake)) as reader:
        while (before := reader.position) < offsets.stop:
            for key in dict.fromkeys(event.key for event in reader.take(_CHUNK)):
                if key:
                    yield key
            if reader.position > before:
                await asyncio.sleep(0)
            elif reader.failure:
                raise reader.failure
            else:
                await wait_for_event(wake, 1)


def _parts(key: Any) -> Iterator[Any]:
    yield key
    if isinstance(key, dict):
        key = [*key, *key.values()]
    if isinstance(key, list | tuple | set | frozenset):
        for each in key:
            yield from _parts(each)


def _may_change(part: Any, in_json: bool) -> bool:
    """Whether what gave this stored part might now give other bytes, or sort elsewhere in a range."""
    if not in_json:
        return type(part) is float or (type(part) is datetime and part.tzinfo is not None)
    if type(part) is list:  # which may have been a set
        return len(part) > 1
    return type(part) is str and _RESPELLED_TEXT.fullmatch(part) is not None
