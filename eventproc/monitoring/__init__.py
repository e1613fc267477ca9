"""Prometheus metrics and health checks. Only histograms add to a worker's work between scrapes."""

from eventproc.monitoring.metrics import PrometheusCollector
from eventproc.monitoring.server import MonitoringServer

__all__ = ["MonitoringServer", "PrometheusCollector"]
