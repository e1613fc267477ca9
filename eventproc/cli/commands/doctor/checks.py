"""Runs all the checks. One that fails does not stop the others."""

import secrets
from collections.abc import Iterator
from typing import get_args

from eventproc.cli.commands.doctor import catalog, groups
from eventproc.cli.commands.doctor.findings import Area, Finding
from eventproc.cli.log_access import LogAccess
from eventproc.cli.output import counted, one_line
from eventproc.coordination.store import PartitionManager, with_retries
from eventproc.logs import codec
from eventproc.model.errors import EventProcError
from eventproc.query.catalog.store import CatalogStore

_AREAS: tuple[Area, ...] = get_args(Area)
_STORE_FIX = "check the store's URL, its credentials and their rights, and that it can be reached"

_ADVERTISED_FIX = (
    "set that broker's advertised.listeners to an address that clients can reach, or open the way to this one"
)


def run_checks(log: LogAccess | None, manager: PartitionManager | None, wait: float) -> list[Finding]:
    return [*_check_services(log, manager, wait), _check_codec()]


def _check_codec() -> Finding:
    if codec.NAME == "compiled":
        return Finding("ok", "codec", "the compiled codec is in use")
    fix = f"unset {codec.VARIABLE}" if codec.IS_BUILT else codec.HOW_TO_BUILD
    return Finding("warning", "codec", "the Python codec is in use, which is slower", fix)


def _check_services(log: LogAccess | None, manager: PartitionManager | None, wait: float) -> list[Finding]:
    findings, topics = list[Finding](), None
    if log is None:
        findings.append(
            Finding("skipped", "broker", "no log is named, so no position is checked", "pass --log")
        )
    else:
        try:
            topics = log.call(lambda it: it.topics())
            findings.append(Finding("ok", "broker", f"it answers, and has {counted(len(topics), 'topic')}"))
            for error in log.call(lambda it: it.unreachable_brokers()):
                findings.append(Finding("error", "broker", one_line(error), _ADVERTISED_FIX))
        except EventProcError as error:
            fix = "check --log and --configuration, and that the broker runs"
            findings.append(Finding("error", "broker", one_line(error), fix))
    if manager is None:
        return [*findings, Finding("skipped", "store", "no store is named", "pass --store")]
    stored = CatalogStore(manager)
    try:
        if not (stored.list("groups/") or stored.list("catalog/")):  # before a probe creates it
            fix = "pass the --store that the workers use, or start one"
            return [*findings, Finding("error", "store", "it does not exist, or is empty", fix)]
    except EventProcError as error:
        return [*findings, Finding("error", "store", one_line(error), _STORE_FIX)]
    checks: dict[Area, Iterator[Finding]] = {
        "store": _probe(manager),
        "leases": groups.check(manager, None if topics is None else log, wait),
        "schemas": catalog.check(stored, topics),
    }
    for area, check in checks.items():
        try:
            for finding in check:
                findings.append(finding)
        except EventProcError as error:
            findings.append(Finding("error", area, one_line(error), _STORE_FIX))
    return sorted(findings, key=lambda each: _AREAS.index(each.area))


def _probe(manager: PartitionManager) -> Iterator[Finding]:
    key = f"probe-{secrets.token_hex(8)}"

    def write(data: bytes, version: str | None) -> str | None:
        return with_retries(lambda key: manager.write(key, data, version), key)

    stale = write(b"1", None)
    try:
        current = write(b"2", stale)
        refused = [write(b"3", None), write(b"4", stale)] == [None, None]
        safe = stale and refused and with_retries(manager.read, key) == (b"2", current)
    finally:
        with_retries(manager.delete, key)
    if safe:
        yield Finding("ok", "store", "it reads, writes and deletes, and refuses a stale write")
    else:
        text = "it does not honour conditional writes, so a partition could have two owners"
        yield Finding(
            "error", "store", text, "move to a store that does, such as Postgres, S3, Azure Blob or MinIO"
        )
