"""Encodes the sends that had to wait for a schema.

Such a send takes its place in the outbox at the call, as any other does, so it keeps its order and holds the
checkpoint even if nobody awaits it. The outbox's writer stands still until the send has its bytes.
"""

import asyncio
from collections.abc import Callable, Sequence

from eventproc.core.processor.marks import Send
from eventproc.core.processor.run_context import ProcessorRunContext
from eventproc.model.event_serdes import blaming_the_registry
from eventproc.model.events import EventData


class LateEncoding:
    def __init__(
        self,
        run: ProcessorRunContext,
        fill: Callable[[Send, list[EventData]], None],
        fail: Callable[[Send, Exception], None],
    ) -> None:
        """`fill` gives a send its events. It gets none if the send is withdrawn, or after `fail`."""
        self._run = run
        self._fill = fill
        self._fail = fail
        #: Only the loop changes these.
        self.tasks: dict[Send, asyncio.Task[None]] = {}
        self._watched: dict[Send, Exception | None] = {}

    def start(self, send: Send, events: Sequence[EventData]) -> None:
        self.tasks[send] = self._run.spawn(self._encode(send, events))

    async def result(self, send: Send, sender: object) -> None:
        """Wait until the send is encoded, or raise why it is not. `sender` is the task that made it."""
        if (task := self.tasks.get(send)) is None:
            return
        # Another task's error may never be looked at, so then the send fails as if the log had refused it.
        if asyncio.current_task() is sender:
            self._watched[send] = None
        try:
            with blaming_the_registry():
                await asyncio.wait([task])
        finally:
            error = self._watched.pop(send, None)
        if error:
            raise error

    async def settled(self) -> None:
        while self.tasks:
            await asyncio.wait(self.tasks.values())

    def cancel(self) -> None:
        for task in self.tasks.values():
            task.cancel()
        self.tasks.clear()

    async def _encode(self, send: Send, events: Sequence[EventData]) -> None:
        encoded: list[EventData] = []
        try:
            encoded = self._run.traced(await self._run.settings.serdes.encode_async(events, send.topic))
        except Exception as error:
            if send in self._watched:
                self._watched[send], send.stored = error, True
            else:
                self._fail(send, error)
        self._fill(send, encoded)
        del self.tasks[send]
