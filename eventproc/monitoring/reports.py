"""Consumer groups as JSON, for `eventproc status` and the admin API. The field names are public."""

from typing import Any

from eventproc.coordination.groups import GroupEntry, GroupView, MemberView, PartitionView
from eventproc.coordination.records import Checkpoint, TaskReport, WorkerLoad
from eventproc.core.processor.retry_names import RetryTopic, is_retry_topic
from eventproc.logs.base import Log, OffsetRange, offset_range, same_topic
from eventproc.model.errors import TopicNotFoundError
from eventproc.streams.runtime.counts import skipped_in
from eventproc.streams.runtime.settings import END_PREFIX, GROUP_TOPIC

Report = dict[str, Any]


def list_report(entries: list[GroupEntry], topic: str | None) -> Report:
    return {
        "groups": [
            {"topic": each.topic, "group": each.group, "partition_count": each.partition_count}
            | {"damaged": each.damage}
            for each in entries
            if topic in (None, each.topic)
        ]
    }


def group_report(view: GroupView, extents: dict[str, OffsetRange] | None, log_error: str | None) -> Report:
    extent = extents.get(view.topic) if extents else None
    numbers = sorted({*view.partitions, *(extent.ends if extent else ())})
    partitions = [_partition(n, view.partitions.get(n, PartitionView()), extent) for n in numbers]
    loads = {name: _load_of(member) for name, member in view.members.items()}
    for each in partitions:
        load = loads.get(each["owner"])
        task_load = load and load.tasks.get(view.topic, {}).get(each["partition"])
        each["load"] = round(task_load.share, 3) if task_load else None
    if is_retry_topic(view.topic):  # its events are meant to wait
        for each in partitions:
            each |= {"lag": None, "waiting": each["lag"], "deferred": each["end_offset"]}
    if view.topic == GROUP_TOPIC:
        for each in partitions:
            task = view.partitions[each["partition"]]
            each |= {"inputs": _inputs(each["partition"], task, extents), **_task_report(task)}
    return {
        "topic": view.topic,
        "group": view.group,
        "damaged": view.damage,
        "log_error": log_error,
        "members": [_member(name, member) for name, member in view.members.items()],
        "partitions": partitions,
    }


def combined_report(reports: list[Report]) -> Report:
    """One group on several topics. The fields are as for one, and each partition names its topic."""
    members: dict[str, Report] = {}
    for member in (each for report in reports for each in report["members"]):
        members.setdefault(member["id"], member)
    faults = "damaged", "log_error"
    return {
        "topic": None,
        "topics": [{name: report[name] for name in ("topic", *faults)} for report in reports],
        "group": reports[0]["group"],
        **{name: next(filter(None, (report[name] for report in reports)), None) for name in faults},
        "members": list(members.values()),
        "partitions": [{"topic": it["topic"], **each} for it in reports for each in it["partitions"]],
    }


def with_retries_of(report: Report, retries: dict[RetryTopic, Report]) -> Report:
    """Add the partitions of the group's retry topics, if it has any."""
    partitions = [
        {"topic": retry.name, "source": retry.source, "delay": retry.delay_ms / 1000, **each}
        for retry, own in retries.items()
        for each in own["partitions"]
    ]
    faults = {
        name: next(filter(None, (each[name] for each in (report, *retries.values()))), None)
        for name in ("damaged", "log_error")
    }
    return report | faults | {"retries": partitions} if retries else report


def unreadable(report: Report) -> list[str]:
    """Why parts of a report are missing."""
    parts = [
        report,
        *(it for name in ("groups", "members", "partitions", "retries") for it in report.get(name, ())),
    ]
    faults = (part.get(name) for part in parts for name in ("damaged", "log_error"))
    return list(dict.fromkeys(filter(None, faults)))  # a damaged heartbeat is each of its partitions' fault


def positions_in(report: Report) -> list[tuple[int, Report]]:
    """The report's position in each partition of each input, with the partition's number."""
    return [
        (each["partition"], position)
        for each in report["partitions"]
        for position in each.get("inputs", [each])
    ]


