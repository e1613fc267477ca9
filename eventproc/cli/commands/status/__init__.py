"""`eventproc status`: the groups in a store, or who holds what in one of them."""

import shlex
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial

from eventproc.cli.arguments import Args, Commands, add_command, duration, setting
from eventproc.cli.commands.status.report import group_lines, list_lines
from eventproc.cli.log_access import LogAccess, opened_log
from eventproc.cli.output import note, one_line, show, show_json
from eventproc.cli.store_access import (
    find_group,
    groups_in,
    named_topic_or_app,
    open_store,
    retry_topics_of,
    topics_read_by,
)
from eventproc.coordination.groups import GroupReader, GroupView, Round
from eventproc.coordination.store import PartitionManager
from eventproc.core.processor.retry_names import RetryTopic
from eventproc.model.errors import EventProcError, LogError, StoreError, TopicNotFoundError
from eventproc.model.retry import RetryOptions
from eventproc.model.timing import clock
from eventproc.monitoring.reports import (
    Report,
    combined_report,
    extents_of,
    group_report,
    list_report,
    unreadable,
    with_retries_of,
)
from eventproc.streams.runtime.settings import GROUP_TOPIC

_REFRESH = 2.0
_POLL = 0.5
_LOG_TIMEOUT = 4.0


def register(commands: Commands) -> None:
    about = "list the groups in a store, or show a group's owners, checkpoints, lag and moves"
    parser = add_command(
        commands, "status", _status, about, "--store", "--log", "--topic", "--group", "--json"
    )
    parser.add_argument("--watch", action="store_true", help=f"show it again every {_REFRESH:g} s")
    parser.add_argument(
        "--wait",
        type=duration,
        default=15.0,
        metavar="SECONDS",
        help="the longest wait for heartbeats to show who is alive. Default: 15",
    )


def _status(args: Args) -> None:
    manager = open_store(args)
    if args.group is None:
        _present(args, lambda: list_report(groups_in(manager), args.topic), list_lines)
        return
    topics = [] if named_topic_or_app(args) else topics_read_by(manager, args.group)
    if several := len(topics) > 1 and GROUP_TOPIC not in topics:
        readers = {topic: GroupReader(manager, topic, args.group) for topic in topics}
        topic = None
    else:
        reader, view = find_group(args, manager)
        readers, topic = {view.topic: reader}, None if view.topic == GROUP_TOPIC else view.topic

    retries: dict[RetryTopic, GroupReader] = {}

    def look() -> Report:
        nonlocal readers, retries
        if several and args.watch:  # a pattern finds new topics
            now = topics_read_by(manager, args.group)
            readers = {it: readers.get(it) or GroupReader(manager, it, args.group) for it in now or readers}
        if GROUP_TOPIC not in readers:
            found = retry_topics_of(manager, args.group, readers)
            retries = {it: retries.get(it) or GroupReader(manager, it.name, args.group) for it in found}
        every = *readers.values(), *retries.values()
        reports = reports_of(await_liveness(manager, every, 0 if args.watch else args.wait), log)
        report = combined_report(reports[: len(readers)]) if several else reports[0]
        return with_retries_of(report, dict(zip(retries, reports[len(readers) :], strict=True)))

    with ExitStack() as stack:
        # A short time-out keeps --watch refreshing while the broker is down.
        options = {"retry": RetryOptions(timeout=_LOG_TIMEOUT)} if args.watch else {}
        log = stack.enter_context(opened_log(args, topic, **options)) if setting(args, "log") else None
        _present(args, look, group_lines)


def await_liveness(
    manager: PartitionManager,
    readers: Iterable[GroupReader],
    wait: float,
    read: Callable[[GroupReader, Round], GroupView] = GroupReader.read,
) -> list[GroupView]:
    """Read the groups until each member is known to be alive or dead, or the time is up."""
    views, unsettled, deadline = dict[GroupReader, GroupView](), list(readers), clock() + wait
    while True:
        reads = Round(manager)
        views |= {reader: read(reader, reads) for reader in unsettled}
        unsettled = [reader for reader in unsettled if views[reader].unsettled]
        if not unsettled or clock() >= deadline:
            return list(views.values())
        time.sleep(_POLL)


def reports_of(views: Iterable[GroupView], log: LogAccess | None) -> list[Report]:
    """Once the log has failed, it is not asked about further topics, as each would wait as long."""
    reports, outage = [], None
    for view in views:
        extents, fault = None, outage
        try:
            extents = log.call(partial(extents_of, view=view)) if log and not outage else None
        except EventProcError as error:  # owners and checkpoints are still worth showing
            fault = one_line(error)
            if isinstance(error, LogError):
                outage = fault
            elif isinstance(error, TopicNotFoundError) and view.topic != GROUP_TOPIC:
                words = shlex.join([f"--group={view.group}", f"--topic={view.topic}"])
                fault = (
                    f"topic {view.topic!r} does not exist in the log that --log names. If it is gone for "
                    f"good, `eventproc groups delete {words}` removes its checkpoints"
                )
        reports.append(group_report(view, extents, fault))
    return reports


def _present(args: Args, look: Callable[[], Report], lines: Callable[[Report], list[str]]) -> None:
    report = look()
    while True:
        if args.json:
            show_json(report)
        else:
            show(*lines(report), clear=args.watch)
        if not args.watch:
            break
        report = _next(look)
    if faults := unreadable(report):
        raise EventProcError(faults[0] + (f" (and {len(faults) - 1} more)" if faults[1:] else ""))


def _next(look: Callable[[], Report]) -> Report:
    while True:
        time.sleep(_REFRESH)
        try:
            return look()
        except StoreError as error:
            note(f"eventproc: {error}; still trying")
