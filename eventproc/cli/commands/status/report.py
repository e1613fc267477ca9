"""What `status` says, as text."""

from collections import Counter
from datetime import timedelta

from eventproc.cli.output import counted, table
from eventproc.model.events import EPOCH
from eventproc.monitoring.reports import Report
from eventproc.streams.runtime.settings import GROUP_TOPIC


def list_lines(report: Report) -> list[str]:
    rows = [
        (each["topic"], each["group"], "damaged" if each["damaged"] else each["partition_count"])
        for each in report["groups"]
    ]
    return table(["TOPIC", "GROUP", "PARTITIONS"], rows)


def group_lines(report: Report) -> list[str]:
    members = [
        (
            each["id"],
            each["address"],
            each["state"] + (", leaving" if each["leaving"] else ""),
            _health(each),
            _load(each),
        )
        for each in report["members"]
    ]
    is_app = report["topic"] == GROUP_TOPIC
    topics = report.get("topics", [report])
    faults = (
        f"{about}: {each[name]}" for name, about in _ABOUT_GROUP.items() for each in topics if each[name]
    )
    remarks = list(dict.fromkeys(faults))
    remarks += [f"member {each['id']}: {each['damaged']}" for each in report["members"] if each["damaged"]]
    remarks += [
        f"{_partition_name(each)}{' is parked' if name == 'parked' else ''}: {each[name]}"
        for each in (*report["partitions"], *report.get("retries", ()))
        for name in ("damaged", "parked", "position_error")
        if each[name]
    ]
    remarks += [
        f"partition {each['partition']} of {place['topic']}: {place['position_error']}"
        for each in report["partitions"]
        for place in each.get("inputs", ())
        if place["position_error"]
    ]
    remarks += _task_remarks(report["partitions"]) if is_app else []
    read = f"topic {report['topic']}" if report["topic"] else counted(len(topics), "topic")
    return [
        f"streams app {report['group']}" if is_app else f"group {report['group']} on {read}",
        "",
        *(table(["MEMBER", "ADDRESS", "STATE", "HEALTH", "LOAD"], members) if members else ["no members"]),
        "",
        *(_task_table if is_app else _partition_table)(report["partitions"]),
        *(["", *_retry_table(report["retries"])] if report.get("retries") else []),
        *(["", *remarks] if remarks else []),
    ]


_ABOUT_GROUP = {"damaged": "the plan", "log_error": "no lag, as the log cannot be read"}


def _partition_name(partition: Report) -> str:
    return f"partition {partition['partition']}" + (
        f" of {partition['topic']}" if "topic" in partition else ""
    )


def _partition_table(partitions: list[Report]) -> list[str]:
    names = ["topic", "partition"] if any("topic" in each for each in partitions) else ["partition"]
    left = "waiting" if any("waiting" in each for each in partitions) else "lag"
    rows = [
        (
            *map(each.get, names),
            _owner(each),
            each["checkpoint"],
            each.get(left),
            _load(each),
            _last_move(each),
        )
        for each in partitions
    ]
    return table([*map(str.upper, names), "OWNER", "CHECKPOINT", left.upper(), "LOAD", "LAST MOVE"], rows)


def _retry_table(partitions: list[Report]) -> list[str]:
    rows = [
        (
            each["source"],
            f"{each['delay']:.12g}s",
            each["partition"],
            _owner(each),
            each["deferred"],
            each["waiting"],
        )
        for each in partitions
    ]
    return table(["RETRIES OF", "DELAY", "PARTITION", "OWNER", "DEFERRED", "WAITING"], rows)


def _task_table(tasks: list[Report]) -> list[str]:
    rows = [
        (
            each["partition"],
            _owner(each),
            *map(place.get, ("topic", "checkpoint", "lag")),
            _load(each),
            _last_move(each),
        )
        for each in tasks
        for place in each["inputs"] or [{}]
    ]
    return table(["PARTITION", "OWNER", "INPUT", "CHECKPOINT", "LAG", "LOAD", "LAST MOVE"], rows)


def _task_remarks(tasks: list[Report]) -> list[str]:
    waiting: dict[tuple[str, int], list[str]] = {}
    skipped = Counter[str]()
    for task in tasks:
        for sender in task["waiting_for"]:
            waiting.setdefault((sender["group"], sender["partition"]), []).append(str(task["partition"]))
        skipped.update({"{subject}, {reason}".format(**each): each["count"] for each in task["skipped"]})
    return [
        *(
            f"partition {number} of {app} holds back the event time of partition {', '.join(others)}"
            for (app, number), others in sorted(waiting.items())
        ),
        *(f"skipped {count}: {what}" for what, count in sorted(skipped.items())),
    ]


def _health(member: Report) -> str | None:
    if member["healthy"] is None:
        return None
    health = "healthy" if member["healthy"] else "unhealthy"
    return health if member["state"] == "alive" else f"last {health}"


def _load(part: Report) -> str | None:
    return None if part["load"] is None else f"{part['load']:.0%}"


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
