"""Writes a response in chunks, for as long as the client keeps reading."""

import asyncio
from collections.abc import Coroutine, Iterable, Sequence
from typing import Any

from starlette.requests import Request
from starlette.types import Receive, Send

from eventproc.model.timing import clock

DELIMITED = "application/vnd.ksqlapi.delimited.v1"
JSON = "application/json"
KSQL_JSON = "application/vnd.ksql.v1+json"
#: For how many seconds one response may keep the event loop.
_BURST = 0.001
_WRITE_BYTES = 64 << 10
#: Asks proxies not to cache or buffer the response.
_UNBUFFERED = (b"cache-control", b"no-store"), (b"x-accel-buffering", b"no")
_BODY = "http.response.body"


class ClientGoneError(Exception):
    """The client has left or stopped reading. The response stays unfinished, so it cannot look complete."""


def response_type(request: Request) -> str:
    accept = request.headers.get("accept", "").lower()
    return next((each for each in (DELIMITED, KSQL_JSON, JSON) if each in accept), DELIMITED)


class ResponseWriter:
    def __init__(self, request: Request, send: Send, timeout: float, queue: asyncio.Lock) -> None:
        """A server's writers share one `queue`."""
        #: Whether the client lets us join chunks. Some clients parse each write as one value.
        self.batching = request.headers.get("eventproc-batching") == "rows"
        self._request, self._send, self._timeout, self._queue = request, send, timeout, queue

    async def start(self, content_type: str) -> None:
        headers = [(b"content-type", content_type.encode()), *_UNBUFFERED]
        await self._send_in_time([{"type": "http.response.start", "status": 200, "headers": headers}])

    async def write(self, chunks: Sequence[bytes]) -> None:
        if self.batching:
            data = b"".join(chunks)
            chunks = [data[at : at + _WRITE_BYTES] for at in range(0, len(data), _WRITE_BYTES)]
        sent = 0

        def burst() -> Iterable[dict[str, Any]]:
            nonlocal sent
            until = clock() + _BURST
            while sent < len(chunks):
                yield {"type": _BODY, "body": chunks[sent], "more_body": True}
                sent += 1
                if clock() > until:
                    return

        while sent < len(chunks):
            if sent:
                # A request needs dozens of passes of the loop. So a pass has one burst in all.
                async with self._queue:
                    await asyncio.sleep(0)
            await self._send_in_time(burst())  # one timeout, because starting it costs as much as a write

    async def end(self, last: bytes = b"") -> None:
        await self._send_in_time([{"type": _BODY, "body": last, "more_body": False}])

    async def whole(self, body: bytes) -> None:
        """Write a JSON response. If this raises ClientGoneError, the client has not got all of it."""
        headers = [(b"content-type", JSON.encode()), (b"content-length", b"%d" % len(body))]
        await self._send_in_time([{"type": "http.response.start", "status": 200, "headers": headers}])
        # A send to a client that has gone does nothing. So the last byte waits for a check, and the check
        # waits for an empty send, which returns once the connection's buffer has room.
        most = body[:-1]
        for chunk in *(most[at : at + _WRITE_BYTES] for at in range(0, len(most), _WRITE_BYTES)), b"":
            await self._send_in_time([{"type": _BODY, "body": chunk, "more_body": True}])
        await asyncio.sleep(0)  # a failed write closes the connection in a callback
        if await self._request.is_disconnected():
            raise ClientGoneError
        await self.end(body[-1:])

    async def _send_in_time(self, messages: Iterable[dict[str, Any]]) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                for message in messages:
                    await self._send(message)
        except OSError:  # includes TimeoutError
            raise ClientGoneError from None


async def while_connected(receive: Receive, work: Coroutine[Any, Any, None]) -> None:
    """Run `work`, and cancel it if the client disconnects. The request's body must have been read."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks = asyncio.create_task(work), asyncio.create_task(watch())
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    if not tasks[0].cancelled():
        tasks[0].result()
