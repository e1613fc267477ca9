"""`eventproc checkpoints`: export, import, reset and skip."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime

from msgspec.structs import replace

from eventproc.cli.arguments import (
    POSITIONS,
    Args,
    Commands,
    add_actions,
    add_command,
    add_partitions,
    opened_input,
    position,
)
from eventproc.cli.commands.checkpoints import exports, skip
from eventproc.cli.log_access import opened_log
from eventproc.cli.output import counted, note, show, table
from eventproc.cli.store_access import find_group, open_store, read_group, retry_topics_of
from eventproc.coordination.groups import GroupReader, GroupView, PartitionView
from eventproc.coordination.records import Checkpoint
from eventproc.coordination.resetting import reset_checkpoints
from eventproc.coordination.store import PartitionManager
from eventproc.logs.base import OffsetRange, same_log, same_topic
from eventproc.model.checks import check_group
from eventproc.model.errors import ConfigurationError, DamagedRecordError, PositionError, TopicNotFoundError
from eventproc.streams.runtime.settings import GROUP_TOPIC

#: How long owners get to hand over, in addition to the time that a dead owner's lease takes to expire.
_HANDOFF_TIMEOUT = 60.0
#: Counted from here, seconds fit a sink's 32-bit column until 2088.
_CLOCK_START = datetime(2020, 1, 1, tzinfo=UTC)


def register(commands: Commands) -> None:
    actions = add_actions(commands, "checkpoints", "export, import or reset checkpoints, or skip an event")
    add_command(actions, "export", _export, "print a group's checkpoints", "--store", "--topic", "--group")
    writing = "--store", "--log", "--group", "--dry-run"
    about = "store exported checkpoints, under the file's group or --group; workers may be running"
    parser = add_command(actions, "import", _import, about, *writing)
    parser.add_argument("file", metavar="FILE", help="- for stdin")
    about = "move a group's checkpoints; workers may be running"
    parser = add_command(actions, "reset", _reset, about, *writing, "--topic")
    parser.add_argument("--to", type=position, required=True, metavar="POSITION", help=POSITIONS)
    add_partitions(parser)
    parser.add_argument(
        "--other-log",
        action="store_true",
        help="the group moves to this log, and gives up its place in its old one",
    )
    skip.register(actions)


def _export(args: Args) -> None:
    _, view = find_group(args, manager := open_store(args))
    _refuse_app(view)
    retries = (_exported(each) for each in _retries_of(manager, view))
    export = _exported(view)._replace(retries=tuple(each for each in retries if each.checkpoints))
    show(*exports.encode(export).split("\n"))


def _retries_of(manager: PartitionManager, view: GroupView) -> list[GroupView]:
    found = retry_topics_of(manager, view.group, [view.topic])
    return [GroupReader(manager, each.name, view.group).read() for each in found]


def _exported(view: GroupView) -> exports.Export:
    _refuse_damage(view, view.partitions)
    epochs = {number: each.record.epoch for number, each in view.partitions.items() if each.record}
    return exports.Export(view.topic, view.group, _checkpoints(view), epochs)


def _import(args: Args) -> None:
    with opened_input(args.file) as source:
        export = exports.decode(source.read(exports.MAX_FILE + 1))
    topic, checkpoints, epochs = export.topic, export.checkpoints, export.epochs
    group = check_group(export.group if args.group is None else args.group, "the group")
    manager = open_store(args)
    with opened_log(args, topic) as log:
        extent = log.extent(topic)
    for partition, checkpoint in checkpoints.items():
        if not same_topic(checkpoint.identity, extent.identity):
            recreated = same_log(checkpoint.identity, extent.identity)
            other = "an earlier topic" if recreated else "another log's topic"
            raise PositionError(
                f"the checkpoint of partition {partition} is from {other} named {topic!r}, so its offset "
                f"means nothing here: its identity is {checkpoint.identity}, and not {extent.identity}"
            )
    extent.choose(checkpoints)
    _, view = read_group(manager, topic, group)
    _refuse_app(view)
    targets = {partition: replace(at, identity=extent.identity) for partition, at in checkpoints.items()}
    # A partition that the file lacks may have had owners too. With no record here, it would start at 1.
    unclaimed = {n for n in extent.ends if view.partitions.get(n, PartitionView()) == PartitionView()}
    floors = _epoch_floors(epochs, unclaimed | targets.keys())
    _write(manager, view, extent, targets, floors, dry_run=args.dry_run)
    if left_out := sorted(extent.ends.keys() - targets.keys()):
        note(f"the file lacks partitions {left_out}: each keeps its checkpoint, or starts as a new one does")
    if group == export.group:
        for retry in export.retries:
            _import_retries(args, manager, retry)
    elif export.retries:
        note(f"the events that group {export.group} has deferred come back only to a group of that name")


def _import_retries(args: Args, manager: PartitionManager, retry: exports.Export) -> None:
    """Only where the store has no checkpoint. Moving one back would repeat events that are deferred again."""
    view = GroupReader(manager, retry.topic, retry.group).read()
    with opened_log(args, retry.topic) as log:
        try:
            extent = log.extent(retry.topic)
        except TopicNotFoundError:
            return
    targets = {
        n: at if at.offset >= extent.firsts[n] else Checkpoint(extent.firsts[n], extent.identity)  # trimmed
        for n, at in retry.checkpoints.items()
        if n in extent.ends.keys() - _checkpoints(view).keys() and same_topic(at.identity, extent.identity)
    }
    if targets:
        _write(manager, view, extent, targets, _epoch_floors(retry.epochs, targets), dry_run=args.dry_run)


def _epoch_floors(exported: Mapping[int, int], partitions: Iterable[int]) -> dict[int, int]:
    """Epochs at least as high as any that a sink has seen. The exported ones may be too low, if the group ran
    on after the export. A count of seconds is higher, as a partition is claimed far less than once a second.
    """
    seconds = int((datetime.now(UTC) - _CLOCK_START).total_seconds())
    return {partition: max(exported.get(partition, 0), seconds) for partition in partitions}


def _reset(args: Args) -> None:
    manager = open_store(args)
    _, view = find_group(args, manager)
    _refuse_app(view)
    with opened_log(args, view.topic) as log:
        found = log.extent(view.topic)
        offsets = log.resolve(view.topic, found.choose(args.partition), args.to)
        extent = log.extent(view.topic)  # afterwards, or a busy topic's "latest" would lie past its end
    on_this_log = all(same_log(at.identity, found.identity) for at in _checkpoints(view).values())
    if not (on_this_log or args.other_log):
        raise PositionError(
            f"the checkpoints of group {view.group!r} are from another log, where its workers would lose "
            "their place: check --log, or pass --other-log if the group is moving"
        )
    targets = {partition: Checkpoint(offset, found.identity) for partition, offset in offsets.items()}
    _write(manager, view, extent, targets, {}, dry_run=args.dry_run)
    for retry in _retries_of(manager, view):
        note(
            "deferred events still come back, even those that this repeats or skips. To drop those that "
            f"wait, reset with --topic {retry.topic} --to latest"
        )


def _write(
    manager: PartitionManager,
    view: GroupView,
    extent: OffsetRange,
    targets: dict[int, Checkpoint],
    epoch_floors: Mapping[int, int],
    *,
    dry_run: bool,
) -> None:
    extent.check({partition: at.offset for partition, at in targets.items()})
    if len(targets) == len(extent.ends):
        gone = view.partitions.keys() - extent.ends.keys()
        targets = targets | dict.fromkeys(gone, Checkpoint(0, extent.identity))
    _refuse_damage(view, targets)
    before = _checkpoints(view)
    if not dry_run:
        if view.members:
            note("waiting for the group's workers to hand the partitions over")
        lease = max((member.lease_duration or 0 for member in view.members.values()), default=0)
        wanted = {n: {view.topic: targets[n]} if n in targets else {} for n in {*targets, *epoch_floors}}
        try:
            replaced = reset_checkpoints(
                manager,
                view.topic,
                view.group,
                len(extent.ends),
                wanted,
                _HANDOFF_TIMEOUT + lease,
                epoch_floors,
            )
        except KeyboardInterrupt as interrupt:
            interrupt.add_note("some checkpoints may have changed: see `eventproc status`")
            raise
        stored = {partition: old[view.topic] for partition, old in replaced.items() if view.topic in old}
        # The view also has the positions of `checkpoint_in`, which a dead owner may have left ahead.
        before = {n: before[n] if (_distance(before.get(n), at) or 0) < 0 else at for n, at in stored.items()}
    rows = [(n, *_change(before.get(n), at, gone=n not in extent.ends)) for n, at in sorted(targets.items())]
    show(*table(["PARTITION", "BEFORE", "AFTER", "EFFECT"], rows))
    subject = (
        f"{counted(len(targets), 'checkpoint')} of {'' if view.exists else 'the new '}group {view.group}"
    )
    done = f"{subject} on topic {view.topic}: {_totals(before, targets, extent)}"
    note(f"dry run: would set {done}" if dry_run else f"set {done}")


def _distance(old: Checkpoint | None, new: Checkpoint) -> int | None:
    """How far a checkpoint moves on, if the two can be compared."""
    return new.offset - old.offset if old and same_topic(old.identity, new.identity) else None


def _change(old: Checkpoint | None, new: Checkpoint, *, gone: bool) -> tuple[int | None, int | None, str]:
    before, step = old.offset if old else None, _distance(old, new)
    if gone:
        return before, None, "dropped, as the topic no longer has it"
    if step is None:
        return before, new.offset, "replaces a checkpoint of another topic" if old else "first checkpoint"
    return before, new.offset, f"{'skips' if step > 0 else 'repeats'} {abs(step):,}" if step else "none"


def _totals(before: Mapping[int, Checkpoint], targets: Mapping[int, Checkpoint], extent: OffsetRange) -> str:
    found = [_distance(before.get(n), at) for n, at in targets.items() if n in extent.ends]
    steps = [step for step in found if step is not None]
    repeated, skipped = sum(-step for step in steps if step < 0), sum(step for step in steps if step > 0)
    parts = [f"{counted(repeated, 'offset')} repeated, {skipped:,} skipped"] if steps else []
    if None in found:
        parts.append(f"{counted(found.count(None), 'partition')} had none on this topic")
    return "; ".join(parts)


def _checkpoints(view: GroupView) -> dict[int, Checkpoint]:
    return {number: each.checkpoint for number, each in view.partitions.items() if each.checkpoint}


def _refuse_app(view: GroupView) -> None:
    if view.topic == GROUP_TOPIC:
        raise ConfigurationError(
            f"group {view.group!r} is a StreamsApp, whose checkpoints go with its state and cannot be "
            "exported, imported or reset alone. Stop its workers, and use `eventproc streams reset` to "
            "process its input again, or `eventproc groups delete` or `await StreamsApp.delete(manager)`"
        )


def _refuse_damage(view: GroupView, partitions: Iterable[int]) -> None:
    for damage in view.damage, *(view.partitions[n].damage for n in partitions if n in view.partitions):
        if damage:
            raise DamagedRecordError(damage)
