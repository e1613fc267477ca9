"""Checkpoints in heartbeats: their cost, and the damage that the simulator does not cause."""

import json

import pytest

from checkpoint_stores import FilePartitionManager
from eventproc import DamagedRecordError
from eventproc.coordination import messages as m
from tests.long.simulation.released import ReleasedWorker
from tests.support.rig import KEYS, LATENCY, Rig, at, fleet, key_of, overwrite, problems, t

BAD = [(b"{", "mend it, or delete it"), (b'{"format": 4}', "upgrade eventproc")]


def mark_all(node, offset):
    """In one step, as the coordinator does each checkpoint interval."""
    node.marks = dict.fromkeys(node.running, offset)
    node.poke(
        lambda: [node.worker.mark(task, start.epoch, at(offset)) for task, start in node.running.items()]
    )


def marked(rig, offset=50):
    for node in rig.nodes:
        mark_all(node, offset)
    rig.run(1)
    assert all(rig.record(key_of(task))["checkpoints"]["t"]["offset"] == 0 for task in rig.nodes[0].running)
    return rig


def on_files(tmp_path):
    rig = Rig(4)
    rig.store = FilePartitionManager(tmp_path)
    rig.add(), rig.add()
    rig.run(9)
    return marked(rig)


def starts_since(rig, seen):
    return [start for node in rig.nodes for start in node.saw(m.Start) if start not in seen]


def confirmed(node, task):
    return max((each.offsets["t"] for each in node.saw(m.CheckpointStored) if each.task == task), default=0)


@pytest.mark.parametrize("tasks", [32, pytest.param(1000, marks=pytest.mark.extra)])
def test_a_busy_worker_makes_at_most_two_and_a_half_requests_an_interval(tasks):
    rig = fleet(4, tasks)
    rig.run(30)
    rig.calls.clear()
    for offset in range(1, 13):
        for node in rig.nodes:
            mark_all(node, offset)
        rig.run(5)
    assert rig.calls.total() <= 2.5 * 4 * 20
    assert {rig.checkpoint(t(task)) for task in range(tasks)} == {12}


def test_flushes_that_meet_share_one_write():
    rig = fleet(1, tasks=20)
    (node,) = rig.nodes
    node.mark(t(0), 1)
    rig.run(0.1)  # so that no regular heartbeat is due
    rig.calls.clear()
    for task in range(20):  # the first starts a write, and the others come while it is in flight
        node.mark(t(task), 7)
    assert confirmed(node, t(0)) == 1
    rig.run(LATENCY * 1.5)
    assert [confirmed(node, t(task)) for task in range(20)] == [7] + [0] * 19
    rig.run(LATENCY)
    assert [confirmed(node, t(task)) for task in range(20)] == [7] * 20
    assert rig.calls["write"] == 2


def test_a_flush_just_after_a_claim_does_not_wait_for_the_next_interval():
    rig = Rig(1)
    node = rig.add()
    while not node.running:
        rig.run(LATENCY)
    node.mark(t(0), 7)
    rig.run(LATENCY * 2.5)
    assert confirmed(node, t(0)) == 7 == rig.checkpoint(t(0))


def test_a_heartbeat_that_comes_back_after_its_record_was_deleted_changes_no_checkpoint():
    rig, held = Rig(1), []
    dead = rig.add()
    while not dead.running:
        rig.run(LATENCY)
    rig.fate = lambda node, call: held.append(call) or (None, None)
    dead.mark(t(0), 7)
    dead.kill()
    rig.fate = lambda node, call: (None, None) if "/partitions/" in call.args[0] else rig.prompt(node, call)
    rig.add()
    rig.run(20)
    ((key, data, _),) = [call.args for call in held]
    assert rig.store.write(key, data, None), "it must have been deleted, and MinIO would then accept this"
    assert rig.checkpoint(t(0)) == 0


def test_a_lapsed_members_late_heartbeat_cannot_land_once_its_marks_have_been_read():
    rig, held = fleet(1, tasks=1), []
    (node,) = rig.nodes

    def fate(node, call):
        if (
            call.method == "write"
            and call.args[0] == KEYS.member("w0-1")
            and b'closed":false' in call.args[1]
        ):
            held.append(call)
            return None, None
        if call.method == "write" and call.args[0] == key_of(t(0)):
            late.extend(rig.execute(node, each) for each in held)  # just ahead of the next claim
        return rig.prompt(node, call)

    rig.fate, late = fate, []
    node.mark(t(0), 7)
    rig.run(20)
    assert node.running[t(0)].epoch == 2 and late and not any(late)


