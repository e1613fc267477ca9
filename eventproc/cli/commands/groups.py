"""`eventproc groups delete`: removes what a group has stored, in the store and in the log."""

import asyncio
from contextlib import suppress
from operator import methodcaller

from eventproc.cli.arguments import (
    Args,
    Commands,
    UsageError,
    add_actions,
    add_command,
    required_url,
    setting,
)
from eventproc.cli.confirmation import confirm, refuse_running
from eventproc.cli.log_access import LogAccess, connection_options, named_topic, opened_log
from eventproc.cli.output import counted, note
from eventproc.cli.store_access import (
    find_group,
    on_log,
    open_store,
    retry_topics_of,
    topics_of,
    topics_read_by,
)
from eventproc.coordination.deleting import Deletion
from eventproc.coordination.groups import GroupReader, GroupView
from eventproc.coordination.store import PartitionManager
from eventproc.core.processor.retry_names import is_retry_topic, retry_topics_among
from eventproc.core.worker.log_positions import processor_group
from eventproc.logs.base import Log, offset_range
from eventproc.logs.errors import MissingApiError
from eventproc.model.errors import ConfigurationError, PositionError, TopicNotFoundError
from eventproc.streams.runtime.settings import GROUP_TOPIC

_NOT_ALLOWED = MissingApiError, ConfigurationError


def register(commands: Commands) -> None:
    actions = add_actions(commands, "groups", "delete a group")
    about = "delete a stopped group's checkpoints, or a stopped streams app with its state"
    parser = add_command(actions, "delete", _delete, about, "--store", "--log", "--topic", "--group", "--yes")
    parser.add_argument(
        "--store-only", action="store_true", help="leave what it stored in the log, if that is gone for good"
    )


def _delete(args: Args) -> None:
    manager = open_store(args)
    _, view = find_group(args, manager, remains=True)
    is_app = view.topic == GROUP_TOPIC
    # A repeated command must not move on to an app of that name.
    if is_app and args.topic != GROUP_TOPIC and (topic := named_topic(args)):
        raise ConfigurationError(
            f"the store has no group {view.group!r} on topic {topic!r}. To delete the streams app of "
            f"that name, pass --topic {GROUP_TOPIC}"
        )
    retries, waiting = set() if is_app else {*retry_topics_of(manager, view.group, [view.topic])}, 0
    if not args.store_only:
        if not setting(args, "log"):
            raise UsageError(
                "the log is missing, and a group also stores positions there: pass --log URL or set "
                "EVENTPROC_LOG, or pass --store-only if that log is gone for good"
            )
        with opened_log(args, None if is_app else view.topic) as log:
            _check_log(log, manager, view)
            retries.update(retry_topics_among(log.call(methodcaller("topics")), [view.topic], view.group))
    # The group itself comes last. Without it, a repeat of this command would not find its retry topics.
    views = [*(GroupReader(manager, each.name, view.group).read() for each in sorted(retries)), view]
    views = refuse_running(manager, views, "stop all its workers first")
    effects = _effects(view := views[-1], store_only=args.store_only)
    if not args.store_only and (emptied := [each for each in views if is_retry_topic(each.topic)]):
        with opened_log(args, view.topic) as log:
            waiting = log.call(lambda log: _count_waiting(log, emptied))
        effects.insert(
            1, f"deletes {counted(len(emptied), 'retry topic')} with {counted(waiting, 'waiting event')}"
        )
    confirm(args, *effects)
    for each in views:
        _delete_one(args, manager, each)
    note(f"deleted {_named(view)}" + (f", with {counted(waiting, 'waiting event')}" if waiting else ""))


