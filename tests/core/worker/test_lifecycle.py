"""Every way to make, start and stop a processor."""

import asyncio
import signal
import subprocess
import sys
import threading

import pytest
from structlog.testing import capture_logs

from checkpoint_stores import FilePartitionManager
from eventproc import (
    CheckpointError,
    CloseReason,
    ConfigurationError,
    DamagedRecordError,
    EventPosition,
    EventProcessor,
    EventProcessorBuilder,
    OwnershipLostError,
    PartitionProcessor,
    StallError,
    StoreError,
    TopicNotFoundError,
)
from eventproc.coordination.messages import Settled
from eventproc.coordination.records import Keys
from eventproc.core.worker.run import Run
from tests.conftest import on_logs
from tests.support.helpers import QUICK, SHORT_LEASE, checkpoint, fill, numbered, our_threads, recorder, until


@pytest.fixture
async def nothing_left(client):
    """Returns a check that no task or thread has been added since the client's own."""
    await fill(client, 3)
    threads = sorted(our_threads())

    def check():
        assert asyncio.all_tasks() == {asyncio.current_task()}
        assert sorted(our_threads()) == threads

    return check


@on_logs()
@pytest.mark.parametrize("with_handler", [False, True], ids=["", "error handler"])
@pytest.mark.parametrize("with_manager", [False, True], ids=["", "manager"])
@pytest.mark.parametrize("way", ["builder", "constructor", "create", "receive"])
async def test_every_way_in_with_every_way_to_start(
    client, url, topic, manager, errors, way, with_manager, with_handler
):
    await fill(client, 2, 1)
    handler = recorder(mark=with_manager)
    store = [manager] if with_manager else []
    report = {"error_handler": errors} if with_handler else {}
    if way == "receive":
        processor = await client.receive("g", handler, *store, **report)
    elif way == "create":
        processor = client.create_event_processor("g", handler, *store)
        await processor.start(**report)
    else:
        builder = EventProcessorBuilder().connection_string(url, topic).consumer_group("g")
        built = builder.partition_processor_factory(handler).build()
        processor = built if way == "builder" else EventProcessor(url, "g", handler, topic)
        await processor.start(*store, **report)
    assert processor.status().healthy and list(processor.status().partitions) == ["0", "1"]
    await until(lambda: len(handler.seen) == 3)
    await processor.stop()
    assert sorted(handler.seen) == [("0", 0), ("0", 1), ("1", 0)] and not errors
    assert checkpoint(manager, topic) == (2 if with_manager else None)


async def test_without_a_manager_it_says_so_once_and_marking_is_an_error(client, errors):
    await fill(client, 1, 1)
    with capture_logs() as logs:
        async with EventProcessor(client, "g", recorder()).running(error_handler=errors) as processor:
            await until(lambda: errors)
            assert processor.status().partitions["0"].checkpoint is None
    assert "pass a partition manager" in str(errors.of(ConfigurationError)[0])
    assert sum("no partition manager" in entry["event"] for entry in logs) == 1


async def test_status_shows_position_checkpoint_and_a_lag_that_keeps_growing(client, manager):
    await fill(client, 10)
    go = asyncio.Event()

    class Handler(PartitionProcessor):
        async def process_event(self, event):
            if event.offset == 4:
                await go.wait()
            self.update_checkpoint(event)

    processor = EventProcessor(client, "g", Handler, max_buffered_bytes=64 << 10, **QUICK)
    assert not processor.status().alive

    def figures():
        status = processor.status().partitions["0"]
        return status.state, status.position, status.checkpoint, status.lag

    async with processor.running(manager):
        await until(lambda: figures() == ("running", 4, 4, 6))
        await client.send(numbered(2000))  # far more than the buffer takes
        await until(lambda: figures() == ("running", 4, 4, 2006))
        go.set()
        await until(lambda: figures() == ("running", 2010, 2010, 0))
    assert not processor.status().alive and processor.status().partitions == {}


@on_logs()
async def test_start_raises_for_a_missing_topic(url, topic, tmp_path, manager):
    with pytest.raises(TopicNotFoundError, match=topic):
        await EventProcessor(url, "g", recorder(), topic).start(manager)
    assert not list(tmp_path.iterdir()) and not manager.writes and not our_threads()


async def test_start_raises_for_a_store_that_is_unusable(client, topic, manager, tmp_path, nothing_left):
    processor = EventProcessor(client, "g", recorder(), **SHORT_LEASE)
    (tmp_path / "file").touch()
    with pytest.raises(ConfigurationError, match="cannot keep checkpoints in"):
        await processor.start(FilePartitionManager(tmp_path / "file"))
    with pytest.raises(ConfigurationError, match="must be a PartitionManager"):
        await processor.start(print)
    manager.write(Keys(topic, "g").plan, b"oops", None)
    with pytest.raises(DamagedRecordError, match="plan"):
        await processor.start(manager)
    manager.down = True
    with pytest.raises(StoreError, match="unplugged"):
        await processor.start(manager)
    nothing_left()


