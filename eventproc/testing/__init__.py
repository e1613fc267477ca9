"""Helpers for your own tests."""

from eventproc.testing.conformance import check_partition_manager
from eventproc.testing.harness import ProcessorHarness

__all__ = ["ProcessorHarness", "check_partition_manager"]
