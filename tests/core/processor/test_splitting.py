"""A failed batch is cut at the event that could not be decoded."""

import pytest

from eventproc import EventData, FailurePolicy, PartitionProcessor
from eventproc.testing import ProcessorHarness

POLICY = FailurePolicy(retries=0, on=ValueError, then="dead_letter", dead_letter_topic="bad")
both_ways = pytest.mark.parametrize("in_database", [False, True])


async def run(count, bad, in_database, read=lambda event: event.value):
    """Return how many calls failed. The first event is sent alone, to show that checkpoint_in is in use."""
    applied = []

    class Handler(PartitionProcessor):
        async def process_events(self, events):
            values = [read(event) for event in events]
            if in_database:
                await self.checkpoint_in(None, events[-1])
            else:
                self.update_checkpoint(events[-1])
            applied.extend(values)

    async with ProcessorHarness(Handler, on_failure=POLICY) as harness:
        await harness.send(EventData("0"))
        await harness.send(EventData("{" if n in bad else str(n)) for n in range(1, count))
        await harness.advance(5)
        assert applied == [n for n in range(count) if n not in bad]
        offsets = [int(each.headers["eventproc.dead_letter.offset"]) for each in harness.dead_letters]
        assert (offsets, harness.checkpoint()) == (sorted(bad), count)
        return len(harness.errors)


@both_ways
@pytest.mark.parametrize("bad", [1, 137, 250, 251, 500])
async def test_an_undecodable_event_fails_its_batch_and_then_alone(bad, in_database):
    assert await run(501, {bad}, in_database) == 2


@both_ways
async def test_also_behind_an_error_of_the_handlers_own(in_database):
    def read(event):
        try:
            return event.value
        except ValueError as error:
            raise ValueError("bad order") from error

    assert await run(501, {137}, in_database, read) == 2


@both_ways
async def test_an_error_that_names_no_event_is_found_by_halving(in_database):
    assert await run(257, {137}, in_database, EventData.json) == 9


@both_ways
async def test_a_batch_of_nothing_but_bad_events(in_database):
    assert await run(501, set(range(1, 501)), in_database) < 1000
