"""A context manager around the run, and `context.state`."""

import asyncio
import signal
import subprocess
import sys
import threading
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress

import pytest

from eventproc import (
    CheckpointError,
    CloseReason,
    ConfigurationError,
    EventData,
    EventPosition,
    EventProcessor,
    EventProcessorBuilder,
    PartitionProcessor,
    StallError,
    TopicNotFoundError,
    run_all,
)
from eventproc.testing import ProcessorHarness
from tests.support.helpers import QUICK, checkpoint, fill, numbered, our_threads, recorder, until

both_kinds = pytest.mark.parametrize("plain", [False, True], ids=["async", "plain"])


def noting(steps, *, plain=False, enter=lambda: None, leave=lambda: None):
    """It has no `finally`, as is usual in web frameworks."""

    @contextmanager
    def resources():
        enter()
        steps.append("enter")
        yield steps
        steps.append("leave")
        leave()

    @asynccontextmanager
    async def async_resources():
        with resources() as state:
            yield state

    return resources if plain else async_resources


class Noting(PartitionProcessor):
    def __init__(self, context):
        context.state.append("init")

    def process_event(self, event):
        self.context.state.append("event")
        self.update_checkpoint(event)

    async def close(self, reason):
        self.context.state.append("close")


ONE_RUN = ["enter", "init", "event", "close", "leave"]


def fail():
    raise OSError("no database")


@both_kinds
async def test_it_is_around_everything_and_entered_again_by_a_restart(client, url, topic, manager, plain):
    steps, before, after, threads = [], [], [], []

    def enter():
        threads.append(threading.current_thread())
        before.append(len(manager.writes))

    def leave():
        threads.append(threading.current_thread())
        after.append((checkpoint(manager, topic), len(manager.writes)))

    await fill(client, 0)
    ours = sorted(our_threads())
    builder = EventProcessorBuilder().connection_string(url, topic).consumer_group("g")
    builder.partition_processor_factory(Noting).lifespan(noting(steps, plain=plain, enter=enter, leave=leave))
    processor = builder.load_balancing(interval=0.05, lease_duration=30).build()
    for run in 1, 2:
        written = len(manager.writes)
        await client.send(numbered(1))
        await processor.start(manager)
        await until(lambda: "event" in steps)
        await asyncio.gather(processor.stop(), processor.stop())
        assert steps == ONE_RUN and before[-1] == written and after[-1] == (run, len(manager.writes))
        steps.clear()
    assert threads[0] is threads[1] and (threads[0] is threading.current_thread()) != plain
    assert asyncio.all_tasks() == {asyncio.current_task()}
    await until(lambda: sorted(our_threads()) == ours)


@pytest.mark.parametrize("way", ["run", "run_all", "thread"])
async def test_the_blocking_ways_to_start(client, manager, way):
    steps = []
    await fill(client, 1)
    processor = EventProcessor(client, "g", Noting, lifespan=noting(steps), stop_at=EventPosition.latest())
    if way == "thread":
        handle = await asyncio.to_thread(processor.start_in_thread, manager)
        await until(lambda: "event" in steps)
        await asyncio.to_thread(handle.stop)
    elif way == "run":
        await asyncio.to_thread(processor.run, manager)
    else:
        await asyncio.to_thread(run_all, processor, partition_manager=manager)
    assert steps == ONE_RUN


async def test_middleware_positions_and_a_slow_error_handler_see_the_state(client, manager):
    steps = []

    class Handler(PartitionProcessor):
        async def process_event(self, event): ...

        async def close(self, reason):
            raise ValueError

    async def on_error(error, context):
        await asyncio.sleep(0.05)
        context.state.append("error")

    await fill(client, 1)
    processor = EventProcessor(
        client,
        "g",
        Handler,
        lifespan=noting(steps),
        middleware=lambda context, event: nullcontext(context.state.append("middleware")),
        initial_position=lambda context: context.state.append("position") or EventPosition.earliest(),
    )
    async with processor.running(manager, on_error):
        await until(lambda: "middleware" in steps)
    assert steps == ["enter", "position", "middleware", "error", "leave"]


