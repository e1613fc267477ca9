"""An HTTP/2 connection, on the h2 library.

The ASGI servers' own HTTP/2 will not do for endless responses. Hypercorn's and uvicorn's buffer without limit
for a client whose window is shut. Granian's holds the headers back until the first body, and does not reset a
stream that was given up behind a shut window.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast
from urllib.parse import unquote

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError
from h2.settings import SettingCodes, Settings

from eventproc.server.asgi import Application
from eventproc.server.http2_stream import Stream, Wire

#: Only the streams' own windows hold a client back, so that a slow route stalls no other.
_CONNECTION_WINDOW = 1 << 24
_MAX_HEADERS = 1 << 16


class Http2(asyncio.Protocol):
    def __init__(
        self,
        app: Application,
        tasks: set[asyncio.Task[None]],
        max_streams: int,
        on_data: Callable[[bool], None],
    ) -> None:
        """`on_data` is told whether the client may now rest, or is midway through its first request."""
        self._app, self._tasks, self._max_streams, self._on_data = app, tasks, max_streams, on_data
        self._streams: dict[int, Stream] = {}
        self._taken = 0
        self._h2 = H2Connection(H2Configuration(client_side=False, header_encoding=None))
        limits = {
            SettingCodes.MAX_CONCURRENT_STREAMS: max_streams,
            SettingCodes.MAX_HEADER_LIST_SIZE: _MAX_HEADERS,
        }
        self._h2.local_settings = Settings(client=False, initial_values=limits)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._wire = Wire(self._h2, self._transport)
        self._shared = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": "2",
            "scheme": "https" if transport.get_extra_info("ssl_object") else "http",
            "server": (transport.get_extra_info("sockname") or ())[:2] or None,
            "client": (transport.get_extra_info("peername") or ())[:2] or None,
            "root_path": "",
        }
        self._h2.initiate_connection()
        self._h2.increment_flow_control_window(_CONNECTION_WINDOW)
        self._wire.flush()

    def connection_lost(self, error: Exception | None) -> None:
        for stream in self._streams.values():
            stream.lose()

    def pause_writing(self) -> None:
        self._wire.paused = True

    def resume_writing(self) -> None:
        self._wire.paused = False
        self._wire.wake()

    def shutdown(self) -> None:
        with suppress(ProtocolError):
            self._h2.close_connection()
        self._close()

    def data_received(self, data: bytes) -> None:
        self._wire.flush()  # h2 drops what is unsent when it reads a GOAWAY
        happened = []
        try:
            happened = self._h2.receive_data(data)
            for event in happened:
                self._handle(event)
        except ProtocolError:
            self._close()
        self._wire.flush()
        # Later on, whole frames for streams that have closed give no event either.
        self._on_data(bool(happened or self._h2.highest_inbound_stream_id))

    def _close(self) -> None:
        self._wire.flush()
        self._transport.close()
        self.connection_lost(None)

    def _handle(self, event: events.Event) -> None:
        stream = self._streams.get(getattr(event, "stream_id", 0))
        match event:
            case events.DataReceived():
                self._take(event, stream)
            case events.WindowUpdated() if stream:
                stream.writable.set()
            case events.WindowUpdated() | events.RemoteSettingsChanged():
                self._wire.wake()
            case events.RequestReceived():
                self._open(event.stream_id, event.headers)
            case events.StreamEnded() if stream:
                stream.feed(b"", 0, last=True)
            case events.StreamReset() if stream:
                stream.lose()
            case events.ConnectionTerminated():
                self._close()  # h2 sends nothing after a GOAWAY

    def _take(self, event: events.DataReceived, stream: Stream | None) -> None:
        size = event.flow_controlled_length
        self._taken += size
        if self._taken >= _CONNECTION_WINDOW // 2:
            self._h2.increment_flow_control_window(self._taken)
            self._taken = 0
        if stream and not stream.over:
            stream.feed(event.data, size, last=False)
        else:
            # It has its answer. A reset would make clients that send all before they read lose that.
            self._wire.grant(event.stream_id, size)

    def _open(self, stream_id: int, headers: list[tuple[bytes, bytes]]) -> None:
        pseudo = {name: value for name, value in headers if name.startswith(b":")}
        # h2 counts open streams, but one that the client resets at once still costs a task.
        if len(self._streams) >= 2 * self._max_streams or b":path" not in pseudo:
            self._wire.reset(stream_id, ErrorCodes.REFUSED_STREAM)
            return
        plain = [(name, value) for name, value in headers if name not in pseudo]
        if b":authority" in pseudo:
            plain = [(b"host", pseudo[b":authority"]), *(each for each in plain if each[0] != b"host")]
        path, _, query = pseudo[b":path"].partition(b"?")
        scope: dict[str, Any] = self._shared | {
            "method": pseudo[b":method"].decode("latin-1"),
            "path": unquote(path.decode("latin-1")),
            "raw_path": path,
            "query_string": query,
            "headers": plain,
        }
        stream = self._streams[stream_id] = Stream(self._wire, stream_id, scope["method"] == "HEAD")
        task = asyncio.create_task(self._answer(scope, stream))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _answer(self, scope: dict[str, Any], stream: Stream) -> None:
        try:
            await self._app(scope, stream.receive, stream.send)
        finally:
            del self._streams[stream.id]
            stream.abandon()
