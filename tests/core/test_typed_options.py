"""mypy completes and checks `**options`. The run-time checks are read from the same TypedDicts."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

PROLOGUE = """\
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from datetime import timedelta
from eventproc import *
from eventproc.streams import StreamsApp, Topology
from eventproc.testing import ProcessorHarness
client, P = EventHubClient("a:1/t"), PartitionProcessor
@contextmanager
def transaction(context: PartitionContext, event: EventData) -> Iterator[None]: yield
@asynccontextmanager
async def pool() -> AsyncIterator[list[int]]: yield []
"""
PROCESSOR_CALLS = [
    'EventHubClient("a:1/t", {})',
    'client.create_event_processor("g", P, {})',
    'receiving = client.receive("g", P, {})',
    'EventProcessor(client, "g", P, {})',
    "ProcessorHarness(P, {})",
]
APP_CALL = 'StreamsApp(Topology(), "a:1", "app", {})'
RIGHT = [
    'checkpoint_interval=timedelta(seconds=1), load_balancing={"interval": 1}, progress_timeout=None',
    'on_failure=FailurePolicy(), on_data_loss={"deleted": "earliest"}, retry=RetryOptions()',
    'initial_position=lambda context: EventPosition.from_offset(context.epoch), transport_type="SSL"',
]
WRONG = [
    "checkpoint_intervall=1",
    'checkpoint_interval="1"',
    'load_balancing={"intervall": 1}',
    'on_data_loss={"deleted": "first"}',
]


@pytest.mark.slow
def test_mypy_accepts_right_options_and_refuses_wrong_ones(tmp_path):
    right = [call.format(options) for call in [*PROCESSOR_CALLS, APP_CALL] for options in RIGHT]
    right += [call.format('batch={"max_size": 9}, key_concurrency=2') for call in PROCESSOR_CALLS]
    service = "middleware=[transaction, lambda context, event: nullcontext()], lifespan=pool"
    right += [call.format(service) for call in PROCESSOR_CALLS]
    right += [APP_CALL.format("commit_interval=0"), 'client.create_event_processor("g", P, topic="other")']
    wrong = [call.format(options) for call in [*PROCESSOR_CALLS, APP_CALL] for options in WRONG]
    wrong += [APP_CALL.format("key_concurrency=2"), "ProcessorHarness(P, commit_interval=0)"]
    wrong += ["ProcessorHarness(P, middleware=[pool])", "ProcessorHarness(P, lifespan=pool())"]
    lines = [*PROLOGUE.splitlines(), *right, *wrong]
    program = tmp_path / "program.py"
    program.write_text("\n".join(lines))

    # In the repository, to use its settings and its cache.
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", program]
    output = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True).stdout
    refused = {lines[int(number) - 1] for number in re.findall(r"program\.py:(\d+): error", output)}
    assert refused == set(wrong), output
