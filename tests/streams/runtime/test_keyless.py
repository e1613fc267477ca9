"""Output without a key keeps its input partition's order."""

import operator

import pytest

from checkpoint_stores import InMemoryPartitionManager
from eventproc.streams import StreamsBuilder
from eventproc.testing import TopologyTestDriver
from tests.support.streams import TEXT


async def test_keyless_output_of_a_task_keeps_to_one_partition(bench):
    await bench.create(3)
    await bench.log.create_topic(words := f"{bench.name}.words", 2)
    builder = StreamsBuilder()
    builder.stream(bench.source, **TEXT).flat_map_values(list).to(words)
    for partition, lines in enumerate([("abc", "de"), ("fgh", "ij"), ("klm",)]):
        await bench.send(*lines, partition=partition, timestamp=1000)
    async with bench.app(builder).running(InMemoryPartitionManager()):
        found = await bench.output(13, words)
    first, second = ("".join(it.body.decode() for it in found if it.partition_id == n) for n in "01")
    assert second == "fghij"
    assert [it for it in first if it < "f"] == list("abcde") and [it for it in first if it > "j"] == list(
        "klm"
    )


def chained(source, middle, sink, through):
    builder = StreamsBuilder()
    letters = builder.stream(source, **TEXT).flat_map_values(list)
    if through == "repartition":
        letters = letters.repartition(partitions=4)
    else:
        letters.to(middle)
        letters = builder.stream(middle, **TEXT)
    letters.group_by(lambda key, letter: "all").reduce(operator.add).to_stream().to(sink, **TEXT)
    return builder


@pytest.mark.parametrize("through", ["topic", "repartition"])
async def test_a_later_stage_gets_the_parts_of_a_keyless_record_in_order(bench, through):
    await bench.create(4)
    await bench.send("abcdefg", "hij", partition=2, timestamp=1000)
    app = bench.app(chained(bench.source, bench.other, bench.sink, through))
    async with app.running(InMemoryPartitionManager()):
        assert (await bench.output(10))[-1].body == b"abcdefghij"


@pytest.mark.parametrize("through", ["topic", "repartition"])
def test_the_driver_does_the_same(through):
    driver = TopologyTestDriver(chained("in", "middle", "out", through).build(), partitions=4)
    driver.send("in", "abcdefg", timestamp=1000)
    assert driver.read("out")[-1].value == "abcdefg"
