"""Failure policies that are chosen by the error, and what the error handler is told of the event."""

import asyncio
import logging
from collections import Counter
from functools import partial

import pytest

from eventproc import (
    ConfigurationError,
    EventData,
    EventProcessor,
    EventProcessorBuilder,
    FailurePolicy,
    PartitionProcessor,
    Serdes,
    TopicNotFoundError,
)
from eventproc.coordination.records import Span
from eventproc.model.errors import RefusedError, RegistryError
from eventproc.testing import ProcessorHarness
from tests.conftest import on_logs
from tests.support.helpers import fill, numbered, run_to_end
from tests.support.writing import opened

letters = partial(FailurePolicy, backoff=0, then="dead_letter")
INVALID = letters(on=ValueError, retries=0, dead_letter_topic="invalid")
SLOW = letters(on=TimeoutError, retries=2, dead_letter_topic="slow")
STALE = FailurePolicy(on=KeyError, retries=1, backoff=0, then="skip")
POLICIES = [INVALID, SLOW, STALE]
MODES = {
    "single": {},
    "batch": {},
    "keyed": {"key_concurrency": 3},
    "exactly once": {"exactly_once": True},
    "batch, exactly once": {"exactly_once": True},
    "keyed, exactly once": {"key_concurrency": 3, "exactly_once": True},
}
every_mode = pytest.mark.parametrize("mode", MODES)


def failing(fails, mode="single", out=None):
    """`fails(offset, call)` gives the error to raise, if any. `calls` counts those of events alone."""

    async def handle(self, events):
        if len(events) == 1:
            self.calls[events[0].offset] += 1
        for event in events:
            if error := fails(event.offset, self.calls[event.offset]):
                raise error
        if out:
            await self.send([EventData(event.body) for event in events], topic=out)
        self.update_checkpoint(events[-1])

    async def handle_one(self, event):
        await handle(self, [event])

    hook = {"process_events": handle} if "batch" in mode else {"process_event": handle_one}
    return type("Handler", (PartitionProcessor,), {**hook, "calls": Counter()})


def numbers(events):
    return sorted({int(event.body) for event in events})


@every_mode
async def test_each_event_gets_the_policy_of_its_own_error(mode):
    causes = {1: UnicodeError, 3: TimeoutError, 4: KeyError, 6: ValueError}
    handler = failing(lambda offset, _: causes.get(offset), mode, "out")
    async with ProcessorHarness(handler, on_failure=POLICIES, **MODES[mode]) as harness:
        await harness.send(numbered(8))
        await harness.advance(10)
        assert (numbers(harness.sent("invalid")), numbers(harness.sent("slow"))) == ([1, 6], [3])
        assert (numbers(harness.dead_letters), numbers(harness.sent())) == ([1, 3, 6], [0, 2, 5, 7])
        assert [handler.calls[offset] for offset in causes] == [1, 3, 2, 1]
        assert harness.checkpoint() == 8


@every_mode
async def test_a_refused_send_gets_its_own_policy(mode):
    handler = failing(lambda offset, _: ValueError if offset == 4 else None, mode, "out")
    policies = [INVALID, letters(on=RefusedError, retries=1, dead_letter_topic="refused")]
    async with ProcessorHarness(handler, on_failure=policies, **MODES[mode]) as harness:
        harness.fail_sends("out", when=lambda event: event.body == b"2")
        await harness.send(numbered(6))
        await harness.advance(10)
        assert (numbers(harness.sent("refused")), numbers(harness.sent("invalid"))) == ([2], [4])
        assert numbers(harness.sent("out")) == [0, 1, 3, 5] and harness.checkpoint() == 6


async def outcome(errors, policies=POLICIES):
    """What becomes of an event whose calls raise these in turn and then the last, and after how many."""
    handler = failing(lambda _, call: errors[min(call, len(errors)) - 1])
    async with ProcessorHarness(handler, on_failure=policies) as harness:
        await harness.send(numbered(1))
        await harness.advance(200)
        if harness.status().state == "parked":
            assert not harness.dead_letters and harness.checkpoint() == 0
            return "parked"
        return next((letter.topic for letter in harness.dead_letters), "skipped"), handler.calls[0]


