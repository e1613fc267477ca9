"""How others read the heartbeat of a member whose host renews it."""

import random
from functools import partial

from checkpoint_stores import InMemoryPartitionManager
from eventproc.coordination.groups import Round
from eventproc.coordination.hosts import Heartbeats, HostRecord
from eventproc.coordination.messages import StoreCall, WorkerConfig
from eventproc.coordination.records import HOSTED_FORMAT, Keys, MemberRecord, TaskId, WorkerLoad, encode
from eventproc.coordination.shared_heartbeat import SharedHeartbeat
from eventproc.coordination.worker import Worker
from tests import FIXTURES

KEY, HOST = Keys("@streams", "app").member("on-0a1b2c3d-4e5f60718293-1"), "hosts/0a1b2c3d"


def test_a_stored_heartbeat_changes_with_its_own_entry_in_its_hosts_record():
    def after_host_wrote(data):
        manager.write(HOST, data, manager.list(HOST).get(HOST))
        version = Heartbeats(manager).call(StoreCall("read", (KEY,)), "another")[1]
        assert Heartbeats(manager).call(StoreCall("list", ("groups/",)), "another") == {KEY: version}
        assert Round(manager).heartbeat(KEY).version == version
        return version

    manager, host = InMemoryPartitionManager(), (FIXTURES / "host-1/host.json").read_bytes()
    manager.write(KEY, (FIXTURES / "host-1/heartbeat.json").read_bytes(), None)
    first = after_host_wrote(host)
    assert after_host_wrote(host.replace(b'"renewed": {', b'"renewed": {"other": 42,')) == first
    assert after_host_wrote(host.replace(b": 41", b": 42")) != first
    newer = host.replace(b'"format": 1', b'"format": 2')
    assert after_host_wrote(newer) != after_host_wrote(newer.replace(b": 41", b": 42"))
    assert Round(manager).heartbeat(KEY).record.mark(TaskId("@streams", 0)).checkpoints["orders"].offset == 17


def new_worker(name):
    timings = {"interval": 3, "lease_duration": 12, "handoff_timeout": 12}
    config = WorkerConfig(topic="@streams", group="app", inputs=None, worker_id=name, address="", **timings)
    return Worker(config, {"@streams": 1}, 0, random.Random(0), lambda: 0.0)


def test_a_read_from_within_a_lease_closes_no_record_however_late_its_reply():
    """The plan lacks the member, so only its record tells that its lease is longer than the observer's."""
    manager, worker, late = InMemoryPartitionManager(), new_worker("observer"), []
    record = MemberRecord(format=HOSTED_FORMAT, lease_duration=20, closed=False)
    written = manager.write(KEY, encode(record, "a"), None)
    version = manager.write(HOST, encode(HostRecord(renewed={KEY.partition("member-")[2]: 1}), "a"), None)
    for now in (tenths / 10 for tenths in range(220)):
        if now == 20.3:
            worker.reply(*late.pop())
        while calls := worker.step(now):
            for number, call in calls:
                result = Heartbeats(manager).call(call, "observer")
                if call.method == "list" and now > 10:
                    worker.reply(number, ConnectionError())
                elif (call.method, call.args[0]) != ("read", KEY) or now >= 20.3:
                    worker.reply(number, result)
                elif now < 16.4:
                    worker.reply(number, ConnectionError())
                else:
                    late.append((number, result))
        if now == 17.9:
            assert late
            manager.write(HOST, encode(HostRecord(renewed={KEY.partition("member-")[2]: 2}), "b"), version)
    assert manager.list(KEY) == {KEY: written}


def test_a_heartbeat_that_cannot_be_read_back_does_not_fail_the_hosts_thread():
    def send(call, reply):
        replies.append(partial(reply, Heartbeats(manager).call(call, worker.config.worker_id)))

    manager, worker, replies = InMemoryPartitionManager(), new_worker("on-0a-0b"), []
    heartbeat = SharedHeartbeat(manager, "0a", "groups/", None)
    heartbeat.add(worker)
    for now in 0, 3, 6:
        while calls := worker.step(now):
            for number, call in calls:
                heartbeat.send(worker, call, partial(worker.reply, number), send)
            while replies:
                replies.pop()()
        worker.load = WorkerLoad(tasks={}, ready=True, busy=False, sustained=0.0, peak=float("nan"))
    assert worker.member.lease.until > 12 + 3
