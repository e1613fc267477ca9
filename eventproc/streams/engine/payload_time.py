"""The time of a source that reads an ordered topic, and takes its timestamps from the payload."""

import math
from typing import Any

from eventproc.streams.engine.inputs import SourceStep
from eventproc.streams.engine.step import StepContext, Tick
from eventproc.streams.engine.stream_time import TimeSource


def follow_payload(step: SourceStep, topic: TimeSource, output: TimeSource, context: StepContext) -> Tick:
    """Advance `output` by the step's timestamps, but never past `topic`, which its senders may be holding.

    The tick that is returned catches up when a hold is lifted.
    """
    forward = step.forward

    def advance(*_: int) -> None:
        seen = step.stream_time
        if context.has_log_time:
            output.advance(min(seen, topic.order), min(seen, topic.time))
        else:
            output.advance(seen, seen)

    def process(key: Any, value: Any, timestamp: int) -> None:
        advance()
        forward(key, value, timestamp)

    def tick(*_: int) -> float:
        advance()
        return math.inf  # only input lifts a hold

    step.forward = process
    return tick
