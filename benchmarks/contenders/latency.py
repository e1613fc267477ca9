"""Measures the latency from sending an event to handling it."""

import asyncio
import json
import os
import statistics
import threading
import time

from benchmarks.meter import Figures, peak_mb, verify


class Delays:
    def __init__(self, address: str, topic: str, events: int, warm_up: int, rate: int, sender: str) -> None:
        """`sender` is a Python that has aiokafka, which a peer's virtualenv may lack."""
        self._python = sender
        self._sender = {"address": address, "topic": topic, "events": warm_up + events, "rate": rate}
        self._expected, self._warm_up = warm_up + events, warm_up
        self._arrivals: list[tuple[int, bytes]] = []
        self._done = threading.Event()

    def note(self, body: bytes) -> None:
        self._arrivals.append((time.monotonic_ns(), body))
        if len(self._arrivals) == self._expected:
            self._done.set()

    async def measure(self) -> Figures:
        """Every reader gets the same sender, in a process of its own. They share the monotonic clock."""
        arguments = "with_aiokafka:send_steadily", json.dumps(self._sender), os.devnull
        sender = await asyncio.create_subprocess_exec(self._python, "-m", "benchmarks.child", *arguments)
        verify("the sender's exit status", await sender.wait(), 0)
        await asyncio.to_thread(self._done.wait)
        stamped = sorted((*map(int, body.split()), arrived) for arrived, body in self._arrivals)
        verify("every event came once", [each[0] for each in stamped] == list(range(self._expected)), True)
        delays = [(arrived - sent) / 1e6 for _, sent, arrived in stamped[self._warm_up :]]
        cuts = statistics.quantiles(delays, n=100, method="inclusive")
        return {"events": len(delays), "p50_ms": cuts[49], "p99_ms": cuts[98], "peak_mb": peak_mb()}
