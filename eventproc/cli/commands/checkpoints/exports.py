"""The file that `checkpoints export` writes and `checkpoints import` reads."""

import json
from collections import Counter
from typing import Annotated, NamedTuple

import msgspec

from eventproc.coordination.records import Checkpoint
from eventproc.model.endpoints import check_topic
from eventproc.model.errors import ConfigurationError

#: Format 1 has no epochs.
_FORMAT = 2
MAX_FILE = 16 << 20

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct):
    partition: _Count
    offset: _Count
    identity: str | None
    leader_epoch: Annotated[int, msgspec.Meta(ge=-1, lt=2**31)] | None = None
    epoch: Annotated[int, msgspec.Meta(ge=0, lt=2**62)] = 0


class _Versioned(msgspec.Struct):
    format: int


class _Export(_Versioned, omit_defaults=True):
    topic: str
    group: str
    checkpoints: list[_Entry]
    #: Those of the topic's retry topics. A release that cannot defer ignores them.
    retries: "list[_Export]" = []


class Export(NamedTuple):
    topic: str
    group: str
    checkpoints: dict[int, Checkpoint]
    epochs: dict[int, int]
    retries: "tuple[Export, ...]" = ()


def encode(export: Export) -> str:
    return json.dumps(msgspec.to_builtins(_stored(export)), indent=2)


def _stored(export: Export) -> _Export:
    entries = [
        _Entry(n, at.offset, at.identity, at.leader_epoch, export.epochs[n])
        for n, at in sorted(export.checkpoints.items())
    ]
    return _Export(_FORMAT, export.topic, export.group, entries, [*map(_stored, export.retries)])


def decode(data: bytes) -> Export:
    try:
        if not data.strip():
            raise ValueError("it is empty, as after an export that failed")
        if len(data) > MAX_FILE:
            raise ValueError("it is too large")
        # json, unlike msgspec, reads the UTF-16 and byte-order marks that a Windows shell's `>` writes.
        content = json.loads(data, object_pairs_hook=_without_repeats)
        if (version := msgspec.convert(content, _Versioned).format) not in range(1, _FORMAT + 1):
            raise ConfigurationError(
                f"the file has format {version}, and this release reads 1 to {_FORMAT}; upgrade eventproc"
            )
        export = msgspec.convert(content, _Export)
    except (ValueError, RecursionError) as error:
        raise ConfigurationError(f"the file is not as `checkpoints export` writes it: {error}") from None
    return _checked(export)


def _checked(export: _Export) -> Export:
    try:
        check_topic(export.topic)
    except ConfigurationError as error:
        raise ConfigurationError(f"the file's topic is {export.topic!r}, but {error}") from None
    checkpoints = {}
    for entry in export.checkpoints:
        if entry.partition in checkpoints:
            raise ConfigurationError(f"the file has partition {entry.partition} twice; keep one")
        checkpoints[entry.partition] = Checkpoint(entry.offset, entry.identity, entry.leader_epoch)
    if not checkpoints:
        raise ConfigurationError("the file has no checkpoints")
    epochs = {entry.partition: entry.epoch for entry in export.checkpoints}
    return Export(export.topic, export.group, checkpoints, epochs, (*map(_checked, export.retries),))


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if repeated := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise ValueError(f"an object has {repeated[0]!r} twice")
    return dict(pairs)
