"""Tells whether a member is alive, if its *host* renews the leases of many workers with one record.

Such a member names its host in its id, and rewrites its own record only when that has news. So its heartbeat
is the pair of that record's version and its entry in the host's record. `shared_heartbeat.py` writes those.
"""

import re
from collections.abc import Mapping
from typing import Any

from eventproc.coordination.messages import StoreCall
from eventproc.coordination.records import Record, decode
from eventproc.coordination.store import PartitionManager
from eventproc.model.errors import DamagedRecordError

HOSTS = "hosts/"
_HOSTED = re.compile(r"/fleet/member-(?P<member>(?P<worker>on-(?P<host>[0-9a-f]+)-[0-9a-f]+)-[0-9]+)\Z")
#: Between the two parts of a heartbeat's version.
_SEPARATOR = "\0"


class HostRecord(Record, frozen=True, kw_only=True):
    #: By member id, the number of the last beat that renewed its lease.
    renewed: dict[str, int]


def host_key(host: str) -> str:
    return HOSTS + host


def hosted_worker_id(host: str, worker_id: str) -> str:
    return f"on-{host}-{worker_id}"


def hosted(key: str) -> re.Match[str] | None:
    """The `member`, `worker` and `host`, if this is the key of a hosted member's record."""
    return _HOSTED.search(key)


def with_beat(version: str, member: str, host: HostRecord | str | None) -> str:
    """A version that changes whenever the member's lease is renewed, in either way.

    If the host's record cannot be read, `host` is its version: any write of it may have been a renewal.
    """
    beat = host.renewed.get(member) if isinstance(host, HostRecord) else host
    return f"{version}{_SEPARATOR}{beat}"


class Heartbeats:
    """Makes the protocol's store calls, with the hosts' beats in the versions of their members' records.

    It reads each host's record once, so use one only for calls that were made before that.
    """

    def __init__(self, manager: PartitionManager) -> None:
        self._manager = manager
        self._hosts: dict[str, HostRecord | str | None] = {}

    def call(self, call: StoreCall, caller: str) -> Any:
        """`caller` is the worker's id. The versions of its own records are the store's."""
        args: tuple[Any, ...] = call.args
        if call.method == "write" and args[2] and hosted(args[0]):
            args = args[0], args[1], args[2].partition(_SEPARATOR)[0]
        result = getattr(self._manager, call.method)(*args)
        if call.method == "read" and result:
            return result[0], self._version(args[0], result[1], caller)
        return self.listing(result, caller) if call.method == "list" else result

    def listing(self, versions: Mapping[str, str], caller: str) -> dict[str, str]:
        return {key: self._version(key, version, caller) for key, version in versions.items()}

    def _version(self, key: str, version: str, caller: str) -> str:
        if not (named := hosted(key)) or named["worker"] == caller:
            return version
        if (host := named["host"]) not in self._hosts:
            self._hosts[host] = _read_host(self._manager, host_key(host))
        return with_beat(version, named["member"], self._hosts[host])


def _read_host(manager: PartitionManager, key: str) -> HostRecord | str | None:
    found = None
    try:
        found = manager.read(key)
        return decode(HostRecord, key, found[0]) if found else None
    except DamagedRecordError:
        return found[1] if found else None
