"""A stand-in for the query server, for what the real one never does."""

import asyncio
import json
from contextlib import asynccontextmanager, suppress

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection

from eventproc.ksql import ClientOptions

HEADER = b'{"queryId":"q-1","columnNames":["N"],"columnTypes":["INTEGER"]}\n'


class Exchange:
    """One HTTP/1.1 request. Unless the script calls `end`, the connection is dropped when it returns."""

    def __init__(self, head, body, reader, writer):
        self.head, self.body, self._reader, self._writer = head, body, reader, writer
        self._begun = False

    async def send(self, *chunks, status=200):
        if not self._begun:
            self._begun = True
            self._writer.write(b"HTTP/1.1 %d X\r\ntransfer-encoding: chunked\r\n" % status)
            self._writer.write(b"connection: close\r\n\r\n")
        for chunk in chunks:
            self._writer.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            await self._writer.drain()

    async def end(self, *chunks, status=200):
        await self.send(*chunks, b"", status=status)

    async def hung_up(self):
        await self._reader.read()


def answering(*chunks, status=200):
    return lambda exchange: exchange.end(*chunks, status=status)


async def _acknowledge(preface, reader, writer, most):
    """Over HTTP/2. After `most` rows it hangs up."""
    h2, data, body, acknowledged = H2Connection(H2Configuration(client_side=False)), preface, b"", 0
    h2.initiate_connection()
    while data:
        for event in h2.receive_data(data):
            if isinstance(event, events.RequestReceived):
                h2.send_headers(1, [(":status", "200")])
            elif isinstance(event, events.DataReceived):
                body += event.data
                while acknowledged < min(most, body.count(b"\n") - 1):
                    h2.send_data(1, json.dumps({"status": "ok", "seq": acknowledged}).encode() + b"\n")
                    acknowledged += 1
            elif isinstance(event, events.StreamEnded) and acknowledged < most:
                h2.end_stream(1)
        writer.write(h2.data_to_send())
        if acknowledged == most:
            writer.write_eof()
            await reader.read()
        data = await reader.read(1 << 16)


@asynccontextmanager
async def scripted_server(script, most_acks=1000):
    """Gives the options that reach it, and the list of its HTTP/1.1 requests."""
    seen, tasks = [], []

    async def serve(reader, writer):
        with suppress(OSError, EOFError):
            head = await reader.readuntil(b"\r\n\r\n")
            if head.startswith(b"PRI "):
                await _acknowledge(head, reader, writer, most_acks)
                return
            length = int(head.lower().partition(b"content-length:")[2].split()[0])
            seen.append(Exchange(head.decode().lower(), await reader.readexactly(length), reader, writer))
            await script(seen[-1])

    def accept(reader, writer):
        tasks.append(asyncio.create_task(serve(reader, writer)))
        tasks[-1].add_done_callback(lambda _: writer.close())

    async with await asyncio.start_server(accept, "127.0.0.1", 0) as server:
        try:
            yield ClientOptions(host="127.0.0.1", port=server.sockets[0].getsockname()[1]), seen
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
