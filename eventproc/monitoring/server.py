"""Serves health checks and metrics on a thread of its own, so that it answers while the loop is blocked."""

import json
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from importlib.util import find_spec
from socketserver import ThreadingTCPServer
from types import SimpleNamespace
from typing import Self

from eventproc.core.processor.status import PartitionStatus
from eventproc.core.worker.service import settings_of
from eventproc.model import forks
from eventproc.model.checks import whole_number
from eventproc.model.errors import ConfigurationError
from eventproc.monitoring.metrics import (
    CONTENT_TYPE,
    Monitored,
    PrometheusCollector,
    check_processors,
    labels_of,
)
from eventproc.streams.runtime.status import StreamsStatus, TaskStatus

_TEXT = "text/plain; charset=utf-8"


class MonitoringServer:
    """Serves `GET /health`, `/alive` and `/metrics` for processors and apps, from its own thread.

    It starts at once, and has no authentication. With `port=0` it takes a free port; read it from `port`.
    """

    def __init__(self, *processors: Monitored, port: int, host: str = "127.0.0.1") -> None:
        check_processors(processors)
        whole_number("port", port, 0, 65535)
        try:
            self._server = _Server(processors, host, port)
        except OSError as error:
            raise ConfigurationError(
                f"cannot serve monitoring on {host}:{port}: {error.strerror}; choose another address"
            ) from error
        if find_spec("prometheus_client"):  # from now, so that the first scrape misses no event
            for processor in processors:
                settings_of(processor).metrics_on.set()
        self.port: int = self._server.socket.getsockname()[1]
        threading.Thread(
            target=self._server.serve_forever, args=[0.1], name="eventproc-http", daemon=True
        ).start()
        self._inherited = False
        forks.in_child(self._after_fork)

    def close(self) -> None:
        """Stop serving, and free the port. Leaving a `with` block does the same."""
        if not self._inherited:
            self._server.shutdown()
            # A child that was just forked may not have closed its copy of the socket yet.
            with suppress(OSError):  # closed already, or not on Linux
                self._server.socket.shutdown(socket.SHUT_RDWR)
            self._server.server_close()

    def _after_fork(self) -> None:
        """The parent keeps serving. The child's copy of the socket would keep the port taken afterwards."""
        self._inherited = True
        self._server.socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _Server(ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True

    def __init__(self, processors: tuple[Monitored, ...], host: str, port: int) -> None:
        self.processors = processors
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def handle(self) -> None:
        with suppress(OSError):  # probes hang up early
            super().handle()

    def do_GET(self) -> None:
        path, processors = self.path.partition("?")[0], self.server.processors
        if path in ("/health", "/alive"):
            reports = [_report(each) for each in processors]
            good = all(report["healthy" if path == "/health" else "alive"] for report in reports)
            self._reply(
                200 if good else 503, "application/json", json.dumps({"processors": reports}).encode()
            )
        elif path == "/metrics":
            self._reply(*_metrics(processors))
        else:
            self._reply(404, _TEXT, b"the paths are /health, /alive and /metrics\n")

    do_HEAD = do_GET

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing, since probes come every few seconds."""

    def _reply(self, status: int, kind: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _metrics(processors: tuple[Monitored, ...]) -> tuple[int, str, bytes]:
    try:
        collector = PrometheusCollector(*processors)
    except ConfigurationError as error:
        return 501, _TEXT, f"{error}\n".encode()
    from prometheus_client import REGISTRY, generate_latest

    # Add the default registry's metrics, except ours: the user may have registered a collector there.
    others = [metric for metric in REGISTRY.collect() if not metric.name.startswith("eventproc_")]
    both = SimpleNamespace(collect=lambda: [*collector.collect(), *others])
    return 200, CONTENT_TYPE, generate_latest(both)


def _report(processor: Monitored) -> dict[str, object]:
    """Name errors by class only: there is no authentication, and a message can quote an event."""
    status = processor.status()
    parts = status.tasks if isinstance(status, StreamsStatus) else {**status.partitions, **status.retries}
    held_up = {
        partition: {"state": each.state, **_position(each), "error": type(each.error).__name__}
        for partition, each in parts.items()
        if each.error is not None
    }
    errors = [type(error).__name__ for error in status.errors]
    return {
        **labels_of(processor),
        "alive": status.alive,
        "healthy": status.healthy,
        "errors": errors,
        "held_up": held_up,
    }


def _position(status: PartitionStatus | TaskStatus) -> dict[str, object]:
    if isinstance(status, PartitionStatus):
        return {"position": status.position}
    inputs = [
        {"topic": topic, "partition": number, "position": offset}
        for (topic, number), offset in status.positions.items()
    ]
    return {"position": None, "inputs": inputs}