@both_kinds
async def test_an_error_on_entry_fails_the_start_and_joins_nothing(client, manager, plain):
    steps = []
    await fill(client, 1)
    processor = EventProcessor(client, "g", Noting, lifespan=noting(steps, plain=plain, enter=fail))
    with pytest.raises(OSError, match="no database") as raised:
        await processor.start(manager)
    assert "entering lifespan" in raised.value.__notes__[0]
    assert (steps, manager.writes, processor.status().alive) == ([], [], False)


@both_kinds
async def test_an_error_on_exit_is_raised_by_stop_and_loses_nothing(client, manager, topic, errors, plain):
    steps = []
    await fill(client, 1)
    processor = EventProcessor(client, "g", Noting, lifespan=noting(steps, plain=plain, leave=fail))
    await processor.start(manager, errors)
    await until(lambda: "event" in steps)
    with pytest.raises(OSError, match="no database") as raised:
        await processor.stop()
    assert "leaving lifespan" in raised.value.__notes__[0] and errors == [(raised.value, None)]
    assert steps == ONE_RUN and checkpoint(manager, topic) == 1


async def test_a_failed_start_leaves_it_and_keeps_both_errors(client, manager, errors):
    steps = []
    with pytest.raises(TopicNotFoundError):
        await EventProcessor(client, "g", Noting, lifespan=noting(steps, leave=fail)).start(manager, errors)
    assert steps == ["enter", "leave"] and len(errors.of(OSError)) == 1


async def test_a_lost_last_checkpoint_leaves_it(client, manager):
    steps = []
    await fill(client, 1)
    processor = EventProcessor(client, "g", Noting, lifespan=noting(steps), checkpoint_interval=600)
    await processor.start(manager)
    await until(lambda: "event" in steps)
    manager.down = True
    with pytest.raises(CheckpointError):
        await processor.stop(timeout=0.5)
    assert steps.count("leave") == 1 and steps[-1] == "leave"


@pytest.mark.parametrize("how", ["cancel", "stop"])
@pytest.mark.parametrize("stubborn", [False, True])
async def test_a_stop_cancels_the_entry_and_leaves_one_that_completes(client, manager, how, stubborn):
    steps = []

    @asynccontextmanager
    async def slow():
        try:
            steps.append("entering")
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            steps.append("cancelled")
            if not stubborn:
                raise
        yield
        steps.append("leave")

    await fill(client, 1)
    processor = EventProcessor(client, "g", recorder(), lifespan=slow)
    starting = asyncio.create_task(processor.start(manager))
    await until(lambda: steps)
    if how == "cancel":
        starting.cancel()
    else:
        await processor.stop()
    await asyncio.wait([starting])
    assert starting.cancelled() if how == "cancel" else starting.result() is None
    assert steps == ["entering", "cancelled", *["leave"] * stubborn] and manager.writes == []


async def test_a_plain_entry_that_outlasts_the_stop_is_still_left(client, manager, errors):
    steps, entering, go_on = [], threading.Event(), threading.Event()
    lifespan = noting(steps, plain=True, enter=lambda: (entering.set(), go_on.wait(30)))
    processor = EventProcessor(client, "g", Noting, lifespan=lifespan)
    starting = asyncio.create_task(processor.start(manager, errors))
    await until(entering.is_set)
    await processor.stop(timeout=0.2)
    await starting
    assert steps == []
    go_on.set()
    await until(lambda: steps == ["enter", "leave"])


async def test_an_exit_that_hangs_is_cancelled_at_the_deadline(client, manager, caplog):
    steps = []

    @asynccontextmanager
    async def hanging():
        yield
        try:
            await asyncio.Event().wait()
        finally:
            steps.append("cancelled")

    await fill(client, 0)
    processor = EventProcessor(client, "g", recorder(), lifespan=hanging)
    await processor.start()
    with suppress(CheckpointError):  # on a loaded machine
        await processor.stop(timeout=0.5)
    assert steps == ["cancelled"] and f"{StallError.__name__}: lifespan hanging had not ended" in caplog.text


async def test_a_hook_that_hangs_does_not_keep_it_open(client, manager):
    steps, go_on = [], threading.Event()

    class Hanging(Noting):
        def process_event(self, event):
            steps.append("event")
            go_on.wait(60)

    await fill(client, 1)
    processor = EventProcessor(client, "g", Hanging, lifespan=noting(steps))
    await processor.start()
    await until(lambda: "event" in steps)
    with suppress(CheckpointError):  # on a loaded machine
        await processor.stop(timeout=0.5)
    assert steps == ["enter", "init", "event", "leave"]
    go_on.set()


