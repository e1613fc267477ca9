"""Kafka's framing, with no socket."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from eventproc.logs.kafka.wire import Wire

#: Its reply stays a view of the wire's buffer, as a fetch's does.
REQUEST = SimpleNamespace(
    API_KEY=1, API_VERSION=0, has_tags=False, encode=bytes, read_reply=lambda frame: frame[4:]
)


def connected():
    wire = Wire("test")
    wire.connection_made(SimpleNamespace(write=len, abort=list))
    return wire


def reply(number, body):
    return (4 + len(body)).to_bytes(4) + number.to_bytes(4) + body


def receive(wire, data):
    """Returns the number of reads that it took."""
    reads = 0
    while data and wire.open:
        with wire.get_buffer(-1)[: len(data)] as buffer:
            size = len(buffer)
            buffer[:], data = data[:size], data[size:]
        wire.buffer_updated(size)
        reads += 1
    return reads


async def test_replies_arrive_whole_however_the_network_cuts_and_joins_them():
    for seed in range(200):
        rng, wire = random.Random(seed), connected()
        bodies = [rng.randbytes(rng.choice([0, 1, 50, 4087, 4088, 4089, 40_000])) for _ in range(8)]
        answers = [wire.send(REQUEST) for _ in bodies]
        data = b"".join(reply(number, body) for number, body in enumerate(bodies, 1))
        while data:
            size = rng.choice([1, 3, 4, 60, 4096, 100_000])
            receive(wire, data[:size])
            data = data[size:]
        assert [bytes(answer.result()) for answer in answers] == bodies, f"seed {seed}"


async def test_a_short_reply_takes_one_read():
    answer = (wire := connected()).send(REQUEST)
    assert receive(wire, reply(1, b"short")) == 1 and answer.result() == b"short"


@pytest.mark.parametrize("wrong", [b"HTTP/1.1 400", reply(7, b"")])
async def test_nothing_is_read_after_a_wrong_reply(wrong):
    wire = connected()
    answers = [wire.send(REQUEST) for _ in range(3)]
    receive(wire, reply(1, b"first") + wrong + reply(2, b"second"))
    first, *others = await asyncio.gather(*answers, return_exceptions=True)
    assert first == b"first" and ["is not Kafka's" in str(error) for error in others] == [True, True]
