"""Runs a topology on a log, as tasks under leases."""
