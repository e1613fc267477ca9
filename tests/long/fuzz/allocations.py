"""Makes allocations of the compiled codec fail, which must give a MemoryError or the right result."""

import _testcapi
import random
from contextlib import suppress
from functools import cache, partial
from types import SimpleNamespace

from tests.long.fuzz import trials


def check(codec, seed):
    reply, outgoing = trials.reply(seed), trials.outgoing(seed)
    decompress = cache(lambda *it: bytes(trials.DECOMPRESS(*it)))  # the libraries are not on trial

    def events(codec):
        """A failure may end a run early."""
        runs = trials.read(codec, *reply, 1 << 20, decompress)
        return None if "damaged" in runs else [event for run in runs for event in run[-1]]

    uses = [lambda codec: codec.encode_batch(*outgoing), lambda codec: trials.place(codec, outgoing)]
    for use in uses if events(codec) is None else [*uses, events]:
        expected = use(codec)
        for most in 5, 20, 100:
            with suppress(MemoryError):
                found = use(_short_of_memory(codec, partial(random.Random(seed).randrange, most)))
                assert found == expected, f"seed {seed} is wrong when memory runs out"


def _short_of_memory(codec, choose):
    """One allocation fails in each call. Only there, as the interpreter itself can crash or leak at one."""

    def call(function, *arguments):
        allocation = choose()
        _testcapi.set_nomemory(allocation, allocation + 1)
        try:
            return function(*arguments)
        finally:
            _testcapi.remove_mem_hooks()

    def records(*arguments):
        return SimpleNamespace(take=partial(call, call(codec.Records, *arguments).take))

    names = "read_run", "encode_batch", "partitions", "by_partition", "size_of"
    functions = {name: partial(call, getattr(codec, name)) for name in names}
    return SimpleNamespace(Records=records, murmur2=codec.murmur2, **functions)
