"""Decides by which time a query's events are ordered, and how long they wait for earlier ones."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from eventproc.query.common.budget import begin_record
from eventproc.query.common.expressions import Code
from eventproc.query.common.terms import Term
from eventproc.query.epl.plan import QueryPlan, Row, SourcePlan
from eventproc.streams.windows import DEFAULT_GRACE_MS

_BY_OWN_TIME = ("ext_timed", "ext_timed_batch")
_BY_ARRIVAL = ("time", "time_batch", "time_length_batch", "time_accum", "time_order", "firsttime")
#: The default of max_delay, and its least for a query with a grace, which also covers a slow producer clock.
_MAX_DELAY, _MAX_DELAY_WITH_GRACE = 1000, 3000


@dataclass(frozen=True, kw_only=True)
class Timing:
    """All durations are in milliseconds."""

    grace: int
    max_delay: int
    idle_timeout: int | None
    #: If the views' times order the events, and not the records' timestamps: each target's source and time.
    view_times: Mapping[str, tuple[SourcePlan, Term]]
    #: Whether an event that comes after later ones may be skipped.
    skips_late: bool
    #: Whether an event's time decides its window, so that one from the future must wait for that time.
    awaits_future: bool
    #: Whether it has `stop_at` and a manager. The wall clock then says nothing of the events that are left.
    is_job: bool = False

    def time_reader(self, target: str) -> Callable[[Row], int]:
        """Return a function from an event's values to its view's time, or to 0 if it has none."""
        source, term = self.view_times[target]
        compiler = Code(begin_record).over(values=source.events)
        passes, time_of = compiler.predicate([source.filter]), compiler.function(compiler.value(term))

        def read(values: Row) -> int:
            try:
                return max(0, int(time_of(values))) if not passes or passes(values) else 0
            except Exception:  # it fails again in the machine, which counts it
                return 0

        return read


def timing_of(plan: QueryPlan, grace: int | None, max_delay: int | None, idle_timeout: int | None) -> Timing:
    """Choose the defaults. Only a query whose windows go by the events' times pays for a grace."""
    view_times = _view_times(plan)
    all_views = [view for source in plan.all_sources for view in source.views]
    views = {view.name for view in all_views}
    skips_late = bool(view_times) and "ext_timed_batch" in views
    if grace is None:
        grace = DEFAULT_GRACE_MS if views & {"time_batch", *_BY_OWN_TIME} else 0
    if max_delay is None:
        # A batch by arrival time waits no longer than it lasts, so that short ones stay prompt.
        period = min((view.period.roughly for view in all_views if view.name == "time_batch"), default=0)
        max_delay = max(_MAX_DELAY, grace if view_times else min(grace, max(period, _MAX_DELAY_WITH_GRACE)))
    return Timing(
        grace=grace,
        max_delay=max_delay,
        idle_timeout=idle_timeout,
        view_times=view_times,
        skips_late=skips_late,
        awaits_future=bool(view_times) or "time_batch" in views,
    )


def starts_by_itself(plan: QueryPlan) -> bool:
    """Whether it starts by the clock. Other queries wait for their first event, which may be in the past."""
    sources = plan.all_sources
    timers = (node.op == "interval" for source in sources if source.pattern for node in source.pattern.walk())
    return any(timers) or any(view.eager for source in sources for view in source.views)


def _view_times(plan: QueryPlan) -> dict[str, tuple[SourcePlan, Term]]:
    """Empty unless every target has a time of its own, and nothing in the query goes by arrival time."""
    found: dict[str, tuple[SourcePlan, Term]] = {}
    for source in plan.all_sources:
        if not source.scan or any(view.name in _BY_ARRIVAL for view in source.views):
            return {}
        for view in source.views:
            if view.name in _BY_OWN_TIME and (term := source.derived[view.time]).deterministic:
                found.setdefault(source.scan.target, (source, term))
    return found if found.keys() == plan.scans.keys() else {}