def _delete_one(args: Args, manager: PartitionManager, view: GroupView) -> None:
    deletion = Deletion(manager, view)
    with deletion.workers_kept_away():
        try:
            if view.topic == GROUP_TOPIC and not args.store_only:
                _delete_app(args, manager, view.group)
            else:
                # The log comes first. Without the records, a repeat of this command would not find the group.
                if not args.store_only:
                    with opened_log(args, view.topic) as log:
                        log.call(lambda log: _delete_positions(log, view))
                        if is_retry_topic(view.topic):
                            log.call(lambda log: log.delete_topic(view.topic))
                deletion.delete_records()
        except BaseException as error:
            error.add_note("the group may be partly deleted: repeat this command before its workers start")
            raise


async def _count_waiting(log: Log, retries: list[GroupView]) -> int:
    waiting = 0
    for view in retries:
        with suppress(TopicNotFoundError):
            extent = await offset_range(log, view.topic)
            done = {n: each.checkpoint.offset for n, each in view.partitions.items() if each.checkpoint}
            waiting += sum(
                max(0, end - max(extent.firsts[n], done.get(n, 0))) for n, end in extent.ends.items()
            )
    return waiting


def _named(view: GroupView) -> str:
    if view.topic == GROUP_TOPIC:
        return f"streams app {view.group}"
    return f"group {view.group} on topic {view.topic}"


def _effects(view: GroupView, *, store_only: bool) -> list[str]:
    stored = counted(sum(each.record is not None for each in view.partitions.values()), "partition")
    state = " and the state in its internal topics" if view.topic == GROUP_TOPIC and not store_only else ""
    return [
        f"deletes {_named(view)}, with the checkpoints of {stored}{state}",
        "makes a new group of that name start from its initial position",
        "starts context.epoch again at 1, so a database that is fenced by it must forget the old epochs",
    ]


def _check_log(log: LogAccess, manager: PartitionManager, view: GroupView) -> None:
    """On another log, the same names would belong to someone else."""
    topics = log.call(lambda log: log.topics())
    known = topics_of(manager, view)
    if view.shared and view.topic not in topics:  # the other topics of its fleet are on the same log
        names = (each for each in topics_read_by(manager, view.group) if each in topics)
        others = (GroupReader(manager, each, view.group).read() for each in names)
        known |= next((topics_of(manager, each) for each in others if each.shared), {})
    # On Kafka any topic's identity names the cluster. On the embedded log only the group's own can tell.
    telling = [each for each in known if each in topics]
    if not telling and view.exists:  # otherwise an interrupted deletion has finished with the log
        telling = sorted(topics)[:1]
    identities = (log.call(methodcaller("describe", topic)).identity for topic in telling)
    if telling and not any(on_log(known, identity) for identity in identities):
        raise PositionError(
            f"nothing shows that group {view.group!r} has read this log, so nothing was deleted: check "
            "--log. If its topics were deleted, or its log is gone for good, pass --store-only"
        )


def _delete_app(args: Args, manager: PartitionManager, name: str) -> None:
    from eventproc.streams import StreamsApp, StreamsBuilder  # here, as no other command needs all of it

    # Any topology will do, as the app's records name its topics.
    (builder := StreamsBuilder()).stream("unused")
    app = StreamsApp(builder.build(), required_url(args, "log"), name, **connection_options(args))
    asyncio.run(app.delete(manager))


async def _delete_positions(log: Log, view: GroupView) -> None:
    """Most groups have none, and many brokers or credentials do not allow their deletion."""
    group, places = processor_group(view.group, view.topic), [(view.topic, n) for n in view.partitions]
    try:
        await log.delete_positions(group)
    except _NOT_ALLOWED as error:
        try:
            left = await log.positions(group, places)
        except _NOT_ALLOWED:
            note(f"eventproc: if it ran exactly-once, a new group resumes from its positions, as {error}")
        else:
            if left:
                raise error
    if log.has_groups:
        try:
            await log.delete_committed(view.group, view.topic, view.partitions.keys())
        except _NOT_ALLOWED as error:
            note(f"eventproc: lag monitors may show the group until its offsets expire, as {error}")
