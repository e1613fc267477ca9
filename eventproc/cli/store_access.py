"""The store and the group that the command line names."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from eventproc.cli.arguments import Args, UsageError, required_url, setting
from eventproc.cli.log_access import named_topic
from eventproc.coordination.groups import GroupEntry, GroupReader, GroupView, list_groups
from eventproc.coordination.records import Keys, decode
from eventproc.coordination.store import PartitionManager, with_retries
from eventproc.core.processor.retry_names import RetryTopic, retry_topics_among
from eventproc.logs.base import same_log
from eventproc.model.errors import ConfigurationError, DamagedRecordError
from eventproc.monitoring.reports import inputs_of
from eventproc.streams.runtime.records import InternalTopic, Manifest, manifest_key
from eventproc.streams.runtime.settings import END_PREFIX, GROUP_TOPIC


def open_store(args: Args) -> PartitionManager:
    return PartitionManager.from_url(required_url(args, "store"))


def groups_in(manager: PartitionManager) -> list[GroupEntry]:
    """An empty store is an error, since that is all that a mistyped path or prefix looks like."""
    if not (groups := list_groups(manager)):
        raise ConfigurationError(
            "the store does not exist, or holds no group: check that its URL is the one that the workers use"
        )
    return groups


def named_topic_or_app(args: Args) -> str | None:
    return GROUP_TOPIC if args.topic == GROUP_TOPIC else named_topic(args)


def topics_read_by(manager: PartitionManager, group: str) -> list[str]:
    """Without their retry topics."""
    topics = [each.topic for each in groups_in(manager) if each.group == group]
    retries = {each.name for each in retry_topics_among(topics, topics, group)}
    return [topic for topic in topics if topic not in retries]


def retry_topics_of(manager: PartitionManager, group: str, topics: Iterable[str]) -> list[RetryTopic]:
    return retry_topics_among((it.topic for it in list_groups(manager) if it.group == group), topics, group)


def find_group(
    args: Args, manager: PartitionManager, *, remains: bool = False
) -> tuple[GroupReader, GroupView]:
    """The reader and current state of the group that --group names. It must exist.

    With `remains`, any record will do, such as one that an interrupted deletion has left.
    """
    if args.group is None:
        raise UsageError("the group is missing: pass --group NAME, which `eventproc status` lists")
    topic = named_topic_or_app(args)
    topics = [topic] if topic else topics_read_by(manager, args.group)
    if len(topics) > 1:
        raise UsageError(f"group {args.group!r} reads the topics {', '.join(topics)}: choose with --topic")
    if topics:
        reader, view = read_group(manager, topics[0], args.group)
        keys = Keys(view.topic, view.group)
        # A deleted group's plan stays, if it points to the shared fleet.
        if view.exists or (remains and with_retries(manager.list, keys.root).keys() - {keys.plan}):
            return reader, view
        groups_in(manager)
    where = f" on topic {topic!r}" if topic else ""
    raise ConfigurationError(
        f"the store has no group {args.group!r}{where}: `eventproc status` lists its groups"
    )


def read_group(manager: PartitionManager, topic: str, group: str) -> tuple[GroupReader, GroupView]:
    """Read a group, or the StreamsApp of that name if the topic has no such group."""
    reader = GroupReader(manager, topic, group)
    if not (view := reader.read()).exists:
        of_app = GroupReader(manager, GROUP_TOPIC, group)
        if (app := of_app.read()).exists:
            return of_app, app
    return reader, view


def readers_of(manager: PartitionManager, groups: list[GroupEntry], topic: str) -> list[str]:
    def topics(entry: GroupEntry) -> list[str]:
        if entry.topic != GROUP_TOPIC:
            return [entry.topic]
        return inputs_of(GroupReader(manager, entry.topic, entry.group).read())

    return [each.group for each in groups if topic in topics(each)]


def users_of(args: Args, topic: str, identity: str | None) -> list[GroupView]:
    """The groups in the store, if one is named, that read this topic on this log or keep state in it."""
    if not setting(args, "store"):
        return []
    manager = open_store(args)
    entries = [each for each in list_groups(manager) if each.topic in (topic, GROUP_TOPIC)]
    views = [GroupReader(manager, each.topic, each.group).read() for each in entries]
    return [
        view for view in views if topic in (known := topics_of(manager, view)) and on_log(known, identity)
    ]


def refuse_missing_store(args: Args) -> None:
    """Only a directory can be told to be missing: an unused prefix of a bucket looks like an emptied one.

    The variable is exempt, as it is often set before the first worker has created the store.
    """
    scheme, _, directory = (args.store or "").partition("://")
    if scheme.lower() == "file" and not Path(directory).expanduser().exists():
        raise ConfigurationError(
            f"nothing was changed: the directory of --store, {directory}, does not exist, so live workers "
            "cannot be checked for. Correct it, or leave --store out if no worker has run yet"
        )


def unseen_workers(args: Args) -> str | None:
    """Why `users_of` cannot see any worker, if so. A mistyped store looks like an empty one."""
    if not setting(args, "store"):
        return "no --store is named"
    return None if list_groups(open_store(args)) else "the store holds no group"


def topics_of(manager: PartitionManager, view: GroupView) -> dict[str, set[str]]:
    """The topics that the group reads or keeps state in, each with the identities that it has recorded."""
    found = [(topic, each.identity) for topic, each in internal_topics_of(manager, view).items()]
    found += global_tables_of(manager, view).items()
    for each in view.partitions.values():
        checkpoints = each.record.checkpoints if each.record else {}
        found += [(name.removeprefix(END_PREFIX), at.identity) for name, at in checkpoints.items()]
    known: dict[str, set[str]] = {} if view.topic == GROUP_TOPIC else {view.topic: set()}
    if any(each.damage for each in view.partitions.values()) and (manifest := _manifest_of(manager, view)):
        found += [(topic, None) for topic in manifest.sources]  # which the damage may hide
    for topic, identity in found:
        known.setdefault(topic, set()).update(filter(None, [identity]))
    return known


def internal_topics_of(manager: PartitionManager, view: GroupView) -> dict[str, InternalTopic]:
    """A streams app's changelog and repartition topics, if its manifest can be read."""
    return manifest.topics if (manifest := _manifest_of(manager, view)) else {}


def global_tables_of(manager: PartitionManager, view: GroupView) -> dict[str, str | None]:
    """The topics of a streams app's global tables, with their identities."""
    return manifest.global_tables if (manifest := _manifest_of(manager, view)) else {}


def _manifest_of(manager: PartitionManager, view: GroupView) -> Manifest | None:
    key = manifest_key(Keys(view.topic, view.group))
    with suppress(DamagedRecordError):
        if view.topic == GROUP_TOPIC and (found := with_retries(manager.read, key)):
            return decode(Manifest, key, found[0])
    return None


def on_log(known: Mapping[str, set[str]], identity: str | None) -> bool:
    """Whether a group with these `topics_of` may be on the log that has a topic with this identity."""
    identities = set[str]().union(*known.values())
    return not identities or any(same_log(each, identity) for each in identities)
