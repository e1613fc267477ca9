"""One HTTP/2 stream as ASGI's `receive` and `send`, with flow control in both directions."""

import asyncio
from contextlib import suppress

from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError

from eventproc.server.asgi import Message

_WRITE_SIZE = 1 << 15
_MAX_FRAME = 1 << 20
#: Responses wait while the socket is full, so only a client that pings and never reads gets this far.
_MAX_UNSENT = 4 * _MAX_FRAME


class Wire:
    """What a connection's streams share. The frames of one turn of the loop leave in one system call."""

    def __init__(self, h2: H2Connection, transport: asyncio.Transport) -> None:
        self.h2, self._transport = h2, transport
        self.paused = False
        #: The streams that wait for room, in the order in which they came.
        self.waiting: dict[asyncio.Event, None] = {}
        self._loop = asyncio.get_running_loop()
        self._unflushed = 0

    def wrote(self, size: int = 0) -> None:
        if not self._unflushed:
            self._loop.call_soon(self.flush)
        self._unflushed += size + 9  # a frame's header
        if self._unflushed >= _WRITE_SIZE:
            self.flush()

    def flush(self) -> None:
        self._unflushed = 0
        if (data := self.h2.data_to_send()) and not self._transport.is_closing():
            self._transport.write(data)
            if self.paused and self._transport.get_write_buffer_size() > _MAX_UNSENT:
                self._transport.abort()

    def wake(self) -> None:
        for writable in self.waiting:
            writable.set()

    def grant(self, stream_id: int, size: int) -> None:
        if size:
            with suppress(ProtocolError, KeyError):  # the stream has closed, or h2 has forgotten it
                self.h2.increment_flow_control_window(size, stream_id)
                self.wrote()

    def reset(self, stream_id: int, code: ErrorCodes) -> None:
        with suppress(ProtocolError):
            self.h2.reset_stream(stream_id, code)
            self.wrote()


class Stream:
    def __init__(self, wire: Wire, stream_id: int, head: bool) -> None:
        self._wire, self.id, self._head = wire, stream_id, head
        #: The response has ended, or the stream is lost.
        self.over = False
        self.writable, self._readable = asyncio.Event(), asyncio.Event()
        self._body = bytearray()
        #: The window that the unread body has used up, with its padding.
        self._owed = 0
        self._more = True

    def feed(self, data: bytes, size: int, last: bool) -> None:
        self._body += data
        self._owed += size
        self._more = not last
        self._readable.set()

    def lose(self) -> None:
        self.over = True
        self._body.clear()
        self._readable.set()
        self.writable.set()

    def abandon(self) -> None:
        if not self.over:
            self._wire.reset(self.id, ErrorCodes.INTERNAL_ERROR)
            self.lose()

    async def receive(self) -> Message:
        while not self._readable.is_set():
            await self._readable.wait()
        if self.over:
            return {"type": "http.disconnect"}
        self._readable.clear()
        body = bytes(self._body)
        self._body.clear()
        self._repay()
        return {"type": "http.request", "body": body, "more_body": self._more}

    async def send(self, message: Message) -> None:
        wire, h2 = self._wire, self._wire.h2
        if message["type"] == "http.response.start":
            if await self._room(0):
                h2.send_headers(
                    self.id, [(b":status", b"%d" % message["status"]), *message.get("headers", ())]
                )
                wire.wrote()
            return
        body, last = b"" if self._head else message.get("body", b""), not message.get("more_body")
        if self.over or not (body or last):
            return
        frame = min(h2.max_outbound_frame_size, _MAX_FRAME)
        if not wire.paused and len(body) <= min(frame, h2.local_flow_control_window(self.id)):
            h2.send_data(self.id, body, end_stream=last)
            wire.wrote(len(body))
        else:
            await self._send_slowly(body, last, frame)
        if last and not self.over:
            self._repay()
            self.lose()

    async def _send_slowly(self, body: bytes, last: bool, frame: int) -> None:
        h2, sent = self._wire.h2, 0
        # Some clients parse each frame by itself, so wait until it fits whole. Clients refill a window once
        # half of it is used, so a wait for more than that might never end.
        whole = len(body) <= min(h2.remote_settings.initial_window_size, 65535) // 2
        try:
            while await self._room(len(body) if whole else 1):
                piece = body[sent : sent + min(frame, max(0, h2.local_flow_control_window(self.id)))]
                sent += len(piece)
                self._put(piece, last and sent == len(body))
                if sent == len(body):
                    return
        except asyncio.CancelledError:
            if sent:  # nothing sensible can follow half a message
                self.abandon()
            raise

    def _put(self, piece: bytes, last: bool) -> None:
        if piece:
            self._wire.h2.send_data(self.id, piece, end_stream=last)
        else:
            self._wire.h2.end_stream(self.id)  # which needs no window
        self._wire.wrote(len(piece))

    async def _room(self, size: int) -> bool:
        """Waits until that much can be sent. False if the stream is over."""
        wire = self._wire
        while not self.over and (wire.paused or (size and wire.h2.local_flow_control_window(self.id) < size)):
            self.writable.clear()
            wire.waiting[self.writable] = None
            try:
                await self.writable.wait()
            finally:
                wire.waiting.pop(self.writable, None)
        return not self.over

    def _repay(self) -> None:
        if self._more:
            self._wire.grant(self.id, self._owed)
        self._owed = 0
