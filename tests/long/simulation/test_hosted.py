"""The shared heartbeat under simulated faults, and the bugs that its simulation must find."""

import pytest
from msgspec.structs import replace

from eventproc.coordination import closed_members, hosts, member, shared_heartbeat
from eventproc.coordination.records import MemberRecord, decode
from eventproc.coordination.shared_heartbeat import SharedHeartbeat
from tests.long.simulation.hosted import COSTLY, LOST, TWO_OWNERS, UNSETTLED, broken_rule

_host_written, _write_host = SharedHeartbeat._host_written, SharedHeartbeat._write_host
_read_host = hosts._read_host


def _unreadable_is_missing(manager, key):
    return None if isinstance(found := _read_host(manager, key), str) else found


def _any_outcome_renews(self, members, renewals, version):
    _host_written(self, members, renewals, version if isinstance(version, str) else self._version)


def _marks_are_no_news(write):
    record = decode(MemberRecord, *write.args[:2])
    return replace(record, token="", marks={}) if record.format == 3 else None


def _renews_all_it_has_known(self, record, version):
    self.known = {*getattr(self, "known", ()), *record.renewed}
    return _write_host(self, replace(record, renewed=dict.fromkeys(self.known, self._number)), version)


BUGS = {
    "readers overlook the host": (TWO_OWNERS, [(hosts, "with_beat", lambda version, *_: version)]),
    "an unreadable host renews nothing": (TWO_OWNERS, [(hosts, "_read_host", _unreadable_is_missing)]),
    "a failed beat renews leases": (TWO_OWNERS, [(SharedHeartbeat, "_host_written", _any_outcome_renews)]),
    "a former release can read the record": (
        TWO_OWNERS,
        [(member, "HOSTED_FORMAT", 2), (shared_heartbeat, "HOSTED_FORMAT", 2)],
    ),
    "a live member that is out of the plan is closed": (TWO_OWNERS, [(closed_members, "HOSTED_FORMAT", 0)]),
    "marks are left out": (LOST, [(shared_heartbeat, "_news", _marks_are_no_news)]),
    "ended members are renewed": (UNSETTLED, [(SharedHeartbeat, "_write_host", _renews_all_it_has_known)]),
    "nothing is shared": (COSTLY, [(SharedHeartbeat, "_is_renewal", lambda *_: False)]),
}


def test_the_promises_hold_with_shared_heartbeats():
    assert [(seed, rule) for seed in range(8) if (rule := broken_rule(seed))] == []


@pytest.mark.extra
@pytest.mark.parametrize("name", BUGS)
def test_a_planted_bug_is_caught(name, monkeypatch):
    rule, patches = BUGS[name]
    for patch in patches:
        monkeypatch.setattr(*patch)
    assert any(broken_rule(seed) == rule for seed in range(300))
