"""A worker's end of the socket to its supervisor.

The supervisor sends a byte for each signal that it gets, and the socket closes if it dies. The worker sends
lines of `WorkerMessage`. Signals are not passed on as signals, because a service manager may send one to
every process as well, and a worker would take the pair for a request to hurry.
"""

import asyncio
import json
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from enum import StrEnum, auto
from typing import Any, Self

from eventproc.cli.arguments import UsageError
from eventproc.cli.output import one_line
from eventproc.coordination.store import PartitionManager
from eventproc.core.worker.run import FORCED_STOP_TIMEOUT
from eventproc.core.worker.service import Service, run_of
from eventproc.model.errors import EventProcError, summary
from eventproc.model.forks import SignalHandler

#: Holds a worker's index and its socket's descriptor.
WORKER_VARIABLE = "_EVENTPROC_WORKER"
#: How long after the time-out a process may take to exit.
EXIT_GRACE = 3.0


class WorkerMessage(StrEnum):
    # Sent before the start, since a handler can crash the process before `start()` has returned.
    LOADED = auto()
    FINISHED = auto()  # it ended by itself, as at its stop position
    USAGE_ERROR = auto()
    START_FAILED = auto()
    FAILED = auto()


class SupervisorLink:
    def __init__(self, index: int, descriptor: int, stop_timeout: float) -> None:
        self.index = index
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._stop_timeout = stop_timeout
        self._processor: Service[Any] | None = None
        self._started = self._asked_to_stop = False
        self._signals = SignalHandler(lambda *_: self._stop(stop_timeout), signal.SIGTERM, signal.SIGINT)
        threading.Thread(target=self._listen, name="eventproc-link", daemon=True).start()

    @classmethod
    def inherited(cls, stop_timeout: float) -> Self | None:
        """None unless a supervisor started this process."""
        if not (value := os.environ.pop(WORKER_VARIABLE, None)):
            return None
        index, descriptor = map(int, value.split())
        return cls(index, descriptor, stop_timeout)

    def report_outcome(self, work: Callable[[], None]) -> int:
        """The supervisor prints an error, so that one which all workers meet is printed once."""
        try:
            work()
        except (EventProcError, OSError) as error:
            if isinstance(error, UsageError):
                kind = WorkerMessage.USAGE_ERROR
            else:
                kind = WorkerMessage.FAILED if self._started else WorkerMessage.START_FAILED
            self._send(kind, one_line(error))
            return 1
        except (Exception, SystemExit) as error:
            # No handler has run before the group is joined, so it is the lifespan that has failed.
            if self._processor and (run := run_of(self._processor)) and not run.joined:
                self._send(WorkerMessage.START_FAILED, one_line(error, summary(error)))
            raise
        finally:
            _end_after(self._stop_timeout)  # a thread that the target left running would keep the process
        if not self._asked_to_stop:
            self._send(WorkerMessage.FINISHED)
        return 0

    def run(self, processor: Service[Any], manager: PartitionManager | None) -> None:
        async def run() -> None:
            starting = asyncio.create_task(processor.start(manager))
            await asyncio.sleep(0)  # before it has begun, stop() would do nothing
            self._processor = processor
            await starting
            self._started = True
            await processor.wait()

        # A file or a pipe that all workers share should get whole lines, and lose none to a crash.
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
        self._signals.install()
        self._send(WorkerMessage.LOADED)
        asyncio.run(run())

    def _send(self, kind: WorkerMessage, message: str = "") -> None:
        with suppress(OSError):
            self._socket.sendall(json.dumps([kind, message]).encode() + b"\n")

    def _listen(self) -> None:
        with suppress(OSError):
            self._socket.recv(1)
        self._stop(self._stop_timeout)
        with suppress(OSError):
            if self._socket.recv(1):
                self._stop(FORCED_STOP_TIMEOUT)

    def _stop(self, timeout: float) -> None:
        """On a thread, so that it works while a handler blocks the loop."""

        def stop(processor: Service[Any]) -> None:
            with suppress(Exception):  # the main thread gets the same error
                asyncio.run(processor.stop(timeout))

        self._asked_to_stop = True
        if self._processor is None:
            os._exit(0)  # it holds nothing yet
        threading.Thread(target=stop, args=[self._processor], daemon=True).start()
        _end_after(timeout)  # the supervisor may no longer be there to kill a worker that hangs


def _end_after(timeout: float) -> None:
    timer = threading.Timer(min(timeout + EXIT_GRACE, threading.TIMEOUT_MAX), os._exit, [1])
    timer.daemon = True
    timer.start()
