"""A short run of `make fuzz`, without the sanitizers, and the codecs against independent implementations."""

import itertools
import random
from functools import partial

import pytest
from aiokafka.partitioner import murmur2

from eventproc import ConfigurationError, EventData
from eventproc.logs.codec import python
from tests.conftest import codec_named
from tests.long.fuzz import leaks, trials
from tests.support.batches import fields


def test_the_codecs_agree_on_random_and_damaged_input():
    compiled = codec_named("compiled")
    damaged = [trials.compare(python, compiled, seed) for seed in range(1500)]
    assert 300 < sum(damaged) < 1200


def test_the_compiled_codec_leaks_nothing():
    assert leaks.is_noise(*leaks.growth(codec_named("compiled"), range(300)))


@pytest.mark.parametrize("name", ["python", "compiled"])
@pytest.mark.parametrize("event", leaks.WRONG_EVENTS, ids=range(len(leaks.WRONG_EVENTS)))
def test_an_event_with_a_field_of_the_wrong_type_is_refused(name, event):
    with pytest.raises((TypeError, ValueError, AttributeError, OverflowError)):
        codec_named(name).encode_batch([([event], 0, 0)], 1000, 1, 0, 0, False)


@pytest.mark.parametrize("name", ["python", "compiled"])
def test_keys_of_every_length_hash_as_in_aiokafka(name):
    keys = [random.Random(size).randbytes(size) for size in range(100)] * 2
    assert list(map(codec_named(name).murmur2, keys)) == [murmur2(key) & 0x7FFFFFFF for key in keys]


@pytest.mark.parametrize("name", ["python", "compiled"])
def test_an_events_size_is_its_bytes_and_64_more(name):
    events = [EventData(None), EventData(b"12345", b"12", [("abc", b"1"), ("d", None)])]
    assert codec_named(name).size_of(events) == 64 + 64 + 5 + 2 + 3 + 1 + 1


def test_the_compiled_constructor_gives_what_the_python_one_does():
    codec_named("compiled")

    def outcome(make, unnamed, named):
        try:
            event = make(*unnamed, **named)
        except (TypeError, ConfigurationError) as error:
            return repr(error)
        return fields(event), type(event.body), type(event.key), event.topic

    values = [b"1", b"", None, "text", bytearray(b"2"), type("Bytes", (bytes,), {})(b"3"), 5]
    names = ["body", "key", "headers", "timestamp", "other"]
    for unnamed in itertools.chain(*(itertools.product(values, repeat=count) for count in range(4))):
        for named in [{}, {"body": b"4", "key": b"5"}, *({name: it} for name in names for it in values)]:
            in_python = partial(EventData.__new__, EventData)
            assert outcome(EventData, unnamed, named) == outcome(in_python, unnamed, named)


def test_the_python_codec_remembers_few_keys(monkeypatch):
    monkeypatch.setattr(python, "_MAX_KEYS", 10)
    hashes = python._Hashes()
    assert len({hashes[b"%d" % n] for n in range(100)}) == 100 and 0 < len(hashes) <= 10
