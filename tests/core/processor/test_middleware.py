"""Context managers around each call of the handler."""

import asyncio
import functools
import os
import subprocess
import sys
import threading
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from contextvars import ContextVar

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

from eventproc import (
    CloseReason,
    ConfigurationError,
    EventData,
    EventPosition,
    EventProcessor,
    EventProcessorBuilder,
    FailurePolicy,
    OwnershipLostError,
    PartitionProcessor,
)
from eventproc.testing import ProcessorHarness
from tests.support.helpers import QUICK, checkpoint, fill, heartbeats, numbered, recorder, until

tenant = ContextVar("tenant", default=None)
KINDS = {
    "async": ("process_event", True, {}),
    "plain": ("process_event", False, {}),
    "async batch": ("process_events", True, {"batch": {"max_size": 1}}),
    "plain batch": ("process_events", False, {"batch": {"max_size": 1}}),
    "async keyed": ("process_event", True, {"key_concurrency": 4}),
    "plain keyed": ("process_event", False, {"key_concurrency": 4}),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def one(given):
    return given[0] if isinstance(given, list) else given


def in_order(count):
    return [EventData(str(n), key="k") for n in range(count)]


def handler_of(kind, work=lambda event: None, *, flush=False, send=False):
    """The class, and the options that it needs."""
    name, is_async, options = KINDS[kind]

    def plain(self, given):
        work(one(given))
        if send:
            self.send_blocking(EventData(one(given).body), topic="out")
        self.update_checkpoint(one(given))
        if flush:
            self.flush_checkpoint_blocking()

    async def on_loop(self, given):
        await asyncio.sleep(0)
        work(one(given))
        if send:
            await self.send(EventData(one(given).body), topic="out")
        self.update_checkpoint(one(given))
        if flush:
            await self.flush_checkpoint()

    return type("Handler", (PartitionProcessor,), {name: on_loop if is_async else plain}), options


def failing(offset, *, on, times=1):
    left = [times]

    def fail(where, given):
        if where == on and one(given).offset == offset and left[0]:
            left[0] -= 1
            raise OSError(on)

    @contextmanager
    def transaction(context, given):
        fail("entry", given)
        yield
        fail("exit", given)

    return transaction


@every_kind
async def test_they_nest_in_order_on_the_handlers_thread_and_share_variables(client, manager, topic, kind):
    steps, threads = [], set()

    def note(step):
        steps.append(step)
        threads.add(threading.current_thread())

    def named(name):
        @contextmanager
        def middleware(context, given):
            assert isinstance(given, list) == ("batch" in kind)
            note(f"{name} {context.partition_id}/{one(given).offset}")
            token = tenant.set(name)
            yield
            tenant.reset(token)
            note(f"/{name}")

        return middleware

    await fill(client, 1)
    handler, options = handler_of(kind, lambda event: note(f"handler in {tenant.get()}"))
    options = {**QUICK, **options, "stop_at": EventPosition.latest()}
    await (await client.receive("g", handler, manager, middleware=[named("a"), named("b")], **options)).wait()
    assert steps == ["a 0/0", "b 0/0", "handler in b", "/b", "/a"]
    assert len(threads) == 1 and (threading.current_thread() in threads) == ("async" in kind)
    assert checkpoint(manager, topic) == 1


@every_kind
@pytest.mark.parametrize("on", ["entry", "exit"])
@pytest.mark.parametrize("how", ["mark", "flush", "exactly once"])
async def test_an_error_on_entry_or_exit_fails_the_call_and_takes_back_its_mark(kind, on, how):
    calls = []
    handler, options = handler_of(
        kind, lambda event: calls.append(event.offset), flush=how != "mark", send=how == "exactly once"
    )
    middleware = failing(1, on=on, times=2)
    async with ProcessorHarness(
        handler, middleware=middleware, exactly_once=how == "exactly once", **options
    ) as harness:
        await harness.send(in_order(3))
        await harness.close()
        assert harness.checkpoint() == 1 and len(harness.sent()) == (how == "exactly once")
        await harness.advance(1)
    assert [str(error) for error in harness.errors] == [on, on]
    assert calls == ([0, 1, 2] if on == "entry" else [0, 1, 1, 1, 2]) and harness.checkpoint() == 3
    assert [event.text() for event in harness.sent()] == (["0", "1", "2"] if how == "exactly once" else [])


@every_kind
def test_a_flush_stores_the_calls_own_mark_as_soon_as_the_middleware_is_left(kind):
    handler, options = handler_of(kind, flush=True)
    with ProcessorHarness(handler, middleware=lambda *_: nullcontext(), **options) as harness:
        harness.send_blocking(in_order(2))
        assert (harness.checkpoint(), harness.errors) == (2, [])


@pytest.mark.parametrize("kind", ["async", "async batch", "async keyed"])
@pytest.mark.parametrize("how", ["mark", "flush", "auto"])
async def test_no_mark_is_stored_while_a_commit_is_under_way(client, manager, topic, kind, how):
    committing, commit = asyncio.Event(), asyncio.Event()

    @asynccontextmanager
    async def transaction(context, given):
        yield
        if one(given).offset == 1:
            committing.set()
            await commit.wait()

    await fill(client, 2)
    handler, options = handler_of(kind, flush=how == "flush")
    options = {**QUICK, **options, "auto_checkpoint": how == "auto"}
    async with EventProcessor(client, "g", handler, middleware=transaction, **options).running(manager):
        await committing.wait()
        await heartbeats(manager, 3)
        await until(lambda: checkpoint(manager, topic))
        stored = checkpoint(manager, topic)
        commit.set()
    assert (stored, checkpoint(manager, topic)) == (1, 2)


@pytest.mark.parametrize("kind", ["async", "plain"])
async def test_a_swallowed_error_still_rolls_back_and_fails_the_call(kind):
    outcomes = []

    @contextmanager
    def transaction(context, event):
        try:
            yield
        except ZeroDivisionError:
            outcomes.append("rollback")
            raise
        outcomes.append("commit")

    def lenient(context, event):
        return suppress(ZeroDivisionError)

    handler, _ = handler_of(kind, lambda event: 1 / event.offset)
    async with ProcessorHarness(handler, middleware=[transaction, lenient]) as harness:
        await harness.send(numbered(2))
    (error,) = harness.errors
    assert outcomes == ["rollback"] and harness.checkpoint() == 0
    assert isinstance(error, ZeroDivisionError) and "lenient swallowed" in error.__notes__[0]


async def test_the_policy_sees_the_error_that_a_middleware_has_made_of_another():
    @asynccontextmanager
    async def translate(context, events):
        try:
            yield
        except KeyError as error:
            raise ValueError("no such field") from error

    class Handler(PartitionProcessor):
        async def process_events(self, events):
            assert all(event.json()["id"] for event in events)
            self.update_checkpoint(events[-1])

    policy = FailurePolicy(retries=0, on=ValueError, then="dead_letter", dead_letter_topic="dead")
    async with ProcessorHarness(Handler, middleware=translate, on_failure=policy) as harness:
        await harness.send([EventData('{"id": 1}'), EventData("{}"), EventData('{"id": 2}')])
    assert [event.text() for event in harness.dead_letters] == ["{}"] and harness.checkpoint() == 3


@pytest.mark.parametrize("kind", ["async", "plain"])
@pytest.mark.parametrize("cause", [ConfigurationError, OwnershipLostError])
async def test_an_error_that_always_parks_cannot_be_replaced(kind, cause):
    @contextmanager
    def translate(context, event):
        try:
            yield
        except Exception as error:
            raise ValueError("a bad order") from error

    def work(event):
        raise cause("no fault of the event")

    options = {"middleware": translate, "on_failure": FailurePolicy(retries=0, on=ValueError, then="skip")}
    async with ProcessorHarness(handler_of(kind, work)[0], **options) as harness:
        await harness.send(numbered(2))
        assert (harness.status().state, harness.status().position) == ("parked", 0)
    (error,) = harness.errors
    assert isinstance(error, cause) and "translate raised ValueError: a bad order" in error.__notes__[0]


async def test_a_time_out_rolls_back():
    seen = []

    class Transaction(nullcontext):
        async def __aexit__(self, kind, error, traceback):
            seen.append(error)

    class Handler(PartitionProcessor):
        async def process_event(self, event):
            await asyncio.Event().wait()

    options = {"middleware": lambda *_: Transaction(), "on_failure": FailurePolicy(timeout=0.01)}
    async with ProcessorHarness(Handler, **options) as harness:
        await harness.send(numbered(1))
    assert seen == harness.errors and isinstance(seen[0], TimeoutError)


@every_kind
async def test_the_handler_is_not_called_if_the_partition_is_lost_during_the_entry(kind):
    calls, seen, entering, go_on = [], [], threading.Event(), threading.Event()

    class Slow:
        def __enter__(self):
            entering.set()
            go_on.wait(30)

        def __exit__(self, kind, error, traceback):
            seen.append(error)

        async def __aenter__(self):
            await asyncio.to_thread(self.__enter__)

        async def __aexit__(self, *details):
            self.__exit__(*details)

    handler, options = handler_of(kind, calls.append)
    harness = ProcessorHarness(handler, middleware=lambda *_: Slow(), **options)
    sending = asyncio.create_task(harness.send(numbered(1)))
    await until(entering.is_set)
    sending.cancel()
    closing = asyncio.create_task(harness.close(CloseReason.OWNERSHIP_LOST))
    await asyncio.sleep(0)
    go_on.set()
    await closing
    assert (calls, harness.errors, harness.checkpoint()) == ([], [], 0)
    assert len(seen) == 1 and isinstance(seen[0], OwnershipLostError)


async def test_it_stays_open_for_the_coroutine_behind_a_plain_decorator():
    steps = []

    @contextmanager
    def middleware(context, event):
        tenant.set("acme")
        yield
        steps.append("left")

    inner = handler_of("async", lambda event: steps.append(tenant.get()))[0].process_event
    hook = functools.wraps(inner)(lambda self, event: inner(self, event))
    handler = type("Handler", (PartitionProcessor,), {"process_event": hook})
    async with ProcessorHarness(handler, middleware=middleware) as harness:
        await harness.send(numbered(1))
    assert steps == ["acme", "left"] and harness.checkpoint() == 1


async def test_the_span_is_around_all_middleware():
    spans = []

    @contextmanager
    def commit(context, event):
        spans.append(trace.get_current_span())
        yield
        raise OSError

    async with ProcessorHarness(recorder(), middleware=commit, tracing=TracerProvider()) as harness:
        await harness.send(numbered(1))
    assert spans[0].attributes["error.type"] == "OSError"


async def test_the_builder_adds_to_earlier_middleware(client, url, topic, manager):
    steps = []
    await fill(client, 1)
    builder = EventProcessorBuilder().connection_string(url, topic).consumer_group("g")
    builder.partition_processor_factory(recorder()).stop_at(EventPosition.latest())
    first, second, third = (lambda *_, n=n: nullcontext(steps.append(n)) for n in range(3))
    async with builder.middleware(first, second).middleware(third).build().running(manager):
        await until(lambda: len(steps) == 3)
    assert steps == [0, 1, 2]


def generator(context, event):
    yield


async def async_generator(context, event):
    yield


@pytest.mark.parametrize(
    ("given", "said"),
    [
        (generator, "put @contextlib.contextmanager on generator"),
        (async_generator, "put @contextlib.asynccontextmanager on async_generator"),
        (contextmanager(generator)(None, None), "without calling it"),
        (contextmanager(lambda event: iter([])), r"function of \(context, event_or_batch\).*other param"),
        (["text"], "is not a function"),
        (asynccontextmanager(async_generator), "async_generator is async, and the handler is a plain"),
    ],
)
def test_a_mistake_that_shows_is_refused_at_once(given, said):
    with pytest.raises(ConfigurationError, match=said):
        EventProcessor("memory://x", "g", handler_of("plain")[0], "t", middleware=given)


@pytest.mark.parametrize(
    ("kind", "factory", "said"),
    [
        ("async", lambda *_: None, "must return a context manager, not NoneType"),
        ("plain", lambda *_: None, "must return a context manager, not NoneType"),
        ("plain", lambda *_: asyncio.Lock(), "is async, and the handler is a plain"),
    ],
)
async def test_a_mistake_that_shows_later_parks_whatever_the_policy(kind, factory, said):
    policy = FailurePolicy(retries=0, then="skip")
    async with ProcessorHarness(handler_of(kind)[0], middleware=factory, on_failure=policy) as harness:
        await harness.send(numbered(1))
        assert harness.status().state == "parked" and said in str(harness.errors[0])
    assert harness.checkpoint() == 0


FORKS = """
import os
from contextlib import contextmanager
from eventproc import EventData, PartitionProcessor
from eventproc.testing import ProcessorHarness

@contextmanager
def transaction(context, event):
    yield
    print("commit", flush=True)

class Handler(PartitionProcessor):
    def process_event(self, event):
        if child := os.fork():
            os.waitpid(child, 0)

with ProcessorHarness(Handler, middleware=transaction) as harness:
    harness.send_blocking(EventData("x"))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_does_not_commit_its_parents_transaction():
    assert subprocess.check_output([sys.executable, "-c", FORKS], text=True).split() == ["commit"]
