"""Wires state machines to one store on a virtual clock, and checks the promises after every step."""

import heapq
import itertools
import json
import random
from collections import Counter

from checkpoint_stores import InMemoryPartitionManager
from eventproc import DamagedRecordError
from eventproc.coordination import messages as m
from eventproc.coordination.records import Checkpoint, Keys
from eventproc.coordination.worker import Worker, WorkerConfig

KEYS = Keys("t", "g")
LATENCY = 0.01


def at(offset):
    return {"t": Checkpoint(offset, None)}


class Rig:
    def __init__(self, tasks, seed=0):
        self.tasks = tasks
        self.rng = random.Random(seed)
        self.now = 0.0
        self.store = InMemoryPartitionManager()
        self.nodes = []
        self.calls = Counter()
        # Takes (node, call). Returns when it lands and when the reply comes; None is never.
        self.fate = self.prompt
        self._agenda = []
        self._order = itertools.count()
        self._checkpoints = {}

    def prompt(self, node, call):
        return LATENCY / 2, LATENCY

    def add(self, tasks=None, **settings):
        self.nodes.append(Node(self, f"w{len(self.nodes)}", tasks or self.tasks, settings))
        self.nodes[-1].poke()
        return self.nodes[-1]

    def after(self, delay, action):
        heapq.heappush(self._agenda, (self.now + delay, next(self._order), action))

    def run(self, duration):
        end = self.now + duration
        while self._agenda and self._agenda[0][0] <= end:
            self.now, _, action = heapq.heappop(self._agenda)
            action()
        self.now = end

    def counts(self):
        return sorted(len(node.working()) for node in self.nodes if node.present)

    def record(self, key):
        found = self.store.read(key)
        return found and json.loads(found[0])

    def checkpoint(self, task):
        return self.record(KEYS.partition(task))["checkpoints"]["t"]["offset"]

    def execute(self, call):
        try:
            result = getattr(self.store, call.method)(*call.args)
        except DamagedRecordError as error:
            return error
        if call.method == "write" and result and "/partitions/" in call.args[0]:
            record = json.loads(call.args[1])
            position = record["generation"], record["checkpoints"]["t"]["offset"]
            assert position >= self._checkpoints.get(call.args[0], (0, 0)), "a checkpoint moved back"
            self._checkpoints[call.args[0]] = position
        return result

    def check_one_owner(self):
        owners = Counter(task for node in self.nodes for task in node.working())
        assert max(owners.values(), default=0) <= 1, f"two owners at {self.now}"


class Node:
    """A worker and a stand-in for its host. Its clock has its own origin and rate."""

    def __init__(self, rig, name, tasks, settings):
        self.rig = rig
        self.running = {}
        self.marks = {}
        self.log = []
        self.closes_promptly = True
        self.present = True
        self._frozen = None
        self._rate = settings.pop("clock_rate", 1.0)
        self._origin = rig.rng.uniform(0, 1e6)
        self._alarm = None
        timings = {"interval": 3, "lease_duration": 12, "handoff_timeout": 15} | settings
        config = WorkerConfig(topic="t", group="g", inputs=("t",), worker_id=name, address=name, **timings)
        self.worker = Worker(config, tasks, self.clock(), random.Random(rig.rng.random()), lambda: rig.now)

    def clock(self):
        return self._origin + self.rig.now * self._rate

    def working(self):
        """The tasks for which a handler could be called right now, were the process awake."""
        return {task for task, start in self.running.items() if self.clock() < start.lease.until}

    def saw(self, kind):
        return [action for action in self.log if isinstance(action, kind)]

    def mark(self, task, offset):
        self.marks[task] = offset
        self.poke(
            lambda: task in self.running and self.worker.mark(task, self.running[task].epoch, at(offset))
        )

    def stop(self):
        self.poke(self.worker.stop)

    def freeze(self):
        self._frozen = self._frozen or []

    def kill(self):
        self.freeze()
        self.present = False

    def thaw(self):
        missed, self._frozen = self._frozen or [], None
        for change in [*missed, None]:
            self.poke(change)

    def close(self, task, reached=None):
        start = self.running.pop(task)
        self.worker.closed(task, start.epoch, at(self.marks.pop(task, 0)), reached)

    def poke(self, change=None):
        if self._frozen is not None:
            return self._frozen.append(change)
        if change:
            change()
        while True:
            for ticket, call in self.worker.step(self.clock()):
                self._send(ticket, call)
            if not self.worker.actions:
                break
            while self.worker.actions:
                self._act(self.worker.actions.popleft())
        if self.worker.deadline != self._alarm and self.worker.deadline < float("inf"):
            self._alarm = self.worker.deadline
            self.rig.after((self._alarm - self.clock()) / self._rate + 1e-6, self.poke)
        return None

    def _send(self, ticket, call):
        rig, outcome = self.rig, []
        rig.calls[call.method] += 1
        lands, replies = rig.fate(self, call)
        if lands is not None:
            rig.after(lands, lambda: outcome.append(rig.execute(call)))

        def reply():
            result = outcome[0] if outcome else ConnectionError("lost")
            self.poke(lambda: self.worker.reply(ticket, result))

        if replies is not None:
            rig.after(replies, reply)

    def _act(self, action):
        self.log.append(action)
        match action:
            case m.NeedStart(task):
                self.worker.set_start(task, at(0))
            case m.Start(task):
                self.running[task] = action
                self.rig.check_one_owner()
            case m.Revoke(task) if self.closes_promptly:
                self.close(task)
            case m.Abandon(task):
                self.close(task)
            case m.Ended(task):
                self.running.pop(task, None)
                self.marks.pop(task, None)
            case m.GoalReached() if self.worker.config.reset:
                self.worker.stop()
            case m.Left():
                self.present = False
