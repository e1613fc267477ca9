"""The lease protocol: how the workers of a group share tasks through a `PartitionManager`, with no leader.

A *task* is a topic's partition, with a checkpoint for each of its inputs. A *mark* is an offset that may be
checkpointed. A worker joins a *fleet* as a *member*, and rejoins as a new member if its lease lapses. A group
has a fleet for each topic, and one shared fleet for workers with several topics. The store holds a record for
each task, a heartbeat for each member, and each fleet's *plan* (`Assignment`), which lists the members and
assigns the tasks. Every write is conditional on the record's version.

Each member runs these routines, which are generators that do no I/O:

- `member.py` renews the lease (`Member._renew_lease`) by writing the heartbeat, which covers all its tasks
  and carries their marks. It also rewrites the plan, as `planner.py` and `assignor.py` decide.
- `failure_detector.py` closes the record of any member whose heartbeat has stopped for a whole lease.
  `closed_members.py` keeps that record until its marks are in the tasks' records.
- `ownership.py` claims, checkpoints and releases each assigned task.
- `load_balancer.py` reads the loads that `load_meter.py` puts into heartbeats, and swaps tasks through the
  plan, as `swaps.py` decides.
- `subscriptions.py` moves a topic from its own fleet to the shared one. `patterns.py` has told it beforehand
  which topics are younger than the group's pattern.
- `stop_positions.py` tells when a run with `stop_at` has finished.

They share `state.py`, are scheduled by `routines.py`, and call the store through `retrying_store.py`.
`worker.py` wraps them as one deterministic state machine: replies and the time go in, and the calls and
actions of `messages.py` come out. `coordinator.py` drives it on a `lease_thread.py`, and hands each task a
`claim.py`. The simulator in the tests drives the same machine on a virtual clock.

A *host* runs workers of many groups on one such thread, with one write and one listing for them all:
`shared_heartbeat.py` stands between them and the store, and `hosts.py` lets others see that they are alive.

A task never has two owners. It is claimed only if its record is released, or if its owner is missing from a
plan that was read after that record. A member leaves the plan only by its own choice, once it has stopped
work, or after its record was closed, which takes a whole lease without a heartbeat.

A task's checkpoint is the later of its record's and its owner's mark, as `records.with_mark` says.

`store.py` is the store's interface, `memory.py` its simplest backend, and `records.py` what it holds. For
tools, `groups.py` reads a group, `resetting.py` joins one to borrow tasks and reset their checkpoints,
`deleting.py` borrows them all while it is deleted, and `skipping.py` asks an owner to pass a parked event.
"""
