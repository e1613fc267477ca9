"""Keeps the failures of enqueued events until a flush raises them."""

import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from eventproc.logs.codec import size_of
from eventproc.model import forks
from eventproc.model.receipts import FailedSend, SendError

#: A report counts every failure, and keeps the events of only so many.
MAX_KEPT, MAX_KEPT_BYTES = 10_000, 16 << 20
_CAUSES_SHOWN = 3


@dataclass(eq=False)
class Report:
    """The failures between one flush that raised and the next."""

    count: int = 0
    #: Each with the producer's report that also has it, if any.
    kept: list[tuple[FailedSend, "Report | None"]] = field(default_factory=list)
    kept_bytes: int = 0
    #: In a producer's report: the client's report that shares its latest failures, and how many those are.
    parent: "Report | None" = None
    shared: int = 0
    #: Lets a flush that is under way find what another has raised meanwhile.
    next: "Report | None" = None

    def add(self, failures: Sequence[FailedSend], origin: "Report | None" = None) -> None:
        self.count += len(failures)
        for failure in failures:
            if len(self.kept) >= MAX_KEPT or self.kept_bytes >= MAX_KEPT_BYTES:
                break
            self.kept.append((failure, origin))
            self.kept_bytes += size_of([failure.event])

    def remove(self, origin: "Report") -> None:
        self.count -= origin.shared
        self.kept = [each for each in self.kept if each[1] is not origin]
        self.kept_bytes = size_of([failure.event for failure, _ in self.kept])


class Failures:
    """Those of a client, or of one of its producers, whose failures are the client's too.

    A producer's flush raises its own failures whatever else is flushed, and settles them for the client.
    """

    def __init__(self, client: "Failures | None" = None) -> None:
        self._client = client
        self._reset()
        forks.in_child(self._reset)

    def _reset(self) -> None:
        #: A flush reads this as it begins, and passes it to `raise_since` as it ends.
        self.current = Report()
        self._lock = threading.RLock()

    def add(self, failures: Sequence[FailedSend]) -> None:
        client = self._client or self
        with client._lock:  # noqa: SLF001
            (own := self.current).add(failures)
            if client is not self:
                client.current.add(failures, own)
                if own.parent is not client.current:
                    own.parent, own.shared = client.current, 0
                own.shared += len(failures)

    def raise_since(self, first: Report) -> None:
        """Raise what had not been raised when `first` was current, and what has failed since."""
        client = self._client or self
        with client._lock:  # noqa: SLF001
            reports = [first]
            while reports[-1].next:
                reports.append(reports[-1].next)
            if (last := self.current).count:
                self.current = last.next = Report()
                if last.parent is client.current:
                    client.current.remove(last)
                last.parent = None
            count = sum(report.count for report in reports)
            failures = [failure for report in reports for failure, _ in report.kept]
        if count:
            cause = failures[0].error if failures else None
            raise SendError(_describe(count, failures), failures=failures, count=count) from cause


def _describe(count: int, failures: Sequence[FailedSend]) -> str:
    causes = Counter((each.topic, str(each.error)) for each in failures).most_common(_CAUSES_SHOWN)
    lines = [f"{number:,} for topic {topic!r}: {error}" for (topic, error), number in causes]
    if others := count - sum(number for _, number in causes):
        lines.append(f"{others:,} more")
    listed = "them" if len(failures) == count else f"the first {len(failures):,}"
    what = "1 enqueued event was" if count == 1 else f"{count:,} enqueued events were"
    return "\n- ".join([f"{what} not acknowledged, and this error's `failures` lists {listed}:", *lines])
