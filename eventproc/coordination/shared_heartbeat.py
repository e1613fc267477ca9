"""One write and one listing in each interval, for all of a host's workers, whose groups stay apart.

At each *beat* every worker sends its heartbeat and lists its fleet. One listing answers them all. A heartbeat
that says the same as the stored one is not written: an entry in the host's record stands for it, as
`hosts.py` reads it. All other calls, and these if a shared one fails, go to the store as they are.

- The host's record is written after the heartbeats were sent, so a lease still counts from before its write.
- Marks go only into the member's own record, conditionally, so a closed record stays final.
- Only a record of format 3 is renewed in this way. A release that knows nothing of hosts cannot read it,
  and so claims none of its tasks. While a fleet has a worker with no host, every heartbeat is written. If
  such a release still takes a live member out of the plan, `closed_members.py` waits for its lease to end.
"""

import secrets
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from eventproc.coordination.hosts import Heartbeats, HostRecord, host_key, hosted
from eventproc.coordination.messages import StoreCall
from eventproc.coordination.records import HOSTED_FORMAT, Keys, MemberRecord, decode, encode
from eventproc.coordination.store import PartitionManager
from eventproc.coordination.worker import Worker
from eventproc.model.errors import DamagedRecordError

#: The time between beats, in intervals. Below 1, so that no worker's own timer comes first.
BEAT_EVERY = 0.9
#: A load below this share of a worker's time is no news, however it varies.
_IDLE = 0.01
#: A listing may lag this many writes behind, and still show that nobody else has written the record.
_RECENT_VERSIONS = 4

Reply = Callable[[Any], None]
#: Makes a blocking call elsewhere, and later gives its result or exception to the reply, on this thread.
Run = Callable[[Callable[[], Any], Reply], None]


@dataclass(eq=False)
class _Guest:
    worker: Worker
    member: str = ""
    renewed: int = 0
    #: What its record says, unless a write may have changed that.
    news: object = None
    #: Those of its own last writes, the latest last.
    versions: deque[str] = field(default_factory=lambda: deque(maxlen=_RECENT_VERSIONS))


class _Held(NamedTuple):
    """A call that waits for a shared one."""

    guest: _Guest
    call: StoreCall
    reply: Reply
    send: Callable[[StoreCall, Reply], None]


