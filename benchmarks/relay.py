"""A TCP relay on loopback that stands for a distant broker: `python -m benchmarks.relay PORT TARGET SECONDS`.

Bytes pass on half a round trip after they came, whatever else is under way, so requests overlap as they do on
a real network. For each line on its input the relay prints its totals, and at the end of the input it exits.
"""

import asyncio
import json
import selectors
import subprocess
import sys
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

HOST = "127.0.0.1"
ROUND_TRIP = 0.02


class Relay:
    """The relay's process, as the benchmark sees it."""

    def __init__(self, port: int, process: "subprocess.Popen[bytes]") -> None:
        self.address = f"{HOST}:{port}"
        self._process = process

    def totals(self) -> dict[str, float]:
        """The bytes of `requests` and of `replies` that it has carried, and its `cpu` seconds."""
        try:
            self._process.stdin.write(b"\n")
            return json.loads(self._process.stdout.readline())
        except (BrokenPipeError, ValueError):
            raise RuntimeError(f"the relay at {self.address} has ended: is that port in use?") from None


@contextmanager
def running_relay(port: int, target: int, round_trip: float = ROUND_TRIP) -> Iterator[Relay]:
    command = [sys.executable, "-m", "benchmarks.relay", str(port), str(target), str(round_trip)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], **pipes) as process:
        relay = Relay(port, process)
        relay.totals()  # it answers once it listens
        yield relay


class _End(asyncio.Protocol):
    """One of a link's two sockets. What it reads goes to the other after the delay."""

    other: "_End"

    def __init__(self, direction: str, delay: float, totals: Counter[str]) -> None:
        self._direction, self._delay, self._totals = direction, delay, totals
        self._loop = asyncio.get_running_loop()
        #: Each piece with the time at which it is due. None is the end of the stream.
        self._held: deque[tuple[float, bytes | None]] = deque()

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        transport.pause_reading()  # until the other end is there too

    def data_received(self, data: bytes) -> None:
        self._totals[self._direction] += len(data)
        self._hold(data)

    def connection_lost(self, _: Exception | None) -> None:
        self._hold(None)

    def pause_writing(self) -> None:
        self.other.transport.pause_reading()

    def resume_writing(self) -> None:
        self.other.transport.resume_reading()

    def _hold(self, data: bytes | None) -> None:
        self._held.append((self._loop.time() + self._delay, data))
        if len(self._held) == 1:
            self._loop.call_at(self._held[0][0], self._pass_on)

    def _pass_on(self) -> None:
        held, sink, now = self._held, self.other.transport, self._loop.time()
        while held and held[0][0] <= now:
            if (data := held.popleft()[1]) is None:
                sink.close()
            elif not sink.is_closing():
                sink.write(data)
        if held:
            self._loop.call_at(held[0][0], self._pass_on)


async def _serve(port: int, target: int, round_trip: float) -> None:
    loop, totals = asyncio.get_running_loop(), Counter(requests=0, replies=0)

    async def link(near: _End) -> None:
        far = _End("replies", round_trip / 2, totals)
        near.other, far.other = far, near
        try:
            await loop.create_connection(lambda: far, HOST, target)
        except OSError:  # the server is restarting, and the relay must outlive that
            near.other = near  # nothing else can take the end of its stream
            near.transport.abort()
            return
        near.transport.resume_reading()
        far.transport.resume_reading()

    def accept() -> _End:
        tasks.create_task(link(near := _End("requests", round_trip / 2, totals)))
        return near

    async with asyncio.TaskGroup() as tasks:
        server = await loop.create_server(accept, HOST, port)
        questions = asyncio.StreamReader()
        await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(questions), sys.stdin)
        while await questions.readline():
            print(json.dumps({**totals, "cpu": time.process_time()}), flush=True)
        server.close()  # without waiting for clients to hang up


def main() -> None:
    port, target, round_trip = sys.argv[1:]
    # epoll rounds each wait up to a millisecond, and select does not.
    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selectors.SelectSelector())) as runner:
        runner.run(_serve(int(port), int(target), float(round_trip)))


if __name__ == "__main__":
    main()
