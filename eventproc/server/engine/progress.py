"""A query's lag and skipped records, from its checkpoints.

The servers' reports have only the tasks that run: none while a query is paused, failing or just restarted.
"""

import asyncio
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from eventproc.coordination.groups import GroupReader, GroupView
from eventproc.logs.base import OffsetRange, offset_range
from eventproc.model.errors import EventProcError
from eventproc.monitoring.reports import positions_in
from eventproc.server.engine.backend import Backend
from eventproc.server.engine.command_log import StoredQuery
from eventproc.server.engine.group_monitor import LOG_TIMEOUT, GroupMonitor, MonitoredGroup
from eventproc.server.engine.persistent import ClusterReport
from eventproc.streams.runtime.counts import skipped_in
from eventproc.streams.runtime.settings import GROUP_TOPIC

Skips = list[dict[str, Any]]


class Progress(NamedTuple):
    #: None if the store or the log cannot tell.
    lag: int | None
    skipped: Skips


def read_skipped(backend: Backend, query: StoredQuery, report: ClusterReport) -> Skips:
    """Blocks."""
    reader = GroupReader(backend.settings.manager, GROUP_TOPIC, query.application_id)
    return _skipped(reader.read_or_error(), report)


async def progress_of(
    backend: Backend, monitor: GroupMonitor, queries: list[StoredQuery], reports: Mapping[str, ClusterReport]
) -> dict[str, Progress]:
    """Return each query's, by id."""
    try:
        polled = await monitor.poll() if queries else {}
    except EventProcError:
        return {it.id: Progress(None, _skipped(None, reports[it.id])) for it in queries}
    groups = {it.id: polled.get((GROUP_TOPIC, it.application_id)) for it in queries}
    extents = {topic: it for group in groups.values() if group for topic, it in group.extents.items()}
    with suppress(TimeoutError):
        async with asyncio.timeout(LOG_TIMEOUT):
            for topic in {topic for it in queries for topic in it.reads.values()} - extents.keys():
                with suppress(EventProcError):
                    extents[topic] = await offset_range(backend.log, topic)
    views = {name: group.view for name, group in groups.items() if group}
    return {
        it.id: Progress(_lag(it, groups[it.id], extents), _skipped(views.get(it.id), reports[it.id]))
        for it in queries
    }


def _lag(query: StoredQuery, group: MonitoredGroup | None, extents: Mapping[str, OffsetRange]) -> int | None:
    if group and (group.report["log_error"] or any(it["damaged"] for it in group.report["partitions"])):
        return None
    lags = {(it["topic"], number): it["lag"] for number, it in (positions_in(group.report) if group else ())}
    for topic in query.reads.values():
        if not (extent := extents.get(topic)):
            return None
        starts = dict(enumerate(query.starts.get(topic, ())))
        for number, end in extent.ends.items():  # without a checkpoint, all from its start is waiting
            lags.setdefault((topic, number), max(0, end - max(extent.firsts[number], starts.get(number, 0))))
    # The sum of the others would be 0 for a query that is stuck at a checkpoint which no longer fits.
    return None if None in lags.values() else sum(lags.values())


def _skipped(view: GroupView | None, report: ClusterReport) -> Skips:
    records = [each.record for each in view.partitions.values() if each.record] if view else []
    stored = Counter(skipped_in(count for each in records for count in each.report.counts))
    live, causes = Counter[tuple[str, str]](), dict[tuple[str, str], str | None]()
    for each in (each for server in report.values() for each in server.skipped):
        live[what := (each.subject, each.reason)] += each.count
        causes[what] = causes.get(what) or each.cause
    # Counts only rise, so the higher is the later.
    return [
        {"subject": subject, "reason": reason, "count": count, "cause": causes.get((subject, reason))}
        for (subject, reason), count in (live | stored).items()
    ]