@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        ([OSError], "parked"),
        ([TimeoutError, TimeoutError, ValueError], ("invalid", 3)),
        ([TimeoutError, TimeoutError, KeyError], ("skipped", 4)),
        ([TimeoutError, KeyError, TimeoutError], ("slow", 4)),
        ([OSError, OSError, OSError, TimeoutError], ("slow", 6)),
        ([TimeoutError, TimeoutError, OSError], "parked"),
    ],
)
async def test_each_policy_counts_its_own_failures(errors, expected):
    assert await outcome(errors) == expected


async def test_the_first_match_applies_even_if_it_parks():
    policies = [FailurePolicy(on=ConnectionError), letters(retries=0, dead_letter_topic="rest")]
    assert await outcome([ConnectionResetError], policies) == "parked"
    assert await outcome([OSError], policies) == ("rest", 1)
    assert await outcome([group(ValueError(), ConnectionError())], policies) == "parked"


def group(*errors):
    return ExceptionGroup("tasks", errors)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (group(ValueError(), group(UnicodeError())), ("invalid", 1)),
        (group(TimeoutError(), ValueError()), ("invalid", 1)),
        (group(KeyError(), TimeoutError()), ("slow", 3)),
        (group(KeyError()), ("skipped", 2)),
        (group(ValueError(), group(OSError())), "parked"),
    ],
)
async def test_a_group_gets_the_most_cautious_policy_of_its_members(error, expected):
    assert await outcome([error], [STALE, INVALID, SLOW]) == expected


async def test_a_policy_can_name_the_group_itself():
    policies = [INVALID, letters(on=ExceptionGroup, retries=0, dead_letter_topic="groups")]
    assert await outcome([group(OSError())], policies) == ("groups", 1)


def chained(link, cause):
    setattr(error := ValueError(), link, cause)
    return error


@pytest.mark.parametrize(
    "error",
    [
        RegistryError(),
        chained("__cause__", RegistryError()),
        chained("__context__", chained("__cause__", RegistryError())),
        group(ValueError(), chained("__context__", group(RegistryError()))),
    ],
)
async def test_a_registrys_error_is_never_the_events_fault(error):
    assert await outcome([error], [INVALID, FailurePolicy(retries=0, then="skip")]) == "parked"


async def test_an_error_that_is_its_own_cause():
    error = ValueError()
    error.__cause__ = error
    assert await outcome([error]) == ("invalid", 1)


@pytest.mark.parametrize("cause", [OSError, RegistryError])
async def test_an_operators_skip_keeps_a_copy_in_the_first_dead_letter_topic(cause):
    handler = failing(lambda offset, _: cause if offset == 0 else None)
    async with ProcessorHarness(handler, on_failure=[STALE, SLOW, INVALID]) as harness:
        await harness.send(numbered(2))
        (task,) = harness._current.tasks
        assert task.parked_on() == Span("events", 0, 0, 0)
        task.claim.skips = (task.parked_on(),)
        await harness.advance(60)
        assert [letter.topic for letter in harness.dead_letters] == ["slow"] and harness.checkpoint() == 2


async def test_one_policys_timeout_limits_every_call_and_its_error_picks_the_policy():
    class Hanging(PartitionProcessor):
        async def process_event(self, event):
            await asyncio.Event().wait()

    policies = [FailurePolicy(on=KeyError, timeout=0.01), SLOW]
    async with ProcessorHarness(Hanging, on_failure=policies) as harness:
        await harness.send(numbered(1))
        assert numbers(harness.sent("slow")) == [0] and len(harness.errors) == 3