@on_logs()
async def test_stop_twice_at_once_or_before_start_leaves_nothing(client, manager, errors, nothing_left):
    processor = EventProcessor(client, "g", recorder())
    await processor.stop()
    await processor.start(manager, errors)
    with pytest.raises(ConfigurationError, match="already running"):
        await processor.start(manager)
    await asyncio.gather(processor.stop(), processor.stop(), processor.wait())
    await processor.stop()
    nothing_left()
    assert not manager.list(Keys(client._topic, "g").members)


@pytest.mark.skipif(not hasattr(asyncio, "eager_task_factory"), reason="needs Python 3.12")
@on_logs("memory")
async def test_a_loop_with_eager_tasks_is_refused_but_other_task_factories_work(client, manager):
    await client.create_topic()
    processor, loop = EventProcessor(client, "g", recorder()), asyncio.get_running_loop()
    try:
        loop.set_task_factory(asyncio.eager_task_factory)
        with pytest.raises(ConfigurationError, match="start_in_thread"):
            await processor.start(manager)
        processor.start_in_thread(manager).stop()
        loop.set_task_factory(lambda loop, work, **options: asyncio.Task(work, loop=loop, **options))
        await processor.start(manager)
        await processor.stop()
    finally:
        loop.set_task_factory(None)


@on_logs("memory", "kafka")
@pytest.mark.parametrize("how", ["stop", "cancel"])
async def test_stop_at_any_moment_of_start_up_leaves_nothing(client, manager, nothing_left, how):
    handler = recorder()
    processor = EventProcessor(client, "g", handler)
    for delay in range(25):
        starting = asyncio.create_task(processor.start(manager))
        await asyncio.sleep(delay**2 / 20_000)
        if how == "cancel":
            starting.cancel()
            await asyncio.wait([starting])
        await processor.stop()
        await asyncio.wait([starting])
        assert starting.cancelled() or starting.result() is None
        nothing_left()
    assert handler.offsets() == list(range(len(handler.seen))) and len(handler.starts) == len(handler.closes)


@pytest.mark.parametrize("caller", ["async hook", "plain hook", "error handler"])
async def test_stop_from_inside_ends_after_the_event_in_hand(client, topic, manager, nothing_left, caller):
    loop = asyncio.get_running_loop()

    async def from_async(self, event):
        if caller == "error handler" and event.offset == 1:
            raise ValueError
        if caller == "async hook":
            await processor.stop()
        self.update_checkpoint(event)

    def from_plain(self, event):
        asyncio.run_coroutine_threadsafe(processor.stop(), loop).result()
        self.update_checkpoint(event)

    hook = from_plain if caller == "plain hook" else from_async
    processor = EventProcessor(client, "g", type("Handler", (PartitionProcessor,), {"process_event": hook}))
    await processor.start(manager, lambda error, context: processor.stop())
    await processor.wait()
    assert checkpoint(manager, topic) == 1
    nothing_left()


@pytest.mark.slow
async def test_stop_cancels_a_stuck_handler_and_still_writes_the_checkpoint(
    client, topic, manager, nothing_left
):
    class Handler(recorder()):
        async def process_event(self, event):
            await super().process_event(event)
            if event.offset == 2:
                await asyncio.Event().wait()

    processor = await client.receive("g", Handler, manager)
    await until(lambda: len(Handler.seen) == 3)
    await processor.stop(timeout=3)
    assert checkpoint(manager, topic) == 2 and Handler.closes == [("0", CloseReason.OWNERSHIP_LOST)]
    nothing_left()


@pytest.mark.slow
async def test_stop_does_not_wait_for_a_stuck_thread_whose_marks_are_then_refused(client, topic, manager):
    await fill(client, 3)
    stuck, release, refused = threading.Event(), threading.Event(), []

    class Handler(PartitionProcessor):
        def process_event(self, event):
            if event.offset == 1:
                stuck.set()
                release.wait()
            try:
                self.update_checkpoint(event)
            except OwnershipLostError:
                refused.append(event.offset)

    processor = await client.receive("g", Handler, manager)
    await until(stuck.is_set)
    await processor.stop(timeout=3)
    release.set()
    await until(lambda: "eventproc-partition-0" not in our_threads())
    assert refused == [1] and checkpoint(manager, topic) == 1


async def test_stop_raises_if_the_last_checkpoint_cannot_be_written(client, manager, nothing_left):
    handler = recorder()
    processor = await client.receive("g", handler, manager, checkpoint_interval=3600)
    await until(lambda: len(handler.seen) == 3)
    manager.down = True
    with pytest.raises(CheckpointError, match=r"partitions \[0\].*unplugged"):
        await processor.stop(timeout=1)
    with pytest.raises(CheckpointError):
        await processor.wait()
    nothing_left()


