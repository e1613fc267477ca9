"""The store and the group that the command line names."""

from eventproc.cli.arguments import Args, UsageError, needed
from eventproc.cli.log_access import named_topic
from eventproc.coordination.groups import GroupEntry, GroupReader, GroupView, list_groups
from eventproc.coordination.store import PartitionManager
from eventproc.model.errors import ConfigurationError


def open_store(args: Args) -> PartitionManager:
    return PartitionManager.from_url(needed(args, "store"))


def groups_in(manager: PartitionManager) -> list[GroupEntry]:
    """An empty store is an error, since that is all that a mistyped path or prefix looks like."""
    if not (groups := list_groups(manager)):
        raise ConfigurationError(
            "the store does not exist, or holds no group: check that its URL is the one that the workers use"
        )
    return groups


def find_group(args: Args, manager: PartitionManager) -> tuple[GroupReader, GroupView]:
    """A group that exists, and a first look at it."""
    if args.group is None:
        raise UsageError("the group is missing: pass --group NAME, which `eventproc status` lists")
    topic = named_topic(args)
    topics = [topic] if topic else [each.topic for each in groups_in(manager) if each.group == args.group]
    if len(topics) > 1:
        raise UsageError(f"group {args.group!r} reads the topics {', '.join(topics)}: choose with --topic")
    if topics:
        reader = GroupReader(manager, topics[0], args.group)
        if (view := reader.read()).exists:
            return reader, view
        groups_in(manager)
    where = f" on topic {topic!r}" if topic else ""
    raise ConfigurationError(
        f"the store has no group {args.group!r}{where}: `eventproc status` lists its groups"
    )
