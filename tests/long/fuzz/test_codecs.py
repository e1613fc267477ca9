"""A short run of `make fuzz`, without the sanitizers, and the codecs against independent implementations."""

import random

import pytest
from aiokafka.partitioner import murmur2

from eventproc.logs.codec import python
from tests.conftest import codec_named
from tests.long.fuzz import leaks, trials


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


def test_the_python_codec_remembers_few_keys(monkeypatch):
    monkeypatch.setattr(python, "_MAX_KEYS", 10)
    hashes = python._Hashes()
    assert len({hashes[b"%d" % n] for n in range(100)}) == 100 and 0 < len(hashes) <= 10