async def test_a_loop_that_ends_without_stop_still_closes_and_checkpoints(
    client, topic, manager, nothing_left
):
    handler = recorder()

    async def forgetful():
        await client.receive("g", handler, manager, checkpoint_interval=3600)
        await until(lambda: len(handler.seen) == 3)

    await asyncio.to_thread(asyncio.run, forgetful())
    assert checkpoint(manager, topic) == 3 and handler.closes == [("0", CloseReason.SHUTDOWN)]
    nothing_left()


async def test_start_in_thread(client, url, topic, manager, nothing_left):
    handler = recorder()
    handle = EventProcessor(client, "g", handler).start_in_thread(manager, stop_timeout=10)
    await until(lambda: len(handler.seen) == 3)
    handle.stop()
    handle.stop()
    assert checkpoint(manager, topic) == 3
    with pytest.raises(TopicNotFoundError):
        EventProcessor(url, "g", handler, "missing").start_in_thread(manager)
    nothing_left()


@pytest.mark.slow
async def test_a_threads_stop_keeps_its_deadline_though_the_loop_is_blocked(client, topic, manager):
    await fill(client, 2)
    release = threading.Event()

    class Handler(recorder()):
        async def process_event(self, event):
            await super().process_event(event)
            if event.offset == 1:
                release.wait()

    processor = EventProcessor(client, "g", Handler)
    handle = processor.start_in_thread(manager)
    await until(lambda: len(Handler.seen) == 2)
    with pytest.raises(StallError, match="blocking its event loop"):
        handle.stop(timeout=2)
    assert checkpoint(manager, topic) == 1
    release.set()
    await processor.wait()


async def test_a_thread_starts_though_the_first_hook_blocks_its_loop(client, manager, monkeypatch):
    await fill(client, 1)
    blocked, release, notify = threading.Event(), threading.Event(), Run.notify

    class Handler(recorder()):
        async def process_event(self, event):
            blocked.set()
            release.wait(30)
            await super().process_event(event)

    def late(run, message):
        if isinstance(message, Settled):
            blocked.wait(30)
        notify(run, message)

    monkeypatch.setattr(Run, "notify", late)
    handle = EventProcessor(client, "g", Handler).start_in_thread(manager)
    assert Handler.seen == []
    release.set()
    handle.stop()


async def test_run_returns_at_the_stop_position_and_refuses_a_running_loop(client, manager, nothing_left):
    handler = recorder()
    processor = EventProcessor(client, "g", handler, stop_at=EventPosition.latest())
    with pytest.raises(ConfigurationError, match="would block"):
        processor.run(manager)
    await asyncio.to_thread(processor.run, manager)
    assert handler.offsets() == [0, 1, 2]
    nothing_left()


SERVICE = """
import signal, sys, time
from checkpoint_stores import FilePartitionManager
from eventproc import EventProcessor, PartitionProcessor

class Handler(PartitionProcessor):
    def process_event(self, event):
        self.update_checkpoint(event)
        if event.offset == 2:
            print("handled", file=sys.stderr, flush=True)
            time.sleep(float(sys.argv[4]))

processor = EventProcessor(sys.argv[1], "g", Handler, sys.argv[2], checkpoint_interval=3600)
if sys.argv[5] == "run":
    processor.run(FilePartitionManager(sys.argv[3]), stop_timeout=3600)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
else:
    processor.start_in_thread(FilePartitionManager(sys.argv[3]))
    sys.stdin.readline()
"""


@on_logs("local")
@pytest.mark.parametrize(
    ("way", "signals", "handler_takes", "stored"),
    [
        ("run", [signal.SIGTERM], 0.3, 3),
        ("run", [signal.SIGINT], 0.3, 3),
        ("run", [signal.SIGINT, signal.SIGTERM], 3600, 2),
        ("thread", [], 0.3, 3),
    ],
    ids=["SIGTERM", "Ctrl-C", "a second signal", "exit without stop"],
)
async def test_a_process_ends_cleanly(client, url, topic, tmp_path, way, signals, handler_takes, stored):
    await fill(client, 3)
    command = [sys.executable, "-c", SERVICE, url, topic, tmp_path / "store", str(handler_takes), way]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr.readline() == "handled\n"
            for number in signals:
                process.send_signal(number)
            complaints = process.communicate("\n", timeout=60)[1]
            assert process.returncode == 0
            assert complaints == "" if stored == 3 else "still running" in complaints
        finally:
            process.kill()
    assert checkpoint(FilePartitionManager(tmp_path / "store"), topic) == stored


async def test_an_exit_in_a_task_that_a_hook_started_is_logged(client, manager, caplog):
    class Exiting(PartitionProcessor):
        async def process_event(self, event):
            async def leave():
                sys.exit(3)

            await asyncio.create_task(leave())

    await fill(client, 1)
    EventProcessor(client, "g", Exiting, **QUICK).start_in_thread(manager)
    await until(lambda: "sys.exit() has ended the processor's thread" in caplog.text)
