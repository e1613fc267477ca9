"""The record that `eventproc streams reset` leaves, which tells an app where to begin again."""

import msgspec

from eventproc.coordination.records import Keys, Record


class Start(msgspec.Struct, frozen=True):
    identity: str | None
    #: By partition: where a stream begins, and the topic's end at the reset.
    offsets: list[int]
    ends: list[int]


class Restart(Record, frozen=True, kw_only=True):
    #: By source topic.
    starts: dict[str, Start]
    #: The internal topics to delete, with their identities, in case the reset has to be repeated.
    topics: dict[str, str | None]
    #: Whether there may be positions and open transactions in the log.
    transactional: bool
    #: The app refuses to start until this is set.
    complete: bool


def restart_key(keys: Keys) -> str:
    return f"{keys.root}restart"