async def test_a_hooks_exit_leaves_it(client, manager):
    steps = []

    class Exiting(Noting):
        def process_event(self, event):
            sys.exit(3)

    def run():
        with pytest.raises(SystemExit, match="3"):
            EventProcessor(client, "g", Exiting, lifespan=noting(steps)).run(manager)

    await fill(client, 1)
    await asyncio.to_thread(run)
    assert steps == ["enter", "init", "leave"]


async def test_a_failed_background_task_stops_the_worker_and_the_hooks_close_first(client, manager):
    steps = []

    async def refresh():
        await until(lambda: "event" in steps)
        fail()

    @asynccontextmanager
    async def lifespan():
        async with noting(steps)() as state, asyncio.TaskGroup() as group:
            group.create_task(refresh())
            yield state
            steps.append("leave")

    await fill(client, 1)
    processor = EventProcessor(client, "g", Noting, lifespan=lifespan, **QUICK)
    with pytest.raises(ExceptionGroup) as raised:
        await processor.start(manager)
        await processor.wait()
    assert steps == ONE_RUN and isinstance(raised.value.exceptions[0], OSError)


async def test_a_loop_that_ends_without_a_stop_leaves_it_last(client, manager, errors):
    steps = []

    async def main():
        await EventProcessor(client, "g", Noting, lifespan=noting(steps)).start(manager, errors)
        await until(lambda: "event" in steps)

    await fill(client, 1)
    await asyncio.to_thread(asyncio.run, main())
    assert steps == ONE_RUN and errors == []


SIGNALLED = """
import asyncio, sys
from contextlib import asynccontextmanager
from eventproc import EventProcessor, PartitionProcessor

@asynccontextmanager
async def lifespan():
    try:
        await asyncio.sleep(0.1)
        print("entering", flush=True)
        await asyncio.sleep(600)
        yield
    finally:
        print("unwound")

class Handler(PartitionProcessor):
    def process_event(self, event): ...

try:
    getattr(EventProcessor("memory://x", "g", Handler, "t", lifespan=lifespan), sys.argv[1])()
except KeyboardInterrupt:
    pass
"""


@pytest.mark.parametrize(("way", "number"), [("run", signal.SIGTERM), ("start_in_thread", signal.SIGINT)])
def test_a_signal_during_the_entry_unwinds_it(way, number):
    with subprocess.Popen([sys.executable, "-c", SIGNALLED, way], stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout.readline() == "entering\n"
        child.send_signal(number)
        assert (child.stdout.read(), child.wait()) == ("unwound\n", 0)


async def test_mistakes_are_named(client):
    async def undecorated():
        yield

    for given, said in (undecorated, "@contextlib.asynccontextmanager"), (noting([])(), "without calling"):
        with pytest.raises(ConfigurationError, match=said):
            EventProcessor(client, "g", Noting, lifespan=given)
    with pytest.raises(ConfigurationError, match="must return a context manager, not dict"):
        await EventProcessor(client, "g", Noting, lifespan=dict).start()


@both_kinds
def test_in_a_harness_it_outlives_a_move_and_not_a_crash(plain):
    steps, threads = [], set()
    lifespan = noting(steps, plain=plain, enter=lambda: threads.add(threading.current_thread()))
    with ProcessorHarness(Noting, lifespan=lifespan) as harness:
        harness.send_blocking(EventData("x"))
        harness.close_blocking(CloseReason.REBALANCE)
        harness.send_blocking(EventData("x"))
        assert steps == ["enter", "init", "event", "close", "init", "event"]
        steps.clear()
        harness.crash_blocking()
        harness.close_blocking(CloseReason.REBALANCE)
    assert steps == ONE_RUN and threads == {threading.current_thread()}


@both_kinds
@pytest.mark.parametrize("when", ["enter", "leave"])
async def test_a_harness_raises_its_errors(plain, when):
    with pytest.raises(OSError, match="no database"):
        async with ProcessorHarness(Noting, lifespan=noting([], plain=plain, **{when: fail})) as harness:
            await harness.send(numbered(1))
