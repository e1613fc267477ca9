"""Prometheus metrics and health checks. They read what a processor keeps anyway, and only when asked."""

from eventproc.monitoring.metrics import PrometheusCollector
from eventproc.monitoring.server import MonitoringServer

__all__ = ["MonitoringServer", "PrometheusCollector"]