def total_lag(report: Report) -> int | None:
    known = [position["lag"] for _, position in positions_in(report) if position["lag"] is not None]
    return sum(known) if known else None


def inputs_of(app: GroupView) -> list[str]:
    """The topics in which a StreamsApp has checkpoints, also those that it no longer reads."""
    return sorted({topic for view in app.partitions.values() for topic in _input_checkpoints(view)})


async def extents_of(log: Log, view: GroupView) -> dict[str, OffsetRange]:
    """An app's former input may have been deleted. If all are missing, this is the wrong log."""
    topics, found = inputs_of(view) if view.topic == GROUP_TOPIC else [view.topic], {}
    for topic in topics:
        try:
            found[topic] = await offset_range(log, topic)
        except TopicNotFoundError:
            if not found and topic == topics[-1]:
                raise
    return found


def _member(name: str, member: MemberView) -> Report:
    record, load = member.record, _load_of(member)
    return {
        "id": name,
        "address": (record and record.address) or None,
        "state": member.state,
        # What a dead worker last said of itself is no longer true.
        "healthy": record.healthy if record and member.state != "dead" else None,
        "leaving": member.leaving,
        "load": round(load.share, 3) if load else None,
        "damaged": member.damage,
    }


def _load_of(member: MemberView) -> WorkerLoad | None:
    return member.record.load if member.record and member.state != "dead" else None


def _input_checkpoints(view: PartitionView) -> dict[str, Checkpoint]:
    checkpoints = view.record.checkpoints if view.record else {}
    return {name: each for name, each in checkpoints.items() if not name.startswith(END_PREFIX)}


def _inputs(number: int, view: PartitionView, extents: dict[str, OffsetRange] | None) -> list[Report]:
    inputs = []
    for topic, checkpoint in sorted(_input_checkpoints(view).items()):
        extent = extents.get(topic) if extents else None
        if extent and number not in extent.ends and checkpoint.offset == 0:
            continue  # it only stands in for a partition that this input does not have
        position = _position(number, checkpoint, extent)
        if extents and not extent:
            position["position_error"] = "the topic no longer exists"
        inputs.append({"topic": topic, **position})
    return inputs


def _task_report(view: PartitionView) -> Report:
    report = view.record.report if view.record else TaskReport()
    awaited = report.waiting_for if view.owner_state not in (None, "dead") else []
    return {
        "skipped": [
            {"subject": subject, "reason": reason, "count": count}
            for (subject, reason), count in sorted(skipped_in(report.counts).items())
        ],
        "waiting_for": [{"group": app, "partition": number} for app, number in awaited],
    }


def _position(number: int, checkpoint: Checkpoint | None, extent: OffsetRange | None) -> Report:
    end = extent.ends.get(number) if extent else None
    lag = fault = None
    if extent and end is None:
        fault = "the topic no longer has this partition"
    elif extent and checkpoint and not same_topic(checkpoint.identity, extent.identity):
        fault = "the checkpoint is from another topic of this name, on another log or since recreated"
    elif extent and checkpoint and end is not None:
        fault = extent.fault(number, checkpoint.offset)
        lag = end - checkpoint.offset if checkpoint.offset <= end else None
    offset = checkpoint.offset if checkpoint else None
    return {"checkpoint": offset, "end_offset": end, "lag": lag, "position_error": fault}


def _partition(number: int, view: PartitionView, extent: OffsetRange | None) -> Report:
    record = view.record
    return {
        "partition": number,
        "owner": record.owner if record else None,
        "owner_state": view.owner_state,
        "released_for": record.released_for if record else None,
        **_position(number, view.checkpoint, extent),
        "parked": record.parked if record else None,
        "damaged": view.damage,
        "moves": [
            {"epoch": move.epoch, "to": move.to, "why": move.why, "timestamp": round(move.at * 1000)}
            for move in (record.moves if record else ())
        ],
    }
