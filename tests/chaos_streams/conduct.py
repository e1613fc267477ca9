"""Checks how the workers behaved, and counts what the faults made them go through."""

from tests.chaos import journal
from tests.chaos.failures import Failures
from tests.chaos_streams.worker import LEASE

_ALWAYS_EXPECTED = {"OwnershipLostError", "FencedError"}
#: Calls time out while their process is frozen.
_EXPECTED_IF_FROZEN = {"LogError", "StoreError"}
_SIGNS = {
    "open": "task starts",
    "released": "tasks handed over by plan",
    "fenced": "commits fenced",
    "restored": "stores restored from nothing",
    "stale": "stores caught up from stale local state",
    "current": "stores reused as they were",
    "locked": "state files found locked",
}


def check_conduct(workers, log_was_hindered, verdict):
    verdict.figures.update({figure: workers.count(kind) for kind, figure in _SIGNS.items()})
    for worker in workers.all:
        entries, _ = journal.read(worker.journal)
        expected = _ALWAYS_EXPECTED | (_EXPECTED_IF_FROZEN if worker.life.hindered else set())
        for kind in (entry.detail for entry in entries if entry.kind == "error"):
            verdict.figures[f"{kind} reported"] += 1
            if kind not in expected and not (kind == "LogError" and log_was_hindered):
                verdict.broken("unexpected error", f"{worker.name} reported {kind}")
        if not Failures(worker.life, entries, LEASE).explain_exit():
            verdict.broken("crashed", f"{worker.name} exited with {worker.life.exit_code}")
        elif not worker.count("raised") and "Traceback" in worker.journal.with_suffix(".output").read_text():
            verdict.broken("unexpected error", f"{worker.name} printed a traceback")
