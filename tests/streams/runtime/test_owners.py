"""A read of a key that is on another worker says where to ask."""

import os

import pytest

from eventproc import ConfigurationError
from eventproc.streams import StateUnavailableError
from tests.support.helpers import until
from tests.support.streams import at_rest

WORDS = "abcdefgh"


def answer(app, word):
    try:
        return app.store("counts").get(word)
    except StateUnavailableError as error:
        return error


async def test_the_error_names_the_owner_and_follows_a_move(bench, manager):
    await bench.create()
    await bench.send(" ".join(WORDS))
    first = bench.app(bench.word_count(), advertised_address="http://first:80")
    assert (answer(first, "a").worker, answer(first, "a").address) == (None, None)
    async with first.running(manager):
        async with bench.app(bench.word_count()).running(manager) as second:
            await bench.counted_once(" ".join(WORDS))
            await until(lambda: len(first.status().tasks) == len(second.status().tasks) == 1)
            await at_rest(first, second)
            here = next(word for word in WORDS if answer(first, word) == 1)
            there = next(word for word in WORDS if answer(second, word) == 1)
            await until(lambda: answer(second, here).worker and answer(first, there).worker)
            error, unadvertised = answer(second, here), answer(first, there)
            assert error.address == "http://first:80" and "at http://first:80" in str(error)
            assert [error.partition_id] == list(first.status().tasks)
            assert unadvertised.address is None and unadvertised.worker.endswith(f"pid {os.getpid()}")
        assert answer(second, here).worker is None
        await until(lambda: answer(first, there) == 1)


@pytest.mark.parametrize("address", ["", 8000, "http://user:secret@host", "a b", "x" * 501])
async def test_a_bad_address_is_refused_and_not_repeated(bench, address):
    with pytest.raises(ConfigurationError, match="advertised_address must be") as refusal:
        bench.app(bench.word_count(), advertised_address=address)
    assert "secret" not in str(refusal.value)
