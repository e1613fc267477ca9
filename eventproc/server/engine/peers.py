"""The servers' heartbeats in the store. They tell how each server's queries are doing."""

import math
import threading
from contextlib import suppress
from typing import NamedTuple

from eventproc.coordination.hosts import HOSTS, host_key
from eventproc.coordination.records import R, Record
from eventproc.model.errors import DamagedRecordError
from eventproc.model.timing import clock
from eventproc.query.catalog.store import CatalogStore
from eventproc.server.engine.persistent import QueryReport

SERVERS, PUSH_QUERIES = "catalog/servers/", "catalog/push/"
#: A server that has been silent for this many of its leases is forgotten, with its push queries.
_FORGET_AFTER_LEASES = 3


class ServerRecord(Record, frozen=True, kw_only=True):
    address: str
    lease_duration: float
    queries: dict[str, QueryReport]
    #: Its queries know of all the writers that this many commands have started.
    applied: int = 0


class Peer(NamedTuple):
    record: ServerRecord
    version: str
    #: When that version was first seen.
    seen_at: float

    @property
    def silent_leases(self) -> float:
        """The time since its last heartbeat, in lease durations."""
        return (clock() - self.seen_at) / self.record.lease_duration


class ServerRegistry:
    """Its methods block."""

    def __init__(self, store: CatalogStore, server_id: str) -> None:
        self._store, self._server_id = store, server_id
        #: The other servers, by id. Replaced, never changed in place.
        self.peers: dict[str, Peer] = {}
        self._lock = threading.Lock()
        #: The versions of the hosts' records at the last sweep.
        self._hosts: dict[str, str] = {}
        self._sweep_at = -math.inf

    def heartbeat(self, record: ServerRecord) -> None:
        own = SERVERS + self._server_id
        with self._lock:
            listed = self._store.list(SERVERS)
            self._store.write(own, record, listed.pop(own, None))
            self._read_peers(listed)
            if clock() >= self._sweep_at:
                self._sweep_at = clock() + _FORGET_AFTER_LEASES * record.lease_duration
                self._sweep_hosts()

    def all_have_applied(self, command: int) -> bool:
        """Whether every other server has, apart from those that have been silent for a lease."""
        with self._lock:
            listed = self._store.list(SERVERS)
            listed.pop(SERVERS + self._server_id, None)
            self._read_peers(listed)
        return all(each.record.applied > command or each.silent_leases > 1 for each in self.peers.values())

    def _read_peers(self, listed: dict[str, str]) -> None:
        peers = {}
        for key, version in listed.items():
            peer = self.peers.get(name := key.removeprefix(SERVERS))
            if not peer or peer.version != version:
                found, read_version = read_undamaged(self._store, ServerRecord, key)
                peer = Peer(found, read_version, clock()) if found and read_version else None
            if peer and peer.silent_leases < _FORGET_AFTER_LEASES:
                peers[name] = peer
            elif peer:
                self.forget(name)
        self.peers = peers

    def _sweep_hosts(self) -> None:
        """Delete the records of hosts that are gone. A forgotten server may still be renewing its leases."""
        listed, known = self._store.list(HOSTS), {*map(host_key, [self._server_id, *self.peers])}
        former, self._hosts = self._hosts, listed
        for key in listed.keys() - known:
            if listed[key] == former.get(key):
                self._store.delete(key)

    def forget(self, server: str) -> None:
        for key in self._store.list(f"{PUSH_QUERIES}{server}/"):
            self._store.delete(key)
        if server == self._server_id:
            self._store.delete(host_key(server))
        self._store.delete(SERVERS + server)


def read_undamaged(store: CatalogStore, kind: type[R], key: str) -> tuple[R | None, str | None]:
    """A damaged record counts as missing. That is safe for those that last only as long as their server."""
    with suppress(DamagedRecordError):
        return store.read(kind, key)
    return None, None
