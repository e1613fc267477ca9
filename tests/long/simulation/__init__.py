"""A seeded, deterministic simulator of the lease protocol. Run `python -m tests.long.simulation --help`.

A seed is one `simulation`: a phase of events and faults, and then a quiet one in which the group must settle.

- `host` drives a real `Worker` as a processor does, and has a `job` for each task, which reads the `log`.
  It may have a `released` worker instead, as before an upgrade.
- `scenario` decides what happens to the hosts, and `store_faults` what happens to their calls to the `store`.
- `ledger` knows what really happened, and checks each step against the `rules`. `plans` is its part
  for the fleets' plans. `settling` checks the end.
- `swapping` publishes loads and checks the swaps. `traffic` is for the scripted tests of balancing by load.
- `planted` has the bugs that show each rule being broken, and `sweep` runs many seeds.
- `hosted` is a smaller simulation of its own, of workers of several groups that share a heartbeat.

All randomness comes from the seed's one generator, and no order depends on a hash.
"""