@pytest.mark.parametrize("data", [*(data for data, _ in BAD), None])
@pytest.mark.parametrize("workers", [1, 3])
def test_a_live_workers_bad_or_deleted_heartbeat_heals_and_loses_no_checkpoint(workers, data):
    rig = marked(fleet(workers, tasks=6))
    seen = starts_since(rig, [])
    rig.nodes[0].marks.clear()
    if data:
        overwrite(rig, KEYS.member("w0-1"), data)
    else:
        rig.store.delete(KEYS.member("w0-1"))
        rig.forget_checkpoints()
    rig.run(15)
    assert rig.counts() == [6 // workers] * workers
    assert {start.checkpoints["t"].offset for start in starts_since(rig, seen)} == {50}
    assert rig.store.read(KEYS.member("w0-1")) is None and not rig.record(KEYS.plan)["closed"]
    assert not any(node.worker.member.store.problems for node in rig.nodes)


@pytest.mark.slow
def test_a_live_workers_heartbeat_heals_even_if_it_cannot_be_replaced(tmp_path):
    rig = on_files(tmp_path)
    seen = starts_since(rig, [])
    next(tmp_path.rglob("member-w0-1@record/head.*")).unlink()
    rig.run(15)
    assert rig.counts() == [2, 2]
    assert {start.checkpoints["t"].offset for start in starts_since(rig, seen)} == {50}
    assert KEYS.member("w0-1") not in rig.store.list(KEYS.fleet)


@pytest.mark.parametrize(("data", "words"), BAD)
@pytest.mark.parametrize("mended", [True, False])
def test_a_dead_workers_bad_heartbeat_stops_only_its_tasks_until_an_operator_acts(data, words, mended):
    rig = marked(fleet(2, tasks=4))
    dead, other = rig.nodes
    key, own = KEYS.member("w0-1"), other.working()
    dead.kill()
    whole = rig.store.read(key)[0]
    overwrite(rig, key, data)
    rig.run(90)
    assert other.working() == own and rig.store.read(key)[0] == data
    errors = {each.task: str(each.error) for each in problems(other, DamagedRecordError) if each.task}
    assert errors.keys() == dead.running.keys()
    assert all(key in error and words in error for error in errors.values())

    if mended:
        overwrite(rig, key, whole)
    else:
        rig.store.delete(key)
        rig.forget_checkpoints()
    rig.run(9)
    assert [other.running[task].checkpoints for task in dead.running] == [at(50 if mended else 0)] * 2
    assert not other.worker.member.store.problems and rig.store.read(key) is None


def test_a_dead_workers_bad_heartbeat_also_stops_a_group_that_restarts():
    rig = marked(fleet(1, tasks=2))
    rig.nodes[0].kill()
    overwrite(rig, KEYS.member("w0-1"), b"{")
    for _ in range(2):
        node = rig.add()
        rig.run(40)
        assert not node.saw(m.Start) and problems(node, DamagedRecordError)
        node.stop()
        rig.run(1)
        assert node.saw(m.Left)
        assert rig.record(KEYS.plan)["format"] == 2, "the first release would overlook the marks"


@pytest.mark.extra
def test_a_dead_workers_heartbeat_that_the_store_cannot_read_is_kept(tmp_path):
    rig = on_files(tmp_path)
    dead, other = rig.nodes
    dead.kill()
    next(tmp_path.rglob("member-w0-1@record/head.*")).unlink()
    rig.run(35)
    assert rig.counts() == [2] and KEYS.member("w0-1") in rig.store.list(KEYS.fleet)
    assert {each.task for each in problems(other, DamagedRecordError)} >= dead.running.keys()


def test_under_format_1_a_dead_workers_bad_heartbeat_holds_nothing_to_wait_for():
    rig = fleet(1, tasks=2, worker_class=ReleasedWorker)
    other = rig.add()
    rig.run(9)
    mark_all(rig.nodes[0], 50)
    rig.run(1)
    rig.nodes[0].kill()
    overwrite(rig, KEYS.member("w0-1"), b"{")
    rig.run(30)
    assert [other.running[task].checkpoints for task in rig.nodes[0].running] == [at(50)]


def test_a_dead_owners_marks_are_kept_for_a_partition_record_that_is_damaged():
    rig = marked(fleet(2, tasks=4))
    dead, other = rig.nodes
    broken, sound = dead.running
    dead.kill()
    whole = rig.store.read(key_of(broken))[0]
    overwrite(rig, key_of(broken), b"{")
    rig.run(90)
    assert broken not in other.running and other.running[sound].checkpoints == at(50)
    assert [each.task for each in problems(other, DamagedRecordError)] == [broken]
    assert rig.record(KEYS.member("w0-1"))["closed"] and rig.record(KEYS.plan)["closed"] == ["w0-1"]

    overwrite(rig, key_of(broken), whole)
    rig.run(9)
    assert other.running[broken].checkpoints == at(50)
    assert rig.store.read(KEYS.member("w0-1")) is None and not rig.record(KEYS.plan)["closed"]


def test_a_plan_keeps_format_1_for_five_leases_after_the_first_release_has_left():
    rig = fleet(1, tasks=2, worker_class=ReleasedWorker)
    rig.add()
    rig.run(9)
    rig.nodes[0].stop()
    rig.run(59)
    assert rig.record(KEYS.plan)["format"] == 1
    rig.run(6)
    assert rig.record(KEYS.plan)["format"] == 2


def test_a_member_that_never_saw_the_first_release_come_and_go_waits_too():
    rig = fleet(1, tasks=2)
    plan = rig.record(KEYS.plan)
    members = {"w0-1": {"lease_duration": 12, "leaving": False}}
    left_behind = {"format": 1, "topic": "t", "group": "g", "members": members, **plan["topics"]["t"]}
    overwrite(rig, KEYS.plan, json.dumps(left_behind).encode())
    rig.run(59)
    assert rig.record(KEYS.plan)["format"] == 1
    rig.run(6)
    assert rig.record(KEYS.plan)["format"] == 2
