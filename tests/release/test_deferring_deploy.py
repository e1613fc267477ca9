"""A deploy from the release to code that defers, while events flow."""

import asyncio
from contextlib import ExitStack

import pytest

from checkpoint_stores import FilePartitionManager
from eventproc import EventData, EventHubClient
from eventproc.coordination.records import Keys
from tests.release.test_upgrade import Python
from tests.support.helpers import until

pytestmark = [pytest.mark.slow, pytest.mark.extra]

#: With "defer", each odd event fails once. It notes each event that succeeds.
WORKER = """
import sys
import eventproc
from checkpoint_stores import FilePartitionManager

DEFERS = sys.argv[1] == "defer"

class Handler(eventproc.PartitionProcessor):
    async def process_event(self, event):
        if DEFERS and event.offset % 2 and event.attempt == 1:
            raise TimeoutError
        with open("done", "a") as done:
            done.write(f"{event.body.decode()} {sys.argv[1]}{event.attempt if DEFERS else ''}\\n")
        self.update_checkpoint(event)

options = {"load_balancing": {"interval": 0.25, "lease_duration": 5}}
if DEFERS:
    options["on_failure"] = eventproc.FailurePolicy(0, then="defer", delays=(0.2,), dead_letter_topic="dead")
eventproc.EventProcessor("local://log", "g", Handler, "orders", **options).run(FilePartitionManager("store"))
"""


async def test_deferring_is_turned_on_while_the_release_runs(release, tmp_path):
    (done := tmp_path / "done").touch()
    url, store, sent = f"local://{tmp_path}/log", FilePartitionManager(tmp_path / "store"), 0

    def lines():
        return [line.split() for line in done.read_text().split("\n")[:-1]]

    async def flow_until_handled_by(who):
        nonlocal sent
        before = len(lines())
        async with asyncio.timeout(60):
            while [each[1] for each in lines()[before:]].count(who) < 20:
                await orders.send([EventData(str(sent + n), key=str(sent + n)) for n in range(4)])
                sent += 4
                await asyncio.sleep(0.05)

    async def stop(worker):
        worker.terminate()
        assert await asyncio.to_thread(worker.wait, 60) == 0

    async with EventHubClient(url, "orders") as orders, EventHubClient(url, "dead") as dead:
        await orders.create_topic(4)
        await dead.create_topic(1)
        with ExitStack() as stack:
            released = Python(tmp_path, release / "packages")
            old = [stack.enter_context(released.start("-c", WORKER, "old")) for _ in range(2)]
            await flow_until_handled_by("old")
            for count, worker in enumerate(old, 1):
                stack.enter_context(Python(tmp_path).start("-c", WORKER, "defer"))
                await until(lambda: len(store.list(Keys(None, "g").members)) == count, 60, 0.1)  # noqa: B023
                await flow_until_handled_by("old")  # the release keeps the topic while it has a worker
                await stop(worker)
            await flow_until_handled_by("defer2")
            await until(lambda: len({number for number, _ in lines()}) == sent, 60, 0.1)
    assert sorted(int(number) for number, _ in lines()) == list(range(sent))
