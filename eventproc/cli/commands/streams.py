"""`eventproc streams reset`: makes a stopped app drop its state, and process its input again.

It first stores what it is about to do, which keeps the app from starting and lets a repeat finish the work.
Local state needs no visit: the app gets a new incarnation, and a worker discards the files of any other.
"""

from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import replace

from eventproc.cli.arguments import POSITIONS, Args, Commands, add_actions, add_command, position
from eventproc.cli.confirmation import confirm, refuse_running
from eventproc.cli.log_access import LogAccess, opened_log
from eventproc.cli.output import counted, note, show, table
from eventproc.cli.store_access import groups_in, on_log, open_store, topics_of
from eventproc.coordination.deleting import Deletion
from eventproc.coordination.editing import edit
from eventproc.coordination.groups import GroupReader, GroupView
from eventproc.coordination.records import Keys, R, decode
from eventproc.coordination.store import PartitionManager, with_retries
from eventproc.logs.base import Log, same_topic
from eventproc.model.errors import ConfigurationError, PositionError, TopicNotFoundError
from eventproc.model.positions import EventPosition
from eventproc.streams.runtime.records import Manifest, manifest_key
from eventproc.streams.runtime.restart import Restart, Start, restart_key
from eventproc.streams.runtime.settings import GROUP_TOPIC, positions_group, transactional_id


def register(commands: Commands) -> None:
    actions = add_actions(commands, "streams", "reset a streams app")
    about = "drop a stopped app's state, so that it processes its input again from a position"
    parser = add_command(actions, "reset", _reset, about, "--store", "--log", "--dry-run", "--yes")
    parser.add_argument("app", metavar="APP", help="the application id")
    parser.add_argument(
        "--to", type=position, default="earliest", metavar="POSITION", help=f"{POSITIONS} (default: earliest)"
    )


def _reset(args: Args) -> None:
    manager, keys = open_store(args), Keys(GROUP_TOPIC, args.app)
    key, view = restart_key(keys), GroupReader(manager, GROUP_TOPIC, args.app).read()
    (view,) = refuse_running(manager, [view], "stop all its workers first")
    manifest, former = _read(manager, Manifest, manifest_key(keys)), _read(manager, Restart, key)
    if not (manifest or former):
        groups_in(manager)
        raise ConfigurationError(f"the store has no streams app {args.app!r}: `eventproc status` lists them")
    with opened_log(args, None) as log:
        restart = _planned(log, manifest, former, args.to)
        _check_log(manager, view, former, restart)
        show(*table(["TOPIC", "PARTITION", "BEFORE", "AFTER"], _rows(view, restart)))
        note(*(f"internal topic: {topic}" for topic in sorted(restart.topics)))
        effects = _effects(args.app, restart)
        if args.dry_run:
            note(f"dry run: this {', and '.join(effects)}")
            return
        confirm(args, *effects)
        deletion = Deletion(manager, view)
        try:
            with deletion.workers_kept_away():
                if _read(manager, Manifest, manifest_key(keys)) != manifest:
                    raise ConfigurationError(f"app {args.app!r} has just been started: stop it first")
                edit(manager, Restart, key, lambda old: replace(restart, token=old.token if old else ""))
                log.call(lambda log: _clear_log(log, view, restart))
                deletion.delete_records(keep=key)
            edit(manager, Restart, key, lambda old: old and replace(old, topics={}, complete=True))
        except BaseException as error:
            error.add_note("the app may be partly reset, and then refuses to start: repeat this command")
            raise
    note(f"reset streams app {args.app}")


def _read(manager: PartitionManager, kind: type[R], key: str) -> R | None:
    found = with_retries(manager.read, key)
    return decode(kind, key, found[0]) if found else None


def _planned(log: LogAccess, manifest: Manifest | None, former: Restart | None, to: EventPosition) -> Restart:
    """Only the app's records name its topics. A name that looks like one may be another app's."""
    starts = {}
    for topic in manifest.sources if manifest else former.starts if former else ():
        with suppress(TopicNotFoundError):  # the app may have given it up long ago
            offsets = log.resolve(topic, list(log.extent(topic).ends), to)
            extent = log.extent(topic)  # afterwards, or a busy topic's "latest" would lie past its end
            if fault := next(filter(None, map(extent.fault, offsets, offsets.values())), None):
                raise PositionError(
                    f"in topic {topic!r}, {fault}: give a time, or an offset that every input has"
                )
            numbers = sorted(offsets)
            starts[topic] = Start(
                extent.identity, [offsets[n] for n in numbers], [extent.ends[n] for n in numbers]
            )
    topics = {topic: each.identity for topic, each in manifest.topics.items()} if manifest else {}
    unfinished = former if former and not former.complete else None
    return Restart(
        starts=starts,
        topics=(unfinished.topics if unfinished else {}) | topics,
        transactional=any(each and each.transactional for each in (manifest, unfinished)),
        complete=False,
    )


def _check_log(manager: PartitionManager, view: GroupView, former: Restart | None, restart: Restart) -> None:
    """On another log, the same names would belong to someone else."""
    known = topics_of(manager, view)
    for topic, start in former.starts.items() if former else ():
        known.setdefault(topic, set()).update(filter(None, [start.identity]))
    if not any(on_log(known, start.identity) for start in restart.starts.values()):
        raise PositionError(
            f"this log has none of the topics that app {view.group!r} has read, so nothing was changed: "
            "check --log. If they were deleted, use `eventproc groups delete`"
        )


def _rows(view: GroupView, restart: Restart) -> list[tuple[str, int, int | None, int]]:
    before: Mapping[tuple[str, int], int] = {
        (topic, number): at.offset
        for number, each in view.partitions.items()
        for topic, at in (each.record.checkpoints.items() if each.record else ())
    }
    return [
        (topic, number, before.get((topic, number)), offset)
        for topic, start in sorted(restart.starts.items())
        for number, offset in enumerate(start.offsets)
    ]


def _effects(app: str, restart: Restart) -> list[str]:
    return [
        f"deletes the state of streams app {app}, with {counted(len(restart.topics), 'internal topic')}",
        "starts its streams at AFTER, but its tables at their first record, and a stream that it fills "
        "itself at its present end",
        "leaves its output topics, which get the results again",
    ]


async def _clear_log(log: Log, view: GroupView, restart: Restart) -> None:
    if restart.transactional:
        group = positions_group(view.group)
        for task in view.partitions:  # so that no frozen worker's transaction brings its positions back
            await log.writer(transactional_id(view.group, task), group).start()
        await log.delete_positions(group)
    for topic, identity in restart.topics.items():
        with suppress(TopicNotFoundError):
            if same_topic((await log.describe(topic)).identity, identity):
                await log.delete_topic(topic)
            else:
                note(f"eventproc: {topic} stays, as it has been created again and may be another app's")
