"""Simulates machines that each run workers of several groups, most of them with one shared heartbeat.

Run many seeds with `python -m tests.long.simulation.hosted FIRST LAST`.
"""

import itertools
import json
import math
import random
import sys
from collections import Counter

from eventproc import DamagedRecordError, OwnershipLostError
from eventproc.coordination import messages as m
from eventproc.coordination.hosts import Heartbeats, host_key, hosted_worker_id
from eventproc.coordination.records import HOSTED_FORMAT, Checkpoint
from eventproc.coordination.shared_heartbeat import BEAT_EVERY, SharedHeartbeat
from eventproc.coordination.worker import Worker
from tests.long.simulation.store import Store
from tests.support.rig import World

GROUPS, TASKS, INTERVAL, LEASE = ["a", "b", "c"], 2, 3, 12
TWO_OWNERS, LOST, UNSETTLED, COSTLY = "two owners", "checkpoint lost", "does not settle", "idle is costly"


class Broken(Exception):
    pass


class _Connection:
    """A machine's view of the store."""

    def __init__(self, machine):
        self._machine, self._world = machine, machine.world

    def __getattr__(self, method):
        self._world.calls[method] += 1
        return getattr(self._world.store, method)

    def write(self, key, data, version):
        self._world.calls["write"] += 1
        if key == host_key(self._machine.id) and self._world.now < self._machine.beats_fail_until:
            return None
        if key == host_key(self._machine.id) and self._world.now < self._machine.newer_until:
            data = json.dumps(json.loads(data) | {"format": 2}).encode()
        return self._world.store.write(key, data, version)

    def list(self, prefix):
        self._world.calls["list"] += 1
        since, until = self._machine.stale
        return self._world.store.list_as_of(prefix, since if self._world.now < until else math.inf)


class Guest:
    def __init__(self, machine, group):
        self.machine, self.world, self.group = machine, machine.world, group
        name = f"{next(self.world.numbers):x}"
        config = m.WorkerConfig(
            topic="t",
            group=group,
            inputs=None,
            worker_id=hosted_worker_id(machine.id, name) if machine.heartbeat else name,
            address="",
            interval=INTERVAL,
            lease_duration=LEASE,
            handoff_timeout=LEASE,
        )
        rng = random.Random(self.world.rng.random())
        self.worker = Worker(config, {"t": TASKS}, machine.clock(), rng, lambda: 0.0)
        #: By task, the action that started it and its offset.
        self.running, self.offsets = {}, {}

    def works_on(self, task):
        return task in self.running and self.machine.clock() < self.running[task].lease.until

    def progress(self):
        for task, start in self.running.items():
            self.offsets[task] += 1
            self.worker.mark(task, start.epoch, {"t": Checkpoint(self.offsets[task], None)})

    def step(self):
        worker, heartbeat = self.worker, self.machine.heartbeat
        while True:
            for number, call in worker.step(self.machine.clock()):
                reply = lambda result, number=number: worker.reply(number, result)  # noqa: E731
                heartbeat.send(worker, call, reply, self._send) if heartbeat else self._send(call, reply)
            if not worker.actions:
                return
            while worker.actions:
                self._act(worker.actions.popleft())

    def _send(self, call, reply):
        self.machine.run(lambda: self._call(call), reply)

    def _call(self, call):
        if self.machine.kind != "former":
            return Heartbeats(self.machine.store).call(call, self.worker.config.worker_id)
        result = getattr(self.machine.store, call.method)(*call.args)
        if call.method == "read" and result and json.loads(result[0])["format"] == HOSTED_FORMAT:
            return DamagedRecordError("upgrade eventproc")
        return result

    def _act(self, action):
        world, worker = self.world, self.worker
        match action:
            case m.NeedStart(task):
                worker.set_start(task, {"t": Checkpoint(0, None)})
            case m.Start(task, _, checkpoints):
                if any(it.works_on(task) for it in world.guests() if it.group == self.group):
                    raise Broken(TWO_OWNERS)
                if checkpoints["t"].offset < world.stored[self.group, task]:
                    raise Broken(LOST)
                self.running[task], self.offsets[task] = action, checkpoints["t"].offset
            case m.CheckpointStored(task, offsets):
                world.stored[self.group, task] = max(world.stored[self.group, task], offsets["t"])
            case m.Revoke(task):
                worker.closed(task, self.running.pop(task).epoch, {})
            case m.Ended(task):
                self.running.pop(task, None)
            case m.Problem(OwnershipLostError()):
                world.lapses += 1
            case m.Left():
                self.machine.remove(self)


