"""What `status` says: first as JSON, whose fields are a promise, and from that as text."""

from datetime import timedelta
from typing import Any

from eventproc.cli.log_access import Extent
from eventproc.cli.output import table
from eventproc.coordination.groups import GroupEntry, GroupView, MemberView, PartitionView
from eventproc.coordination.records import Checkpoint
from eventproc.logs.base import same_topic
from eventproc.model.events import EPOCH
from eventproc.streams.runtime.settings import GROUP_TOPIC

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


def group_report(view: GroupView, extents: dict[str, Extent] | None, log_error: str | None) -> Report:
    extent = extents.get(view.topic) if extents else None
    numbers = sorted({*view.partitions, *(extent.ends if extent else ())})
    partitions = [_partition(n, view.partitions.get(n, PartitionView()), extent) for n in numbers]
    if view.topic == GROUP_TOPIC:
        for each in partitions:
            each["inputs"] = _inputs(each["partition"], view.partitions[each["partition"]], extents)
    return {
        "topic": view.topic,
        "group": view.group,
        "damaged": view.damage,
        "log_error": log_error,
        "members": [_member(name, member) for name, member in view.members.items()],
        "partitions": partitions,
    }


def unreadable(report: Report) -> list[str]:
    """Why parts of a report are missing."""
    parts = [report, *report.get("groups", ()), *report.get("members", ()), *report.get("partitions", ())]
    return [fault for part in parts for name in ("damaged", "log_error") if (fault := part.get(name))]


def _member(name: str, member: MemberView) -> Report:
    record = member.record
    return {
        "id": name,
        "address": (record and record.address) or None,
        "state": member.state,
        # What a dead worker last said of itself is no longer true.
        "healthy": record.healthy if record and member.state != "dead" else None,
        "leaving": member.leaving,
        "damaged": member.damage,
    }


def _inputs(number: int, view: PartitionView, extents: dict[str, Extent] | None) -> list[Report]:
    inputs = []
    for topic, checkpoint in sorted(view.record.checkpoints.items() if view.record else ()):
        extent = extents.get(topic) if extents else None
        if extent and number not in extent.ends and checkpoint.offset == 0:
            continue  # it only stands in for a partition that this input does not have
        place = _place(number, checkpoint, extent)
        if extents and not extent:
            place["position_error"] = "the topic no longer exists"
        inputs.append({"topic": topic, **place})
    return inputs


def _place(number: int, checkpoint: Checkpoint | None, extent: Extent | None) -> Report:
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


def _partition(number: int, view: PartitionView, extent: Extent | None) -> Report:
    record = view.record
    return {
        "partition": number,
        "owner": record.owner if record else None,
        "owner_state": view.owner_state,
        "released_for": record.released_for if record else None,
        **_place(number, view.checkpoint, extent),
        "parked": record.parked if record else None,
        "damaged": view.damage,
        "moves": [
            {"epoch": move.epoch, "to": move.to, "why": move.why, "timestamp": round(move.at * 1000)}
            for move in (record.moves if record else ())
        ],
    }


def list_lines(report: Report) -> list[str]:
    rows = [
        (each["topic"], each["group"], "damaged" if each["damaged"] else each["partition_count"])
        for each in report["groups"]
    ]
    return table(["TOPIC", "GROUP", "PARTITIONS"], rows)


def group_lines(report: Report) -> list[str]:
    members = [(each["id"], each["address"], _state(each), _health(each)) for each in report["members"]]
    is_app = report["topic"] == GROUP_TOPIC
    remarks = [f"{about}: {report[name]}" for name, about in _ABOUT_GROUP.items() if report[name]]
    remarks += [f"member {each['id']}: {each['damaged']}" for each in report["members"] if each["damaged"]]
    remarks += [
        f"partition {each['partition']}{' is parked' if name == 'parked' else ''}: {each[name]}"
        for each in report["partitions"]
        for name in ("damaged", "parked", "position_error")
        if each[name]
    ]
    remarks += [
        f"partition {each['partition']} of {place['topic']}: {place['position_error']}"
        for each in report["partitions"]
        for place in each.get("inputs", ())
        if place["position_error"]
    ]
    return [
        f"streams app {report['group']}" if is_app else f"group {report['group']} on topic {report['topic']}",
        "",
        *(table(["MEMBER", "ADDRESS", "STATE", "HEALTH"], members) if members else ["no members"]),
        "",
        *(_task_table if is_app else _partition_table)(report["partitions"]),
        *(["", *remarks] if remarks else []),
    ]


_ABOUT_GROUP = {"damaged": "the plan", "log_error": "no lag, as the log cannot be read"}


def _partition_table(partitions: list[Report]) -> list[str]:
    rows = [
        (each["partition"], _owner(each), each["checkpoint"], each["lag"], _last_move(each))
        for each in partitions
    ]
    return table(["PARTITION", "OWNER", "CHECKPOINT", "LAG", "LAST MOVE"], rows)


def _task_table(tasks: list[Report]) -> list[str]:
    rows = [
        (each["partition"], _owner(each), *map(place.get, ("topic", "checkpoint", "lag")), _last_move(each))
        for each in tasks
        for place in each["inputs"] or [{}]
    ]
    return table(["PARTITION", "OWNER", "INPUT", "CHECKPOINT", "LAG", "LAST MOVE"], rows)


def _state(member: Report) -> str:
    return f"{member['state']}{', leaving' if member['leaving'] else ''}"


def _health(member: Report) -> str | None:
    if member["healthy"] is None:
        return None
    health = "healthy" if member["healthy"] else "unhealthy"
    return health if member["state"] == "alive" else f"last {health}"


def _owner(partition: Report) -> str:
    if partition["damaged"]:
        return "(damaged)"
    remark = partition["owner_state"] or partition["released_for"]
    return f"{partition['owner'] or 'none'}{'' if remark in (None, 'alive') else f' ({remark})'}"


def _last_move(partition: Report) -> str | None:
    if not partition["moves"]:
        return None
    move = partition["moves"][-1]
    return f"{EPOCH + timedelta(milliseconds=move['timestamp']):%Y-%m-%dT%H:%M:%SZ} {move['why']}"
