import asyncio
from contextlib import asynccontextmanager

from eventproc import EventPosition, RetryOptions
from eventproc.logs import open_log
from eventproc.model.connection import parse_connection
from tests.support.reading import drain


@asynccontextmanager
async def opened(url, budget=64 << 20, **retry):
    log = open_log(parse_connection(url, "unused", {"retry": RetryOptions(**retry)}), budget)
    try:
        yield log
    finally:
        await log.close()


async def started(log, name):
    """A writer with this name as its transactional id and group."""
    writer = log.writer(name, name)
    await writer.start()
    return writer


async def stored(log, topic, start=None):
    """The committed events of partition 0, which may have gaps."""
    if start is None:
        start = (await log.resolve(topic, [0], EventPosition.earliest()))[0]
    end = (await log.resolve(topic, [0], EventPosition.latest()))[0]
    reader = log.read(topic, 0, start, asyncio.Event())
    try:
        return await drain(reader, to=end)
    finally:
        reader.close()


async def bodies(log, topic):
    return [event.body for event in await stored(log, topic)]