class SharedHeartbeat:
    """For one thread, apart from `listed`. It reads no clock, and does its I/O through `run`."""

    def __init__(self, manager: PartitionManager, host: str, prefix: str, run: Run) -> None:
        """`prefix` starts the keys of all the workers' groups."""
        self.host = host
        #: The versions under `prefix` as of the last beat, or none if that listing is late. Replaced whole.
        self.listed: dict[str, str] = {}
        self._manager, self._prefix, self._run = manager, prefix, run
        self._guests: dict[Worker, _Guest] = {}
        self._number = 0
        self._beating = self._writing = self._listing = False
        self._renewals: list[_Held] = []
        self._lists: list[_Held] = []
        #: The members in the host's record, and its version. None if that is not known.
        self._stored: set[str] = set()
        self._version: str | None = None
        #: The fleets that have a member with no host.
        self._mixed: set[str] = set()

    def add(self, worker: Worker) -> None:
        self._guests[worker] = _Guest(worker)

    def remove(self, worker: Worker) -> None:
        del self._guests[worker]

    def begin_beat(self) -> None:
        """Step every worker after this, and then call `end_beat`."""
        self._beating, self._number = True, self._number + 1
        if self._listing:
            self.listed = {}
        for worker in self._guests:
            member = worker.member
            known = member.id in self._stored and member.keys.member(member.id) in self.listed
            worker.beat(hosted=known and member.keys.fleet not in self._mixed)

    def send(
        self, worker: Worker, call: StoreCall, reply: Reply, send: Callable[[StoreCall, Reply], None]
    ) -> None:
        """Make a worker's call, with the beat or else through `send`."""
        held, member = _Held(self._guests[worker], call, reply, send), worker.member
        if (
            call.method == "list"
            and call.args == (member.keys.fleet,)
            and self._beating
            and not self._listing
        ):
            self._lists.append(held)
        elif call.method == "write" and call.args[0] == member.keys.member(member.id):
            if held.guest.member != member.id:
                held.guest.member, held.guest.news = member.id, None
            if self._beating and not self._writing and self._is_renewal(held):
                self._renewals.append(held)
            else:
                self._write_own(held)
        else:
            send(call, reply)

    def end_beat(self) -> None:
        self._beating = False
        renewals, lists, self._renewals, self._lists = self._renewals, self._lists, [], []
        for each in renewals:
            each.guest.renewed = self._number
        renewed = {guest.member: guest.renewed for guest in self._guests.values() if guest.member}
        if not self._writing and (renewals or renewed.keys() - self._stored):
            self._writing = True
            write = partial(self._write_host, HostRecord(renewed=renewed), self._version)
            self._run(write, partial(self._host_written, set(renewed), renewals))
        if lists:
            self._listing = True
            self._run(partial(self._list, lists), partial(self._listed, lists))
        else:
            self.listed = {}

    def _is_renewal(self, held: _Held) -> bool:
        guest, (key, _, version) = held.guest, held.call.args
        return (
            guest.member in self._stored
            and guest.worker.member.keys.fleet not in self._mixed
            and guest.news is not None
            and guest.news == _news(held.call)
            and version == guest.versions[-1]
            and self.listed.get(str(key)) in guest.versions  # or else it may have been closed
        )

    def _write_own(self, held: _Held) -> None:
        def written(version: object) -> None:
            if isinstance(version, str) and guest.member == member:
                guest.news = _news(held.call)
                guest.versions.append(version)
            held.reply(version)

        guest, member = held.guest, held.guest.member
        guest.news = None
        held.send(held.call, written)

    def _write_host(self, record: HostRecord, version: str | None) -> str | None:
        key = host_key(self.host)
        if version is None:
            version = self._manager.list(key).get(key)  # a read would fail if it is damaged
        return self._manager.write(key, encode(record, secrets.token_hex(12)), version)

    def _host_written(self, members: set[str], renewals: list[_Held], version: object) -> None:
        self._writing = False
        self._stored, self._version = (members, version) if isinstance(version, str) else (set(), None)
        for each in renewals:
            if self._version is None:
                self._write_own(each)
            else:
                each.reply(each.call.args[2])

    def _list(self, lists: list[_Held]) -> tuple[dict[str, str], set[str], list[dict[str, str]]]:
        listed, heartbeats = self._manager.list(self._prefix), Heartbeats(self._manager)
        fleets: defaultdict[object, dict[str, str]] = defaultdict(dict)
        mixed = set()
        for key, version in listed.items():
            if fleet := Keys.fleet_of(key):
                fleets[fleet][key] = version
                if key.startswith("member-", len(fleet)) and not hosted(key):
                    mixed.add(fleet)
        answers = [
            heartbeats.listing(fleets[it.call.args[0]], it.guest.worker.config.worker_id) for it in lists
        ]
        return listed, mixed, answers

    def _listed(self, lists: list[_Held], result: Any) -> None:
        self._listing = False
        if isinstance(result, Exception):
            self.listed = {}
            for each in lists:
                each.send(each.call, each.reply)
        else:
            self.listed, self._mixed, answers = result
            for each, answer in zip(lists, answers, strict=True):
                each.reply(answer)


def _news(write: StoreCall) -> object:
    """What a heartbeat tells others, or None if the host may not renew it."""
    args: tuple[Any, ...] = write.args
    try:
        record = decode(MemberRecord, *args[:2])
    except DamagedRecordError:  # one worker's bad figure must not end the thread of all
        return None
    if record.format != HOSTED_FORMAT or record.closed:
        return None
    record, load = replace(record, token=""), record.load
    if load and not load.busy and max(load.peak, load.share) < _IDLE:
        return replace(record, load=None), load.ready, set(load.by_task())
    return record
