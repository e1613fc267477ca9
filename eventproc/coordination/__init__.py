"""Leases, balancing and checkpoints over a `PartitionManager`. Nothing here knows about logs.

Theory of operation
-------------------
A lease covers a *task*, which is a number with a checkpoint for each of its inputs. There is no leader.
Each run of a worker is a *member* that does three things, each as a routine without I/O (see `routines`):

- `member` writes a heartbeat, which is the lease on all its tasks, and keeps the group's plan right.
- `watch` lists the group, and closes members whose heartbeat has stopped.
- `tenure`, one for each task that the plan gives it, claims the task, checkpoints it and releases it.

A reset is a member too. It takes no share, borrows the tasks through the plan, and has `reset` for `tenure`.

`worker.Worker` is the state machine around these: replies and the time go in, and the store calls and
actions in `messages` come out. `coordinator.Coordinator` drives one on a thread, against a real store.

There are never two owners because a task is claimed only if its record is released, or its owner is missing
from a plan read after that record; and a member leaves the plan only by its own choice, once it has stopped
work, or after its record was closed, which takes a whole lease without a heartbeat.
"""
