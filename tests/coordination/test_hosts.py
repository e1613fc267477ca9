"""How others read the heartbeat of a member whose host renews it."""

from checkpoint_stores import InMemoryPartitionManager
from eventproc.coordination.groups import Round
from eventproc.coordination.hosts import Heartbeats
from eventproc.coordination.messages import StoreCall
from eventproc.coordination.records import Keys, TaskId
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
    assert Round(manager).heartbeat(KEY).record.mark(TaskId("@streams", 0)).checkpoints["orders"].offset == 17
