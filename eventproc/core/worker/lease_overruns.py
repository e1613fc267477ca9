"""Finds the event whose call held the GIL until the lease ended, since its redelivery would do so again.

No other thread can run during such a standstill, so the call is identified afterwards, among those in flight.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from eventproc.coordination.coordinator import Stall
from eventproc.core.worker.error_reporting import ErrorReporter
from eventproc.core.worker.partition_context import PartitionContext, failed_at
from eventproc.model.errors import StallError
from eventproc.model.events import EventData
from eventproc.model.logger import Logger

#: A call that used the CPU for this share of a standstill caused it. It may have had to share a core.
_MIN_CPU_SHARE = 0.1


@dataclass
class Overrun:
    """A call that was in flight during a standstill."""

    last_offset: int
    #: How many standstills it was in, counting only those with no known cause.
    times: int = 0
    #: Set once it is judged to be the cause.
    error: StallError | None = None


class LeaseOverruns:
    def __init__(
        self, reporter: ErrorReporter, logger: Logger, last_standstill: Callable[[], Stall | None]
    ) -> None:
        #: For each topic and partition id, by the call's first offset. They outlive the claim.
        self.calls: defaultdict[tuple[str, str], dict[int, Overrun]] = defaultdict(dict)
        self._reporter = reporter
        self._logger = logger
        self._last_standstill = last_standstill
        self._explained: float | None = None

    def record(
        self, context: PartitionContext, events: list[EventData], began: float, cpu: float | None
    ) -> None:
        """A call has ended after its lease. `cpu` is None if it was not timed; its repeat will be."""
        standstill = self._last_standstill()
        if standstill is None or began > standstill.end:
            return
        first, last = events[0].offset, events[-1].offset
        event = events[0] if first == last else None
        length = standstill.end - standstill.start
        certain = cpu is not None and cpu > length * _MIN_CPU_SHARE
        if certain:
            self._explained = standstill.start
            for calls in self.calls.values():
                for offset in [offset for offset, call in calls.items() if call.error is None]:
                    del calls[offset]
        elif self._explained == standstill.start:
            return
        call = self.calls[context.topic, context.partition_id].setdefault(first, Overrun(last))
        call.times += cpu is not None
        # One standstill may be a paused machine. A second in the same call means that it holds the GIL.
        if not certain and call.times < 2:
            self._logger.warning(
                "a call was in hand while the process stood still and lost its lease",
                topic=context.topic,
                partition=context.partition_id,
                offset=first,
                seconds=round(length, 1),
            )
            return
        where = f"offset {first}" if first == last else f"offsets {first} to {last}"
        what = "held the GIL" if certain else "was in hand once more while some call held the GIL"
        call.error = StallError(
            f"the call for {where} of partition {context.partition_id} of {context.topic!r} {what}, so no "
            f"heartbeat was written for {length:.1f} s and the lease ended. The partition parks there "
            "between tries: move that work to a subprocess, raise lease_duration, or reset the checkpoint "
            "past it"
        )
        self._reporter.report(
            call.error, failed_at(context, first, event), "a handler cost the lease", offset=first
        )
