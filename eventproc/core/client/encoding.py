"""Encodes the events of a client's sends, which keep their order while they wait for a schema."""

import asyncio
from collections.abc import Sequence

from eventproc.model.errors import SchemaPendingError
from eventproc.model.event_serdes import EventSerdes, blaming_the_registry, snapshot
from eventproc.model.events import EventData


class SendEncoder:
    def __init__(self, serdes: EventSerdes) -> None:
        self.serdes = serdes
        #: By loop and topic, while any send waits: whose turn it is, and the sends that wait.
        self.waiting: dict[tuple[object, str], tuple[asyncio.Lock, set[object]]] = {}

    async def encode(self, events: Sequence[EventData], topic: str) -> list[EventData]:
        """The caller must pass the result on before it next waits, or a later send could overtake it."""
        place = asyncio.get_running_loop(), topic
        if place not in self.waiting:
            try:
                return self.serdes.encode(events, topic)
            except SchemaPendingError:
                self.waiting[place] = asyncio.Lock(), set()
        turn, sends = self.waiting[place]
        sends.add(this := object())
        try:
            events = snapshot(events)
            with blaming_the_registry():
                async with turn:
                    return await self.serdes.encode_async(events, topic)
        finally:
            sends.remove(this)
            if not sends:
                del self.waiting[place]
