"""Encodes a query's rows up to its LIMIT, and writes them to the client."""

from contextlib import aclosing
from typing import Any

from eventproc.server.engine.backend import Backend
from eventproc.server.engine.open_queries import OpenQuery
from eventproc.server.engine.transient import Batches
from eventproc.server.errors import TOO_MANY_QUERIES, RequestError, as_request_error
from eventproc.server.http.streaming import ClientGoneError, ResponseWriter
from eventproc.server.routes.ksql.result_formats import DelimitedFormat

#: While a server's clients have yet to take this many bytes of large batches, it refuses another.
MAX_UNSENT, _LARGE = 256 << 20, 8 << 20


class ResultStream:
    def __init__(self, backend: Backend, result_format: DelimitedFormat, writer: ResponseWriter) -> None:
        self._backend, self._format, self._writer = backend, result_format, writer
        self._left = result_format.plan.limit

    def encode(self, rows: list[Any]) -> list[bytes]:
        if self._left is not None:
            rows = rows[: self._left]
            self._left -= len(rows)
        return self._format.rows(rows, self._writer.batching)

    async def write(self, batches: Batches, query: OpenQuery) -> bytes:
        """Write batches that `encode` has made, and return the footer."""
        try:
            async with aclosing(batches):
                while self._left != 0 and (batch := await anext(batches, None)):
                    await self._send(batch)
        except ClientGoneError:
            raise
        except Exception as error:
            return self._format.footer(as_request_error(error), False)
        return self._format.footer(None if self._left == 0 else query.error, self._left == 0)

    async def _send(self, chunks: list[bytes]) -> None:
        backend, size = self._backend, sum(map(len, chunks))
        size *= size > _LARGE
        if size and backend.unsent > MAX_UNSENT:
            message = f"over {MAX_UNSENT >> 20} MiB of large rows are waiting for clients; try again later"
            raise RequestError(TOO_MANY_QUERIES, message)
        backend.unsent += size
        try:
            await self._writer.write(chunks)
        finally:
            backend.unsent -= size
            chunks.clear()  # or an idle query would keep them
