"""Numbers a task's rows as they arrive, so that sessions that merge can put their values back in that order.

An offset would not do: behind a repartition or another query, rows are taken in the order of their time.
"""

from collections.abc import Sequence
from typing import Any

from eventproc.model.serdes import Serdes
from eventproc.streams.dsl.flow import Flow
from eventproc.streams.engine.step import Step
from eventproc.streams.planning.graph import StoreSpec
from eventproc.streams.records import Forward

_COUNT = b"\1"


def numbered(flow: Flow, places: Sequence[int]) -> Flow:
    """Add the row's number to each of these arguments, which are wrapped in lists."""
    spec = StoreSpec(kind="arrivals", name="arrivals", layout="arrivals 1", partitioned_by=Serdes.bytes)

    def make(step: Step, forward: Forward) -> Forward:
        store = step.store(spec)

        def number(key: Any, arguments: list[Any], timestamp: int) -> None:
            count = int.from_bytes(store.get(_COUNT) or b"") + 1
            store.put(_COUNT, count.to_bytes(8))
            for place in places:
                if arguments[place] is not None:
                    arguments[place] = [arguments[place][0], count]
            forward(key, arguments, timestamp)

        return number

    return flow.then("arrivals", make, stores=(spec,))
