"""Helpers for your own tests."""

from eventproc.testing.clock import ManualClock
from eventproc.testing.conformance import check_partition_manager
from eventproc.testing.driver import TopologyTestDriver
from eventproc.testing.harness import ProcessorHarness

__all__ = ["ManualClock", "ProcessorHarness", "TopologyTestDriver", "check_partition_manager"]