@pytest.mark.parametrize(
    ("policies", "message"),
    [
        ([FailurePolicy(), INVALID], "policy 2 can never apply, since earlier ones match every ValueError"),
        ([INVALID, STALE, FailurePolicy(on=(UnicodeError, KeyError))], "policy 3 can never apply"),
        ([FailurePolicy(on=KeyError, timeout=2), FailurePolicy(timeout=1)], "timeouts of 1 s and 2 s"),
        ([STALE, letters(dead_letter_topic="t")], "dead_letter_topic is the topic being read"),
        ([INVALID, "skip"], "must be a FailurePolicy, or a list of one or more"),
        ([[]], "must be a FailurePolicy, or a list of one or more"),
    ],
)
def test_policies_that_cannot_work_are_refused(policies, message):
    builder = EventProcessorBuilder().connection_string("memory://x", "t").consumer_group("g")
    with pytest.raises(ConfigurationError, match=message):
        builder.partition_processor_factory(failing(None)).on_failure(*policies).build()


async def test_every_dead_letter_topic_must_exist_at_the_start(client, url, manager, topic):
    await fill(client, 1)
    async with opened(url) as log:
        await log.create_topic(f"{topic}-a", 1)
    policies = [letters(on=KeyError, dead_letter_topic=f"{topic}-a"), letters(dead_letter_topic=f"{topic}-b")]
    with pytest.raises(TopicNotFoundError, match=f"{topic}-b"):
        await EventProcessor(client, "g", failing(None), on_failure=policies).start(manager)


SKIP = FailurePolicy(retries=0, then="skip")


def told(errors):
    return [(context.offset, context.event and context.event.text()) for _, context in errors]


async def test_a_late_error_handler_gets_each_concurrent_failures_own_event(client, manager, errors):
    await fill(client, 6)
    all_started, all_closed, contexts = asyncio.Barrier(6), asyncio.Event(), []

    class Handler(PartitionProcessor):
        async def process_event(self, event):
            await all_started.wait()
            raise ValueError(event.offset)

        async def initialize(self):
            contexts.append(self.context)
            if len(contexts) == 1:
                raise OSError

        async def close(self, reason):
            all_closed.set()

    async def late(error, context):
        await all_closed.wait()
        errors(error, context)

    await run_to_end(client, Handler, manager, late, on_failure=SKIP, key_concurrency=6)
    assert sorted(told(errors[1:])) == [(n, str(n)) for n in range(6)]
    assert all(error.args == (context.offset,) for error, context in errors[1:])
    assert told(errors[:1]) == [(None, None)] and contexts[0].event is None
    assert {context for _, context in errors} == set(contexts)


async def test_a_batch_has_its_first_offset_and_no_event_until_it_is_split(client, manager, errors):
    await fill(client, 4)
    handler = failing(lambda offset, _: ValueError if offset == 3 else None, "batch")
    await run_to_end(client, handler, manager, errors, on_failure=SKIP, batch={"max_size": 4, "max_wait": 30})
    assert told(errors) == [(0, None), (2, None), (3, "3")]


@on_logs("memory", "kafka")
@pytest.mark.parametrize("mode", ["single", "keyed", "exactly once"])
async def test_a_refused_send_names_the_event_that_made_it(client, url, manager, topic, errors, mode):
    class Handler(PartitionProcessor):
        async def process_event(self, event):
            await self.send(EventData("out", None if event.offset == 2 else "k"), topic=f"{topic}-table")
            if event.offset == 4:
                raise ValueError
            self.update_checkpoint(event)

    await fill(client, 6)
    async with opened(url) as log:
        await log.create_topic(f"{topic}-table", 1, "compacted")
    await run_to_end(
        client, Handler, manager, errors, on_failure=SKIP, value_serde=Serdes.json, **MODES[mode]
    )
    kinds = {(type(error), context.offset, context.event.value) for error, context in errors}
    assert kinds == {(RefusedError, 2, 2), (ValueError, 4, 4)}


async def test_no_body_reaches_the_log(client, manager, errors, caplog):
    await client.create_topic()
    await client.send(EventData("personal body", "personal key"))
    caplog.set_level(logging.DEBUG, "eventproc")
    await run_to_end(client, failing(lambda *_: ValueError), manager, errors, on_failure=SKIP)
    ((_, context),) = errors
    assert context.event.key == b"personal key" and "process_event failed" in caplog.text
    assert "personal" not in caplog.text + repr(context)