class Machine:
    """A `host` shares a heartbeat. A `plain` one does not, and a `former` one knows nothing of hosts."""

    def __init__(self, world, kind):
        self.world, self.kind, self.id = world, kind, f"{next(world.numbers):x}"
        self.store, self.guests, self.beats_fail_until = _Connection(self), [], 0
        self.heartbeat = SharedHeartbeat(self.store, self.id, "groups/", self.run) if kind == "host" else None
        #: Until then, others cannot read its host's record.
        self.newer_until = 0
        #: Whether marks move just as the next beat begins.
        self.works_at_beat = False
        self.frozen_until, self.stale, self.faults = 0, (0, 0), (0, 0)
        self._rate, self._inbox, self._alarm = world.rng.uniform(0.97, 1.03), [], math.inf
        self._beat_at = self.clock() + INTERVAL * BEAT_EVERY if self.heartbeat else math.inf
        for group in GROUPS:
            self.add(group)
        self.poke()

    def clock(self):
        return self.world.now * self._rate

    def add(self, group):
        self.guests.append(guest := Guest(self, group))
        if self.heartbeat:
            self.heartbeat.add(guest.worker)

    def remove(self, guest):
        self.guests.remove(guest)
        if self.heartbeat:
            self.heartbeat.remove(guest.worker)

    def run(self, function, reply):
        world, rng, outcome = self.world, self.world.rng, []
        lands = rng.uniform(0.001, 0.05)
        replies = lands + rng.uniform(0.001, 0.05)
        if world.now < self.faults[0] and rng.random() < self.faults[1]:
            late = rng.uniform(0, 1.5 * LEASE)
            lands, replies = rng.choice([(None, replies), (late, replies), (late, late + 0.1), (lands, late)])
        if lands is not None:
            world.after(lands, lambda: outcome.append(function()))
        world.after(replies, self.poke, lambda: reply(outcome[0] if outcome else ConnectionError("lost")))

    def poke(self, *changes):
        self._inbox += changes
        if self.world.now < self.frozen_until:
            return
        while self._inbox:
            self._inbox.pop(0)()
        if beating := self.clock() >= self._beat_at:
            self._beat_at = self.clock() + INTERVAL * BEAT_EVERY
            for guest in self.guests if self.works_at_beat else ():
                guest.progress()
            self.works_at_beat = False
            self.heartbeat.begin_beat()
        for guest in list(self.guests):
            guest.step()
        if beating:
            self.heartbeat.end_beat()
        due = min([self._beat_at, *(it.worker.deadline for it in self.guests)]) / self._rate + 1e-6
        if due < self._alarm or self._alarm <= self.world.now:
            self._alarm = due
            self.world.after(max(0, due - self.world.now), self.poke)


class HostedSimulation(World):
    def __init__(self, seed):
        super().__init__(seed, None)
        rng = self.rng
        self.store = Store(self, hashes=rng.random() < 0.5, replaces_deleted=rng.random() < 0.5)
        self.numbers, self.stored, self.lapses = itertools.count(1), Counter(), 0
        self.machines = [Machine(self, "host") for _ in range(rng.randint(1, 3))]

    def note(self, kind):
        pass

    def guests(self):
        return [guest for machine in self.machines for guest in machine.guests]

    def play(self):
        for _ in range(10):
            self.run(self.rng.choice([0.5, 3, 15]) * self.rng.uniform(0.5, 1.5))
            self._disturb(self.rng.choice(self.machines))
        self.run(3 * LEASE)
        for machine in [it for it in self.machines if not it.heartbeat]:
            self._kill(machine)
        self.machines.append(Machine(self, "host"))
        self.run(5 * LEASE)
        self._check_idle()

    def _disturb(self, machine):
        rng, duration = self.rng, self.rng.uniform(0, 2.5 * LEASE)
        guest = rng.choice(machine.guests) if machine.guests else None
        match rng.randrange(11):
            case 0:
                self.machines.append(Machine(self, rng.choice(["host", "plain", "former"])))
            case 1:
                self._kill(machine)
                self.machines.append(Machine(self, "host"))
            case 2:
                machine.frozen_until = max(machine.frozen_until, self.now + duration)
                self.after(duration + 1e-6, machine.poke)
            case 3:
                machine.faults = self.now + duration, rng.choice([0.3, 1])
            case 4:  # a worker that it does not see may join meanwhile
                machine.stale = self.now, self.now + 2.5 * LEASE
                self.machines.append(Machine(self, rng.choice(["host", "former"])))
            case 5 if guest:
                machine.poke(guest.worker.stop, lambda: machine.add(guest.group))
            case 6 if guest and self.now >= machine.frozen_until:  # its stop ran out of time
                machine.remove(guest)
            case 7:
                self.store.delete(host_key(machine.id))
                machine.beats_fail_until = self.now + duration
            case 8:
                machine.works_at_beat = True
            case 9:
                machine.newer_until = self.now + duration
            case _:
                machine.poke(*(each.progress for each in machine.guests))

    def _kill(self, machine):
        machine.frozen_until = math.inf
        self.machines.remove(machine)

    def _check_idle(self):
        lapses, calls, beats, hosts = self.lapses, self.calls.total(), 5, len(self.machines)
        self.run(beats * INTERVAL * BEAT_EVERY)
        owned = Counter((it.group, task) for it in self.guests() for task in it.running if it.works_on(task))
        if self.lapses > lapses or sorted(owned.values()) != [1] * TASKS * len(GROUPS):
            raise Broken(UNSETTLED)
        # Each host writes its record, lists the groups, and reads the other hosts' records.
        if self.calls.total() - calls > (beats + 1) * hosts * (hosts + 1):
            raise Broken(COSTLY)


def broken_rule(seed):
    try:
        HostedSimulation(seed).play()
    except Broken as broken:
        return str(broken)
    return None


if __name__ == "__main__":
    seeds = range(int(sys.argv[1]), int(sys.argv[2]) + 1)
    failures = [f"seed {seed}: {rule}" for seed in seeds if (rule := broken_rule(seed))]
    sys.exit("\n".join(failures) or None)
