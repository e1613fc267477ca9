"""Kafka's framing on one socket: sends requests, and matches each reply to its request."""

import asyncio
from collections import deque
from io import BytesIO
from struct import Struct
from typing import Any, cast

_SIZE_BYTES = 4
#: API key, version and correlation id. The client id follows.
_HEADER = Struct(">hhi")
#: This much is read along with a reply's size, so that a short reply takes one read.
_FIRST_READ = 4096
_MIN_BUFFER = 16 << 10
#: More means that the other end speaks something else, such as TLS or HTTP.
_MAX_REPLY = 256 << 20
#: A buffer that has grown beyond this, for one huge batch, is not kept.
_MAX_KEPT = 8 << 20


class _Adapted:
    """Gives one of aiokafka's request structs the interface of our own requests."""

    def __init__(self, request: Any) -> None:
        self.API_KEY, self.API_VERSION, self.encode = request.API_KEY, request.API_VERSION, request.encode
        self.has_tags = request.SCHEMA.has_tagged_fields
        self._request = request

    def read_reply(self, frame: memoryview) -> Any:
        self._request.parse_response_header(data := BytesIO(frame))
        return self._request.RESPONSE_TYPE.decode(data)


class Wire(asyncio.BufferedProtocol):
    """Receives straight into one buffer. An asyncio stream would copy each fetch three times."""

    def __init__(self, client_id: str) -> None:
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._client_id = len(encoded := client_id.encode()).to_bytes(2) + encoded
        self._transport: asyncio.Transport | None = None
        self._failure: BaseException | None = None
        self._last_id = 0
        self._waiting: deque[tuple[int, Any, asyncio.Future[Any]]] = deque()
        self._size = bytearray(_SIZE_BYTES)
        self._first_read = memoryview(bytearray(_FIRST_READ))
        self._buffer = bytearray(_MIN_BUFFER)
        #: What is being received, the size or the reply, and how much of it has come.
        self._target, self._filled = memoryview(self._size), 0

    @property
    def open(self) -> bool:
        return self._transport is not None

    def send(self, request: Any) -> asyncio.Future[Any]:
        """Takes one of aiokafka's request structs, or one of ours, whose `read_reply` gets uncopied bytes."""
        if self._transport is None:
            raise self._lost()
        if not hasattr(request, "read_reply"):
            request = _Adapted(request)
        self._last_id = (self._last_id + 1) % 2**31
        header = _HEADER.pack(request.API_KEY, request.API_VERSION, self._last_id) + self._client_id
        if request.has_tags:
            header += b"\0"  # no tags
        body = request.encode()
        self._transport.write(b"".join(((len(header) + len(body)).to_bytes(_SIZE_BYTES), header, body)))
        reply = asyncio.get_running_loop().create_future()
        self._waiting.append((self._last_id, request, reply))
        return reply

    def close(self, cause: BaseException | None = None) -> None:
        if transport := self._transport:
            self._transport, self._failure = None, cause
            transport.abort()  # or TLS would wait for a goodbye, which a silent broker never sends
        while self._waiting:
            if not (reply := self._waiting.popleft()[2]).done():
                reply.set_exception(self._lost())

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close(exc)
        if not self.closed.done():
            self.closed.set_result(None)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._first_read if self._target.obj is self._size else self._target[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        if self._target.obj is not self._size:
            self._advance(nbytes)
            return
        rest = self._first_read[:nbytes]
        while rest and self._transport:
            size = min(len(rest), len(self._target) - self._filled)
            self._target[self._filled : self._filled + size], rest = rest[:size], rest[size:]
            self._advance(size)

    def _advance(self, nbytes: int) -> None:
        self._filled += nbytes
        if self._filled < len(self._target):
            return
        received, self._target, self._filled = self._target, memoryview(self._size), 0
        try:
            if received.obj is self._size:
                self._target = self._buffer_for(int.from_bytes(received))
            else:
                self._deliver(received)
        except Exception as error:
            self.close(ValueError(f"its reply is not Kafka's ({error})"))

    def _buffer_for(self, size: int) -> memoryview:
        if not _SIZE_BYTES <= size <= _MAX_REPLY:
            raise ValueError(f"it claims {size} bytes")
        if size > _MAX_KEPT:
            return memoryview(bytearray(size))
        if size > len(self._buffer) or _in_use(self._buffer):
            self._buffer = bytearray(max(size + size // 4, _MIN_BUFFER))
        return memoryview(self._buffer)[:size]

    def _deliver(self, frame: memoryview) -> None:
        number, request, reply = self._waiting[0]
        if int.from_bytes(frame[:4]) != number:
            raise ValueError("it answers another request")
        if not reply.done():
            reply.set_result(request.read_reply(frame))
        self._waiting.popleft()

    def _lost(self) -> ConnectionError:
        error = ConnectionError(str(self._failure or "") or "the connection was closed")
        error.__cause__ = self._failure
        return error


def _in_use(buffer: bytearray) -> bool:
    """Whether an earlier reply still has a view of it. Python refuses to resize it then."""
    try:
        buffer.append(buffer.pop())
    except BufferError:
        return True
    return False
