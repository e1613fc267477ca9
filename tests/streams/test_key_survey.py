"""The format that is worked out for an app of the first release gives its keys the bytes that they had."""

import random
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import pytest

from eventproc import EventData
from eventproc.model.keys import CANONICAL
from eventproc.model.serde_forms import PLAIN_DATA, for_keys
from eventproc.model.serdes import Serdes
from eventproc.streams.runtime import key_survey
from eventproc.streams.runtime.key_survey import KeySurvey

TIMES = [datetime(2026, 1, 1, tzinfo=zone) for zone in (None, UTC, timezone(timedelta(hours=9)))]
DECIMALS = list(map(Decimal, ["1.0", "100", "1E+2", "0.00", "0.00000010"]))
SCALARS = [1, "a", 1.0, 2.5, -0.0, 1e20, True, date(2026, 1, 1), *DECIMALS, *TIMES]


def random_key(chance, depth=2):
    kind, size = chance.randrange(7) if depth else 0, chance.randrange(4)
    if kind < 2:
        return chance.choice(SCALARS)
    if kind == 2:
        return frozenset(chance.sample([0, 8, 16, 3], size))
    parts = [random_key(chance, depth - 1) for _ in range(size)]
    names = chance.sample([1, 2, 10] if kind == 3 else "xyz", size)
    return tuple(parts) if kind == 4 else dict(zip(names, parts, strict=True))


@pytest.mark.parametrize("serde", [PLAIN_DATA, Serdes.json])
def test_stored_keys_keep_their_bytes(serde):
    chance = random.Random(1)
    for _ in range(1000):
        survey, keys = KeySurvey(released=True), [random_key(chance) for _ in range(chance.randint(1, 2))]
        for key in keys:
            survey.add_stored(serde, serde.serialize(key))
        assert list(map(for_keys(serde, survey.result).serialize, keys)) == list(map(serde.serialize, keys))


@pytest.mark.parametrize("key", [{"z": 1, "a": 2}, 1.0, Decimal("1.50"), TIMES[2]])
def test_an_outputs_keys_keep_their_bytes(key):
    (survey := KeySurvey(released=True)).add_output(Serdes.json, data := Serdes.json.serialize(key))
    assert for_keys(Serdes.json, survey.result).serialize(key) == data


def test_an_app_with_simple_keys_gets_the_canonical_format():
    survey = KeySurvey(released=True)
    for key in "a", 1, ("a", 1), {"a": 1, "b": 2}:
        survey.add_stored(PLAIN_DATA, PLAIN_DATA.serialize(key))
    assert survey.result == CANONICAL


async def test_a_topic_that_is_trimmed_meanwhile_is_read_from_its_new_start(
    bench, client, topic, monkeypatch
):
    await client.create_topic(1)
    await client.send(EventData(b"", key=key) for key in "abc")
    offset_ranges = key_survey.offset_ranges

    async def overtaken(log, topic, partitions):
        found = await offset_ranges(log, topic, partitions)
        await log.trim(topic, {0: 2})
        return found

    monkeypatch.setattr(key_survey, "offset_ranges", overtaken)
    assert [key async for key in key_survey._keys(bench.log, topic, 1, None)] == [b"c"]
