"""What can be seen of a query."""

from collections.abc import Mapping
from dataclasses import dataclass

from eventproc.streams.runtime.status import StreamsStatus


@dataclass(frozen=True, kw_only=True)
class Counts:
    #: The events of its targets, whether it could use them or not, and the rows that it has given.
    events_in: int
    rows_out: int
    #: By the field, clause or view that it concerns, and the reason. An event can count under several.
    skipped: Mapping[tuple[str, str], int]
    #: For each of those, what was wrong the first time.
    causes: Mapping[tuple[str, str], str]


@dataclass(frozen=True, kw_only=True)
class QueryStatus(Counts):
    #: Why it has stopped.
    error: Exception | None


@dataclass(frozen=True, kw_only=True)
class QueryAppStatus(Counts, StreamsStatus):
    """The counts are of what this worker has committed in this run."""

    #: Events that came so long after their timestamps that the query's time had passed those.
    delayed: int
